"""Reading what users bring as runs of evenly spaced steps."""

import functools
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

import glasswork as gw
from glasswork import kit
from glasswork_gvar import clock

Array = NDArray[np.float64]
Rows = NDArray[np.intp]

MOST_VARIABLES = 1000
FEWEST_WINDOWS = 20


@attrs.frozen(eq=False, slots=False)
class Series:
    """The complete rows of all runs, one run after another and each in order of time.

    Attributes:
        values: (rows, variables), in the user's units.
        names: The variables' names.
        run: The number of each row's run, from 0.
        depth: How many rows precede each row with no gap, missing value or end of a run between.
        index: Each row's label, with the run's in front if there are several.
        missing: For each variable that has missing values, how many.
    """

    values: Array
    names: tuple[str, ...]
    run: Rows
    depth: Rows
    index: "pd.Index[Any]"
    missing: dict[str, int]

    @functools.cached_property
    def constant(self) -> NDArray[np.bool_]:
        """Which variables never change, beyond rounding."""
        return np.asarray(np.ptp(self.values, axis=0) <= 1e-13 * np.abs(self.values).max(0))

    @functools.cached_property
    def mean(self) -> Array:
        """Each variable's mean."""
        return np.asarray(self.values.mean(0))

    @functools.cached_property
    def scale(self) -> Array:
        """Each variable's standard deviation, or 1 if it is constant."""
        return np.where(self.constant, 1, self.values.std(0))

    @functools.cached_property
    def standard(self) -> Array:
        """The values with mean 0 and deviation 1."""
        return np.where(self.constant, 0, (self.values - self.mean) / self.scale)

    def targets(self, lags: int, least: int = FEWEST_WINDOWS) -> Rows:
        """List the rows that follow an unbroken window of `lags` rows."""
        rows = np.flatnonzero(self.depth >= lags)
        if len(rows) < least:
            counts = gw.listing(f"{name!r} ({n})" for name, n in self.missing.items())
            raise gw.DataError(
                f"The series is too short: lags={lags} needs at least {least} windows of "
                f"{lags + 1} consecutive steps, and it has {len(rows)}. Its longest unbroken run "
                f"has {self.depth.max() + 1} steps, of {len(self.names)} variables."
                + (f" Missing values break it up, in {counts}." if counts else "")
            )
        return rows

    def reversed(self) -> "Series":
        """Give the series backwards in time."""
        depth = _depth(np.r_[False, self.depth[:0:-1] > 0])
        run = self.run[-1] - self.run[::-1]
        values = self.values[::-1].copy()
        return attrs.evolve(self, values=values, run=run, depth=depth, index=self.index[::-1])

    def joined(self, other: "Series") -> "Series":
        """Put further runs after these, with no labels for the rows."""
        return attrs.evolve(
            self,
            values=np.vstack([self.values, other.values]),
            run=np.r_[self.run, other.run + self.run[-1] + 1],
            depth=np.r_[self.depth, other.depth],
            index=pd.RangeIndex(len(self.run) + len(other.run)),
        )

    def notes(self) -> dict[str, Any]:
        """Describe what was left out, for a result's diagnostics."""
        notes = {
            "constant": tuple(np.array(self.names)[self.constant].tolist()),
            "missing_values": self.missing,
            "gaps": int((self.depth == 0).sum()) - len(np.unique(self.run)),
        }
        return {key: note for key, note in notes.items() if note}


def windows(values: Array, targets: Rows, lags: int) -> Array:
    """Give the `lags` rows before each target, oldest first: (targets, lags, variables)."""
    return np.take(values, targets[:, None] + np.arange(-lags, 0), axis=0)


def thinned(rows: Rows, most: int) -> Rows:
    """Keep at most `most` rows, in order. They are drawn at random, so no period is missed."""
    if len(rows) <= most:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))


