"""Training some of a network's weights without harming its plain predictions."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork_interventions.outcome import Outcome

B = TypeVar("B")

_LEAST_TOLERANCE = 0.003


class Checked(NamedTuple):
    """Held-out raw outputs without and with interventions, each with its codes of y."""

    plain: tuple[Tensor, Tensor]
    intervened: tuple[Tensor, Tensor]
    objective: float

    def summary(self, outcome: Outcome) -> dict[str, float]:
        """Give the losses, and the AUROC or R²."""
        found = {}
        for prefix, pair in (("", self.plain), ("intervened_", self.intervened)):
            found[f"{prefix}loss"] = float(outcome.loss(*pair).mean())
            found[f"{prefix}quality"] = outcome.quality(*pair)
        return found


@contextlib.contextmanager
def trainable(module: nn.Module) -> Iterator[None]:
    """Give a module weights of at least float32 that take gradients, for the block."""
    tensors = [t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
    before = [(tensor.dtype, tensor.requires_grad) for tensor in tensors]
    for tensor in tensors:
        tensor.data = kit.wide(tensor.data)
        tensor.requires_grad_(isinstance(tensor, nn.Parameter))
    try:
        yield
    finally:
        for tensor, (dtype, trains) in zip(tensors, before, strict=True):
            tensor.grad, tensor.data = None, tensor.data.to(dtype)
            tensor.requires_grad_(trains)


def reaching(value: Any, parameters: list[nn.Parameter]) -> set[int]:
    """Give the ids of the parameters on which these tensors depend."""
    totals = [leaf.sum() for leaf in gw.tree.leaves(value) if leaf.requires_grad]
    found = torch.autograd.grad(totals, parameters, allow_unused=True) if totals else ()
    return {id(p) for p, gradient in zip(parameters, found, strict=False) if gradient is not None}


def usual_rate(parameters: list[nn.Parameter]) -> float:
    """Give a learning rate of 0.002 for 100,000 weights, and less with the root of their number."""
    return min(2e-3 * math.sqrt(1e5 / max(sum(map(torch.numel, parameters)), 1)), 1e-2)


def tune(
    groups: list[tuple[list[nn.Parameter], float]],
    losses: Sequence[Callable[[B], Iterable[Tensor]]],
    batches: Callable[[], Iterable[B]],
    check: Callable[[], Checked],
    outcome: Outcome,
    *,
    steps: float,
    epochs: int,
    **settings: Any,
) -> tuple[kit.History, dict[str, float], dict[str, float]]:
    """Train, and keep the best epoch among those that predict no worse without interventions.

    Args:
        groups: What is trained, with the learning rate of each part.
        losses: One for each stage, which starts from the best epoch so far. It adds a batch's
            gradients to the parameters, and yields the parts of its loss.
        batches: Called once an epoch.
        check: Runs the held-out rows.
        outcome: Scores them.
        steps: About how many batches an epoch has.
        epochs: The most of all stages together.
        **settings: For `kit.train`.

    Returns:
        The history, and the held-out scores before and after.
    """
    parameters = [parameter for group, _ in groups for parameter in group]
    smallest = min(parameters, key=torch.numel)
    summaries, objectives = list[dict[str, float]](), list[float]()

    def validate() -> float:
        checked = check()
        summaries.append(checked.summary(outcome))
        objectives.append(checked.objective)
        # Few held-out rows cannot show a small fall, and their noise would stop all training.
        tolerance = max(_LEAST_TOLERANCE, 0.15 / math.sqrt(len(checked.plain[0])))
        fall = summaries[0]["quality"] - summaries[-1]["quality"]
        return max(objectives[0], objectives[-1]) + fall if fall > tolerance else objectives[-1]

    def step(loss: Callable[[B], Iterable[Tensor]], batch: B) -> Tensor:
        # A batch may take several passes, so `loss` has done the backward pass for each already.
        return torch.stack(list(loss(batch))).sum() + 0 * smallest.sum()

    training, best = list[float](), 0
    for stage, loss in enumerate(losses):
        done, rated = len(training), [{"params": p, "lr": rate} for p, rate in groups if p]
        history = kit.train(
            nn.ParameterList(parameters),
            functools.partial(step, loss),
            batches,
            epochs=(epochs - done) // (len(losses) - stage),
            validate=validate,
            groups=rated,
            average=lambda _: 1 / max(steps, 1),
            **settings,
        )
        if stage:  # Its start is the best epoch of the stage before.
            del summaries[done + 1], objectives[done + 1]
        training += history.training
        best = done + history.best if history.best else best
    return kit.History(tuple(training), tuple(objectives[1:]), best), summaries[0], summaries[best]
