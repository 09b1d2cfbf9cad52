"""Image files, as people's cameras and scanners save them."""

import struct
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor, nn
from torch.utils.data import Dataset

import glasswork as gw
from glasswork import kit

SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp")
MOST_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP")
_DAMAGED = (OSError, ValueError, SyntaxError, EOFError, TypeError, IndexError, struct.error)


def read_image(source: Path | BinaryIO, name: str, most_pixels: int = MOST_PIXELS) -> Image.Image:
    """Read a picture upright and opaque, as grey or RGB. More than 8 bits a pixel are kept."""
    too_large = f"{name} has more than {most_pixels:,} pixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(source, formats=_FORMATS) as file:
            if file.width * file.height > most_pixels:
                raise gw.DataError(too_large)
            # A camera's MPO is a JPEG with a preview behind it.
            if getattr(file, "is_animated", False) and file.format != "MPO":
                raise gw.DataError(f"{name} holds several pictures. Save the one that you mean.")
            image = ImageOps.exif_transpose(file)
    except gw.DataError:
        raise
    except Image.DecompressionBombError as error:
        raise gw.DataError(too_large) from error
    except UnidentifiedImageError as error:
        raise gw.DataError(f"{name} is not an image in {gw.listing(_FORMATS)} format.") from error
    except _DAMAGED as error:
        raise gw.DataError(f"Cannot read the image {name}: {error}") from error
    if image.mode.startswith(("I", "F")):
        return image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def channels_of(model: gw.Model | None) -> int:
    """Give 1 if a model's first convolution takes grey images, and otherwise 3."""
    layers = () if model is None else model.module.modules()
    first = next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
    return 1 if first is not None and first.in_channels == 1 else 3


def pixels(image: Image.Image, picture: kit.Picture) -> Tensor:
    """Give an image as numbers of a picture's shape and scale."""
    if image.mode in ("I", "F"):
        raise gw.DataError("An image with 32 bits a pixel has no fixed range. Save it with 16.")
    (channels, height, width), deep = picture.shape, image.mode.startswith("I")
    image = image.convert("F" if deep else "L" if channels == 1 else "RGB")
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    values = np.atleast_3d(np.asarray(image, np.float32)) / (65535 if deep else 255) * picture.white
    return torch.from_numpy(values).permute(2, 0, 1).expand(channels, -1, -1).contiguous()


class Images(Dataset[Any]):
    """Image files that are read when they are needed: as PIL images, or as a `picture`'s pixels."""

    def __init__(self, paths: Sequence[Path], picture: kit.Picture | None) -> None:
        self.paths, self.picture = paths, picture

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        image = read_image(self.paths[index], str(self.paths[index]))
        return image if self.picture is None else pixels(image, self.picture)
