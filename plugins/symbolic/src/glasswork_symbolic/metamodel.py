"""The result of mimicking a model with a formula."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork_symbolic.formula import size, variables_in
from glasswork_symbolic.model import FormulaModel

if TYPE_CHECKING:
    import pandas as pd
    import sympy
    from matplotlib.figure import Figure


@gw.saveable("symbolic.metamodel")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Metamodel(gw.Explanation):
    """Formulas that mimic a model, from the shortest to the closest, and the one that is chosen.

    Attributes:
        models: The formulas.
        fidelities: The R² of each against the model, on rows that the search never saw.
        overall: The R² of each on all rows that the model was asked about, seen or not.
        chosen: The position of the chosen one.
        needed: The fidelity below which a formula does not count as fitting.
        label: The name of the class or output that is mimicked.
        rows: Some of the held-out rows, as a (rows, columns) matrix.
        answers: The model's output for them.
    """

    models: tuple[FormulaModel, ...]
    fidelities: tuple[float, ...]
    overall: tuple[float, ...] = ()
    chosen: int
    needed: float
    label: str
    rows: Tensor
    answers: Tensor

    @property
    def model(self) -> FormulaModel:
        """The chosen formula, as a Model."""
        return self.models[self.chosen]

    @property
    def expression(self) -> "sympy.Expr":
        """The chosen formula, in SymPy."""
        return self.model.expression

    @property
    def fidelity(self) -> float:
        """The chosen formula's R² on held-out rows."""
        return self.fidelities[self.chosen]

    @property
    def fits(self) -> bool:
        """Whether the chosen formula is close enough to stand for the model.

        It must be so on all rows too, as those held out may lack the rare ones where it fails.
        """
        return self._worst[self.chosen] >= self.needed

    @property
    def _worst(self) -> list[float]:
        return [*map(min, self.fidelities, self.overall or self.fidelities)]

    @property
    def lengths(self) -> list[int]:
        """How many numbers, variables and functions each formula has."""
        return [size(model.formulas.formulas[0]) for model in self.models]

    def at(self, length: int) -> Self:
        """Choose the longest formula within a length instead."""
        within = [i for i, own in enumerate(self.lengths) if own <= length]
        if not within:
            raise gw.SettingsError(
                f"The shortest formula has length {self.lengths[0]}, not {length}."
            )
        return attrs.evolve(self, chosen=within[-1])

    def __repr__(self) -> str:
        formula = f"{self.label} = {self.model}"
        held_out = f"R² {self.fidelity:.6g} on {self.diagnostics['held_out_rows']} held-out rows"
        if self.fits:
            return f"{formula}\n{held_out}"
        if self.fidelity >= self.needed:
            held_out += f", but {self._worst[self.chosen]:.6g} on all rows"
        others = max(self._worst) >= self.needed
        verdict = "This formula does not fit" if others else "No short formula fits"
        return (
            f"{verdict}: {held_out}, below {self.needed:g}. Do not read it as the model.\n{formula}"
        )

    def _slopes(self, x: Any) -> tuple[Tensor, Tensor, Any]:
        """Give the rows' variables, the formula's slopes in them, and the rows' ids."""
        data, formulas = gw.Data.of(self.rows if x is None else x), self.model.formulas
        matrix = torch.cat([batch.x for batch in self.model.batches(data)])
        variables = formulas.variables(matrix).detach().requires_grad_()
        return variables, _gradient(formulas.compute(variables), variables), data.get("ids")

    @torch.enable_grad()
    def importance(self, x: Any = None) -> "pd.DataFrame":
        """Give the formula's slope in each variable at each row, in the user's units.

        Args:
            x: Rows as the model takes them. By default some that were held out.
        """
        import pandas as pd

        _, slopes, ids = self._slopes(x)
        return pd.DataFrame(slopes.detach().numpy(), ids, list(self.model.formulas.names))

    @torch.enable_grad()
    def interactions(self, x: Any = None) -> "pd.DataFrame":
        """Give the second derivatives in the variables that the formula uses.

        `.loc[id]` is the square table of one row.

        Args:
            x: Rows as the model takes them. By default some that were held out.
        """
        import pandas as pd

        variables, slopes, ids = self._slopes(x)
        used = sorted(variables_in(self.model.formulas.formulas[0]))
        names = [self.model.formulas.names[v] for v in used]
        second = variables.new_empty(len(ids), len(used), len(used))
        for position, v in enumerate(used):
            second[:, position] = _gradient(slopes[:, v], variables)[:, used].detach()
        index = pd.MultiIndex.from_product([ids, names], names=["row", "variable"])
        return pd.DataFrame(second.flatten(0, 1).numpy(), index, names)

    def to_frame(self) -> "pd.DataFrame":
        """List the formulas, with their lengths and held-out fidelities."""
        import pandas as pd

        table = {
            "length": self.lengths,
            "fidelity": self.fidelities,
            "chosen": [i == self.chosen for i in range(len(self.models))],
            "formula": [str(model) for model in self.models],
        }
        return pd.DataFrame(table)

    def draw(self, figure: "Figure", *args: Any, **options: Any) -> None:
        """Draw length against fidelity, formula against model, and what the formula depends on."""
        from glasswork_symbolic import plot

        plot.metamodel(self, figure)

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield the formula with its verdict, the picture and the table."""
        yield from repr(self).split("\n")
        yield self.draw
        yield self.to_frame()


def _gradient(values: Tensor, variables: Tensor) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(variables)
    return torch.autograd.grad(values.sum(), variables, create_graph=True, materialize_grads=True)[
        0
    ]
