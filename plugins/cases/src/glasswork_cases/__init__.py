"""Explanations by cases: known ones that resemble or shaped a prediction, and counterfactuals."""

import glasswork as gw
from glasswork_cases.changes import Counterfactuals
from glasswork_cases.counterfactual import Counterfactual
from glasswork_cases.critic import MMDCritic, Summary
from glasswork_cases.examples import Examples
from glasswork_cases.influence import Influence, TracIn
from glasswork_cases.neighbours import NearestMiss, NearestNeighbours
from glasswork_cases.simplex import SimplEx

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
