"""What the editors report, and what one intervention did."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import attrs
from torch import Tensor

import glasswork as gw
from glasswork import kit

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_CONCEPTS, _MOST_CLASSES = 40, 8


def row_of(values: Tensor, row: int) -> Tensor:
    """Pick the row to draw."""
    if not isinstance(row, int) or not -len(values) <= row < len(values):
        raise gw.SettingsError(f"row must be a position below {len(values)}, not {row!r}.")
    return values[row]


@gw.saveable("interventions.probe_report")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class ProbeReport(gw.Explanation):
    """How well a layer encodes each concept, on held-out rows.

    Attributes:
        layer: The probed layer.
        layers: The probe's mean held-out loss at each layer that was tried.
        scores: By concept, its `auroc`, `aupr` and `brier`, or `rmse` and `r2`, and its `rows`.
        encoded: The concepts that the probe predicts better than their base rate does, by more
            than two standard errors.
        movable: The concepts whose contradiction, on its own, moves the layer in some row.
    """

    layer: str
    layers: Mapping[str, float]
    scores: Mapping[str, Mapping[str, float]]
    encoded: tuple[str, ...]
    movable: tuple[str, ...]

    def to_frame(self) -> "pd.DataFrame":
        """Give one row for each concept."""
        import pandas as pd

        frame = pd.DataFrame.from_dict(dict(self.scores), orient="index").rename_axis("concept")
        frame = frame.dropna(axis=1, how="all")
        names = frame.index
        return frame.assign(encoded=names.isin(self.encoded), movable=names.isin(self.movable))

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield the findings, the plot and the table."""
        yield f"Layer {self.layer} encodes {len(self.encoded)} of {len(self.scores)} concepts."
        if absent := [name for name in self.scores if name not in self.encoded]:
            yield f"The held-out rows give no evidence that it encodes {gw.listing(absent, 20)}."
        if stuck := [name for name in self.scores if name not in self.movable]:
            yield f"On their own, these move nothing: {gw.listing(stuck, 20)}."
        yield from super().sections()

    def draw(self, figure: "Figure") -> None:
        """Draw each concept's score (the weakest 40), and the layers if several were tried."""
        several = len(self.layers) > 1
        bars = max(min(len(self.scores), _MOST_CONCEPTS), len(self.layers))
        figure.set_size_inches(8.4 if several else 5, max(2.4, 1 + 0.2 * bars))
        left, *right = figure.subplots(1, 1 + several, squeeze=False)[0]
        self._draw_scores(left)
        for axes in right:
            colours = ["C0" if name == self.layer else "0.7" for name in self.layers]
            axes.barh(range(len(colours)), list(self.layers.values()), color=colours)
            axes.set_yticks(range(len(colours)), list(self.layers))
            axes.set(xlabel="Held-out loss of the probe", title="Layers tried")
            axes.invert_yaxis()

    def _draw_scores(self, axes: "Axes") -> None:
        quality = {
            name: score["r2"] if math.isnan(score["auroc"]) else score["auroc"]
            for name, score in self.scores.items()
        }
        names = sorted(quality, key=lambda n: (not math.isnan(quality[n]), quality[n]))
        names = names[:_MOST_CONCEPTS]
        colours = ["C0" if name in self.encoded else "0.7" for name in names]
        axes.barh(range(len(names)), [quality[name] for name in names], color=colours)
        axes.set_yticks(range(len(names)), names)
        measured = any(not math.isnan(score["r2"]) for score in self.scores.values())
        axes.set_xlabel(f"Held-out AUROC{' or R²' * measured} (grey: not encoded)")
        axes.set(xlim=(0, 1), title=f"Concepts in layer {self.layer}")


@gw.saveable("interventions.tuning_report")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class TuningReport(ProbeReport):
    """The probe's report, with what fine-tuning did on the held-out rows.

    Attributes:
        before: The `loss` and `quality` (AUROC, or R² of a regression) without interventions, and
            `intervened_loss` and `intervened_quality` with them.
        after: The same, once tuned.
        history: The losses by epoch. If `best` is 0, the weights are unchanged.
    """

    before: Mapping[str, float]
    after: Mapping[str, float]
    history: kit.History

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield the effect of fine-tuning, and then the probe's report."""
        import pandas as pd

        if not self.history.best:
            yield "No epoch improved on the held-out rows, so the network's weights are unchanged."
        yield pd.DataFrame({"before": dict(self.before), "after": dict(self.after)})
        yield from super().sections()


@gw.saveable("interventions.intervention")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Intervention(gw.Explanation):
    """What an intervention did. Its diagnostics tell, by row, if it `moved` and `converged`.

    Attributes:
        before: (N, classes) the probabilities, or a regression's values, without it.
        after: The same, with it.
        classes: Their names, if known.
        given: (N, W) the concept values that were given, and NaN for the rest.
        concepts_before: (N, W) what the probe read.
        concepts_after: (N, W) what it reads after the edit.
        columns: The names of those W columns.
    """

    before: Tensor
    after: Tensor
    classes: tuple[str, ...] | None
    given: Tensor
    concepts_before: Tensor
    concepts_after: Tensor
    columns: tuple[str, ...]

    def _names(self) -> tuple[str, ...]:
        return self.classes or tuple(map(str, range(self.after.shape[1])))

    def to_frame(self) -> "pd.DataFrame":
        """Give, for each row, the class that is likeliest after it, and how that changed."""
        import pandas as pd

        top = self.after.argmax(1, keepdim=True)
        columns = {
            "class": [self._names()[i] for i in top[:, 0].tolist()],
            "before": self.before.gather(1, top)[:, 0].numpy(),
            "after": self.after.gather(1, top)[:, 0].numpy(),
            **{key: flags.numpy() for key, flags in self.diagnostics.items()},
        }
        return pd.DataFrame(columns, index=self.ids)

    def draw(self, figure: "Figure", row: int = 0) -> None:
        """Draw one row's concepts and classes, before and after. A star marks what was given."""
        given = ~row_of(self.given, row).isnan()
        marked = [name + " *" * int(flag) for name, flag in zip(self.columns, given, strict=True)]
        moves = (self.concepts_after[row] - self.concepts_before[row]).abs()
        classes = self.after[row].maximum(self.before[row])
        panels = (
            ("Concepts", self.concepts_before, self.concepts_after, marked, moves + 1e9 * given),
            ("Prediction", self.before, self.after, self._names(), classes),
        )
        figure.set_size_inches(8.4, 3.4)
        for axes, (title, *pair, names, rank) in zip(figure.subplots(1, 2), panels, strict=True):
            shown = rank.argsort(descending=True)[:_MOST_CLASSES].tolist()
            for offset, text, values in zip((-0.2, 0.2), ("before", "after"), pair, strict=True):
                places = [i + offset for i in range(len(shown))]
                axes.barh(places, values[row, shown].numpy(), 0.4, label=text)
            axes.set_yticks(range(len(shown)), [names[i] for i in shown])
            axes.set_title(title)
            axes.invert_yaxis()
        axes.legend(frameon=False)
