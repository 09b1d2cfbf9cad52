"""Finding masks: one ranking that all areas share, a few steps at each area, and a bisection.

A mask is a flat vector of P numbers here. No loop waits for the device.
"""

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork_masks.scene import Scene

_ROUNDS, _AREAS_A_ROUND, _HALVINGS = 3, 3, 14
_SHARPNESS = 3.0  # At the start, an entry 1.4 times as important as another is 1 where that is 0.
_OWN_GAP = 0.1
_LIKENESS, _CONTRAST, _COMPANY = 1 / 3, 8.0, 4.0
_FIRST_GAIN, _FASTER, _SLOWER = 3.0, 1.5, 0.3


def project(scores: Tensor, free: Tensor, size: Tensor) -> Tensor:
    """Give the nearest (R, P) masks in [0, 1] that sum to `size` and are 0 where `free` is."""
    low = scores.amin(1, keepdim=True) - 1
    width, scores = scores.amax(1, keepdim=True) - low, scores.masked_fill(free == 0, -torch.inf)

    def shifted(by: Tensor) -> Tensor:
        return (scores - by).clamp_(0, 1)

    for halving in range(1, _HALVINGS + 1):
        middle = low.add(width, alpha=0.5**halving)
        low = middle.where(shifted(middle).sum(1, keepdim=True) >= size, low)
    more, less = shifted(low), shifted(low.add(width, alpha=0.5**_HALVINGS))
    most, least = more.sum(1, keepdim=True), less.sum(1, keepdim=True)
    return less.lerp(more, ((size - least) / (most - least).clamp(min=1e-12)).clamp(0, 1))


@attrs.frozen(eq=False)
class Found:
    """A mask for each row.

    Attributes:
        mask: (N, P).
        scores: (N, P), from which a search at another area starts.
        error: (N,).
        areas: (N, A), those that were tried.
        errors: The error at each.
    """

    mask: Tensor
    scores: Tensor
    error: Tensor
    areas: Tensor
    errors: Tensor


