"""Nested inputs and outputs: tensors inside dicts, tuples, lists and dataclasses, rows first."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from glasswork._errors import DataError

__all__ = ["apply", "concat", "count", "items", "leaves", "pad", "rebuild", "shapes", "take"]

T = TypeVar("T")


def _children(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(tree, Tensor):
        return None
    if isinstance(tree, tuple | list):
        return zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(f.name, getattr(tree, f.name)) for f in dataclasses.fields(tree) if f.init]
    return tree.items() if isinstance(tree, Mapping) else None


def items(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield every leaf, tensor or not, with the keys that lead to it."""
    children = _children(tree)
    if children is None:
        yield path, tree
    else:
        for key, child in children:
            yield from items(child, (*path, key))


def leaves(tree: Any) -> list[Tensor]:
    """List the tensors, in the order in which `apply` visits them."""
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for _, leaf in items(tree) if isinstance(leaf, Tensor)]


def apply(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Return the same structure with `function` applied to each tensor."""
    children = _children(tree)
    if children is None:
        return function(tree) if isinstance(tree, Tensor) else tree
    mapped = {key: apply(function, child) for key, child in children}
    if isinstance(tree, tuple | list):
        return type(tree)(**mapped) if hasattr(tree, "_fields") else type(tree)(mapped.values())
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return dataclasses.replace(tree, **mapped)
    return mapped


def rebuild(tree: T, tensors: Iterable[Tensor]) -> T:
    """Return the same structure holding other tensors, given in the order of `leaves`."""
    supply = iter(tensors)
    rebuilt: T = apply(lambda _: next(supply), tree)
    return rebuilt


def count(tree: Any) -> int:
    """Count the rows."""
    return next((leaf.shape[0] for leaf in leaves(tree) if leaf.ndim), 0)


def shapes(tree: Any) -> tuple[tuple[int, ...], ...]:
    """Give the shape of one row of each tensor."""
    return tuple(tuple(leaf.shape[1:]) for leaf in leaves(tree))


def take(tree: T, rows: slice | Tensor | Sequence[int]) -> T:
    """Select, reorder or repeat rows of every tensor."""
    taken: T = apply(lambda leaf: leaf[rows] if leaf.ndim else leaf, tree)
    return taken


def pad(parts: Sequence[Tensor]) -> Tensor:
    """Join tensors along the rows, filling with zeros where other axes differ in length."""
    if all(part.shape[1:] == parts[0].shape[1:] for part in parts):
        return torch.cat(list(parts)) if parts[0].ndim else parts[0]
    if len({part.ndim for part in parts}) > 1:
        raise DataError("Batches differ in their number of axes, so their rows cannot be joined.")
    widest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    joined = parts[0].new_zeros(sum(map(len, parts)), *widest)
    for room, part in zip(joined.split([len(part) for part in parts]), parts, strict=True):
        room.data[tuple(slice(size) for size in part.shape)] = part
    return joined


def concat(trees: Sequence[T]) -> T:
    """Join structures of the same form along the rows."""
    if len(trees) == 1:
        return trees[0]
    return rebuild(trees[0], map(pad, zip(*map(leaves, trees), strict=True)))
