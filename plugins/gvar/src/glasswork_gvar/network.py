"""Networks that give generalised coefficients, and the forecaster around them (Eq. 3.6).

They take standardised windows `z`, (N, lags, variables), oldest step first. Coefficients are
(N, lags, cause, effect), with the lags in the window's order.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import glasswork as gw


class Terms(NamedTuple):
    """What the loss needs of a network.

    Attributes:
        forecast: (effect, N).
        energy: (effect, lags, cause), the squared size of each coefficient.
        roughness: (effect,), the mean squared change of the coefficients from the first windows to
            those `following` them, if any were given.
    """

    forecast: Tensor
    energy: Tensor
    roughness: Tensor | None


@gw.saveable("gvar.gated")
class Gated(nn.Module):
    """A tanh layer for each effect: Φ[:, effect](z) = linear + tanh(gates z + shift) values.

    The forecast Φ(z) z is then linear z + tanh(gates z + shift) · (values z), two matrix products
    that never form Φ. An input's weights in all three roles are penalised together, so it cannot
    act unseen through another input's coefficient.

    Attributes:
        weight: (1 + 2 hidden, effect, lags x cause): linear, gates and values.
        shift: (1 + hidden, effect, 1): the intercept and the gates' biases.
        anchor: (effect, lags x cause), fixed coefficients to which the others are added.
        unit: (effect, 1), the scale of what is added, so that steps suit slow series too.
    """

    anchor: Tensor
    unit: Tensor

    def __init__(self, anchor: Tensor, unit: Tensor, hidden: int) -> None:
        super().__init__()
        effects, inputs = anchor.shape
        spread = torch.tensor([0] + [0.3] * hidden + [0.1] * hidden, device="cpu") / inputs**0.5
        weight = torch.randn(1 + 2 * hidden, effects, inputs, device="cpu") * spread[:, None, None]
        shift = 0.5 * torch.randn(1 + hidden, effects, 1, device="cpu")
        shift[0] = 0
        self.weight, self.shift = nn.Parameter(weight), nn.Parameter(shift)
        self.register_buffer("anchor", anchor)
        self.register_buffer("unit", unit)

    def repeat(self, copies: int) -> None:
        """Forecast each effect several times over. They share no weight, so each trains apart."""
        self.weight = nn.Parameter(self.weight.detach().repeat(1, copies, 1))
        self.shift = nn.Parameter(self.shift.detach().repeat(1, copies, 1))
        self.anchor, self.unit = self.anchor.repeat(copies, 1), self.unit.repeat(copies, 1)

    def _roles(self, stacked: Tensor) -> tuple[Tensor, ...]:
        hidden = len(self.shift) - 1
        return tuple(stacked.split_with_sizes([1, hidden, hidden]))

    def forward(self, z: Tensor) -> Tensor:
        """Forecast the next step, (N, effect)."""
        inputs, (linear, gates, values) = z.flatten(1).T, self._roles(self.weight)
        opened = _product(gates, inputs, self.shift[1:]).tanh()
        added = _forecast(linear, self.shift[:1], opened, values, inputs)
        return torch.addmm(self.unit * added, self.anchor, inputs).T

    def terms(self, z: Tensor, following: Tensor | None) -> Terms:
        """Give the terms in units of `unit`."""
        # Parameters are split and never indexed, which would cost three passes in the gradient.
        inputs = z.flatten(1).T
        (linear, rest), (intercept, shift) = (
            p.split_with_sizes([1, len(p) - 1]) for p in (self.weight, self.shift)
        )
        linear, (gates, values) = linear.addcdiv(self.anchor, self.unit), rest.split(len(shift))
        opened, roughness = _tanh(_product(gates, inputs, shift)), None
        if following is not None:
            after = _tanh(_product(gates, following.flatten(1).T, shift))
            change = (after - opened[..., : len(following)]).transpose(0, 1)
            spread = values.transpose(0, 1)
            roughness = ((change @ change.mT) * (spread @ spread.mT)).sum((1, 2)) / len(following)
        energy = (rest * rest).sum(0).addcmul(linear, linear).view(-1, *z.shape[1:])
        return Terms(_forecast(linear, intercept, opened, values, inputs), energy, roughness)

    @torch.no_grad()
    def blend(self, constant: Tensor, share: float, floor: float) -> None:
        """Drop the weights of inputs below `floor`, and average with `constant` coefficients."""
        self.weight.mul_(self.weight.square().sum(0) > floor**2)
        self.anchor.lerp_(constant, share)
        self.unit.mul_(1 - share)

    def coefficients(self, z: Tensor) -> Tensor:
        """Give the generalised coefficients."""
        linear, gates, values = self._roles(self.weight)
        opened = _product(gates, z.flatten(1).T, self.shift[1:]).tanh()
        added = linear + torch.einsum("hen,hed->ned", opened, values)
        return torch.unflatten((self.anchor + self.unit * added).mT, 1, z.shape[1:])

    def slopes(self, z: Tensor, effect: int) -> Tensor:
        """Differentiate one effect's forecast in closed form: (N, lags, cause)."""
        inputs = z.flatten(1)
        linear, gates, values = self._roles(self.weight[:, effect])
        opened = (inputs @ gates.T + self.shift[1:, effect, 0]).tanh()
        added = linear + opened @ values + ((1 - opened**2) * (inputs @ values.T)) @ gates
        return (self.anchor[effect] + self.unit[effect] * added).view_as(z)


