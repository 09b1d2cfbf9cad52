"""Large matrix products on a CPU, by the faster of torch's two libraries."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# Below this many multiplications or outputs, setting oneDNN up costs more than it saves.
_LEAST_PRODUCTS, _LEAST_OUTPUTS = 3_000_000, 32


@functools.cache
def mkl_is_slow() -> bool:
    """Tell an AMD processor with AVX-512, on which oneDNN multiplies about twice as fast as MKL."""
    found: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    amd = "AMD" in found.get("cpu_name", "") and bool(found.get("avx512_f"))
    return amd and bool(torch.backends.mkl.is_available())


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear`, through oneDNN where that is faster."""
    width = len(weight)
    large = width >= _LEAST_OUTPUTS and input.numel() * width >= _LEAST_PRODUCTS
    if not (large and input.is_cpu and input.dtype == torch.float32 and mkl_is_slow()):
        return F.linear(input, weight, bias)
    pixels = input.reshape(1, -1, 1, input.shape[-1]).permute(0, 3, 1, 2)
    # Dilating one pixel changes nothing, but keeps torch from going back to MKL.
    output = F.conv2d(pixels, weight[..., None, None], bias, dilation=2)
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], width).contiguous()
