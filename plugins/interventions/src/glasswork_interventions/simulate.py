"""The three simulators of the thesis's Appendix D.2."""

import numbers
from typing import Literal, get_args

import numpy as np
import torch

import glasswork as gw
from glasswork import kit

Scenario = Literal["bottleneck", "confounder", "incomplete"]


def simulate(
    scenario: Scenario = "bottleneck",
    *,
    rows: int = 50_000,
    features: int = 1500,
    concepts: int = 30,
    unobserved: int = 90,
    seed: int = 0,
) -> gw.Data:
    """Draw a table with binary concepts and a binary target, from random ReLU networks.

    Args:
        scenario: In `"bottleneck"`, x sets the concepts and they set y. In `"incomplete"`, y also
            depends on concepts that are not returned. In `"confounder"`, a hidden normal vector
            sets both x and the concepts.
        rows: The number of rows.
        features: The columns of x.
        concepts: The concepts that are returned.
        unobserved: The further concepts of `"incomplete"`.
        seed: Sets the networks as well as the rows, so split one draw into training and test rows.

    Returns:
        Float32 tensors `x`, `y` and `concepts`. The target and each concept are 1 in about half of
        the rows.
    """
    if scenario not in get_args(Scenario):
        raise gw.SettingsError(gw.unknown("scenario", scenario, get_args(Scenario)))
    given = {"rows": rows, "features": features, "concepts": concepts, "unobserved": unobserved}
    for name, value in {**given, "seed": seed}.items():
        least = {"rows": 2, "unobserved": 0, "seed": 0}.get(name, 1)
        if not isinstance(value, numbers.Integral) or value < least:
            raise gw.SettingsError(f"{name} must be a whole number from {least}, not {value!r}.")
    rng = np.random.default_rng(seed)
    total = concepts + unobserved * (scenario == "incomplete")
    hidden = (features + total) // 2
    if scenario == "confounder":
        causes = rng.standard_normal((rows, total))
        x = kit.random_mlp(total, hidden, features, rng, rank=100)(causes)
        x = (x - x.mean(0)) / np.maximum(x.std(0), 1e-12)
        found = causes >= 0
    else:
        x = kit.correlated_normal(rows, features, rng)
        rank = 1000 if scenario == "incomplete" else 100
        found = kit.upper_half(kit.random_mlp(features, hidden, total, rng, rank=rank)(x))
    outcome = kit.random_mlp(total, max(total // 2, 8), 1, rng, rank=100)
    y = kit.upper_half(outcome(found.astype(float)))[:, 0]
    inputs, target, observed = (torch.from_numpy(a).float() for a in (x, y, found[:, :concepts]))
    return gw.Data(inputs, y=target, concepts=observed)
