"""Formulas as a module, as a Model and in SymPy."""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork_symbolic.formula import Sum, build

if TYPE_CHECKING:
    import sympy

_IN_TORCH: dict[str, Callable[[Tensor], Tensor]] = {
    "exp": torch.exp,
    "expm1": torch.expm1,
    "log": torch.log,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": torch.tanh,
    "logistic": torch.sigmoid,
    "softplus": functools.partial(nn.functional.softplus, threshold=40),
    "abs": torch.abs,
}


def in_sympy(terms: Sum, variables: Sequence[Any]) -> "sympy.Expr":
    """Spell a formula in SymPy, from its parts. No text is parsed."""
    import sympy

    def number(value: float) -> Any:
        return (
            sympy.Integer(int(value)) if value % 1 == 0 and abs(value) < 1e6 else sympy.Float(value)
        )

    def exp(exponent: Any) -> Any:
        """Keep a constant inside. SymPy would move it out, where it may underflow."""
        shift, rest = exponent.as_coeff_Add()
        if abs(shift) > 30:
            exponent = rest + sympy.Rational(*Fraction(f"{float(shift):.15g}").as_integer_ratio())
        return sympy.exp(exponent, evaluate=False)

    shapes = {
        "exp": exp,
        "expm1": lambda u: exp(u) - 1,
        "log": sympy.log,
        "sin": sympy.sin,
        "cos": sympy.cos,
        "tanh": sympy.tanh,
        "logistic": lambda u: 1 / (1 + exp(-u)),
        "softplus": lambda u: sympy.log(1 + exp(u)),
        "abs": sympy.Abs,
    }
    roots = {sympy.Float(half / 2): sympy.Rational(half, 2) for half in (-1, 1)}
    return build(terms, variables, shapes, number).replace(
        lambda part: part.is_Pow and part.exp in roots, lambda part: part.base ** roots[part.exp]
    )


def quoted(name: str) -> str:
    """Put a name in backticks if it could be misread inside a formula."""
    return name if name.isidentifier() else f"`{name}`"


def spelled(terms: Sum, names: Sequence[str]) -> str:
    """Write a formula as one line of text, given the variables' names as they are to be shown."""
    import sympy

    expression = in_sympy(terms, [sympy.Symbol(name) for name in names])
    return str(sympy.sstr(expression, full_prec=False))


@gw.saveable("symbolic.formulas")
class Formulas(nn.Module):
    """Computes formulas of a table's columns, in double precision.

    Attributes:
        formulas: One sum of terms for each output.
        names: The names of the variables.
        columns: The number of columns that come in.
        expand: Turns the columns into the variables, by filling gaps and spreading categories.
        ranges: (2, variables), the lowest and highest values on which the formulas were fitted.
    """

    ranges: Tensor

    def __init__(
        self,
        formulas: Sequence[Sum],
        names: Sequence[str],
        ranges: Any,
        expand: nn.Module | None = None,
        columns: int | None = None,
    ) -> None:
        super().__init__()
        self.formulas, self.names = tuple(formulas), tuple(names)
        self.expand, self.columns = expand or nn.Identity(), columns or len(names)
        self.register_buffer("ranges", torch.as_tensor(ranges, device="cpu").double())

    def variables(self, x: Tensor) -> Tensor:
        """Map (N, columns) to (N, variables)."""
        x = x[:, None] if x.ndim == 1 and self.columns == 1 else x
        if x.shape[1:] != (self.columns,):
            raise gw.DataError(
                f"The formula takes {self.columns} columns, for {gw.listing(self.names)}, but x "
                f"has shape {(*x.shape,)}."
            )
        variables: Tensor = self.expand(x.to(self.ranges.dtype))
        return variables

    def compute(self, variables: Tensor) -> Tensor:
        """Map (N, variables) to (N, formulas)."""
        each, zero = variables.unbind(1), variables[:, :0].sum(1)
        return torch.stack([zero + build(terms, each, _IN_TORCH) for terms in self.formulas], 1)

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, columns) to (N, formulas)."""
        return self.compute(self.variables(x))


@gw.saveable("symbolic.formula_model")
@attrs.frozen(eq=False, repr=False, slots=False, kw_only=True)
class FormulaModel(gw.Model):
    """One formula. It predicts exactly what `expression` spells, one number for each row."""

    @property
    def formulas(self) -> Formulas:
        """The layer that holds the formula."""
        layer: Formulas = self.module.get_submodule("0")  # type: ignore[assignment]
        return layer

    @property
    def expression(self) -> "sympy.Expr":
        """The formula, in `sympy.Symbol`s named as the columns, or as `column=level`."""
        import sympy

        return in_sympy(self.formulas.formulas[0], [*map(sympy.Symbol, self.formulas.names)])

    def __str__(self) -> str:
        return spelled(self.formulas.formulas[0], [*map(quoted, self.formulas.names)])
