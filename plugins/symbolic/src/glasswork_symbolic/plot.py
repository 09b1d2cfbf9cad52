"""Pictures of formulas and of equations' solutions."""

import textwrap

import numpy as np
from matplotlib.figure import Figure

from glasswork import kit
from glasswork_symbolic.dynamics import DynamicsReport
from glasswork_symbolic.metamodel import Metamodel

_MOST_BARS, _MOST_PANELS, _MOST_LINES = 10, 6, 8


def _heading(figure: Figure, text: str, width: float, height: float) -> None:
    """Put wrapped text on top, and size the figure for it and panels of this height."""
    lines = [part for line in text.split("\n") for part in textwrap.wrap(line, int(12 * width))]
    lines = lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], "…"]
    figure.suptitle("\n".join(lines), x=0.01, ha="left", family="monospace", size=9)
    figure.set_size_inches(width, height + 0.16 * len(lines))


def metamodel(result: Metamodel, figure: Figure) -> None:
    """Draw the trade-off, the agreement on held-out rows, and the slopes."""
    _heading(figure, repr(result), 10, 3)
    front, agreement, slopes = figure.subplots(1, 3)
    errors = np.clip(1 - np.array(result.fidelities), 1e-14, 10)
    front.semilogy(result.lengths, errors, "o-", drawstyle="steps-post", markersize=4)
    front.plot(result.lengths[result.chosen], errors[result.chosen], "C1o", ms=9, label="chosen")
    front.set(xlabel="length", ylabel="1 - R² on held-out rows", title="Length and fidelity")
    front.xaxis.get_major_locator().set_params(integer=True)
    front.legend(frameon=False, loc="lower left")

    answers = result.answers.numpy()
    agreement.axline((answers.mean(), answers.mean()), slope=1, color="0.8", zorder=0)
    agreement.scatter(answers, result.model.predict(result.rows).cpu().numpy(), s=8, alpha=0.6)
    agreement.set(xlabel="model", ylabel="formula", title="Held-out rows")

    spread = result.model.formulas.variables(result.rows).std(0).numpy()
    effects = (result.importance() * spread).replace([np.inf, -np.inf], np.nan)
    sizes = effects.abs().mean()
    names = list(sizes[sizes > 0].nlargest(_MOST_BARS).index[::-1])
    slopes.axvline(0, color="0.8", zorder=0)
    for position, name in enumerate(names):
        low, middle, high = effects[name].quantile([0.05, 0.5, 0.95])
        slopes.plot([low, middle, high], [position] * 3, "C0o-", markevery=[1])
    slopes.set_yticks(range(len(names)), [kit.shorten(n, 28) for n in names])
    slopes.set(xlabel="per standard deviation", title="Slopes: 5%, median, 95%")
    slopes.margins(y=0.15)


def trajectories(report: DynamicsReport, figure: Figure) -> None:
    """Draw each variable's data as dots and the solution as a line, for a few runs."""
    names = report.names[:_MOST_PANELS]
    runs = list(dict.fromkeys(label for label, *_ in report.patches))
    across = min(len(names), 3)
    down = -(-len(names) // across)
    _heading(figure, repr(report), max(3.4 * across, 6), 2.8 * down)
    for v, name in enumerate(names):
        panel = figure.add_subplot(down, across, v + 1, xlabel=report.axes[0], ylabel=name)
        for label, (time,), data, solution in report.patches:
            panel.plot(time, data[v], f"C{runs.index(label)}.", ms=4, alpha=0.6)
            panel.plot(time, solution[v], f"C{runs.index(label)}-", lw=1.2)
    figure.legend(
        figure.axes[0].lines[:2],
        ["data", "solution"],
        loc="outside lower center",
        ncols=2,
        frameon=False,
    )


def fields(report: DynamicsReport, figure: Figure) -> None:
    """Draw one field's data, the solution and their difference, at the middle of further axes."""
    names = report.names[:_MOST_PANELS]
    _heading(figure, repr(report), 10, 2.8 * len(names))
    label, (time, space, *further), data, solution = report.patches[0]
    middle = tuple(len(axis) // 2 for axis in further)
    for v, row in enumerate(figure.subplots(len(names), 3, squeeze=False, sharey=True)):
        seen, solved = data[v][:, :, *middle], solution[v][:, :, *middle]
        scale, reach = (np.nanmin(seen), np.nanmax(seen)), np.nanmax(abs(seen - solved))
        panels = {
            f"{names[v]} in run {label}": (seen, "viridis", scale),
            "Solution": (solved, "viridis", scale),
            "Data minus solution": (seen - solved, "RdBu_r", (-reach, reach)),
        }
        for panel, (title, (values, colours, limits)) in zip(row, panels.items(), strict=True):
            figure.colorbar(panel.pcolormesh(time, space, values.T, cmap=colours, clim=limits))
            panel.set(title=title, xlabel=report.axes[0])
        row[0].set_ylabel(report.axes[1])
