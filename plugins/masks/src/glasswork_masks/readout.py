"""Which of a model's outputs a mask has to preserve, and on what scale."""

from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit

_NEVER = -1e9


@attrs.frozen(eq=False)
class Readout:
    """Reads values as they are, and classes as log-odds, which do not saturate.

    Attributes:
        target: What the result records.
        chosen: Marks the entries of each row's output that count.
        classes: The axis of classes that exclude one another, if there is one.
        kind: What the model's numbers are.
    """

    target: gw.Target
    chosen: Tensor
    classes: int | None
    kind: str | None

    @classmethod
    def of(
        cls, model: gw.Model, data: gw.Data, output: Tensor, target: Any, real: Tensor | None = None
    ) -> "Readout":
        """Choose `target`, or else all values, or the predicted class at every step.

        `real` marks the (N, time) steps that are no padding.
        """
        spec, shape = model.spec, output.shape
        numbers = spec.kind in ("values", "embedding")
        lengths = [
            leaf.shape[2 if kit.axes_of(leaf, model)[0] == "feature" else 1]
            for leaf in gw.tree.leaves(data.x)
            if leaf.ndim == 3
        ]
        if real is not None:  # Packed series come back as long as the longest.
            lengths += [real.shape[1], int(real.sum(1).max())]
        stepwise = output.ndim == 2 and shape[1] in lengths and not spec.classes
        classes = 1 if output.ndim > 3 else -1
        alone = output.ndim == 1 or shape[classes] == 1
        exclusive = not (
            numbers or alone or spec.multilabel or (stepwise and spec.kind == "logits")
        )
        chosen = torch.ones_like(output, dtype=torch.bool)
        if target is None or isinstance(target, gw.Model):
            if exclusive:
                theirs = output if target is None else target.predict(data.x).to(output.device)
                if theirs.shape != shape:
                    raise gw.SettingsError("target= is a model whose output has another shape.")
                chosen = (~chosen).scatter(classes, theirs.argmax(classes, keepdim=True), True)
            if real is not None and (stepwise or (output.ndim == 3 and shape[1] in lengths)):
                chosen &= real[:, : shape[1]].view(*shape[:2], *[1] * (output.ndim - 2))
            if output.ndim <= 2 and (exclusive or alone):
                resolved = gw.Target.resolve(model, data, target, None, output)
            else:
                resolved = gw.Target.weighted(output, "all outputs")
        else:
            resolved = gw.Target.resolve(model, data, target, None, output)
            if resolved.weights is None:
                index = resolved.index // (1 + resolved.negates)
                chosen = (~chosen).reshape(len(output), -1).scatter(1, index, True).view(shape)
        return cls(resolved, chosen, classes if exclusive else None, spec.kind)

    def take(self, rows: slice) -> "Readout":
        """Select rows."""
        return attrs.evolve(self, target=self.target.take(rows), chosen=self.chosen[rows])

    def __call__(self, output: Tensor, rows: Tensor) -> Tensor:
        """Give (R, outputs) numbers, 0 where they do not count, for copies of `rows`."""
        value, chosen = kit.wide(output), self.chosen[rows]
        if value.shape != chosen.shape:  # These rows were packed, and none is the longest.
            value = F.pad(value, (0, 0) * (value.ndim - 2) + (0, chosen.shape[1] - value.shape[1]))
        tiny = torch.finfo(value.dtype).tiny
        if self.kind == "probabilities":
            value = value.clamp(min=tiny).log()
        if self.classes is not None:
            ours, others = (value.masked_fill(side, _NEVER) for side in (~chosen, chosen))
            value = ours.logsumexp(self.classes) - others.logsumexp(self.classes)
            chosen = chosen.any(self.classes)
        elif self.kind in ("probabilities", "log_probabilities"):
            value = value - (-value.expm1()).clamp(min=1e-12).log()
        return value.masked_fill(~chosen, 0).reshape(len(rows), -1)
