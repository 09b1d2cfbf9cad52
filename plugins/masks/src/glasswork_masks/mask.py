"""The result of a method that masks its input."""

from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@gw.saveable("masks.mask")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Mask(kit.Attribution):
    """`values` from 0 to 1 that say how far each part of each row is kept.

    Attributes:
        areas: The (N, A) areas that Dynamask tried, in order. NaN for a row that needed no search.
        errors: The error at each.
    """

    areas: Tensor | None = None
    errors: Tensor | None = None

    @property
    def selected(self) -> Tensor:
        """Marks the values above one half."""
        return torch.gt(self.values, 0.5)

    def information(self, where: Any = None) -> Tensor:
        """Give each row's -sum log2(1 - m), in bits. It is high where the mask is sure to keep.

        `where` marks the entries to sum over, for one row or for each. By default all.
        """
        return self._total(-(1 - self.values + 1e-5).clamp(max=1).log2(), where)

    def entropy(self, where: Any = None) -> Tensor:
        """Give each row's summed binary entropy, in bits. It is 0 for a mask of zeros and ones."""
        sides = torch.stack([self.values, 1 - self.values])
        return self._total(-(sides * sides.clamp(min=1e-30).log2()).sum(0), where)

    def _total(self, bits: Tensor, where: Any) -> Tensor:
        if where is not None:
            where = torch.as_tensor(where, device="cpu") != 0
            if where.shape not in (bits.shape, bits.shape[1:]):
                raise gw.SettingsError(
                    f"where has shape {tuple(where.shape)}, but the masks {tuple(bits.shape)}."
                )
            bits = bits * where
        return bits.flatten(1).sum(1)

    def draw(self, figure: "Figure", style: Any = None, **options: Any) -> None:
        """Draw a series' mask over its values beside its search, or a table's masks as a grid.

        Texts and images, and any `style`, are drawn as for `kit.Attribution`, with its options.
        """
        from glasswork_masks import plot

        row = options.get("row")
        if row is not None and not -len(self.values) <= row < len(self.values):
            raise gw.SettingsError(f"row= counts the {len(self.values)} explained rows from 0.")
        if style is None and "time" in self.dims:
            plot.series(figure, self, row)
        elif style is None and self.dims[-1] == "feature" and self.values.ndim == 2 and row is None:
            plot.selections(figure, self, options.get("top", 15))
        else:  # The overlay of an image sums its channels.
            channels = (
                self.values.shape[self.dims.index("channel")] if "channel" in self.dims else 1
            )
            shown = attrs.evolve(self, values=self.values / channels)
            kit.Attribution.draw(shown, figure, style, **options)
