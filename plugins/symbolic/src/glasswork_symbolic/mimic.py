"""Searching for formulas that mimic a model, and choosing among them."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs
import numpy as np
import torch
from scipy.special import expit, logit
from torch import nn

import glasswork as gw
from glasswork import kit
from glasswork_symbolic import calculus, seeds
from glasswork_symbolic.calculus import Array
from glasswork_symbolic.fitting import Fit, Problem, rounded
from glasswork_symbolic.formula import Factor, Sum, Term, size, substituted, variables_in
from glasswork_symbolic.grammar import Bank, Grammar, origins, unshifted
from glasswork_symbolic.metamodel import Metamodel
from glasswork_symbolic.model import FormulaModel, Formulas
from glasswork_symbolic.queries import MOST_VARIABLES, Queries
from glasswork_symbolic.search import Search

if TYPE_CHECKING:
    from glasswork_symbolic.settings import SymbolicMetamodel

# A model's answers have no noise, so with enough of them any term is significant. The search counts
# them as at most this many rows. The choice counts fewer: a term of 10 nats must save a fifth of
# the error.
_EVIDENCE, _EVIDENCE_TO_CHOOSE = 1000, 100
_BUDGET, _FEW = 80_000, 250
_SATURATED = 1e-6  # A probability this close to 1 has lost the digits of its log-odds.
_SHORT = 50  # Nats. An exact formula that is longer may be only a close approximation.
_ENOUGH = 1e-5  # Of the variance. Past this only an exact formula is worth more length.
_MOST_CURVED, _MOST_IN_RIDGE, _MOST_SEARCHED = 10, 30, 150
_MOST_LISTED, _MOST_SHOWN = 10, 500


def explain(settings: "SymbolicMetamodel", model: gw.Model, data: gw.Data) -> Metamodel:
    """Run either of the two explainers."""
    queries = Queries.of(model, data, settings.target, settings.samples, settings.seed)
    columns, target, held_out = queries.columns, queries.target, queries.held_out
    encoder, names = kit.TableEncoder.fit(queries.fitting.matrix, columns), _names(columns)
    expand = encoder.expand.double()
    expand.fill.copy_(expand.fill.new_tensor([float(f"{v:.4g}") for v in expand.fill.tolist()]))
    x, others = (expand(rows.matrix).numpy().T for rows in (queries.fitting, queries.choosing))
    with np.errstate(all="ignore"):
        formulas, chosen = _formulas(
            settings, queries, x, others, expand.owners.numpy(), model.dtype
        )

    hints = encoder.hints("0")
    if model.hints.baseline is not None:
        hints = attrs.evolve(hints, baseline=model.hints.baseline)
    binary = target.negates and int(target.index) == 1
    output = attrs.evolve(target.spec, select=None) if binary else gw.Output(kind="values")
    layers = [
        Formulas([terms], names, np.array([x.min(1), x.max(1)]), expand, len(columns.names))
        for terms in formulas
    ]
    models = tuple(
        FormulaModel(
            nn.Sequential(layer, nn.Flatten(0)),
            outputs={next(iter(model.outputs)): output},
            columns=columns,
            hints=hints,
        )
        for layer in layers
    )
    every, unseen = queries.every, slice(-len(held_out.answers), None)
    variance = _variance(every.answers)
    apart = _variance(held_out.answers) or variance
    predictions = [formula.predict(every.matrix).numpy() for formula in models]
    gaps = queries.fitting.matrix.isnan().any(0)[expand.owners].nonzero()[:, 0].tolist()
    filled = {
        names[v]: float(expand.fill[v])
        for v in gaps
        if v in set().union(*map(variables_in, formulas))
    }
    return Metamodel(
        models=models,
        fidelities=tuple(
            1 - _unexplained(own[unseen], held_out.answers, apart) for own in predictions
        ),
        overall=tuple(1 - _unexplained(own, every.answers, variance) for own in predictions),
        chosen=chosen,
        needed=settings.fidelity,
        label=_label(model, target),
        rows=held_out.matrix[:_MOST_SHOWN],
        answers=torch.from_numpy(held_out.answers[:_MOST_SHOWN]),
        dims=("formula",),
        target=target.record(),
        diagnostics={
            "queries": x.shape[1],
            "held_out_rows": len(held_out.answers),
            **({"gaps_filled_with": filled} if filled else {}),
        },
    )


def _formulas(
    settings: "SymbolicMetamodel",
    queries: Queries,
    x: Array,
    others: Array,
    owners: Array,
    dtype: torch.dtype,
) -> tuple[list[Sum], int]:
    """Give formulas of rising length, and the position of the chosen one.

    `x` and `others` are the (variables, rows) to fit to and to choose by, and `owners` has each
    variable's column.
    """
    influence = queries.influence[owners] * _shares(x, owners)
    references = _references(x, owners, settings.ridges)
    order = np.argsort(-influence, kind="stable").tolist()
    used = [v for v in order if np.ptp(x[v]) > 0 and v not in references][:_MOST_SEARCHED]
    if not used:
        raise gw.DataError("All rows of x are the same, so they show nothing of the model.")
    if not np.ptp(y := queries.fitting.answers):
        return [_constant(y[0])], 0
    curved, origin = max(int((influence[used] > 0).sum()), 1), origins(x[used])
    squashed = queries.target.spec.kind == "probabilities" and "logistic" in settings.functions

    def finished(terms: Sum) -> Sum:
        terms = substituted(unshifted(terms, origin), dict(enumerate(used)))
        if squashed and not variables_in(terms):
            return _constant(expit(sum(term.weight for term in terms)))
        return (Term(1.0, (Factor("logistic", terms),)),) if squashed else terms

    points = x[used] - origin[:, None]
    errors = {
        fit: _unexplained(calculus.total(terms, others)[0], queries.choosing.answers, y.var())
        for fit in _search(settings, points, y, curved, squashed, torch.finfo(dtype).eps)
        if size(terms := finished(fit.terms)) <= settings.length
    }
    best = _choose(errors, settings.fidelity)
    front = {fit: finished(rounded(fit).terms) for fit in _front(errors, best)}
    sizes = [*map(size, front.values()), math.inf]  # Rounding a weight to 1 shortens a formula.
    kept = [fit for i, fit in enumerate(front) if fit is best or sizes[i] < min(sizes[i + 1 :])]
    return [front[fit] for fit in kept], kept.index(best)


def _constant(value: float) -> Sum:
    return (Term(float(f"{value:.7g}")),)


def _names(columns: gw.Columns) -> list[str]:
    """Name a number by its column, and each level of a category as `column=level`."""
    names = [
        variable
        for name in columns.names
        for variable in [f"{name}={level}" for level in columns.levels.get(name, ())] or [name]
    ]
    if len(names) > 5 * MOST_VARIABLES or len(set(names)) < len(names):
        raise gw.DataError(
            f"With one for each level of a category there are {len(names)} variables. They need "
            f"distinct names, and the limit is {5 * MOST_VARIABLES}. Drop identifiers."
        )
    return names


def _shares(x: Array, owners: Array) -> Array:
    """Divide each column's influence among its levels, by their variances."""
    variance = x.var(1)
    shares: Array = variance / (np.bincount(owners, variance)[owners] + 1e-300)
    return shares


