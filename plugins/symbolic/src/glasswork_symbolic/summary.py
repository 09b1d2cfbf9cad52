"""Turning the fits of a discovery into a Model and its report."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

import glasswork as gw
from glasswork_symbolic.calculus import Array
from glasswork_symbolic.dynamics import Dynamics, DynamicsReport
from glasswork_symbolic.fields import Observed
from glasswork_symbolic.fitting import Fit, rounded
from glasswork_symbolic.formula import Sum, substituted, variables_in
from glasswork_symbolic.grammar import unshifted
from glasswork_symbolic.model import Formulas, quoted, spelled
from glasswork_symbolic.patches import Batch
from glasswork_symbolic.weak import Derivative, Equation, WeakForm

_RIVALS, _SHOWN, _NEWTON_STEPS = 3, 4, 4
_COARSE, _DROWNED, _CLOSE = 0.01, 0.9, 0.25


def _name(derivative: Derivative, names: Sequence[str], axes: Sequence[str]) -> str:
    """Write a derivative as `du/dt`, `d2u/dx2` or `d(u*u)/dx`."""
    variables, orders = derivative
    above = "*".join(names[v] for v in variables)
    below = "".join(
        f"d{axis}{k if k > 1 else ''}" for axis, k in zip(axes, orders, strict=True) if k
    )
    above = f"({above})" if len(variables) > 1 else above
    return f"d{sum(orders) if sum(orders) > 1 else ''}{above}/{below}"


def _fits(fit: Fit) -> bool:
    """Allow for chance, and for a noise variance that is estimated a quarter too low."""
    return fit.misfit < 1.25 + 3 * math.sqrt(2 / fit.problem.evidence)


def _solutions(
    observed: Observed, form: WeakForm, equations: list[Equation], batches: list[Batch]
) -> Iterator[tuple[str, tuple[Array, ...], Array, Array]]:
    """Yield a few patches, each with the solution of the equations that is closest to its data."""
    spots = [(batch, i) for batch in batches for i in range(len(batch.runs))]
    spots.sort(key=lambda spot: (spot[0].runs[spot[1]], *spot[0].places[:, spot[1], 0]))
    runs = [list(some) for _, some in itertools.groupby(spots, lambda spot: spot[0].runs[spot[1]])]
    most = _SHOWN if len(observed.axes) == 1 else 1
    for batch, i in itertools.chain(*(run[:most] for run in runs[:most])):
        one, shape = batch.take(i), (-1, *batch.grid.shape)
        for _ in range(_NEWTON_STEPS):
            form.project(one, equations, slack=1e-8)
        axes = tuple(
            corner + nodes
            for corner, nodes in zip(one.places[:, 0, 0], batch.grid.nodes, strict=True)
        )
        values = np.where(one.seen, one.values, np.nan).reshape(shape)
        yield observed.runs[one.runs[0]].label, axes, values, one.states.reshape(shape)


def _cautions(
    observed: Observed, table: pd.DataFrame, error: float, shares: Array
) -> Iterator[str]:
    """Yield reasons for doubt, given the integrals' error and the noise's share of each spread."""
    if error > _COARSE and table["misfit"][table["chosen"]].min() < 0.5:  # It outweighs the noise.
        yield "The samples lie too far apart to tell similar equations from one another."
    if drowned := list(itertools.compress(observed.names, shares > _DROWNED)):
        yield f"Nearly all change in {gw.listing(drowned)} looks like noise, or there is none."
    if observed.notes.get("runs_too_short", 0) > len(observed.runs):
        yield "Most runs were too short to use."
    if (table["odds"][table["fits"] & ~table["chosen"]] > _CLOSE).any():
        yield "Another form fits about as well: see the report's table."


def dynamics(
    observed: Observed,
    form: WeakForm,
    system: list[tuple[int, list[Fit]]],
    batches: list[Batch],
    noise: Array,
) -> Dynamics:
    """Round the constants, and report. `system` has each equation's lead and fits, best first."""
    names, axes, first = observed.names, observed.axes, len(form.origin)
    plain = [*names, *axes, *(_name(d, names, axes) for d in form.derivatives)]
    shown = [quoted(name) for name in (*names, *axes)]
    shown += [_name(d, shown, shown[len(names) : first]) for d in form.derivatives]
    rows: dict[str, dict[str, Any]] = {}
    equations, formulas = [], list[Sum]()
    for lead, fits in system:
        for fit in fits[: 1 + _RIVALS]:
            final = rounded(fit)
            terms = unshifted(final.terms, form.origin)
            if fit is fits[0]:
                equations.append(Equation(lead, final.terms))
                formulas.append(terms)
            text = f"{shown[first + lead]} = {spelled(terms, shown)}"
            rows.setdefault(
                text,
                {
                    "equation": text,
                    "chosen": fit is fits[0],
                    "odds": math.exp(fits[0].score - fit.score),
                    "misfit": final.misfit,
                    "fits": _fits(final),
                },
            )
    used = sorted(set(range(len(names))).union(*map(variables_in, formulas)))
    formulas = [substituted(terms, {v: i for i, v in enumerate(used)}) for terms in formulas]
    points = form.points(batches) + form.origin[:, None]
    ranges = [(points[v].min(), points[v].max()) if v < first else (-np.inf, np.inf) for v in used]
    columns = tuple(plain[v] for v in used)
    table = pd.DataFrame(rows.values())
    error = max(form.integration_error(batches, equation) for equation in equations)
    shares = noise / np.sqrt(points[: len(names)].var(1) + noise**2)
    report = DynamicsReport(
        table=table,
        cautions=tuple(_cautions(observed, table, error, shares)),
        names=names,
        axes=axes,
        patches=tuple(_solutions(observed, form, equations, batches)),
        dims=("equation",),
        diagnostics={
            "noise": dict(zip(names, noise.tolist(), strict=True)),
            "integration_error": error,
            "points_used": points.shape[1],
            **observed.notes,
        },
    )
    slopes = [(variables, orders) for variables, orders in form.derivatives]
    labels = [plain[first + equation.lead] for equation in equations]
    return Dynamics(
        Formulas(formulas, columns, np.transpose(ranges)),
        outputs={"rate": gw.Output(kind="values", classes=labels)},
        columns=gw.Columns(columns),
        report=report,
        variables=names,
        axes=axes,
        leads=tuple(slopes[equation.lead] for equation in equations),
        slopes=tuple(slopes[v - first] for v in used if v >= first),
    )
