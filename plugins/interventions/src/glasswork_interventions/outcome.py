"""A model's default output against `y`, whatever the output's kind."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit


class Outcome(NamedTuple):
    """Codes `y`, and reads the output, as the columns of one label or of several.

    Attributes:
        labels: One label; or one for each column of a multilabel or regression output.
        spec: What the output's numbers are.
    """

    labels: kit.Concepts
    spec: gw.Output

    @classmethod
    def of(cls, model: gw.Model, output: Tensor, y: Any, label: kit.Label | None = None) -> Self:
        """Match `y` with an output that the model gave. `label` is its coding, if known."""
        spec = model.spec
        if spec.kind == "embedding" or output.ndim > 2:
            raise gw.ModelError(
                f"y cannot be compared with an output of kind {spec.kind!r} and shape "
                f"{tuple(output.shape)}. Choose a prediction with gw.wrap(model, outputs=...)."
            )
        width = output[0].numel()
        if width > 1 and (spec.multilabel or spec.kind == "values"):
            labels = kit.Concepts.of(y, "continuous" if spec.kind == "values" else "binary")
            if len(labels) != width:
                raise gw.DataError(f"The model predicts {width} columns, but y has {len(labels)}.")
            if spec.classes and set(spec.classes) == set(labels.names):
                labels = kit.Concepts(tuple(labels.labels[labels.index(c)] for c in spec.classes))
            return cls(labels, spec)
        try:
            label = label or kit.Label.for_model(y, model, width)
        except gw.DataError as error:
            raise gw.DataError(
                f"{str(error).partition(' Say so')[0]} Tell gw.wrap what the model predicts: "
                "classes=[...] in order, multilabel=True, or kind='values' for a regression."
            ) from error
        return cls(kit.Concepts((label,)), spec)

    @property
    def label(self) -> kit.Label | None:
        """The label, if there is only one."""
        return self.labels.labels[0] if len(self.labels) == 1 else None

    @property
    def continuous(self) -> bool:
        """Whether this is a regression."""
        return self.labels.kinds[0] == "continuous"

    def codes(self, y: Any) -> Tensor:
        """Give the (N, labels) codes, on the CPU."""
        return self.label.encode(y)[:, None].float() if self.label else self.labels.encode(y)

    def raw(self, output: Tensor) -> Tensor:
        """Turn the output into logits, or standardised values."""
        raw = kit.wide(output.reshape(len(output), -1))
        if self.continuous:
            return self.labels.standardise(raw)
        exclusive = raw.shape[1] > len(self.labels)
        if self.spec.kind == "probabilities":
            raw = raw.clamp(min=1e-30).log() if exclusive else raw.logit(1e-7)
        elif self.spec.kind == "log_probabilities" and not exclusive:
            raw = raw - (-raw.clamp(max=-1e-7).expm1()).log()
        return raw.diff() if raw.shape[1] > self.labels.width else raw

    def loss(self, raw: Tensor, codes: Tensor) -> Tensor:
        """Give each row's cross-entropy, or its squared error as a share of y's variance."""
        losses = self.labels.loss(raw, self.labels.spread(codes.to(raw))).mean(-1)
        return 2 * losses if self.continuous else losses

    def drift(self, raw: Tensor, original: Tensor) -> Tensor:
        """Give each row's loss for leaving the original's raw output.

        The cross-entropy alone would let a confident model's logits wander, and with them its
        ranking of rows unlike those that it is tuned on.
        """
        entropy = self.labels.loss(raw, self.labels.probabilities(original)).mean(1)
        return entropy + (raw - original).square().mean(1) / 8

    def quality(self, raw: Tensor, codes: Tensor) -> float:
        """Give the AUROC, or a regression's R², as a mean over the labels."""
        scores = kit.concept_scores(self.labels, self.labels.probabilities(raw), codes).values()
        found = [score["r2" if self.continuous else "auroc"] for score in scores]
        return float(torch.tensor(found, device="cpu").nanmean())
