"""A column of text as numbers or as dates. What has two readings is refused."""

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from glasswork_workbench.cells import NO_NUMBER, key, readings

SAMPLE = 100
_GAPS = pa.array(["", "NA", "N/A", "n/a", "null", "NULL", "?", "."], pa.large_string())
_CODE = r"^(0\d+|\d{16,})$"  # As a number it would lose digits.
_TRUTH = {"false": 0.0, "true": 1.0}
_ANSWERS = {**_TRUTH, "no": 0.0, "yes": 1.0, "n": 0.0, "y": 1.0}
_WITH_UNIT = re.compile(r"[<>~$\u20ac\u00a3]? ?[+-]?\d[\d.,]*( ?[%\u20ac]| [^\d ]{1,8})?")

_TIME = r"((?:[t, ]+\d\d?:\d\d.*)?)"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = re.compile(rf"(\d{{4}})[-/.](\d\d?)[-/.](\d\d?){_TIME}")
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2(\d{{4}}|\d\d){_TIME}")
_SPELT = re.compile(rf"(?:\d\d?[-. ]+{_MONTH}|{_MONTH} \d\d?),?[- ]\d\d(?:\d\d)?{_TIME}")


class CellError(Exception):
    """One of a column's distinct cells cannot be read. The table says where it is."""

    def __init__(self, code: Any, why: str) -> None:
        self.code, self.why = code, why


class Marks(NamedTuple):
    """The decimal mark that the user gave, that the file's numbers show, and the format's own."""

    given: str | None
    shown: set[str]
    usual: str | None

    def choose(self, own: set[str], *, assume: bool) -> str | None:
        """Give the mark for a column that itself shows the marks `own`."""
        shown = own or self.shown
        if self.given or len(shown) == 1:
            return self.given or next(iter(shown))
        return self.usual if assume and not shown else None


def marks_of(cells: Any) -> set[str]:
    """Give the decimal marks that the first cells of an Arrow column show, if those are numbers."""
    found = [readings(cell) for cell in set(map(key, cells[:SAMPLE].to_pylist())) - NO_NUMBER]
    return _shown(found) if all(found) else set()


def _shown(found: Iterable[dict[str, float]]) -> set[str]:
    return {mark for options in found if len(options) == 1 for mark in options}


def plain_numbers(cells: Any, mark: str | None, *, required: bool) -> Any:
    """Convert an Arrow column at once. Give None unless it has only plain numbers and gaps."""
    if mark != "." and pc.any(pc.match_substring(cells, ".")).as_py():
        return None
    texts = pc.replace_substring(cells, ",", ".") if mark == "," else cells
    texts = pc.ascii_trim_whitespace(texts)
    if pc.any(gaps := pc.is_in(texts, _GAPS)).as_py():
        texts = pc.if_else(gaps, None, texts)
    try:
        if len(texts) > 10 * SAMPLE:  # Failing on a long column takes long.
            texts[:SAMPLE].cast(pa.float64())
        values = np.asarray(texts.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None
    if np.isinf(values).any():
        return None
    may_be_codes = not required and not (np.abs(values - values.round()) > 0).any()
    return (
        None if may_be_codes and pc.any(pc.match_substring_regex(texts, _CODE)).as_py() else values
    )


def numbers(
    cells: "pd.Series[Any]", counts: Any, marks: Marks, *, required: bool, lenient: bool
) -> "pd.Series[Any] | None":
    """Read the keys of a column's distinct cells as numbers, or give None if they are labels.

    Args:
        cells: The keys, without gaps.
        counts: How often each occurs.
        marks: What is known of the decimal mark.
        required: They must be numbers, or else yes and no.
        lenient: Numbers among text are labels, however many they are.
    """
    if cells.isin(truth := _ANSWERS if required else _TRUTH).all():
        return cells.map(truth).astype(float)
    found = cells.map(readings)
    if not (numeric := found.map(bool)).all():
        measured = cells.map(lambda cell: bool(_WITH_UNIT.fullmatch(cell)))
        like = numeric | measured if measured.sum() > 10 else numeric
        if not required and (lenient or 2 * counts[like].sum() < counts.sum()):
            return None
        advice = "Leave gaps empty." + " If these are labels, give --categorical." * (not required)
        raise CellError(numeric.idxmin(), f"which is not a plain number. {advice}")
    if not required and cells.str.match(_CODE).any() and cells.str.isdigit().all():
        return None
    own, values = _shown(found), []
    for (code, options), cell in zip(found.items(), cells.tolist(), strict=True):
        if marks.given and marks.given not in options:
            raise CellError(code, "which does not fit --decimal.")
        # That commas separate the cells does not show that 1,234 is a thousand.
        mark = marks.choose(own, assume="," not in cell)
        if mark is None and len(set(options.values())) > 1:
            raise CellError(code, "which has two readings. Give --decimal point or comma.")
        values.append(options.get(mark, next(iter(options.values()))))
    return pd.Series(values, index=cells.index, dtype=float)


def dates(cells: "pd.Series[Any]", order: str | None) -> "pd.Series[Any] | None":
    """Read the keys of a column's distinct cells as dates, or give None if most are not."""
    forms = (_YEAR_FIRST, _YEAR_LAST, _SPELT)
    first = [any(form.fullmatch(cell) for form in forms) for cell in cells.iloc[:SAMPLE]]
    if 2 * sum(first) <= len(first):
        return None
    if order is None and all(m is None or m[2] == "." for m in map(_YEAR_LAST.fullmatch, cells)):
        order = "day-first"  # Nobody writes the month first with dots.
    read = [
        pd.to_datetime(
            cells.map(functools.partial(_iso, order=way)), format="mixed", errors="coerce", utc=True
        ).dt.tz_localize(None)
        for way in ([order] if order else ["day-first", "month-first"])
    ]
    if (best := max(read, key=lambda stamps: stamps.count())).hasnans:
        raise CellError(best.isna().idxmax(), "which is not a date like the others.")
    if not any(stamps.hasnans for stamps in read) and (differ := read[0] != read[-1]).any():
        why = "which has two readings. Give --dates day-first or month-first."
        raise CellError(differ.idxmax(), why)
    return best


def _iso(cell: str, order: str) -> str:
    """Put the year first. What is no date becomes an empty text."""
    if found := _YEAR_LAST.fullmatch(cell):
        day, _, month, year, time = found.groups()
        day, month = (day, month) if order == "day-first" else (month, day)
        year = year if len(year) == 4 else f"{19 if int(year) > 68 else 20}{year}"
    elif found := _YEAR_FIRST.fullmatch(cell):
        year, month, day, time = found.groups()
    else:
        return cell if _SPELT.fullmatch(cell) else ""
    text = f"{year}-{month:0>2}-{day:0>2} {time.lstrip('t, ')}".strip().upper()
    return text if int(month) <= 12 else ""  # pandas would swap the day and the month.
