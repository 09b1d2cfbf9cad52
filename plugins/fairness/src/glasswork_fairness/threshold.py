"""The decisions at every threshold at once, from one histogram of the scores."""

import numpy as np

from glasswork_fairness.groups import Floats, Ints


def histogram(bins: Ints, cells: Ints, thresholds: int, groups: int) -> Floats:
    """Count the rows of each (bin, group, label). A row in bin k is above k thresholds."""
    flat = np.bincount(bins * 2 * groups + cells, minlength=(thresholds + 1) * 2 * groups)
    return flat.reshape(-1, groups, 2).astype(float)


def counts_of(binned: Floats) -> Floats:
    """Turn a histogram into counts (threshold, group, label, decision)."""
    rejected = binned[:-1].cumsum(0)
    return np.stack([rejected, binned.sum(0) - rejected], -1)


def sweep(scores: Floats, cells: Ints, thresholds: Floats, groups: int) -> Floats:
    """Give those counts for rising thresholds, where the decision is `score > threshold`."""
    return counts_of(histogram(np.searchsorted(thresholds, scores), cells, len(thresholds), groups))
