"""DeepLift's rescale rule, applied to operations and not to modules.

So an activation may be a function, work in place, or be one module that is used many times.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import glasswork as gw
from glasswork import kit
from glasswork_attribution.line import gauss
from glasswork_attribution.problem import Contrastive, Problem, gradients

_QUOTIENTS = {"div", "divide", "true_divide"}
_ELEMENTWISE = {
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish"),
    *("sigmoid", "log_sigmoid", "tanh", "softplus", "hardtanh", "hardswish", "hardsigmoid"),
    *("softsign", "threshold", "clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum"),
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "square", "pow", "reciprocal", "rdiv"),
    *("rpow", "abs", "erf", "sin", "cos", "special_expit", *_QUOTIENTS),
}
_POOLS = {
    f"{kind}max_pool{d}d{suffix}": getattr(F, f"{kind}max_pool{d}d_with_indices")
    for kind in ("", "adaptive_")
    for d in (1, 2, 3)
    for suffix in ("", "_with_indices")
}
_EXTREMA, _SOFTMAXES = {"max", "amax", "min", "amin"}, {"softmax", "log_softmax"}
_PRODUCTS = {"mul", "multiply", "matmul", "mm", "bmm", "baddbmm", "einsum", "bilinear"}
_NONLINEAR = {
    *("layer_norm", "group_norm", "instance_norm", "rms_norm", "normalize", "glu"),
    *("var", "std", "norm", "linalg_norm", "linalg_vector_norm", "logsumexp", "cosine_similarity"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"),
    *(*_ELEMENTWISE, *_POOLS, *_EXTREMA, *_SOFTMAXES, *_PRODUCTS),
}
_NODES = 8


class _Rescale(TorchFunctionMode):
    """Records each nonlinearity's inputs for the baseline, then gives it the slope from there."""

    def __init__(self) -> None:
        super().__init__()
        self.references: deque[list[Tensor]] = deque()
        self.comparing = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full = kwargs or {}, getattr(func, "__name__", "")
        name = full.strip("_")
        if name not in _NONLINEAR or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        tensors, first = gw.tree.leaves((args, kwargs)), args[0] if args else kwargs.get("input")
        inputs = [*filter(_varies, tensors)]
        scales = name in _PRODUCTS or (name in _QUOTIENTS and any(t is first for t in inputs))
        if len(inputs) < (2 if scales else 1):
            return func(*args, **kwargs)
        if not self.comparing:
            self.references.append([tensor.detach().clone() for tensor in inputs])
            return func(*args, **kwargs)
        references = self.references.popleft() if self.references else []
        if [t.shape for t in references] != [t.shape for t in inputs]:
            raise gw.ModelError(
                "The model takes another path for the baseline than for the input, so DeepLift "
                "cannot pair them. Use integrated_gradients."
            )
        in_place = kwargs.get("inplace") or full == f"{name}_"

        def function(*given: Tensor) -> Any:
            supply = iter(given)
            swapped = (next(supply) if _varies(t) else t for t in tensors)
            own, named = gw.tree.rebuild((args, kwargs), swapped)
            return func(own[0].clone(), *own[1:], **named) if in_place else func(*own, **named)

        output = _apply(name, function, inputs, references, args[1:], kwargs)
        return args[0].copy_(output) if in_place else output


def _varies(tensor: Tensor) -> bool:
    """Tell what depends on the model's input from weights and constants."""
    return tensor.requires_grad and not isinstance(tensor, nn.Parameter)


