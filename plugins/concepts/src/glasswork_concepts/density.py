"""Sums of Gaussian kernels around the concepts' examples, as a function of a model's input."""

from typing import Any

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit


def squared_distances(rows: Tensor, others: Tensor) -> Tensor:
    """Give (n, m) by one matrix product. Centre both first, or rounding takes over."""
    lengths = rows.square().sum(1, keepdim=True) + others.square().sum(1)
    return torch.addmm(lengths, rows, others.T, alpha=-2)


@gw.saveable("concepts.kernels")
@attrs.frozen(eq=False)
class Kernels:
    """The examples of K concepts in a layer.

    Attributes:
        site: The layer and its layout.
        pool: Whether positions are averaged.
        centre: (C,) the mean activation.
        points: (M, C) the examples' activations, less that.
        members: For each concept, (n,) its examples' places among those.
        widths: For each concept, the distance at which its kernel has fallen to 1 / e.
    """

    site: kit.Site
    pool: bool
    centre: Tensor
    points: Tensor
    members: tuple[Tensor, ...]
    widths: tuple[float, ...]

    def distances(self, features: Tensor) -> Tensor:
        """Give (N, M) squared distances from (N, C) activations to all examples."""
        centred = kit.require_width(features, len(self.centre)) - self.centre.to(features)
        return squared_distances(centred, self.points.to(features))

    def of(self, concept: int, distances: Tensor) -> Tensor:
        """Give (N, n) kernel values at one concept's examples."""
        own = distances.index_select(1, self.members[concept].to(distances.device))
        return (own / -(self.widths[concept] ** 2)).exp()

    def only(self, concepts: list[int]) -> "Kernels":
        """Keep some concepts, and the examples that they use."""
        members = [self.members[concept] for concept in concepts]
        used, places = torch.cat(members).unique(return_inverse=True)
        return attrs.evolve(
            self,
            points=self.points[used],
            members=tuple(part.clone() for part in places.split([len(m) for m in members])),
            widths=tuple(self.widths[concept] for concept in concepts),
        )


@gw.saveable("concepts.kernel_sum")
@attrs.frozen(eq=False)
class KernelSum:
    """The way to call a model so that it gives a weighted sum of kernels for each concept.

    Attributes:
        wrapping: All of the model but its module.
        kernels: The examples.
        weights: For each concept, (n,) the weights of its examples.
        offsets: For each concept, a constant to add.
    """

    wrapping: gw.Model
    kernels: Kernels
    weights: tuple[Tensor, ...]
    offsets: tuple[float, ...]

    def __call__(self, module: nn.Module, x: Any) -> Tensor:
        """Give (N, K). The layers after the one that is read do not run."""
        vectors = kit.Vectors(self.wrapping, (self.kernels.site,), self.kernels.pool)
        distances = self.kernels.distances(vectors(module, x))
        sums = [
            self.kernels.of(k, distances) @ weights.to(distances) + offset
            for k, (weights, offset) in enumerate(zip(self.weights, self.offsets, strict=True))
        ]
        return torch.stack(sums, 1)
