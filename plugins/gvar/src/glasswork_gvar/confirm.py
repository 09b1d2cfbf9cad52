"""Testing on the data the causes that a forecaster proposes.

A flexible model finds patterns in noise, and nothing in its weights tells them from real ones. So
each effect is regressed on simple functions of the inputs that the forecaster relies on most. An
input's p-value is corrected for every function of every input that could have been proposed, which
keeps it honest even if the forecaster was trained on these very rows.

The lags of a smooth series are near copies, so an old value can stand in for a recent one, or for a
curve that is not on offer. An older input must therefore add to what the latest ones explain.
"""

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft, linalg, special

import glasswork as gw
from glasswork_gvar.series import Array, Rows, Series, thinned

_LINEAR, _CURVED = 64, 10  # How many of the strongest inputs get linear and nonlinear terms.
_LATEST = 5  # How many of the strongest causes get them at lag 1 too, whichever lag is strongest.
_SHAPES = 4
_OWN_LAGS = 12
_MOST_ROWS = 20_000
_BLOCKS, _HALVES = 20, 50
_CONTROL = -1
_FAR = 6.0  # In standard deviations.


@attrs.frozen(eq=False)
class Evidence:
    """What the data say of each input.

    Attributes:
        p_values: (lag - 1, cause, effect), not yet corrected for the number of lags or pairs.
        stability: (cause, effect), the share of random halves of the data that show the edge.
        targets: The rows that were forecast.
        residuals: (targets, effect), what the past does not explain.
    """

    p_values: Array
    stability: Array
    targets: Rows
    residuals: Array


def lag_factors(lags: int) -> Array:
    """Give the factors that correct p-values for trying several lags, least for the most recent."""
    each = np.arange(1, lags + 1)
    return np.asarray(each * (1 / each).sum())


def confirm(series: Series, strength: Array, seed: int, halves: int = _HALVES) -> Evidence:
    """Test the inputs, given their `strength` (lag - 1, cause, effect) in some forecaster."""
    lags, count, _ = strength.shape
    targets = thinned(series.targets(lags), _MOST_ROWS)
    p_values, stability = np.ones((count, lags * count)), np.zeros((count, count))
    residuals = np.zeros((count, len(targets)))
    chosen = np.random.default_rng(seed).permuted(
        np.tile(np.arange(_BLOCKS) % 2.0, (halves, 1)), axis=1
    )
    with gw.progress("testing edges", count) as advance:
        for effect in np.flatnonzero(~series.constant):
            terms = _terms(series, targets, strength[..., effect], int(effect))
            y = _centred(series.standard[targets, effect], terms.trust)
            kept = _select(terms, y)
            design, inputs = terms.values[kept], terms.inputs[kept]
            scores, residuals[effect] = _scores(design, y)
            free = np.minimum(_freedom(design), len(y) - len(kept) - 1)
            tail = 2 * special.stdtr(free, -np.abs(scores))
            tested = inputs != _CONTROL
            each = np.broadcast_to((tail * terms.rivals[kept])[:, None], inputs.shape)
            np.minimum.at(p_values[effect], inputs[tested], each[tested])
            if halves and len(kept):
                seen = _seen(design, y, np.sign(scores), chosen)
                for cause in np.unique(inputs[tested] % count):
                    own = (tested & (inputs % count == cause)).any(1)
                    stability[cause, effect] = seen[:, own].any(1).mean()
            advance(1)
    return Evidence(p_values.T.reshape(strength.shape), stability, targets, residuals.T)


@attrs.frozen(eq=False)
class _Terms:
    """The candidate regressors of one effect.

    Attributes:
        values: (terms, N), weighted, centred and of length 1 or 0.
        trust: (N,), the weight of each row. It is below 1 where an input is far out.
        inputs: (terms, 2), the inputs in each term, as `(lag - 1) * variables + cause`.
        lag: The oldest input's lag. Controls count as lag 1.
        rivals: The factor for a term's p-value. Its inverses sum to at most 1 for each input.
        bar: The drop in N log(residual variance) that a term must bring to be kept.
    """

    values: Array
    trust: Array
    inputs: Rows
    lag: Rows
    rivals: Array
    bar: Array


