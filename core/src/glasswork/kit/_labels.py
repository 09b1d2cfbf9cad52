"""One column of labels as users write it, and the numbers that stand for it."""

import math
import numbers
import re
from collections.abc import Sequence
from typing import Any, Literal, Self, get_args

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import glasswork as gw
from glasswork._rows import keys as spelled

LabelKind = Literal["binary", "categorical", "continuous"]
Key = float | str | None

_MISSING = {"", "nan", "na", "n/a", "<na>", "nat", "null", "?"}
_PAIRS: tuple[tuple[Key, Key], ...] = (
    *((0.0, 1.0), (-1.0, 1.0), ("no", "yes"), ("false", "true"), ("n", "y")),
    *(("negative", "positive"), ("neg", "pos"), ("absent", "present")),
)
_POLARITY = {key: side for pair in _PAIRS for side, key in enumerate(pair)}
_NEGATION = re.compile(r"(?:no|not|non|without)[ _-]+(.+)")
_FEW_LEVELS, _MOST_LEVELS = 10, 10_000


def key_of(value: Any) -> Key:
    """Reduce a cell to what identifies it: a number, text without case or padding, or None."""
    if not isinstance(value, numbers.Real | np.bool_):
        text = "" if value is None else " ".join(str(value).split()).casefold()
        if text in _MISSING:
            return None
        try:
            value = float(text)
        except ValueError:
            return text
    return None if math.isnan(value) else float(value)


def column(values: Any, name: str) -> NDArray[Any]:
    """Give a tensor, array, series, list or single value as a vector of numbers or objects."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise gw.DataError(f"{name} must hold one value a row: {error}") from error
    if array.ndim > 1 and array.size != len(array):
        raise gw.DataError(f"{name} must hold one value a row, but has shape {array.shape}.")
    return (array if array.dtype.kind in "biuf" else array.astype(object)).reshape(-1)


def subject_keys(data: gw.Data) -> list[str]:
    """Name each row's subject, so that a patient has one name in all sets of rows."""
    given = spelled(data.get("subject"))
    return ["\t".join(row) for row in given.reshape(len(given), -1).tolist()]


def _distinct(cells: NDArray[Any]) -> tuple[list[Any], NDArray[np.intp]]:
    """List the different cells, and each row's position among them."""
    if cells.dtype != object:
        found, inverse = np.unique(cells, return_inverse=True)
        return found.tolist(), inverse
    seen: dict[str, int] = {}
    inverse = np.array([seen.setdefault(str(cell), len(seen)) for cell in cells], np.intp)
    return list(cells[np.unique(inverse, return_index=True)[1]]), inverse


