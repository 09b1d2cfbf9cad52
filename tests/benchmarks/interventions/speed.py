"""Edits, a curve and fine-tuning, against the published procedure."""

import copy

import attrs
import torch
from torch import nn

import glasswork as gw
from glasswork import kit
from glasswork_interventions.steering import Nearest
from tests.benchmarks.interventions import published
from tests.benchmarks.interventions.black_box import LAYER, black_box, splits
from tests.benchmarks.timing import table, timed

HEADER = ["Task", "Published (s)", "Glasswork (s)", "Ratio", "Published result", "Our result"]


def as_linear(probe):
    layer = nn.Linear(*probe.weight.T.shape).requires_grad_(False)
    layer.weight.copy_(probe.weight)
    layer.bias.copy_(probe.bias - probe.weight @ probe.centre)
    return layer


def posing(model, linear):
    """Give the model that minimises the published objective with this probe."""
    probe = model.reading.probe
    probe = attrs.evolve(probe, centre=0 * probe.centre, weight=linear.weight, bias=linear.bias)
    unit = float(Nearest("euclidean", (1.0,) * 30).bind(model.concepts, probe, "cpu").unit)
    strength = published.WEIGHT * 2 * len(probe.centre) / len(model.concepts) / unit
    reading = attrs.evolve(model.reading, probe=probe)
    return model.replace(call=reading, steering=Nearest("euclidean", (strength,) * 30))


def edits(module, model, probe, rows, count, name):
    x, concepts = rows.x, rows.concepts
    mask = published.masks(*concepts.shape, count)
    given = concepts.where(mask > 0, torch.nan)
    ours = posing(model, probe)
    start = ours.intervener(x)
    z = start.cut.features
    slow, theirs = timed(lambda: published.edit(probe, z, concepts, mask), warm=False)
    fast, found = timed(lambda: start.edit(given), 15)
    losses = [published.objective(probe, z, e, concepts, mask) for e in (theirs, z + found.shift)]
    assert (losses[1] <= losses[0] + 1e-6).all(), "a row's objective is above Adam's"
    task = f"{len(x)} rows, {count} concepts, {name} probe"
    yield [f"Edit: {task}", slow, fast, slow / fast, *(f"J {j.mean():.5f}" for j in losses)]
    slow = timed(lambda: published.intervene(module, probe, x, concepts, mask), warm=False)[0]
    fast = timed(lambda: ours.intervene(x, given), 15)[0]
    yield [f"With body and head: {task}", slow, fast, slow / fast, "", ""]


def suggestion(model, x):
    seconds = timed(lambda: gw.explain("next_concept", model, x, known={"c0": 1}), 15)[0]
    yield ["next_concept: 1 row", "", seconds, "", "", ""]


def curve(module, model, probe, rows, batches=2):
    counts = [30 * step // 9 for step in range(1, 10)]
    some = rows.take(slice(512 * batches))

    def run():
        return [
            torch.cat(
                [
                    published.intervene(module, probe, b.x, b.concepts, published.masks(512, 30, k))
                    for b in some.batches(512)
                ]
            )
            for k in counts
        ]

    slow, outputs = timed(run, 1, warm=False)
    slow *= len(rows) / len(some)
    ours = posing(model, probe)
    fast = timed(lambda: gw.explain("intervenability", ours, rows, counts=counts))[0]
    ends = kit.ranking(outputs[-1][:, 0], some.y)[0], last_auroc(ours, some)
    yield ["Curve: 10,000 rows", slow, fast, slow / fast, *(f"AUROC {e:.3f}" for e in ends)]


def last_auroc(model, rows):
    return gw.explain("intervenability", model, rows, counts=[30]).scores["auroc"][-1, 0]


def finetuning(module, probe, rows, test, epochs):
    tuned = copy.deepcopy(module)
    optimizer = torch.optim.Adam(tuned[1].parameters(), 1e-4)
    slow = timed(lambda: published.finetuning_epoch(tuned, probe, rows, optimizer), epochs, False)[
        0
    ]
    mask = torch.ones_like(test.concepts)
    theirs = kit.ranking(
        published.intervene(tuned, probe, test.x, test.concepts, mask)[:, 0], test.y
    )
    relaxed = {"distance": "euclidean"}
    for name, settings in (
        ("defaults", {}),
        ("Eq. 6.2", relaxed),
        ("all 100 epochs", {"patience": 100}),
    ):
        fast, model = timed(
            lambda s=settings: gw.edit(
                "intervenability_finetuning", module, rows, layer=LAYER, **s
            ),
            1,
            warm=False,
        )
        ends = (
            f"AUROC {theirs[0]:.3f} after {epochs} epochs",
            f"AUROC {last_auroc(model, test):.3f}",
        )
        yield [f"Fine-tuning: {name}", 100 * slow, fast, 100 * slow / fast, *ends]


def main(parts=("edits", "curve", "finetuning"), seed=0):
    training, annotated, test = splits("bottleneck", seed)
    module = black_box(training, seed)
    model = gw.edit("concept_probe", module, annotated, layer=LAYER)
    torch.manual_seed(seed)
    light = published.fit_probe(model.intervener(annotated.x).cut.features, annotated.concepts)
    rows = []
    if "edits" in parts:
        for size, count in ((512, 15), (512, 30), (512, 3), (1, 15)):
            rows += edits(module, model, light, test.take(slice(size)), count, "their")
        rows += edits(
            module, model, as_linear(model.reading.probe), test.take(slice(512)), 15, "our"
        )
        rows += suggestion(model, test.x[:1])
    if "curve" in parts:
        rows += curve(module, model, light, test)
    if "finetuning" in parts:
        rows += finetuning(module, light, annotated, test.take(slice(2048)), 2)
    table(HEADER, rows)
