"""Each row's group and label. Together they are its cell, numbered `2 * group + label`."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

import glasswork as gw
from glasswork import kit
from glasswork_fairness.score import Score

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

MOST_GROUPS = 100


def _columns(protected: Any) -> dict[str, Any]:
    """Give the attribute's columns by name."""
    if isinstance(protected, Mapping) or hasattr(protected, "columns"):
        return {str(name): values for name, values in protected.items()}
    if isinstance(protected, list) and isinstance(protected[0], tuple | list):
        protected = np.array(protected, dtype=object)
    if getattr(protected, "ndim", 1) == 2:
        protected = tuple(protected.T)
    if isinstance(protected, tuple):
        return {f"protected[{i}]": values for i, values in enumerate(protected)}
    return {str(getattr(protected, "name", None) or "protected"): protected}


def _outcome(y: Any, score: Score) -> tuple[Any, bool]:
    """Give the labels as one column, and whether that says only yes or no to the chosen class."""
    shape = np.shape(y)
    if len(shape) == 2 and shape[1] > 1:
        if hasattr(y, "columns") and score.name in y.columns:
            return y[score.name], True
        if shape[1] != max(score.width, 2):
            raise gw.DataError(f"y has {shape[1]} columns, but the model has {score.width}.")
        return getattr(y, "iloc", y if hasattr(y, "shape") else np.array(y))[:, score.index], True
    return y, score.own_column and not score.exclusive


class Cells(NamedTuple):
    """The coding of rows into cells, read from all of the data so that its parts agree.

    Attributes:
        score: What is decided.
        label: The coding of `y`.
        attributes: The coding of each protected column.
        members: For each group, the tuple of its levels' positions.
    """

    score: Score
    label: kit.Label
    attributes: tuple[kit.Label, ...]
    members: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, model: gw.Model, data: gw.Data, score: Score, positive: Any) -> Self:
        """Read the labels and groups. Every combination of levels that occurs is a group."""
        y, binary = _outcome(data.get("y"), score)
        if binary:
            label = kit.Label.of(y, kind="binary", positive=positive)
        else:
            label = kit.Label.for_model(y, model, score.width, positive=positive)
        parts = [_columns(d.get("protected")) for d in (data, data.validation) if d is not None]
        if list(parts[0]) != list(parts[-1]) and len(parts[0]) + len(parts[-1]) != 2:
            raise gw.DataError(
                f"protected has the columns {[*parts[0]]}, but validation= {[*parts[-1]]}."
            )
        attributes = []
        for name, *columns in zip(parts[0], *(part.values() for part in parts), strict=True):
            own = [kit.Label.of(values, name, kind="categorical").levels for values in columns]
            joined = np.array([level for levels in own for level in levels], dtype=object)
            levels = own[0] if set(own[-1]) <= set(own[0]) else _levels(joined, name)
            attributes.append(kit.Label(name, "categorical", levels))
        codes = np.concatenate([_encode(attributes, part) for part in parts])
        members = tuple(map(tuple, _distinct(codes[(codes >= 0).all(1)])[0].tolist()))
        self = cls(score, label, tuple(attributes), members)
        if not 2 <= len(members) <= MOST_GROUPS:
            advice = "Bin a continuous attribute, or merge rare levels." if members[1:] else ""
            raise gw.DataError(
                f"protected must form 2 to {MOST_GROUPS} groups, but forms {len(members)}: "
                f"{gw.listing(self.names)}. {advice}".strip()
            )
        return self

    @property
    def names(self) -> tuple[str, ...]:
        """The groups' names, in order."""
        return tuple(
            " & ".join(str(a.levels[i]) for a, i in zip(self.attributes, member, strict=True))
            for member in self.members
        )

    def encode(self, data: gw.Data) -> Ints:
        """Give each row's cell, or -1 if its label or group is missing."""
        y, binary = _outcome(data.get("y"), self.score)
        labels = self.label.encode(y).numpy()
        found, rows = _distinct(_encode(self.attributes, _columns(data.get("protected"))))
        numbers = {member: number for number, member in enumerate(self.members)}
        groups = np.array([numbers.get(tuple(member), -1) for member in found.tolist()])[rows]
        cells = 2 * groups + (labels == (1 if binary else self.score.index))
        coded: Ints = np.where((groups < 0) | np.isnan(labels), -1, cells)
        return coded

    def complete(self, data: gw.Data) -> gw.Data:
        """Drop the rows that have no cell, where rows can be addressed."""
        known = self.encode(data) >= 0
        if not known.any():
            raise gw.DataError("No row has both its label and its protected attribute.")
        return data if known.all() or data.size is None else data.take(known)


def _levels(values: Any, name: str) -> tuple[Any, ...]:
    return kit.Label.of(values, name, kind="categorical").levels


def _encode(attributes: Any, columns: Mapping[str, Any]) -> Ints:
    """Give the (N, columns) positions of the levels, with -1 for a gap."""
    pairs = zip(attributes, columns.values(), strict=True)
    codes: Floats = np.stack([attribute.encode(values).numpy() for attribute, values in pairs], 1)
    return np.nan_to_num(codes, nan=-1).astype(np.int64)


def _distinct(codes: Ints) -> tuple[Ints, Ints]:
    """Give the different rows in order, and each row's position among them."""
    positions = np.zeros(len(codes), np.int64)
    for column in codes.T:
        joined = positions * (column.max(initial=0) + 2) + column + 1
        _, first, positions = np.unique(joined, return_index=True, return_inverse=True)
    return codes[first], positions
