import shlex
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from glasswork_workbench.cli import main

NETS = """
import torch
from torch import nn


class Risk(nn.Module):
    def __init__(self, hidden=16):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, x):
        return self.layers(x)


def linear():
    net = nn.Linear(3, 1)
    net.weight.data, net.bias.data = torch.tensor([[1.0, -2.0, 3.0]]), torch.zeros(1)
    return net


def pictures():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2))
"""


class Shell:
    """Runs command lines in this process, in a folder of their own."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, line):
        status, (out, err) = main([*shlex.split(line), "--traceback"]), self.capsys.readouterr()
        assert (status, err) == (0, "")
        return out

    def fails(self, line, status=1):
        found, err = main(shlex.split(line)), self.capsys.readouterr().err
        assert found == status
        assert len(err.splitlines()) == 1
        assert "--traceback" not in err, "the error was not foreseen"
        return err


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "nets.py").write_text(NETS)
    (tmp_path / "rows.csv").write_text("a,b,c\n1,2,3\n4,5,6.5\n")
    yield Shell(capsys)
    sys.modules.pop("nets", None)


@pytest.fixture(scope="session")
def referrals():
    """Labels that favour one sex, and the weights of a `Risk` that learnt them."""
    rng = np.random.default_rng(0)
    male = rng.integers(2, size=3000)
    x = pd.DataFrame(rng.normal(size=(3000, 2)).round(4), columns=["severity", "age"])
    x["visits"] = (2 * male - 1 + 0.5 * rng.normal(size=3000)).round(4)
    y = 2 * x.severity + x.age + 2 * male - 1 + rng.logistic(size=3000) > 0
    exec(NETS, scope := {})
    torch.manual_seed(0)
    net = scope["Risk"]()
    inputs, labels = (torch.tensor(v.to_numpy()).float() for v in (x, y))
    optimizer = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(net(inputs)[:, 0], labels).backward()
        optimizer.step()
    return x.assign(referred=np.where(y, "yes", "no"), sex=np.where(male, "m", "f")), net


@pytest.fixture
def checkpoint(shell, referrals):
    """`referrals.csv` and `net.pt` in the shell's folder."""
    referrals[0].to_csv("referrals.csv", index=False)
    torch.save(referrals[1].state_dict(), "net.pt")
    return referrals
