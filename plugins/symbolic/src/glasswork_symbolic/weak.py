"""The weak form: an equation integrated against test functions, and the noise that this leaves.

An equation says that its `lead` derivative is a formula of the variables, the axes and the other
derivatives. Its residuals r = ∫ φ (lead - formula) need no derivative of the data. To first order
they are linear in the data, r(y) = r(x) + L (y - x) about the estimated states x, so their
covariance is L diag(noise) Lᵀ. Whitened by it, they make least squares the maximum likelihood.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

import attrs
import numpy as np
from scipy.linalg import lapack

from glasswork_symbolic import calculus
from glasswork_symbolic.calculus import Array
from glasswork_symbolic.fitting import Fit, Problem
from glasswork_symbolic.formula import Free, Sum, Term, variables_in
from glasswork_symbolic.patches import Batch

# Errors of integration are alike in all runs and do not average out, so they count many times.
_INTEGRATION = 10
_LEAST_SHARE = 2e-7  # Of the lead's sum of squares. Errors below it buy no further term.
_WALKS = np.r_[0, np.logspace(-1, 9, 21)]  # A random walk's variance over the noise's.


class Derivative(NamedTuple):
    """A derivative of a product of variables, with its order along each axis."""

    variables: tuple[int, ...]
    orders: tuple[int, ...]


class Equation(NamedTuple):
    """`derivatives[lead] = terms`, with the mean square of its whitened residuals."""

    lead: int
    terms: Sum = ()
    misfit: float = np.inf


def derivatives(variables: int, axes: int, order: int) -> list[Derivative]:
    """List the derivatives that an equation may have.

    They are those of each variable, mixed ones up to the second order, and the first two in space
    of each product of two variables, which give terms such as u ∂u/∂x.
    """
    every = sorted(
        itertools.product(range(order + 1), repeat=axes), key=lambda o: (sum(o), o[::-1])
    )
    plain = [o for o in every[1:] if sum(o) <= (order if max(o) == sum(o) else min(order, 2))]
    spatial = [o for o in plain if not o[0] and max(o) == sum(o) <= 2]
    pairs = itertools.combinations_with_replacement(range(variables), 2)
    return [Derivative((v,), o) for v in range(variables) for o in plain] + [
        Derivative(pair, o) for pair in pairs for o in spatial
    ]


@attrs.frozen(eq=False, kw_only=True)
class WeakForm:
    """Integrates equations over batches of patches.

    A formula's variables are numbered: the observed ones, the axes, then the derivatives.

    Attributes:
        origin: What each observed variable and axis is measured from.
        bounds: The least value of each variable's states.
        blur: How far off the estimates of each variable and axis may be.
        prices: The nats of naming each of a formula's variables.
    """

    derivatives: Sequence[Derivative]
    origin: Array
    bounds: Array
    blur: Array
    prices: list[float]

    def leads(self) -> list[list[int]]:
        """List for each variable the derivatives that may stand on the left, in the order to try.

        They are those in time alone, from the lowest, and then those in time and space.
        """
        timed = [i for i, d in enumerate(self.derivatives) if d.orders[0]]
        timed.sort(key=lambda i: any(self.derivatives[i].orders[1:]))
        return [
            [i for i in timed if self.derivatives[i].variables == (v,)]
            for v in range(len(self.bounds))
        ]

    def reset(self, batches: Sequence[Batch]) -> None:
        """Take the smoothed values as the states."""
        for batch in batches:
            batch.states = np.maximum(batch.smooth, self.bounds[:, None, None])

    def _points(self, batch: Batch) -> Array:
        """Give (variables and axes, patches, points)."""
        return np.asarray(np.concatenate([batch.states, batch.places]) - self.origin[:, None, None])

    def points(self, batches: Sequence[Batch]) -> Array:
        """Give (variables and axes, points) for several batches."""
        return np.hstack([self._points(batch).reshape(len(self.origin), -1) for batch in batches])

    def _linear(self, batch: Batch, equation: Equation) -> tuple[Array, Array, dict[int, Array]]:
        """Give (patches, tests) residuals, the variance of their integration, and L by variable."""
        x, first, plain = self._points(batch), len(self.origin), []
        parts = [(1.0, self.derivatives[equation.lead])]
        for term in equation.terms:
            if (last := max(variables_in((term,)), default=0)) >= first:
                parts.append((-term.weight, self.derivatives[last - first]))
            else:
                plain.append(term)
        terms, weights = tuple(plain), batch.grid.weights()
        values = calculus.total(terms, x)[0]
        both = -np.nan_to_num(values, posinf=0, neginf=0) @ weights.mT
        slopes: dict[int, Array] = {}
        for v in variables_in(terms) & set(range(len(batch.states))):
            step = 1e-6 * (abs(x[v]) + 1e-3 * abs(x[v]).mean())
            moved = x.copy()
            moved[v] += step
            slope = np.nan_to_num(
                (values - calculus.total(terms, moved)[0]) / step, posinf=0, neginf=0
            )
            slopes[v] = weights[0] * slope[:, None]
        for weight, (variables, orders) in parts:
            weights = weight * batch.grid.weights(orders)
            both += x[list(variables)].prod(0) @ weights.mT
            for i, v in enumerate(variables):
                slope = x[variables[1 - i]][:, None] if len(variables) > 1 else np.ones((1, 1, 1))
                slopes[v] = slopes.get(v, 0) + weights[0] * slope
        squares = np.square(both[1])
        return both[0], _INTEGRATION * (squares + squares.mean(1, keepdims=True)) / 2, slopes

    def problem(self, batches: Sequence[Batch], equation: Equation) -> Problem:
        """Pose the search for an equation with this one's lead, weighted by this one's noise.

        Only derivatives below the lead, first by their order in time, may be on its right.
        """
        operators, given, shifts, unseen, excused = [], [], [], 0.0, 0.0
        for batch in batches:
            _, integration, slopes = self._linear(batch, equation)
            rooted = [slope * np.sqrt(batch.noise[v])[:, None] for v, slope in slopes.items()]
            whiten = _inverse_roots(np.asarray(sum(root @ root.mT for root in rooted)), integration)
            excused += np.matvec(np.square(whiten), integration).sum()
            for v, root in zip(slopes, rooted, strict=True):
                if not batch.seen[v].all():  # Missing values leave no residual of their own.
                    unseen += np.square(whiten @ (root * ~batch.seen[v][:, None])).sum()
            away = batch.values - batch.states
            shift = sum(np.matvec(slope, away[v]) for v, slope in slopes.items())
            columns = [
                batch.states[list(variables)].prod(0) @ batch.grid.weights(orders)[0].T
                for variables, orders in self.derivatives
            ]
            operators.append(whiten @ batch.grid.weights()[0])
            given.append((whiten @ np.stack(columns, -1)).reshape(-1, len(columns)))
            shifts.append(np.matvec(whiten, shift).ravel())
        measured = np.concatenate(given).T.copy()
        target = measured[equation.lead] + np.concatenate(shifts)
        ranks = [(orders[0], sum(orders)) for _, orders in self.derivatives]
        measured[[rank >= ranks[equation.lead] for rank in ranks]] = 0
        share = max(1 - unseen / len(target), 0.1)
        return Problem(
            points=self.points(batches),
            target=target,
            measure=_Blocks(operators),
            given=measured,
            floor=share + _LEAST_SHARE * float(target @ target),
            evidence=max(share * len(target), 2),
            prices=self.prices,
            blur=self.blur,
            excused=excused,
        )

    def integration_error(self, batches: Sequence[Batch], equation: Equation) -> float:
        """Give the integrals' typical error, as a share of the lead. Sparse data raise it."""
        errors = np.concatenate([self._linear(b, equation)[1].mean(1) for b in batches])
        leads = [np.square(self._linear(b, Equation(equation.lead))[0]).mean(1) for b in batches]
        share = np.median(errors) / _INTEGRATION / np.concatenate(leads).mean()
        (v,) = self.derivatives[equation.lead].variables
        changes = any(np.ptp(batch.values[v], axis=-1).any() for batch in batches)
        return float(np.sqrt(share)) if changes else 0.0

    def project(
        self, batch: Batch, equations: Sequence[Equation], slack: float | None = None
    ) -> None:
        """Move the states towards the likeliest ones that solve the equations: one Newton step.

        An equation is enforced the less, the worse it fits, unless `slack` says how little.
        """
        rows, gaps, loose = [], [], []
        for equation in equations:
            residuals, integration, slopes = self._linear(batch, equation)
            away = batch.smooth - batch.states
            gaps.append(residuals + sum(np.matvec(slope, away[v]) for v, slope in slopes.items()))
            row = np.concatenate(
                [
                    np.broadcast_to(
                        slopes[v] @ root if v in slopes else 0, (*residuals.shape, root.shape[1])
                    )
                    for v, root in enumerate(batch.roots)
                ],
                axis=-1,
            )
            share = slack or 1e-6 + max(equation.misfit - 1.1, 0)
            rows.append(row)
            loose.append(share * np.vecdot(row, row) + integration / _INTEGRATION)
        jacobian = np.concatenate(rows, 1)
        covariance = _with_diagonal(jacobian @ jacobian.mT, np.concatenate(loose, 1))
        step = np.vecmat(
            np.linalg.solve(covariance, np.concatenate(gaps, 1)[..., None])[..., 0], jacobian
        )
        parts = np.split(step, len(batch.roots), axis=1)
        moves = np.array([part @ root.T for part, root in zip(parts, batch.roots, strict=True)])
        states = np.maximum(batch.smooth - moves, self.bounds[:, None, None])
        batch.states = np.where(np.isfinite(states).all((0, 2))[:, None], states, batch.states)


