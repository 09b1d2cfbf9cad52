"""Accuracy, false edges, speed and memory of `gvar` and `granger`. Name parts to run only those."""

import os
from pathlib import Path

import numpy as np
from scipy import signal, stats
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import glasswork as gw
from glasswork_gvar import linear_var, lorenz96, lotka_volterra, score, var_test
from tests.benchmarks.gvar import published
from tests.benchmarks.timing import main, peak_megabytes, table, timed

SEEDS = range(10, 15)  # The defaults were settled on other seeds.
SCORES = ("auroc", "balanced_accuracy", "false_positive_rate", "positive_signs", "negative_signs")


def default(series):
    return gw.explain("granger", gw.fit("gvar", series, device="cpu"), series)


def pcmci(series, lags):
    """Give PCMCI's strengths, edges and signs, by partial correlation at a 5% discovery rate."""
    from tigramite.data_processing import DataFrame
    from tigramite.independence_tests.parcorr import ParCorr
    from tigramite.pcmci import PCMCI

    found = PCMCI(DataFrame(np.array(series)), ParCorr()).run_pcmci(tau_min=1, tau_max=lags)
    values, p_values = found["val_matrix"][..., 1:], found["p_matrix"][..., 1:]
    q_values = stats.false_discovery_control(p_values, axis=None).reshape(p_values.shape)
    best = np.take_along_axis(values, np.abs(values).argmax(2)[..., None], 2)[..., 0]
    return np.abs(best), np.sign(best) * (q_values.min(2) <= 0.05)


def scores_of(strength, signs, adjacency, true_signs):
    pairs = ~np.eye(len(strength), dtype=bool)
    true, found, wanted = adjacency[pairs], signs[pairs], true_signs[pairs]
    signed = [
        balanced_accuracy_score(wanted == sign, found == sign) if wanted.any() else np.nan
        for sign in (1, -1)
    ]
    ranking = roc_auc_score(true, strength[pairs])
    return ranking, balanced_accuracy_score(true, found != 0), (found[~true] != 0).mean(), *signed


def compare(title, cases, lags):
    """Score each method on (series, adjacency, signs) cases. PCMCI is told the lags to use."""

    def ours(series):
        found = default(series)
        return found.strength, found.signs

    def algorithm_1(series):
        model = gw.fit("gvar", series, device="cpu")
        found = gw.explain("granger", model, series, threshold="forward_backward")
        return found.strength, found.signs

    def linear(series):
        found = var_test(series)
        return -found.q_values, found.signs

    methods = {"default": ours, "VAR F-test": linear, "PCMCI": lambda series: pcmci(series, lags)}
    if title == "Lorenz 96, F=10":
        methods["forward_backward"] = algorithm_1
    rows = []
    for name, method in methods.items():
        runs = [timed(lambda c=case, m=method: m(c[0]), 1, case is cases[0]) for case in cases]
        found = [scores_of(*run[1], *case[1:]) for run, case in zip(runs, cases, strict=True)]
        means = [f"{mean:.3f}" for mean in np.mean(found, 0)]
        rows.append([name, *means, float(np.mean([run[0] for run in runs]))])
    table([title, *SCORES, "seconds"], rows)


def simulated(make):
    return [(truth.series, truth.adjacency, truth.signs) for truth in map(make, SEEDS)]


def lorenz():
    for forcing in (10, 40):
        cases = simulated(lambda seed, f=forcing: lorenz96(forcing=f, seed=seed))
        compare(f"Lorenz 96, F={forcing}", cases, 1)


def lotka():
    compare("Lotka-Volterra", simulated(lambda seed: lotka_volterra(seed=seed)), 1)
    # At this size, the defaults were settled on seeds up to 15.
    small = simulated(lambda seed: lotka_volterra(4, 1000, seed=100 + seed))
    compare("Lotka-Volterra, 8 variables", small, 1)


def var():
    compare("Linear VAR(3)", simulated(lambda seed: linear_var(20, lags=3, seed=seed)), 3)


def netsim():
    with np.load(Path(os.environ["GLASSWORK_DATA"], "netsim_sim3.npz")) as data:
        truth = data["adjacency"].T > 0
        compare("NetSim", [(x, truth, np.zeros(truth.shape)) for x in data["X"]], 2)


def independent():
    rows = []
    for name, memory in {"white": 0, "AR(1), 0.9": 0.9, "random walks": 1}.items():
        rates = []
        for seed in SEEDS:
            noise = np.random.default_rng(seed).normal(size=(500, 20))
            series = signal.lfilter([1], [1, -memory], noise, axis=0)
            found = default(series).signs, var_test(series).signs, pcmci(series, 1)[1]
            rates.append([(signs[~np.eye(20, dtype=bool)] != 0).mean() for signs in found])
        rows.append([name, *(f"{rate:.2%}" for rate in np.mean(rates, 0))])
    table(["Pairs with an edge", "default", "VAR F-test", "PCMCI"], rows)


def speed():
    """Run the published fit in full once. Its backward fit is the same work, so counts double."""
    truth = lorenz96(seed=SEEDS[0])
    series, pairs = truth.series, ~np.eye(20, dtype=bool)
    published.fit(series, epochs=1)
    theirs, strength = timed(lambda: published.fit(series), 1, warm=False)
    ranking = roc_auc_score(truth.adjacency[pairs], strength[pairs])
    rows = [["published, one fit", theirs, "", f"{ranking:.3f}"]]
    for lags in (1, 5):
        fixed = {"lags": lags, "sparsity": 1.0, "smoothness": 0.0, "device": "cpu"}
        seconds, model = timed(lambda fixed=fixed: gw.fit("gvar", series, **fixed), 5)
        ranking = score(gw.explain("granger", model, series), truth)["auroc"]
        rows.append(
            [f"one fit, lags={lags}", seconds, f"{theirs / seconds:.0f}x", f"{ranking:.3f}"]
        )
    seconds, found = timed(lambda: default(series))
    ranking = score(found, truth)["auroc"]
    rows.append(["default search and graph", seconds, f"{2 * theirs / seconds:.0f}x", ranking])
    table(["Lorenz 96, F=10", "seconds", "speed-up", "auroc"], rows)


def scale():
    truth = lorenz96(200, 2000, seed=SEEDS[0])
    seconds, found = timed(lambda: default(truth.series), 1, warm=False)
    peak = peak_megabytes() / 1024
    scores = score(found, truth)
    header = ["200 x 2,000", "seconds", "peak GB of the process", *SCORES[:2]]
    table(header, [["default", seconds, peak, *(f"{scores[name]:.3f}" for name in SCORES[:2])]])


PARTS = {part.__name__: part for part in (scale, lorenz, lotka, var, netsim, independent, speed)}

main(PARTS)
