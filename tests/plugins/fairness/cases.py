"""Small biased classifiers with their data, for the conformance kit and the other tests."""

import copy
import functools

import numpy as np
import torch
from torch import nn

import glasswork as gw
from glasswork import kit


def rows(count, seed=2, groups=2):
    """Rows whose label depends on the group, which is also the last feature."""
    generator = np.random.default_rng(seed)
    group = generator.integers(groups, size=count)
    side = 2 * group / (groups - 1) - 1
    x = np.c_[generator.normal(size=(count, 5)), side].astype("float32")
    y = 2 * x[:, 0] + x[:, 1] + 0.9 * side + generator.logistic(size=count) > 0
    return gw.Data(torch.tensor(x), y=torch.tensor(y).long(), protected=group)


class Classifier(nn.Module):
    def __init__(self, outputs=1):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 24), nn.BatchNorm1d(24)
        self.second, self.last = nn.Linear(24, 24), nn.Linear(24, outputs)
        self.relu, self.dropout = nn.ReLU(inplace=True), nn.Dropout(0.1)

    def forward(self, x):
        hidden = self.dropout(self.relu(self.norm(self.first(x))))
        return self.last(self.relu(self.second(hidden)))


def fitted(build, x, y, steps=60, rate=0.02):
    """Train a module on all rows at once. Labels that are real numbers are binary or multilabel."""
    with kit.seeded(0):
        module = build()
        optimizer = torch.optim.Adam(module.parameters(), rate)
        for _ in range(steps):
            optimizer.zero_grad()
            output = module(x)
            if y.is_floating_point():
                loss = nn.functional.binary_cross_entropy_with_logits(output.view(y.shape), y)
            else:
                loss = nn.functional.cross_entropy(output, y)
            loss.backward()
            optimizer.step()
    module.zero_grad()
    return module.eval()


@functools.cache
def _classifier(groups):
    data = rows(1500, seed=99, groups=groups)
    return fitted(Classifier, data.x, data.y.float())


def classifier(groups=2):
    return copy.deepcopy(_classifier(groups))


def _case(**settings):
    return lambda: {"model": classifier().train(), "data": rows(400), **settings}


CASES = {
    "fairness": _case(),
    "bias_influence": _case(),
    "bias_pruning": _case(steps=6),
    "bias_finetuning": _case(steps=24),
}
