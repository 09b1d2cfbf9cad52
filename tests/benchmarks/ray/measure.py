"""Ray's speed-up, and the memory of a streamed run.

The speed-up is in wall time, so it needs two idle cores.
"""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import timm
import torch
from torch import nn
from torch.utils.data import Dataset

import glasswork as gw
from glasswork_gvar import lorenz96
from glasswork_ray import Ray
from tests.benchmarks import timing


def wall(work, executor):
    started = time.perf_counter()
    result = work(executor)
    return time.perf_counter() - started, result


def plain_passes(passes):
    """Give the wall time of a network's passes, with nothing of ours or of Ray's around them."""
    torch.set_num_threads(1)
    net, x = nn.Linear(256, 256).requires_grad_(False), torch.randn(4096, 256)
    return wall(lambda _: [net(x).relu_().sum() for _ in range(passes)], None)[0]


def ceiling(passes=800):
    """Give the speed-up of two processes that share nothing, which is all the machine allows."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(plain_passes, [passes] * 2))
        return statistics.median(
            pool.submit(plain_passes, passes).result()
            / max(pool.map(plain_passes, [passes // 2] * 2))
            for _ in range(3)
        )


def speed_up():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = nn.Linear(30, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2)
    net, rows = nn.Sequential(*layers), torch.randn(8000, 30)
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True)
    images, series, fits = torch.randn(16, 3, 224, 224), lorenz96().series, gw.Pipeline()
    for seed in range(4):
        fits = fits.fit(str(seed), "gvar", seed=seed)
    works = {
        "`kernel_shap`, 8,000 rows of 30 columns": lambda executor: (
            gw.explain("kernel_shap", net, rows, executor=executor).values
        ),
        "`integrated_gradients`, 16 steps, ResNet-18, 16 images": lambda executor: (
            gw.explain("integrated_gradients", resnet, images, steps=16, executor=executor).values
        ),
        "A Pipeline of four `gvar` fits": lambda executor: torch.cat(
            [m.module.network.weight for m in fits.run(fit=series, executor=executor).values()]
        ),
    }
    lines, (start, ray) = [], wall(lambda _: Ray(2, gpus=False), None)
    with ray:
        for name, work in works.items():
            runs = [[wall(work, executor) for executor in (None, ray)] for _ in range(3)]
            alone, shared = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
            (_, ours), (_, theirs) = runs[-1]
            gap = float(((ours - theirs).abs().max() / ours.abs().max()).detach())
            lines.append([name, alone, shared, alone / shared, gap])
    timing.table(["Work", "One process, s", "Two workers, s", "Speed-up", "Difference"], lines)
    print(f"Starting the cluster and its workers: {start:.1f} s")
    print(f"Two processes of plain PyTorch: {ceiling():.2f}\n")


class Images(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        return torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(row))


def streamed(rows):
    net = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(2048, 2))
    with tempfile.TemporaryDirectory() as folder:

        def run():
            return gw.explain_into(folder, "saliency", net, Images(rows))

        first, shards = timing.timed(run, 1, warm=False)
        again, summary = (timing.timed(f, 1, warm=False)[0] for f in (run, shards.summary))
        size = sum(file.stat().st_size for file in Path(folder).iterdir()) / 2**20
    return [rows, round(size), first, again, summary, round(timing.peak_megabytes())]


def streaming():
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        lines = list(pool.map(streamed, [3000, 30_000]))
    timing.table(["Rows", "Written, MB", "Run, s", "Resumed, s", "Summary, s", "Peak, MB"], lines)
