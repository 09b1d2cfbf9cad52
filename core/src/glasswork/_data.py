"""Inputs with their labels."""

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from glasswork._errors import DataError, SettingsError, listing, unknown
from glasswork._rows import Stream, as_array, is_raw, join, keys, length, plain, select

LABELS = ("y", "concepts", "protected", "time", "event", "subject")
_ROLES = ("x", *LABELS, "ids")


def _as_rows(x: Any) -> Any:
    if is_raw(x):
        return [x]
    if isinstance(x, tuple) and x and all(map(is_raw, x)):
        return list(x)
    return x


@attrs.frozen(eq=False, repr=False, slots=False)
class Data:
    """Inputs, with whatever is known about each row. Fields are kept as given, aligned by position.

    Attributes:
        x: A tensor, array, data frame, dict or tuple of them, list of texts or images, `Dataset`
            or `DataLoader`.
        y: Labels or regression targets.
        concepts: Concept labels, one column each.
        protected: The protected attribute, in one column or several.
        time: Observed times. Runs shaped (runs, steps, ...) may share one row of them.
        event: Whether the event was seen at `time`.
        subject: Marks the rows of one patient. Splits keep them together.
        ids: Row ids for results. By default a frame's index, or the rows' positions.
        fields: What the items of a `Dataset` or `DataLoader` are, such as `("x", "y")`. Name `"x"`
            several times for a model with several inputs, and use None to skip an item.
        validation: Rows that `hold_out` returns in place of a random part.
    """

    x: Any = attrs.field(converter=_as_rows)
    y: Any = attrs.field(default=None, kw_only=True)
    concepts: Any = attrs.field(default=None, kw_only=True)
    protected: Any = attrs.field(default=None, kw_only=True)
    time: Any = attrs.field(default=None, kw_only=True)
    event: Any = attrs.field(default=None, kw_only=True)
    subject: Any = attrs.field(default=None, kw_only=True)
    ids: Any = attrs.field(
        default=None, kw_only=True, converter=attrs.converters.optional(as_array)
    )
    fields: Sequence[str | None] | None = attrs.field(default=None, kw_only=True)
    validation: "Data | None" = attrs.field(default=None, kw_only=True)
    _window: tuple[int, int | None] | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        for name in self.fields or ():
            if name is not None and name not in _ROLES:
                raise DataError(unknown("field", name, _ROLES))
        if self.fields is not None and (self._stream is None or "x" not in self.fields):
            raise DataError("fields= describes a Dataset or DataLoader, and must name 'x'.")
        if self._stream is None and self.size is None:
            raise DataError(
                f"x must hold rows, but is {type(self.x).__name__}. Give a tensor, array, data "
                "frame, dict or tuple of them, list of texts or images, Dataset or DataLoader."
                + " For one row of a table, pass pd.DataFrame([row])."
                * isinstance(self.x, Mapping)
            )
        if self.size == 0:
            raise DataError("x has no rows.")
        if self.time is not None:
            first = next(iter(self.x.values())) if isinstance(self.x, Mapping) else self.x
            shape: tuple[int, ...] = getattr(first, "shape", ())
            shared = len(shape) > 2 and shape[0] != shape[1] == length(self.time, "time")
            if shared and (steps := as_array(self.time)).ndim == 1:
                object.__setattr__(self, "time", np.tile(steps, (shape[0], 1)))
        for name, value in self._beside.items():
            if isinstance(self.x, DataLoader) or self.size is None:
                raise DataError(
                    f"{name}= cannot stand beside a loader, which may shuffle. Let the loader "
                    f"yield it, and say so with fields=('x', {name!r})."
                )
            if isinstance(value, str):
                raise DataError(f"{name}= takes values, such as frame[{value!r}], not a name.")
            if (rows := length(value, name)) != self.size:
                raise DataError(f"x has {self.size} rows, but {name} has {rows or 'none'}.")
            if hasattr(value, "iloc") and hasattr(self.x, "iloc"):
                ours, theirs = self.x.index, value.index
                if not ours.equals(theirs) and set(ours) == set(theirs):
                    raise DataError(
                        f"x and {name} have the same index in a different order. Align them, "
                        f"with {name}.loc[x.index], or pass {name}.to_numpy() to go by position."
                    )

    @classmethod
    def of(cls, data: Any) -> "Data":
        """Accept a Data or a bare input."""
        return data if isinstance(data, Data) else cls(data)

    def replace(self, **changes: Any) -> "Data":
        """Return the same rows with some fields changed."""
        return attrs.evolve(self, **changes)

    @functools.cached_property
    def _stream(self) -> Stream | None:
        if isinstance(self.x, Dataset | DataLoader):
            return Stream.of(self.x)
        return self.x if isinstance(self.x, Stream) else None

    @property
    def _beside(self) -> dict[str, Any]:
        return {name: value for name in _ROLES[1:] if (value := getattr(self, name)) is not None}

    @property
    def streamed(self) -> bool:
        """Whether `x` is read batch by batch, from a Dataset or DataLoader."""
        return self._stream is not None

    @functools.cached_property
    def size(self) -> int | None:
        """The number of rows, or None for a loader that can only be read through."""
        if self._stream is None:
            return length(self.x, "x")
        return None if self._stream.indices is None else len(self._stream.indices)

    def __len__(self) -> int:
        return self.size or len(self.get("ids"))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Data({self.size or 'streamed'} rows: {', '.join(['x', *self._beside])})"

    def has(self, name: str) -> bool:
        """Tell whether a field was given, beside `x` or by a loader."""
        if getattr(self, name) is not None or self._stream is None:
            return getattr(self, name) is not None
        return name in self.fields if self.fields else next(self.batches(1)).has(name)

    def get(self, name: str) -> Any:
        """Return a field for all rows. A loader is read through once for all of its labels."""
        if (value := getattr(self, name)) is not None:
            return value
        if name == "ids" and self._stream is None:
            return np.asarray(self.x.index) if hasattr(self.x, "iloc") else np.arange(len(self))
        if name != "ids" and not self.has(name):
            raise DataError(f"This needs {name}: pass gw.Data(x, {name}=...).")
        return self._gathered[name]

    @functools.cached_property
    def _gathered(self) -> dict[str, Any]:
        parts = [batch._beside for batch in self.batches(64)]
        return {name: join([part[name] for part in parts]) for name in parts[0]}

    def take(self, rows: slice | Sequence[int] | NDArray[Any] | Tensor) -> "Data":
        """Select rows by position or by a boolean mask. They keep their ids."""
        if not isinstance(rows, slice):
            rows = as_array(rows)
            rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64)
            if self.size and len(beyond := rows[(rows < -self.size) | (rows >= self.size)]):
                raise DataError(f"take goes by position, and {self.size} rows have no {beyond[0]}.")
        beside = {name: select(value, rows) for name, value in self._beside.items()}
        if self._stream is None:
            if "ids" not in beside:
                beside["ids"] = self._default_ids[rows]
            return Data(select(self.x, rows), **beside)
        if self._stream.indices is None:
            raise DataError(
                "This loader can only be read through, so its rows cannot be split or shuffled. "
                "Give a Dataset, or a loader without a custom sampler, or pass validation=."
            )
        stream = Stream(self._stream.loader, self._stream.indices[rows])
        return Data(stream, fields=self.fields, **beside)

    @functools.cached_property
    def _default_ids(self) -> NDArray[Any]:
        return np.asarray(self.get("ids"))

    def batches(self, size: int) -> Iterator["Data"]:
        """Yield the rows in order and in memory, at most `size` at a time."""
        start = 0
        for part in self._parts(size):
            for first in range(0, len(part), size):
                batch = part.take(slice(first, first + size))
                object.__setattr__(batch, "_window", (start, self.size))
                start += len(batch)
                yield batch
        if not start:
            raise DataError("The loader gave no rows. A generator can be read only once.")

    def _parts(self, size: int) -> Iterator["Data"]:
        if self._stream is None:
            yield self
            return
        start, indices = 0, self._stream.indices
        for item in self._stream.read(size):
            part = Data(**self._name(item))
            rows = slice(start, start := start + len(part))
            ids = np.arange(rows.start, rows.stop) if indices is None else indices[rows]
            beside = {name: select(value, rows) for name, value in self._beside.items()}
            yield part.replace(**{"ids": ids, **part._beside, **beside})

    def _name(self, item: Any) -> dict[str, Any]:
        """Give each part of a loader's batch its role."""
        if isinstance(item, Mapping) and self.fields is None:
            named = {"y" if key in ("label", "labels") else key: item[key] for key in item}
            roles = {key: named.pop(key) for key in _ROLES if key in named}
            return {**roles, "x": {"x": roles["x"], **named} if named and "x" in roles else
                    roles.get("x", named)}  # fmt: skip
        several = isinstance(item, tuple | list) and not is_raw(item[0])
        parts = list(item.values()) if isinstance(item, Mapping) else item if several else [item]
        if self.fields is not None and tuple(self.fields) == ("x",) and len(parts) > 1:
            return {"x": tuple(parts) if several else item}
        fields = self.fields or ("x", "y")[: len(parts)]
        if len(fields) != len(parts):
            raise DataError(
                f"The loader yields {len(parts)} items a row. Say what each is, as in "
                "gw.Data(loader, fields=('x', 'y', 'subject'))."
            )
        inputs = [part for name, part in zip(fields, parts, strict=True) if name == "x"]
        inputs = [tuple(x) if isinstance(x, list) and not is_raw(x[0]) else x for x in inputs]
        named = {name: part for name, part in zip(fields, parts, strict=True) if name}
        named = {k: list(v) if isinstance(v, tuple) else v for k, v in named.items()}
        return {**named, "x": inputs[0] if len(inputs) == 1 else tuple(inputs)}

    def part_of(self, values: Any, name: str) -> Any:
        """Given a setting with one entry for each row of the whole data, return this batch's."""
        start, total = self._window or (0, len(self))
        if total is None:
            raise DataError(f"{name} has one entry a row, but this loader's order is not known.")
        if (rows := length(values, name)) != total:
            raise DataError(f"{name} has {rows} rows. Give one for all rows, or {total}: one each.")
        return select(values, slice(start, start + len(self)))

    def subjects(self) -> NDArray[np.int64]:
        """Number the subjects from 0, for each row. Without `subject`, each row is its own."""
        if not self.has("subject"):
            return np.arange(len(self))
        codes, merged = _codes(self.get("subject"))
        if merged:
            warnings.warn(
                f"Letter case does not tell subjects apart, so {listing(merged, 3)}. If it should, "
                "say so with .astype('category').",
                stacklevel=1,
            )
        return codes

    def hold_out(
        self, fraction: float = 0.2, *, seed: int = 0, stratify: Any = None
    ) -> tuple["Data", "Data"]:
        """Split into training and held-out rows, keeping each subject on one side.

        Returns the user's `validation` rows where they gave some. `stratify` has a label for each
        row; a subject counts under the label of its first row.
        """
        if self.validation is not None:
            return self.replace(validation=None), self.validation
        if not 0 <= fraction <= 1:
            raise SettingsError(f"fraction must lie between 0 and 1, not {fraction}.")
        subjects = self.subjects()
        if stratify is not None and len(strata := _codes(stratify)[0]) != len(subjects):
            raise DataError(f"stratify= takes a label for each of the {len(subjects)} rows.")
        first = np.unique(subjects, return_index=True)[1]
        if len(first) < 2:
            raise DataError("Holding out rows needs two subjects or more. Or pass validation=.")
        order = np.random.default_rng(seed).permutation(len(first))
        if stratify is not None:
            order = order[np.argsort(strata[first][order], kind="stable")]
        held = min(max(round(fraction * len(order)), 1), len(order) - 1)
        chosen = np.isin(subjects, order[((np.arange(held) + 0.5) * len(order) / held).astype(int)])
        return self.take(~chosen), self.take(chosen)


def _codes(values: Any) -> tuple[NDArray[np.int64], list[str]]:
    """Number the distinct rows of one column or several, and say which differed in letter case.

    The numbers follow the order of the texts as written, on which each seed's split depends.
    """
    array, merged = as_array(values), []
    if array.dtype.kind in "OU":
        cells = array.ravel()
        texts, first, own = np.unique(cells.astype(str), return_index=True, return_inverse=True)
        if str(getattr(values, "dtype", "")) != "category":
            _, lowest, group = np.unique(keys(cells[first]), return_index=True, return_inverse=True)
            own, moved = lowest[group][own], lowest[group] != np.arange(len(texts))
            pairs = zip(texts[moved].tolist(), texts[lowest[group][moved]].tolist(), strict=True)
            cased = ((a, b) for a, b in pairs if a.strip() != b.strip() and plain(a) == plain(b))
            merged = [f"{a!r} is {b!r}" for a, b in cased]
        array = own.reshape(array.shape)
    codes = np.unique(array, axis=0 if array.ndim > 1 else None, return_inverse=True)[1]
    return codes.reshape(-1), merged
