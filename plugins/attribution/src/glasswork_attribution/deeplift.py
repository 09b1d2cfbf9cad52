"""DeepLift's rescale rule, applied to operations and not to modules.

So an activation may be a function, work in place, or be one module that is used many times.
"""

from collections import deque
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import glasswork as gw
from glasswork import kit
from glasswork_attribution.problem import Contrastive, Problem, gradients

_ELEMENTWISE = {
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish"),
    *("sigmoid", "log_sigmoid", "tanh", "softplus", "hardtanh", "hardswish", "hardsigmoid"),
}
_POOLS = {f"max_pool{d}d": getattr(F, f"max_pool{d}d_with_indices") for d in (1, 2, 3)}
_SOFTMAXES = {"softmax", "log_softmax"}


class _Rescale(TorchFunctionMode):
    """Records each nonlinearity's input for the baseline, then gives it the slope from there."""

    def __init__(self) -> None:
        super().__init__()
        self.references: deque[Tensor] = deque()
        self.comparing = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full = kwargs or {}, getattr(func, "__name__", "")
        name = full.strip("_")
        if not args or not (name in _ELEMENTWISE or name in _POOLS or name in _SOFTMAXES):
            return func(*args, **kwargs)
        x, rest = args[0], args[1:]
        if not self.comparing:
            self.references.append(x.clone())
            return func(*args, **kwargs)
        if not self.references or (reference := self.references.popleft()).shape != x.shape:
            raise gw.ModelError(
                "The model takes another path for the baseline than for the input, so DeepLift "
                "cannot pair them. Use integrated_gradients."
            )
        if name in _POOLS:
            return _pool(lambda t: _POOLS[name](t, *rest, **kwargs), x, reference)
        if name in _SOFTMAXES:
            dim = rest[0] if rest else kwargs.get("dim")
            return _softmax(x, reference, -1 if dim is None else dim, name == "log_softmax")
        output = _elementwise(lambda t: func(t.clone(), *rest, **kwargs), x, reference)
        return x.copy_(output) if full.endswith("_") or kwargs.get("inplace") else output


def _rescaled(x: Tensor, reference: Tensor, output: Tensor, other: Tensor) -> Tensor:
    """Give `output` the slope (output - other) / (x - reference), or its own for 0 / 0."""
    run = x.detach() - reference
    close = run.abs() <= 8 * torch.finfo(x.dtype).eps * reference.abs().clamp(min=1e-4)
    slope = (output.detach() - other) / run.masked_fill(close, 1)
    return torch.where(close, output, output.detach() + slope * (x - x.detach()))


def _elementwise(function: Any, x: Tensor, reference: Tensor) -> Tensor:
    return _rescaled(x, reference, function(x), function(reference))


def _pool(function: Any, x: Tensor, reference: Tensor) -> Tensor:
    """Credit a window's change to the winner on the side that is higher."""
    (output, ours), (other, theirs) = function(x), function(reference)
    winner = torch.where(output >= other, ours, theirs).flatten(2)
    x, reference = (t.flatten(2).gather(2, winner).view_as(output) for t in (x, reference))
    return _rescaled(x, reference, output, other)


def _softmax(x: Tensor, reference: Tensor, dim: int, log: bool) -> Tensor:
    """Rescale each step of x - log(sum(exp(x))). Masked entries are kept finite."""
    dtype, x, reference = x.dtype, x.double(), reference.double()
    shift = x.detach().maximum(reference).amax(dim, keepdim=True).clamp(min=-1e300)
    x, reference = ((t - shift).clamp(min=-700) for t in (x, reference))
    total, other = _elementwise(torch.exp, x, reference), reference.exp().sum(dim, keepdim=True)
    x = x - _elementwise(torch.log, total.sum(dim, keepdim=True), other)
    return (x if log else _elementwise(torch.exp, x, reference - other.log())).to(dtype)


@attrs.frozen(kw_only=True, eq=False)
class DeepLift(Contrastive):
    """One backward pass in which each activation has its mean slope between baseline and input.

    Shrikumar, Greenside and Kundaje (2017). Products of activations, as in attention, LayerNorm and
    recurrent cells, keep their ordinary gradient, which shows in the completeness error.
    """

    name = "deeplift"

    def attribute(self, problem: Problem) -> tuple[Tensor, dict[str, Any]]:
        """Run the baseline, then the rows."""
        if isinstance(problem.model.module, torch.jit.ScriptModule):
            raise gw.ModelError("DeepLift cannot see inside TorchScript. Use integrated_gradients.")

        def run(rows: Tensor) -> Tensor:
            start, points = problem.baseline[rows, 0], problem.points[rows].requires_grad_()
            with _Rescale() as rule:
                with torch.no_grad():
                    problem.score(start, rows)
                rule.comparing = True
                scores = problem.score(points, rows)
            return gradients(scores, [points])[0] * kit.wide(points.detach() - start).unsqueeze(1)

        values = problem.zeros()
        for rows, found in problem.each(lambda rows: (rows, run(rows)), len(values)):
            values[rows] = found
        return values, problem.incompleteness(values)
