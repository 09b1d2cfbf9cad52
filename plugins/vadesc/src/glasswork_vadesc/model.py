"""The fitted model."""

import math
import numbers
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork_vadesc import metrics, outcomes
from glasswork_vadesc.network import Network

_CELLS = 2**22  # Of rows times clusters times horizons, computed at once.
_MOST_SAMPLES = 1_000_000


def outputs_of(clusters: int) -> dict[str, gw.Output]:
    """Describe the network's outputs."""
    names = tuple(f"cluster {number}" for number in range(clusters))
    return {
        **{name: gw.Output(name, "values") for name in ("risk", "time", "survival")},
        "clusters": gw.Output("clusters", "probabilities", False, names if clusters > 1 else None),
        "embedding": gw.Output("embedding", "embedding"),
    }


@gw.saveable("vadesc.query")
@attrs.frozen
class Query:
    """Runs the network for one output alone."""

    output: str
    horizon: float | None = None

    def __call__(self, module: nn.Module, x: Any) -> Any:
        """Give the network's dict, with that one entry."""
        return module(x, outputs=(self.output,), horizon=self.horizon)


def _code(module: Any, x: Any) -> Any:
    return module.code(x)


@gw.saveable("vadesc.model")
@attrs.frozen(eq=False, repr=False, slots=False, kw_only=True)
class SurvivalModel(gw.Model):
    """Subgroups and survival predictions. Times are in the units of the training times.

    The outputs are `risk` (the default; higher is worse), `time` (the median), `survival` (at the
    `horizon`), `clusters` (probabilities) and `embedding`. None of them sees the outcome.
    """

    @property
    def _network(self) -> Network:
        assert isinstance(self.module, Network)
        return self.module

    @property
    def horizon(self) -> float:
        """The time of the output `survival`."""
        return self._network.horizon

    def output(self, name: str) -> gw.Model:
        """Return one output as a Model, which computes no other."""
        return super().output(name).replace(call=self.call or Query(name))

    def survival_at(self, horizon: float) -> gw.Model:
        """Return the chance of no event by `horizon` as a Model, for any explainer."""
        if not isinstance(horizon, numbers.Real) or not 0 < float(horizon) < math.inf:
            raise gw.SettingsError(f"horizon must be one time above 0, but is {horizon!r}.")
        return self.output("survival").replace(call=Query("survival", float(horizon)))

    def _codes(self, data: Any) -> Iterator[tuple[gw.Data, Tensor]]:
        outputs = {"code": gw.Output(kind="embedding")}
        view = self.recast(gw.Model, call=_code, outputs=outputs).isolated()
        for batch in view.batches(data):
            yield batch, view.predict(batch.x)

    def _observed_rows(self, data: Any) -> tuple[Tensor, Tensor, Tensor]:
        earliest = self._network.earliest
        parts = [(code, *outcomes.tensors(b, earliest, code)) for b, code in self._codes(data)]
        code, log_time, event = (torch.cat(part) for part in zip(*parts, strict=True))
        return code, log_time, event

    @torch.no_grad()
    def survival(self, x: Any, times: Any) -> Tensor:
        """Give the chance of no event by each of the `times`, (N, T), or by one time, (N,)."""
        when = outcomes.numbers(times, "times")
        if when.ndim > 1 or not when.size or not (when >= 0).all():
            raise gw.DataError("times must be one time or a list, none negative or missing.")
        logs = torch.tensor(when.reshape(-1), device="cpu").log().to(self.device, self.dtype)
        curves = torch.cat([_curves(self._network, code, logs) for _, code in self._codes(x)])
        return curves if when.ndim else curves[:, 0]

    @torch.no_grad()
    def posterior(self, data: gw.Data) -> Tensor:
        """Give cluster probabilities that use the observed times too (Eq. 4.15), (N, clusters).

        They see the outcome, so they must not feed a survival prediction or a log-rank test.
        """
        code, log_time, event = self._observed_rows(data)
        return self._network.forecast(code).log_joint(log_time, event).softmax(1)

    def evaluate(self, data: gw.Data) -> dict[str, float]:
        """Score the predictions for rows with outcomes. What they cannot show is NaN."""
        return evaluate(self._network, *self._observed_rows(data))

    @torch.no_grad()
    def decode(self, embeddings: Any) -> Any:
        """Turn embeddings, (N, latent), into a data frame, images, or a backbone's features."""
        means = self._network.gaussians.means
        z = means.new_tensor(outcomes.numbers(embeddings, "embeddings"))
        if z.shape[1:] != means.shape[1:]:
            raise gw.DataError(f"embeddings must be (N, {means.shape[1]}), not {tuple(z.shape)}.")
        return self._decoded(z, draw=False)

    @torch.no_grad()
    def sample(self, cluster: int, samples: int = 1, *, seed: int = 0) -> Any:
        """Draw made-up patients from a cluster, in the form that `decode` gives."""
        gaussians = self._network.gaussians
        count, size = gaussians.means.shape
        if not isinstance(cluster, numbers.Integral) or not 0 <= cluster < count:
            raise gw.SettingsError(f"cluster must be from 0 to {count - 1}, but is {cluster!r}.")
        if not isinstance(samples, numbers.Integral) or not 1 <= samples <= _MOST_SAMPLES:
            raise gw.SettingsError(f"samples must be from 1 to {_MOST_SAMPLES}, not {samples!r}.")
        with kit.seeded(seed):
            noise = torch.randn(samples, size, device="cpu").to(gaussians.means)
            return self._decoded(gaussians.draw(cluster, noise), draw=True)

    def _decoded(self, z: Tensor, *, draw: bool) -> Any:
        network = self.isolated()._network
        rows = torch.cat([network.decode(part, draw=draw) for part in z.split(256)])
        if self.columns is None or isinstance(network.restore, nn.Identity):
            return rows
        return self.columns.decode(rows)


def _curves(network: Network, code: Tensor, log_times: Tensor) -> Tensor:
    size = max(1, _CELLS // (len(log_times) * len(network.gaussians.means)))
    return torch.cat([network.forecast(part).survival(log_times) for part in code.split(size)])


@torch.no_grad()
def evaluate(network: Network, code: Tensor, log_time: Tensor, event: Tensor) -> dict[str, float]:
    """Give the metrics of the predictions from a `Network.code`."""
    forecasts = [network.forecast(part) for part in code.split(4096)]
    risk = torch.cat([forecast.log_odds(network.log_times) for forecast in forecasts])
    median = torch.cat([forecast.log_median() for forecast in forecasts]).double().exp()
    own = network.forecast(code).survival(log_time[:, None])
    time, seen = outcomes.checked(log_time.double().exp(), event)
    brier = calibration = math.nan
    if (end := np.quantile(time, 0.9)) > time.min():
        grid = np.linspace(time.min(), end, 50, endpoint=False)
        curves = _curves(network, code, code.new_tensor(np.log(grid)))
        brier = metrics.integrated_brier(curves, grid, time, seen)
    if network.horizon <= time.max():
        then = _curves(network, code, code.new_tensor([math.log(network.horizon)]))
        calibration = metrics.calibration_error(then, network.horizon, time, seen)
    errors = metrics.relative_absolute_error(median, time, seen)
    return {
        "concordance": metrics.concordance(risk, time, seen),
        "integrated_brier": brier,
        "calibration_error": calibration,
        "d_calibration": metrics.d_calibration(own, seen),
        "relative_error_events": errors[0],
        "relative_error_censored": errors[1],
    }
