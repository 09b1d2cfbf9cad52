"""Values of formulas in NumPy, with their slopes in the free constants."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from glasswork_symbolic.formula import PLAIN, Factor, Free, Product, Sum, factors_in, summands

Array = NDArray[Any]
Traced = tuple[Array, list[Array]]

_MOST_EXPONENT = 150  # A softplus is written log(1 + exp(u)), which overflows past u = 709.

# Each shape, and its slope given its argument and its value.
_SHAPES: dict[str, tuple[Callable[[Array], Array], Callable[[Array, Array], Array]]] = {
    "exp": (np.exp, lambda _, value: value),
    "expm1": (np.expm1, lambda _, value: value + 1),
    "log": (np.log, lambda u, _: 1 / u),
    "sin": (np.sin, lambda u, _: np.cos(u)),
    "cos": (np.cos, lambda u, _: -np.sin(u)),
    "tanh": (np.tanh, lambda _, value: 1 - value * value),
    "logistic": (expit, lambda _, value: value * (1 - value)),
    "softplus": (lambda u: np.maximum(u, 0) + np.log1p(np.exp(-np.abs(u))), lambda u, _: expit(u)),
    "abs": (np.abs, lambda u, _: np.sign(u)),
}


def total(terms: Sum, x: Array) -> Traced:
    """Evaluate a sum at (variables, points). The slopes are in the order of `constants`."""
    result: Any = 0.0
    slopes: list[Array] = []
    for weight, factors in terms:
        value, inner = product(factors, x)
        if type(weight) is Free:
            slopes.append(value)
        slopes += [weight * slope for slope in inner]
        result = result + weight * value
    return (result if terms else np.zeros(x.shape[1:])), slopes


def product(factors: Product, x: Array) -> Traced:
    """Evaluate a product of factors."""
    if not factors:
        return np.ones(x.shape[1:]), []
    result, slopes = _factor(factors[0], x)
    for factor in factors[1:]:
        value, own = _factor(factor, x)
        slopes = [slope * value for slope in slopes] + [slope * result for slope in own]
        result = result * value
    return result, slopes


def _factor(factor: Factor, x: Array) -> Traced:
    shape, argument, power = factor
    inner, slopes = (x[argument], []) if isinstance(argument, int) else total(argument, x)
    base = inner if shape == PLAIN else _SHAPES[shape][0](inner)
    value = base if isinstance(power, float) and power == 1 else _raised(base, power)
    if slopes:
        chain = _chain(factor, inner, base)
        slopes = [slope * chain for slope in slopes]
    if type(power) is Free:
        slopes.append(value * np.log(np.where(base == 0, 1, base)))
    return value, slopes


def _raised(base: Array, power: Any) -> Array:
    if isinstance(power, float) and power in (3, 4, -2, -3):  # Far faster than the general power.
        return _raised(base, power - np.sign(power)) * (base if power > 0 else 1 / base)
    return base ** (float(power) if isinstance(power, float) else power)


def _chain(factor: Factor, inner: Array, base: Array) -> Array:
    shape, _, power = factor
    slope: Any = 1.0 if shape == PLAIN else _SHAPES[shape][1](inner, base)
    chain: Array = slope if power == 1 else slope * power * _raised(base, power - 1)
    return chain


def steepness(factor: Factor, x: Array) -> Array:
    """Give a factor's slope in its own argument."""
    inner = total(summands(factor.argument), x)[0]
    return _chain(
        factor, inner, inner if factor.shape == PLAIN else _SHAPES[factor.shape][0](inner)
    )


def is_safe(terms: Sum, x: Array) -> bool:
    """Tell whether poles, overflows and ends of domains lie clear of where new points will fall.

    They may pass the outermost of these points by as much as that passes the fifth.
    """
    for shape, argument, power in factors_in(terms):
        if shape == "softplus" and total(summands(argument), x)[0].max() > _MOST_EXPONENT:
            return False
        if power > 0 and power % 1 == 0 and shape != "log":
            continue
        parts = [weight * product(factors, x)[0] for weight, factors in summands(argument)]
        base = sum(parts[1:], parts[0])
        if shape not in (PLAIN, "log"):
            base = _SHAPES[shape][0](base)
            parts = [base]
        if all(part.min() >= 0 for part in parts):
            continue
        nearest = np.partition(base if base[0] > 0 else -base, [0, min(4, len(base) - 1)])[:5]
        if not 2 * nearest[0] > nearest[-1]:
            return False
    return True
