import copy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import glasswork as gw
from glasswork import kit
from glasswork.testing import untouched

CPU = torch.device("cpu")


def regress(module, x, y, **options):
    def loss(rows):
        return (module(x[rows]) - y[rows]).square().mean()

    return kit.train(module, loss, kit.minibatches(len(x), 16, CPU), **{"seed": 0, **options})


def test_finds_a_planted_line():
    module, x = nn.Linear(2, 1), torch.randn(64, 2)
    regress(module, x, x @ torch.tensor([[2.0], [-1.0]]), epochs=100, learning_rate=0.05)
    assert_close(module.weight, torch.tensor([[2.0, -1.0]]), atol=0.01, rtol=0)


def test_groups_train_as_they_do_under_torchs_adamw():
    def groups(module):
        return [
            {"params": module[0].parameters(), "lr": 0.1, "betas": (0.8, 0.9)},
            {"params": [*module[1].parameters(), module.unused], "weight_decay": 0.5},
        ]

    ours, x = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)), torch.randn(40, 2)
    ours.unused = nn.Parameter(torch.ones(1))
    theirs, options = copy.deepcopy(ours), {"epochs": 3, "schedule": lambda epoch: 0.5**epoch}
    regress(ours, x, x[:, :1], groups=groups(ours), learning_rate=0.02, **options)
    optimizer = torch.optim.AdamW(groups(theirs), 0.02, weight_decay=0)
    regress(theirs, x, x[:, :1], optimizer=optimizer, **options)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_minimise_solves_least_squares():
    x, y, weights = torch.randn(20, 3), torch.randn(20), torch.zeros(3)

    def objective():
        weights.grad = x.T @ (errors := x @ weights - y)
        return errors @ errors / 2

    kit.minimise(objective, [weights], steps=25, tolerance=1e-9)
    assert_close(weights, x.pinverse() @ y, atol=1e-3, rtol=0)


def test_training_does_not_import_torchs_compiler():
    script = """
import sys, torch
from glasswork import kit
line = torch.nn.Linear(1, 1)
kit.train(line, lambda x: line(x).sum(), lambda: [torch.ones(1)], epochs=1, seed=0, clip=1)
kit.minimise(lambda: torch.ones(()), [line.bias], steps=1, tolerance=1)
sys.exit("torch._dynamo" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_stops_early_and_keeps_the_best_epoch():
    module, x, scores, weights = nn.Linear(2, 1), torch.randn(8, 2), [5, 4, 1, 2, 3, 0], []

    def validate():
        weights.append(module.weight.clone())
        return scores[len(weights) - 1]

    history = regress(module, x, x[:, :1], epochs=50, validate=validate, patience=2)
    assert (history.best, history.validation) == (2, (4, 1, 2, 3))
    assert_close(module.weight, weights[2])


def test_a_frozen_backbone_does_not_move():
    backbone = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)).requires_grad_(False).eval()
    head, x = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), torch.randn(32, 2)
    with untouched(backbone):
        regress(nn.Sequential(backbone, head), x, x[:, :1], epochs=2)
    assert head[0].num_batches_tracked == 4


def test_a_loss_that_is_not_finite_is_an_error():
    x = torch.full((4, 2), torch.inf)
    with pytest.raises(gw.TrainingError, match="not finite in epoch 1"):
        regress(nn.Linear(2, 1), x, x[:, :1], epochs=5)


@given(st.integers(1, 200), st.integers(1, 50))
def test_minibatches_cover_each_row_once(rows, size):
    parts = kit.minibatches(rows, size, CPU)()
    assert torch.cat(parts).sort().values.tolist() == list(range(rows))
    assert max(map(len, parts)) <= size


def test_table_encoder_learns_only_from_training_rows():
    train = pd.DataFrame({"age": [40, 60, np.nan], "sex": ["f", "m", None], "site": 1.0})
    encoder = kit.TableEncoder.fit(train)
    new = pd.DataFrame({"age": [70, np.nan], "sex": ["m", None], "site": 1.0})
    expected = torch.tensor([[2, -0.5, 0.5, 0], [0, 0, 0, 0]])
    assert_close(encoder(encoder.columns.encode(new)), expected)
    assert encoder.hints("encode").owners == (0, 1, 1, 2)
    with pytest.raises(gw.DataError, match="'sex' holds 'male' in row 0"):
        encoder.columns.encode(new.assign(sex="male"))
