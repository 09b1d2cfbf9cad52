"""Finding a table's time stamps, and telling from them which rows follow one another."""

import re
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import glasswork as gw

Rows = NDArray[np.intp]
Mask = NDArray[np.bool_]

# A column of numbers under one of these names is the clock if it runs like one.
_CLOCKS = {
    *("t", "time", "timestamp", "timepoint", "date", "datetime", "step", "index", "unnamed: 0"),
    *("year", "month", "week", "day", "hour", "minute", "second", "visit"),
}
_SUBJECT = re.compile(r"(^|[ _.])id$|patient|subject", re.IGNORECASE)
_DATE = r"\d[-/.]\d+[-/.]\d|\d{4}[-/]\d|\d:\d\d|\d.*[A-Za-z]{3}.*\d|^[A-Za-z]{3,9}\W+\d{4}$|\dQ\d"
_JITTER = 0.15  # Of a step. It lets calendar months and daylight saving pass as even.
_MOST_OFF_GRID = 0.1


def time_last(frame: pd.DataFrame) -> pd.DataFrame:
    """Turn a (time, subject) index into (subject, time)."""
    if frame.index.nlevels != 2:
        return frame
    first, last = (frame.index.get_level_values(level) for level in (0, 1))
    subjects = last.dtype.kind == "O" or _SUBJECT.search(str(last.name))
    if subjects and not _is_clock(last) and _is_clock(first):
        return frame.swaplevel()
    return frame


def _is_clock(stamps: "pd.Index[Any]") -> bool:
    return _named_clock(stamps.name) or _dates(stamps) is not None


def separate(
    frame: pd.DataFrame, run: Rows, given: Any, variables: Collection[str]
) -> "tuple[pd.DataFrame, pd.Index[Any] | None]":
    """Split a table into its variables and its time stamps, if it has any.

    A model's `variables` are never the clock, though over a few rows one may run like it.
    """
    found = {}
    for name, column in frame.items():
        if name in variables and column.dtype.kind in "iuf":
            continue
        times = _dates(pd.Index(column))
        if times is None and _named_clock(name) and _ticks(column, run):
            times = pd.Index(column)
        if times is not None:
            found[name] = times
    frame = frame.drop(columns=list(found))
    if given is not None:
        stamps = pd.Index(np.asarray(given).reshape(-1), name=getattr(given, "name", "time"))
        times = stamps if stamps.dtype.kind in "iuf" else _dates(stamps)
        if times is None:
            raise gw.DataError(f"time must hold numbers or dates, not {stamps[0]!r}.")
        same = stamps.name in frame and stamps.equals(pd.Index(frame[stamps.name]))
        return frame.drop(columns=[stamps.name] if same else []), times
    dated = [times for times in found.values() if times.dtype.kind in "mM"]
    if len(dated) > 1:
        raise gw.DataError(
            f"Several columns hold dates or times: {gw.listing(t.name for t in dated)}. Keep one, "
            "or pass the time stamps as gw.Data(series, time=...)."
        )
    index = frame.index.get_level_values(-1)
    own = _dates(index)
    if own is None and index.dtype.kind in "iuf" and not found:
        own = index if index.dtype.kind == "f" or _named_clock(index.name) else None
    clocks = [*dated, own, *found.values()]
    return frame, next((times for times in clocks if times is not None), None)


def _named_clock(name: object) -> bool:
    text = str(name).strip().lower()
    return text.removesuffix("s") in _CLOCKS or text.startswith(("time_", "time ", "time("))


def _ticks(column: "pd.Series[Any]", run: Rows) -> bool:
    """Tell whether numbers nearly always move one way, or are distinct and evenly spaced."""
    if column.dtype.kind not in "iuf":
        return False
    values = column.to_numpy(float, na_value=np.nan)
    for order in (np.argsort(run, kind="stable"), np.lexsort((values, run))):
        with np.errstate(invalid="ignore"):
            moves = np.diff(values[order])[np.diff(run[order]) == 0]
        if len(moves := moves[np.isfinite(moves)]) and (step := np.median(moves)):
            as_given = np.array_equal(order, np.argsort(run, kind="stable"))
            regular = np.isclose(moves, step, rtol=0.01).mean() > 0.9
            if regular or (as_given and (moves * step >= 0).all()):
                return True
    return False


