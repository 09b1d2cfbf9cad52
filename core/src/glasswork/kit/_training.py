"""The one training loop.

Making any of torch's optimisers imports its compiler, which takes longer than a small fit. So
AdamW is used in its functional form here, and L-BFGS is made without the call that imports it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

import glasswork as gw

B = TypeVar("B")


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators for the CPU and `device` inside the block, and restore them after."""
    cards = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(cards):
        torch.default_generator.manual_seed(seed)
        for card in cards:
            with torch.cuda.device(card):
                torch.cuda.manual_seed(seed)
        yield


def minibatches(rows: int, size: int, device: torch.device) -> Callable[[], Iterable[Tensor]]:
    """Make the `batches` of `train`: shuffled row numbers, in near-equal parts of up to `size`."""
    parts = math.ceil(rows / size)
    return lambda: (
        torch.randperm(rows, device="cpu").to(device, non_blocking=True).tensor_split(parts)
    )


@gw.saveable("glasswork.history")
@attrs.frozen
class History:
    """The mean training loss and the validation loss of each epoch, and the epoch that was kept."""

    training: tuple[float, ...]
    validation: tuple[float, ...]
    best: int


def train(
    module: nn.Module,
    loss: Callable[[B], Tensor],
    batches: Callable[[], Iterable[B]],
    *,
    epochs: int,
    seed: int,
    validate: Callable[[], Tensor | float] | None = None,
    patience: int = 10,
    learning_rate: float = 1e-3,
    weight_decay: float = 0.0,
    schedule: Callable[[int], float] | None = None,
    groups: list[dict[str, Any]] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    clip: float | None = None,
    after_step: Callable[[], None] | None = None,
    average: Callable[[int], float] | None = None,
    train_mode: bool = True,
    label: str = "training",
) -> History:
    """Train the parameters of `module` that require gradients, and leave it in eval mode.

    A frozen part stays in eval mode throughout, so its dropout is off and its statistics are fixed.

    Args:
        module: What is trained.
        loss: Gives the loss of one batch.
        batches: Called once an epoch.
        epochs: The most epochs.
        seed: Seeds every draw from torch's generators, which are restored afterwards.
        validate: Gives a held-out loss, in eval mode without gradients. With it, training stops
            early and the best epoch's weights are kept. The starting weights count as epoch 0.
        patience: The epochs without improvement after which to stop.
        learning_rate: Of AdamW.
        weight_decay: Of AdamW.
        schedule: Maps the epoch, from 0, to a factor for the learning rate.
        groups: AdamW's parameter groups, each with its `params` and any of `lr`, `weight_decay`
            and `betas`. They are read at each step, and `lr` is set anew in each epoch.
        optimizer: Used in place of AdamW.
        clip: The largest norm of the gradient.
        after_step: Runs without gradients after each step, for a projection or a proximal step.
        average: Maps the step, from 1, to its share in a moving average of the weights. Training
            goes on from the raw weights, but the average is what is validated and kept.
        train_mode: Whether dropout and batch statistics are on for the parts that train.
        label: For the progress bar and errors.

    Raises:
        TrainingError: If a loss is not finite.
    """
    parameters = [p for p in module.parameters() if p.requires_grad]
    if not parameters:
        raise gw.ModelError(f"Nothing to train in {label}: no parameter requires gradients.")
    stepper = optimizer or _AdamW(groups or [{"params": parameters}], learning_rate, weight_decay)
    rates = [group["lr"] for group in stepper.param_groups]
    module.eval()
    training = list(_unfrozen(module)) if train_mode else []
    losses, best = list[float](), _Best(module, validate)
    mean = _Average(parameters, average) if average else None
    with seeded(seed, parameters[0].device), gw.progress(label, epochs) as advance:
        best.update()
        for epoch in range(epochs):
            for group, rate in zip(stepper.param_groups, rates, strict=True):
                group["lr"] = rate * (schedule(epoch) if schedule else 1)
            for part in training:
                part.training = True
            if mean:
                mean.hide()
            steps = []
            for batch in batches():
                stepper.zero_grad()
                with torch.enable_grad():
                    value = loss(batch)
                    torch.autograd.backward(value, inputs=parameters)
                if clip is not None:
                    nn.utils.clip_grad_norm_(parameters, clip)
                stepper.step()
                if after_step is not None:
                    with torch.no_grad():
                        after_step()
                if mean:
                    mean.update()
                steps.append(value.detach())
            losses.append(float(torch.stack(steps).mean()))  # The epoch's only wait for a GPU.
            if mean:
                mean.show()
            best.update()
            if not all(map(math.isfinite, (losses[-1], *best.losses[1:][-1:]))):
                raise gw.TrainingError(
                    f"The loss of {label} was not finite in epoch {epoch + 1}. Look for infinite "
                    "or huge values in the data, or lower the learning rate."
                )
            advance(1)
            if validate is not None and epoch + 1 - best.epoch >= patience:
                break
    best.restore()
    module.eval().zero_grad()
    return History(tuple(losses), tuple(best.losses[1:]), best.epoch if validate else len(losses))


