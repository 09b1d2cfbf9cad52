"""A table whose columns are read as numbers, dates or labels when they are asked for."""

import contextlib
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
import pyarrow.compute as pc

import glasswork as gw
from glasswork_workbench import columns, grids
from glasswork_workbench.cells import MISSING, NO_NUMBER, key, tidy
from glasswork_workbench.settings import Column
from glasswork_workbench.terminal import say

CSV, PARQUET = (".csv", ".tsv", ".tab"), (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

Kind = Literal["any", "number", "unused"]

_DATE = re.compile(r"(?<![a-z])date(?![a-z])|datum")
_TOTAL = re.compile(r"(grand )?totals?|sum|summe|gesamt|somme|mean|average|median")


@attrs.frozen(kw_only=True)
class Format:
    """What to say about a table's file where it cannot be told from the file."""

    sheet: str | None = gw.setting(None, "The sheet of a workbook that has several.")
    header_row: int | None = gw.setting(None, "The row with the column names, or 0 for none.")
    encoding: str | None = gw.setting(
        None, "The encoding of text that is not UTF-8, such as cp1252."
    )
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
        grid = grids.read_csv(path, grids.read_text(path, form.encoding).encode(), form.header_row)
    return Table(path, grid, form)


def _read_parquet(path: Path) -> grids.Grid:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            grids.require_size(path, file.metadata.num_rows, file.metadata.num_columns)
            table = file.read()
        found = {
            tidy(name).replace("__index_level_0__", "Unnamed: 0"): _plain(column)
            for name, column in zip(table.column_names, table.columns, strict=True)
            if not (name.startswith("__index_level") and pa.types.is_integer(column.type))
        }
    except (pa.ArrowException, OSError, ValueError) as error:
        raise gw.DataError(f"Cannot read the Parquet file {path}: {error}") from error
    return grids.Grid(list(found), list(found.values()), 1, ".")


def _plain(column: Any) -> Any:
    """Give a Parquet column in a type that pandas reads as numbers or dates, or else as text."""
    kind = column.type
    if pa.types.is_decimal(kind) or (pa.types.is_boolean(kind) and column.null_count):
        return column.cast(pa.float64())
    if pa.types.is_date(kind):
        return column.cast(pa.timestamp("us"))
    text = pa.types.is_string(kind) or kind == grids.TEXT or pa.types.is_time(kind)
    return column.cast(grids.TEXT).fill_null("") if text else column


def _blank(cells: Any) -> Any:
    if cells.type == grids.TEXT:
        return np.asarray(pc.binary_length(pc.utf8_trim_whitespace(cells))) == 0
    return np.asarray(cells.is_null(nan_is_null=True))


def _data_rows(columns: list[Any]) -> Any:
    """List the rows that hold something, other than a first row of dashes for units."""
    empty = rows = np.arange(len(columns[0]) if columns else 0)
    for cells in columns:
        if not len(empty := empty[_blank(cells.take(empty))]):
            break
    rows = np.delete(rows, empty)
    dashes = len(rows) and all(cells[rows[0]].as_py() in ("", "-", None) for cells in columns)
    return rows[1:] if dashes else rows


class Table:
    """The columns of a file, without its empty rows. Only a column that is read can be refused.

    Attributes:
        names: The columns' names. One that has none is called `column 1` and so on.
    """

    def __init__(self, path: Path, grid: grids.Grid, form: Format) -> None:
        self.path, self.form, self._usual_mark = path, form, grid.mark
        if not len(rows := _data_rows(grid.columns)):
            raise gw.DataError(f"{path} has no rows of data.")
        self.rows = rows + grid.first
        self._cells: dict[str, Any] = {}
        self._keys: dict[str, list[str]] = {}
        for position, (name, cells) in enumerate(zip(grid.names, grid.columns, strict=True)):
            if name or not _blank(cells).all():
                name = name or f"column {position + 1}"
                self._keys.setdefault(key(name), []).append(name)
                self._cells[name] = cells if len(rows) == len(cells) else cells.take(rows)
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
        if (alike := self._keys.get(key(name))) is None:
            raise gw.DataError(f"{self.path}: {gw.unknown('column', name, self.names)}")
        if len(found := [own for own in alike if own == name] or alike) > 1:
            raise gw.DataError(f"{self.path} has several columns called {name!r}. Rename them.")
        return found[0]

    def select(self, patterns: Iterable[str], *, required: bool = True) -> list[str]:
        """Give the columns with these names, in which `*` stands for any text."""
        found: list[str] = []
        for pattern in patterns:
            if self.has(pattern):
                found.append(self.find(pattern))
                continue
            glob = key(pattern).replace("[", "[[]")
            matches = [name for name in self.names if fnmatch.fnmatchcase(key(name), glob)]
            found += [self.find(pattern)] if required and not matches else matches
        return list(dict.fromkeys(found))

    def written(self, name: str) -> "pd.Series[Any]":
        """Give a column as it is written, without padding."""
        cells = self._cells[self.find(name)]
        if pa.types.is_floating(cells.type):  # Or a workbook's long ids would get an exponent.
            with contextlib.suppress(pa.ArrowInvalid):
                cells = cells.cast(pa.int64())
        try:
            cells = cells.cast(grids.TEXT).fill_null("")
        except pa.ArrowException as error:
            raise gw.DataError(f"{self.path}: {name!r} holds lists or bytes. Drop it.") from error
        return pd.Series(pc.utf8_trim_whitespace(cells), dtype=pd.StringDtype("pyarrow"))

    def labels(self, name: str, known: Sequence[Any] = ()) -> "pd.Series[Any]":
        """Give a column as labels, each in its `known` spelling or else its commonest plain one."""
        exact = (name := self.find(name)) in self._exact
        codes, distinct = pd.factorize(self.written(name))
        texts = [tidy(text) for text in distinct.tolist()]
        keys, own = list(map(key, texts)), {str(level): level for level in known}
        counts = np.bincount(codes).tolist()
        ranks = ((t.casefold() == k, n, t) for t, k, n in zip(texts, keys, counts, strict=True))
        spellings = {cell: rank[-1] for rank, cell in sorted(zip(ranks, keys, strict=True))}
        spellings |= {key(text): level for text, level in own.items()}
        labels = [
            own.get(text, None if cell in MISSING else text if exact else spellings[cell])
            for text, cell in zip(texts, keys, strict=True)
        ]
        if merged := [(a, b) for a, b in zip(texts, labels, strict=True) if b and a != str(b)]:
            pairs = gw.listing((f"{a!r} as {b!r}" for a, b in merged), 3)
            say(f"In {name!r}, read {pairs}. To keep them apart, give it as --categorical.")
        return pd.Series(
            np.array(labels, object)[codes], name=name, dtype="category" if exact else None
        )

    def column(self, name: str, kind: Kind = "any") -> "pd.Series[Any]":
        """Give a column as numbers, dates or labels, whichever it holds.

        As `"number"` its only labels may be yes and no. As `"unused"` it may mix numbers and text.
        """
        cells = self._cells[name := self.find(name)]
        if name in self._exact and kind != "number":
            return self.labels(name)
        if pa.types.is_floating(cells.type):
            return _typed(np.asarray(cells), name)
        required, typed = kind == "number", pa.types.is_primitive(cells.type)
        if typed or (pa.types.is_dictionary(cells.type) and not required):
            own: pd.Series[Any] = cells.to_pandas()
            return own.rename(name)
        if cells.type == grids.TEXT:
            mark = self._marks.choose(self._own_marks.get(name, set()), assume=True)
            if (plain := columns.plain_numbers(cells, mark, required=required)) is not None:
                return _typed(plain, name)
        codes, distinct = pd.factorize(self.written(name))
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
        spread = values.reindex(codes).to_numpy()
        return _typed(spread, name) if spread.dtype == float else pd.Series(spread, name=name)

    def refuse(self, name: str, position: int, why: str) -> NoReturn:
        """Raise an error that names a cell."""
        text = self.written(name).iloc[position]
        row = self.rows[position]
        raise gw.DataError(f"{self.path}, row {row}: {name!r} holds {text!r:.60}, {why}")

    def _require_no_total(self) -> None:
        name = next(name for name, cells in self._cells.items() if not _blank(cells[-1:])[0])
        last = str(self._cells[name][-1].as_py()).strip()
        summing = _TOTAL.fullmatch(key(last).rstrip(":")) and name not in self._exact
        if summing and (self.written(name) == last).sum() == 1:
            self.refuse(name, -1, "so it seems to sum up the other rows. Remove it.")

    @functools.cached_property
    def _own_marks(self) -> dict[str, set[str]]:
        first = itertools.islice(self._cells.items(), columns.SAMPLE)
        return {name: columns.marks_of(cells) for name, cells in first if cells.type == grids.TEXT}

    @functools.cached_property
    def _marks(self) -> columns.Marks:
        given = self.form.decimal and {"point": ".", "comma": ","}[self.form.decimal]
        return columns.Marks(given, set().union(*self._own_marks.values()), self._usual_mark)


def _typed(numbers: Any, name: str) -> "pd.Series[Any]":
    """Give integers for 12 and 12.0 alike, and dates for a spreadsheet's day numbers."""
    if _DATE.search(key(name)) and 10_000 < np.fmin.reduce(numbers) <= np.nanmax(numbers) < 80_000:
        days = pd.to_datetime(numbers, unit="D", origin="1899-12-30")
        return pd.Series(days.round("s"), name=name)
    whole = (numbers == numbers.round()).all() and np.abs(numbers).max() < 2**53
    return pd.Series(numbers.astype(np.int64) if whole else numbers, name=name, copy=False)
