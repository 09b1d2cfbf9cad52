"""The columns of a table, and the numbers that stand for its cells."""

import sys
from collections import Counter
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import attrs
import numpy as np
import torch
from torch import Tensor

from glasswork._errors import DataError, listing, unknown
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
        import pandas as pd

        present = list(map(str, frame.columns))
        if present != list(self.names):
            frame = frame.set_axis(present, axis=1)
            for name in self.names:
                if present.count(name) != 1:
                    hint = "It repeats." if name in present else unknown("column", name, present)
                    raise DataError(f"The model needs the column {name!r}, once. {hint}")
            frame = frame[list(self.names)]
        text = [i for i, dtype in enumerate(frame.dtypes) if dtype.kind not in "biuf"]
        if text or self.levels:
            frame = frame.copy(deep=False)
        for position in {*text, *map(self.names.index, self.levels)}:
            name, column = self.names[position], frame.iloc[:, position]
            if name in self.levels:
                own, distinct = column.factorize()
                known = pd.Index(self.levels[name], dtype=object).get_indexer(pd.Index(distinct))
                codes = np.append(known, -1)[own]
                numbers, wanted = np.where(codes < 0, np.nan, codes), listing(self.levels[name])
            else:
                parsed = pd.to_numeric(column.astype(object), errors="coerce")
                numbers, wanted = parsed.to_numpy(float, na_value=np.nan), "numbers"
            wrong = column[np.isnan(numbers) & column.notna().to_numpy()]
            if len(wrong):
                raise DataError(
                    f"Column {name!r} holds {wrong.iloc[0]!r} in row {wrong.index[0]}; "
                    f"the model knows only {wanted} there."
                )
            frame.isetitem(position, numbers)
        return torch.from_numpy(np.array(frame.to_numpy(float, na_value=np.nan), order="C"))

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
            column = matrix[:, position]
            row[position] = column[~column.isnan()].mode().values
        return row
