"""From a batch to its counterfactuals: set up, search, and check on the model."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_cases.changes import Counterfactuals
from glasswork_cases.descent import descend, differentiable
from glasswork_cases.features import Features
from glasswork_cases.goal import Goal
from glasswork_cases.problem import Problem
from glasswork_cases.tables import search

if TYPE_CHECKING:
    from glasswork_cases.counterfactual import Counterfactual

_FEW = 128  # Numbers that may change. Past this, gradients lead.
_MOST_SEARCHED = 4096  # Numbers in a row that can be searched without gradients.
_MOST_REFERENCE = 2**24  # Numbers read from the reference rows.


def _inputs(model: gw.Model, x: Any, layer: str | None) -> kit.Inputs:
    """Give the one tensor that changes, with the model that takes it."""
    if layer is not None:
        body, model = model.split(layer)
        x = body(x)
    inputs = kit.Inputs.choose(model, gw.tree.apply(Tensor.detach, x), None)
    if inputs.discrete or inputs.tensors[0].ndim < 2:
        raise gw.DataError(
            "A counterfactual changes rows of real numbers. For token ids, give layer= or use "
            "nearest_miss. For measurements, pass x.float(), shaped (rows, features)."
        )
    return inputs if len(inputs.slots) == 1 else kit.Inputs.choose(model, inputs.x, inputs.keys[0])


def _reference(method: "Counterfactual", model: gw.Model, like: Tensor) -> Tensor | None:
    """Read the reference rows, or an evenly spaced part of very many."""
    if (rows := method.reference) is None:
        return None
    most, parts = max(_MOST_REFERENCE // like[0].numel(), 8), list[Tensor]()
    if rows.size is not None and rows.size > most:
        rows = rows.take(np.linspace(0, rows.size - 1, most).round())
    for batch in model.batches(rows, None if method.layer or like.ndim > 2 else most):
        parts.append(kit.wide(_inputs(model, batch.x, method.layer).tensors[0]))
        if sum(map(len, parts)) >= most:
            break
    return gw.tree.pad(parts)


def _by_gradients(problem: Problem) -> bool:
    """Choose between following gradients and searching."""
    small = problem.flat.shape[1] <= _MOST_SEARCHED
    if small and (problem.numeric & ~problem.fixed).sum() <= _FEW:
        return False
    if not (possible := differentiable(problem)) and not small:
        raise gw.ModelError(
            f"The model's output has no gradient, which rows of over {_MOST_SEARCHED} numbers need."
        )
    return possible


def solve(method: "Counterfactual", model: gw.Model, data: gw.Data) -> Counterfactuals:
    """Explain one batch."""
    with torch.no_grad():
        inputs = _inputs(model, data.x, method.layer)
        like, count = inputs.tensors[0], method.count or 1
        features = model.remember(
            method, lambda: Features(method, inputs.model, like, _reference(method, model, like))
        )
    output = inputs.model.predict(inputs.x)
    # A log probability may be -inf.
    kit.require_finite(output.clamp(min=-1e4), data, "The outputs for rows")
    goal = Goal.of(model, data, output, method.target, method.between)
    problem = Problem(method, inputs, features)
    everyone, already = torch.arange(len(like), device=like.device), goal.met(output)
    points, by_gradients = problem.origin[:, None].repeat(1, count, 1), _by_gradients(problem)
    rows = everyone[~already & problem.free.any(1)]
    if by_gradients and len(rows):
        points[rows] = descend(problem, goal, rows, count, method.steps)
        unmoved = (points[rows, 0] == problem.origin[rows]).all(1)
        rows = rows[unmoved & problem.free[rows, problem.numbers :].any(1)]  # A category may help.
    if len(rows):
        points[rows] = search(problem, goal, output, rows, count, method.samples, method.seed)
    values = torch.stack([problem.decode(each, everyone) for each in points.unbind(1)], 1)
    outputs = [inputs.model.predict(inputs.swapped([each])) for each in values.unbind(1)]
    valid = torch.stack([goal.met(each) for each in outputs], 1)
    valid[:, 1:] &= ~already[:, None]
    values[~valid] = like[:, None].expand_as(values)[~valid]
    distances, before = problem.distances(points, problem.origin[:, None]), goal.shown(output)
    after = torch.stack([goal.shown(each) for each in outputs], 1).where(valid, before[:, None])

    def kept(tensor: Tensor) -> Tensor:
        return (tensor if method.count else tensor[:, 0]).cpu()

    diagnostics: dict[str, Any] = {
        "found": valid.sum(1).cpu(),
        "changes": kept((distances > 0).sum(2) * valid),
        "before": before.cpu(),
        "after": kept(after),
        "solver": "gradients" if by_gradients else "search",
        **kit.logit_note(model, goal.target),
    }
    return Counterfactuals(
        values=kept(kit.wide(values)),
        inputs=kit.wide(like).to("cpu", copy=True),
        valid=kept(valid),
        distance=kept(distances.sum(2).where(valid, torch.nan)),
        goals=goal.words,
        columns=features.columns,
        target=goal.target.record(),
        dims=("row", *["counterfactual"] * bool(method.count), *kit.axes_of(like, inputs.model)),
        diagnostics=diagnostics,
    )
