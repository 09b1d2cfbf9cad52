"""What an explainer returns, and what a fit or an edit reports."""

import abc
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from glasswork import tree
from glasswork._provenance import Provenance

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Diagnostics(Mapping[str, Any]):
    """A mapping that cannot be changed and, unlike a mapping proxy, can be sent to a worker."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(self._entries)


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Explanation(abc.ABC):
    """The base of every result. A subclass adds its fields, `to_frame` and `draw`.

    Attributes:
        dims: The names of the axes of the result's main array.
        target: What was explained for each row.
        ids: The id of each row.
        diagnostics: How far to trust the result: numbers, texts, or one number for each row.
        provenance: The method, settings, versions and model. The verbs fill it in.
    """

    dims: tuple[str, ...] = ()
    target: Tensor | None = None
    ids: NDArray[Any] | None = None
    diagnostics: Mapping[str, Any] = attrs.field(factory=dict, converter=Diagnostics)
    provenance: Provenance | None = None

    @abc.abstractmethod
    def to_frame(self) -> "pd.DataFrame":
        """Return the result as a table."""

    @abc.abstractmethod
    def draw(self, figure: "Figure", *args: Any, **options: Any) -> None:
        """Draw the result on an empty figure, and set the figure's size."""

    def measures(self) -> "pd.DataFrame | pd.Series[float]":
        """Return what `Shards.summary` averages over rows: by default the table's real numbers.

        A frame has a column for each measure. A series names each number's measure in its index.
        """
        return self.to_frame().select_dtypes([np.floating, bool])

    def plot(self, *args: Any, **options: Any) -> "Figure":
        """Return a pyplot figure. The arguments are those of `draw`."""
        from matplotlib import pyplot

        figure = pyplot.figure(layout="constrained")
        try:
            return drawn(figure, lambda empty: self.draw(empty, *args, **options))
        except BaseException:
            pyplot.close(figure)
            raise

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield this result's part of a report: paragraphs, tables and functions that draw."""
        yield self.draw
        yield self.to_frame()

    def report(self, path: str | PathLike[str]) -> None:
        """Write the result as one self-contained HTML page."""
        from glasswork._report import write

        write(path, {self.provenance.method if self.provenance else type(self).__name__: self})

    def _repr_html_(self) -> str:
        from glasswork._report import fragment

        return fragment(self)

    def __repr__(self) -> str:
        made = f"{self.provenance.method}, " if self.provenance else ""
        return f"{type(self).__name__}({made}dims={self.dims}, diagnostics={[*self.diagnostics]})"

    def take(self, rows: Sequence[int] | Tensor) -> Self:
        """Select rows of a row-wise result by position. See `concat` for what belongs to a row."""
        chosen = rows.tolist() if isinstance(rows, Tensor) else list(rows)
        fields = [field for field in attrs.fields(type(self)) if field.init]
        return type(self)(**{f.alias: _take(getattr(self, f.name), chosen) for f in fields})

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Join the results of consecutive batches.

        Tensors, arrays and lists, also in dicts and tuples, hold one entry a row. Any other value
        is taken from the first batch that has it.
        """
        if len(parts) == 1:
            return parts[0]
        fields = [field for field in attrs.fields(cls) if field.init]
        return cls(**{f.alias: _join([getattr(part, f.name) for part in parts]) for f in fields})


def _take(value: Any, rows: list[int]) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return value[rows]
    if isinstance(value, list):
        return [value[row] for row in rows]
    if isinstance(value, Mapping):
        return {key: _take(part, rows) for key, part in value.items()}
    return tuple(_take(part, rows) for part in value) if _several(value) else value


def _several(value: Any) -> bool:
    return type(value) is tuple and any(isinstance(part, Tensor) for part in value)


def _join(values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, Tensor):
        return tree.pad(values)
    if isinstance(first, np.ndarray):
        return np.concatenate(values)
    if isinstance(first, list):
        return list(itertools.chain(*values))
    if _several(first):
        return tuple(map(_join, zip(*values, strict=True)))
    if isinstance(first, Mapping):
        keys = dict.fromkeys(itertools.chain(*values))
        return {key: _join([value[key] for value in values if key in value]) for key in keys}
    return first


def drawn(figure: "Figure", draw: Callable[["Figure"], None]) -> "Figure":
    """Draw in the house style, with dollar signs in users' text left as they are."""
    import matplotlib as mpl

    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with mpl.rc_context({**style, "font.size": 9, "axes.titlesize": 10}):
        draw(figure)
    return figure
