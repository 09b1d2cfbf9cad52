"""Pictures of the results."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure

import glasswork as gw
from glasswork_cases.gallery import Case, cases_of, gallery, paint, spelled

if TYPE_CHECKING:
    from glasswork_cases.changes import Counterfactuals
    from glasswork_cases.critic import Summary
    from glasswork_cases.examples import Examples

_RED, _BLUE, _GREY = "#c2453a", "#3a76af", "0.45"
_MOST_ROWS, _MOST_ANSWERS, _MOST_CHANGES = 4, 4, 6


def _rows(result: gw.Explanation, count: int, row: int | None) -> list[tuple[int, str]]:
    """Give the positions and names of the rows to show."""
    if row is not None and not -count <= row < count:
        raise gw.SettingsError(f"row= counts the {count} explained rows from 0.")
    rows = range(min(count, _MOST_ROWS)) if row is None else [row % count]
    return [(i, f"row {i if result.ids is None else result.ids[i]}") for i in rows]


def _bars(ax: Any, names: Any, values: Any, label: str) -> None:
    ax.barh(range(len(values)), values, color=np.where(np.less(values, 0), _BLUE, _RED))
    ax.set_yticks(range(len(values)), [str(name)[:30] for name in names])
    ax.set_xlabel(label)
    ax.invert_yaxis()


def examples(
    result: "Examples", figure: Figure, row: int | None, corpus: Any, data: Any, top: int
) -> None:
    """Draw the members with the largest scores."""
    rows = _rows(result, len(result.scores), row)

    def largest(position: int) -> tuple[list[Any], list[int], list[float]]:
        ids = result.member_ids[position]
        order = result.scores[position, : len(ids)].abs().argsort(descending=True, stable=True)
        order = order[:top].sort().values
        members, scores = result.members[position, order], result.scores[position, order]
        return [ids[i] for i in order], members.tolist(), scores.tolist()

    if corpus is not None:
        position, name = rows[0]
        ids, members, scores = largest(position)
        shown = cases_of(corpus, "corpus", result.corpus_size, members, ids)
        shown = [c.titled(f"{result.measure} {s:.2g}") for c, s in zip(shown, scores, strict=True)]
        if data is not None:
            own = cases_of(data, "data", len(result.scores), [position], None)[0]
            shown.insert(0, Case(name, own.item, own.label))
        gallery(figure, shown)
        return
    across = min(len(rows), 2)
    down = -(-len(rows) // across)
    figure.set_size_inches(4 * across, (1 + 0.22 * min(top, result.scores.shape[1])) * down)
    for number, (position, name) in enumerate(rows):
        ax, (ids, _, scores) = figure.add_subplot(down, across, number + 1), largest(position)
        _bars(ax, ids, scores, result.measure)
        if (residual := result.diagnostics.get("residual")) is not None:
            name += f": residual {residual[position]:.2g}"
        ax.set(title=name, ylabel="corpus member")


def summary(result: "Summary", figure: Figure, data: Any) -> None:
    """Draw prototypes and criticisms."""
    frame, count = result.to_frame(), len(result.prototypes)
    if data is not None:
        frame = frame.groupby("role").head(12)
        shown = cases_of(
            data, "data", len(result.nearest), list(frame["position"]), list(frame.index)
        )
        gallery(
            figure, [case.titled(role) for case, role in zip(shown, frame["role"], strict=True)]
        )
        return
    figure.set_size_inches(9, 3.2)
    curve, shares, witnesses = figure.subplots(1, 3)
    curve.plot(range(1, count + 1), result.discrepancy, marker="o", markersize=3, color=_RED)
    curve.set(xlabel="prototypes", ylabel="maximum mean discrepancy", ylim=0)
    _bars(
        shares,
        frame.index[:count][:15],
        frame["share"].to_numpy()[:count][:15],
        "share of the rows",
    )
    _bars(witnesses, frame.index[count:][:15], result.witness[:15].numpy(), "witness")
    shares.set_title("prototypes")
    witnesses.set_title("criticisms")


def counterfactuals(result: "Counterfactuals", figure: Figure, row: int | None) -> None:
    """Draw a table's changes beside the output's, or an input beside its changed copy."""
    rows, count = _rows(result, len(result.valid), row), result.valid[0].numel()
    values = result.values.reshape(len(result.valid), count, *result.inputs.shape[1:])
    valid, after = (t.reshape(-1, count) for t in (result.valid, result.diagnostics["after"]))
    shown = range(count if row is not None else min(count, _MOST_ANSWERS))
    pairs = [(i, name, k) for i, name in rows for k in shown if valid[i, k] or not k]
    if result.inputs.ndim > 2:
        figure.set_size_inches(8, 2.8 * len(pairs := pairs[:_MOST_ROWS]))
        for (i, name, k), axes in zip(
            pairs, figure.subplots(len(pairs), 3, squeeze=False), strict=True
        ):
            old, new = result.inputs[i].numpy(), values[i, k].numpy()
            paint(axes[0], old)
            paint(axes[1], new, like=old)
            paint(axes[2], new - old, signed=True)
            axes[0].set_title(f"{name}\ntarget at {result.diagnostics['before'][i]:.2g}")
            axes[1].set_title(
                f"{result.goals[i][:40]}\ntarget at {after[i, k]:.2g}"
                if valid[i, k]
                else "none found"
            )
            axes[2].set_title("change")
        return
    ax, line, labels = figure.add_subplot(), 0.0, {}
    for i, name, k in pairs:
        if not k:
            ax.text(
                0,
                line,
                f" {name}. Goal: {result.goals[i]}",
                transform=ax.get_yaxis_transform(),
                color=_GREY,
                va="center",
            )
            line += 1
        changes = result.take([i]).changes()
        changes = changes[changes.index.get_level_values(-1) == k] if count > 1 else changes
        texts = [
            f"{f}: {spelled(a)} → {spelled(b)}" for f, a, b in changes.to_numpy()[:_MOST_CHANGES]
        ]
        texts += [f"and {len(changes) - len(texts)} more"] * (len(changes) > len(texts))
        texts = texts or ["no change is needed" if valid[i, k] else "none found"]
        middle, line = line + (len(texts) - 1) / 2, line + len(texts) + 0.5
        labels[middle], ends = "\n".join(texts), [result.diagnostics["before"][i], after[i, k]]
        ax.plot(ends, [middle] * 2, color="0.75", zorder=0)
        ax.scatter(ends, [middle] * 2, color=[_GREY, _RED if valid[i, k] else _GREY])
    figure.set_size_inches(8, 0.8 + 0.19 * line)
    ax.set_yticks(list(labels), list(labels.values()))
    ax.set(
        ylim=(line - 0.5, -0.7),
        xlabel="the target's probability or value, before (grey) and after (red)",
    )
