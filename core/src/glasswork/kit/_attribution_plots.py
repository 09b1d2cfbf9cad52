"""Pictures of attributions. Red speaks for the target and blue against it."""

import math
from collections.abc import Callable
from typing import Any

import attrs
import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray

import glasswork as gw
from glasswork.kit._attribution import Attribution, axes_of

_COLOURS = mpl.colormaps["RdBu_r"]
_MOST_PANELS, _MOST_DOTS, _LINE_CHARACTERS = 8, 2000, 100


@attrs.frozen
class _Panel:
    """One row's scores for one target."""

    title: str
    scores: NDArray[Any]
    inputs: NDArray[Any] | None
    tokens: list[str] | None


def draw(
    result: Attribution,
    figure: Figure,
    style: str | None,
    row: int | None,
    target: int | None,
    part: Any,
    top: int,
) -> None:
    """Choose the picture that suits the scores, and draw it."""
    scores, inputs = result.part(part, target or 0)
    several = "target" in result.dims
    axes = result.dims[1 + several :] if part is None else axes_of(scores)
    if row is not None and not -len(scores) <= row < len(scores):
        raise gw.SettingsError(f"row= counts the {len(scores)} explained rows from 0.")
    text = (
        result.tokens is not None and scores.ndim == 2 and len(scores[0]) >= len(result.tokens[0])
    )
    suitable = (
        ["image"] * ("height" in axes)
        + ["text"] * text
        + ["heatmap"] * (scores.ndim > 2)
        + ["beeswarm"] * (len(scores) > 1 and row is None)
        + ["bars"]
    )
    if style is not None and style not in suitable:
        raise gw.SettingsError(gw.unknown("style for these scores", style, suitable))
    style = style or suitable[0]
    if style == "beeswarm" or (style == "bars" and row is None and len(scores) > 1):
        flat = scores.reshape(len(scores), -1).numpy()
        values = None if inputs is None or inputs.shape != scores.shape else inputs.numpy()
        _summary(figure, flat, values, result.columns, top, style)
        return

    def panel(position: int, which: int) -> _Panel:
        name = position if result.ids is None else result.ids[position]
        label = f": {result.labels[position][which][:40]}" if result.labels else ""
        return _Panel(
            f"row {name}{label}",
            result.part(part, which)[0][position].numpy(),
            None if inputs is None else inputs[position].numpy(),
            result.tokens[position] if result.tokens else None,
        )

    targets = range(gw.tree.leaves(result.values)[0].shape[1]) if several else [0]
    rows = range(min(len(scores), _MOST_PANELS)) if row is None else [row]
    pairs = [(r, k) for r in rows for k in (targets if target is None else [target])]
    panels = [panel(*pair) for pair in pairs[:_MOST_PANELS]]
    if style == "text":
        _texts(figure, panels)
    elif style == "image":
        _grid(figure, panels, (3.6, 3.2), 4, lambda ax, p: _image(ax, p, axes))
    elif style == "heatmap":
        _grid(
            figure, panels[:4], (4.8, 3.0), 2, lambda ax, p: _heatmap(ax, p, axes, result.columns)
        )
    else:
        height = 0.9 + 0.24 * min(top, panels[0].scores.size)
        _grid(figure, panels[:4], (5, height), 2, lambda ax, p: _bars(ax, p, result.columns, top))


def _grid(
    figure: Figure,
    panels: list[_Panel],
    size: tuple[float, float],
    across: int,
    paint: Callable[[Axes, _Panel], None],
) -> None:
    across = min(across, len(panels))
    down = math.ceil(len(panels) / across)
    figure.set_size_inches(size[0] * across, size[1] * down)
    for number, panel in enumerate(panels):
        ax = figure.add_subplot(down, across, number + 1)
        ax.set_title(panel.title)
        paint(ax, panel)


def _scale(scores: NDArray[Any], quantile: float = 1.0) -> Normalize:
    sizes = np.abs(scores)
    limit = float(np.quantile(sizes, quantile)) or float(sizes.max()) or 1.0
    return Normalize(-limit, limit, clip=True)


def _plane(array: NDArray[Any], axes: tuple[str, ...]) -> NDArray[Any]:
    """Give (channels, height, width), with any other axes among the channels."""
    array = np.moveaxis(array, [axes.index("height"), axes.index("width")], [-2, -1])
    return array.reshape(-1, *array.shape[-2:])


def _image(ax: Axes, panel: _Panel, axes: tuple[str, ...]) -> None:
    scores = _plane(panel.scores, axes).sum(0)
    extent = (0, scores.shape[1], scores.shape[0], 0)
    if panel.inputs is not None and panel.inputs.ndim >= 2:
        same = panel.inputs.ndim == panel.scores.ndim
        grey = (_plane(panel.inputs, axes) if same else panel.inputs).astype(float)
        grey = grey.reshape(-1, *grey.shape[-2:]).mean(0)
        low, high = grey.min(), grey.max()
        ax.imshow(grey, cmap="gray", vmin=low - 0.4 * (high - low), vmax=high, extent=extent)
    scale = _scale(scores, 0.995)
    colours = _COLOURS(0.5 + np.sign(scores) * (0.25 + 0.4 * np.abs(scale(scores) - 0.5)))
    colours[..., 3] = 0.85 * np.abs(2 * scale(scores) - 1) ** 0.8
    ax.imshow(colours, extent=extent)
    ax.set_axis_off()
    ax.get_figure().colorbar(ScalarMappable(scale, _COLOURS), ax=ax, shrink=0.7)  # type: ignore[union-attr]


