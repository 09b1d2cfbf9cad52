"""Cluster a cohort, attribute its risk, and reduce that risk to a formula.

The patients are simulated. Age, CRP and a low eGFR raise the hazard; height does not.

Usage: python docs/examples/cohort.py [REPORT.html]
"""

import sys

import numpy as np
import pandas as pd

import glasswork as gw

rng, n = np.random.default_rng(0), 2000
kind = rng.integers(2, size=n)
patients = pd.DataFrame(
    {
        "age": rng.normal(np.array([52, 70])[kind], 6).round(),
        "crp": rng.gamma(np.array([2, 6])[kind], 3).round(1),
        "egfr": rng.normal(np.array([92, 58])[kind], 10).round(),
        "height": rng.normal(170, 9, n).round(),
    }
)
hazard = np.exp(0.04 * patients.age + 0.04 * patients.crp - 0.02 * patients.egfr)
death, end = 8000 * rng.exponential(size=n) / hazard, rng.uniform(0, 3650, n)
train, test = gw.Data(patients, time=np.minimum(death, end), event=death <= end).hold_out(0.3)

results = (
    gw.Pipeline()
    .fit("Model", "vadesc", clusters=2)
    .explain("Subgroups", "prototypes", model="Model")
    .explain("What drives the risk", "kernel_shap", model="Model", output="risk")
    .explain("The risk as a formula", "symbolic_metamodel", model="Model", output="risk", length=15)
    .run(fit=train, explain=test)
)
results.report(sys.argv[1] if len(sys.argv) > 1 else "cohort.html", title="A cohort's risk")

# The formula is a Model too, so the same method shows whether it leans on the same columns.
formula = results["The risk as a formula"]
of_formula = gw.explain("kernel_shap", formula.model, test, baseline=train.x.mean())
sizes = pd.DataFrame(
    {
        "network": results["What drives the risk"].to_frame().abs().mean(),
        "formula": of_formula.to_frame().abs().mean(),
    }
)
print(formula, sizes, sep="\n")
