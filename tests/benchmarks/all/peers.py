"""Each method's peers from its plugin's benchmark, set to the method's job on a device.

A peer gets its rows as tensors on the device, while our time includes reading and moving them.
"""

import copy
import functools
from collections.abc import Callable

import attrs
import numpy as np
import pandas as pd
import torch
from captum import attr
from torch import nn
from torch.utils.data import TensorDataset

import glasswork as gw
from tests.benchmarks.attribution import tables
from tests.benchmarks.bottleneck import peers as bottlenecks
from tests.benchmarks.cases import examples
from tests.benchmarks.concepts import speed as concepts
from tests.benchmarks.fairness import baselines
from tests.benchmarks.gvar import published as published_gvar
from tests.benchmarks.interventions import published as interventions
from tests.benchmarks.masks import published as masks
from tests.benchmarks.vadesc import published as published_vadesc

PUBLISHED, HIDDEN, LAST = "Published procedure", "3", "4"  # Two layers of the jobs' classifier.
ONLY_ON_A_CPU = {
    "fairness": "fairlearn",
    "car": "scikit-learn's SVC",
    "nearest_neighbours": "scikit-learn",
    "counterfactual": "DiCE",
    "granger": "PCMCI",
    "symbolic_metamodel": "gplearn",
    "dcode": "PySINDy",
}


@attrs.frozen
class Peer:
    """A rival for a job.

    Attributes:
        run: Does the job, or so many steps of it. None if there is nothing to time on a device.
        steps: The steps of a whole run, if it is extrapolated.
        settings: Those with which our method does the same work.
    """

    name: str
    run: Callable | None = None
    steps: int | None = None
    settings: dict = attrs.Factory(dict)


def tensors(data, device):
    """Give the inputs, labels and concepts as float tensors."""
    given = {role: data.get(role) for role in ("x", "y", "concepts") if data.has(role)}
    return gw.Data(**{k: torch.tensor(np.array(v, "float32")).to(device) for k, v in given.items()})


def one_logit(net):
    """Give a classifier of two classes the single output that the published procedures take."""
    *body, last = copy.deepcopy(net)
    last.weight, last.bias = (nn.Parameter(p.diff(dim=0)) for p in (last.weight, last.bias))
    return nn.Sequential(*body, last)


def attribution(name, net, rows, job):
    run, settings = tables.captum_peers(net, rows.x)[name]
    yield Peer("Captum", run, settings={"target": 1, **settings})


def gradients(name, net, rows, job):
    if name == "grad_cam":
        peer, settings = attr.LayerGradCam(net, net[3]), {}

        def run():
            coarse = peer.attribute(rows.x, 1, relu_attributions=True)
            return peer.interpolate(coarse, rows.x.shape[2:], "bilinear")

    elif name == "input_x_gradient":
        run, settings = lambda: attr.InputXGradient(net).attribute(rows.x, 1), {}
    else:
        peer = attr.LayerIntegratedGradients(net, net.get_submodule(job.settings["layer"]))
        run, settings = lambda: peer.attribute(rows.x, target=1), {"steps": 50}
    yield Peer("Captum", run, settings={"target": 1, **settings})


def tcav(name, net, rows, job):
    x, classes = rows.x, rows.y.long()
    sets, randoms = [x[present > 0][:50] for present in rows.concepts.T], x[-550:]
    alike = {"examples": dict(enumerate(sets)), "negatives": randoms, "samples": 1000}
    yield Peer(
        "Captum, reading each set once",
        lambda: concepts.captum(net, HIDDEN, sets, randoms.split(50), x, classes, once=True),
        settings={"layer": HIDDEN, "target": classes, **alike},
    )


def simplex(name, net, rows, job):
    corpus = tensors(job.settings["corpus"], rows.x.device)
    points, latents = (net[:-1](data.x).detach() for data in (rows, corpus))
    yield Peer(PUBLISHED, functools.partial(examples.published, points, latents, 5), 10_000)


def influence(name, net, rows, job):
    corpus = tensors(job.settings["corpus"], rows.x.device)
    tracin, _, exact = examples.captum_peers(net, TensorDataset(corpus.x, corpus.y.long()), LAST)
    make, alike = (tracin, {}) if name == "tracin" else (exact, {"parameters": LAST})
    batch = rows.x, rows.y.long()
    yield Peer("Captum", lambda: make().influence(batch, k=5), settings={"count": 5, **alike})


