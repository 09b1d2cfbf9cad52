"""What runs independent pieces of work."""

import collections
import concurrent.futures
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

A = TypeVar("A")
T = TypeVar("T")


class Executor(Protocol):
    """Runs independent pieces of work. `concurrent.futures` process pools have this form too.

    One with the attribute `workers` is given enough batches to keep that many busy. The function,
    or each item, is a `functools.partial`, whose Model arguments may be moved to another device.
    """

    def map(self, function: Callable[[A], T], items: Iterable[A], /) -> Iterable[T]:
        """Give `function(item)` for each item, in order. Both can be pickled if the model can."""


class InProcess:
    """The default executor: one piece after another, here."""

    def map(self, function: Callable[[A], T], items: Iterable[A], /) -> Iterable[T]:
        """Give `function(item)` for each item, in order."""
        return map(function, items)


def mapped(
    executor: Executor | None, function: Callable[[A], T], items: Iterable[A]
) -> Iterator[T]:
    """Run the pieces. A standard pool gets a few at a time, as its own `map` reads all first."""
    if not isinstance(executor, concurrent.futures.Executor):
        yield from (executor or InProcess()).map(function, items)
        return
    running: collections.deque[concurrent.futures.Future[T]] = collections.deque()
    try:
        for item in items:
            running.append(executor.submit(function, item))
            if len(running) > 2 * (os.cpu_count() or 1):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()
