"""The point of a corpus's convex hull that is nearest to a row.

With q the members less the row, `min |Qu|^2 + (sum(u) - 1)^2` over u >= 0 is solved by a multiple
of the wanted weights, so one non-negative least-squares solve is exact. It runs on a few members at
a time. A matrix product over the whole corpus then finds those that would still lower the residual.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import nnls
from torch import Tensor

import glasswork as gw
from glasswork_cases.corpus import Embedded

Array = NDArray[Any]

# Each member gets one more coordinate, its squared distance times this. Of the many mixtures that
# fit a row inside the hull, that picks the one of the nearest members.
_TIE_BREAK = 1e-5
_OFFERED = 32
_NEGLIGIBLE = 1e-6


def _mix(offsets: Array) -> tuple[Array, Array]:
    """Give the weights of the shortest mixture of (k, H) vectors, and that mixture."""
    system, wanted = np.ones((offsets.shape[1] + 1, len(offsets))), np.zeros(offsets.shape[1] + 1)
    system[:-1], wanted[-1] = offsets.T, 1
    weights = nnls(system, wanted, maxiter=30 * len(offsets))[0]
    weights /= weights.sum()
    return weights, weights @ offsets


class _Row:
    """The search for one row, in units of the distance to its first members."""

    def __init__(self, point: Array, latents: Array, nearest: Array) -> None:
        self.point, self.latents = point.astype(float), latents
        self.nearest = self.last = nearest = nearest[nearest >= 0]
        self.unit = float(np.linalg.norm(latents[nearest[-1]] - self.point)) or 1.0
        self.error, self.gap = np.inf, 0.0
        self._solve(members := np.sort(nearest), self._lifted(members))

    def offsets(self, members: Array) -> Array:
        offsets: Array = (self.latents[members] - self.point) / self.unit
        return offsets

    def _lifted(self, members: Array) -> Array:
        offsets = self.offsets(members)
        return np.column_stack([offsets, _TIE_BREAK * np.einsum("kh,kh->k", offsets, offsets)])

    def _solve(self, members: Array, lifted: Array) -> bool:
        weights, rest = _mix(lifted)
        if better := bool(rest @ rest < self.error):
            self.members, self.rest, self.error = members[weights > 0], rest, float(rest @ rest)
        return better

    def wanted(self) -> int:
        """Say how many members to look at next."""
        return _OFFERED + 2 * len(self.members)

    def prices(self) -> tuple[Array, float]:
        """Give the slope and curvature of a member's inner product with what is left."""
        curvature = self.rest[-1] * _TIE_BREAK / self.unit
        return self.rest[:-1] - 2 * curvature * self.point, curvature

    def offer(self, cheapest: Array) -> bool:
        """Take in these members. Tells whether the residual fell."""
        self.last = cheapest = cheapest[cheapest >= 0]
        members = np.union1d(self.members, cheapest)
        lifted = self._lifted(members)
        self.gap = max(2 * (self.error - (lifted @ self.rest).min()), 0.0)
        return self.gap > 1e-7 * self.error + 1e-15 and self._solve(members, lifted)

    def finish(self, most: int | None) -> tuple[Array, Array]:
        """Give the members and their weights, largest first, without the tie-break's pull."""
        members, weights = self.members, _mix(self.offsets(self.members))[0]
        if most is not None and (weights > _NEGLIGIBLE).sum() > most:
            pool = np.unique(np.concatenate([members, self.nearest, self.last]))
            starts = members[np.argsort(-weights)[:most]], self.nearest[:most]
            chosen, weights = _swap(self.offsets(pool), [np.searchsorted(pool, s) for s in starts])
            members = pool[chosen]
        order = np.argsort(-weights.round(6), kind="stable")[: (weights > _NEGLIGIBLE).sum()]
        return members[order], weights[order] / weights[order].sum()


def _swap(offsets: Array, starts: list[Array]) -> tuple[Array, Array]:
    """From the better start, exchange one member at a time for as long as that helps."""
    tried = [(start, *_mix(offsets[start])) for start in starts]
    chosen, weights, rest = min(tried, key=lambda found: float(found[2] @ found[2]))
    norms, slot, fruitless = np.einsum("kh,kh->k", offsets, offsets), 0, 0
    while fruitless < len(chosen) > 1:
        slot, fruitless = (slot + 1) % len(chosen), fruitless + 1
        others = np.delete(chosen, slot)
        without = _mix(offsets[others])[1]
        along, error = offsets @ without, without @ without
        # What a step towards each member would gain, with the others in their present proportion.
        gains = np.maximum(error - along, 0) ** 2 / np.maximum(norms - 2 * along + error, 1e-300)
        gains[chosen] = -1
        trial = chosen.copy()
        trial[slot] = gains.argmax()
        new_weights, new_rest = _mix(offsets[trial])
        if new_rest @ new_rest < (1 - 1e-6) * (rest @ rest):
            chosen, weights, rest, fruitless = trial, new_weights, new_rest, 0
    return chosen, weights


def decompose(
    points: Tensor, corpus: Embedded, latents: Array, barred: Tensor | None, most: int | None
) -> dict[str, Tensor]:
    """Write (n, H) points as mixtures of at most `most` members, whose vectors are `latents`.

    Gives `members` (filled up with -1), `weights`, `distances`, `shift` (the mixture less the
    point) and `gap`, a bound on how far the squared residual without a cap is above the least.
    """
    first = corpus.cheapest(
        -2 * points, torch.ones_like(points[:, 0]), _OFFERED + (most or 0), barred
    )
    if (first[:, 0] < 0).any():
        raise gw.DataError("The corpus holds one subject, so other_subjects leaves no member.")
    pairs = zip(points.cpu().numpy(), first.cpu().numpy(), strict=True)
    rows = [_Row(point, latents, nearest) for point, nearest in pairs]
    active = list(range(len(rows)))
    while active:
        prices = zip(*(rows[i].prices() for i in active), strict=True)
        slopes, curvatures = (points.new_tensor(np.array(part)) for part in prices)
        count = max(rows[i].wanted() for i in active)
        cheapest = corpus.cheapest(
            slopes, curvatures, count, barred if barred is None else barred[active]
        )
        offers = zip(active, cheapest.cpu().numpy(), strict=True)
        active = [i for i, offer in offers if rows[i].offer(offer[: rows[i].wanted()])]
    shape = len(rows), min(len(latents), latents.shape[1] + 2, most or len(latents))
    members, weights, distances = np.full(shape, -1), np.zeros(shape), np.full(shape, np.nan)
    shift = np.empty(points.shape)
    for i, row in enumerate(rows):
        chosen, shares = row.finish(most)
        offsets, used = row.unit * row.offsets(chosen), slice(len(chosen))
        members[i, used], weights[i, used], shift[i] = chosen, shares, shares @ offsets
        distances[i, used] = np.linalg.norm(offsets, axis=1)
    gap = np.array([row.gap * row.unit**2 for row in rows])
    reals = {"weights": weights, "distances": distances, "shift": shift, "gap": gap}
    return {
        "members": torch.from_numpy(members),
        **{k: points.new_tensor(v) for k, v in reals.items()},
    }
