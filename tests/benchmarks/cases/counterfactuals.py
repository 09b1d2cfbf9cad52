"""Counterfactuals beside DiCE, and beside the true optimum where that can be had."""

import contextlib
import functools
import io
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
DICE_ROWS = {"random": 40, "genetic": 30, "gradient": 8}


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


def scales(seen):
    """Give three choices of scale for the columns: Glasswork's, the range, and MAD or else 1."""
    deviations = (seen - seen.median(0).values).abs().median(0).values
    fallbacks = seen.std(0, correction=0).clamp(min=1), torch.ones_like(deviations)
    own, plain = (deviations.where(deviations > 0, other) for other in fallbacks)
    return own, seen.amax(0) - seen.amin(0), plain


def judge(model, train, rows, fixed, values):
    """Give (n, count) validity, the distance on each scale, and the number of changes."""
    x, names = model.prepare(rows)[:, None], model.columns.names
    nominal = torch.tensor([name in model.columns.levels for name in names])
    apart = (values - x).abs()
    apart = apart * (apart > 1e-5 * x.abs())
    classes = model.predict(values.flatten(0, 1)).argmax(1).view(len(x), -1)
    valid = classes != model.predict(rows).argmax(1)[:, None]
    valid &= ~apart[..., [name in fixed for name in names]].any(2)
    distances = [
        apart.sign().where(nominal, apart / s).sum(2) for s in scales(model.prepare(train))
    ]
    return valid, *distances, apart.sign().sum(2)


def compare(name, count, method):
    model, train, labels, test = problems.table(name, SEED)
    fixed, test, rows = problems.FIXED[name], test[:ROWS], test[: DICE_ROWS[method]]

    def ours(x, **more):
        return gw.explain(
            "counterfactual", model, x, reference=train, fixed=fixed, count=count, **more
        ).values

    seconds, values = timed(lambda: ours(test), 1)
    alone = timed(lambda: ours(test[:1]), 3, warm=False)[0]
    run = dice(method, model, train, labels, fixed, count)
    their_seconds, their_values = timed(lambda: run(rows), 1, warm=False)
    own, theirs = (
        judge(model, train, test, fixed, values),
        judge(model, train, rows, fixed, their_values),
    )
    plain = zip(train, scales(model.prepare(train))[2].tolist(), strict=True)
    plain = {column: scale for column, scale in plain if column not in model.columns.levels}
    matched = judge(model, train, rows, fixed, ours(rows, scales=plain))
    both = own[0][: len(rows)] & theirs[0] & matched[0]
    cells = [
        f"{a[: len(rows)][both].mean():.3g} / {b[both].mean():.3g}"
        for a, b in zip(own[1:], theirs[1:], strict=True)
    ]
    cells[2] += f" ({matched[3][both].mean():.3g})"
    each, their_each = seconds / len(test), their_seconds / len(rows)
    valid = f"{own[0].float().mean():.1%} / {theirs[0].float().mean():.1%}"
    times = f"{1000 * each:.2g} / {1000 * their_each:.0f}", f"{their_each / each:.0f}x"
    return [name, count, method, valid, *cells, *times, f"{their_each / alone:.1f}x"]


def beside_dice():
    cases = [(name, count, "random") for name in problems.FIXED for count in (1, 4)]
    cases += [("adult", 1, "genetic"), ("adult", 1, "gradient")]
    header = ["Table", "Count", "DiCE", "Valid", "Distance", "By range", "MAD or 1", "Changes"]
    table([*header, "ms a row", "Gain", "One row"], (compare(*case) for case in cases))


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
        axes = [torch.arange(column.min(), column.max() + 1) for column in seen.T]
        scale, best = scales(seen)[0], []
        for row in model.prepare(test):
            own = zip(axes, row[at, None], strict=True)  # A value out of range may stay.
            grid = torch.cartesian_prod(*(torch.cat(pair).unique() for pair in own))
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
        run = functools.partial(gw.explain, "counterfactual", model, x, **settings)
        seconds, result = timed(run, 1, warm=False)
        share = float(result.diagnostics["changes"].float().mean() / result.inputs[0].numel())
        lines.append([name, f"{result.valid.float().mean():.0%}", f"{share:.2%}", seconds])
    table(["Input", "Valid", "Numbers changed", "Seconds"], lines)
