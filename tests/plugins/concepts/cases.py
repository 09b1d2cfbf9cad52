"""Models with planted concepts, for the conformance kit and the other tests."""

import functools

import numpy as np
import pandas as pd
import torch
from torch import nn

import glasswork as gw
from glasswork import kit


def planted(weights=(2.0, -2.0, 0.0, 0.0)):
    """A model whose hidden layer is its input, and whose class 1 has these weights."""
    last = nn.Linear(len(weights), 2, bias=False)
    last.weight.data = torch.tensor([[-w for w in weights], list(weights)])
    return gw.wrap(nn.Sequential(nn.Identity(), last), classes=["well", "ill"])


def rows(count=200, seed=0):
    """Rows with a concept that raises the class ill, one that lowers it and one that is unused."""
    x = torch.tensor(np.random.default_rng(seed).normal(size=(count, 4)), dtype=torch.float32)
    return gw.Data(x, concepts=pd.DataFrame(x[:, :3].numpy() > 0, columns=["up", "down", "idle"]))


def trained(build, x, y, steps=150, rate=0.01, batch=None):
    with kit.seeded(0):
        module = build()
        optimizer = torch.optim.Adam(module.parameters(), rate)
        for _ in range(steps):
            some = slice(None) if batch is None else torch.randint(len(x), (batch,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(x[some]), y[some]).backward()
            optimizer.step()
    return module.eval()


SHAPES = {
    "loop": (0, 2, 6, 8, 9),
    "vertical": (1, 4, 7),
    "horizontal": (4, 5, 7),
    "curvature": (0, 2, 3, 5, 6, 8, 9),
}


def shapes_of(digits):
    return pd.DataFrame({name: np.isin(digits, members) for name, members in SHAPES.items()})


@functools.cache
def _network():
    with kit.seeded(0):
        layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.2)
        return nn.Sequential(*layers, nn.Linear(16, 3))


def _case():
    return {"model": _network(), "data": rows(60)}


CASES = dict.fromkeys(("tcav", "car", "activation_map"), _case)
