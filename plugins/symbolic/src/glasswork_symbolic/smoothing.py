"""A Gaussian process for each variable, with its scales and noise by marginal likelihood."""

import functools
from typing import NamedTuple

import attrs
import numpy as np
from scipy.optimize import minimize_scalar

from glasswork_symbolic.calculus import Array
from glasswork_symbolic.patches import Batch, Grid

_RATIOS = np.logspace(-9, 2, 23)  # Of the noise's variance to the signal's.
_LEAST_NOISE = 1e-4  # Of a variable's standard deviation.
_MOST_RANK, _MOST_GRIDS, _MOST_FOR_GROWTH = 300, 25, 10_000
_GROWTHS = np.r_[0, np.logspace(-1, 7, 25)]  # The noise that grows with the value, over the rest.
_CHANCE = 9  # Twice the log-likelihood ratio that growth must reach: three standard errors.
_GROSS, _ROUNDS = 6, 3


def _spectrum(grid: Grid, lengths: Array) -> tuple[Array, list[Array]]:
    """Give the eigenvalues of a product of Matérn-7/2 kernels, and each axis's eigenvectors."""
    values, vectors = [], []
    for nodes, length in zip(grid.nodes, lengths, strict=True):
        r = np.sqrt(7) * abs(nodes[:, None] - nodes) / length
        own, basis = np.linalg.eigh((1 + r + 0.4 * r**2 + r**3 / 15) * np.exp(-r))
        values.append(np.maximum(own, 1e-14))
        vectors.append(basis)
    return functools.reduce(np.kron, values), vectors


def _turned(values: Array, matrices: list[Array]) -> Array:
    """Multiply (patches, points) by a Kronecker product, one axis at a time."""
    values = values.reshape(len(values), *map(len, matrices))
    for matrix in matrices:
        values = np.moveaxis(values, 1, -1) @ matrix
    return values.reshape(len(values), -1)


@attrs.frozen
class _Process:
    mean: float
    lengths: Array
    ratio: float
    signal: float

    @classmethod
    def fit(cls, batches: list[Batch], variable: int) -> "_Process":
        mean = np.concatenate([b.values[variable].ravel() for b in batches]).mean()
        count = sum(b.values[variable].size for b in batches)

        def profile(lengths: Array, ratios: Array = _RATIOS) -> tuple[float, float, float]:
            """Give minus the log-likelihood at the best ratio, that ratio, and the signal."""
            squares, volume = np.full(len(ratios), 1e-200), np.zeros(len(ratios))
            for batch in batches:
                spectrum, vectors = _spectrum(batch.grid, lengths)
                variances = spectrum + ratios[:, None]
                power = np.square(_turned(batch.values[variable] - mean, vectors)).sum(0)
                squares += (power / variances).sum(1)
                volume += len(batch.runs) * np.log(variances).sum(1)
            costs = count * np.log(squares) + volume
            best = costs.argmin()
            if ratios is _RATIOS:
                return profile(lengths, ratios[best] * np.logspace(-0.4, 0.4, 13))
            return costs[best], ratios[best], squares[best] / count

        steps = np.median([[np.diff(n).mean() for n in b.grid.nodes] for b in batches], axis=0)
        lengths = 10 * steps
        for axis in [*range(len(steps))] * min(len(steps), 2):

            def cost(log: float, axis: int = axis) -> float:
                lengths[axis] = steps[axis] * np.exp(log)
                return profile(lengths)[0]

            cost(minimize_scalar(cost, bounds=(0.4, 6), options={"xatol": 0.1}).x)
        return cls(mean, lengths, *profile(lengths)[1:])

    def apply(self, batch: Batch, variable: int) -> Array:
        """Smooth a batch and fill its gaps. Give a root of the posterior covariance."""
        spectrum, vectors = _spectrum(batch.grid, self.lengths)
        kept = spectrum / (spectrum + self.ratio)
        values, seen = batch.values[variable], batch.seen[variable]
        basis = functools.reduce(np.kron, vectors)
        if not seen.all():
            precision = basis / (spectrum + self.ratio) @ basis.T
            for row, known in zip(values, seen, strict=True):
                pull = precision[np.ix_(~known, known)] @ (row[known] - self.mean)
                row[~known] = self.mean - np.linalg.solve(precision[np.ix_(~known, ~known)], pull)
        batch.smooth[variable] = self.mean + (values - self.mean) @ basis * kept @ basis.T
        order = np.argsort(-kept)[:_MOST_RANK]
        root: Array = basis[:, order] * np.sqrt(self.signal * self.ratio * kept[order])
        return root


