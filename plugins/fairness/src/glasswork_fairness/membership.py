"""Each row's chance of being in each group, as far as the changing layers can tell it.

A push on a small group's own rows teaches a network those rows. A push on every row that looks like
them, in proportion to this chance, is the same in expectation and carries over to new rows.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from glasswork_fairness.groups import Floats
from glasswork_fairness.objective import logistic, sigmoid, standardised
from glasswork_fairness.passes import Passes
from glasswork_fairness.units import Site

_WIDEST, _MOST_VALUES = 1024, 2**24  # Of one layer's inputs.
_PLENTY = 2000  # Rows of a group, past which they are too many to be learnt by heart.
_FURTHEST = 4  # Standard deviations. A rare category would otherwise speak for its own rows.
_RIDGES = np.geomspace(1e-4, 10, 11)


def chances(passes: Passes, sites: Sequence[Site], groups: Floats) -> Floats:
    """Give the (groups, rows) chances of the first rows, from probes at up to three of the sites.

    `groups` is their indicator. It is itself the answer if all groups are large, or
    all sites too wide.
    """
    rows = groups.shape[1]
    sites = [site for site in sites if site.width <= min(_WIDEST, _MOST_VALUES // rows)]
    sites = list(dict.fromkeys(sites[:1] + sites[len(sites) // 2 :][:1] + sites[-1:]))
    if not sites or groups.sum(1).min() >= _PLENTY:
        return groups
    guesses = np.stack([_left_out(x, groups.T) for x in _inputs(passes, sites, rows)]).T
    found, ones = [], np.ones(rows)
    for own, guess in zip(groups, guesses, strict=True):
        features = np.stack([ones, *(standardised(column)[0] for column in guess.T)])
        found.append(sigmoid(logistic(features, own, ones, 0.01) @ features))
    return np.stack(found)


@torch.no_grad()
def _inputs(passes: Passes, sites: Sequence[Site], rows: int) -> list[Floats]:
    """Give each site's (rows, width) inputs, averaged over positions."""
    tables = {site: np.zeros((rows, site.width)) for site in sites}

    def one(run: Callable[[], Tensor], part: slice) -> None:
        def read(site: Site, x: Tensor) -> None:
            if len(x := site.pooled(x)) == part.stop - part.start:
                tables[site][part] = x.float().nan_to_num(0, 0, 0).cpu().numpy()

        with ExitStack() as stack:
            for site in sites:
                hook = site.layer.register_forward_pre_hook(
                    lambda _, x, site=site: read(site, x[0]) if x else None
                )
                stack.enter_context(hook)
            run()

    list(passes.each(one, slice(0, rows)))
    return list(tables.values())


def _left_out(x: Floats, targets: Floats) -> Floats:
    """Predict each row's targets from the other rows, by the ridge regression that does it best."""
    x = np.clip((x - x.mean(0)) / (x.std(0) + 1e-12), -_FURTHEST, _FURTHEST)
    x, centred = x - x.mean(0), targets - targets.mean(0)
    variances, axes = np.linalg.eigh(x.T @ x)
    x = x @ axes
    squares, products = x**2, x.T @ centred

    def residuals(ridge: float) -> Floats:
        inverse = 1 / (variances[:, None] + ridge * len(x))
        left: Floats = (centred - x @ (products * inverse)) / (1 - squares @ inverse)
        return left

    guesses: Floats = centred - min(map(residuals, _RIDGES), key=lambda left: (left**2).sum())
    return guesses
