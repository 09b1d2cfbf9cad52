"""Permutation tests, against what labels that mean nothing would have found."""

import numpy as np
import torch
from torch import Tensor

from glasswork_concepts.examples import Concept

_TIE = 1e-4


def shuffled(concept: Concept, count: int, rng: np.random.Generator) -> Tensor:
    """Give (1 + count, n) labels of 1 and -1: the concept's own, and then shuffles of them.

    Subjects whose rows all have one label trade labels as wholes. Any other subject's labels are
    shuffled among its own rows.
    """
    _, owner, sizes = np.unique(concept.subjects, return_inverse=True, return_counts=True)
    shares = np.bincount(owner, concept.present) / sizes
    whole = (shares == 0) | (shares == 1)
    drawn = np.zeros((count, len(sizes)), bool)
    if chosen := np.count_nonzero(shares == 1):
        keys = np.where(whole, rng.random(drawn.shape), 1)
        drawn = keys <= np.partition(keys, chosen - 1)[:, chosen - 1, None]
    labels = np.vstack([concept.present, drawn.take(owner, 1)])
    mixed = np.flatnonzero(~whole[owner])
    mixed = mixed[owner[mixed].argsort(kind="stable")]
    order = (owner[mixed] + rng.random((count, len(mixed)))).argsort(1)
    labels[1:, mixed] = concept.present[mixed][order]
    return torch.from_numpy(labels).float().mul_(2).sub_(1)


class Tests:
    """Collects many tests, and corrects them by their largest statistic (Westfall and Young)."""

    def __init__(self, permutations: int) -> None:
        self._largest = torch.full((1 + permutations,), -torch.inf, device="cpu").double()
        self._observed: list[Tensor] = []
        self._plain: list[Tensor] = []

    def add(self, statistics: Tensor) -> None:
        """Add one concept's (1 + permutations, tests) statistics. The first are the observed."""
        statistics = statistics.double()
        spread = statistics.std(0)
        varies = spread > _TIE * statistics.abs().amax(0)
        standard = ((statistics - statistics.mean(0)) / spread).where(varies, 0)
        self._largest = self._largest.maximum(standard.amax(1))
        self._observed.append(standard[0])
        self._plain.append((standard >= standard[0] - _TIE).double().mean(0))

    def p_values(self) -> tuple[Tensor, Tensor]:
        """Give the (concepts, tests) p-values, each on its own and adjusted for all the others."""
        below = torch.searchsorted(self._largest.sort().values, torch.stack(self._observed) - _TIE)
        return torch.stack(self._plain), (len(self._largest) - below).double() / len(self._largest)
