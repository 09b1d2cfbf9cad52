"""Counterfactuals beside DiCE, and beside the true optimum where that can be had."""

import contextlib
import io
import itertools
import random
import warnings

import numpy as np
import pandas as pd
import torch

import glasswork as gw
from tests.benchmarks.cases import problems
from tests.benchmarks.timing import table, timed

SEED = 1
ROWS = 200
DICE_ROWS = {"random": 40, "genetic": 10, "gradient": 2}


class ForDice(torch.nn.Module):
    """The same network, on a frame as scikit-learn takes it or on DiCE's own encoding."""

    def __init__(self, model, train):
        super().__init__()
        self.net, self.columns = model.module, model.columns
        self.codes = {k: {v: i for i, v in enumerate(vs)} for k, vs in self.columns.levels.items()}
        self.numbers = [name for name in train if name not in self.codes]
        self.train = train

    def matrix(self, frame):
        cells = [
            [self.codes[name][v] for v in frame[name].tolist()]
            if name in self.codes
            else frame[name]
            for name in self.columns.names
        ]
        return torch.tensor(np.array(cells, float).T).float()

    @torch.no_grad()
    def predict_proba(self, frame):
        return self.net(self.matrix(frame)).softmax(1).numpy()

    def predict(self, frame):
        return self.predict_proba(frame).argmax(1)

    def adopt(self, encoded):
        """Learn the affine map from DiCE's one-hot and min-max columns to the network's."""
        encoder, names = self.net[0], self.columns.names
        pairs = zip(
            encoder.expand.owners.tolist(), encoder.expand.levels.long().tolist(), strict=True
        )
        ours = [
            names[c] if v < 0 else f"{names[c]}_{self.columns.levels[names[c]][v]}"
            for c, v in pairs
        ]
        self.pick = torch.tensor([[float(a == b) for a in ours] for b in encoded])
        low = torch.tensor([float(self.train[n].min()) if n in self.numbers else 0 for n in ours])
        high = torch.tensor([float(self.train[n].max()) if n in self.numbers else 1 for n in ours])
        self.pick *= (high - low) / encoder.scale
        self.shift = (low - encoder.mean) / encoder.scale

    def forward(self, x):
        return self.net[1](x @ self.pick + self.shift).softmax(-1)[..., 1:]


def dice(method, model, train, labels, fixed, count):
    """Set DiCE up, which is not timed. Gives a function from rows to (n, count, columns)."""
    import dice_ml

    net = ForDice(model, train)
    train = train.astype(dict.fromkeys(net.codes, object))
    data = dice_ml.Data(
        dataframe=train.assign(outcome=labels),
        continuous_features=net.numbers,
        outcome_name="outcome",
    )
    if method == "gradient":
        net.adopt(
            [*net.numbers, *pd.get_dummies(train[list(net.codes)])] if net.codes else net.numbers
        )
        wrapped = dice_ml.Model(net, backend="PYT", func="ohe-min-max")
    else:
        wrapped = dice_ml.Model(net, backend="sklearn")
    explainer = dice_ml.Dice(data, wrapped, method=method)
    free = [name for name in train if name not in fixed]

    def one(row):
        own = net.matrix(row).repeat(count, 1)
        try:
            found = explainer.generate_counterfactuals(
                row, count, features_to_vary=free, posthoc_sparsity_algorithm="binary"
            ).cf_examples_list[0]
        except dice_ml.explainer_interfaces.explainer_base.UserConfigValidationException:
            return own  # It found none.
        frame = (
            found.final_cfs_df if found.final_cfs_df_sparse is None else found.final_cfs_df_sparse
        )
        own[: len(frame)] = net.matrix(frame)[:count]
        return own

    def run(rows):
        random.seed(SEED), np.random.seed(SEED), torch.manual_seed(SEED)  # noqa: NPY002
        rows = rows.astype(dict.fromkeys(net.codes, object))
        silent = (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        )
        with silent[0], silent[1], warnings.catch_warnings(action="ignore"):
            return torch.stack([one(rows.iloc[[i]]) for i in range(len(rows))])

    return run


def judge(model, train, rows, fixed, values):
    """Give (n, count) validity, distances in DiCE's and in Gower's measure, and changed cells."""
    x, seen = model.prepare(rows)[:, None], model.prepare(train)
    nominal = torch.tensor([name in model.columns.levels for name in model.columns.names])
    held = torch.tensor([name in fixed for name in model.columns.names])
    apart = (values - x).abs()
    apart = apart * (apart > 1e-5 * x.abs())
    flipped = (
        model.predict(values.flatten(0, 1)).argmax(1).view(len(x), -1)
        != model.predict(rows).argmax(1)[:, None]
    )
    deviation = (seen - seen.median(0).values).abs().median(0).values
    scales = deviation.where(deviation > 0, 1), seen.amax(0) - seen.amin(0)
    distances = [apart.sign().where(nominal, apart / scale).sum(2) for scale in scales]
    return flipped & ~(apart * held).any(2), *distances, apart.sign().sum(2)