def _references(x: Array, owners: Array, always: bool) -> set[int]:
    """Give the commonest level of each category of two levels, or `always`. The rest imply it."""
    levels = [np.flatnonzero(owners == owner) for owner in np.unique(owners)]
    return {
        int(own[x[own].mean(1).argmax()])
        for own in levels
        if len(own) == 2 or (always and len(own) > 2)
    }


def _label(model: gw.Model, target: gw.Target) -> str:
    name = target.labels()[0][0]
    words = {"logits": "logit", "probabilities": "P", "log_probabilities": "log P"}
    if word := words.get(target.spec.kind or ""):
        return f"{word}({name})"
    return next(iter(model.outputs)) if target.shape == (1,) and not target.spec.classes else name


def _unexplained(predicted: Array, answers: Array, variance: float) -> float:
    """Give the mean squared error as a share of a variance. With none, six digits must agree."""
    with np.errstate(all="ignore"):
        error = np.square(predicted - answers).mean()
        share = float(error / variance if variance else error > (1e-6 * answers[0]) ** 2)
    return share if math.isfinite(error) else math.inf


def _variance(answers: Array) -> float:
    """Give the variance, which is exactly 0 for answers that are all alike."""
    return float((answers - answers[0]).var())


def _problem(
    x: Array, y: Array, curved: int, squashed: bool, precision: float
) -> tuple[Problem, Array]:
    """Pose the search, and give the values that a formula is to have."""
    weights, noise = np.ones_like(y), precision * abs(y)
    if squashed:
        y, weights = _unsaturated(y)
        y, noise = logit(y), precision * weights / (1 - y)
    problem = Problem(
        points=np.ascontiguousarray(x),
        target=weights * y,
        measure=_weighted(weights) if squashed else np.asarray,
        given=np.empty((0, len(y))),
        floor=1e-12 * (weights * y).var() + 4 * np.square(noise).mean() + 1e-300,
        evidence=min(_EVIDENCE, len(y)),
        prices=[1 + math.log(curved)] * len(x),
    )
    return problem, y


