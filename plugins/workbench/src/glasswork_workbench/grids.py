"""CSV and Excel files as grids of cells, and the place of the table in a grid."""

import csv
import datetime as dt
import gzip
import io
import itertools
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv
import python_calamine as calamine

import glasswork as gw
from glasswork_workbench.cells import key, readings, tidy

MOST_BYTES, MOST_CELLS, MOST_COLUMNS = 2**30, 100_000_000, 100_000
TEXT = pa.large_string()
_HEAD = 100  # The rows in which the separator and the header are looked for.


class Grid(NamedTuple):
    """A table's names and cells.

    Attributes:
        columns: Arrow arrays, of text or of the type that the file gives.
        first: The number that a spreadsheet shows for the first row of cells.
        mark: The decimal mark to assume if no cell shows it, where the format has a usual one.
    """

    names: list[str]
    columns: list[Any]
    first: int
    mark: str | None


def require_size(path: Path, rows: int, columns: int) -> None:
    """Refuse a table past the limits."""
    if columns > MOST_COLUMNS or rows * columns > MOST_CELLS:
        raise gw.DataError(
            f"{path} has {rows:,} rows of {columns:,} columns. The limits are {MOST_COLUMNS:,} "
            f"columns and {MOST_CELLS:,} cells."
        )


def require_bytes(path: Path, most: int = MOST_BYTES) -> None:
    """Refuse a file that is too large, or a zip archive that would unpack to too much."""
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
    if size > most:
        raise gw.DataError(f"{path} holds {size:,} bytes. The limit is {most:,}.")


def read_text(path: Path, encoding: str | None = None) -> str:
    """Give a text file's contents, without a byte-order mark."""
    require_bytes(path)
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise gw.DataError(f"Cannot read {path}: {error}") from error
    if len(raw) > MOST_BYTES:
        raise gw.DataError(f"{path} unpacks to more than the limit of {MOST_BYTES:,} bytes.")
    try:
        return raw.decode(encoding or "utf-8").removeprefix("\ufeff")
    except (LookupError, ValueError) as error:
        raise gw.DataError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as UTF-8 (in Excel, CSV UTF-8), or "
            "give its --encoding: cp1252 from Windows in western Europe or the Americas, cp1250 "
            "in central Europe, utf-16 for Unicode text."
        ) from error


def _records(data: bytes, separator: str, *, strict: bool = False) -> Any:
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _head(data: bytes, separator: str) -> list[list[str]]:
    try:
        return list(itertools.islice(_records(data, separator), _HEAD))
    except csv.Error:  # A quote that never closes. Reading the whole file will name its row.
        return []


def _regularity(rows: list[list[str]]) -> int:
    """Count the rows that have the commonest number of cells, if that is more than one."""
    common = Counter(len(row) for row in rows if "".join(row).strip()).most_common(1)
    return common[0][1] if common and common[0][0] > 1 else 0


def read_csv(path: Path, data: bytes, header_row: int | None) -> Grid:
    """Read UTF-8 text whose cells are separated by tabs, semicolons, bars or commas."""
    heads = {separator: _head(data, separator) for separator in "\t;|,"}
    separator = max(heads, key=lambda candidate: _regularity(heads[candidate]))
    separator = separator if _regularity(heads[separator]) else ","
    names, skipped = _header(path, heads[separator] or list(_checked(path, data, ",")), header_row)
    returns = data.count(b"\r") if b"\r" in data else 0
    lines = max(data.count(b"\n"), returns) + (not data.endswith((b"\n", b"\r")))
    require_size(path, lines, len(names))
    table = _regular(data, separator, skipped, len(names))
    if table is not None and len(table) == lines - skipped:
        columns = table.columns
    else:
        rows = enumerate(itertools.islice(_checked(path, data, separator), skipped, None), skipped)
        whole = (_fitted(path, number + 1, row, names) for number, row in rows)
        columns = [pa.array(cells, TEXT) for cells in zip(*whole, strict=True)]
    return Grid(names, columns, skipped + 1, "." if separator == "," else None)


def _regular(data: bytes, separator: str, skipped: int, width: int) -> Any:
    """Read quickly, if all rows are equally long and quoted in the standard way."""
    if b'"' in data and (data.count(b'"') % 2 or f'{separator} "'.encode() in data):
        return None
    names, block = list(map(str, range(width))), min(max(2**20, 2**13 * width), 2**26)
    # Arrow's threads abort the process if they release Python's bytes while it exits.
    (copy := pa.BufferOutputStream()).write(data)
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(copy.getvalue()),
            pyarrow.csv.ReadOptions(skip_rows=skipped, column_names=names, block_size=block),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT)),
        )
    except pa.ArrowInvalid:
        return None


def _checked(path: Path, data: bytes, separator: str) -> Iterator[list[str]]:
    records, last = _records(data, separator, strict=True), 0
    try:
        for record in records:
            last = records.line_num
            yield record
    except csv.Error as error:
        raise gw.DataError(
            f"{path}, line {last + 1}: a quoted cell is broken ({error})."
        ) from error


