import functools

import numpy as np
import pandas as pd
import torch
from torch import nn

import glasswork as gw
from glasswork import kit, testing


class Monitor(nn.Module):
    """A small GRU with two logits, at the last step or at each."""

    def __init__(self, stepwise=False):
        super().__init__()
        with kit.seeded(0):
            self.gru, self.head = nn.GRU(3, 8, batch_first=True), nn.Linear(8, 2)
        self.stepwise = stepwise

    def forward(self, x):
        states = self.gru(x)[0]
        return self.head(states if self.stepwise else states[:, -1])


def series(rows=6, length=12, seed=0):
    return torch.randn(rows, length, 3, generator=torch.Generator().manual_seed(seed))


def cohort(rows=1500, seed=0):
    """Illness follows crp on the ward and lactate in intensive care, and never age."""
    rng = np.random.default_rng(seed)
    crp, lactate, age = rng.normal(size=(3, rows))
    unit = rng.choice(["icu", "ward"], rows)
    x = pd.DataFrame({"crp": 50 + 20 * crp, "lactate": 2 + lactate / 2, "age": age, "unit": unit})
    ill = 4 * np.where(unit == "icu", lactate, crp) > rng.logistic(size=rows)
    return gw.Data(x, y=np.where(ill, "yes", "no"))


@functools.cache
def fitted(name):
    return gw.fit(name, cohort(), hidden=16, epochs=16, device="cpu")


def _invase():
    module, data = testing.example()
    return {"model": module, "data": data.x[:9], "corpus": data.x, "epochs": 1, "hidden": 8}


CASES = {
    "dynamask": lambda: {"model": Monitor(True), "data": series(8), "steps": 2},
    "fit:invase": lambda: {"data": cohort(80), "epochs": 1, "hidden": 8},
    "explain:invase": _invase,
    "fit:senn": lambda: {"data": cohort(80), "epochs": 1, "hidden": 8},
    "explain:senn": lambda: {"model": fitted("senn"), "data": cohort(9, 1).x},
}
