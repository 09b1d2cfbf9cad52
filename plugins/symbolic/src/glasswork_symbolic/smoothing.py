"""A Gaussian process for each variable, with its scales and noise by marginal likelihood."""

import functools

import attrs
import numpy as np
from scipy.optimize import minimize_scalar

from glasswork_symbolic.calculus import Array
from glasswork_symbolic.patches import Batch, Grid

_RATIOS = np.logspace(-9, 2, 23)  # Of the noise's variance to the signal's.
_LEAST_NOISE = 1e-4  # Of a variable's standard deviation.
_MOST_RANK, _MOST_GRIDS = 300, 25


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


def smooth(batches: list[Batch]) -> tuple[Array, Array]:
    """Smooth every batch and set its noise.

    Returns each variable's standard deviation of noise, and a bound that its states keep above:
    a little over 0 if the variable is never clearly negative.
    """
    for batch in batches:
        batch.smooth, batch.noise = np.empty((2, *batch.values.shape))
        batch.roots = []
        for row in batch.values.reshape(-1, batch.values.shape[-1]) if not batch.seen.all() else ():
            known = np.isfinite(row)
            row[~known] = np.interp(np.flatnonzero(~known), np.flatnonzero(known), row[known])
    deviations, bounds = np.array([_variable(batches, v) for v in range(len(batches[0].values))]).T
    return deviations, bounds


def _variable(batches: list[Batch], v: int) -> tuple[float, float]:
    some = batches[:: -(-len(batches) // _MOST_GRIDS)]
    seen = np.concatenate([b.seen[v].ravel() for b in batches])
    process = _Process.fit(some, v)
    for _ in range(0 if seen.all() else 2):  # Gaps filled by a straight line look like noise.
        for batch in some:
            process.apply(batch, v)
        process = _Process.fit(some, v)
    for batch in batches:
        batch.roots.append(process.apply(batch, v))
    values = np.concatenate([b.values[v].ravel() for b in batches])[seen]
    smoothed = np.concatenate([b.smooth[v].ravel() for b in batches])[seen]
    least = (_LEAST_NOISE * (values.std() + 1e-6 * abs(values.mean()) or 1)) ** 2
    variance = max(process.signal * process.ratio / seen.mean(), least)

    # Noise often grows with the value: let its variance be a + b * value², as the lower half
    # of the values and all of them show it.
    squares, level = np.square(values - smoothed), np.square(smoothed)
    low = level <= np.median(level)
    drop = 1 - squares[low].mean() / (squares.mean() + 1e-300)
    scale = level.mean() + 1e-300
    slope = np.clip(drop / (1 - level[low].mean() / scale + 1e-9), 0, 0.98)
    slope *= drop > 3 / np.sqrt(len(level))  # Or else it is chance.
    for batch in batches:
        grown = 1 + slope * (np.square(batch.smooth[v]) / scale - 1)
        batch.noise[v] = np.where(
            batch.seen[v], variance * grown, 100 * variance + 0.01 * values.var()
        )
    deviation = float(np.sqrt(variance))
    positive = smoothed.min() > -2.5 * deviation and smoothed.mean() > 2 * deviation
    bound = min(0.05 * deviation, abs(smoothed).min() + 0.01 * deviation)
    return deviation, bound if positive else -np.inf
