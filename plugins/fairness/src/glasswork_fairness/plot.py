"""The pictures of rates, influences and repairs."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from glasswork import kit
from glasswork_fairness import rates as stats
from glasswork_fairness.groups import Floats

if TYPE_CHECKING:
    from glasswork_fairness.audit import GroupRates
    from glasswork_fairness.influence import Influences
    from glasswork_fairness.report import Repair

_BLUE, _RED, _GREY, _GREEN = "#2166ac", "#b2182b", "#777777", "#d9f0d3"
_COLUMNS, _BARS = 256, 12


def group_rates(figure: Figure, result: "GroupRates") -> None:
    """Draw a panel for each rate, with a line for each group."""
    size = len(result.groups)
    figure.set_size_inches(9.5, 1.5 + 0.32 * size)
    totals, selected = stats.by_rate(result.counts.sum(-1)), stats.by_rate(result.counts[..., 1])
    for i, axes in enumerate(figure.subplots(1, 3, sharey=True)):
        compared = i in stats.COMPARED[result.metric]
        colour = _BLUE if compared else _GREY
        axes.hlines(range(size), *result.intervals[:, i].T, color=colour)
        axes.plot(result.rates[:, i], range(size), "o", color=colour, clip_on=False)
        for group, rate in enumerate(result.rates[:, i]):
            note = f"{selected[i, group]:.0f}/{totals[i, group]:.0f}"
            axes.text(1.04, group, note, va="center", color=_GREY, fontsize=8)
            if np.isnan(rate):
                axes.text(0.5, group, "undefined", ha="center", va="center", color=_RED)
        title = f"{stats.RATES[i].replace('_', ' ')} rate"
        axes.set(xlim=(0, 1), ylim=(size - 0.5, -0.5), title=title)
        axes.set_yticks(range(size), [kit.shorten(name) for name in result.groups])
    figure.suptitle(f"Gap in {stats.TITLES[result.metric]} for {result.label}: {result.gap}")


def _strongest(values: Floats, columns: int) -> Floats:
    """Stretch or squeeze a layer's units to a fixed width, keeping the strongest of each part."""
    values = values.ravel()
    if len(values) <= columns:
        return values[np.arange(columns) * len(values) // columns]
    return np.array([part[abs(part).argmax()] for part in np.array_split(values, columns)])


def _heat(axes: Axes, values: Floats, label: str, **options: Any) -> None:
    limit = float(np.quantile(abs(values), 0.999)) or 1.0
    image = axes.imshow(
        values, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest", **options
    )
    axes.figure.colorbar(image, ax=axes, label=label, shrink=0.9)


def influences(figure: Figure, result: "Influences", value: str) -> None:
    """Draw the units of each layer, each layer's sum, and the inputs."""
    removal = value == "removal"
    units = result.unit_removal if removal else result.units
    inputs = result.input_removal if removal else result.inputs
    label = "change of the gap if removed" if removal else "influence"
    widths = [3.0, 1.0] * bool(units) + [2.0] * len(inputs)
    figure.set_size_inches(1.5 + 1.5 * sum(widths), max(3.6, 1.2 + 0.17 * len(units)))
    panels = list(figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)[0])
    if units:
        heat, bars, count = panels.pop(0), panels.pop(0), len(units)
        table = np.stack([_strongest(own, _COLUMNS) for own in units.values()])
        _heat(heat, table, label, aspect="auto", extent=(0, 1, count - 0.5, -0.5))
        heat.set_yticks(range(count), [kit.shorten(name) for name in units])
        heat.set(title="units", xticks=[0, 1], xticklabels=["first", "last"], ylabel="layer")
        bars.barh(range(count), [abs(own).sum() for own in units.values()], color=_GREY)
        bars.set(title="sum of sizes", ylim=(count - 0.5, -0.5), yticks=[])
    for axes, (name, own) in zip(panels, inputs.items(), strict=True):
        own = np.nan_to_num(own)
        if own.ndim > 1:
            while own.ndim > 2:  # Sum over channels, which are the shortest axis.
                own = own.sum(int(np.argmin(own.shape)))
            _heat(axes, own, label, aspect="auto")
        else:
            own = own.ravel()
            top, names = np.argsort(-abs(own))[:_BARS][::-1], result.features.get(name)
            axes.barh(range(len(top)), own[top], color=np.where(own[top] > 0, _RED, _BLUE))
            axes.set_yticks(
                range(len(top)), [kit.shorten(names[i]) if names else str(i) for i in top]
            )
            axes.set_xlabel(label)
            axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.set_title(name)
    figure.suptitle(
        f"Gap in mean probability, {' minus '.join(result.between)}: {result.proxy:.3f}"
    )


def repair(figure: Figure, report: "Repair") -> None:
    """Draw the gap and accuracy along the search, their trade-off, and the held-out gap."""
    figure.set_size_inches(10, 3.2)
    path, curve, held = figure.subplots(1, 3, width_ratios=[3, 3, 2.4])
    steps, gaps, accuracies = report.trajectory.T
    signed = len(report.after.groups) == 2 and report.after.metric != "odds"
    band = (-report.tolerance if signed else 0, report.tolerance)

    path.axhspan(*band, color=_GREEN, label="tolerance")
    path.plot(steps, gaps, ".-", color=_RED, label="gap")
    path.plot(steps, accuracies, ".-", color=_BLUE, label="balanced accuracy")
    path.axvline(steps[report.chosen], color=_GREY, linestyle=":", label="chosen")
    path.set(title="search rows", xlabel=report.diagnostics["step"])
    path.xaxis.set_major_locator(MaxNLocator(integer=True))
    path.legend(frameon=False, fontsize=8)

    front = report.tradeoff()
    curve.axvspan(0, report.tolerance, color=_GREEN)
    curve.plot(abs(gaps), accuracies, ".", color=_GREY)
    curve.plot(front.gap.abs(), front.accuracy, color=_BLUE)
    curve.plot(abs(gaps[report.chosen]), accuracies[report.chosen], "*", color=_RED, markersize=12)
    curve.set(
        title="trade-off on the search rows", xlabel="size of gap", ylabel="balanced accuracy"
    )

    held.axhspan(*band, color=_GREEN)
    sides = {"before": report.before, "after": report.after}
    for i, rates in enumerate(sides.values()):
        held.vlines(i, rates.gap.low, rates.gap.high, color=_RED)
        held.plot(i, rates.gap.value, "o", color=_RED)
    held.set_xticks([0, 1], [f"{k}\naccuracy {v.accuracy.value:.3f}" for k, v in sides.items()])
    held.set(title=f"held-out rows: {report.verdict}", xlim=(-0.5, 1.5), ylabel="gap")
