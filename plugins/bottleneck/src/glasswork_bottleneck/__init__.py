"""Concept bottleneck models: plain, multiview and semi-supervised, on any backbone."""

import glasswork as gw
from glasswork_bottleneck import network as network  # Registers the classes that files name.
from glasswork_bottleneck.effects import ConceptEffects, ConceptExplanation
from glasswork_bottleneck.family import ConceptBottleneck
from glasswork_bottleneck.model import Bottleneck
from glasswork_bottleneck.report import BottleneckReport
from glasswork_bottleneck.simulator import simulate
from glasswork_bottleneck.views import collate_views

GLASSWORK_API = 1

__all__ = [
    "Bottleneck",
    "BottleneckReport",
    "ConceptBottleneck",
    "ConceptEffects",
    "ConceptExplanation",
    "collate_views",
    "simulate",
]


@gw.hookimpl
def glasswork_families() -> list[type[gw.Family]]:
    """Announce the bottleneck."""
    return [ConceptBottleneck]


@gw.hookimpl
def glasswork_explainers() -> list[type[gw.Explainer]]:
    """Announce its explanation."""
    return [ConceptEffects]
