"""Explaining more rows than memory holds, into a folder from which a stopped run resumes."""

import collections
import re
import time
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np

from glasswork import _verbs, tree
from glasswork._data import Data
from glasswork._errors import DataError, FileError, SettingsError
from glasswork._executors import Executor
from glasswork._files import load, save
from glasswork._methods import Explainer
from glasswork._provenance import Provenance
from glasswork._registry import configure
from glasswork._results import Explanation
from glasswork._stamp import stamp
from glasswork._summary import Summary, summarise
from glasswork._wrap import wrap

_RUN, _LOCK = "run.glass", ".lock"
_SHARD = re.compile(r"(\d{12})-(\d{12})-([0-9a-f]{16})\.glass")
_SHARD_BYTES, _SHARD_SECONDS = 2**25, 30


class _Shard(NamedTuple):
    """The result for rows `start` to `stop`, and a hash of those rows."""

    start: int
    stop: int
    stamp: str

    @property
    def name(self) -> str:
        return f"{self.start:012}-{self.stop:012}-{self.stamp}.glass"


class Shards:
    """A folder that `explain_into` wrote or is writing. Iterating gives each shard's result.

    Attributes:
        folder: The folder.
    """

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder)
        if not (self.folder / _RUN).is_file():
            raise FileError(
                f"{folder} is not a folder that gw.explain_into wrote: it has no {_RUN}."
            )
        self._run = load(self.folder / _RUN)
        if not isinstance(self._run, dict) or "batch" not in self._run:
            raise FileError(f"{folder} has a {_RUN} that gw.explain_into did not write.")
        names = filter(None, (_SHARD.fullmatch(file.name) for file in self.folder.iterdir()))
        self._shards = sorted(_Shard(int(name[1]), int(name[2]), name[3]) for name in names)

    @property
    def rows(self) -> int:
        """The number of rows that are finished."""
        return sum(shard.stop - shard.start for shard in self._shards)

    @property
    def complete(self) -> bool:
        """Whether the run reached the end of its data, and no shard is missing."""
        starts = [shard.start for shard in self._shards] + [self._run["rows"]]
        return starts == [0] + [shard.stop for shard in self._shards]

    def __repr__(self) -> str:
        return f"Shards({str(self.folder)!r}, rows={self.rows}, complete={self.complete})"

    def __iter__(self) -> Iterator[Explanation]:
        if not self.complete:
            raise FileError(
                f"{self.folder} is unfinished, with {self.rows} rows so far. Run the same call "
                "again to finish it, or pass partial=True to summary()."
            )
        return map(self._read, self._shards)

    def _read(self, shard: _Shard) -> Explanation:
        result: Explanation = load(self.folder / shard.name)
        return result

    def take(self, rows: Sequence[int]) -> Explanation:
        """Return the result for some rows, by position. Only their shards are read."""
        wanted, parts, order = np.asarray(rows, dtype=np.int64), [], []
        for shard in self._shards:
            if len(own := np.flatnonzero((shard.start <= wanted) & (wanted < shard.stop))):
                parts.append(self._read(shard).take((wanted[own] - shard.start).tolist()))
                order += own.tolist()
        if len(order) < len(wanted) or not parts:
            lacking = np.delete(wanted, order)[:5].tolist() or "at all in an empty list"
            raise DataError(f"{self.folder} has {self.rows} rows, and no rows {lacking}.")
        return parts[0].concat(parts).take(np.argsort(order).tolist())

    def summary(self, *, partial: bool = False) -> Summary:
        """Summarise all rows, with one shard in memory. `partial` accepts an unfinished run."""
        summary = summarise(map(self._read, self._shards) if partial and self._shards else self)
        notes = {"rows": self.rows, "complete": self.complete, **summary.diagnostics}
        return attrs.evolve(summary, diagnostics=notes)


