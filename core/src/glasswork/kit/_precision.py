"""The precision in which methods add things up."""

import torch
from torch import Tensor


def wide(tensor: Tensor) -> Tensor:
    """Give at least single precision, for sums."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