def _product(weight: Tensor, inputs: Tensor, shift: Tensor | None = None) -> Tensor:
    flat = weight.flatten(0, 1)
    product = flat @ inputs if shift is None else torch.addmm(shift.flatten(0, 1), flat, inputs)
    return torch.unflatten(product, 0, weight.shape[:2])


def _tanh(x: Tensor) -> Tensor:
    """On a CPU go through the sigmoid, whose kernel is many times faster than that of tanh."""
    return 2 * (2 * x).sigmoid() - 1 if x.is_cpu else x.tanh()


def _forecast(
    linear: Tensor, intercept: Tensor, opened: Tensor, values: Tensor, inputs: Tensor
) -> Tensor:
    gated = (opened * _product(values, inputs)).sum(0)
    return _product(linear, inputs, intercept).squeeze(0) + gated


@gw.saveable("gvar.supplied")
class Supplied(nn.Module):
    """A user's coefficient network, shared by the lags, with a learnt factor for each entry.

    Attributes:
        network: Gives variables² numbers for each step.
        whole: Whether it takes whole windows, or else single steps.
        factor: (lags, cause, effect).
        intercept: (effect,).
    """

    def __init__(self, network: nn.Module, example: Tensor) -> None:
        super().__init__()
        _, lags, count = example.shape
        self.network = network.eval()
        self.factor = nn.Parameter(example.new_ones(lags, count, count) / lags)
        self.intercept = nn.Parameter(example.new_zeros(count))
        problems = []
        for self.whole in (True, False):
            try:
                self.coefficients(example)
            except Exception as error:
                problems.append(f"{type(error).__name__}: {error}")
            else:
                return
        raise gw.ModelError(
            f"network must map steps (N, {count}) to (N, {count * count}), or windows "
            f"(N, {lags}, {count}) to (N, {lags}, {count * count}). On steps: {problems[1]} "
            f"On windows: {problems[0]}"
        )

    def coefficients(self, z: Tensor) -> Tensor:
        """Give the generalised coefficients."""
        returned: Tensor = self.network(z if self.whole else z.flatten(0, 1))
        return self.factor * returned.reshape(len(z), *self.factor.shape)

    def forward(self, z: Tensor) -> Tensor:
        """Forecast the next step, (N, effect)."""
        return self.terms(z, None).forecast.T

    def terms(self, z: Tensor, following: Tensor | None) -> Terms:
        """Give the terms, with the mean square of the coefficients as their size."""
        coefficients, roughness = self.coefficients(z), None
        forecast = (coefficients * z[..., None]).sum((1, 2)) + self.intercept
        if following is not None:
            change = self.coefficients(following) - self.coefficients(z[: len(following)])
            roughness = change.square().sum((0, 1, 2)) / len(following)
        return Terms(forecast.T, coefficients.square().mean(0).permute(2, 0, 1), roughness)


@gw.saveable("gvar.forecaster")
class Forecaster(nn.Module):
    """Maps windows (N, lags or more, variables) to the next step, all in the user's units.

    Attributes:
        network: Works on standardised windows.
        lags: How many of a window's last steps are used.
        mean: Each variable's mean in training.
        scale: Each variable's deviation in training, or 0 if it was constant.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, network: Gated | Supplied, lags: int, mean: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.network, self.lags = network, lags
        self.register_buffer("mean", mean)
        self.register_buffer("scale", scale)

    def standardise(self, window: Tensor) -> Tensor:
        """Cut windows to the lags, and put them in the network's units."""
        if window.ndim != 3 or window.shape[1] < self.lags or window.shape[2] != len(self.mean):
            raise gw.DataError(
                f"The model takes windows of shape (N, {self.lags}, {len(self.mean)}), not "
                f"{tuple(window.shape)}. For a whole series, use model.forecast(series)."
            )
        inverse = self.scale.reciprocal().where(self.scale > 0, 0)
        return ((window[:, -self.lags :] - self.mean) * inverse).to(next(self.parameters()).dtype)

    def forward(self, window: Tensor) -> Tensor:
        """Forecast the next step, (N, variables)."""
        forecast: Tensor = self.network(self.standardise(window))
        return (self.mean + self.scale * forecast).to(window.dtype)
