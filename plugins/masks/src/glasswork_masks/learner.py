"""What INVASE and the self-explaining network share: settings, layers and the training schedule."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit

if TYPE_CHECKING:
    from glasswork_masks.rows import Rows

_LASSOS = (0.04, 0.15, 0.35)  # Each is divided by the root of the number of rows.
_WARM_UP = 200


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """Make a smooth network with two hidden layers."""
    first, second = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)
    return nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), nn.Linear(hidden, outputs))


class Stack(nn.Module):
    """Copies of a perceptron that train side by side, each under its own group lasso.

    The lasso silences useless features, but too much of it also silences those that act only
    together. So held-out rows choose among the copies.
    """

    strengths: Tensor

    def __init__(self, layers: nn.Sequential, groups: Tensor, count: int) -> None:
        super().__init__()
        strengths = torch.tensor(_LASSOS, device=groups.device) / math.sqrt(count)
        self.register_buffer("strengths", strengths)
        self.groups, self.steps = groups, 0
        self.stacked = nn.ParameterList(
            torch.atleast_2d(p.detach().t()).repeat(len(_LASSOS), 1, 1) for p in layers.parameters()
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, inputs) or (copies, N, inputs) to (copies, N, outputs)."""
        x, stacked = x.expand(len(self.strengths), -1, -1), list(self.stacked)
        for layer, (weight, bias) in enumerate(zip(stacked[::2], stacked[1::2], strict=True)):
            x = torch.baddbmm(bias, F.silu(x) if layer else x, weight)
        return x

    def penalty(self) -> Tensor:
        """Give this step's mean penalty, which starts at zero and rises to its strength."""
        self.steps += 1
        squares = torch.linalg.vecdot(self.stacked[0], self.stacked[0])
        norms = torch.full_like(squares, 1e-10).index_add(1, self.groups, squares).sqrt()
        return norms.sum(1) @ self.strengths * (min(self.steps / _WARM_UP, 1) / len(norms))

    @torch.no_grad()
    def give(self, copy: Tensor, layers: nn.Sequential) -> None:
        """Write one copy's weights into the perceptron."""
        for parameter, stacked in zip(layers.parameters(), self.stacked, strict=True):
            parameter.copy_(stacked[copy].T.reshape_as(parameter))


def prediction(targets: kit.Concepts, raw: Tensor) -> Tensor:
    """Give logits, or values in the user's units. A single column becomes a vector."""
    return (targets.probabilities(raw) if targets.kinds[0] == "continuous" else raw).squeeze(1)


@attrs.frozen(kw_only=True, eq=False)
class Learner(gw.Family):
    """A small network on a table, an array or a frozen backbone's features."""

    backbone: gw.Model | nn.Module | None = gw.setting(
        None, "A frozen model whose channels are the features."
    )
    layer: str | None = gw.setting(None, "Where to cut it. By default before its classifier.")
    target_kind: Literal["binary", "categorical", "continuous"] | None = gw.setting(
        None, "The kind of y. By default it is read from the values."
    )
    positive: str | int | bool | float | None = gw.setting(
        None, "The positive class of a binary y."
    )
    hidden: int = gw.setting(64, "The width of the hidden layers.", at_least=1, at_most=8192)
    epochs: int = gw.setting(50, "The most epochs, each of at least 32 steps.", at_least=1)
    patience: int = gw.setting(20, "The epochs without gain that end training.", at_least=1)
    learning_rate: float = gw.setting(1e-2, "The first step size. It falls to zero.", above=0)
    batch_size: int | None = gw.setting(None, "Rows a step. By default 64 to 1,024.", at_least=1)
    seed: int = gw.setting(0, "Seeds the split, the weights and every draw.", at_least=0)

    def _rows(self, data: gw.Data, device: torch.device, teacher: Any = None) -> "Rows":
        from glasswork_masks import rows

        source = rows.Source.of(data, self.backbone, self.layer, teacher, device)
        return rows.gather(source, data, self.target_kind, self.positive, self.seed, device)

    def _train(
        self,
        module: nn.Module,
        known: "Rows",
        loss: Callable[[Tensor], Tensor],
        validate: Callable[[], Tensor],
        label: str,
        share: float = 1.0,
        rate: float = 1.0,
        decay: float = 0.01,
    ) -> kit.History:
        """Train for a share of the epochs, on a cosine schedule. `loss` takes row numbers."""
        epochs = math.ceil(share * self.epochs)
        return kit.train(
            module,
            loss,
            known.batches(self.batch_size),
            epochs=epochs,
            seed=self.seed,
            validate=validate,
            patience=self.patience,
            learning_rate=rate * self.learning_rate,
            weight_decay=decay,
            schedule=lambda epoch: (1 + math.cos(math.pi * epoch / epochs)) / 2,
            label=label,
        )
