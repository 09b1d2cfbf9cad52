"""From one view to its features (Eq. 5.3a)."""

from typing import Self

import torch
from torch import Tensor, nn

import glasswork as gw

_DIRECTIONS, _LARGEST_DEVIATION = 16, 4.0
_CHANNELS, _GRID = (16, 32, 64), 4


@gw.saveable("bottleneck.damping")
class Damping(nn.Module):
    """Centres and scales features, and shrinks the few directions in which they vary most.

    The map is linear and invertible, so nothing is lost. Without it those directions limit the
    step size, and the others are learnt slowly.
    """

    mean: Tensor
    scale: Tensor
    directions: Tensor
    shrink: Tensor

    def __init__(self, mean: Tensor, scale: Tensor, directions: Tensor, shrink: Tensor) -> None:
        super().__init__()
        buffers = {"mean": mean, "scale": scale, "directions": directions, "shrink": shrink}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    @classmethod
    def fit(cls, sample: Tensor) -> Self:
        """Fit on an (N, width) sample of the features."""
        sample = sample - (mean := sample.mean(0))
        scale = sample.square().mean().sqrt()
        scale = torch.where(scale > 0, scale, 1)
        _, values, directions = torch.svd_lowrank(sample / scale, min(_DIRECTIONS, *sample.shape))
        # Noise alone reaches this deviation in a sample of this shape (Marchenko and Pastur).
        largest = max(_LARGEST_DEVIATION, 1 + (sample.shape[1] / len(sample)) ** 0.5)
        deviations = values / len(sample) ** 0.5
        wide = deviations > largest
        return cls(mean, scale, directions[:, wide].T.contiguous(), 1 - largest / deviations[wide])

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, width) to the same shape."""
        x = (x - self.mean).div_(self.scale)
        return torch.addmm(x, x @ self.directions.T * self.shrink, self.directions, alpha=-1)


@gw.saveable("bottleneck.pixels")
class Pixels(nn.Module):
    """Standardises each channel of (N, channels, height, width) images."""

    mean: Tensor
    scale: Tensor

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        scale, mean = torch.std_mean(images.float(), (0, 2, 3), correction=0, keepdim=True)
        self.register_buffer("mean", mean)
        self.register_buffer("scale", torch.where(scale > 0, scale, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Give images of the same shape."""
        if images.ndim != 4 or images.shape[1] != self.mean.shape[1]:
            raise gw.DataError(
                f"The model takes images of shape ({self.mean.shape[1]}, height, width), but these "
                f"have {(*images.shape[1:],)}."
            )
        return (images.to(self.mean.dtype) - self.mean) / self.scale


def convolutions(channels: int, side: int) -> tuple[list[nn.Module], int]:
    """Make a small convolutional network for images of about this side, and give its width."""
    layers: list[nn.Module] = []
    for width in (*_CHANNELS, *[_CHANNELS[-1]] * max((side - 1).bit_length() - 6, 0)):
        layers += [nn.Conv2d(channels, width, 3, 2, 1), nn.GroupNorm(4, width), nn.ReLU()]
        channels = width
    return [*layers, nn.AdaptiveAvgPool2d(_GRID), nn.Flatten()], channels * _GRID**2
