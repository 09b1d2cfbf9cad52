"""The columns of a table, and the numbers that stand for its cells."""

import sys
from collections import Counter
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeGuard

import attrs
import numpy as np
import torch
from torch import Tensor

from glasswork._errors import DataError, listing, unknown
from glasswork._rows import plain
from glasswork._saveable import saveable

if TYPE_CHECKING:
    import pandas as pd


def is_frame(value: object) -> "TypeGuard[pd.DataFrame]":
    """Tell a data frame from anything else without importing pandas."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


@saveable("glasswork.columns")
@attrs.frozen
class Columns:
    """Column names, with the levels of the categorical ones.

    A model sees a table as an (N, columns) matrix in the original units. A categorical cell is the
    position of its level, and a missing cell is NaN.
    """

    names: tuple[str, ...]
    levels: dict[str, tuple[Any, ...]] = attrs.Factory(dict)

    @classmethod
    def of(cls, frame: "pd.DataFrame") -> Self:
        """Read the names and levels from a data frame."""
        import pandas as pd

        names = tuple(map(str, frame.columns))
        if twice := [name for name, times in Counter(names).items() if times > 1]:
            raise DataError(f"Column names must differ, but these repeat: {listing(twice)}.")
        levels = {}
        for position, (name, dtype) in enumerate(zip(names, frame.dtypes, strict=True)):
            if dtype.kind in "mMc":
                raise DataError(f"Column {name!r} is {dtype}. Convert it to numbers or drop it.")
            if dtype.kind not in "biuf":
                column = frame.iloc[:, position].dropna().infer_objects()
                if column.dtype.kind not in "biuf":
                    ordered = isinstance(dtype, pd.CategoricalDtype)
                    found = column.drop_duplicates()
                    found = found.sort_values(key=None if ordered else lambda c: c.astype(str))
                    levels[name] = tuple(found.tolist())
        return cls(names, levels)

    def encode(self, frame: "pd.DataFrame") -> Tensor:
        """Turn a data frame into the (N, columns) matrix. Columns are matched by name."""
        present = list(map(str, frame.columns))
        if present != list(self.names):
            frame = frame.set_axis(present, axis=1)
            for name in self.names:
                if present.count(name) != 1:
                    hint = "It repeats." if name in present else unknown("column", name, present)
                    raise DataError(f"The model needs the column {name!r}, once. {hint}")
            frame = frame[list(self.names)]
        if not self.levels and all(dtype.kind in "biuf" for dtype in frame.dtypes):
            return torch.from_numpy(np.array(frame.to_numpy(float, na_value=np.nan), order="C"))
        named = zip(self.names, frame.items(), strict=True)
        cells = np.array([self._numbers(name, column) for name, (_, column) in named])
        return torch.from_numpy(cells.T.copy())

    def _numbers(self, name: str, column: "pd.Series[Any]") -> Any:
        import pandas as pd

        if name not in self.levels and column.dtype.kind in "biuf":
            return column.to_numpy(float, na_value=np.nan)
        own, distinct = column.array.factorize()
        if levels := self.levels.get(name):
            numbers = _positions(list(distinct), levels)
        else:
            parsed = pd.to_numeric(pd.Series(distinct, dtype=object), errors="coerce")
            numbers = parsed.to_numpy(float, na_value=np.nan)
        if unread := [i for i in np.flatnonzero(np.isnan(numbers)) if plain(distinct[i]) != ""]:
            self._unread(name, column[np.isin(own, unread)], len(column))
        return np.append(numbers, np.nan)[own]

    def _unread(self, name: str, cells: "pd.Series[Any]", rows: int) -> None:
        """Refuse the cells of a column that are no level or number, or return to make them gaps."""
        advice = "For categories, give gw.wrap the training rows as reference=."
        if self.levels.get(name):
            advice = "If the model can take it, give gw.wrap a reference= that holds it too."
        self._refuse(name, cells, advice)

    def _refuse(self, name: str, cells: "pd.Series[Any]", advice: str) -> NoReturn:
        row, cell = next(iter(cells.items()))
        known = listing(map(repr, self.levels.get(name, ()))) or "numbers"
        raise DataError(
            f"Column {name!r} holds {cell!r} in row {row}; the model knows only {known} there. "
            + advice
        )

    def decode(self, matrix: Tensor) -> "pd.DataFrame":
        """Turn the (N, columns) matrix back into a data frame."""
        import pandas as pd

        frame = pd.DataFrame(matrix.detach().cpu().double().numpy(), columns=list(self.names))
        for name, levels in self.levels.items():
            frame[name] = frame[name].round().map(dict(enumerate(levels)))
        return frame

    def typical(self, matrix: Tensor) -> Tensor:
        """Give one row with each column's median, or its commonest level."""
        row = matrix.nanmedian(0).values
        for position in map(self.names.index, self.levels):
            if len(known := matrix[~matrix[:, position].isnan(), position]):
                row[position] = known.mode().values
        return row


def _positions(cells: list[Any], levels: tuple[Any, ...]) -> Any:
    """Find each cell among the levels, if need be without its case and padding, or give NaN."""
    exact = {level: position for position, level in enumerate(levels)}
    times = Counter(map(plain, levels))
    loose = {
        plain(level): position for level, position in exact.items() if times[plain(level)] == 1
    }
    return np.array([exact.get(cell, loose.get(plain(cell), np.nan)) for cell in cells], float)
