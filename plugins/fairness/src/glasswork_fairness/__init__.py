"""Measures the disparity between groups, finds where it lives in a network, and repairs it."""

import glasswork as gw
from glasswork_fairness.audit import Estimate, Fairness, GroupRates
from glasswork_fairness.finetuning import BiasFinetuning
from glasswork_fairness.influence import BiasInfluence, Influences
from glasswork_fairness.pruning import BiasPruning
from glasswork_fairness.report import Repair

GLASSWORK_API = 1

__all__ = [
    "BiasFinetuning",
    "BiasInfluence",
    "BiasPruning",
    "Estimate",
    "Fairness",
    "GroupRates",
    "Influences",
    "Repair",
]


@gw.hookimpl
def glasswork_explainers() -> list[type[gw.Explainer]]:
    """Announce the explainers."""
    return [Fairness, BiasInfluence]


@gw.hookimpl
def glasswork_editors() -> list[type[gw.Editor]]:
    """Announce the editors."""
    return [BiasPruning, BiasFinetuning]
