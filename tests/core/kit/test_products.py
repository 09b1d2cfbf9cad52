import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from glasswork import kit
from glasswork.kit import _products


@pytest.mark.parametrize("shape", [(2000, 64), (20, 100, 64), (3, 64)])
def test_linear_through_a_convolution_has_torchs_values_and_gradients(shape, monkeypatch):
    monkeypatch.setattr(_products, "mkl_is_slow", lambda: True)
    parts = [torch.randn(size, requires_grad=True) for size in (shape, (40, 64), (40,))]
    ours, theirs = kit.linear(*parts), F.linear(*parts)
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(out.square().mean(), parts) for out in (ours, theirs))
    assert_close(*gradients, rtol=1e-4, atol=1e-5)
