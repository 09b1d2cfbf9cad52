"""Cases themselves, side by side: as pictures, curves, texts or the columns of a table."""

import textwrap
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

import glasswork as gw

_ACROSS, _MOST_FEATURES = 8, 30


@attrs.frozen(eq=False)
class Case:
    """One input as the user gave it, with its title and its `y`."""

    title: str
    item: Any
    label: Any

    def titled(self, more: str) -> "Case":
        """Add a line to the title."""
        return attrs.evolve(self, title=f"{self.title}\n{more}")

    @property
    def caption(self) -> str:
        """The title, and the label if it is one value."""
        single = self.label is not None and np.ndim(self.label) == 0
        return f"{self.title}\ny = {spelled(self.label)}" if single else self.title


def spelled(value: Any) -> str:
    """Write a cell briefly."""
    value = value.item() if hasattr(value, "item") else value
    return f"{value:.5g}" if isinstance(value, float) else str(value)[:24]


def _first(rows: Any) -> Any:
    if isinstance(rows, Mapping | tuple):
        return _first(next(iter(rows.values() if isinstance(rows, Mapping) else rows)))
    first = getattr(rows, "iloc", rows)[0]
    return first.detach().cpu().double().numpy() if isinstance(first, Tensor) else first


def cases_of(
    given: Any, name: str, size: int, positions: list[int], ids: list[Any] | None
) -> list[Case]:
    """Read some rows, after checking that these are the data that the result came from."""
    data = gw.Data.of(given)
    if len(data) != size:
        raise gw.DataError(f"{name}= has {len(data)} rows, but the result was made from {size}.")
    rows = [next(data.take([position]).batches(1)) for position in positions]
    found = [row.get("ids").tolist()[0] for row in rows]
    if ids is not None and found != ids:
        raise gw.DataError(
            f"{name}= has other ids, or another order, than the result was made from."
        )
    return [
        Case(spelled(own), _first(row.x), _first(row.y) if row.has("y") else None)
        for own, row in zip(found, rows, strict=True)
    ]


def _picture(array: NDArray[Any]) -> NDArray[Any]:
    """Give (height, width) or (height, width, 3), through the middle of any other axis."""
    while array.ndim > 3:
        array = array[:, array.shape[1] // 2]
    if array.ndim == 3 and not (array.shape[-1] in (1, 3, 4) and len(array) > 4):
        array = np.moveaxis(array, 0, -1)
    if array.ndim == 3:
        return array[..., :3] if array.shape[-1] in (3, 4) else array.mean(-1)
    return array


def paint(ax: Axes, item: Any, like: Any = None, signed: bool = False) -> None:
    """Draw an image, or a long and narrow array as curves. `like` sets an image's grey scale."""
    array = _picture(np.asarray(item.convert("RGB") if hasattr(item, "convert") else item, float))
    if array.ndim < 2 or (array.ndim == 2 and min(array.shape) <= min(6, max(array.shape) / 2)):
        ax.plot(array if len(array) == max(array.shape) else array.T, linewidth=1)
        return
    if signed:
        array = array.sum(-1) if array.ndim == 3 else array
        limit = np.quantile(np.abs(array[array != 0]), 0.8) if array.any() else 1
        ax.imshow(array, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
    else:
        low, high = np.nanmin(scaled := array if like is None else like), np.nanmax(scaled)
        ax.imshow(((array - low) / (high - low or 1)).clip(0, 1), cmap="gray", vmin=0, vmax=1)
    ax.set(xticks=[], yticks=[])


def gallery(figure: Figure, cases: list[Case]) -> None:
    """Draw the cases in the form that suits them."""
    first = cases[0].item if cases else ""
    if isinstance(first[0] if isinstance(first, tuple | list) else first, str):
        entries = [
            "\n".join(
                [case.caption.replace("\n", ", "), *textwrap.wrap(str(case.item), 90, max_lines=4)]
            )
            for case in cases
        ]
        text = "\n\n".join(entries) or "no members"
        figure.set_size_inches(7, 0.4 + 0.16 * text.count("\n"))
        ax = figure.add_subplot()
        ax.text(0, 1, text, va="top")
    elif hasattr(first, "iloc") or (np.ndim(first) == 1 and len(first) <= _MOST_FEATURES):
        names = list(getattr(first, "keys", lambda: range(len(first)))())[:_MOST_FEATURES]
        columns = [[spelled(case.item[name]) for name in names] for case in cases]
        figure.set_size_inches(1.6 + 1.35 * len(cases), 0.7 + 0.22 * len(names))
        ax = figure.add_subplot()
        for place, (case, column) in enumerate(zip(cases, columns, strict=True)):
            ax.text(place, -0.7, case.caption, ha="center", va="bottom", weight="bold", size=8)
            for line, text in enumerate(column):
                ax.text(place, line, text, ha="center", va="center", size=8)
        for line in range(0, len(names), 2):
            ax.axhspan(line - 0.5, line + 0.5, color="0.94", linewidth=0)
        ax.set(
            xlim=(-0.5, len(cases) - 0.5), ylim=(len(names) - 0.5, -0.5), xticks=[], frame_on=False
        )
        ax.set_yticks(range(len(names)), map(spelled, names))
        return
    else:
        across = min(len(cases), _ACROSS)
        down = -(-len(cases) // across)
        figure.set_size_inches(1.35 * across, 2.0 * down)
        for number, case in enumerate(cases):
            paint(ax := figure.add_subplot(down, across, number + 1), case.item)
            ax.set_title(case.caption, size=8)
        return
    ax.set_axis_off()
