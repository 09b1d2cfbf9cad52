"""The edit for a nonlinear probe or the cosine distance, as a sequence of linear ones.

An edit lies in the span of the probe's D linear units, so it is held as D coefficients `b`, and no
step touches the layer's channels.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

import glasswork as gw
from glasswork_interventions import newton
from glasswork_interventions.probe import mixed

_MOST_STEPS, _MOST_HALVINGS = 300, 20
_TOLERANCE = 1e-6


class Start(NamedTuple):
    """Where each row starts.

    Attributes:
        units: (N, D) the probe's linear units.
        columns: (N, S) the given columns.
        wishes: Their values.
        radial: For the cosine distance, (N, D) the units' response to the activation's direction.
        radius: For the cosine distance, (N, 1) the activation's length.
    """

    units: Tensor
    columns: Tensor
    wishes: newton.Wishes
    radial: Tensor | None = None
    radius: Tensor | None = None


class Surface(NamedTuple):
    """The probe's outputs as a function of the coefficients.

    With the cosine distance, `b` is a tangent to the sphere through the activation, and the edit
    follows the great circle for as far as that tangent is long.
    """

    gram: Tensor  # (D, D)
    mixing: Tensor  # (W, hidden)
    noise: Tensor  # (W,)

    def moved(self, start: Start, b: Tensor) -> Tensor:
        """Give the change of the units along a straight line, for (N, D) or (N, S, D)."""
        if start.radial is None:
            return b @ self.gram
        radial = start.radial if b.ndim == 2 else start.radial[:, None]
        return b @ self.gram - (b * radial).sum(-1, keepdim=True) * radial

    def _units(self, start: Start, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        moved = self.moved(start, b)
        length = vecdot(b, moved).clamp(min=1e-200).sqrt()[:, None]
        if start.radial is None or start.radius is None:
            return start.units + moved, moved, length
        angle = length / start.radius
        turned = (angle.cos() - 1) * start.radius * start.radial + angle.sin() / angle * moved
        return start.units + turned, moved, length

    def _logits(self, start: Start, units: Tensor) -> Tensor:
        return (mixed(units, self.mixing) / self.noise).gather(1, start.columns)

    def objective(self, start: Start, b: Tensor) -> Tensor:
        """Evaluate Eq. 6.2."""
        units, _, length = self._units(start, b)
        return length[:, 0] + start.wishes.loss(self._logits(start, units))

    def linearised(self, start: Start, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give the tangent probe's (N, S, D) weights, their Gram matrix, and its logits at 0."""
        units, moved, length = self._units(start, b)
        width = len(self.noise)
        gate = (hidden := units[:, None, width:]).sigmoid()
        weights = units.new_zeros(*start.columns.shape, units.shape[1])
        weights.scatter_(2, start.columns[..., None], 1)
        weights[..., width:] = self.mixing[start.columns] * (gate * (1 + hidden * (1 - gate)))
        weights /= self.noise[start.columns, None]
        if start.radial is not None and start.radius is not None:
            angle = length / start.radius
            ratio = angle.sin() / angle
            bend = (angle.cos() - ratio) * moved / length - angle.sin() * start.radial
            along = newton.times(weights, bend)[..., None] * (b / length)[:, None]
            weights = ratio[..., None] * weights + along
        logits = self._logits(start, units) - newton.times(weights, moved)
        return weights, self.moved(start, weights) @ weights.mT, logits


def solve(surface: Surface, start: Start) -> tuple[Tensor, Tensor, Tensor]:
    """Give each row's coefficients `b`, its last linear solution `a`, and whether it converged."""
    b, a = torch.zeros_like(start.units), torch.zeros_like(start.wishes.values)
    found, last, objective = b.clone(), a.clone(), surface.objective(start, b)
    rows, converged = torch.arange(len(b), device=b.device), objective.isfinite()
    for _ in range(_MOST_STEPS):
        weights, gram, logits = surface.linearised(start, b)
        a = newton.solve(gram, logits, start.wishes, a)[0]
        moved = newton.times(gram, a)
        length = vecdot(a, moved).clamp(min=0).sqrt()
        promised = objective - length - start.wishes.loss(logits + moved)
        step = newton.times(weights.mT, a) - b
        going = promised > _TOLERANCE * (objective + 1e-3)
        size = going.to(b.dtype)
        for _ in range(_MOST_HALVINGS):
            trial = surface.objective(start, b + size[:, None] * step)
            good = ~going | (trial <= objective - 0.3 * size * promised)
            if good.all():
                break
            size = size.where(good, size / 2)
        b = b + (size * good)[:, None] * step
        found[rows], last[rows], converged[rows[~good]] = b, a, False
        rest = (going & good).nonzero()[:, 0]
        start, rows, a, b, objective = gw.tree.take((start, rows, a, b, trial), rest)
        if not len(rows):
            break
    converged[rows] = False
    return found, last, converged
