"""Ways to see a broken guarantee."""

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors


class ConformanceError(AssertionError):
    """A plugin broke a guarantee. The message starts with the name of each check that failed."""


def assert_same(one: Any, other: Any, tolerance: float = 0.0, where: str = "result") -> None:
    """Compare two results in depth. `tolerance` is relative to an array's largest entry."""
    if isinstance(one, nn.Module):
        one, other = one.state_dict(), other.state_dict()
    elif hasattr(one, "iloc"):
        one, other = ({"index": f.index.to_numpy(), **f.to_dict("list")} for f in (one, other))
    elif callable(getattr(one, "adjacency", None)):
        one, other = ({n: dict(edges) for n, edges in g.adjacency()} for g in (one, other))
    elif attrs.has(type(one)):
        names = [f.name for f in attrs.fields(type(one)) if not f.name.startswith("_")]
        one, other = ({name: getattr(side, name) for name in names} for side in (one, other))
    if isinstance(one, Mapping):
        if set(one) != set(other):
            raise ConformanceError(f"{where} has keys {[*one]} and {[*other]}.")
        for key in one:
            assert_same(one[key], other[key], tolerance, f"{where}.{key}")
    elif isinstance(one, list | tuple) and not (one and all(type(v) is float for v in one)):
        assert_same(dict(enumerate(one)), dict(enumerate(other)), tolerance, where)
    elif isinstance(one, Tensor | np.ndarray | float | list | tuple):
        a, b = (v.detach().cpu().double() if isinstance(v, Tensor) else v for v in (one, other))
        a, b = np.asarray(a), np.asarray(b)
        if a.shape != b.shape:
            raise ConformanceError(f"{where} has shapes {a.shape} and {b.shape}.")
        if a.dtype.kind != "f":
            return assert_same(a.ravel().tolist(), b.ravel().tolist(), tolerance, where)
        slack = tolerance * (np.abs(a[np.isfinite(a)]).max(initial=0) + 1e-3)
        if not np.allclose(a, b, rtol=0, atol=slack, equal_nan=True):
            raise ConformanceError(f"{where} differs by {np.abs(a - b).max():.3g}.")
    elif one != other and not callable(one):
        raise ConformanceError(f"{where} is {one!r} and {other!r}.")


def _snapshot(module: nn.Module) -> dict[str, Any]:
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return {
        "weights": {name: t.detach().clone() for name, t in tensors},
        "types": {name: f"{t.dtype} on {t.device}" for name, t in tensors},
        "requires_grad": {name: t.requires_grad for name, t in tensors},
        "grad": {name: [] if t.grad is None else [t.grad.clone()] for name, t in tensors},
        "training": {name: layer.training for name, layer in module.named_modules()},
        "hooks": {
            name: [list(hooks) for key, hooks in vars(layer).items() if key.endswith("_hooks")]
            for name, layer in module.named_modules()
        },
    }


@contextmanager
def untouched(module: nn.Module) -> Iterator[None]:
    """Fail if the block, even by raising, leaves a module's weights, flags or hooks changed."""
    before = _snapshot(module)
    try:
        yield
    finally:
        assert_same(before, _snapshot(module), where="the user's model was changed: its state")


@contextmanager
def generators_untouched() -> Iterator[None]:
    """Fail if the block draws from, or seeds, a global random generator."""

    def states() -> tuple[Any, ...]:
        numpy = np.random.get_state()  # noqa: NPY002
        return torch.get_rng_state().tolist(), repr(numpy[2:]), bytes(numpy[1]), random.getstate()  # type: ignore[index]

    before = states()
    yield
    if states() != before:
        raise ConformanceError("a global random generator moved. Draw from one made from `seed`.")


class _MetaDefault(TorchFunctionMode):
    def __init__(self, exempt: tuple[str, ...]) -> None:
        super().__init__()
        self.exempt = exempt

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _device_constructors() and kwargs.get("device") is None:
            frame = sys._getframe(1)
            while frame.f_code.co_name == "__torch_function__" and frame.f_back:
                frame = frame.f_back
            keeps = func in (torch.as_tensor, torch.asarray) and isinstance(args[0], Tensor)
            if not keeps and not frame.f_globals["__name__"].startswith(self.exempt):
                kwargs["device"] = "meta"
        return func(*args, **kwargs)


@contextmanager
def stray_tensors(exempt: tuple[str, ...] = ("captum", "torch", "transformers")) -> Iterator[None]:
    """Make `meta` the default device, so that a tensor made without a device fails on a CPU too.

    The default is suspended for tensors made by the `exempt` packages, whose code expects a CPU:
    Captum, and torch's own data loaders and layers.
    """
    with _MetaDefault(exempt):
        yield