def _dates(stamps: "pd.Index[Any]") -> "pd.Index[Any] | None":
    """Read dates or durations, or give None if these are something else."""
    if isinstance(stamps, pd.PeriodIndex):
        return stamps.to_timestamp()
    if stamps.dtype.kind in "iuf" and _named_clock(stamps.name):
        digits = pd.Series(stamps).dropna()
        if len(digits) and digits.between(15000101, 25001231).all():
            days = stamps.astype("string").str[:8]
            dates = pd.to_datetime(days, errors="coerce", format="%Y%m%d")
            return dates if len(dates.dropna()) == len(digits) else None
    if stamps.dtype.kind in "mMbiufc":
        return stamps if stamps.dtype.kind in "mM" else None
    text = pd.Series(stamps).astype("string").str.strip()
    text = text.mask(text.eq("").fillna(False))
    filled = text.dropna()
    if filled.empty or filled[:100].str.contains(_DATE).mean() < 0.5:
        return None
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        readings = [
            pd.to_datetime(text, errors="coerce", utc=True, format=form, dayfirst=day_first)
            for form, day_first in _FORMS[: 1 if filled.str.match(r"\d{4}-\d\d").all() else None]
        ]
    whole = [reading for reading in readings if reading.count() == len(filled)]
    if not whole:
        best = max(readings, key=lambda reading: reading.count())
        if not best.count():
            return None
        wrong = text[best.isna() & text.notna()].iloc[0]
        raise gw.DataError(f"{_called(stamps)} hold {wrong!r}, which is no date.")
    # 01/02/2024 has two readings. The wrong one jumps whenever the day or the month rolls over.
    best = min(whole, key=_unevenness)
    return pd.DatetimeIndex(best, name=stamps.name).tz_localize(None)


_FORMS = (("ISO8601", False), (None, False), (None, True), ("mixed", False), ("mixed", True))


def _unevenness(dates: "pd.Series[pd.Timestamp]") -> float:
    moves = dates.drop_duplicates().sort_values().diff().dropna()
    return float(((moves / moves.median() - 1).abs() > _JITTER).sum()) if len(moves) else 0


def _called(times: "pd.Index[Any]") -> str:
    return "The time stamps" + ("" if times.name is None else f" in {times.name!r}")


def arrange(
    times: "pd.Index[Any] | None", index: "pd.Index[Any]", run: Rows, filled: Mask
) -> tuple[Rows, Mask]:
    """Order the rows by run and time, and mark those that come one step after the row before."""
    if times is None:
        order = np.argsort(run, kind="stable")
        follows = np.diff(run[order]) == 0
        if (labels := index.get_level_values(-1)).dtype.kind == "i":
            # Row numbers show where rows were dropped, or where tables were put end to end.
            counts_on = np.diff(labels[order]) == 1
            if counts_on[follows].sum() > 0.5 * follows.sum() and not _interleaved(run):
                follows &= counts_on
        return order, np.r_[False, follows]
    if (lost := np.flatnonzero(times.isna() & filled)).size:
        raise gw.DataError(f"{_called(times)} are missing in row {index[lost[0]]}.")
    rows = np.flatnonzero(filled)
    stamps = times[rows]
    elapsed = stamps - stamps.min()
    moments = np.asarray(elapsed.total_seconds() if elapsed.dtype.kind == "m" else elapsed, float)
    ranks = np.lexsort((moments, run[rows]))
    order, moves = rows[ranks], np.diff(moments[ranks])
    within = np.diff(run[order]) == 0
    if (twice := np.flatnonzero(within & (moves == 0))).size:
        raise gw.DataError(
            f"{_called(times)} have duplicates, such as {times[order[twice[0]]]}. Keep one row for "
            "each, or tell runs apart with gw.Data(series, subject=...)."
        )
    if not within.any():
        return order, np.r_[False, within]
    steps = moves / np.quantile(moves[within], 0.5, method="lower")
    whole = np.maximum(steps.round(), 1)
    off_grid = within & ~(np.abs(steps - whole) <= _JITTER * np.sqrt(whole))
    if off_grid.sum() > _MOST_OFF_GRID * within.sum():
        at = off_grid.argmax()
        raise gw.DataError(
            f"{_called(times)} are irregular: {off_grid.sum()} of {within.sum()} intervals are no "
            f"multiple of the usual one, as from {times[order[at]]} to {times[order[at + 1]]}. "
            "A lag needs even steps, so resample the series."
        )
    return order, np.r_[False, within & ~off_grid & (whole == 1)]


def _interleaved(run: Rows) -> bool:
    return bool(np.count_nonzero(np.diff(run)) >= len(np.unique(run)))
