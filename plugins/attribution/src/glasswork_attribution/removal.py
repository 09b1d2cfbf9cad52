"""What the output loses when one part of the input is removed."""

import itertools
import math
from typing import Any

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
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
        values, size, start = problem.zeros(), problem.points.shape[1], 0
        for tensor in problem.space.tensors:
            covers = self._covers(tensor, problem.model)
            counts, span = [len(cover) for cover in covers], tensor.shape[1:].numel()
            if math.prod(counts) > _MOST_WINDOWS:
                raise gw.SettingsError(
                    f"That is {math.prod(counts):,} windows a row; the limit is {_MOST_WINDOWS:,}. "
                    "Choose a larger stride."
                )
            places = torch.tensor([*itertools.product(*map(range, counts))], device=tensor.device)
            margins = (start, size - start - span)

            def keep(some: slice, at: Any = (covers, places, margins)) -> Tensor:
                hidden = torch.ones(len(at[1][some]), 1, dtype=torch.bool, device=values.device)
                for cover, place in zip(at[0], at[1][some].T, strict=True):
                    hidden = (hidden.unsqueeze(2) & cover[place].unsqueeze(1)).flatten(1)
                return ~torch.nn.functional.pad(hidden, at[2])

            scores = masked(problem, slice(0, len(values)), keep, len(places))
            drops = (problem.at_points.unsqueeze(-1) - scores).unflatten(-1, counts or [1])
            for cover in covers:  # The mean over windows is a mean along each axis in turn.
                share = cover.to(drops.dtype)
                drops = drops.movedim(2, -1) @ (share / share.sum(0))
            values[..., start : (start := start + span)] = drops.flatten(2)
        if problem.source.discrete and problem.body is None:
            values *= (problem.points != problem.baseline[:, 0]).unsqueeze(1)
        return values, {}

    def _covers(self, tensor: Tensor, model: gw.Model) -> list[Tensor]:
        """Give, for each axis, a (positions, size) mask of what the window covers."""
        shape, axes = tensor.shape[1:], kit.axes_of(tensor, model)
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
