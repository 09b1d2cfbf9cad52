"""Test scores and intervention curves, and their summary over seeds."""

import numpy as np
import torch

from glasswork import kit

SEEDS = range(5)
_DRAWS = 20


def auroc(logits, y):
    return float(kit.ranking(logits.flatten(), torch.as_tensor(y).float())[0])


def evaluate(model, test, counts):
    """Score a model, and its AUROC with each of `counts` concepts corrected, at random by row."""
    intervene, concepts = model.intervener(test.x), model.concepts
    codes, y = concepts.encode(test.concepts), model.label.encode(test.y)
    generator = torch.Generator().manual_seed(0)

    def score(count):
        ranks = torch.rand(codes.shape, generator=generator).argsort(1)
        given = concepts.spread(codes.masked_fill(ranks >= count, torch.nan))
        return kit.score(model.label, model.spec.probabilities(intervene(given)), y)

    each = kit.concept_scores(concepts, intervene.concepts, codes).values()
    probabilities = model.spec.probabilities(intervene({}))
    return {
        **score(0),
        "concepts": np.nanmean([scores["auroc"] for scores in each]),
        "excess": float(probabilities[:, -1].mean() - y.nanmean()),
        "reported": model.report.target_scores["auroc"],
        "leakage": model.report.diagnostics.get("leakage_auroc", np.nan),
        "curve": [np.mean([score(n)["auroc"] for _ in range(_DRAWS)]) for n in counts],
    }


def summary(runs, key=None):
    """Give the mean and its standard error."""
    values = np.array([run if key is None else run[key] for run in runs], float)
    if np.isnan(values).all():
        return ""
    return f"{values.mean():.3f} ± {values.std(ddof=1) / len(values) ** 0.5:.3f}"


def curve(runs):
    """Give the mean curve, and its smallest step in standard errors of that step."""
    curves = np.array([run["curve"] for run in runs])
    steps = np.diff(curves)
    errors = steps.std(0, ddof=1) / len(runs) ** 0.5
    return " ".join(f"{v:.3f}" for v in curves.mean(0)), f"{(steps.mean(0) / errors).min():+.1f}"
