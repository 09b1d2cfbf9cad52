"""The stages of training. Each keeps the epoch that does best on the held-out rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from glasswork import kit
from glasswork_vadesc import outcomes
from glasswork_vadesc.forecast import Forecast
from glasswork_vadesc.likelihood import Components
from glasswork_vadesc.mixture import Weibulls
from glasswork_vadesc.network import Network, Rows

_EPOCH_ROWS = 50_000  # A larger cohort is validated after so many rows.
_PENALTIES = {"slope": 30.0, "own_slopes": 100.0, "own_log_shapes": 10.0}  # Gaussian priors.
_JITTER, _JITTERED_ROWS = 0.25, 4000  # On the components. It fades in cohorts larger than this.
_CLIP = 5.0


def standard_error(values: Tensor) -> Tensor:
    """Give the standard error of a mean."""
    return values.std(correction=0) / math.sqrt(len(values))


@attrs.frozen(eq=False)
class Trainer:
    """The rows and settings that all stages share. `reference` is the Cox score's own model."""

    train: Rows
    held: Rows
    reference: Weibulls
    batch_size: int
    epochs: int
    patience: int
    learning_rate: float
    survival_weight: float

    def epochs_for(self, steps: int, most: int) -> int:
        """Give the epochs that take about so many steps, up to `most` and to the setting."""
        each = math.ceil(min(len(self.train), _EPOCH_ROWS) / self.batch_size)
        return min(math.ceil(steps / each), most, self.epochs)

    def _run(
        self,
        module: nn.Module,
        groups: Iterable[tuple[Iterable[nn.Parameter], float]],
        loss: Callable[[Tensor], Tensor],
        validate: Callable[[], Tensor],
        epochs: int,
        patience: int,
        *,
        batch_size: int | None = None,
        anneal: bool = False,
    ) -> kit.History:
        """Train groups of parameters, each at a multiple of the learning rate, and no others."""
        rates = defaultdict[float, list[nn.Parameter]](list)
        for group, factor in groups:
            rates[factor * self.learning_rate] += [p for p in group if p.requires_grad]
        chosen = {p for group in rates.values() for p in group}
        others = [p for p in module.parameters() if p.requires_grad and p not in chosen]
        size = batch_size or self.batch_size
        shuffled = kit.minibatches(len(self.train), size, self.train.event.device)
        for parameter in others:
            parameter.requires_grad_(False)
        history = kit.train(
            module,
            loss,
            lambda: list(shuffled())[: math.ceil(_EPOCH_ROWS / size)],
            epochs=epochs,
            seed=int(torch.randint(2**31, (), device="cpu")),
            validate=validate,
            average=lambda step: 4 / (step + 3),
            patience=patience,
            groups=[{"params": group, "lr": rate} for rate, group in rates.items()],
            schedule=(lambda epoch: (1 + math.cos(math.pi * epoch / epochs)) / 2)
            if anneal
            else None,
            clip=_CLIP,
            label="vadesc",
        )
        for parameter in others:
            parameter.requires_grad_(True)
        return history

    def _noise(self, network: Network, count: int) -> Tensor:
        means = network.gaussians.means
        return torch.randn(count, means.shape[1], device=means.device)

    def _penalty(self, network: Network) -> Tensor:
        weibulls = network.weibulls
        shrunk = (weibulls.slope[1:], weibulls.own_slopes, weibulls.own_log_shapes)
        roots = (math.sqrt(weight / len(self.train)) for weight in _PENALTIES.values())
        scaled = torch.cat([root * p.flatten() for root, p in zip(roots, shrunk, strict=True)])
        return scaled @ scaled

    def _judge(self, network: Network) -> Callable[[Tensor], Tensor]:
        """Make the held-out loss of a `code`: the log loss of survival at several horizons.

        Unlike the likelihood, it is not swayed by the fine shape of the hazard or by one outlier.
        The standard error of its difference from the `reference` is added, so that a gain within
        the noise of a few rows is not taken.
        """
        horizons = network.log_times[1::3]
        time, event = outcomes.checked(self.held.log_time.double().exp(), self.held.event)
        weights = outcomes.horizon_weights(time, event, horizons.double().exp().cpu().numpy())
        died, alive = (horizons.new_tensor(weight) for weight in weights)

        def losses(survival: Tensor) -> Tensor:
            return -(alive * (survival + 1e-4).log() + died * (1.0001 - survival).log()).mean(1)

        score = self.held.summary[:, :1]
        start = Forecast(torch.zeros_like(score), score, self.reference)
        reference = losses(start.survival(horizons)).detach()

        def judge(code: Tensor) -> Tensor:
            own = losses(network.forecast(code).survival(horizons))
            return own.mean() + standard_error(own - reference)

        return judge

    def _untimed(self, network: Network) -> tuple[Callable[[Tensor], Tensor], Callable[[], Tensor]]:
        """Give the loss and the held-out loss of the bound without its survival term."""
        noise = self._noise(network, len(self.held))

        def loss(rows: Tensor) -> Tensor:
            drawn = self._noise(network, len(rows))
            return -network.bound(self.train[rows], drawn, timed=False)[0].mean()

        return loss, lambda: -network.bound(self.held, noise, timed=False)[0].mean()

    def autoencoder(self, network: Network) -> None:
        """Turn the linear encoder from the principal axes to those that decode best."""
        parts = (network.encoder.linear, network.decoder, network.likelihood)
        groups = [(part.parameters(), 1.0) for part in parts]
        most = 40 if isinstance(network.likelihood, Components) else 8
        self._run(network, groups, *self._untimed(network), self.epochs_for(1000, most), 3)

    def decoder(self, network: Network) -> None:
        """Fit the decoder to the final embeddings."""
        groups = [(network.decoder.parameters(), 1.0), (network.likelihood.parameters(), 5.0)]
        self._run(
            network, groups, *self._untimed(network), self.epochs_for(150, 40), 3, anneal=True
        )

    def unsupervised(self, network: Network) -> kit.History:
        """Maximise the bound of VaDE."""
        parts = (network.encoder, network.gaussians, network.decoder, network.likelihood)
        groups = [(part.parameters(), 1.0) for part in parts]
        return self._run(
            network, groups, *self._untimed(network), self.epochs, self.patience, anneal=True
        )

    def survival(self, network: Network) -> None:
        """Fit the Weibull models to fixed embeddings and clusters."""
        with torch.no_grad():
            code, held = (network.encode(rows.summary)[0] for rows in (self.train, self.held))
            whole = network.forecast(code)
        train, score = self.train, self._judge(network)

        def loss(rows: Tensor) -> Tensor:
            part = attrs.evolve(whole, log_weights=whole.log_weights[rows], code=code[rows])
            return (
                self._penalty(network)
                - part.log_likelihood(train.log_time[rows], train.event[rows]).mean()
            )

        groups = [(network.weibulls.parameters(), 6.0)]
        self._run(network.weibulls, groups, loss, lambda: score(held), self.epochs_for(600, 30), 3)

    def _objective(self, network: Network, rows: Rows, jitter: float = 0.0) -> Tensor:
        """Give minus the bound, with the likelihood of the time at the mean of z weighted in."""
        bound, predictive = network.bound(rows, self._noise(network, len(rows)), jitter=jitter)
        weight = self.survival_weight
        total = bound.add(predictive, alpha=weight - 1).mean()
        return self._penalty(network).sub(total, alpha=1 / weight)

    def _groups(
        self, network: Network, factor: float
    ) -> list[tuple[Iterable[nn.Parameter], float]]:
        rates = {
            network.encoder.linear: 0.2,
            network.encoder.deep: 1.0,
            network.decoder: 1.0,
            network.gaussians: 1.0,
            network.likelihood: 3.0,
            network.weibulls: 3.0,
        }
        return [(part.parameters(), factor * rate) for part, rate in rates.items()]

    def joint(self, network: Network, epochs: int, *, anneal: bool) -> kit.History:
        """Train everything after the features."""
        score, jitter = self._judge(network), _JITTER * min(1, _JITTERED_ROWS / len(self.train))

        def loss(rows: Tensor) -> Tensor:
            return self._objective(network, self.train[rows], jitter)

        def validate() -> Tensor:
            return score(network.encode(self.held.summary)[0])

        groups = self._groups(network, 1.0)
        return self._run(network, groups, loss, validate, epochs, self.patience, anneal=anneal)

    def end_to_end(
        self, network: Network, fetchers: Iterable[Callable[[Tensor], Any]], batch_size: int
    ) -> kit.History:
        """Train the features too. The decoder goes on reconstructing those from before."""
        score, (fetch, fetch_held) = self._judge(network), fetchers

        def loss(rows: Tensor) -> Tensor:
            summary = network.summary(network.features(fetch(rows)))
            return self._objective(network, attrs.evolve(self.train[rows], summary=summary))

        def validate() -> Tensor:
            parts = torch.arange(len(self.held), device="cpu").split(batch_size)
            return score(torch.cat([network.code(fetch_held(rows)) for rows in parts]))

        groups = [*self._groups(network, 0.1), (network.features.parameters(), 0.02)]
        patience = math.ceil(self.patience / 2)
        return self._run(
            network, groups, loss, validate, self.epochs, patience, batch_size=batch_size
        )