def read(data: Any, columns: gw.Columns | None = None) -> Series:
    """Read one table or several. Where a model has `columns`, those are picked by name."""
    data = _flattened(gw.Data.of(data))
    tables, labels, labelled = _tables(data)
    frame = clock.time_last(pd.concat(tables) if len(tables) > 1 else tables[0])
    variables = () if columns is None else columns.names
    if not data.has("subject") or len(tables) > 1:
        run = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        if isinstance(frame.index, pd.MultiIndex) and len(tables) == 1:
            run, labels = _runs(frame.index.droplevel(-1))
    else:
        subjects = pd.Index(np.asarray(data.get("subject")).reshape(len(frame)))
        run, labels = _runs(subjects)
        ids = [name for name in frame if labelled and subjects.equals(pd.Index(frame[name]))]
        frame = frame.drop(columns=[name for name in ids if name not in variables])
    frame, times = clock.separate(frame, run, _stamps(data, tables), variables)
    if columns is not None:
        frame = _picked(frame, columns.names, labelled)
    values = _numbers(frame)
    filled = np.asarray(~np.isnan(values).all(1))
    if (lost := np.flatnonzero(filled & (run < 0))).size:
        raise gw.DataError(f"The subject is missing in row {frame.index[lost[0]]}.")
    order, follows = clock.arrange(times, frame.index, run, filled)
    values, run = values[order], run[order]
    index = frame.index.get_level_values(-1)[order] if times is None else times[order]
    if len(labels) > 1:
        index = pd.MultiIndex.from_arrays([labels[run], index], names=["run", index.name])
    absent = np.isnan(values)
    complete = np.asarray(~absent.any(1))
    counts = absent[filled[order]].sum(0)
    missing = {name: int(n) for name, n in zip(frame.columns, counts, strict=True) if n}
    missing = dict(sorted(missing.items(), key=lambda item: -item[1]))
    if not complete.any():
        raise gw.DataError(f"No row is complete: values are missing in {gw.listing(missing)}.")
    depth = _depth((follows & np.r_[False, complete[:-1]])[complete])
    names = tuple(frame.columns)
    return Series(values[complete], names, run[complete], depth, index[complete], missing)


def _stamps(data: gw.Data, tables: list[pd.DataFrame]) -> Any:
    """Give the time of each row, if `time` has that and not one value for each run."""
    if data.time is None or len(tables) == 1:
        return data.time
    each_step = list(map(np.size, data.time)) == list(map(len, tables))
    return np.hstack(list(data.time)) if each_step else None


def _depth(follows: NDArray[np.bool_]) -> Rows:
    position = np.arange(len(follows))
    return position - np.maximum.accumulate(np.where(follows, 0, position))


def _runs(subjects: "pd.Index[Any]") -> "tuple[Rows, pd.Index[Any]]":
    codes, labels = subjects.to_flat_index().factorize(sort=subjects.dtype != object)
    return codes, pd.Index(labels, tupleize_cols=False)


def _tables(data: gw.Data) -> "tuple[list[pd.DataFrame], pd.Index[Any], bool]":
    """Give a frame for each run, the runs' labels, and whether the columns came with names."""
    if data.streamed:
        raise gw.DataError("Give the series as arrays or data frames, not a Dataset or DataLoader.")
    x, labels = data.x, None
    if isinstance(x, Mapping):
        columns = all(np.ndim(part) == 1 for part in x.values())
        x, labels = (pd.DataFrame(dict(x)), None) if columns else (list(x.values()), list(x))
    several = np.ndim(x[0]) > 1 if isinstance(x, list | tuple) else x.ndim > 2
    runs = list(x) if several else [x]
    tables = [_table(run, number if several else None) for number, run in enumerate(runs)]
    for number, table in enumerate(tables):
        if table.columns is not tables[0].columns and (
            odd := set(table.columns) ^ set(tables[0].columns)
        ):
            raise gw.DataError(f"Runs 0 and {number} differ in columns: {gw.listing(sorted(odd))}.")
    labelled = list(tables[0].columns) != list(_positions(tables[0].shape[1]))
    return tables, pd.Index(labels or range(len(tables))), labelled


def _flattened(data: gw.Data) -> gw.Data:
    """Turn (runs, steps, variables) into one long table. A `y` is the step after each run."""
    if getattr(data.x, "ndim", 0) != 3:
        return data
    x = _plain(data.x)
    if data.y is not None:
        y = np.asarray(_plain(data.y))
        if y.size != len(x) * x.shape[2]:
            raise gw.DataError(
                f"Beside windows {x.shape}, y must be their next steps, {(len(x), x.shape[2])}."
            )
        x = np.concatenate([x, y.reshape(len(x), 1, -1)], 1)
    runs, steps, variables = x.shape
    time = np.ravel(_plain(data.time)) if np.shape(data.time) == (runs, steps) else None
    subject = np.arange(runs).repeat(steps)
    return gw.Data(x.reshape(runs * steps, variables), subject=subject, time=time)


def _plain(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        return values.detach().cpu().double().numpy()
    return np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else values


@functools.lru_cache(maxsize=4)
def _positions(count: int) -> "pd.Index[str]":
    return pd.Index([f"x{position}" for position in range(count)])


def _table(run: Any, number: int | None) -> pd.DataFrame:
    where = "The series" if number is None else f"Run {number}"
    try:
        table = pd.DataFrame(_plain(run))
    except ValueError as error:
        raise gw.DataError(f"{where} must be a table of (steps, variables): {error}") from error
    if table.shape[1] > MOST_VARIABLES:
        raise gw.DataError(
            f"{where} has {table.shape[1]} variables and {len(table)} steps; the limit is "
            f"{MOST_VARIABLES} variables. Rows must be steps and columns variables."
        )
    if isinstance(table.columns, pd.RangeIndex) and table.columns.equals(
        pd.RangeIndex(table.shape[1])
    ):
        return table.set_axis(_positions(table.shape[1]), axis=1)
    names = table.columns.map(str)
    if names.has_duplicates:
        twice = gw.listing(names[names.duplicated()].unique())
        raise gw.DataError(f"Column names must differ, but these repeat: {twice}.")
    return table.set_axis(names, axis=1)


def _picked(frame: pd.DataFrame, names: tuple[str, ...], labelled: bool) -> pd.DataFrame:
    unnamed = names == tuple(_positions(len(names))) and not set(names) <= set(frame.columns)
    if not labelled or unnamed:
        if frame.shape[1] != len(names):
            raise gw.DataError(
                f"The model takes {len(names)} variables, but the series has {frame.shape[1]}."
            )
        return frame if labelled else frame.set_axis(list(names), axis=1)
    for name in names:
        if name not in frame:
            hint = gw.unknown("column", name, frame.columns)
            raise gw.DataError(f"The model needs the column {name!r}. {hint}")
    return frame[list(names)]


def _numbers(frame: pd.DataFrame) -> Array:
    """Give the cells as numbers, with NaN for the missing ones."""
    if frame.empty:
        raise gw.DataError(f"The series has {len(frame)} steps of {frame.shape[1]} variables.")
    values = np.empty(frame.shape)
    for position, (name, column) in enumerate(frame.items()):
        if column.dtype.kind in "mMc":
            raise gw.DataError(f"Column {name!r} is {column.dtype}. Convert it or drop it.")
        if column.dtype.kind not in "biuf":
            cells = column.astype(object).mask(column.astype(str).str.strip() == "")
            column = pd.to_numeric(cells, errors="coerce")
            worded = column.isna().all() and cells.notna().any()
            if worded and (label := kit.Label.of(cells, f"Column {name!r}")).kind == "binary":
                column = pd.Series(label.encode(cells).numpy())
            elif len(text := cells[column.isna().to_numpy() & cells.notna().to_numpy()]):
                raise gw.DataError(
                    f"Column {name!r} holds text, such as {text.iloc[0]!r} in row {text.index[0]}. "
                    "Code it as numbers or drop it. If it tells runs apart, pass it as "
                    "gw.Data(series, subject=...)."
                )
        values[:, position] = numbers = column.to_numpy(float, na_value=np.nan)
        if np.isnan(numbers).all():
            raise gw.DataError(f"Column {name!r} is empty: every value is missing. Drop it.")
        if (huge := np.flatnonzero(np.abs(numbers) > 1e30)).size:
            raise gw.DataError(
                f"Column {name!r} holds {numbers[huge[0]]:g} in row {frame.index[huge[0]]}. "
                "Values cannot be infinite or beyond 1e30; mark missing ones with NaN."
            )
    return values
