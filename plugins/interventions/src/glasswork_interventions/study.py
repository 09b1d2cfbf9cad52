"""Annotated rows, coded and split, and what is kept of them between epochs."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, Self, TypeVar

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_interventions.outcome import Outcome

T = TypeVar("T")

CACHE_BYTES = 2**30
_MOST_COLUMNS = 2048


class Labelled(NamedTuple, Generic[T]):
    """Something computed from some rows, with their (N, W) concept values and codes of y."""

    content: T
    values: Tensor
    codes: Tensor


class Study(NamedTuple):
    """A network whose only output is `target`, and the rows on which to probe or tune it."""

    network: gw.Model
    concepts: kit.Concepts
    outcome: Outcome | None
    training: gw.Data
    held: gw.Data
    first: Any
    seed: int

    @classmethod
    def of(
        cls,
        model: gw.Model,
        data: gw.Data,
        seed: int,
        *,
        kinds: Mapping[str, str] | str | None = None,
        concepts: kit.Concepts | None = None,
    ) -> Self:
        """Read the kinds of the concepts and of y, and hold out a fifth of the rows."""
        concepts = concepts or kit.Concepts.of(data.get("concepts"), kinds)
        if concepts.width > _MOST_COLUMNS:
            widest = max(concepts.labels, key=lambda label: label.width)
            raise gw.DataError(
                f"The concepts take {concepts.width} columns, and the most is {_MOST_COLUMNS}. "
                f"The widest is {widest.name!r}, with {widest.width}."
            )
        network = model.output(next(iter(model.outputs))) if len(model.outputs) > 1 else model
        first = network.prepare(next(data.batches(1)).x)
        with torch.no_grad():
            output = network.forward(first)
        network = network.recast(
            gw.Model, outputs={"target": network.spec}, report=None, provenance=None
        )
        outcome, strata = None, None
        if data.has("y") and network.kind != "embedding" and output.ndim <= 2:
            outcome = Outcome.of(network, output, data.get("y"), getattr(model, "label", None))
            codes = outcome.codes(data.get("y"))  # All at once, so that an error names its row.
            strata = None if outcome.continuous else codes[:, 0].nan_to_num(-1)
        training, held = data.hold_out(seed=seed, stratify=strata)
        return cls(network, concepts, outcome, training, held, first, seed)

    def read(self, data: gw.Data, compute: Callable[[Any], T]) -> Iterator[Labelled[T]]:
        """Yield `compute(x)` for each prepared batch, with its labels on the same device."""
        device = self.network.device
        for batch in self.network.batches(data):
            values = self.concepts.spread(self.concepts.encode(batch.concepts))
            known = self.outcome is not None and batch.y is not None
            unknown = torch.full((len(values), 1), torch.nan, device="cpu")
            codes = self.outcome.codes(batch.y) if self.outcome and known else unknown
            with torch.no_grad():
                content = compute(batch.x)
            yield Labelled(content, values.to(device), codes.to(device))


@attrs.frozen(eq=False)
class Cache(Generic[T]):
    """`study.read`, kept up to a budget of bytes and computed again past it.

    Batches of one shape are joined, so that they can be shuffled and edited together.
    """

    kept: list[Labelled[T]]
    rest: Callable[[], Iterator[Labelled[T]]] | None = None

    @classmethod
    def of(cls, study: Study, data: gw.Data, compute: Callable[[Any], T], share: float) -> Self:
        """Read the rows, until they take this share of the budget."""
        if data.size is not None:  # Rows that are read again must not come sorted by label.
            generator = torch.Generator().manual_seed(study.seed)
            data = data.take(torch.randperm(data.size, generator=generator, device="cpu"))
        groups: dict[Hashable, list[Labelled[T]]] = {}
        room, rows, rest = CACHE_BYTES * share, 0, None
        for part in study.read(data, compute):
            room -= sum(leaf.nbytes for leaf in gw.tree.leaves(part))
            if room < 0:
                # A loader whose rows cannot be addressed is read again as a whole.
                unread = data if data.size is None else data.take(slice(rows, None))
                rest = functools.partial(study.read, unread, compute)
                groups = {} if data.size is None else groups
                break
            groups.setdefault(gw.tree.shapes(part), []).append(part)
            rows += len(part.values)
        return cls([gw.tree.concat(groups.pop(key)) for key in list(groups)], rest)

    def __iter__(self) -> Iterator[Labelled[T]]:
        yield from self.kept
        if self.rest is not None:
            yield from self.rest()
