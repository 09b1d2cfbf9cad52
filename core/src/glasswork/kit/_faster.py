"""A faster twin of a network, for methods that run it many times."""

import functools
from collections import Counter
from contextlib import ExitStack
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import glasswork as gw
from glasswork.kit._inputs import Inputs
from glasswork.kit._products import linear, mkl_is_slow

# With fewer passes, or input numbers in all of them, making the twin costs more than it saves.
_LEAST_PASSES, _LEAST_NUMBERS, _TOKEN_WIDTH = 8, 500_000, 256
# The most weights of a light network and numbers in its largest activation, and its most rows.
_LIGHT, _ACTIVATION, _MOST_ROWS = 2_000_000, 2**20, 4096
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@attrs.frozen(eq=False)
class Twin:
    """A model that computes the same function, and its convolutions that take the points as is."""

    model: gw.Model
    first: tuple[nn.Module, ...] = ()


def faster(inputs: Inputs, passes: int) -> Twin:
    """Fold BatchNorm into convolutions and put channels last, if the output stays the same.

    Linear layers and the batch size are suited to the processor too. `passes` is how many rows like
    these the model will be given.
    """
    width = _TOKEN_WIDTH if inputs.discrete else 1
    numbers = passes * width * sum(tensor[0].numel() for tensor in inputs.tensors)
    if passes < _LEAST_PASSES or numbers < _LEAST_NUMBERS or inputs.model.dtype != torch.float32:
        return Twin(inputs.model)
    key = ("faster", gw.tree.shapes(inputs.x))
    return inputs.model.remember(key, lambda: _sized(_twin(inputs), inputs.x))


def _sized(twin: Twin, x: Any) -> Twin:
    """Give a network with few weights passes that stay in a CPU's cache."""
    model = twin.model
    largest = model._observed.largest.get(gw.tree.shapes(x))
    heavy = sum(map(Tensor.numel, model.module.parameters())) > _LIGHT
    if model.batch_size or not largest or heavy or model.device.type != "cpu":
        return twin
    rows = min(max(_ACTIVATION // largest, 1), _MOST_ROWS)
    return Twin(model.replace(batch_size=rows), twin.first)


def _twin(inputs: Inputs) -> Twin:
    model, kinds = inputs.model, set(map(type, inputs.model.module.modules()))
    convolves = not (inputs.discrete or kinds.isdisjoint(_CONVOLUTIONS))
    if convolves and (folded := _folded(inputs, kinds)):
        return folded
    gains = nn.Linear in kinds and model.device.type == "cpu" and mkl_is_slow()
    return Twin(_copy(model) if gains else model)


@torch.no_grad()
def _folded(inputs: Inputs, kinds: set[type[nn.Module]]) -> Twin | None:
    """Give the twin with folded convolutions, or None if it does not give the same output."""
    model = _copy(inputs.model)
    # Noise, so that no two different tensors look alike, and whatever rows are explained.
    like, noise = inputs.tensors, torch.Generator().manual_seed(0)
    # Signals' channels are often viewed as rows, which only a single row allows in any layout.
    rows = 2 if nn.Conv1d in kinds and model.batch_size != 1 else 1
    probe = [torch.randn(rows, *t.shape[1:], generator=noise, device="cpu").to(t) for t in like]
    x = inputs.swapped(probe, like[0].new_zeros(rows, dtype=torch.long))
    try:
        expected, convolutions, first = _observe(model, x, probe)
        for convolution, norm in convolutions.items():
            _fold(convolution, norm)
        found = model.forward(x)
    except gw.ModelError:  # Such as a `view` that needs channels first.
        return None
    tolerance = (1e-4 if found.is_cpu else 1e-2) * expected.abs().max()
    return Twin(model, first) if (found - expected).abs().max() <= tolerance else None


def _copy(model: gw.Model) -> gw.Model:
    """Give a view of its own, whose linear layers take the faster of the processor's two ways."""
    model = model.replace(role="users").isolated()
    for layer in model.module.modules() if mkl_is_slow() else ():
        plain = type(layer) is nn.Linear and type(layer.weight) is Tensor
        if plain and "forward" not in vars(layer):
            vars(layer)["forward"] = functools.partial(_linear, layer)
    return model


def _linear(layer: Any, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


def _observe(
    model: gw.Model, x: Any, probe: list[Tensor]
) -> tuple[Tensor, dict[nn.Module, nn.Module | None], tuple[nn.Module, ...]]:
    """Find the convolutions that run, the BatchNorm after each, and those that take `probe`."""
    calls, follows, first = Counter[Any](), dict[Any, Any](), list[nn.Module]()
    latest: list[Any] = [None, None, None]

    def seen(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        calls[layer] += 1
        if isinstance(layer, _CONVOLUTIONS):
            follows[layer], latest[:] = None, (layer, output, output._version)
            if len(probe) == 1 and args and torch.equal(args[0], probe[0]):
                first.append(layer)
        elif args and args[0] is latest[1] and args[0]._version == latest[2]:
            follows[latest[0]] = layer

    with ExitStack() as stack:
        for layer in model.module.modules():
            plain = not (layer._forward_hooks or layer._forward_pre_hooks)
            fixed = type(layer) in _NORMS and layer.running_var is not None
            if plain and (fixed or type(layer) in _CONVOLUTIONS):
                stack.enter_context(layer.register_forward_hook(seen))
        output = model.forward(x)
    pairs = {c: n if calls[c] == calls[n] == 1 else None for c, n in follows.items()}
    return output, pairs, tuple(layer for layer in first if calls[layer] == 1)


def _fold(convolution: Any, norm: Any) -> None:
    weight, scale = convolution.weight, convolution.weight.new_ones(1)
    if norm is not None:
        scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        shift = ((0 if convolution.bias is None else convolution.bias) - norm.running_mean) * scale
        convolution._parameters["bias"] = shift + (norm.bias if norm.affine else 0)
        norm.forward = _unchanged
    if weight.is_cpu and convolution.kernel_size == (1, 1) and torch.get_num_threads() == 1:
        # Dilating one pixel changes nothing, but makes torch use oneDNN for small batches too.
        convolution.dilation = (2, 2)
    last = weight.movedim(1, -1)
    folded = torch.mul(last, scale.view(-1, *[1] * (last.ndim - 1)), out=last.new_empty(last.shape))
    convolution._parameters["weight"] = folded.movedim(-1, 1)
    if weight.ndim == 3 and convolution.padding_mode == "zeros":
        convolution.forward = functools.partial(_as_image, convolution)


def _as_image(layer: Any, x: Tensor) -> Tensor:
    """Convolve a signal as an image of one line, since only those keep their channels last."""
    padding = layer.padding if isinstance(layer.padding, str) else (0, *layer.padding)
    geometry: Any = ((1, *layer.stride), padding, (1, *layer.dilation), layer.groups)
    return F.conv2d(x.unsqueeze(-2), layer.weight.unsqueeze(2), layer.bias, *geometry).squeeze(-2)


def _unchanged(x: Tensor) -> Tensor:
    return x
