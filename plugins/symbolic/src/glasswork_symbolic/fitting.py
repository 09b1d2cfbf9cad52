"""Fitting the constants of one formula, and scoring it by its description length."""

import functools
import math
from collections.abc import Callable, Mapping

import attrs
import numpy as np
from scipy.linalg import lapack

from glasswork_symbolic import calculus
from glasswork_symbolic.calculus import Array
from glasswork_symbolic.formula import (
    PLAIN,
    Free,
    Product,
    Sum,
    Term,
    constants,
    factors_in,
    tidy,
    with_constants,
)

# Lengths are in nats: minus the log of a prior that prefers what people commonly write.
_TERM, _AGAIN = 1.5, 0.5
_SHAPES = {PLAIN: 0, "exp": 2, "log": 2, "expm1": 3, "sin": 3, "cos": 3}
_POWERS = {1: 0, 2: 1, -1: 1.5, 3: 2, -2: 2, 0.5: 2}
_RARE_SHAPE, _RARE_POWER, _NESTED = 4, 2.5, 3

_COLLINEAR = 1e-6
_CANCELLING = 3  # Terms up to this many times the size of the target are usual.


@attrs.define(eq=False, slots=False, kw_only=True)
class Problem:
    """Find a formula whose values at the points, once measured, are the target.

    Attributes:
        points: (variables, points).
        target: (rows,).
        measure: A linear map from (K, points) to (K, rows).
        given: (G, rows) measured columns. They are variables too, numbered after the others, that
            can only be terms of their own.
        floor: The variance of a row's error is taken to be at least this.
        evidence: How many independent rows the errors count for.
        prices: The length of naming each variable.
        blur: How far off each variable's values may be.
        excused: The rows' worth of error that the weights put down to the formula's own roughness.
        work: How many columns have been fitted so far, which is what a search has a budget of.
    """

    points: Array
    target: Array
    measure: Callable[[Array], Array]
    given: Array
    floor: float
    evidence: float
    prices: list[float]
    blur: Array | None = None
    excused: float = 0
    work: int = 0
    _columns: dict[Product, Array] = attrs.field(factory=dict, init=False)

    def length(self, terms: Sum, named: set[int] | None = None) -> float:
        """Give the nats that it takes to write a formula down.

        A variable that its term has `named` already costs little.
        """
        constant, nats = 0.5 * math.log(self.evidence), 0.0
        for weight, factors in terms:
            own = set() if named is None else named
            nats += (_TERM + constant) * (type(weight) is Free)
            for shape, argument, power in factors:
                nats += _SHAPES.get(shape, _RARE_SHAPE)
                nats += constant + 3 if type(power) is Free else _POWERS.get(power, _RARE_POWER)
                if isinstance(argument, int):
                    nats += _AGAIN if argument in own else self.prices[argument]
                    own.add(argument)
                else:
                    nats += self.length(argument, own) + (shape == PLAIN) * (1 + 2 * (power > 0))
                    nats += _NESTED * sum(f.shape != PLAIN for f in factors_in(argument))
        return nats

    def surprise(self, error: Array | float) -> Array:
        """Give minus the log-likelihood, in nats, of a sum of squared errors."""
        ratio = np.divide(error, len(self.target) * self.floor)
        nats: Array = 0.5 * self.evidence * (np.minimum(ratio, 1) + np.log(np.maximum(ratio, 1)))
        return nats

    def is_given(self, factors: Product) -> bool:
        """Tell whether a term is one of the given columns."""
        first = factors[0].argument if factors else None
        return isinstance(first, int) and first >= len(self.points)

    def admits(self, terms: Sum) -> bool:
        """Tell whether a formula is clear of poles, and no term hangs on the points' errors."""
        if self.blur is not None:
            for factors in (term.factors for term in terms if not self.is_given(term.factors)):
                here, off = (
                    calculus.product(factors, self.points + d)[0] for d in (0, self.blur[:, None])
                )
                if np.linalg.norm(off - here) > 0.5 * np.linalg.norm(here):
                    return False
        return calculus.is_safe(terms, self.points)

    def columns(self, terms: Sum) -> tuple[Array, list[int]]:
        """Measure each term without its weight, then their slopes in their inner constants.

        The target is the last row. The list gives the term that each slope belongs to.
        """
        fresh, values, slopes, owners = [], [], [], []
        known = {}
        for position, (_, factors) in enumerate(terms):
            if self.is_given(factors):
                known[position] = self.given[factors[0].argument - len(self.points)]  # type: ignore[operator]
            elif factors in self._columns and not constants((Term(1.0, factors),)):
                known[position] = self._columns[factors]
            else:
                value, inner = calculus.product(factors, self.points)
                fresh.append(position)
                values.append(value)
                slopes += inner
                owners += [position] * len(inner)
        matrix = np.empty((len(terms) + len(slopes) + 1, len(self.target)))
        if fresh:
            places = [*fresh, *range(len(terms), len(matrix) - 1)]
            matrix[places] = self.measure(np.array(values + slopes))
        for position in set(fresh) - set(owners):
            self._columns[terms[position].factors] = matrix[position].copy()
        for position, column in known.items():
            matrix[position] = column
        matrix[-1] = self.target
        self.work += 8 + len(matrix)
        return matrix, owners


