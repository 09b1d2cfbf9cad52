"""The factors that a search may use, each on a grid of starting values for its constants."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

import attrs
import numpy as np

from glasswork_symbolic import calculus
from glasswork_symbolic.calculus import Array
from glasswork_symbolic.formula import (
    PLAIN,
    Factor,
    Free,
    Product,
    Sum,
    Term,
    monomial,
    substituted,
    summands,
    with_constants,
)

_C, _U = Free(1), monomial(0)
_SCALED = (Term(_C, _U),)
_AFFINE = (Term(_C, _U), Term(_C))
_RISING, _FALLING = (Term(1.0, _U), Term(_C)), (Term(-1.0, _U), Term(_C))
_HILL = (Term(1.0, (Factor(PLAIN, 0, _C),)), Term(_C))
_SQUARED = (Term(1.0, monomial(0, 0)), Term(_C))
_BELL = (Term(_C, (Factor(PLAIN, _RISING, 2.0),)),)

_MOST_CELLS_INNER, _MOST_IN_DOUBLE, _MOST_MONOMIALS = 1_500_000, 400_000, 400


class Family(NamedTuple):
    """A product in variable 0, which stands for `inner`, and a row of constants for each member."""

    template: Product
    grid: Array
    inner: Sum | None = None

    def member(self, row: int) -> Product:
        """Give one member, in the problem's own variables."""
        if self.inner is None:
            return self.template
        term = with_constants((Term(1.0, self.template),), map(Free, self.grid[row]))
        return substituted(term, {0: self.inner})[0].factors

    def values(self, x: Array) -> Array:
        """Evaluate all members, given the values of `inner` or else of all variables."""
        term = with_constants((Term(1.0, self.template),), self.grid.T[:, :, None])
        return np.atleast_2d(calculus.product(term[0].factors, np.atleast_2d(x))[0])


Entry = tuple[Family, Array]


@attrs.frozen(eq=False)
class Bank:
    """Families, with the values of all their members.

    Attributes:
        values: (members, points), each scaled to at most 1, and 0 where it cannot be used.
        starts: The first member of each family, and then the number of members.
    """

    families: list[Family]
    values: Array
    starts: Array

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> Self:
        """Stack families."""
        starts = np.cumsum([0, *(len(values) for _, values in entries)])
        points = entries[0][1].shape[1]
        dtype = np.float64 if starts[-1] * points <= _MOST_IN_DOUBLE else np.float32
        stacked = np.empty((starts[-1], points), dtype)
        for start, (_, values) in zip(starts, entries, strict=False):
            stacked[start : start + len(values)] = bounded(values)
        return cls([family for family, _ in entries], stacked, starts)


def bounded(values: Array) -> Array:
    """Scale each row to at most 1. Rows that are not finite become 0, as do negligible values."""
    size = abs(values)
    largest = size.max(-1, keepdims=True)
    return np.where((size > 1e-9 * largest) & (largest < 1e100), values / largest, 0)


def _pairs(first: Any, second: Any) -> Array:
    return np.array(list(itertools.product(first, second)))


