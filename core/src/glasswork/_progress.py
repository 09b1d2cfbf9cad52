"""A progress bar that appears only for long work, and only where someone can see it."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_QUIET_SECONDS = 1.0


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield `advance(amount)`. The bar shows after a second, in a terminal or notebook."""
    started, done = time.monotonic(), 0
    bar = None
    with ExitStack() as stack:

        def advance(amount: int) -> None:
            nonlocal bar, done
            done += amount
            if bar is not None:
                bar.update(amount)
            elif time.monotonic() - started >= _QUIET_SECONDS and done != total and _watched():
                from tqdm.auto import tqdm

                bar = stack.enter_context(tqdm(desc=label, total=total, initial=done, leave=False))

        yield advance


def _watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
