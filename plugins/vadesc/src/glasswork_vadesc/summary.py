"""The fixed summary of the features on which the networks work."""

import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork_vadesc import linear

_COMPONENTS, _PAIRED = 128, 24


@gw.saveable("vadesc.summary")
class Summary(nn.Module):
    """Maps features to a ridge Cox score and principal components, (N, 1 + components).

    Attributes:
        expand: Adds ramps to a narrow table, which make the score additive and not just linear.
        mean: Of the expanded features.
        axes: The leading principal axes.
        variances: Of the components.
        unit: The deviation by which all components are divided.
        slopes: The score's coefficients.
        pairs: Its coefficients for products of the leading components, if `paired`.
        offset: Centres the score.
    """

    mean: Tensor
    axes: Tensor
    variances: Tensor
    unit: Tensor
    slopes: Tensor
    pairs: Tensor
    offset: Tensor

    def __init__(
        self, expand: nn.Module, features: Tensor, outcome: tuple[Tensor, Tensor], *, paired: bool
    ) -> None:
        super().__init__()
        self.expand = expand
        spectrum = linear.Spectrum.of(expand(features))
        if not len(spectrum.variances):
            raise gw.DataError("No feature varies among the training rows.")
        unit = spectrum.variances[:8].mean().sqrt()
        size = min(_PAIRED, len(spectrum.variances)) * paired
        buffers = {
            "mean": spectrum.mean,
            "axes": spectrum.axes[:, :_COMPONENTS].contiguous(),
            "variances": spectrum.variances[:_COMPONENTS] / unit**2,
            "unit": unit,
            "slopes": torch.zeros_like(spectrum.mean),
            "pairs": unit.new_zeros(size, size),
            "offset": unit.new_zeros(()),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.score(features, outcome, spectrum)

    def score(
        self,
        features: Tensor,
        outcome: tuple[Tensor, Tensor],
        spectrum: linear.Spectrum | None = None,
    ) -> None:
        """Fit the score to log times and events, keeping its mean on these rows as it was."""
        before = self(features)
        spectrum = spectrum or linear.Spectrum.of(self.expand(features))
        self.slopes = linear.cox(spectrum, *outcome)
        if size := len(self.pairs):
            leading = self._leading(before[:, 1:])
            first, second = torch.triu_indices(size, size, device=leading.device)
            products = linear.Spectrum.of(leading[:, first] * leading[:, second])
            if len(products.variances):
                additive = spectrum.rows @ self.slopes
                self.pairs[first, second] = linear.cox(products, *outcome, offset=additive)
        self.offset = self.offset + (before - self(features))[:, 0].mean()

    def _leading(self, components: Tensor) -> Tensor:
        """Give the components that are paired, clamped so that no outlier's square runs away."""
        return components[:, : len(self.pairs)].clamp(-4, 4)

    def forward(self, features: Tensor) -> Tensor:
        """Give the score and the components."""
        centred = self.expand(features) - self.mean
        leading = self._leading(components := centred @ self.axes / self.unit)
        score = centred @ self.slopes + (leading @ self.pairs * leading).sum(1) + self.offset
        return torch.cat([score[:, None], components], 1)
