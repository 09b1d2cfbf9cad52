"""The VaDeSC network, and its evidence lower bound."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import glasswork as gw
from glasswork_vadesc.forecast import Forecast
from glasswork_vadesc.likelihood import Components, Mixed
from glasswork_vadesc.mixture import Gaussians, Weibulls
from glasswork_vadesc.summary import Summary

OUTPUTS = ("risk", "time", "survival", "clusters", "embedding")


@gw.saveable("vadesc.residual")
class Residual(nn.Module):
    """A given linear map, plus a network that starts at zero. `gain` scales its first layer."""

    def __init__(self, weight: Tensor, hidden: Sequence[int], gain: float = 1.0) -> None:
        super().__init__()
        self.linear = _layer(weight)
        layers, width = list[nn.Module](), weight.shape[1]
        for size in hidden:
            layers += [layer := nn.Linear(width, size), nn.SiLU()]
            layer.weight.data *= gain if len(layers) == 2 else 1
            width = size
        last = _layer(weight.new_zeros(len(weight), width))
        self.deep = nn.Sequential(*layers, last).to(weight.device)

    def forward(self, x: Tensor) -> Tensor:
        """Add the two."""
        total: Tensor = self.linear(x) + self.deep(x)
        return total


def _layer(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight = nn.Parameter(weight.clone().contiguous())
    layer.bias = nn.Parameter(weight.new_zeros(len(weight)))
    return layer


@attrs.frozen(eq=False)
class Rows:
    """Patients as the bound sees them.

    Attributes:
        summary: The output of `Network.summary`, (N, 1 + components).
        target: What the decoder reconstructs.
        log_time: The logarithm of the observed time, (N,).
        event: 1 if the event was seen, (N,).
    """

    summary: Tensor
    target: Tensor
    log_time: Tensor
    event: Tensor

    def __len__(self) -> int:
        return len(self.event)

    def __getitem__(self, rows: Tensor | slice) -> "Rows":
        return Rows(self.summary[rows], self.target[rows], self.log_time[rows], self.event[rows])


@gw.saveable("vadesc.network")
class Network(nn.Module):
    """Maps inputs to a dict of `OUTPUTS`. It never takes the outcome.

    Attributes:
        features: From the inputs to feature vectors.
        summary: From those to a Cox score and principal components. Training leaves it fixed.
        encoder: From the components to a correction of the score, and to q(z | x).
        gaussians: p(c) p(z | c).
        weibulls: p(t | z, c), which takes the score beside z.
        decoder: From z to the parameters of `likelihood`.
        likelihood: p(x | z).
        restore: From feature vectors back to inputs, as far as there is a way.
        log_times: Quantiles of the training events' times, over which risk is averaged.
        horizon: The time of the output `survival`.
        earliest: What a time of 0 is taken to be.
    """

    features: nn.Module
    summary: Summary
    encoder: Residual
    gaussians: Gaussians
    weibulls: Weibulls
    decoder: Residual
    likelihood: Mixed | Components
    restore: nn.Module
    log_times: Tensor

    def __init__(
        self, log_times: Tensor, horizon: float, earliest: float, **parts: nn.Module
    ) -> None:
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)
        self.register_buffer("log_times", log_times)
        self.horizon, self.earliest = horizon, earliest

    def encode(self, summary: Tensor, jitter: float = 0.0) -> tuple[Tensor, Tensor]:
        """Give the score with the mean of z, (N, 1 + J), and the log variance of z, (N, J)."""
        score, components = summary[:, :1], summary[:, 1:]
        if jitter:
            components = components.add(torch.randn_like(components), alpha=jitter)
        encoded = self.encoder(components)
        size = encoded.shape[1] // 2
        correction, mean, log_variance = encoded.split_with_sizes([1, size, size], 1)
        return torch.cat([score + correction, mean], 1), log_variance.clamp(-12, 4)

    def code(self, x: Any) -> Tensor:
        """Map inputs to the score with the embedding, (N, 1 + J)."""
        return self.encode(self.summary(self.features(x).to(self.log_times.dtype)))[0]

    def decode(self, z: Tensor, *, draw: bool = False) -> Tensor:
        """Map embeddings to inputs."""
        restored: Tensor = self.restore(self.likelihood.expected(self.decoder(z), draw=draw))
        return restored

    def forecast(self, code: Tensor) -> Forecast:
        """Give p(t | z) for the result of `code`."""
        return Forecast(self.gaussians(code[:, 1:]).log_softmax(1), code, self.weibulls)

    def bound(
        self, rows: Rows, noise: Tensor, *, timed: bool = True, jitter: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Give the evidence lower bound (Eq. 4.16) up to a constant, and log p(t | the mean of z).

        As q(c | z, t) is the exact posterior, every term in c is in one log-sum-exp. Unless
        `timed`, the survival terms are 0, which gives the bound of VaDE (Eq. 4.7).
        """
        code, log_variance = self.encode(rows.summary, jitter)
        log_deviation = log_variance / 2
        drawn = code + F.pad(noise * log_deviation.exp(), (1, 0))
        bound = self.likelihood(self.decoder(drawn[:, 1:]), rows.target) + log_deviation.sum(1)
        if not timed:
            return bound + self.gaussians(drawn[:, 1:]).logsumexp(1), torch.zeros_like(bound)
        both = torch.stack([drawn, code])  # One pass serves the draw and the mean.
        prior = self.gaussians(both[..., 1:])
        survival = self.weibulls.log_likelihood(both, rows.log_time, rows.event)
        at_draw, at_mean = (prior + survival).logsumexp(2)
        return bound + at_draw, at_mean - prior[1].logsumexp(1)

    def forward(
        self, x: Any, *, outputs: Sequence[str] = OUTPUTS, horizon: float | None = None
    ) -> dict[str, Tensor]:
        """Compute the named outputs, with `survival` at `horizon` if one is given."""
        code = self.code(x)
        forecast = self.forecast(code)
        when = code.new_full((1,), math.log(horizon or self.horizon))
        recipes: dict[str, Callable[[], Tensor]] = {
            "risk": lambda: forecast.log_odds(self.log_times),
            "time": lambda: forecast.log_median().clamp_max(80).exp(),
            "survival": lambda: forecast.survival(when)[:, 0],
            "clusters": forecast.log_weights.exp,
            "embedding": lambda: code[:, 1:],
        }
        return {name: recipes[name]() for name in outputs}
