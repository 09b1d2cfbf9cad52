"""The edit for a head that is tuned on it: Eq. 6.1, which a linear probe solves in closed form."""

import math
from typing import Literal, Self

import attrs
import torch
from torch import Tensor
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit
from glasswork_interventions.columns import columns_of
from glasswork_interventions.probe import Examples, Probe
from glasswork_interventions.steering import Edit, Steer

_MARGIN = 2.0  # In standard deviations of the probe's output.
_LEAST_EIGENVALUE = 0.05  # Holding nearly parallel concepts apart would take a huge shift.


@gw.saveable("interventions.pinned")
@attrs.frozen(eq=False)
class Pinned:
    """Takes the shortest shift that sets the given concepts, and holds the others in place.

    A given value always leads to the same output of the probe, which a head can learn to trust.

    Attributes:
        offset: (W,) the probe's raw output for a standardised value of 0.
        slope: (W,) its rise for each unit of that value.
        strength: Infinite for each concept, since Eq. 6.1 is that limit of Eq. 6.2.
    """

    offset: Tensor
    slope: Tensor
    strength: tuple[float, ...]

    @property
    def distance(self) -> Literal["euclidean"]:
        """What the edit keeps small."""
        return "euclidean"

    @classmethod
    def of(cls, concepts: kit.Concepts, probe: Probe, rows: Examples) -> Self:
        """Put each class a margin beyond the mean output of its rows.

        A continuous concept is set to its value, or less far if the probe hardly varies.
        """
        raw = probe(rows.features)
        deviation, mean = torch.std_mean(raw, 0, correction=0)
        low, high = (
            mean + (share * (raw - mean)).nansum(0) / share.nansum(0).clamp(min=1)
            for share in (1 - rows.values, rows.values)
        )
        # A concept along which the layer hardly varies still moves it as far as the others do.
        lengths = probe.weight.norm(dim=1).to(raw)
        margin = _MARGIN * deviation.maximum(lengths * deviation.norm() / (lengths.norm() + 1e-30))
        low, high = low - margin, high + margin
        continuous = columns_of(concepts, "continuous", raw)
        slope = margin.clamp(max=1).where(continuous, high - low)
        offset = mean.where(continuous, low)
        return cls(offset.cpu(), slope.cpu(), (math.inf,) * len(concepts))

    def bind(self, concepts: kit.Concepts, probe: Probe, device: torch.device) -> Steer:
        """Compute what all rows share."""
        lengths = probe.weight.double().norm(dim=1, keepdim=True).clamp(min=1e-30)
        directions = F.normalize(probe.weight.double(), eps=1e-30)
        eigenvalues, axes = torch.linalg.eigh(directions @ directions.T)
        inverse = (axes / eigenvalues.clamp(min=_LEAST_EIGENVALUE)) @ (axes.T @ directions)
        inverse = (inverse / lengths).where(directions.any(1, keepdim=True), 0)
        return _Pinner(concepts, probe, *(t.to(device) for t in (self.offset, self.slope, inverse)))


@attrs.frozen(eq=False)
class _Pinner:
    concepts: kit.Concepts
    probe: Probe
    offset: Tensor
    slope: Tensor
    inverse: Tensor

    def __call__(self, features: Tensor, values: Tensor) -> Edit:
        raw = self.probe(features)
        wanted = (self.offset + self.slope * self.concepts.standardise(values)).to(raw)
        gaps = (wanted.nan_to_num() - raw).masked_fill(wanted.isnan(), 0)
        shift = gaps @ self.inverse.to(raw)
        return Edit(shift, shift.isfinite().all(1))
