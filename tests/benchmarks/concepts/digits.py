"""A digit classifier whose concepts are known, as in the CAR paper."""

import functools
import os
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tests.plugins.concepts.cases import trained

LAYERS = {"second convolution": "5", "first dense": "8", "last hidden": "10"}


def network():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10)),
    )


@functools.cache
def study(seed):
    """Give a trained network, its 4,000 training rows and 1,000 test rows, each as (x, y)."""
    with np.load(Path(os.environ["GLASSWORK_DATA"]) / "mnist_5k.npz") as file:
        order = np.random.default_rng(seed).permutation(5000)
        x, y = torch.tensor(file["X"][order, None] / 255).float(), torch.tensor(file["y"][order])
    train, test = (x[:4000], y[:4000].long()), (x[4000:], y[4000:].long())
    return trained(network, *train, steps=400, rate=0.004, batch=64), train, test
