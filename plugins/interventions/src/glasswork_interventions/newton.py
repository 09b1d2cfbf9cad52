"""The edit for a linear probe: a convex problem with one unknown for each given concept.

Each row minimises Eq. 6.2, `|d| + strength * loss(logits + W d)`. The minimiser is `d = W'a`, so
that only the Gram matrix `G = W W'` of the given concepts' weights enters, whatever the layer's
width. Shapes are (rows, S) for S given columns, and (rows, S, S).
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import glasswork as gw

_MOST_SWEEPS, _MOMENTUM = 20, 0.5
_ROWS_TO_GUESS = 32  # With fewer, a sweep's calls take about as long as a Newton step's.
_MOST_STEPS, _MOST_HALVINGS = 100, 40
_DECREMENT = 1e-6  # Relative to the objective. The step that is then taken squares this error.
_LONGEST_STEP = 6.0  # In logits. A saturated loss looks flat to Newton, whose step is then huge.


class Wishes(NamedTuple):
    """What the probe should say in each row.

    Attributes:
        values: A probability, or a standardised value. 0 in padding.
        strength: The weight of each column's loss.
        binary: 1 for the columns of binary concepts, else 0.
        continuous: 1 for those of continuous concepts. None if there are none.
        siblings: Whether two columns are levels of one categorical concept. None if there are none.
    """

    values: Tensor
    strength: Tensor
    binary: Tensor
    continuous: Tensor | None = None
    siblings: Tensor | None = None

    def _log_shares(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        assert self.siblings is not None
        categorical = self.siblings.any(-1)
        totals = logits[:, None].masked_fill(~self.siblings, -torch.inf).logsumexp(-1)
        return torch.where(categorical, logits - totals, 0), categorical

    def loss(self, logits: Tensor) -> Tensor:
        """Add up the weighted cross-entropies and halved squared errors of each row."""
        terms = self.binary * (F.softplus(logits, threshold=36) - self.values * logits)
        if self.continuous is not None:
            terms = terms + self.continuous * (logits - self.values).square() / 2
        if self.siblings is not None:
            terms = terms - self.values * self._log_shares(logits)[0]
        return _dot(terms, self.strength)

    def derivatives(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Give the loss's gradient, and its Hessian (only the diagonal, if that is all of it)."""
        said = logits.sigmoid() * self.binary
        hessian = said * (1 - said)
        if self.continuous is not None:
            said, hessian = said + self.continuous * logits, hessian + self.continuous
        if self.siblings is not None:
            log_shares, categorical = self._log_shares(logits)
            shares = log_shares.exp() * categorical
            said = said + shares
            hessian = (hessian + shares).diag_embed() - self.siblings * _outer(shares, shares)
        strength = self.strength if hessian.ndim == 2 else self.strength[..., None]
        return self.strength * (said - self.values), strength * hessian


def _outer(one: Tensor, other: Tensor) -> Tensor:
    return one[:, :, None] * other[:, None]


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    """Multiply each row's matrix, or diagonal, with its vector."""
    return matrix * vector if matrix.ndim == 2 else (vector[:, None] @ matrix.mT)[:, 0]


def _dot(one: Tensor, other: Tensor) -> Tensor:
    product: Tensor = torch.linalg.vecdot(one, other)
    return product


