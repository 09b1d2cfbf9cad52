"""VaDeSC with default settings, beside its peers. Run with the names of parts, or none for all."""

import contextlib
import functools
import tempfile
import warnings

import numpy as np

import glasswork as gw
from glasswork_vadesc import metrics, outcomes, simulate
from tests.benchmarks.timing import main, peak_megabytes, table, timed
from tests.benchmarks.vadesc import cohorts, published

SEEDS = range(5)  # The defaults were tuned on seeds from 100 up.


def once(function, *args, **settings):
    return timed(functools.partial(function, *args, **settings), repeats=1, warm=False)


def mean(rows):
    return [f"{value:.4f}" for value in np.mean(rows, 0)]


def warm_up():
    gw.fit("vadesc", simulate.synthetic(500, 20).data, clusters=2, epochs=1)


def rivals(train, test, penalties):
    """Give each peer's C-index and seconds."""
    from tests.benchmarks.vadesc import peers

    fits = {f"Cox {p}": functools.partial(peers.cox, penalty=p) for p in penalties}
    found = {}
    # pycox keeps its best weights in the working folder.
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        for name, fit in {**fits, "forest": peers.forest, "DeepSurv": peers.deepsurv}.items():
            seconds, risk = once(fit, train, test)
            found[name] = metrics.concordance(risk, test.time, test.event), seconds
    return found


def clustering(make, training_rows, clusters, variants=("vadesc",), contested=SEEDS):
    results = {}
    for seed in SEEDS:
        made = make(seed)
        train, test, rows = cohorts.split(made.data, training_rows, seed)
        found = {"Bayes rule": (*cohorts.bayes(made, rows), np.nan)}
        for variant in variants:
            seconds, model = once(gw.fit, "vadesc", train, clusters=clusters, variant=variant)
            guesses = model.posterior(test), model.output("clusters").predict(test)
            accuracies = [metrics.cluster_accuracy(g, made.clusters[rows]) for g in guesses]
            found[variant] = (*accuracies, model.evaluate(test)["concordance"], seconds)
        if seed in contested:
            theirs = rivals(train, test, [0.01])
            found |= {name: (np.nan, np.nan, *figures) for name, figures in theirs.items()}
        for name, figures in found.items():
            results.setdefault(name, []).append(figures)
        print(
            f"Seed {seed}:",
            np.round(found["vadesc"], 3),
            np.round(found["Bayes rule"][:3], 3),
            flush=True,
        )
    header = ["", "accuracy", "without time", "C-index", "seconds"]
    table(header, [[name, *mean(rows)] for name, rows in results.items()])


def synthetic():
    """The peers are slow here, and run on the first replicate only."""
    clustering(lambda seed: simulate.synthetic(seed=seed), 42_000, 3, contested=SEEDS[:1])


def mnist():
    clustering(cohorts.surv_mnist, 4000, 5, ("vadesc", "vade", "vae_weibull"))


def prediction(data, training_rows, clusters):
    from tests.benchmarks.vadesc import peers

    results, scores = {}, []
    for seed in SEEDS:
        train, test, _ = cohorts.split(data, training_rows, seed)
        # A level that a small cohort lacks cannot be predicted for, so it counts as missing.
        known = {
            c: test.x[c].where(test.x[c].isin(train.x[c])) for c in gw.Columns.of(data.x).levels
        }
        test = test.replace(x=test.x.assign(**known))
        seconds, model = once(gw.fit, "vadesc", train, clusters=clusters)
        scores.append(model.evaluate(test))
        found = {"vadesc": (scores[-1]["concordance"], seconds)}
        for name, figures in (found | rivals(train, test, peers.PENALTIES)).items():
            results.setdefault(name, []).append(figures)
    ours = np.array(results["vadesc"])[:, 0]
    leads = {name: ours - np.array(rows)[:, 0] for name, rows in results.items()}
    print(
        f"{training_rows} training rows:",
        dict(zip(scores[0], mean([[*s.values()] for s in scores]), strict=True)),
    )
    table(
        ["", "C-index", "seconds", "our mean lead", "our least lead"],
        [
            [n, *mean(r), f"{leads[n].mean():+.4f}", f"{leads[n].min():+.4f}"]
            for n, r in results.items()
        ],
    )


def support():
    prediction(cohorts.support(), 7284, 4)


def flchain():
    prediction(cohorts.flchain(), 4566, 2)


def small():
    for load, clusters in ((cohorts.support, 4), (cohorts.flchain, 2)):
        print(load.__name__)
        for rows in (400, 2000):
            prediction(load(), rows, clusters)


def speed():
    """Run this part alone for its peak memory, which includes torch and the data."""
    train = cohorts.split(simulate.synthetic(seed=0).data, 42_000, 0)[0]
    seconds, _ = once(gw.fit, "vadesc", train, clusters=3)
    peak = peak_megabytes() / 1024
    theirs = timed(published.stepper(train), repeats=40)[0] * published.STEPS
    header = ["seconds", "peak GB", "published hours, from 40 steps", "times sooner"]
    table(header, [[seconds, peak, theirs / 3600, theirs / seconds]])


def choice():
    rows = []
    for seed in SEEDS:
        report = gw.fit("vadesc", simulate.synthetic(6000, seed=seed).data).report
        rows.append([seed, report.clusters, report.diagnostics["stability"]])
    table(["seed", "clusters chosen, of 3", "stability"], rows)


def checks():
    """Compare the metrics with other libraries' on SUPPORT, whose times are heavily tied."""
    import lifelines
    from lifelines.statistics import multivariate_logrank_test
    from lifelines.utils import concordance_index
    from sksurv.metrics import integrated_brier_score
    from sksurv.util import Surv

    train, test, _ = cohorts.split(cohorts.support(), 2000, 0)
    model, time, event = gw.fit("vadesc", train, clusters=4), test.time, test.event
    risk, grid = model.predict(test).numpy().round(2), np.linspace(5, 1500, 50)
    curves, outcome = model.survival(test, grid).numpy(), Surv.from_arrays(event, time)
    groups = model.output("clusters").predict(test).argmax(1).numpy()
    pairs = {
        "C-index, lifelines": (
            lambda: metrics.concordance(risk, time, event),
            lambda: concordance_index(time, -risk, event),
        ),
        "log-rank, lifelines": (
            lambda: outcomes.log_rank(time, event, groups)[0],
            lambda: multivariate_logrank_test(time, groups, event).test_statistic,
        ),
        "Kaplan-Meier, lifelines": (
            lambda: outcomes.kaplan_meier(time, event, grid),
            lambda: lifelines.KaplanMeierFitter().fit(time, event).predict(grid).to_numpy(),
        ),
        "integrated Brier, scikit-survival": (
            lambda: metrics.integrated_brier(curves, grid, time, event),
            lambda: integrated_brier_score(outcome, outcome, curves, grid),
        ),
    }
    rows = []
    for name, pair in pairs.items():
        (ours, found), (theirs, expected) = map(timed, pair)
        rows.append([name, float(np.max(abs(found - expected))), 1000 * ours, 1000 * theirs])
    table(["", "largest difference", "our ms", "their ms"], rows)


PARTS = {p.__name__: p for p in (speed, synthetic, mnist, support, flchain, small, choice, checks)}

if __name__ == "__main__":
    warm_up()
    main(PARTS)
