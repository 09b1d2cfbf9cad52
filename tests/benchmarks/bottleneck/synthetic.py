"""The findings of Fig. 5.4 on the simulator: 6,000 rows to fit, 2,000 to test."""

import copy
import functools
from collections import defaultdict

import torch
from torch import nn
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit
from glasswork_bottleneck import simulate
from tests.benchmarks.bottleneck.measure import SEEDS, auroc, curve, evaluate, summary
from tests.benchmarks.timing import table


@functools.lru_cache(maxsize=1)
def _simulated(seed):
    return simulate(seed=seed)


def halves(seed, concepts=30, form="views"):
    """Give the rows to fit and to test. The concepts are exchangeable, so the first ones serve."""
    data = _simulated(seed)
    views = torch.from_numpy(data.x["views"])
    x = {"views": {"views": views}, "first": views[:, 0], "flat": views.flatten(1)}[form]
    data = gw.Data(x, y=data.y, concepts=data.concepts[:, :concepts])
    return data.take(slice(6000)), data.take(slice(6000, None))


def perceptron(seed):
    """A black box on all views side by side, with dropout, decay and early stopping."""
    train, test = halves(seed, form="flat")
    x, y = train.x, torch.as_tensor(train.y).float()
    with kit.seeded(seed):
        net = nn.Sequential(nn.Linear(1500, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 1))
        optimizer, best = torch.optim.AdamW(net.parameters(), 5e-4, weight_decay=1.0), (0, None)
        for _ in range(12):
            for rows in torch.randperm(4800).split(256):
                optimizer.zero_grad()
                F.binary_cross_entropy_with_logits(net.train()(x[rows])[:, 0], y[rows]).backward()
                optimizer.step()
            if (score := auroc(net.eval()(x[4800:]), y[4800:])) > best[0]:
                best = score, copy.deepcopy(net)
    return auroc(best[1](test.x), test.y)


MODELS = {
    "CBM, first view": (30, "first", {}),
    "MVCBM": (30, "views", {}),
    "MVCBM, joint": (30, "views", {"training": "joint"}),
    "MVCBM, independent": (30, "views", {"training": "independent"}),
    "MVCBM, attention": (30, "views", {"fusion": "attention"}),
    "MVCBM, LSTM": (30, "views", {"fusion": "lstm"}),
    "MVCBM, `specialise=False`": (30, "views", {"specialise": False}),
    "MVCBM, 5 concepts": (5, "views", {}),
    "SSMVCBM, 5 concepts": (5, "views", {"side": 8}),
    "SSMVCBM, `independence=0`": (5, "views", {"side": 8, "independence": 0}),
    "SSMVCBM, `independence=0.5`": (5, "views", {"side": 8, "independence": 0.5}),
    "Black box, the same network": (30, "views", {"training": "joint", "concept_weight": 1e-9}),
}


def main():
    runs, flat = defaultdict(list), []
    for seed in SEEDS:
        for name, (concepts, form, settings) in MODELS.items():
            train, test = halves(seed, concepts, form)
            model = gw.fit("concept_bottleneck", train, seed=seed, **settings)
            runs[name].append(evaluate(model, test, range(0, concepts + 1, concepts // 5)))
        flat.append(perceptron(seed))
    keys = "auroc", "reported", "brier", "concepts", "leakage"
    rows = [[name, *(summary(own, key) for key in keys)] for name, own in runs.items()]
    rows.append(["Black box, views side by side", summary(flat), "", "", "", ""])
    table(["Model", "AUROC", "Its report's", "Brier", "Concept AUROC", "Leakage"], rows)
    curves = [[name, *curve(own)] for name, own in runs.items() if "Black" not in name]
    table(["Model", "AUROC with 0, 20, ..., 100% corrected", "Smallest step, in s.e."], curves)
