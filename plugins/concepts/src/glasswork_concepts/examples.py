"""Which rows stand for and against each concept."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

import glasswork as gw
from glasswork import kit

FEWEST, _MOST_CONCEPTS = 5, 2000

Rows = NDArray[np.int64]
Column = tuple[str, NDArray[Any]]  # A name, and for each row 1, 0 or NaN.


class Concept(NamedTuple):
    """One concept's examples: their places among all examples, labels and subjects."""

    name: str
    members: Rows
    present: NDArray[np.bool_]
    subjects: Rows

    @property
    def labels(self) -> torch.Tensor:
        """1 where the concept is present and -1 where not, in double precision."""
        return 2 * torch.from_numpy(self.present).double() - 1


@attrs.frozen(eq=False)
class Examples:
    """The examples of all concepts.

    Attributes:
        sources: The rows from which they come, counted on from one source to the next.
        subjects: The subject of each of those rows.
        rows: Those that some concept uses, in order.
        concepts: The concepts that have enough examples.
        notes: What the diagnostics should say about the choice.
    """

    sources: list[gw.Data]
    subjects: Rows
    rows: Rows
    concepts: list[Concept]
    notes: dict[str, str]

    @classmethod
    def from_table(cls, data: gw.Data, samples: int, seed: int) -> Self:
        """Choose among rows that have concept labels."""
        if not data.has("concepts"):
            raise gw.DataError(
                "No concepts were given. Label rows with gw.Data(x, concepts=table), or name sets "
                "of inputs with examples={'striped': images, ...}."
            )
        data.take(slice(1))  # Refuses a loader whose order may change between two readings.
        return cls._chosen([data], data.subjects(), _columns(data.get("concepts")), samples, seed)

    @classmethod
    def from_sets(cls, sets: Mapping[Any, Any], negatives: Any, samples: int, seed: int) -> Self:
        """Choose among named sets. Without `negatives`, each is set against the others."""
        if len(sets) < 1 + (negatives is None):
            raise gw.SettingsError(
                "A concept needs rows that lack it. Give examples= a set and negatives=, or two "
                "sets or more."
            )
        named = [*sets.items(), *([] if negatives is None else [("negatives", negatives)])]
        sources = [_set(name, rows) for name, rows in named]
        owner = np.repeat(np.arange(len(sources)), [len(source) for source in sources])
        keys = [key for number, source in enumerate(sources) for key in _subjects(source, number)]
        subjects = np.unique(keys, return_inverse=True)[1]
        against = np.where((owner == len(sets)) | (negatives is None), 0, np.nan)
        columns = ((str(name), np.where(owner == k, 1, against)) for k, name in enumerate(sets))
        self = cls._chosen(sources, subjects, columns, samples, seed)
        note = "No negatives= were given, so each concept is set against the other sets."
        return attrs.evolve(self, notes={"negatives": note}) if negatives is None else self

    @classmethod
    def _chosen(
        cls,
        sources: list[gw.Data],
        subjects: Rows,
        columns: Iterable[Column],
        samples: int,
        seed: int,
    ) -> Self:
        # One order for all concepts, so that they share as many rows as they can.
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(subjects))
        order = order[rng.permutation(len(subjects))[subjects[order]].argsort(kind="stable")]
        found, skipped = [], []
        for name, labels in columns:
            sides = _thinned([order[labels[order] == side] for side in (1, 0)], subjects, samples)
            if min(map(len, sides)) < FEWEST:
                skipped.append(f"{name} ({len(sides[0])} with, {len(sides[1])} without)")
                continue
            rows = np.sort(np.concatenate(sides))
            found.append(Concept(name, rows, labels[rows] == 1, subjects[rows]))
            if len(found) > _MOST_CONCEPTS:
                raise gw.DataError(f"There are more than {_MOST_CONCEPTS} concepts. Give fewer.")
        if not found:
            raise gw.DataError(
                f"A concept needs {FEWEST} examples with it and {FEWEST} without, and none has "
                f"them: {gw.listing(skipped)}."
            )
        rows = np.unique(np.concatenate([concept.members for concept in found]))
        found = [c._replace(members=rows.searchsorted(c.members)) for c in found]
        notes = {"too_few_examples": gw.listing(skipped, 20)} if skipped else {}
        return cls(sources, subjects, rows, found, notes)

    def parts(self) -> Iterator[gw.Data]:
        """Yield the rows that are used, in order."""
        used = np.zeros(len(self.subjects), bool)
        used[self.rows] = True
        for source in self.sources:
            for part in source.batches(256) if source.size is None else [source]:
                wanted, used = used[: len(part)], used[len(part) :]
                if wanted.any():
                    yield part if wanted.all() else part.take(wanted)


def _set(name: Any, rows: Any) -> gw.Data:
    try:
        data = gw.Data.of(rows)
    except gw.DataError as error:
        raise gw.DataError(f"In the set {name!r}: {error}") from error
    if len(data) < FEWEST:
        raise gw.DataError(f"The set {name!r} has {len(data)} rows, but needs {FEWEST}.")
    return data


def _subjects(data: gw.Data, number: int) -> list[str]:
    """Name each row's subject so that one patient has one name in all sets."""
    if not data.has("subject"):
        return [f"row {row} of set {number}" for row in range(len(data))]
    return kit.subject_keys(data.take(slice(None)))


def _columns(table: Any) -> Iterator[Column]:
    """Make yes-or-no concepts: a category against the rest, a measurement above its median."""
    concepts = kit.Concepts.of(table)
    for label, codes in zip(concepts.labels, concepts.encode(table).T, strict=True):
        if label.kind == "binary":
            tests: Iterable[Any] = [(label.name, codes == 1)]
        elif label.kind == "categorical":
            tests = ((f"{label.name}={level}", codes == i) for i, level in enumerate(label.levels))
        elif (codes > (median := float(codes.nanmedian()))).any():
            tests = [(f"{label.name}>{median:g}", codes > median)]
        else:
            tests = [(f"{label.name}={median:g}", codes == median)]
        for name, present in tests:
            yield name, torch.where(codes.isnan(), codes, present).numpy()


def _thinned(sides: list[Rows], subjects: Rows, samples: int) -> list[Rows]:
    """Keep up to `samples` of each side's rows, which come subject by subject.

    Both sides keep equally many of a subject's rows. Otherwise a subject's size would tell its
    label, and shuffling the labels would no longer be a fair comparison.
    """
    if max(map(len, sides)) <= samples:
        return sides
    each = math.ceil(2 * samples / np.count_nonzero(np.bincount(subjects[np.concatenate(sides)])))
    kept = []
    for rows in sides:
        early = np.ones(len(rows), bool)
        early[each:] = subjects[rows[each:]] != subjects[rows[:-each]]
        kept.append(rows[early][:samples])
    return kept
