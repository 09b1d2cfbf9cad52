"""One pass of a module: getting the inputs in, and watching what comes out."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from glasswork import tree
from glasswork._columns import Columns, is_frame
from glasswork._errors import DataError, ForwardError, GlassworkError, ModelError, listing
from glasswork._outputs import Kind, Output
from glasswork._rows import collate, is_raw
from glasswork._saveable import saveable

Call = Callable[[nn.Module, Any], Any]


def as_tensors(x: Any, columns: Columns | None, has_ids: Callable[[], bool]) -> Any:
    """Convert arrays, frames and lists. Their integers stay integers only if `has_ids()`."""
    if isinstance(x, Mapping):
        return {key: as_tensors(part, columns, lambda: True) for key, part in x.items()}
    if isinstance(x, tuple):
        return tuple(as_tensors(part, columns, lambda: True) for part in x)
    if is_frame(x):
        known = columns or Columns.of(x)
        if columns is None and known.levels:
            raise DataError(
                f"These columns are not numbers: {listing(known.levels)}. Give gw.wrap the "
                "training rows as reference= and their encoder as preprocess=."
            )
        whole = not known.levels and all(dtype.kind in "iu" for dtype in x.dtypes) and has_ids()
        return known.encode(x).long() if whole else known.encode(x)
    if columns and hasattr(x, "iloc") and columns.names[0] in x.index:
        raise DataError("x is a Series. For one row of a table, pass frame.iloc[[i]].")
    if isinstance(x, Tensor) or not (isinstance(x, list) or hasattr(x, "__array__")):
        return x
    try:
        if isinstance(x, list) and isinstance(x[0], Tensor):
            return torch.stack(x)
        array = np.array(x, order="C")
        tensor = torch.from_numpy(array if array.dtype.kind in "biuf" else array.astype(float))
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"x must hold numbers, in rows of one shape: {error}") from error
    return tensor if tensor.is_floating_point() or has_ids() else tensor.double()


def raw_items(x: Any) -> list[Any] | None:
    """Return the rows as a list if they are texts, pairs of texts or PIL images."""
    if not (isinstance(x, list) or (getattr(x, "ndim", 0) == 1 and not isinstance(x, Tensor))):
        return None
    items = list(x)
    raw = [is_raw(item[0] if isinstance(item, tuple | list) and item else item) for item in items]
    if any(raw) and not all(raw):
        advice = " For one row of a table, pass frame.iloc[[i]]." * hasattr(x, "iloc")
        raise DataError(f"Among texts or images, one row is {items[raw.index(False)]!r}.{advice}")
    return items if any(raw) else None


def holds_images(x: Any) -> bool:
    """Tell whether the rows are arrays of bytes with three axes, as OpenCV and imageio give."""
    row = x[0] if (isinstance(x, list) or getattr(x, "ndim", 0) in (3, 4)) and len(x) else None
    if row is None or not str(getattr(row, "dtype", "")).endswith("uint8"):
        return False
    if row.ndim == 2 and row.shape[1] == 3:
        raise DataError("x looks like one image, but its first axis counts rows. Give [image].")
    return bool(row.ndim == 3)


def spread(module: nn.Module, x: Any) -> Any:
    """Call a module with a dict as keywords and a tuple as arguments, if it takes them so."""
    if isinstance(x, dict) and _accepts(_forward_of(module), 0, tuple(x)):
        return module(**x)
    if isinstance(x, tuple) and _accepts(_forward_of(module), len(x), ()):
        return module(*x)
    return module(x)


def _forward_of(module: nn.Module) -> Any:
    if isinstance(module, torch.jit.ScriptModule):
        return None
    return module.function if isinstance(module, Function) else type(module).forward


@functools.lru_cache(maxsize=64)
def _accepts(forward: Any, positional: int, keywords: tuple[str, ...]) -> bool:
    method = getattr(forward, "__name__", "") == "forward" and not inspect.ismethod(forward)
    try:
        inspect.signature(forward).bind(*range(positional + method), **dict.fromkeys(keywords))
    except (TypeError, ValueError):
        return forward is None
    return True


_UNSET = types.CellType()  # A variable that is assigned only after the function is made.


class Function(nn.Module):
    """A plain callable as a module. The modules that it closes over become its layers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self)["function"] = function
        held = {"module": getattr(function, "__self__", None)}
        if inspect.isfunction(function):
            code, cells = function.__code__, function.__closure__ or ()
            held = {name: function.__globals__.get(name) for name in code.co_names}
            for name, cell in zip(code.co_freevars, cells, strict=True):
                held[name] = None if cell == _UNSET else cell.cell_contents
        for name, value in held.items():
            if isinstance(value, nn.Module):
                self._modules[name] = value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function, pointing the modules that it finds as globals at our own."""
        function: Any = self.function
        if inspect.isfunction(function) and self._modules:
            scope = {**function.__globals__, **self._modules}
            defaults, closure = function.__defaults__, function.__closure__
            keywords = function.__kwdefaults__
            function = type(function)(function.__code__, scope, None, defaults, closure)
            function.__kwdefaults__ = keywords
        return function(*args, **kwargs)


@saveable("glasswork.preprocessor")
class Preprocessor(nn.Module):
    """A user's own preprocessing function, whose purpose shows only in what it is given.

    It transforms numbers, as part of the model. Once it has read a text or an image it is a reader,
    and tensors are taken to be what it made.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function
        self.has_read = [False]  # A list, so that copies of the structure share it.

    def read(self, items: list[Any]) -> Any:
        """Apply the function to each text or image, and stack the results."""
        self.has_read[0] = True
        try:
            return collate([self.function(item) for item in items])
        except Exception as error:
            raise ModelError(
                "preprocess= is applied to one text or image at a time, and must give tensors of "
                f"one shape. {type(error).__name__}: {error}"
            ) from error

    def forward(self, x: Any) -> Any:
        """Transform numbers."""
        return x if self.has_read[0] else self.function(x)


@saveable("glasswork.route")
@attrs.frozen(eq=False)
class Route:
    """The way from prepared inputs to named outputs."""

    transform: Callable[[Any], Any] | None
    call: Call | None
    outputs: Mapping[str, Output]

    def returned(self, module: nn.Module, x: Any) -> Any:
        """Run the module, and give back whatever it returns."""
        try:
            return (self.call or spread)(module, self.transform(x) if self.transform else x)
        except GlassworkError:
            raise
        except Exception as error:
            given = listing(f"{tuple(t.shape)} {str(t.dtype)[6:]}" for t in tree.leaves(x))
            raise ForwardError(
                f"The model failed on input {given}. {type(error).__name__}: {error}"
            ) from error

    def __call__(self, module: nn.Module, x: Any) -> dict[str, Tensor]:
        """Run the module, and pick every named output."""
        returned, rows = self.returned(module, x), tree.count(x)
        return {name: output.read(returned, rows) for name, output in self.outputs.items()}


_ACTIVATIONS: dict[str, tuple[Kind, bool]] = {
    "sigmoid": ("probabilities", True),
    "special_expit": ("probabilities", True),
    "softmax": ("probabilities", False),
    "log_softmax": ("log_probabilities", False),
    "log_sigmoid": ("log_probabilities", True),
}
_KEEP_MEANING = {
    *("to", "float", "double", "half", "cpu", "clone", "contiguous", "detach", "type_as"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "getitem", "select", "slice"),
    *("permute", "transpose", "clamp", "clip"),
}


class Watcher(TorchFunctionMode):
    """Notes a pass's largest activation, and which tensors came from a sigmoid or softmax."""

    def __init__(self) -> None:
        super().__init__()
        self.largest = 0
        self._meanings: dict[int, tuple[Tensor, tuple[Kind, bool]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if type(result) is tuple and result else result
        if isinstance(first, Tensor):
            if first._base is None:
                self.largest = max(self.largest, first.numel())
            name = getattr(func, "__name__", "").strip("_")
            earlier = self._meanings.get(id(args[0])) if args else None
            meaning = _ACTIVATIONS.get(name)
            if earlier and name in _KEEP_MEANING:
                meaning = earlier[1]
            elif earlier and name == "log" and earlier[1][0] == "probabilities":
                meaning = ("log_probabilities", earlier[1][1])
            if meaning:
                self._meanings[id(first)] = (first, meaning)
            else:
                self._meanings.pop(id(first), None)
        return result

    def meaning(self, module: nn.Module, output: Tensor) -> tuple[Kind, bool]:
        """Give the output's kind and whether it is multilabel, from its last operation."""
        if isinstance(module, torch.jit.ScriptModule):
            graph = module.inlined_graph  # Its nodes live only as long as it does.
            node = next(graph.outputs()).node()
            while (name := node.kind().partition("::")[2].strip("_")) in _KEEP_MEANING:
                node = next(node.inputs()).node()
            return _ACTIVATIONS.get(name, ("logits", False))
        known = self._meanings.get(id(output))
        return known[1] if known else ("logits", False)
