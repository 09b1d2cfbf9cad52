"""Judging the candidates of a repair, on the rows that the search may see."""

from typing import Any, NamedTuple

import attrs
import numpy as np

from glasswork_fairness import rates as stats
from glasswork_fairness import threshold
from glasswork_fairness.evidence import Evidence, Rows
from glasswork_fairness.groups import Floats
from glasswork_fairness.objective import Objective, sigmoid
from glasswork_fairness.smooth import Smooth, density

_STEP = 0.04
_GRID = (np.arange(-100, 101) + 1 / 7) * _STEP  # Thresholds. Constant scores lie on none of them.
_BANDWIDTH = 0.25  # Of soft decisions, for a thousand rows.
_PAST_AIM, _PAST_TOLERANCE = 1.0, 10.0  # The accuracy that one unit of excess gap is worth.
_DRIFT = 0.3  # The same for the drift.
_LEAST_AIM = 1 / 3
_INSIDE = 0.25
_PROGRESS = 1e-3


@attrs.frozen(eq=False)
class Candidate:
    """One state of the network, at its best threshold.

    Attributes:
        step: The pruned units or gradient steps so far.
        cut: The threshold, as log-odds.
        accuracy: Balanced accuracy there.
        gap: The gap there.
        merit: What candidates are ranked by.
    """

    step: int
    cut: float
    accuracy: float
    gap: float
    merit: float


class Reading(NamedTuple):
    """Scores as the search sees them: calibrated, so that the natural threshold is 0.

    Attributes:
        slope: Of the calibration.
        offset: Of the calibration.
        values: The calibrated log-odds.
        unit: The scale of thresholds and of soft decisions.
        rates: The (compared rates, groups) to expect of new rows at the natural threshold.
        optimism: What was taken off the rates of these rows to get them.
        smooth: The smooth rates of the taught rows.
        loss: The objective, plus the drift.
        drift: How far the other classes or labels have moved.
    """

    slope: float
    offset: float
    values: Floats
    unit: float
    rates: Floats
    optimism: Floats
    smooth: Floats
    loss: float
    drift: float


class Goal(NamedTuple):
    """What the user asked for. `held_out` is the ratio of held-out rows to search rows."""

    tolerance: float
    margin: float | None
    floor: float | None
    confidence: float
    held_out: float

    def aim(self, errors: Floats) -> float:
        """Leave room for the search's own error and for the held-out interval."""
        from scipy.special import ndtri

        if self.margin is not None:
            return max(self.tolerance - self.margin, 0.0)
        error = float(np.sqrt(np.sort(errors**2)[:, :2].sum(1).max()))  # Of the two largest groups.
        reach = float(ndtri((1 + self.confidence) / 2) / np.sqrt(self.held_out))
        return max(self.tolerance - error * (1 + reach), _LEAST_AIM * self.tolerance)

    def least_accuracy(self, original: float) -> float:
        """Give the floor, by default half as far above chance as the original."""
        return max(original + 0.5, 1.0) / 2 if self.floor is None else self.floor


def excess(rates: Floats, slack: Floats) -> Any:
    """Give how far the widest gap passes what the two groups' `slack` allows."""
    spans = np.fmax.reduce(rates - slack, -1) - np.fmin.reduce(rates + slack, -1)
    return np.maximum(spans.max(-1), 0)


def _chance_part(rates: Floats, errors: Floats) -> Floats:
    """Give each rate's share of the part of a gap that is put down to chance.

    Of a gap d with error e, that is e² / d (James and Stein). To close it too would make a fair
    model unfair.
    """
    lead = np.fmax.reduce(abs(rates[..., None] - rates[:, None]), -1)
    pair = np.hypot(errors, np.fmin.reduce(errors, -1, keepdims=True))
    part: Floats = errors**2 / np.maximum(lead, pair)
    return part


