"""What each feature may be, and what a change of it costs: from reference rows and settings."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_cases.goal import interval

if TYPE_CHECKING:
    from glasswork_cases.counterfactual import Counterfactual

Array = NDArray[Any]

_MOST_LEVELS = 1000
_ENOUGH_ROWS = 20  # Fewer reference rows may have just two values by chance.


@attrs.frozen(eq=False)
class Category:
    """Columns that change together, to one of the (levels, columns) `patterns`."""

    columns: list[int]
    patterns: Array

    def within(self, column: int, values: Array) -> "Category":
        """Keep the levels for which this column has one of these values."""
        if column not in self.columns:
            return self
        kept = np.isin(self.patterns[:, self.columns.index(column)], values)
        return Category(self.columns, self.patterns[kept])


class Features:
    """The columns of a table, the features of a series or the channels of an image.

    Attributes:
        axis: The axis of the input along which they lie.
        names: Their names.
        scale: The change of each that counts as a distance of 1.
        low: The least value to which each may be changed.
        high: The greatest.
        whole: Which hold integers.
        categories: A table's categorical columns.
        bounded: Whether every range is finite.
        reference: The reference rows.
    """

    def __init__(
        self, method: "Counterfactual", model: gw.Model, like: Tensor, seen: Tensor | None
    ) -> None:
        """Describe the input `like` of `model`. `seen` is the same input for the reference rows."""
        axes, table = kit.axes_of(like, model), like.ndim == 2
        self.axis = 1 + next(
            (i for i, a in enumerate(axes) if a in ("feature", "channel")), len(axes) - 1
        )
        count = like.shape[self.axis]
        named = model.columns is not None and len(model.columns.names) == count
        self.columns = model.columns if named else None
        self.names = self.columns.names if self.columns else tuple(map(str, range(count)))
        self.scale, self.whole = np.ones(count), np.zeros(count, bool)
        self.low, self.high = np.full(count, -np.inf), np.full(count, np.inf)
        self.reference, cells = seen, None
        if seen is not None:
            if seen.ndim != like.ndim or seen.shape[self.axis] != count:
                raise gw.DataError(
                    f"The reference rows have shape {tuple(seen.shape[1:])}, and the explained "
                    f"rows {tuple(like.shape[1:])}."
                )
            cells = seen.movedim(self.axis, 0).reshape(count, -1).cpu().numpy()
            self._measure(cells)
        elif model.hints.mean and model.hints.std and len(model.hints.mean) == count:
            mean, deviation = np.array(model.hints.mean), np.array(model.hints.std)
            self.low, self.high = -mean / deviation, (1 - mean) / deviation
        self.whole[self.positions(method.integers, "integers")] = True
        self.categories = self._categories(method.categories, cells) if table else []
        if method.categories is not None and not table:
            raise gw.SettingsError("categories= is for tables, with one number in each cell.")
        self._restrict(method.ranges, like.dtype)
        known = self._rescale(method.scales)
        if seen is None and method.layer is None and "feature" in axes:
            self._require_scales(known, method.fixed)
        self.bounded = bool(np.isfinite([self.low, self.high]).all())

    def positions(self, given: Any, setting: str) -> list[int]:
        """Find features by name or position."""
        found = []
        for one in () if given is None else given if _several(given) else [given]:
            one = one.item() if hasattr(one, "item") else one
            if str(one) in self.names:
                found.append(self.names.index(str(one)))
            elif type(one) is int and -len(self.names) <= one < len(self.names):
                found.append(one % len(self.names))
            else:
                raise gw.SettingsError(gw.unknown(f"feature in {setting}=", one, self.names))
        return found

    def _rescale(self, scales: Any) -> list[int]:
        """Apply `scales`. Gives the features whose scale needs no reference."""
        known = [column for each in self.categories for column in each.columns]
        self.scale[known] = 1
        if not (scales is None or hasattr(scales, "items")):
            scales = {name: scales for i, name in enumerate(self.names) if i not in known}
        for name, scale in () if scales is None else scales.items():
            if not (isinstance(scale, numbers.Real) and 0 < float(scale) < math.inf):
                raise gw.SettingsError(f"The scale of {name!r} must be above 0, not {scale!r}.")
            own = self.positions([name], "scales")
            own = next((c.columns for c in self.categories if own[0] in c.columns), own)
            self.scale[own] = scale
            known += own
        return known

    def _require_scales(self, known: list[int], fixed: Any) -> None:
        """Refuse to guess, which would give negative ages and half a diagnosis."""
        if (mask := as_array(fixed)).dtype != bool:
            known = known + self.positions(fixed, "fixed")
        elif mask.shape == (len(self.names),):
            known = known + np.flatnonzero(mask).tolist()
        if unknown := [name for i, name in enumerate(self.names) if i not in known]:
            raise gw.SettingsError(
                f"Nothing tells the scale, range or whole numbers of the features "
                f"{gw.listing(unknown)}. Pass training rows to this method as reference=; gw.wrap "
                "keeps only their typical row. If you have none, give scales= (one number will do "
                "for standardised features), with ranges= and integers= where they apply."
            )

    def _measure(self, cells: Array) -> None:
        """Scale by the median absolute deviation, or if that is 0 by the standard one."""
        for i, column in enumerate(cells):
            if self.columns and self.names[i] in self.columns.levels:
                continue
            if len(column := column[np.isfinite(column)]):
                column.sort()  # Faster than the selection that a median would make.
                self.low[i], self.high[i] = column[[0, -1]]
                self.whole[i] = (column == column.round()).all()
                middle = [(len(column) - 1) // 2, len(column) // 2]
                deviation = np.sort(np.abs(column - column[middle].mean()))[middle].mean()
                self.scale[i] = deviation or max(column.std(), self.whole[i]) or 1
            else:
                self.low[i], self.high[i] = 1, 0  # No value is known to be possible.

    def _categories(self, given: Any, cells: Array | None) -> list[Category]:
        """Collect the declared categories, then the model's, then those seen in `cells`."""
        groups = [
            self.positions(one, "categories")
            for one in (() if given is None else given if _several(given) else [given])
        ]
        found = [Category(group, self._patterns(group, cells)) for group in groups]
        taken = [column for group in groups for column in group]
        if len(set(taken)) < len(taken):
            raise gw.SettingsError("categories= names a column twice.")
        for name, levels in self.columns.levels.items() if self.columns else ():
            if (column := self.names.index(name)) not in taken:
                found.append(Category([column], np.arange(len(levels), dtype=float)[:, None]))
                taken.append(column)
        if cells is None:
            return found
        on, off = cells == self.high[:, None], cells == self.low[:, None]
        binary = (on | off | np.isnan(cells)).all(1) & (self.low < self.high)
        binary &= (cells.shape[1] >= _ENOUGH_ROWS) | ((self.low == 0) & (self.high == 1))
        # A level that the reference lacks is a constant column among its neighbours.
        idle = self.low == self.high
        on[idle], binary[taken], idle[taken] = False, False, False
        start = 0
        while start < len(cells):
            run = self._dummies(start, binary | idle, on) if binary[start] or idle[start] else []
            if binary[run].any():
                found.append(Category(run, self._patterns(run, cells)))
            start += len(run) or 1
        return found

    def _dummies(self, start: int, binary: Array, on: Array) -> list[int]:
        """List the columns from `start` that code one category.

        No two are on at once. And either their names share a prefix, or one is on in every row.
        """
        covered, end = on[start].copy(), start + 1
        while end < len(on) and binary[end] and not (covered & on[end]).any():
            covered, end = covered | on[end], end + 1
        if covered.all():
            return list(range(start, end))
        prefix, mark, _ = self.names[start].partition("_")
        alike = [
            bool(mark) and name.startswith(prefix + mark) for name in self.names[start + 1 : end]
        ]
        return list(range(start, start + 1 + [*alike, False].index(False)))

    def _patterns(self, group: list[int], cells: Array | None) -> Array:
        if cells is None:
            if len(group) < 2:
                names = gw.listing(self.names[i] for i in group)
                raise gw.SettingsError(f"The levels of {names} are unknown: give reference=.")
            return np.eye(len(group))
        rows = cells[group].T
        rows = rows[~np.isnan(rows).any(1)]
        keys = rows @ np.cos(np.arange(len(group)))  # Sorting whole rows is far slower.
        patterns: Array = np.unique(rows[np.unique(keys, return_index=True)[1]], axis=0)
        if len(patterns) > _MOST_LEVELS:
            raise gw.DataError(
                f"{self.names[group[0]]!r} has {len(patterns)} levels; the most is {_MOST_LEVELS}."
            )
        return patterns.astype(float)

    def _restrict(self, ranges: Any, dtype: torch.dtype) -> None:
        """Apply `ranges`: an interval for each number, or the allowed levels of a category."""
        levels = self.columns.levels if self.columns else {}
        if isinstance(ranges, Mapping | None):
            given = [
                (self.positions([name], "ranges"), one) for name, one in (ranges or {}).items()
            ]
        else:
            given = [([i for i, name in enumerate(self.names) if name not in levels], ranges)]
        for name, own in levels.items():
            self.low[self.names.index(name)], self.high[self.names.index(name)] = 0, len(own) - 1
        for columns, allowed in given:
            name = self.names[columns[0]] if len(columns) == 1 else "every feature"
            if name in levels:
                label = kit.Label(name, "categorical", levels[name])
                codes = label.encode(list(allowed) if _several(allowed) else [allowed]).numpy()
                self.categories = [each.within(columns[0], codes) for each in self.categories]
                continue
            ends = _inward(*interval(allowed, f"The range of {name}"), dtype)
            for bound, end in zip((self.low, self.high), ends, strict=True):
                bound[columns] = end if math.isfinite(end) else bound[columns]


def as_array(given: Any) -> Array:
    """Read a list of features, or a mask on any device."""
    return np.array(given.cpu().numpy() if isinstance(given, Tensor) else given)


def _several(given: Any) -> bool:
    return np.iterable(given) and not isinstance(given, str)


def _inward(low: float, high: float, dtype: torch.dtype) -> Sequence[float]:
    """Give the numbers of the model's precision that lie just inside an interval."""
    exact = torch.tensor([low, high], dtype=torch.float64, device="cpu")
    ends = exact.to(dtype)
    outside = torch.stack([ends[0] < exact[0], ends[1] > exact[1]])
    return ends.nextafter(ends.flip(0)).where(outside, ends).tolist()
