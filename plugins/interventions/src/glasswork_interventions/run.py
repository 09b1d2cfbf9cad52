"""A network while it is fine-tuned, and the anchor that holds it near the original."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork_interventions.model import Cut, Steering, Tap
from glasswork_interventions.outcome import Outcome
from glasswork_interventions.steering import Steer
from glasswork_interventions.study import Labelled

_ANCHOR_REACH = 0.6  # In standard deviations of the layer.


class Batch(NamedTuple):
    """Rows as a `Cut`, or as inputs where the body trains, with the values given and any shift."""

    rows: Labelled[Any]
    given: Tensor
    shift: Tensor | None


@attrs.define
class Run:
    """One fine-tuning: the network's halves, whose weights train, and the way to edit between."""

    outcome: Outcome
    tap: Tap
    body: gw.Body
    head: gw.Model
    steering: Steering
    steer: Steer
    extras: list[Any] = attrs.Factory(list)  # What an objective trains besides the network.

    def copied(self, network: gw.Model) -> "Run":
        """Give the same on a copy of the network, which stays as it is now."""
        body, head = network.copy().isolated().split(self.tap.site.layer)
        return attrs.evolve(self, body=body, head=head)

    def cut(self, content: Any) -> Cut:
        """Run the body, unless that was done once and for all."""
        return content if isinstance(content, Cut) else Cut.of(self.body, self.tap.site, content)

    def raw(self, cut: Cut, shift: Tensor | None = None) -> Tensor:
        """Give the head's logits."""
        shift = torch.zeros_like(cut.features) if shift is None else shift
        return self.outcome.raw(cut.resume(self.head, self.tap.site, shift))

    def intervened(self, cut: Cut, batch: Batch) -> Tensor:
        """Give the head's logits after the edit."""
        known = batch.shift
        return self.raw(
            cut, self.steer(cut.features, batch.given).shift if known is None else known
        )


Loss = Callable[[Run, Cut, Batch], Tensor]  # Gives each row's.


class Anchor(NamedTuple):
    """Holds plain predictions near the original's, at the rows and around them.

    Held at the rows alone, a head that is tuned on narrow data changes freely for all other inputs.
    """

    original: Run
    reach: Tensor
    weight: float

    @classmethod
    def of(cls, original: Run, features: Tensor, weight: float) -> Self:
        """Reach as far as these rows' features vary."""
        return cls(original, _ANCHOR_REACH * features.var(0, correction=0).mean().sqrt(), weight)

    def loss(self, run: Run, cut: Cut, content: Any) -> Tensor:
        """Give each row's drift at a random point near it."""
        rows, width = cut.features.shape
        noise = torch.randn(rows, width, device="cpu") * torch.rand(rows, 1, device="cpu")
        shift = self.reach * noise.to(cut.features)
        with torch.no_grad():
            original = self.original.raw(self.original.cut(content), shift)
        return self.weight * run.outcome.drift(run.raw(cut, shift), original)