def minimise(
    objective: Callable[[], Tensor], tensors: list[Tensor], *, steps: int, tolerance: float
) -> None:
    """Move `tensors` to the minimum of a smooth function, by L-BFGS with a line search.

    `objective` gives the function's value and sets each tensor's `grad`. The search ends after
    `steps`, or when a step changes less than `tolerance`. Each step waits for a GPU.
    """
    search = _LBFGS(
        tensors, max_iter=steps, tolerance_change=tolerance, line_search_fn="strong_wolfe"
    )
    search.step(objective)  # type: ignore[no-untyped-call]


class _LBFGS(torch.optim.LBFGS):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)


class _AdamW:
    """The state of torch's fused AdamW."""

    def __init__(self, groups: list[dict[str, Any]], rate: float, decay: float) -> None:
        self.param_groups = groups
        self.state: dict[Tensor, tuple[Tensor, ...]] = {}
        for group in groups:
            group |= {"lr": rate, "weight_decay": decay, "betas": (0.9, 0.999)} | group
            group["params"] = list(group["params"])
            for p in group["params"]:
                count = p.new_zeros((), dtype=torch.float32)
                self.state[p] = torch.zeros_like(p), torch.zeros_like(p), count

    def zero_grad(self) -> None:
        for parameter in self.state:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if used := [(p, p.grad, *self.state[p]) for p in group["params"] if p.grad is not None]:
                weights, gradients, means, squares, counts = map(list, zip(*used, strict=True))
                settings = {"lr": group["lr"], "weight_decay": group["weight_decay"], "eps": 1e-8}
                settings |= {"fused": True, "amsgrad": False, "maximize": False}
                settings["beta1"], settings["beta2"] = group["betas"]
                adamw(weights, gradients, means, squares, [], counts, **settings)


def _unfrozen(module: nn.Module) -> Iterator[nn.Module]:
    weights = [p.requires_grad for p in module.parameters()]
    if any(weights) or not weights:
        yield module
        for child in module.children():
            yield from _unfrozen(child)


class _Average:
    """A moving average of parameters, which has less of the noise of single steps."""

    def __init__(self, parameters: list[nn.Parameter], share: Callable[[int], float]) -> None:
        self.live = [parameter.detach() for parameter in parameters]
        self.raw, self.mean = ([t.clone() for t in self.live] for _ in range(2))
        self.share, self.steps = share, 0

    def update(self) -> None:
        self.steps += 1
        torch._foreach_lerp_(self.mean, self.live, self.share(self.steps))

    def show(self) -> None:
        torch._foreach_copy_(self.raw, self.live)
        torch._foreach_copy_(self.live, self.mean)

    def hide(self) -> None:
        torch._foreach_copy_(self.live, self.raw)


@attrs.define
class _Best:
    """The weights with the lowest held-out loss so far."""

    module: nn.Module
    validate: Callable[[], Tensor | float] | None
    losses: list[float] = attrs.Factory(list)
    epoch: int = 0
    state: list[tuple[Tensor, Any]] = attrs.Factory(list)

    @torch.no_grad()
    def update(self) -> None:
        if self.validate is None:
            return
        self.module.eval()
        self.losses.append(float(self.validate()))
        if not self.losses[-1] >= self.losses[self.epoch] or not self.state:
            trained = [p for p in self.module.parameters() if p.requires_grad]
            self.state = [(t, t.clone()) for t in (*trained, *self.module.buffers())]
            self.epoch = len(self.losses) - 1

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, kept in self.state:
            tensor.copy_(kept)
