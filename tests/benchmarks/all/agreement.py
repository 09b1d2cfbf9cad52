"""How far a method's result on a device may lie from its result on the CPU."""

import numpy as np
import pandas as pd
import torch

import glasswork as gw
from glasswork import kit

ROUNDING = 0.01  # Covers the TensorFloat-32 that CUDA uses for convolutions.
# Rounding can tip a discrete choice in these: a step taken back, a member kept, an edge confirmed.
SEARCHED = 0.1
# A device draws its own dropout and noise, and training magnifies rounding. Each of these bounds is
# above what another seed changes on the CPU, for the jobs at their larger size.
FITTED, TUNED = 0.2, 0.5
BY_VERB = {"explain": ROUNDING, "fit": FITTED, "edit": TUNED}
BY_NAME = {
    **dict.fromkeys(("dynamask", "counterfactual", "simplex", "mmd_critic", "granger"), SEARCHED),
    **dict.fromkeys(("symbolic_metamodel", "symbolic_pursuit", "concept_probe"), FITTED),
    "invase": TUNED,
}
# The tables of these list only what was found, or list it by size.
ARRAYS = {"simplex": "weights", "granger": "strength", "concept_effects": "values"}


def bound(method):
    return BY_NAME.get(method.name, BY_VERB[method.verb])


def predictions(name, model, job):
    """Give what a model says of the job's rows, about its mean."""
    x = job.data.x
    if name in ("dcode", "dcipher"):  # They read their own variables and derivatives.
        x = np.random.default_rng(0).random((100, len(model.columns.names)))
    found = [model.fitted(job.data) if name == "gvar" else model.predict(x)]
    if isinstance(model, kit.ConceptModel):
        found.append(model.output("concepts").predict(x))
    return [part - part.mean(0) for part in map(_array, found)]


def numbers(name, result, job):
    """Give the arrays of a result, each of which is judged on its own scale."""
    if isinstance(model := getattr(result, "model", result), gw.Model):
        return predictions(name, model, job)
    if name == "invase":  # Among equally good features it picks by chance: judge what it achieves.
        return [_array(result.diagnostics[key]).mean(keepdims=True) for key in ("area", "error")]
    if isinstance(result, kit.Attribution) or name in ARRAYS:
        return [_array(getattr(result, ARRAYS.get(name, "values")))]
    return [_array(column) for _, column in result.to_frame().select_dtypes("floating").items()]


def _array(values):
    if isinstance(values, pd.Series | pd.DataFrame):
        return values.to_numpy(float, na_value=np.nan)
    return torch.as_tensor(values).cpu().double().numpy()


def difference(expected, found):
    """Give the largest root-mean-square difference, as a share of the expected root mean square."""
    if not expected or [part.shape for part in expected] != [part.shape for part in found]:
        return np.inf
    shares = []
    for ours, theirs in zip(expected, found, strict=True):
        finite = np.isfinite(ours) & np.isfinite(theirs)
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return np.inf
        error, size = map(np.linalg.norm, (ours[finite] - theirs[finite], ours[finite]))
        shares.append(float(error / (size or 1)))
    return max(shares)
