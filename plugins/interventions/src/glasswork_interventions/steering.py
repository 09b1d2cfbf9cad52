"""From concept values to a shift of a layer's pooled activation."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit
from glasswork_interventions import gauss_newton, newton
from glasswork_interventions.columns import centred, columns_of
from glasswork_interventions.probe import Probe

Distance = Literal["spread", "euclidean", "cosine"]

_CELLS = 2**17  # In the matrices of the rows that are solved together, which then stay in cache.


class Edit(NamedTuple):
    """The (N, C) shift of each row, and whether its search converged."""

    shift: Tensor
    converged: Tensor


Steer = Callable[[Tensor, Tensor], Edit]  # From (N, C) features and (N, W) values.


@gw.saveable("interventions.nearest")
@attrs.frozen(eq=False)
class Nearest:
    """Moves to the activation that minimises `distance + the probe's weighted losses` (Eq. 6.2).

    Distances are in standard deviations of the layer, along the directions that the probe reads.

    Attributes:
        distance: What the edit keeps small.
        strength: The weight of each concept's loss.
    """

    distance: Distance
    strength: tuple[float, ...]

    def bind(self, concepts: kit.Concepts, probe: Probe, device: torch.device) -> "Solver":
        """Compute what all rows share."""
        return Solver(self, concepts, probe, device)


@gw.saveable("interventions.appended")
@attrs.frozen(eq=False)
class Appended:
    """Adds a learned (W, C) map of the given concepts (Eq. 6.8).

    To a linear layer that follows, this is the same as further inputs that hold the concepts.
    """

    weight: Tensor

    def bind(self, concepts: kit.Concepts, probe: Probe, device: torch.device) -> "Appender":
        """Compute what all rows share."""
        return Appender(concepts, self.weight)


class Appender:
    """`Appended`, ready for use."""

    def __init__(self, concepts: kit.Concepts, weight: Tensor) -> None:
        self.concepts, self.weight = concepts, weight

    def __call__(self, features: Tensor, values: Tensor) -> Edit:
        """Code an unknown concept as 0."""
        shift = centred(self.concepts, values).nan_to_num().to(features) @ self.weight.to(features)
        return Edit(shift, torch.ones_like(shift[:, 0], dtype=torch.bool))


class Solver:
    """`Nearest`, ready for use. It works in float64."""

    def __init__(
        self, settings: Nearest, concepts: kit.Concepts, probe: Probe, device: torch.device
    ) -> None:
        self.concepts, self.probe, self.cosine = concepts, probe, settings.distance == "cosine"
        self.weight, spread, mixing, noise = (
            tensor.to(device, torch.float64)
            for tensor in (probe.weight, probe.spread, probe.mixing, probe.noise)
        )
        directions = spread if settings.distance == "spread" else self.weight
        # In this unit, the units change as much over a distance of 1 as they vary between rows.
        total = (directions * self.weight).sum().clamp(min=1e-200)
        self.unit = (probe.variance / total).clamp(min=1e-200).sqrt()
        self.directions = directions * self.unit**2
        gram = self.directions @ self.weight.T
        self.surface = gauss_newton.Surface((gram + gram.T) / 2, mixing, noise)
        self.gram = self.surface.gram / torch.outer(noise, noise) if probe.linear else gram
        self.convex = probe.linear and not self.cosine
        self.owners = torch.tensor(concepts.owners, device=device)
        self.strength = noise.new_tensor(settings.strength)[self.owners]
        self.kinds = {kind: columns_of(concepts, kind, noise) for kind in set(concepts.kinds)}

    def __call__(self, features: Tensor, values: Tensor) -> Edit:
        """Edit (N, C) features towards (N, W) values. Gradients reach the features."""
        with torch.no_grad():
            units = self.probe.units(features).double()
            wanted = self.concepts.standardise(values.to(units)) / self.surface.noise
        shift = torch.zeros_like(features)
        converged = torch.ones_like(units[:, 0], dtype=torch.bool)
        for rows, columns in self._groups(wanted.isnan()):
            wishes = self._wishes(wanted[rows].gather(1, columns), columns)
            start = gauss_newton.Start(units[rows], columns, wishes)
            found, converged[rows] = self._edit(features.index_select(0, rows), start)
            shift.index_copy_(0, rows, found)
        return Edit(shift, converged)

    def _groups(self, missing: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield rows with about as many given columns, and those columns, padded with others."""
        counts, rows = (~missing).sum(1).sort(descending=True)
        sizes, first = counts.tolist(), 0
        last = int(counts.count_nonzero())
        while first < last:
            size = sizes[first]
            cells = size * (size if self.convex else len(self.weight) // 2)
            some = rows[first : (first := min(first + max(_CELLS // max(cells, 1), 1), last))]
            yield some, missing[some].byte().argsort(dim=1, stable=True)[:, :size]

    def _wishes(self, wanted: Tensor, columns: Tensor) -> newton.Wishes:
        given = ~wanted.isnan()
        marks = {kind: mark[columns] & given for kind, mark in self.kinds.items()}
        siblings = marks.get("categorical")
        if siblings is not None:
            owners = self.owners[columns]
            siblings = siblings[..., None] & (owners[..., None] == owners[:, None])
        binary = marks["binary"].double() if "binary" in marks else torch.zeros_like(wanted)
        continuous = marks["continuous"].double() if "continuous" in marks else None
        return newton.Wishes(
            wanted.nan_to_num(), self.strength[columns], binary, continuous, siblings
        )

    def _edit(self, features: Tensor, start: gauss_newton.Start) -> tuple[Tensor, Tensor]:
        surface, columns = self.surface, start.columns
        if self.convex:
            noise = surface.noise[columns]
            gram = F.embedding(columns, self.gram)  # The rows, and then the columns.
            gram = gram.gather(2, columns[:, None].expand(-1, columns.shape[1], -1))
            logits = start.units.gather(1, columns) / noise
            a, converged = newton.solve(gram, logits, start.wishes)
            b = torch.zeros_like(start.units).scatter_(1, columns, a / noise)
        else:
            start = self._on_sphere(start, features.detach()) if self.cosine else start
            b, a, converged = gauss_newton.solve(surface, start)
        shift = self._shift(features.detach(), start, b)
        if features.requires_grad and torch.is_grad_enabled():
            shift = shift + self._response(features + shift, start, a, b)
        return shift, converged

    def _on_sphere(self, start: gauss_newton.Start, features: Tensor) -> gauss_newton.Start:
        length = features.double().norm(dim=1, keepdim=True).clamp(min=1e-100)
        radial = self.unit * (features / length) @ self.weight.T
        return start._replace(radial=radial, radius=length / self.unit)

    def _shift(self, features: Tensor, start: gauss_newton.Start, b: Tensor) -> Tensor:
        shift = b @ self.directions
        if start.radial is not None and start.radius is not None:
            tangent = shift - (b * start.radial).sum(1, True) / start.radius * features
            angle = tangent.norm(dim=1, keepdim=True) / (start.radius * self.unit)
            shift = (angle.cos() - 1) * features + (angle / torch.pi).sinc() * tangent
        return shift.to(features.dtype)

    def _response(self, edited: Tensor, start: gauss_newton.Start, a: Tensor, b: Tensor) -> Tensor:
        """Give zeros that carry the edit's derivative by the activation.

        It is exact for the convex problem, and otherwise leaves out the probe's curvature.
        """
        weights, gram, logits = self.surface.linearised(start, b)
        slopes = newton.sensitivity(gram, logits, start.wishes, a)
        live = (self.probe(edited) / self.surface.noise).gather(1, start.columns)
        change = newton.times(weights.mT, newton.times(slopes, live - live.detach()))
        return (change @ self.directions).to(edited.dtype)
