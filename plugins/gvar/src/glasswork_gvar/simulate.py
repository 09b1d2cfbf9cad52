"""Series whose graph is known."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

import glasswork as gw

if TYPE_CHECKING:
    import pandas as pd

Array = NDArray[np.float64]

_STEP, _STEPS_A_SAMPLE = 0.01, 10
_BURN_IN = 200


@attrs.frozen(eq=False)
class Simulation:
    """A simulated series and the graph behind it.

    Attributes:
        series: One row for each step and one column for each variable.
        adjacency: `[cause, effect]` is True where there is an edge, self-loops included.
        signs: `[cause, effect]` is 1 or -1 where an edge keeps one sign, and otherwise 0.
    """

    series: "pd.DataFrame"
    adjacency: NDArray[np.bool_]
    signs: NDArray[np.int64]


def lorenz96(
    variables: int = 20, steps: int = 500, *, forcing: float = 10.0, seed: int = 0
) -> Simulation:
    """Simulate Lorenz 96 (Eq. 3.9) from U(0, 1), sampled every 0.1 time units, without noise."""
    _require(variables=(variables, 4), steps=(steps, 1), seed=(seed, 0))
    own = np.arange(variables)
    after, before, second = ((own + shift) % variables for shift in (1, -1, -2))
    adjacency = np.zeros((variables, variables), bool)
    adjacency[np.stack([own, after, before, second]), own] = True
    start = np.random.default_rng(seed).uniform(size=variables)
    rows = _integrate(lambda x: (x[after] - x[second]) * x[before] - x + forcing, start, steps)
    return _simulation(rows, [f"x{i}" for i in own], adjacency, np.zeros(adjacency.shape))


def lotka_volterra(
    species: int = 10, steps: int = 2000, *, parents: int = 2, noise: float = 0.1, seed: int = 0
) -> Simulation:
    """Simulate `species` prey and as many predators (Eq. 3.11), which meet in sets of `parents`.

    Populations start from U(10, 100) and are sampled every 0.1 time units. Every 0.01 units they
    get Gaussian noise of deviation `noise`, and are clipped at 0.
    """
    _require(species=(species, 1), steps=(steps, 1), parents=(parents, 1), seed=(seed, 0))
    if species % parents:
        raise gw.SettingsError(f"species ({species}) must be a multiple of parents ({parents}).")
    meet = np.kron(np.eye(species // parents), np.ones((parents, parents)))
    signs = np.kron([[0, 1], [-1, 0]], meet)
    growth, crowding = np.repeat([1.1, -1.1], species), np.repeat([2.75e-5, 0], species)
    random = np.random.default_rng(seed)
    rows = _integrate(
        lambda x: x * (growth + 0.2 * x @ signs - crowding * x),
        random.uniform(10, 100, 2 * species),
        steps,
        lambda x: np.maximum(x + noise * random.standard_normal(len(x)), 0),
    )
    names = [f"{kind}{i}" for kind in ("prey", "predator") for i in range(species)]
    return _simulation(rows, names, (signs != 0) | np.eye(2 * species, dtype=bool), signs)


def linear_var(
    variables: int = 10,
    steps: int = 500,
    *,
    lags: int = 1,
    parents: int = 2,
    coefficients: ArrayLike | None = None,
    seed: int = 0,
) -> Simulation:
    """Simulate a stable linear vector autoregression (Eq. 3.2) with standard normal noise.

    Each variable follows its own last value and `parents` others, at random lags up to `lags`.
    Or give `coefficients`, indexed `[lag - 1, cause, effect]`, in place of those and `variables`.
    """
    _require(variables=(variables, 1), steps=(steps, 1), lags=(lags, 1), seed=(seed, 0))
    random = np.random.default_rng(seed)
    if coefficients is None:
        weights = _random_weights(variables, lags, parents, random)
    else:
        weights = np.array(coefficients, float, ndmin=3)
        if weights.ndim != 3 or weights.shape[1] != weights.shape[2]:
            raise gw.SettingsError(
                f"coefficients must be (lags, variables, variables), not {weights.shape}."
            )
        if not np.isfinite(weights).all() or _radius(weights) >= 1:
            raise gw.SettingsError("These coefficients make the series explode. Use smaller ones.")
    lags, variables, _ = weights.shape
    rows = random.standard_normal((lags + _BURN_IN + steps, variables))
    for t in range(lags, len(rows)):
        rows[t] += np.tensordot(rows[t - lags : t][::-1], weights)
    signs = (weights > 0).any(0).astype(int) - (weights < 0).any(0)
    names = [f"x{i}" for i in range(variables)]
    return _simulation(rows[-steps:], names, (weights != 0).any(0), signs)


def _random_weights(
    variables: int, lags: int, parents: int, random: "np.random.Generator"
) -> Array:
    _require(parents=(parents, 0))
    if parents >= variables:
        raise gw.SettingsError(f"parents ({parents}) must be fewer than variables ({variables}).")
    weights = np.zeros((lags, variables, variables))
    weights[0] = 0.4 * np.eye(variables)
    for effect in range(variables):
        causes = (effect + 1 + random.choice(variables - 1, parents, replace=False)) % variables
        sizes = random.uniform(0.25, 0.45, parents) * random.choice([-1, 1], parents)
        weights[random.integers(lags, size=parents), causes, effect] = sizes
    # Scaling lag k by c ** k scales every root by c.
    shrink = min(0.95 / _radius(weights), 1)
    return weights * shrink ** np.arange(1, lags + 1)[:, None, None]


def _radius(weights: Array) -> float:
    """Give the spectral radius of the companion matrix."""
    lags, variables, _ = weights.shape
    companion = np.eye(lags * variables, k=variables)
    companion[:, :variables] = weights.reshape(-1, variables)
    return float(np.abs(np.linalg.eigvals(companion)).max())


def _integrate(
    slope: Callable[[Array], Array],
    x: Array,
    steps: int,
    disturb: Callable[[Array], Array] = lambda x: x,
) -> Array:
    """Take fixed Runge-Kutta steps. SciPy's solvers cannot add noise between theirs."""
    rows = np.empty((steps, len(x)))
    with np.errstate(over="ignore", invalid="ignore"):
        for row in rows:
            row[:] = x
            for _ in range(_STEPS_A_SAMPLE):
                a = slope(x)
                b = slope(x + _STEP / 2 * a)
                c = slope(x + _STEP / 2 * b)
                x = disturb(x + _STEP / 6 * (a + 2 * (b + c) + slope(x + _STEP * c)))
    if not np.isfinite(rows).all():
        raise gw.SettingsError("The simulation diverged. Lower forcing, noise or parents.")
    return rows


def _simulation(
    rows: Array, names: list[str], adjacency: NDArray[np.bool_], signs: ArrayLike
) -> Simulation:
    import pandas as pd

    return Simulation(pd.DataFrame(rows, columns=names), adjacency, np.asarray(signs, np.int64))


def _require(**counts: tuple[int, int]) -> None:
    for name, (value, least) in counts.items():
        if not isinstance(value, int | np.integer) or value < least:
            raise gw.SettingsError(f"{name} must be a whole number from {least}, not {value!r}.")
