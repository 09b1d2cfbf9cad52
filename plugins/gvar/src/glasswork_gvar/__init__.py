"""Signed Granger-causal graphs of multivariate time series."""

import glasswork as gw
from glasswork_gvar.family import GVAR
from glasswork_gvar.granger import Granger, var_test
from glasswork_gvar.model import GVARModel
from glasswork_gvar.results import Coefficients, GrangerGraph, SearchReport
from glasswork_gvar.scoring import score
from glasswork_gvar.simulate import Simulation, linear_var, lorenz96, lotka_volterra

GLASSWORK_API = 1

__all__ = [
    "GVAR",
    "Coefficients",
    "GVARModel",
    "Granger",
    "GrangerGraph",
    "SearchReport",
    "Simulation",
    "linear_var",
    "lorenz96",
    "lotka_volterra",
    "score",
    "var_test",
]


@gw.hookimpl
def glasswork_families() -> list[type[gw.Family]]:
    """Announce `gvar`."""
    return [GVAR]


@gw.hookimpl
def glasswork_explainers() -> list[type[gw.Explainer]]:
    """Announce `granger`."""
    return [Granger]
