"""The command line beside the same work as a Python script, and its reader beside pandas."""

import contextlib
import functools
import io
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import glasswork as gw
from glasswork_workbench import data
from glasswork_workbench.roles import Roles, Use
from tests.benchmarks import timing

COMMAND = [sys.executable, "-m", "glasswork_workbench"]
SCRIPT = """
import pandas as pd, glasswork as gw
table = pd.read_csv("rows.csv")
x = table.drop(columns=["label", "group"])
made = {}
gw.save(made, "script.glass")
gw.Results({{"made": made}}).report("script.html")
"""
VERBS = {
    "explain saliency net.glass rows.csv --drop label,group": (
        'gw.explain("saliency", gw.load("net.glass"), x)'
    ),
    "edit bias_finetuning net.glass rows.csv --y label --protected group --steps 20": (
        'gw.edit("bias_finetuning", gw.load("net.glass"), '
        "gw.Data(x, y=table.label, protected=table.group), steps=20)"
    ),
    "fit gvar rows.csv --drop label,group --lags 1 --sparsity 0.1 --smoothness 0 --steps 50": (
        'gw.fit("gvar", x, lags=1, sparsity=0.1, smoothness=0, steps=50)'
    ),
}


def seconds(command, folder=None, repeats=3):
    """Give the median processor time of a whole process."""
    found = []
    for _ in range(repeats):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        found.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return statistics.median(found)


def cohort(rows, columns=20):
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(rows, columns)).round(5)).add_prefix("v")
    label = np.where(table.v0 + rng.normal(size=rows) > 0, "yes", "no")
    return table.assign(label=label, group=np.where(table.v1 > 0, "f", "m"))


def start():
    commands = {
        "`glasswork --help`": [*COMMAND, "--help"],
        "`glasswork list`": [*COMMAND, "list"],
        "`glasswork fit gvar --help`": [*COMMAND, "fit", "gvar", "--help"],
        "`import torch`": [sys.executable, "-c", "import torch"],
    }
    timing.table(["Process", "Seconds"], [(name, seconds(c)) for name, c in commands.items()])


def verbs():
    found = []
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        gw.save(
            nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 1)), f"{folder}/net.glass"
        )
        for rows, repeats in ((1000, 3), (300_000, 1)):
            cohort(rows).to_csv(f"{folder}/rows.csv", index=False)
            for line, call in VERBS.items():
                ours = seconds([*COMMAND, *line.split(), "--out", "line.glass"], folder, repeats)
                script = seconds([sys.executable, "-c", SCRIPT.format(call)], folder, repeats)
                found.append((" ".join(line.split()[:2]), f"{rows:,}", ours, script, ours / script))
    timing.table(["Work", "Rows", "Command line (s)", "Script (s)", "Ratio"], found)


def tables():
    german, found = {"sep": ";", "decimal": ","}, []
    cases = {
        "300,000 x 22, CSV": (cohort(300_000), "csv", {}),
        "300,000 x 22, semicolons and decimal commas": (cohort(300_000), "csv", german),
        "200 x 10,002, CSV": (cohort(200, 10_000), "csv", {}),
        "300,000 x 22, Parquet": (cohort(300_000), "parquet", {}),
        "20,000 x 22, Excel": (cohort(20_000), "xlsx", {}),
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        for name, (table, suffix, options) in cases.items():
            path, form = Path(folder, f"rows.{suffix}"), suffix.replace("xlsx", "excel")
            getattr(table, f"to_{form}")(path, index=False, **options)
            options = {"engine": "calamine"} if form == "excel" else options
            ours, rows = timing.timed(functools.partial(data.read, path, Roles(), Use()), 1)
            theirs, _ = timing.timed(
                functools.partial(getattr(pd, f"read_{form}"), path, **options), 1
            )
            pd.testing.assert_frame_equal(rows.x, table)
            found.append((name, ours, theirs))
    timing.table(["Table", "Glasswork (s)", "pandas, told the format (s)"], found)
