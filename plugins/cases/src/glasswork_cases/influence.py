"""Which members of the training data lowered or raised a row's loss."""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs
import torch

import glasswork as gw
from glasswork_cases.corpus import WithCorpus
from glasswork_cases.examples import Examples

if TYPE_CHECKING:
    from glasswork_cases.importance import Importance


@attrs.frozen(kw_only=True, eq=False)
class ByGradients(WithCorpus):
    """An explainer that scores a member by a product of its gradient with the row's."""

    count: int = gw.setting(
        5, "Keep this many of the highest and of the lowest scores.", at_least=1
    )
    loss: Any = gw.setting(
        None,
        "'prediction', 'reconstruction', or a function of the output and a gw.Data that gives each "
        "row's loss. By default it follows the output.",
    )
    layer: str | None = gw.setting(None, "Use only the encoder: the parameters up to this layer.")
    parameters: str | Sequence[str] | None = gw.setting(
        None,
        "The layers or parameters to use. By default all, or a large network's linear head.",
    )
    positive: Any = gw.setting(None, "The value of y that is class 1, where nothing else tells.")

    def explain(self, model: gw.Model, data: gw.Data) -> Examples:
        """Explain one batch."""
        return model.remember(self, lambda: self._importance(model, data)).explain(data, self.count)

    @abc.abstractmethod
    def _importance(self, model: gw.Model, data: gw.Data) -> "Importance": ...


@attrs.frozen(kw_only=True, eq=False)
class TracIn(ByGradients):
    """The product of the row's and a member's loss gradients, summed over checkpoints.

    Pruthi, Liu, Kale and Sundararajan (2020); without labels, Crabbé and van der Schaar (2022).
    """

    name = "tracin"

    checkpoints: Sequence[gw.Model | Mapping[str, torch.Tensor]] | None = gw.setting(
        None, "Earlier versions of the model, or their state dicts. By default the model itself."
    )
    learning_rate: float | Sequence[float] = gw.setting(
        1.0, "The weight of every checkpoint, or one for each.", above=0
    )

    def _importance(self, model: gw.Model, data: gw.Data) -> "Importance":
        from glasswork_cases.importance import Importance

        if not isinstance(self.checkpoints, list | tuple | None) or self.checkpoints in ([], ()):
            raise gw.SettingsError("checkpoints= must be a list of models or state dicts.")
        stages = [_restored(model, saved) for saved in self.checkpoints or ()] or [model]
        rates: Any = self.learning_rate
        rates = list(rates) if hasattr(rates, "__len__") else [rates] * len(stages)
        if len(rates) != len(stages) or not all(
            isinstance(r, int | float) and r > 0 for r in rates
        ):
            raise gw.SettingsError(
                f"learning_rate= must be one number above 0, or {len(stages)}: one a checkpoint."
            )
        return Importance(self, model, data, list(zip(stages, rates, strict=True)))


def _restored(model: gw.Model, saved: Any) -> gw.Model:
    """Give the model with a checkpoint's weights."""
    if not isinstance(saved, Mapping | gw.Model | torch.nn.Module):
        raise gw.SettingsError(f"A checkpoint is a model or a state dict, not {saved!r:.60}.")
    twin = model.copy()
    try:
        state = saved if isinstance(saved, Mapping) else gw.wrap(saved).module.state_dict()
        twin.module.load_state_dict(state)
    except RuntimeError as error:
        raise gw.SettingsError(f"A checkpoint does not fit the model. {error}") from error
    return twin


@attrs.frozen(kw_only=True, eq=False)
class Influence(ByGradients):
    """How much the row's loss would rise if the model were refitted without a member.

    Koh and Liang (2017); without labels, Crabbé and van der Schaar (2022).
    """

    name = "influence"

    damping: float | Literal["auto"] = gw.setting(
        "auto",
        "What is added to the mean loss's curvature, such as the weight decay. 'auto' is a "
        "thousandth of the curvature's trace.",
        above=0,
    )
    samples: int = gw.setting(
        2048,
        "The gradients that estimate the curvature, where it is too large to be exact.",
        at_least=16,
        at_most=16_384,
    )
    seed: int = gw.setting(0, "Seeds that estimate.", at_least=0)

    def _importance(self, model: gw.Model, data: gw.Data) -> "Importance":
        from glasswork_cases.importance import Preconditioned

        return Preconditioned(self, model, data)
