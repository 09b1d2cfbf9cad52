"""The rows of a search, and what they say about the rates of new rows."""

from typing import Any

import numpy as np

from glasswork_fairness import rates as stats
from glasswork_fairness.groups import Floats, Ints
from glasswork_fairness.rates import COMPARED, LABELS, Metric

_MISFIT = 0.02  # By how much a gap may be off when probabilities stand in for the labels.
_DOUBT = 2.0  # The variances of a disagreement between the two that are put down to chance.
_FALSE_ALARMS = 0.1


class Rows:
    """The cells of the search rows, and the rates that a metric compares on them."""

    def __init__(self, cells: Ints, known: Any, metric: Metric, taught: int) -> None:
        """`known` marks the (3, groups) defined rates. For `taught`, see `Smooth`."""
        self.cells, self.known, self.metric, self.taught = cells, known, metric, taught
        self.groups, self.compared = known.shape[1], COMPARED[metric]
        self.sizes = np.bincount(cells, minlength=2 * self.groups).reshape(-1, 2).astype(float)
        self.totals = np.where(known, stats.by_rate(self.sizes), np.nan)[self.compared]

    def rates(self, selected: Floats) -> Floats:
        """Map the selected rows of each (..., group, label) to (..., compared rates, groups)."""
        return stats.by_rate(selected)[..., self.compared, :] / self.totals


class Evidence:
    """Estimates each group's rates from all of its rows, and not only from those with the label.

    A true positive rate on 30 positives hangs on one or two of them. So a row counts by its
    probability of having the label, and by its label only as far as the labels are many, or
    contradict the probabilities. Selection rates need no labels, and are plain shares.

    Attributes:
        counted: The (compared rates, rows) chance that a row counts towards a rate.
        plain_errors: The (compared rates, groups) standard errors of rates from labels alone.
        errors: Those of these estimates. Both are as if the groups were alike.
    """

    def __init__(self, rows: Rows, probabilities: Floats, soft: Floats) -> None:
        """Weigh the labels against the `probabilities`, for the original's `soft` decisions."""
        self._rows, self._groups, self._known = rows, rows.cells // 2, np.isfinite(rows.totals)
        self.counted = LABELS[rows.compared] @ np.stack([1 - probabilities, probabilities])
        labelled = LABELS[rows.compared][:, rows.cells % 2]
        pooled = (self.counted @ soft / self.counted.sum(1))[:, None]
        self.plain_errors = np.sqrt(np.maximum(pooled * (1 - pooled), 0.05) / rows.totals)
        squares = self.counted * ((soft - pooled) ** 2 + 1e-12)
        share = (squares * (1 - self.counted)).sum(1)[:, None] / squares.sum(1)[:, None]
        noise = share * self.plain_errors**2  # The part of the variance that labels bring.
        residuals = self._sums((self._shares(labelled) - self._shares(self.counted)) * soft)
        # Each group is set against the largest other one.
        ranks, rate = np.argsort(-np.nan_to_num(rows.totals), 1), np.c_[: len(noise)]
        other = np.where(np.arange(rows.groups) == ranks[:, :1], ranks[:, 1:2], ranks[:, :1])
        both, disagreement = noise + noise[rate, other], residuals - residuals[rate, other]
        misfit = np.maximum(_MISFIT**2, disagreement**2 - _DOUBT * both)
        trust = misfit / (misfit + both)
        self.errors = np.sqrt(self.plain_errors**2 - (1 - trust) * noise)
        trusted = trust[:, self._groups]
        self._weights = self._shares(self.counted + trusted * (labelled - self.counted))

    def _sums(self, values: Floats) -> Floats:
        return np.stack([np.bincount(self._groups, own, self._rows.groups) for own in values])

    def _shares(self, counted: Floats) -> Floats:
        return stats.divide(counted, self._sums(counted)[:, self._groups])

    def rates(self, decisions: Floats) -> Floats:
        """Give the (compared rates, groups) of the rows' decisions."""
        return np.where(self._known, self._sums(self._weights * decisions), np.nan)

    def histogram(self, bins: Ints, size: int) -> Floats:
        """Give each of `size` bins' part of the rates, as (bins, compared rates, groups)."""
        groups = self._rows.groups
        parts = [np.bincount(bins * groups + self._groups, w, size * groups) for w in self._weights]
        return np.where(self._known, np.reshape(parts, (-1, size, groups)).swapaxes(0, 1), np.nan)

    def shows_a_gap(self, rates: Floats) -> bool:
        """Tell whether any two groups differ by more than they would by chance in a fair model."""
        from scipy.special import ndtri

        errors = np.hypot(self.errors[..., None], self.errors[:, None])
        leads = (rates[..., None] - rates[:, None]) / errors
        pairs = np.isfinite(leads).sum() - np.isfinite(rates).sum()
        return bool(np.nanmax(leads) > -ndtri(_FALSE_ALARMS / pairs))
