"""The distributions p(x | z). Each scores the decoder's output, and turns it into features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import glasswork as gw
from glasswork_vadesc.inputs import Cells

# Without a floor under the variance, a column that is copied exactly would score without limit.
_COLUMN_FLOOR, _COMPONENT_FLOOR = 1e-2, 1e-3


def _normal(error: Tensor, variance: Tensor) -> Tensor:
    return (variance.log() / -2).addcmul(error * error, -0.5 / variance)


@gw.saveable("vadesc.components_likelihood")
class Components(nn.Module):
    """A Gaussian with one learnt variance, over the leading principal components.

    `limits` holds each feature's least and greatest training value.
    """

    mean: Tensor
    axes: Tensor
    limits: Tensor

    def __init__(self, mean: Tensor, axes: Tensor, limits: Tensor, variance: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("axes", axes)
        self.register_buffer("limits", limits)
        self.log_variance = nn.Parameter(variance.log())

    def forward(self, decoded: Tensor, target: Tensor) -> Tensor:
        """Give log p(x | z) up to a constant, (N,)."""
        return _normal(decoded - target, self.log_variance.exp() + _COMPONENT_FLOOR).sum(1)

    def expected(self, decoded: Tensor, *, draw: bool = False) -> Tensor:
        """Give the mean features, (N, width). They serve as a draw too, which noise would blur."""
        return (self.mean + decoded @ self.axes.T).clamp(self.limits[0], self.limits[1])


@gw.saveable("vadesc.mixed_likelihood")
class Mixed(nn.Module):
    """Gaussian numbers, Bernoulli flags and categorical levels. A missing cell is not scored.

    A target is an encoded row with NaN for what is missing.
    """

    groups: Tensor
    flags: Tensor
    discrete: Tensor
    shares: Tensor
    steps: Tensor

    def __init__(self, cells: Cells) -> None:
        super().__init__()
        flags = cells.binary[cells.owners] & (cells.levels < 0)
        discrete = flags | (cells.levels >= 0)
        low, high = cells.low[cells.owners], cells.high[cells.owners]
        # A discrete target is (its indicator - share) * step.
        shares = torch.where(flags, (cells.mean - low) / (high - low), cells.mean)
        shares = shares.where(discrete, 0.5)
        buffers = {
            "groups": ((cells.owners[:, None] == cells.owners) & discrete).float(),
            "flags": flags.float(),
            "discrete": discrete,
            "shares": shares,
            "steps": torch.where(flags, (high - low) / cells.scale, 1),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.log_variance = nn.Parameter(torch.full_like(shares, -0.7))

    def _log_probabilities(self, decoded: Tensor) -> tuple[Tensor, Tensor]:
        """Give those of each level, and of a flag's being off. An output of 0 gives the shares."""
        shares = self.shares.clamp(1e-4, 1 - 1e-4)
        logits = (shares / (1 - self.flags * shares)).log().addcmul(decoded, 5 / self.steps)
        logits = logits.clamp(-30, 30)
        total = torch.addmm(self.flags + ~self.discrete, logits.exp(), self.groups).log()
        return logits - total, -total

    def forward(self, decoded: Tensor, target: Tensor) -> Tensor:
        """Give log p(x | z) up to a constant, (N,)."""
        missing, target = target.isnan(), target.nan_to_num()
        on, off = self._log_probabilities(decoded)
        indicator = self.shares.addcdiv(target, self.steps)
        levels = (indicator * on).addcmul(self.flags * (1 - indicator), off)
        numbers = _normal(decoded - target, self.log_variance.exp() + _COLUMN_FLOOR)
        return torch.where(self.discrete, levels, numbers).masked_fill(missing, 0).sum(1)

    def expected(self, decoded: Tensor, *, draw: bool = False) -> Tensor:
        """Give the mean of the encoded row, or a row that `Cells` turns into a draw."""
        on, off = self._log_probabilities(decoded)
        chance = on.exp()
        if draw:  # Among a column's levels, the first of a race of exponential clocks wins.
            clocks = torch.empty(2, *on.shape, device="cpu").exponential_().log().to(on)
            lead = on - clocks[0]
            chance = torch.where(self.flags > 0, F.sigmoid(lead - off + clocks[1]), lead)
            noise = torch.randn(on.shape, device="cpu").to(on)
            decoded = decoded + noise * (self.log_variance.exp() + _COLUMN_FLOOR).sqrt()
        return torch.where(self.discrete, (chance - self.shares) * self.steps, decoded)
