"""The time of a whole fit, beside its test AUROC."""

import functools
from collections import defaultdict

import torch
from torch.utils.data import DataLoader, Dataset

import glasswork as gw
from glasswork import kit
from tests import pretrained
from tests.benchmarks.bottleneck import peers
from tests.benchmarks.bottleneck.measure import SEEDS, auroc, summary
from tests.benchmarks.bottleneck.synthetic import halves
from tests.benchmarks.timing import peak_megabytes, table, timed


def _once(function):
    return timed(function, repeats=1, warm=False)


def _ours(train, **settings):
    model = gw.fit("concept_bottleneck", train, **settings)
    return lambda x: torch.cat([model.output("concepts").predict(x), model.predict(x)[:, None]], 1)


def _peer(**settings):
    return functools.partial(peers.pytorch_concepts, head_rate=0.1, patience=2, **settings)


FITS = {
    "Glasswork": _ours,
    "Glasswork, quick": functools.partial(_ours, hidden=128, patience=1, learning_rate=5e-3),
    # The peer's settings are the best of a search on other seeds.
    "pytorch-concepts, most accurate": _peer(rate=1e-3, decay=1.0),
    "pytorch-concepts, fastest": _peer(rate=3e-3, decay=1.0),
    "pytorch-concepts, with bfloat16 added": _peer(rate=1e-3, decay=1.0, bfloat16=True),
}


def plain(seeds=SEEDS, fits=FITS):
    runs = defaultdict(list)
    for fit in fits.values():
        fit(halves(seeds[0], form="flat")[0].take(slice(300)))
    for seed in seeds:
        train, test = halves(seed, form="flat")
        for name, fit in fits.items():
            with kit.seeded(seed):
                seconds, predict = _once(functools.partial(fit, train))
            output = predict(test.x)
            concepts = kit.ranking(output[:, :-1].T, torch.as_tensor(test.concepts).T)[0].mean()
            runs[name].append((auroc(output[:, -1], test.y), concepts, seconds))
    rows = [[name, *(summary(own, key) for key in range(3))] for name, own in runs.items()]
    table(["Fit", "Target AUROC", "Concept AUROC", "Seconds"], rows)


def semi_supervised():
    train, test = halves(0, concepts=5)
    ours, model = timed(lambda: gw.fit("concept_bottleneck", train, side=8))
    with kit.seeded(0):
        theirs = _once(lambda: peers.published(train, share=0.02))[0] / 0.02
        print(
            f"{ours:.3g} s against {theirs:.3g} s, extrapolated from 2% of the steps\n", flush=True
        )
        shortened, predict = _once(lambda: peers.published(train, cached=True))
    table(
        ["Fit", "Target AUROC", "Seconds"],
        [
            ["Glasswork, `side=8`", auroc(model.predict(test.x), test.y), ours],
            ["Published procedure", auroc(predict(test.x["views"]), test.y), theirs],
            ["The same, frozen outputs computed once", "", shortened],
        ],
    )


class _Noise(Dataset):
    """Images that exist only while they are read."""

    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        self.reads += 1
        image = torch.randn(3, 224, 224, generator=torch.Generator().manual_seed(row))
        return image + row % 2, row % 2, torch.tensor([row % 2, row % 3])


def stream():
    backbone, rows = pretrained.resnet18(), []
    for count in (100, 800):
        images = _Noise(count)
        data = gw.Data(DataLoader(images, 32, shuffle=True), fields=("x", "y", "concepts"))
        fit = functools.partial(gw.fit, "concept_bottleneck", data, backbone=backbone)
        seconds, _ = _once(fit)
        peak = round(peak_megabytes())
        rows.append([count, round(count * 0.602), images.reads, seconds, peak])
    table(["Images", "Their size, MB", "Reads", "Seconds", "Peak memory, MB"], rows)
