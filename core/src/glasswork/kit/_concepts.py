"""Named concepts of mixed kinds, as columns that a network predicts and a user corrects."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import glasswork as gw
from glasswork.kit._labels import Label, LabelKind


def _named(table: Any) -> dict[str, Any] | None:
    """Give the columns of a frame, mapping or named series, or None for a table without names."""
    if getattr(table, "ndim", 0) == 1 and hasattr(table, "iloc"):
        return None if table.name is None else {str(table.name): table}
    if not isinstance(table, Mapping) and not hasattr(table, "columns"):
        return None
    pairs = [(str(name), values) for name, values in table.items()]
    if twice := [name for name, times in Counter(n for n, _ in pairs).items() if times > 1]:
        raise gw.DataError(f"Concept names must differ, but these repeat: {gw.listing(twice)}.")
    return dict(pairs)


def _matrix(table: Any) -> Any:
    if isinstance(table, Tensor):
        table = table.detach().cpu()
        return (table.double() if table.is_floating_point() else table).numpy()
    try:
        array = np.asarray(table)
    except ValueError as error:
        raise gw.DataError(f"concepts must have rows of one length: {error}") from error
    if array.ndim not in (1, 2):
        raise gw.DataError(f"concepts must be (rows, concepts), but has shape {array.shape}.")
    return array


@attrs.frozen
class _Layout:
    """Tensors that describe the columns, on one device."""

    owners: Tensor  # (W,) the concept of each column
    levels: Tensor  # (W,) the level that a categorical column stands for, or else -1
    continuous: Tensor  # (W,)
    mean: Tensor  # (W,)
    scale: Tensor  # (W,)
    slots: Tensor  # (categorical concepts, most levels) their columns, padded with W
    back: Tensor  # (W,) each categorical column's place in the flattened slots


@functools.lru_cache(maxsize=32)
def _layout(concepts: "Concepts", device: torch.device, dtype: torch.dtype) -> _Layout:
    labels, width = concepts.labels, concepts.width
    of = [labels[owner] for owner in concepts.owners]
    spans = [range(width)[concepts.span(c.name)] for c in labels if c.kind == "categorical"]
    most = max(map(len, spans), default=0)
    slots = [[*span, *[width] * (most - len(span))] for span in spans]
    places = {column: i for i, column in enumerate(c for row in slots for c in row)}
    levels = [i if c.kind == "categorical" else -1 for c in labels for i in range(c.width)]
    with torch.inference_mode(False):
        return _Layout(
            torch.tensor(concepts.owners, device=device),
            torch.tensor(levels, device=device),
            torch.tensor([c.kind == "continuous" for c in of], device=device),
            torch.tensor([c.mean for c in of], device=device, dtype=dtype),
            torch.tensor([c.scale for c in of], device=device, dtype=dtype),
            torch.tensor(slots, device=device, dtype=torch.long),
            torch.tensor([places.get(i, 0) for i in range(width)], device=device),
        )


@gw.saveable("glasswork.concepts")
@attrs.frozen(slots=False, cache_hash=True)
class Concepts:
    """K concepts in W columns: one each, but one for every level of a categorical concept.

    Three forms occur, each with NaN for what is missing. *Codes* are (N, K), as in `Label`.
    *Values* are (N, W): probabilities, and continuous concepts in the user's units. *Raw* outputs
    of a network are (N, W): logits, and continuous concepts standardised.

    `Concepts((label,))` gives a target the same loss and probabilities.
    """

    labels: tuple[Label, ...]

    @classmethod
    def of(cls, table: Any, kinds: Mapping[str, str] | str | None = None) -> Self:
        """Read concepts from a frame, a mapping, or an array whose columns become `c0`, `c1`, ...

        `kinds` overrides what `Label.of` infers, for all concepts or by name.
        """
        if (columns := _named(table)) is None:
            matrix = _matrix(table)
            columns = {f"c{i}": c for i, c in enumerate(matrix.reshape(len(matrix), -1).T)}
        if not columns:
            raise gw.DataError("concepts has no columns.")
        kinds = dict.fromkeys(columns, kinds) if isinstance(kinds, str) else kinds or {}
        if strangers := [name for name in kinds if name not in columns]:
            raise gw.SettingsError(gw.unknown("concept", strangers[0], columns))
        return cls(tuple(Label.of(c, name, kind=kinds.get(name)) for name, c in columns.items()))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def names(self) -> tuple[str, ...]:
        """The K names."""
        return tuple(label.name for label in self.labels)

    @property
    def kinds(self) -> tuple[LabelKind, ...]:
        """The K kinds."""
        return tuple(label.kind for label in self.labels)

    @functools.cached_property
    def owners(self) -> tuple[int, ...]:
        """For each of the W columns, the position of its concept."""
        return tuple(k for k, label in enumerate(self.labels) for _ in range(label.width))

    @property
    def width(self) -> int:
        """W, the number of columns."""
        return len(self.owners)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the W columns. A categorical concept's are `name=level`."""
        return tuple(
            f"{c.name}={c.levels[i]}" if c.kind == "categorical" else c.name
            for c in self.labels
            for i in range(c.width)
        )

    def index(self, name: str) -> int:
        """Give a concept's position."""
        if name not in self.names:
            raise gw.DataError(gw.unknown("concept", name, self.names))
        return self.names.index(name)

    def span(self, name: str) -> slice:
        """Give a concept's columns."""
        start = self.owners.index(position := self.index(name))
        return slice(start, start + self.labels[position].width)

    def encode(self, table: Any) -> Tensor:
        """Give the (N, K) float32 codes of a table, on the CPU. A concept it lacks is missing."""
        return self._codes(table, None)

    def _codes(self, table: Any, rows: int | None) -> Tensor:
        """With `rows`, read an intervention, where one value stands for all and may be soft."""
        if (columns := _named(table)) is None:
            matrix = _matrix(table)
            if matrix.ndim == 1:
                matrix = matrix[:, None] if len(self) == 1 else matrix[None]
            if matrix.shape[1] != len(self):
                raise gw.DataError(
                    f"concepts has {matrix.shape[1]} columns, but the model has {len(self)} "
                    f"concepts: {gw.listing(self.names)}."
                )
            columns = dict(zip(self.names, matrix.T, strict=True))
        found = {
            (k := self.index(name)): self.labels[k].encode(values, soft=rows is not None)
            for name, values in columns.items()
        }
        count = max(map(len, found.values()), default=0) if rows is None else rows
        codes = torch.full((count, len(self)), torch.nan, dtype=torch.float32, device="cpu")
        for k, values in found.items():
            if len(values) not in (1, count):
                raise gw.DataError(
                    f"x has {count} rows, but concept {self.names[k]!r} has {len(values)}."
                )
            codes[:, k] = values
        return codes

    def parse(self, given: Any, rows: int) -> Tensor:
        """Turn the argument of `intervene` into (rows, W) values on the CPU, NaN for "leave alone".

        It is a mapping or frame by name, with one value or one for each row; or an (N, K) array of
        labels; or (N, W) values, as `spread` gives. A binary concept may be set to a probability.
        """
        if hasattr(given, "iloc") and given.ndim == 1 and set(given.index) <= set(self.names):
            given = given.to_dict()  # One row of a frame.
        if _named(given) is None:
            matrix = _matrix(given)
            if matrix.shape[1:] == (self.width,) and matrix.dtype.kind in "biuf":
                if len(matrix) not in (1, rows):
                    raise gw.DataError(f"x has {rows} rows, but concepts has {len(matrix)}.")
                values = torch.from_numpy(matrix.astype(np.float32))
                if not (wrong := self._wrong(values)):
                    return values.expand(rows, -1)
                if self.width != len(self):
                    raise gw.DataError(f"The columns of {wrong!r} do not hold values of its kind.")
        return self.spread(self._codes(given, rows))

    def _wrong(self, values: Tensor) -> str | None:
        """Name a concept whose columns hold something other than values."""
        layout = _layout(self, values.device, values.dtype)
        wrong = torch.where(layout.continuous, values.isinf(), (values < 0) | (values > 1))
        if "categorical" in self._present:
            totals = values.new_zeros(len(values), len(self)).index_add(1, layout.owners, values)
            whole = (totals[:, layout.owners] - 1).abs() < 1e-3
            wrong |= (layout.levels >= 0) & ~values.isnan() & ~whole
        columns = wrong.any(0).nonzero()
        return self.names[self.owners[int(columns[0])]] if len(columns) else None

    def spread(self, codes: Tensor) -> Tensor:
        """Turn (..., K) codes into (..., W) values."""
        layout = _layout(self, codes.device, codes.dtype)
        cells = codes[..., layout.owners]
        return torch.where((layout.levels < 0) | cells.isnan(), cells, cells == layout.levels)

    def standardise(self, values: Tensor) -> Tensor:
        """Bring the continuous columns of (..., W) values to mean 0 and variance 1."""
        if "continuous" not in self._present:
            return values
        layout = _layout(self, values.device, values.dtype)
        return (values - layout.mean) / layout.scale

    @functools.cached_property
    def _present(self) -> frozenset[LabelKind]:
        return frozenset(self.kinds)

    def _log_softmax(self, raw: Tensor, layout: _Layout) -> Tensor:
        """Normalise each categorical concept. The other columns of the result mean nothing."""
        grouped = F.pad(raw, (0, 1), value=-torch.inf)[..., layout.slots]
        return grouped.log_softmax(-1).flatten(-2)[..., layout.back]

    def probabilities(self, raw: Tensor) -> Tensor:
        """Turn (..., W) raw outputs into values."""
        values, layout = raw.sigmoid(), _layout(self, raw.device, raw.dtype)
        if "categorical" in self._present:
            values = torch.where(layout.levels < 0, values, self._log_softmax(raw, layout).exp())
        if "continuous" in self._present:
            values = torch.where(layout.continuous, raw * layout.scale + layout.mean, values)
        return values

    def loss(self, raw: Tensor, values: Tensor) -> Tensor:
        """Give the (..., K) cross-entropies, or half the squared errors, and 0 where missing.

        `values` may be soft. The gradient is always the prediction less the standardised value.
        """
        layout, missing = _layout(self, raw.device, raw.dtype), values.isnan()
        wanted = self.standardise(values).nan_to_num().to(raw.dtype).expand_as(raw)
        losses = F.binary_cross_entropy_with_logits(raw, wanted, reduction="none")
        if "continuous" in self._present:
            losses = torch.where(layout.continuous, (raw - wanted).square() / 2, losses)
        if "categorical" not in self._present:
            return losses.masked_fill(missing, 0)
        losses = torch.where(layout.levels < 0, losses, -wanted * self._log_softmax(raw, layout))
        total = raw.new_zeros(*raw.shape[:-1], len(self))
        return total.index_add(-1, layout.owners, losses.masked_fill(missing, 0))
