"""Searching for formulas that mimic a model, and choosing among them."""

import math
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
from glasswork_symbolic.grammar import Grammar, origins, unshifted
from glasswork_symbolic.metamodel import Metamodel
from glasswork_symbolic.model import FormulaModel, Formulas
from glasswork_symbolic.queries import MOST_VARIABLES, Queries, Rows
from glasswork_symbolic.search import Search

if TYPE_CHECKING:
    from glasswork_symbolic.settings import SymbolicMetamodel

# A model's answers have no noise, so with enough of them any term is significant. The search counts
# them as at most this many rows. The choice counts fewer: a
# term of 10 nats must save 8% of the error.
_EVIDENCE, _EVIDENCE_TO_CHOOSE = 1000, 250
_BUDGET = 80_000
_ENOUGH = 1e-5  # Of the variance. Past this only an exact formula is worth more length.
_MOST_CURVED, _MOST_IN_RIDGE, _MOST_SEARCHED = 10, 30, 150
_MOST_LISTED, _MOST_SHOWN = 10, 500


def explain(settings: "SymbolicMetamodel", model: gw.Model, data: gw.Data) -> Metamodel:
    """Run either of the two explainers."""
    queries = Queries.of(model, data, settings.target, settings.samples, settings.seed)
    columns, spec = queries.columns, queries.target.spec
    encoder = kit.TableEncoder.fit(queries.fitting.matrix, columns)
    expand = encoder.expand.double()
    expand.fill.copy_(expand.fill.new_tensor([float(f"{v:.4g}") for v in expand.fill.tolist()]))
    names = _names(columns)
    x = expand(queries.fitting.matrix).numpy().T
    influence = queries.influence[expand.owners.numpy()] * _shares(x, expand.owners.numpy())
    references = _references(x, expand.owners.numpy(), settings.ridges)
    varying = [v for v in np.argsort(-influence, kind="stable").tolist() if np.ptp(x[v]) > 0]
    varying = [v for v in varying if v not in references]
    if not varying:
        raise gw.DataError("All rows of x are the same, so they show nothing of the model.")
    used = varying[:_MOST_SEARCHED]
    curved = max(int((influence[used] > 0).sum()), 1)
    squashed = spec.kind == "probabilities" and "logistic" in settings.functions
    precision = torch.finfo(model.dtype).eps
    origin = origins(x[used])

    def finished(terms: Sum) -> Sum:
        terms = substituted(unshifted(terms, origin), dict(enumerate(used)))
        if squashed and not variables_in(terms):
            return (Term(float(f"{expit(sum(term.weight for term in terms)):.7g}")),)
        return (Term(1.0, (Factor("logistic", terms),)),) if squashed else terms

    def error(terms: Sum) -> float:
        return _unexplained(calculus.total(finished(terms), others)[0], queries.choosing, variance)

    others, variance = expand(queries.choosing.matrix).numpy().T, queries.fitting.answers.var()
    with np.errstate(all="ignore"):
        points = np.ascontiguousarray(x[used] - origin[:, None])
        fits = _search(settings, points, queries.fitting.answers, curved, squashed, precision)
        fits = [fit for fit in fits if size(finished(fit.terms)) <= settings.length]
        front, chosen = _choose(fits, [error(fit.terms) for fit in fits], settings.fidelity)
        formulas = [finished(rounded(fit).terms) for fit in front]
    sizes = [*map(size, formulas), math.inf]  # Rounding a weight to 1 shortens a formula.
    kept = [i for i in range(len(front)) if i == chosen or sizes[i] < min(sizes[i + 1 :])]
    formulas, chosen = [formulas[i] for i in kept], kept.index(chosen)

    binary = queries.target.negates and int(queries.target.index) == 1
    output = attrs.evolve(spec, select=None) if binary else gw.Output(kind="values")
    ranges = np.array([x.min(1), x.max(1)])
    models = tuple(
        FormulaModel(
            nn.Sequential(
                Formulas([terms], names, ranges, expand, len(columns.names)), nn.Flatten(0)
            ),
            outputs={next(iter(model.outputs)): output},
            columns=columns,
            hints=encoder.hints("0"),
        )
        for terms in formulas
    )
    held_out = queries.held_out
    spread = held_out.answers.var() or variance
    fidelities = [
        1 - _unexplained(m.predict(held_out.matrix).numpy(), held_out, spread) for m in models
    ]
    gaps = queries.fitting.matrix.isnan().any(0)[expand.owners].nonzero()[:, 0].tolist()
    filled = sorted(set(gaps) & set().union(*map(variables_in, formulas)))
    notes = (
        {"gaps_filled_with": {names[v]: float(expand.fill[v]) for v in filled}} if filled else {}
    )
    return Metamodel(
        models=models,
        fidelities=tuple(fidelities),
        chosen=chosen,
        needed=settings.fidelity,
        label=_label(model, queries.target),
        rows=held_out.matrix[:_MOST_SHOWN],
        answers=torch.from_numpy(held_out.answers[:_MOST_SHOWN]),
        dims=("formula",),
        target=queries.target.record(),
        diagnostics={"queries": x.shape[1], "held_out_rows": len(held_out.answers), **notes},
    )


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


