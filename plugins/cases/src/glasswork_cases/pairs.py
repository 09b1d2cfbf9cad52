"""Products of every member with every row, and the lowest of them."""

import torch
from torch import Tensor

_WORTHWHILE = 2**26  # Multiplications. For fewer, setting oneDNN up costs more than it saves.
_GROUP = 32


def inner(many: Tensor, few: Tensor) -> Tensor:
    """Give `many @ few.T`. As a convolution it runs on oneDNN, which on AMD is twice as fast."""
    if not many.is_cpu or many.dtype != torch.float32 or many.numel() * len(few) < _WORTHWHILE:
        return many @ few.T
    pixels = many[None, None].movedim(3, 1)
    # Dilating one pixel changes nothing, but keeps torch from going back to a matrix product.
    return torch.conv2d(pixels, few[:, :, None, None], dilation=2).movedim(1, 3)[0, 0]


def lowest(prices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Give the (n, count) lowest of each column of (C, n) prices, in order, and their places.

    They lie in the `count` groups with the lowest minima, and minima are cheaper than a selection.
    """
    size, groups = len(prices), len(prices) // _GROUP
    if groups < 2 * count:
        return prices.T.topk(min(count, size), largest=False)
    whole, every = groups * _GROUP, torch.arange(size, device=prices.device)
    minima = prices[:whole].unflatten(0, (groups, _GROUP)).amin(1)
    best = minima.T.topk(count, largest=False, sorted=False).indices
    inside = (_GROUP * best[..., None] + every[:_GROUP]).flatten(1)
    places = torch.cat([inside, every[whole:].expand(len(best), -1)], 1)
    values, order = prices.T.gather(1, places).topk(count, largest=False)
    return values, places.gather(1, order)
