"""Features as players: the scores of rows in which some features are replaced by the baseline."""

import abc
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_attribution.problem import Contrastive, Problem, flatten

_GRID, _MOST_SINGLE, _SEGMENTS = 7, 256, 16
_MOST_SCORES = 4_000_000

Keep = Callable[[slice], Tensor]


@attrs.frozen(eq=False)
class Game:
    """Consecutive rows that have the same players.

    Attributes:
        problem: The batch.
        rows: Which of its rows play.
        owner: (P,) the player to which each number belongs. The value `players` means none.
        players: How many there are.
    """

    problem: Problem
    rows: slice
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

    def play(self, present: Keep, count: int) -> Tensor:
        """Give (n, K, count) scores of coalitions, of which `present` gives (s, players)."""

        def keep(some: slice) -> Tensor:
            return torch.nn.functional.pad(present(some), (0, 1), value=True).index_select(
                1, self.owner
            )

        return masked(self.problem, self.rows, keep, count)

    def spread(self, values: Tensor) -> Tensor:
        """Share each player's (n, K, players) score among its numbers. Gives (n, K, P)."""
        sizes = torch.bincount(self.owner, minlength=self.players + 1)
        return (torch.nn.functional.pad(values, (0, 1)) / sizes.clamp(min=1))[..., self.owner]


@torch.no_grad()
def masked(
    problem: Problem, rows: slice, keep: Keep, count: int, score: Any = Problem.score
) -> Tensor:
    """Score rows under `count` masks, of which `keep(some)` gives (s, P). Gives (n, K, count)."""
    points, baseline = problem.points[rows], problem.baseline[rows]
    alternatives, model = baseline.shape[1], kit.faster(problem.space, count).model
    blend = points.is_floating_point() and bool((points - baseline.sum(1)).isfinite().all())

    def form(mask: Tensor) -> Tensor:
        return mask.to(points.dtype) if blend else mask

    table = form(keep(slice(0, count))) if count * points.shape[1] <= _MOST_SCORES else None
    cases = torch.arange(len(points) * alternatives, device=points.device)
    row_of, baseline_of = cases // alternatives, cases % alternatives

    def block(some: slice, masks: slice) -> tuple[Tensor, Tensor]:
        """Broadcast some cases, each a row with one of its baselines, against some masks."""
        row = row_of[some]
        present, absent = points[row].unsqueeze(1), baseline[row, baseline_of[some]].unsqueeze(1)
        mask = form(keep(masks)) if table is None else table[masks]
        mixed = absent.lerp(present, mask) if blend else torch.where(mask, present, absent)
        return mixed.flatten(0, 1), (row + rows.start).unsqueeze(1).expand(-1, len(mask)).flatten()

    def run(some: slice) -> tuple[slice, Tensor]:
        (first, start), (last, stop) = divmod(some.start, count), divmod(some.stop, count)
        if first == last:
            blocks = [block(slice(first, first + 1), slice(start, stop))]
        else:
            blocks = [block(slice(first, first + 1), slice(start, count))] if start else []
            blocks += [block(slice(first + bool(start), last), slice(0, count))]
            blocks += [block(slice(last, last + 1), slice(0, stop))] if stop else []
        return some, score(problem, *gw.tree.concat(blocks), model)

    total = problem.at_points.new_zeros(len(points) * count, problem.at_points.shape[1])
    for some, scores in model.in_batches(run, len(cases) * count, problem.space.x):
        if alternatives == 1:
            total[some] = scores
        else:
            flat = torch.arange(some.start, some.stop, device=points.device)
            total.index_add_(0, row_of[flat // count] * count + flat % count, scores / alternatives)
    return total.view(len(points), count, -1).transpose(1, 2)


def games(problem: Problem, groups: Any, count: Callable[[int], int]) -> Iterator[Game]:
    """Divide the batch into games. `count(players)` is the number of coalitions that each plays."""
    rows, owner = len(problem.points), _owners(problem, groups)
    if problem.source.discrete:
        # Padding and special tokens are their own baseline, and take no part.
        differs = (problem.points.unsqueeze(1) != problem.baseline).any(1)
        for row in range(rows):
            present, own = owner[differs[row]].unique(return_inverse=True)
            yield Game(
                problem,
                slice(row, row + 1),
                torch.full_like(owner, len(present)).masked_scatter(differs[row], own),
                len(present),
            )
        return
    present, owner = owner.unique(return_inverse=True)
    size = max(_MOST_SCORES // (count(len(present)) * problem.target.index.shape[1]), 1)
    for start in range(0, rows, size):
        yield Game(problem, slice(start, min(start + size, rows)), owner, len(present))


def _owners(problem: Problem, groups: Any) -> Tensor:
    """Give each of a row's P numbers a label. Numbers with the same label come and go together."""
    tensors, columns = problem.space.tensors, problem.source.model.columns
    if groups is None:
        labels, start = [], 0
        for tensor in tensors:
            labels.append(start + _default_groups(tensor, problem))
            start += tensor.shape[1:].numel()
        return flatten(labels, 0)
    if isinstance(groups, dict) and columns and len(tensors) == 1:
        named = np.arange(len(columns.names))
        for number, members in enumerate(groups.values()):
            for member in members:
                if member not in columns.names:
                    raise gw.SettingsError(gw.unknown("column", member, columns.names))
                named[columns.names.index(member)] = -1 - number
        groups = named
    given = [groups] if len(tensors) == 1 else groups
    try:
        given = [given[key] for key in problem.space.keys] if isinstance(given, dict) else given
        labels = [
            torch.as_tensor(part, device=like.device).long().expand(1, *like.shape[1:])
            for part, like in zip(given, tensors, strict=True)
        ]
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise gw.SettingsError(
            "groups= must be integers that broadcast to one row, of shape "
            f"{gw.listing(gw.tree.shapes(tensors))}, or map names to lists of columns: {error}"
        ) from error
    return flatten(labels, 0)


def _default_groups(tensor: Tensor, problem: Problem) -> Tensor:
    """Group tokens' vectors, cells of a grid over an image, or stretches of a long series."""
    shape, axes = tensor.shape[1:], kit.axes_of(tensor, problem.model)
    if problem.source.discrete:
        cells = [size if axis == 0 or len(shape) == 1 else 1 for axis, size in enumerate(shape)]
    elif "channel" in axes:
        cells = [1 if axis == "channel" else _GRID for axis in axes]
    elif len(shape) == 2 and math.prod(shape) > _MOST_SINGLE:
        cells = [_SEGMENTS if axis == "time" else n for axis, n in zip(axes, shape, strict=True)]
    else:
        cells = list(shape)
    labels = torch.zeros((), dtype=torch.long, device=tensor.device)
    for size, parts in zip(shape, map(min, cells, shape), strict=True):
        labels = (
            labels.unsqueeze(-1) * parts + torch.arange(size, device=tensor.device) * parts // size
        )
    return labels


@attrs.frozen(kw_only=True, eq=False)
class Coalitional(Contrastive):
    """An attributor that removes groups of features, and needs no gradients."""

    differentiates = False
    reports: ClassVar[tuple[str, ...]] = ()

    groups: Any = gw.setting(
        None,
        "Integers shaped like a row; features with the same one are removed together and share "
        "their score. For a table, also a mapping from names to lists of columns. By default an "
        "image is a 7 x 7 grid.",
    )

    def attribute(self, problem: Problem) -> tuple[Tensor, dict[str, Any]]:
        """Solve each game of the batch."""
        values = problem.zeros()
        notes = {name: torch.zeros_like(values[..., 0]) for name in self.reports}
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