def curves(inner: Sum, u: Array, shapes: Collection[str], waves: int) -> Iterator[Entry]:
    """Yield the functions of one quantity, `inner`, whose values are `u`.

    The grids follow the range of `u`, so they do not depend on its units. `waves` is the number of
    frequencies; with few of them the other grids are coarse too.
    """
    low, high = u.min(), u.max()
    near, *centres, far = np.quantile(u, [0.02, 0.15, 0.32, 0.5, 0.68, 0.85, 0.98])
    span = far - near or high - low
    if not 0 < span < 1e100:
        return
    step = 1 if waves > 8 else 2
    middles = np.array(centres[::step])
    rates = np.array([0.5, 1, 2, 3, 4.5, 7, 11, 18, 30, 50])[step - 1 :: step] / span
    gaps = np.array([0.01, 0.03, 0.1, 0.25, 0.6, 1.5, 4])[::step] * span
    bends = -np.array([4, 12, 40, 120][: 5 - step]) / span**2
    frequencies = (1 + 1.5 * np.arange(waves)) / span
    phased = _pairs(frequencies, np.pi * np.array([1, 3, 5]) / 6)
    steps = _pairs(np.array([4, -4, 10, -10, 25, -25][: 6 if step == 1 else 4]) / span, middles)
    phased[:, 1] -= phased[:, 0] * centres[2]
    steps[:, 1] *= -steps[:, 0]
    grids: list[tuple[Factor, Any]] = [
        (Factor("exp", _SCALED), np.r_[rates, -rates]),
        (Factor("expm1", _SCALED), np.r_[rates[1:6:2], -rates[1:8:2]]),
        (Factor("exp", _BELL), _pairs(-middles, bends)[:, ::-1]),
        (Factor("exp", (Term(_C, monomial(0, 0)),)), bends if low < 0 < high else bends / 8),
        (Factor("log", _RISING), gaps - low),
        (Factor("log", _FALLING), gaps[::2] + high),
        *((Factor(PLAIN, _RISING, power), gaps - low) for power in (-1.0, -2.0, 0.5, -0.5)),
        *((Factor(PLAIN, _FALLING, power), gaps[::2] + high) for power in (-1.0, 0.5, -0.5)),
        (Factor(PLAIN, _RISING, 2.0), -middles),
        (Factor(PLAIN, _SQUARED, -1.0), np.square(gaps[2 // step :])),
        (Factor("sin", _SCALED), frequencies[:16]),
        (Factor("cos", _SCALED), frequencies[:16]),
        (Factor("sin", _AFFINE), phased),
        (Factor("tanh", _SCALED), rates[1:8:2]),
        (Factor("logistic", _AFFINE), steps),
        (Factor("softplus", _AFFINE), steps[2 * len(middles) : 4 * len(middles)]),
        (Factor("abs", _RISING), -middles),
    ]
    if low >= 0:
        grids.append(
            (
                Factor(PLAIN, 0, _C),
                [-12, -7, -4, -2.5, -1.5, -0.7, -0.3, 0.3, 0.7, 1.3, 1.7, 2.5, 4, 6],
            )
        )
    if low >= 0 and middles[0] > 0:
        hill = np.array([(power, m**power) for power in (1.6, 3, 6) for m in middles])
        grids.append((Factor(PLAIN, _HILL, -1.0), hill))
    if low > -0.05 * span:
        family = Family((*_U, Factor(PLAIN, _RISING, -1.0)), gaps[:, None] + max(-low, 0), inner)
        yield family, family.values(u)
    if waves > 16 and {"exp", "sin"} <= set(shapes):
        grid = [(rate / span, *wave) for rate in (-4, -1.5, 1.5, 4) for wave in phased[:30]]
        family = Family((Factor("exp", _SCALED), Factor("sin", _AFFINE)), np.array(grid), inner)
        yield family, family.values(u)
    for factor, grid in grids:
        if factor.shape == PLAIN or factor.shape in shapes:
            family = Family((factor,), np.reshape(grid, (len(grid), -1)), inner)
            yield family, family.values(u)


@attrs.frozen(eq=False, kw_only=True)
class Grammar:
    """What formulas may be made of.

    Attributes:
        shapes: The functions that are allowed.
        longest: The most numbers, variables and functions in a formula.
        curved: The variables that may enter other than as terms of their own, best first.
        ridges: Whether the terms are curves of weighted sums, beside a linear part.
        clock: A variable along which waves may be many.
    """

    shapes: Collection[str]
    longest: int
    curved: Sequence[int]
    ridges: bool = False
    clock: int | None = None

    def monomials(self, x: Array) -> list[Product]:
        """List the plain products of variables, the lowest degrees first."""
        products = [(), *map(monomial, range(len(x)))]
        for degree in () if self.ridges else range(2, max(4, 7 - len(self.curved))):
            chosen = itertools.combinations_with_replacement(self.curved, degree)
            products += [monomial(*v) for v in itertools.islice(chosen, _MOST_MONOMIALS)]
        return products

    def _smooth(self, x: Array) -> list[int]:
        return [] if self.ridges else [v for v in self.curved if len(np.unique(x[v])) > 2]

    def powers(self, x: Array) -> list[Product]:
        """List the ratios, roots and logarithms of variables, which have no constant to fit."""
        smooth = self._smooth(x)
        signed = [v for v in smooth if x[v].min() > 0 or x[v].max() < 0]
        found = [(*monomial(a), Factor(PLAIN, b, -1.0)) for a in smooth for b in signed if a != b]
        for v in smooth:
            found += [(Factor(PLAIN, v, p),) for p in (-1.0, -2.0) if v in signed]
            found += [(Factor(PLAIN, v, p),) for p in (0.5, 1.5, -0.5) if x[v].min() >= 0]
            if x[v].min() > 0 and "log" in self.shapes:
                found.append((Factor("log", v),))
            if x[v].min() < 0 < x[v].max() and "abs" in self.shapes:
                found.append((Factor("abs", v),))
        return found

    def bank(self, x: Array, *, plain: bool = False) -> Bank:
        """Evaluate the factors at (variables, points). A `plain` bank has only monomials."""
        smooth = [] if plain else self._smooth(x)
        products = self.monomials(x) + ([] if plain else self.powers(x))
        families = [Family(factors, np.empty((1, 0))) for factors in products]
        entries = [(family, family.values(x)) for family in families]
        for v in smooth:
            waves = 80 if v == self.clock or len(smooth) == 1 else 16 if len(smooth) < 6 else 8
            entries += curves(summands(v), x[v], self.shapes, waves)
        members = 0
        for inner in self._inners([v for v in smooth if v != self.clock], x):
            if members * x.shape[1] > _MOST_CELLS_INNER:
                break
            more = list(curves(inner, calculus.total(inner, x)[0], self.shapes, 8))
            entries += more
            members += sum(len(values) for _, values in more)
        return Bank.of(entries)

    def _inners(self, variables: list[int], x: Array) -> Iterator[Sum]:
        """Yield the arguments other than one variable, in the order in which room is given."""
        pairs = [(other, v) for i, v in enumerate(variables) for other in variables[:i]]
        yield from ((Term(1.0, monomial(*pair)),) for pair in pairs[:6])
        yield from ((Term(1.0, monomial(a)), Term(Free(-1), monomial(b))) for a, b in pairs[:3])
        yield from ((Term(1.0, monomial(v, v)),) for v in variables[:3])
        yield from ((Term(1.0, monomial(*pair)),) for pair in pairs[6:])
        for v in variables:
            if x[v].min() >= 0:
                yield from ((Term(1.0, (Factor(PLAIN, v, p),)),) for p in (0.5, -1.0))
            if x[v].min() > 0 and "log" in self.shapes:
                yield (Term(1.0, (Factor("log", v),)),)
            for other in variables:
                if other != v and x[v].min() > 0:
                    yield (Term(1.0, (*monomial(other), Factor(PLAIN, v, -1.0))),)


def origins(x: Array) -> Array:
    """Give a round number to measure each variable from, if it is far from 0, as a year is."""
    low, span = x.min(1), np.ptp(x, axis=1)
    unit = 10 ** np.ceil(np.log10(span + 1e-300))
    return np.where((span > 0) & (abs(low) > 10 * span), np.floor(low / unit) * unit, 0)


def unshifted(terms: Sum, origin: Array) -> Sum:
    """Write a formula of variables that were measured from `origin` in the variables themselves."""
    moved = np.flatnonzero(origin).tolist()
    return substituted(terms, {v: (Term(1.0, monomial(v)), Term(-float(origin[v]))) for v in moved})
