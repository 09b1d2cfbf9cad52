"""How a forecast responds to each input: its derivatives, in standard deviations."""

from collections.abc import Iterable, Iterator

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork_gvar.network import Forecaster, Gated
from glasswork_gvar.series import Array, Rows, Series, thinned, windows

_MOST_WINDOWS = 1000
_NUDGE = 0.25  # In standard deviations. Wide, as a model without gradients may be a step function.


@attrs.frozen(eq=False)
class Slopes:
    """The derivatives of a forecaster, summarised over time. Each is (lag - 1, cause, effect).

    Attributes:
        size: The mean absolute derivative.
        mean: The mean derivative.
    """

    size: Array
    mean: Array


def sample(series: Series, lags: int) -> Rows:
    """Choose the rows at which derivatives are taken."""
    return thinned(series.targets(lags), _MOST_WINDOWS)


def of_model(model: gw.Model, series: Series, lags: int) -> Slopes:
    """Differentiate any model that maps windows in the user's units to the next step."""
    module, rows = model.module, sample(series, lags)
    if isinstance(module, Forecaster) and model.transform is None:
        raw = torch.as_tensor(windows(series.values, rows, lags), device=module.mean.device)
        if isinstance(module.network, Gated):
            found = _of_gated(module.network, module.standardise(raw))
            own = module.scale.cpu().double().numpy()
            # From the units of training to those of this series.
            ratio = np.divide(series.scale, own, out=np.zeros_like(own), where=own > 0)
            factor = ratio[:, None] * (own / series.scale)
            return _summary(series, found.size * factor, found.mean * factor)
    x = model.prepare(windows(series.values, rows, lags))
    count = len(series.names)
    totals = x.new_zeros(2, lags, count, count, dtype=torch.float64)
    differentiable = _differentiable(model, x[:2])
    nudge = _NUDGE * torch.as_tensor(series.scale, device=x.device).to(x)

    def add(part: slice) -> Tensor:
        if differentiable:
            return _by_gradients(model, x[part])
        return _by_differences(model, x[part], nudge)

    for total in model.in_batches(add, len(x), x):
        totals += total
    size, mean = totals.flip(1).cpu().numpy() / len(x) * (series.scale[:, None] / series.scale)
    return _summary(series, size, mean)


def of_network(network: Gated, series: Series, lags: int) -> Slopes:
    """Differentiate our own network, while it is being fitted to `series`."""
    z = windows(series.standard, sample(series, lags), lags)
    found = _of_gated(network, torch.as_tensor(z, device=network.unit.device).to(network.unit))
    return _summary(series, found.size, found.mean)


@torch.no_grad()
def _of_gated(network: Gated, z: Tensor) -> Slopes:
    totals = _totals(network.slopes(z, effect) for effect in range(z.shape[2]))
    return Slopes(*totals.flip(1).cpu().double().numpy() / len(z))


def _totals(slopes: Iterable[Tensor]) -> Tensor:
    """Sum the sizes and the values over the first axis, and stack the results along the last."""
    return torch.stack([torch.stack([part.abs().sum(0), part.sum(0)]) for part in slopes], -1)


def _summary(series: Series, size: Array, mean: Array) -> Slopes:
    if not np.isfinite(size).all():
        raise gw.ModelError("The forecasts or their derivatives are not finite on this series.")
    varies = np.outer(~series.constant, ~series.constant)
    return Slopes(size * varies, mean * varies)


def forecast(model: gw.Model, x: Tensor) -> Tensor:
    """Run one pass, and insist on the next step of every variable."""
    output = model.forward(x)
    if output[0].numel() != x.shape[2] or not output.is_floating_point():
        raise gw.ModelError(
            f"A forecaster maps windows {tuple(x.shape)} to the next step {(len(x), x.shape[2])}, "
            f"but this model returned {tuple(output.shape)}. Pick that step with "
            "gw.wrap(model, outputs=lambda returned: returned[:, -1])."
        )
    return output.reshape(len(x), -1)


@torch.no_grad()
def explained(model: gw.Model, series: Series, lags: int) -> Array:
    """Give the share of each variable's variance that the model forecasts."""
    rows = sample(series, lags)
    x = torch.as_tensor(windows(series.values, rows, lags), device=model.device)
    x = x if isinstance(model.module, Forecaster) else model.prepare(x)
    parts = list(model.in_batches(lambda part: forecast(model, x[part]), len(x), x))
    errors = (torch.cat(parts).cpu().double().numpy() - series.values[rows]) / series.scale
    spread = np.maximum(series.standard[rows].var(0), 1e-12)
    return np.where(series.constant, 1, 1 - (errors**2).mean(0) / spread)


def _differentiable(model: gw.Model, x: Tensor) -> bool:
    with torch.no_grad():
        forecast(model, x)
    x = x.detach().requires_grad_()
    try:
        return torch.autograd.grad(forecast(model, x).sum(), x, allow_unused=True)[0] is not None
    except RuntimeError:  # It left torch, as a wrapped NumPy or scikit-learn model does.
        return False


def _by_gradients(model: gw.Model, x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    sums = forecast(model, x).sum(0)
    return _totals(torch.autograd.grad(one, x, retain_graph=True)[0].double() for one in sums)


@torch.no_grad()
def _by_differences(model: gw.Model, x: Tensor, nudge: Tensor) -> Tensor:
    def slopes() -> Iterator[Tensor]:
        for lag, cause in np.ndindex(*x.shape[1:]):
            step = torch.zeros_like(x[0])
            step[lag, cause] = nudge[cause]
            change = forecast(model, x + step) - forecast(model, x - step)
            yield change.double() / (2 * nudge[cause])

    return torch.unflatten(_totals(slopes()).mT, 1, x.shape[1:])