class Noise(NamedTuple):
    """What smoothing shows of one variable.

    Attributes:
        deviation: The noise's standard deviation, over all values.
        bound: What its states keep above: a little over 0 if it is never clearly negative.
        drowned: Whether nearly all of its change is noise.
        outliers: How many values were taken for errors, and are now missing.
    """

    deviation: float
    bound: float
    drowned: bool
    outliers: int


def smooth(batches: list[Batch]) -> list[Noise]:
    """Smooth every batch and set its noise."""
    for batch in batches:
        batch.smooth, batch.noise = np.empty((2, *batch.values.shape))
        batch.roots = [np.empty(0)] * len(batch.values)
    return [_variable(batches, v) for v in range(len(batches[0].values))]


def _smoothed(batches: list[Batch], v: int) -> tuple[Array, Array, float]:
    """Smooth a variable. Give the values that were seen, their smooth twins, and the noise."""
    some = batches[:: -(-len(batches) // _MOST_GRIDS)]
    seen = np.concatenate([b.seen[v].ravel() for b in batches])
    for batch in () if seen.all() else batches:
        for row, known in zip(batch.values[v], batch.seen[v], strict=True):
            row[~known] = np.interp(np.flatnonzero(~known), np.flatnonzero(known), row[known])
    process = _Process.fit(some, v)
    for _ in range(0 if seen.all() else 2):  # Gaps filled by a straight line look like noise.
        for batch in some:
            process.apply(batch, v)
        process = _Process.fit(some, v)
    for batch in batches:
        batch.roots[v] = process.apply(batch, v)
    values = np.concatenate([b.values[v].ravel() for b in batches])[seen]
    smoothed = np.concatenate([b.smooth[v].ravel() for b in batches])[seen]
    return values, smoothed, process.signal * process.ratio / seen.mean()


def _growth(squares: Array, smoothed: Array) -> tuple[float, float]:
    """Give the likeliest a and b for squared errors of variance a + b * value²."""
    step = -(-len(squares) // _MOST_FOR_GROWTH)
    squares, level = squares[::step] + 1e-300, np.square(smoothed[::step]) + 1e-300
    shapes = 1 + _GROWTHS[:, None] * level / level.mean()
    scales = (squares / shapes).mean(1)
    costs = len(level) * np.log(scales) + np.log(shapes).sum(1) + _CHANCE * (_GROWTHS > 0)
    best = costs.argmin()
    return scales[best], scales[best] * _GROWTHS[best] / level.mean()


def _drop_outliers(batches: list[Batch], v: int, values: Array, smoothed: Array) -> int:
    """Take the worst gross errors, such as a slipped decimal point, as missing. Count them.

    They are far beyond the usual error and that at their level, and large for the variable.
    """
    squares, spread = np.square(values - smoothed), np.ptp(np.quantile(values, [0.25, 0.75]))
    gross = max(_GROSS**2 * squares.mean(), (spread / 4) ** 2, squares.max() / 9)
    if squares.max() <= gross:
        return 0
    (a, b), count = _growth(squares, smoothed), 0
    for batch in batches:
        limit = np.maximum(gross, 9 * (a + b * np.square(batch.smooth[v])))
        far = batch.seen[v] & (np.square(batch.values[v] - batch.smooth[v]) > limit)
        far &= (2 * far.sum(1) < batch.seen[v].sum(1))[:, None]  # Or else they are not lone.
        batch.seen[v] &= ~far
        count += int(far.sum())
    return count


def _variable(batches: list[Batch], v: int) -> Noise:
    (values, smoothed, variance), outliers = _smoothed(batches, v), 0
    for _ in range(_ROUNDS):  # The largest errors hide smaller ones.
        if not (dropped := _drop_outliers(batches, v, values, smoothed)):
            break
        outliers += dropped
        values, smoothed, variance = _smoothed(batches, v)

    squares = np.square(values - smoothed)
    a, b = _growth(squares, smoothed)
    least = (_LEAST_NOISE * (values.std() + 1e-6 * abs(values.mean()) or 1)) ** 2
    variance = max(variance, least)
    inflation = variance / (squares.mean() + 1e-300)  # Residuals understate the noise.
    for batch in batches:
        grown = np.maximum(inflation * (a + b * np.square(batch.smooth[v])), least)
        batch.noise[v] = np.where(batch.seen[v], grown, 100 * variance + 0.01 * values.var())
    deviation, lowest = np.sqrt([variance, min(b.noise[v].min() for b in batches)]).tolist()
    positive = smoothed.min() > -2.5 * deviation and smoothed.mean() > 2 * lowest
    bound = min(0.05 * lowest, abs(smoothed).min() + 0.01 * lowest) if positive else -np.inf
    drowned = np.ptp(values) > 0 and smoothed.var() < 0.25 * variance
    return Noise(deviation, bound, bool(drowned), outliers)