def solve(
    gram: Tensor, logits: Tensor, wishes: Wishes, start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Find each row's `a` by damped Newton steps, and tell whether it converged."""
    pull = wishes.derivatives(logits)[0]
    force = _dot(pull, times(gram, pull))
    found, converged = torch.zeros_like(logits), force.isfinite()
    # The distance has a corner at 0. A row stays there unless the loss falls more steeply.
    rows = (converged & (force > 1 + 1e-9)).nonzero()[:, 0]
    if not len(rows):
        return found, converged
    if len(rows) < len(logits):
        gram, logits, wishes, pull = gw.tree.take((gram, logits, wishes, pull), rows)
    point = _Point(gram, logits, wishes, *(torch.zeros_like(logits),) * 2, wishes.loss(logits))
    if start is not None:
        start = start[rows]
    elif wishes.siblings is None and len(rows) >= _ROWS_TO_GUESS:
        start = _guess(*gw.tree.apply(Tensor.float, (gram, logits, wishes))).to(logits)
    point = _leave_corner(point, pull, start)
    for _ in range(_MOST_STEPS):
        step, change, slope = _newton(point)
        done = slope.abs() <= _DECREMENT * point.objective
        if done.any():
            found[rows] = point.a + step  # The rows that go on are written again.
            if done.all():
                return found, converged
            rest = (~done).nonzero()[:, 0]
            point, rows, step, change, slope = gw.tree.take(
                (point, rows, step, change, slope), rest
            )
        size = ((_LONGEST_STEP + point.moved.abs().amax(-1)) / change.abs().amax(-1)).clamp(max=1)
        point = _backtrack(point, step, change, slope, size)
    found[rows], converged[rows] = point.a, False
    return found, converged


class _Point(NamedTuple):
    """The problem of some rows, with the current `a`, `moved = G a` and the objective."""

    gram: Tensor
    logits: Tensor
    wishes: Wishes
    a: Tensor
    moved: Tensor
    objective: Tensor

    def at(self, a: Tensor, moved: Tensor) -> "_Point":
        distance = _dot(a, moved).clamp(min=0).sqrt()
        objective = distance + self.wishes.loss(self.logits + moved)
        return _Point(self.gram, self.logits, self.wishes, a, moved, objective)

    def or_else(self, keep: Tensor, other: "_Point") -> "_Point":
        return self._replace(
            a=self.a.where(keep[:, None], other.a),
            moved=self.moved.where(keep[:, None], other.moved),
            objective=self.objective.where(keep, other.objective),
        )


def _guess(gram: Tensor, logits: Tensor, wishes: Wishes) -> Tensor:
    """Approach `a` by Jacobi sweeps with momentum, which cost a tenth of a Newton step each."""
    gradient, hessian = wishes.derivatives(logits)
    lengths = gram.diagonal(dim1=1, dim2=2).sqrt().clamp(min=1e-10)
    # Correlated columns move each other, so each takes a shorter step.
    overlap = (times(gram.abs(), (gradient != 0) / lengths) / lengths).clamp(min=1)
    diagonal = lengths.square() * overlap.sqrt()
    a = last = -gradient / (hessian.maximum(wishes.strength / _LONGEST_STEP) * diagonal)
    for _ in range(min(10 + a.shape[1], _MOST_SWEEPS)):
        moved = times(gram, a)
        weight = _dot(a, moved).rsqrt_()[:, None]
        gradient, hessian = wishes.derivatives(moved.add_(logits))
        curvature = weight.addcmul(hessian.maximum(gradient.abs().div_(2)), diagonal)
        ahead = a.lerp(last, -_MOMENTUM)
        a, last = ahead.addcdiv_(gradient.addcmul_(a, weight), curvature, value=-1), a
    return a


def _leave_corner(corner: _Point, pull: Tensor, start: Tensor | None) -> _Point:
    """Find a point below the corner's objective, so that descent can never return to it."""
    given = corner if start is None else corner.at(start, times(corner.gram, start))
    below = given.objective < corner.objective
    if below.all():
        return given
    change = -times(corner.gram, pull)
    force = -_dot(pull, change)
    slope = force.sqrt() - force
    size = _LONGEST_STEP / change.abs().amax(-1)
    return given.or_else(below, _backtrack(corner, -pull, change, slope, size))


def _system(gram: Tensor, a: Tensor, moved: Tensor, hessian: Tensor) -> Tensor:
    """Give the Jacobian of the optimality condition `a / |d| + gradient = 0`."""
    squared = _dot(a, moved).clamp(min=1e-200)[:, None]
    weight = squared.rsqrt()
    system = hessian[:, :, None] * gram if hessian.ndim == 2 else hessian @ gram
    system.addcmul_((a * (weight / squared))[:, :, None], moved[:, None], value=-1)
    system.diagonal(dim1=1, dim2=2).add_(weight * (1 + 1e-9))
    return system


def _newton(point: _Point) -> tuple[Tensor, Tensor, Tensor]:
    """Give Newton's step in `a`, the change of the logits, and the objective's slope along it."""
    gradient, hessian = point.wishes.derivatives(point.logits + point.moved)
    distance = _dot(point.a, point.moved).clamp(min=1e-200).sqrt()
    residual = gradient + point.a / distance[:, None]
    system = _system(point.gram, point.a, point.moved, hessian)
    step = torch.linalg.solve_ex(system, -residual[:, :, None]).result[:, :, 0]
    change = times(point.gram, step)
    return step, change, _dot(residual, change)


def _backtrack(point: _Point, step: Tensor, change: Tensor, slope: Tensor, size: Tensor) -> _Point:
    """Halve each row's step until its objective falls by a fair part of what the slope promises."""
    for _ in range(_MOST_HALVINGS):
        scale = size[:, None]
        trial = point.at(point.a.addcmul(step, scale), point.moved.addcmul(change, scale))
        good = trial.objective <= point.objective + 0.1 * size * slope
        if good.all():
            return trial
        size = size.where(good, size / 2)
    return trial.or_else(good, point)


def sensitivity(gram: Tensor, logits: Tensor, wishes: Wishes, a: Tensor) -> Tensor:
    """Give the derivative of the solution `a` by the logits, by the implicit function theorem."""
    moved = times(gram, a)
    hessian = wishes.derivatives(logits + moved)[1]
    system = _system(gram, a, moved, hessian)
    full = hessian.diag_embed() if hessian.ndim == 2 else hessian
    result: Tensor = torch.linalg.solve_ex(system, -full).result
    return result.where(a.any(-1)[:, None, None], 0)
