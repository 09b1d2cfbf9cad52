"""Formulas as plain data: a sum of terms, each a weight times a product of factors.

A factor is `shape(argument) ** power`, and its argument is a variable's number or another sum.
Files hold these as bare tuples, so their layout and the shapes' names must never change.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

SHAPES = ("exp", "expm1", "log", "sin", "cos", "tanh", "logistic", "softplus", "abs")
PLAIN = "id"
_SCALE_FREE = (PLAIN, "log", "abs")  # A scale inside them can be moved out.


class Free(float):
    """A constant that is still to be fitted."""

    __slots__ = ()


class Factor(NamedTuple):
    """`shape(argument) ** power`."""

    shape: str
    argument: "int | Sum"
    power: float = 1.0


class Term(NamedTuple):
    """A weight times a product of factors. With no factor it is a constant."""

    weight: float
    factors: "Product" = ()


Product = tuple[Factor, ...]
Sum = tuple[Term, ...]


def monomial(*variables: int) -> Product:
    """Multiply variables, each as often as it is named."""
    return tuple(Factor(PLAIN, v, float(variables.count(v))) for v in sorted(set(variables)))


def summands(argument: int | Sum) -> Sum:
    """Give an argument as a sum, also if it is a bare variable."""
    return (Term(1.0, monomial(argument)),) if isinstance(argument, int) else argument


def factors_in(terms: Sum) -> Iterator[Factor]:
    """Yield the factors at every depth."""
    for _, factors in terms:
        for factor in map(Factor._make, factors):
            yield factor
            if not isinstance(factor.argument, int):
                yield from factors_in(factor.argument)


def variables_in(terms: Sum) -> set[int]:
    """Give the variables that a formula uses."""
    return {f.argument for f in factors_in(terms) if isinstance(f.argument, int)}


def size(terms: Sum) -> int:
    """Count the numbers, variables and functions that a reader sees."""
    count = 0
    for weight, factors in terms:
        count += not factors or abs(weight) != 1
        for shape, argument, power in factors:
            count += (shape != PLAIN) + (power != 1)
            count += 1 if isinstance(argument, int) else size(argument)
    return max(count, 1)


def constants(terms: Sum, role: str = "weight") -> list[tuple[float, str]]:
    """List the free constants, each with its role: weight, inner, phase or power."""
    found: list[tuple[float, str]] = []
    for weight, factors in terms:
        if type(weight) is Free:
            found.append((weight, "inner" if factors and role == "phase" else role))
        for shape, argument, power in factors:
            if not isinstance(argument, int):
                found += constants(argument, "phase" if shape in ("sin", "cos") else "inner")
            if type(power) is Free:
                found.append((power, "power"))
    return found


def with_constants(terms: Sum, values: Iterable[Any]) -> Sum:
    """Put values in place of the free constants, in the order of `constants`."""
    rest = iter(values)

    def factor(old: Factor) -> Factor:
        shape, argument, power = old
        if isinstance(argument, int):
            return Factor(shape, argument, next(rest)) if type(power) is Free else old
        argument = with_constants(argument, rest)
        return Factor(shape, argument, next(rest) if type(power) is Free else power)

    return tuple(
        Term(next(rest) if type(weight) is Free else weight, tuple(map(factor, factors)))
        for weight, factors in terms
    )


def substituted(terms: Sum, arguments: Mapping[int, int | Sum]) -> Sum:
    """Replace variables by others, or by sums."""
    return tuple(
        Term(
            weight,
            tuple(
                Factor(
                    s, arguments.get(a, a) if isinstance(a, int) else substituted(a, arguments), p
                )
                for s, a, p in factors
            ),
        )
        for weight, factors in terms
    )


def outline(terms: Sum) -> str:
    """Spell a formula's structure, leaving out the values of its free constants."""
    return "+".join(_number(weight) + _product(factors) for weight, factors in terms)


def _number(value: float) -> str:
    return "c" if type(value) is Free else repr(value)


def _product(factors: Product) -> str:
    text = ""
    for shape, argument, power in factors:
        inner = argument if isinstance(argument, int) else outline(argument)
        text += f"*{shape}({inner})^{_number(power)}"
    return text


def _like(value: float, *sources: float) -> float:
    return Free(value) if any(type(source) is Free for source in sources) else float(value)


def scaled(terms: Sum, by: float) -> Sum:
    """Multiply a sum by a number."""
    return tuple(Term(_like(weight * by, weight, by), factors) for weight, factors in terms)


