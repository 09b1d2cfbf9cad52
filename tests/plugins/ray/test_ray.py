import functools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import glasswork as gw
from glasswork.testing import assert_same
from glasswork_ray import Ray, WorkerError


@pytest.fixture(scope="module")
def executor():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with Ray(2, gpus=False) as running:
        yield running
    torch.set_num_threads(threads)
    with pytest.raises(gw.SettingsError, match="closed"):
        list(running.map(abs, [1]))


@pytest.fixture
def case():
    net = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))
    x = torch.randn(300, 5)
    return net, gw.Data(x, y=(net(x)[:, 0] > net(x).median()).long(), protected=x[:, 0] > 0)


@pytest.mark.parametrize("method", ["kernel_shap", "smoothgrad", "fairness"])
def test_explanations_equal_those_of_one_process(executor, case, method):
    here = gw.explain(method, *case, seed=4)
    there = gw.explain(method, *case, seed=4, executor=executor)
    assert_same(here.to_frame(), there.to_frame(), 1e-5)


def test_branches_of_a_pipeline_equal_those_of_one_process(executor, case):
    net, data = case
    steps = (
        gw.Pipeline()
        .edit("pruned", "bias_pruning", seed=1)
        .fit("fitted", "concept_bottleneck", seed=1, epochs=3)
        .explain("before", "saliency")
        .explain("after", "saliency", model="pruned")
    )
    data = data.replace(concepts=(data.x[:, :2] > 0).float())
    here = steps.run(net, fit=data, explain=data)
    there = steps.run(net, fit=data, explain=data, executor=executor)
    assert_same(here["pruned"].module.state_dict(), there["pruned"].module.state_dict())
    assert_same(here["fitted"].predict(data), there["fitted"].predict(data), 1e-5)
    assert_same(here["after"].values, there["after"].values, 1e-5)


def test_both_workers_work_and_each_gets_one_copy(executor):
    def copy_used(copies, _):
        time.sleep(0.02)
        copies.append(None)
        return os.getpid(), len(copies)

    seen = list(executor.map(functools.partial(copy_used, []), range(20)))
    assert len({pid for pid, _ in seen}) == 2
    assert len(set(seen)) == 20


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_a_worker_killed_midway_costs_no_row(executor, case, tmp_path):
    net, data = case
    driver, marker, passes = os.getpid(), tmp_path / "killed", []

    class Fragile(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x):
            passes.append(None)
            if os.getpid() != driver and len(passes) > 2 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return self.net(x)

    rows = DataLoader(TensorDataset(data.x), 16)
    shards = gw.explain_into(tmp_path / "run", "smoothgrad", Fragile(), rows, executor=executor)
    assert marker.exists()
    whole = shards.take(range(300))
    assert whole.ids.tolist() == list(range(300))
    assert_same(gw.explain("smoothgrad", net, data.x).values, whole.values, 1e-5)


def test_errors_keep_their_class_and_the_executor_goes_on(executor, case):
    net, data = case
    with pytest.raises(gw.GlassworkError, match="7") as caught:
        gw.explain("saliency", net, data, target=7, executor=executor)
    assert "On a Ray worker" in caught.value.__notes__[0]
    with pytest.raises(WorkerError, match="cannot be sent"):
        list(executor.map(abs, [threading.Lock()]))
    assert list(executor.map(abs, [-1, -2, -3])) == [1, 2, 3]


def test_abandoned_work_is_stopped(executor):
    with pytest.raises(TypeError):
        list(executor.map(time.sleep, ["not a number", 3600]))
    assert list(executor.map(abs, range(-4, 0))) == [4, 3, 2, 1]


def test_items_are_read_only_a_little_ahead(executor):
    read = []
    results = executor.map(time.sleep, (read.append(i) or 0.5 * (i == 0) for i in range(10**6)))
    next(results)
    results.close()
    assert len(read) <= 10


def test_a_slice_travels_without_the_rest_of_its_tensor():
    from glasswork_ray.transport import pack, unpack

    batch = torch.randn(100_000, 10)[5:7]
    assert len(pack(batch)) < 2000
    assert torch.equal(unpack(pack(batch)), batch)


def test_models_among_the_arguments_move_to_the_workers_device(case):
    from glasswork_ray.worker import placed

    moved = placed(functools.partial(print, 1, gw.wrap(case[0]), end=""), torch.device("meta"))
    assert (moved.args[0], moved.args[1].device.type, moved.keywords) == (1, "meta", {"end": ""})


def test_impossible_requests_are_refused(executor):
    for settings, message in [
        ({"workers": 0}, "whole number"),
        ({"workers": 3, "gpus": False}, "too few"),
        ({"address": "127.0.0.1:1"}, "connected to a Ray cluster already"),
    ]:
        with pytest.raises(gw.SettingsError, match=message):
            Ray(**settings)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_local_cluster_listens_on_loopback_and_has_no_api_server(executor):
    import psutil
    import ray

    folder = Path(ray.nodes()[0]["RayletSocketName"]).parents[3]
    own = [p for p in psutil.Process().children(recursive=True) if p.status() != "zombie"]
    listening = {c.laddr.ip for p in own for c in p.net_connections() if c.status == "LISTEN"}
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert listening
    assert not any(part.endswith("dashboard.py") for p in own for part in p.cmdline())
    assert folder.stat().st_mode & 0o077 == 0


JOINING = """
import os, subprocess, sys, ray
from glasswork_ray import Ray, cluster
GUEST = '''
import sys
from glasswork_ray import Ray
with Ray(address=sys.argv[1], gpus=False) as executor:
    print(executor.workers, list(executor.map(abs, [-1, -2])))
'''
with cluster.connected(None, 1):
    address = ray.get_runtime_context().gcs_address
    loopback = {**os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    subprocess.run([sys.executable, "-c", GUEST, address], env=loopback, check=True)
    print(ray.cluster_resources()["CPU"])
"""


def test_an_existing_cluster_is_joined_by_address_and_left_running():
    done = subprocess.run([sys.executable, "-c", JOINING], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["1 [1, 2]", "1.0"], done.stderr


ON_A_GPU = """
import torch, glasswork as gw
from glasswork.testing import assert_same, example
from glasswork_ray import Ray
net, data = example()
with Ray(1, gpus=True) as executor:
    there = gw.explain("integrated_gradients", net, data, executor=executor)
assert_same(gw.explain("integrated_gradients", net, data).values, there.values, 2e-3)
"""


@pytest.mark.gpu
def test_a_worker_with_a_gpu_explains_a_model_from_the_cpu():
    assert subprocess.run([sys.executable, "-c", ON_A_GPU], check=False).returncode == 0
