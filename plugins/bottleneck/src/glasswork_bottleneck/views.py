"""Rows with any number of views: as users give them, padded, and packed without the padding."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

import glasswork as gw


@dataclasses.dataclass(frozen=True)
class Packed:
    """The real views of N rows, one after another.

    Attributes:
        values: (views, ...) tensors.
        mask: (N, V), true for a row's real views, which come first. None if each row is one view.
        full: Whether all of the mask is true, and the views are in its order.
        slots: The place of each view in the flattened mask, if that is known already.
        kinds: How many views there are of each kind, if they are sorted by kind and not by row.
    """

    values: Any
    mask: Tensor | None = None
    full: bool = False
    slots: Tensor | None = None
    kinds: list[int] | None = None

    @classmethod
    def of(cls, padded: Any) -> "Packed":
        """Drop the padding of `{"views": (N, V, ...), "mask": (N, V)}`."""
        views, mask = padded["views"], padded["mask"] != 0
        if bool(mask.all()) and mask.numel():
            return cls(gw.tree.apply(lambda t: t.flatten(0, 1), views), mask, True)
        return cls(gw.tree.apply(lambda t: t[mask], views), _leading(mask.sum(1)))

    @classmethod
    def concat(cls, parts: Sequence["Packed"]) -> "Packed":
        """Join batches whose values are tensors."""
        filled = [part.values for part in parts if len(part.values)] or [parts[0].values]
        if len(widths := {values.shape[1] for values in filled}) > 1:
            raise gw.DataError(f"The rows differ in width: {gw.listing(sorted(widths))}.")
        if parts[0].mask is None:
            return cls(torch.cat(filled))
        mask = _leading(torch.cat([part.mask.sum(1) for part in parts if part.mask is not None]))
        return cls(torch.cat(filled), mask, bool(mask.all()))

    def map(self, function: Callable[[Any], Any]) -> "Packed":
        """Apply a function to the views, if there are any."""
        if not gw.tree.count(self.values):
            return self
        return dataclasses.replace(self, values=function(self.values))

    def take(self, rows: Tensor) -> "Packed":
        """Select rows."""
        return next(self.batches(rows, len(rows)))

    def batches(self, rows: Tensor, size: int, kinds: int = 1) -> Iterator["Packed"]:
        """Select rows, `size` at a time. Several `kinds` are read from the values' last column.

        The views of all batches are found at once, so only the first batch waits for a GPU.
        """
        if self.mask is None:
            yield from (Packed(self.values.index_select(0, part)) for part in rows.split(size))
            return
        masks, cells = (mask := self.mask[rows]).split(size), size * self.mask.shape[1]
        places = self.mask.flatten().cumsum(0).view_as(self.mask) - 1
        slots = mask.flatten().nonzero()[:, 0]
        chosen, groups = places[rows].flatten()[slots], slots // cells
        if kinds > 1:
            groups, order = (groups * kinds + self.values[chosen, -1].long()).sort(stable=True)
            chosen, slots = chosen[order], slots[order]
        counts = groups.bincount(minlength=len(masks) * kinds).view(-1, kinds).tolist()
        each = torch.stack([chosen, slots % cells]).split(list(map(sum, counts)), 1)
        for own, (views, at), count in zip(masks, each, counts, strict=True):
            values = self.values.index_select(0, views)
            yield Packed(values, own, self.full and kinds == 1, at, count if kinds > 1 else None)

    def padded(self) -> Tensor:
        """Give (N, V, ...) values, with zeros for the padding."""
        values: Tensor = self.values
        assert self.mask is not None
        if not self.full:
            slots = self.mask.flatten().nonzero()[:, 0] if self.slots is None else self.slots
            zeros = values.new_zeros(self.mask.numel(), *values.shape[1:])
            values = zeros.index_put_((slots,), values)
        return torch.unflatten(values, 0, self.mask.shape)


def _leading(counts: Tensor) -> Tensor:
    return torch.arange(max(int(counts.max()), 1), device=counts.device) < counts[:, None]


def is_marked(x: Any) -> bool:
    """Tell whether `x` says that it holds views."""
    return isinstance(x, Mapping) and "views" in x and set(x) <= {"views", "mask"}


def is_nested(x: Any) -> bool:
    """Tell whether `x` lists rows that can only be views: ragged, or lists of arrays or images."""
    if not isinstance(x, list) or any(isinstance(row, str) for row in x):
        return False
    if not all(hasattr(row, "__len__") and not isinstance(row, Mapping) for row in x):
        return False
    if len(set(map(len, x))) > 1 or not len(x[0]) or hasattr(x[0], "columns"):
        return True
    return isinstance(x[0], list) and (isinstance(x[0][0], str) or not np.isscalar(x[0][0]))


def flatten(rows: list[Any]) -> Any:
    """Join a list of rows' views: to a frame, a tensor, or a list of texts or images."""
    for number, row in enumerate(rows):
        if row is not None and (isinstance(row, str) or not hasattr(row, "__len__")):
            raise gw.DataError(f"Each row must list its views, but row {number} is {row!r:.40}.")
    if not (filled := [row for row in rows if row is not None and len(row)]):
        return []
    if hasattr(filled[0], "columns"):
        import pandas as pd

        return pd.concat(filled, ignore_index=True)
    if not isinstance(first := filled[0][0], Tensor | np.ndarray | list | float | np.number):
        return list(itertools.chain(*filled))
    try:
        if isinstance(first, Tensor):
            return torch.cat([torch.stack(r) if isinstance(r, list) else r for r in filled])
        return np.concatenate(filled)
    except (RuntimeError, ValueError, TypeError) as error:
        raise gw.DataError(f"All views must have the same shape: {error}") from error


