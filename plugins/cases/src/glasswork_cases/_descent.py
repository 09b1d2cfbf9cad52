"""Counterfactuals for images, series and wide tables, by gradients.

For a linear model, the change d with the least `|d|_1 + |d|^2 / (2 * STIFFNESS)` is the gradient
times a weight, shrunk towards 0 and held to its range, with the weight that just reaches the goal.
Otherwise such weighted gradients are summed, with the older ones fading, and each step's weight is
the one that would reach the goal if the model were linear from there.
"""

import torch
from torch import Tensor

import glasswork as gw
from glasswork_cases._goal import Goal
from glasswork_cases._problem import Problem

_STIFFNESS = 8
_FADING = 0.2
_BISECTIONS = 12


def descend(problem: Problem, goal: Goal, rows: Tensor, count: int, steps: int) -> Tensor:
    """Give (n, count, F) answers for these rows, with the row itself where there is none.

    Each leaves alone the cells that made up the larger half of every earlier one's distance.
    """
    inputs = problem.inputs

    def run(some: slice) -> Tensor:
        own, answers = rows[some], []
        free = problem.free[own]
        for _ in range(count):
            answers.append(_descend(problem, goal, own, free, steps))
            sizes, order = problem.distances(answers[-1], problem.origin[own]).sort(descending=True)
            leading = sizes.cumsum(1) - sizes < sizes.sum(1, keepdim=True) / 2
            free = free & ~leading.scatter(1, order, leading)
        return torch.stack(answers, 1)

    return torch.cat(list(inputs.model.in_batches(run, len(rows), inputs.x)))


def _descend(problem: Problem, goal: Goal, rows: Tensor, free: Tensor, steps: int) -> Tensor:
    origin, scale = problem.origin[rows], problem.scale
    low = ((problem.low[rows] - origin) / scale).clamp(max=0) * free
    high = ((problem.high[rows] - origin) / scale).clamp(min=0) * free
    low, high = low.nan_to_num(neginf=-torch.inf), high.nan_to_num(posinf=torch.inf)

    def change(total: Tensor) -> Tensor:
        moved = torch.nn.functional.softshrink(total, 1).mul_(_STIFFNESS).clamp_(low, high)
        if problem.most_changes < moved.shape[1]:
            kept = (moved * total).topk(problem.most_changes).indices
            return torch.zeros_like(moved).scatter_(1, kept, moved.gather(1, kept))
        return moved

    point, best, total = origin, origin, torch.zeros_like(origin)
    least = torch.full_like(origin[:, :1], torch.inf)
    for step in range(steps + 1):
        margin, slope = _margin_and_slope(problem, goal, point, rows, step < steps)
        cost = problem.costs(point, origin).sum(1, keepdim=True)
        better = (margin >= 0) & (cost < least)
        best, least = point.where(better, best), cost.where(better, least)
        if slope is None:
            break
        if not step:
            shortfall = margin.abs()
        left = 1 - step / steps
        slope = (slope * scale).nan_to_num_(0, 0, 0)
        # Aim past the boundary: less so as the steps run out, unless nothing valid is found yet.
        aim = shortfall * torch.where(
            least.isinf(), 0.02 + 0.5 * (1 - left) ** 2, 0.02 * left + 0.001
        )
        aim = aim.minimum((goal.high - goal.low)[rows, None] / 4)
        needed = aim - margin + (slope * (point - origin) / scale).sum(1, keepdim=True)
        total *= 1 - _FADING * left**2
        unit = slope * torch.where(
            slope > 0, total < 1 + high / _STIFFNESS, total > low / _STIFFNESS - 1
        )
        unit /= unit.abs().amax(1, keepdim=True).clamp(min=1e-30)
        below, above = (
            torch.full_like(aim, -14.0),
            (4 + total.abs().amax(1, keepdim=True)).log2() + 4,
        )
        for _ in range(_BISECTIONS):
            middle = (below + above) / 2
            enough = (change(total.addcmul(unit, middle.exp2())) * slope).sum(
                1, keepdim=True
            ) >= needed
            below, above = below.where(enough, middle), middle.where(enough, above)
        total.addcmul_(unit, above.exp2())
        point = problem.snap(origin + scale * change(total), rows)
    return best


def _margin_and_slope(
    problem: Problem, goal: Goal, point: Tensor, rows: Tensor, wanted: bool
) -> tuple[Tensor, Tensor | None]:
    x = problem.decode(point, rows).requires_grad_(wanted)
    margin = goal.margin(problem.inputs.model.forward(problem.inputs.swapped([x], rows)), rows)
    if not wanted:
        return margin[:, None], None
    if not margin.requires_grad:
        raise gw.ModelError(
            "The model's output has no gradient, which an input of this size needs. Hold more of "
            "it fixed=, or give layer=."
        )
    slope = torch.autograd.grad(margin.sum(), x)[0]
    return margin.detach()[:, None], slope.flatten(1).to(point)
