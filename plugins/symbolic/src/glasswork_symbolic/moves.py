"""The neighbours of a formula, each with an estimate of its error."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import attrs
import numpy as np

from glasswork_symbolic import calculus, seeds
from glasswork_symbolic.calculus import Array
from glasswork_symbolic.fitting import Fit, Problem
from glasswork_symbolic.formula import (
    PLAIN,
    Factor,
    Free,
    Product,
    Sum,
    Term,
    constants,
    monomial,
    scaled,
    summands,
    variables_in,
)
from glasswork_symbolic.grammar import Bank, Grammar, bounded, curves

Proposal = tuple[Sum, float]

_TERMS_A_STEP, _MOST_CACHED = 3, 40_000_000
_MOST_CELLS_ADDED = 8_000_000
_MOST_PAIRED, _MOST_PAIRED_IN_FAMILY = 600, 20
_PAIRS, _LIGHT_EVIDENCE = 25, (4, 15)
_NEARLY_STRAIGHT = 0.3


def _replaced(items: tuple[Factor, ...], position: int, *new: Factor) -> Product:
    return (*items[:position], *new, *items[position + 1 :])


def simpler(fit: Fit) -> Iterator[Proposal]:
    """Yield the formula with a constant fixed at 0 or a plain value, and with many such at once."""
    problem, pins = fit.problem, {}
    for i, (value, role) in enumerate(constants(fit.terms)):
        step = {"power": 0.5, "phase": math.pi / 2}.get(role)
        pins[i] = round(value / step) * step if step else 0.0
    errors = {i: fit.error + (pins[i] - fit.values[i]) ** 2 / fit.covariance[i, i] for i in pins}
    order = sorted(pins, key=errors.__getitem__)
    for i in order[:4]:
        yield fit.pinned({i: pins[i]})
    cheap = [i for i in order if problem.surprise(errors[i]) < problem.surprise(fit.error) + 4]
    for count in {len(cheap), len(cheap) // 2} - {0, 1}:
        yield fit.pinned({i: pins[i] for i in cheap[:count]})


def _freed(factors: Product) -> Iterator[Product]:
    """Yield a product with one of its powers set free."""
    for position, (shape, argument, power) in enumerate(factors):
        if shape == PLAIN and type(power) is not Free:
            yield _replaced(factors, position, Factor(shape, argument, Free(power)))
        for i, term in enumerate(() if isinstance(argument, int) else argument):
            for inner in _freed(term.factors) if len(summands(argument)) < 4 else ():
                terms = summands(argument)
                changed = (*terms[:i], Term(term.weight, inner), *terms[i + 1 :])
                yield _replaced(factors, position, Factor(shape, changed, power))


def _straightened(factors: Product, x: Array) -> Iterator[Product]:
    """Yield a product with a function left out that stays close to its own argument."""
    for position, factor in enumerate(factors):
        if factor.shape in ("sin", "tanh", "expm1"):
            inner = calculus.total(summands(factor.argument), x)[0]
            if abs(inner).max() < _NEARLY_STRAIGHT:
                yield _replaced(factors, position, factor._replace(shape=PLAIN))


class _Screen:
    """Measured columns, to be tried one at a time beside a fit.

    Within a family, whose first members are at `starts`, a column may be blended with the next.
    That stands for the constants between their two places on the grid.
    """

    def __init__(self, columns: Array, starts: Array) -> None:
        norms = np.sqrt(np.vecdot(columns, columns), dtype=float)
        self.columns, self.starts, self.scale = columns, starts, np.where(norms > 0, 1 / norms, 0)
        self.cosines = np.vecdot(columns[:-1], columns[1:]) * self.scale[:-1] * self.scale[1:]
        self._basis = self._along = np.empty(0)

    def along(self, basis: Array) -> Array:
        """Give the unit columns' coordinates. All gaps of one fit share this product."""
        if basis is not self._basis:
            product = self.columns @ basis.astype(self.columns.dtype)
            self._basis, self._along = basis, product.T * self.scale
        return self._along


