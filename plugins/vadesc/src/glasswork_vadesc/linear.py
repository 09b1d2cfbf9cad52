"""The classical estimates from which a fit starts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from glasswork import kit

_MOST_EXACT, _MOST_SKETCHED, _CHUNK = 2048, 512, 4096


class Spectrum(NamedTuple):
    """Rows with their mean, and the axes (D, R) along which they vary, largest variance first."""

    rows: Tensor
    mean: Tensor
    variances: Tensor
    axes: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Spectrum":
        """Decompose exactly, or sketch the leading axes of very wide rows."""
        (count, width), mean = rows.shape, rows.mean(0)
        if width <= min(max(count, 320), _MOST_EXACT):
            scatter = rows.new_zeros(width, width, dtype=torch.double)
            for part in (chunk - mean for chunk in rows.split(_CHUNK)):
                scatter += part.T @ part
            variances, axes = torch.linalg.eigh(scatter / count)
            variances, axes = variances.flip(0).float(), axes.flip(1).float()
        else:
            _, singular, axes = torch.svd_lowrank(rows - mean, min(count, width, _MOST_SKETCHED), 1)
            variances = singular.square() / count
        varies = variances > (1e-6 * variances[0]).maximum(1e-11 * mean.square().sum())
        return cls(rows, mean, variances[varies], axes[:, varies])


def cox(spectrum: Spectrum, log_time: Tensor, event: Tensor, offset: Tensor | float = 0) -> Tensor:
    """Give the coefficients (D,) of a ridge Cox model, with Breslow's handling of ties.

    Each event counts by the number at risk, as in Gehan's test and in the C-index, which gives a
    better ranking where hazards are not proportional.

    Along the principal axes the information is close to diagonal. That gives the penalty of highest
    marginal likelihood in closed form, and a scaling under which L-BFGS needs a few steps.
    """
    rows, mean, variances, axes = spectrum
    order = log_time.argsort(descending=True)
    ranked = -log_time[order]
    risk_sets = (torch.searchsorted(ranked, ranked, right=True) - 1)[event[order] > 0]
    seen, emphasis = order[event[order] > 0], risk_sets + 1.0
    emphasis = (emphasis * emphasis.sum() / emphasis.square().sum()).double()
    events = float(emphasis.sum())

    def loss(along_axes: Tensor) -> Tensor:
        scores = (rows @ (weights := axes @ along_axes) - mean @ weights + offset).double()
        return (scores[order].logcumsumexp(0)[risk_sets] - scores[seen]) @ emphasis

    solution = torch.zeros_like(variances, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(solution), solution)
    information = events * variances
    priors = torch.logspace(-3, 4, 57, device=rows.device)[:, None] / information.mean()
    expected = information + priors * information.square()
    prior = priors[(gradient.square() / expected + expected.log()).sum(1).argmin()]
    scaling = (events / (information + 1 / prior)).sqrt()

    def step() -> Tensor:
        along_axes = solution * scaling
        value = (loss(along_axes) + (along_axes.square() / prior).sum() / 2) / events
        (solution.grad,) = torch.autograd.grad(value, solution)
        return value.detach()

    kit.minimise(step, [solution], steps=25, tolerance=1e-6)
    return axes @ (solution.detach() * scaling)


def weibull(
    score: Tensor, log_time: Tensor, event: Tensor, shape: float | None
) -> tuple[Tensor, Tensor]:
    """Fit the shape k and log scale of a cumulative hazard exp(score) (t / scale)^k."""
    shapes = torch.logspace(-2.5, 1, 141, device=score.device)
    shapes = shapes if shape is None else shapes.new_tensor([shape])
    events = event.sum()
    totals = torch.stack([(score + k * log_time).logsumexp(0) for k in shapes])
    best = (shapes.log() + shapes * (log_time @ event) / events - totals).argmax()
    return shapes[best], (totals[best] - events.log()) / shapes[best]


def breslow(score: Tensor, log_time: Tensor, event: Tensor, at: Tensor) -> Tensor:
    """Estimate the log cumulative baseline hazard at the log times `at`."""
    ordered, order = log_time.sort()
    at_risk = score[order].double().flip(0).logcumsumexp(0).flip(0)
    jumps = event[order].log() - at_risk[torch.searchsorted(ordered, ordered)]
    return jumps.logcumsumexp(0)[torch.searchsorted(ordered, at, right=True) - 1].float()


def dimension(points: Tensor) -> float:
    """Estimate the intrinsic dimension from each point's five nearest (Levina and Bickel, 2004)."""
    points = points.unique(dim=0).double()
    if len(points) < 100:
        return math.inf
    distances = torch.cdist(points, points).topk(6, largest=False).values[:, 1:].clamp_min(1e-9)
    return float(1 / (distances[:, -1:] / distances[:, :-1]).log().mean())
