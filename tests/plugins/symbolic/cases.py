import numpy as np
import torch
from torch import nn

import glasswork as gw


class Planted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.tensor([0.5, -1.0]))

    def forward(self, x):
        return (x @ self.weights).exp()


def decay(runs=6, steps=25, noise=0.01, seed=0):
    """Runs of dx/dt = -0.8 x, and their times."""
    rng, time = np.random.default_rng(seed), np.linspace(0, 4, steps)
    clean = rng.uniform(1, 3, (runs, 1, 1)) * np.exp(-0.8 * time)[:, None]
    return clean + noise * rng.normal(size=clean.shape), time


def explainer():
    rows = torch.rand(60, 2, generator=torch.Generator().manual_seed(0))
    return {"model": gw.wrap(Planted(), kind="values"), "data": rows, "samples": 100}


def family():
    x, time = decay()
    return {"data": gw.Data(x, time=time), "x": x[0]}


CASES = {
    "symbolic_metamodel": explainer,
    "symbolic_pursuit": explainer,
    "dcode": family,
    "dcipher": family,
}