def _apply(
    name: str,
    function: Callable[..., Any],
    inputs: list[Tensor],
    references: list[Tensor],
    rest: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Give `function(*inputs)` by the exact rule for its operation, or else by `_averaged`."""
    x, reference, dim = inputs[0], references[0], rest[0] if rest else kwargs.get("dim")
    elementwise = name in _ELEMENTWISE or (name in _EXTREMA and isinstance(dim, Tensor))
    if elementwise and len(inputs) == 1 and not x.is_complex():
        return _elementwise(function, x, reference)
    if name in _SOFTMAXES:
        return _softmax(x, reference, -1 if dim is None else dim, name == "log_softmax")
    if name in _POOLS:
        start = -int(name.partition("pool")[2][0])
        pooled = _pool(lambda t: _POOLS[name](t, *rest, **kwargs), x, reference, start)
    elif name in _EXTREMA and isinstance(dim, int | tuple | list):
        dims = (dim,) if isinstance(dim, int) else tuple(dim)
        last, sign = tuple(range(-len(dims), 0)), 1 if "max" in name else -1
        x, reference = (sign * t.movedim(dims, last).flatten(last[0]) for t in (x, reference))
        pooled = sign * _pool(lambda t: t.max(-1, True), x, reference, -1)
    else:
        return _averaged(function, inputs, references, 1 if name in _PRODUCTS else _NODES)
    first, *indices = gw.tree.leaves(plain := function(inputs[0].detach()))
    return gw.tree.rebuild(plain, [pooled.reshape_as(first), *indices])


def _averaged(
    function: Callable[..., Any], inputs: list[Tensor], references: list[Tensor], nodes: int
) -> Any:
    """Give `function(*inputs)` its mean Jacobian along the line from the references.

    For one number, that is the rescale rule. For a product, one node gives its Shapley values.
    """
    # What a mask has made infinite stays where it is.
    ways = [(r - x.detach()).nan_to_num_(0, 0, 0) for x, r in zip(inputs, references, strict=True)]
    sums = outputs = gw.tree.leaves(plain := function(*map(Tensor.detach, inputs)))
    for alpha, weight in gauss(nodes).T.tolist():
        between = function(*(x.add(way, alpha=alpha) for x, way in zip(inputs, ways, strict=True)))
        sums = [
            total.add(part, alpha=weight) if part.requires_grad else total
            for total, part in zip(sums, gw.tree.leaves(between), strict=True)
        ]
    pairs = zip(sums, outputs, strict=True)
    return gw.tree.rebuild(plain, (_Sloped.apply(total, output, 1) for total, output in pairs))


class _Sloped(torch.autograd.Function):
    """Gives `output` a slope in `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, output: Tensor, slope: Tensor | int) -> Tensor:
        ctx.slope = slope
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.slope, None, None


def _rescaled(x: Tensor, reference: Tensor, output: Tensor, other: Tensor, own: Any) -> Tensor:
    """Give `output` the slope (output - other) / (x - reference), or its `own` where none is."""
    run, output = x.detach() - reference, output.detach()
    slope = (output - other).div_(run)
    least = reference.abs().clamp_(min=1e-4).mul_(8 * torch.finfo(x.dtype).eps)
    slope = slope.where(run.abs_() > least, own)
    if not slope.sum().isfinite():  # Such as the logarithm of a baseline of 0.
        slope = slope.where(slope.isfinite(), own).nan_to_num_(0, 0, 0)
    sloped: Tensor = _Sloped.apply(x, output, slope)
    return sloped


def _elementwise(function: Any, x: Tensor, reference: Tensor) -> Tensor:
    other = function(reference)
    output = function(leaf := x.detach().expand_as(other).requires_grad_())
    (own,) = torch.autograd.grad(output.sum(), leaf)
    return _rescaled(x.expand_as(other), reference, output, other, own)


def _pool(function: Any, x: Tensor, reference: Tensor, start: int) -> Tensor:
    """Credit a window's change to the winner on the higher side. Windows span axes from `start`."""
    (output, ours), (other, theirs) = function(x.detach()), function(reference)
    winner = torch.where(output >= other, ours, theirs).flatten(start)
    x, reference = (t.flatten(start).gather(-1, winner).view_as(output) for t in (x, reference))
    return _rescaled(x, reference, output, other, 1)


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

    Shrikumar, Greenside and Kundaje (2017). Products, normalisation, attention and recurrent
    layers have their mean Jacobian in the same way.
    """

    name = "deeplift"

    def attribute(self, problem: Problem) -> tuple[Tensor, dict[str, Any]]:
        """Run the baseline, then the rows."""
        if isinstance(problem.model.module, torch.jit.ScriptModule):
            raise gw.ModelError("DeepLift cannot see inside TorchScript. Use integrated_gradients.")

        model = problem.faster(2).model

        def run(rows: Tensor) -> Tensor:
            start, points = problem.baseline[rows, 0], problem.points[rows]
            distance = kit.wide(points - start).unsqueeze(1)
            with _Rescale() as rule:
                problem.score(start.requires_grad_(), rows, model)
                rule.comparing = True
                scores = problem.score(points.requires_grad_(), rows, model)
            return gradients(scores, [points])[0] * distance

        values = torch.cat(list(problem.each(run, len(problem.points), model)))
        return values, problem.incompleteness(values)
