"""Objects as JSON plus tensors. `_decode` is the way back; docs/files.md describes the format."""

import datetime as dt
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from glasswork._columns import is_frame
from glasswork._errors import FileError
from glasswork._isolate import BOOKKEEPING, bare
from glasswork._model import Model
from glasswork._outputs import Output
from glasswork._saveable import NAMES


class CodeError(FileError):
    """A value is code, or an object of a class that no plugin registered."""


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """List the weights and buffers by name, with a tied one under each of its names."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def outline(module: nn.Module) -> dict[str, dict[str, str]]:
    """Describe the layers of torch's own classes, to recognise the architecture again."""
    return {
        name: {
            "type": type(layer).__name__,
            **{
                key: str(getattr(layer, key))
                for key in ("stride", "dilation")
                if key in vars(layer)
            },
        }
        for name, layer in module.named_modules()
        if type(layer).__module__.startswith("torch.nn.modules")
    }


class Encoder:
    """Turns a value into JSON, collecting its tensors on the side."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._seen: dict[int, tuple[int, object]] = {}
        self._output_names: dict[int, str] = {}

    def encode(self, value: Any) -> Any:
        """Encode anything but code."""
        if isinstance(value, np.generic):
            value = value.item() if value.dtype.kind not in "mM" else np.asarray(value)
        if isinstance(value, float) and not np.isfinite(value):
            return {"is": "float", "text": str(value)}
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, nn.Module):
            return self._module(bare(value))
        if type(value) in NAMES:
            return self._object(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, tuple | set | frozenset):
            kind = "tuple" if isinstance(value, tuple) else "set"
            return {"is": kind, "items": self.encode(list(value))}
        if isinstance(value, Mapping):
            return {"is": "dict", "items": self.encode([list(pair) for pair in value.items()])}
        return self._scientific(value)

    def _scientific(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "mM":
                items = self._tensor(torch.from_numpy(value.astype(np.int64)))
            elif value.dtype.kind in "biuf":
                items = self._tensor(torch.from_numpy(value.copy()))
            else:
                items = self.encode(value.reshape(-1).tolist())
            return {"is": "array", "dtype": value.dtype.str, "shape": value.shape, "items": items}
        if is_frame(value):
            columns = [value.iloc[:, i] for i in range(value.shape[1])]
            parts = {
                "columns": [(column.to_numpy(), str(column.dtype)) for column in columns],
                "axes": [(axis.to_numpy(), list(axis.names)) for axis in value.axes],
            }
            return {"is": "frame", **{key: self.encode(part) for key, part in parts.items()}}
        if "pandas" in sys.modules and (value is sys.modules["pandas"].NA):
            return None
        if isinstance(value, dt.date):
            return {"is": "date", "text": value.isoformat()}
        if "networkx" in sys.modules and isinstance(value, sys.modules["networkx"].Graph):
            import networkx as nx

            return {"is": "graph", "items": self.encode(nx.node_link_data(value, edges="edges"))}
        if (name := getattr(value, "__name__", "")) in ("relu", "gelu") and (
            value is getattr(nn.functional, name)
        ):
            return {"is": "activation", "name": name}
        raise CodeError(
            f"Cannot save a {type(value).__name__}: files hold no code, and its class is not "
            "registered with @gw.saveable."
        )

    def _tensor(self, tensor: Tensor) -> dict[str, Any]:
        key = str(len(self.tensors))
        copied = tensor.detach().to_dense().cpu()
        self.tensors[key] = copied.clone(memory_format=torch.contiguous_format)
        if isinstance(tensor, nn.Parameter):
            return {"is": "parameter", "key": key, "trains": tensor.requires_grad}
        return {"is": "tensor", "key": key}

    def _object(self, value: Any) -> dict[str, Any]:
        fields = {}
        if isinstance(value, Model):
            self._output_names |= {id(o.select): name for name, o in value.outputs.items()}
        for field in attrs.fields(type(value)):
            if not field.init or not hasattr(
                type(value) if field.name[0] == "_" else value, field.alias
            ):
                continue
            before = self._mark()
            try:
                fields[field.alias] = self.encode(getattr(value, field.alias))
            except CodeError:
                if not isinstance(value, Model | Output) or field.alias not in FROM_BASE:
                    raise
                self._rewind(before)
                name = self._output_names.get(id(getattr(value, field.alias)))
                fields[field.alias] = {"is": "from base", "field": field.alias, "output": name}
        return {"is": "object", "class": NAMES[type(value)], "fields": fields}

    def _hooks(self, layers: Iterable[tuple[str, nn.Module]]) -> Any:
        """Encode the forward hooks that plugins set. Users' own come with their code."""
        hooks = [[name, hook] for name, layer in layers for hook in layer._forward_hooks.values()]
        return self.encode([pair for pair in hooks if type(pair[1]) in NAMES])

    def _mark(self) -> tuple[int, int]:
        return len(self.tensors), len(self._seen)

    def _rewind(self, mark: tuple[int, int]) -> None:
        self.tensors = dict(list(self.tensors.items())[: mark[0]])
        self._seen = dict(list(self._seen.items())[: mark[1]])

    def _module(self, module: nn.Module) -> dict[str, Any]:
        """Encode a module whole if its class is known, and otherwise only its tensors."""
        if id(module) in self._seen:
            return {"is": "same module", "number": self._seen[id(module)][0]}
        cls, number = type(module), len(self._seen)
        cls = nn.Linear if cls is nn.modules.linear.NonDynamicallyQuantizableLinear else cls
        self._seen[id(module)] = (number, module)
        before = self._mark()
        own = module._forward_hooks.values()
        hooked = module._forward_pre_hooks or any(type(hook) not in NAMES for hook in own)
        if cls in NAMES or (getattr(nn, cls.__name__, None) is cls and not hooked):
            state = {k: v for k, v in vars(module).items() if k not in _NOT_SAVED}
            members = {**module._parameters, **module._buffers, **module._modules}
            try:
                return {
                    "is": "module",
                    "number": number,
                    "class": NAMES.get(cls, f"torch.nn.{cls.__name__}"),
                    "attributes": {name: self.encode(value) for name, value in state.items()},
                    "members": [[name, self.encode(value)] for name, value in members.items()],
                    "buffers": list(module._buffers),
                    "hooks": self._hooks([("", module)]),
                    "transient": sorted(module._non_persistent_buffers_set),
                }
            except CodeError:
                if cls in NAMES:
                    raise
                self._rewind(before)
        return {
            "is": "weights",
            "number": number,
            "class": cls.__name__,
            "outline": outline(module),
            "hooks": self._hooks(module.named_modules()),
            "tensors": {name: self._tensor(t) for name, t in tensors_of(module).items()},
        }


FROM_BASE = ("select", "call", "reader", "transform")
_NOT_SAVED = {*BOOKKEEPING, "_flat_weights", "_flat_weight_refs", "_compiled_call_impl"}
