"""Feature attribution: which parts of an input a prediction rests on."""

import glasswork as gw
from glasswork_attribution.cam import GradCAM
from glasswork_attribution.compare import Compare, Comparison
from glasswork_attribution.compose import Ensemble, LabelFree, Neuron, SmoothGrad
from glasswork_attribution.deeplift import DeepLift
from glasswork_attribution.gradients import InputXGradient, Saliency
from glasswork_attribution.paths import (
    GradientShap,
    IntegratedGradients,
    LayerIntegratedGradients,
)
from glasswork_attribution.removal import Ablation, Occlusion
from glasswork_attribution.surrogates import KernelShap, Lime, ShapleySampling

__all__ = [
    "Ablation",
    "Compare",
    "Comparison",
    "DeepLift",
    "Ensemble",
    "GradCAM",
    "GradientShap",
    "InputXGradient",
    "IntegratedGradients",
    "KernelShap",
    "LabelFree",
    "LayerIntegratedGradients",
    "Lime",
    "Neuron",
    "Occlusion",
    "Saliency",
    "ShapleySampling",
    "SmoothGrad",
]

GLASSWORK_API = 1


@gw.hookimpl
def glasswork_explainers() -> list[type[gw.Explainer]]:
    """Announce the explainers."""
    return [cls for name in __all__ if issubclass(cls := globals()[name], gw.Explainer)]