@attrs.frozen(eq=False)
class Search:
    """The search for the masks of a scene. A row whose output no mask can change gets an empty one.

    Attributes:
        scene: Measures the error of a mask.
        steps: The steps at each area.
        smoothness: The weight of the jumps between neighbouring times.
        tolerance: The error that is good enough.
    """

    scene: Scene
    steps: int
    smoothness: float
    tolerance: float

    def run(self, areas: tuple[float, ...] | None, minimal: bool, seed: int) -> Found:
        """Choose among `areas`, or search for the area.

        Unless `minimal`, the search starts from the entries that stand out, and only adds to them.
        """
        scene = self.scene
        sensitivity, importance = scene.probe(seed)
        # By importance alone, a large gap would outrank an entry that the model attends to.
        rank = importance**_OWN_GAP * sensitivity ** (1 - _OWN_GAP)
        relative = rank / rank.amax(1, keepdim=True).clamp(min=1e-30)
        scores = _SHARPNESS * relative.clamp(min=1e-6).log()
        mask, error = torch.zeros_like(scores), torch.zeros_like(scene.effect)
        pending = scene.effect > 0
        if not (areas or minimal):
            kept = pending[:, None] & outstanding(*scene.probe(seed, shaken=True), scene.free)
            kept = _leading(kept, importance)
            mask, scores = kept.to(mask), scores.masked_fill(kept, 1)
            if not self.smoothness and len(rows := scene.rows[kept.any(1)]):
                error[rows] = scene.error(mask[rows], rows)[0]
                pending[rows] = error[rows] > self.tolerance
        trials = len(areas) if areas else 1 + _ROUNDS * _AREAS_A_ROUND
        tried = mask.new_full((2, len(mask), trials), torch.nan)
        if len(rows := scene.rows[pending]):
            start, least = scores[rows], mask[rows].sum(1, keepdim=True).clamp(min=1)
            found = self._among(rows, start, areas) if areas else self._smallest(rows, start, least)
            ordered, order = found.areas.sort(1)
            mask[rows], error[rows] = found.mask, found.error
            tried[:, rows] = torch.stack([ordered, found.errors.gather(1, order)])
        return Found(mask + 0 * importance, scores, error, *tried)  # NaN gradients must show.

    def _fit(self, rows: Tensor, start: Tensor, areas: Tensor) -> list[Tensor]:
        """Fit masks at (N, A) areas, all at once. Gives their (N, A, ...) masks, scores and errors.

        This is gradient descent on scores whose projection is the mask, so the area holds exactly.
        The step is Polyak's, times a gain that shrinks whenever a step has to be taken back.
        """
        scene, rows = self.scene, rows.repeat_interleave(areas.shape[1])
        free = scene.free[rows]
        size = areas.reshape(-1, 1) * free.sum(1, keepdim=True)

        def visit(scores: Tensor, last: bool) -> tuple[Tensor, ...]:
            mask = project(scores, free, size)
            error, slope = scene.error(mask, rows, slope=not last)
            loss = error = error[:, None]
            if self.smoothness:
                jumps, pull = scene.jumps(mask, rows)
                loss, slope = loss + self.smoothness * jumps, slope + self.smoothness * pull
            return loss, slope, mask, scores, error

        best = visit(start.repeat_interleave(areas.shape[1], 0), not self.steps)
        gain = torch.full_like(size, _FIRST_GAIN)
        with gw.progress("mask steps", self.steps) as advance:
            for step in range(1, self.steps + 1):
                loss, slope, _, scores, _ = best
                aim = loss.clamp(min=0.25) if scene.deletion else loss
                rate = gain * aim / slope.square().sum(1, keepdim=True).clamp(min=1e-20)
                new = visit(scores - (rate * slope).clamp(-2, 2), step == self.steps)
                # A step that leaves the mask as it was is kept, so that rounding decides nothing.
                better = new[0] < loss + 1e-3 * loss.abs() + 1e-6
                best = tuple(torch.where(better, a, b) for a, b in zip(new, best, strict=True))
                gain = gain * torch.where(better, _FASTER, _SLOWER)
                advance(1)
        return [part.unflatten(0, areas.shape) for part in best[2:]]

    def _better(self, found: Found, rows: Tensor, start: Tensor, areas: Tensor) -> Found:
        """Fit more areas, and keep the smallest within the tolerance, or else the best."""
        masks, scores, errors = self._fit(rows, start, areas)
        areas, errors = (
            torch.cat([found.areas, areas], 1),
            torch.cat([found.errors, errors[..., 0]], 1),
        )
        enough = errors <= self.tolerance
        cost = torch.where(enough.any(1, keepdim=True), areas.masked_fill(~enough, 2), errors)
        chosen, each = cost.argmin(1), torch.arange(len(rows), device=rows.device)
        new = chosen - found.areas.shape[1]
        mask, kept = (
            torch.where(new[:, None] < 0, earlier, fitted[each, new.clamp(min=0)])
            for earlier, fitted in ((found.mask, masks), (found.scores, scores))
        )
        return Found(mask, kept, errors[each, chosen], areas, errors)

    def _among(self, rows: Tensor, start: Tensor, areas: tuple[float, ...]) -> Found:
        found = Found(start, start, start[:, 0], start[:, :0], start[:, :0])
        for some in start.new_tensor(areas).expand(len(rows), -1).split(self.scene.copies, 1):
            found = self._better(found, rows, start, some)
        return found

    def _smallest(self, rows: Tensor, start: Tensor, least: Tensor) -> Found:
        """Narrow the area down between `least` entries and all, on a logarithmic scale."""
        free = self.scene.free[rows]
        low = (least / free.sum(1, keepdim=True)).log()
        zero = torch.zeros_like(low)
        found, width = Found(free, start, zero[:, 0], zero + 1, zero), -low
        parts = torch.arange(1, _AREAS_A_ROUND + 1, device=low.device)
        for _ in range(_ROUNDS):
            width = width / (_AREAS_A_ROUND + 1)
            found = self._better(found, rows, found.scores, (low + width * parts).exp())
            enough = found.errors[:, -_AREAS_A_ROUND:] <= self.tolerance
            low = low + width * (enough.cumsum(1) == 0).sum(1, keepdim=True)
        return found


def outstanding(sensitivity: Tensor, importance: Tensor, free: Tensor) -> Tensor:
    """Mark the entries that the model reads about as strongly as the important ones.

    They must also stand far above the rest's root mean square. So they thin out as the gap in the
    ranking closes, and a model that reads everything alike has none.
    """
    typical = (importance * sensitivity).sum(1, keepdim=True) / importance.sum(1, keepdim=True)
    strong = sensitivity > _LIKENESS * typical
    rest = sensitivity.masked_fill(strong | (free == 0), torch.nan).square().nanmean(1, True).sqrt()
    return strong & (sensitivity > _CONTRAST * rest) & (free > 0)


def _leading(kept: Tensor, importance: Tensor) -> Tensor:
    """Limit `kept` to a few times the effective number of important entries: 1 for a spike."""
    effective = importance.sum(1, keepdim=True).square() / importance.square().sum(1, keepdim=True)
    order = importance.masked_fill(~kept, -1).argsort(dim=1, descending=True, stable=True)
    return kept & (order.argsort(1) < _COMPANY * effective)
