"""Pictures of the clusters and of a fit."""

from typing import TYPE_CHECKING, Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from glasswork import kit

if TYPE_CHECKING:
    from glasswork_vadesc.prototypes import Subgroups
    from glasswork_vadesc.report import SurvivalReport

_MOST_POINTS, _MOST_VARIABLES, _MOST_CASES = 5000, 10, 8


def _colours(count: int) -> list[Any]:
    """Run from blue for the lowest risk to red for the highest."""
    return list(mpl.colormaps["turbo"](np.linspace(0.1, 0.92, count)) * [0.85, 0.85, 0.85, 1])


def subgroups(figure: Figure, result: "Subgroups") -> None:
    """Draw the curves and the map, with the images and the differences below."""
    count = len(result.summary)
    table = result.differences.dropna(subset="effect").head(_MOST_VARIABLES)
    images = isinstance(result.cases, Tensor)
    heights = [3.2, *[0.95 * count + 0.3] * images, *[0.25 * len(table) + 0.8] * bool(len(table))]
    figure.set_size_inches(9, sum(heights))
    parts = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    left, right = parts[0].subplots(1, 2, width_ratios=(3, 2))
    _curves(left, result)
    parts[0].legend(loc="outside right upper", frameon=False, ncols=1 + count // 16)
    places, clusters = (
        t.numpy()[:: 1 + len(t) // _MOST_POINTS] for t in (result.map, result.clusters)
    )
    right.scatter(*places.T, c=np.array(_colours(count))[clusters], s=7, alpha=0.6, linewidths=0)
    right.set(title="Latent map", xticks=[], yticks=[])
    if images:
        _gallery(parts[1], result)
    if len(table):
        _differences(parts[-1].subplots(), table, count)


def _curves(axes: Axes, result: "Subgroups") -> None:
    times = result.curves.index.to_numpy()
    columns = zip(
        result.curves.items(),
        result.summary["patients"],
        _colours(len(result.summary)),
        strict=True,
    )
    for (name, curve), patients, colour in columns:
        axes.step(
            [0, *times],
            [1 if patients else np.nan, *curve],
            where="post",
            color=colour,
            label=f"{name} (n = {patients})",
        )
    if len(times) > 2 and np.median(times) < times[-1] / 50:  # Else all happens at the left edge.
        axes.set_xscale("log")
    p_value = result.diagnostics["log_rank_p"]
    test = "" if np.isnan(p_value) else f", log-rank p {_p(p_value)}"
    axes.set(title=f"Kaplan-Meier curves{test}", xlabel="time", ylabel="survival", ylim=(0, 1.02))


def _p(value: float) -> str:
    return "< 0.001" if value < 0.001 else f"= {value:.2g}"


def _differences(axes: Axes, table: Any, count: int) -> None:
    values = table.iloc[:, 1 : 1 + count].to_numpy(float)
    low, high = np.nanmin(values, 1, keepdims=True), np.nanmax(values, 1, keepdims=True)
    shades = (values - low) / np.where(high > low, high - low, 1)
    axes.imshow(shades, cmap="Blues", vmin=-0.1, vmax=1.8, aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        text = f"{value:.0f}%" if table["measure"].iloc[row] == "%" else f"{value:.4g}"
        axes.text(column, row, "" if np.isnan(value) else text, ha="center", va="center")
    axes.set_xticks(
        range(count), table.columns[1 : 1 + count] if count < 10 else map(str, range(count))
    )
    axes.set_yticks(range(len(table)), [kit.shorten(name, 40) for name in table.index])
    tests = axes.secondary_yaxis("right")
    tests.set_yticks(range(len(table)), [f"p {_p(value)}" for value in table["adjusted p"]])
    axes.set_title("What differs most: medians and shares, with adjusted Kruskal-Wallis tests")
    for part in (axes, tests):
        part.spines[:].set_visible(False)
        part.tick_params(length=0)


def _gallery(figure: SubFigure, result: "Subgroups") -> None:
    count, owners = len(result.summary), result.nearest["cluster"].to_numpy()
    width = min(_MOST_CASES, np.bincount(owners).max())
    grid = figure.subplots(count, 1 + width, squeeze=False)
    low, high = float(result.cases.min()), float(result.cases.max())
    for cluster, (row, colour) in enumerate(zip(grid, _colours(count), strict=True)):
        images = [result.means[cluster], *result.cases[np.flatnonzero(owners == cluster)]]
        for axes, image in zip(row, images, strict=False):
            scaled = (_flat(image).numpy() - low) / (high - low or 1)
            axes.imshow(np.nan_to_num(scaled).clip(0, 1), cmap="gray", vmin=0, vmax=1)
        for axes in row:
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_visible(False)
        row[0].set_ylabel(f"cluster {cluster}", color=colour)
    grid[0, 0].set_title("Mean")
    grid[0, 1].set_title("Nearest cases")


def _flat(image: Tensor) -> Tensor:
    """Give a grey or colour picture. Of a volume it is the middle slice along the shortest axis."""
    while image.ndim > 2:
        axis = int(np.argmin(image.shape))
        if image.ndim == 3 and image.shape[axis] == 3:
            return image.movedim(axis, 2)
        image = image.select(axis, image.shape[axis] // 2)
    return image


def report(figure: Figure, result: "SurvivalReport") -> None:
    """Draw the sizes, the held-out loss and the candidates."""
    chosen = len(result.candidates) > 1
    figure.set_size_inches(3 * (2 + 2 * chosen), 2.6)
    panels = figure.subplots(1, 2 + 2 * chosen)
    bars = panels[0].bar(range(result.clusters), result.sizes, color=_colours(result.clusters))
    panels[0].bar_label(bars, [size or "empty" for size in result.sizes])
    panels[0].set(title="Training rows", xlabel="cluster", xticks=range(result.clusters))
    losses = result.history.validation
    panels[1].plot(range(1, 1 + len(losses)), losses, marker=".")
    panels[1].axvline(result.history.best, color="grey", linestyle=":")
    panels[1].set(title="Held-out loss", xlabel="epoch")
    titles = ("Held-out log-likelihood", "Stability across restarts")
    for axes, title, values in zip(
        panels[2:], titles, zip(*result.candidates.values(), strict=True), strict=False
    ):
        axes.plot(list(result.candidates), values, marker="o")
        axes.axvline(result.clusters, color="grey", linestyle=":")
        axes.set(title=title, xlabel="clusters")
    for axes in panels[1:]:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
