"""Activations kept from the pass that chooses a layer, so that the body need not run again."""

from typing import Any

from torch import Tensor

import glasswork as gw
from glasswork.kit import Site
from glasswork_interventions import study
from glasswork_interventions.model import Cut


class Recording:
    """The rows at each candidate layer, in the order in which they were read.

    A layer is left out if more than its activation crosses the cut, and the largest go once the
    budget is spent. All go if the inputs differ in shape.
    """

    def __init__(self, network: gw.Model, first: Any, places: list[Site]) -> None:
        states = {site: network.split(site.layer)[0](first) for site in places}
        self.states = {site: state for site, state in states.items() if state.alone}
        self.cuts: dict[Site, list[Cut]] = {site: [] for site in self.states}
        self.bytes = dict.fromkeys(self.states, 0)
        self.shapes = gw.tree.shapes(first)

    def cut(self, site: Site, x: Any, value: Tensor) -> Cut | None:
        """Copy what a layer returned for the inputs `x`, if that layer is still kept."""
        if gw.tree.shapes(x) != self.shapes:
            self.cuts.clear()
        if site not in self.cuts:
            return None
        value = site.rows_first(value, gw.tree.count(x)).clone()
        return Cut.at(self.states[site].replace(value), site, x)

    def add(self, site: Site, cut: Cut | None) -> None:
        """Keep a cut, once its pass has succeeded."""
        if cut is not None and site in self.cuts:
            self.cuts[site].append(cut)
            self.bytes[site] += sum(leaf.nbytes for leaf in gw.tree.leaves(cut))
        while sum(self.bytes[kept] for kept in self.cuts) > study.CACHE_BYTES:
            del self.cuts[max(self.cuts, key=self.bytes.__getitem__)]

    def take(self, site: Site) -> Cut | None:
        """Give all rows at one layer, if they were kept, and free the rest."""
        cuts = self.cuts.get(site)
        self.cuts.clear()
        return gw.tree.concat(cuts) if cuts else None
