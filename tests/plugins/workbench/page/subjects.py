"""Small intervenable models of each kind."""

import functools

import attrs
import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

import glasswork as gw
from glasswork import kit

QUICK = {"epochs": 4, "hidden": 16, "device": "cpu"}


def patients(rows=300):
    """Give a table, concepts of all three kinds, and a risk."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"crp": rng.normal(40, 20, rows), "pain": rng.normal(size=rows)})
    x["ward"] = rng.choice(["east", "west"], rows)
    concepts = pd.DataFrame(
        {
            "fluid": x.crp + rng.normal(0, 15, rows) > 40,
            "wall": pd.cut(x.pain, [-9, -0.5, 0.5, 9], labels=["intact", "raised", "broken"]),
            "size": 6 + x.pain + (x.ward == "west") + rng.normal(0, 0.5, rows),
        }
    )
    risk = 2 * concepts.fluid + concepts.wall.cat.codes + concepts["size"] - 8.5
    return x, concepts, risk + rng.normal(0, 0.5, rows)


@functools.cache
def table(classes=2):
    """A bottleneck with that many classes, or with 0 a regression."""
    x, concepts, y = patients()
    if classes:
        names = ["ill", "not ill"][::-1] if classes == 2 else [f"grade {i}" for i in range(classes)]
        y = pd.qcut(y, classes, labels=names)
    data = gw.Data(x, y=y, concepts=concepts)
    return gw.fit("concept_bottleneck", data, learning_rate=0.03, **QUICK)


def squares(rows=120, side=24):
    """Give grey pictures, and whether each has a bright square at its top left and bottom right."""
    rng = np.random.default_rng(0)
    marks, pixels = rng.random((rows, 2)) > 0.5, rng.integers(60, 100, (rows, side, side), np.uint8)
    pixels[marks[:, 0], 1:7, 1:7], pixels[marks[:, 1], -7:-1, -7:-1] = 255, 0
    return pixels, {"bright": marks[:, 0], "dark": marks[:, 1]}


def convolutions():
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    return nn.Sequential(*layers)


def probed(model, x, concepts, **settings):
    return gw.edit("concept_probe", model, gw.Data(x, concepts=concepts), **settings)


@functools.cache
def probed_pictures():
    pixels, concepts = squares()
    with kit.seeded(0):
        return probed(convolutions(), torch.tensor(pixels[:, None]) / 255, concepts, layer="1")


def picture(row=0):
    return Image.fromarray(squares()[0][row])


@attrs.frozen(eq=False, repr=False, slots=False)
class Bare(gw.Model):
    """A third party's model, with `intervene` and nothing else."""

    def intervene(self, x, concepts):
        return self.module(self.prepare(x), concepts)["target"]


class BareNetwork(nn.Module):
    def __init__(self, concepts):
        super().__init__()
        self.first, self.last = nn.Linear(3, concepts), nn.Linear(concepts, 3)

    def forward(self, x, given=None):
        concepts = self.first(x).sigmoid()
        used = concepts if given is None else torch.where(given.isnan(), concepts, given)
        return {"target": self.last(used).softmax(-1), "concepts": concepts}


def bare(names=("a", "b")):
    concepts = gw.Output("concepts", "probabilities", True, names)
    outputs = {"target": gw.Output("target"), "concepts": concepts}
    return Bare(BareNetwork(len(names)), outputs=outputs)
