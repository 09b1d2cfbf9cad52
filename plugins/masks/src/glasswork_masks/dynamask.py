"""Dynamask: the smallest part of a series that preserves a prediction."""

import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import attrs
import numpy as np
from torch import Tensor

import glasswork as gw
from glasswork_masks.mask import Mask

_MOST_AREAS = 1000


def _areas(given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    areas = np.ravel(given.cpu() if isinstance(given, Tensor) else given).tolist()
    if not 0 < len(areas) <= _MOST_AREAS:
        raise gw.SettingsError(f"Give 1 to {_MOST_AREAS} areas, not {len(areas)}.")
    for area in areas:
        if not isinstance(area, numbers.Real) or not 0 < float(area) <= 1:
            raise gw.SettingsError(f"An area is a share, above 0 and at most 1, not {area!r}.")
    return tuple(sorted(set(map(float, areas))))


@attrs.frozen(kw_only=True, eq=False)
class Dynamask(gw.Explainer):
    """Find the smallest part of a series that preserves the prediction when the rest is perturbed.

    After Crabbé and van der Schaar 2021. Texts, images, tables and layers can be masked too.
    """

    name: ClassVar[str] = "dynamask"

    area: float | Sequence[float] | None = gw.setting(
        None, "The share to keep, or several to choose from. By default searched.", converter=_areas
    )
    tolerance: float = gw.setting(
        0.04, "The error that is good enough, as a share of an empty mask's.", at_least=0, below=1
    )
    minimal: bool = gw.setting(
        False, "Keep only what the tolerance needs, not all that the model reads as strongly."
    )
    perturbation: Literal["blur", "mean", "window", "past", "baseline"] | None = gw.setting(
        None,
        "Blur in time, or fade to the mean of the series, of a centred window or of a past one, or "
        "to a baseline. By default blur for a series, and the baseline otherwise.",
    )
    sigma: float = gw.setting(2.0, "The widest blur's deviation, in steps.", above=0, at_most=100)
    window: int = gw.setting(2, "How many steps a window reaches to a side.", at_least=1)
    baseline: Any = gw.setting(
        None, "A number, a token id, one row, or one for each. By default the model's own, or zero."
    )
    per: Literal["entry", "time", "feature"] | None = gw.setting(
        None, "What a series' mask has a value for. By default each entry; of a text, each token."
    )
    smoothness: float = gw.setting(0.0, "The weight of a mask's jumps in time.", at_least=0)
    deletion: bool = gw.setting(False, "Mark what changes the prediction most when it is removed.")
    target: Any = gw.setting(
        None, "One class or output to preserve. By default the prediction at every step."
    )
    layer: str | None = gw.setting(None, "Mask this layer's activation, not the input.")
    inputs: str | int | None = gw.setting(
        None, "The key or position of the input to mask. By default the one with most axes."
    )
    time_axis: Literal[1, 2] | None = gw.setting(
        None, "The axis of time in what is masked. By default 1, or 2 for a 1-D convolution."
    )
    steps: int = gw.setting(5, "The gradient steps at each area.", at_least=0, at_most=100_000)
    seed: int = gw.setting(0, "Seeds the estimate of the entries' importance.", at_least=0)

    def explain(self, model: gw.Model, data: gw.Data) -> Mask:
        """Explain one batch."""
        from glasswork_masks import staging

        return staging.explain(self, model, data)