class Search:
    """Keeps the candidate with the most accuracy within the aim.

    Attributes:
        aim: The gap that is sought.
        floor: The least balanced accuracy of a candidate.
        gain: How much faster real rates move than the smooth ones.
        start: The reading of the original network.
        needed: Whether its gap is wider than the aim, and than chance would make it.
        history: Every candidate, from the original network.
        best: The best one.
        idle: The candidates since the last real gain in merit.
    """

    def __init__(self, rows: Rows, scores: Floats, goal: Goal) -> None:
        self.rows, self.objective = rows, Objective.of(scores, rows.cells)
        self._bandwidth = float(np.clip(_BANDWIDTH * (1000 / len(scores)) ** (1 / 3), _STEP, 0.5))
        middles = np.append(_GRID, _GRID[-1] + _STEP) - _STEP / 2
        self._soften = sigmoid((middles - _GRID[:, None]) / self._bandwidth)
        *_, values, unit = self._calibrated(scores)
        self._first, decided = sigmoid(values / unit), sigmoid(values / (unit * self._bandwidth))
        self._evidence = evidence = Evidence(rows, self.objective.expected, decided)
        counted, errors = evidence.counted, evidence.errors
        self.smooth = Smooth(rows.cells // 2, rows.groups, counted, rows.taught)
        sharp, wide = (density(values, unit * w) @ counted.sum(0) for w in (self._bandwidth, 1))
        self.gain = float(np.clip(sharp / max(wide, 1e-12), 1, 2))
        self.start = self.read(scores)
        self.aim, self.history = goal.aim(evidence.plain_errors), list[Candidate]()
        self._slack = np.fmax(self.aim / 2, _chance_part(self.start.rates, errors))
        self._allowed = np.fmax(np.fmax(goal.tolerance / 2, errors / 2), self._slack)
        self.needed = evidence.shows_a_gap(self.start.rates) and not self.on_aim(self.start)
        self.best = self.original = self._record(0, self.start)
        self.idle, self._milestone = 0, self.best.merit
        self.floor = goal.least_accuracy(self.original.accuracy)

    def _calibrated(self, scores: Floats) -> tuple[float, float, Floats, float]:
        slope, offset = self.objective.calibration(scores)
        values = slope * scores + offset
        return slope, offset, values, float(np.clip(values.std(), 1e-3, 1))

    def read(self, scores: Floats, drift: float = 0.0) -> Reading:
        """Calibrate scores, and measure the objective and the rates."""
        (slope, offset, values, unit), rows = self._calibrated(scores), self.rows
        sharp, wide = sigmoid(values / (unit * self._bandwidth)), sigmoid(values / unit)
        optimism = self.gain * self.smooth.optimism(wide - self._first)
        smooth = self.gain * self.smooth.rates(wide[: rows.taught], slice(rows.taught))
        rates, loss = self._evidence.rates(sharp) - optimism, self.objective.loss(values) + drift
        return Reading(slope, offset, values, unit, rates, optimism, smooth, loss, drift)

    def _record(self, step: int, reading: Reading) -> Candidate:
        """Choose the threshold: for the original by accuracy alone, and later by merit."""
        rows, objective, size = self.rows, self.objective, len(_GRID)
        steps = np.ceil((reading.values / reading.unit - _GRID[0]) / _STEP)
        bins = np.clip(steps, 0, size).astype(np.int64)
        counts = threshold.counts(bins, rows.cells, size, rows.groups)
        accuracies, binned = stats.accuracy_of(counts), self._evidence.histogram(bins, size + 1)
        rates, soft = binned[:0:-1].cumsum(0)[::-1], np.tensordot(self._soften, binned, 1)
        gains = np.bincount(bins, objective.mass * (2 * objective.chance - 1), size + 1)
        expected = self._soften @ gains
        merits = expected - _DRIFT * reading.drift
        merits -= _PAST_AIM * excess(soft - reading.optimism, self._slack)
        merits -= _PAST_TOLERANCE * excess(rates - reading.optimism, self._allowed)
        if self.history:
            # A threshold alone repairs nothing, and nor does a network that is of no use.
            merits[:] = -np.inf if np.array_equal(reading.values, self.start.values) else merits
            merits[(accuracies < self.floor) | (accuracies <= 0.5)] = -np.inf
        at = int(np.argmax(merits if self.history and merits.max() > -np.inf else expected))
        cut = (_GRID[at] * reading.unit - reading.offset) / reading.slope
        found = cut, accuracies[at], stats.gap_of(rows.rates(counts[at, ..., 1])), merits[at]
        self.history.append(Candidate(step, *map(float, found)))
        return self.history[-1]

    def consider(self, step: int, reading: Reading) -> bool:
        """Judge a changed network at its best threshold, and tell whether it is the best yet."""
        candidate = self._record(step, reading)
        self.idle += 1
        if candidate.merit > self._milestone + _PROGRESS:
            self.idle, self._milestone = 0, candidate.merit
        self.best = candidate if candidate.merit > self.best.merit else self.best
        return self.best is candidate

    def on_aim(self, reading: Reading) -> bool:
        """Tell whether the gap at the natural threshold is as small as is sought."""
        return not excess(reading.rates, self._slack)

    def tolerable(self, reading: Reading) -> bool:
        """Tell whether it is within the tolerance, or within the noise of the rows."""
        return not excess(reading.rates, self._allowed)

    def overshoot(self, rates: Floats) -> Floats:
        """Give (..., rate, group, other group): by how much each lead is too large.

        The search steers a little inside the aim, so that it arrives.
        """
        slack = np.maximum(_INSIDE * self._slack, self._slack - 0.005)
        low, high = rates - slack, rates + slack
        return np.nan_to_num(low[..., :, None] - high[..., None, :], nan=-1)

    def violation(self, rates: Floats) -> Any:
        """Give the norm of all leads that are too large, for (..., compared rates, groups)."""
        return np.sqrt((np.maximum(self.overshoot(rates), 0) ** 2).sum((-1, -2, -3)))
