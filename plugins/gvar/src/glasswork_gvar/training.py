"""The penalised loss, and fits under fixed settings."""

import itertools
import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork_gvar.network import Gated, Supplied
from glasswork_gvar.series import Array, Rows

STEPS, RATE = 150, 0.04
SUPPLIED_STEPS, SUPPLIED_RATE = 300, 0.005

# The sparsity penalty of a coefficient is quadratic below _CORE, so that weak causes are still
# ranked, and flattens past _KNEE, so that strong ones are hardly shrunk.
_CORE, _KNEE = 0.01, 0.5
RESIDUE = 2 * _CORE  # What the optimiser leaves of an input that the penalty has shut off.
_HUBER = 0.3  # In root-mean-square errors: where the fit term turns from quadratic to linear.
_SMOOTHED_ROWS = 128
_WARM_UP = 0.5  # Of the steps. At full weight from the start, the penalty stifles curved effects.
_CONFIRMED_SPARSITY = 0.25


@attrs.frozen(eq=False)
class Choice:
    """The settings of one fit.

    Attributes:
        confirmed: (lag - 1, cause, effect), the inputs that are spared a heavy sparsity penalty.
    """

    lags: int
    sparsity: float
    smoothness: float
    confirmed: NDArray[np.bool_] | None = None

    def weights(self, variables: int) -> Array:
        """Give each input's sparsity weight: (lag - 1, cause, effect)."""
        weights = np.full((self.lags, variables, variables), float(self.sparsity))
        if self.confirmed is not None:
            weights[self.confirmed] = min(self.sparsity, _CONFIRMED_SPARSITY)
        return weights


@attrs.frozen(kw_only=True, eq=False)
class Trainer:
    """What all fits of one search share.

    Attributes:
        values: The standardised series, (rows, variables), on the device.
        membership: (variables, groups), 1 where a variable is in a group; or None.
        network: The user's coefficient network, or None for ours.
        effects: The variables to forecast. Ours fits each apart, so a search may try only some.
    """

    values: Tensor
    membership: Tensor | None
    network: nn.Module | None
    hidden: int
    steps: int
    learning_rate: float
    batch_size: int
    seed: int
    effects: slice = attrs.field(factory=lambda: slice(None))

    def spans(self, lags: int) -> Tensor:
        """Give a view of each window with the row after it: (rows - lags, lags + 1, variables)."""
        return self.values.unfold(0, lags + 1, 1).mT

    def fit(self, rows: Rows, *choices: Choice) -> Gated | Supplied:
        """Train a new network to forecast some rows.

        Ours takes several choices with the same lags at once, and has all the effects for each.
        """
        lags, count = choices[0].lags, self.values.shape[1]
        starts, every = torch.as_tensor(rows - lags, device=self.values.device), self.spans(lags)
        network = self._start(starts + lags, lags, len(choices))
        # With an error that is not squared, this weight suits any level of noise (Belloni,
        # Chernozhukov and Wang's square-root lasso), so `sparsity` means the same on all data.
        weight = math.sqrt(math.log(1 + lags * count) / len(starts))
        each = [choice.weights(count)[::-1].transpose(2, 0, 1)[self.effects] for choice in choices]
        weights = self.values.new_tensor(weight * np.concatenate(each)).contiguous()
        smoothness = self.values.new_tensor([choice.smoothness for choice in choices])
        smoothness = smoothness.repeat_interleave(len(each[0]))
        smoothed = any(choice.smoothness for choice in choices)
        ramp = (min(step / (_WARM_UP * self.steps), 1) for step in itertools.count(1))
        unit = network.unit.chunk(len(choices))[0] if isinstance(network, Gated) else 1

        def loss(rows: Tensor) -> Tensor:
            """Eq. 3.7, summed over the effects, with the changes that the manual lists."""
            spans = every[starts[rows]]
            following = spans[:_SMOOTHED_ROWS, 1:] if smoothed else None
            forecast, energy, roughness = network.terms(spans[:, :-1], following)
            wanted = spans[:, -1, self.effects].T / unit
            errors = forecast.view(-1, *wanted.shape) - wanted  # (choice, effect, N)
            squared = errors * errors
            bend = squared.detach().mean(2, keepdim=True) + 1e-8 / _HUBER**2
            total = squared.add(bend, alpha=_HUBER**2).sqrt().sum() / len(rows)
            total = total.add(self._sparsity(energy, weights), alpha=next(ramp))
            return total if roughness is None else total + smoothness @ roughness

        shuffled = kit.minibatches(len(starts), self.batch_size, starts.device)
        group = {"params": network.parameters(), "lr": self.learning_rate, "betas": (0.9, 0.95)}

        def batches() -> Iterator[Tensor]:
            """Give all steps as one epoch, since a pass over a short series is a single step."""
            waiting: list[Tensor] = []
            with gw.progress("gvar", self.steps) as advance:
                for step in range(self.steps):
                    group["lr"] = self.learning_rate * min(1, 2 * (1 - step / self.steps))
                    waiting = waiting or list(shuffled())
                    yield waiting.pop()
                    advance(1)

        kit.train(network, loss, batches, epochs=1, seed=self.seed, groups=[group], label="gvar")
        return network

    def _sparsity(self, energy: Tensor, weights: Tensor) -> Tensor:
        """Penalise each (effect, lag, cause), and with groups each (effect, group) as a whole."""
        single = (weights * _concave(energy)).sum()
        if self.membership is None:
            return single
        sizes = self.membership.sum(0) * energy.shape[1]
        joint = _concave(energy.sum(1) @ self.membership / sizes)
        return (single + (weights.sum(1) @ self.membership * joint).sum()) / 2

    def _start(self, targets: Tensor, lags: int, copies: int) -> Gated | Supplied:
        if self.network is not None:
            own = gw.Model(self.network).copy(self.values.device).module.to(self.values.dtype)
            return Supplied(own, self.spans(lags)[targets[:3] - lags, :-1])
        before, after = self.values[targets - 1], self.values[targets]
        persistence = (before * after).sum(0) / before.square().sum(0).clamp_min(1e-12)
        persistence = persistence.clamp(-1, 1)
        unit = (after - persistence * before).square().mean(0).sqrt().clamp_min(1e-4)
        anchor = nn.functional.pad(persistence.diag(), ((lags - 1) * len(unit), 0))
        with kit.seeded(self.seed):
            network = Gated(anchor[self.effects], unit[self.effects, None], self.hidden)
        network.to(self.values).repeat(copies)
        return network

    def errors(self, training: Rows, held: Rows, choices: Sequence[Choice]) -> Iterator[Array]:
        """Fit each choice, and yield its (N, effects) errors on the held-out rows."""
        # Neighbours with the same lags are fitted at once, unless the network is the user's.
        ours = self.network is None
        for _, alike in itertools.groupby(choices, lambda c: c.lags if ours else c):
            lags = (together := list(alike))[0].lags
            network = self.fit(training, *together)
            starts = torch.as_tensor(held - lags, device=self.values.device)
            with torch.no_grad():
                parts = starts.split(self.batch_size)
                found = torch.cat([network(self.spans(lags)[part, :-1]) for part in parts])
            for forecast in found.chunk(len(together), 1):
                yield (self.values[starts + lags, self.effects] - forecast).cpu().double().numpy()


def _concave(energy: Tensor) -> Tensor:
    return _KNEE * torch.log1p((energy + _CORE**2).sqrt() / _KNEE)
