"""The explanation of a prediction in terms of its concepts."""

from typing import TYPE_CHECKING, Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@gw.saveable("bottleneck.concept_explanation")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class ConceptExplanation(gw.Explanation):
    """Each row's concepts, and what each does to the prediction.

    A prediction is the probability of the explained class, or the value of a continuous target.

    Attributes:
        values: (N, W) the predicted concepts, in the columns `concepts.columns`.
        effects: (N, K) the prediction, less what it would be with the concept at its training mean.
        if_absent: (N, W) the prediction, had the concept been absent or the level ruled out, or a
            continuous concept one training deviation lower.
        if_present: (N, W) the same, had it been present, that level, or one deviation higher.
        prediction: (N,) the prediction as it is.
        explained: The name of the explained class for each row.
        concepts: The concepts' names, kinds and levels.
        histograms: The predicted concepts of the training rows, by class.
    """

    values: Tensor
    effects: Tensor
    if_absent: Tensor
    if_present: Tensor
    prediction: Tensor
    explained: list[str]
    concepts: kit.Concepts
    histograms: kit.Histograms

    def to_frame(self) -> "pd.DataFrame":
        """Give a line for each row and concept column."""
        import pandas as pd

        rows, width = self.values.shape
        effects = self.effects[:, list(self.concepts.owners)]
        cells = {
            "value": self.values,
            "effect": effects,
            "if_absent": self.if_absent,
            "if_present": self.if_present,
        }
        return pd.DataFrame(
            {
                "id": np.repeat(np.arange(rows) if self.ids is None else self.ids, width),
                "concept": self.concepts.columns * rows,
                "explained": np.repeat(self.explained, width),
                "prediction": self.prediction.numpy().repeat(width),
                **{name: cell.flatten().numpy() for name, cell in cells.items()},
            }
        )

    def measures(self) -> "pd.DataFrame":
        """Give the effects, with a column for each concept."""
        import pandas as pd

        return pd.DataFrame(self.effects.numpy(), columns=list(self.concepts.names))

    def draw(self, figure: "Figure", row: int = 0, top: int = 10) -> None:
        """Draw the `top` concepts with the largest effect for the row at position `row`."""
        from glasswork_bottleneck import plot

        if not -len(self.values) <= row < len(self.values):
            raise gw.SettingsError(f"row must be below {len(self.values)}, but is {row}.")
        plot.effects(figure, self, row, top)


@attrs.frozen(kw_only=True, eq=False)
class ConceptEffects(gw.Explainer):
    """Show a prediction's concepts against the training rows, and the effect of each.

    It takes any `kit.ConceptModel`: a bottleneck, or a black box with a concept probe.
    """

    name: ClassVar[str] = "concept_effects"

    target: Any = gw.setting(None, "The class to explain. By default the predicted one.")

    def explain(self, model: gw.Model, data: gw.Data) -> ConceptExplanation:
        """Encode the rows once, and intervene on one concept at a time."""
        if not isinstance(model, kit.ConceptModel):
            raise gw.ModelError(
                "concept_effects needs a model with concepts, such as one from "
                "gw.fit('concept_bottleneck', ...)."
            )
        intervene, concepts = model.intervener(data.x), model.concepts
        values, output = intervene.concepts.detach().cpu().float(), intervene({})
        target = gw.Target.resolve(model, data, self.target, output=output)

        def predict(span: slice, setting: Tensor) -> Tensor:
            given = torch.full_like(values, torch.nan)
            given[:, span] = setting
            found = intervene(given).detach()
            found = found if model.kind == "values" else model.spec.probabilities(found)
            return found.reshape(len(values), -1).gather(1, target.index)[:, 0].cpu().float()

        effects, absent, present = [], [], []
        prediction, mean = predict(slice(0), values[:, :0]), _mean(model.histograms)
        for label in concepts.labels:
            span = concepts.span(label.name)
            typical = mean[span] / mean[span].sum() if label.kind == "categorical" else mean[span]
            effects.append(prediction - predict(span, typical))
            for low, high in _alternatives(label, values[:, span]):
                absent.append(predict(span, low))
                present.append(predict(span, high))
        return ConceptExplanation(
            dims=("row", "concept"),
            target=target.record(),
            values=values,
            effects=torch.stack(effects, 1),
            if_absent=torch.stack(absent, 1),
            if_present=torch.stack(present, 1),
            prediction=prediction,
            explained=[
                names[0] if model.kind != "values" else "prediction" for names in target.labels()
            ],
            concepts=concepts,
            histograms=model.histograms,
        )


def _mean(histograms: kit.Histograms) -> Tensor:
    """Give the (W,) mean predicted concepts of the training rows."""
    counts, edges = histograms.counts.sum(1), histograms.edges
    return (counts * (edges[:, 1:] + edges[:, :-1]) / 2).sum(1) / counts.sum(1)


def _alternatives(label: kit.Label, values: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Give, for each of a concept's columns, its values if that is absent and if it is present."""
    if label.kind == "continuous":
        return [(values - label.scale, values + label.scale)]
    if label.kind == "binary":
        return [(torch.zeros_like(values), torch.ones_like(values))]
    pairs = []
    for level in torch.eye(label.width, device="cpu"):
        others = (values + 1e-12) * (1 - level) if label.width > 1 else values
        pairs.append((others / others.sum(1, keepdim=True), level))
    return pairs
