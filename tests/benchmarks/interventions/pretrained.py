"""A pretrained image model and a pretrained text model, corrected through concepts."""

import copy
import itertools
import os
import random
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional as F

import glasswork as gw
from tests import pretrained
from tests.benchmarks.timing import table

# The strokes of each digit on a seven-segment display.
SEGMENTS = "abcdef bc abdeg abcdg bcfg acdfg acdefg abc abcdefg abcdfg".split()  # noqa: SIM905

# For each aspect, complaints and praise. A language model wrote them, some plain and some indirect.
PHRASES = {
    "food": (
        "the food was bland|my steak came burnt|the dog refused our leftovers|"
        "the soup tasted of tin|I left most of my plate|the fish smelled off|"
        "the pasta was pure glue|we ate again at home",
        "the food was delicious|my steak was perfect|not a crumb was left|"
        "the soup was rich|I begged for the recipe|the fish was very fresh|"
        "the pasta was to die for|we licked our plates",
    ),
    "service": (
        "the staff were rude|our waiter ignored us|we waited two hours|"
        "nobody took our order|the waiter forgot our drinks|the host rolled her eyes|"
        "we had to fetch the menus|service was slow",
        "the staff were friendly|our waiter was attentive|we never had to wait|"
        "they took our order at once|our glasses were never empty|the host knew our names|"
        "staff missed nothing|service was quick",
    ),
    "room": (
        "the room was filthy|the chairs were broken|we had to shout|"
        "the tables were sticky|a mouse ran past|we kept our coats on|"
        "the lights gave me a headache|the decor was ugly",
        "the room was lovely|the chairs were cosy|there was no noise at all|"
        "the tables were spotless|the terrace faces the sea|a fire kept us warm|"
        "candles lit the room|the decor was elegant",
    ),
}


def digits(seed):
    """Give ResNet-18 with a last layer fitted on noisy digits, and annotated and test rows."""
    found = np.load(Path(os.environ["GLASSWORK_DATA"], "mnist_5k.npz"))
    torch.manual_seed(seed)
    order = torch.randperm(5000)[:4000]
    x, y = (
        torch.from_numpy(found["X"])[order, None] / 255,
        torch.from_numpy(found["y"])[order].long(),
    )
    x = F.interpolate(x + 0.2 * torch.randn_like(x), 56, mode="bilinear")
    x = ((x - 0.45) / 0.225).expand(-1, 3, -1, -1)
    module = copy.deepcopy(pretrained.resnet18())
    module.fc = nn.Identity()
    fitted = LogisticRegression(C=0.1, max_iter=1000).fit(
        gw.wrap(module).predict(x[:2000]), y[:2000]
    )
    module.fc = nn.Linear(512, 10)
    weights = {"weight": fitted.coef_, "bias": fitted.intercept_}
    module.fc.load_state_dict({key: torch.from_numpy(value) for key, value in weights.items()})
    strokes = {s: torch.tensor([s in digit for digit in SEGMENTS])[y] for s in "abcdefg"}
    data = gw.Data(x, y=y, concepts=strokes)
    return gw.wrap(module), data.take(slice(2000, 3000)), {"digits": data.take(slice(3000, 4000))}


def reviews(seed):
    """Give DistilBERT as published, annotated reviews, and test reviews in old and new words."""
    rng = random.Random(seed)
    pools = {a: [rng.sample(side.split("|"), 8) for side in pair] for a, pair in PHRASES.items()}

    def rows(count, part):
        praised = [{aspect: rng.randrange(2) for aspect in pools} for _ in range(count)]
        said = [[rng.choice(pools[a][side][part]) for a, side in row.items()] for row in praised]
        return gw.Data(
            [". ".join(rng.sample(phrases, 3)) + "." for phrases in said],
            y=[int(sum(row.values()) > 1) for row in praised],
            concepts={aspect: [row[aspect] for row in praised] for aspect in pools},
        )

    module, tokenizer = pretrained.hugging_face(pretrained.SENTIMENT)
    tests = {"phrases seen": rows(200, slice(6)), "new phrases": rows(200, slice(6, 8))}
    return gw.wrap(module, preprocess=tokenizer), rows(400, slice(6)), tests


def compare(model, annotated, tests, middle, counts):
    chosen = gw.edit("concept_probe", model, annotated)
    models = {
        "Untuned, layer chosen": chosen,
        "Fine-tuned there": gw.edit("intervenability_finetuning", chosen, annotated),
        "Untuned, layer given": gw.edit("concept_probe", model, annotated, layer=middle),
    }
    rows = []
    for (part, test), (name, edited) in itertools.product(tests.items(), models.items()):
        curve = gw.explain("intervenability", edited, test, counts=counts, samples=1)
        low, high = curve.interval
        probe = np.mean([score["auroc"] for score in edited.report.scores.values()])
        auroc = ", ".join(f"{value:.3f}" for value in curve.scores["auroc"][:, 0])
        saved = f"{curve.value:.2f} ({low:.2f} to {high:.2f})"
        rows.append([part, name, edited.layer, probe, auroc, saved])
    scores = f"AUROC with {', '.join(map(str, (0, *counts)))} corrected"
    table(["Test rows", "Model", "Layer", "Probe AUROC", scores, "Intervenability"], rows)


def image(seed=0):
    compare(*digits(seed), "global_pool", [2, 4, 7])


def text(seed=0):
    compare(*reviews(seed), "distilbert.transformer.layer.5", [1, 2, 3])
