"""TCAV beside Captum's, and CAR beside the published procedure, on the same examples."""

import tempfile
import warnings

import numpy as np
import torch
from captum.concept import TCAV, Concept
from sklearn.model_selection import permutation_test_score
from sklearn.svm import SVC
from torch import nn

import glasswork as gw
from tests import pretrained
from tests.benchmarks.concepts import digits
from tests.benchmarks.timing import table, timed
from tests.plugins.concepts.cases import SHAPES, shapes_of


def captum(net, layer, sets, randoms, x, classes, once):
    """Set each concept, and one random set, against each other random set.

    Left to itself, Captum reads a set again for each pair. With `once` it is made not to.
    Gives the mean scores, (concepts, classes).
    """
    made = [Concept(i, f"set{i}", rows.split(10)) for i, rows in enumerate([*sets, *randoms])]
    pairs = [[one, other] for one in made[: len(sets) + 1] for other in made[len(sets) + 1 :]]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        tcav = TCAV(net, [layer], save_path=folder + "/")
        if once:
            tcav.compute_cavs(pairs, force_train=True)
        found = [tcav.interpret(x[classes == k], pairs, target=int(k)) for k in classes.unique()]
    scores = [[float(f[f"{a.id}-{b.id}"][layer]["sign_count"][0]) for f in found] for a, b in pairs]
    return np.reshape(scores, (len(sets) + 1, -1, len(found)))[:-1].mean(1)


def _compared(name, truth, net, layer, sets, randoms, x, classes):
    """Time both. The error is the mean distance of the first concepts' scores from `truth`."""
    settings = {"examples": dict(enumerate(sets)), "samples": 1000, "layer": layer, "pool": False}
    (ours, result), (fewer, other) = (
        timed(lambda n=n: gw.explain("tcav", net, x, negatives=n, target=classes, **settings))
        for n in (torch.cat(randoms), randoms[0])
    )
    (default, _), (best, scores) = (
        timed(lambda o=once: captum(net, layer, sets, randoms, x, classes, o), 1 + 2 * once, False)
        for once in (False, True)
    )
    found = scores, result.scores.numpy(), other.scores.numpy()
    errors = (np.abs(s[: len(truth)] - truth).mean() for s in found)
    gains = default / ours, best / ours
    return [name, default, best, ours, *gains, fewer, ", ".join(f"{e:.2f}" for e in errors)]


def textures(kind, count, size, rng):
    """Draw stripes, checks, dots or smooth noise, in random colours, scales and directions."""
    if kind == "noise":
        coarse = torch.tensor(rng.normal(size=(count, 3, 8, 8))).float()
        return nn.functional.interpolate(coarse, size, mode="bicubic")
    down, across = np.mgrid[:size, :size]
    angle, rate = rng.uniform(0, np.pi, (count, 1, 1)), rng.uniform(0.4, 0.9, (count, 1, 1))
    u, v = (
        np.sin(rate * (across * np.cos(a) + down * np.sin(a))) for a in (angle, angle + np.pi / 2)
    )
    pattern = {"stripes": u > 0, "checks": u * v > 0, "dots": u + v > 1}[kind][:, None]
    dark, light = (rng.normal(shade, 0.4, (count, 3, 1, 1)) for shade in (-1.5, 1.5))
    return torch.tensor(np.where(pattern, dark, light)).float()


def tcav():
    net, (x, y), (test, labels) = digits.study(0)
    sets = [x[np.isin(y, members)][:50] for members in SHAPES.values()]
    randoms, truth = list(x[-550:].split(50)), shapes_of(np.arange(10)).T.to_numpy()
    _compared("To load both libraries", truth, net, "10", sets, randoms[:2], test, labels)
    rows = []
    for name in ("second convolution", "last hidden"):
        study, fours = (net, digits.LAYERS[name], sets, randoms), labels == 4
        rows += [
            _compared(f"One digit, {name}", truth[:, 4:5], *study, test[fours], labels[fours]),
            _compared(f"Ten digits, {name}", truth, *study, test, labels),
        ]
    rng, resnet, zebra = np.random.default_rng(0), pretrained.resnet18(), torch.full((20,), 340)
    sets = [textures(kind, 20, 112, rng) for kind in ("stripes", "checks", "dots")]
    *randoms, x = textures("noise", 240, 112, rng).split(20)
    rows += [
        _compared(f"ResNet-18, {layer}", np.ones((1, 1)), resnet, layer, sets, randoms, x, zebra)
        for layer in ("layer2", "layer4")
    ]
    header = ["Captum, s", "Its best, s", "Glasswork, s", "Gain", "Over its best"]
    table(["Network and layer", *header, "With one random set, s", "Errors"], rows)


def car():
    """The paper fits an SVC, and tests it by 100 shuffles of its 5-fold accuracy."""
    net, (x, y), (test, truth) = digits.study(0)
    examples, present, rows = gw.Data(x, concepts=shapes_of(y)), shapes_of(truth).to_numpy(), []
    for name, layer in digits.LAYERS.items():
        settings = {"examples": examples, "layer": layer, "pool": False}
        ours, result = timed(lambda s=settings: gw.explain("car", net, test, **s))
        with torch.no_grad():
            hidden = net[: int(layer) + 1](test).flatten(1)
        kernels = result.kernels
        fits = [
            (kernels.points[members].add(kernels.centre).numpy(), labels.numpy())
            for members, labels in zip(kernels.members, result.present, strict=True)
        ]
        fitting, said = timed(lambda f=fits, h=hidden: [SVC().fit(*fit).predict(h) for fit in f], 1)
        tenth, _ = timed(
            lambda f=fits: [permutation_test_score(SVC(), *fit, n_permutations=9) for fit in f],
            1,
            False,
        )
        theirs = fitting + 10.1 * tenth
        hits = [
            (found == present).mean() for found in (np.transpose(said), result.values.numpy() > 0)
        ]
        rows.append([name, theirs, ours, theirs / ours, *hits])
    table(["Layer", "SVC, s", "Glasswork, s", "Gain", "SVC's accuracy", "Ours"], rows)


def scale():
    """Tables with many rows and concepts, on a network of 50-256-256-2."""
    layers = nn.Linear(50, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2)
    net, rows = nn.Sequential(*layers), []
    for count, concepts in ((1000, 4), (100_000, 4), (100_000, 50)):
        x = torch.randn(count, 50)
        data = gw.Data(x, concepts=x[:, :concepts] > 0)
        calls = [
            lambda m=m, d=data: gw.explain(m, net, d) for m in ("tcav", "car", "activation_map")
        ]
        rows.append([count, concepts, *(timed(call, 1, count == 1000)[0] for call in calls)])
    table(["Rows", "Concepts", "tcav, s", "car, s", "activation_map, s"], rows)
