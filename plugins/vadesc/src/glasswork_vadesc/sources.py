"""From a table, images, an encoder or a backbone to the feature vectors of the training rows."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork_vadesc import outcomes
from glasswork_vadesc.inputs import Cells, ImageReader, Pictures, Pixels

_MOST_NARROW = 128  # Encoded columns. A wider table is modelled through its principal components.
_MOST_LEVELS = 1000
_FEATURES = {"features": gw.Output(kind="embedding")}


@attrs.frozen(eq=False)
class Source:
    """How one kind of input is read.

    Attributes:
        model: Reads what the user gave. Its module gives feature vectors.
        restore: The way from feature vectors back to inputs.
        cells: For a narrow table, whose columns each get a likelihood, their kinds.
    """

    model: gw.Model
    restore: nn.Module
    cells: Cells | None = None

    @property
    def features(self) -> nn.Module:
        """The module that gives feature vectors."""
        return self.model.module

    def fetcher(self, data: gw.Data) -> Callable[[Tensor], Any]:
        """Make a function that gives the prepared inputs of some rows."""
        return lambda rows: self.model.prepare(next(data.take(rows).batches(len(rows))).x)


@attrs.frozen(eq=False)
class Cohort:
    """Patients as feature vectors with outcomes.

    Attributes:
        features: (N, width).
        known: For a narrow table, which features were not imputed. Otherwise (N, 0).
        log_time: (N,).
        event: (N,), as 0 or 1.
        earliest: What a time of 0 was taken to be: half of the shortest positive training time.
    """

    features: Tensor
    known: Tensor
    log_time: Tensor
    event: Tensor
    earliest: float

    @classmethod
    def of(cls, source: Source, data: gw.Data, earliest: float) -> "Cohort":
        """Read features and outcomes in one pass, so that they match in any loader."""
        parts, view = [], source.model.isolated()
        for batch in view.batches(data):
            features = view.predict(batch.x).float()
            kit.require_finite(features, batch, "The features of rows")
            known = features[:, :0] > 0
            if source.cells is not None:
                known = ~batch.x[:, source.cells.owners].isnan()
            parts.append((features, known, *outcomes.tensors(batch, earliest, features)))
        features, known, log_time, event = (torch.cat(part) for part in zip(*parts, strict=True))
        return cls(features, known, log_time, event, earliest)

    def join(self, other: "Cohort") -> "Cohort":
        """Put two cohorts together."""
        names = ("features", "known", "log_time", "event")
        joined: Any = {n: torch.cat([getattr(self, n), getattr(other, n)]) for n in names}
        return attrs.evolve(self, **joined)

    def sample(self, most: int) -> Tensor | slice:
        """Pick at most so many rows, one of them with an event."""
        if len(self.event) <= most:
            return slice(None)
        rows = torch.randperm(len(self.event), device="cpu")[: most - 1].to(self.event.device)
        return torch.cat([rows, self.event.argmax()[None]])


def plain(data: gw.Data, train: gw.Data, device: torch.device) -> Source:
    """Read a table or images with no network. Scaling and imputation come from `train`."""
    first = next(data.batches(1)).x
    if isinstance(first, list) and hasattr(first[0], "convert"):
        mode = first[0].mode if first[0].mode in ("L", "F", "I", "I;16") else "RGB"
        reader = ImageReader(mode, first[0].size)
        return _images(tuple(reader(first).shape[1:]), reader, device)
    if isinstance(first, dict | tuple) or (isinstance(first, list) and isinstance(first[0], str)):
        raise gw.DataError("x must be a table or images. For anything else, pass backbone=.")
    if len(shape := np.shape(first)) > 2:
        return _images(shape[1:], None, device)
    return _table(train, kit.TableEncoder.columns_of(first if data.streamed else data.x), device)


def _images(shape: tuple[int, ...], reader: ImageReader | None, device: torch.device) -> Source:
    pixels = Pixels(tuple(shape)).to(device)
    return Source(gw.Model(pixels, outputs=_FEATURES, reader=reader), Pictures(pixels))


def _table(train: gw.Data, columns: gw.Columns, device: torch.device) -> Source:
    reading = gw.Model(nn.Identity(), columns=columns)
    matrix = torch.cat([reading.prepare(b.x).cpu() for b in train.batches(4096)])
    matrix = matrix if matrix.is_floating_point() else matrix.float()
    if len(infinite := matrix.isinf().nonzero()):
        row, column = infinite[0].tolist()
        raise gw.DataError(
            f"Column {columns.names[column]!r} is infinite in row {train.get('ids')[row]}."
        )
    time, event = (matrix.new_tensor(values) for values in outcomes.of(train))
    kit.check_table(matrix, columns, {"time": time, "event": event}, _MOST_LEVELS)
    table = kit.TableEncoder.fit(matrix, columns)
    cells = Cells(table, matrix).to(device)
    model = gw.Model(
        table.to(device), outputs=_FEATURES, columns=columns, hints=table.hints("features")
    )
    return Source(model, cells, cells if table.width <= _MOST_NARROW else None)


def pretrained(
    backbone: Any, data: gw.Data, layer: str | None, tune: bool, device: torch.device
) -> Source:
    """Read features from a backbone. There is no way back from them."""
    features = kit.Features.of(backbone, data, layer=layer, tune=tune, device=device)
    return Source(features.model("features"), nn.Identity())


def autoencoder(
    front: Source,
    encoder: nn.Module,
    decoder: nn.Module | None,
    parts: tuple[gw.Data, gw.Data],
    batch_size: int,
    **training: Any,
) -> Source:
    """Train copies of the user's encoder and decoder to reconstruct the inputs.

    They get a table as `front` encodes it, and images as they are. Without a decoder, a small one
    is added.
    """
    table, device = isinstance(front.features, kit.TableEncoder), front.model.device
    before = front.features if table else nn.Identity()
    fetch, fetch_held = (front.fetcher(part) for part in parts)

    def inputs(x: Tensor) -> Tensor:
        given: Tensor = before(x.float())
        return given

    some = fetch(torch.randperm(len(parts[0]), device="cpu")[:256])
    wrapped = gw.wrap(encoder, kind="embedding")
    features = kit.Features.of(wrapped, inputs(some[:1]), tune=True, device=device)
    target: Callable[[Tensor], Tensor] = inputs
    restore, centre, scale = front.restore if table else nn.Identity(), 0.0, 1.0
    if own := decoder is not None:
        back = gw.wrap(decoder).copy(device).module.float().requires_grad_(True)
        _check_decoder(back, features(inputs(some[:2])), inputs(some[:2]))
        restore = restore if table else nn.Unflatten(1, some.shape[1:])
    else:
        target, restore = front.features, front.restore
        flat = target(some)
        centre, scale = float(flat.mean()), float(flat.std()) or 1.0
        last = nn.Linear(128, flat.shape[1])
        back = nn.Sequential(nn.Linear(features.width, 128), nn.SiLU(), last).to(device)

    def loss(x: Tensor) -> Tensor:
        wanted = (target(x).flatten(1) - centre) / scale
        return nn.functional.mse_loss(back(features(inputs(x))).flatten(1), wanted)

    def held_out() -> Iterator[Tensor]:
        for rows in torch.arange(len(parts[1]), device="cpu").split(batch_size):
            yield loss(fetch_held(rows)) * len(rows)

    kit.train(
        nn.ModuleList([features, back]),
        lambda rows: loss(fetch(rows)),
        kit.minibatches(len(parts[0]), batch_size, torch.device("cpu")),
        validate=lambda: sum(held_out()),
        label="vadesc's autoencoder",
        **training,
    )
    if not own:
        last.weight.data *= scale
        last.bias.data.mul_(scale).add_(centre)
    module = nn.Sequential(OrderedDict(table=before, encoder=features)) if table else features
    hints = front.model.hints
    hints = (
        attrs.evolve(hints, embedding="features.table.expand")
        if table
        else features.model("features").hints
    )
    after = nn.Sequential(back, nn.Flatten(), restore).requires_grad_(False)
    return Source(front.model.replace(module=module, hints=hints), after)


def _check_decoder(decoder: nn.Module, features: Tensor, wanted: Tensor) -> None:
    shape = gw.wrap(decoder).predict(features.detach()).shape[1:]
    if shape.numel() != wanted[0].numel():
        raise gw.ModelError(
            f"decoder gives rows of shape {tuple(shape)}, but the encoder takes "
            f"{tuple(wanted.shape[1:])}."
        )
