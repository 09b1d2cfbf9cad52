"""The lowest few of many prices."""

import torch
from torch import Tensor

_GROUP = 32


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
