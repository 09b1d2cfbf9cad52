"""A curve's scores, with bands from the infinitesimal jackknife.

Each score is a smooth function of weights on the rows. Its gradient in those weights tells how much
each row matters, and the variance is the sum of squares of those amounts, added up by subject. For
AUROC that is DeLong's variance. No resampling is needed.
"""

import torch
from torch import Tensor

from glasswork import kit
from glasswork_interventions.outcome import Outcome

_CLASSES_AT_ONCE = 2**20  # In cells of (classes, rows).


def scores(
    outcome: Outcome, raw: Tensor, codes: Tensor, subjects: Tensor, width: float
) -> tuple[dict[str, Tensor], list[float]]:
    """Score (N, samples, counts, columns) raw predictions against (N, labels) codes.

    Returns:
        Each score's (counts, 3) estimate, lower and upper bound; and the same three numbers for the
        intervenability averaged over the counts above 0.
    """
    subjects = torch.unique(subjects, return_inverse=True)[1]
    labels, size = outcome.labels, int(subjects.max()) + 1

    def band(value: Tensor, influence: Tensor) -> Tensor:
        summed = influence.new_zeros(size).index_add_(0, subjects, influence)
        error = (summed.square().sum() * size / (size - 1 or torch.nan)).sqrt()
        return torch.stack([value, value - width * error, value + width * error])

    def means(rows: Tensor) -> Tensor:
        return torch.stack([band(c.mean(), (c - c.mean()) / len(c)) for c in rows.double().T])

    truth = labels.spread(codes)[:, None]
    losses, errors, ranked = [], [], []
    for point in raw.unbind(2):
        squared = (labels.probabilities(point) - truth).square().nansum(-1).mean(1) / len(labels)
        errors.append(squared)
        if outcome.continuous:
            losses.append(squared)
        else:
            losses.append(outcome.loss(point, codes[:, None]).mean(1))
            # Log-probabilities order the rows even where probabilities have rounded to 1.
            exclusive = point.shape[-1] > len(labels)
            order = point.double().log_softmax(-1) if exclusive else point
            ranked.append(torch.stack([band(*pair) for pair in _ranking(order, truth)]))
    loss = torch.stack(losses, 1)
    gain = loss[:, :1] - loss
    found = {"intervenability": means(gain), "loss": means(loss).clamp(min=0)}
    error = means(torch.stack(errors, 1)).clamp(min=0)
    if outcome.continuous:
        found["rmse"] = error.sqrt()
    else:
        auroc, aupr = torch.stack(ranked).clamp(0, 1).unbind(1)
        found |= {"auroc": auroc, "aupr": aupr, "brier": error}
    return found, means(gain[:, 1:].mean(1, keepdim=True))[0].tolist()


@torch.enable_grad()
def _ranking(predicted: Tensor, truth: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Give the AUROC and the AUPR over the classes that occur, each with its rows' influence."""
    rows, samples, _ = predicted.shape
    occurring = ((truth == 1).any(0) & (truth == 0).any(0))[0].nonzero()[:, 0]
    weights = torch.ones(rows, dtype=torch.float64, device="cpu", requires_grad=True)
    totals = weights.new_zeros(2, 1 + rows)
    for some in torch.split(occurring, max(_CLASSES_AT_ONCE // (rows * samples), 1)):
        pair = (t[..., some].expand(-1, samples, -1).flatten(0, 1).T for t in (predicted, truth))
        found = kit.ranking(next(pair), next(pair), weights.repeat_interleave(samples))
        for total, score in zip(totals, found, strict=True):
            total[0] += score.detach().sum()
            total[1:] += torch.autograd.grad(score.sum(), weights, retain_graph=True)[0]
    return [(total[0], total[1:]) for total in totals / len(occurring)]
