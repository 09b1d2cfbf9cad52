"""What a repair did, and whether held-out rows bear it out."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import attrs
import numpy as np

import glasswork as gw
from glasswork_fairness.audit import GroupRates
from glasswork_fairness.groups import Floats, Ints

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Verdict = Literal["met", "unmet", "inconclusive"]


def _judge(rates: GroupRates, tolerance: float, floor: float) -> tuple[Verdict, str]:
    gap, accuracy = rates.gap, rates.accuracy
    if not rates.counts.sum((0, 1)).all():
        return "unmet", "every row gets the same decision, which is of no use"
    if accuracy.value <= 0.5 or accuracy.high < floor:
        return "unmet", f"balanced accuracy is at chance or below the floor of {floor:.3f}"
    if gap.low > tolerance or gap.high < -tolerance:
        return "unmet", f"the gap's whole interval is outside the tolerance of {tolerance:g}"
    if lacking := rates.diagnostics["undefined_groups"]:
        return "inconclusive", f"there are too few held-out rows of {gw.listing(lacking)}"
    if not -tolerance <= gap.low <= gap.high <= tolerance:
        return "inconclusive", (
            f"the gap's interval lies partly outside the tolerance of {tolerance:g}. Measure the "
            "model on more rows with gw.explain('fairness', ...)"
        )
    if not (accuracy.low > 0.5 and accuracy.value >= floor):
        return "inconclusive", f"balanced accuracy may be at chance or below {floor:.3f}"
    return "met", f"the gap's whole interval is inside the tolerance of {tolerance:g}"


def verdict_of(rates: GroupRates, tolerance: float, floor: float) -> Verdict:
    """Judge held-out decisions."""
    return _judge(rates, tolerance, floor)[0]


@gw.saveable("fairness.repair")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Repair(gw.Explanation):
    """The report of `bias_pruning` and `bias_finetuning`. Its `ids` are the held-out rows.

    Attributes:
        verdict: `"met"`, `"unmet"` or `"inconclusive"`, from the held-out rows alone.
        before: The original network on the held-out rows, at its most accurate threshold.
        after: The returned network on the same rows, at `threshold`.
        tolerance: The largest gap that was to be accepted.
        floor: The least balanced accuracy that was to be accepted.
        trajectory: (candidates, 3) steps, gaps and balanced accuracies, on the search rows.
        chosen: The position of the returned candidate. The original is at 0.
        pruned: For each layer, its pruned units: numbers, or a row of indices for each position.
        masked: The layers whose pruning is a forward hook, because weights cannot hold it.
    """

    verdict: Verdict
    before: GroupRates
    after: GroupRates
    tolerance: float
    floor: float
    trajectory: Floats
    chosen: int
    pruned: dict[str, Ints] = attrs.Factory(dict)
    masked: tuple[str, ...] = ()

    @property
    def threshold(self) -> float:
        """The probability of the class above which `decision` is 1."""
        return self.after.threshold or 0.0

    @property
    def changed(self) -> bool:
        """Whether the returned network differs from the original."""
        return self.chosen > 0

    def summary(self) -> str:
        """Give the verdict, its reason and the held-out figures."""
        text = f"{self.verdict.capitalize()}: {_judge(self.after, self.tolerance, self.floor)[1]}. "
        if not self.changed:
            text += (
                "Nothing was repaired: on the search rows the gap was small enough or could be "
                "chance, or no change was better than the original network. "
            )
        else:
            text += (
                f"Before the repair the gap was {self.before.gap} and balanced accuracy "
                f"{self.before.accuracy}. "
            )
        text += f"{self.after.summary()} Those rows took no part in the search."
        if (kept := self.diagnostics.get("others_kept")) is not None:
            text += f" On them, {kept:.1%} of the answers about other classes are as before."
        if incomplete := self.diagnostics["incomplete_rows"]:
            text += f" The search left out {incomplete} rows for a missing label or group."
        return text

    def __repr__(self) -> str:
        return f"Repair({self.summary()})"

    def to_frame(self) -> "pd.DataFrame":
        """Return the trajectory: a line for each candidate, measured on the search rows."""
        import pandas as pd

        frame = pd.DataFrame(self.trajectory, columns=["step", "gap", "accuracy"])
        return frame.astype({"step": int}).assign(chosen=np.arange(len(frame)) == self.chosen)

    def tradeoff(self) -> "pd.DataFrame":
        """Return the candidates that no other beats in both gap and accuracy, by rising gap."""
        frame = self.to_frame()
        frame = frame.iloc[np.lexsort((-frame.accuracy, frame.gap.abs()))]
        return frame[frame.accuracy > frame.accuracy.cummax().shift(fill_value=0)]

    def draw(self, figure: "Figure", *args: Any, **options: Any) -> None:
        """Draw the trajectory, the trade-off curve and the held-out gap."""
        from glasswork_fairness import plot

        plot.repair(figure, self)

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield the summary, the picture, the held-out rates and the pruned units."""
        import pandas as pd

        yield self.summary()
        yield self.draw
        yield pd.concat({"before": self.before.to_frame(), "after": self.after.to_frame()})
        yield f"The decision is 1 where the probability is above {self.threshold:.6g}."
        if self.pruned:
            units = {k: (len(v), gw.listing(v.tolist(), 16)) for k, v in self.pruned.items()}
            yield pd.DataFrame.from_dict(units, orient="index", columns=["pruned", "units"])
