"""The settings of the four methods."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs
import torch

import glasswork as gw
from glasswork_symbolic.dynamics import Dynamics
from glasswork_symbolic.formula import SHAPES
from glasswork_symbolic.metamodel import Metamodel


def _several(names: Any) -> tuple[str, ...]:
    """Take one name or many."""
    return tuple(map(str, names if isinstance(names, list | tuple | set) else [names]))


def _shapes(names: Any) -> tuple[str, ...]:
    chosen = tuple(name.strip().lower() for name in _several(names))
    for name in chosen:
        if name not in SHAPES:
            raise gw.SettingsError(gw.unknown("function", name, SHAPES))
    return chosen


def _length(default: int) -> Any:
    doc = "The most numbers, variables and functions in a formula."
    return gw.setting(default, doc, at_least=1, at_most=500)


@attrs.frozen(kw_only=True, eq=False)
class Searching(gw.Method):
    """What all four methods tell the search."""

    functions: Sequence[str] = gw.setting(
        SHAPES, "The functions that may appear, besides powers and ratios.", converter=_shapes
    )
    effort: float = gw.setting(1.0, "Multiplies the search's budget.", above=0, at_most=1000)
    seed: int = gw.setting(0, "Seeds the search, and the choice of rows.", at_least=0)


@attrs.frozen(kw_only=True, eq=False)
class SymbolicMetamodel(Searching, gw.Explainer):
    """A short formula that mimics a model: a sum of products, ratios and compositions.

    After Alaa and van der Schaar, "Demystifying Black-box Models with Symbolic Metamodels"
    (NeurIPS 2019).
    """

    name: ClassVar[str] = "symbolic_metamodel"
    rowwise: ClassVar[bool] = False
    ridges: ClassVar[bool] = False

    target: Any = gw.setting(
        None, "The class or output. By default the second of two, or the one most often predicted."
    )
    length: int = _length(60)
    samples: int = gw.setting(
        1000, "The queries that formulas are fitted to.", at_least=50, at_most=20_000
    )
    fidelity: float = gw.setting(
        0.9, "The held-out R² below which no formula counts as fitting.", above=0, at_most=1
    )

    def explain(self, model: gw.Model, data: gw.Data) -> Metamodel:
        """Query the model on and between the rows, and search."""
        from glasswork_symbolic import mimic

        return mimic.explain(self, model, data)


@attrs.frozen(kw_only=True, eq=False)
class SymbolicPursuit(SymbolicMetamodel):
    """A short formula that mimics a model: a few curves, each of a weighted sum of the columns.

    After Crabbé, Zhang, Zame and van der Schaar, "Learning outside the Black-Box: The pursuit of
    interpretable models" (NeurIPS 2020).
    """

    name: ClassVar[str] = "symbolic_pursuit"
    ridges: ClassVar[bool] = True

    length: int = _length(120)


@attrs.frozen(kw_only=True, eq=False)
class Discovering(Searching, gw.Family):
    """What both methods for differential equations are told."""

    needs: ClassVar[tuple[str, ...]] = ("time",)

    names: Sequence[str] | None = gw.setting(
        None, "Names for the variables of an array.", converter=attrs.converters.optional(_several)
    )
    autonomous: bool = gw.setting(False, "Keep time itself out of the equations.")
    length: int = _length(40)


@attrs.frozen(kw_only=True, eq=False)
class DCode(Discovering):
    """Closed-form ordinary differential equations from noisy trajectories, by the weak form.

    After Qian, Kacprzyk and van der Schaar, "D-CODE: Discovering Closed-form ODEs from Observed
    Trajectories" (ICLR 2022).
    """

    name: ClassVar[str] = "dcode"

    def fit(self, data: gw.Data, device: torch.device) -> Dynamics:
        """Find the rate of change of each variable."""
        from glasswork_symbolic import discovery, fields

        return discovery.discover(self, fields.read(data, self.names, {}), 1).to(device)


@attrs.frozen(kw_only=True, eq=False)
class DCipher(Discovering):
    """Closed-form partial or higher-order differential equations from noisy fields.

    After Kacprzyk, Qian and van der Schaar, "D-CIPHER: Discovery of Closed-form Partial
    Differential Equations" (NeurIPS 2023).
    """

    name: ClassVar[str] = "dcipher"

    space: Mapping[str, Sequence[float]] | None = gw.setting(
        None, "The grid of each axis after time, as {name: positions}. None for trajectories."
    )
    order: int = gw.setting(2, "The highest order of a derivative.", at_least=1, at_most=4)

    def fit(self, data: gw.Data, device: torch.device) -> Dynamics:
        """Find one equation for each variable."""
        from glasswork_symbolic import discovery, fields

        observed = fields.read(data, self.names, {} if self.space is None else self.space)
        return discovery.discover(self, observed, self.order).to(device)
