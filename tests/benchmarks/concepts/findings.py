"""Whether the scores are right, and whether the tests keep their level."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn.linear_model import SGDClassifier

import glasswork as gw
from tests.benchmarks.concepts import digits
from tests.benchmarks.timing import table
from tests.plugins.concepts.cases import shapes_of

SEEDS = (0, 1, 2)


def shares():
    """Correlate the scores with the share of each digit that has each concept."""
    truth, rows = shapes_of(np.arange(10)).T.to_numpy().ravel(), []
    for name, layer in digits.LAYERS.items():
        found = []
        for seed in SEEDS:
            net, (x, y), (test, labels) = digits.study(seed)
            settings = {"examples": gw.Data(x, concepts=shapes_of(y)), "target": labels}
            results = [
                gw.explain(method, net, test, layer=layer, seed=seed, pool=pool, **settings)
                for method, pool in (("car", True), ("car", False), ("tcav", False))
            ]
            found.append([np.corrcoef(r.scores.ravel().numpy(), truth)[0, 1] for r in results])
        rows.append([name, *(f"{r.mean():.3f} ({r.min():.3f})" for r in np.transpose(found))])
    table(["Layer", "TCAR (lowest)", "With pool=False", "TCAV, pool=False"], rows)


def _published_test(hidden, gradients, rng, runs=20, size=50):
    """Give the p-value of a t-test between a random "concept" and other random sets."""

    def score(present):
        x = hidden[np.r_[present, rng.choice(len(hidden), size)]]
        fit = SGDClassifier(alpha=0.01, random_state=0).fit(x, np.arange(2 * size) < size)
        return (gradients @ fit.coef_[0] > 0).mean()

    concept = rng.choice(len(hidden), size)
    null = [score(rng.choice(len(hidden), size)) for _ in range(runs)]
    return stats.ttest_ind([score(concept) for _ in range(runs)], null).pvalue


def level():
    """Test concepts that are coin tosses, in a dense layer of the digit classifier."""
    net, (x, _), (test, labels) = digits.study(0)
    rng, layer, rows = np.random.default_rng(0), digits.LAYERS["first dense"], []
    row, subject = np.arange(200), np.arange(200) // 10
    alike = x[subject] + 0.1 * torch.tensor(rng.normal(size=(200, 1, 28, 28))).float()
    cases = {
        "A toss for each of 100 rows": (x[:100], row[:100], 0.5, None),
        "Rare: 5% of 200 rows": (x[:200], row, 0.05, None),
        "A toss for each of 20 subjects with 10 like rows": (alike, subject, 0.5, subject),
        "Rare rows of those subjects": (alike, row, 0.1, subject),
        "A toss for each subject, without `subject=`": (alike, subject, 0.5, None),
    }
    for name, (inputs, owner, share, given) in cases.items():
        rows.append([name])
        for method in ("tcav", "car"):
            plain, anything = [], []
            for seed in range(200):
                tosses = rng.random((owner.max() + 1, 5)) < share
                examples = gw.Data(inputs, concepts=tosses[owner], subject=given)
                settings = {"examples": examples, "layer": layer, "permutations": 99, "seed": seed}
                result = gw.explain(method, net, test[:40], **settings)
                plain.append(result.p_values.ravel())
                anything.append(result.significant.any())
            rates = torch.cat(plain) <= 0.05, torch.stack(anything)
            rows[-1] += [f"{rate.double().mean():.1%}" for rate in rates]
    table(["Concepts", "TCAV, each test", "Any in a run", "CAR, each test", "Any in a run"], rows)

    body, head = net[: int(layer) + 1], net[int(layer) + 1 :]
    hidden, fours = body(x).detach().numpy(), body(test[labels == 4]).detach().requires_grad_()
    gradients = torch.autograd.grad(head(fours)[:, 4].sum(), fours)[0].numpy()
    found = np.array([_published_test(hidden, gradients, rng) for _ in range(200)])
    print(f"The published t-test: {np.mean(found <= 0.05):.1%} of 200 random concepts.\n")


def learners():
    """Run the example's learners over five seeds."""
    compare = runpy.run_path(str(Path(__file__).parents[3] / "docs/examples/learners.py"))[
        "compare"
    ]
    rows = []
    for scale in (1.0, 0.02):
        runs = [
            compare(seed, predictive_scale=scale, confounding="prognostic") for seed in range(5)
        ]
        mean = pd.concat(runs).groupby(level=0, sort=False).mean()
        shown = mean.loc[["S", "T", "DR"], ["pehe", "predictive_mass", "prognostic_mass"]]
        rows += [[scale, *line] for line in shown.itertuples()]
    table(["Predictive scale", "Learner", "PEHE", "Predictive mass", "Prognostic mass"], rows)
