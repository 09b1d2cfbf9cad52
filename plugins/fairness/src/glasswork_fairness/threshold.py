"""The decisions at every threshold at once, from one histogram of the scores."""

import numpy as np

from glasswork_fairness.groups import Floats, Ints


def counts(bins: Ints, cells: Ints, thresholds: int, groups: int) -> Floats:
    """Count the rows of each (threshold, group, label, decision). Bin k is above k thresholds."""
    flat = np.bincount(bins * 2 * groups + cells, minlength=(thresholds + 1) * 2 * groups)
    below = flat.reshape(-1, groups, 2).cumsum(0, dtype=float)
    return np.stack([below[:-1], below[-1] - below[:-1]], -1)


def sweep(scores: Floats, cells: Ints, thresholds: Floats, groups: int) -> Floats:
    """Give those counts for rising thresholds, where the decision is `score > threshold`."""
    return counts(np.searchsorted(thresholds, scores), cells, len(thresholds), groups)
