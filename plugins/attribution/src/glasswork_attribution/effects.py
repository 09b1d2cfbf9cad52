"""Does a treatment-effect model rest on the covariates that really change the effect?

The simulation and scores follow Crabbé, Curth, Bica and van der Schaar (2022).
"""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import attrs
import numpy as np
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Share", "Study", "evaluate", "share", "simulate"]

Confounding = Literal["predictive", "prognostic", "irrelevant"]

_SHAPES: dict[str, Callable[[Tensor], Tensor]] = {
    "abs": torch.abs,
    "gaussian": lambda u: (-u.square() / 2).exp(),
    "cauchy": lambda u: 1 / (1 + u.square()),
    "cos": torch.cos,
    "arctan": torch.atan,
    "tanh": torch.tanh,
    "sin": torch.sin,
    "log": lambda u: u.square().log1p(),
    "root": lambda u: (1 + u.square()).sqrt(),
    "cosh": torch.cosh,
}


class _Outcomes(nn.Module):
    """Maps covariates to the expected outcomes under control and under treatment."""

    def __init__(self, index: nn.Linear, shapes: list[str], mix: float, scale: float) -> None:
        super().__init__()
        self.index, self.shapes, self.mix, self.scale = index, shapes, mix, scale
        self.standard: tuple[float, float] | None = None

    def parts(self, x: Tensor) -> Tensor:
        """Give (N, 3): the prognostic component, the control arm's and the treated arm's."""
        linear = self.index(x)
        bent = [_SHAPES[name](u) for name, u in zip(self.shapes, linear.T, strict=True)]
        return linear.lerp(torch.stack(bent, 1), self.mix) if self.mix else linear  # type: ignore[no-any-return]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        parts = self.parts(x)
        outcomes = parts[:, :1] + self.scale * parts[:, 1:]
        if self.standard is not None:
            outcomes = (2 * (outcomes - self.standard[0]) / self.standard[1]).sigmoid()
        return outcomes.unbind(1)


@attrs.frozen(eq=False, repr=False)
class Study:
    """Simulated treatments and outcomes, with the truth behind them.

    Attributes:
        x: The covariates, as given.
        treated: (N,) whether each row was treated.
        y: (N,) the observed outcomes.
        propensity: (N,) the true probabilities of treatment.
        predictive: The positions of the covariates that change the effect.
        prognostic: The positions of those that move the outcome alike in both arms.
        effect: The true conditional effect, as a Model.
    """

    x: Any
    treated: Tensor
    y: Tensor
    propensity: Tensor
    predictive: tuple[int, ...]
    prognostic: tuple[int, ...]
    effect: gw.Model

    def hold_out(self, fraction: float = 0.2, *, seed: int = 0) -> tuple["Study", "Study"]:
        """Split into training and test rows, which share the truth."""
        data = gw.Data(self.x, ids=np.arange(len(self.y)))
        train, test = (
            attrs.evolve(
                self,
                x=part.x,
                treated=self.treated[part.ids],
                y=self.y[part.ids],
                propensity=self.propensity[part.ids],
            )
            for part in data.hold_out(fraction, seed=seed)
        )
        return train, test


