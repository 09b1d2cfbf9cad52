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


def _loss(module, data, rows=slice(None)):
    return nn.functional.binary_cross_entropy(module(data.x[rows])[:, 0], data.y[rows].float())


def _epoch(module, optimizer, training, validation, batches, after_step=lambda: None):
    """Take a step for each batch, and give the validation loss."""
    module.train()
    for rows in batches:
        optimizer.zero_grad()
        _loss(module, training, rows).backward()
        optimizer.step()
        after_step()
    with torch.no_grad():
        return _loss(module.eval(), validation).item()


def on_plateaus(module, training, validation):
    """Train as the thesis does, to the last epoch, but stop once the rate has fallen to 1e-5."""
    optimizer = torch.optim.Adam(module.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=10)
    while schedule.get_last_lr()[0] > 2e-5:
        batches = torch.randperm(len(training)).split(64)
        schedule.step(_epoch(module, optimizer, training, validation, batches))
    return module.state_dict()


def one_cycle(module, training, validation, epochs=14):
    """Train in an eighth of the time, and keep the epoch with the lowest validation loss."""
    steps, kept = len(training) // 512, []
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=epochs * steps)
    for _ in range(epochs):
        batches = torch.randperm(len(training)).tensor_split(steps)
        loss = _epoch(module, optimizer, training, validation, batches, schedule.step)
        kept.append((loss, copy.deepcopy(module.state_dict())))
    return min(kept, key=lambda pair: pair[0])[1]


# One cycle reaches the thesis's accuracy on Adult and Bank, but not on COMPAS.
TRAINING = {"adult": one_cycle, "bank": one_cycle, "compas": on_plateaus}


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
    module, train = network(x.shape[1]), TRAINING[name]
    path = CACHE / f"{'-'.join([train.__name__, name, *without])}-{seed}.pt"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        torch.save(train(module, training, validation), path)
    module.load_state_dict(torch.load(path))
    return module.eval(), validation, test
