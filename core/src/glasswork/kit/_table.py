"""Tables with numbers, categories and gaps, as input for a network."""

import difflib
import re
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import attrs
import numpy as np
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork._rows import plain

if TYPE_CHECKING:
    import pandas as pd

_TELLING_ROWS, _TELLING_CASES = 30, 5  # With fewer, a column may equal an outcome by chance.
_RARE_ROWS, _RARE_SHARE = 3, 0.1  # New levels that pass both are a change of coding.
_MANY_LEVELS = 50  # Among more, such as diagnoses, a new level often resembles a known one.
_FEW_NUMBERS = 10
_SAME = 0.9999  # The correlation of an outcome with itself in another coding or unit, rounded.
_DIGITS, _NUMBER = re.compile(r"\d+"), re.compile(r"-?\d+([.,]\d+)?")


@gw.saveable("glasswork.table_columns")
@attrs.frozen
class TableColumns(gw.Columns):
    """The columns of a `TableEncoder`. It has learnt nothing of a new level, so that is a gap."""

    _told: set[tuple[str, Any]] = attrs.field(factory=set, init=False, eq=False, repr=False)

    def _unread(self, name: str, cells: "pd.Series[Any]", rows: int) -> None:
        if not (levels := self.levels.get(name)):
            self._refuse(name, cells, "Give a number, or leave the cell empty.")
        advice = "Spell it as in the training rows. If it is a new level, leave the cell empty."
        if len(cells) > max(_RARE_ROWS, _RARE_SHARE * rows):
            self._refuse(name, cells, advice)
        new = [cell for cell in cells.unique().tolist() if (name, cell) not in self._told]
        if slips := [cell for cell in new if _respelt(cell, levels)]:
            self._refuse(name, cells[cells.isin(slips)], advice)
        if new:
            shown = gw.listing(map(repr, new), 5)
            note = f"The training rows had no {shown} in column {name!r}. That is read as missing."
            warnings.warn(note, stacklevel=1)
            self._told.update((name, cell) for cell in new)


def _respelt(cell: Any, levels: tuple[Any, ...]) -> bool:
    """Tell whether a cell may stand for a level: as a code, an abbreviation or a slip."""
    if isinstance(cell, str) != isinstance(levels[0], str):
        return True
    if len(levels) > _MANY_LEVELS:
        return False
    new, *known = (plain(str(text)) for text in (cell, *levels))
    known = [level for level in known if _DIGITS.findall(level) == _DIGITS.findall(new)]
    short = any(level.startswith(new.rstrip(".")) or level == new[0] for level in known)
    return short or bool(difflib.get_close_matches(new, known, 1, 0.8))


@gw.saveable("glasswork.expansion")
class Expansion(nn.Module):
    """Fills gaps and spreads each categorical column over its levels, in the original units."""

    owners: Tensor
    levels: Tensor
    fill: Tensor
    numeric = False

    def __init__(self, owners: Tensor, levels: Tensor, fill: Tensor) -> None:
        super().__init__()
        for name, tensor in {"owners": owners, "levels": levels, "fill": fill}.items():
            self.register_buffer(name, tensor)
        self.numeric = bool((levels < 0).all())

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, columns) to (N, width)."""
        cells = spread = x.to(self.fill.dtype)
        if not self.numeric:
            cells = cells.index_select(1, self.owners)
            spread = torch.where(self.levels < 0, cells, cells == self.levels)
        return torch.where(cells.isnan(), self.fill, spread)


@gw.saveable("glasswork.table_encoder")
class TableEncoder(nn.Module):
    """Imputes, one-hot encodes and standardises a table. As a model's first layer it keeps
    explanations in the user's columns and units.

    A missing number becomes the training mean, and a missing category the training shares. So does
    a rare level that the training rows lacked, with a warning.
    """  # noqa: D205

    mean: Tensor
    scale: Tensor

    def __init__(self, columns: gw.Columns, expand: Expansion, mean: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.columns, self.expand = columns, expand
        self.register_buffer("mean", mean)
        self.register_buffer("scale", scale)

    @classmethod
    def fit(cls, rows: Any, columns: gw.Columns | None = None) -> Self:
        """Fit on training rows, a data frame or an (N, columns) array.

        Pass the `columns` of the whole table if held-out rows may have a level that these lack.
        """
        columns = columns or cls.columns_of(rows)
        matrix = read(rows, columns)
        whole = bool(matrix.sum().isfinite())
        if not whole and len(rows_at := matrix.isinf().nonzero()):
            row, column = rows_at[0].tolist()
            raise gw.DataError(f"Column {columns.names[column]!r} is infinite in row {row}.")
        pairs = [
            (position, level)
            for position, name in enumerate(columns.names)
            for level in (range(len(columns.levels[name])) if columns.levels.get(name) else [-1])
        ]
        owners, levels = torch.tensor(pairs, device="cpu").T.contiguous()
        expand = Expansion(owners, levels, matrix.new_full((len(pairs),), torch.nan))
        spread = matrix if whole and expand.numeric else expand(matrix)
        average = torch.mean if whole else torch.nanmean
        mean = average(spread, 0).nan_to_num()
        deviation = average((spread - mean).square_(), 0).sqrt().nan_to_num()
        varies = (levels < 0) & (deviation > 1e-6 * mean.abs())
        scale = torch.where(varies, deviation, 1).float()
        return cls(columns, Expansion(owners, levels, mean.float()), mean.float(), scale)

    @staticmethod
    def columns_of(rows: Any) -> gw.Columns:
        """Read a frame's columns, or name an array's `x0`, `x1`, ..."""
        if hasattr(rows, "columns"):
            columns = TableColumns.of(rows)
            for name, dtype in zip(columns.names, rows.dtypes, strict=True):
                if dtype != "category":
                    _refuse_measurements(name, columns.levels.get(name, ()))
            return columns
        if len(shape := np.shape(rows)) != 2:
            raise gw.DataError(f"Expected a table of rows and columns, but x has shape {shape}.")
        return gw.Columns(tuple(f"x{i}" for i in range(shape[1])))

    @property
    def width(self) -> int:
        """The number of outputs."""
        return len(self.mean)

    def hints(self, name: str) -> gw.Hints:
        """Give the hints of a model that holds this encoder as the layer `name`."""
        owners = tuple(self.expand.owners.tolist())
        return gw.Hints(embedding=f"{name}.expand", owners=owners, baseline=torch.nan)

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, columns) in the original units to (N, width) standardised numbers."""
        if x.shape[1:] != (len(self.columns.names),):
            raise gw.DataError(
                f"The model takes {len(self.columns.names)} columns, but x has shape {(*x.shape,)}."
            )
        standard: Tensor = (self.expand(x) - self.mean).div_(self.scale)
        return standard