def _plain(value: Any, key: float | str) -> Any:
    """Give a level in a form that files can hold."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(key, str):
        return " ".join(str(value).split())
    return int(key) if key.is_integer() else key


@gw.saveable("glasswork.label")
@attrs.frozen
class Label:
    """The coding of a target or of one concept.

    A code is 0 or 1 for a binary label, the level's position for a categorical one, and the value
    itself for a continuous one. A missing label is NaN. Letter case and padding do not matter.

    Attributes:
        name: The label's name.
        kind: `"binary"`, `"categorical"` or `"continuous"`.
        levels: The classes in order. A binary label has the negative and then the positive one.
        mean: Of a continuous label.
        scale: Its standard deviation, or 1 if it is constant.
    """

    name: str
    kind: LabelKind
    levels: tuple[Any, ...] = ()
    mean: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(
        cls, values: Any, name: str = "y", *, kind: str | None = None, positive: Any = None
    ) -> Self:
        """Read the kind and the levels from the values.

        Two values are binary only if it is clear which is positive: 0/1, booleans, yes/no,
        present/absent, "x"/"no x", or as `positive` says. Otherwise they are categorical, or an
        error under `kind="binary"`. Text is categorical. So are whole numbers with up to ten
        values, and integers that count up from 0 or 1 without a gap. Other numbers are continuous.
        """
        if kind is not None and kind not in get_args(LabelKind):
            raise gw.SettingsError(gw.unknown(f"kind of {name}", kind, get_args(LabelKind)))
        cells = column(values, name)
        found: dict[Any, Any] = {}
        for value in _distinct(cells)[0]:
            if (key := key_of(value)) is not None:
                found.setdefault(key, _plain(value, key))
        if not found:
            raise gw.DataError(f"{name} has no labels: every row is missing.")
        declared = getattr(getattr(values, "dtype", None), "categories", None)
        order = {key_of(level): i for i, level in enumerate(() if declared is None else declared)}
        keys = sorted(found, key=lambda k: (order.get(k, 0), isinstance(k, str), k))
        if kind == "binary" or positive is not None or kind is None:
            if kind not in (None, "binary"):
                raise gw.SettingsError(f"positive= is for binary labels, but {name} is {kind}.")
            if pair := _pair({key: found[key] for key in keys}, name, kind, positive):
                return cls(name, "binary", pair)
        if kind == "continuous" or (kind is None and not order and _measured(keys, cells, name)):
            codes = cls(name, "continuous").encode(cells).numpy()
            mean, scale = float(np.nanmean(codes)), float(np.nanstd(codes))
            return cls(name, "continuous", (), mean, scale if scale > 1e-6 * abs(mean) else 1.0)
        if len(keys) > _MOST_LEVELS:
            raise gw.DataError(f"{name} has {len(keys)} classes; the most is {_MOST_LEVELS}.")
        return cls(name, "categorical", tuple(found[key] for key in keys))

    @classmethod
    def for_model(cls, values: Any, model: gw.Model, width: int, *, positive: Any = None) -> Self:
        """Code targets as a model's default output does, which has `width` columns.

        Values are the model's class names or their positions. A model with one or two columns is
        binary, and `positive` says which value is its class 1 where nothing else does.
        """
        if model.kind == "values":
            return cls.of(values, kind="continuous")
        keys = {key_of(value) for value in _distinct(column(values, "y"))[0]} - {None}
        names, count = model.classes or (), max(width, 2)
        kind: LabelKind = "binary" if count == 2 else "categorical"
        if len(names) == count and positive is None:
            if keys <= set(map(key_of, names)) or keys <= set(range(count)):
                named = all(isinstance(key_of(name), str) for name in names)
                fits = named or keys <= set(map(key_of, names))
                return cls("y", kind, names if fits else tuple(range(count)))
            if count > 2 or set(map(key_of, names)) - {"label_0", "label_1", 0, 1}:
                cls("y", kind, names).encode(values)  # Names the row that does not fit.
        if count == 2:
            return cls.of(values, kind="binary", positive=positive)
        if not keys <= set(range(count)):
            raise gw.DataError(
                f"y holds {gw.listing(sorted(map(str, keys - set(range(count)))))}, but the "
                f"model's classes are 0 to {count - 1}. Name them with gw.wrap(model, classes=...)."
            )
        return cls("y", kind, tuple(range(count)))

    @property
    def width(self) -> int:
        """The number of columns in which a network predicts it."""
        return len(self.levels) if self.kind == "categorical" else 1

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The levels as text, for `gw.Output`."""
        return tuple(map(str, self.levels)) or None

    def encode(self, values: Any, *, soft: bool = False) -> Tensor:
        """Give the (N,) codes in float64, on the CPU.

        Where the levels are text, a number is a level's position. With `soft`, a binary label may
        also be a probability.
        """
        cells = column(values, self.name)
        codes: NDArray[Any]
        if self.kind == "continuous" and cells.dtype != object:
            codes = cells.astype(float)
        else:
            found, inverse = _distinct(cells)
            known = {key_of(level): float(i) for i, level in enumerate(self.levels)}
            codes = np.array([self._code(key_of(cell), known, soft) for cell in found])[inverse]
        if len(wrong := np.flatnonzero(np.isinf(codes))):
            wanted = gw.listing(map(repr, self.levels)) or "finite numbers"
            extra = ", or a probability" if soft and self.kind == "binary" else ""
            raise gw.DataError(
                f"{self.name} is {cells.tolist()[wrong[0]]!r} in row {wrong[0]}, but takes only "
                f"{wanted}{extra}."
            )
        return torch.from_numpy(codes)

    def _code(self, key: Key, known: dict[Key, float], soft: bool) -> float:
        """Code one cell, as infinity if it does not belong."""
        if key is None or key in known:
            return known.get(key, math.nan)
        if self.kind == "continuous":
            return key if isinstance(key, float) else math.inf
        if self.kind == "binary" and [_POLARITY.get(k) for k in known] == [0, 1]:
            if key in _POLARITY and key != -1:
                return _POLARITY[key]
        elif not all(isinstance(k, str) for k in known):
            return math.inf
        key = {"false": 0.0, "true": 1.0}.get(str(key), key)
        if isinstance(key, str):
            return math.inf
        probability = soft and self.kind == "binary" and 0 <= key <= 1
        return key if probability or key in range(len(known)) else math.inf


def _pair(found: dict[Any, Any], name: str, kind: str | None, positive: Any) -> tuple[Any, ...]:
    """Give the negative and the positive level, or nothing if that is unclear and may stay so."""
    keys = list(found)
    if positive is not None:
        if (key := key_of(positive)) not in found:
            raise gw.SettingsError(gw.unknown(f"class of {name}", positive, found.values()))
        if len(keys) == 2:
            return found[keys[1 - keys.index(key)]], found[key]
    elif all(key in _POLARITY for key in keys) and not {-1, 0} <= set(keys):
        usual = next(pair for pair in _PAIRS if keys[0] in pair)
        spare = (False, True) if isinstance(found[keys[0]], bool) else usual
        sides = {_POLARITY[key]: found[key] for key in reversed(keys)}
        return tuple(sides.get(i, _plain(spare[i], usual[i] or 0.0)) for i in (0, 1))
    elif len(keys) == 2:
        for negative, other in (keys, keys[::-1]):
            if (match := _NEGATION.fullmatch(str(negative))) and match[1] == other:
                return found[negative], found[other]
    if kind is None and positive is None:
        return ()
    shown = gw.listing(map(repr, found.values()))
    if len(keys) != 2:
        raise gw.DataError(f"{name} must have two classes, but holds {shown}.")
    raise gw.DataError(
        f"{name} holds {shown}, and it is unclear which is the positive class. "
        "Say so with positive=, or give booleans."
    )


def _measured(keys: Sequence[float | str], cells: NDArray[Any], name: str) -> bool:
    """Tell measurements from class numbers."""
    values = [key for key in keys if isinstance(key, float)]
    if len(values) < len(keys):
        if len(values) > _FEW_LEVELS:
            text = gw.listing(repr(key) for key in keys if isinstance(key, str))
            raise gw.DataError(f"{name} mixes numbers with text: {text}. Leave gaps empty.")
        return False
    if not all(value.is_integer() for value in values):
        return True
    counts_up = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    if len(values) > _FEW_LEVELS and counts_up and cells.dtype.kind not in "iu":
        raise gw.DataError(
            f"{name} holds the whole numbers {values[0]:g} to {values[-1]:g}, which may be classes "
            "or measurements. Say its kind: 'categorical' or 'continuous'."
        )
    return len(values) > _FEW_LEVELS and not counts_up
