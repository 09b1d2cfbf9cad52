"""Each patient's predicted distribution of the time to the event: a mixture over the clusters."""

import math

import attrs
import torch
from torch import Tensor

from glasswork_vadesc.mixture import LINEAR_FROM, Weibulls

_BISECTIONS = 24


@attrs.frozen(eq=False)
class Forecast:
    """p(t | z), the sum over c of p(c | z) p(t | z, c). Log times are (T,), or (N, T) for each row.

    Attributes:
        log_weights: log p(c | z), (N, K).
        code: The Cox score with the embedding, (N, 1 + J).
        weibulls: p(t | z, c).
    """

    log_weights: Tensor
    code: Tensor
    weibulls: Weibulls

    def log_joint(self, log_time: Tensor, event: Tensor) -> Tensor:
        """Give log p(c, t | z) at each row's own outcome, (N, K)."""
        return self.log_weights + self.weibulls.log_likelihood(self.code, log_time, event)

    def log_likelihood(self, log_time: Tensor, event: Tensor) -> Tensor:
        """Give log p(t | z) at each row's own outcome, (N,)."""
        return self.log_joint(log_time, event).logsumexp(1)

    def _log_hazards(self, readings: Tensor, log_scales: Tensor, shapes: Tensor) -> Tensor:
        """Give each cluster's log cumulative hazard, (K, N, T)."""
        return shapes[:, None, None] * (readings - log_scales.T[..., None])

    def _at(self, log_times: Tensor) -> Tensor:
        weibulls = self.weibulls
        return self._log_hazards(
            weibulls.clock(log_times)[0], weibulls(self.code), weibulls.shapes()
        )

    def _alive(self, log_hazards: Tensor) -> Tensor:
        # Capped where survival is below 1e-23, as smaller numbers are slow to compute with.
        alive = (-log_hazards.clamp(-60, 4).exp()).exp()
        return (self.log_weights.T[..., None].exp() * alive).sum(0)

    def survival(self, log_times: Tensor) -> Tensor:
        """Give the chance of no event by each time, (N, T)."""
        return self._alive(self._at(log_times)).clamp_max(1)

    def log_odds(self, log_times: Tensor) -> Tensor:
        """Give the log odds of an event before one of the times, picked at random, (N,)."""
        hazards = self._at(log_times)
        inside = hazards.clamp(-15, LINEAR_FROM)
        # Linear tails keep the extreme rows finite and in order.
        failed = (-torch.expm1(-inside.exp())).log() + (hazards - inside).clamp_max(0)
        alive = -inside.exp() - (hazards - inside).clamp_min(0)
        weights = self.log_weights.T[..., None]
        return (weights + failed).logsumexp((0, 2)) - (weights + alive).logsumexp((0, 2))

    def log_median(self) -> Tensor:
        """Find where survival is a half, (N,), with the gradient of that root."""
        scales, shapes = self.weibulls(self.code), self.weibulls.shapes()
        with torch.no_grad():
            low, high = (scales + math.log(math.log(2)) / shapes).aminmax(dim=1, keepdim=True)
            for _ in range(_BISECTIONS):
                middle = (low + high) / 2
                early = self._alive(self._log_hazards(middle, scales, shapes)) > 0.5
                low, high = middle.where(early, low), high.where(early, middle)
        hazards = self._log_hazards(root := (low + high) / 2, scales, shapes)
        terms = self.log_weights.T[..., None] + hazards - hazards.clamp_max(30).exp()
        density = (terms.exp() * shapes[:, None, None]).sum(0).detach().clamp_min(1e-6)
        alive = self._alive(hazards)
        return self.weibulls.clock.inverse(root + (alive - alive.detach()) / density)[:, 0]
