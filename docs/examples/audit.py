"""Audit a classifier, debias it, and compare its attributions before and after.

The patients are simulated. Past referrals favoured men, and `visits` stands in for sex.

Usage: python docs/examples/audit.py [REPORT.html]
"""

import sys

import numpy as np
import pandas as pd
import torch
from torch import nn

import glasswork as gw
from glasswork import kit

rng, n = np.random.default_rng(0), 16_000
male = rng.integers(2, size=n)
x = pd.DataFrame(rng.normal(size=(n, 3)), columns=["severity", "age", "noise"])
x["visits"] = 2 * male - 1 + 0.5 * rng.normal(size=n)
referred = 2 * x.severity + x.age + 2 * male - 1 + rng.logistic(size=n) > 0
data = gw.Data(x, y=referred, protected=np.where(male, "male", "female"))
train, valid, test = (data.take(slice(*ends)) for ends in [(3000,), (3000, 13_000), (13_000, n)])

inputs, labels = (torch.tensor(column.to_numpy()).float() for column in (train.x, train.y))
with kit.seeded(0):
    net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))


def loss(rows):
    """Give the cross-entropy of some training rows."""
    return nn.functional.binary_cross_entropy_with_logits(net(inputs[rows])[:, 0], labels[rows])


kit.train(net, loss, kit.minibatches(len(inputs), 128, inputs.device), epochs=15, seed=0)

model = gw.wrap(net, reference=train.x, classes=["not referred", "referred"])
results = (
    gw.Pipeline()
    .explain("Gap before", "fairness", metric="spd")
    .explain("Attribution before", "integrated_gradients", target="referred")
    .edit("Repair", "bias_finetuning", metric="spd")
    .explain("Gap after", "fairness", model="Repair", metric="spd")
    .explain("Attribution after", "integrated_gradients", model="Repair", target="referred")
    .run(model, fit=valid, explain=test)
)
results.report(sys.argv[1] if len(sys.argv) > 1 else "audit.html", title="An audit of referrals")

# What each column adds to the log odds of a man, less what it adds to those of a woman.
by_sex = {
    when: results[f"Attribution {when}"].to_frame().groupby(test.protected).mean().diff().iloc[-1]
    for when in ("before", "after")
}
advantage = pd.DataFrame(by_sex)
print(results["Gap before"].summary(), results["Gap after"].summary(), advantage, sep="\n")
