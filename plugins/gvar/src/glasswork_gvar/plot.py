"""The pictures."""

from collections.abc import Sequence

import matplotlib as mpl
import networkx as nx
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

import glasswork as gw
from glasswork import kit
from glasswork_gvar.results import Coefficients, GrangerGraph, SearchReport

_RAISES, _LOWERS, _MIXED, _GREY = "#d55e00", "#0072b2", "#7b5aa6", "#999999"
_ONE_SIGN = 0.8
_LONGEST_NAME = 24
_MOST_ARROWS, _MOST_LABELS, _MOST_TRACES = 400, 60, 12


def _colour(sign: int, consistency: float) -> str:
    return _MIXED if consistency < _ONE_SIGN else _RAISES if sign > 0 else _LOWERS


def graph(figure: Figure, result: GrangerGraph) -> None:
    """Draw the variables on a circle, with linked ones side by side."""
    count, edges = len(result.names), result.to_frame()
    side = float(np.clip(3.5 + count / 9, 4.5, 10))
    figure.set_size_inches(side, side + 0.4)
    axes = figure.subplots()
    parts = nx.community.louvain_communities(result.graph.to_undirected(), seed=0)
    order = [name for part in parts for name in result.names if name in part]
    angles = np.pi / 2 - 2 * np.pi * np.arange(count) / count
    place = dict(zip(order, zip(np.cos(angles), np.sin(angles), strict=True), strict=True))
    dotted = [(place[one], place[other]) for one, other in result.instantaneous.edges]
    axes.add_collection(LineCollection(dotted, colors=_GREY, linestyles=":", linewidths=1))
    size = float(np.clip(200 / count, 2, 8))
    for edge in edges.head(_MOST_ARROWS).iloc[::-1].to_dict("records"):
        arrow = FancyArrowPatch(
            place[edge["cause"]],
            place[edge["effect"]],
            arrowstyle="-|>",
            connectionstyle="arc3,rad=0.25",
            mutation_scale=1.4 * size,
            shrinkA=size * 0.7,
            shrinkB=size * 0.7,
            linewidth=0.5 + size / 4 * edge["strength"] / edges.strength.max(),
            color=_colour(edge["sign"], edge["consistency"]),
        )
        axes.add_artist(arrow)
    axes.scatter(np.cos(angles), np.sin(angles), size**2, "#333333", zorder=3)
    for name, (x, y) in place.items() if count <= 4 * _MOST_LABELS else ():
        turn = np.degrees(np.arctan(y / (x or 1e-9))) if count > 24 else 0
        beside = abs(x) > 0.1 or count > 24
        axes.text(
            1.1 * x,
            1.1 * y,
            kit.shorten(name, _LONGEST_NAME),
            ha=("left" if x >= 0 else "right") if beside else "center",
            va="center",
            rotation=turn,
            rotation_mode="anchor",
            fontsize=9 if count <= _MOST_LABELS else 5,
        )
    used = set(map(_colour, edges.sign, edges.consistency))
    meanings = {_RAISES: "raises", _LOWERS: "lowers", _MIXED: "sign varies"}
    keys = [Line2D([], [], color=c, label=label) for c, label in meanings.items() if c in used]
    keys += [Line2D([], [], color=_GREY, linestyle=":", label="same step")] * bool(dotted)
    if keys:
        figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
    shown = f", the strongest {_MOST_ARROWS} drawn" * (len(edges) > _MOST_ARROWS)
    title = f"Granger-causal edges: {len(edges) or 'none'}{shown}"
    axes.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect=1, title=title)
    axes.set_axis_off()


