"""Figure 6.3 of the thesis, with default settings."""

import numpy as np
import torch

import glasswork as gw
from glasswork import kit
from tests.benchmarks.interventions import published
from tests.benchmarks.interventions.black_box import LAYER, black_box, splits, thesis_bottleneck
from tests.benchmarks.timing import table

COUNTS = [0, 3, 9, 15, 21, 27, 30]
TUNED = "Fine-tuned for intervenability"


@torch.no_grad()
def thesis_curve(module, test, seed):
    body, head = module
    said = body(test.x).sigmoid()
    with kit.seeded(seed):
        shown = [said.lerp(test.concepts, published.masks(*said.shape, k)) for k in COUNTS]
    return np.array([float(kit.ranking(head(c)[:, 0], test.y)[0]) for c in shown])


def curve(model, test, seed):
    found = gw.explain("intervenability", model, test, counts=COUNTS, seed=seed)
    return found.to_frame().auroc.to_numpy()


def curves(scenario, seed):
    training, annotated, test = splits(scenario, seed)
    probed = gw.edit("concept_probe", black_box(training, seed), annotated, layer=LAYER, seed=seed)
    models = {
        "Untuned black box": probed,
        TUNED: gw.edit("intervenability_finetuning", probed, annotated, seed=seed),
        "Multitask": gw.edit("multitask_finetuning", probed, annotated, seed=seed),
        "Append": gw.edit("append_finetuning", probed, annotated, seed=seed),
        "CBM, 30,000 rows": gw.fit("concept_bottleneck", training, seed=seed),
        "CBM, 10,000 rows": gw.fit("concept_bottleneck", annotated, seed=seed),
    }
    found = {name: curve(model, test, seed) for name, model in models.items()}
    theirs = thesis_curve(thesis_bottleneck(training, seed), test, seed)
    return found | {"The thesis's CBM, 30,000 rows": theirs}


def main(scenario, seeds=range(5)):
    runs = [curves(scenario, seed) for seed in seeds]
    found = {name: np.array([run[name] for run in runs]) for name in runs[0]}
    rows = []
    for name, auroc in found.items():
        lead = (found[TUNED] - auroc).mean(1)
        summary = f"{lead.mean():+.4f} ± {lead.std(ddof=1) / len(lead) ** 0.5:.4f}"
        summary += f" ({(lead > 0).sum()} of {len(lead)})"
        rows.append([name, *(f"{v:.3f}" for v in auroc.mean(0)), summary * (name != TUNED)])
    table([scenario.capitalize(), *COUNTS, "Lead of fine-tuning"], rows)
    plain, untuned = found[TUNED][:, 0], found["Untuned black box"]
    print(f"Worst change of AUROC without interventions: {(plain - untuned[:, 0]).min():+.4f}")
    print(f"Least gain of the untuned black box: {(untuned[:, -1] - untuned[:, 0]).min():+.4f}\n")


def few(sizes=(300, 1000, 3000), seeds=range(5)):
    """Give the mean AUROC over the counts, with fewer annotated rows."""
    rows = []
    for scenario in ("bottleneck", "incomplete"):
        found = np.array([list(_with_few(scenario, sizes, seed)) for seed in seeds]).mean(0)
        rows += [[scenario, n, *(f"{v:.3f}" for v in a)] for n, a in zip(sizes, found, strict=True)]
    table(["Scenario", "Rows", "No intervention", "Untuned", "Fine-tuned", "Append"], rows)


def _with_few(scenario, sizes, seed):
    training, annotated, test = splits(scenario, seed)
    module = black_box(training, seed)
    for some in (annotated.take(slice(size)) for size in sizes):
        probed = gw.edit("concept_probe", module, some, layer=LAYER, seed=seed)
        methods = "intervenability_finetuning", "append_finetuning"
        models = probed, *(gw.edit(method, probed, some, seed=seed) for method in methods)
        found = [curve(model, test, seed) for model in models]
        yield found[0][0], *np.mean(found, 1)


def strategies(seed=0):
    """Compare the strategies and the two forms of fine-tuning, on 2,000 test rows."""
    training, annotated, test = splits("bottleneck", seed)
    probed = gw.edit("concept_probe", black_box(training, seed), annotated, layer=LAYER)
    tuned = gw.edit("intervenability_finetuning", probed, annotated)
    cases = [("beta = 1", tuned, name) for name in ("random", "uncertainty", "expected_change")]
    whole = gw.edit("intervenability_finetuning", probed, annotated, beta=0.5)
    rows, some = [], test.take(slice(2000))
    relaxed = gw.edit("intervenability_finetuning", probed, annotated, distance="euclidean")
    cases += [("beta = 0.5", whole, "random"), ("beta = 1, Eq. 6.2", relaxed, "random")]
    for name, model, strategy in cases:
        curve = gw.explain("intervenability", model, some, counts=COUNTS, strategy=strategy)
        rows.append([name, strategy, *(f"{v:.3f}" for v in curve.scores["auroc"][:, 0])])
    table(["Fine-tuning", "Strategy", *COUNTS], rows)
    for name, model in (("probe", probed), ("CBM", gw.fit("concept_bottleneck", training))):
        auroc = kit.ranking(model.output("concepts").predict(test.x).T, test.concepts.T)[0]
        print(f"Mean concept AUROC of the {name}: {auroc.mean():.3f}")
