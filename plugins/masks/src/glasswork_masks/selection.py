"""INVASE's networks, and how the selector learns."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit
from glasswork_masks.encoder import Encoder
from glasswork_masks.learner import perceptron, prediction


@gw.saveable("masks.critic")
class Critic(nn.Module):
    """Predicts from some of the features. It is told which, so a gap is not taken for a mean."""

    owners: Tensor

    def __init__(self, encoder: Encoder, hidden: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("owners", encoder.owners.clone())
        self.layers = perceptron(len(encoder.owners) + len(encoder.names), hidden, outputs)

    def join(self, z: Tensor, mask: Tensor) -> Tensor:
        """Make the layers' input from (N, width) encoded rows and (..., N, features) masks."""
        spread = mask if mask.shape[-1] == z.shape[-1] else mask[..., self.owners]
        return torch.cat([z * spread, 1 - mask], -1)

    def forward(self, z: Tensor, mask: Tensor) -> Tensor:
        """Give raw predictions."""
        raw: Tensor = self.layers(self.join(z, mask))
        return raw


@gw.saveable("masks.selective")
class Selective(nn.Module):
    """Selects features for each row, and predicts from those alone."""

    def __init__(
        self, encoder: Encoder, selector: nn.Module, predictor: Critic, targets: kit.Concepts
    ) -> None:
        super().__init__()
        self.encoder, self.selector, self.predictor = encoder, selector, predictor
        self.targets = targets

    def forward(self, x: Any) -> dict[str, Tensor]:
        """Give the `target` and the `selection` probabilities."""
        z = self.encoder(x)
        logits = self.selector(z)
        raw = self.predictor(z, (logits > 0).to(z.dtype))
        return {"target": prediction(self.targets, raw), "selection": logits.sigmoid()}


def draw(chances: Tensor, *leading: int) -> Tensor:
    """Draw masks of zeros and ones."""
    uniform = torch.rand(*leading, *chances.shape, device=chances.device, dtype=chances.dtype)
    return uniform.lt_(chances.detach())


def policy_loss(logits: Tensor, masks: Tensor, costs: Tensor) -> Tensor:
    """Give (N,) losses whose gradient is an unbiased estimate of the expected cost's.

    `masks` are (K, N, features) draws from the logits, and `costs` are (K, N). Each draw is
    compared with the row's other draws (Kool et al. 2019), in place of a baseline network.
    """
    surprise = F.binary_cross_entropy_with_logits(logits.expand_as(masks), masks, reduction="none")
    excess = (costs - costs.mean(0)).detach()
    return (excess * surprise.sum(-1)).sum(0) / (1 - len(masks))
