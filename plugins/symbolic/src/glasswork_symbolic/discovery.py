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
from glasswork_symbolic.fitting import Fit, refine, solve
from glasswork_symbolic.formula import Sum, outline
from glasswork_symbolic.grammar import Bank, Grammar, origins
from glasswork_symbolic.patches import Batch
from glasswork_symbolic.search import Search
from glasswork_symbolic.weak import Equation, WeakForm

if TYPE_CHECKING:
    from glasswork_symbolic.settings import Discovering

_SAMPLE, _MOST_VALUES = 4000, 60_000
_BUDGET, _PLAIN_BUDGET = 15_000, 2_500
_ROUNDS, _FINALISTS = 3, 12
_BLUR = 0.2  # The error of an estimated state, as a share of the noise.
# Sketches are kept short. Weights that suit an overgrown equation would hide the true one.
_SKETCH_EVIDENCE, _MUCH_SHORTER = 100, 8
_AXIS_PRICE, _FORBIDDEN = 2.0, 1e9


@attrs.define(eq=False)
class Candidate:
    """The search for one equation with a given lead: its best fits, and each round's short one."""

    lead: int
    fits: list[Fit] = attrs.Factory(list)
    sketches: list[Sum] = attrs.Factory(list)

    @property
    def equation(self) -> Equation:
        """The best equation so far."""
        if not self.fits:
            return Equation(self.lead)
        return Equation(self.lead, self.fits[0].terms, self.fits[0].misfit)

    @property
    def settled(self) -> bool:
        """Whether the residuals are no more than the noise would leave."""
        return self.equation.misfit < 1.1 + 2 * math.sqrt(2 / self.fits[0].problem.evidence)

    def beats(self, earlier: "Candidate") -> bool:
        """Tell whether this lead fits clearly better. Two leads' scores differ much by chance."""
        return self.settled or self.equation.misfit < 0.8 * earlier.equation.misfit