def margin_over_walk(fit: Fit) -> float:
    """Give the nats by which an equation beats a random walk, whose lead is white noise."""
    problem, start, spectra, squares = fit.problem, 0, [], []
    for block in cast("_Blocks", problem.measure).double:
        spectrum, basis = np.linalg.eigh(block.mT @ block)
        own = problem.target[start : (start := start + spectrum.size)].reshape(spectrum.shape)
        spectra.append(spectrum.clip(0).ravel())
        squares.append(np.square(np.vecmat(own, basis)).ravel())
    spectrum = np.concatenate(spectra)
    variances = 1 + _WALKS[:, None] * spectrum / spectrum.mean()
    errors = (np.concatenate(squares) / variances).sum(1)
    ratios = (errors + 1e-9) / (fit.error + 1e-9)
    nats = (problem.evidence * np.log(ratios) + np.log(variances).sum(1)) / 2
    return float(nats.min()) + problem.length((Term(Free(1)),)) - fit.length


def _with_diagonal(matrices: Array, added: Array) -> Array:
    """Add to the diagonals, and a little more so that the matrices can be factored."""
    index = np.arange(matrices.shape[-1])
    matrices[:, index, index] += added + 1e-11 * matrices[:, index, index] + 1e-300
    return matrices


def _inverse_roots(covariances: Array, added: Array) -> Array:
    roots = np.linalg.cholesky(_with_diagonal(covariances, added))
    return np.array([lapack.dtrtri(root, lower=True)[0] for root in roots])


class _Blocks:
    """A block-diagonal linear map, given as (patches, tests, points) arrays."""

    def __init__(self, blocks: list[Array]) -> None:
        alike = itertools.groupby(blocks, lambda block: block.shape[1:])
        self.double = [np.ascontiguousarray(np.concatenate([*some]).mT) for _, some in alike]
        self.single = [block.astype(np.float32) for block in self.double]

    def __call__(self, values: Array) -> Array:
        """Map (K, all points) to (K, all tests)."""
        blocks = self.single if values.dtype == np.float32 else self.double
        result = np.empty((len(values), sum(len(b) * b.shape[2] for b in blocks)), values.dtype)
        start = row = 0
        for block in blocks:
            count, points, tests = block.shape
            source = values[:, start : (start := start + count * points)]
            out = result[:, row : (row := row + count * tests)].reshape(-1, count, tests)
            np.matmul(source.reshape(-1, count, points).swapaxes(0, 1), block, out.swapaxes(0, 1))
        return result
