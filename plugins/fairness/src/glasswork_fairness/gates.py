"""Trying units out: gates that close them, and what closing each would do."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glasswork import kit
from glasswork_fairness.groups import Floats
from glasswork_fairness.passes import Passes
from glasswork_fairness.units import Site, hooked

Closed = NDArray[np.bool_]

_AJAR = 1e-3  # A gate that is quite shut would hide, behind a ReLU, what its unit would do.


def gradients(total: Tensor, leaves: Sequence[Tensor], again: bool = False) -> list[Tensor]:
    """Differentiate, in single precision or more. A leaf that does not matter gets zeros."""
    if total.requires_grad and leaves:
        found = list(torch.autograd.grad(total, leaves, retain_graph=again, materialize_grads=True))
    else:
        found = [torch.zeros_like(leaf) for leaf in leaves]
    return list(map(kit.wide, found))


class Gates:
    """A gate on the preactivation of each unit. Units are numbered through all of the sites."""

    def __init__(self, sites: Sequence[Site], passes: Passes) -> None:
        self.sites, self.passes = sites, passes
        self.sizes = [site.size for site in sites]
        self.size = sum(self.sizes)

    def by_site(self, values: Any) -> list[Any]:
        """Split an array with an entry for each unit."""
        return np.split(values, np.cumsum(self.sizes)[:-1])

    def _open(self, closed: Closed) -> list[Tensor]:
        model = self.passes.model
        gates = torch.tensor(~closed[None], dtype=model.dtype, device=model.device)
        return list(gates.split(self.sizes, 1))

    def scores(self, closed: Closed) -> tuple[Floats, float]:
        """Give the log-odds and the drift with these units pruned."""
        pairs = zip(self.sites, self._open(closed), self.by_site(closed), strict=True)
        used = [(site, gate) for site, gate, own in pairs if own.any()]
        sites = [site for site, _ in used]
        with hooked(sites, lambda i, z: z.mul_(sites[i].spread(used[i][1], z))):
            return self.passes.scores()

    def effects(self, closed: Closed, rows: int, seed: int) -> NDArray[np.float32]:
        """Give how switching a unit moves each of the first rows, to first order.

        The shape is (1, rows, units) for the log-odds. Where the model has other classes or labels,
        a second table holds the probe of their drift.
        """
        gates, others = [gate.clamp(min=_AJAR) for gate in self._open(closed)], self.passes.others
        signs = others.signs(seed) if others else None
        effects = gates[0].new_empty((2 if others else 1, rows, self.size), dtype=torch.float32)

        def fill(run: Callable[[], Tensor], part: slice) -> None:
            own = [gate.expand(part.stop - part.start, -1).requires_grad_() for gate in gates]
            with hooked(self.sites, lambda i, z: z * self.sites[i].spread(own[i], z)):
                totals = [self.passes.score(output := run()).sum()]
            if others and signs is not None:
                totals.append(others.probe(output, signs[part]))
            for table, total in zip(effects, totals, strict=True):
                table[part] = torch.cat(gradients(total, own, again=total is not totals[-1]), 1)

        list(self.passes.each(fill, slice(0, rows)))
        return effects.nan_to_num_(0, 0, 0).mul_((0.5 - torch.cat(gates, 1)).sign()).cpu().numpy()

    def influence(self, closed: Closed, weights: Floats) -> Floats:
        """Give Eq. 7.5 for the proxy that has these weights of the rows."""
        gates = self._open(closed)
        shifts = [torch.zeros_like(gate).requires_grad_() for gate in gates]
        weight = torch.tensor(weights, dtype=torch.float32, device=gates[0].device)

        def change(i: int, z: Tensor) -> Tensor:
            return (z + self.sites[i].spread(shifts[i], z)) * self.sites[i].spread(gates[i], z)

        def part_of(run: Callable[[], Tensor], part: slice) -> Tensor:
            return torch.cat(
                gradients((weight[part] * self.passes.score(run()).sigmoid()).sum(), shifts), 1
            )[0]

        with hooked(self.sites, change):
            total = sum(self.passes.each(part_of), torch.zeros((), device=weight.device))
        return (total.cpu().double() / len(weights)).numpy()
