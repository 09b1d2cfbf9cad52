"""Explanations by cases: known ones that resemble or shaped a prediction, and counterfactuals."""

import glasswork as gw
from glasswork_cases._changes import Counterfactuals
from glasswork_cases._counterfactual import Counterfactual
from glasswork_cases._critic import MMDCritic, Summary
from glasswork_cases._examples import Examples
from glasswork_cases._influence import Influence, TracIn
from glasswork_cases._neighbours import NearestMiss, NearestNeighbours
from glasswork_cases._simplex import SimplEx

__all__ = [
    "Counterfactual",
    "Counterfactuals",
    "Examples",
    "Influence",
    "MMDCritic",
    "NearestMiss",
    "NearestNeighbours",
    "SimplEx",
    "Summary",
    "TracIn",
]

GLASSWORK_API = 1


@gw.hookimpl
def glasswork_explainers() -> list[type[gw.Explainer]]:
    """Announce the explainers."""
    return [SimplEx, NearestNeighbours, NearestMiss, MMDCritic, TracIn, Influence, Counterfactual]
