"""How many rows go through a model at once, and what is remembered between passes."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor

from glasswork import tree
from glasswork._errors import ForwardError
from glasswork._outputs import Output
from glasswork._progress import progress

T = TypeVar("T")

# Elements in a pass's largest activation, and the most rows. A CPU is fastest while that stays in
# its cache; a GPU needs enough work to hide the launches.
_CPU, _ACCELERATOR = (5_000_000, 2048), (100_000_000, 262_144)
_TOKEN_WIDTH = 256
_FIRST_PASS_ROWS = 64


def rows_for(x: Any, elements: int | None = None) -> int:
    """Choose a batch size, from a row's largest activation if known, or else from its inputs."""
    tensors = tree.leaves(x)
    budget, most = _CPU if tensors[0].is_cpu else _ACCELERATOR
    if elements is None:
        elements = 2 * sum(
            leaf[:1].numel() * (1 if leaf.is_floating_point() else _TOKEN_WIDTH)
            for leaf in tensors
            if leaf.ndim
        )
    return min(max(budget // max(elements, 1), 1), most)


@attrs.define
class Observed:
    """What passes have shown about a model. Keyed by output name, or by the shapes of a row."""

    outputs: dict[str, Output] = attrs.Factory(dict)
    largest: dict[Hashable, int] = attrs.Factory(dict)
    limits: dict[Hashable, int] = attrs.Factory(dict)

    def in_batches(
        self, function: Callable[[slice], T], count: int, like: Any, fixed: int | None
    ) -> Iterator[T]:
        """Yield `function` of consecutive slices, halving the batch when the model fails on it."""
        key, start = tree.shapes(like), 0
        limit, failure = self.limits.get(key, count), None
        with progress("model passes", count) as advance:
            while start < count:
                size = fixed or rows_for(like, self.largest.get(key))
                if not fixed and key not in self.largest:
                    size = min(size, _FIRST_PASS_ROWS)
                size = min(size, limit, count - start)
                try:
                    result = function(slice(start, start + size))
                except (ForwardError, torch.OutOfMemoryError) as error:
                    if size == 1:
                        raise (failure or error) from (failure or error).__cause__
                    # Dropping the tracebacks frees the failed pass's tensors.
                    if error.__cause__ is not None and size > 3:
                        error.__cause__.__traceback__ = None
                    failure = error.with_traceback(None) if size > 3 else error
                    limit = size // 2
                    continue
                if failure is not None:
                    self.limits[key], failure = limit, None
                start += size
                advance(size)
                yield result


def gathered(parts: Iterable[T], join: Callable[[list[T]], T]) -> T:
    """Join parts eight at a time as they come.

    Thousands of small tensors, left between the batches' large ones, would keep the heap growing.
    """
    stack: list[T] = []
    for number, part in enumerate(parts, 1):
        stack.append(part)
        while number % 8 == 0:
            stack[-8:], number = [join(stack[-8:])], number // 8
    return join(stack)


def digest(tensors: Iterable[Tensor]) -> str:
    """Hash the shapes, types and contents of tensors."""
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel():
            flat = tensor.detach().cpu().reshape(-1)
            flat = (
                flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
            )
            total.update(flat.view(torch.uint8).numpy().data)
    return total.hexdigest()


@attrs.define
class Cache:
    """Activations shared by the steps of a Pipeline. Past the budget they are computed again."""

    budget: int
    _entries: dict[Hashable, Any] = attrs.Factory(dict)

    def get(self, scope: Hashable, x: Any, compute: Callable[[], T]) -> T:
        """Return a copy of what was computed for the same inputs, or compute it."""
        others = [(path, repr(v)) for path, v in tree.items(x) if not isinstance(v, Tensor)]
        key = (scope, digest(tree.leaves(x)), tuple(others))
        if key not in self._entries:
            value = compute()
            size = sum(leaf.nbytes for leaf in tree.leaves(value))
            if size > self.budget:
                return value
            self.budget -= size
            self._entries[key] = value
        copied: T = tree.apply(Tensor.clone, self._entries[key])
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.budget,)
