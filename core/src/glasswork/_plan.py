"""Finding out what crosses a cut, so that the layers before it can be skipped.

The head runs the model's own `forward`. Each outermost layer that finished before the cut is
skipped, and answers with its recorded output, or with a placeholder if nothing after the cut needs
it. Small passes find out which is which, and where each tensor keeps its rows.
"""

from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from glasswork import tree
from glasswork._errors import LayerError
from glasswork._forward import Route
from glasswork._layers import Flow, Handler, Proceed, activation, check_calls, intercept, locate

PROBE_ROWS = [1, 0, 1]
CUTS: ContextVar[tuple[nn.Module, ...]] = ContextVar("Where the running pass is cut", default=())


class Diverged(BaseException):
    """A pass left its plan. Not an Exception, so that the model's code cannot swallow it."""


class _Absent(Tensor):
    """Stands in for a tensor that no operation should need. It has a shape and nothing else."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            name = getattr(func, "__name__", "")
            if name in ("__get__", "size", "dim", "__len__", "numel", "is_floating_point"):
                result = func(*args, **(kwargs or {}))
                if not isinstance(result, Tensor):
                    return result
            elif name == "untyped_storage":
                return func(*args)
        raise Diverged


@attrs.frozen
class Slot:
    """One tensor's place in a pass. Its rows lie along `axis`, `fold` entries for each."""

    axis: int
    fold: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    kept: bool = True
    touched: bool = True

    @classmethod
    def between(cls, two: Tensor, three: Tensor) -> "Slot | None":
        """Find the rows by comparing the same tensor in passes of two and of three rows."""
        if two.ndim != three.ndim or two.layout != torch.strided:
            return None
        axes = [axis for axis in range(two.ndim) if two.shape[axis] != three.shape[axis]]
        if len(axes) != 1 or two.shape[axes[0]] * 3 != three.shape[axes[0]] * 2:
            return None
        return cls(axes[0], two.shape[axes[0]] // 2, tuple(two.shape), two.dtype)

    def aligned(self, two: Tensor, three: Tensor) -> bool:
        """Check that each row's part moves with the row."""
        return agree(self.rows_first(two)[PROBE_ROWS], self.rows_first(three))

    def rows_first(self, tensor: Tensor) -> Tensor:
        """Give the tensor one entry for each row along its first axis."""
        tensor = tensor.movedim(self.axis, 0) if self.axis else tensor
        return tensor.unflatten(0, (-1, self.fold)) if self.fold > 1 else tensor

    def restore(self, tensor: Tensor) -> Tensor:
        """Undo `rows_first`."""
        tensor = tensor.flatten(0, 1) if self.fold > 1 else tensor
        return tensor.movedim(0, self.axis).contiguous() if self.axis else tensor

    def shape_for(self, rows: int) -> tuple[int, ...]:
        """Give the tensor's shape in a pass of so many rows."""
        return (*self.shape[: self.axis], rows * self.fold, *self.shape[self.axis + 1 :])

    def placeholder(self, rows: int, device: torch.device) -> Tensor:
        """Make a tensor of the right shape, with storage only if an operation will touch it."""
        if self.touched:
            return torch.zeros(self.shape_for(rows), dtype=self.dtype, device=device)
        nothing = torch.zeros((), dtype=self.dtype, device=device)
        return nothing.expand(self.shape_for(rows)).as_subclass(_Absent)


@attrs.frozen(eq=False)
class Step:
    """A call before the cut. Without `slots` it cannot be replayed, and runs again."""

    name: str
    form: Any
    slots: tuple[Slot, ...] | None


@attrs.frozen(eq=False)
class Plan:
    """How to resume at one layer. Without `steps`, the whole pass runs again."""

    layer: str
    outputs: frozenset[str]
    position: int
    value: Slot
    steps: tuple[Step, ...] | None = None
    inputs: Step | None = None
    keeps_inputs: bool = True

    def plain(self) -> "Plan":
        """Give the plan that skips nothing."""
        return Plan(self.layer, self.outputs, self.position, self.value)


def agree(one: Tensor, other: Tensor) -> bool:
    """Compare two results up to the rounding that another batch size brings."""
    if one.shape != other.shape or not one.is_floating_point() or not one.numel():
        return torch.equal(one, other)
    tolerance = max(8 * torch.finfo(one.dtype).eps, 1e-4 if one.is_cpu else 1e-2)
    scale = float(one.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(one, other, rtol=0, atol=tolerance * scale, equal_nan=True)


@attrs.frozen(eq=False)
class Cut:
    """One call of one layer of a module, and the passes that stop at it."""

    module: nn.Module
    route: Route
    address: str
    name: str
    call: int | None

    @classmethod
    def at(cls, module: nn.Module, route: Route, address: str) -> "Cut":
        """Resolve an address."""
        return cls(module, route, address, *locate(module, address))

    def run(
        self, x: Any, watched: Iterable[str], before: Handler, at_cut: Callable[[Proceed], Any]
    ) -> dict[str, Tensor]:
        """Run a pass, giving the outermost calls before the cut, and the cut, to the handlers."""
        calls, inside, passed = 0, False, False

        def handler(name: str, proceed: Proceed, arguments: Any) -> Any:
            nonlocal calls, inside, passed
            if name == self.name:
                calls += 1
                if calls == (self.call or 0) + 1:
                    passed = True
                    return at_cut(proceed)
            if passed or inside:
                return proceed()
            inside = True
            try:
                return before(name, proceed, arguments)
            finally:
                inside = False

        layers = {name: self.module.get_submodule(name) for name in {*watched, self.name}}
        earlier = CUTS.set((*CUTS.get(), layers[self.name]))
        try:
            with intercept(layers, handler):
                outputs = self.route(self.module, x)
        finally:
            CUTS.reset(earlier)
        check_calls(self.address, self.call, calls)
        return outputs


@attrs.define
class Probe:
    """What one small pass returned at each call up to the cut, and where those tensors went."""

    names: list[str] = attrs.Factory(list)
    returned: list[Any] = attrs.Factory(list)
    sources: list[frozenset[Hashable]] = attrs.Factory(list)
    outputs: dict[str, Tensor] = attrs.Factory(dict)
    flow: Flow = attrs.Factory(Flow)
    used_early: set[Hashable] = attrs.Factory(set)
    reorders: bool = False
    follows_input: bool = False

    @classmethod
    def run(cls, cut: Cut, x: Any, change: Callable[[Tensor], Tensor]) -> "Probe":
        """Run the pass, with `change` applied to the activation at the cut."""
        self = cls()
        flow, layer = self.flow, cut.module.get_submodule(cut.name)

        def marked(step: int, output: Any) -> Any:
            tensors = enumerate(tree.leaves(output))
            return tree.rebuild(output, [flow.mark(t, (step, i)) for i, t in tensors])

        def before(name: str, proceed: Proceed, arguments: Any) -> Any:
            self.sources.append(flow.origins(arguments))
            with flow.pause():
                output = proceed()
                self.names.append(name)
                self.returned.append(output)
                self.follows_input = bool(flow.origins(output))
                return marked(len(self.names) - 1, output)

        def at_cut(proceed: Proceed) -> Any:
            output = before(cut.name, proceed, ())
            self.used_early, flow.used, self.reorders = flow.used, set(), flow.reorders
            if (position := activation(output)) is None:
                raise LayerError(f"Layer {cut.address!r} returns no tensor of real numbers.")
            with flow.pause():
                value = tree.leaves(output)[position]
                value.copy_(change(value))
            return output

        parts = cut.name.split(".")
        around = {".".join(parts[:depth]) for depth in range(len(parts))}
        watched = [
            name
            for name, other in cut.module.named_modules()
            if not isinstance(other, torch.jit.ScriptModule)
            and name not in around
            and not name.startswith(cut.name + ".")
            and other is not layer
        ]
        with torch.no_grad(), flow:
            self.outputs = cut.run(marked(-1, x), watched, before, at_cut)
        return self

    def repeated(self, rows: int) -> "Probe":
        """Give what a pass of one row would have returned for so many copies of it."""
        return attrs.evolve(
            self, returned=tree.apply(lambda t: t.expand(rows, *t.shape[1:]), self.returned)
        )


def disturb(value: Tensor) -> Tensor:
    """Change an activation by a fixed rule, to test that the head follows it."""
    return 0.5 * value + 0.25 * value.nan_to_num(0, 0, 0).abs().mean()


def derive(cut: Cut, x: Any, two: Probe, three: Probe) -> Plan:
    """Work out the plan from passes of the two rows `x` and of their `PROBE_ROWS`."""
    position = activation(two.returned[-1]) or 0
    small, large = (tree.leaves(probe.returned[-1])[position] for probe in (two, three))
    value = Slot.between(small, large)
    if value is None or ((value.fold > 1 or two.reorders) and not value.aligned(small, large)):
        raise LayerError(
            f"The activation of layer {cut.address!r} cannot be divided among the rows: it has "
            f"shape {tuple(small.shape)} for two rows, or is in another order. Choose another."
        )
    plain = Plan(cut.address, frozenset(cut.route.outputs), position, value)
    if two.names != three.names or two.reorders or two.names[-1] != cut.name:
        return plain

    found = [_slots(a, b) for a, b in zip(two.returned, three.returned, strict=True)]
    if found[-1] is None:
        return plain
    needed = two.flow.used | two.flow.origins(two.outputs)
    for slots, sources in zip(found, two.sources, strict=True):
        needed |= sources if slots is None else set()
    if two.flow.branches:  # Another branch may use what this one did not.
        needed |= two.used_early

    def step(index: int, name: str, returned: Any, slots: list[Slot] | None) -> Step:
        form = tree.apply(lambda t: t.new_empty(0) if t.ndim else t, returned)
        if slots is None:
            return Step(name, None, None)
        flags = [((index, i) in needed, (index, i) in two.used_early) for i in range(len(slots))]
        marked = zip(slots, flags, strict=True)
        return Step(name, form, tuple(attrs.evolve(s, kept=k, touched=t) for s, (k, t) in marked))

    steps = [
        step(i, *parts) for i, parts in enumerate(zip(two.names, two.returned, found, strict=True))
    ]
    inputs = step(-1, "", x, [Slot(0, 1, tuple(t.shape), t.dtype) for t in tree.leaves(x)])
    keeps_inputs = two.flow.branches or any(s.kept or not s.shape for s in inputs.slots or ())
    return attrs.evolve(plain, steps=tuple(steps), inputs=inputs, keeps_inputs=keeps_inputs)


def _slots(two: Any, three: Any) -> list[Slot] | None:
    """Describe a call's output, or give None if its tensors do not divide among the rows."""
    ours, theirs = list(tree.items(two)), list(tree.items(three))
    if [path for path, _ in ours] != [path for path, _ in theirs]:
        return None
    slots = []
    for (_, a), (_, b) in zip(ours, theirs, strict=True):
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            if (slot := Slot.between(a, b)) is None:
                return None
            slots.append(slot)
        elif not isinstance(a, int | float | str | None) or a != b:
            return None
    return slots or None
