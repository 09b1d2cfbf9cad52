"""The weights that fine-tuning moves, and the steps that move them."""

from collections.abc import Callable

import torch
from torch import Tensor

from glasswork import kit

_FIRST_TRIAL, _TRIALS = 1e-4, 8
_OUTLIER = 10


def _damping(gradient: Tensor) -> Tensor:
    """Give a factor for each weight, below 1 where its input is far larger than its neighbours'.

    An unscaled column, such as an income, would otherwise take up every step.
    """
    if gradient.ndim != 2:
        return torch.ones_like(gradient, dtype=torch.float32)
    sizes: Tensor = gradient.float().norm(dim=0)
    typical = sizes.where(sizes > 0, torch.nan).nanmedian()
    return (typical * _OUTLIER / sizes).nan_to_num(1).clamp(max=1).expand_as(gradient)


class Weights:
    """Gradient steps on one vector in at least single precision, copied into the parameters.

    The gradient's running mean is divided by its running size. That size is one number for all
    weights, which keeps the change small in directions that few rows speak for. With `adam` it is
    each weight's own, which reaches weights whose gradients are small.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self._first = self._kept = self._joined([p.detach() for p in parameters])
        self.restart(adam=False, rescale=False)

    @staticmethod
    def _joined(tensors: list[Tensor]) -> Tensor:
        return kit.wide(torch.cat([tensor.reshape(-1) for tensor in tensors]))

    @torch.no_grad()
    def _write(self, values: Tensor) -> None:
        parts = values.split([parameter.numel() for parameter in self.parameters])
        for parameter, part in zip(self.parameters, parts, strict=True):
            parameter.copy_(part.view(parameter.shape))

    def restart(self, *, adam: bool, rescale: bool) -> None:
        """Go back to the original weights. For `rescale`, see `_damping`."""
        self._scale: Tensor | None = None if rescale else self._first.new_ones(())
        self._adam, self._decays, self._steps = adam, (0.9, 0.999) if adam else (0.8, 0.99), 0
        self._values, self._mean = self._first.clone(), torch.zeros_like(self._first)
        self._square = self._first.new_zeros(self._first.shape if adam else ())
        self._write(self._values)

    def direction(self) -> Tensor:
        """Take in the parameters' gradients, and give a step whose entries are about 1 in size."""
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        if self._scale is None:
            self._scale = self._joined([_damping(gradient) for gradient in gradients])
        gradient, (short, long) = self._joined(gradients).mul_(self._scale), self._decays
        for parameter in self.parameters:
            parameter.grad = None
        self._steps += 1
        self._mean.lerp_(gradient, 1 - short)
        square = gradient.square() if self._adam else gradient @ gradient / len(gradient)
        size = (self._square.lerp_(square, 1 - long) / (1 - long**self._steps)).sqrt_()
        return (self._mean * self._scale).div_(size.add_(1e-12).mul_(short**self._steps - 1))

    def rate_for(self, direction: Tensor, effect: Callable[[], float], guess: float) -> float:
        """Find by trial steps the learning rate at which `effect()` is about 1."""
        rate = guess or _FIRST_TRIAL
        for _ in range(_TRIALS):
            self._write(self._values + rate * direction)
            if 0.05 < (found := effect()) < 3:
                return rate / found
            rate *= 10 if found < 1 else 0.1
        return guess or _FIRST_TRIAL

    def step(self, direction: Tensor, rate: float) -> None:
        """Move the weights."""
        self._write(self._values.add_(direction, alpha=rate))

    def keep(self) -> None:
        """Remember the present weights as the best."""
        self._kept = self._values.clone()

    def restore(self) -> None:
        """Go back to the best weights."""
        self._write(self._kept)
