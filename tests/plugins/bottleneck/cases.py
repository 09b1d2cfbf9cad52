import functools

import numpy as np
import pandas as pd

import glasswork as gw


def cohort(rows=400, seed=0):
    """A table whose target follows a binary, a categorical and a continuous concept."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(rows, 4)), columns=["crp", "age", "pain", "noise"])
    x["sex"] = rng.choice(["f", "m"], rows)
    latent = x[["crp", "age", "pain"]].to_numpy() + 0.5 * rng.normal(size=(rows, 3))
    concepts = pd.DataFrame(
        {
            "fluid": np.where(latent[:, 0] > 0.5, "yes", "no"),
            "wall": np.array(["thin", "normal", "thick"])[np.digitize(latent[:, 1], [-0.5, 0.5])],
            "size": 6 + 2 * latent[:, 2],
        }
    )
    risk = 3 * (concepts.fluid == "yes") + 2 * (concepts.wall == "thick") + latent[:, 2] - 1.7
    return gw.Data(x, y=(risk + 0.3 * rng.normal(size=rows) > 0).to_numpy(), concepts=concepts)


@functools.cache
def fitted():
    return gw.fit("concept_bottleneck", cohort(), hidden=32, device="cpu")


CASES = {
    "concept_bottleneck": lambda: {"data": cohort(60), "hidden": 8, "side": 2, "epochs": 2},
    "concept_effects": lambda: {"model": fitted(), "data": cohort(12, 1).x},
}
