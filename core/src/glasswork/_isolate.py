"""Copies of a module's structure, so that nothing ever has to be restored on the user's own."""

import copy
import functools
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from glasswork._errors import ModelError

Convert = Callable[[Tensor], Tensor]

_BLANK = vars(nn.Module())
BOOKKEEPING = frozenset(_BLANK)
_HOOKS = tuple(name for name, value in _BLANK.items() if isinstance(value, OrderedDict))
_PASS_HOOKS = tuple(name for name in _HOOKS if "state_dict" not in name)
_SIMPLE = {int, float, bool, str, type(None)}
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def bare(module: nn.Module) -> nn.Module:
    """Take off the `torch.compile`, DataParallel and DDP wrappers around a module."""
    if isinstance(module, _PARALLEL):
        return bare(module.module)
    compiled = type(module).__name__ == "OptimizedModule"
    return bare(module.get_submodule("_orig_mod")) if compiled else module


def duplicate(module: nn.Module, convert: Convert) -> nn.Module:
    """Copy a module's structure and hooks, with `convert` applied to each use of each tensor."""
    return _Copier(convert, convert, _HOOKS).run(module)


def view(module: nn.Module, *, gradients: bool = False, batched: bool = True) -> nn.Module:
    """Copy a module's structure in eval mode, sharing its weights.

    Gradients reach the original parameters only if `gradients` is set. `batched` says that a pass
    may hold several rows.
    """
    copier = _Copier(_same if gradients else _shared, Tensor.clone, _PASS_HOOKS)
    copied = copier.run(module)
    for twin in copier.twins:
        state = vars(twin)
        state["training"] = False
        if not isinstance(twin, _SPECIAL):
            continue
        if isinstance(twin, torch.jit.ScriptModule):
            del state["training"]
            twin.eval()
        elif isinstance(twin, _BatchNorm):
            if batched and twin.running_mean is None:
                raise ModelError(
                    "A BatchNorm layer keeps no running statistics, so a row's output depends on "
                    "the other rows. To run each image or series alone, use gw.wrap(model, "
                    "batch_size=1). A table's model must be trained with track_running_stats=True."
                )
        elif isinstance(twin, nn.RNNBase):
            # cuDNN has no backward pass in eval mode; without dropout the two modes are the same.
            state.update(training=True, dropout=0.0)
        elif isinstance(twin, nn.TransformerEncoder):
            state["use_nested_tensor"] = False  # That path zeroes padding, unlike the trained one.
        elif isinstance(twin, nn.TransformerEncoderLayer):
            state["activation_relu_or_gelu"] = 0  # The fused path never calls the inner layers.
        elif twin.max_norm is not None:  # An embedding that rescales its weights in place.
            state["_parameters"]["weight"] = twin.weight.clone()
    return copied


_SPECIAL = (
    _BatchNorm,
    torch.jit.ScriptModule,
    nn.RNNBase,
    nn.TransformerEncoder,
    nn.TransformerEncoderLayer,
    nn.Embedding,
    nn.EmbeddingBag,
)


def _same(tensor: Tensor) -> Tensor:
    """Keep a tensor, unless it was made in inference mode, which autograd refuses."""
    return tensor.clone() if tensor.is_inference() else tensor


def _shared(tensor: Tensor) -> Tensor:
    return _same(tensor).detach()


