"""A fitted scikit-learn transformer, as part of the model."""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw


@attrs.frozen(eq=False)
class Transformer:
    """Applies `transform` to a table in its original units. Gradients are central differences."""

    transformer: Any
    columns: gw.Columns | None

    def apply(self, x: Tensor) -> Tensor:
        """Transform (N, columns), in double precision on the CPU."""
        rows: Any = x.detach().cpu().double().numpy()
        if self.columns is not None and hasattr(self.transformer, "feature_names_in_"):
            rows = self.columns.decode(x)
        made = self.transformer.transform(rows)
        return torch.from_numpy(
            np.array(made.toarray() if hasattr(made, "toarray") else made, float)
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Transform, differentiably."""
        made: Tensor = _Differenced.apply(x, self)
        return made


class _Differenced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, transformer: Transformer) -> Tensor:
        ctx.x, ctx.transformer = x.detach().cpu().double(), transformer
        return transformer.apply(x).to(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, transformer = ctx.x, ctx.transformer
        if transformer.columns and transformer.columns.levels:
            raise gw.ModelError(
                f"The columns {gw.listing(transformer.columns.levels)} are categories, which have "
                "no gradient through scikit-learn. Use kernel_shap, lime or ablation."
            )
        slopes, upstream = torch.empty_like(x), gradient.cpu().double()
        for column in range(x.shape[1]):
            step = torch.zeros_like(x)
            step[:, column] = 1e-5 * x[:, column].abs().nan_to_num().clamp(min=1e-3)
            rise = transformer.apply(x + step) - transformer.apply(x - step)
            slopes[:, column] = (rise * upstream).sum(1) / (2 * step[:, column])
        return slopes.to(gradient), None


def with_transformer(model: gw.Model, transformer: Any) -> gw.Model:
    """Put the transformer inside the model, matching columns by the names that it was fitted on."""
    columns, hints = model.columns, model.hints
    if hasattr(transformer, "feature_names_in_"):
        names = tuple(map(str, transformer.feature_names_in_))
        if columns is not None and columns.names != names:
            raise gw.SettingsError(
                f"reference= must have the transformer's columns, in order: {gw.listing(names)}."
            )
        columns = columns or gw.Columns(names)
    if hints.baseline is None and type(transformer).__name__ == "StandardScaler":
        mean = transformer.mean_
        hints = attrs.evolve(
            hints, baseline=None if mean is None else torch.from_numpy(mean.copy())
        )
    return model.replace(transform=Transformer(transformer, columns), columns=columns, hints=hints)
