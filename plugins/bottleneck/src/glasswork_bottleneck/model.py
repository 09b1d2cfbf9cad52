"""The fitted bottleneck."""

from typing import Any

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit


@attrs.frozen(eq=False)
class _Intervener:
    """The concepts and side representation of some rows. A call runs only the head."""

    network: Any
    concepts: Tensor
    side: Tensor | None

    def __call__(self, concepts: Any) -> Tensor:
        given = self.network.concepts.parse(concepts, len(self.concepts)).to(self.concepts)
        values = torch.where(given.isnan(), self.concepts, given)  # Eq. 5.2
        with torch.no_grad():
            target: Tensor = self.network.target(values, self.side)
        return target


def _bottleneck(returned: dict[str, Tensor]) -> Tensor:
    return torch.cat([returned[name] for name in ("concepts", "side") if name in returned], 1)


@gw.saveable("bottleneck.model")
@attrs.frozen(eq=False, repr=False, slots=False, kw_only=True)
class Bottleneck(kit.ConceptModel):
    """A model that predicts its target from concepts, which `intervene` corrects.

    Its outputs are `target`, `concepts` and, if it has a side branch, `side`.
    """

    def intervener(self, x: Any) -> kit.Intervener:
        """Encode some rows once, and give a function that does `intervene` for them."""
        model, outputs = self.isolated(), {"bottleneck": gw.Output(_bottleneck, "values")}
        body = model.remember("bottleneck", lambda: model.recast(gw.Model, outputs=outputs))
        values, side = body.predict(x).tensor_split([self.concepts.width], 1)
        return _Intervener(model.module, values, side if side.shape[1] else None)