class _Copier:
    """Copies the modules first, then points their attributes and hooks at the copies."""

    def __init__(self, parameter: Convert, buffer: Convert, hooks: tuple[str, ...]) -> None:
        self.parameter, self.buffer, self.hooks = parameter, buffer, hooks
        self.copies: dict[int, Any] = {}
        self.twins: list[nn.Module] = []

    def run(self, root: nn.Module) -> nn.Module:
        copied = self._module(root)
        for twin in self.twins:
            if isinstance(twin, torch.jit.ScriptModule):
                continue
            state = vars(twin)
            for name in self.hooks:
                hooks = state.get(name)
                state[name] = OrderedDict(self._point(hooks)) if hooks else OrderedDict()
            if isinstance(twin, nn.RNNBase):
                state["_flat_weights"] = [getattr(twin, n, None) for n in twin._flat_weights_names]
                state["_flat_weight_refs"] = [None] * len(twin._flat_weights_names)
            elif "forward" in state or not type(twin).__module__.startswith("torch.nn.modules"):
                for name in state.keys() - BOOKKEEPING:
                    if type(value := state[name]) not in _SIMPLE:
                        state[name] = self._point(value)
        return copied

    def _module(self, module: nn.Module) -> nn.Module:
        twin: nn.Module | None = self.copies.get(id(module))
        if twin is not None:
            return twin
        if (inner := bare(module)) is not module:
            twin = self.copies[id(module)] = self._module(inner)
            return twin
        if isinstance(module, torch.jit.ScriptModule):
            twin = self.copies[id(module)] = copy.deepcopy(module)
            for tensor in (*twin.parameters(), *twin.buffers()):
                tensor.data = self.parameter(tensor).data
            self.twins.append(twin)
            return twin
        twin = self.copies[id(module)] = object.__new__(type(module))
        self.twins.append(twin)
        state = vars(module).copy()  # Copying a dict whole is much faster than filling one.
        object.__setattr__(twin, "__dict__", state)
        state.pop("_compiled_call_impl", None)
        # A forward pass may write to any buffer, except BatchNorm's in eval mode.
        quiet = self.buffer is Tensor.clone and "track_running_stats" in state
        parameters, buffers, children = state["_parameters"], state["_buffers"], state["_modules"]
        state["_parameters"] = self._tensors(parameters, self.parameter) if parameters else {}
        state["_buffers"] = (
            self._tensors(buffers, _same if quiet else self.buffer) if buffers else {}
        )
        state["_non_persistent_buffers_set"] = set(state["_non_persistent_buffers_set"])
        state["_modules"] = own = {}
        for name, child in children.items():
            own[name] = None if child is None else self._module(child)
        return twin

    def _tensors(self, tensors: dict[str, Tensor | None], convert: Convert) -> dict[str, Any]:
        converted = tensors.copy()
        for name, tensor in tensors.items():
            if tensor is not None:
                converted[name] = self.copies[id(tensor)] = convert(tensor)
        return converted

    def _point(self, value: Any, depth: int = 4) -> Any:
        """Return `value` itself, unless it refers to something that was copied."""
        if id(value) in self.copies:
            return self.copies[id(value)]
        kind = type(value)
        if not depth or kind in _SIMPLE:
            return value
        if kind in (list, tuple, dict, OrderedDict):
            parts = list(value.values() if isinstance(value, dict) else value)
            pointed = [self._point(part, depth - 1) for part in parts]
            if all(new is old for new, old in zip(pointed, parts, strict=True)):
                return value
            return kind(zip(value, pointed, strict=True) if isinstance(value, dict) else pointed)
        if kind is types.MethodType and id(value.__self__) in self.copies:
            return types.MethodType(value.__func__, self.copies[id(value.__self__)])
        if kind is functools.partial:
            function, args, keywords = self._point((value.func, value.args, value.keywords), depth)
            return functools.partial(function, *args, **keywords)
        if kind is types.FunctionType:
            if uncompiled := getattr(value, "_torchdynamo_orig_callable", None):
                return self._point(uncompiled, depth - 1)
            return self._closure(value, depth)
        return value

    def _closure(self, function: types.FunctionType, depth: int) -> types.FunctionType:
        cells = list(function.__closure__ or ())
        for position, cell in enumerate(cells):
            if cell != types.CellType():  # An empty cell has no contents to read.
                pointed = self._point(cell.cell_contents, depth - 1)
                if pointed is not cell.cell_contents:
                    cells[position] = types.CellType(pointed)
        if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
            return function
        twin = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin
