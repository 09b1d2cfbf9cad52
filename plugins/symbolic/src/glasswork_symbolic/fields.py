"""Reading trajectories and fields as users bring them."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import pandas as pd
import torch

import glasswork as gw
from glasswork_symbolic.calculus import Array

MOST_VARIABLES, MOST_AXES, FEWEST_STEPS = 20, 4, 5


@attrs.frozen(eq=False)
class Run:
    """One trajectory or field.

    Attributes:
        axes: The rising positions along time, and then along each axis of space.
        values: (variables, *grid), with NaN where a value is missing.
    """

    label: str
    axes: tuple[Array, ...]
    values: Array


@attrs.frozen(eq=False)
class Observed:
    """All runs, with the names of their variables and axes, and notes on how they were read."""

    runs: list[Run]
    names: tuple[str, ...]
    axes: tuple[str, ...]
    notes: dict[str, Any]


def read(data: gw.Data, names: Sequence[str] | None, space: Mapping[str, Any]) -> Observed:
    """Read runs, put each in order of time, and leave out those that are too short."""
    if data.streamed:
        raise gw.DataError("Give trajectories as arrays or a data frame, not a Dataset or loader.")
    if data.validation is not None:
        raise gw.DataError("Equations are judged by the noise, not by validation=. Join the runs.")
    grids = _space(space)
    found, tables = _tables(data, [len(grid) for grid in grids.values()])
    width = tables[0][2].shape[-1]
    default = [f"x{i}" for i in range(width)] if width > 1 else ["x"]
    names = tuple(names or found or ([n.replace("x", "u") for n in default] if grids else default))
    if len(names) != width:
        raise gw.SettingsError(f"names has {len(names)} entries, for {width} variables.")
    if width > MOST_VARIABLES:
        raise gw.DataError(
            f"There are {width} variables; the limit is {MOST_VARIABLES}. Arrays must be shaped "
            "(runs, steps, variables), and a field needs dcipher's space=."
        )
    clock = getattr(data.time, "name", None)
    clock = clock if isinstance(clock, str) else "t"
    while clock in (*names, *grids):
        clock += "_"
    if len({*names, *grids}) < len(names) + len(grids):
        raise gw.DataError(
            f"Variables and axes need distinct names: {gw.listing([*names, *grids])}."
        )

    notes: dict[str, Any] = {}
    times = _times(np.concatenate([time for _, time, _ in tables]), notes)
    ends = np.cumsum([len(time) for _, time, _ in tables])[:-1]
    runs, short = [], []
    for (label, _, values), time in zip(tables, np.split(times, ends), strict=True):
        run = _run(label, time, values, list(grids.values()), names)
        seen = ~np.isnan(run.values).all(tuple(range(2, run.values.ndim)))
        if seen.sum(1).min() < FEWEST_STEPS:
            short.append((label, names[seen.sum(1).argmin()], seen.sum(1).min()))
        else:
            runs.append(run)
    if not runs:
        label, name, count = short[0]
        raise gw.DataError(
            f"A run needs each variable at {FEWEST_STEPS} times or more, and none has that: run "
            f"{label} has {name!r} at {count}. Arrays must be shaped (runs, steps, variables)."
        )
    notes |= {"runs_too_short": len(short)} if short else {}
    return Observed(runs, names, (clock, *grids), notes)


def _space(space: Mapping[str, Any]) -> dict[str, Array]:
    if not isinstance(space, Mapping) or len(space) >= MOST_AXES:
        raise gw.SettingsError(
            f"space must map up to {MOST_AXES - 1} names to positions: {{'x': x}}."
        )
    grids = {str(name): numbers(grid, f"space[{name!r}]") for name, grid in space.items()}
    for name, grid in grids.items():
        if grid.ndim != 1 or len(np.unique(grid[np.isfinite(grid)])) < max(len(grid), FEWEST_STEPS):
            raise gw.SettingsError(
                f"space[{name!r}] needs {FEWEST_STEPS} or more distinct positions."
            )
    return grids


def _array(values: Any) -> Array:
    return np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)


def numbers(values: Any, what: str) -> Array:
    """Give an array of doubles, or say why `what` is none."""
    try:
        if (array := _array(values)).dtype.kind in "mM":
            raise gw.DataError(f"{what} must hold numbers, not dates or durations. Give days.")
        return array.astype(float)
    except (TypeError, ValueError) as error:
        raise gw.DataError(f"{what} must hold numbers, in rows of one shape: {error}") from error


def state(start: Any, names: Sequence[str]) -> Array:
    """Read one state or several: by name if `start` has any of these, or else by position."""
    keys = {str(key): key for key in (start.keys() if hasattr(start, "keys") else ())}
    if not keys.keys().isdisjoint(names):
        if missing := [name for name in names if name not in keys]:
            raise gw.DataError(f"start lacks {gw.listing(missing)}.")
        start = numbers([_array(start[keys[name]]) for name in names], "start").T
    values = np.atleast_1d(numbers(start, "start"))
    if values.shape[-1] != len(names) or values.ndim > 2 or not np.isfinite(values).all():
        raise gw.DataError(
            f"start needs a finite number for each of {gw.listing(names)}, but has shape "
            f"{values.shape} or a gap."
        )
    return values


def _frame(frame: pd.DataFrame, data: gw.Data) -> tuple[tuple[str, ...], Array]:
    """Give a table's variables. The columns that are its time or its subject are left out."""
    roles = [getattr(field, "name", None) for field in (data.time, data.subject)]
    frame = frame.drop(columns=[name for name in roles if name in frame.columns])
    frame = frame.replace(r"^\s*$", np.nan, regex=True)
    names = gw.Columns.of(frame).names
    return names, gw.Columns(names).encode(frame).numpy()


