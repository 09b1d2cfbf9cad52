"""Coalitions, with the linear maps from their scores to attributions.

A design depends only on the number of players, the budget and the seed, so one serves every row.
"""

import itertools
import math
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@attrs.frozen(eq=False)
class Design:
    """A weighted regression on S coalitions, of which the second half complements the first.

    Attributes:
        present: (S, players) which players each coalition holds.
        features: (R, F) the regressors, with the players' first.
        weights: (R,) the rows' weights.
        solver: (F, R) maps responses to coefficients.
        noise: (A, A, S / 2), where each pair has A rows. As weights on the products of a pair's
            residuals, it gives the players' mean sampling variance, by the jackknife.
    """

    present: Array
    features: Array
    weights: Array
    solver: Array
    noise: Array


def _design(half: Array, features: Array, weights: Array, penalty: Array, sampled: Array) -> Design:
    weighted = features.T * weights
    gram = weighted @ features + penalty
    solver = np.linalg.inv(gram + 1e-10 * np.trace(gram) / len(gram) * np.eye(len(gram))) @ weighted
    leverage = np.minimum((features * solver.T).sum(1), 0.99)
    pairs, players = half.shape
    pull = (solver[:players] * (sampled / (1 - leverage))).reshape(players, -1, pairs)
    noise = np.einsum("pas,pbs->abs", pull, pull) / players
    return Design(np.concatenate([half, ~half]), features, weights, solver, noise)


def _all_of_size(players: int, size: int) -> Array:
    """List the coalitions of one size, or half of them if they are each other's complements."""
    members = np.array(list(itertools.combinations(range(players), size)))
    members = members[members[:, 0] == 0] if 2 * size == players else members
    present = np.zeros((len(members), players), bool)
    np.put_along_axis(present, members, True, 1)
    return present


def shapley(players: int, samples: int, seed: int) -> Design:
    """Design Kernel SHAP with paired sampling (Covert and Lee, 2021), for two players or more.

    A size is listed in full when the budget would cover it anyway, and the other sizes get their
    share of the rest exactly. Each pair gives one row: half the difference of its two scores.
    """
    sizes = np.arange(1, players // 2 + 1)
    mass = np.where(2 * sizes == players, 1, 2) / (sizes * (players - sizes))
    mass, pairs = mass / mass.sum(), samples // 2
    parts, weights = [], []
    for done, size in enumerate(sizes.tolist()):
        count = math.comb(players, size) // (2 if 2 * size == players else 1)
        exact = players < 30 and samples >= 2**players - 2
        # Singletons come first in any case: they make the regression determined.
        if done and not exact and count > pairs * mass[done] / mass[done:].sum():
            break
        parts.append(_all_of_size(players, size))
        weights.append(np.full(count, mass[done] / count))
        pairs -= count
    listed, left = sum(map(len, parts)), mass[len(parts) :]
    if len(left) and pairs > 0:
        draw = np.random.default_rng(seed)
        spots = (np.arange(pairs) + draw.random()) / pairs * left.sum()
        chosen = sizes[
            len(parts) + np.minimum(np.searchsorted(left.cumsum(), spots), len(left) - 1)
        ]
        parts.append(draw.permuted(np.arange(players) < chosen[:, None], axis=1))
        weights.append(np.full(pairs, left.sum() / pairs))
    half = np.concatenate(parts)
    centred = half - half.mean(1, keepdims=True)  # Builds in that the values sum to the change.
    sampled = np.arange(len(half)) >= listed
    return _design(half, centred, np.concatenate(weights), np.ones((players, players)), sampled)


def lime(players: int, samples: int, seed: int, width: float, ridge: float) -> Design:
    """Design LIME: fair coin flips, weighted by their cosine distance from the whole row."""
    exact = players < 30 and samples >= 2**players
    if exact:
        half = (np.arange(2 ** (players - 1))[:, None] >> np.arange(players)) % 2 == 1
    else:
        half = np.random.default_rng(seed).random((samples // 2, players)) < 0.5
    present = np.concatenate([half, ~half])
    distance = 1 - np.sqrt(present.mean(1))
    weights = np.exp(-0.5 * (np.square(distance) - np.square(distance).min()) / width**2)
    features = np.column_stack([present - 0.5, np.ones(len(present))])
    penalty = np.diag([ridge] * players + [0.0])
    return _design(
        half, features, weights / weights.sum(), penalty, np.full(len(present), not exact)
    )