def _fitted(path: Path, number: int, row: list[str], names: list[str]) -> list[str]:
    """Give a row the header's length, if that only adds or removes cells that hold nothing."""
    short = any(names[len(row) :]) and "".join(row).strip()
    if short or "".join(row[len(names) :]).strip():
        raise gw.DataError(
            f"{path}, row {number} has {len(row)} cells where the header has {len(names)}. It "
            f"starts with {row[0]!r:.40}. Mend or remove it."
        )
    return (row + [""] * len(names))[: len(names)]


def read_workbook(path: Path, sheet: str | None, header_row: int | None) -> Grid:
    """Read one sheet of an Excel or OpenDocument workbook."""
    merges = path.suffix.lower() != ".ods"  # The reader does not know that format's.
    try:
        require_bytes(path)
        with calamine.CalamineWorkbook.from_path(path) as book:
            names = _sheet_names(book, sheet)
            sheets = (book.get_sheet_by_name(name, load_merged_cells=merges) for name in names)
            filled = [found for found in sheets if found.end]
    except (calamine.CalamineError, zipfile.BadZipFile, OSError) as error:
        raise gw.DataError(f"Cannot read the workbook {path}: {error}") from error
    filled = [found for found in filled if found.width > 1] or filled  # The rest are notes.
    if len(filled) > 1:
        choices = gw.listing(repr(found.name) for found in filled)
        raise gw.DataError(f"{path} has the sheets {choices}. Choose one with --sheet.")
    rows: Any = []
    if filled and (end := filled[0].end):
        require_size(path, end[0] + 1, end[1] + 1)
        rows = filled[0].to_python(skip_empty_area=False, preserve_errors=True)
        for (top, left), (bottom, _) in filled[0].merged_cell_ranges if merges else ():
            for row in rows[top + 1 : bottom + 1]:  # A merged cell counts for each of its rows.
                row[left : left + 1] = rows[top][left : left + 1]
    head = [list(map(_written, row)) for row in rows[:_HEAD]]
    names, skipped = _header(path, head, header_row)
    return Grid(names, list(map(_column, zip(*rows[skipped:], strict=True))), skipped + 1, ".")


def _sheet_names(book: calamine.CalamineWorkbook, wanted: str | None) -> list[str]:
    sheets = [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
    if wanted is None:
        return [s.name for s in sheets if s.visible == calamine.SheetVisibleEnum.Visible]
    if names := [s.name for s in sheets if key(s.name) == key(wanted)]:
        return names
    raise gw.DataError(gw.unknown("sheet", wanted, book.sheet_names))


def _column(values: Sequence[Any]) -> Any:
    if all(type(value) in (float, int) or value == "" for value in values):
        return pa.array([None if value == "" else float(value) for value in values], pa.float64())
    return pa.array(map(_written, values), TEXT)


def _written(value: Any) -> str:
    """Spell a workbook's cell so that it has one reading: 1.234 could be taken for 1234."""
    if isinstance(value, float):
        text = repr(value).removesuffix(".0")
        return text + "0" if text[-4:-3] == "." and "e" not in text else text
    return value.isoformat() if isinstance(value, dt.date) else str(getattr(value, "value", value))


def _header(path: Path, head: list[list[str]], given: int | None) -> tuple[list[str], int]:
    """Give the column names, and the number of rows before the data."""
    rows = {n: row for n, row in enumerate(head, 1) if any(map(tidy, row))}
    if not rows:
        raise gw.DataError(f"{path} is empty.")
    if given == 0:
        return [f"x{i}" for i in range(max(map(len, rows.values())))], 0
    if given is not None and given not in rows:
        raise gw.DataError(f"{path} has no names in row {given}.")
    number = given or _first_full(rows)
    names = list(map(tidy, rows[number]))
    # Numbers that count up, such as years or the 0, 1, 2 of pandas, are names.
    numbers = [found.popitem()[1] for name in names if (found := readings(key(name)))]
    counting = len(numbers) > 1 and all(b == a // 1 + 1 for a, b in itertools.pairwise(numbers))
    if given is None and numbers and not counting:
        raise gw.DataError(
            f"{path}, row {number} should name the columns, but has numbers in it. Give the row "
            "with the names as --header-row, or --header-row 0 if there is none."
        )
    return names, number


def _first_full(rows: dict[int, list[str]]) -> int:
    """Find the first row that fills the columns that the data fills. Those above are titles."""
    filled = {n: {i for i, cell in enumerate(row) if cell.strip()} for n, row in rows.items()}
    late = list(filled.values())[len(filled) // 2 :]
    counts = Counter(itertools.chain(*late))
    used = sorted(column for column, count in counts.items() if 2 * count >= len(late))
    # Row labels, which come first, may have no name.
    needed = set(used[1:] or used)
    return next((n for n, columns in filled.items() if columns >= needed), min(filled))
