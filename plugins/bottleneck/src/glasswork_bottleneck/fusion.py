"""From the features of a row's views to one vector (Eq. 5.3b).

Each takes (N, V, width) features, zero for the padding, and an (N, V) mask whose real views come
first. A row without views gives zeros.
"""

import torch
from torch import Tensor, nn

import glasswork as gw

_ATTENTION_WIDTH, _LSTM_WIDTH = 32, 128


@gw.saveable("bottleneck.mean_fusion")
class Mean(nn.Module):
    """The mean of the views."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, views: Tensor, mask: Tensor) -> Tensor:
        """Fuse to (N, width)."""
        return views.sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


@gw.saveable("bottleneck.attention_fusion")
class Attention(nn.Module):
    """A weighted mean in which each feature chooses its own views. It starts as the plain mean."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.key = nn.Linear(width, _ATTENTION_WIDTH)
        self.score = nn.Linear(_ATTENTION_WIDTH, width, bias=False)
        nn.init.zeros_(self.score.weight)

    def forward(self, views: Tensor, mask: Tensor) -> Tensor:
        """Fuse to (N, width)."""
        scores: Tensor = self.score(self.key(views).tanh())
        scores = scores.masked_fill(~mask[..., None], torch.finfo(scores.dtype).min)
        return (scores.softmax(1) * views).sum(1)


@gw.saveable("bottleneck.lstm_fusion")
class Recurrent(nn.Module):
    """An LSTM over the views in their order, read at the last real one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = min(width, _LSTM_WIDTH)
        self.lstm = nn.LSTM(width, self.width, batch_first=True)

    def forward(self, views: Tensor, mask: Tensor) -> Tensor:
        """Fuse to (N, width)."""
        states: Tensor = self.lstm(views)[0]
        last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
        return (states * last[..., None]).sum(1)


FUSIONS: dict[str, type[Mean | Attention | Recurrent]] = {
    "mean": Mean,
    "attention": Attention,
    "lstm": Recurrent,
}