def beside_dice(methods=("random",), counts=(1, 4), names=tuple(problems.FIXED)):
    lines = []
    for name, count in itertools.product(names, counts):
        model, train, labels, test = problems.table(name, SEED)
        fixed, test = problems.FIXED[name], test[:ROWS]

        def ours(rows, model=model, train=train, fixed=fixed, count=count):
            return gw.explain(
                "counterfactual", model, rows, reference=train, fixed=fixed, count=count
            )

        seconds, result = timed(lambda: ours(test), 1)  # noqa: B023
        alone = timed(lambda: ours(test[:1]), 3, warm=False)[0]  # noqa: B023
        own = judge(model, train, test, fixed, result.values)
        for method in methods:
            run, rows = dice(method, model, train, labels, fixed, count), test[: DICE_ROWS[method]]
            their_seconds, values = timed(lambda: run(rows), 1, warm=False)  # noqa: B023
            theirs = judge(model, train, rows, fixed, values)
            both = own[0][: len(rows)] & theirs[0]
            pairs = (
                [
                    f"{a[: len(rows)][both].quantile(0.5):.3g} / {b[both].quantile(0.5):.3g}; "
                    f"{a[: len(rows)][both].mean():.3g} / {b[both].mean():.3g}"
                    for a, b in zip(own[1:], theirs[1:], strict=True)
                ]
                if both.any()
                else ["none"] * 3
            )
            each, their_each = seconds / len(test), their_seconds / len(rows)
            valid = f"{own[0].float().mean():.1%} / {theirs[0].float().mean():.1%}"
            times = f"{1000 * each:.2g} / {1000 * their_each:.0f}", f"{their_each / each:.0f}x"
            lines.append([name, count, method, valid, *pairs, *times, f"{their_each / alone:.1f}x"])
    header = ["Table", "Count", "DiCE", "Valid", "DiCE's distance", "Gower's", "Changes"]
    table([*header, "ms a row", "Gain", "Gain for one row"], lines)


def other_dice():
    beside_dice(("genetic", "gradient"), (1,), ("adult",))


def optimum():
    """Compare with every allowed point, under constraints that leave many rows no answer."""
    lines = []
    for name, free in [
        ("adult", ["education-num", "hours-per-week", "occupation"]),
        ("compas", ["c_charge_degree", "priors_count", "juv_misd_count", "juv_other_count"]),
    ]:
        model, train, _, test = problems.table(name, SEED)
        fixed, test = [column for column in train if column not in free], test[:ROWS]
        result = gw.explain("counterfactual", model, test, reference=train, fixed=fixed, sparsity=0)
        seen, at = model.prepare(train), [list(train).index(column) for column in free]
        seen, nominal = seen[:, at], torch.tensor([c in model.columns.levels for c in free])
        grid = torch.cartesian_prod(*(torch.arange(c.min(), c.max() + 1) for c in seen.T))
        deviations = (seen - seen.median(0).values).abs()
        scale = deviations.median(0).values
        scale, best = scale.where(scale > 0, seen.std(0, correction=0).clamp(min=1)), []
        for row in model.prepare(test):
            points = row.repeat(len(grid), 1)
            points[:, at] = grid
            flips = model.predict(points).argmax(1) != model.predict(row[None]).argmax(1)
            apart = (grid - row[at]).abs()
            best.append(
                apart.sign().where(nominal, apart / scale).sum(1).where(flips, torch.inf).min()
            )
        best = torch.stack(best)
        exists, ratios = best.isfinite(), (result.distance / best)[result.valid]
        lines.append(
            [
                name,
                len(grid),
                int(exists.sum()),
                int(result.valid.sum()),
                int((ratios < 1.001).sum()),
                float(ratios.mean()),
            ]
        )
    table(["Table", "Points", "Rows with an answer", "Found", "Optimal", "Mean ratio"], lines)


def images():
    """Time the gradient solver on digits and on a pretrained ResNet-18."""
    from tests import pretrained

    net, train, test = problems.digits(SEED)
    cases = {
        "100 digits": (net, test.x[:100], {"reference": train}),
        "ResNet-18, one photograph": (pretrained.resnet18(), pretrained.photograph(), {}),
    }
    lines = []
    for name, (model, x, settings) in cases.items():
        seconds, result = timed(
            lambda: gw.explain("counterfactual", model, x, **settings), 1, False
        )  # noqa: B023
        share = float(result.diagnostics["changes"].float().mean() / result.inputs[0].numel())
        lines.append([name, f"{result.valid.float().mean():.0%}", f"{share:.2%}", seconds])
    table(["Input", "Valid", "Numbers changed", "Seconds"], lines)
