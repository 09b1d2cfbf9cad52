"""A quadratic model of what pruning does to the loss and the rates, which proposes what to try."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from glasswork_fairness.objective import sigmoid
from glasswork_fairness.search import Reading, Search
from glasswork_fairness.smooth import density

_SHORTLIST = 512
_CAUTION = 0.3  # An extra cost of large effects, which first order predicts badly.
_DOUBT = 2.0
_LONGEST = 1 / 12  # The share of the units in one chain, past which their effects do not add up.
_LEAST_GAIN = 5e-5
_HIGHEST_PRICE = 100.0


class Chain(NamedTuple):
    """Units to switch, the price of a unit of violation at the last one, and the promised gain."""

    units: list[int]
    price: float
    gain: float


class Proposals:
    """Adds up first-order effects to predict the loss and the rates for any set of switches.

    To switch a unit is to prune it, or to bring it back.
    """

    def __init__(self, search: Search, reading: Reading, tables: NDArray[np.float32]) -> None:
        """`tables` are from `Gates.effects`."""
        effects, *others = tables
        self.search, self.rates, count = search, reading.rates, len(effects)
        self._longest = math.ceil(_LONGEST * effects.shape[1])
        values, smooth, objective = reading.values[:count], search.smooth, search.objective
        mass, fitted = objective.mass[:count] / objective.mass[:count].sum(), sigmoid(values)
        curvature = mass * fitted * (1 - fitted) + 1e-12
        parts = smooth.parts[:, None, :count] * smooth.members(count)
        parts /= np.maximum(parts.sum(-1, keepdims=True), 1e-12)
        moves = parts.reshape(-1, count) * (search.gain * density(values, reading.unit))
        sums = np.vstack([mass * (fitted - objective.chance[:count]), moves])
        # Calibration undoes a change of the offset or the slope, so neither counts as an effect.
        basis = np.stack([np.ones(count), values])
        fit = np.linalg.pinv((basis * curvature) @ basis.T) @ (basis * curvature)
        sums -= sums @ basis.T @ fit
        totals = (np.vstack([fit, sums]).astype(np.float32) @ effects) * reading.slope
        undone, slopes = totals[:2].T, totals[2].astype(float)
        shifts = totals[3:].T.reshape(-1, *self.rates.shape).astype(float)
        promise = np.ptp(shifts, axis=-1).max(-1) + abs(slopes)
        self._units = np.argsort(-promise, kind="stable")[:_SHORTLIST]
        self._units = self._units[promise[self._units] > 0]
        root = np.sqrt(curvature).astype(np.float32)
        self._effects = effects.T[self._units] * (reading.slope * root)
        sizes = _squares(self._effects)
        self._effects -= undone[self._units] @ (basis * root).astype(np.float32)
        self._costs = slopes[self._units] + (_squares(self._effects) + _CAUTION * sizes) / 2
        # A unit that moves all rows a lot moves the gap by chance, which new rows do not repeat.
        noise = self._effects**2 @ (moves**2 / curvature).T.astype(np.float32)
        noise = noise.reshape(-1, *self.rates.shape).mean(-1, keepdims=True) * 2  # Of a pair.
        signal = np.ptp(shifts := shifts[self._units], axis=-1, keepdims=True) ** 2
        self._shifts = shifts * signal / (signal + _DOUBT * noise + 1e-30)
        for table in others:
            drifts = table.T[self._units] / np.float32(np.sqrt(count))
            self._costs += _squares(drifts) / 2
            self._effects = np.hstack([self._effects, drifts])

    def chain(self, price: float, goal: float, barred: Any) -> Chain:
        """Pick switches one by one until the violation is down to `goal`.

        Each pick lowers `loss + price * violation` most. The price rises whenever none would, so
        the gap is bought where it is cheapest.
        """
        costs, rates = np.where(barred[self._units], np.inf, self._costs), self.rates
        picked, spent = list[int](), 0.0
        first = now = self.search.violation(rates)
        while len(picked) < self._longest and np.isfinite(costs).any():
            after = self.search.violation(rates + self._shifts)
            gains = price * (now - after) - costs
            while gains.max() < _LEAST_GAIN and now > goal and price < _HIGHEST_PRICE:
                price *= 1.3
                gains = price * (now - after) - costs
            if gains[best := int(gains.argmax())] < _LEAST_GAIN:
                break
            picked.append(int(self._units[best]))
            rates, now, spent = rates + self._shifts[best], after[best], spent + costs[best]
            costs = costs + self._effects @ self._effects[best]
            costs[best] = np.inf
            if goal > 0 and now <= goal:  # At the end, go on while a switch regains accuracy.
                break
        return Chain(picked, price, price * (first - now) - spent)

    def sets(self, first: Chain, price: float, goal: float, barred: Any) -> Iterator[list[int]]:
        """Yield a chain and its first half, and then the same for chains without those halves."""
        units, barred = first.units, barred.copy()
        while units:
            half = units[: len(units) // 2]
            yield from [units, half] if half else [units]
            barred[half or units] = True
            units = self.chain(price, goal, barred).units


def _squares(effects: NDArray[np.float32]) -> Any:
    return np.einsum("ij,ij->i", effects, effects)
