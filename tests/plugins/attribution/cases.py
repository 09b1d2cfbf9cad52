import torch

from tests import models

CASES = {
    "compare": lambda: {"explainers": ["saliency", "kernel_shap"]},
    "ensemble": lambda: {"explainers": ["saliency", "lime"]},
    "grad_cam": lambda: {"model": models.Residual(True, True), "data": torch.randn(8, 3, 8, 8)},
    "layer_integrated_gradients": lambda: {"layer": "1"},
    "neuron": lambda: {"layer": "1", "unit": 3},
}
