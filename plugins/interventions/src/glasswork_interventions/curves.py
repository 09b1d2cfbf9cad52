"""The results of the explainers."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork_interventions.reports import row_of

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_TITLES = {
    "intervenability": "Loss saved",
    "loss": "Loss",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "brier": "Brier score",
    "rmse": "RMSE",
}
_MOST_BARS = 15


@gw.saveable("interventions.curve")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Curve(gw.Explanation):
    """How the prediction changes with the number of corrected concepts.

    Attributes:
        counts: The numbers of corrected concepts, from 0.
        scores: For `intervenability` (the loss saved), `loss`, and `auroc`, `aupr` and `brier` or
            `rmse`: (counts, 3), the estimate with its lower and upper bound.
        value: The intervenability, averaged over the counts above 0.
        interval: Its bounds.
        strategy: How the concepts were chosen.
    """

    counts: tuple[int, ...]
    scores: Mapping[str, Tensor]
    value: float
    interval: tuple[float, float]
    strategy: str

    def to_frame(self) -> "pd.DataFrame":
        """Give one row for each count, with the columns `auroc`, `auroc_low`, `auroc_high`, ..."""
        import pandas as pd

        columns = {
            name + suffix: score[:, i].numpy()
            for name, score in self.scores.items()
            for i, suffix in enumerate(("", "_low", "_high"))
        }
        return pd.DataFrame(columns, index=pd.Index(self.counts, name="corrected"))

    def draw(
        self,
        figure: "Figure",
        score: str | None = None,
        *,
        label: str | None = None,
        against: "Mapping[str, Curve] | None" = None,
    ) -> None:
        """Draw one score, or two usual ones. `against` names other curves to draw beside it."""
        curves = [(label or self.strategy, self), *(against or {}).items()]
        usual = "auroc" if "auroc" in self.scores else "rmse"
        names = [score] if score else [usual, "intervenability"]
        figure.set_size_inches(4.2 * len(names), 3.2)
        for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
            lines = []
            for _, curve in curves:
                if name not in curve.scores:
                    raise gw.SettingsError(gw.unknown("score", name, curve.scores))
                middle, low, high = curve.scores[name].numpy().T
                lines += axes.plot(curve.counts, middle, marker="o", markersize=3)
                axes.fill_between(curve.counts, low, high, alpha=0.18, linewidth=0)
            axes.set(xlabel="Concepts corrected", ylabel=_TITLES[name])
            axes.locator_params(axis="x", integer=True)
            if name == names[0]:
                axes.legend(lines, [text for text, _ in curves], frameon=False)

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield the measure, the plot and the table."""
        low, high = self.interval
        yield f"Intervenability is {self.value:.3g} ({low:.3g} to {high:.3g})."
        if self.diagnostics.get("share_of_rows_changed") == 0:
            yield "The interventions changed no prediction."
        yield from super().sections()


@gw.saveable("interventions.suggestions")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Suggestions(gw.Explanation):
    """What to check next in each row.

    Attributes:
        concepts: The concepts' names.
        values: (N, K) the expected change of the prediction. NaN for a concept that is known.
    """

    concepts: tuple[str, ...]
    values: Tensor

    @property
    def best(self) -> list[str | None]:
        """Each row's concept to check, or None if no answer would change anything."""
        change, position = self.values.nan_to_num(0).max(1)
        pairs = zip(change.tolist(), position.tolist(), strict=True)
        return [self.concepts[k] if amount > 0 else None for amount, k in pairs]

    def to_frame(self) -> "pd.DataFrame":
        """Give the expected changes, one column for each concept."""
        import pandas as pd

        return pd.DataFrame(self.values.numpy(), index=self.ids, columns=list(self.concepts))

    def draw(self, figure: "Figure", row: int = 0, **options: Any) -> None:
        """Draw the concepts of one row that matter most."""
        values = row_of(self.values, row)
        order = values.nan_to_num(-1).argsort(descending=True)[:_MOST_BARS]
        order = order[~values[order].isnan()].flip(0)
        figure.set_size_inches(5, 1 + 0.24 * len(order))
        axes = figure.subplots()
        places = torch.arange(len(order), device="cpu").numpy()
        axes.barh(places, values[order].numpy(), **options)
        axes.set_yticks(places, [self.concepts[k] for k in order])
        axes.set_xlabel("Expected change of the prediction")
