"""Debiasing by pruning units (Algorithm 4 of the thesis)."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import Any, ClassVar

import attrs
import numpy as np
import torch

import glasswork as gw
from glasswork_fairness.editor import Debiaser, Job
from glasswork_fairness.gates import Closed, Gates
from glasswork_fairness.proposals import Chain, Proposals
from glasswork_fairness.published import PublishedSearch
from glasswork_fairness.search import Reading, Search
from glasswork_fairness.units import GRANULARITY, Granularity, Network

_STEPS, _PUBLISHED_STEPS = 60, 400
_MOST_EFFECTS, _MOST_ROWS = 2**26, 8192  # Of the table of effects, from which proposals are made.
_LOWEST_PRICE = 0.02
_ENOUGH = 0.5  # The share of its promised gain at which a set ends the round.
_STRIDES = 6  # A round sets out to close at most this fraction of the gap.


@attrs.frozen(kw_only=True, eq=False)
class BiasPruning(Debiaser):
    """Prunes the units that carry a disparity and cost the least accuracy.

    After chapter 7 of Marcinkevičs, "Explore, Support, and Interact", ETH Zurich, 2024.
    """

    name: ClassVar[str] = "bias_pruning"
    step_name: ClassVar[str] = "pruned units"

    units: Granularity = gw.setting("channels", GRANULARITY)
    steps: int | None = gw.setting(
        None, "The most rounds of pruning: 60, or 400 under the published rule.", at_least=1
    )
    candidates: int = gw.setting(
        4, "The most sets of units that a round tries for real.", at_least=1
    )
    patience: int = gw.setting(
        4, "Rounds without progress after which to stop; twice as many off target.", at_least=1
    )

    def choose(self, model: gw.Model, data: gw.Data) -> tuple[Network, list[str]]:
        """Name the layers whose units may be pruned."""
        network = Network.of(model, data, self.units)
        if not (sites := network.prunable(self.layer)):
            raise gw.LayerError(
                "The model has no hidden linear or convolutional layer that can be addressed. For "
                "a linear, recurrent or TorchScript model, use bias_finetuning."
            )
        return network, [site.name for site in sites]

    def repair(self, job: Job) -> dict[str, Any]:
        """Search with gates, then prune the best set of units for good."""
        module, network, layers, passes, search = job
        gates = Gates([site for site in network.sites if site.name in layers], passes)
        if isinstance(search, PublishedSearch):
            closed = self._published(gates, search)
        else:
            closed = self._balanced(gates, search)
        pruned, masked = {}, []
        for site, own in zip(gates.sites, gates.by_site(closed), strict=True):
            if own.any():
                indices = np.argwhere(own.reshape(site.units))
                pruned[site.name] = indices if site.positions else indices[:, 0]
                if not site.prune(module, torch.tensor(own, device=network.model.device)):
                    masked.append(site.name)
        return {"pruned": pruned, "masked": tuple(masked)}

    def _balanced(self, gates: Gates, search: Search) -> Closed:
        """Propose sets of units from first-order effects, and keep the best in a real pass."""
        best = closed = np.zeros(gates.size, bool)
        reading, price, idle, arrived = search.start, _LOWEST_PRICE, 0, False
        if not search.needed:
            return best
        now = nearest = search.violation(reading.rates)
        stride = longest = max(nearest / _STRIDES, 0.01)
        rows = min(search.rows.taught, _MOST_ROWS, max(_MOST_EFFECTS // gates.size, 16))
        proposals, barred = None, np.zeros_like(closed)
        with gw.progress(self.name, None) as advance:
            for step in range(self.steps or _STEPS):
                if proposals is None:
                    effects = gates.effects(closed, rows, self.seed + step)
                    proposals = Proposals(search, reading, effects)
                    del effects
                goal = max(now - stride, 0)
                if not (chain := proposals.chain(price, goal, barred)).units:
                    break
                sets = islice(proposals.sets(chain, price, goal, barred), self.candidates)
                price, idle = chain.price, idle + 1
                found, tried = _best_of(sets, closed, reading, chain, gates, search)
                if found:
                    (closed, reading), proposals, barred = found, None, np.zeros_like(closed)
                    before, now = now, search.violation(reading.rates)
                    price = 2 * price if now > before else max(price / 2, _LOWEST_PRICE)
                    stride = min(1.5 * stride, longest)
                    arrived = arrived or search.on_aim(reading)
                    if search.consider(int(closed.sum()), reading):
                        best, idle = closed, min(idle, search.idle)
                    if now < nearest - longest / 20:
                        nearest, idle = now, 0
                else:
                    barred[tried] = True
                    stride /= 2
                advance(1)
                if idle >= self.patience * (1 if arrived else 2):
                    break
        return best

    def _published(self, gates: Gates, search: PublishedSearch) -> Closed:
        """Prune the units with the most influence in the direction of the original gap."""
        steps = self.steps or _PUBLISHED_STEPS
        best = closed = np.zeros(gates.size, bool)
        with gw.progress(self.name, None) as advance:
            for _ in range(steps):
                influence = gates.influence(closed, search.weights)
                top = np.argsort(-influence, kind="stable")[: math.ceil(gates.size / steps)]
                if not len(top := top[influence[top] > 0]):
                    break
                closed = _switched(closed, top)
                if not np.isfinite(scores := gates.scores(closed)[0]).all():
                    break
                if search.consider(int(closed.sum()), scores):
                    best = closed
                advance(1)
                if search.history[-1].accuracy < search.floor:
                    break
        return best


def _switched(closed: Closed, units: Any) -> Closed:
    switched = closed.copy()
    switched[units] = ~closed[units]
    return switched


def _best_of(
    sets: Iterable[list[int]],
    closed: Closed,
    now: Reading,
    chain: Chain,
    gates: Gates,
    search: Search,
) -> tuple[tuple[Closed, Reading] | None, list[int]]:
    """Try sets of switches in real passes. Give the best if it gains, and each set's first unit."""
    best, most, tried = None, 0.0, []
    for units in sets:
        tried.append(units[0])
        scores, drift = gates.scores(option := _switched(closed, units))
        if option.any() and np.isfinite(scores).all():
            reading = search.read(scores, drift)
            after = search.violation(now.rates + reading.smooth - now.smooth)
            gain = now.loss - reading.loss + chain.price * (search.violation(now.rates) - after)
            if gain > most:
                best, most = (option, reading), gain
        if most > _ENOUGH * chain.gain:
            break
    return best, tried
