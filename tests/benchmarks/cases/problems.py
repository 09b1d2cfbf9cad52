"""Public tables and digits, each with a small trained network."""

import functools
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import glasswork as gw
from glasswork import kit

CACHE = Path(os.environ.get("GLASSWORK_CACHE", tempfile.gettempdir())) / "glasswork-cases"
FIXED = {"adult": ["age", "race", "sex"], "compas": ["age", "race", "sex"], "cancer": []}


def trained(name, module, x, y, epochs, loss=nn.functional.cross_entropy):
    """Train with Adam on a one-cycle schedule, or read the weights of an earlier run."""
    path = CACHE / f"{name}.pt"
    if not path.exists():
        batches = -(-len(y) // 128)
        optimizer = torch.optim.AdamW(module.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, epochs * batches)
        for _ in range(epochs):
            for rows in torch.randperm(len(y)).tensor_split(batches):
                optimizer.zero_grad()
                loss(module(x[rows]), y[rows]).backward()
                optimizer.step()
                schedule.step()
        CACHE.mkdir(exist_ok=True)
        torch.save(module.state_dict(), path)
    module.load_state_dict(torch.load(path))
    return module.eval()


def _table(name):
    folder = Path(os.environ["GLASSWORK_DATA"])
    if name == "adult":
        x = pd.read_csv(folder / "adult.csv.gz").dropna()
        x = x.drop(columns=["fnlwgt", "split", *x.filter(regex="^education$")])
        return x, x.pop("income") == ">50K"
    if name == "compas":
        x = pd.read_csv(folder / "compas_two_years.csv.gz")
        counts = ["juv_fel_count", "juv_misd_count", "juv_other_count", "priors_count"]
        return x[["age", "race", "sex", "c_charge_degree", *counts]], x.two_year_recid == 1
    from sklearn.datasets import load_breast_cancer

    return load_breast_cancer(return_X_y=True, as_frame=True)


@functools.cache
def table(name, seed):
    """Give a model with two hidden layers of 64, its training rows and labels, and test rows."""
    x, y = _table(name)
    order = np.random.default_rng(seed).permutation(len(x))
    train, test = np.split(order, [int(0.75 * len(x))])
    encoder, labels = kit.TableEncoder.fit(x.iloc[train], gw.Columns.of(x)), y.to_numpy(int)[train]
    torch.manual_seed(seed)
    layers = nn.Linear(encoder.width, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    matrix = encoder(encoder.columns.encode(x.iloc[train]).float())
    epochs = max(4, 15_000 // len(train))
    net = trained(f"{name}-{seed}", nn.Sequential(*layers), matrix, torch.tensor(labels), epochs)
    model = gw.Model(nn.Sequential(encoder, net), columns=encoder.columns, hints=encoder.hints("0"))
    return model, x.iloc[train], labels, x.iloc[test]


@functools.cache
def digits(seed):
    """Give a convolutional network with 50 latent units, and 4,000 + 1,000 MNIST digits."""
    saved = np.load(Path(os.environ["GLASSWORK_DATA"]) / "mnist_5k.npz")
    order = np.random.default_rng(seed).permutation(5000)
    x, y = (
        torch.tensor(saved["X"][order, None] / 255).float(),
        torch.tensor(saved["y"][order]).long(),
    )
    torch.manual_seed(seed)
    net = nn.Sequential(
        *(nn.Conv2d(1, 10, 5, 2), nn.ReLU(), nn.Conv2d(10, 20, 5, 2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(320, 50), nn.ReLU(), nn.Linear(50, 10)),
    )
    trained(f"digits-{seed}", net, x[:4000], y[:4000], 6)
    return net, gw.Data(x[:4000], y=y[:4000]), gw.Data(x[4000:], y=y[4000:])
