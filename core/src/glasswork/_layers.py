"""Addressing layers, and following what flows between them."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import attrs
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from glasswork import tree
from glasswork._errors import LayerError, unknown

if TYPE_CHECKING:
    import networkx as nx

R = TypeVar("R")
T = TypeVar("T")
Proceed = Callable[[], Any]
Handler = Callable[[str, Proceed, Any], Any]


def names(module: nn.Module) -> list[str]:
    """List the dotted names of the submodules that can be called."""
    return [
        name
        for name, layer in module.named_modules(remove_duplicate=False)
        if name and not isinstance(layer, nn.ModuleList | nn.ModuleDict | nn.ParameterList)
    ]


def locate(module: nn.Module, address: str) -> tuple[str, int | None]:
    """Split `"name"` or `"name#call"` into the layer's first name and the call's number."""
    name, numbered, call = str(address).partition("#")
    known = dict(module.named_modules(remove_duplicate=False))
    if not name or name not in known:
        raise LayerError(unknown("layer", name, names(module)))
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in (known[name], module)):
        raise LayerError(
            f"Layer {name!r} is TorchScript, which cannot be entered. Wrap its source."
        )
    if numbered and not call.isdecimal():
        raise LayerError(f"{address!r} must end in the number of a call, as in '{name}#0'.")
    first = next(key for key, layer in known.items() if layer is known[name])
    return first, int(call) if numbered else None


def check_calls(address: str, wanted: int | None, calls: int) -> None:
    """Refuse an address that matched no call of a finished pass, or several."""
    if calls <= (wanted or 0):
        raise LayerError(
            f"Layer {address!r} did not run: the pass called it {calls} times. A layer that is "
            "used only for its weights cannot be addressed."
        )
    if wanted is None and calls > 1:
        raise LayerError(
            f"Layer {address!r} runs {calls} times in one pass. Choose a call, from "
            f"'{address}#0' to '{address}#{calls - 1}'."
        )


@contextmanager
def intercept(layers: Mapping[str, nn.Module], handler: Handler) -> Iterator[None]:
    """Route each call of these layers, hooks included, to `handler(name, proceed, arguments)`."""

    def install(name: str, layer: nn.Module) -> None:
        state = vars(layer)
        inner: Callable[..., Any] = layer._call_impl
        if "_call_impl" in state:
            stack.callback(state.__setitem__, "_call_impl", inner)
        else:
            stack.callback(state.pop, "_call_impl")
        state["_call_impl"] = lambda *a, **k: handler(name, lambda: inner(*a, **k), (a, k))

    with ExitStack() as stack:
        for name, layer in layers.items():
            install(name, layer)
        yield


class _Stopped(BaseException):
    """Ends a pass. Not an Exception, so that the model's code cannot swallow it."""


def until_stopped(run: Callable[[Callable[[Any], NoReturn]], Any]) -> Any:
    """Call `run(stop)`, which `stop(value)` ends early. Give that value, or else what it gives."""

    def stop(value: Any) -> NoReturn:
        raise _Stopped(run, value)

    try:
        return run(stop)
    except _Stopped as stopped:
        if stopped.args[0] is not run:  # It ends a pass around this one.
            raise
        return stopped.args[1]


# After one of these, Python code can branch on a tensor's contents.
_READS = {
    *("item", "tolist", "numpy", "bool", "int", "float", "index", "array", "contains"),
    *("equal", "allclose", "is_nonzero"),
}
_SHAPED_BY_CONTENTS = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select"}
_REORDERS = {"sort", "argsort", "pack_padded_sequence"}
_CONTENTS_OF_FIRST = {"type_as", "to", "view_as", "reshape_as", "expand_as"}


