"""Counterfactuals for images, series and wide tables, by gradients.

For a linear model, the change d with the least `|d|_1 + |d|^2 / (2 * STIFFNESS)` is the gradient
times a weight, shrunk towards 0 and held to its range, with the weight that just reaches the goal.
Otherwise such weighted gradients are summed, with the older ones fading, and each step's weight is
the one that would reach the goal if the model were linear from there.
"""

import torch
from torch import Tensor

from glasswork_cases.goal import Goal
from glasswork_cases.problem import Problem

_STIFFNESS = 8
_FADING = 0.2
_BISECTIONS = 12


def differentiable(problem: Problem) -> bool:
    """Tell whether the model's output has a gradient in its input."""
    x = problem.like[:1].clone().requires_grad_()
    try:
        output = problem.inputs.model.forward(problem.inputs.swapped([x], slice(1)))
        torch.autograd.grad(output.sum(), x)
    except RuntimeError:
        return False
    return True


def descend(problem: Problem, goal: Goal, rows: Tensor, count: int, steps: int) -> Tensor:
    """Give (n, count, F) answers for these rows, with the row itself where there is none.

    Only numbers change. Each answer leaves alone those that made up the larger half of an earlier
    one's distance.
    """
    inputs = problem.inputs

    def run(some: slice) -> Tensor:
        own, answers = rows[some], []
        free = problem.free[own] & ~problem.nominal
        for _ in range(count):
            answers.append(_descend(problem, goal, own, free, steps))
            sizes, order = problem.distances(answers[-1], problem.origin[own]).sort(descending=True)
            leading = sizes.cumsum(1) - sizes < sizes.sum(1, keepdim=True) / 2
            free = free & ~leading.scatter(1, order, leading)
        return torch.stack(answers, 1)

    return torch.cat(list(inputs.model.in_batches(run, len(rows), inputs.x)))


def _descend(problem: Problem, goal: Goal, rows: Tensor, free: Tensor, steps: int) -> Tensor:
    numbers, whole = problem.numbers, problem.origin[rows]
    origin, scale, free = whole[:, :numbers], problem.scale[:numbers], free[:, :numbers]
    low = ((problem.low[rows] - origin) / scale).clamp(max=0) * free
    high = ((problem.high[rows] - origin) / scale).clamp(min=0) * free
    low, high = low.nan_to_num(neginf=-torch.inf), high.nan_to_num(posinf=torch.inf)

    def change(total: Tensor) -> Tensor:
        moved = torch.nn.functional.softshrink(total, 1).mul_(_STIFFNESS).clamp_(low, high)
        if problem.most_changes < moved.shape[1]:
            kept = (moved * total).topk(problem.most_changes).indices
            return torch.zeros_like(moved).scatter_(1, kept, moved.gather(1, kept))
        return moved

    point, best, total = whole.clone(), whole, torch.zeros_like(origin)
    least = torch.full_like(origin[:, :1], torch.inf)
    for step in range(steps + 1):
        x = problem.decode(point, rows).requires_grad_()
        output = problem.inputs.model.forward(problem.inputs.swapped([x], rows))
        reached = goal.margin(output, rows)
        margin, cost = reached.detach()[:, None], problem.costs(point, whole).sum(1, keepdim=True)
        better = (margin >= 0) & (cost < least)
        best, least = point.where(better, best), cost.where(better, least)
        if step == steps:
            break
        if not step:
            shortfall = margin.abs()
        slope = torch.autograd.grad(reached.sum(), x)[0].flatten(1)
        slope = ((slope[:, problem.numeric] if problem.columns else slope) * scale).nan_to_num_(
            0, 0, 0
        )
        # Aim past the boundary: less so as the steps run out, unless nothing valid is found yet.
        left = 1 - step / steps
        past = torch.where(least.isinf(), 0.02 + 0.5 * (1 - left) ** 2, 0.02 * left + 0.001)
        aim = (shortfall * past).minimum((goal.high - goal.low)[rows, None] / 4)
        needed = aim - margin + _dot(slope, (point[:, :numbers] - origin) / scale)
        total *= 1 - _FADING * left**2
        room = torch.where(slope > 0, total < 1 + high / _STIFFNESS, total > low / _STIFFNESS - 1)
        unit = torch.nn.functional.normalize(slope * room, torch.inf, eps=1e-30)
        # The weight is sought by its binary logarithm.
        below = torch.full_like(aim, -14.0)
        above = (4 + total.abs().amax(1, keepdim=True)).log2() + 4
        for _ in range(_BISECTIONS):
            middle = (below + above) / 2
            enough = _dot(slope, change(total.addcmul(unit, middle.exp2()))) >= needed
            below, above = below.where(enough, middle), middle.where(enough, above)
        total.addcmul_(unit, above.exp2())
        point[:, :numbers] = problem.snap(origin + scale * change(total), rows)
    return best


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(1, keepdim=True)
