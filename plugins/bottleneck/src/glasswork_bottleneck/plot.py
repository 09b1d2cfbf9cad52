"""Pictures of a fit's report and of one prediction."""

import math
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from glasswork import kit
from glasswork_bottleneck.report import BottleneckReport, quality

if TYPE_CHECKING:
    from glasswork_bottleneck.effects import ConceptExplanation

_BLUE, _ORANGE, _GREY = "#2b6cb0", "#dd6b20", "#718096"
_CLASS_COLOURS = (_BLUE, _ORANGE, "#38a169", "#805ad5")


def report(figure: Figure, found: BottleneckReport, top: int) -> None:
    """Draw each concept's score, and the target's reliability curve."""
    own = {name: quality(scores) for name, scores in found.concept_scores.items()}
    names = sorted(own, key=lambda name: -np.nan_to_num(own[name], nan=-9))[: max(top, 1)]
    figure.set_size_inches(8, max(3.2, 1.2 + 0.2 * len(names)))
    left, right = figure.subplots(1, 2)
    places = np.arange(len(names))
    left.plot([own[name] for name in names], places, "o", color=_BLUE, label="predicted")
    if found.leakage is not None:
        leaked = [quality(found.leakage[name]) for name in names]
        left.plot(leaked, places, "x", color=_ORANGE, label="read from the side representation")
        figure.legend(loc="outside lower left", frameon=False, ncols=2)
    left.axvline(0.5, color=_GREY, linewidth=0.6)
    left.set_yticks(places, [kit.shorten(name) for name in names])
    left.grid(axis="y", linewidth=0.3)
    continuous = any(not math.isnan(scores["rmse"]) for scores in found.concept_scores.values())
    left.set_xlabel("held-out AUROC" + ", or R² if continuous" * continuous)
    left.set(title="Concepts", ylim=(len(names) - 0.5, -0.5))

    regression = not math.isnan(found.target_scores["rmse"])
    points = found.reliability.numpy()
    ends = (points.min(), points.max()) if regression else (0, 1)
    right.plot(ends, ends, color=_GREY, linewidth=0.6)
    right.plot(*points.T, "o-", color=_BLUE)
    plain, corrected = quality(found.target_scores), quality(found.corrected_scores)
    score = "R²" if regression else "AUROC"
    right.set_title(f"Target: {score} {plain:.2f}, or {corrected:.2f} with true concepts")
    right.set(xlabel="predicted", ylabel="observed", box_aspect=1, anchor="N")


def effects(figure: Figure, found: "ConceptExplanation", row: int, top: int) -> None:
    """Draw a line for each concept: its value over the training histograms, and its effect."""
    concepts, effect = found.concepts, found.effects[row].numpy()
    chosen = np.argsort(-np.abs(effect), kind="stable")[: max(top, 1)]
    figure.set_size_inches(8, 1.4 + 0.45 * len(chosen))
    grid = figure.add_gridspec(len(chosen), 2, hspace=0)
    bars, classes = figure.add_subplot(grid[:, 1]), _classes(found, row)
    for place, k in enumerate(chosen):
        span = concepts.span(concepts.names[k])
        column = span.start + int(found.values[row, span].argmax())
        axes = figure.add_subplot(grid[place, 0])
        _histogram(axes, found, row, column, classes)
        if concepts.kinds[k] != "continuous" and place < len(chosen) - 1:
            axes.set_xticks([])
        if place == 0:
            axes.set_title("This row against the training rows")
            handles = axes.get_legend_handles_labels()[0]
            labels = [kit.shorten(name) for name in classes] + ["this row"]
            figure.legend(handles, labels, loc="outside lower left", frameon=False, ncols=5)
    colours = [_ORANGE if value > 0 else _BLUE for value in effect[chosen]]
    drawn = bars.barh(np.arange(len(chosen)), effect[chosen], 0.5, color=colours)
    bars.bar_label(drawn, fmt="%+.2g", padding=3)
    bars.axvline(0, color=_GREY, linewidth=0.6)
    bars.spines["left"].set_visible(False)
    bars.margins(x=0.25)
    bars.use_sticky_edges = False
    name = kit.shorten(found.explained[row])
    what = name if name == "prediction" else f"P({name})"
    bars.set(
        yticks=[], ylim=(len(chosen) - 0.5, -0.5), xlabel="against the concept's training mean"
    )
    bars.set_title(f"Effect on {what} = {float(found.prediction[row]):.3g}")


def _classes(found: "ConceptExplanation", row: int) -> dict[str, np.ndarray]:
    """Give (W, bins) counts by class: with many classes, of the explained one and of the rest."""
    names, counts = found.histograms.classes, found.histograms.counts.numpy()
    if len(names) <= len(_CLASS_COLOURS):
        return {name: counts[:, i] for i, name in enumerate(names)}
    if found.explained[row] not in names:
        return {"all": counts.sum(1)}
    own = counts[:, names.index(found.explained[row])]
    return {"other classes": counts.sum(1) - own, found.explained[row]: own}


def _histogram(
    axes: Axes, found: "ConceptExplanation", row: int, column: int, classes: dict[str, np.ndarray]
) -> None:
    edges, value = found.histograms.edges[column].numpy(), float(found.values[row, column])
    for counts, colour in zip(classes.values(), _CLASS_COLOURS, strict=False):
        shares = counts[column] / max(counts[column].sum(), 1)
        axes.stairs(shares, edges, fill=True, alpha=0.45, color=colour, label="class")
    axes.axvline(value, color="black", linewidth=1.5, label="row")
    axes.spines["left"].set_visible(False)
    axes.set_yticks([])
    name = kit.shorten(found.concepts.columns[column])
    label = f"{name}\n{value:.2{'f' if abs(value) < 1e4 else 'g'}}"
    axes.set_ylabel(label, rotation=0, ha="right", va="center")
