"""The steps for a table: the beam search, then random starts for the places that it left empty."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from glasswork_cases.corpus import blocks
from glasswork_cases.goal import Goal
from glasswork_cases.problem import Problem
from glasswork_cases.search import Search, footprint, lowest, pick

_ROUND = 256


@torch.no_grad()
def search(
    problem: Problem, goal: Goal, output: Tensor, rows: Tensor, count: int, samples: int, seed: int
) -> Tensor:
    """Give (n, count, F) answers for these rows, with the row itself where there is none."""
    parts = []
    for some in blocks(len(rows), footprint(problem, count)):
        found = Search(problem, goal, rows[some], count)
        if (near := goal.near_side(output)) is not None:
            rough = Search(problem, near, rows[some], count).run()
            inside = found.margins(rough.points, rough.rows) >= 0
            found.keep(rough.points, rough.costs.where(inside, torch.inf))
        parts.append(_completed(found.run(), samples, seed))
    return torch.cat(parts)


def _completed(found: Search, samples: int, seed: int) -> Tensor:
    """Fill the empty places: the first with any answer, the others with ones that stand apart."""
    problem, count = found.problem, found.count
    if (empty := found.costs[:, 0].isinf()).any():
        found.keep(*_scatter(found, empty, samples, seed, None))
    points, filled = found.points[:, :count].clone(), found.costs[:, :count].isfinite()
    gap = problem.distances(points[:, 0], found.origin[:, 0]).sum(1).clamp(max=2) / 4

    def apart(others: Tensor, owners: Tensor) -> Tensor:
        distances = problem.distances(others[:, None], points[owners]).sum(2)
        return distances.where(filled[owners], torch.inf).amin(1) >= gap[owners]

    for place in range(1, count):
        if (wanted := filled[:, place - 1] & ~filled[:, place]).any():
            others, costs = _scatter(found, wanted, samples, seed, apart)
            cost, best = costs.min(1, keepdim=True)
            points[wanted, place] = pick(others, best)[wanted, 0]
            filled[wanted, place] = cost[wanted, 0].isfinite()
    return points.where(filled[..., None], found.origin)


def _scatter(
    found: Search,
    wanted: Tensor,
    samples: int,
    seed: int,
    apart: Callable[[Tensor, Tensor], Tensor] | None,
) -> tuple[Tensor, Tensor]:
    """Try rounds of random points for the `wanted` rows, each row until one is valid."""
    problem, draw = found.problem, np.random.default_rng(seed)
    points = found.origin.repeat(1, found.points.shape[1], 1)
    costs = torch.full_like(found.costs, torch.inf)
    leaders, leads = found.origin.clone(), found.start.clone()
    for _ in range(-(-samples // _ROUND)):
        if not len(owners := (wanted & costs[:, 0].isinf()).nonzero()[:, 0]):
            break
        starts = _Starts(problem, draw)
        for some in blocks(len(owners), 8 * _ROUND * points.shape[1] * points.shape[2]):
            own = owners[some]
            tried, origin = starts.of(found.rows[own], leaders[own]), found.origin[own]
            margins = found.margins(tried, found.rows[own])
            margins[(tried != origin).sum(2) > problem.most_changes] = -torch.inf
            lead, best = margins.max(1, keepdim=True)
            leaders[own] = pick(tried, best).where((lead > leads[own])[..., None], leaders[own])
            leads[own], works = lead.maximum(leads[own]), margins >= 0
            if apart is not None:
                works &= apart(tried.flatten(0, 1), own.repeat_interleave(_ROUND)).view_as(works)
            prices = problem.costs(tried, origin).sum(2).where(works, torch.inf)
            costs[own], order = lowest(prices, costs.shape[1])
            points[own] = pick(tried, order)
    return found.tighten(points, costs.isfinite(), apart)


class _Starts:
    """One round of allowed points, from random numbers that are the same for all rows.

    A quarter take their cells from reference rows, and a quarter from anywhere in their ranges. The
    others change a few cells of the point that has come nearest to the goal.
    """

    def __init__(self, problem: Problem, draw: np.random.Generator) -> None:
        self.problem, width, make = problem, len(problem.scale), problem.origin.new_tensor
        self.shares, self.chances = make(draw.random((2, _ROUND, width)))
        self.reach = make(10 ** draw.uniform(-1, 2, (_ROUND, 1)))
        most = draw.integers(1, 2 * width + 1, (_ROUND, 1))
        most[_ROUND // 2 :] = draw.geometric(0.6, (_ROUND // 2, 1))
        self.most, self.donors = make(most).clamp(max=problem.most_changes), problem.origin[:0]
        if (rows := problem.features.reference) is not None and rows[
            0
        ].numel() == problem.flat.shape[1]:
            self.donors = problem.encode(
                rows[draw.integers(len(rows), size=_ROUND // 4)].flatten(1)
            )

    def of(self, rows: Tensor, leaders: Tensor) -> Tensor:
        """Give (n, points, F) for these rows of the problem."""
        problem, donors, own = self.problem, self.donors, rows[:, None]
        numbers, origin = problem.numbers, problem.origin[own]
        home, low, high = origin[..., :numbers], problem.low[own], problem.high[own]
        span = self.reach * home.abs().maximum(problem.scale[:numbers])
        low, high = low.where(low.isfinite(), home - span), high.where(high.isfinite(), home + span)
        values = low.lerp(high, 1.2 * self.shares[:, :numbers] - 0.1)  # Some land on the ends.
        values[:, : len(donors)] = donors[:, :numbers]
        parts = [problem.snap(values, own)]
        for cell, allowed in enumerate(problem.allowed, numbers):
            levels = (self.shares[:, cell] * allowed.shape[1]).long()
            levels[: len(donors)] = donors[:, cell]
            may = torch.nn.functional.pad(allowed[rows], (0, 1))[:, levels]  # -1 is no level.
            parts.append(torch.where(may, levels, origin[..., cell])[..., None])
        places = self.chances.where(problem.free[own], 2).argsort(2).argsort(2)
        bases = torch.cat([origin, leaders], 1).repeat_interleave(_ROUND // 2, 1)
        return torch.cat(parts, 2).where(places < self.most, bases)
