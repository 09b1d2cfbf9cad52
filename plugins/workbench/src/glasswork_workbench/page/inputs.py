"""What a model takes, found from the model itself, and a browser's entries in that form."""

import base64
import contextlib
import io
import math
from collections.abc import Sequence
from typing import Any, Literal

import attrs
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork_workbench.cells import read_number
from glasswork_workbench.images import MOST_PIXELS, pixels, read_image

MOST_BYTES, MOST_VIEWS = 50_000_000, 32
_MOST_CASE_PIXELS, _MOST_NUMBERS = 3 * MOST_PIXELS, 30_000_000
_MOST_CHARACTERS, _MOST_FIELDS = 100_000, 2048
_A_TEXT = "A short text."


@attrs.frozen(eq=False)
class Input:
    """One modality of a model's input.

    Attributes:
        name: Its key in `x`, or None if it is all of `x`.
        several: Whether a case has any number of views of it.
        front: The model that first sees it, for its reader, columns and hints.
        kind: What a user enters: a row, an image, a text or a `.npy` file.
        columns: The columns of a row.
        picture: The form of an image, if the model cannot read one by itself.
    """

    name: str | None
    several: bool
    front: gw.Model
    kind: Literal["table", "image", "text", "array"] = "array"
    columns: gw.Columns = attrs.field(default=gw.Columns(()))
    picture: kit.Picture | None = None

    def describe(self) -> dict[str, Any]:
        """Tell the browser which fields to show."""
        levels = {name: list(map(str, found)) for name, found in self.columns.levels.items()}
        columns = [{"name": name, "levels": levels.get(name)} for name in self.columns.names]
        return {"name": self.name, "kind": self.kind, "several": self.several, "columns": columns}

    def read(self, entries: Sequence[Any], most_pixels: int) -> list[Any]:
        """Read the views that a browser sent, and leave out those that are blank."""
        if len(entries) > (most := MOST_VIEWS if self.several else 1):
            raise gw.DataError(f"{len(entries)} views were given, and the most is {most}.")
        if self.kind == "table":
            return [row for row in map(self._row, entries) if not row.isnan().all()]
        if self.kind == "text":
            return [text for text in map(_text, entries) if text]
        files = [
            (str(entry["name"]), io.BytesIO(base64.b64decode(entry["data"]))) for entry in entries
        ]
        if self.kind == "array":
            return [_array(file, name) for name, file in files]
        return [read_image(file, name, most_pixels) for name, file in files]

    def _row(self, cells: Sequence[str]) -> Tensor:
        """Read typed numbers, and the positions of levels."""
        names, levels = self.columns.names, self.columns.levels
        row = [read_number(cell, name) for name, cell in zip(names, cells, strict=True)]
        for name, number in zip(names, row, strict=True):
            if name in levels and not math.isnan(number) and number not in range(len(levels[name])):
                raise gw.DataError(f"{name} takes only {gw.listing(levels[name])}.")
        return torch.tensor(row, dtype=torch.float64, device="cpu")

    def example(self) -> list[Any]:
        """Make up one view, with which the model can be tried."""
        if self.kind == "table":
            return [torch.zeros(len(self.columns.names), device="cpu")]
        return [] if self.kind == "array" else [_A_TEXT if self.kind == "text" else _an_image()]

    def row(self, views: list[Any]) -> Any:
        """Give views as one row of this modality."""
        joined: Any = views
        if views and self.kind == "table":
            joined = torch.stack(views)
        elif views and self.kind == "array":
            if len({view.shape for view in views}) > 1:
                raise gw.DataError("The arrays differ in shape.")
            joined = np.stack(views)
        elif views and self.picture is not None:
            joined = torch.stack([pixels(view, self.picture) for view in views])
        return {"views": [joined]} if self.several else joined


