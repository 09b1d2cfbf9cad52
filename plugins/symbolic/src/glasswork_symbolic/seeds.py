"""Starting formulas, which linear algebra alone can find."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from glasswork_symbolic import calculus
from glasswork_symbolic.calculus import Array
from glasswork_symbolic.formula import PLAIN, Factor, Free, Product, Sum, Term, monomial

_MOST_IN_FULL, _MOST_INNER = 60, 10


def forward(columns: Array, target: Array, most: int) -> list[int]:
    """Choose columns one by one, each the best addition to those before it."""
    norms = np.linalg.norm(columns, axis=1, keepdims=True)
    columns = np.where((norms > 0) & (norms < 1e150), columns / norms, 0)
    left, room = target.copy(), np.ones(len(columns))
    basis, chosen = np.empty((0, len(target))), list[int]()
    while len(chosen) < min(most, len(target) // 2) and left @ left > 1e-13 * (target @ target):
        gains = np.where(room > 1e-10, np.square(columns @ left) / room, 0)
        if not gains.max() > 0:
            break
        chosen.append(int(gains.argmax()))
        new = columns[chosen[-1]] - (basis @ columns[chosen[-1]]) @ basis
        new /= np.linalg.norm(new)
        basis, left = np.vstack([basis, new]), left - (new @ left) * new
        room -= np.square(columns @ new)
    return chosen


def backward(columns: Array, target: Array) -> list[int]:
    """Order columns by dropping the least needed again and again. The last to go comes first."""
    unit = columns / (np.linalg.norm(columns, axis=1, keepdims=True) + 1e-300)
    inverse, pull = np.linalg.inv(unit @ unit.T + 1e-11 * np.eye(len(unit))), unit @ target
    kept, dropped = list(range(len(unit))), list[int]()
    while kept:
        worst = int((np.square(inverse @ pull[kept]) / inverse.diagonal()).argmin())
        inverse = inverse - np.outer(inverse[worst], inverse[worst]) / inverse[worst, worst]
        inverse = np.delete(np.delete(inverse, worst, 0), worst, 1)
        dropped.append(kept.pop(worst))
    return dropped[::-1]


def _orders(columns: Array, degrees: Array, target: Array, most: int) -> Iterator[list[int]]:
    """Yield orders of columns up to each degree: by dropping if they are few, else by adding."""
    yield forward(columns, target, most)
    for degree in np.unique(degrees)[1:]:
        within = np.flatnonzero(degrees <= degree)
        if len(within) <= min(_MOST_IN_FULL, len(target) // 2):
            yield within[backward(columns[within], target)][:most].tolist()
        elif len(within) < len(columns):
            yield within[forward(columns[within], target, most)].tolist()


def _degrees(products: list[Product]) -> Array:
    """Give each monomial's degree. Ratios, roots and logarithms come after the squares."""
    whole = [all(f.shape == PLAIN and f.power in range(9) for f in p) for p in products]
    return np.where(whole, [sum(factor.power for factor in p) for p in products], 2.5)


def sums(products: list[Product], columns: Array, target: Array, most: int) -> Iterator[Sum]:
    """Yield sparse sums of the products, of each length up to `most`."""
    for order in _orders(columns, _degrees(products), target, most):
        for count in range(1, len(order) + 1):
            yield tuple(Term(Free(1), products[i]) for i in order[:count])


def paired(columns: Array, known: Array) -> Iterator[tuple[Sum, Array]]:
    """Yield the errors of each pair of columns: alone, and then beside a constant term.

    `known` has the constant's column and the target.
    """
    one, target = known[0] / np.linalg.norm(known[0]), known[1]
    norms = np.linalg.norm(columns, axis=1, keepdims=True)
    unit = np.where(norms > 0, columns / norms, 0)
    shared, pull, level = (unit @ unit.T).astype(float), unit @ target, unit @ one
    error = target @ target
    for base in ((), (Term(Free(1)),)):
        if base:
            shared -= np.outer(level, level)
            pull, error = pull - level * (one @ target), error - (one @ target) ** 2
        own = shared.diagonal()[:, None]
        room = own.T - shared * shared / own
        gain = pull[:, None] ** 2 / own + np.square(pull - shared * (pull[:, None] / own)) / room
        yield base, np.where((room > 1e-4) & (own > 1e-4), abs(error - gain), np.inf)


