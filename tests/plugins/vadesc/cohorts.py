"""Small cohorts with planted subgroups."""

import functools

import numpy as np
import pandas as pd

import glasswork as gw

QUICK = {"epochs": 2, "restarts": 3, "hidden": 8}


def clinic(rows=600, seed=0):
    """Two subgroups. The second is older, mostly smokes and dies five times as fast."""
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=rows)
    frame = pd.DataFrame(
        {
            "age": rng.normal(50 + 20 * group, 5),
            "marker": rng.normal(2 * group, 0.6),
            "dose": rng.normal(100, 15, rows),
            "noise": rng.normal(size=rows),
            "smoker": (rng.random(rows) < 0.1 + 0.7 * group).astype(int),
            "site": rng.choice(["north", "south", "west"], rows),
        },
        index=pd.RangeIndex(1000, 1000 + rows),
    )
    scale = 1000 * 0.2**group * np.exp((frame["dose"].to_numpy() - 100) / 30)
    death, end = scale * rng.weibull(1.5, rows), rng.uniform(0, 3000, rows)
    frame.loc[rng.random(rows) < 0.1, "marker"] = np.nan
    frame.loc[rng.random(rows) < 0.05, "site"] = None
    return gw.Data(frame, time=np.minimum(death, end), event=death <= end), group


def scans(rows=160, seed=0, side=8):
    """Images with a bright patch in one of two corners. The lower one is the worse."""
    rng = np.random.default_rng(seed)
    group, half = rng.integers(2, size=rows), side // 2
    images = rng.uniform(0, 0.3, (rows, 1, side, side)).astype(np.float32)
    images[group == 0, :, :half, :half] += 0.7
    images[group == 1, :, half:, half:] += 0.7
    time = 100 * 0.1**group * rng.weibull(2, rows)
    return gw.Data(images, time=time, event=rng.random(rows) < 0.8), group


@functools.cache
def fitted():
    return gw.fit("vadesc", clinic()[0], clusters=2, device="cpu")
