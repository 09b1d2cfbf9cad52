"""The classes or labels that a repair is not about, which should stay as they are."""

import torch
from torch import Tensor, nn

from glasswork_fairness.score import Score


def exist(score: Score) -> bool:
    """Tell whether the output says anything besides the score."""
    return score.width > (2 if score.exclusive else 1)


def log_probabilities(score: Score, output: Tensor) -> Tensor:
    """Give (N, questions, answers): which of the other classes, or whether each other label."""
    columns = score.logits(output)
    rest = torch.cat([columns[:, : score.index], columns[:, score.index + 1 :]], 1)
    if score.exclusive:
        return rest.log_softmax(1)[:, None]
    return nn.functional.logsigmoid(torch.stack([-rest, rest], -1))


class Others:
    """Measures how far they have moved from the original model's, as a Kullback-Leibler divergence.

    Which other class a row has matters only as far as it does not have the chosen one.
    """

    def __init__(self, score: Score, outputs: Tensor) -> None:
        self.score, self._first = score, log_probabilities(score, outputs)
        self._weights = self._first.exp()
        if score.exclusive:
            self._weights *= (-score(outputs)).sigmoid()[:, None, None]

    def drift(self, output: Tensor, rows: slice) -> Tensor:
        """Give the divergence, summed over these rows."""
        now = log_probabilities(self.score, output)
        return (self._weights[rows] * (self._first[rows] - now)).sum()

    def signs(self, seed: int) -> Tensor:
        """Draw the random directions for `probe`."""
        generator = torch.Generator().manual_seed(seed)
        coins = torch.randint(2, self._first.shape, generator=generator, device="cpu")
        return self._weights.sqrt() * (2 * coins.to(self._weights) - 1)

    def probe(self, output: Tensor, signs: Tensor) -> Tensor:
        """Give a sum whose change, squared and halved, is on average the divergence."""
        return (signs * log_probabilities(self.score, output)).sum()
