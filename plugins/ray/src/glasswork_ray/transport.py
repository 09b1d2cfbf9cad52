"""Models, batches and results as bytes, for a process that may have other devices."""

import io
from typing import Any

import torch
from ray import cloudpickle
from torch import Tensor


def _arrived(tensor: Tensor, from_gpu: bool, requires_grad: bool) -> Tensor:
    tensor = tensor.cuda() if from_gpu and torch.cuda.is_available() else tensor
    return tensor.requires_grad_(requires_grad)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Send GPU tensors by way of the CPU, and a slice without the rest of its storage."""
        if type(value) is Tensor and value.layout == torch.strided:
            sliced = value.untyped_storage().nbytes() > value.nbytes
            if sliced or value.is_cuda:
                own = value.detach().to("cpu", copy=True)
                return _arrived, (own, value.is_cuda, value.requires_grad)
        return super().reducer_override(value)


def pack(value: Any) -> bytes:
    """Pickle a value. Classes and functions of a script or notebook go along with it."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def unpack(packed: bytes) -> Any:
    """Undo `pack`. What was on a GPU goes to this process's, if it has one."""
    return cloudpickle.loads(packed)
