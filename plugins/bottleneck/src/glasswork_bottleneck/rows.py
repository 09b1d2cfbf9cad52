"""The rows of a fit. Tables and a frozen backbone's features are read once and kept."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork_bottleneck.encoders import Damping, Pixels
from glasswork_bottleneck.inputs import NoViewsError, Source
from glasswork_bottleneck.kinds import Router
from glasswork_bottleneck.views import Packed

_LABELS = ("y", "concepts", "subject")
_IMAGE_SAMPLE, _DAMPING_SAMPLE, _CACHED_ROWS = 64, 512, 4096

Batch = tuple[Tensor, list[Packed]]


@attrs.frozen(eq=False)
class Reading:
    """What one pass over the data found.

    Attributes:
        kept: For each modality, its table or its backbone's features. None for bare images.
        labels: `y`, `concepts` and `subject` where given, as the user wrote them.
        pictures: The form of each modality that is plain pixels.
    """

    kept: list[Packed | None]
    labels: dict[str, Any]
    pictures: dict[str | None, kit.Picture]


def _prepared(front: gw.Model, data: gw.Data) -> Iterator[gw.Data]:
    """Yield prepared batches, and name rows without views by their ids."""
    start = 0
    try:
        for batch in front.batches(data):
            yield batch
            start += len(batch)
    except NoViewsError as error:
        rows = [start + row for row in error.rows]
        ids = rows if data.streamed else np.asarray(data.get("ids"))[rows].tolist()
        raise NoViewsError(ids, "") from None


def read(
    data: gw.Data,
    front: gw.Model,
    sources: Sequence[Source],
    features: Sequence[kit.Features | None],
) -> Reading:
    """Read the data once. `front` prepares its batches."""
    extractors = [None if cut is None else cut.model().isolated() for cut in features]
    parts: list[list[Packed]] = [[] for _ in sources]
    names = [name for name in _LABELS if data.has(name)]
    loaded: dict[str, list[Any]] = {name: [] for name in names if getattr(data, name) is None}
    pictures: dict[str | None, kit.Picture | None] = {}
    for number, batch in enumerate(_prepared(front, data), 1):
        for name, values in loaded.items():
            values.append(batch.get(name))
        for source, extractor, found in zip(sources, extractors, parts, strict=True):
            views = source.pack(batch.x)
            if source.name not in pictures and gw.tree.count(views.values):
                pictures[source.name] = kit.Picture.of(views.values)
            if extractor:
                views = views.map(extractor.predict)
            elif _is_image(source, views.values):
                _check(source, views, batch, table=False)
                continue
            _check(source, views, batch, table=not extractor)
            found.append(views)
        if data.streamed or any(extractors):
            # Many small arrays kept between large freed ones would stop the heap from reusing them,
            # so they are merged as the digits of a binary counter are.
            last = (number & -number).bit_length()
            for found in filter(None, parts):
                found[-last:] = [Packed.concat(found[-last:])]
            for values in loaded.values():
                values[-last:] = [_join(values[-last:])]
    kept = [Packed.concat(found) if any(len(p.values) for p in found) else None for found in parts]
    labels = {n: _join(loaded[n]) if n in loaded else data.get(n) for n in names}
    return Reading(kept, labels, {name: form for name, form in pictures.items() if form})


def _is_image(source: Source, values: Any) -> bool:
    if isinstance(values, Tensor) and values.ndim in (2, 4):
        if values.ndim == 4 and values.shape[1] > 4 >= values.shape[3]:
            raise gw.DataError(
                f"Images must be (channels, height, width), but are {(*values.shape[1:],)}. "
                "Move the channels to the front."
            )
        return values.ndim == 4
    shapes = gw.listing(tuple(leaf.shape[1:]) for leaf in gw.tree.leaves(values))
    raise gw.DataError(
        f"One {'view' if source.multiview else 'row'} of {source.name or 'x'} has shape {shapes}. "
        "Without a backbone= it must be a vector or a (channels, height, width) image. If its "
        "first axis counts views, pass {'views': x}. For grey images, pass x[:, None]. For "
        "modalities, pass a dict by name."
    )


def _check(source: Source, views: Packed, batch: gw.Data, table: bool) -> None:
    """Refuse infinite values, and NaN anywhere but in a table."""
    if bool(views.values.sum().isfinite()):
        return
    wrong = views.values.isinf() if table else ~views.values.isfinite()
    if len(places := wrong.flatten(1).any(1).nonzero()):
        row = int(places[0] if views.mask is None else views.mask.nonzero()[int(places[0]), 0])
        name, what = source.name or "x", "infinite" if table else "not finite"
        if table and source.columns is not None:
            name = f"Column {source.columns.names[int(wrong[int(places[0])].nonzero()[0])]!r}"
        raise gw.DataError(f"{name} is {what} in row {np.asarray(batch.get('ids'))[row]}.")


def _join(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Mapping):
        return {key: _join([part[key] for part in parts]) for key in parts[0]}
    return np.concatenate([part.cpu() if isinstance(part, Tensor) else part for part in parts])


@attrs.define(eq=False)
class Rows:
    """Training and held-out rows, numbered together, as the branches take them.

    Attributes:
        front: Prepares batches.
        sources: The modalities.
        data: The data and, after it, the user's validation data.
        train: The numbers of the training rows.
        held: Those of the held-out rows.
        stems: For each modality, what precedes the branches.
        shapes: The shape of one view after its stem.
        kinds: How many kinds of view the stem tells apart.
        cache: A modality's rows after its stem, or None if they are read each time.
    """

    front: gw.Model
    sources: Sequence[Source]
    data: list[gw.Data]
    train: Tensor
    held: Tensor
    stems: list[nn.Module] = attrs.Factory(list)
    shapes: list[tuple[int, ...]] = attrs.Factory(list)
    kinds: list[int] = attrs.Factory(list)
    cache: list[Packed | None] = attrs.Factory(list)

    @torch.no_grad()
    def add(
        self, source: Source, kept: Packed | None, features: kit.Features | None, specialise: bool
    ) -> None:
        """Fit a modality's stem on the training rows, and keep its output."""
        if kept is None:
            images = self._sample(source)
            self.stems.append(Pixels(images))
            self.shapes.append(tuple(images.shape[1:]))
            self.kinds.append(1)
            self.cache.append(None)
            return
        trains = torch.zeros(
            len(self.train) + len(self.held), dtype=torch.bool, device=self.train.device
        )
        trains[self.train] = True
        seen = trains if kept.mask is None else trains.repeat_interleave(kept.mask.sum(1))
        if not len(seen := seen.nonzero()[:, 0]):
            raise gw.DataError(f"No training row has a view of {source.name!r}.")
        first: nn.Module | None = features
        if first is None:
            training = kept.values.index_select(0, seen)
            first = kit.TableEncoder.fit(training, source.columns).to(training.device)
            kept = kept.map(first)
        damping = Damping.fit(kept.values[seen[:: -(-len(seen) // _DAMPING_SAMPLE)]])
        kept = kept.map(damping)
        router = None
        if specialise and source.multiview:
            router = Router.find(kept.take(self.train[:: -(-len(self.train) // _CACHED_ROWS)]))
        self.stems.append(nn.Sequential(first, damping, *[router] if router else []))
        self.shapes.append((len(damping.mean),))
        self.kinds.append(len(router.means) if router else 1)
        self.cache.append(kept.map(router) if router else kept)

    def _sample(self, source: Source) -> Tensor:
        """Give some training images of a modality."""
        found = []
        for batch in self._stream(self.train[torch.randperm(len(self.train), device="cpu")], 16):
            if len(images := source.pack(batch).values):
                found.append(images)
            if sum(map(len, found)) >= _IMAGE_SAMPLE:
                break
        if not found:
            raise gw.DataError(f"No training row has a view of {source.name!r}.")
        return torch.cat(found)

    def _stream(self, rows: Tensor, size: int) -> Iterator[Any]:
        """Read and prepare rows that all lie in the data, or all in the validation data."""
        if any(data.size is None for data in self.data):
            raise gw.DataError(
                "Training an image encoder or tuning a backbone needs rows that can be shuffled. "
                "Give a Dataset, or a loader without a custom sampler, or freeze the backbone."
            )
        positions, data = rows.cpu().numpy(), self.data[0]
        if positions[0] >= len(data):
            positions, data = positions - len(data), self.data[1]
        if data.streamed:
            batches = data.take(positions).batches(size)
        else:
            bare = gw.Data(data.x)
            batches = (bare.take(positions[i : i + size]) for i in range(0, len(positions), size))
        return (self.front.prepare(batch.x) for batch in batches)

    @property
    def streams(self) -> bool:
        """Whether some modality is read anew in each epoch."""
        return any(kept is None for kept in self.cache)

    def batches(self, rows: Tensor, size: int) -> Iterator[Batch]:
        """Yield the numbers and views of these rows, in order."""
        size = -(-len(rows) // -(-len(rows) // size))  # So that the last batch is not tiny.
        inputs = self._stream(rows, size) if self.streams else None
        cached = [
            kept.batches(rows, size, kinds) if kept else None
            for kept, kinds in zip(self.cache, self.kinds, strict=True)
        ]
        for part in rows.split(size):
            x = next(inputs) if inputs else None
            each = zip(self.sources, self.stems, cached, strict=True)
            yield part, [next(own) if own else s.pack(x).map(stem) for s, stem, own in each]

    def shuffled(self, size: int) -> Callable[[], Iterator[Batch]]:
        """Make the batches of an epoch."""
        train = self.train
        return lambda: self.batches(train[torch.randperm(len(train), device="cpu")], size)

    @torch.no_grad()
    def run(self, branch: Callable[[list[Packed]], Tensor], rows: Tensor, size: int) -> Tensor:
        """Give a branch's outputs for these rows."""
        batches = self.batches(rows, size if self.streams else _CACHED_ROWS)
        return torch.cat([branch(views) for _, views in batches])

    def run_all(self, branch: nn.Module, size: int) -> Tensor:
        """Give a branch's outputs for all rows, in the order of their numbers."""
        outputs = torch.cat([self.run(branch, rows, size) for rows in (self.train, self.held)])
        return outputs[torch.cat([self.train, self.held]).argsort()]

    @torch.no_grad()
    def refresh(self, positions: Sequence[int], size: int) -> None:
        """Keep the output of these modalities' stems again, after they were tuned."""
        found = [
            [views[i] for i in positions]
            for rows in (self.train, self.held)
            for _, views in self.batches(rows, size)
        ]
        order = torch.cat([self.train, self.held]).argsort()
        for position, parts in zip(positions, zip(*found, strict=True), strict=True):
            self.cache[position] = Packed.concat(parts).take(order)
