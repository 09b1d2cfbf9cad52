"""The one number a row by which a class is decided, and the decision."""

import math
from typing import Any, Self

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit

_MOST_LOG_ODDS = 100.0


@gw.saveable("fairness.score")
@attrs.frozen
class Score:
    """The log-odds of one class or label against the rest.

    Attributes:
        source: The output that they are read from.
        width: Its number of columns.
        index: The class. A model with one column has the classes 0 and 1.
    """

    source: gw.Output
    width: int
    index: int

    @classmethod
    def of(cls, model: gw.Model, data: gw.Data, target: int | str | None) -> Self:
        """Resolve `target`, by default to the class of an earlier repair, or else class 1."""
        first = next(data.batches(1))
        with torch.no_grad():
            output = model.forward(model.prepare(first.x))
        spec, width = model.spec, output[0].numel()
        if spec.kind in ("values", "embedding") or output.ndim > 2:
            raise gw.ModelError(
                "Group fairness is measured on a classifier with one decision a row, but this "
                f"output is of kind {spec.kind!r} and has shape {tuple(output.shape)}."
            )
        if target is None and (earlier := Decision.of(model)):
            return cls(spec, width, earlier.score.index)
        if target is None and (width > 2 or (width == 2 and spec.multilabel)):
            raise gw.SettingsError(
                f"The model has {width} {'labels' if spec.multilabel else 'classes'} "
                f"({gw.listing(spec.classes or range(width))}). Choose one with target=."
            )
        if target is None:  # By name if it has one, since the first class may be named 1.
            target = spec.classes[-1] if spec.classes else 1
        chosen = gw.Target.resolve(model, first, target, output=output)
        return cls(spec, width, int(chosen.index))

    @property
    def name(self) -> str:
        """The class's name."""
        return self.source.classes[self.index] if self.source.classes else f"class {self.index}"

    @property
    def exclusive(self) -> bool:
        """Whether the columns are classes of which each row has one."""
        return self.width > 1 and not self.source.multilabel

    @property
    def own_column(self) -> bool:
        """Whether column `index` is the class's own, and not one output for two classes."""
        named = len(self.source.classes or ()) == 1
        return self.width > 1 or bool(self.source.multilabel and named)

    def logits(self, output: Tensor) -> Tensor:
        """Give the output as (N, width) logits, in at least single precision."""
        output, kind = kit.wide(output.reshape(-1, self.width)), self.source.kind
        tiny = torch.finfo(output.dtype).tiny
        logits = output.clamp(min=tiny).log() if kind == "probabilities" else output
        if not self.exclusive and kind in ("probabilities", "log_probabilities"):
            rest = 1 - output if kind == "probabilities" else -output.expm1()
            logits = logits - rest.clamp(min=tiny).log()
        return logits.nan_to_num(math.nan, _MOST_LOG_ODDS, -_MOST_LOG_ODDS)

    def __call__(self, output: Tensor) -> Tensor:
        """Map an output to (N,) log-odds."""
        logits, index = self.logits(output), self.index
        if self.exclusive:
            rest = torch.cat([logits[:, :index], logits[:, index + 1 :]], 1)
            return logits[:, index] - rest.logsumexp(1)
        return logits[:, index] if self.own_column else logits[:, 0] * (2 * index - 1)


@gw.saveable("fairness.decision")
@attrs.frozen
class Decision:
    """Selects the output `decision`: 1 where the log-odds are above `cut`, and otherwise 0."""

    score: Score
    cut: float

    @classmethod
    def of(cls, model: gw.Model) -> "Decision | None":
        """Give the rule that a repair attached to the model, if there is one."""
        select = model.outputs.get("decision", gw.Output()).select
        return select if isinstance(select, Decision) else None

    def __call__(self, returned: Any) -> Tensor:
        """Decide from what the module returned. A row without a score has no decision."""
        scores = self.score(self.score.source.pick(returned)).detach()
        return (scores > self.cut).to(scores.dtype).masked_fill(scores.isnan(), math.nan)


def scored(model: gw.Model) -> gw.Model:
    """Put back the scores of a model that is only a repair's `decision` output."""
    if not isinstance(rule := model.spec.select, Decision):
        return model
    return model.replace(outputs={"scores": rule.score.source, **model.outputs})