def inputs_of(model: gw.Model) -> tuple[Input, ...]:
    """Describe a model's modalities."""
    pictures = getattr(model, "pictures", {})
    if (sources := getattr(model.reader, "sources", None)) is None:
        return (_recognised(Input(None, False, _innermost(model)), pictures.get(None)),)
    found, stems = [], model.module.get_submodule("stems").named_children()
    for source, (key, stem) in zip(sources, stems, strict=True):
        front = _innermost(gw.Model(stem, reader=source.reader, columns=source.columns))
        for name, layer in stem.named_modules(prefix=f"stems.{key}"):
            if isinstance(layer, kit.Features):  # Its hints then name layers of the whole model.
                front = front.replace(hints=layer.model(name).hints)
        unknown = Input(source.name, source.multiview, front)
        found.append(_recognised(unknown, pictures.get(source.name)))
    return tuple(found)


def _innermost(model: gw.Model) -> gw.Model:
    """Look through a model that reads as its backbone does."""
    while isinstance(inner := getattr(model.reader, "model", None), gw.Model):
        model = inner.replace(module=model.module)
    return model


def _recognised(unknown: Input, picture: kit.Picture | None) -> Input:
    """Try what a modality's reader takes, or else go by the layers that it is given to."""
    front = unknown.front
    if front.columns is not None:
        return attrs.evolve(unknown, kind="table", columns=front.columns)
    if _reads(front, _A_TEXT):
        return attrs.evolve(unknown, kind="text")
    if _reads(front, _an_image()):
        return attrs.evolve(unknown, kind="image")
    if picture is not None:
        return attrs.evolve(unknown, kind="image", picture=picture)
    for layer in front.module.modules():
        if isinstance(layer, kit.TableEncoder):
            return attrs.evolve(unknown, kind="table", columns=layer.columns)
        if isinstance(layer, nn.Linear) and layer.in_features <= _MOST_FIELDS:
            columns = kit.TableEncoder.columns_of(np.empty((1, layer.in_features)))
            return attrs.evolve(unknown, kind="table", columns=columns)
        if any(weight.ndim > 1 for weight in layer.parameters(recurse=False)):
            break
    return unknown


def _reads(front: gw.Model, item: Any) -> bool:
    # A user's own function is called directly: once `prepare` has given it a text or an image, the
    # model no longer applies it to numbers.
    with contextlib.suppress(Exception):
        if front.reader is not None:
            return bool(gw.tree.leaves(front.reader([item])))
        return bool(gw.tree.leaves(front.transform.function(item)))  # type: ignore[union-attr]
    return False


def _an_image() -> Image.Image:
    return Image.new("RGB", (224, 224), "grey")


def _text(entry: str) -> str:
    if len(entry) > _MOST_CHARACTERS:
        raise gw.DataError(f"A text may have {_MOST_CHARACTERS:,} characters.")
    return entry.strip()


def _array(file: io.BytesIO, name: str) -> Any:
    try:
        array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, MemoryError, OverflowError) as error:
        raise gw.DataError(f"{name} is not a .npy file of numbers.") from error
    if array.dtype.kind not in "biuf" or not array.size:
        raise gw.DataError(f"{name} holds no numbers.")
    return array.astype(array.dtype.newbyteorder("="))


def read_case(inputs: Sequence[Input], entries: Any) -> list[list[Any]]:
    """Read what a browser sent: for each modality, a list of views."""
    try:
        pairs = list(zip(inputs, entries, strict=True))
        images = sum(len(own) for one, own in pairs if one.kind == "image")
        most_pixels = min(MOST_PIXELS, _MOST_CASE_PIXELS // max(images, 1))
        views = [one.read(own, most_pixels) for one, own in pairs]
    except gw.GlassworkError:
        raise
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise gw.DataError("The case does not fit this model. Reload the page.") from error
    if not any(views):
        raise gw.DataError("The case is empty.")
    for one, own in zip(inputs, views, strict=True):
        if not own and not one.several:
            raise gw.DataError(f"The model also needs {one.name}.")
    return views


def prepared(model: gw.Model, inputs: Sequence[Input], views: Sequence[list[Any]]) -> Any:
    """Turn each modality's views into the tensors of one row."""
    parts = {one.name: one.row(own) for one, own in zip(inputs, views, strict=True)}
    x = model.prepare(parts.get(None, parts))
    if (count := sum(leaf.numel() for leaf in gw.tree.leaves(x))) > _MOST_NUMBERS:
        raise gw.DataError(
            f"The model would be given {count:,} numbers, and the most is {_MOST_NUMBERS:,}. "
            "Scale the case down."
        )
    return x
