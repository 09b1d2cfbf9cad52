"""The least change of a row that changes the model's answer."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

import glasswork as gw
from glasswork_cases.changes import Counterfactuals

Names = Sequence[str | int]


def _rows(given: Any) -> gw.Data | None:
    return None if given is None else gw.Data.of(given)


@attrs.frozen(kw_only=True, eq=False)
class Counterfactual(gw.Explainer):
    """The nearest inputs for which the model answers otherwise, checked on the model itself.

    Wachter, Mittelstadt and Russell (2018).
    """

    name = "counterfactual"

    target: Any = gw.setting(
        None, "The class to reach, or a list with one for each row. By default any other class."
    )
    between: tuple[float | None, float | None] | None = gw.setting(
        None, "An interval for a regression's output or the target's probability. None is open."
    )
    reference: gw.Data | None = gw.setting(
        None,
        "Training rows, which a table or series needs. They give each feature's scale and range, "
        "and show integers and dummies.",
        converter=_rows,
    )
    count: int | None = gw.setting(
        None, "Several for each row, on an axis of their own.", at_least=1, at_most=32
    )
    fixed: Names | None = gw.setting(None, "Features that stay as they are, or a mask of a row.")
    increase: Names | None = gw.setting(None, "Features that may only rise.")
    decrease: Names | None = gw.setting(None, "Features that may only fall.")
    ranges: Mapping[str | int, Any] | tuple[float | None, float | None] | None = gw.setting(
        None,
        "What a feature may be changed to: (low, high), or a list of a category's levels. Or one "
        "(low, high) for all.",
    )
    integers: Names | None = gw.setting(None, "More features that hold whole numbers.")
    categories: Sequence[str | int | Names] | None = gw.setting(
        None, "More columns that hold a category's codes. A list among them is one one-hot group."
    )
    scales: Mapping[str | int, float] | float | None = gw.setting(
        None,
        "The change of a number that counts as 1, by feature or for all. By default its median "
        "absolute deviation in the reference.",
    )
    most_changes: int | None = gw.setting(None, "The most features that may change.", at_least=1)
    sparsity: float = gw.setting(0.1, "What each changed feature adds to the distance.", at_least=0)
    diversity: float = gw.setting(
        0.5, "How much dearer it is to change features that an earlier answer changed.", at_least=0
    )
    layer: str | None = gw.setting(None, "Change this layer's activation, not the input.")
    steps: int = gw.setting(60, "The gradient steps for a large input.", at_least=2)
    samples: int = gw.setting(
        2048, "The most random starts for a row of a table where the search fails.", at_least=0
    )
    seed: int = gw.setting(0, "Seeds those starts.", at_least=0)

    def explain(self, model: gw.Model, data: gw.Data) -> Counterfactuals:
        """Explain one batch."""
        from glasswork_cases.solve import solve

        return solve(self, model, data)