def repair(name, net, rows, job):
    module = one_logit(net).append(nn.Sigmoid())
    data = gw.Data(rows.x, y=rows.y.cpu(), protected=job.data.protected)
    begin = functools.partial(baselines.Published, module, data, 0.6)
    if name == "bias_pruning":
        yield Peer(PUBLISHED, lambda: begin().prune())
    else:
        started = begin()
        yield Peer(PUBLISHED, lambda epochs: started.finetune(epochs, 3), 200)


def intervention(name, net, rows, job):
    body, head = module = nn.Sequential(net[:-1], one_logit(net)[-1])
    fit_probe = functools.partial(interventions.fit_probe, body(rows.x).detach(), rows.concepts)
    if name == "concept_probe":
        yield Peer(PUBLISHED, fit_probe, 100, {"layer": HIDDEN})
        return
    probe, count = fit_probe(5), rows.concepts.shape[1]
    optimizer = torch.optim.Adam(head.parameters(), 1e-4)

    def finetune(epochs):
        for _ in range(epochs):
            interventions.finetuning_epoch(module, probe, rows, optimizer)

    def curve():
        for known in range(1, count + 1):
            mask = interventions.masks(len(rows), count, known, rows.x.device)
            interventions.intervene(module, probe, rows.x, rows.concepts, mask)

    if name == "intervenability":
        yield Peer(PUBLISHED, curve)
    else:
        yield Peer(PUBLISHED, finetune, 100, {"layer": HIDDEN})


def dynamask(name, net, rows, job):
    net.requires_grad_(False)

    def published(steps):
        return masks.dynamask(net, rows.x, attrs.evolve(masks.RARE, steps=steps))

    def time_interpret():
        from tests.benchmarks.masks import peer

        return peer.dynamask(net, rows.x, attrs.evolve(masks.RARE, areas=(0.1,), steps=100))

    yield Peer(PUBLISHED, published, masks.RARE.steps)
    yield Peer("time-interpret, at one area", time_interpret)


def invase(job, device):
    rows = tensors(job.data, device)
    yield Peer(PUBLISHED, functools.partial(masks.invase, rows.x, rows.y.long()), 10_000)


def concept_bottleneck(job, device):
    rows = tensors(job.data, device)
    settings = {"rate": 3e-3, "decay": 1.0, "head_rate": 0.1, "patience": 2}
    yield Peer("pytorch-concepts", lambda: bottlenecks.pytorch_concepts(rows, **settings))


def gvar(job, device):
    fit = functools.partial(published_gvar.fit, job.data.x, device=device)
    yield Peer(f"{PUBLISHED}, one fit", fit, published_gvar.EPOCHS)


def vadesc(job, device):
    x = pd.get_dummies(job.data.x).fillna(0).to_numpy("float32")
    step = published_vadesc.stepper(job.data.replace(x=x), 2, device=device)
    steps = len(x) // published_vadesc.BATCH * published_vadesc.EPOCHS
    yield Peer(PUBLISHED, lambda count: [step() for _ in range(count)], steps)


FAMILIES = {family.__name__: family for family in (invase, concept_bottleneck, gvar, vadesc)}
OTHERS = {
    name: peers
    for peers, names in {
        attribution: "saliency integrated_gradients deeplift gradient_shap smoothgrad ablation "
        "occlusion shapley_sampling kernel_shap lime",
        gradients: "input_x_gradient layer_integrated_gradients grad_cam",
        tcav: "tcav",
        simplex: "simplex",
        influence: "tracin influence",
        repair: "bias_pruning bias_finetuning",
        intervention: "concept_probe intervenability intervenability_finetuning",
        dynamask: "dynamask",
    }.items()
    for name in names.split()
}


def of(method, job, device):
    """Give the peers of a method, whose job has its model on the device already."""
    name = method.name
    if name in ONLY_ON_A_CPU:
        return [Peer(f"{ONLY_ON_A_CPU[name]} (CPU only)")]
    if method.verb == "fit" and name in FAMILIES:
        return FAMILIES[name](job, device)
    if name in OTHERS:
        return OTHERS[name](name, job.model.copy().module, tensors(job.data, device), job)
    return [Peer("No peer")]
