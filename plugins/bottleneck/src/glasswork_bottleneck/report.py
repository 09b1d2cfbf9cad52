"""What a fit found on its held-out rows."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import attrs
from torch import Tensor

import glasswork as gw
from glasswork import kit

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


Scores = dict[str, float]

_NOTABLE_FALL = 0.01


def quality(scores: Scores) -> float:
    """Give the AUROC, or the R² of a continuous label."""
    return scores["r2"] if math.isnan(scores["auroc"]) else scores["auroc"]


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

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield the picture and the scores, and then how far to trust them."""
        yield from super().sections()
        yield (
            "The scores are of held-out rows that also decided when to stop and fitted the "
            "calibration, so they can be optimistic. For figures to publish, use a test set."
        )
        if quality(self.corrected_scores) < quality(self.target_scores) - _NOTABLE_FALL:
            yield (
                "The target scores lower with the true concepts than with the predicted ones. So "
                "the predictions carry information that the concepts lack, and a correction may "
                "not help. Add concepts that say more about the target."
            )

    def draw(self, figure: "Figure", top: int = 40) -> None:
        """Draw the scores of the `top` best concepts, and the target's calibration."""
        from glasswork_bottleneck import plot

        plot.report(figure, self, top)
