"""How Algorithms 4 and 5 of the thesis judge their candidates."""

import numpy as np

from glasswork_fairness import rates as stats
from glasswork_fairness import threshold
from glasswork_fairness.evidence import Rows
from glasswork_fairness.groups import Floats
from glasswork_fairness.search import Candidate, Goal

_PROBABILITIES = np.arange(1, 100) / 100
_CUTS = np.concatenate([[-1e3], np.log(_PROBABILITIES / (1 - _PROBABILITIES)), [1e3]])


class PublishedSearch:
    """Keeps the least bias above a floor, with each threshold chosen for accuracy alone.

    Attributes:
        weights: Each row's weight in the proxy, times the sign of the original gap.
    """

    aim = 0.0

    def __init__(self, rows: Rows, scores: Floats, goal: Goal) -> None:
        self.rows, self.history = rows, list[Candidate]()
        self.best = self.original = self._record(0, scores)
        self.floor = goal.least_accuracy(self.original.accuracy)
        counts = threshold.sweep(scores, rows.cells, np.array([self.original.cut]), rows.groups)[0]
        rates = np.where(rows.known, stats.rates_of(counts), np.nan)
        weights, (rate, first, second) = stats.proxy_weights(rows.sizes, rates, rows.metric)
        self.weights = np.sign(rates[rate, first] - rates[rate, second]) * weights[rows.cells]

    def _record(self, step: int, scores: Floats) -> Candidate:
        counts = threshold.sweep(scores, self.rows.cells, _CUTS, self.rows.groups)
        at = int(np.argmax(accuracies := stats.accuracy_of(counts)))
        gap = float(stats.gap_of(self.rows.rates(counts[at, ..., 1])))
        self.history.append(
            Candidate(step, float(_CUTS[at]), float(accuracies[at]), gap, -abs(gap))
        )
        return self.history[-1]

    def consider(self, step: int, scores: Floats) -> bool:
        """Judge a changed network, and tell whether it is the best yet."""
        candidate = self._record(step, scores)
        useful = candidate.accuracy >= self.floor and candidate.accuracy > 0.5
        self.best = candidate if useful and candidate.merit > self.best.merit else self.best
        return self.best is candidate
