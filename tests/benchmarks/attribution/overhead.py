"""What Glasswork itself costs, in time and in memory."""

import os
import subprocess
import sys

import torch

import glasswork as gw
from tests import pretrained
from tests.benchmarks.attribution.tables import trained
from tests.benchmarks.timing import table, timed

IMPORT = """
import time, torch
started = time.process_time()
import glasswork
glasswork.methods()
print(time.process_time() - started)
"""
MEMORY = """
import sys, torch, glasswork as gw
from torch import nn
from tests.benchmarks.timing import peak_megabytes as peak
name, rows, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
net = nn.Sequential(nn.Linear(30, 512), nn.ReLU(), nn.Linear(512, 2))
setting = "steps" if name == "integrated_gradients" else "samples"
gw.explain(name, net, torch.randn(2, 30), **{setting: 64})
before = peak()
gw.explain(name, net, torch.randn(rows, 30), **{setting: steps})
print(peak() - before)
"""


def in_new_process(code, *arguments):
    """Run with compiled bytecode, as after an install."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return float(
        subprocess.check_output(command, env={**os.environ, "PYTHONDONTWRITEBYTECODE": ""})
    )


def calls():
    net, x = trained()
    model, row = gw.wrap(net), x[:1]

    def gradient():
        return torch.autograd.grad(net(leaf := row.clone().requires_grad_())[0, 1], leaf)

    plain = timed(gradient, 500)[0]
    large = gw.wrap(pretrained.hugging_face(pretrained.RESNET)[0])
    rows = [
        ("`predict`, small network", timed(lambda: model.predict(row), 500)[0]),
        (
            "`saliency` beyond a plain gradient",
            timed(lambda: gw.explain("saliency", model, row), 500)[0] - plain,
        ),
        (
            "The same on a bare module",
            timed(lambda: gw.explain("saliency", net, row), 500)[0] - plain,
        ),
        ("Isolating ResNet-50, once a call", timed(large.isolated, 200)[0]),
        (
            "`import glasswork` and `gw.methods()`",
            sorted(in_new_process(IMPORT) for _ in range(5))[2],
        ),
    ]
    table(("Overhead", "ms"), [(name, 1000 * seconds) for name, seconds in rows])


def memory():
    sizes = {
        "integrated_gradients": ((100, 50), (10_000, 50), (50_000, 50), (100, 500)),
        "kernel_shap": ((100, 100), (10_000, 100), (50_000, 100), (100, 1000)),
    }
    rows = [
        (f"`{name}`", *(in_new_process(MEMORY, name, *s) for s in each))
        for name, each in sizes.items()
    ]
    table(
        (
            "Added peak memory, MB",
            "100 rows",
            "10,000 rows",
            "50,000 rows",
            "100 rows, 10x the steps",
        ),
        rows,
    )
