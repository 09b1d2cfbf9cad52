"""Counterfactuals for tables, from the model's outputs alone.

A beam search changes one more cell at each level, trying every level of a category and a ladder of
steps for a number. It follows the points with the least `cost + weight * shortfall`, where the
weight comes from the answers so far, and never tries a point that costs more than they do. Answers
are then drawn back towards the row for as long as they stay valid.
"""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from glasswork_cases.goal import Goal
from glasswork_cases.problem import Problem

_RUNGS, _RUNGS_IF_UNBOUNDED, _REACH_IF_UNBOUNDED = 6, 12, 1000
_BEAM, _SPARE, _DEEPEST = 4, 2, 128
_HALVINGS, _WORTH_SAVING = 11, 1e-6


def pick(tensor: Tensor, index: Tensor) -> Tensor:
    """Take (n, k) entries along the second axis."""
    return tensor.take_along_dim(index[..., None] if tensor.ndim == 3 else index, 1)


def lowest(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Give each row's least keys with their positions. Ties go by position, whatever the batch."""
    values, order = keys.sort(dim=1, stable=True)
    return values[:, :count], order[:, :count]


def footprint(problem: Problem, count: int) -> int:
    """Give about how many numbers the search holds for each row."""
    moves = 2 * _RUNGS_IF_UNBOUNDED * problem.numbers + sum(map(len, problem.patterns))
    return 4 * max(_BEAM * moves, 5 * (count + _SPARE) * len(problem.scale))


class Moves:
    """The M changes of one cell that are tried for each row.

    Attributes:
        cell: (M,) which cell changes.
        value: (n, M) its new value.
        cost: (n, M) of the change; infinite if it is not allowed.
        inner: (n, M) the cost of the rung before, down to which a number may be drawn back.
        rungs: The length of a ladder. Ladders come first, two for each number.
    """

    def __init__(self, problem: Problem, rows: Tensor) -> None:
        numbers, device = problem.numbers, rows.device
        origin, scale = problem.origin[rows, :numbers, None], problem.scale[:numbers, None]
        ends = torch.stack([problem.low[rows], problem.high[rows]], 2) - origin
        reach = _REACH_IF_UNBOUNDED * origin.abs().maximum(scale)
        room = ends.where(ends.isfinite(), ends.sign() * reach)
        first = (scale / 4).maximum(problem.whole[:, None].to(scale)).minimum(room.abs() / 8)
        self.rungs = _RUNGS if problem.features.bounded else _RUNGS_IF_UNBOUNDED
        powers = torch.linspace(1, 0, self.rungs, device=device)
        steps = room[..., None] * (first / room.abs()).nan_to_num()[..., None] ** powers
        cell = torch.arange(numbers, device=device).repeat_interleave(2 * self.rungs)
        values = problem.snap((origin[..., None] + steps).flatten(1), rows[:, None], cell)
        distances = (values - problem.origin[rows][:, cell]).abs() / problem.scale[cell]
        ladders = distances.view(len(rows), 2 * numbers, self.rungs)
        inner = torch.nn.functional.pad(ladders[..., :-1], (1, 0)).flatten(1)
        allowed = torch.cat([distances > inner, *(may[rows] for may in problem.allowed)], 1)
        sizes = cell.new_tensor([len(patterns) for patterns in problem.patterns])
        levels = [
            torch.arange(len(p), device=device).expand(len(rows), -1) for p in problem.patterns
        ]
        self.ladders = len(cell)
        self.cell = torch.cat([cell, numbers + torch.repeat_interleave(sizes)])
        self.value = torch.cat([values, *levels], 1)
        # Of levels that would do equally well, the commonest is taken.
        rarity = torch.cat([scale[:0, 0], *problem.rarity])
        jumps = (1 + 1e-3 * rarity) / problem.scale[self.cell[self.ladders :]]
        self.cost, self.inner = (
            (torch.cat([part, jumps.expand(len(rows), -1)], 1) + problem.sparsity).where(
                allowed, torch.inf
            )
            for part in (distances, inner)
        )

    def _ladders(self, tensor: Tensor) -> Tensor:
        shape = (*tensor.shape[:2], self.ladders // self.rungs, self.rungs)
        return tensor[..., : self.ladders].view(shape)

    def before(self, margins: Tensor, parents: Tensor) -> Tensor:
        """Give for (n, B, M) margins those at the last rung before that was tried."""
        ladders = self._ladders(margins)
        rungs = [parents[..., None].expand(ladders.shape[:3])]
        for rung in ladders.unbind(3)[:-1]:
            rungs.append(rung.where(rung.isfinite(), rungs[-1]))
        rest = parents[..., None].expand_as(margins[..., self.ladders :])
        return torch.cat([torch.stack(rungs, 3).flatten(2), rest], 2)

    def best(self, keys: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Give the least of (n, B, M) keys, one a ladder at most, with their beams and moves."""
        least, rung = self._ladders(keys).min(3)
        moves = torch.arange(keys.shape[2], device=keys.device)
        rest = moves[self.ladders :].expand(*keys.shape[:2], -1)
        moves = torch.cat([rung + moves[: self.ladders : self.rungs], rest], 2)
        values, order = lowest(torch.cat([least, keys[..., self.ladders :]], 2).flatten(1), count)
        return values, order // moves.shape[2], moves.flatten(1).gather(1, order)


class Search:
    """Finds `count` answers for some rows of a problem. A cost of infinity marks an empty place."""

    def __init__(self, problem: Problem, goal: Goal, rows: Tensor, count: int) -> None:
        self.problem, self.goal, self.rows, self.count = problem, goal, rows, count
        self.origin, self.moves = problem.origin[rows, None], Moves(problem, rows)
        self.points = self.origin.repeat(1, count + _SPARE, 1)
        self.costs = torch.full_like(self.points[..., 0], torch.inf)
        self.ranks = self.costs.clone()
        self.start = self.margins(self.origin, rows)
        self._singles: Tensor | None = None

    def margins(self, points: Tensor, rows: Tensor) -> Tensor:
        """Evaluate (n, k, F) points for these rows of the problem."""
        owners, flat = rows.repeat_interleave(points.shape[1]), points.flatten(0, 1)
        return self.problem.margins(self.goal, owners, flat.__getitem__).view(points.shape[:2])

    def _varied(self, points: Tensor, which: Tensor, cells: Tensor, values: Tensor) -> Tensor:
        """Evaluate the (n, k, F) `points` with flat numbers `which`, each with one cell set."""
        flat = points.flatten(0, 1)

        def made(some: slice) -> Tensor:
            return flat.index_select(0, which[some]).scatter_(
                1, cells[some, None], values[some, None]
            )

        return self.problem.margins(self.goal, self.rows[which // points.shape[1]], made)

    def _children(self, beam: Tensor, parents: Tensor, moves: Tensor) -> Tensor:
        cells, values = self.moves.cell[moves], self.moves.value.gather(1, moves)
        return pick(beam, parents).scatter(2, cells[..., None], values[..., None])

    def run(self) -> Self:
        """Go greedily first, which sets the bound and the weight for a wider beam."""
        for width in (1, _BEAM):
            self._beam(width)
            points, valid = self.points, self.costs.isfinite()
            self.costs = torch.full_like(self.costs, torch.inf)
            self.keep(*self.tighten(points, valid))
        return self

    def _beam(self, width: int) -> None:
        """Search from the rows, level by level."""
        moves, beam, margins = self.moves, self.origin, self.start
        costs = torch.zeros_like(margins)
        for depth in range(min(self.problem.most_changes, beam.shape[2], _DEEPEST)):
            bound = self.ranks[:, self.count - 1, None, None]
            untouched = (beam == self.origin).index_select(2, moves.cell)
            tried = untouched & (costs[..., None] + moves.inner[:, None] < bound)
            if width > 1 and self._singles is not None:
                # With an answer in hand, a move that is harmful on its own is not worth a pass.
                tried &= (self._singles >= self.start[..., None]) | bound.isinf()
            if depth or self._singles is None:
                row, parent, move = tried.nonzero().unbind(1)
                if not len(row):
                    break
                which, values = row * beam.shape[1] + parent, moves.value[row, move]
                found = torch.full_like(tried, -torch.inf, dtype=beam.dtype)
                found[row, parent, move] = self._varied(beam, which, moves.cell[move], values)
                self._singles = self._singles if depth else found
            else:
                found = self._singles
            totals, before = costs[..., None] + moves.cost[:, None], moves.before(found, margins)
            # What a valid point will cost once its last change is drawn back to the boundary.
            spare = (moves.cost - moves.inner)[:, None] * found / (found - before)
            hopes = (totals - spare).where((found >= 0) & (before < 0), torch.inf)
            hopes, parents, chosen = moves.best(hopes, 4 * self.points.shape[1])
            self.keep(self._children(beam, parents, chosen), hopes)
            bound = self.ranks[:, self.count - 1, None, None]
            known = self.ranks[:, : self.count].nan_to_num(posinf=0).amax(1, keepdim=True)
            # Without an answer yet, only the shortfall counts.
            keys = totals * (self.start.abs() / known).nan_to_num(posinf=1e-6)[..., None] - found
            useful = (found < 0) & (found >= margins[..., None]) & (totals < bound)
            keys, parents, chosen = moves.best(keys.where(useful, torch.inf), 2 * width)
            beam, flat = self._children(beam, parents, chosen), parents * found.shape[2] + chosen
            twins = (beam[:, :, None] == beam[:, None]).all(3).tril(-1).any(2)
            keys, order = lowest(keys.masked_fill(twins, torch.inf), width)
            beam, flat = pick(beam, order), flat.gather(1, order)
            margins = found.flatten(1).gather(1, flat)
            costs = totals.flatten(1).gather(1, flat).where(keys.isfinite(), torch.inf)

    def keep(self, points: Tensor, costs: Tensor) -> None:
        """Choose again among the answers and these, one by one.

        A point that makes all the changes of an earlier choice is out, and one that shares cells
        with earlier choices counts as dearer.
        """
        points, costs = torch.cat([self.points, points], 1), torch.cat([self.costs, costs], 1)
        changed = points != self.origin
        ways = (points + 2).where(self.problem.nominal, (points - self.origin).sign()) * changed
        shares = changed / changed.sum(2, keepdim=True).clamp(min=1)
        used, left, order, ranks = torch.zeros_like(changed[:, :1]), costs, [], []
        for place in range(self.points.shape[1]):
            toll = self.problem.diversity * (shares * used).sum(2) if place < self.count else 0
            rank, best = (left * (1 + toll)).min(1, keepdim=True)
            own = pick(ways, best)
            left = left.masked_fill(((ways == own) | (own == 0)).all(2), torch.inf)
            used = used | (own != 0)
            order.append(best)
            ranks.append(rank)
        self.ranks, chosen = torch.cat(ranks, 1), torch.cat(order, 1)
        self.points = pick(points, chosen)
        self.costs = costs.gather(1, chosen).where(self.ranks.isfinite(), torch.inf)

    def tighten(
        self, points: Tensor, valid: Tensor, apart: Callable[[Tensor, Tensor], Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Take back all, half, a quarter and so on of one change: each time what saves most.

        Gives the (n, k, F) points and their costs. `apart(points, owners)` may forbid some.
        """
        problem, points, slots = self.problem, points.clone(), points.shape[1]
        flat, origin = points.flatten(0, 1), self.origin.expand_as(points).flatten(0, 1)
        shares = 0.5 ** torch.arange(_HALVINGS, device=flat.device)
        opened = (flat != origin) & valid.view(-1, 1)
        while opened.any():
            which, cell = opened.nonzero().unbind(1)
            now, home = flat[which, cell, None], origin[which, cell, None]
            values = home.repeat(1, _HALVINGS)
            number = cell < problem.numbers
            drawn = now[number] + shares[1:] * (home - now)[number]
            values[number, 1:] = problem.snap(
                drawn, self.rows[which[number] // slots, None], cell[number, None]
            )
            saved = ((now - home).abs() - (values - home).abs()).where(number[:, None], 1)
            saved = saved / problem.scale[cell, None] + problem.sparsity * (values == home)
            new = (saved > _WORTH_SAVING) & (values != torch.cat([now, values[:, :-1]], 1))
            line, step = new.nonzero().unbind(1)
            tried = which[line], cell[line], values[line, step]
            works = self._varied(points, *tried) >= 0
            if apart is not None:
                moved = flat[tried[0]].scatter_(1, tried[1][:, None], tried[2][:, None])
                works &= apart(moved, tried[0] // slots)
            gain, step = (saved * torch.zeros_like(new).index_put_((line, step), works)).max(1)
            gains = torch.zeros_like(flat).index_put_((which, cell), gain)
            best = gains.argmax(1)[which] == cell
            best &= gain > 0
            flat[which[best], cell[best]] = values[best, step[best]]
            opened = (gains > 0) & (flat != origin)
        costs = problem.costs(points, self.origin).sum(2)
        within = (points != self.origin).sum(2) <= problem.most_changes
        return points, costs.where(valid & within, torch.inf)
