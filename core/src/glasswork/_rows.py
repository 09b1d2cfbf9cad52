"""Rows of whatever users bring: tensors, arrays, frames, lists, datasets and loaders."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import data as torchdata

from glasswork import tree
from glasswork._errors import DataError

Rows = slice | NDArray[Any]


def is_raw(item: object) -> bool:
    """Tell whether this is one text or one PIL image."""
    pillow = sys.modules.get("PIL.Image")
    return isinstance(item, str) or (pillow is not None and isinstance(item, pillow.Image))


def plain(cell: Any) -> Any:
    """Take letter case and padding off a text."""
    return cell.strip().casefold() if isinstance(cell, str) else cell


def as_array(values: Any) -> NDArray[Any]:
    """Give a tensor on any device, or anything else that NumPy reads, as an array."""
    return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)


def keys(values: Any) -> NDArray[np.str_]:
    """Spell cells so that `"P1"` and `"p1 "` are one, and so are `7`, `7.0` and `"7"`."""
    cells = as_array(values)
    whole = (
        int(c) if isinstance(c, float) and c.is_integer() else c for c in cells.ravel().tolist()
    )
    return np.array([plain(str(cell)) for cell in whole]).reshape(cells.shape)


def length(value: Any, name: str) -> int | None:
    """Count rows. Flags and other things without rows give None."""
    if isinstance(value, tuple | Mapping):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        lengths = {key: n for key, part in parts if (n := length(part, name)) is not None}
        if len(set(lengths.values())) > 1:
            raise DataError(
                f"The parts of {name} differ in their number of rows: {lengths}. A dict or tuple "
                "is several inputs for the same rows; separate series go in a list."
            )
        return next(iter(lengths.values()), None)
    if dataclasses.is_dataclass(value):
        return tree.count(value)
    axes = getattr(value, "ndim", 0)
    return len(value) if axes or isinstance(value, list | range) else None


def select(value: Any, rows: Rows) -> Any:
    """Take rows by position."""
    if isinstance(value, Mapping):
        return {key: select(part, rows) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(select(part, rows) for part in value)
    if isinstance(value, list | range):
        return value[rows] if isinstance(rows, slice) else [value[row] for row in rows]
    if isinstance(value, Tensor) or dataclasses.is_dataclass(value):
        return tree.take(
            value, rows if isinstance(rows, slice) else torch.tensor(rows, device="cpu")
        )
    return getattr(value, "iloc", value)[rows] if getattr(value, "ndim", 0) else value


def join(parts: Sequence[Any]) -> Any:
    """Join a loader's batches of one field."""
    if isinstance(parts[0], Mapping):
        return {key: join([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    return np.concatenate([np.asarray(part) for part in parts])


def collate(items: list[Any]) -> Any:
    """Stack like torch's default, but leave texts and images as lists."""
    if is_raw(items[0]):
        return items
    if isinstance(items[0], Mapping):
        return {key: collate([item[key] for item in items]) for key in items[0]}
    if isinstance(items[0], tuple | list):
        return tuple(collate(list(column)) for column in zip(*items, strict=True))
    return torchdata.default_collate(items)


class Stream:
    """A Dataset or DataLoader. Rows that can be addressed come in the dataset's order."""

    def __init__(self, loader: "torchdata.DataLoader[Any]", indices: NDArray[Any] | None) -> None:
        self.loader, self.indices = loader, indices

    @classmethod
    def of(cls, source: "torchdata.Dataset[Any] | torchdata.DataLoader[Any]") -> "Stream":
        """Find which rows of its dataset a loader draws, if its sampler tells."""
        if isinstance(source, torchdata.Dataset):
            private = torch.Generator()
            source = torchdata.DataLoader(source, 64, collate_fn=collate, generator=private)
        sampler: Any = source.sampler
        indices = None
        if source.batch_size is not None:
            if type(sampler) is torchdata.SubsetRandomSampler:
                indices = np.sort(np.asarray(sampler.indices))
            elif type(sampler) in (torchdata.SequentialSampler, torchdata.RandomSampler):
                whole = len(sampler) == len(sampler.data_source)
                indices = np.arange(len(sampler)) if whole else None
        return cls(source, indices)

    def read(self, size: int) -> Iterator[Any]:
        """Yield the loader's batches, of `size` rows where the rows can be addressed."""
        if self.indices is None:
            return iter(self.loader)
        return iter(
            torchdata.DataLoader(
                self.loader.dataset,
                size,
                sampler=self.indices.tolist(),
                collate_fn=self.loader.collate_fn,
                num_workers=self.loader.num_workers if len(self.indices) > size else 0,
                worker_init_fn=self.loader.worker_init_fn,
                generator=torch.Generator(),
            )
        )
