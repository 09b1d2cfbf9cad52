"""Measuring the gap between groups."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork_fairness import others
from glasswork_fairness import rates as stats
from glasswork_fairness.groups import Cells, Floats, Ints
from glasswork_fairness.rates import COMPARED, RATES, TITLES, Metric
from glasswork_fairness.score import Decision, scored
from glasswork_fairness.settings import IntervalMethod

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@gw.saveable("fairness.estimate")
@attrs.frozen
class Estimate:
    """A value with its interval. All three are NaN if it is undefined."""

    value: float
    low: float
    high: float

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "undefined"
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


@gw.saveable("fairness.group_rates")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class GroupRates(gw.Explanation):
    """How often each group gets the positive decision.

    Attributes:
        metric: The metric of `gap`.
        label: The name of the class that is decided.
        threshold: The probability above which it is decided, or None for the likeliest class.
        groups: The groups' names.
        counts: (group, label, decision) numbers of rows.
        rates: (group, rate) selection, true positive and false positive rates. NaN is undefined.
        intervals: (group, rate, 2) lower and upper ends.
        gaps: The gap by each of the three metrics.
        accuracy: Balanced accuracy over all groups.
    """

    metric: Metric
    label: str
    threshold: float | None
    groups: tuple[str, ...]
    counts: Ints
    rates: Floats
    intervals: Floats
    gaps: dict[str, Estimate]
    accuracy: Estimate

    @classmethod
    def of(
        cls, method: IntervalMethod, cells: Cells, seen: "Decided", cut: float | None, rows: int
    ) -> Self:
        """Summarise the decisions, which were made for `rows` rows less the incomplete ones."""
        size, level = len(cells.members), method.confidence
        counts, rates = seen.rates(size, method.min_count)
        draws = stats.resample(seen.outcomes, seen.subjects, size, method.samples, method.seed)
        drawn, accuracy = stats.rates_of(draws), stats.accuracy_of(counts)
        low, high = stats.interval(drawn, level)
        intervals = np.stack([np.minimum(low, rates), np.maximum(high, rates)], -1)

        def estimate(value: Any, ends: Any) -> Estimate:
            return Estimate(
                *map(float, (value, np.minimum(ends[0], value), np.maximum(ends[1], value)))
            )

        gaps = {
            metric: estimate(
                stats.gap_of(rates[i]), stats.gap_interval(rates[i], drawn[:, i], level)
            )
            for metric, i in COMPARED.items()
        }
        lacking = np.isnan(rates[COMPARED[method.metric]]).any(0)
        return cls(
            dims=("group", "rate"),
            metric=method.metric,
            label=cells.score.name,
            threshold=None if cut is None else 0.5 + math.tanh(cut / 2) / 2,
            groups=cells.names,
            counts=counts,
            rates=rates.T,
            intervals=intervals.swapaxes(0, 1),
            gaps=gaps,
            accuracy=estimate(accuracy, stats.interval(stats.accuracy_of(draws), level)),
            diagnostics={
                "confidence": level,
                "rows": len(seen.outcomes),
                "incomplete_rows": rows - len(seen.outcomes),
                "undefined_groups": tuple(np.array(cells.names)[lacking].tolist()),
            },
        )

    @property
    def gap(self) -> Estimate:
        """The gap by `metric`."""
        return self.gaps[self.metric]

    def summary(self) -> str:
        """Say what was found."""
        signed = len(self.groups) == 2 and self.metric != "odds"
        between = " minus ".join(self.groups) if signed else "largest between any two groups"
        text = (
            f"The {TITLES[self.metric]} gap for {self.label} ({between}) is {self.gap}, at a "
            f"balanced accuracy of {self.accuracy}, on {self.diagnostics['rows']} rows."
        )
        if lacking := self.diagnostics["undefined_groups"]:
            text += f" Too few rows to compare: {gw.listing(lacking)}."
        if incomplete := self.diagnostics["incomplete_rows"]:
            text += f" Left out for a missing label or group: {incomplete} rows."
        return text

    def __repr__(self) -> str:
        return f"GroupRates({self.summary()})"

    def to_frame(self) -> "pd.DataFrame":
        """Return a line for each group: its counts, and each rate with its interval."""
        import pandas as pd

        columns: dict[str, Any] = {
            "rows": self.counts.sum((1, 2)),
            "positives": self.counts[:, 1].sum(1),
            "selected": self.counts[:, :, 1].sum(1),
        }
        for i, rate in enumerate(RATES):
            columns[f"{rate}_rate"] = self.rates[:, i]
            columns[f"{rate}_low"], columns[f"{rate}_high"] = self.intervals[:, i].T
        return pd.DataFrame(columns, index=pd.Index(self.groups, name="group"))

    def draw(self, figure: "Figure", *args: Any, **options: Any) -> None:
        """Draw each group's three rates, with their intervals and counts."""
        from glasswork_fairness import plot

        plot.group_rates(figure, self)

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield the summary, the picture and the table."""
        yield self.summary()
        yield from super().sections()


class Decided(NamedTuple):
    """For each complete row, `2 * cell + decision`, its subject's number and the other answers."""

    outcomes: Ints
    subjects: Ints
    others: Tensor | None = None

    @classmethod
    def by(cls, model: gw.Model, data: gw.Data, cells: Cells, cut: float | None) -> Self:
        """Decide at the log-odds `cut`, or for the likeliest class, in one pass over the data."""
        decisions, found, subjects, answers = [], [], [], []
        with torch.no_grad(), gw.progress("fairness", data.size) as advance:
            for batch in model.batches(data):
                output = torch.cat(list(outputs(model, batch.x)))
                scores = cells.score(output)
                chosen = output.argmax(1) == cells.score.index if cut is None else scores > cut
                decisions.append(chosen.long().masked_fill(scores.isnan(), -1))
                if others.exist(cells.score) and data.size is not None:
                    answers.append(others.log_probabilities(cells.score, output).argmax(-1).cpu())
                if data.size is None:  # Such a loader may come in another order each time.
                    found.append(cells.encode(batch))
                    subjects += list(np.asarray(batch.subject)) if batch.has("subject") else []
                advance(len(batch))
        decided = torch.cat(decisions).cpu().numpy()
        coded = np.concatenate(found or [cells.encode(data)])
        require_scores(data, (decided < 0) & (coded >= 0))
        numbers = (gw.Data(coded, subject=np.array(subjects)) if subjects else data).subjects()
        outcomes = (2 * coded + decided)[coded >= 0]
        return cls(outcomes, numbers[coded >= 0], torch.cat(answers) if answers else None)

    def rates(self, groups: int, least: int) -> tuple[Ints, Floats]:
        """Give the (group, label, decision) counts, and the (3, groups) rates where defined."""
        counts = np.bincount(self.outcomes, minlength=4 * groups).reshape(groups, 2, 2)
        known = stats.defined(self.outcomes // 2, self.subjects, groups, least)
        return counts, np.where(known, stats.rates_of(counts), np.nan)


def outputs(model: gw.Model, x: Any) -> Iterator[Tensor]:
    """Yield the outputs for prepared rows, a pass at a time."""
    return model.in_batches(lambda rows: model.forward(gw.tree.take(x, rows)), gw.tree.count(x), x)


def require_scores(data: gw.Data, missing: Any) -> None:
    """Refuse rows for which the model gave no number."""
    if missing.any():
        raise gw.DataError(
            f"The model's output is NaN for rows {gw.listing(np.sort(data.get('ids')[missing]))}. "
            "Look there for missing or infinite inputs."
        )


def cut_of(model: gw.Model, cells: Cells, threshold: float | None) -> float | None:
    """Give the log-odds above which the model decides, or None if it takes the likeliest class."""
    if threshold is not None:
        return math.log(threshold / (1 - threshold))
    if (repair := Decision.of(model)) and repair.score.index == cells.score.index:
        return repair.cut
    return None if cells.score.exclusive and cells.score.width > 2 else 0.0


THRESHOLD = (
    "The probability above which the class is decided. By default a repaired model's tuned "
    "threshold, and otherwise the likeliest class (0.5 for a binary or multilabel model)."
)


@attrs.frozen(kw_only=True, eq=False)
class Fairness(IntervalMethod, gw.Explainer):
    """Rates for each group, and the gaps between them, with bootstrap intervals."""

    name: ClassVar[str] = "fairness"
    rowwise: ClassVar[bool] = False

    threshold: float | None = gw.setting(None, THRESHOLD, above=0, below=1)

    def explain(self, model: gw.Model, data: gw.Data) -> GroupRates:
        """Measure the model on all rows."""
        cells = self.cells(model := scored(model), data)
        cut = cut_of(model, cells, self.threshold)
        decided = Decided.by(model, cells.complete(data), cells, cut)
        return GroupRates.of(self, cells, decided, cut, len(data))
