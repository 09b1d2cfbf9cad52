"""Statistics of a result's numbers, gathered a shard at a time."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from glasswork._results import Explanation
from glasswork._saveable import saveable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@saveable("glasswork.summary")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Summary(Explanation):
    """Statistics over all rows of a row-wise result. Its `diagnostics` cover all rows too.

    Attributes:
        table: The `count`, `mean`, `mean_abs`, `std`, `min` and `max` of each of the result's
            measures, such as a feature, pixel or token. Missing values are left out.
    """

    table: "pd.DataFrame"

    def to_frame(self) -> "pd.DataFrame":
        """Return the table, with the largest mean magnitude first."""
        return self.table.sort_values("mean_abs", ascending=False, kind="stable")

    def draw(self, figure: "Figure", top: int = 15) -> None:
        """Draw the mean magnitudes: as a map for images, and otherwise the `top` largest."""
        axes, size = figure.subplots(), self.table["mean_abs"]
        if {"height", "width"} <= set(size.index.names):
            picture = size.groupby(level=["height", "width"]).sum().unstack()
            figure.colorbar(axes.imshow(picture, cmap="magma"), label="mean magnitude")
            figure.set_size_inches(5, 4)
            return
        shown = size.nlargest(top)[::-1]
        names = [", ".join(map(str, k)) if isinstance(k, tuple) else str(k) for k in shown.index]
        axes.barh(range(len(shown)), shown, tick_label=names)
        axes.set_xlabel("mean magnitude")
        figure.set_size_inches(6, 1 + 0.25 * len(shown))


@attrs.define
class _Moments:
    """Running statistics of labelled numbers. Means and spreads merge as in Chan et al. (1979)."""

    labels: "pd.Index[Any] | None" = None
    sums: NDArray[np.float64] = attrs.Factory(lambda: np.empty((6, 0)))

    def add(self, measures: "pd.DataFrame | pd.Series[float]") -> None:
        labels, new = _moments(measures)
        known = labels[:0] if self.labels is None else self.labels
        if not known.equals(labels):
            known = known.append(labels.difference(known, sort=False))
        empty = np.array([[0.0], [0], [0], [0], [np.nan], [np.nan]])
        self.sums = np.hstack([self.sums, empty.repeat(len(known) - self.sums.shape[1], 1)])
        self.labels, at = known, slice(None) if known.equals(labels) else known.get_indexer(labels)
        old = self.sums[:, at]
        count, shift = old[0] + new[0], new[1:3] - old[1:3]
        share = new[0] / np.maximum(count, 1)
        squares = old[3] + new[3] + shift[0] ** 2 * old[0] * share
        extremes = np.fmin(old[4], new[4]), np.fmax(old[5], new[5])
        self.sums[:, at] = np.vstack([count, old[1:3] + shift * share, squares, *extremes])

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        count, mean, size, squares, low, high = self.sums
        spread = np.sqrt(squares / np.where(count > 1, count - 1, np.nan))
        mean, size = np.where(count > 0, [mean, size], np.nan)
        columns = {"mean": mean, "mean_abs": size, "std": spread, "min": low, "max": high}
        return pd.DataFrame({"count": count.astype(int), **columns}, self.labels)


def _moments(measures: "pd.DataFrame | pd.Series[float]") -> tuple["pd.Index[Any]", NDArray[Any]]:
    """Give each label's count, mean, mean magnitude, sum of squared deviations, least and most."""
    values: Any = measures.astype(float)
    sizes = values.abs()
    if values.ndim == 1:
        levels = list(range(values.index.nlevels))
        values, sizes = (v.groupby(level=levels, sort=False) for v in (values, sizes))
    count = values.count()
    sums = np.nan_to_num([count, values.mean(), sizes.mean(), values.var(ddof=0) * count])
    return count.index, np.vstack([sums, values.min(), values.max()])


def summarise(parts: Iterable[Explanation]) -> Summary:
    """Summarise consecutive parts of a result, holding one at a time."""
    import pandas as pd

    measures, checks = _Moments(), _Moments()
    notes: dict[str, Any] = {}
    for part in parts:
        measures.add(part.measures())
        for name, entry in part.diagnostics.items():
            if isinstance(entry, Tensor):
                checks.add(pd.DataFrame({name: entry.double().flatten().cpu().numpy()}))
            elif isinstance(entry, str | int | float):
                notes.setdefault(name, entry)
    for check, line in checks.table().iterrows():
        notes |= {f"{check}_{key}": float(line[key]) for key in ("mean", "min", "max")}
    return Summary(
        table=measures.table(), dims=("measure",), diagnostics=notes, provenance=part.provenance
    )
