"""A fitted scikit-learn transformer, as part of the model."""

import functools
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw

_DISCRETE = {"OneHotEncoder", "OrdinalEncoder", "TargetEncoder", "KBinsDiscretizer", "Binarizer"}
# Each output of these follows one column at most.
_COLUMNWISE = {
    *("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "SimpleImputer"),
    *("PowerTransformer", "QuantileTransformer", "SplineTransformer", "VarianceThreshold"),
    *("SelectKBest", "Pipeline", "ColumnTransformer", "FeatureUnion"),
}


@attrs.frozen(eq=False, slots=False)
class Transformer:
    """Applies `transform` to a table in its original units. Gradients are central differences."""

    transformer: Any
    columns: gw.Columns | None

    @functools.cached_property
    def _steps(self) -> set[str]:
        """The class names of the transformer and of those within it."""
        parts = [self.transformer, *self.transformer.get_params().values()]
        return {type(part).__name__ for part in parts if hasattr(part, "transform")}

    def apply(self, x: Tensor) -> Tensor:
        """Transform (N, columns), in double precision on the CPU."""
        x = x.detach().cpu()
        if x.dtype == torch.float32 and self._steps & _DISCRETE:
            # A level such as 0.1 must be the number that was typed, and not 0.10000000149.
            distinct, places = np.unique(x.numpy(), return_inverse=True)
            x = torch.from_numpy(distinct.astype(str).astype(float)[places]).view_as(x)
        rows: Any = x.double().numpy()
        if self.columns is not None and hasattr(self.transformer, "feature_names_in_"):
            rows = self.columns.decode(x)
        made = self.transformer.transform(rows)
        return torch.from_numpy(
            np.array(made.toarray() if hasattr(made, "toarray") else made, float)
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Transform, differentiably."""
        levels, steps = self.columns.levels if self.columns else {}, self._steps & _DISCRETE
        if x.requires_grad and torch.is_grad_enabled() and (levels or steps):
            which = gw.listing(levels) if levels else f"that {gw.listing(sorted(steps))} takes"
            raise gw.ModelError(
                f"The columns {which} are categories, which have no gradient through "
                "scikit-learn. Use kernel_shap, lime or ablation."
            )
        made: Tensor = _Differenced.apply(x, self)
        return made

    def gradient(self, x: Tensor, upstream: Tensor) -> Tensor:
        """Take an (N, outputs) gradient back to the (N, columns) of `x`."""
        step = 1e-5 * x.abs().nan_to_num().clamp(min=1e-3)
        if self._steps <= _COLUMNWISE:
            rise = self._rise(x, step)
            telling = rise.abs().argmax(0).unique()
            owners = self._owners(x[telling], step[telling])
            return torch.zeros_like(x).index_add_(1, owners, rise * upstream) / (2 * step)
        columns = torch.arange(x.shape[1], device="cpu")
        rises = [(self._rise(x, step * (columns == one)) * upstream).sum(1) for one in columns]
        return torch.stack(rises, 1) / (2 * step)

    def _rise(self, x: Tensor, step: Tensor) -> Tensor:
        return torch.sub(*self.apply(torch.cat([x + step, x - step])).chunk(2)).nan_to_num()

    def _owners(self, x: Tensor, step: Tensor) -> Tensor:
        """Find the column that each output follows, one binary digit of its position at a time."""
        digits = 2 ** torch.arange(x.shape[1].bit_length(), device="cpu").unsqueeze(1)
        chosen = torch.arange(x.shape[1], device="cpu") & digits != 0
        rises = self._rise(x.repeat(len(digits), 1), (step * chosen.unsqueeze(1)).flatten(0, 1))
        return (digits * rises.view(len(digits), len(x), -1).any(1)).sum(0)


class _Differenced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, transformer: Transformer) -> Tensor:
        ctx.x, ctx.transformer = x.detach(), transformer
        return transformer.apply(x).to(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        slopes = ctx.transformer.gradient(ctx.x.cpu().double(), gradient.cpu().double())
        return slopes.to(gradient), None


def with_transformer(model: gw.Model, transformer: Any) -> gw.Model:
    """Put the transformer inside the model, matching columns by the names that it was fitted on."""
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        # A user's own transformer may have nothing to learn, and then looks unfitted.
        if type(transformer).__module__.startswith("sklearn."):
            check_is_fitted(transformer)
    except NotFittedError as error:
        name = type(transformer).__name__
        raise gw.SettingsError(f"Fit the {name} on the training rows first.") from error
    columns, baseline = model.columns, model.hints.baseline
    if hasattr(transformer, "feature_names_in_"):
        names = tuple(map(str, transformer.feature_names_in_))
        known = columns or gw.Columns(names)
        if missing := set(names) - set(known.names):
            raise gw.SettingsError(
                f"reference= lacks the transformer's columns {gw.listing(sorted(missing))}."
            )
        if isinstance(baseline, Tensor) and known.names != names:
            baseline = baseline[..., [known.names.index(name) for name in names]]
        columns = gw.Columns(names, {n: known.levels[n] for n in names if n in known.levels})
    scales = type(transformer).__name__ == "StandardScaler"
    if baseline is None and scales and transformer.mean_ is not None:
        baseline = torch.from_numpy(transformer.mean_.copy())
    hints = attrs.evolve(model.hints, baseline=baseline)
    return model.replace(transform=Transformer(transformer, columns), columns=columns, hints=hints)
