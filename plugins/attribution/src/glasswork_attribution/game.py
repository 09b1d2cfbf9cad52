"""Features as players: the scores of rows in which some features are replaced by the baseline."""

import abc
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor
from torch.nn import functional as F

import glasswork as gw
from glasswork_attribution.groups import players_of
from glasswork_attribution.problem import Contrastive, Problem

_MOST_SCORES = 4_000_000

Keep = Callable[[Tensor, slice], Tensor]


@attrs.frozen(eq=False)
class Game:
    """Rows that have the same number of players.

    Attributes:
        problem: The batch.
        rows: (n,) which of its rows play.
        owner: (n or 1, P) the player to which each number belongs. The value `players` means none.
        players: How many there are. The last few of a row may own nothing.
    """

    problem: Problem
    rows: Tensor
    owner: Tensor
    players: int

    @property
    def empty(self) -> Tensor:
        """The (n, K) scores with no player present."""
        return self.problem.at_baseline[self.rows]

    @property
    def full(self) -> Tensor:
        """The (n, K) scores with all players present."""
        return self.problem.at_points[self.rows]

    @functools.cached_property
    def sizes(self) -> Tensor:
        """(n or 1, 1, players) how many numbers each player owns."""
        return self.gather(torch.ones_like(self.owner).unsqueeze(1))

    def gather(self, values: Tensor) -> Tensor:
        """Add up (n, K, P) values by player. Gives (n, K, players)."""
        totals = values.new_zeros(*values.shape[:2], self.players + 1)
        return totals.scatter_add_(2, self.owner.unsqueeze(1).expand_as(values), values)[..., :-1]

    def spread(self, values: Tensor) -> Tensor:
        """Share each player's (n, K, players) score among its numbers. Gives (n, K, P)."""
        return _by_owner(F.pad(values / self.sizes.clamp(min=1), (0, 1)), self.owner)

    def keep(self, present: Tensor, own: Tensor) -> Tensor:
        """Turn (r or 1, s, players) coalitions into masks for the game's rows `own`."""
        owner = self.owner if len(self.owner) == 1 else self.owner[own]
        return _by_owner(F.pad(present, (0, 1), value=True), owner)

    def play(self, present: Callable[[slice], Tensor], count: int) -> Tensor:
        """Give (n, K, count) scores of coalitions, of which `present` gives (s, players)."""

        def keep(own: Tensor, some: slice) -> Tensor:
            return self.keep(present(some).unsqueeze(0), own)

        return masked(self.problem, self.rows, keep, count, shared=len(self.owner) == 1)


def _by_owner(values: Tensor, owner: Tensor) -> Tensor:
    """Look up (n or 1, K, players + 1) values for (n or 1, P) owners. Gives (n, K, P)."""
    shape = (max(len(values), len(owner)), values.shape[1], -1)
    return values.expand(shape).gather(2, owner.unsqueeze(1).expand(shape))


@torch.no_grad()
def masked(
    problem: Problem,
    rows: Tensor,
    keep: Keep,
    count: int,
    *,
    shared: bool,
    score: Any = Problem.score,
) -> Tensor:
    """Score rows under `count` masks each. Gives (n, K, count).

    `keep(own, some)` gives (r or 1, s, P) masks for r positions among the rows. With `shared` they
    are the same for all rows.
    """
    points, baseline, model = problem.points, problem.baseline, problem.faster(count).model
    alternatives = baseline.shape[1]
    cases = torch.arange(len(rows) * alternatives, device=points.device)
    own_of, baseline_of = cases // alternatives, cases % alternatives
    row_of = rows[own_of]
    blend = points.is_floating_point() and math.isfinite(points.sum() - baseline.sum())

    def masks(own: Tensor, some: slice) -> Tensor:
        return keep(own, some).to(points.dtype if blend else torch.bool)

    small = shared and count * points.shape[1] <= _MOST_SCORES
    table = masks(own_of[:1], slice(0, count)) if small else None

    def block(some: slice, which: slice) -> tuple[Tensor, Tensor]:
        """Broadcast some cases, each a row with one of its baselines, against some masks."""
        row = row_of[some]
        present, absent = points[row].unsqueeze(1), baseline[row, baseline_of[some]].unsqueeze(1)
        mask = masks(own_of[some], which) if table is None else table[:, which]
        mixed = absent.lerp(present, mask) if blend else torch.where(mask, present, absent)
        return mixed.flatten(0, 1), row.unsqueeze(1).expand(-1, mask.shape[1]).flatten()

    def run(some: slice) -> tuple[slice, Tensor]:
        first, last = some.start // count, (some.stop - 1) // count
        start, stop = some.start - first * count, some.stop - first * count
        if last - first > 2:  # One broadcast, with a few masks too many, beats joining several.
            mixed, row = block(slice(first, last + 1), slice(0, count))
            return some, score(problem, mixed[start:stop], row[start:stop], model)
        blocks = [
            block(slice(case, case + 1), slice(max(start - skip, 0), min(stop - skip, count)))
            for case, skip in enumerate(range(0, stop, count), first)
        ]
        return some, score(problem, *gw.tree.concat(blocks), model)

    total = problem.at_points.new_zeros(len(rows) * count, problem.at_points.shape[1])
    for some, scores in model.in_batches(run, len(cases) * count, problem.space.x):
        if alternatives == 1:
            total[some] = scores
        else:
            flat = torch.arange(some.start, some.stop, device=points.device)
            total.index_add_(0, own_of[flat // count] * count + flat % count, scores / alternatives)
    return total.view(len(rows), count, -1).transpose(1, 2)


def games(problem: Problem, groups: Any, count: Callable[[int], int]) -> Iterator[Game]:
    """Divide the batch into games. `count(players)` is the number of coalitions that each plays."""
    owner, players = players_of(problem, groups)
    for number in players.unique().tolist():
        size = max(_MOST_SCORES // max(count(number) * problem.target.index.shape[1], 1), 1)
        for rows in (players == number).nonzero()[:, 0].split(size):
            own = owner if len(owner) == 1 else owner[rows]
            yield Game(problem, rows, own[:1] if (own == own[:1]).all() else own, number)


@attrs.frozen(kw_only=True, eq=False)
class Coalitional(Contrastive):
    """An attributor that removes groups of features, and needs no gradients.

    Attributes:
        reports: The diagnostics of `solve`, each with its value for a row that equals the baseline.
    """

    differentiates = False
    reports: ClassVar[dict[str, float]] = {}

    groups: Any = gw.setting(
        None,
        "Integers shaped like a row, or like all rows; features with the same one are removed "
        "together and share their score. For a table, also a mapping from names to lists of "
        "columns. By default an image is a 7 x 7 grid.",
    )

    def attribute(self, problem: Problem) -> tuple[Tensor, dict[str, Any]]:
        """Solve each game of the batch."""
        values = problem.zeros()
        notes = {name: torch.full_like(values[..., 0], v) for name, v in self.reports.items()}
        for game in games(problem, self.groups, self.coalitions):
            if game.players:
                scores, *found = self.solve(game)
                values[game.rows] = game.spread(scores)
                for note, part in zip(notes.values(), found, strict=True):
                    note[game.rows] = part
        return values, {**problem.incompleteness(values), **notes} if self.averages else notes

    @abc.abstractmethod
    def coalitions(self, players: int) -> int:
        """Count the coalitions that `solve` plays."""

    @abc.abstractmethod
    def solve(self, game: Game) -> tuple[Tensor, ...]:
        """Give (n, K, players) scores, then the (n, K) diagnostics named in `reports`."""
