"""Every method at two sizes, through Python and the command line, each in a process of its own."""

import json
import multiprocessing
import re
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import glasswork as gw
from tests.benchmarks import timing
from tests.benchmarks.all import workloads

PAGE = Path(__file__).parents[3] / "docs" / "benchmarks.md"
HEADER = ["Method", "Rows", "Python, s", "Growth", "Peak, MB", "Command, s", "Its peak, MB"]
COMMAND = """
import sys
from glasswork_workbench.cli import main
status = main()
from tests.benchmarks.timing import peak_megabytes
print(peak_megabytes())
sys.exit(status)
"""


def in_python(verb, name, jobs):
    """Give the seconds and the peak after each job. A first call pays for the imports."""
    workloads.run(verb, name, jobs[0])
    calls = (lambda job=job: workloads.run(verb, name, job) for job in jobs)
    return [(timing.timed(call, 1, warm=False)[0], timing.peak_megabytes()) for call in calls]


def written(data, path):
    """Save rows as a user would have them, and give the file and the options for its roles."""
    roles = [role for role in ("y", "protected", "time", "event") if data.has(role)]
    labels = {role: np.asarray(data.get(role)) for role in roles}
    if not isinstance(data.x, pd.DataFrame):
        np.savez(path := path.with_suffix(".npz"), x=data.x, **labels)
        return [path]
    frame = pd.concat([data.x.assign(**labels), data.concepts], axis=1)
    frame.to_csv(path := path.with_suffix(".csv"), index=False)
    options = [f"--{role}={role}" for role in roles]
    return [path, *options, *[f"--concepts={name}" for name in frame if name in _concepts(data)]]


def _concepts(data):
    return () if data.concepts is None else data.concepts.columns


def arguments(method, job, folder):
    words = [method.verb, method.name]
    if job.model is not None:
        gw.save(job.model, folder / "model.glass")
        words.append(folder / "model.glass")
    words += written(job.data, folder / "rows")
    for key, value in job.settings.items():
        if isinstance(value, gw.Data):
            value = written(value, folder / key)[0]
        words.append(f"--{key}={json.dumps(value) if isinstance(value, list | dict) else value}")
    return [*map(str, words), f"--out={folder / 'out.glass'}"]


def on_the_command_line(method, job):
    def spent():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", COMMAND, *arguments(method, job, Path(folder))]
        before = spent()
        said = subprocess.check_output(command, text=True)
    return spent() - before, float(said.split()[-1])


def line(method):
    jobs = [workloads.job_of(method, scale) for scale in (1, 10)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        python = pool.submit(in_python, method.verb, method.name, jobs).result()
    command = [on_the_command_line(method, job) for job in jobs]

    def pair(runs, field, form):
        return " / ".join(format(run[field], form) for run in runs)

    return [
        f"{method.verb} `{method.name}`",
        f"{len(jobs[0].data):,}",
        pair(python, 0, ".2g"),
        f"{python[1][0] / python[0][0]:.1f}",
        pair(python, 1, ".0f"),
        pair(command, 0, ".1f"),
        pair(command, 1, ".0f"),
    ]


def measure(methods):
    """Print each method's line, and put it in the benchmarks page in place of its last one."""
    for method in methods:
        print(new := f"| {' | '.join(line(method))} |", flush=True)
        page = PAGE.read_text("utf-8")
        head = f"| {' | '.join(HEADER)} |\n|{'---|' * len(HEADER)}\n"
        (table,) = re.findall(re.escape(head) + r"((?:\|.*\n)*)", page)
        lines = {old.split("|")[1]: old for old in [*table.splitlines(), new]}
        with gw.replacing(PAGE) as draft:
            body = "".join(f"{lines[name]}\n" for name in sorted(lines))
            draft.write_text(page.replace(head + table, head + body), "utf-8")