@attrs.frozen(eq=False, slots=False)
class Fit:
    """A formula with the best weights for its inner constants.

    Attributes:
        error: The sum of squared errors.
        hope: The error that a Gauss-Newton step in the inner constants promises.
        triangle: R of the QR factors of `Problem.columns`, with the slopes times their weights.
        order: For each of those columns, its constant's position in `constants(terms)`.
        cancelling: The sum of the logs of the factors by which terms are larger than is usual.
    """

    problem: Problem
    terms: Sum
    error: float
    hope: float
    triangle: Array
    order: Array
    cancelling: float

    @functools.cached_property
    def length(self) -> float:
        """The nats of the formula. Terms that cancel need more digits, and so count for more."""
        return self.problem.length(self.terms) + self.cancelling

    @functools.cached_property
    def score(self) -> float:
        """The nats of the formula and of its errors. Lower is better."""
        return float(self.problem.surprise(self.error)) + self.length

    @property
    def misfit(self) -> float:
        """The variance of the errors, as a multiple of the problem's floor."""
        return self.error / len(self.problem.target) / self.problem.floor

    @functools.cached_property
    def values(self) -> Array:
        """The free constants."""
        return np.array([value for value, _ in constants(self.terms)])

    @functools.cached_property
    def covariance(self) -> Array:
        """The free constants' covariance, if the rows' errors had variance 1."""
        jacobian = self.triangle[:, :-1][:, np.argsort(self.order)]
        norms = np.linalg.norm(jacobian, axis=0) + 1e-300
        unit = jacobian / norms
        inverse = np.linalg.inv(unit.T @ unit + 1e-13 * np.eye(len(norms)))
        return np.asarray(inverse / norms / norms[:, None])

    def pinned(self, pins: Mapping[int, float]) -> tuple[Sum, float]:
        """Fix some constants, and move the others to make up for it. Also estimate the error."""
        at = list(pins)
        shift = np.array(list(pins.values())) - self.values[at]
        pull = np.linalg.solve(self.covariance[np.ix_(at, at)], shift)
        moved = self.values + self.covariance[:, at] @ pull
        moved = np.where(np.isfinite(moved), moved, self.values)
        values = [float(pins[i]) if i in pins else Free(v) for i, v in enumerate(moved)]
        return with_constants(self.terms, values), self.error + float(shift @ pull)


