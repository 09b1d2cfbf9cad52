"""A table whose columns are read as numbers, dates or labels when they are asked for."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

import attrs
import numpy as np
import pandas as pd
import pyarrow as pa

import glasswork as gw
from glasswork_workbench import columns, grids
from glasswork_workbench.cells import MISSING, NO_NUMBER, key, tidy
from glasswork_workbench.settings import Column
from glasswork_workbench.terminal import say

CSV, PARQUET = (".csv", ".tsv", ".tab"), (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

Kind = Literal["any", "number", "unused"]

_TOTAL = re.compile(r"(grand )?totals?|sum|summe|gesamt|somme|mean|average|median")


@attrs.frozen(kw_only=True)
class Format:
    """What to say about a table's file where it cannot be told from the file."""

    sheet: str | None = gw.setting(None, "The sheet of a workbook that has several.")
    header_row: int | None = gw.setting(None, "The row with the column names, or 0 for none.")
    encoding: str | None = gw.setting(None, "The encoding of text, such as cp1252.")
    decimal: Literal["point", "comma"] | None = gw.setting(None, "The decimal mark.")
    dates: Literal["day-first", "month-first"] | None = gw.setting(None, "How to read 01/02/2024.")
    categorical: tuple[Column, ...] = gw.setting(
        (), "Columns to take as labels, exactly as written."
    )


