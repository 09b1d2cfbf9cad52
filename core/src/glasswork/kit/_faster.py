"""A faster twin of a convolutional network, for methods that run it many times."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork.kit._inputs import Inputs

# Below this many input numbers in all passes together, making the twin costs more than it saves.
_WORTHWHILE = 1_000_000


@attrs.frozen(eq=False)
class Twin:
    """A model that computes the same function, and its convolutions that take the points as is."""

    model: gw.Model
    first: tuple[nn.Conv2d, ...] = ()


def faster(inputs: Inputs, passes: int) -> Twin:
    """Fold BatchNorm into convolutions and put channels last, if the output stays the same.

    `passes` is how many rows like these the model will be given.
    """
    numbers = passes * sum(tensor[0].numel() for tensor in inputs.tensors)
    if numbers < _WORTHWHILE or any(tensor.dtype != torch.float32 for tensor in inputs.tensors):
        return Twin(inputs.model)
    key = ("faster", gw.tree.shapes(inputs.x))
    return inputs.model.remember(key, lambda: _twin(inputs))


@torch.no_grad()
def _twin(inputs: Inputs) -> Twin:
    if not any(type(layer) is nn.Conv2d for layer in inputs.model.module.modules()):
        return Twin(inputs.model)
    model = inputs.model.replace(module=inputs.model.module).isolated()
    # Noise, so that no two different tensors look alike, and whatever rows are explained.
    like, noise = inputs.tensors, torch.Generator().manual_seed(0)
    probe = [torch.randn(1, *t.shape[1:], generator=noise, device="cpu").to(t) for t in like]
    x = inputs.swapped(probe, slice(1))
    try:
        expected, convolutions, first = _observe(model, x, probe)
        for convolution, norm in convolutions.items():
            _fold(convolution, norm)
        found = model.forward(x)
    except gw.ModelError:  # Such as a `view` that needs channels first.
        return Twin(inputs.model)
    tolerance = (1e-4 if found.is_cpu else 1e-2) * expected.abs().max()
    return Twin(model, first) if (found - expected).abs().max() <= tolerance else Twin(inputs.model)


def _observe(
    model: gw.Model, x: Any, probe: list[Tensor]
) -> tuple[Tensor, dict[nn.Conv2d, nn.BatchNorm2d | None], tuple[nn.Conv2d, ...]]:
    """Find the convolutions that run, the BatchNorm after each, and those that take `probe`."""
    calls, follows, first = Counter[Any](), dict[Any, Any](), list[nn.Conv2d]()
    latest: list[Any] = [None, None, None]

    def seen(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        calls[layer] += 1
        if isinstance(layer, nn.Conv2d):
            follows[layer], latest[:] = None, (layer, output, output._version)
            if len(probe) == 1 and args and torch.equal(args[0], probe[0]):
                first.append(layer)
        elif args and args[0] is latest[1] and args[0]._version == latest[2]:
            follows[latest[0]] = layer

    with ExitStack() as stack:
        for layer in model.module.modules():
            plain = not (layer._forward_hooks or layer._forward_pre_hooks)
            fixed = type(layer) is nn.BatchNorm2d and layer.running_var is not None
            if plain and (fixed or type(layer) is nn.Conv2d):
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
    folded = torch.empty_like(weight, memory_format=torch.channels_last)
    convolution._parameters["weight"] = torch.mul(weight, scale.view(-1, 1, 1, 1), out=folded)


def _unchanged(x: Tensor) -> Tensor:
    return x