def solve(problem: Problem, terms: Sum) -> Fit | None:
    """Find the free outer weights by least squares, or None if the formula is of no use."""
    matrix, owners = problem.columns(terms)
    free = [i for i, term in enumerate(terms) if type(term.weight) is Free]
    weights, k = np.array([term.weight for term in terms]), len(free)
    if k < len(terms):
        fixed = [i for i in range(len(terms)) if i not in free]
        matrix[-1] -= weights[fixed] @ matrix[fixed]
        matrix = np.delete(matrix, fixed, axis=0)
    if len(matrix) > matrix.shape[1]:
        return None
    triangle = np.triu(lapack.dgeqrf(matrix.T, overwrite_a=True)[0][: len(matrix)])
    norms = np.sqrt(np.square(triangle).sum(0))
    if not (np.isfinite(norms).all() and (abs(triangle.diagonal()) > _COLLINEAR * norms)[:k].all()):
        return None
    if k:
        weights[free] = lapack.dtrtrs(triangle[:k, :k], triangle[:k, -1])[0]
    sizes = np.maximum(abs(weights[free]) * norms[:k] / (_CANCELLING * norms[-1] + 1e-300), 1)
    triangle[:, k:-1] *= weights[owners]
    terms = tuple(Term(type(t.weight)(w), t.factors) for t, w in zip(terms, weights, strict=True))
    order = np.argsort(np.argsort([*free, *owners], kind="stable"))
    left = triangle[k:, -1]
    return Fit(
        problem,
        terms,
        float(left @ left),
        float(left[-1] ** 2),
        triangle,
        order,
        float(np.log(sizes).sum()),
    )


def refine(fit: Fit, steps: int = 25) -> Fit:
    """Fit the inner constants: Levenberg-Marquardt with Kaufman's variable projection."""
    problem, damping = fit.problem, 1e-4
    k = sum(type(term.weight) is Free for term in fit.terms)
    for _ in range(steps):
        promised = problem.surprise(fit.error) - problem.surprise(fit.hope)
        if k == len(fit.order) or damping > 1e3 or (promised < 0.02 and fit.hope > fit.error / 2):
            break
        jacobian, left = fit.triangle[k:, k:-1], fit.triangle[k:, -1]
        norms = np.sqrt(np.square(jacobian).sum(0)) + 1e-150
        unit = jacobian / norms
        values = fit.values.copy()
        system = unit.T @ unit + damping * np.eye(len(norms))
        values[fit.order[k:]] += np.linalg.solve(system, unit.T @ left) / norms
        moved = solve(problem, with_constants(fit.terms, map(Free, values)))
        if moved is None or not moved.error < fit.error:
            if fit.misfit < 1e-6:
                break
            damping = max(damping * 20, 1e-3)
            continue
        fit, before, damping = moved, fit.error, max(damping / 10, 1e-12)
        if before - fit.error < 0.2 * before / problem.evidence:
            break
    return fit


def rounded(fit: Fit) -> Fit:
    """Fix each constant in turn at the fewest digits that the evidence cannot tell from it."""
    problem = fit.problem
    unit = max(fit.error, problem.floor * len(problem.target)) / problem.evidence
    while found := constants(fit.terms):
        at = next((i for i, (_, role) in enumerate(found) if role != "weight"), 0)
        value, slack = fit.values[at], math.sqrt(unit * fit.covariance[at, at])
        options = [(float(round(value)), 2.0)] if 0.5 < abs(value) < 100 else []
        options += [(float(f"{value:.{digits}e}"), 0.5) for digits in range(1, 12)]
        for near, errors in options:
            if abs(near - value) <= errors * slack:
                moved = solve(problem, fit.pinned({at: near})[0])
                moved = moved and refine(moved, 3)
                safe = moved and calculus.is_safe(moved.terms, problem.points)
                if moved and safe and moved.error <= fit.error + 1.5 * errors**2 * unit:
                    fit = moved
                    break
        else:
            return attrs.evolve(fit, terms=with_constants(fit.terms, fit.values.tolist()))
    return fit


def standard(terms: Sum) -> Sum:
    """Tidy a proposed formula, and free its outer weights."""
    return tuple(Term(Free(weight), factors) for weight, factors in tidy(terms))
