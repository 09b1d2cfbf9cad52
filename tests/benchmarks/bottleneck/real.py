"""Real data: the Regensburg appendicitis table, and digits through a pretrained ResNet-18."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import ndimage
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit
from tests import pretrained
from tests.benchmarks.bottleneck.measure import SEEDS, auroc, curve, evaluate, summary
from tests.benchmarks.timing import clock, table

FINDINGS = [
    *("Appendix_on_US", "Free_Fluids", "Appendix_Wall_Layers", "Target_Sign"),
    *("Surrounding_Tissue_Reaction", "Pathological_Lymph_Nodes", "Bowel_Wall_Thickening"),
    *("Coprostasis", "Meteorism"),
]


def _folder():
    return Path(os.environ["GLASSWORK_DATA"])


def appendicitis_table(missing_as_absent):
    """Take history, examination and laboratory values, but no score, diameter or outcome."""
    frame = pd.read_csv(_folder() / "appendicitis_regensburg.csv.gz").dropna(subset="Diagnosis")
    bedside = frame.loc[:, "Migratory_Pain":"Ipsilateral_Rebound_Tenderness"]
    bedside = bedside.replace("constipation, diarrhea", None)  # One row has it.
    findings = frame[FINDINGS]
    concepts = (~findings.isin(["no", "intact"])).astype(float).where(findings.notna())
    return gw.Data(
        frame[["Age", "BMI", "Sex", "Height", "Weight"]].join(bedside),
        y=frame.Diagnosis,
        concepts=concepts.fillna(0) if missing_as_absent else concepts,
    )


def _logistic(train, test):
    encoder = kit.TableEncoder.fit(train.x, gw.Columns.of(pd.concat([train.x, test.x])))
    x, new = (encoder(encoder.columns.encode(part.x)).numpy() for part in (train, test))
    options = {"l1_ratios": [0], "scoring": "neg_log_loss", "use_legacy_attributes": False}
    model = LogisticRegressionCV(max_iter=500, **options).fit(x, train.y == "appendicitis")
    return auroc(torch.tensor(model.decision_function(new)), list(test.y == "appendicitis"))


def _show(runs, keys, header, counts):
    rows = [[name, *(summary(own, key) for key in keys)] for name, own in runs.items()]
    table(["Model", *header], rows)
    curves = [[name, *curve(own)] for name, own in runs.items()]
    shown = ", ".join(map(str, counts))
    table(["Model", f"AUROC with {shown} concepts corrected", "Smallest step, in s.e."], curves)


def appendicitis(seeds=SEEDS, **options):
    runs, plain, counts = defaultdict(list), [], (0, 2, 4, 6, 9)
    models = {
        "CBM, unrecorded findings absent": (True, {}),
        "CBM, unrecorded findings missing": (False, {}),
        "With `side=8`, unrecorded findings absent": (True, {"side": 8}),
    }
    for seed in seeds:
        for name, (absent, settings) in models.items():
            data = appendicitis_table(absent)
            train, test = data.hold_out(0.25, seed=seed, stratify=data.y)
            model = gw.fit("concept_bottleneck", train, seed=seed, **settings, **options)
            runs[name].append(evaluate(model, test, counts))
        plain.append(_logistic(train, test))
    keys = "auroc", "reported", "brier", "concepts", "leakage"
    _show(runs, keys, ["AUROC", "Its report's", "Brier", "Concept AUROC", "Leakage"], counts)
    print(f"Ridge logistic regression on the same columns: {summary(plain)}\n")


def strokes(images):
    """Compute from the pixels which straight strokes a digit has, its loops and its slant."""
    ink, found = images > 100, {}

    def fits(shape):
        return ndimage.binary_erosion(ink, np.array(shape, bool)[None])

    across, upright = fits(np.ones((1, 9))), fits(np.ones((9, 1)))
    for name, part in {"top": slice(10), "middle": slice(10, 18), "bottom": slice(18, 28)}.items():
        found[f"{name} bar"] = across[:, part].any((1, 2))
    for name, part in {"left": slice(12), "centre": slice(12, 16), "right": slice(16, 28)}.items():
        found[f"{name} upright"] = upright[:, :, part].any((1, 2))
    found["rising diagonal"] = fits(np.eye(8)[::-1]).any((1, 2))
    found["falling diagonal"] = fits(np.eye(7)).any((1, 2))
    holes = np.array([ndimage.binary_fill_holes(one) & ~one for one in ink])
    found["upper loop"], found["lower loop"] = (h.any((1, 2)) for h in np.split(holes, 2, 1))
    found["loops"] = np.minimum([ndimage.label(one)[1] for one in holes], 2)
    covariances = [np.cov(np.nonzero(one)) for one in ink]
    found["slant"] = [-c[0, 1] / c[0, 0] for c in covariances]
    return pd.DataFrame(found)


def enlarge(images):
    """Bring (N, 1, 28, 28) digits in [0, 1] to 64 pixels, three channels and ImageNet's scale."""
    return (F.interpolate(images, 64, mode="bilinear").expand(-1, 3, -1, -1) - 0.45) / 0.225