class Flow(TorchFunctionMode):
    """Follows marked tensors through every operation, views and in-place ones included."""

    def __init__(self) -> None:
        super().__init__()
        self._origins: weakref.WeakKeyDictionary[Any, frozenset[Hashable]]
        self._origins = weakref.WeakKeyDictionary()
        self.used: set[Hashable] = set()
        self.branches = self.reorders = self.paused = False

    def mark(self, tensor: Tensor, origin: Hashable) -> Tensor:
        """Return a copy of the tensor that comes from `origin` alone."""
        with self.pause():
            tensor = tensor.clone()
        self._origins[tensor.untyped_storage()] = frozenset([origin])
        return tensor

    def origins(self, values: Any) -> frozenset[Hashable]:
        """Tell from which marks these tensors were computed."""
        with torch._C.DisableTorchFunction():
            dense = [t for t in tree.leaves(values) if t.layout == torch.strided]
            return frozenset().union(*(self._origins.get(t.untyped_storage(), ()) for t in dense))

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Follow the operations inside the block, but do not count them as uses."""
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (sources := self.origins((args, kwargs))):
            return result
        name = getattr(func, "__name__", "").strip("_")
        made = tree.leaves(args[0] if name == "setitem" else result)
        for tensor in made:
            if tensor.layout == torch.strided:
                own = self.origins(args[0]) if name in _CONTENTS_OF_FIRST else sources
                self._origins[tensor.untyped_storage()] = own | self.origins(tensor)
        if self.paused:
            return result
        masked = name in ("getitem", "setitem") and any(
            index.dtype == torch.bool for index in tree.leaves(args[1])
        )
        read = name in _READS and not made
        if read or masked or name in _SHAPED_BY_CONTENTS or (name == "where" and len(args) == 1):
            self.branches = True
        self.reorders |= name in _REORDERS
        if made or read:
            self.used |= sources
        return result


def activation(output: Any) -> int | None:
    """Find a layer's activation among the tensors that it returned: the first with real numbers."""
    found = (i for i, t in enumerate(tree.leaves(output)) if t.is_floating_point() and t.ndim)
    return next(found, None)


def tap(
    module: nn.Module,
    run: Callable[[], R],
    addresses: Sequence[str],
    keep: Callable[[str, Tensor], T],
) -> tuple[R, dict[str, T]]:
    """Run a pass, and hand the activations at these addresses to `keep` as they are made."""
    places = {address: locate(module, address) for address in addresses}
    counts, kept = Counter[str](), {}

    def handler(name: str, proceed: Proceed, _: Any) -> Any:
        call, output = counts[name], proceed()
        counts[name] += 1
        for address, (wanted, number) in places.items():
            if (wanted, number or 0) == (name, call) and (at := activation(output)) is not None:
                kept[address] = keep(address, tree.leaves(output)[at])
        return output

    with intercept({name: module.get_submodule(name) for name, _ in places.values()}, handler):
        outputs = run()
    for address, (name, number) in places.items():
        check_calls(address, number, counts[name])
        if address not in kept:
            raise LayerError(f"Layer {address!r} returns no tensor of real numbers.")
    return outputs, kept


@attrs.frozen
class LayerCall:
    """One call of one layer.

    Attributes:
        address: The layer's name, followed by `#0`, `#1`, ... if it is called more than once.
        type: The layer's class.
        shape: The shape of its activation for one row, with the axis of the rows.
        sources: For an innermost layer, the innermost layers (or `"input"`) whose outputs it takes.
            None for a layer that calls others.
    """

    address: str
    type: type[nn.Module]
    shape: tuple[int, ...]
    sources: tuple[str, ...] | None


def trace(module: nn.Module, run: Callable[[Any], Any], x: Any) -> list[LayerCall]:
    """Run one pass and list the calls in the order in which they finish. The last is `"output"`."""
    layers = {name: layer for name, layer in module.named_modules() if name}
    flow, counts = Flow(), Counter[str]()
    found: list[tuple[Any, tuple[int, ...], frozenset[Any] | None]] = []

    def handler(name: str, proceed: Proceed, arguments: Any) -> Any:
        key, before, sources = (name, counts[name]), len(found), flow.origins(arguments)
        counts[name] += 1
        output = proceed()
        if (position := activation(output)) is None:
            return output
        innermost = len(found) == before
        shape = tuple(tree.leaves(output)[position].shape)
        found.append((key, shape, sources if innermost else None))
        return tree.apply(lambda t: flow.mark(t, key), output) if innermost else output

    def address(key: tuple[str, int]) -> str:
        return f"{key[0]}#{key[1]}" if counts[key[0]] > 1 else key[0]

    def addresses(keys: frozenset[Any] | None) -> tuple[str, ...] | None:
        return None if keys is None else tuple(sorted(map(address, keys)))

    with torch.no_grad(), intercept(layers, handler), flow:
        output = run(tree.apply(lambda t: flow.mark(t, ("input", 0)), x))
    calls = [LayerCall(address(k), type(layers[k[0]]), s, addresses(o)) for k, s, o in found]
    last = LayerCall("output", type(module), tuple(output.shape), addresses(flow.origins(output)))
    return [*calls, last]


def graph(calls: list[LayerCall]) -> "nx.DiGraph[str]":
    """Connect the innermost calls by the tensors that pass between them."""
    import networkx as nx

    result: nx.DiGraph[str] = nx.DiGraph()
    result.add_node("input")
    for call in calls:
        if call.sources is not None:
            taken = call is calls[-1] and call.address in result  # A layer is itself named so.
            node = f"<{call.address}>" if taken else call.address
            result.add_node(node, type=call.type.__name__, shape=call.shape)
            result.add_edges_from((source, node) for source in call.sources)
    return result
