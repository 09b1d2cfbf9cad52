"""Rates by group, the gaps between them, and their intervals."""

from typing import Any, Literal

import numpy as np

from glasswork_fairness.groups import Floats, Ints

Metric = Literal["spd", "eod", "odds"]

RATES = ("selection", "true_positive", "false_positive")
COMPARED = {"spd": [0], "eod": [1], "odds": [1, 2]}
TITLES = {"spd": "statistical parity", "eod": "equal opportunity", "odds": "equalised odds"}
LABELS = np.array([[1.0, 1.0], [0.0, 1.0], [1.0, 0.0]])  # The labels that each rate counts.

_PRIOR = 0.5
_DRAWN_AT_ONCE = 2_000_000


def divide(part: Any, whole: Any) -> Floats:
    """Divide, with NaN for a whole of zero."""
    share: Floats = part / np.where(whole > 0, whole, np.nan)
    return share


def by_rate(cells: Any) -> Floats:
    """Sum (..., groups, 2 labels) over the labels that each rate counts, to (..., 3, groups)."""
    sums: Floats = np.swapaxes(cells @ LABELS.T, -1, -2)
    return sums


def rates_of(counts: Any) -> Floats:
    """Map counts (..., groups, label, decision) to the (..., 3, groups) `RATES`."""
    return divide(by_rate(counts[..., 1]), by_rate(counts.sum(-1)))


def accuracy_of(counts: Any) -> Floats:
    """Map the same counts to balanced accuracy."""
    pooled = rates_of(counts.sum(-3, keepdims=True))[..., 0]
    return (pooled[..., 1] + 1 - pooled[..., 2]) / 2


def gap_of(rates: Floats) -> Floats:
    """Reduce (..., compared rates, groups) to one gap, passing over undefined rates.

    One rate of two groups gives the first minus the second (Eqs. 7.1 and 7.2). Otherwise it is the
    largest difference between any two groups, which is undefined unless each rate has two.
    """
    if rates.shape[-2:] == (1, 2):
        return rates[..., 0, 0] - rates[..., 0, 1]
    spans = np.fmax.reduce(rates, -1) - np.fmin.reduce(rates, -1)
    gap: Floats = np.where(np.isfinite(rates).sum(-1) > 1, spans, np.nan).max(-1)
    return gap


def gap_interval(rates: Floats, draws: Floats, confidence: float) -> tuple[float, float]:
    """Give the interval of `gap_of(rates)`, from the (samples, compared rates, groups) draws.

    The largest of many differences exceeds zero by chance alone, so its own quantiles would find
    bias in a fair model. Its interval follows from simultaneous intervals for all pairs instead.
    """
    if np.isnan(gap_of(rates)):
        return np.nan, np.nan
    if rates.shape == (1, 2):
        low, high = interval(gap_of(draws), confidence)
        return float(low), float(high)
    sizes, errors, largest = [], [], np.zeros(len(draws))
    for rate, drawn in zip(rates, draws.swapaxes(0, 1), strict=True):
        rate, drawn = rate[np.isfinite(rate)], drawn[:, np.isfinite(rate)]
        for group in range(1, len(rate)):
            differences = drawn[:, :group] - drawn[:, [group]]
            sizes.append(abs(rate[:group] - rate[group]))
            errors.append(differences.std(0))
            strays = abs(differences - differences.mean(0)) / errors[-1]
            largest = np.maximum(largest, strays.max(1))
    size, reach = np.concatenate(sizes), np.quantile(largest, confidence) * np.concatenate(errors)
    return max(float((size - reach).max()), 0.0), min(float((size + reach).max()), 1.0)


def interval(draws: Floats, confidence: float) -> Floats:
    """Give the central interval along the first axis."""
    return np.quantile(draws, [(1 - confidence) / 2, (1 + confidence) / 2], axis=0)


def resample(outcomes: Ints, subjects: Ints, groups: int, samples: int, seed: int) -> Floats:
    """Draw (samples, groups, label, decision) counts by the Bayesian bootstrap over subjects.

    `outcomes` is `2 * cell + decision`. Each subject gets an exponential weight, so the k subjects
    who have the same rows share one Gamma(k) draw and the cost does not grow with their number.
    Half a subject is added to each outcome (Jeffreys's prior), so that 8 of 8 is not a certainty.
    """
    from scipy import sparse

    generator, size = np.random.default_rng(seed), 4 * groups
    alone = np.bincount(subjects)[subjects] == 1
    ones = np.ones(len(rest := outcomes[~alone]))
    numbers = np.unique(subjects[~alone], return_inverse=True)[1]
    table = sparse.csr_array((ones, (numbers, rest)), shape=(numbers.max(initial=-1) + 1, size))
    singles = np.bincount(outcomes[alone], minlength=size)
    rows = np.bincount(outcomes // 4, minlength=groups)
    typical = np.nan_to_num(divide(rows, subject_counts(outcomes // 4, subjects, groups)), nan=1)
    draws = generator.standard_gamma(singles, (samples, size))
    draws += generator.standard_gamma(_PRIOR, (samples, size)) * typical.repeat(4)
    kinds: dict[bytes, list[int]] = {}
    for subject, (start, stop) in enumerate(zip(table.indptr, table.indptr[1:], strict=False)):
        key = table.indices[start:stop].tobytes() + table.data[start:stop].tobytes()
        kinds.setdefault(key, [subject, 0])[1] += 1
    distinct, step = np.array(list(kinds.values())), max(_DRAWN_AT_ONCE // samples, 1)
    for done in range(0, len(distinct), step):
        first, times = distinct[done : done + step].T
        draws += generator.standard_gamma(times, (samples, len(times))) @ table[first]
    return draws.reshape(samples, groups, 2, 2)


def subject_counts(groups: Ints, subjects: Ints, size: int) -> Ints:
    """Count the different subjects in each of `size` groups."""
    return np.bincount(np.unique(subjects * size + groups) % size, minlength=size)


def defined(cells: Ints, subjects: Ints, groups: int, least: int) -> Any:
    """Tell which of the (3, groups) rates rest on at least `least` subjects."""
    counted = (LABELS[:, cells % 2] > 0).reshape(3, -1)
    return np.stack([subject_counts(cells[c] // 2, subjects[c], groups) >= least for c in counted])


def proxy_weights(sizes: Any, rates: Floats, metric: Metric) -> tuple[Floats, tuple[int, int, int]]:
    """Give each cell's weight in the proxy, which is the weighted sum of the rows' probabilities.

    For two groups these are Eqs. 7.3 and 7.4. Otherwise the proxy is for the rate and the two
    groups that differ most in the (3, groups) `rates`. Also gives that rate and those groups.
    """
    compared = rates[COMPARED[metric]]
    rate = COMPARED[metric][np.argmax(np.nanmax(compared, 1) - np.nanmin(compared, 1))]
    order = np.argsort(rates[rate], kind="stable")[: np.isfinite(rates[rate]).sum()]
    first, second = sorted((int(order[0]), int(order[-1])))
    weights, totals = np.zeros(sizes.shape), by_rate(sizes)[rate]
    weights[first], weights[second] = LABELS[rate] / totals[first], -LABELS[rate] / totals[second]
    return weights.reshape(-1), (rate, first, second)
