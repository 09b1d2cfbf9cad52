"""What stands in for an entry that a mask removes. Series are (N, time, features) here."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_REACH = 6  # In standard deviations. A weight beyond it is below 2e-8.
_LEAST_EXPONENT = -40.0  # Keeps the weights out of the slow range of subnormal numbers.


def blur(x: Tensor, present: Tensor, mask: Tensor, sigma: float) -> Tensor:
    """Smooth each entry over time, with a Gaussian of deviation `sigma * (1 - mask)`.

    Entries whose `present` is 0 must be 0 in `x`, and have no weight.
    """
    length = x.shape[1]
    reach = min(math.ceil(_REACH * sigma), length - 1)
    padded = F.pad(torch.stack([x, present.expand_as(x)]), (0, 0, reach, reach))
    exponent = -0.5 / (sigma * (1 - mask)).square().clamp(min=1e-4)
    sums = torch.stack([x, torch.ones_like(x)])  # Of the values, and of their weights.
    for offset in range(1, reach + 1):
        weight = (exponent * offset**2).clamp_(min=_LEAST_EXPONENT).exp_()
        for start in (reach - offset, reach + offset):
            sums.addcmul_(weight, padded[:, :, start : start + length])
    return torch.where(mask < 1, sums[0] / sums[1], x)


def moving_mean(x: Tensor, present: Tensor, before: int, after: int) -> Tensor:
    """Average the present entries from `before` steps earlier to `after` steps later."""
    length = x.shape[1]
    times = torch.arange(length, device=x.device)
    first, end = (times - before).clamp(min=0), (times + after + 1).clamp(max=length)
    sums = F.pad(torch.stack([x, present]).double().cumsum(2), (0, 0, 1, 0))
    total, count = (sums[:, :, end] - sums[:, :, first]).unbind()
    return (total / count.clamp(min=1)).to(x.dtype)
