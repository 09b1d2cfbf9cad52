"""The pictures of concept scores and of an activation map."""

import textwrap
from typing import TYPE_CHECKING, Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

import glasswork as gw
from glasswork import kit

if TYPE_CHECKING:
    from glasswork_concepts.activation_map import Map
    from glasswork_concepts.study import Scores

_GREY, _PALE, _UP, _DOWN = "#777777", "#f0f0f0", "#b2182b", "#2166ac"
_MOST_INPUTS, _LONGEST = 12, 40


def _name(text: str) -> str:
    return kit.shorten(text, _LONGEST)


def _best(merit: Any, top: int) -> Any:
    """Give the positions of the `top` highest, in their own order."""
    if not isinstance(top, int) or top < 1:
        raise gw.SettingsError(f"top must be a whole number above 0, not {top!r}.")
    return np.sort(np.argsort(-merit, kind="stable")[:top])


def scores(figure: Figure, result: "Scores", top: int, title: str, colours: str) -> None:
    """Draw a grid of concepts by classes, and each concept's accuracy beside it."""
    passed = result.significant.reshape(len(result.concepts), -1).expand_as(result.scores).numpy()
    lines = _best(passed.any(1) + result.accuracy.numpy(), top)
    columns = _best(result.rows.numpy(), top)
    values, passed = (grid[np.ix_(lines, columns)] for grid in (result.scores.numpy(), passed))
    width = max(0.55 * len(columns), 2.5)
    figure.set_size_inches(3.6 + width, 2 + 0.32 * len(lines))
    grid, bars = figure.subplots(1, 2, sharey=True, width_ratios=[width, 1.4])
    shades = mpl.colormaps[colours].with_extremes(bad=_PALE)
    grid.imshow(np.where(passed, values, np.nan), shades, vmin=-0.15, vmax=1.15, aspect="auto")
    for (line, column), value in np.ndenumerate(values):
        dark = sum(shades((value + 0.15) / 1.3)[:3]) < 1.7
        ink = ("white" if dark else "black") if passed[line, column] else _GREY
        text = f"{value:.2f}" if passed[line, column] else f"({value:.2f})"
        grid.text(column, line, text, ha="center", va="center", color=ink, size=8)
    names = [f"{_name(result.classes[c])} ({result.rows[c]})" for c in columns]
    grid.set_xticks(range(len(columns)), names, rotation=35, ha="right", rotation_mode="anchor")
    grid.set_yticks(range(len(lines)), [_name(result.concepts[line]) for line in lines])
    cut = f"; {values.size} of {result.scores.numel()} shown" * (
        values.size < result.scores.numel()
    )
    grid.set_xlabel(f"class (rows); in brackets: not significant{cut}")
    bars.bar_label(
        bars.barh(range(len(lines)), result.accuracy.numpy()[lines], 0.6, color="#c8c8c8"),
        fmt="%.2f",
        label_type="center",
        size=8,
    )
    bars.axvline(0.5, color=_GREY, linestyle=":", zorder=0)
    bars.set(xlim=(0, 1), xticks=(0, 0.5, 1), xlabel="held-out accuracy")
    figure.suptitle(f"{title}\nlayer {_name(result.diagnostics['layer'])}", size=10)


def activation_map(figure: Figure, result: "Map", top: int) -> None:
    """Draw the case's trace above the map and the surrogate."""
    shown = _best((result.slopes * result.steps).abs().numpy(), top)
    height = 0.5 + 0.27 * len(result.trace)
    figure.set_size_inches(10.5, 4.7 + height)
    cells = figure.add_gridspec(2, height_ratios=[0.7 + height, 4])
    above, below = figure.add_subfigure(cells[0]), figure.add_subfigure(cells[1])
    _trace(above.subplots(), result)
    left, right = below.subplots(1, 2, width_ratios=[1.25, 1])
    _map(left, result)
    _surrogate(right, result, shown)