def simulate(
    covariates: Any,
    *,
    size: int | None = None,
    predictive_scale: float = 1.0,
    nonlinearity: float = 0.0,
    confounding: Confounding | None = None,
    confounding_scale: float = 1.0,
    noise: float = 0.1,
    binary: bool = False,
    seed: int = 0,
) -> Study:
    """Draw treatments and outcomes for given covariates.

    Args:
        covariates: A data frame, array or tensor of numbers, (N, d). The outcomes depend on each
            column scaled to [0, 1].
        size: The covariates in each of the three sets: prognostic, and predictive in either arm.
            By default a fifth of those that vary.
        predictive_scale: The strength of the effect against the prognostic component.
        nonlinearity: From 0, for linear components, to 1.
        confounding: What the probability of treatment follows. By default it is a half.
        confounding_scale: The log odds of treatment for one standard deviation of that.
        noise: The deviation of a continuous outcome's noise.
        binary: Draw outcomes of 0 or 1. The effect is then a difference of risks.
        seed: Seeds every draw.
    """
    if confounding not in (None, *get_args(Confounding)):
        raise gw.SettingsError(gw.unknown("confounding", confounding, get_args(Confounding)))
    _check("nonlinearity", nonlinearity, 1)
    _check("predictive_scale", predictive_scale)
    _check("confounding_scale", confounding_scale)
    _check("noise", noise)
    x, columns = _matrix(covariates)
    rng, (low, high) = np.random.default_rng(seed), x.aminmax(dim=0)
    order = rng.permutation(np.flatnonzero((high > low).numpy()))
    size = max(len(order) // 5, 1) if size is None else size
    most = (len(order) - (confounding == "irrelevant")) // 3
    if not isinstance(size, numbers.Integral) or not 1 <= size <= most:
        raise gw.SettingsError(
            f"size={size!r} does not fit: the {len(order)} covariates that vary allow three sets "
            f"of at most {most}."
        )
    sets = order[: 3 * size].reshape(3, size)
    index = nn.utils.skip_init(nn.Linear, x.shape[1], 3, dtype=x.dtype, device="cpu")
    weight = index.requires_grad_(False).weight.zero_()
    for row, members in zip(weight, sets, strict=True):
        row[members] = x.new_tensor(rng.uniform(-1, 1, size)) / (high - low)[members]
    index.bias.copy_(-weight @ low)
    outcomes = _Outcomes(index, rng.choice([*_SHAPES], 3).tolist(), nonlinearity, predictive_scale)

    parts, propensity = outcomes.parts(x), x.new_full((len(x),), 0.5)
    if confounding is not None:
        drivers = {"predictive": parts[:, 2] - parts[:, 1], "prognostic": parts[:, 0]}
        driver = drivers.get(confounding, x[:, order[-1]])
        propensity = (confounding_scale * (driver - driver.mean()) / driver.std()).sigmoid()
    treated = x.new_tensor(rng.random(len(x))) < propensity

    def expected() -> Tensor:
        control, treatment = outcomes(x)
        return torch.where(treated, treatment, control)

    if binary:
        outcomes.standard = float(expected().mean()), float(expected().std())
        y = x.new_tensor(rng.random(len(x))) < expected()
    else:
        y = expected() + noise * x.new_tensor(rng.standard_normal(len(x)))
    arms = gw.wrap(outcomes, outputs=["control", "treated"]).replace(columns=columns)
    return Study(
        covariates,
        treated,
        y.float(),
        propensity.float(),
        tuple(sorted(sets[1:].ravel().tolist())),
        tuple(sorted(sets[0].tolist())),
        arms.output("treated") - arms.output("control"),
    )


def _check(name: str, value: Any, most: float = math.inf) -> None:
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or not 0 <= value <= most:  # type: ignore[operator]
        raise gw.SettingsError(f"{name} must be a number from 0 to {most}, not {value!r}.")


def _matrix(covariates: Any) -> tuple[Tensor, gw.Columns | None]:
    """Give the covariates in double precision, with a frame's columns."""
    columns = kit.TableEncoder.columns_of(covariates)
    if columns.levels:
        raise gw.DataError(
            f"These covariates are not numbers: {gw.listing(columns.levels)}. Use pd.get_dummies."
        )
    reader = gw.Model(nn.Identity(), columns=columns)
    x = reader.prepare(gw.Data(covariates).x).detach().cpu().double()
    if gaps := [n for n, fine in zip(columns.names, x.isfinite().all(0), strict=True) if not fine]:
        raise gw.DataError(f"These covariates have missing or infinite values: {gw.listing(gaps)}.")
    return x, columns if hasattr(covariates, "columns") else None


class Share(NamedTuple):
    """How much of an attribution falls on a set of features, as means over the rows.

    Attributes:
        mass: The set's share of a row's absolute scores.
        top: Its share of the row's largest scores, as many as the set has members.
    """

    mass: float
    top: float


def share(attribution: kit.Attribution, features: Sequence[int | str]) -> Share:
    """Score an attribution of a table against some of its columns, by name or position.

    Tied scores divide their place equally, so a row of zeros scores what chance does.
    """
    sizes = getattr(attribution, "values", None)
    if not isinstance(sizes, Tensor) or sizes.ndim != 2:
        raise gw.DataError("share needs an attribution of a table, for one target.")
    sizes, names = sizes.abs().double(), attribution.columns.names if attribution.columns else ()
    known: dict[Any, int] = {
        key: i for keys in (range(sizes.shape[1]), names) for i, key in enumerate(keys)
    }
    for feature in list(features) or ["(an empty set)"]:
        if feature not in known:
            raise gw.SettingsError(gw.unknown("feature", feature, names or known))
    members = sorted({known[feature] for feature in features})
    sizes = sizes.where(sizes.any(1, keepdim=True), 1)
    last = sizes.topk(len(members)).values[:, -1:]
    above, tied = (sizes > last).double(), (sizes == last).double()
    places = above + tied * (len(members) - above.sum(1, True)) / tied.sum(1, True)
    mass = sizes[:, members].sum(1) / sizes.sum(1)
    return Share(float(mass.mean()), float(places[:, members].mean()))


def evaluate(
    models: Mapping[str, Any] | gw.Model,
    study: Study,
    explainer: str | gw.Explainer = "integrated_gradients",
    **settings: Any,
) -> "pd.DataFrame":
    """Score estimates of the effect on a study's rows, beside the true effect and chance.

    Args:
        models: Models of the effect, by name. Each gives one number a row.
        study: Rows on which they were not fitted.
        explainer: The attribution method.
        **settings: Its settings. All models get one baseline, by default the rows' mean.

    Returns:
        A line for each model: `pehe`, the root mean square error of the effect, and the `share`
        of the predictive and of the prognostic covariates.
    """
    import pandas as pd

    models = models if isinstance(models, Mapping) else {"model": models}
    if taken := {"truth", "chance"} & set(models):
        raise gw.SettingsError(f"The table has a line {taken.pop()!r} of its own. Rename yours.")
    (x, columns), method = _matrix(study.x), gw.explainer(explainer, **settings)
    if getattr(method, "baseline", False) is None:
        method = gw.explainer(method, baseline=study.x.mean() if columns else x.mean(0))
    keys = columns.names if columns else range(x.shape[1])  # A model may order a frame otherwise.
    sets = [[keys[i] for i in members] for members in (study.predictive, study.prognostic)]
    truth = study.effect.predict(study.x)
    lines: dict[str, list[float]] = {}
    for name, given in {**models, "truth": study.effect}.items():
        model = gw.wrap(given, kind="values")
        if (estimate := model.predict(study.x).cpu()).numel() != len(truth):
            raise gw.ModelError(f"{name} gives {tuple(estimate.shape[1:])} numbers a row, not one.")
        attribution: Any = gw.explain(method, model, study.x)
        error = float((estimate.flatten() - truth).square().mean().sqrt())
        lines[name] = [error, *(part for members in sets for part in share(attribution, members))]
    lines["chance"] = [math.nan, *(len(members) / x.shape[1] for members in sets for _ in range(2))]
    names = [f"{kind}_{part}" for kind in ("predictive", "prognostic") for part in Share._fields]
    return pd.DataFrame.from_dict(lines, orient="index", columns=["pehe", *names])
