"""Dynamask, INVASE and the self-explaining network on their papers' tasks."""

import functools

import attrs
import numpy as np
import torch
from torch import nn

import glasswork as gw
from glasswork import kit
from glasswork_masks import Mask
from tests.benchmarks.masks import published, tasks
from tests.benchmarks.timing import main, table, timed

SEED = 100  # Defaults were chosen on lower seeds.
PUBLISHED_AUROC = (0.690, 0.877, 0.902, 0.787, 0.784, 0.877)
SCORES = ["AUP", "AUR", "Information", "Entropy", "Area"]


def once(function, *arguments, **options):
    return timed(functools.partial(function, *arguments, **options), 1, warm=False)


def scores(masks, salient):
    result = Mask(values=masks.clamp(0, 1))
    bits = (float(score(salient).mean()) for score in (result.information, result.entropy))
    return [*tasks.precision_and_recall(masks, salient), *bits, float(masks.mean())]


def extrapolated(procedure, module, x, recipe, **options):
    """Give the seconds of all steps, from the difference between runs of 2 and of 12."""
    short, long = (
        timed(
            functools.partial(procedure, module, x, attrs.evolve(recipe, steps=n), **options),
            1,
            n == 2,
        )[0]
        for n in (2, 12)
    )
    return (long - short) / 10 * recipe.steps


def speed(module, x, recipe, **wrapping):
    """Time one series."""
    from tests.benchmarks.masks import peer

    model = gw.wrap(module, **wrapping)
    ours, searched = (
        timed(functools.partial(gw.explain, "dynamask", model, x, **settings), 5)[0]
        for settings in ({}, {"area": recipe.areas})
    )
    others = {
        "Published, a call for each area": extrapolated(
            published.dynamask, module, x, recipe, stacked=False
        ),
        "Published, areas stacked": extrapolated(published.dynamask, module, x, recipe),
        "time-interpret, the published areas and steps": extrapolated(
            peer.dynamask, module, x, recipe
        ),
        "Glasswork, the published areas": searched,
        "Glasswork": ours,
    }
    table(
        ["One series", "Seconds", "Against Glasswork"],
        [(k, v, v / ours) for k, v in others.items()],
    )


def rare():
    """Ten series of each rare task."""
    from tests.benchmarks.masks import peer

    told = attrs.evolve(published.RARE, areas=(0.05,), steps=100)
    methods = {
        "Published": lambda f, x, a: published.dynamask(
            f, x, published.RARE, published.local_blur(a)
        ),
        "time-interpret, told the area": lambda f, x, _: peer.dynamask(f, x, told),
        "Glasswork": lambda f, x, _: gw.explain("dynamask", gw.wrap(f, kind="values"), x).values,
        "Glasswork, minimal=True": lambda f, x, _: (
            gw.explain("dynamask", gw.wrap(f, kind="values"), x, minimal=True).values
        ),
    }
    rows = []
    for kind in ("feature", "time"):
        cases = [tasks.rare(kind, SEED + i) for i in range(10)]
        salient = torch.cat([a for _, a in cases])
        for name, method in methods.items():
            seconds, masks = zip(
                *(once(method, tasks.Squares(a), x, a) for x, a in cases), strict=True
            )
            rows.append([kind, name, *scores(torch.cat(masks), salient), float(np.median(seconds))])
        more = [tasks.rare(kind, 10 * SEED + i) for i in range(300)]
        masks = torch.cat([methods["Glasswork"](tasks.Squares(a), x, a) for x, a in more])
        salient = torch.cat([a for _, a in more])
        rows.append([kind, "Glasswork, 300 more series", *scores(masks, salient), ""])
    table(["Rare", "Method", *SCORES, "Seconds"], rows)
    x, salient = tasks.rare("feature", SEED)
    speed(tasks.Squares(salient), x, published.RARE, kind="values")


def nearly():
    """Models that are nearly sparse, on four series each."""

    def told(f, x, area):
        """Fit one of the 50 published areas: on the rare tasks, 0.7 of the true one is chosen."""
        recipe = attrs.evolve(published.RARE, areas=(0.7 * area,), rate=1 / 50)
        return published.dynamask(f, x, recipe)

    def ours(f, x, area=None):
        return gw.explain("dynamask", gw.wrap(f, kind="values"), x, area=area).values

    def error(f, x, mask):
        kept, none = (f(published.dense_blur(x, m[None], 2)[0]) - f(x) for m in (mask, 0 * mask))
        return float(kept.square().sum() / none.square().sum())

    rows = []
    for name, make in tasks.NEARLY_SPARSE.items():
        cases, row = [make(SEED + i) for i in range(4)], [name]
        for method in (told, lambda f, x, _: ours(f, x), ours):
            masks = [method(f, x, float(salient.float().mean())) for f, x, salient in cases]
            found = tasks.precision_and_recall(torch.cat(masks), torch.cat([c[2] for c in cases]))
            left = np.mean([error(f, x, m) for (f, x, _), m in zip(cases, masks, strict=True)])
            row.append(" / ".join(f"{figure:.2f}" for figure in (*found, left)))
        rows.append(row)
    table(["AUP / AUR / error", "Published", "Glasswork", "Glasswork, told the area"], rows)