def suffix_of(path: Path) -> str:
    """Give the suffix that tells the format."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(path: Path, form: Format) -> "Table":
    """Read a workbook, a Parquet file or separated text."""
    if suffix_of(path) in WORKBOOKS:
        grid = grids.read_workbook(path, form.sheet, form.header_row)
    elif suffix_of(path) in PARQUET:
        grid = _read_parquet(path)
    else:
        grid = grids.read_csv(path, grids.read_utf8(path, form.encoding), form.header_row)
    return Table(path, grid, form)


def _read_parquet(path: Path) -> grids.Grid:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            grids.require_size(path, file.metadata.num_rows, file.metadata.num_columns)
            frame = file.read().to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise gw.DataError(f"Cannot read the Parquet file {path}: {error}") from error
    labelled = any(frame.index.names) or frame.index.dtype.kind not in "iu"
    frame = frame.reset_index(drop=not labelled, allow_duplicates=True)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O" and not isinstance(dtype, pd.CategoricalDtype):
            frame.isetitem(position, frame.iloc[:, position].astype(grids.TEXT).fillna(""))
    names = [tidy(str(name)) for name in frame.columns]
    return grids.Grid(names, frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), ".")


def _blank(cells: "pd.Series[Any]") -> Any:
    return (cells.str.strip() == "" if cells.dtype == grids.TEXT else cells.isna()).to_numpy(bool)


class Table:
    """The columns of a file, without its empty rows. Only a column that is read can be refused.

    Attributes:
        names: The columns' names. One that has none is called `column 1` and so on.
    """

    def __init__(self, path: Path, grid: grids.Grid, form: Format) -> None:
        self.path, self.form, self._usual_mark = path, form, grid.mark
        cells, empty = grid.cells, np.arange(len(grid.cells))
        for _, column in cells.items():
            if not len(empty := empty[_blank(column.iloc[empty])]):
                break
        cells = cells.drop(index=cells.index[empty]) if len(empty) else cells
        if not len(cells):
            raise gw.DataError(f"{path} has no rows of data.")
        self.rows = cells.index
        self._cells: dict[str, pd.Series[Any]] = {}
        self._keys: dict[str, list[str]] = {}
        for position, (name, (_, column)) in enumerate(zip(grid.names, cells.items(), strict=True)):
            if name or not _blank(column).all():
                name = name or f"column {position + 1}"
                self._keys.setdefault(key(name), []).append(name)
                self._cells[name] = column.reset_index(drop=True).rename(name)
        self.names = list(self._cells)
        self._exact = self.select(form.categorical, required=False)
        self._require_no_total()

    def __len__(self) -> int:
        return len(self.rows)

    def has(self, name: str) -> bool:
        """Tell whether there is such a column, in any letter case."""
        return key(name) in self._keys

    def find(self, name: str) -> str:
        """Give the file's spelling of a column's name."""
        if not self.has(name):
            raise gw.DataError(f"{self.path}: {gw.unknown('column', name, self.names)}")
        alike = self._keys[key(name)]
        if len(found := [own for own in alike if own == name] or alike) > 1:
            raise gw.DataError(f"{self.path} has several columns called {name!r}. Rename them.")
        return found[0]

    def select(self, patterns: Iterable[str], *, required: bool = True) -> list[str]:
        """Give the columns with these names, in which `*` stands for any text."""
        found: list[str] = []
        for pattern in patterns:
            glob = key(pattern).replace("[", "[[]")
            matches = [name for name in self.names if fnmatch.fnmatchcase(key(name), glob)]
            if matches and not self.has(pattern):
                found += matches
            elif required or matches:
                found.append(self.find(pattern))
        return list(dict.fromkeys(found))

    def written(self, name: str) -> "pd.Series[Any]":
        """Give a column as it is written, without padding."""
        cells = self._cells[self.find(name)]
        if cells.dtype.kind == "f":
            cells = cells.astype(grids.TEXT).str.removesuffix(".0")
        return cells.astype(grids.TEXT).fillna("").str.strip()

    def labels(self, name: str, known: Sequence[Any] = ()) -> "pd.Series[Any]":
        """Give a column as labels, each in its `known` spelling or else its commonest."""
        exact = (name := self.find(name)) in self._exact
        codes, distinct = pd.factorize(self.written(name))
        texts = [tidy(text) for text in distinct.tolist()]
        keys, own = list(map(key, texts)), {str(level): level for level in known}
        commonest_first = np.argsort(-np.bincount(codes), kind="stable")
        spellings = {keys[i]: texts[i] for i in commonest_first[::-1]}
        spellings |= {key(text): level for text, level in own.items()}
        labels = [
            own.get(text, None if cell in MISSING else text if exact else spellings[cell])
            for text, cell in zip(texts, keys, strict=True)
        ]
        if merged := [(a, b) for a, b in zip(texts, labels, strict=True) if b and a != str(b)]:
            pairs = gw.listing((f"{a!r} as {b!r}" for a, b in merged), 3)
            say(f"In {name!r}, read {pairs}. To keep them apart, give it as --categorical.")
        return pd.Series(np.array(labels, object)[codes], name=name)

    def column(self, name: str, kind: Kind = "any") -> "pd.Series[Any]":
        """Give a column as numbers, dates or labels, whichever it holds.

        As `"number"` its only labels may be yes and no. As `"unused"` it may mix numbers and text.
        """
        cells = self._cells[name := self.find(name)]
        if name in self._exact and kind != "number":
            return self.labels(name)
        if cells.dtype.kind in "biufmM" or (cells.dtype != grids.TEXT and kind != "number"):
            return _narrowed(cells) if cells.dtype == float else cells
        cells, required = self.written(name), kind == "number"
        mark = self._marks.choose(self._own_marks.get(name, set()), assume=True)
        if (plain := columns.plain_numbers(cells, mark, required=required)) is not None:
            return _narrowed(pd.Series(plain, name=name))
        codes, distinct = pd.factorize(cells)
        keys = pd.Series([key(text) for text in distinct.tolist()], dtype=object)
        filled = keys[~keys.isin(NO_NUMBER)]
        if filled.empty and not required:
            return self.labels(name)
        try:
            values = columns.dates(filled, self.form.dates)
            if values is None:
                counts, lenient = np.bincount(codes)[filled.index], kind == "unused"
                values = columns.numbers(
                    filled, counts, self._marks, required=required, lenient=lenient
                )
        except columns.CellError as error:
            self.refuse(name, int(np.argmax(codes == error.code)), error.why)
        if values is None:
            return self.labels(name)
        values = values.reindex(codes).reset_index(drop=True).rename(name)
        return _narrowed(values) if values.dtype == float else values

    def refuse(self, name: str, position: int, why: str) -> NoReturn:
        """Raise an error that names a cell."""
        text = self.written(name).iloc[position]
        row = self.rows[position]
        raise gw.DataError(f"{self.path}, row {row}: {name!r} holds {text!r:.60}, {why}")

    def _require_no_total(self) -> None:
        filled = (name for name, cells in self._cells.items() if not _blank(cells.iloc[-1:])[0])
        cells = self._cells[name := next(filled)]
        last = cells.iloc[-1]
        summing = _TOTAL.fullmatch(key(str(last)).rstrip(":")) and name not in self._exact
        if summing and (cells == last).sum() == 1:
            self.refuse(name, -1, "so it seems to sum up the other rows. Remove it.")

    @functools.cached_property
    def _own_marks(self) -> dict[str, set[str]]:
        first = itertools.islice(self._cells.items(), columns.SAMPLE)
        return {name: columns.marks_of(cells) for name, cells in first if cells.dtype == grids.TEXT}

    @functools.cached_property
    def _marks(self) -> columns.Marks:
        given = self.form.decimal and {"point": ".", "comma": ","}[self.form.decimal]
        return columns.Marks(given, set().union(*self._own_marks.values()), self._usual_mark)


def _narrowed(numbers: "pd.Series[Any]") -> "pd.Series[Any]":
    """Give whole numbers as integers, whether they were written as 12 or 12.0."""
    values = numbers.to_numpy()
    whole = (values == values.round()).all() and np.abs(values).max() < 2**53
    return numbers.astype("int64") if whole else numbers
