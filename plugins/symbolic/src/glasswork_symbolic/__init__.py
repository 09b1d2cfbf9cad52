"""Turn a model, or noisy trajectories, into an equation."""

import glasswork as gw
from glasswork_symbolic.dynamics import Dynamics, DynamicsReport
from glasswork_symbolic.metamodel import Metamodel
from glasswork_symbolic.model import FormulaModel
from glasswork_symbolic.settings import DCipher, DCode, SymbolicMetamodel, SymbolicPursuit

GLASSWORK_API = 1

__all__ = [
    "DCipher",
    "DCode",
    "Dynamics",
    "DynamicsReport",
    "FormulaModel",
    "Metamodel",
    "SymbolicMetamodel",
    "SymbolicPursuit",
]


@gw.hookimpl
def glasswork_explainers() -> list[type[gw.Explainer]]:
    """Announce `symbolic_metamodel` and `symbolic_pursuit`."""
    return [SymbolicMetamodel, SymbolicPursuit]


@gw.hookimpl
def glasswork_families() -> list[type[gw.Family]]:
    """Announce `dcode` and `dcipher`."""
    return [DCode, DCipher]
