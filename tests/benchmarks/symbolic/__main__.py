"""Formulas and differential equations, on seeds that the search was not tuned on."""

import os
import statistics
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import sympy
import torch

import glasswork as gw
from tests.benchmarks.symbolic import functions, peers, systems
from tests.benchmarks.timing import main, table, timed

SEEDS = range(100, 110)


def mimic(problem, seed=SEEDS[0], method="symbolic_metamodel"):
    """Give the result, its seconds, and its 1 - R² on fresh points, from the SymPy formula."""

    def black_box(x):
        return torch.from_numpy(functions.evaluate(problem[0], x.numpy()))

    model, rows = gw.wrap(black_box, kind="values"), functions.sample(problem, 1000, seed)
    seconds, result = timed(lambda: gw.explain(method, model, rows), 1, warm=False)
    return result, seconds, unexplained(problem, lambda x: functions.evaluate(result.expression, x))


def unexplained(problem, predict):
    fresh = functions.sample(problem, 5000, 999)
    truth = functions.evaluate(problem[0], fresh)
    return float(np.square(predict(fresh) - truth).mean() / truth.var())


def formulas():
    for name in ("PAPER", "NEVER_TUNED_ON", "TUNED_ON"):
        rows = []
        for label, problem in getattr(functions, name).items():
            result, seconds, error = mimic(problem)
            rows.append([label, seconds, error, result.lengths[result.chosen], str(result.model)])
        table([name, "seconds", "1 - R²", "length", "formula"], rows)


def speed():
    rows, more = [], functions.TUNED_ON | functions.NEVER_TUNED_ON
    problems = functions.PAPER | {name: more[name] for name in ("Weibull survival", "charging")}
    for label, problem in problems.items():
        _, ours, error = mimic(problem)
        points = functions.sample(problem, 200, SEEDS[0])
        limit = 22 * ours  # Enough to show whether gplearn can match it in 20 times the time.
        search, generations, theirs = peers.genetic(
            points, functions.evaluate(problem[0], points), limit
        )
        theirs_error = unexplained(problem, search.predict)
        rows.append(
            [label, ours, error, theirs, generations, theirs_error, f"{theirs / ours:.0f}x"]
        )
    table(["", "seconds", "1 - R²", "gplearn, s", "generations", "its 1 - R²", "gain"], rows)


def pursuit():
    errors = []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        slopes = torch.from_numpy(rng.uniform(1, 10, 3))
        slopes /= slopes.norm()
        model = gw.wrap(lambda x, slopes=slopes: x @ slopes, kind="values")
        found = gw.explain("symbolic_pursuit", model, rng.random((100, 3)))
        errors.append(np.square(found.importance(rng.random((30, 3))).to_numpy() - slopes.numpy()))
    table(["linear black box", "squared error of importance"], [["mean", float(np.mean(errors))]])


def clinical():
    frame = pd.read_csv(Path(os.environ["GLASSWORK_DATA"], "flchain.csv.gz"))
    x = frame[["age", "sex", "sample.yr", "kappa", "lambda", "creatinine", "mgus"]]
    data = gw.Data(x, time=frame["futime"], event=frame["death"] == "dead")
    risk, rows = gw.fit("vadesc", data, clusters=2).output("risk"), []
    for method in ("symbolic_metamodel", "symbolic_pursuit"):
        seconds, result = timed(lambda m=method: gw.explain(m, risk, x), 1, warm=False)
        length = result.lengths[result.chosen]
        rows.append(
            [method, seconds, result.fidelity, length, result.at(12).fidelity, result.model]
        )
    table(["VaDeSC's risk", "seconds", "R²", "length", "R² within 12", "formula"], rows)


def recover(system, seeds, peer):
    right, seconds, theirs, their_seconds = 0, [], Counter(), []
    for seed in seeds:
        x, time = system.observe(0.1, seed)
        data = gw.Data(x, time=time)
        took, model = timed(lambda d=data: gw.fit("dcode", d, names=[*system.names]), 1, warm=False)
        right += (same := systems.same_form(model.expression, system.rates))
        seconds.append(took)
        if not same:
            print("Another form:", list(model.expression), flush=True)
        if peer:
            found, took = peers.weak_sindy(x, time, sympy.symbols([*system.names]))
            theirs.update({key: systems.same_form(f, system.rates) for key, f in found.items()})
            their_seconds.append(took)
    row = [f"{right} of {len(seeds)}", statistics.median(seconds)]
    return [*row, max(theirs.values()), statistics.median(their_seconds)] if peer else row, theirs


def odes():
    results = {name: recover(system, SEEDS, True) for name, system in systems.PAPER.items()}
    shared = sum((counts for _, counts in results.values()), Counter()).most_common(1)[0][0]
    header = ["10% noise", "right", "seconds", "PySINDy, best setting", "its seconds", f"{shared}"]
    table(header, [[name, *row, counts[shared]] for name, (row, counts) in results.items()])


def more_odes():
    rows = [[n, *recover(s, SEEDS[:3], False)[0]] for n, s in systems.NEVER_TUNED_ON.items()]
    table(["never tuned on, 10% noise", "right", "seconds"], rows)
    row = recover(systems.TUNED_ON["Toda spring"], SEEDS[:5], False)[0]
    table(["tuned on, 10% noise", "right", "seconds"], [["Toda spring", *row]])


def recover_field(field, noise, seeds):
    right, seconds = 0, []
    for seed in seeds:
        u, grid = field.observe(noise, seed)
        data, space = gw.Data(u, time=grid), {"x": grid}
        took, model = timed(lambda d=data, s=space: gw.fit("dcipher", d, space=s), 1, warm=False)
        same = systems.same_form(model.expression, [field.right])
        right += (same := same and model.equations[0].lhs.derivative_count == field.order)
        seconds.append(took)
        if not same:
            print("Another form:", model.equations, flush=True)
    return [noise, f"{right} of {len(seeds)}", statistics.median(seconds)]


def pdes():
    rows = [["heat", *recover_field(systems.HEAT, noise, SEEDS)] for noise in (0.05, 0.1, 0.2)]
    never = systems.FIELDS_NEVER_TUNED_ON.items()
    rows += [[name, *recover_field(field, 0.1, SEEDS[:3])] for name, field in never]
    table(["", "noise", "right", "seconds"], rows)


mimic(functions.PAPER["sin x"])  # Loads SciPy and SymPy before anything is timed.
main({part.__name__: part for part in (formulas, speed, pursuit, clinical, odes, more_odes, pdes)})
