"""The loss of fine-tuning: the objective, and a force on each group that follows the gap."""

import numpy as np

from glasswork_fairness.groups import Floats
from glasswork_fairness.objective import sigmoid
from glasswork_fairness.search import Reading, Search
from glasswork_fairness.smooth import density

_PUSH = 10.0  # The force for a unit of gap.
_MEMORY = 0.05  # The most that a step adds to a multiplier. More would overshoot a wide gap.
_SWING = 0.05  # A gap that changes sides and grows past this is no longer noise.
_FAINTEST = 0.3  # A force grows as its group gets harder to recognise, but only down to this.


class Lagrangian:
    """An augmented Lagrangian, with a multiplier for each rate and ordered pair of groups.

    Forces are scaled by the groups' shares, so that a force of 1 shifts a group's calibrated
    log-odds by about one unit however small the group is. A shift of all scores together is left
    to the threshold.
    """

    def __init__(self, search: Search, members: Floats) -> None:
        """`members` has the (groups, taught rows) chances by which a group's force is spread."""
        self.search, totals, taught = search, search.rows.totals, search.rows.taught
        self._mass = search.objective.mass * len(search.rows.cells) / taught
        self._shares = np.nan_to_num(totals / np.nansum(totals, 1, keepdims=True))
        self._members, self._counted = members, search.smooth.counted[:, :taught]
        share = members.mean(1)
        explained = members.var(1) / np.maximum(share * (1 - share), 1e-12)
        spread = self._counted @ members.T * np.maximum(explained, _FAINTEST)
        self._strength = self._shares / np.maximum(spread, 1e-12)
        self._multipliers = np.zeros((*totals.shape, search.rows.groups))
        self._reading, self._moved, self._vigour = search.start, np.zeros_like(totals), 1.0

    def reset(self, reading: Reading) -> None:
        """Go on from the rates of a check on all rows, more gently if the gap swings ever wider."""
        then, now = (
            np.maximum(self.search.overshoot(r.rates), 0) for r in (self._reading, reading)
        )
        if not (then * now).any() and now.max() > max(then.max(), _SWING):
            self._vigour /= 2
        self._reading, self._moved = reading, np.zeros_like(self._shares)

    def _calibrated(self, scores: Floats, batch: slice) -> Floats:
        centred: Floats = self._reading.slope * (scores - scores.mean())
        return centred + float(self._reading.values[batch].mean())

    def _overshoot(self) -> Floats:
        return self.search.overshoot(self._reading.rates + self._moved)

    def update(self, scores: Floats, batch: slice) -> None:
        """Estimate from a minibatch how the rates have moved since the check."""
        search, unit = self.search, self._reading.unit
        now, then = self._calibrated(scores, batch), self._reading.values[batch]
        moved = search.smooth.rates(sigmoid(now / unit) - sigmoid(then / unit), batch)
        self._moved += (moved * search.rows.taught / len(scores) - self._moved) / 2
        step = self._vigour * np.clip(self._overshoot(), -_MEMORY, _MEMORY)
        self._multipliers = np.maximum(self._multipliers + step, 0)

    def slopes(self, scores: Floats, batch: slice) -> Floats:
        """Give the loss's derivative by each score of a minibatch."""
        unit, values = self._reading.unit, self._calibrated(scores, batch)
        pairs = np.maximum(self._multipliers + self._vigour * _PUSH * self._overshoot(), 0)
        forces = ((pairs - pairs.swapaxes(1, 2)) * self._shares[:, None]).sum(2) * self._strength
        force = (forces @ self._members[:, batch] * self._counted[:, batch]).sum(0)
        slopes = self._mass[batch] * (sigmoid(values) - self.search.objective.chance[batch])
        slopes += force * unit**2 * density(values, unit)
        return self._reading.slope * (slopes - float(slopes.mean()))