def _unsaturated(y: Array) -> tuple[Array, Array]:
    """Give probabilities that have log-odds, and the weights of errors in those.

    A 0 or 1 that other answers come close to says nothing more of the log-odds, and gets no weight.
    One that stands apart, as a tree's does, is put halfway to the nearest of them.
    """
    inside = y[(y > 0) & (y < 1)]
    low, high = inside.min(initial=0.02) / 2, (1 + inside.max(initial=0.98)) / 2
    lost = (y <= 0) & (low < _SATURATED) | (y > 1 - _SATURATED) & (high > 1 - _SATURATED)
    y = y.clip(low, min(high, 1 - _SATURATED))
    weights = np.sqrt(y * (1 - y))
    return y, weights * np.where(lost, 1e-6, 1)


def _search(
    settings: "SymbolicMetamodel", x: Array, y: Array, curved: int, squashed: bool, precision: float
) -> list[Fit]:
    """Search, with the variables in order of influence, of which `curved` have any.

    A few rows are enough to tell a short exact formula, so that is looked for first.
    """
    grammar = Grammar(
        shapes=settings.functions,
        longest=settings.length,
        curved=range(min(curved, _MOST_IN_RIDGE if settings.ridges else _MOST_CURVED)),
        ridges=settings.ridges,
    )
    rng, budget = np.random.default_rng(settings.seed), settings.effort * _BUDGET
    with gw.progress(settings.name, None) as advance:
        search = Search(_problem(x, y, curved, squashed, precision)[0], grammar, rng, advance)
        search.start_from_sums(grammar.powers(x))
        if not settings.ridges:
            few, values = _problem(x[:, :_FEW], y[:_FEW], curved, squashed, precision)
            sketches = _sketches(Search(few, grammar, rng, advance), values, budget)
            search.start(sketches, len(sketches))
        if settings.ridges or not _is_short_and_exact(search.ranked()[0]):
            search.run(grammar.bank(search.problem.points), 0.8 * budget)
    return search.ranked()


def _sketches(search: Search, y: Array, budget: float) -> list[Sum]:
    """Search for `y` and for its inverse under each link. Give the best formula of each size."""
    grammar, x = search.grammar, search.problem.points
    bank, powers = grammar.bank(x), grammar.powers(x)
    search.start_from_sums(powers)
    search.start(seeds.linked(grammar.monomials(x) + powers, x, y, grammar.shapes))
    search.run(bank, 0.2 * budget)
    for link in seeds.links(y, grammar.shapes):
        if _is_short_and_exact(search.ranked()[0]):
            break
        search.start(_inside(link, search, bank, 0.1 * budget))
    best, *others = search.ranked()
    longest = size(best.terms) if _is_short_and_exact(best) else math.inf
    sizes = {size(fit.terms): fit.terms for fit in reversed(others)}
    return [best.terms, *(terms for own, terms in sizes.items() if own <= longest)]


def _is_short_and_exact(fit: Fit) -> bool:
    return fit.misfit < 1 and fit.length < _SHORT


def _inside(link: seeds.Link, outer: Search, bank: Bank, budget: float) -> list[Sum]:
    """Search for the argument of a function that is to be the whole formula."""
    target = link.weights * link.inverse
    problem = attrs.evolve(
        outer.problem,
        target=target,
        measure=_weighted(link.weights),
        floor=1e-12 * (target @ target) / len(target),
    )
    search = Search(problem, outer.grammar, outer.rng, outer.advance)
    search.start_from_sums()
    search.run(bank, budget, growing=False)
    return [link.of(fit.terms) for fit in search.ranked()[:3]]


def _weighted(weights: Array) -> Callable[[Array], Array]:
    return lambda values: values * weights.astype(values.dtype)


def _is_exact(fit: Fit, error: float) -> bool:
    return fit.misfit < 1 and error < _ENOUGH


def _choose(errors: dict[Fit, float], fidelity: float) -> Fit:
    """Choose a fit by the share of the variance that it leaves unexplained on fresh queries.

    Of those that are safely within `fidelity`, or else closest to it, the choice has the least
    description length, unless a formula not much longer is exact.
    """
    close = max(0.8 * (1 - fidelity), 1.03 * min(errors.values()))
    best = min(
        (fit for fit, error in errors.items() if error <= close),
        key=lambda fit: _EVIDENCE_TO_CHOOSE / 2 * math.log(errors[fit] + _ENOUGH) + fit.length,
    )
    exact = [
        f for f, error in errors.items() if _is_exact(f, error) and f.length < best.length + 30
    ]
    return min(exact, key=lambda fit: fit.score, default=best)


def _front(errors: dict[Fit, float], best: Fit) -> list[Fit]:
    """List a few of the fits that clearly beat all shorter ones, and the chosen one."""
    front, least = [], math.inf
    for fit in sorted(errors, key=lambda fit: (size(fit.terms), fit is not best, errors[fit])):
        if fit is best or errors[fit] < 0.9 * least:
            front.append(fit)
            least = 0 if fit is best and _is_exact(fit, errors[fit]) else errors[fit]
    spaced = np.linspace(0, len(front) - 1, _MOST_LISTED).round()
    return [fit for i, fit in enumerate(front) if i in spaced or fit is best]
