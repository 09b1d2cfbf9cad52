"""What the output loses when one part of the input is removed."""

import itertools
import math
from typing import Any

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork_attribution.game import Coalitional, Game, masked
from glasswork_attribution.problem import Contrastive, Problem

_MOST_WINDOWS = 100_000


@attrs.frozen(kw_only=True, eq=False)
class Ablation(Coalitional):
    """The output's drop when each feature, or group of features, is replaced by the baseline."""

    name = "ablation"

    def coalitions(self, players: int) -> int:
        """Count one for each player."""
        return players

    def solve(self, game: Game) -> tuple[Tensor, ...]:
        """Leave out each player in turn."""
        everyone = torch.arange(game.players, device=game.owner.device)
        without = game.play(lambda some: everyone[some].unsqueeze(1) != everyone, game.players)
        return (game.full.unsqueeze(-1) - without,)


@attrs.frozen(kw_only=True, eq=False)
class Occlusion(Contrastive):
    """The output's mean drop when a sliding window that covers a feature is hidden.

    Zeiler and Fergus (2014).
    """

    name, differentiates = "occlusion", False

    window: Any = gw.setting(
        None,
        "The window's size along each axis of a row. One number is the side of a square over all "
        "channels of an image, or a length in time. By default a seventh of an image's side, a "
        "tenth of a series, or one feature or token.",
    )
    stride: Any = gw.setting(None, "The window's step, in the same form. By default half of it.")

    def attribute(self, problem: Problem) -> tuple[Tensor, dict[str, Any]]:
        """Slide the window over each input."""
        parts, start = [], 0
        for tensor in problem.space.tensors:
            parts.append(self._slide(problem, tensor, start))
            start += tensor.shape[1:].numel()
        values = torch.cat(parts, -1)
        if problem.source.discrete and problem.body is None:
            values *= (problem.points != problem.baseline[:, 0]).unsqueeze(1)
        return values, {}

    def _slide(self, problem: Problem, tensor: Tensor, start: int) -> Tensor:
        """Give (N, K, size) scores for the input whose numbers lie from `start` in a row."""
        covers, device = self._covers(tensor, problem.axes(tensor)), tensor.device
        counts = [len(cover) for cover in covers]
        if math.prod(counts) > _MOST_WINDOWS:
            raise gw.SettingsError(
                f"That is {math.prod(counts):,} windows a row; the limit is {_MOST_WINDOWS:,}. "
                "Choose a larger stride."
            )
        places = torch.tensor([*itertools.product(*map(range, counts))], device=device)
        margins = (start, problem.points.shape[1] - start - tensor.shape[1:].numel())

        def keep(_: Tensor, some: slice) -> Tensor:
            hidden = torch.ones(len(places[some]), 1, dtype=torch.bool, device=device)
            for cover, place in zip(covers, places[some].T, strict=True):
                hidden = (hidden.unsqueeze(2) & cover[place].unsqueeze(1)).flatten(1)
            return ~torch.nn.functional.pad(hidden, margins).unsqueeze(0)

        rows = torch.arange(len(tensor), device=device)
        scores = masked(problem, rows, keep, len(places), shared=True)
        drops: Tensor = (problem.at_points.unsqueeze(-1) - scores).unflatten(-1, counts or [1])
        for cover in covers:  # The mean over windows is a mean along each axis in turn.
            share = cover.to(drops.dtype)
            drops = drops.movedim(2, -1) @ (share / share.sum(0))
        return drops.flatten(2)

    def _covers(self, tensor: Tensor, axes: tuple[str, ...]) -> list[Tensor]:
        """Give, for each axis, a (positions, size) mask of what the window covers."""
        shape = tensor.shape[1:]
        usual = {"time": 10, "height": 7, "width": 7, "depth": 7, "channel": 1}
        window = [math.ceil(n / usual.get(axis, n)) for axis, n in zip(axes, shape, strict=True)]
        window = _sizes(self.window, window, axes, "window")
        stride = _sizes(self.stride, [max(w // 2, 1) for w in window], axes, "stride")
        covers = []
        for size, width, step in zip(shape, window, stride, strict=True):
            if step > width and width < size:
                raise gw.SettingsError(
                    f"stride {stride} skips features that window {window} misses."
                )
            cells = torch.arange(size, device=tensor.device)
            starts = torch.arange(0, max(size - width, 0) + step, step, device=tensor.device)
            covers.append((cells >= starts[:, None]) & (cells < starts[:, None] + width))
        return covers


def _sizes(given: Any, default: list[int], axes: tuple[str, ...], name: str) -> list[int]:
    if isinstance(given, int):
        fixed = ("channel", "feature") if len(axes) > 1 else ()
        given = [d if axis in fixed else given for axis, d in zip(axes, default, strict=True)]
    sizes = default if given is None else given
    if not (
        isinstance(sizes, list | tuple)
        and len(sizes) == len(axes)
        and all(isinstance(size, int) and size > 0 for size in sizes)
    ):
        raise gw.SettingsError(f"{name}= takes a positive integer, or one for each of {axes}.")
    return list(sizes)
