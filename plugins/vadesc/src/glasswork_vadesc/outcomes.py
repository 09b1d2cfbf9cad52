"""Censored times: reading them, and the estimates and tests that need no model."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import glasswork as gw
from glasswork import kit

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_WORDS = {
    **dict.fromkeys((1, "yes", "y", "true", "dead", "died", "death", "deceased", "event"), 1.0),
    **dict.fromkeys((0, "no", "n", "false", "alive", "living", "censored"), 0.0),
}


def numbers(values: Any, name: str) -> Floats:
    """Give a tensor, array, series or list as float64."""
    try:
        if isinstance(values, Tensor):
            return values.detach().cpu().double().numpy()
        if hasattr(values, "iloc") and np.asarray(values).dtype.kind not in "mM":
            values = values.to_numpy(float, na_value=np.nan)
        if (array := np.asarray(values)).dtype.kind in "mM":
            raise TypeError("dates and durations have no unit here; use, say, .dt.days")
        return np.asarray(array, float)
    except (TypeError, ValueError) as error:
        raise gw.DataError(f"{name} must hold numbers: {error}.") from error


def column(values: Any, name: str) -> Floats:
    """Give one number for each row."""
    array = numbers(values, name)
    if not array.ndim or not len(array) or array.size != len(array):
        raise gw.DataError(f"{name} must have one number a row, but has shape {array.shape}.")
    return array.reshape(-1)


def _events(values: Any) -> Floats:
    """Give 1 for an event, 0 for censoring, NaN for a gap and -1 for anything else."""
    if isinstance(values, Tensor) or np.asarray(values).dtype.kind in "biuf":
        return column(values, "event")
    label = kit.Label.of(values, "event", kind="categorical")
    keys = (level.casefold() if isinstance(level, str) else level for level in label.levels)
    meanings = np.array([*(_WORDS.get(key, -1.0) for key in keys), np.nan])
    events: Floats = meanings[label.encode(values).nan_to_num(-1).long().numpy()]
    return events


def checked(time: Any, event: Any, ids: Any = None) -> tuple[Floats, Flags]:
    """Give the times and events as arrays, or name the rows that are wrong."""
    times, events = column(time, "time"), _events(event)
    if len(times) != len(events):
        raise gw.DataError(f"time has {len(times)} rows, but event has {len(events)}.")
    strange = ~np.isin(events, (0, 1))
    cells = events if isinstance(event, Tensor) else np.asarray(event).reshape(-1)
    found = gw.listing(dict.fromkeys(map(repr, cells[strange].tolist())), 3)
    faults = {
        "time is missing or infinite": ~np.isfinite(times),
        "time is negative": times < 0,
        "event is missing": np.isnan(events),
        f"event must be 1, yes or dead, or else 0, no, alive or censored, but is {found}": strange,
    }
    for fault, wrong in faults.items():
        if wrong.any():
            rows = np.flatnonzero(wrong) if ids is None else np.asarray(ids)[wrong]
            raise gw.DataError(f"{fault} in rows {gw.listing(rows)}.")
    return times, events == 1


def of(data: gw.Data) -> tuple[Floats, Flags]:
    """Give the checked times and events of some data."""
    return checked(data.get("time"), data.get("event"), data.get("ids"))


def tensors(data: gw.Data, earliest: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """Give the log times and the events of some data. A time of 0 is taken as `earliest`."""
    time, event = of(data)
    return like.new_tensor(np.log(np.where(time > 0, time, earliest))), like.new_tensor(event)


def kaplan_meier(time: Floats, event: Flags, at: Floats, *, before: bool = False) -> Floats:
    """Estimate survival at the times `at`, or just before them."""
    from scipy import stats

    curve = stats.ecdf(stats.CensoredData.right_censored(time, ~event)).sf
    steps = np.searchsorted(curve.quantiles, at, side="left" if before else "right")
    survival: Floats = np.append(1.0, curve.probabilities)[steps]
    return survival


def log_rank(time: Floats, event: Flags, groups: NDArray[np.int64]) -> tuple[float, float]:
    """Give the log-rank statistic of any number of groups and its p-value. SciPy's takes two."""
    from scipy import stats

    moments = np.unique(time[event])
    members = [groups == group for group in np.unique(groups)]
    at_risk = np.stack([m.sum() - np.searchsorted(np.sort(time[m]), moments) for m in members], 1)
    deaths = np.bincount(np.searchsorted(moments, time[event]), minlength=len(moments))
    total = at_risk.sum(1)
    shares = at_risk / total[:, None]
    excess = np.array([event[m].sum() for m in members]) - deaths @ shares
    spread = deaths * (total - deaths) / np.maximum(total - 1, 1)
    covariance = (np.diag(spread @ shares) - (shares.T * spread) @ shares)[1:, 1:]
    if len(members) < 2 or not covariance.any():
        return np.nan, np.nan
    statistic = float(excess[1:] @ np.linalg.pinv(covariance, 1e-10) @ excess[1:])
    return statistic, float(stats.chi2.sf(statistic, np.linalg.matrix_rank(covariance, rtol=1e-10)))


def horizon_weights(time: Floats, event: Flags, horizons: Floats) -> tuple[Floats, Floats]:
    """Weigh the rows known to have died by each horizon, and those known to be alive, (N, T) each.

    A weight is the inverse of the chance of having been followed so long.
    """
    ordered = np.sort(time)
    # At a tie the event comes first, so it leaves the set at risk of being censored.
    places = 2.0 * np.searchsorted(ordered, time, "right") - event
    reached = 2.0 * np.searchsorted(ordered, horizons, "right")
    followed = kaplan_meier(places, ~event, np.append(places, reached)).clip(1 / len(time))
    own, shared = np.split(followed, [len(time)])
    return (event / own)[:, None] * (time[:, None] <= horizons), (time[:, None] > horizons) / shared
