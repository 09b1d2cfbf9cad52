"""How well labels are predicted."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from glasswork.kit._concepts import Concepts
from glasswork.kit._labels import Label

SCORES = ("auroc", "aupr", "brier", "rmse", "r2")


def ranking(scores: Tensor, truth: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Give AUROC and average precision along the last axis, for any leading axes at once.

    `truth` is 0, 1 or NaN for a row to skip. Both are NaN unless both classes occur. They are
    differentiable in the rows' `weights`.
    """
    scores, truth = torch.broadcast_tensors(scores.detach(), truth.to(scores.device))
    ordered, order = scores.contiguous().sort(-1)
    truth = truth.gather(-1, order)
    left, right = (torch.searchsorted(ordered, ordered, right=side) for side in (False, True))
    mass = 1.0 if weights is None else weights.expand_as(scores).gather(-1, order)
    hits, misses = ((truth == side).double() * mass for side in (1, 0))
    ones, zeros = (F.pad(side.cumsum(-1), (1, 0)) for side in (hits, misses))
    below = zeros.gather(-1, left)
    pairs = ones[..., -1] * zeros[..., -1]
    auroc = (hits * (below + zeros.gather(-1, right))).sum(-1) / (2 * pairs)
    found = ones[..., -1:] - ones.gather(-1, left)
    precision = found / (found + zeros[..., -1:] - below).clamp(min=1e-12)
    return auroc, torch.where(pairs > 0, (hits * precision).sum(-1) / ones[..., -1], torch.nan)


def score(label: Label, predicted: Tensor, codes: Tensor) -> dict[str, float]:
    """Give `auroc`, `aupr`, `brier`, `rmse`, `r2` and the labelled `rows`; NaN where undefined.

    `predicted` holds probabilities, (N, classes), or for a binary or continuous label also (N,).
    With several classes, AUROC and AUPR are means of one against the rest, over the classes that
    occur, and the Brier score is summed over the classes.
    """
    codes = codes.detach().cpu().double().reshape(-1)
    known = ~codes.isnan()
    predicted = predicted.detach().cpu().double().reshape(len(codes), -1)[known]
    truth, result = codes[known, None], dict.fromkeys(SCORES, math.nan)
    if not len(truth):
        return {**result, "rows": 0}
    if label.kind == "categorical":
        truth = (truth == torch.arange(label.width, device="cpu")).double()
    else:
        predicted = predicted[:, -1:]
    error = float((predicted - truth).square().sum(1).mean())
    if label.kind == "continuous":
        variance = float(truth.var(correction=0))
        result.update(rmse=error**0.5, r2=1 - error / variance if variance else math.nan)
    else:
        auroc, aupr = ranking(predicted.T, truth.T)
        result.update(auroc=float(auroc.nanmean()), aupr=float(aupr.nanmean()), brier=error)
    return {**result, "rows": len(truth)}


def concept_scores(
    concepts: Concepts, values: Tensor, codes: Tensor
) -> dict[str, dict[str, float]]:
    """Score (N, W) predicted values against (N, K) codes, by concept name."""
    return {
        label.name: score(label, values[:, concepts.span(label.name)], codes[:, k])
        for k, label in enumerate(concepts.labels)
    }
