"""Measures of survival predictions and of clusterings. Each takes tensors, arrays or series."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import glasswork as gw
from glasswork_vadesc import outcomes
from glasswork_vadesc.outcomes import Floats

__all__ = [
    "calibration_error",
    "cluster_accuracy",
    "concordance",
    "d_calibration",
    "integrated_brier",
    "relative_absolute_error",
]


def concordance(risk: Any, time: Any, event: Any) -> float:
    """Give Harrell's C-index, or NaN if no two rows can be compared.

    Tied risks count a half. A row censored at the time of an event outlived it, and two events at
    one time are not compared.
    """
    time, event = outcomes.checked(time, event)
    ranks = np.unique(_predictions(risk, "risk", len(time)), return_inverse=True)[1]
    order = np.lexsort((~event, time))
    ranks, event = ranks[order], event[order]
    # The rows that outlived an event are all those from `later` on.
    places = 2 * np.unique(time, return_inverse=True)[1][order] + ~event
    later, own = np.searchsorted(places, places[event], side="right"), ranks[event]
    if not (pairs := (len(time) - later).sum()):
        return np.nan
    return float(_lower(ranks[::-1], len(time) - later, own) / pairs)


def _lower(ranks: NDArray[np.int64], ends: NDArray[np.int64], bounds: NDArray[np.int64]) -> float:
    """Count the `ranks[:end]` below each bound, and half of those equal to it.

    A prefix is a union of aligned blocks, one for each bit of its length, and all blocks of a size
    are sorted at once.
    """
    size, count = len(ranks), 0.0
    for bit in range(size.bit_length()):
        keys = np.sort((np.arange(size) >> bit) * size + ranks)
        used = (ends >> bit) & 1 == 1
        blocks = (ends[used] >> bit) - 1
        wanted = blocks * size + bounds[used]
        found = np.searchsorted(keys, wanted, "left") + np.searchsorted(keys, wanted, "right")
        count += (found / 2 - (blocks << bit)).sum()
    return count


def integrated_brier(survival: Any, times: Any, time: Any, event: Any) -> float:
    """Give the mean Brier score over `times` (Graf et al., 1999), weighted for censoring.

    `survival` is (N, times). With one time, this is the Brier score then.
    """
    time, event = outcomes.checked(time, event)
    times = outcomes.column(np.atleast_1d(outcomes.numbers(times, "times")), "times")
    if not (np.diff(times) > 0).all() or not times[0] >= 0 or not times[-1] < time.max():
        raise gw.DataError(f"times must rise, from 0 to below the last observed, {time.max():g}.")
    curves = _probabilities(survival, (len(time), len(times)))
    died, alive = outcomes.horizon_weights(time, event, times)
    scores = (died * curves**2 + alive * (1 - curves) ** 2).mean(0)
    return float(np.trapezoid(scores, times) / np.ptp(times) if len(times) > 1 else scores[0])


def calibration_error(
    survival: Any, horizon: float, time: Any, event: Any, *, groups: int = 5
) -> float:
    """Give the mean gap between predicted survival at `horizon` and the Kaplan-Meier estimate.

    The rows are cut into `groups` at the quantiles of their predictions. 0 is perfect.
    """
    time, event = outcomes.checked(time, event)
    if not 0 <= horizon <= time.max() or groups < 1:
        raise gw.SettingsError(f"horizon must be from 0 to {time.max():g}, and groups at least 1.")
    predicted = _probabilities(survival, (len(time), 1))[:, 0]
    bins = np.searchsorted(np.quantile(predicted, np.arange(1, groups) / groups), predicted)
    gaps = np.zeros(len(time))
    for rows in (bins == group for group in np.unique(bins)):
        observed = outcomes.kaplan_meier(time[rows], event[rows], np.array([horizon]))
        gaps[rows] = abs(observed[0] - predicted[rows].mean())
    return float(gaps.mean())


def d_calibration(survival: Any, event: Any, *, bins: int = 10) -> float:
    """Give the p-value of D-calibration (Haider et al., 2020). A small one shows miscalibration.

    `survival` is each row's predicted survival at its own observed time, which is uniform for a
    calibrated model. A censored row is spread evenly below its value.
    """
    from scipy import stats

    if bins < 2:
        raise gw.SettingsError(f"bins must be at least 2, not {bins}.")
    event = outcomes.checked(np.zeros(len(event)), event)[1]
    values = _probabilities(survival, (len(event), 1)).clip(1e-12)
    edges = np.linspace(0, 1, bins + 1)
    below = np.where(event[:, None], values <= edges, np.minimum(edges / values, 1))
    return float(stats.chisquare(np.diff(below.sum(0))).pvalue)


def relative_absolute_error(predicted: Any, time: Any, event: Any) -> tuple[float, float]:
    """Give the mean of |predicted - time| / time, capped at 1, for events and for censored rows.

    A censored row counts as 0 if the prediction is later. A mean of no rows is NaN.
    """
    time, event = outcomes.checked(time, event)
    error = _predictions(predicted, "predicted", len(time)) - time
    error = np.where(event, abs(error), np.maximum(-error, 0))
    capped = np.divide(error, time, out=(error > 0).astype(float), where=error < time)
    seen, censored = (float(capped[r].mean()) if r.any() else np.nan for r in (event, ~event))
    return seen, censored


def cluster_accuracy(found: Any, true: Any) -> float:
    """Give the accuracy under the best matching of clusters. `found` is labels or probabilities."""
    from scipy.optimize import linear_sum_assignment
    from scipy.stats.contingency import crosstab

    labels = outcomes.numbers(found, "found")
    labels = labels.argmax(1) if labels.ndim == 2 else labels
    if len(labels) != len(true):
        raise gw.DataError(f"found has {len(labels)} rows, but true has {len(true)}.")
    counts = crosstab(labels, np.asarray(true)).count
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / len(labels))


def _predictions(values: Any, name: str, rows: int) -> Floats:
    array = outcomes.column(values, name)
    if len(array) != rows:
        raise gw.DataError(f"{name} has {len(array)} rows, but time has {rows}.")
    if np.isnan(array).any():
        raise gw.DataError(f"{name} is missing in rows {gw.listing(np.isnan(array).nonzero()[0])}.")
    return array


def _probabilities(values: Any, shape: tuple[int, int]) -> Floats:
    array = outcomes.numbers(values, "survival")
    array = array[:, None] if array.ndim == 1 else array
    if array.shape != shape:
        raise gw.DataError(f"survival must have shape {shape}, but has {array.shape}.")
    if not ((array >= 0) & (array <= 1)).all():
        raise gw.DataError("survival must hold probabilities, from 0 to 1.")
    return array
