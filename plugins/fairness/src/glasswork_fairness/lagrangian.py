"""The loss of fine-tuning: the objective, and a force on each group that follows the gap."""

import numpy as np
import torch
from torch import Tensor

from glasswork_fairness.groups import Floats
from glasswork_fairness.objective import sigmoid
from glasswork_fairness.search import Reading, Search

_PUSH = 10.0  # The force for a unit of gap.
_MEMORY = 0.05  # The most that a step adds to a multiplier. More would overshoot a wide gap.
_CENTRED = 4  # The fewest rows of a pass whose mean is worth taking.


class Lagrangian:
    """An augmented Lagrangian, with a multiplier for each rate and ordered pair of groups.

    Forces are scaled by the groups' shares, so that a force of 1 shifts a group's calibrated
    log-odds by about one unit however small the group is.
    """

    def __init__(self, search: Search, device: torch.device) -> None:
        self.search, self.device, totals = search, device, search.rows.totals
        self._mass = self._tensor(
            search.objective.mass * len(search.rows.cells) / search.rows.taught
        )
        self._chance = self._tensor(search.objective.chance)
        self._shares = np.nan_to_num(totals / np.nansum(totals, 1, keepdims=True))
        self._multipliers = np.zeros((*totals.shape, search.rows.groups))
        self.reset(search.start)

    def _tensor(self, values: Floats) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def reset(self, reading: Reading) -> None:
        """Go on from the rates of a check on all rows."""
        self._reading, self._drift = reading, np.zeros_like(self._shares)

    def update(self, batch: slice, scores: Floats) -> None:
        """Estimate from a minibatch how the rates have moved since the check."""
        reading, search = self._reading, self.search
        now, then = reading.slope * scores + reading.offset, reading.values[batch]
        now += then.mean() - now.mean()
        change = sigmoid(now / reading.unit) - sigmoid(then / reading.unit)
        drift = search.smooth.rates(change, batch) * search.rows.taught / len(scores)
        self._drift += (drift - self._drift) / 2
        self._multipliers = np.maximum(
            self._multipliers + np.clip(self._overshoot(), -_MEMORY, _MEMORY), 0
        )

    def _overshoot(self) -> Floats:
        return self.search.overshoot(self._reading.rates + self._drift)

    def loss(self, scores: Tensor, rows: slice) -> Tensor:
        """Give these rows' part of the loss."""
        reading, smooth = self._reading, self.search.smooth
        pairs = np.maximum(self._multipliers + _PUSH * self._overshoot(), 0)
        forces = ((pairs - pairs.swapaxes(1, 2)) * self._shares[:, None]).sum(2) * self._shares
        force = self._tensor((forces[:, smooth.groups[rows]] * smooth.parts[:, rows]).sum(0))
        values = reading.slope * scores + reading.offset
        if len(values) >= _CENTRED:  # A shift of all scores is the threshold's business.
            values = values - values.mean() + reading.values[rows].mean()
        entropy = torch.nn.functional.softplus(values) - self._chance[rows] * values
        pushed = force * reading.unit**2 * (values / reading.unit).sigmoid()
        return (self._mass[rows] * entropy + pushed).sum()