@attrs.frozen(eq=False)
class _Gap:
    """What some terms of a fit leave unexplained, and the directions in which they can still move.

    Attributes:
        basis: (rows, K), orthonormal. It spans the whole fit's columns and the target.
        probes: Those directions and then the errors' own, as orthonormal rows in that basis.
    """

    terms: Sum
    basis: Array
    probes: Array
    error: float

    @classmethod
    def maker(cls, fit: Fit) -> Callable[[Collection[int]], "_Gap"]:
        """Give a function from the positions of the terms that are left out to their gap."""
        columns, owners = fit.problem.columns(fit.terms)
        basis, triangle = np.linalg.qr(columns.T)
        owners = [*range(len(fit.terms)), *owners, -1]

        def without(dropped: Collection[int]) -> _Gap:
            probes, small = np.linalg.qr(triangle[:, [owner not in dropped for owner in owners]])
            terms = tuple(term for i, term in enumerate(fit.terms) if i not in dropped)
            return cls(terms, basis, probes.T, float(small[-1, -1] ** 2) + 1e-300)

        return without

    def errors(self, screen: _Screen) -> Array:
        """Estimate the error with each of these columns added."""
        overlap = self.probes @ screen.along(self.basis)
        known, pull = overlap[:-1], overlap[-1]
        tiny = 100 * np.finfo(screen.columns.dtype).eps + 1e-12
        room = np.maximum(1 - np.square(known).sum(0), 0) + tiny
        gain = pull * pull / room
        shared = screen.cosines - (known[:, :-1] * known[:, 1:]).sum(0)
        first = pull[:-1] * room[1:] - pull[1:] * shared
        second = pull[1:] * room[:-1] - pull[:-1] * shared
        volume = room[:-1] * room[1:] - shared * shared
        between = (first * second > 0) & (volume > 0)
        between[screen.starts[1:-1] - 1] = False
        gain[:-1] = np.where(between, (first * pull[:-1] + second * pull[1:]) / volume, gain[:-1])
        errors: Array = self.error * np.maximum(1 - gain, tiny)
        return errors


