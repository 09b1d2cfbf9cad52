"""The data sets, each split at random into training and test rows."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

import glasswork as gw
from glasswork_vadesc import metrics, simulate

SUPPORT_DROPPED = [
    *("death", "d.time"),
    *("hospdead", "sfdm2", "slos", "charges", "totcst", "totmcst", "avtisst", "dnr", "dnrday"),
    *("prg2m", "prg6m", "surv2m", "surv6m", "aps", "sps"),  # Other models' and doctors' prognoses.
]


def public(name):
    return Path(os.environ["GLASSWORK_DATA"], name)


def support():
    table = pd.read_csv(public("support2.csv.gz"))
    time, event = table["d.time"].to_numpy(float), table["death"].to_numpy() == 1
    return gw.Data(table.drop(columns=SUPPORT_DROPPED), time=time, event=event)


def flchain():
    table = pd.read_csv(public("flchain.csv.gz")).dropna(subset="creatinine")
    time, event = table["futime"].to_numpy(float), table["death"].to_numpy() == "dead"
    return gw.Data(table.drop(columns=["futime", "death", "chapter"]), time=time, event=event)


def surv_mnist(seed):
    with np.load(public("mnist_5k.npz")) as digits:
        return simulate.surv_mnist(digits["X"], digits["y"], seed=seed)


def split(data, training_rows, seed):
    """Give the training rows, the test rows, and the positions of the latter."""
    order = np.random.default_rng(seed).permutation(len(data))
    return data.take(order[:training_rows]), data.take(order[training_rows:]), order[training_rows:]


def bayes(made, rows):
    """Give the true model's accuracy with and without the time, and its C-index."""
    time, event = made.data.time[rows], made.data.event[rows]
    prior, scales, truth = made.prior[rows], made.scales[rows], made.clusters[rows]
    with np.errstate(divide="ignore", over="ignore"):
        posterior = np.log(prior) - time[:, None] / scales - event[:, None] * np.log(scales)
        grid = np.quantile(time[event], np.linspace(0.01, 0.99, 50))
        risk = (prior[:, None] * -np.expm1(-grid[:, None] / scales[:, None])).sum((1, 2))
    accuracies = (metrics.cluster_accuracy(found, truth) for found in (posterior, prior))
    return (*accuracies, metrics.concordance(risk, time, event))
