"""The clusters: a Gaussian in the latent space and a Weibull regression for each."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import glasswork as gw

LINEAR_FROM = 3.0  # A log cumulative hazard. Survival is 2e-9 there.


@gw.saveable("vadesc.gaussians")
class Gaussians(nn.Module):
    """The prior p(c) p(z | c), with full covariances."""

    BY_CLUSTER = ("logits", "means", "log_precisions", "shears")

    def __init__(self, weights: Tensor, means: Tensor, covariances: Tensor) -> None:
        super().__init__()
        factors = torch.linalg.inv(torch.linalg.cholesky(covariances)).mT
        diagonal = factors.diagonal(dim1=1, dim2=2)
        self.logits = nn.Parameter(weights.clamp_min(1e-12).log().float())
        self.means = nn.Parameter(means.float())
        self.log_precisions = nn.Parameter(diagonal.log().float())
        self.shears = nn.Parameter((factors / diagonal[:, None]).triu(1).float().contiguous())

    def factors(self) -> Tensor:
        """Give upper triangular matrices U, (K, J, J), such that U Uᵀ is the inverse covariance."""
        scales = self.log_precisions.exp()
        return scales.diag_embed().addcmul(self.shears.triu(1), scales[:, None])

    def forward(self, z: Tensor) -> Tensor:
        """Map (..., J) to log p(c) p(z | c), (..., K)."""
        white = torch.bmm(z.flatten(0, -2) - self.means[:, None], self.factors())
        distances = (white * white).sum(2).T.unflatten(0, z.shape[:-1])
        constant = self.log_precisions.sum(1) - z.shape[-1] / 2 * math.log(2 * math.pi)
        return torch.sub(self.logits.log_softmax(0) + constant, distances, alpha=0.5)

    def draw(self, cluster: int, noise: Tensor) -> Tensor:
        """Turn standard normal noise, (N, J), into draws from one cluster."""
        factor = self.factors()[cluster]
        spread: Tensor = torch.linalg.solve_triangular(factor, noise, upper=True, left=False)
        return self.means[cluster] + spread


@gw.saveable("vadesc.clock")
class Clock(nn.Module):
    """A rising, piecewise linear map of log time, which lets the baseline hazard bend.

    The first and last knots stay in place, so with two knots it changes nothing.
    """

    knots: Tensor

    def __init__(self, knots: Tensor, rises: Tensor) -> None:
        super().__init__()
        self.register_buffer("knots", knots)
        shares = knots.diff() / (knots[-1] - knots[0])
        self.bends = nn.Parameter((rises / rises.sum() / shares).log())

    def _images(self) -> Tensor:
        shares = (self.bends + self.knots.diff().log()).softmax(0)
        return self.knots[0].lerp(self.knots[-1], F.pad(shares.cumsum(0), (1, 0)))

    def forward(self, log_time: Tensor) -> tuple[Tensor, Tensor]:
        """Give the reading of the clock, and its slope."""
        return _interpolate(log_time, self.knots, self._images())

    def inverse(self, reading: Tensor) -> Tensor:
        """Give the log time of a reading."""
        return _interpolate(reading, self._images(), self.knots)[0]


def _interpolate(at: Tensor, knots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    piece = torch.bucketize(at.detach().contiguous(), knots.detach()[1:-1])
    slope = (values.diff() / knots.diff())[piece]
    return values[piece].addcmul(slope, at - knots[piece]), slope


@gw.saveable("vadesc.weibulls")
class Weibulls(nn.Module):
    """The survival model p(t | z, c). Times are logarithms, in the user's units.

    Time is read from `clock`. The scale is τ softplus(βᵀz + b). The unit τ is learnt: far below it
    the model is log-linear.

    Slopes and shapes are a shared part plus each cluster's own, so that they can be shrunk to
    agree. Parameters are in units of `spread` around `centre`, whatever the range of the times.
    """

    BY_CLUSTER = ("own_slopes", "intercepts", "own_log_shapes")

    centre: Tensor
    spread: Tensor

    def __init__(
        self, clusters: int, width: int, clock: Clock, centre: Tensor, spread: Tensor
    ) -> None:
        super().__init__()
        self.clock = clock
        self.register_buffer("centre", centre)
        self.register_buffer("spread", spread)
        self.slope = nn.Parameter(centre.new_zeros(width))
        self.own_slopes = nn.Parameter(centre.new_zeros(clusters, width))
        self.intercepts = nn.Parameter(centre.new_zeros(clusters))
        self.unit = nn.Parameter(centre.new_zeros(()))
        self.log_shape = nn.Parameter(centre.new_zeros(()))
        self.own_log_shapes = nn.Parameter(centre.new_zeros(clusters))

    def shapes(self) -> Tensor:
        """Give each cluster's Weibull shape, (K,)."""
        return (self.log_shape + self.own_log_shapes).clamp_max(4).exp()

    def forward(self, z: Tensor) -> Tensor:
        """Map (..., width) to the log scale under each cluster, (..., K)."""
        linear = F.linear(z, self.slope + self.own_slopes, self.intercepts - self.unit)
        linear = linear * self.spread
        inside = linear.clamp_min(-15)  # Below this, log softplus is the identity.
        return (
            F.softplus(inside).log()
            + (linear - inside)
            + self.centre.addcmul(self.unit, self.spread)
        )

    def log_likelihood(self, z: Tensor, log_time: Tensor, event: Tensor) -> Tensor:
        """Give the log density of log t, or log survival if censored (Eq. 4.9), (..., N, K).

        The cumulative hazard grows linearly from where survival is nil, so no outlier overflows.
        """
        shapes, (reading, pace) = self.shapes(), self.clock(log_time[:, None])
        log_hazard = shapes * (reading - self(z))
        capped = log_hazard.clamp_max(LINEAR_FROM)
        hazard = capped.exp() * (1 + log_hazard - capped)
        scores: Tensor = event[:, None] * ((shapes * pace).log() + log_hazard) - hazard
        return scores