@attrs.define(eq=False, slots=False)
class Moves:
    """Proposes changes to formulas, by screening every member of a bank in one product."""

    problem: Problem
    grammar: Grammar
    bank: Bank
    rng: np.random.Generator
    _measured: dict[Product, _Screen] = attrs.field(factory=dict, init=False)

    @functools.cached_property
    def _lengths(self) -> Array:
        return self._lengths_of(self.bank)

    def _lengths_of(self, bank: Bank) -> Array:
        return np.array([self.problem.length((Term(1.0, f.member(0)),)) for f in bank.families])

    @functools.cached_property
    def _multipliers(self) -> list[Product]:
        """The monomials that a new term may start with, as many as there is room for."""
        curved = [] if self.grammar.ridges else self.grammar.curved
        products = [monomial(v) for v in curved] + [monomial(v, v) for v in curved[:2]]
        return [(), *products[: _MOST_CELLS_ADDED // self.bank.values.size]]

    def _screen(self, bank: Bank, by: Array) -> _Screen:
        """Measure the bank's members times some values."""
        self.problem.work += bank.values.size // 20_000
        values = bank.values * bounded(by).astype(bank.values.dtype)
        return _Screen(self.problem.measure(values), bank.starts)

    def _times(self, factors: Product) -> _Screen:
        if factors in self._measured:
            return self._measured[factors]
        values, slopes = calculus.product(factors, self.problem.points)
        screen = self._screen(self.bank, values)
        if not slopes and screen.columns.size * len(self._measured) < _MOST_CACHED:
            self._measured[factors] = screen
        return screen

    def _best(
        self, gap: _Gap, bank: Bank, screen: _Screen, make: Callable[[Product], Sum]
    ) -> Iterator[Proposal]:
        """Yield the best members of the most promising families, put in place by `make`."""
        errors = gap.errors(screen)
        least = np.minimum.reduceat(errors, bank.starts[:-1])
        lengths = self._lengths if bank is self.bank else self._lengths_of(bank)
        surprise = self.problem.surprise(least)
        ranked = [np.argsort(surprise + p * lengths)[:2].tolist() for p in (1, 10)]
        for family in dict.fromkeys(ranked[0] + ranked[1]):
            row = errors[bank.starts[family] : bank.starts[family + 1]].argmin()
            yield make(bank.families[family].member(int(row))), float(least[family])

    def _added(self, stems: Sequence[Product], *gaps: _Gap) -> Iterator[Proposal]:
        """Yield a new term for each gap: one of the stems times a member of the bank."""
        for stem in dict.fromkeys(stems):
            screen = self._times(stem)
            for gap in gaps:
                make = functools.partial(_with_term, gap.terms, stem)
                yield from self._best(gap, self.bank, screen, make)
        if () in stems and len(given := self.problem.given):
            errors = gaps[0].errors(_Screen(given, np.arange(len(given) + 1)))
            for i in np.argsort(errors)[:2].tolist():
                column = monomial(len(self.problem.points) + i)
                yield _with_term(gaps[0].terms, (), column), errors[i]

    def _curves(self, gap: _Gap, stem: Product, inners: Sequence[Sum]) -> Iterator[Proposal]:
        """Yield a new term: the stem times a curve of one of the sums."""
        x, shapes = self.problem.points, self.grammar.shapes
        for inner in inners:
            # The weight of the largest summand is fixed at 1, so that the others read well.
            largest = max(inner, key=lambda term: calculus.total((term,), x)[0].std())
            others = tuple(term for term in inner if term is not largest)
            inner = (Term(1.0, largest.factors), *scaled(others, Free(1 / largest.weight)))
            if entries := list(curves(inner, calculus.total(inner, x)[0], shapes, 6)):
                bank = Bank.of(entries)
                screen = self._screen(bank, calculus.product(stem, x)[0])
                self.problem.work += 100
                make = functools.partial(_with_term, gap.terms, stem)
                yield from self._best(gap, bank, screen, make)

    def _grown(self, whole: _Gap, term: int, position: int) -> Iterator[Proposal]:
        """Yield the formula with one more summand inside one factor."""
        x, factors = self.problem.points, whole.terms[term].factors
        shape, argument, power = factors[position]
        others = calculus.product(_replaced(factors, position), x)[0]
        screen = self._screen(self.bank, others * calculus.steepness(factors[position], x))

        def make(member: Product) -> Sum:
            grown = Factor(shape, (*summands(argument), Term(Free(0), member)), power)
            rest = whole.terms[:term] + whole.terms[term + 1 :]
            return _with_term(rest, (), _replaced(factors, position, grown))

        return self._best(whole, self.bank, screen, make)

    def pairs(self) -> Iterator[Sum]:
        """Yield promising sums of two terms, with and without a constant, out of all pairs.

        A greedy search misses those whose terms are poor alone.
        """
        sizes, starts = np.diff(self.bank.starts), self.bank.starts
        choices = [
            (self._lengths[i] + self.problem.length((Term(1.0, stem),)), stem, i)
            for stem in self._multipliers
            for i in np.flatnonzero(sizes <= _MOST_PAIRED_IN_FAMILY).tolist()
        ]
        choices.sort(key=lambda choice: choice[0])
        edges = np.cumsum([0, *(sizes[i] for *_, i in choices)])
        edges = edges[edges <= _MOST_PAIRED]
        lengths, stems, families = zip(*choices[: len(edges) - 1], strict=True)
        columns = np.vstack(
            [
                self._times(stem).columns[starts[i] : starts[i + 1]]
                for stem, i in zip(stems, families, strict=True)
            ]
        )
        fitted = np.add.outer(*[np.diff(edges) > 1] * 2)

        def term(choice: int, row: int) -> Term:
            return Term(Free(1), stems[choice] + self.bank.families[families[choice]].member(row))

        for base, errors in seeds.paired(columns, self.problem.columns((Term(Free(1)),))[0]):
            least = np.minimum.reduceat(np.minimum.reduceat(errors, edges[:-1]), edges[:-1], 1)
            least[np.tril_indices_from(least, -1)] = np.inf
            surprise, length = self.problem.surprise(least), np.add.outer(lengths, lengths)
            # On a grid even the true form has a sizeable error, so errors also get a light weight.
            light = [
                np.where(fitted, e / self.problem.evidence * surprise, np.inf)
                for e in _LIGHT_EVIDENCE
            ]
            for cost in (surprise, *light):
                for best in np.argsort(cost + length, axis=None)[:_PAIRS]:
                    a, b = divmod(best, len(least))
                    block = errors[edges[a] : edges[a + 1], edges[b] : edges[b + 1]]
                    i, j = divmod(int(block.argmin()), block.shape[1])
                    yield term(a, i), term(b, j), *base

    def around(self, fit: Fit) -> Iterator[Proposal]:
        """Yield the neighbours of a fit."""
        without = _Gap.maker(fit)
        whole = without(())
        yield from simpler(fit)
        yield _with_term(fit.terms, (), ()), fit.error
        yield from self._added(self._multipliers, whole)
        if ridges := self.grammar.ridges:
            yield from self._ridges(whole, without)
        changeable = [i for i, term in enumerate(fit.terms) if not ridges or _is_fitted(term)]
        for i in self.rng.permutation(changeable)[:_TERMS_A_STEP].tolist():
            gap = without([i])
            yield gap.terms, gap.error
            yield from self._changed(whole, gap, i)
            for several in () if ridges else self._groups(fit.terms, i):
                yield from self._added(self._multipliers[:4], without(several))

    def _groups(self, terms: Sum, i: int) -> Iterator[list[int]]:
        """Yield terms for which one new one may do: a pair, and those within term i's variables."""
        if i < len(terms) - 1:
            yield [i, int(self.rng.integers(i + 1, len(terms)))]
        used = [variables_in((term,)) for term in terms]
        within = [j for j, own in enumerate(used) if own and own <= used[i]]
        if 1 < len(within) < sum(map(bool, used)):
            yield within

    def _changed(self, whole: _Gap, gap: _Gap, term: int) -> Iterator[Proposal]:
        """Yield the formula with one term replaced, multiplied, cut down or grown."""
        factors = whole.terms[term].factors
        if self.problem.is_given(factors):
            yield from self._added([()], gap)
            return
        stems = [_replaced(factors, position) for position in range(len(factors))]
        fitted = _is_fitted(whole.terms[term])
        if not self.grammar.ridges:
            yield from self._added([factors, *stems], *([gap, whole] if fitted else [gap]))
            yield from self._added([m for m in self._multipliers[:4] if m not in stems], gap)
            for changed in (*stems, *_freed(factors), *_straightened(factors, self.problem.points)):
                yield _with_term(gap.terms, (), changed), whole.error
        for position, (shape, argument, power) in enumerate(factors):
            if fitted or shape != PLAIN or power < 0 or power % 1:
                yield from self._grown(whole, term, position)
            if len(inner := tuple(t for t in summands(argument) if t.factors and t.weight)) > 1:
                yield from self._curves(gap, stems[position], [inner])

    def _ridges(self, whole: _Gap, without: Callable[[list[int]], _Gap]) -> Iterator[Proposal]:
        """Yield a new curve along a promising direction, or one in place of the linear part."""
        curved = list(self.grammar.curved)
        x = self.problem.points[curved]
        inners = [
            tuple(Term(Free(w), monomial(v)) for v, w in zip(curved, weights, strict=True) if w)
            for weights in seeds.directions(x, whole.basis @ whole.probes[-1], self.rng)
        ]
        linear = {
            i: t for i, t in enumerate(whole.terms) if t.factors and t.factors[0][::2] == (PLAIN, 1)
        }
        part = tuple(linear.values())
        yield from self._curves(whole, (), [inner for inner in (*inners, part) if inner])
        if part:
            yield from self._curves(without([*linear]), (), [part])


def _is_fitted(term: Term) -> bool:
    """Tell whether a term has free constants besides its weight."""
    return bool(constants((Term(1.0, term.factors),)))


def _with_term(terms: Sum, stem: Product, factors: Product) -> Sum:
    return (*terms, Term(Free(1), stem + factors))
