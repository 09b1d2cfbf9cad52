"""Correct a black box through concepts (Marcinkevičs 2024, chapter 6)."""

import glasswork as gw
from glasswork_interventions.concept_probe import ConceptProbe
from glasswork_interventions.curves import Curve, Suggestions
from glasswork_interventions.intervenability import Intervenability, NextConcept
from glasswork_interventions.model import EditWarning, ProbedModel
from glasswork_interventions.objectives import (
    AppendFinetuning,
    IntervenabilityFinetuning,
    MultitaskFinetuning,
)
from glasswork_interventions.reports import Intervention, ProbeReport, TuningReport
from glasswork_interventions.simulate import simulate
from glasswork_interventions.strategies import Situation

GLASSWORK_API = 1

__all__ = [
    "AppendFinetuning",
    "ConceptProbe",
    "Curve",
    "EditWarning",
    "Intervenability",
    "IntervenabilityFinetuning",
    "Intervention",
    "MultitaskFinetuning",
    "NextConcept",
    "ProbeReport",
    "ProbedModel",
    "Situation",
    "Suggestions",
    "TuningReport",
    "simulate",
]


@gw.hookimpl
def glasswork_editors() -> list[type[gw.Editor]]:
    """Announce the editors."""
    return [ConceptProbe, IntervenabilityFinetuning, MultitaskFinetuning, AppendFinetuning]


@gw.hookimpl
def glasswork_explainers() -> list[type[gw.Explainer]]:
    """Announce the explainers."""
    return [Intervenability, NextConcept]
