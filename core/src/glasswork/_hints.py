"""What adapters know about a model that a user would otherwise look up."""

from typing import Literal

import attrs
from torch import Tensor

from glasswork._saveable import saveable

Layout = Literal["channels_first", "channels_last", "tokens"]


@saveable("glasswork.hints")
@attrs.frozen(kw_only=True, eq=False)
class Hints:
    """Defaults for methods. Each is optional.

    Attributes:
        embedding: The layer that turns discrete inputs into numbers that have gradients.
        owners: For a table's embedding, the column from which each of its outputs comes.
        baseline: A neutral input: a number, a token id or one row.
        special_tokens: Token ids that frame a text and are never replaced.
        feature_map: The layer for Grad-CAM.
        layout: The layout of that layer.
        mean: The mean that preprocessing subtracted from each image channel.
        std: The deviation by which it divided each channel.
    """

    embedding: str | None = None
    owners: tuple[int, ...] | None = None
    baseline: float | Tensor | None = None
    special_tokens: tuple[int, ...] = ()
    feature_map: str | None = None
    layout: Layout | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def under(self, prefix: str) -> "Hints":
        """Return the hints for a parent module that holds this model as `prefix`."""
        return attrs.evolve(
            self,
            embedding=self.embedding and f"{prefix}.{self.embedding}",
            feature_map=self.feature_map and f"{prefix}.{self.feature_map}",
        )
