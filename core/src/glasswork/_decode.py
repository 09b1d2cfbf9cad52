"""JSON plus tensors as objects. Only registered classes and torch's own layers are ever made."""

import datetime as dt
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glasswork._encode import FROM_BASE, outline, tensors_of
from glasswork._errors import FileError, listing
from glasswork._isolate import BOOKKEEPING, duplicate
from glasswork._model import Model
from glasswork._registry import registry
from glasswork._saveable import CLASSES, NAMES


class Decoder:
    """Rebuilds what `Encoder` wrote, taking users' code from the `bases`."""

    def __init__(self, tensors: Mapping[str, Tensor], bases: Sequence[Model]) -> None:
        self.tensors, self.bases = tensors, bases
        self._modules: dict[int, nn.Module] = {}
        self._taken: set[int] = set()

    def decode(self, node: Any) -> Any:
        """Decode one node."""
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        items = self.decode(node.get("items"))
        match node["is"]:
            case "float":
                return float(node["text"])
            case "tuple" | "set" | "dict" as kind:
                return {"tuple": tuple, "set": set, "dict": dict}[kind](items)
            case "tensor":
                return self.tensors[node["key"]]
            case "parameter":
                return nn.Parameter(self.tensors[node["key"]], node["trains"])
            case "array":
                return _array(items, np.dtype(node["dtype"])).reshape(node["shape"])
            case "frame":
                return _frame(self.decode(node["columns"]), self.decode(node["axes"]))
            case "date":
                cls = dt.datetime if "T" in node["text"] else dt.date
                return None if node["text"] == "NaT" else cls.fromisoformat(node["text"])
            case "graph":
                import networkx as nx

                return nx.node_link_graph(items, edges="edges")
            case "activation":
                return {"relu": nn.functional.relu, "gelu": nn.functional.gelu}[node["name"]]
            case "object" if not issubclass(made := _class(node["class"]), nn.Module):
                return made(**{name: self.decode(part) for name, part in node["fields"].items()})
            case "from base":
                return self._from_base(node["field"], node["output"])
            case "same module":
                return self._modules[node["number"]]
            case "module" | "weights" as kind:
                module = self._module(node) if kind == "module" else self._weights(node)
                self._modules[node["number"]] = module
                for layer, hook in self.decode(node["hooks"]):
                    _owner(module, layer).register_forward_hook(hook)
                return module.eval()
        raise ValueError(f"unknown entry {node['is']!r}")

    def _from_base(self, field: str, output: str | None) -> Any:
        for base in self.bases if field in FROM_BASE else ():
            if field == "select":
                code = {name: o.select for name, o in base.outputs.items() if callable(o.select)}
                found = code.get(output or "") or (len(code) == 1 and next(iter(code.values())))
            else:
                found = getattr(base, field)
            if found:
                return found
        if field == "call":
            raise FileError(
                "The way this model is called is code, which files do not hold. Build the model as "
                "before and pass it, as in gw.load(path, base=treated - control)."
            )
        argument = "outputs" if field == "select" else "preprocess"
        raise FileError(
            f"The model's {argument}= is code, which files do not hold. Wrap the module as before "
            f"and pass it: gw.load(path, base=gw.wrap(module, {argument}=...))."
        )

    def _module(self, node: dict[str, Any]) -> nn.Module:
        cls = _class(node["class"])
        if not issubclass(cls, nn.Module):
            raise ValueError(f"{node['class']} is not a module")
        module = object.__new__(cls)
        nn.Module.__init__(module)
        for name, part in node["members"]:
            member = self.decode(part)
            if name in node["buffers"]:
                module.register_buffer(name, member, name not in node["transient"])
            elif isinstance(member, nn.Module):
                module._modules[name] = member
            else:
                module._parameters[name] = member
        state = {name: self.decode(part) for name, part in node["attributes"].items()}
        if any(name in BOOKKEEPING or callable(getattr(cls, name, None)) for name in state):
            raise ValueError(f"an attribute would replace part of {node['class']}")
        if isinstance(module, nn.RNNBase):
            state["_flat_weights"] = [module._parameters[n] for n in state["_flat_weights_names"]]
        module.__setstate__(state)
        return module

    def _weights(self, node: dict[str, Any]) -> nn.Module:
        """Put saved tensors into a copy of the first unused part of a base that they fit."""
        saved = {name: self.decode(part) for name, part in node["tensors"].items()}
        problem = ""
        for part in self._candidates():
            if type(part).__name__ != node["class"] or id(part) in self._taken:
                continue
            if found := _mismatch(part, saved, node["outline"]):
                problem = problem or found
                continue
            self._taken.add(id(part))
            module = duplicate(part, lambda tensor: tensor)
            for hooks in (layer._forward_hooks for layer in module.modules()):
                for key in [key for key, hook in hooks.items() if type(hook) in NAMES]:
                    del hooks[key]  # The base's edits are not the file's.
            for name in saved.keys() & tensors_of(module).keys():
                owner, _, leaf = name.rpartition(".")
                setattr(_owner(module, owner), leaf, saved[name])
            return module
        if not self.bases:
            raise FileError(
                f"The file holds the weights of a {node['class']}, but not its code. Build one and "
                "pass it: gw.load(path, base=module)."
            )
        given = listing(type(base.module).__name__ for base in self.bases)
        raise FileError(
            f"base= is the wrong model: the file needs a {node['class']}, "
            + (f"and in this one {problem}." if problem else f"but was given {given}.")
        )

    def _candidates(self) -> Iterator[nn.Module]:
        for base in self.bases:
            yield from base.module.modules()
            if isinstance(base.transform, nn.Module):
                yield from base.transform.modules()


