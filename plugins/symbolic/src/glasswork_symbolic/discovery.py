"""Finding differential equations: searches alternate with better estimates of the states."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs
import numpy as np

import glasswork as gw
from glasswork_symbolic import patches, smoothing, summary, weak
from glasswork_symbolic.dynamics import Dynamics
from glasswork_symbolic.fields import Observed
from glasswork_symbolic.fitting import Fit
from glasswork_symbolic.formula import Free, Sum, Term, monomial, outline, scaled
from glasswork_symbolic.grammar import Bank, Grammar, origins
from glasswork_symbolic.patches import Batch
from glasswork_symbolic.search import Search
from glasswork_symbolic.weak import Derivative, Equation, WeakForm

if TYPE_CHECKING:
    from glasswork_symbolic.settings import Discovering

_SAMPLE, _MOST_VALUES = 4000, 60_000
_BUDGET, _PLAIN_BUDGET = 15_000, 2_500
_ROUNDS, _FINALISTS, _LEADS = 3, 12, 3
_AXIS_PRICE, _FORBIDDEN = 2.0, 1e9


@attrs.define(eq=False)
class Candidate:
    """The search for one equation: its lead, the leads it may turn to, and its best fits so far."""

    lead: int
    leads: list[int]
    terms: Sum = ()
    fits: list[Fit] = attrs.Factory(list)

    @property
    def equation(self) -> Equation:
        """The best equation so far."""
        return Equation(self.lead, self.terms, self.fits[0].misfit if self.fits else np.inf)

    @property
    def settled(self) -> bool:
        """Whether the residuals are clearly no more than the noise would leave."""
        return self.equation.misfit < 1.1

    def weights(self, first: int) -> dict[int, float]:
        """Give the weights of the other leads in the equation. `first` numbers derivative 0."""
        weights = {term.factors: term.weight for term in self.terms}
        return {
            i: weights[monomial(first + i)] for i in self.leads if monomial(first + i) in weights
        }

    def solve_for(self, lead: int, first: int) -> None:
        """Rearrange the equation for another of its derivatives."""
        rest = [term for term in self.terms if term.factors != monomial(first + lead)]
        moved = (*rest, Term(Free(-1), monomial(first + self.lead)))
        self.terms, self.lead, self.fits = scaled(moved, -1 / self.weights(first)[lead]), lead, []


@attrs.frozen(eq=False, kw_only=True)
class Discovery:
    """The steps of finding equations on one set of observations."""

    form: WeakForm
    grammar: Grammar
    effort: float
    rng: np.random.Generator
    advance: Callable[[int], None]

    def search(
        self, one: Candidate, system: list[Candidate], batches: list[Batch], bank: Bank | None
    ) -> None:
        """Weight the residuals by the equation so far, and search on from it.

        With no `bank` only monomials are added. The other equations' leads are kept out, or two
        equations could say the same.
        """
        problem = self.form.problem(batches, one.equation, {other.lead for other in system})
        search = Search(problem, self.grammar)
        search.start([one.terms, *(fit.terms for fit in one.fits)])
        search.start_from_sums()
        budget = self.effort * _BUDGET if bank else _PLAIN_BUDGET
        search.run(bank or self.grammar.bank(problem.points, plain=True), budget, self.rng)
        one.fits = search.ranked()[:_FINALISTS]
        one.terms = one.fits[0].terms
        self.advance(1)

    def project(self, system: list[Candidate], batches: list[Batch]) -> None:
        """Estimate the states again, given the equations."""
        for batch in batches:
            self.form.project(batch, [one.equation for one in system])

    def _reset(self, batches: list[Batch]) -> None:
        for batch in batches:
            batch.states = np.maximum(batch.smooth, self.form.bounds[:, None, None])

    def _steady(self, one: Candidate) -> None:
        """Solve an equation for the derivative that carries most of it, which is the surest."""
        problem, first = one.fits[0].problem, len(self.form.origin)
        shares = {i: np.linalg.norm(w * problem.given[i]) for i, w in one.weights(first).items()}
        if shares and max(shares.values()) > 2 * np.linalg.norm(problem.target):
            one.solve_for(max(shares, key=shares.__getitem__), first)

    def _deepen(self, some: list[Candidate], system: list[Candidate], batches: list[Batch]) -> None:
        """Search the whole grammar for some equations, until each stays as it is."""
        self._reset(batches)
        for _ in range(_ROUNDS):
            if not some:
                return
            self.project(system, batches)
            bank, before = self.grammar.bank(self.form.points(batches)), []
            for one in some:
                self._steady(one)
                before.append(outline(one.terms))
                self.search(one, system, batches, bank)
            some = [one for one, was in zip(some, before, strict=True) if outline(one.terms) != was]

    def find(self, leads: list[list[int]], batches: list[Batch]) -> list[Candidate]:
        """Sketch each equation in polynomials, with one lead after another, and deepen the best."""
        sketches: list[list[Candidate]] = []
        for own in leads:
            sketches.append([])
            for lead in own[:_LEADS]:
                sketches[-1].append(one := Candidate(lead, own))
                others = [Candidate(other[0], other) for other in leads if other is not own]
                for _ in range(2):
                    self.search(one, [one, *others], batches, None)
                if one.settled:
                    break
            sketches[-1].sort(key=lambda one: one.fits[0].score)
        system = [own[0] for own in sketches]
        self._deepen(system, system, batches)
        others = [own[1] if len(own) > 1 and not own[0].settled else own[0] for own in sketches]
        self._deepen([one for one in others if one not in system], others, batches)
        return [
            min(pair, key=lambda one: one.fits[0].score)
            for pair in zip(system, others, strict=True)
        ]

    def finish(self, system: list[Candidate], batches: list[Batch]) -> None:
        """Put the highest derivative in time on the left, and decide on all the data."""
        first, derivatives = len(self.form.origin), self.form.derivatives
        self._reset(batches)
        for _ in range(2):
            self.project(system, batches)
            for one in system:
                pure = [
                    i for i in (one.lead, *one.weights(first)) if not any(derivatives[i].orders[1:])
                ]
                if max(pure, default=one.lead) != one.lead:
                    one.solve_for(max(pure), first)
                self.search(one, system, batches, None)


def discover(settings: "Discovering", observed: Observed, order: int) -> Dynamics:
    """Find one equation for each variable, with derivatives up to an order."""
    width, axes, rng = len(observed.names), len(observed.axes), np.random.default_rng(settings.seed)
    sample, rest = patches.cut(observed, order, (_SAMPLE, max(_MOST_VALUES // width, _SAMPLE)), rng)
    every = sorted(sample + rest, key=lambda batch: batch.grid.shape)
    derivatives = weak.derivatives(width, axes, order)
    leads = [[i for i, d in enumerate(derivatives) if d.variables == (v,)] for v in range(width)]
    leads = [sorted(own, key=lambda i: _precedence(derivatives[i])) for own in leads]
    prices = [1 + math.log(width)] * width + [1 + math.log(width * axes) + _AXIS_PRICE] * axes
    prices += [math.log(len(derivatives)) + len(d.variables) - 1 for d in derivatives]
    curved = list(range(width + axes))
    if settings.autonomous:
        prices[curved.pop(width)] = _FORBIDDEN
    places = np.hstack([batch.places.reshape(axes, -1) for batch in every])
    with np.errstate(all="ignore"), gw.progress(settings.name, None) as advance:
        noise, bounds = smoothing.smooth(every)
        origin = np.r_[np.zeros(width), origins(places)]
        form = WeakForm(derivatives=derivatives, origin=origin, bounds=bounds, prices=prices)
        grammar = Grammar(
            shapes=settings.functions, longest=settings.length, curved=curved, clock=width
        )
        discovery = Discovery(
            form=form, grammar=grammar, effort=settings.effort, rng=rng, advance=advance
        )
        system = discovery.find(leads, sample)
        discovery.finish(system, every)
        return summary.dynamics(
            observed, form, [(one.lead, one.fits) for one in system], every, noise
        )


def _precedence(derivative: Derivative) -> tuple[bool, bool, int]:
    """Try derivatives in time alone first, then those in space alone, the lowest orders first."""
    orders = derivative.orders
    return any(orders[1:]), max(orders) < sum(orders), sum(orders)
