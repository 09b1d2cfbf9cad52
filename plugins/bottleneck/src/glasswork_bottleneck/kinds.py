"""Views of different kinds, such as two projections, each with a first layer of its own.

A view's kind is read from its content and never from its position, so that rows may still have any
number of views in any order.
"""

from typing import Self

import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork_bottleneck.views import Packed

_MOST_KINDS, _FEWEST_ROWS, _SAMPLE, _RANK, _LEAST_ACCURACY = 16, 200, 1024, 4, 0.75


@gw.saveable("bottleneck.router")
class Router(nn.Module):
    """Appends to each view's features its likeliest kind, under probabilistic PCA of each kind."""

    means: Tensor
    directions: Tensor
    noise: Tensor
    variances: Tensor

    def __init__(self, views: Tensor) -> None:
        """Fit on (kinds, N, width) features."""
        super().__init__()
        _, count, width = views.shape
        centred = views - (means := views.mean(1, keepdim=True))
        _, values, directions = torch.svd_lowrank(centred, min(_RANK, width))
        variances, total = values.square() / count, centred.square().sum((1, 2)) / count
        noise = (total - variances.sum(1)) / max(width - _RANK, 1)
        noise = noise.clamp(min=1e-3 * float(total.mean()) / width + 1e-12)[:, None]
        self.register_buffer("means", means)
        self.register_buffer("directions", directions)
        self.register_buffer("noise", noise)
        self.register_buffer("variances", torch.maximum(variances, noise)[:, None])

    @classmethod
    def find(cls, views: Packed) -> Self | None:
        """Give a router if the positions of the rows with all views can be told apart."""
        if views.mask is None or not 1 < (count := views.mask.shape[1]) <= _MOST_KINDS:
            return None
        if len(complete := views.mask.all(1).nonzero()[:, 0]) < _FEWEST_ROWS:
            return None
        sample = views.take(complete[:: -(-len(complete) // _SAMPLE)]).padded().transpose(0, 1)
        router, others = cls(sample[:, ::2]), sample[:, 1::2]
        found = router.kinds(others.flatten(0, 1)).view(count, -1)
        right = found == torch.arange(count, device=found.device)[:, None]
        return router if float(right.float().mean()) >= _LEAST_ACCURACY else None

    def kinds(self, x: Tensor) -> Tensor:
        """Give the (M,) kinds of (M, width) features."""
        means = self.means[:, 0]
        distance = x.square().sum(1) - 2 * means @ x.T + means.square().sum(1, keepdim=True)
        along = torch.einsum("md,kdr->kmr", x, self.directions) - self.means @ self.directions
        ratio = self.noise[..., None] / self.variances
        left = (distance - (along.square() * (1 - ratio)).sum(2)) / self.noise
        return (left + x.shape[1] * self.noise.log() - ratio.log().sum(2)).argmin(0)

    def forward(self, x: Tensor) -> Tensor:
        """Map (M, width) to (M, width + 1)."""
        return torch.cat([x, self.kinds(x.detach())[:, None].to(x.dtype)], 1)


@gw.saveable("bottleneck.specialists")
class Specialists(nn.Module):
    """A linear layer for each kind. A view passes only its own, so this costs what one does."""

    def __init__(self, kinds: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for _ in range(kinds))

    def forward(self, x: Tensor, counts: list[int] | None = None) -> Tensor:
        """Map (M, inputs + 1), as a router gives it, to (M, outputs).

        Views that are sorted by kind come with the `counts` of each, which spares a GPU the wait.
        """
        if counts is None:
            kinds, order = x[:, -1].long().sort(stable=True)
            outputs = self.forward(x.index_select(0, order), kinds.bincount().tolist())
            return outputs.index_select(0, order.argsort())
        groups = zip(self.layers, x[:, :-1].split_with_sizes(counts), strict=False)
        return torch.cat([layer(group) for layer, group in groups])