def _quantity(result: "Map") -> str:
    return f"probability of {_name(result.label)}" if result.logistic else _name(result.label)


def _trace(axes: Axes, result: "Map") -> None:
    for line, units in enumerate(result.trace.values()):
        limit, extent = float(units.abs().max()) or 1.0, (0, 1, line + 0.42, line - 0.42)
        strip = units[None].numpy()
        axes.imshow(
            strip,
            "RdBu_r",
            vmin=-limit,
            vmax=limit,
            extent=extent,
            aspect="auto",
            interpolation="nearest",
        )
    names = [f"{_name(name)} ({len(units)})" for name, units in result.trace.items()]
    axes.set_yticks(range(len(names)), names)
    axes.set(
        xticks=[],
        xlim=(0, 1),
        ylim=(len(names) - 0.5, -0.5),
        frame_on=False,
        ylabel="layer (units)",
    )
    cells = (
        f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}"
        for k, v in result.case_inputs.items()
    )
    given = textwrap.fill(f"The case: {gw.listing(cells, _MOST_INPUTS)}", 125, max_lines=2)
    axes.set_title(given if result.case_inputs else "The case, layer by layer")
    axes.set_xlabel(f"Output: {_quantity(result)} = {result.case_output:#.3g}", size=10)


def _map(axes: Axes, result: "Map") -> None:
    across, up = result.coordinates.numpy().T
    size = np.clip(8000 / len(up), 4, 36)
    limits: dict[str, Any] = {"vmin": 0, "vmax": 1} if result.logistic else {}
    dots = axes.scatter(across, up, size, result.output.numpy(), cmap="coolwarm", lw=0, **limits)
    axes.figure.colorbar(dots, ax=axes, label=_quantity(result), shrink=0.9)
    case = tuple(result.case_coordinates.tolist())
    axes.plot(*case, "D", color="black", markeredgecolor="white", markersize=9)
    axes.annotate("the case", case, (0, 8), textcoords="offset points", ha="center", weight="bold")
    axes.set_aspect("equal", adjustable="datalim")
    layer, shown = _name(result.diagnostics["layer"]), result.diagnostics["variance_shown"]
    axes.set(xticks=[], yticks=[], title=f"{len(across)} rows in layer {layer}")
    axes.set_xlabel(f"The two axes hold {shown:.0%} of the layer's variance")


def _surrogate(axes: Axes, result: "Map", shown: Any) -> None:
    changes, steps = (result.slopes * result.steps).numpy()[shown], result.steps.numpy()[shown]
    order, notes = np.argsort(changes), result.diagnostics
    ends, neutral = (np.exp(changes), 1) if result.logistic else (changes, 0)
    colours = np.where(changes[order] > 0, _UP, _DOWN).tolist()
    axes.hlines(range(len(order)), neutral, ends[order], colours)
    axes.scatter(ends[order], range(len(order)), color=colours)
    for line, end in enumerate(ends[order]):
        axes.annotate(
            f"{end:.3g}", (end, line), (0, 5), textcoords="offset points", ha="center", size=8
        )
    axes.axvline(neutral, color=_GREY, lw=0.8)
    names = [
        _name(result.terms[t]) + f" (+{s:.3g})" * bool(s != 1)
        for t, s in zip(shown, steps, strict=True)
    ]
    axes.set_yticks(range(len(order)), [names[i] for i in order])
    if result.logistic:
        axes.set_xscale("log")
        axes.xaxis.set(
            major_formatter=FuncFormatter(lambda v, _: f"{v:g}"), minor_formatter=NullFormatter()
        )
    title = f"Surrogate on the {notes['surrogate_of']}: held-out R² {notes['fidelity']:.2f}"
    if "case_surrogate" in notes:
        title += f"\nFor the case it gives {notes['case_surrogate']:#.3g}"
    axes.margins(x=0.1)
    axes.set(
        ylim=(-0.6, len(order) - 0.2),
        title=title,
        xlabel="odds ratio" if result.logistic else "change",
    )
