"""The search that all four methods share: best first, over sums of terms."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import attrs
import numpy as np

from glasswork_symbolic import seeds
from glasswork_symbolic.fitting import Fit, Problem, refine, solve, standard
from glasswork_symbolic.formula import Free, Product, Sum, Term, monomial, outline, size
from glasswork_symbolic.grammar import Bank, Grammar
from glasswork_symbolic.moves import Moves, Proposal

# Steps take turns at these limits on the nats of the formula that they start from. With no limit
# formulas grow; the limits keep the search looking for a short exact form.
_LIMITS = (18, math.inf, 30, math.inf, 44, math.inf, 62)
_GROWTH = 24
_TRIED, _REFINED, _PAIRS_REFINED = 36, 6, 25
_PATIENCE, _PATIENCE_AT_FLOOR = 24, 6


@attrs.define(eq=False)
class Search:
    """The best fit so far of each structure, and the steps that find more."""

    problem: Problem
    grammar: Grammar
    rng: np.random.Generator
    advance: Callable[[int], None]
    fits: dict[str, Fit] = attrs.field(factory=dict, init=False)
    _tried: Counter[str] = attrs.field(factory=Counter, init=False)
    _expanded: Counter[Fit] = attrs.field(factory=Counter, init=False)
    _record: float = attrs.field(default=math.inf, init=False)
    _stale: int = attrs.field(default=0, init=False)

    def ranked(self) -> list[Fit]:
        """List the fits, best score first."""
        return sorted(self.fits.values(), key=lambda fit: fit.score)

    def _keep(self, fit: Fit) -> None:
        key = outline(fit.terms)
        better = key not in self.fits or fit.score < self.fits[key].score - 0.5
        if better and self.problem.admits(fit.terms):
            self.fits[key] = fit

    def _fit(self, formulas: Iterable[Sum], refined: int) -> None:
        """Solve each formula, and fit the inner constants of those that promise most."""
        solved = [solve(self.problem, t) for t in formulas if size(t) <= self.grammar.longest]
        rough = []
        for fit in filter(None, solved):
            if len(fit.order) == len(fit.terms):
                self._keep(fit)
            else:
                rough.append(fit)
        rough.sort(key=lambda fit: self._cost(fit.hope + 0.003 * fit.error, fit.length))
        for fit in rough[:refined]:
            self._tried[outline(fit.terms)] += 1
            self._keep(refine(fit))

    def _cost(self, error: float, length: float) -> float:
        return float(self.problem.surprise(error)) + length

    def start(self, formulas: Iterable[Sum], refined: int = 20) -> None:
        """Add formulas to start from."""
        distinct = {outline(terms): terms for terms in map(standard, formulas)}
        self._fit(distinct.values(), refined)

    def start_from_sums(self, more: Sequence[Product] = ()) -> None:
        """Add 0, a constant, and sparse sums of monomials, given columns and `more`."""
        problem = self.problem
        given = range(len(problem.points), len(problem.points) + len(problem.given))
        products = [*self.grammar.monomials(problem.points), *map(monomial, given), *more]
        columns = problem.columns(tuple(Term(1.0, factors) for factors in products))[0][:-1]
        columns[~np.isfinite(columns).all(1)] = 0
        most = self.grammar.longest // 2 + 1
        self.start([(), (Term(Free(1)),), *seeds.sums(products, columns, problem.target, most)])

    def run(self, bank: Bank, budget: float, *, growing: bool = True) -> None:
        """Improve on the fits until `budget` columns have been fitted, or nothing gets better.

        A search that is not `growing` keeps to short formulas. A later run goes on from this one.
        """
        problem, moves = self.problem, Moves(self.problem, self.grammar, bank, self.rng)
        if not self._expanded:
            self.start(moves.pairs(), _PAIRS_REFINED)
        stop = problem.work + budget
        while problem.work < stop:
            best = min(self.fits.values(), key=lambda fit: fit.score)
            if best.score < self._record - 1:
                self._record, self._stale = best.score, 0
            settled = best.misfit < 1.2
            # The shorter a formula that is down to the noise, the fewer can still beat it.
            patience = min(1 + best.length / 6, _PATIENCE_AT_FLOOR) if settled else _PATIENCE
            if self._stale >= patience:
                return
            limit = _LIMITS[self._expanded.total() % len(_LIMITS)]
            limit = limit if growing else min(limit, _LIMITS[4])
            parent = self._next(min(limit, best.length + 5) if settled else limit)
            self._expanded[parent] += 1
            self._stale += 1
            self.advance(1)
            proposals = self._shortlist(
                moves.around(parent), limit + _GROWTH, best if settled else None
            )
            self._fit(proposals, _REFINED)

    def _next(self, longest: float) -> Fit:
        """Choose the best fit whose neighbours are not known. A long one takes several steps."""

        def key(fit: Fit) -> tuple[bool, float]:
            done = self._expanded[fit] > len(fit.terms) // 5 or fit.length > longest
            return done, fit.score

        return min(self.fits.values(), key=key)

    def _shortlist(
        self, proposals: Iterable[Proposal], longest: float, best: Fit | None
    ) -> list[Sum]:
        """Keep the proposals that are new and promise most. `best` is a fit down to the noise."""
        costs: dict[str, tuple[float, Sum]] = {}
        for proposed, error in proposals:
            terms = standard(proposed)
            key, length = outline(terms), self.problem.length(terms)
            known = self.fits.get(key)
            if (
                length > longest
                or self._tried[key] > 2
                or (known and not error < 0.8 * known.error)
            ):
                continue
            if best and length > best.length + 4 and self._cost(error, length) > best.score + 4:
                continue
            cost = self._cost(error, length)
            if size(terms) <= self.grammar.longest and cost < costs.get(key, (np.inf,))[0]:
                costs[key] = cost, terms
        return [terms for _, terms in sorted(costs.values(), key=lambda pair: pair[0])[:_TRIED]]
