"""The result of a search for counterfactuals."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@gw.saveable("cases.counterfactuals")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Counterfactuals(gw.Explanation):
    """Changed copies of the rows. With `count=`, an axis for them follows the rows.

    Attributes:
        values: Shaped like the input. Where none was found, the row as it is.
        inputs: The rows as they are.
        valid: Whether the model's output for `values` meets the goal.
        distance: From the row, in scales for numbers and 1 for a category. NaN where not valid.
        goals: Each row's goal, in words.
        columns: The names and levels of a table's columns.
    """

    values: Tensor
    inputs: Tensor
    valid: Tensor
    distance: Tensor
    goals: list[str]
    columns: gw.Columns | None = None

    def _index(self, lines: Any) -> "pd.Index[Any]":
        """Name the answers with these flat numbers."""
        import pandas as pd

        rows, numbers = np.divmod(lines, self.valid[0].numel())
        ids = rows if self.ids is None else self.ids[rows]
        if self.valid.ndim == 1:
            return pd.Index(ids, name="row", tupleize_cols=False)
        return pd.MultiIndex.from_arrays([ids, numbers], names=["row", "counterfactual"])

    def _table(self, rows: Tensor) -> "pd.DataFrame":
        """Decode rows, with each number in its shortest spelling, so that 36.6 stays 36.6."""
        columns = self.columns or gw.Columns(tuple(map(str, range(rows.shape[1]))))
        return columns.decode(torch.from_numpy(rows.numpy().astype(str).astype(float)))

    def measures(self) -> "pd.DataFrame":
        """Return whether each answer is valid, and its distance."""
        import pandas as pd

        found = {"valid": self.valid.flatten().numpy(), "distance": self.distance.flatten().numpy()}
        return pd.DataFrame(found, self._index(np.arange(self.valid.numel())))

    def to_frame(self) -> "pd.DataFrame":
        """Return a line for each answer: `valid`, `distance` and, for a table, the new row."""
        import pandas as pd

        frame = self.measures()
        if self.inputs.ndim > 2:
            return frame
        table = self._table(self.values.flatten(0, -2))
        frame.columns = pd.Index(
            [f"{name} (counterfactual)" if name in table else name for name in frame]
        )
        return pd.concat([frame, table.set_axis(frame.index)], axis=1)

    def changes(self) -> "pd.DataFrame":
        """Return a line for each changed cell of a table, with its old and new value."""
        import pandas as pd

        if self.inputs.ndim > 2:
            raise gw.DataError("changes() lists a table's cells. Use values - inputs, or plot().")
        new = self.values.flatten(0, -2)
        old = self.inputs.repeat_interleave(self.valid[0].numel(), 0)
        lines, cells = ((new != old) & ~old.isnan()).nonzero().numpy().T
        before, after = self._table(old), self._table(new)
        found = {
            "feature": before.columns[cells],
            "from": before.to_numpy(object)[lines, cells],
            "to": after.to_numpy(object)[lines, cells],
        }
        return pd.DataFrame(found, self._index(lines))

    def draw(self, figure: "Figure", row: int | None = None) -> None:
        """Draw the changes of the first few rows, or of the one at position `row`."""
        from glasswork_cases.plot import counterfactuals

        counterfactuals(self, figure, row)

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield how many were found, the picture, and a table's changes."""
        found = self.valid.reshape(len(self.valid), -1).any(1)
        yield f"A counterfactual was found for {int(found.sum())} of {len(found)} rows."
        yield self.draw
        yield self.changes() if self.inputs.ndim == 2 else self.to_frame()
