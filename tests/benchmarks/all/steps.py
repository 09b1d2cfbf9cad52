"""The operators that a step of each training loop launches, and how often it waits for the device.

Both are counted on the pretend accelerator: python -m tests.benchmarks.all.steps [fit ...].
It fails if a step waits.
"""

import statistics
import sys
from collections import defaultdict
from unittest import mock

import numpy as np
import torch

import glasswork as gw
from glasswork import kit
from glasswork_gvar import linear_var
from glasswork_vadesc import em
from tests import second_device
from tests.benchmarks import timing
from tests.plugins.bottleneck.cases import cohort
from tests.plugins.masks.cases import series
from tests.plugins.vadesc.cohorts import clinic
from tests.second_device import COUNTS, DEVICE


def views(ragged, **settings):
    """Fit on rows of three views, which can be told apart if `specialise` is to apply."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 3, 6)) + 5 * np.arange(3)[:, None]
    labels = {"y": x[:, 0, 0] > 0, "concepts": x[:, 0, 1:3] > 0}
    x[::5, 2:] += np.nan if ragged else 0
    return "concept_bottleneck", gw.Data({"views": x}, **labels), {"hidden": 8, **settings}


FITS = {
    "gvar": lambda: ("gvar", linear_var(4, 120).series, {"steps": 30, "lags": 2, "sparsity": 1}),
    "vadesc": lambda: ("vadesc", clinic(300)[0], {"clusters": 2, "batch_size": 100}),
    "invase": lambda: ("invase", cohort(80), {}),
    "senn": lambda: ("senn", cohort(80), {}),
    "bottleneck": lambda: ("concept_bottleneck", cohort(150), {"side": 2}),
    "ragged": lambda: views(True, specialise=False, fusion="attention"),
    "specialised": lambda: views(False),
    "ragged_specialised": lambda: views(True),
}


def stepwise(name):
    """Yield each loop of a fit, with the counts of its steps but the first, which shuffles."""
    method, data, settings = FITS[name]()
    loops, train = defaultdict(list), kit.train

    def watched(module, loss, batches, **options):
        def counted():
            before = None
            for batch in batches():
                yield batch
                if before is not None:
                    loops[loss.__qualname__.split(".<")[0]].append(COUNTS - before)
                before = COUNTS.copy()

        return train(module, loss, counted, **options)

    epochs = {} if method == "gvar" else {"epochs": 1}
    with mock.patch.object(kit, "train", watched):
        gw.fit(method, data, device=DEVICE, **settings, **epochs)
    return loops.items()


def further(name, run, few=1, many=4):
    """Give what each further step adds to `run(steps)`."""
    spent = []
    for steps in (few, few, many):
        before = COUNTS.copy()
        run(steps)
        spent.append(COUNTS - before)
    return [(name, [{key: (spent[2][key] - spent[1][key]) / (many - few) for key in COUNTS}])]


def mixtures():
    z, outcome = torch.randn(60, 3, device=DEVICE), torch.randn(60, device=DEVICE)
    points, noise = em.Points.of(z, z[:, 0], outcome, 40), torch.eye(3, device=DEVICE).double()
    shares = em.seeds(z, 2, 3)
    return further("em.fit", lambda steps: em.fit(points, shares, noise, steps))


def masks():
    model, x = gw.wrap(torch.nn.Linear(3, 1), kind="values").to(DEVICE), series(2)
    return further("Search", lambda steps: gw.explain("dynamask", model, x, area=0.2, steps=steps))


def lines(names):
    for name in names:
        with second_device.switched_on():
            loops = OTHERS[name]() if name in OTHERS else stepwise(name)
        for loop, steps in loops:
            means = (statistics.fmean(s[key] for s in steps) for key in ("launches", "waits"))
            yield [name, loop, *means]


OTHERS = {"em": mixtures, "dynamask": masks}

if __name__ == "__main__":
    found = list(lines(sys.argv[1:] or [*FITS, *OTHERS]))
    timing.table(["Fit", "Loop", "Launches a step", "Waits a step"], found)
    if waiting := [loop for _, loop, _, waits in found if waits]:
        sys.exit(f"These wait in each step: {', '.join(waiting)}.")
