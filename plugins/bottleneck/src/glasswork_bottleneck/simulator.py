"""The multiview data of Marcinkevičs 2024, Appendix C.1."""

import numpy as np

import glasswork as gw
from glasswork import kit


def simulate(
    rows: int = 8000, *, views: int = 3, features: int = 500, concepts: int = 30, seed: int = 0
) -> gw.Data:
    """Draw correlated features, binary concepts of them, and a binary target of the concepts.

    Both maps are random ReLU networks, cut at the median. Each view is its own block of features.

    Returns:
        Data whose `x` is `{"views": (rows, views, features)}`, `concepts` (rows, concepts) and `y`
        (rows,).
    """
    sizes = {"rows": rows, "views": views, "features": features, "concepts": concepts}
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise gw.SettingsError(f"{name} must be a whole number above 0, not {size!r}.")
    rng, width = np.random.default_rng(seed), views * features
    x = kit.correlated_normal(rows, width, rng)
    scores = kit.random_mlp(width, max((width + concepts) // 2, 8), concepts, rng)(x)
    present = kit.upper_half(scores)
    risk = kit.random_mlp(concepts, max(concepts // 2, 8), 1, rng)(present.astype(float))[:, 0]
    return gw.Data(
        {"views": x.reshape(rows, views, features).astype(np.float32)},
        y=kit.upper_half(risk).astype(np.int64),
        concepts=present.astype(np.int64),
    )
