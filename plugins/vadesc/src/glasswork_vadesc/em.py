"""Restarts of EM on fixed embeddings, all at once, which place the clusters before training.

Each cluster is a Gaussian over the embedding and a censored linear regression of the time's normal
score. That stands in for the Weibull model, and has updates in closed form.
"""

import math

import attrs
import torch
from torch import Tensor
from torch.nn import functional as F

_ITERATIONS, _TOLERANCE = 100, 2e-4
_PRIOR_ROWS = 5.0  # Each cluster is shrunk to the whole cohort as if by this many rows.
_RIDGE = 20.0


@attrs.frozen(eq=False)
class Points:
    """Rows as EM sees them.

    Attributes:
        design: The embedding, the Cox score and a one, (N, J + 2).
        pairs: The product of each pair of those, (N, (J + 2)(J + 3) / 2).
        outcome: The normal score of the time, (N,), or None to cluster without it.
        events: How many rows had the event. They come first.
    """

    design: Tensor
    pairs: Tensor
    outcome: Tensor | None
    events: int

    @classmethod
    def of(cls, z: Tensor, score: Tensor, outcome: Tensor | None, events: int) -> "Points":
        """Expand the embeddings of rows that are sorted with the events first."""
        design = torch.column_stack([z, score, torch.ones_like(score)])
        first, second = _upper(design)
        return cls(design, design[:, first] * design[:, second], outcome, events)


def _upper(design: Tensor) -> Tensor:
    return torch.triu_indices(design.shape[1], design.shape[1], device=design.device)


@attrs.frozen(eq=False)
class Mixtures:
    """Several mixtures. Each tensor starts with the axes (restart, cluster)."""

    weights: Tensor
    means: Tensor
    covariances: Tensor
    slopes: Tensor
    deviations: Tensor

    def log_joint(self, points: Points, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give log p(c, z, outcome) and the outcome's first two moments, each (R, K, N).

        `noise` is the covariance, (J, J), of a blur over which the density is averaged.
        """
        size, (first, second) = self.means.shape[2], _upper(points.design)
        # The plain forms of these solvers would each wait for a GPU, to check their status.
        factor = torch.linalg.cholesky_ex(self.covariances)[0]
        precision = torch.linalg.inv_ex(self.covariances)[0]
        shift = F.pad(noise.new_ones(size).diag(), (0, 1)).expand(*self.weights.shape, -1, -1)
        centring = torch.cat([shift, -self.means[..., None]], 3)
        form = (centring.mT @ precision @ centring)[..., first, second] * (1 + (first != second))
        constant = self.weights.log() - factor.diagonal(dim1=2, dim2=3).log().sum(2)
        constant = constant - (precision * noise).sum((2, 3)) / 2
        joint = (form / -2).float() @ points.pairs.T + constant.float()[..., None]
        if (outcome := points.outcome) is None:
            return joint, joint, joint
        deviations, events = self.deviations.float()[..., None], points.events
        fitted = self.slopes.float() @ points.design.T
        gaps = ((outcome - fitted) / deviations).clamp(-12, 12)
        density = gaps.square() / -2 - math.log(2 * math.pi) / 2
        tail = (torch.erfc(gaps[..., events:] / math.sqrt(2)) / 2).log()
        joint[..., :events] += density[..., :events] - deviations.log()
        joint[..., events:] += tail
        # The moments of a normal distribution above the censoring time.
        fitted, lift = fitted[..., events:], deviations * (density[..., events:] - tail).exp()
        seen = outcome[:events].expand(*self.weights.shape, -1)
        square = fitted.square() + deviations.square() + lift * (fitted + outcome[events:])
        return joint, torch.cat([seen, fitted + lift], 2), torch.cat([seen.square(), square], 2)


def maximise(
    points: Points, shares: Tensor, mean: Tensor, square: Tensor, noise: Tensor
) -> Mixtures:
    """Estimate the mixtures from each row's `shares` and the moments of `log_joint`."""
    (first, second), width = _upper(points.design), points.design.shape[1]
    sums = (shares @ points.pairs).double()
    moments = sums.new_zeros(*sums.shape[:2], width, width)
    moments[..., first, second] = moments[..., second, first] = sums
    counts = moments[..., -1, -1] + 1e-6
    means = moments[..., :-2, -1] / counts[..., None]
    scatter = moments[..., :-2, :-2] - means[..., None] * moments[..., None, -1, :-2]
    pooled = scatter.sum(1, keepdim=True) / counts.sum(1)[:, None, None, None]
    prior = _PRIOR_ROWS + width
    covariances = (scatter + prior * pooled) / (counts + prior)[..., None, None] + noise
    weights = (counts + 0.5) / (counts + 0.5).sum(1, keepdim=True)
    if points.outcome is None:
        return Mixtures(weights, means, covariances, means, counts)
    ridge = F.pad(noise.new_full((width - 1,), _RIDGE), (0, 1), value=0.1).diag()
    cross = ((shares * mean) @ points.design).double()
    shared = torch.linalg.solve_ex(moments.sum(1) + ridge, cross.sum(1))[0][:, None]
    slopes = torch.linalg.solve_ex(moments + ridge, cross + shared @ ridge)[0]
    fitted = (slopes * ((moments @ slopes[..., None])[..., 0] - 2 * cross)).sum(2)
    residual = ((shares * square).sum(2) + fitted).clamp_min(0)
    deviations = ((residual + _PRIOR_ROWS / 2) / (counts + _PRIOR_ROWS)).sqrt().clamp_min(0.1)
    return Mixtures(weights, means, covariances, slopes, deviations)


def seeds(z: Tensor, clusters: int, restarts: int) -> Tensor:
    """Give starting shares, (R, K, N), from a few steps of k-means on random centres."""
    centres = z[torch.randint(len(z), (restarts, clusters), device="cpu").to(z.device)]
    for _ in range(5):
        nearest = (centres @ z.T - centres.square().sum(2, keepdim=True) / 2).max(1).indices
        shares = F.one_hot(nearest, clusters).mT.to(z.dtype)
        centres = shares @ z / shares.sum(2, keepdim=True).clamp_min(1)
    return shares


def fit(
    points: Points, shares: Tensor, noise: Tensor, iterations: int = _ITERATIONS
) -> tuple[Mixtures, Tensor]:
    """Run EM from `shares`, and give the mixtures with their log p(c, z, outcome)."""
    mean = shares.new_zeros(()) if points.outcome is None else points.outcome
    square, before = mean.square(), -math.inf
    for step in range(iterations):
        mixtures = maximise(points, shares, mean, square, noise)
        joint, mean, square = mixtures.log_joint(points, noise)
        shares = joint.softmax(1)
        if step % 5 == 4:
            now = float(joint.logsumexp(1).mean())
            if abs(now - before) < 5 * _TOLERANCE:
                break
            before = now
    return mixtures, joint
