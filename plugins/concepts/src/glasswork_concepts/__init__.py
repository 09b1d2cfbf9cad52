"""Explain a model by the concepts that its layers hold."""

import glasswork as gw
from glasswork_concepts.activation_map import ActivationMap, Map
from glasswork_concepts.car import CAR, Regions
from glasswork_concepts.simulate import antidepressants
from glasswork_concepts.tcav import TCAV, Sensitivities

GLASSWORK_API = 1

__all__ = ["CAR", "TCAV", "ActivationMap", "Map", "Regions", "Sensitivities", "antidepressants"]


@gw.hookimpl
def glasswork_explainers() -> list[type[gw.Explainer]]:
    """Announce the explainers."""
    return [TCAV, CAR, ActivationMap]
