"""python -m tests.benchmarks.fairness [adult bank compas further unaware speed audit images texts]

Splits 0 to 39 are reported. The defaults were chosen on splits from 100. Trained classifiers are
kept under GLASSWORK_CACHE, or in the temporary folder.
"""  # noqa: D415

import collections
import functools
import itertools

import numpy as np
import torch

import glasswork as gw
from glasswork_fairness import rates, threshold
from tests.benchmarks.fairness import baselines, shortcuts, tables
from tests.benchmarks.timing import main, table, timed

SEEDS = range(10)
FLOORS = {"adult": (0.52, 0.62), "bank": (0.80, 0.70), "compas": (0.55, 0.61)}  # The thesis's.


def ours(method, **settings):
    def decide(module, validation, test, metric, seed):
        fair = gw.edit(method, module, validation, metric=metric, seed=seed, **settings)
        return fair.output("decision").predict(test.x).numpy()

    return decide


def compare(name, without=(), peers=True, seeds=SEEDS):
    methods = {
        "original": baselines.standard,
        "pruning": ours("bias_pruning"),
        "fine-tuning": ours("bias_finetuning"),
        "ThresholdOptimizer": baselines.threshold_optimizer,
    }
    if peers:
        methods["random perturbation"] = baselines.random_perturbation
        methods["published pruning"] = ours("bias_pruning", rule="published", floor=FLOORS[name][0])
    found = collections.defaultdict(list)
    for seed in seeds:
        module, validation, test = tables.case(name, seed, without)
        for metric in ("spd", "eod"):
            for label, decide in methods.items():
                decisions = decide(module, validation, test, metric, seed)
                found[metric, label].append(baselines.measure(decisions, test, metric))
    lines = []
    for key, values in found.items():
        accuracy, gap, error = np.array(values).T
        spread = abs(gap).std(ddof=1) / len(gap) ** 0.5
        figures = accuracy.mean(), gap.mean(), abs(gap).mean(), error.mean(), spread
        lines.append([*key, *(f"{figure:.4f}" for figure in figures)])
    print(name, "without", ", ".join(without) or "nothing")
    table(["metric", "method", "accuracy", "gap", "abs gap", "test error", "error of mean"], lines)


def unaware():
    compare("adult", ("sex",), peers=False)
    compare("bank", ("age", "duration"), peers=False)
    compare("compas", ("race",), peers=False)


def further():
    """Repeat the comparison on thirty more splits, since ten leave the means uncertain."""
    for name in FLOORS:
        compare(name, peers=False, seeds=range(10, 40))


def _race(name, method, seed):
    """Give our seconds, the published procedure's, its threshold search's, and the sweep's."""
    module, validation, _ = tables.case(name, seed)
    scores = baselines.probabilities(module, validation.x)
    cells = 2 * validation.protected + validation.y.numpy()
    sweep = functools.partial(threshold.sweep, scores, cells, baselines.THRESHOLDS, 2)
    quick = timed(lambda: rates.accuracy_of(sweep()), 20)[0]
    gw.edit(method, module, validation, steps=1)  # First uses import much.
    torch.optim.Adam(module.parameters())
    seconds = timed(lambda: gw.edit(method, module, validation), warm=False)[0]
    peer = baselines.Published(module, validation, FLOORS[name][method == "bias_finetuning"])
    peer.searching, peer.checks = 0, 0
    tune = functools.partial(peer.finetune, 4, 1 if name == "compas" else 3)
    run, scale = (peer.prune, 1) if method == "bias_pruning" else (tune, 50)
    total = timed(run, 1, warm=False)[0]
    return seconds, scale * total, scale * peer.searching, scale * peer.checks * quick


def speed():
    """Time both repairs against the published procedure, which fine-tunes for 4 epochs of 200."""
    lines = []
    for name, method in itertools.product(FLOORS, ("bias_pruning", "bias_finetuning")):
        races = [_race(name, method, seed) for seed in range(3)]
        seconds, total, searching, sweeping = np.mean(races, 0).tolist()
        swept = total - searching + sweeping
        ratios = total / seconds, searching / total, total / swept, swept / seconds
        lines.append([name, method, seconds, total, *ratios])
    header = ["data", "method", "ours, s", "published, s", "speed-up"]
    table([*header, "share of threshold search", "from the sweep", "from the rest"], lines)


def audit():
    """Time rates with 1,000 bootstrap draws against fairlearn's, which is run on 20."""
    from fairlearn import metrics

    module, _, test = tables.case("adult", 0)
    functions = [metrics.selection_rate, metrics.true_positive_rate, metrics.false_positive_rate]

    def theirs():
        return metrics.MetricFrame(
            metrics={function.__name__: function for function in functions},
            y_true=test.y.numpy(),
            y_pred=(baselines.probabilities(module, test.x) > 0.5).astype(int),
            sensitive_features=test.protected,
            n_boot=20,
            ci_quantiles=[0.025, 0.975],
        )

    seconds, result = timed(lambda: gw.explain("fairness", module, test, samples=1000))
    peer, frame = timed(theirs, 1)
    difference = float(abs(frame.by_group.to_numpy() - result.rates).max())
    table(["ours, s", "fairlearn, s", "largest difference"], [[seconds, 50 * peer, difference]])


def shortcut(build, seeds=(1, 2, 3)):
    lines = []
    for seed in seeds:
        model, validation, test = build(seed)
        for method in ("original", "bias_pruning", "bias_finetuning"):
            edit = functools.partial(gw.edit, method, model, validation, metric="eod", seed=seed)
            seconds, fair = (0.0, model) if method == "original" else timed(edit, 1, warm=False)
            found = gw.explain("fairness", fair, test, metric="eod")
            held, verdict = (
                (fair.report.after.gap, fair.report.verdict) if fair.report else ("", "")
            )
            lines.append([seed, method, found.accuracy.value, found.gap, held, verdict, seconds])
    table(["seed", "method", "accuracy", "EOD", "held-out EOD", "verdict", "seconds"], lines)


PARTS = {
    **{name: functools.partial(compare, name) for name in FLOORS},
    "further": further,
    "unaware": unaware,
    "speed": speed,
    "audit": audit,
    "images": functools.partial(shortcut, shortcuts.images),
    "texts": functools.partial(shortcut, shortcuts.texts),
}

if __name__ == "__main__":
    main(PARTS)
