"""What a fit found on its held-out rows."""

import math
from typing import TYPE_CHECKING, Self

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_bottleneck import leakage
from glasswork_bottleneck.network import Network
from glasswork_bottleneck.training import Training

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Scores = dict[str, float]

_BINS, _ROWS_A_BIN, _FEW_ROWS = 10, 20, 50


@gw.saveable("bottleneck.report")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class BottleneckReport(gw.Explanation):
    """Scores on held-out rows: `auroc`, `aupr`, `brier`, `rmse`, `r2` and the labelled `rows`.

    Attributes:
        target_scores: Of the target.
        corrected_scores: Of the target, with every labelled concept set to its true value.
        concept_scores: Of each concept, by name.
        leakage: Of a new probe that reads each concept from the side representation alone.
        reliability: (bins, 2) the mean predicted and observed target, in bins of equal size. With
            more than two classes, the predicted class's probability and how often it is right.
        histories: The losses of each phase.
    """

    target_scores: Scores
    corrected_scores: Scores
    concept_scores: dict[str, Scores]
    leakage: dict[str, Scores] | None
    reliability: Tensor
    histories: dict[str, kit.History]

    @classmethod
    def of(
        cls,
        training: Training,
        network: Network,
        values: Tensor,
        side: Tensor | None,
        c: Tensor,
        y: Tensor,
    ) -> Self:
        """Score a trained network from its concepts, side representation and codes for all rows."""
        train, held, concepts = training.rows.train, training.rows.held, training.concepts
        coding, (label,) = concepts.coding, training.target.coding.labels

        @torch.no_grad()
        def predict(shown: Tensor) -> Tensor:
            output = network.target(shown, None if side is None else side[held])
            return output if label.kind == "continuous" else gw.Output().probabilities(output)

        truth, predicted = concepts.values[held], predict(values[held])
        corrected = predict(torch.where(truth.isnan(), values[held], truth))
        varying = {coding.owners[column] for column in concepts.varies.nonzero().flatten().tolist()}
        constant = [name for k, name in enumerate(coding.names) if k not in varying]
        notes: dict[str, object] = {"training_rows": len(train), "held_out_rows": len(held)}
        if constant:
            notes["constant_concepts"] = ", ".join(constant)
        limit = training.settings.epochs
        if late := [phase for phase, h in training.histories.items() if h.best == limit]:
            notes["still_improving"] = f"{', '.join(late)}: raise epochs"
        if len(held) < _FEW_ROWS:
            notes["warning"] = f"Scores and calibration rest on only {len(held)} held-out rows."
        leaked = None
        if side is not None:
            read = leakage.probe(side, concepts, train, held, training.settings.seed)
            leaked = kit.concept_scores(coding, read, c[held])
            for key in ("auroc", "r2"):
                if known := [s[key] for s in leaked.values() if not math.isnan(s[key])]:
                    notes[f"leakage_{key}"] = sum(known) / len(known)
        return cls(
            dims=("label", "score"),
            diagnostics=notes,
            target_scores=kit.score(label, predicted, y[held]),
            corrected_scores=kit.score(label, corrected, y[held]),
            concept_scores=kit.concept_scores(coding, values[held], c[held]),
            leakage=leaked,
            reliability=_reliability(predicted.cpu(), y[held].flatten().cpu()),
            histories=training.histories,
        )

    def to_frame(self) -> "pd.DataFrame":
        """Give a row for the target, for the corrected target and for each concept."""
        import pandas as pd

        targets = {"(target)": self.target_scores, "(target, corrected)": self.corrected_scores}
        rows = [*targets.values(), *self.concept_scores.values()]
        frame = pd.DataFrame(rows, index=[*targets, *self.concept_scores])
        for key in ("auroc", "r2") if self.leakage else ():
            leaked = [scores[key] for scores in (self.leakage or {}).values()]
            frame[f"leakage_{key}"] = [math.nan, math.nan, *leaked]
        return frame.dropna(axis=1, how="all").rename_axis("label")

    def draw(self, figure: "Figure", top: int = 40) -> None:
        """Draw the scores of the `top` best concepts, and the target's calibration."""
        from glasswork_bottleneck import plot

        plot.report(figure, self, top)


def _reliability(predicted: Tensor, y: Tensor) -> Tensor:
    predicted, y = predicted[~y.isnan()], y[~y.isnan()]
    if predicted.ndim > 1 and predicted.shape[1] > 2:
        predicted, chosen = predicted.max(1)
        y = (chosen == y).float()
    elif predicted.ndim > 1:
        predicted = predicted[:, -1]
    pairs = torch.stack([predicted, y], 1)[predicted.argsort()]
    bins = min(max(len(pairs) // _ROWS_A_BIN, 1), _BINS)
    return torch.stack([part.mean(0) for part in pairs.tensor_split(bins)])
