"""What a model's inputs are: one or several modalities, each with one view a row or many."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_bottleneck import views
from glasswork_bottleneck.views import Packed


@gw.saveable("bottleneck.source")
@attrs.frozen(eq=False)
class Source:
    """One modality.

    Attributes:
        name: Its key in `x`, or None if it is all of `x`.
        multiview: Whether a row has any number of views of it.
        columns: The columns of a data frame.
        reader: Reads texts or images.
    """

    name: str | None
    multiview: bool
    columns: gw.Columns | None = None
    reader: Any = None

    def part(self, x: Any) -> Any:
        """Pick this modality from the inputs."""
        if self.name is None:
            return x
        if not isinstance(x, Mapping) or self.name not in x:
            given = gw.listing(x) if isinstance(x, Mapping) else type(x).__name__
            raise gw.DataError(
                f"x must be a dict with the modality {self.name!r}, but has {given}."
            )
        return x[self.name]

    def read(self, x: Any) -> Any:
        """Turn this modality of some rows into tensors."""
        part = self.part(x)
        return views.pad(part, self._tensors) if self.multiview else self._tensors(part)

    def _tensors(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return x
        if self.reader is not None and not hasattr(x, "items"):
            return self.reader(x)
        return gw.Model(torch.nn.Identity(), columns=self.columns).prepare(x)

    def pack(self, prepared: Any) -> Packed:
        """Give the real views of this modality."""
        part = self.part(prepared)
        return Packed.of(part) if self.multiview else Packed(part)


@gw.saveable("bottleneck.inputs")
@attrs.frozen(eq=False)
class Inputs:
    """The reader of a model with views or modalities."""

    reads_all: ClassVar[bool] = True
    sources: tuple[Source, ...]

    def __call__(self, x: Any) -> Any:
        """Turn some rows into tensors. Views are padded, and come with a mask."""
        read = {source.name: source.read(x) for source in self.sources}
        if all(source.multiview for source in self.sources):
            seen = functools.reduce(torch.logical_or, (p["mask"].any(1) for p in read.values()))
            if empty := (~seen).nonzero().flatten().tolist():
                raise NoViewsError(empty)
        return read.get(None, read)


class NoViewsError(gw.DataError):
    """Some rows of a batch have no view at all."""

    def __init__(self, rows: Any, where: str = " of its batch") -> None:
        super().__init__(rows, where)
        self.rows, self.where = rows, where

    def __str__(self) -> str:
        return (
            f"Row {gw.listing(self.rows)}{self.where} has no views. Every row needs at least one: "
            "drop those that have none."
        )


def survey(
    data: gw.Data,
    backbone: Any,
    layer: str | Mapping[str, str] | None,
    fuses: bool,
    device: torch.device,
) -> tuple[tuple[Source, ...], list[kit.Features | None]]:
    """Find the modalities of `data`, and cut the backbone of each that has one.

    `fuses` says that the user chose a fusion, so that the second axis of an array counts views.
    """
    x = next(data.batches(64)).x if data.streamed else data.x
    backbones, layers = {None: backbone}, {None: layer}
    if isinstance(x, Mapping) and not views.is_marked(x) and not _is_model(backbone):
        backbones = _by_modality("backbone", backbone, x)
        layers = _by_modality("layer", layer, x)
    elif isinstance(backbone, Mapping) or isinstance(layer, Mapping):
        raise gw.SettingsError(
            "For modalities, x, backbone= and layer= are all dicts by name. Otherwise none is."
        )
    sources, features = [], list[kit.Features | None]()
    for name, own in backbones.items():
        part = x if name is None else x[name]
        multiview = views.is_marked(part) or views.is_nested(part)
        if fuses and not multiview and not isinstance(part, Mapping):
            multiview = name is None or (own is None and np.ndim(part) in (3, 5))
        source = Source(name, multiview)
        example = _example(source, data, x)
        if own is not None:
            features.append(cut := kit.Features.of(own, example, layer=layers[name], device=device))  # type: ignore[arg-type]
            source = attrs.evolve(source, columns=cut.model().columns, reader=cut.model().reader)
        elif layers[name] is not None:
            raise gw.SettingsError(f"layer={layers[name]!r} needs a backbone= to cut.")
        else:
            if isinstance(example, list) and hasattr(example[0], "split"):  # A text or a PIL image.
                raise gw.DataError(
                    f"{name or 'x'} holds texts or images. Give a model that reads them, as in "
                    "backbone=gw.wrap(module, preprocess=...)."
                )
            features.append(None)
            if hasattr(example, "columns"):
                source = attrs.evolve(source, columns=kit.TableEncoder.columns_of(example))
        sources.append(source)
    return tuple(sources), features


def _is_model(backbone: Any) -> bool:
    return backbone is not None and not isinstance(backbone, Mapping)


def _by_modality(setting: str, value: Any, x: Mapping[Any, Any]) -> dict[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise gw.SettingsError(f"x has the modalities {gw.listing(x)}: give {setting}= by name.")
    for name in value or ():
        if name not in x:
            raise gw.SettingsError(gw.unknown(f"modality in {setting}=", name, x))
    return {name: (value or {}).get(name) for name in x}


def _example(source: Source, data: gw.Data, x: Any) -> Any:
    """Give some real views of a modality as rows: all of them if they are frames."""
    if not source.multiview:
        return source.part(x)
    part = source.part(x)
    listed = part["views"] if views.is_marked(part) else part
    if isinstance(listed, list) and any(hasattr(row, "columns") for row in listed):
        return views.flatten(listed)
    for batch in data.batches(16):
        part = source.part(batch.x)
        listed = part["views"] if views.is_marked(part) else part
        if isinstance(listed, list):
            if len(flat := views.flatten(listed)):
                return flat
        elif gw.tree.count(real := Packed.of(source.read(batch.x)).values):
            return real
    raise gw.DataError(f"No row has a view{f' of {source.name!r}' if source.name else ''}.")
