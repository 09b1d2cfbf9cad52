"""Adult, Bank and COMPAS as AIF360 prepares them, and the thesis's classifier for each split."""

import copy
import functools
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import glasswork as gw

CACHE = Path(os.environ.get("GLASSWORK_CACHE", tempfile.gettempdir())) / "glasswork-fairness"
ATTRIBUTES = {"adult": "sex", "bank": "age", "compas": "race"}
_COMPAS = ["sex", "age", "age_cat", "race", "juv_fel_count", "juv_misd_count", "juv_other_count"]
_COMPAS += ["priors_count", "c_charge_degree", "c_charge_desc", "two_year_recid"]


@functools.cache
def table(name):
    """Give the features, with the attribute among them as 0 or 1, and the labels."""
    folder = Path(os.environ["GLASSWORK_DATA"])
    if name == "adult":
        x = pd.read_csv(folder / "adult.csv.gz").drop(columns=["fnlwgt", "split"]).dropna()
        y = x.pop("income") == ">50K"
        x = x.assign(sex=x.sex == "Male", race=x.race == "White")
    elif name == "bank":
        x = pd.read_csv(folder / "bank_additional_full.csv.gz").dropna()
        y = x.pop("y") == "yes"
        x = x.assign(age=x.age >= 25)
    else:
        x = pd.read_csv(folder / "compas_two_years.csv.gz")
        x = x.loc[x.days_b_screening_arrest.between(-30, 30), _COMPAS].dropna()
        y = x.pop("two_year_recid")
        x = x.assign(sex=x.sex == "Female", race=x.race == "Caucasian")
    return pd.get_dummies(x).astype("float32"), y.to_numpy(int)


def network(features):
    """Build the classifier of the thesis's Table E.1."""
    layers = []
    for width in [features] + [32] * 10:
        layers += [nn.Linear(width, 32), nn.ReLU(), nn.Dropout(0.05), nn.BatchNorm1d(32)]
    return nn.Sequential(*layers, nn.Linear(32, 1), nn.Sigmoid())


def train(module, training, validation, epochs=14, size=512):
    """Train on a one-cycle schedule, and keep the epoch with the lowest validation loss."""
    size = min(size, len(training) // 24)
    steps = len(training) // size
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=epochs * steps)

    def loss(x, y):
        return nn.functional.binary_cross_entropy(module(x)[:, 0], y.float())

    kept = []
    for _ in range(epochs):
        module.train()
        for rows in torch.randperm(len(training)).tensor_split(steps):
            optimizer.zero_grad()
            loss(training.x[rows], training.y[rows]).backward()
            optimizer.step()
            schedule.step()
        module.eval()
        with torch.no_grad():
            kept.append((loss(validation.x, validation.y), copy.deepcopy(module.state_dict())))
    return min(kept, key=lambda pair: pair[0])[1]


def case(name, seed, without=()):
    """Give the trained classifier, and the validation and test rows, of one 60/20/20 split."""
    frame, y = table(name)
    protected = frame[ATTRIBUTES[name]].to_numpy(int)
    x = torch.tensor(frame.drop(columns=list(without)).to_numpy()).contiguous()
    order = np.random.default_rng(seed).permutation(len(y))
    parts = np.split(order, [int(0.6 * len(y)), int(0.8 * len(y))])
    spread = x[parts[0]].std(0)
    x = (x - x[parts[0]].mean(0)) / torch.where(spread > 0, spread, 1)
    everyone = gw.Data(x, y=torch.tensor(y), protected=protected)
    training, validation, test = map(everyone.take, parts)
    torch.manual_seed(seed)
    module, path = network(x.shape[1]), CACHE / f"{'-'.join([name, *without])}-{seed}.pt"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        torch.save(train(module, training, validation), path)
    module.load_state_dict(torch.load(path))
    return module.eval(), validation, test
