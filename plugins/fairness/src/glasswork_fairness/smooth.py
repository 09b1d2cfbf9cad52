"""Rates that a search can follow without fitting the noise of its rows."""

import numpy as np

from glasswork_fairness.groups import Floats, Ints
from glasswork_fairness.objective import sigmoid

_LUCK = 1.5  # Standard errors.


class Smooth:
    """Eqs. 7.3 and 7.4, with each label replaced by its expectation.

    Only the first `taught` rows choose units and give gradients. A network with many weights can
    close their gap by learning them by heart, so the other rows show how much of a change is real.

    Attributes:
        groups: Each row's group.
        counted: The (compared rates, rows) chance that a row counts towards a rate.
        parts: (compared rates, rows) weights, which sum to 1 over a group on either side.
    """

    def __init__(self, groups: Ints, size: int, counted: Floats, taught: int) -> None:
        self.groups, self.size, self.counted, self.taught = groups, size, counted, taught
        self._sides = 2 * groups + (np.arange(len(groups)) >= taught)
        totals = self._sums(counted)
        self.parts = counted / self._spread(totals)
        self._shares = totals[..., 0] / totals[..., 0].sum(1, keepdims=True)
        self._on_both = (totals > 0).all(-1)

    def _sums(self, values: Floats, rows: slice = slice(None)) -> Floats:
        """Sum (rates, rows) values to (rates, groups, 2 sides)."""
        sums = [np.bincount(self._sides[rows], own, 2 * self.size) for own in values]
        return np.stack(sums).reshape(-1, self.size, 2).astype(float)

    def members(self, rows: int) -> Floats:
        """Give the (groups, rows) indicator of the first rows."""
        return np.eye(self.size)[:, self.groups[:rows]]

    def _spread(self, sums: Floats) -> Floats:
        return sums.reshape(len(sums), -1)[:, self._sides]

    def rates(self, soft: Floats, rows: slice) -> Floats:
        """Give some taught rows' part of the (compared rates, groups) of soft decisions."""
        return self._sums(self.parts[:, rows] * soft, rows)[..., 0]

    def optimism(self, change: Floats) -> Floats:
        """Give by how much a change of all rows' soft decisions overstates that of new rows.

        The two sides' difference measures that, but poorly for a small group. So it is shrunk
        towards the part of a group's move that a search can get by luck alone.
        """
        means = self._sums(self.parts * change)
        noise = self._sums((self.parts * (change - self._spread(means))) ** 2) + 1e-24
        taught, error = means[..., 0], np.sqrt(noise[..., 0])
        move = taught - (self._shares * taught).sum(1, keepdims=True)
        luck = _LUCK * error * np.tanh(move / error)
        rest = (taught - means[..., 1] - luck) * self._on_both
        trusted = rest**2 / (rest**2 + noise.sum(-1) / 2 + 1e-12)
        optimism: Floats = (luck + rest * trusted) * self.taught / len(change)
        return optimism


def density(values: Floats, width: float) -> Floats:
    """Give the slope of the soft decision `sigmoid(values / width)`."""
    soft = sigmoid(values / width)
    return soft * (1 - soft) / width