def _heatmap(ax: Axes, panel: _Panel, axes: tuple[str, ...], columns: gw.Columns | None) -> None:
    scores = panel.scores.reshape(-1, panel.scores.shape[-1]).T
    if axes[-1] == "time":
        scores, axes = scores.T, axes[::-1]
    picture = ax.imshow(
        scores, cmap=_COLOURS, norm=_scale(scores), aspect="auto", interpolation="nearest"
    )
    ax.set(xlabel=" x ".join(axes[:-1]), ylabel=axes[-1])
    if len(scores) <= 30:
        ax.set_yticks(range(len(scores)), columns.names if columns else None)
    ax.get_figure().colorbar(picture, ax=ax)  # type: ignore[union-attr]


def _names(columns: gw.Columns | None, count: int) -> list[str]:
    if columns is not None and len(columns.names) == count:
        return list(columns.names)
    return [f"feature {i}" for i in range(count)]


def _bars(ax: Axes, panel: _Panel, columns: gw.Columns | None, top: int) -> None:
    scores = panel.scores.ravel()
    names = panel.tokens or _names(columns, len(scores))
    order = np.argsort(-np.abs(scores[: len(names)]), kind="stable")[:top][::-1]
    labels = [names[i] for i in order]
    if panel.inputs is not None and panel.inputs.shape == panel.scores.shape and not panel.tokens:
        for place, value in enumerate(panel.inputs.ravel()[order]):
            levels = columns.levels.get(labels[place]) if columns else None
            text = (
                "missing" if np.isnan(value) else levels[int(value)] if levels else f"{value:.4g}"
            )
            labels[place] += f" = {text}"
    ax.barh(
        range(len(order)), scores[order], color=_COLOURS(np.where(scores[order] > 0, 0.85, 0.15))
    )
    ax.set_yticks(range(len(order)), labels)
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set_xlabel("attribution")


def _summary(
    figure: Figure,
    scores: NDArray[Any],
    inputs: NDArray[Any] | None,
    columns: gw.Columns | None,
    top: int,
    style: str,
) -> None:
    """Draw the features that matter most over all rows: their mean size, or a dot for each row."""
    sizes = np.abs(scores).mean(0)
    order = np.argsort(-sizes, kind="stable")[:top][::-1]
    names = _names(columns, len(sizes))
    figure.set_size_inches(7, 1.1 + 0.32 * len(order))
    ax = figure.add_subplot()
    ax.set_yticks(range(len(order)), [names[i] for i in order])
    if style == "bars":
        ax.barh(range(len(order)), sizes[order], color="0.4")
        ax.set_xlabel(f"mean absolute attribution over {len(scores)} rows")
        return
    shown = slice(None, None, math.ceil(len(scores) / _MOST_DOTS))
    palette = mpl.colormaps["coolwarm"].with_extremes(bad="0.6")
    for place, feature in enumerate(order):
        dots = scores[shown, feature]
        shade = np.full(len(dots), np.nan)
        if inputs is not None and not (columns and names[feature] in columns.levels):
            values = inputs.reshape(len(scores), -1)[shown, feature].astype(float)
            if np.isfinite(values).any():
                shade = Normalize(*np.nanquantile(values, [0.05, 0.95]))(values).data
        ax.scatter(dots, place + _swarm(dots, scores), s=9, color=palette(shade), linewidths=0)
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set_xlabel(f"attribution to each row's target ({len(scores)} rows)")
    bar = figure.colorbar(ScalarMappable(None, palette), ax=ax, ticks=[0, 1], aspect=40)
    bar.set_ticklabels(["low", "high"])
    bar.set_label("feature value")


def _swarm(dots: NDArray[Any], scores: NDArray[Any]) -> NDArray[Any]:
    """Spread dots of nearly the same score to either side of their line."""
    bins = np.round(80 * dots / (np.ptp(scores) or 1))
    order = np.argsort(bins, kind="stable")
    rank = np.empty(len(dots))
    rank[order] = np.arange(len(dots)) - np.searchsorted(bins[order], bins[order])
    offsets: NDArray[Any] = np.ceil(rank / 2) * (-1.0) ** rank
    offsets *= 0.4 / max(float(np.abs(offsets).max()), 4)
    return offsets


def _texts(figure: Figure, panels: list[_Panel]) -> None:
    """Write each text on a grid of characters, with each token on the colour of its score."""
    ax, line = figure.add_axes((0, 0, 1, 1)), 0.7
    figure.set_layout_engine("none")
    for panel in panels:
        scale = _scale(panel.scores)
        ax.text(0, line, f"{panel.title}  (darkest: {scale.vmax:.3g})", color="0.35", va="center")
        column, line = 0.0, line + 1
        for token, score in zip(panel.tokens or (), panel.scores, strict=False):
            if not token:
                continue
            word = token.strip() or "␣"
            if column + len(word) > _LINE_CHARACTERS:
                column, line = 0, line + 1
            strength = float(scale(score))
            box = {"facecolor": _COLOURS(0.1 + 0.8 * strength), "linewidth": 0, "pad": 2}
            ink = "white" if abs(strength - 0.5) > 0.37 else "black"
            ax.text(
                column, line, word, family="monospace", size=10, va="center", color=ink, bbox=box
            )
            column += len(word) + 1
        line += 1.3
    figure.set_size_inches(8.6, 0.26 * line)
    ax.set(xlim=(-1, _LINE_CHARACTERS + 1), ylim=(line - 0.4, 0))
    ax.set_axis_off()
