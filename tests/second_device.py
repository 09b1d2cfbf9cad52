"""A pretend accelerator, which computes on the CPU but is as strict about devices as CUDA.

`python -m tests.second_device [method ...]` runs each method's conformance case on it. That shows
tensors left on the wrong device, and nothing about CUDA's kernels, memory or speed. `COUNTS` has
the operators launched so far, and the calls for which CUDA would make the host wait. torch cannot
unregister a device, so this needs a process of its own.
"""

import contextlib
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import glasswork as gw
from glasswork.testing import assert_same
from tests.test_conformance import inputs_of

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_rng_state = lambda *_: torch.get_rng_state()
torch.pretend.set_rng_state = lambda state, *_: torch.set_rng_state(state)
DEVICE, aten = torch.device("pretend", 0), torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These read a status or a size back on CUDA, though torch does not tag them so.
CHECKED = {
    *(aten._linalg_check_errors, aten.cholesky_inverse, aten.cholesky_solve),
    *(aten._linalg_eigh, aten._linalg_svd, aten.linalg_pinv, aten.linalg_matrix_exp),
}
READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
FREE = ("empty", "new_empty", "_unsafe_view", "squeeze_", "unsqueeze_")  # They run no kernel.
COUNTS = Counter()


class Remote(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        made = Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return compute(func, args, kwargs or {})

    def __deepcopy__(self, memo):
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        return (
            torch.nn.Parameter(copied, self.requires_grad) if "_is_param" in vars(self) else copied
        )

    def as_subclass(self, cls):
        return self.held.as_subclass(cls)

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Remote({self.held})"


def waits(func, args, kwargs, crosses):
    """Tell whether CUDA would make the host wait for this call."""
    if func.overloadpacket in INDEXING:  # A mask's entries are counted, and other indices copied.
        given = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool or not isinstance(index, Remote) for index in given)
    if crosses:
        return not (kwargs.get("non_blocking") or (func is aten.copy_.default and any(args[2:])))
    sized = kwargs.get("output_size") is not None
    return func.overloadpacket in CHECKED or (bool(READING & set(func.tags)) and not sized)


def compute(func, args, kwargs):
    values = pytree.tree_leaves((args, kwargs))
    remote, wanted = any(isinstance(v, Remote) for v in values), kwargs.get("device")
    arrives = remote if wanted is None else wanted.type == DEVICE.type
    if not (remote or arrives):
        return func(*args, **kwargs)
    local = [v for v in values if type(v) in (Tensor, torch.nn.Parameter) and v.ndim]
    if func.overloadpacket in INDEXING and isinstance(args[0], Remote):
        local = [v for v in local if not any(v is index for index in args[1])]
    if remote and local and func.overloadpacket is not aten.copy_:
        raise RuntimeError(f"{func} got tensors on two devices.")
    if arrives and kwargs.get("generator") is not None:
        raise RuntimeError(f"{func} got a CPU generator.")
    crosses = func.overloadpacket in (aten.copy_, aten._to_copy) and (
        not (remote and arrives) or local
    )
    COUNTS["waits"] += waits(func, args, kwargs, crosses)
    COUNTS["launches"] += not (func.is_view or func.__name__.startswith(FREE))
    inner, options = pytree.tree_map_only(Remote, lambda v: v.held, (args, kwargs))
    result = func(*inner, **options | ({} if wanted is None else {"device": torch.device("cpu")}))
    if func.overloadpacket is aten.copy_:
        return args[0]
    if not arrives:
        return result
    with torch.utils._python_dispatch._disable_current_modes():
        return return_and_correct_aliasing(
            func, args, kwargs, pytree.tree_map_only(Tensor, Remote, result)
        )


class Operators(TorchDispatchMode):
    """With `own_draws`, a seed gives other random numbers than on the CPU, as it does on CUDA."""

    def __init__(self, own_draws):
        super().__init__()
        self.own_draws = own_draws

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = compute(func, args, kwargs or {})
        drawn = torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, Remote)
        return compute(func, args, kwargs or {}) if drawn and self.own_draws else result


class Constructors(TorchFunctionMode):
    """Makes tensors from lists and arrays on the CPU, as torch does that past `Operators`."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.lstm, torch.gru) and isinstance(args[0], Remote):  # No CPU twin.
            made = func(*pytree.tree_map_only(Tensor, Tensor.cpu, args))
            return tuple(part.to(DEVICE) for part in made)
        if func is Tensor.new_tensor:
            func, like, args = torch.tensor, args[0], args[1:]
            kwargs = {"dtype": like.dtype, "device": like.device, **kwargs}
        if func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], Tensor):
            device = kwargs.get("device") or "cpu"
            return func(*args, **kwargs | {"device": "cpu"}).to(device)
        if func in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[0], Remote):
            index = tuple(map(_index, args[1] if isinstance(args[1], tuple) else args[1:2]))
            numbers = [v for v in args[2:] if not isinstance(v, Tensor)]
            values = [torch.tensor(v, dtype=args[0].dtype).to(DEVICE) for v in numbers] or args[2:]
            args = (args[0], index, *values)
        return func(*args, **kwargs)


def _index(part):
    if isinstance(part, list | range | np.ndarray):
        return torch.as_tensor(part, dtype=None if len(part) else torch.long)
    return part


@contextlib.contextmanager
def switched_on(own_draws=False):
    with Operators(own_draws), Constructors(), torch.autograd.set_multithreading_enabled(False):
        yield


def check(method):
    """Run a case there. An explanation must equal the CPU's, and a model must stay there."""
    model, data, x, settings = inputs_of(method)
    with switched_on():
        if method.verb == "fit":
            value = gw.fit(method.cls, data, device=DEVICE, **settings)
        else:
            moved = gw.wrap(model).to(DEVICE)
            value = getattr(gw, method.verb)(method.cls, moved, data, **settings)
        if isinstance(value, gw.Model):
            assert all(value.output(name).predict(x).device == DEVICE for name in value.outputs)
            assert "could not be shown" not in value.report._repr_html_()
            return
    expected = gw.explain(method.cls, model, data, **settings)
    assert_same(expected.to_frame(), value.to_frame(), 2e-3)


def check_strictness():
    with switched_on():
        there = torch.ones(2, device=DEVICE)
        with pytest.raises(RuntimeError, match="two devices"):
            there + torch.ones(2)
        with pytest.raises(RuntimeError, match="two devices"):
            torch.ones(2)[there.long()]
        with pytest.raises((RuntimeError, TypeError)):
            there.numpy()
        for expected, call in [
            (0, lambda: there[there.long()] * torch.ones(2).to(DEVICE, non_blocking=True)),
            (0, lambda: torch.linalg.solve_ex(there.diag(), there)),
            (1, lambda: torch.linalg.solve(there.diag(), there)),
            (1, lambda: bool(there.any())),
            (1, lambda: there[there > 0]),
            (1, lambda: there[[0]]),
            (1, lambda: there.new_tensor([1])),
            (1, there.unique),
            (1, there.tolist),
        ]:
            before = COUNTS["waits"]
            call()
            assert COUNTS["waits"] - before == expected


if __name__ == "__main__":
    check_strictness()
    failed = {}
    for method in gw.methods():
        if not sys.argv[1:] or {method.name, method.plugin} & set(sys.argv):
            try:
                check(method)
            except Exception as error:
                failed[f"{method.verb} {method.name}"] = error
    if failed:
        raise ExceptionGroup(f"Failed: {', '.join(failed)}", list(failed.values()))
