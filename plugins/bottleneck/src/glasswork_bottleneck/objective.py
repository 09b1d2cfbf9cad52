"""The class-weighted losses of Eqs. 5.4-5.6, and the calibration that follows them."""

from typing import Self

import attrs
import torch
from torch import Tensor

from glasswork import kit
from glasswork_bottleneck.network import Affine

_SLOPES = (1.0, 0.8, 0.6, 0.4)
_SLOPE_DEVIATION, _SHIFT_DEVIATION = 0.5, 0.5


@attrs.frozen(eq=False)
class Objective:
    """The weighted loss of the concepts, or of the target as a single concept.

    Attributes:
        coding: What is predicted.
        owners: (W,) the concept of each column, on the device.
        values: (N, W) labels of all rows, NaN where missing.
        weights: (N, K), with mean 1 over the labelled training rows, and 0 where missing.
        offset: (W,) what the weights add to the best logits. The loss adds it, so that the
            network itself need not, and its logits stay those of the real class frequencies.
        mean: (W,) the mean label of the training rows.
        prior: (W,) the same as raw outputs, smoothed.
        varies: (W,) whether the column takes more than one value in the training rows.
    """

    coding: kit.Concepts
    owners: Tensor
    values: Tensor
    weights: Tensor
    offset: Tensor
    mean: Tensor
    prior: Tensor
    varies: Tensor

    @classmethod
    def of(
        cls,
        coding: kit.Concepts,
        codes: Tensor,
        train: Tensor,
        balance: bool,
        by_row: Tensor | None = None,
    ) -> Self:
        """Weigh (N, K) codes by their inverse counts in the rows `train`, times `by_row`."""
        values, owners = coding.spread(codes), codes.new_tensor(coding.owners).long()
        kinds = [coding.labels[owner].kind for owner in coding.owners]
        binary, continuous = (
            codes.new_tensor([kind == one for kind in kinds]).bool()
            for one in ("binary", "continuous")
        )
        # How far each row counts towards a column's class, and towards a binary one's other class.
        ones = values.nan_to_num() * ~continuous
        zeros = (1 - values).nan_to_num() * binary
        counts = [side[train].sum(0) for side in (ones, zeros)]
        known = ~codes.isnan()
        weights = known.float()
        if balance:
            inverse = ones / counts[0].clamp(min=1) + zeros / counts[1].clamp(min=1) + continuous
            weights = torch.zeros_like(codes).index_add(1, owners, inverse) * known
            weights = weights if by_row is None else weights * by_row
            weights = weights * known[train].sum(0) / weights[train].sum(0).clamp(min=1e-12)
        typical = [
            torch.where(count > 0, (side * weights[:, owners])[train].sum(0) / count, 1).log()
            for side, count in zip((ones, zeros), counts, strict=True)
        ]
        seen = values[train]
        mean = seen.nanmean(0).nan_to_num()
        odds = (counts[0] + 0.5) / torch.where(binary, counts[1] + 0.5, len(train))
        prior = torch.where(continuous, coding.standardise(mean), odds.log())
        varies = seen.nan_to_num(-torch.inf).amax(0) > seen.nan_to_num(torch.inf).amin(0)
        offset = (typical[0] - typical[1]) * varies
        return cls(coding, owners, values, weights, offset, mean, prior, varies)

    def loss(self, raw: Tensor, rows: Tensor) -> Tensor:
        """Give the weighted loss of these rows: their mean, and the sum over the concepts."""
        losses = self.coding.loss(raw + self.offset, self.values.index_select(0, rows))
        return (losses * self.weights.index_select(0, rows)).sum() / len(rows)

    def held_out(self, raw: Tensor, rows: Tensor) -> Tensor:
        """Give the loss that decides when to stop: unweighted, at each concept's best temperature.

        Overconfidence sets in while the ranking still improves, and calibration will remove it.
        """
        centre = raw.mean(0)
        scaled = (raw - centre) * raw.new_tensor(_SLOPES)[:, None, None] + centre
        return self.coding.loss(scaled, self.values[rows]).mean(1).amin(0).sum()

    def calibration(self, raw: Tensor, rows: Tensor) -> Affine:
        """Fit Platt's scaling of held-out raw outputs, by their unweighted likelihood.

        Each concept has a positive slope, and each column a shift. Normal priors hold both near
        "no change" where there are few labels.
        """
        centre, values, owners = raw.mean(0), self.values[rows], self.owners
        slope = raw.new_zeros(len(self.coding), requires_grad=True)
        shift = raw.new_zeros(self.coding.width, requires_grad=True)

        def posterior() -> Tensor:
            scaled = (raw - centre) * slope.clamp(-8, 8).exp()[owners] + centre + shift
            prior = (slope / _SLOPE_DEVIATION).square().sum() / 2
            prior = prior + (shift / _SHIFT_DEVIATION).square().sum() / 2
            total = (self.coding.loss(scaled, values).sum() + prior) / len(rows)
            slope.grad, shift.grad = torch.autograd.grad(total, [slope, shift])
            return total.detach()

        kit.minimise(posterior, [slope, shift], steps=25, tolerance=1e-6)
        scale = slope.detach().clamp(-8, 8).exp()[owners]
        return Affine(scale, centre * (1 - scale) + shift.detach())