@attrs.frozen(eq=False, kw_only=True)
class Discovery:
    """The steps of finding equations on one set of observations."""

    form: WeakForm
    grammar: Grammar
    effort: float
    rng: np.random.Generator
    advance: Callable[[int], None]

    def _search(
        self,
        one: Candidate,
        batches: list[Batch],
        bank: Bank | None = None,
        evidence: float = math.inf,
    ) -> None:
        """Weight the residuals by the equation so far, and search on from it.

        With no `bank` only monomials are added. The rows count for at most `evidence`.
        """
        problem = self.form.problem(batches, one.equation)
        problem.evidence = min(problem.evidence, evidence)
        search = Search(problem, self.grammar, self.rng, self.advance)
        search.start(fit.terms for fit in one.fits)
        search.start_from_sums()
        budget = self.effort * _BUDGET if bank else _PLAIN_BUDGET
        search.run(bank or self.grammar.bank(problem.points, plain=True), budget)
        one.fits = search.ranked()[:_FINALISTS]
        light = min(_SKETCH_EVIDENCE / problem.evidence, 1)
        sketch = min(search.fits.values(), key=lambda f: light * (f.score - f.length) + f.length)
        one.sketches.append(sketch.terms)

    def _project(self, system: list[Candidate], batches: list[Batch]) -> None:
        for batch in batches:
            self.form.project(batch, [one.equation for one in system])

    def _deepen(self, some: list[Candidate], system: list[Candidate], batches: list[Batch]) -> None:
        """Sketch some equations in polynomials, then search the whole grammar while that helps."""
        self.form.reset(batches)
        for turn in range(2):
            if turn:
                self._project(system, batches)
            for one in some:
                self._search(one, batches, evidence=_SKETCH_EVIDENCE)
        for _ in range(_ROUNDS):
            self._project(system, batches)
            bank, changing = self.grammar.bank(self.form.points(batches)), []
            for one in some:
                before = one.equation
                self._search(one, batches, bank)
                hopeful = one.equation.misfit < max(3, 0.5 * before.misfit)
                if hopeful and outline(one.equation.terms) != outline(before.terms):
                    changing.append(one)
            if not (some := changing):
                return

    def find(self, batches: list[Batch]) -> list[Candidate]:
        """Give each variable's equation one lead after another, until it fits."""
        leads = self.form.leads()
        system = [Candidate(own[0]) for own in leads]
        self._deepen(system, system, batches)
        for turn in range(1, len(leads[0])):
            others = [
                one if one.settled else Candidate(own[turn])
                for one, own in zip(system, leads, strict=True)
            ]
            if fresh := [one for one in others if one not in system]:
                self._deepen(fresh, others, batches)
            system = [
                new if new.beats(old) else old for old, new in zip(system, others, strict=True)
            ]
        return system

    def _appeal(
        self, one: Candidate, sketch: Sum, system: list[Candidate], batches: list[Batch]
    ) -> None:
        """Let a much shorter sketch compete under weights of its own, and keep it if it wins."""
        kept, states = one.fits, [batch.states for batch in batches]
        fit = solve(kept[0].problem, sketch)
        if not fit or fit.length > kept[0].length - _MUCH_SHORTER:
            return
        for _ in range(_ROUNDS):
            one.fits = [fit]
            self._project(system, batches)
            fit = refine(solve(self.form.problem(batches, one.equation), fit.terms) or fit)
            if fit.misfit > 2 * kept[0].misfit:
                break
        # A rough equation is hard to integrate, and its weights excuse errors. That is no merit.
        own, other = (each.score + each.problem.excused / 2 for each in (fit, kept[0]))
        if own < other and fit.misfit < 1.1 * kept[0].misfit:
            one.fits = [fit, *kept]
            self._search(one, batches)
            return
        one.fits = kept
        for batch, before in zip(batches, states, strict=True):
            batch.states = before

    def finish(self, system: list[Candidate], batches: list[Batch]) -> None:
        """Decide among the finalists, and their plain neighbours, on all the data."""
        self.form.reset(batches)
        for _ in range(2):
            self._project(system, batches)
            for one in system:
                self._search(one, batches)
        for one in system:
            for sketch in {outline(terms): terms for terms in reversed(one.sketches)}.values():
                self._appeal(one, sketch, system, batches)


def discover(settings: "Discovering", observed: Observed, order: int) -> Dynamics:
    """Find one equation for each variable, with derivatives up to an order."""
    width, axes, rng = len(observed.names), len(observed.axes), np.random.default_rng(settings.seed)
    sample, rest = patches.cut(observed, order, (_SAMPLE, max(_MOST_VALUES // width, _SAMPLE)), rng)
    every = sorted(sample + rest, key=lambda batch: batch.grid.shape)
    derivatives = weak.derivatives(width, axes, order)
    prices = [1 + math.log(width)] * width + [1 + math.log(width * axes) + _AXIS_PRICE] * axes
    prices += [math.log(len(derivatives)) + len(d.variables) + sum(d.orders) for d in derivatives]
    curved = list(range(width + axes))
    if settings.autonomous:
        prices[curved.pop(width)] = _FORBIDDEN
    places = np.hstack([batch.places.reshape(axes, -1) for batch in every])
    with np.errstate(all="ignore"), gw.progress(settings.name, None) as advance:
        noises = smoothing.smooth(every)
        origin = np.r_[np.zeros(width), origins(places)]
        form = WeakForm(
            derivatives=derivatives,
            origin=origin,
            bounds=np.array([noise.bound for noise in noises]),
            blur=np.r_[[_BLUR * noise.deviation for noise in noises], np.zeros(axes)],
            prices=prices,
        )
        grammar = Grammar(
            shapes=settings.functions, longest=settings.length, curved=curved, clock=width
        )
        discovery = Discovery(
            form=form, grammar=grammar, effort=settings.effort, rng=rng, advance=advance
        )
        system = discovery.find(sample)
        discovery.finish(system, every)
        return summary.dynamics(
            observed, form, [(one.lead, one.fits) for one in system], every, noises
        )
