"""Gradient descent that judges and keeps a moving average of the weights."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, nn

from glasswork import kit

B = TypeVar("B")

_LARGE_MODULE, _LEAST_GAIN, _PLATEAU = 100_000, 1.5e-3, 1e-2


def mixed_precision(module: nn.Module) -> Callable[[Any], Tensor]:
    """Run a large module's products in bfloat16, on a CPU that has instructions for it."""
    weights = list(module.parameters())
    able: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    native = weights[0].is_cpu and (able.get("avx512_bf16") or able.get("amx_bf16"))
    if not native or sum(weight.numel() for weight in weights) < _LARGE_MODULE:
        return module

    def run(x: Any) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            output: Tensor = module(x)
        return output.float()

    return run


def descend(
    groups: list[tuple[nn.Module, float, float]],
    loss: Callable[[B], Tensor],
    batches: Callable[[], Iterable[B]],
    validate: Callable[[], Tensor],
    steps: int,
    patience: int,
    cold: bool = True,
    **options: Any,
) -> kit.History:
    """Train until the held-out loss of the averaged weights stops falling, and keep the best.

    Args:
        groups: Each module that trains, with its learning rate and the decay of its matrices.
        loss: Gives the loss of one batch.
        batches: Called once an epoch.
        validate: Gives the held-out loss.
        steps: How many steps the average spans.
        patience: The epochs without a gain after which to stop.
        cold: Whether the modules are untrained. If they then learn nothing, they may be on a
            plateau, and get a second try with more patience.
        **options: For `kit.train`.
    """
    parameters = [
        {"params": chosen, "lr": rate, "weight_decay": decay * matrices}
        for module, rate, decay in groups
        for matrices in (True, False)
        if (
            chosen := [
                p for p in module.parameters() if p.requires_grad and (p.ndim > 1) == matrices
            ]
        )
    ]

    losses, best = list[float](), math.inf

    def held_out() -> float:
        nonlocal best
        losses.append(float(validate()))
        if not losses[-1] > best - _LEAST_GAIN * losses[0]:
            best = losses[-1]
        return best

    history = kit.train(
        nn.ModuleList(module for module, _, _ in groups),
        loss,
        batches,
        validate=held_out,
        groups=parameters,
        average=lambda step: max(1 / steps, min(3 / step, 1)),
        patience=patience,
        **options,
    )
    if cold and best > losses[0] * (1 - _PLATEAU) and len(losses) <= options["epochs"]:
        return descend(groups, loss, batches, validate, steps, 5 * patience, False, **options)
    return attrs.evolve(history, validation=tuple(losses[1:]))