def _paths(columns: Array, degrees: Array, target: Array, most: int) -> Iterator[dict[int, float]]:
    """Yield the weights of sparse fits that are much better than any shorter one."""
    scale = np.linalg.norm(columns, axis=1)
    if not (np.isfinite(target).all() and np.isfinite(scale).all()):
        return
    best: dict[int, tuple[float, dict[int, float]]] = {}
    for order in _orders(columns, degrees, target, most):
        unit = columns[order].T / (scale[order] + 1e-300)
        triangle = np.asarray(np.linalg.qr(np.c_[unit, target], "r"))
        for count in range(1, len(order) + 1):
            weights = np.linalg.lstsq(triangle[:count, :count], triangle[:count, -1])[0]
            needed = np.flatnonzero(abs(weights) > 1e-5 * abs(weights).max())
            error = np.square(triangle[count:, -1]).sum()
            if error < best.get(len(needed), (np.inf,))[0]:
                best[len(needed)] = error, {order[i]: weights[i] / scale[order[i]] for i in needed}
    before = np.inf
    for count, (error, found) in sorted(best.items()):
        if error < 0.3 * before or count == max(best):
            before = error
            yield found


class Link(NamedTuple):
    """A function that may give the answers, their inverse under it, and weights for errors."""

    shape: str
    power: float
    inverse: Array
    weights: Array

    def of(self, argument: Sum) -> Sum:
        """Apply the function to a formula."""
        return (Term(Free(1), (Factor(self.shape, argument, self.power),)),)


def links(y: Array, shapes: Collection[str]) -> list[Link]:
    """List the links that these answers allow."""
    found = [Link("log", 1.0, np.exp(y), np.exp(-y / 2))] if np.ptp(y) < 20 else []
    if y.min() > 0 or y.max() < 0:
        found = [
            Link("exp", 1.0, np.log(abs(y)), np.sqrt(abs(y))),
            Link(PLAIN, -1.0, 1 / y, y * y),
            Link(PLAIN, 0.5, y * y, np.ones_like(y)),
            Link("logistic", 1.0, logit(y), y * (1 - y)),
            *found,
        ]
    usable = [link for link in found if np.isfinite(np.square(link.inverse * link.weights).sum())]
    return [link for link in usable if link.shape == PLAIN or link.shape in shapes]


def linked(products: list[Product], x: Array, y: Array, shapes: Collection[str]) -> Iterator[Sum]:
    """Yield functions of a sparse sum, and ratios of two, that a change of `y` makes linear."""
    products = [p for p in products if np.isfinite(calculus.product(p, x)[0]).all()]
    columns = np.array([calculus.product(factors, x)[0] for factors in products])
    degrees = _degrees(products)

    def inner(weights: dict[int, float], start: int = 0) -> Sum:
        chosen = [i for i in weights if 0 <= i - start < len(products)]
        return tuple(Term(Free(weights[i]), products[i - start]) for i in chosen)

    for link in links(y, shapes):
        weighted = columns * link.weights, degrees, link.inverse * link.weights
        yield from (link.of(inner(weights)) for weights in _paths(*weighted, _MOST_INNER))

    # y (1 + Q) = P is linear in both sums.
    both = np.vstack([columns, -y * columns[1:]])
    for weights in _paths(both, np.r_[degrees, degrees[1:]], y, _MOST_INNER):
        below = inner({i + 1: w for i, w in weights.items() if i >= len(products)}, len(products))
        ratio = Factor(PLAIN, inner(weights)), Factor(PLAIN, (*below, Term(Free(1))), -1.0)
        yield (Term(Free(1), ratio),)

    # A product of powers, times an exponential, is linear in the logarithms.
    positive = [v for v in range(len(x)) if x[v].min() > 0]
    logs = np.log(x[positive])
    for some in {1, len(columns) if "exp" in shapes else 1}:
        both, ranks = np.vstack([logs, columns[:some]]), np.r_[[0.5] * len(logs), degrees[:some]]
        for weights in _paths(both, ranks, np.log(abs(y)), _MOST_INNER):
            powers = [
                monomial(v)[0]._replace(power=_snapped(weights[i]))
                for i, v in enumerate(positive)
                if i in weights
            ]
            yield (Term(Free(1), (*powers, Factor("exp", inner(weights, len(positive))))),)


def _snapped(power: float) -> float:
    return round(2 * power) / 2 if abs(round(2 * power) - 2 * power) < 0.02 else Free(power)


def directions(x: Array, left: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Yield weights of (variables, points) along which the errors `left` may be a curve.

    They are the mean slope, the two principal Hessian directions (Li, 1992) and a random one.
    """
    scale = x.std(1) + 1e-300
    centred = (x - x.mean(1, keepdims=True)) / scale[:, None]
    spread, axes = np.linalg.eigh(centred @ centred.T / x.shape[1])
    whiten = axes / np.sqrt(spread + 0.01)
    white = whiten.T @ centred
    bends, along = np.linalg.eigh((white * (left - left.mean())) @ white.T)
    for direction in (white @ left, *along.T[np.argsort(-abs(bends))[:2]], rng.normal(size=len(x))):
        weights = whiten @ direction
        yield np.where(abs(weights) > 0.1 * abs(weights).max(), weights, 0) / scale