def _terms(series: Series, targets: Rows, strength: Array, effect: int) -> _Terms:
    lags, count = strength.shape
    priority = strength.copy()
    priority[0, effect] = np.inf
    ranked = np.argsort(-priority.ravel(), kind="stable")
    wanted = (np.arange(len(ranked)) < _LINEAR) | (ranked % count == effect)
    ranked = ranked[wanted & ~series.constant[ranked % count]]
    causes = np.argsort(-priority.sum(0), kind="stable")
    top = np.union1d(ranked[:_CURVED], causes[~series.constant[causes]][:_LATEST])
    ranked = np.r_[top, np.setdiff1d(ranked, top)]
    linear = series.standard[targets - 1 - ranked[:, None] // count, ranked[:, None] % count]
    x = linear[: len(top)]
    trust = (_FAR / np.maximum(np.abs(x).max(0), _FAR)) ** 3
    shapes = [x**2, np.abs(x), np.tanh(2 * x), np.sin(2 * x)]
    first, second = np.triu_indices(len(top), 1)
    partner = lag_factors(lags)[np.maximum(top[first], top[second]) // count]
    controls = _controls(series, targets, effect, lags)
    kinds: list[tuple[Array, ArrayLike, ArrayLike]] = [
        (controls, np.full((2, len(controls)), _CONTROL), 1),
        (linear, [ranked, ranked], 2),
        (np.concatenate(shapes), np.tile(top, (2, _SHAPES)), 4 * _SHAPES),
        (x[first] * x[second], [top[first], top[second]], 4 * count * partner),
    ]
    values = _centred(np.concatenate([kind[0] for kind in kinds]), trust)
    lengths = np.sqrt(np.einsum("tn,tn->t", values, values))
    values /= np.where(lengths > 1e-9, lengths, np.inf)[:, None]
    inputs = np.concatenate([np.transpose(kind[1]) for kind in kinds]).astype(np.intp)
    rivals = np.concatenate([np.full(len(kind[0]), kind[2], float) for kind in kinds])
    # The effect's own past enters easily, because leaving it out makes other series look useful.
    own = ((inputs == _CONTROL) | (inputs % count == effect)).all(1)
    lag = inputs.max(1).clip(0) // count + 1
    bar = np.where(own, 2.0, 3.0) + 2 * np.log(rivals * lag_factors(lags)[lag - 1])
    return _Terms(values, trust, inputs, lag, rivals, bar)


def _centred(values: Array, trust: Array) -> Array:
    centred: Array = values - (values @ trust**2 / (trust @ trust))[..., None]
    centred *= trust
    return centred


def _controls(series: Series, targets: Rows, effect: int, lags: int) -> Array:
    """Give the effect's past beyond the window, its mean in the run so far, and a trend."""
    own = series.standard[:, effect]
    depth = series.depth[targets]
    deepest = min(_OWN_LAGS, int(depth.max()))
    past = own[targets - np.minimum(np.arange(lags + 1, deepest + 1)[:, None], depth)]
    start = np.searchsorted(series.run, series.run[targets])
    totals = np.r_[0, own.cumsum()]
    level = (totals[targets] - totals[start]) / (targets - start)
    return np.vstack([past, level, targets - start])


def _select(terms: _Terms, y: Array) -> Rows:
    """Add the best term and drop the worst until neither pays, by sweeps of the Gram matrix.

    Terms with older inputs wait until those of lag 1 have settled.
    """
    rows, size = len(y), len(terms.values)
    stacked = np.vstack([terms.values, y / max(float(np.linalg.norm(y)), 1e-300)])
    swept = stacked @ stacked.T
    swept[-1, -1] += 1e-12  # Below this, an exact fit's error is rounding.
    kept, waiting = np.zeros(size, bool), terms.lag > 1
    for _ in range(2 * size):
        pivots, left = swept.diagonal()[:-1], max(swept[-1, -1], 1e-12)
        usable = kept | (pivots > 1e-10)
        after = left - swept[-1, :-1] ** 2 / np.where(usable, pivots, np.inf)
        free = rows - kept.sum() - 2
        gain = free * np.log(left / np.maximum(after, 1e-12)) + np.where(kept, 1, -1) * terms.bar
        gain[waiting] = -np.inf
        dropping = np.where(kept, gain, -np.inf)
        room = kept.sum() < rows // 4
        best = (dropping if dropping.max() > 0 or not room else gain).argmax()
        if gain[best] <= 0 or not (room or kept[best]):
            if not waiting.any():
                break
            waiting[:] = False
            continue
        column, pivot = swept[best].copy(), swept[best, best]
        swept -= np.outer(column, column / pivot)
        swept[best] = swept[:, best] = column / abs(pivot)
        swept[best, best] = -1 / pivot
        kept[best] ^= True
    return np.flatnonzero(kept)


def _scores(design: Array, y: Array) -> tuple[Array, Array]:
    """Give t statistics and residuals. Each statistic uses the largest of three variances.

    These are the classical one; HC3, for outliers and changing noise; and the sum over blocks of
    time, for errors that are still autocorrelated.
    """
    if not len(design):
        return np.zeros(0), y
    basis, triangle = np.linalg.qr(design.T)
    influence = linalg.solve_triangular(triangle, basis.T)  # (terms, N)
    residuals = y - basis @ (basis.T @ y)
    leverage = np.minimum((basis**2).sum(1) + 1 / len(y), 1 - 1e-9)
    pulls = influence * (residuals / (1 - leverage))
    starts = np.arange(0, len(y), max(int(len(y) ** 0.5 / 2), 1))
    variances = [
        (influence**2).sum(1) * (residuals @ residuals) / (len(y) - len(design) - 1),
        (pulls**2).sum(1),
        (np.add.reduceat(pulls, starts, axis=1) ** 2).sum(1),
    ]
    return influence @ y / np.sqrt(np.max(variances, axis=0) + 1e-300), residuals


def _freedom(design: Array) -> Array:
    """Count the independent observations behind each term, as its degrees of freedom.

    They are few if a handful of rows carry the term (Satterthwaite), or if it drifts or repeats
    (Bartlett). Both make large t statistics common between unrelated series.
    """
    rows = design.shape[1]
    autocorrelation = fft.irfft(np.abs(fft.rfft(design, 2 * rows)) ** 2)
    counts = np.minimum(1 / (design**4).sum(1), rows / (autocorrelation**2).sum(1))
    return np.asarray(np.maximum(counts, 2))


def _seen(design: Array, y: Array, signs: Array, chosen: Array) -> NDArray[np.bool_]:
    """Refit on the `chosen` blocks, and tell which terms keep their sign at the 5% level."""
    blocks = np.array_split(np.vstack([np.full(len(y), len(y) ** -0.5), design, y]), _BLOCKS, 1)
    grams = np.tensordot(chosen, np.stack([block @ block.T for block in blocks]), 1)
    inverse = np.linalg.inv(grams[:, :-1, :-1] + 1e-12 * np.eye(len(design) + 1))
    weights = (inverse @ grams[:, :-1, -1:])[..., 0]
    error = np.maximum(grams[:, -1, -1] - (weights * grams[:, -1, :-1]).sum(1), 1e-300)
    variance = inverse.diagonal(0, 1, 2) * error[:, None] / max(len(y) / 2 - len(design) - 1, 1)
    return np.asarray((weights / np.sqrt(np.abs(variance)))[:, 1:] * signs > 1.96)