def strength(figure: Figure, result: GrangerGraph) -> None:
    """Draw the strength of every pair, and mark the edges with their signs."""
    count = len(result.names)
    side = float(np.clip(2.8 + count / 8, 4, 10))
    figure.set_size_inches(side + 0.9, side)
    axes = figure.subplots()
    values = np.ma.masked_array(result.strength, np.eye(count, dtype=bool))
    top = float(values.filled(0).max()) or 1
    colours = mpl.colormaps["Purples"].with_extremes(bad="#dddddd")
    image = axes.imshow(values, cmap=colours, vmin=0, vmax=top, interpolation="nearest")
    figure.colorbar(image, label="strength", shrink=0.7)
    if count <= _MOST_LABELS:
        signs = result.signs
        for sign, marker in ((1, "+"), (-1, "_")):
            causes, effects = np.nonzero(signs == sign)
            dark = result.strength[causes, effects] > 0.55 * top
            axes.scatter(effects, causes, 20, np.where(dark, "white", "black"), marker=marker)
    ticks = range(0, count, -(-count // _MOST_LABELS))
    labels = [kit.shorten(result.names[tick], _LONGEST_NAME) for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=90)
    axes.set_yticks(ticks, labels)
    axes.set(xlabel="effect", ylabel="cause", title="Strength, with the sign of each edge")


def stability(figure: Figure, result: GrangerGraph) -> None:
    """Draw how stability falls as weaker pairs are let in."""
    figure.set_size_inches(5.5, 3.2)
    axes = figure.subplots()
    pairs = ~np.eye(len(result.names), dtype=bool)
    edges = result.adjacency[pairs]
    if result.agreement is not None:
        axes.plot(*result.agreement, color=_LOWERS)
        axes.axvline(edges.sum() / max(len(edges), 1), color=_RAISES, label="threshold")
        axes.set(xlabel="share of pairs kept", ylabel="agreement when reversed")
    else:
        order = np.argsort(-result.strength[pairs], kind="stable")
        ranks, values = np.arange(1, len(order) + 1), result.stability[pairs][order]
        axes.plot(ranks, values.cumsum() / ranks, color=_LOWERS, label="mean so far")
        for mask, colour, label in ((~edges, _GREY, "no edge"), (edges, _RAISES, "edge")):
            axes.scatter(ranks[mask[order]], values[mask[order]], 8, colour, label=label)
        axes.set(xlabel="pairs, strongest first", ylabel="share of halves showing it")
    axes.set(ylim=(-0.03, 1.03), title="Stability")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)


def traces(figure: Figure, result: Coefficients, edges: Sequence[tuple[str, str]] | None) -> None:
    """Draw each pair's coefficient over time, at the lag where it is largest."""
    sizes = np.stack([np.abs(part).mean(0) for part in np.moveaxis(result.values, 2, 0)], 1)
    if edges is None:
        ranked = np.argsort(-sizes.max(0), axis=None, kind="stable")
        named = [
            divmod(int(flat), len(result.effects)) for flat in ranked[: len(result.causes) + 6]
        ]
        every = [(result.causes[cause], result.effects[effect]) for cause, effect in named]
        edges = [(cause, effect) for cause, effect in every if cause != effect][:6] or every
    edges = list(edges)
    if any(isinstance(edge, str) or len(edge) != 2 for edge in edges):
        raise gw.SettingsError(f"edges must be a list of (cause, effect) pairs, not {edges!r:.60}.")
    figure.set_size_inches(7.5, 3.2)
    axes = figure.subplots()
    several = result.runs is not None or result.ids is None
    times = np.arange(len(result.values)) if several else np.asarray(result.ids)
    lines, labels = [], []
    for cause, effect in edges:
        for name, names in ((cause, result.causes), (effect, result.effects)):
            if name not in names:
                raise gw.SettingsError(gw.unknown("variable", name, names))
        row, column = result.causes.index(cause), result.effects.index(effect)
        lag = int(sizes[:, row, column].argmax())
        lines += axes.plot(times, result.values[:, lag, row, column], linewidth=0.9)
        ends = " → ".join(kit.shorten(name, _LONGEST_NAME) for name in (cause, effect))
        labels.append(f"{ends}, lag {lag + 1}")
    axes.axhline(0, color=_GREY, linewidth=0.6)
    along = "steps, one run after another" if several else "time"
    axes.set(xlabel=along, ylabel="coefficient", title="Generalised coefficients")
    if 0 < len(edges) <= _MOST_TRACES:
        figure.legend(lines, labels, loc="outside right center", frameon=False)


def search(figure: Figure, report: SearchReport) -> None:
    """Draw the held-out error of each candidate."""
    rows = report.trials.to_dict("records")
    figure.set_size_inches(6, 1.2 + 0.25 * len(rows))
    axes = figure.subplots()
    form = "lags {lags}, sparsity {sparsity:g}, smoothness {smoothness:g}"
    labels = [form.format_map({str(key): cell for key, cell in row.items()}) for row in rows]
    final = form.format(lags=report.lags, sparsity=report.sparsity, smoothness=report.smoothness)
    colours = [_RAISES if label == final else _GREY for label in labels]
    axes.scatter([row["held_out_error"] for row in rows], range(len(rows)), color=colours)
    axes.set_yticks(range(len(rows)), labels)
    axes.invert_yaxis()
    axes.set(xlabel="held-out error, in standard deviations", title=f"Fitted with {final}")