def state():
    """Four series for every method, as the published procedure is slow, and 200 for ours."""
    from tests.benchmarks.masks import peer

    module, (x, _, salient) = tasks.trained(SEED), tasks.state(4, SEED + 1)
    told = attrs.evolve(published.STATE, areas=(1 / 3,), steps=100)
    blur = published.local_blur(torch.ones_like(salient))
    methods = {
        "Published": lambda: published.dynamask(module, x, published.STATE, blur),
        "time-interpret, told the area": lambda: peer.dynamask(module, x, told),
        "Glasswork": lambda: gw.explain("dynamask", module, x).values,
    }
    found = {name: once(method) for name, method in methods.items()}
    rows = [[name, 4, *scores(masks, salient), time / 4] for name, (time, masks) in found.items()]
    many, _, salient = tasks.state(200, SEED + 2)
    seconds, result = once(gw.explain, "dynamask", module, many)
    rows.append(["Glasswork", 200, *scores(result.values, salient), seconds / 200])
    table(["State", "Series", *SCORES, "Seconds a series"], rows)
    speed(module, x[:1], published.STATE)


def sizes():
    """Time a convolutional classifier of 12 leads on longer and on more series."""
    with kit.seeded(SEED):
        layers = nn.Conv1d(12, 16, 9, 4), nn.ReLU(), nn.Conv1d(16, 16, 9, 4), nn.ReLU()
        module = nn.Sequential(*layers, nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(16, 5))
        inputs = [torch.randn(n, 12, steps) for n, steps in ((1, 500), (1, 50_000), (100, 500))]
    explain = functools.partial(gw.explain, "dynamask", module)
    rows = [[len(x), x.shape[2], timed(functools.partial(explain, x), 1)[0]] for x in inputs]
    table(["Series", "Steps", "Seconds"], rows)


def _invase(number, seed, width=11):
    """Fit on 10,000 rows, and test on 100,000 others."""
    x, y, _, _ = tasks.syn(number, 10_000, seed, width)
    seconds, model = once(gw.fit, "invase", gw.Data(x, y=y), device="cpu")
    x, y, odds, relevant = tasks.syn(number, 100_000, seed + 50, width)
    aurocs = (float(kit.ranking(scores, y)[0]) for scores in (odds, model.predict(x)))
    return *aurocs, *tasks.discovery(gw.explain("invase", model, x).selected, relevant), seconds


def invase():
    """Syn1 to Syn6, over three seeds."""
    rows = []
    for number, wanted in enumerate(PUBLISHED_AUROC, 1):
        runs = np.array([_invase(number, SEED + i) for i in range(3)])
        best, auroc, *others = runs.mean(0)
        rows.append([number, wanted, best, auroc, runs[:, 1].min(), *others])
    table(["Syn", "Published", "Bayes", "AUROC", "Lowest", "TPR", "FDR", "Seconds"], rows)
    x, y, _, _ = tasks.syn(4, 10_000, SEED)
    print(f"Published procedure: {100 * timed(lambda: published.invase(x, y, 100), 1)[0]:.0f} s\n")


def wide():
    """The same with 100 features, for one seed."""
    rows = [[number, *_invase(number, SEED, 100)] for number in range(1, 7)]
    table(["Syn", "Bayes", "AUROC", "TPR", "FDR", "Seconds"], rows)


def others():
    """INVASE on the true function as a fixed model, and the self-explaining network."""
    rows = []
    for number in range(1, 7):
        (corpus, y, _, _), (x, labels, _, relevant) = (
            tasks.syn(number, count, SEED + i) for i, count in ((0, 10_000), (50, 100_000))
        )
        result = gw.explain("invase", functools.partial(tasks.log_odds, number), x, corpus=corpus)
        seconds, model = once(gw.fit, "senn", gw.Data(corpus, y=y), device="cpu")
        fixed = (
            *tasks.discovery(result.selected, relevant),
            float(result.diagnostics["error"].mean()),
        )
        auroc = float(kit.ranking(model.predict(x), labels)[0])
        rows.append([number, *fixed, auroc, model.report.diagnostics["gradient_gap"], seconds])
    table(["Syn", "TPR", "FDR", "Error", "SENN's AUROC", "Gradient gap", "Seconds"], rows)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # Subnormal numbers would slow the dense blur of the baselines.
    main({part.__name__: part for part in (rare, nearly, state, sizes, invase, wide, others)})
