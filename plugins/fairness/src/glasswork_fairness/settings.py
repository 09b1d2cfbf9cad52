"""The settings that the four methods share."""

from typing import Any, ClassVar

import attrs
import numpy as np

import glasswork as gw
from glasswork_fairness.groups import Cells, Floats, Ints
from glasswork_fairness.rates import COMPARED, RATES, Metric, by_rate
from glasswork_fairness.score import Score


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


@attrs.frozen(kw_only=True, eq=False)
class GroupMethod(gw.Method):
    """A method that compares the decisions for groups of rows."""

    needs: ClassVar[tuple[str, ...]] = ("y", "protected")

    metric: Metric = gw.setting(
        "spd",
        "Statistical parity ('spd'), equal opportunity ('eod') or equalised odds ('odds').",
        converter=_lower,
    )
    target: int | str | None = gw.setting(
        None, "The class or label that is decided. A binary model's default is its class 1."
    )
    positive: Any = gw.setting(None, "The value of `y` that is class 1, where that is unclear.")
    min_count: int = gw.setting(
        5, "A rate that rests on fewer rows, or subjects, is undefined.", at_least=1
    )

    def cells(self, model: gw.Model, data: gw.Data) -> Cells:
        """Read what is decided, and the groups."""
        return Cells.of(model, data, Score.of(model, data, self.target), self.positive)

    def require_two_groups(self, names: tuple[str, ...], sizes: Floats | Ints, known: Any) -> None:
        """Refuse rows on which the gap is undefined."""
        for rate in COMPARED[self.metric]:
            if np.count_nonzero(known[rate]) < 2:
                counts = zip(names, by_rate(sizes)[rate], strict=True)
                raise gw.DataError(
                    f"The {RATES[rate].replace('_', ' ')} rate is undefined for all but one group, "
                    f"or all. It needs {self.min_count} rows (or subjects) a group"
                    f"{['', ' with the label', ' without the label'][rate]}, and there are: "
                    f"{gw.listing(f'{name}: {count:.0f}' for name, count in counts)}."
                )


@attrs.frozen(kw_only=True, eq=False)
class IntervalMethod(GroupMethod):
    """A method that also gives intervals."""

    confidence: float = gw.setting(0.95, "The level of the intervals.", above=0, below=1)
    samples: int = gw.setting(2000, "Bootstrap draws.", at_least=100, at_most=100_000)
    seed: int = gw.setting(0, "Seeds every random draw.", at_least=0)