def _owner(module: Any, path: str) -> Any:
    for name in filter(None, path.split(".")):
        module = getattr(module, name)
    return module


def _mismatch(module: nn.Module, saved: Mapping[str, Tensor], layers: Mapping[str, Any]) -> str:
    """Say why the saved tensors do not fit a module, if they do not."""
    own = tensors_of(module)
    weights = {name for name, t in (*own.items(), *saved.items()) if isinstance(t, nn.Parameter)}
    for name in sorted(weights | (own.keys() & saved.keys())):
        shapes = [tuple(side[name].shape) if name in side else "missing" for side in (own, saved)]
        if shapes[0] != shapes[1]:
            return f"{name} is {shapes[0]} where the file's is {shapes[1]}"
    for name, layer in outline(module).items():
        if any(layers.get(name, {}).get(key, value) != value for key, value in layer.items()):
            return f"{name} is {layer} where the file's is {layers[name]}"
    return ""


def _class(name: str) -> type:
    if name.startswith("torch.nn."):
        layer = getattr(nn, name.removeprefix("torch.nn."))
        if isinstance(layer, type) and issubclass(layer, nn.Module):
            return layer
    trouble = registry().trouble()  # Loading the plugins registers their classes.
    if name not in CLASSES:
        raise FileError(
            f"The file holds a {name!r}, which needs the plugin {name.partition('.')[0]!r}. "
            f"Install or upgrade it.{trouble}"
        )
    return CLASSES[name]


def _array(items: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(items, Tensor | np.ndarray):
        numbers = items.numpy() if isinstance(items, torch.Tensor) else items
        return numbers.view(dtype)
    objects = np.fromiter(items, dtype=object, count=len(items))
    return objects.astype(str) if dtype.kind == "U" else objects


def _frame(columns: list[Any], axes: list[Any]) -> Any:
    import pandas as pd

    index, names = (
        pd.MultiIndex.from_tuples(labels, names=names)
        if len(names) > 1
        else pd.Index(labels, name=names[0])
        for labels, names in axes
    )
    cells = {i: pd.Series(values).astype(dtype) for i, (values, dtype) in enumerate(columns)}
    return pd.DataFrame(cells, index=range(len(index))).set_axis(index).set_axis(names, axis=1)
