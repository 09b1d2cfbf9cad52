"""Random covariances and networks for simulators (Marcinkevičs 2024, Appendices B.2, C.1, D.2)."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def _root(size: int, rng: np.random.Generator) -> Array:
    """Draw R, (size + 1, size), for which RᵀR = U(11ᵀ + diag(u))Uᵀ."""
    uniform = rng.random((size, size))
    basis = np.linalg.eigh(uniform.T @ uniform)[1]
    return np.vstack([basis.sum(1), (basis * np.sqrt(rng.random(size))).T])


def random_spd(size: int, rng: np.random.Generator) -> Array:
    """Draw a covariance with one eigenvalue near `size` and the rest below 1.

    It is distributed as scikit-learn's `make_spd_matrix`.
    """
    root = _root(size, rng)
    return root.T @ root


def correlated_normal(rows: int, size: int, rng: np.random.Generator) -> Array:
    """Draw (rows, size) from N(0, random_spd(size)), with each column scaled to variance 1."""
    root = _root(size, rng)
    scaled: Array = root / np.linalg.norm(root, axis=0)
    return rng.standard_normal((rows, size + 1)) @ scaled


def _low_rank(inputs: int, outputs: int, rank: float, rng: np.random.Generator) -> Array:
    count = min(inputs, outputs)
    left, right = (np.linalg.qr(rng.standard_normal((n, count)))[0] for n in (inputs, outputs))
    steps = np.arange(count) / rank
    matrix: Array = (left * (np.exp(-(steps**2)) + np.exp(-0.1 * steps)) / 2) @ right.T
    return matrix


def random_mlp(
    inputs: int, hidden: int, outputs: int, rng: np.random.Generator, rank: float = 1000
) -> Callable[[Array], Array]:
    """Draw a ReLU network with two hidden layers and no biases, as a function of (N, inputs).

    Each matrix is distributed as scikit-learn's `make_low_rank_matrix` with that effective `rank`.
    """
    shapes = (inputs, hidden), (hidden, hidden), (hidden, outputs)
    first, second, third = (_low_rank(*shape, rank, rng) for shape in shapes)
    return lambda x: np.maximum(np.maximum(x @ first, 0) @ second, 0) @ third


def upper_half(scores: Array) -> NDArray[np.bool_]:
    """Cut each column at its median. Ties go to the side that keeps the halves more equal."""
    above, reached = scores > (median := np.median(scores, 0)), scores >= median
    return np.where(reached.mean(0) - 0.5 <= 0.5 - above.mean(0), reached, above)
