"""The penalised loss, and one fit under fixed settings."""

import itertools
import math
from collections.abc import Iterator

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
_STEPS_AN_EPOCH = 25  # Each epoch waits for a GPU, and a pass over a short series is one step.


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

    def spans(self, targets: Tensor, lags: int) -> Tensor:
        """Give each target with the window before it: (N, lags + 1, variables)."""
        return self.values[targets[:, None] + torch.arange(-lags, 1, device=targets.device)]

    def fit(self, rows: Rows, choice: Choice) -> Gated | Supplied:
        """Train a new network to forecast some rows."""
        targets, lags = torch.as_tensor(rows, device=self.values.device), choice.lags
        network = self._start(targets, lags)
        # With an error that is not squared, this weight suits any level of noise (Belloni,
        # Chernozhukov and Wang's square-root lasso), so `sparsity` means the same on all data.
        weight = math.sqrt(math.log(1 + lags * self.values.shape[1]) / len(targets))
        weights = weight * torch.as_tensor(choice.weights(self.values.shape[1]), device="cpu")
        weights = weights.permute(2, 0, 1)[self.effects].flip(1).contiguous().to(self.values)
        ramp = (min(step / (_WARM_UP * self.steps), 1) for step in itertools.count(1))
        unit = network.unit if isinstance(network, Gated) else 1

        def loss(rows: Tensor) -> Tensor:
            """Eq. 3.7, summed over the effects, with the changes that the manual lists."""
            spans = self.spans(targets[rows], lags)
            forecast, energy = network.terms(spans[:, :-1])
            squared = ((forecast - spans[:, -1, self.effects].T) / unit).square()  # (effect, N)
            bend = _HUBER**2 * squared.detach().mean(1, keepdim=True) + 1e-8
            total = (squared + bend).sqrt().sum() / len(rows)
            total = total + next(ramp) * self._sparsity(energy, weights)
            if choice.smoothness:
                some = spans[:_SMOOTHED_ROWS]
                total = total + choice.smoothness * network.roughness(some[:, :-1], some[:, 1:])
            return total

        shuffled = kit.minibatches(len(targets), self.batch_size, targets.device)
        trained = [p for p in network.parameters() if p.requires_grad]
        optimizer = torch.optim.Adam(trained, self.learning_rate, (0.9, 0.95), fused=True)

        def batches() -> Iterator[Tensor]:
            waiting: list[Tensor] = []
            for step in range(self.steps):
                decay = min(1, 2 * (1 - step / self.steps))
                optimizer.param_groups[0]["lr"] = self.learning_rate * decay
                waiting = waiting or list(shuffled())
                yield waiting.pop()

        remaining = batches()
        kit.train(
            network,
            loss,
            lambda: itertools.islice(remaining, _STEPS_AN_EPOCH),
            epochs=math.ceil(self.steps / _STEPS_AN_EPOCH),
            seed=self.seed,
            optimizer=optimizer,
            label="gvar",
        )
        return network

    def _sparsity(self, energy: Tensor, weights: Tensor) -> Tensor:
        """Penalise each (effect, lag, cause), and with groups each (effect, group) as a whole."""
        single = (weights * _concave(energy)).sum()
        if self.membership is None:
            return single
        sizes = self.membership.sum(0) * energy.shape[1]
        joint = _concave(energy.sum(1) @ self.membership / sizes)
        return (single + (weights.sum(1) @ self.membership * joint).sum()) / 2

    def _start(self, targets: Tensor, lags: int) -> Gated | Supplied:
        if self.network is not None:
            own = gw.Model(self.network).copy(self.values.device).module.to(self.values.dtype)
            return Supplied(own, self.spans(targets[:3], lags)[:, :-1])
        before, after = self.values[targets - 1], self.values[targets]
        persistence = (before * after).sum(0) / before.square().sum(0).clamp_min(1e-12)
        persistence = persistence.clamp(-1, 1)
        unit = (after - persistence * before).square().mean(0).sqrt().clamp_min(1e-4)
        anchor = nn.functional.pad(persistence.diag(), ((lags - 1) * len(unit), 0))
        with kit.seeded(self.seed):
            return Gated(anchor[self.effects], unit[self.effects, None], self.hidden).to(
                self.values
            )

    @torch.no_grad()
    def errors(self, network: Gated | Supplied, rows: Rows, lags: int) -> Array:
        """Give the forecast errors, (N, effects)."""
        targets = torch.as_tensor(rows, device=self.values.device)
        spans = (self.spans(part, lags) for part in targets.split(self.batch_size))
        errors = torch.cat([span[:, -1, self.effects] - network(span[:, :-1]) for span in spans])
        return errors.cpu().double().numpy()


def _concave(energy: Tensor) -> Tensor:
    return _KNEE * torch.log1p((energy + _CORE**2).sqrt() / _KNEE)