def explain_into(
    folder: str | PathLike[str],
    method: str | Explainer | type[Explainer],
    /,
    model: Any,
    data: Any,
    *,
    executor: Executor | None = None,
    **settings: Any,
) -> Shards:
    """Explain each row, writing shards as they finish. The same call resumes a stopped run.

    Args:
        folder: A new or empty folder, or that of an earlier run of the same work.
        method: A row-wise explainer, or its name.
        model: A Model, or anything that `wrap` takes.
        data: A Data, or a bare input, such as a `DataLoader`.
        executor: Runs the batches.
        **settings: The explainer's settings.
    """
    import filelock

    explainer = configure(method, Explainer, settings)  # type: ignore[type-abstract]
    if not explainer.rowwise:
        raise SettingsError(f"{explainer.name} gives one result for all rows. Use gw.explain.")
    job = _verbs.Explaining.of(explainer, wrap(model), data, executor)
    work = {"method": explainer.name, "settings": stamp(explainer), "model": stamp(job.model)}
    path = Path(folder)
    try:
        path.mkdir(exist_ok=True)
    except OSError as error:
        raise FileError(f"Cannot write {folder}: {error}") from error
    if not (path / _RUN).exists() and any(path.glob("[!.]*")):
        raise FileError(f"{folder} holds other files. Give a new or empty folder.")
    try:
        with filelock.FileLock(path / _LOCK, blocking=False):
            if not ((path / _RUN).exists() and Shards(path).rows):
                save({**work, "batch": job.batch_rows(), "rows": None}, path / _RUN)
            _resume(Shards(path), job, work)
    except filelock.Timeout as error:
        raise FileError(f"Another run is writing to {folder}.") from error
    return Shards(path)


def _resume(folder: Shards, job: _verbs.Explaining, work: dict[str, str]) -> None:
    for key, value in work.items():
        if folder._run[key] != value:
            raise FileError(f"{folder.folder} is from a run with other {key}. Give a new folder.")
    for draft in folder.folder.glob(".*.draft"):
        draft.unlink()
    plan, writer = _Plan(folder), _Writer(folder.folder, job.provenance())
    try:
        for result in job.results(plan.unfinished(job.batches(folder._run["batch"]))):
            writer.add(plan.sent.popleft(), result)
    finally:
        writer.flush()
    save({**folder._run, "rows": plan.rows}, folder.folder / _RUN)


def _joined(batches: Sequence[_Shard]) -> _Shard:
    return _Shard(batches[0].start, batches[-1].stop, stamp([batch.stamp for batch in batches]))


@attrs.define
class _Plan:
    """Picks the batches that no shard holds, and checks the others against their shard's hash."""

    folder: Shards
    sent: collections.deque[_Shard] = attrs.Factory(collections.deque)
    rows: int = 0

    def unfinished(self, batches: Iterator[Data]) -> Iterator[Data]:
        ahead, seen = collections.deque(self.folder._shards), []
        for batch in batches:
            place = _Shard(self.rows, self.rows + len(batch), stamp(batch))
            self.rows = place.stop
            if not ahead or place.stop <= ahead[0].start:
                self.sent.append(place)
                yield batch
                continue
            seen.append(place)
            if place.stop >= ahead[0].stop:
                if _joined(seen) != ahead[0]:
                    break
                ahead.popleft()
                seen.clear()
        if ahead:
            raise DataError(
                f"Rows {ahead[0].start} to {ahead[0].stop - 1} are not those that "
                f"{self.folder.folder} was begun with. A run resumes only on the same rows in the "
                "same order, without random augmentation. For other data, give a new folder."
            )


@attrs.define
class _Writer:
    """Joins the results of consecutive batches, and saves them once they are large or old."""

    folder: Path
    provenance: Provenance
    places: list[_Shard] = attrs.Factory(list)
    results: list[Explanation] = attrs.Factory(list)
    size: int = 0
    since: float = attrs.Factory(time.monotonic)

    def add(self, place: _Shard, result: Explanation) -> None:
        if self.places and self.places[-1].stop != place.start:
            self.flush()
        self.results.append(result)
        self.places.append(place)
        self.size += sum(leaf.nbytes for leaf in tree.leaves(attrs.asdict(result, recurse=False)))
        if self.size >= _SHARD_BYTES or time.monotonic() - self.since >= _SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        places, results = self.places, self.results[: len(self.places)]
        self.places, self.results, self.size, self.since = [], [], 0, time.monotonic()
        if places:
            result = attrs.evolve(results[0].concat(results), provenance=self.provenance)
            save(result, self.folder / _joined(places).name)
