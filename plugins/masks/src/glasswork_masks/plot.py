"""Pictures of masks and of fits."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from glasswork import kit

if TYPE_CHECKING:
    from glasswork_masks.mask import Mask
    from glasswork_masks.report import FitReport

_MOST_ROWS, _MOST_CURVES, _MOST_NAMES, _MOST_COLUMNS = 3, 8, 30, 1000
_SHADES: dict[str, Any] = {"cmap": "Oranges", "vmin": 0, "vmax": 1, "aspect": "auto"}
_INK = "#c2500a"


def series(figure: Figure, result: "Mask", row: int | None) -> None:
    """Draw each row's mask, under its curves if they are few, and its error against the area."""
    rows = range(min(len(result.values), _MOST_ROWS)) if row is None else [row]
    figure.set_size_inches(9, 2.6 * len(rows))
    grid = figure.add_gridspec(len(rows), 2, width_ratios=(3, 1))

    def lanes(values: Any) -> Any:
        return np.atleast_2d(values.numpy() if result.dims[-1] == "time" else values.numpy().T)

    for place, position in enumerate(rows):
        ax, mask = figure.add_subplot(grid[place, 0]), lanes(result.values[position])
        picture = ax.imshow(mask, alpha=0.75, interpolation="nearest", **_SHADES)
        figure.colorbar(picture, ax=ax, label="mask", pad=0.02)
        if len(mask) <= _MOST_CURVES and result.inputs.shape == result.values.shape:
            for lane, curve in enumerate(lanes(result.inputs[position])):
                known = np.ma.masked_invalid(curve)
                height = (known - known.min()) / (known.max() - known.min() + 1e-30)
                ax.plot(lane + 0.4 - 0.8 * height, color="0.1", linewidth=0.8)
        if len(mask) <= _MOST_NAMES:
            ax.set_yticks(range(len(mask)), result.columns.names if result.columns else None)
        name = position if result.ids is None else result.ids[position]
        label = f": {kit.shorten(result.labels[position][0])}" if result.labels else ""
        ax.set(xlabel="time", ylabel="feature", title=f"row {name}{label}")
        if result.areas is not None and result.errors is not None:
            ax = figure.add_subplot(grid[place, 1])
            ax.plot(result.areas[position], result.errors[position], ".-", color="0.5")
            chosen = (result.diagnostics[key][position] for key in ("area", "error"))
            ax.plot(*chosen, "o", color=_INK, label="this mask")
            ax.set(xscale="log", xlabel="area", ylabel="error")
            ax.set_xlim(min(ax.get_xlim()[0], 0.09), 1.1)
            ax.set_ylim(min(ax.get_ylim()[0], -0.005), max(ax.get_ylim()[1], 0.1))
            ax.minorticks_off()
            ax.xaxis.set_major_formatter("{x:g}")
            searched = result.areas[position].isfinite().any()
            ax.legend(title=None if searched else "no search needed")


def selections(figure: Figure, result: "Mask", top: int) -> None:
    """Draw the masks of a table's rows, with like selections side by side."""
    values = result.values.numpy()
    order = np.argsort(-values.mean(0), kind="stable")[:top]
    shown = values[:: math.ceil(len(values) / _MOST_COLUMNS), order].T
    figure.set_size_inches(7, 1.1 + 0.25 * len(order))
    ax = figure.add_subplot()
    picture = ax.imshow(
        shown[:, np.lexsort(shown[::-1] <= 0.5)], interpolation="nearest", **_SHADES
    )
    names = result.columns.names if result.columns else None
    ax.set_yticks(
        range(len(order)), [kit.shorten(names[i]) if names else f"feature {i}" for i in order]
    )
    ax.set(xticks=[], xlabel=f"{len(values)} rows, grouped by their selection")
    figure.colorbar(picture, ax=ax, label="mask")


def fit(figure: Figure, report: "FitReport", top: int) -> None:
    """Draw the first statistic of the features that lead in it, and the held-out losses."""
    name, column = next(iter(report.statistics.items()))
    order = np.argsort(-column.numpy(), kind="stable")[:top][::-1]
    figure.set_size_inches(9, max(1.1 + 0.25 * len(order), 2.6))
    bars, losses = figure.subplots(1, 2)
    bars.barh(range(len(order)), column.numpy()[order], color=_INK)
    bars.set_yticks(range(len(order)), [kit.shorten(report.names[i]) for i in order])
    bars.set_xlabel(name)
    for phase, history in report.histories.items():
        losses.plot(range(1, len(history.validation) + 1), history.validation, label=phase)
    losses.set(xlabel="epoch", ylabel="held-out loss")
    losses.xaxis.set_major_locator(MaxNLocator(integer=True))
    losses.legend(frameon=False)
