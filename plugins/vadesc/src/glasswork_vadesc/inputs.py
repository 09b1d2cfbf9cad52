"""Each kind of input as feature vectors, and the way back to the user's own form."""

import math
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit

_MOST_PIXELS = 3 * 64 * 64
_RAMPS = 8


@gw.saveable("vadesc.pixels")
class Pixels(nn.Module):
    """Flattens images or volumes, after averaging large ones down."""

    one: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        if len(shape) > 4:
            raise gw.DataError(f"A row has shape {shape}. Give an encoder= for more than 4 axes.")
        side = max(shape)
        while math.prod(small := tuple(min(size, side) for size in shape)) > _MOST_PIXELS:
            side -= 1
        self.shape, self.small = shape, small
        self.register_buffer("one", torch.ones((), device="cpu"))  # Gives a device and a dtype.

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, *shape) to (N, width)."""
        if tuple(x.shape[1:]) != self.shape:
            raise gw.DataError(
                f"The model takes rows of shape {self.shape}, not {(*x.shape[1:],)}."
            )
        return _resized(x.to(self.one), self.small).flatten(1)


@gw.saveable("vadesc.pictures")
class Pictures(nn.Module):
    """The inverse of `Pixels`."""

    def __init__(self, pixels: Pixels) -> None:
        super().__init__()
        self.shape, self.small = pixels.shape, pixels.small

    def forward(self, flat: Tensor) -> Tensor:
        """Map (N, width) to (N, *shape)."""
        return _resized(flat.unflatten(1, self.small), self.shape)


def _resized(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tuple(x.shape[1:]) == shape:
        return x
    if len(shape) == 4:  # Interpolation takes three axes at most.
        volumes = _resized(x.flatten(0, 1), shape[1:]).unflatten(0, x.shape[:2])
        flat = _resized(volumes.flatten(2), (shape[0], math.prod(shape[1:])))
        return flat.reshape(len(x), *shape)
    resized: Tensor = F.interpolate(x[:, None], shape, mode="area")[:, 0]
    return resized


@gw.saveable("vadesc.image_reader")
@attrs.frozen
class ImageReader:
    """Reads PIL images in the mode and at the size of the first training image."""

    mode: str
    size: tuple[int, int]

    def __call__(self, items: list[Any]) -> Tensor:
        """Give the images as (N, height, width) or (N, height, width, channels)."""
        if any(isinstance(item, str) for item in items):
            raise gw.DataError("x holds texts, but the model was fitted on images.")
        images = (
            i.convert(self.mode).resize(self.size) if hasattr(i, "convert") else i for i in items
        )
        return torch.from_numpy(np.stack([np.asarray(image, np.float32) for image in images]))


@gw.saveable("vadesc.ramps")
class Ramps(nn.Module):
    """Adds ramps between the quantiles of each measured column, so that its effect can bend."""

    owners: Tensor
    starts: Tensor
    lengths: Tensor
    gains: Tensor

    def __init__(self, encoded: Tensor, levels: Tensor) -> None:
        super().__init__()
        ordered = encoded.sort(0).values
        measured = (ordered.diff(dim=0) > 0).sum(0) > 2
        places = torch.linspace(0.02, 0.98, _RAMPS + 1, device=encoded.device) * (len(encoded) - 1)
        knots = ordered[places.long()]
        used = (knots.diff(dim=0) > 1e-3) & measured
        self.register_buffer("owners", used.nonzero()[:, 1].contiguous())
        self.register_buffer("starts", knots[:-1][used])
        self.register_buffer("lengths", knots.diff(dim=0)[used])
        # An indicator of a common level gets the variance of a standardised number.
        self.register_buffer("gains", (levels >= 0) + 1.0)

    def forward(self, encoded: Tensor) -> Tensor:
        """Map (N, width) to (N, width + ramps)."""
        ramps = ((encoded[:, self.owners] - self.starts) / self.lengths).clamp(0, 1)
        return torch.cat([encoded * self.gains, 1.5 * ramps], 1)


@gw.saveable("vadesc.cells")
class Cells(nn.Module):
    """The inverse of a `TableEncoder`: valid levels, and numbers within the training range."""

    owners: Tensor
    levels: Tensor
    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    binary: Tensor

    def __init__(self, table: kit.TableEncoder, matrix: Tensor) -> None:
        super().__init__()
        low, high = (s * (s * matrix).nan_to_num(-torch.inf).amax(0) for s in (-1, 1))
        between = ((matrix > low) & (matrix < high)).any(0)
        empty = matrix.isnan().all(0)
        buffers = {
            "owners": table.expand.owners,
            "levels": table.expand.levels,
            "mean": table.mean,
            "scale": table.scale,
            "low": low.masked_fill(empty, torch.nan).float(),
            "high": high.masked_fill(empty, torch.nan).float(),
            "binary": ~between & (low < high),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.to(matrix.device, copy=True))

    def forward(self, encoded: Tensor) -> Tensor:
        """Map (N, width) standardised numbers to (N, columns) in the original units."""
        wide, owners = encoded * self.scale + self.mean, self.owners.expand_as(encoded)
        blank = wide.new_full((len(wide), len(self.low)), -torch.inf)
        largest = blank.scatter_reduce(1, owners, wide, "amax").gather(1, owners)
        values = torch.where(self.levels < 0, wide, self.levels).where(wide == largest, -torch.inf)
        cells = blank.scatter_reduce(1, owners, values, "amax").clamp(self.low, self.high)
        nearer = torch.where(2 * cells > self.low + self.high, self.high, self.low)
        return torch.where(self.binary, nearer, cells)
