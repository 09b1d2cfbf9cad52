"""Small problems with a planted truth, for the conformance kit and the tests."""

import functools

import torch
from torch import nn
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit


def table(rows, seed=0):
    """Four binary concepts, seen through noise in eight columns. The first three vote on y."""
    generator = torch.Generator().manual_seed(seed)
    concepts = (torch.rand(rows, 4, generator=generator) < 0.5).float()
    x = (2 * concepts - 1).repeat(1, 2) + 1.6 * torch.randn(rows, 8, generator=generator)
    return gw.Data(x, y=(concepts[:, :3].sum(1) > 1).long(), concepts=concepts)


@functools.cache
def black_box():
    with kit.seeded(0):
        layers = nn.Linear(8, 24), nn.BatchNorm1d(24), nn.ReLU(inplace=True), nn.Dropout(0.1)
        module = nn.Sequential(*layers, nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 2))
        data, optimizer = table(1000, seed=9), torch.optim.Adam(module.parameters(), 0.01)
        for _ in range(30):
            optimizer.zero_grad()
            F.cross_entropy(module(data.x), data.y).backward()
            optimizer.step()
    return module


@functools.cache
def probed(**settings):
    return gw.edit("concept_probe", black_box(), table(600), **{"layer": "2", **settings})


def _editor(**settings):
    return lambda: {"model": black_box(), "data": table(120), **settings}


CASES = {
    "concept_probe": _editor(),
    "intervenability_finetuning": _editor(layer="2", epochs=2),
    "multitask_finetuning": _editor(layer="2", epochs=2),
    "append_finetuning": _editor(layer="2", epochs=2),
    "intervenability": lambda: {"model": probed(), "data": table(40, 1)},
    "next_concept": lambda: {"model": probed(), "data": table(10, 1), "known": {"c1": 1}},
}
