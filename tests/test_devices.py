"""The measurements that stand in for a GPU, and the command that is to run on one."""

import contextlib
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch

import glasswork as gw
from tests.benchmarks.all import agreement, devices, peers, workloads

METHODS = {f"{method.verb} {method.name}": method for method in gw.methods()}
ROWS = {"tcav": 600, "vadesc": 300, "bias_pruning": 60, "bias_finetuning": 600, "gvar": 40}


def test_no_training_step_waits_for_the_device():
    command = [sys.executable, "-m", "tests.benchmarks.all.steps"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)


def test_the_tables_of_peers_and_bounds_name_real_methods():
    named = {*peers.ONLY_ON_A_CPU, *peers.FAMILIES, *peers.OTHERS, *agreement.BY_NAME}
    assert named <= {method.name for method in METHODS.values()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "key",
    [
        k
        for k, m in METHODS.items()
        if m.name in (peers.FAMILIES if m.verb == "fit" else peers.OTHERS)
    ],
)
def test_each_peer_takes_its_job(key):
    job = workloads.job_of(method := METHODS[key], 1)
    job = attrs.evolve(job, data=job.data.take(slice(ROWS.get(method.name, 4))))
    found = list(peers.of(method, job, "cpu"))
    assert all(peer.run for peer in found)
    with contextlib.suppress(ModuleNotFoundError):  # Two peers are for the benchmark alone.
        for peer in found:
            peer.run(*[1] * bool(peer.steps))


def test_a_result_past_its_bound_fails_after_the_other_methods_have_run(monkeypatch, capsys):
    def run(verb, name, job, device):
        result = real(verb, name, job)
        wrong = isinstance(device, torch.device) and name == "saliency"
        return attrs.evolve(result, values=1.02 * result.values) if wrong else result

    real = workloads.run
    monkeypatch.setattr(workloads, "run", run)
    monkeypatch.setattr(devices, "SECONDS", 0)
    methods = [METHODS[f"explain {name}"] for name in ("saliency", "simplex", "fairness")]
    with pytest.RaisesGroup(pytest.RaisesExc(AssertionError, match=r"`saliency` differs by 0\.02")):
        devices.measure(methods, torch.device("cpu"), 1)
    saliency, simplex, fairness = capsys.readouterr().out.splitlines()[2:5]
    assert "| **0.02** | 0.01 | Captum |" in saliency
    assert "| 0 | 0.1 | Published procedure (extrapolated) |" in simplex
    assert "(CPU only)" in fairness


@pytest.mark.parametrize("found", [[1, np.nan], [1, np.inf], [1, 2, 3]])
def test_lost_numbers_are_past_every_bound(found):
    assert agreement.difference([np.array([1.0, 2])], [np.array(found, float)]) == np.inf
