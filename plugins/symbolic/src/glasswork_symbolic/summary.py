"""Turning the fits of a discovery into a Model and its report."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import glasswork as gw
from glasswork_symbolic.calculus import Array
from glasswork_symbolic.dynamics import Dynamics, DynamicsReport, slope_name
from glasswork_symbolic.fields import Observed
from glasswork_symbolic.fitting import Fit, rounded
from glasswork_symbolic.formula import Sum, outline, substituted, variables_in
from glasswork_symbolic.grammar import unshifted
from glasswork_symbolic.model import Formulas, quoted, spelled
from glasswork_symbolic.patches import Batch
from glasswork_symbolic.smoothing import Noise
from glasswork_symbolic.weak import Equation, WeakForm, margin_over_walk

_RIVALS, _SHOWN, _NEWTON_STEPS = 3, 4, 4
_COARSE, _CLOSE, _CLOSE_IF_OTHER = 0.01, 0.25, 0.03
_DECISIVE = 7  # Nats, or odds of 1,000 to 1.


def _leaves_only_noise(fit: Fit) -> bool:
    """Allow for chance, and for a noise variance that is estimated a quarter too low."""
    return fit.misfit < 1.25 + 2 * math.sqrt(2 / fit.problem.evidence)


def _explains(fit: Fit, noise: Noise) -> bool:
    """Some formula suits any few wiggles, so one with terms must decisively beat a random walk."""
    margin = margin_over_walk(fit)
    return margin > _DECISIVE if fit.terms else margin > 0 and not noise.drowned


def _is_close(rival: Fit, best: Fit) -> bool:
    """Tell whether a rival is worth a caution. One that only adds terms must come closer."""
    added = {outline((term,)) for term in best.terms} <= {outline((term,)) for term in rival.terms}
    return best.score - rival.score > math.log(_CLOSE if added else _CLOSE_IF_OTHER)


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
    observed: Observed, table: pd.DataFrame, error: float, noises: list[Noise]
) -> Iterator[str]:
    """Yield reasons for doubt, given the integrals' error."""
    if error > _COARSE and table["misfit"][table["chosen"]].min() < 0.5:  # It outweighs the noise.
        yield "The samples lie too far apart to tell similar equations from one another."
    for name, noise in zip(observed.names, noises, strict=True):
        if noise.drowned:
            yield f"Nearly all change in {name} looks like noise."
        if noise.outliers:
            yield f"Left out as gross errors: {noise.outliers} of the values of {name}."
    if observed.notes.get("runs_too_short", 0) > len(observed.runs):
        yield "Most runs were too short to use."
    if (~table["fits"] & table["chosen"] & table["quiet"]).any():
        yield "The data do not show that this is more than noise or a random drift."
    if (table["close"] & table["fits"] & ~table["chosen"]).any():
        yield "Another form fits about as well: see the report's table."


def dynamics(
    observed: Observed,
    form: WeakForm,
    system: list[tuple[int, list[Fit]]],
    batches: list[Batch],
    noises: list[Noise],
) -> Dynamics:
    """Round the constants, and report. `system` has each equation's lead and fits, best first."""
    names, axes, first = observed.names, observed.axes, len(form.origin)
    plain = [*names, *axes, *(slope_name(d, names, axes) for d in form.derivatives)]
    shown = [quoted(name) for name in (*names, *axes)]
    shown += [slope_name(d, shown, shown[len(names) : first]) for d in form.derivatives]
    rows: dict[str, dict[str, Any]] = {}
    equations, formulas = [], list[Sum]()
    for (lead, fits), noise in zip(system, noises, strict=True):
        # A fit with the very same error is the same equation, spelled another way.
        rivals = [fit for fit in fits if not math.isclose(fit.error, fits[0].error, rel_tol=1e-7)]
        for fit in [fits[0], *rivals[:_RIVALS]]:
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
                    "close": _is_close(fit, fits[0]),
                    "fits": _leaves_only_noise(final) and _explains(fit, noise),
                    "quiet": _leaves_only_noise(final),
                },
            )
    used = sorted(set(range(len(names))).union(*map(variables_in, formulas)))
    formulas = [substituted(terms, {v: i for i, v in enumerate(used)}) for terms in formulas]
    points = form.points(batches) + form.origin[:, None]
    ranges = [(points[v].min(), points[v].max()) if v < first else (-np.inf, np.inf) for v in used]
    columns = tuple(plain[v] for v in used)
    table = pd.DataFrame(rows.values())
    error = max(form.integration_error(batches, equation) for equation in equations)
    report = DynamicsReport(
        table=table.drop(columns=["close", "quiet"]),
        cautions=tuple(_cautions(observed, table, error, noises)),
        names=names,
        axes=axes,
        patches=tuple(_solutions(observed, form, equations, batches)),
        dims=("equation",),
        diagnostics={
            "noise": {name: noise.deviation for name, noise in zip(names, noises, strict=True)},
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