def _unexplained(predicted: Array, rows: Rows, variance: float) -> float:
    """Give 1 - R². A constant model is explained if it is met to rounding."""
    with np.errstate(all="ignore"):
        least = 1e-10 * np.square(rows.answers).mean() + 1e-300
        share = float(np.square(predicted - rows.answers).mean() / max(variance, least))
    return share if math.isfinite(share) else math.inf


def _search(
    settings: "SymbolicMetamodel", x: Array, y: Array, curved: int, squashed: bool, precision: float
) -> list[Fit]:
    """Search, with the variables in order of influence, of which `curved` have any."""
    weights, noise = np.ones_like(y), precision * abs(y)
    if squashed:  # Fit the log-odds, where the probabilities still tell what they are.
        y = y.clip(1e-6, 1 - 1e-6)
        weights = np.sqrt(y * (1 - y)) * ((y > 1e-6) & (y < 1 - 1e-6)) + 1e-9
        y, noise = logit(y), precision * np.sqrt(y / (1 - y))
    problem = Problem(
        points=x,
        target=weights * y,
        measure=(lambda values: values * weights.astype(values.dtype)) if squashed else np.asarray,
        given=np.empty((0, len(y))),
        floor=1e-12 * (weights * y).var() + 4 * np.square(noise).mean() + 1e-300,
        evidence=min(_EVIDENCE, len(y)),
        prices=[1 + math.log(curved)] * len(x),
    )
    grammar = Grammar(
        shapes=settings.functions,
        longest=settings.length,
        curved=range(min(curved, _MOST_IN_RIDGE if settings.ridges else _MOST_CURVED)),
        ridges=settings.ridges,
    )
    search = Search(problem, grammar)
    search.start_from_sums()
    if not settings.ridges:
        search.start(seeds.linked(grammar.monomials(x) + grammar.powers(x), x, y, grammar.shapes))
    search.run(grammar.bank(x), settings.effort * _BUDGET, np.random.default_rng(settings.seed))
    return search.ranked()


def _choose(fits: list[Fit], errors: list[float], fidelity: float) -> tuple[list[Fit], int]:
    """List the fits that no shorter one beats on fresh queries, and choose one of them.

    Of those that are safely within `fidelity`, or else closest to it, the choice has the least
    description length, unless a formula not much longer is exact.
    """
    cost = {
        fit: _EVIDENCE_TO_CHOOSE / 2 * math.log(error + _ENOUGH) + fit.length
        for fit, error in zip(fits, errors, strict=True)
    }
    error_of = dict(zip(fits, errors, strict=True))
    close = max(0.8 * (1 - fidelity), 1.03 * min(errors))
    best = min((fit for fit in fits if error_of[fit] <= close), key=cost.__getitem__)
    exact = [f for f in fits if f.misfit < 1 and error_of[f] < _ENOUGH]
    best = min(
        (f for f in exact if f.length < 2 * best.length + 10), key=lambda f: f.score, default=best
    )
    front, least = [], math.inf
    for fit in sorted(fits, key=lambda f: (size(f.terms), f is not best, error_of[f])):
        if fit is best or (error_of[fit] < 0.9 * least and not (best in exact and best in front)):
            front.append(fit)
            least = error_of[fit]
    spaced = np.linspace(0, len(front) - 1, _MOST_LISTED).round()
    front = [fit for i, fit in enumerate(front) if i in spaced or fit is best]
    return front, front.index(best)