def pad(x: Any, read: Callable[[Any], Any]) -> dict[str, Any]:
    """Bring any form of views to `{"views": (N, V, ...), "mask": (N, V)}`.

    `read` turns a frame, an array, or a list of texts or images into tensors.
    """
    views, mask = (x["views"], x.get("mask")) if is_marked(x) else (x, None)
    if isinstance(views, list):
        if mask is not None:
            raise gw.DataError("A list of rows needs no mask: leave out the views that are absent.")
        flat = flatten(views)
        counts = [0 if row is None else len(row) for row in views]
        flat = read(flat) if len(flat) else torch.zeros(0, 1, device="cpu")
        real = _leading(torch.tensor(counts, device=gw.tree.leaves(flat)[0].device))
        return {"views": gw.tree.apply(lambda t: Packed(t, real).padded(), flat), "mask": real}
    if hasattr(views, "columns"):
        raise gw.DataError(
            "A frame has one view a row. For several views, list a frame for each row."
        )
    views = {k: _tensor(v) for k, v in views.items()} if hasattr(views, "items") else _tensor(views)
    first = gw.tree.leaves(views)[0]
    if first.ndim < 3:
        raise gw.DataError(f"Views must be (rows, views, ...), but have shape {(*first.shape,)}.")
    if mask is None:
        # Only a view that starts with NaN can be all NaN.
        cells = first.flatten(2)
        absent = cells[..., 0].isnan()
        mask = ~(absent.masked_scatter(absent, cells[absent].isnan().all(1)))
    elif (mask := _tensor(mask)).shape != first.shape[:2]:
        raise gw.DataError(f"mask has shape {(*mask.shape,)}, but views {(*first.shape,)}.")
    if not bool((mask := mask.to(first.device) != 0).all()):
        views = gw.tree.apply(
            lambda t: t.masked_fill(~mask.view(*mask.shape, *[1] * (t.ndim - 2)), 0), views
        )
    return {"views": views, "mask": mask}


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise gw.DataError(f"Views must be numbers of one shape: {error}") from error


def collate_views(items: list[Any]) -> tuple[Any, ...]:
    """Batch a Dataset whose items are `(views, label, ...)`, with any number of views each.

    Pass it to a `DataLoader` as `collate_fn`. `views` is a (views, ...) tensor or a list of views.
    """
    views, *labels = zip(*items, strict=True)
    return ({"views": list(views)}, *(default_collate(list(label)) for label in labels))
