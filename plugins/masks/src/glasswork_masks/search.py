"""Finding masks: one ranking that all areas share, a few steps at each area, and a bisection.

A mask is a flat vector of P numbers here. No loop waits for the device.
"""

from typing import ClassVar

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork_masks.scene import Scene

_ROUNDS, _AREAS_A_ROUND, _HALVINGS = 3, 3, 14
_SHARPNESS = 3.0  # At the start, an entry 1.4 times as important as another is 1 where that is 0.
_FIRST_GAIN, _FASTER, _SLOWER = 3.0, 1.5, 0.3


def project(scores: Tensor, free: Tensor, size: Tensor) -> Tensor:
    """Give the nearest (R, P) masks in [0, 1] that sum to `size` and are 0 where `free` is."""
    low, high = scores.amin(1, keepdim=True) - 1, scores.amax(1, keepdim=True)

    def shifted(by: Tensor) -> Tensor:
        return (scores - by).clamp_(0, 1).mul_(free)

    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        over = shifted(middle).sum(1, keepdim=True) >= size
        low, high = torch.where(over, middle, low), torch.where(over, high, middle)
    more, less = shifted(low), shifted(high)
    most, least = more.sum(1, keepdim=True), less.sum(1, keepdim=True)
    return less.lerp(more, ((size - least) / (most - least).clamp(min=1e-12)).clamp(0, 1))


@attrs.frozen(eq=False)
class Found:
    """A mask for each row, (N, P), with its error, and the (N, A) areas and errors tried."""

    mask: Tensor
    error: Tensor
    areas: Tensor
    errors: Tensor


@attrs.frozen(eq=False)
class Search:
    """The search for the masks of some rows of a scene.

    Attributes:
        scene: Measures the error of a mask.
        rows: The N rows.
        importance: (N, P), about how much the output changes when one entry alone is removed.
        steps: The steps at each area.
        smoothness: The weight of the jumps between neighbouring times.
        tolerance: The error that is good enough.
    """

    TRIALS: ClassVar[int] = 1 + _ROUNDS * _AREAS_A_ROUND

    scene: Scene
    rows: Tensor
    importance: Tensor
    steps: int
    smoothness: float
    tolerance: float

    def fit(self, areas: Tensor) -> tuple[Tensor, Tensor]:
        """Fit masks at (N, A) areas, all at once. Gives (N, A, P) masks and (N, A) errors.

        This is gradient descent on scores whose projection is the mask, so the area holds exactly.
        The step is Polyak's, times a gain that shrinks whenever a step has to be taken back.
        """
        scene, rows = self.scene, self.rows.repeat_interleave(areas.shape[1])
        free = scene.free[rows]
        size = areas.reshape(-1, 1) * free.sum(1, keepdim=True)
        relative = self.importance / self.importance.amax(1, keepdim=True).clamp(min=1e-30)
        start = _SHARPNESS * relative.clamp(min=1e-6).log()

        def visit(scores: Tensor, last: bool) -> tuple[Tensor, ...]:
            mask = project(scores, free, size)
            error, slope = scene.error(mask, rows, slope=not last)
            loss = error = error[:, None]
            if self.smoothness:
                jumps, pull = scene.jumps(mask, rows)
                loss, slope = loss + self.smoothness * jumps, slope + self.smoothness * pull
            return loss, scores, slope, mask, error

        best = visit(start.repeat_interleave(areas.shape[1], 0), not self.steps)
        gain = torch.full_like(size, _FIRST_GAIN)
        with gw.progress("mask steps", self.steps) as advance:
            for step in range(1, self.steps + 1):
                loss, scores, slope, _, _ = best
                aim = loss.clamp(min=0.25) if scene.deletion else loss
                rate = gain * aim / slope.square().sum(1, keepdim=True).clamp(min=1e-20)
                new = visit(scores - (rate * slope).clamp(-2, 2), step == self.steps)
                better = new[0] < loss
                best = tuple(torch.where(better, a, b) for a, b in zip(new, best, strict=True))
                gain = gain * torch.where(better, _FASTER, _SLOWER)
                advance(1)
        return best[3].unflatten(0, areas.shape), best[4].view(areas.shape)

    def _tried(self, found: Found | None, areas: Tensor) -> Found:
        """Fit more areas, and keep the smallest within the tolerance, or else the best."""
        masks, errors = self.fit(areas)
        if found is not None:
            masks = torch.cat([found.mask[:, None], masks], 1)
            areas, errors = torch.cat([found.areas, areas], 1), torch.cat([found.errors, errors], 1)
        enough = errors <= self.tolerance
        cost = torch.where(enough.any(1, keepdim=True), areas.masked_fill(~enough, 2), errors)
        chosen, each = cost.argmin(1), torch.arange(len(areas), device=areas.device)
        earlier = areas.shape[1] - masks.shape[1]  # Of those, only the chosen mask was kept.
        return Found(
            masks[each, (chosen - earlier).clamp(min=0)], errors[each, chosen], areas, errors
        )

    def among(self, areas: tuple[float, ...]) -> Found:
        """Choose among given areas."""
        every = self.importance.new_tensor(areas).expand(len(self.rows), -1)
        first, *others = every.split(self.scene.copies, 1)
        found = self._tried(None, first)
        for some in others:
            found = self._tried(found, some)
        return found

    def smallest(self) -> Found:
        """Narrow the area down between one entry and all, on a logarithmic scale."""
        free = self.scene.free[self.rows]
        low = -free.sum(1, keepdim=True).clamp(min=1).log()
        zero = torch.zeros_like(low)
        found, width = Found(free, zero[:, 0], zero + 1, zero), -low
        parts = torch.arange(1, _AREAS_A_ROUND + 1, device=low.device)
        for _ in range(_ROUNDS):
            width = width / (_AREAS_A_ROUND + 1)
            found = self._tried(found, (low + width * parts).exp())
            enough = found.errors[:, -_AREAS_A_ROUND:] <= self.tolerance
            low = low + width * (enough.cumsum(1) == 0).sum(1, keepdim=True)
        return found


def support(sensitivity: Tensor, importance: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
    """Mark the entries that the model reads, and the rows where these stand clearly apart.

    They do if they are at most half of all, and a cliff lies below them: few entries have between
    a hundredth and a tenth of the typical sensitivity.
    """
    weights = importance.square()
    typical = (weights * sensitivity).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    read, firmly = sensitivity > typical / 100, sensitivity > typical / 10
    count = read.sum(1)
    return read.to(free.dtype), (2 * count <= free.sum(1)) & (firmly.sum(1) > 0.8 * count)
