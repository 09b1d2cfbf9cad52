"""Repeated passes over the same rows, in which the layers before a cut run once."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork_fairness import others
from glasswork_fairness.audit import require_scores
from glasswork_fairness.groups import Floats
from glasswork_fairness.score import Score

T = TypeVar("T")

CACHE_BYTES = 2**30


class Passes:
    """Scores rows again and again. What crosses the cut is kept, or past a budget recomputed."""

    def __init__(self, model: gw.Model, data: gw.Data, score: Score, cut: str | None) -> None:
        self.model, self.data, self.score = model, data, score
        self.body: gw.Model | None = None
        self.others: others.Others | None = None
        self.head = model
        if cut is not None:
            with contextlib.suppress(gw.LayerError), torch.no_grad():  # Then every pass is whole.
                body, head = model.split(cut)
                head(body(next(model.batches(data.take(slice(2)))).x))
                self.body, self.head = body, head
        self.blocks: list[tuple[slice, Any]] = []
        start, room = 0, CACHE_BYTES
        with gw.progress("first pass", len(data)) as advance:
            for batch in model.batches(data):
                x = self._enter(batch.x) if room > 0 else None
                room -= sum(leaf.nbytes for leaf in gw.tree.leaves(x))
                self.blocks.append((slice(start, start := start + len(batch)), x))
                advance(len(batch))

    @torch.no_grad()
    def _enter(self, x: Any) -> Any:
        return x if self.body is None else self.body(x)

    def _again(self, block: slice) -> Any:
        batch = next(self.data.take(block).batches(block.stop - block.start))
        return self._enter(self.model.prepare(batch.x))

    def each(
        self, function: Callable[[Callable[[], Tensor], slice], T], rows: slice | None = None
    ) -> Iterator[T]:
        """Yield `function(run, part)` for bounded parts of `rows`; `run()` gives their output."""
        rows = rows or slice(0, len(self.data))
        for block, kept in self.blocks:
            start, stop = max(block.start, rows.start), min(block.stop, rows.stop)
            if start >= stop:
                continue
            x = self._again(block) if kept is None else kept
            x = gw.tree.take(x, slice(start - block.start, stop - block.start))

            def call(part: slice, x: Any = x, start: int = start) -> T:
                def run() -> Tensor:
                    return self.head.forward(gw.tree.take(x, part))

                return function(run, slice(start + part.start, start + part.stop))

            yield from self.head.in_batches(call, stop - start, x)

    @torch.no_grad()
    def scores(self, rows: slice | None = None) -> tuple[Floats, float]:
        """Give the log-odds on the CPU, and the mean drift of the other classes or labels."""

        def one(run: Callable[[], Tensor], part: slice) -> tuple[Tensor, Tensor]:
            return self.score(output := run()), self.drift(output, part)

        parts, drifts = zip(*self.each(one, rows), strict=True)
        scores = torch.cat(parts).cpu().double().numpy()
        return scores, float(torch.stack(drifts).sum()) / len(scores)

    def drift(self, output: Tensor, rows: slice) -> Tensor:
        """Give the summed drift of these rows."""
        return self.others.drift(output, rows) if self.others else output.new_zeros(())

    @torch.no_grad()
    def first_scores(self) -> Floats:
        """Give the log-odds of the unchanged model, which must all be numbers."""
        outputs = torch.cat(list(self.each(lambda run, _: run())))
        require_scores(self.data, np.isnan(scores := self.score(outputs).cpu().double().numpy()))
        self.others = others.Others(self.score, outputs) if others.exist(self.score) else None
        return scores