def digit_data():
    stored = np.load(_folder() / "mnist_5k.npz")
    images = torch.from_numpy(stored["X"]).float()[:, None] / 255
    return gw.Data(images, y=stored["y"], concepts=strokes(stored["X"]))


def _resnet():
    return {"backbone": gw.wrap(pretrained.resnet18(), preprocess=enlarge), "layer": "layer3"}


def digits():
    data, runs, counts = digit_data(), defaultdict(list), (0, 3, 6, 9, 12)
    resnet = _resnet()
    models = {
        "Frozen ResNet-18": resnet,
        "The same with `side=8`": {**resnet, "side": 8},
        "No backbone": {},
    }
    for seed in SEEDS:
        train, test = data.hold_out(0.2, seed=seed, stratify=data.y)
        for name, settings in models.items():
            started = clock()
            model = gw.fit("concept_bottleneck", train, seed=seed, **settings)
            runs[name].append({"seconds": clock() - started, **evaluate(model, test, counts)})
    keys = "auroc", "brier", "concepts", "leakage", "seconds"
    _show(runs, keys, ["AUROC", "Brier", "Concept AUROC", "Leakage", "Fit, s"], counts)


def ceiling():
    """Show how much the true concepts tell of the digit, and what the predicted ones add."""
    data, runs, counts = digit_data(), defaultdict(list), (0, 3, 6, 9, 12)
    resnet, others = _resnet(), defaultdict(list)
    for seed in SEEDS:
        train, test = data.hold_out(0.2, seed=seed, stratify=data.y)
        model = gw.fit("concept_bottleneck", train, seed=seed, training="independent", **resnet)
        runs['`training="independent"`'].append(evaluate(model, test, counts))
        coding = model.concepts
        true = [coding.spread(coding.encode(part.concepts)) for part in (train, test)]
        soft = [model.output("concepts").predict(part.x) for part in (train, test)]
        measured = torch.tensor([coding.kinds[k] == "continuous" for k in coding.owners])
        hard = [values.where(measured, values.round()) for values in soft]
        for name, (seen, new) in {"True": true, "Predicted": soft, "Rounded": hard}.items():
            forest = RandomForestClassifier(min_samples_leaf=10, random_state=seed)
            for learner in forest, LogisticRegression(max_iter=1000):
                found = learner.fit(seen, train.y).predict_proba(new)
                score = roc_auc_score(test.y, found, multi_class="ovr")
                others[name, type(learner).__name__].append(score)
    _show(runs, ("auroc", "brier", "concepts"), ["AUROC", "Brier", "Concept AUROC"], counts)
    table(["Concepts", "Learner", "AUROC"], [[*key, summary(own)] for key, own in others.items()])