def tidy(terms: Sum) -> Sum:
    """Give the one standard spelling of a formula, with no constant that another makes needless.

    The outer weights may be off afterwards, and so may the intercept; a fit puts them right.
    """
    flat: list[Term] = []
    for weight, factors in terms:
        if weight == 0 and type(weight) is not Free:
            continue
        factors = _merged([new for factor in factors for new in _standard(factor)])
        match factors:
            case (Factor("id", tuple(inner), 1.0),) if type(factors[0].power) is not Free:
                flat += scaled(inner, weight)
            case _:
                flat.append(Term(weight, factors))
    joined: dict[Any, Term] = {}
    for weight, factors in flat:
        if (same := joined.get(factors)) is not None:
            weight = _like(weight + same.weight, weight, same.weight)
        joined[factors] = Term(weight, factors)
    if len(joined) == 1:
        return tuple(joined.values())
    return tuple(sorted(joined.values(), key=lambda t: (not t.factors, _product(t.factors))))


def _merged(factors: list[Factor]) -> Product:
    if len(factors) == 1 and factors[0].power:
        return (factors[0],)
    growth = [f for f in factors if f.shape == "exp"]
    if len(growth) > 1:
        exponent = tidy(tuple(term for f in growth for term in summands(f.argument)))
        factors = [*(f for f in factors if f.shape != "exp"), Factor("exp", exponent)]
    powers: dict[tuple[str, int | Sum], float] = {}
    for shape, argument, power in factors:
        before = powers.get((shape, argument), 0.0)
        powers[shape, argument] = _like(before + power, before, power)
    kept = [Factor(*base, p) for base, p in powers.items() if p != 0 or type(p) is Free]
    return tuple(sorted(kept, key=lambda factor: _product((factor,))))


def _exponential(exponent: Sum) -> list[Factor]:
    """Give exp(exponent), with each multiple of a logarithm as a power."""
    powers, rest = [], []
    for weight, factors in exponent:
        if len(factors) == 1 and factors[0][::2] == ("log", 1):
            powers.append(Factor(PLAIN, factors[0].argument, weight))
        else:
            rest.append(Term(weight, factors))
    return [*powers, Factor("exp", tuple(rest))] if rest else powers


def _standard(factor: Factor) -> Sequence[Factor]:
    shape, argument, power = factor
    if isinstance(argument, int):
        return [factor]
    argument = tidy(argument)
    varying = tuple(term for term in argument if term.factors)
    if not varying:
        return []
    if shape == "exp":
        return _exponential(scaled(varying, power))
    if shape in ("sin", "cos") and varying != argument:
        phase = argument[-1].weight
        argument = (*varying, Term(_like(math.remainder(phase, math.tau), phase)))
        quarters = phase / (math.pi / 2)
        if type(phase) is not Free and abs(quarters - round(quarters)) < 1e-9:
            shape, argument = ("sin", "cos")[(round(quarters) + (shape == "cos")) % 2], varying
    if shape in _SCALE_FREE and all(type(t.weight) is Free for t in argument) and varying[0].weight:
        first, *rest = scaled(argument, 1 / abs(varying[0].weight))
        argument = (Term(float(round(first.weight)), first.factors), *rest)
    if len(argument) == 1 and argument[0].weight == 1 and type(argument[0].weight) is not Free:
        inner = argument[0].factors
        if shape == PLAIN:
            return [Factor(s, a, _like(p * power, p, power)) for s, a, p in inner]
        if len(inner) == 1 and inner[0].shape == PLAIN and (inner[0].power == 1 or shape == "log"):
            return [Factor(shape, inner[0].argument, power)]
    return [Factor(shape, argument, power)]


def build(
    terms: Sum,
    variables: Any,
    shapes: Mapping[str, Callable[[Any], Any]],
    number: Callable[[float], Any] = float,
) -> Any:
    """Compute a formula from tensors, or spell it in SymPy: the same steps serve both."""
    total = number(0.0)
    for weight, factors in terms:
        value = number(weight)
        for shape, argument, power in factors:
            bare = isinstance(argument, int)
            base = (
                variables[argument]
                if bare
                else build(summands(argument), variables, shapes, number)
            )
            base = base if shape == PLAIN else shapes[shape](base)
            value = value * (base if power == 1 else base ** number(power))
        total = total + value
    return total
