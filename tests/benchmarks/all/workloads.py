"""An ordinary job for each method, with default settings, at a size that `scale` multiplies."""

import functools

import attrs
import numpy as np
import pandas as pd
import torch
from torch import nn

import glasswork as gw
from glasswork import kit
from glasswork_gvar import lorenz96
from tests.plugins.vadesc.cohorts import clinic

COLUMNS = 12


@attrs.frozen
class Job:
    data: gw.Data
    model: gw.Model | None = None
    settings: dict = attrs.Factory(dict)


def patients(rows, seed=1):
    """A table with three concepts, a group that one column betrays, and a label."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(rows, COLUMNS)).round(4)).add_prefix("lab")
    concepts = (x.iloc[:, :3] + x.iloc[:, 3:6].to_numpy() > 0).astype(int)
    group = rng.integers(2, size=rows)
    x["lab11"] += 2 * group - 1
    y = 2 * concepts.sum(axis=1) + group - 3.5 + rng.logistic(size=rows) > 0
    concepts.columns = ["fluid", "mass", "fever"]
    return gw.Data(x, y=y.astype(int).to_numpy(), concepts=concepts, protected=group)


@functools.cache
def classifier():
    data = patients(3000, seed=0)
    x, y = torch.tensor(data.x.to_numpy()).float(), torch.tensor(data.y)
    with kit.seeded(0):
        layers = nn.Linear(COLUMNS, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    net, batches = nn.Sequential(*layers), kit.minibatches(len(x), 128, x.device)
    kit.train(
        net, lambda r: nn.functional.cross_entropy(net(x[r]), y[r]), batches, epochs=8, seed=0
    )
    return gw.wrap(net, reference=data.x)


def table(rows, make=classifier, **settings):
    return lambda scale: Job(patients(rows * scale), make and make(), settings)


@functools.cache
def made(name):
    """Fit or edit once, for the explainers that need such a model."""
    job = JOBS[f"fit {name}" if f"fit {name}" in JOBS else f"edit {name}"](1)
    if job.model is None:
        return gw.fit(name, job.data, device="cpu", **job.settings)
    return gw.edit(name, job.model, job.data, **job.settings)


def arrays(shape, layers):
    def job(scale):
        with kit.seeded(0):
            x = torch.randn(shape[0] * scale, *shape[1:]).numpy()
            return Job(gw.Data(x), gw.wrap(nn.Sequential(*layers())))

    return job


def convolutions():
    blocks = [nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    return [*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 5)]


def monitor():
    return [nn.Linear(6, 16), nn.Tanh(), nn.Flatten(), nn.Linear(48 * 16, 2)]


def growth(scale):
    """Noisy logistic growth, 10 runs for each unit of scale."""
    rng, times = np.random.default_rng(0), np.linspace(0, 8, 41)
    start = rng.uniform(0.02, 0.5, (10 * scale, 1))
    x = 1 / (1 + (1 / start - 1) * np.exp(-times))
    return Job(gw.Data((x + rng.normal(0, 0.01, x.shape))[..., None], time=times))


def heat(scale):
    """Noisy diffusion of three sine waves, 4 fields for each unit of scale."""
    rng, times, places = np.random.default_rng(0), np.linspace(0, 1, 40), np.linspace(0, 3, 36)
    waves = np.arange(1, 4)[:, None, None]
    modes = np.exp(-0.3 * waves**2 * times[:, None]) * np.sin(waves * places)
    u = np.tensordot(rng.normal(size=(4 * scale, 3)), modes, 1)
    data = gw.Data((u + rng.normal(0, 0.01, u.shape))[..., None], time=times)
    return Job(data, None, {"space": {"x": places.tolist()}})


def series(scale):
    return gw.Data(lorenz96(10, 300 * scale).series)


def _named(verb, names, job):
    return {f"{verb} {name}": job for name in names.split()}


CORPUS = patients(1000, seed=2)
JOBS = {
    **_named("explain", "saliency input_x_gradient deeplift ablation occlusion", table(2000)),
    **_named("explain", "fairness bias_influence tcav car activation_map mmd_critic", table(1000)),
    **_named("explain", "symbolic_metamodel symbolic_pursuit", table(500)),
    **_named("edit", "bias_pruning bias_finetuning concept_probe", table(2000)),
    **_named("edit", "intervenability_finetuning multitask_finetuning", table(1000)),
    **_named("fit", "concept_bottleneck invase senn", table(1000, None)),
    **_named("explain", "simplex nearest_neighbours nearest_miss", table(200, corpus=CORPUS)),
    **_named("explain", "tracin influence invase", table(200, corpus=CORPUS)),
    **_named("explain", "intervenability next_concept", table(500, lambda: made("concept_probe"))),
    "edit append_finetuning": table(1000),
    "explain layer_integrated_gradients": table(200, layer="1"),
    "explain label_free": table(200, layer="3"),
    "explain neuron": table(200, layer="3", unit=0),
    "explain compare": table(200, explainers=["saliency", "deeplift"]),
    "explain ensemble": table(200, explainers=["saliency", "deeplift"]),
    "explain counterfactual": table(50, reference=CORPUS),
    "explain concept_effects": table(500, lambda: made("concept_bottleneck")),
    "explain senn": table(2000, lambda: made("senn")),
    "explain grad_cam": arrays((32, 3, 64, 64), convolutions),
    "explain dynamask": arrays((4, 48, 6), monitor),
    "explain granger": lambda scale: Job(series(scale), made("gvar")),
    "explain prototypes": lambda scale: Job(clinic(600 * scale, 1)[0], made("vadesc")),
    "fit gvar": lambda scale: Job(series(scale)),
    "fit vadesc": lambda scale: Job(clinic(600 * scale)[0], None, {"clusters": 2}),
    "fit dcode": growth,
    "fit dcipher": heat,
}


def job_of(method, scale):
    """Give a method's job. One that is not listed gets 200 rows of the table."""
    usual = table(200, None if method.verb == "fit" else classifier)
    return JOBS.get(f"{method.verb} {method.name}", usual)(scale)


def run(verb, name, job, device="cpu"):
    """Do a job. `device` is that of a fit, and other methods run where their model is."""
    if verb == "fit":
        return gw.fit(name, job.data, device=device, **job.settings)
    return getattr(gw, verb)(name, job.model, job.data, **job.settings)
