"""Masks over a model's input: Dynamask, INVASE and self-explaining networks."""

import glasswork as gw
from glasswork_masks.dynamask import Dynamask
from glasswork_masks.invase import Invase, InvaseSelection
from glasswork_masks.mask import Mask
from glasswork_masks.report import FitReport
from glasswork_masks.senn import Senn, SennContributions

GLASSWORK_API = 1

__all__ = [
    "Dynamask",
    "FitReport",
    "Invase",
    "InvaseSelection",
    "Mask",
    "Senn",
    "SennContributions",
]


@gw.hookimpl
def glasswork_families() -> list[type[gw.Family]]:
    """Announce the models that explain themselves."""
    return [Invase, Senn]


@gw.hookimpl
def glasswork_explainers() -> list[type[gw.Explainer]]:
    """Announce Dynamask, and the explanations of those models."""
    return [Dynamask, InvaseSelection, SennContributions]