def _refuse_measurements(name: str, levels: tuple[Any, ...]) -> None:
    """Refuse numbers that would each become a category. Leading zeros mark codes."""
    texts = [str(level).strip() for level in levels]
    others = [repr(text) for text in texts if not _NUMBER.fullmatch(text)]
    many = len(texts) - len(others) > max(_FEW_NUMBERS, len(others))
    if many and not any(re.match(r"0\d", text) for text in texts):
        fault = f"mixes numbers with {gw.listing(others, 3)}" if others else "has numbers as text"
        raise gw.DataError(
            f"Column {name!r} {fault}. Make it numbers, with gaps left empty. If these are codes, "
            "say so with .astype('category')."
        )


def check_table(
    matrix: Tensor, columns: gw.Columns, outcomes: Mapping[str, Tensor], most_levels: int = 10_000
) -> None:
    """Refuse an (N, columns) table that holds an identifier, or one of the (N,) `outcomes`.

    An outcome is found in any linear unit or coding. Only a `"target"` of over two values must
    equal the column, since a regression may rightly be linear in one.
    """
    for name, levels in columns.levels.items():
        if len(levels) > min(most_levels, max(len(matrix) // 2, 20)):
            raise gw.DataError(
                f"Column {name!r} has {len(levels)} different texts, such as {levels[0]!r}. Drop "
                "it if it is an identifier, or else convert it to numbers or merge its rare levels."
            )
    for name, codes in outcomes.items():
        rows = ~codes.isnan().to(matrix.device)
        known = codes.to(matrix.device, torch.float64)[rows]
        if len(known) < _TELLING_ROWS or (known != known.median()).sum() < _TELLING_CASES:
            continue
        exact = name == "target" and len(known.unique()) > 2
        for cells, fault in ((matrix, "is"), (matrix.isnan(), "is filled or empty by")):
            alike = [_alike(part[rows], known, exact) for part in cells.split(32, 1)]
            if len(same := torch.cat(alike).nonzero()):
                column = columns.names[int(same[0])]
                raise gw.DataError(f"Column {column!r} {fault} the {name} itself. Drop it from x.")


def _alike(cells: Tensor, codes: Tensor, exact: bool) -> Tensor:
    """Tell which of (N, columns) equal the (N,) codes, or else are linear in them."""
    if exact:
        return (cells == codes.to(torch.result_type(cells, 0.0))[:, None]).all(0)
    cells, codes = cells.double() - cells[0].double(), codes - codes.mean()
    cells -= cells.mean(0)
    return (codes @ cells).abs() > _SAME * (cells.square_().sum(0) * (codes @ codes)).sqrt()


def read(rows: Any, columns: gw.Columns) -> Tensor:
    """Give a frame or array as the (N, columns) matrix, on the CPU."""
    if hasattr(rows, "columns"):
        return columns.encode(rows)
    matrix = torch.as_tensor(rows if isinstance(rows, Tensor) else np.asarray(rows), device="cpu")
    return matrix if matrix.is_floating_point() else matrix.double()
