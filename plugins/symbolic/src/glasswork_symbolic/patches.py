"""Runs cut into small patches, with the test functions that integrate over them."""

import copy
import functools
import itertools
import math
from collections import defaultdict

import attrs
import numpy as np
from scipy.interpolate import BSpline, make_interp_spline

import glasswork as gw
from glasswork_symbolic.calculus import Array
from glasswork_symbolic.fields import Observed, Run

# By the number of axes: the most points of a patch, and the most test functions, along each.
_MOST_NODES = {1: 56, 2: 32, 3: 10, 4: 6}
_MOST_TESTS = {1: 28, 2: 12, 3: 5, 4: 3}
_MOST_PATCHES, _MOST_GRIDS, _MOST_CELLS = 3000, 250, 3_000_000
_GAUSS = np.polynomial.legendre.leggauss(6)


def integrals(nodes: Array, order: int, most: int) -> Array:
    """Give (2, order + 1, tests, nodes) weights: entry k of a function's values is ∫ φ ∂ᵏh.

    It is computed as (-1)ᵏ ∫ h ∂ᵏφ, with B-splines φ that vanish at both ends to that order, and h
    the spline through the values. The second set is the change on going to a spline of a lower
    degree, which measures the error of the first.
    """
    degree = min(max(order + 1, 5), len(nodes) - 1)
    tests = max(min(most, (len(nodes) - order + 1) // 2), 1)
    smooth = min(degree, tests + 2 * order - 1)
    breaks = np.interp(
        np.linspace(0, len(nodes) - 1, tests + 2 * order - smooth + 1), np.arange(len(nodes)), nodes
    )
    knots = np.r_[[nodes[0]] * smooth, breaks, [nodes[-1]] * smooth]
    phi = BSpline(knots, np.eye(tests + 2 * order)[:, order:-order], smooth)
    edges = np.union1d(nodes, breaks)
    half = np.diff(edges)[:, None] / 2
    at, weights = (edges[:-1, None] + half * (1 + _GAUSS[0])).ravel(), (half * _GAUSS[1]).ravel()
    fine, rough = (
        make_interp_spline(nodes, np.eye(len(nodes)), k)(at) for k in (degree, min(3, degree - 1))
    )
    slopes = np.array([(-1) ** k * phi(at, k).T * weights for k in range(order + 1)])
    return np.array([slopes @ fine, slopes @ (fine - rough)])


@attrs.frozen(eq=False, slots=False)
class Grid:
    """The points of a patch, measured from its corner, with test functions up to an order."""

    nodes: tuple[Array, ...]
    order: int
    _weights: dict[tuple[int, ...], Array] = attrs.field(factory=dict, init=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of points along each axis."""
        return tuple(map(len, self.nodes))

    @functools.cached_property
    def _along(self) -> list[Array]:
        return [integrals(axis, self.order, _MOST_TESTS[len(self.nodes)]) for axis in self.nodes]

    def weights(self, orders: tuple[int, ...] = ()) -> Array:
        """Give (2, tests, points): the weights of ∫ φ ∂^orders h, and those of their error."""
        orders = orders or (0,) * len(self.nodes)
        if orders not in self._weights:
            parts = [along[:, k] for along, k in zip(self._along, orders, strict=True)]
            fine = functools.reduce(np.kron, [part[0] for part in parts])
            rough = functools.reduce(np.kron, [part[0] - part[1] for part in parts])
            self._weights[orders] = np.array([fine, fine - rough])
        return self._weights[orders]


@attrs.define(eq=False)
class Batch:
    """Patches on one grid. The arrays are (variables or axes, patches, points).

    Attributes:
        runs: The run of each patch.
        places: The time and position of each point.
        values: As observed. Smoothing fills in those that are missing.
        seen: Which values were observed.
        noise: The variance of each value.
        smooth: The posterior mean of a Gaussian process.
        roots: For each variable (points, rank), a root of that posterior's covariance.
        states: The best estimate so far of the true values.
    """

    grid: Grid
    runs: Array
    places: Array
    values: Array
    seen: Array
    noise: Array = attrs.field(init=False)
    smooth: Array = attrs.field(init=False)
    roots: list[Array] = attrs.field(init=False)
    states: Array = attrs.field(init=False)

    def take(self, patch: int) -> "Batch":
        """Give one patch of a smoothed batch."""
        one = copy.copy(self)
        one.runs = self.runs[[patch]]
        for name in ("places", "values", "seen", "noise", "smooth", "states"):
            setattr(one, name, getattr(self, name)[:, [patch]])
        return one


def _pieces(run: Run, along: int, most: int) -> list[slice]:
    """Cut an axis into pieces of nearly equal length, and wherever a variable has a long gap."""
    axis, apart = run.axes[along], np.zeros(len(run.axes[along]) - 1, bool)
    for values in run.values:
        known = axis[np.isfinite(values.swapaxes(0, along)).reshape(len(axis), -1).any(1)]
        steps = np.diff(known) if len(known) > 1 else np.zeros(1)
        # Past the last value there is less to go by than between two.
        gaps = np.r_[4 * (known[0] - axis[0]), np.diff(known), 4 * (axis[-1] - known[-1])]
        apart |= gaps[np.searchsorted(known, axis[:-1], "right")] > 10 * np.median(steps)
    ends = [0, *(np.flatnonzero(apart) + 1).tolist(), len(axis)]
    pieces = []
    for start, stop in itertools.pairwise(ends):
        count = math.ceil((stop - start) / most)
        width = (stop - start) // count
        pieces += [slice(start + i * width, start + (i + 1) * width) for i in range(count)]
    return pieces


def cut(
    observed: Observed, order: int, points: tuple[int, int], rng: np.random.Generator
) -> tuple[list[Batch], list[Batch]]:
    """Draw patches at random: a sample of `points[0]` points, and more up to `points[1]` in all."""
    most, fewest = _MOST_NODES[len(observed.axes)], max(5, order + 3)
    most = max(most, 2 * fewest - 2)
    spots = [
        (number, where)
        for number, run in enumerate(observed.runs)
        for where in itertools.product(*(_pieces(run, a, most) for a in range(len(run.axes))))
        if min(piece.stop - piece.start for piece in where) >= fewest
    ]
    grids: dict[tuple[bytes, ...], Grid] = {}
    chosen: dict[tuple[bool, Grid], list[tuple[int, Array, Array]]] = defaultdict(list)
    count = 0
    for spot in rng.permutation(len(spots))[:_MOST_PATCHES]:
        number, where = spots[spot]
        run = observed.runs[number]
        values = run.values[:, *where].reshape(len(run.values), -1)
        if np.isfinite(values).mean(1).min() < 0.25:
            continue
        axes = [axis[piece] for axis, piece in zip(run.axes, where, strict=True)]
        nodes = tuple(axis - axis[0] for axis in axes)
        key = tuple(np.r_[n / n[-1], np.log(n[-1])].round(6).tobytes() for n in nodes)
        places = np.reshape(np.meshgrid(*axes, indexing="ij"), (len(axes), -1))
        chosen[count >= points[0], grids.setdefault(key, Grid(nodes, order))].append(
            (number, places, values)
        )
        count += values.shape[1]
        if count >= points[1] or len(grids) >= _MOST_GRIDS:
            break
    if not chosen:
        raise gw.DataError(
            f"No run has {fewest} points along each axis with no long gap, and with at least a "
            "quarter of each variable's values."
        )
    batches: tuple[list[Batch], list[Batch]] = [], []
    for (later, grid), patches in sorted(chosen.items(), key=lambda item: item[0][1].shape):
        step = max(_MOST_CELLS // (len(observed.names) ** 2 * grid.weights()[0].size), 1)
        for start in range(0, len(patches), step):
            runs, where_, seen = zip(*patches[start : start + step], strict=True)
            values = np.stack(seen, 1)
            batches[later].append(
                Batch(grid, np.array(runs), np.stack(where_, 1), values, np.isfinite(values))
            )
    return batches