def _tables(
    data: gw.Data, grid: list[int]
) -> tuple[tuple[str, ...], list[tuple[str, Array, Array]]]:
    """Give the variables' names if known, and each run's label, times and (steps, *grid, width)."""
    x, names = data.x, tuple[str, ...]()
    if isinstance(x, list | tuple) and np.ndim(next(iter(data.time))):
        parts = [_tables(gw.Data(run, time=t), grid) for run, t in zip(x, data.time, strict=True)]
        if len({(found, runs[0][2].shape[1:]) for found, runs in parts}) > 1:
            raise gw.DataError("Every run must have the same variables, in the same order.")
        return parts[0][0], [(str(i), *runs[0][1:]) for i, (_, runs) in enumerate(parts)]
    if isinstance(x, pd.DataFrame | pd.Series):
        names, x = _frame(pd.DataFrame(x), data)
        names, x = ((), x) if grid or names == ("0",) else (names, x)
    elif isinstance(x, Mapping):
        names, x = tuple(map(str, x)), np.moveaxis(numbers([*map(_array, x.values())], "x"), 0, -1)
        x = x[..., 0, :] if x.shape[-2] == 1 else x
    x, time = numbers(x, "x"), _array(data.time)
    time = time[:, 0] if time.shape[1:] == (1,) else time
    shared = x.ndim > 2 and x.shape[1 : len(grid) + 2] == (len(time), *grid)
    if time.ndim == 1 and shared and not (names and x.ndim == len(grid) + 2):
        time = np.broadcast_to(time, x.shape[:2])
    wanted = (*time.shape, *grid)
    if time.ndim > 2 or x.shape[: len(wanted)] != wanted or x.ndim > len(wanted) + 1 or not x.size:
        raise gw.DataError(
            f"x has shape {x.shape}, but time and space call for {wanted}, with or without a last "
            "axis for the variables. A field needs dcipher's space={'x': positions}."
        )
    x = x.reshape(*wanted, -1)
    if time.ndim == 2:
        return names, [(str(i), *run) for i, run in enumerate(zip(time, x, strict=True))]
    if not data.has("subject"):
        return names, [("0", time, x)]
    subjects = pd.Series(_array(data.subject).reshape(len(x), -1)[:, 0])
    if (lost := subjects.isna().to_numpy() & ~np.isnan(x.reshape(len(x), -1)).all(1)).any():
        raise gw.DataError(f"The subject is missing in rows {gw.listing(data.get('ids')[lost])}.")
    groups = subjects.groupby(subjects).indices
    return names, [(str(label), time[rows], x[rows]) for label, rows in groups.items()]


def _times(stamps: Array, notes: dict[str, Any]) -> Array:
    """Give times as numbers. Dates and durations become days."""
    column: Any = pd.Series(stamps).infer_objects()
    if column.dtype.kind not in "mM":
        try:
            return np.asarray(pd.to_numeric(column).to_numpy(float, na_value=np.nan))
        except (TypeError, ValueError):
            try:
                column = pd.to_datetime(column, format="ISO8601")
            except (TypeError, ValueError) as error:
                raise gw.DataError(
                    f"time must hold numbers or dates, not {column.iloc[0]!r}. Dates other than "
                    "year-month-day are ambiguous as text: convert them with pandas.to_datetime."
                ) from error
    dated = column.dtype.kind == "M"
    notes["time"] = f"days since {column.min()}" if dated else "days"
    days: Array = ((column - column.min() if dated else column) / pd.Timedelta(days=1)).to_numpy()
    return days


def _run(label: str, time: Array, values: Array, grids: list[Array], names: Sequence[str]) -> Run:
    """Drop a run's empty steps, and sort its axes."""
    filled = ~np.isnan(values).reshape(len(time), -1).all(1)
    time, values = time[filled], values[filled]
    if not np.isfinite(time).all():
        raise gw.DataError(f"Run {label} has values whose time is missing.")
    if (huge := abs(values) > 1e30).any():
        step, *_, variable = np.argwhere(huge)[0]
        raise gw.DataError(
            f"{names[variable]!r} is infinite in run {label}, at time {time[step]:g}."
        )
    axes = [time, *grids]
    values = values[np.ix_(*map(np.argsort, axes))]
    axes = [np.sort(axis) for axis in axes]
    if len(twice := axes[0][1:][np.diff(axes[0]) == 0]):
        raise gw.DataError(
            f"Run {label} has the time {twice[0]:g} twice. Average repeated measurements, or tell "
            "runs apart with gw.Data(x, time=..., subject=...)."
        )
    return Run(label, tuple(axes), np.moveaxis(values, -1, 0))
