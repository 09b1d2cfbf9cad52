"""Survival clustering with prototypes, for Glasswork.

The modules `metrics` and `simulate` are public too.
"""

import glasswork as gw
from glasswork_vadesc.family import VaDeSC
from glasswork_vadesc.model import SurvivalModel
from glasswork_vadesc.prototypes import Prototypes, Subgroups
from glasswork_vadesc.report import SurvivalReport

GLASSWORK_API = 1

__all__ = [
    "Prototypes",
    "Subgroups",
    "SurvivalModel",
    "SurvivalReport",
    "VaDeSC",
]


@gw.hookimpl
def glasswork_families() -> list[type[gw.Family]]:
    """Announce `vadesc`."""
    return [VaDeSC]


@gw.hookimpl
def glasswork_explainers() -> list[type[gw.Explainer]]:
    """Announce `prototypes`."""
    return [Prototypes]
