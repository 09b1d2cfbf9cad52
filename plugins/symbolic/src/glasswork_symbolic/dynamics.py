"""Differential equations that were found, as a Model, and their report."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import glasswork as gw
from glasswork_symbolic.model import Formulas, in_sympy

if TYPE_CHECKING:
    import pandas as pd
    import sympy
    from matplotlib.figure import Figure

# A derivative of a product of variables: their numbers, and its order along each axis.
Slope = tuple[tuple[int, ...], tuple[int, ...]]


def slope_name(slope: Slope, names: Sequence[str], axes: Sequence[str]) -> str:
    """Write a derivative as `du/dt`, `d2u/dx2` or `d(u*u)/dx`, and one of order 0 as `u`."""
    variables, orders = slope
    above = "*".join(names[v] for v in variables)
    below = "".join(
        f"d{axis}{k if k > 1 else ''}" for axis, k in zip(axes, orders, strict=True) if k
    )
    above = f"({above})" if len(variables) > 1 else above
    return f"d{sum(orders) if sum(orders) > 1 else ''}{above}/{below}" if below else above


@gw.saveable("symbolic.dynamics_report")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class DynamicsReport(gw.Explanation):
    """The equations, how well they fit, and their solution beside some of the data.

    Attributes:
        table: Each equation and its closest rivals, with `misfit`, `odds` and `fits`.
        cautions: Reasons to doubt equations that fit.
        names: The variables.
        axes: Time, and the axes of space.
        patches: For a few stretches of the data: the run's label, the positions along each axis,
            and the (variables, *grid) data and solution.
    """

    table: "pd.DataFrame"
    cautions: tuple[str, ...]
    names: tuple[str, ...]
    axes: tuple[str, ...]
    patches: tuple[tuple[str, tuple[NDArray[Any], ...], NDArray[Any], NDArray[Any]], ...]

    @property
    def fits(self) -> bool:
        """Whether every equation leaves only noise, and explains more than chance would."""
        return bool(self.table["fits"][self.table["chosen"]].all())

    def __repr__(self) -> str:
        chosen = self.table[self.table["chosen"]]
        lines = [
            text if fits else f"No short equation fits. The closest (misfit {misfit:.3g}): {text}"
            for text, fits, misfit in chosen[["equation", "fits", "misfit"]].to_numpy()
        ]
        return "\n".join([*lines, *self.cautions])

    def to_frame(self) -> "pd.DataFrame":
        """List the equations, each followed by its closest rivals."""
        return self.table.copy()

    def draw(self, figure: "Figure", *args: Any, **options: Any) -> None:
        """Draw the equations' solution and the data."""
        from glasswork_symbolic import plot

        (plot.trajectories if len(self.axes) == 1 else plot.fields)(self, figure)

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield the equations, the picture and the table."""
        yield from repr(self).split("\n")
        yield self.draw
        yield self.to_frame()


@gw.saveable("symbolic.dynamics")
@attrs.frozen(eq=False, repr=False, slots=False, kw_only=True)
class Dynamics(gw.Model):
    """Differential equations. It predicts their right-hand sides, (rows, equations).

    Its columns are the variables, then whichever axes and derivatives those sides use.

    Attributes:
        variables: The names of the variables.
        axes: The names of time and of the axes of space.
        leads: The derivative on the left of each equation.
        slopes: The derivatives among the columns.
    """

    module: Formulas = attrs.field(kw_only=False)
    report: DynamicsReport | None = None
    variables: tuple[str, ...]
    axes: tuple[str, ...]
    leads: tuple[Slope, ...]
    slopes: tuple[Slope, ...]

    @property
    def fits(self) -> bool:
        """Whether every equation leaves only noise, and explains more than chance would."""
        return self.report is not None and self.report.fits

    def __str__(self) -> str:
        return repr(self.report or self)

    def _derivative(self, slope: Slope) -> "sympy.Expr":
        import sympy

        axes = [*map(sympy.Symbol, self.axes)]
        inner = sympy.Mul(*(sympy.Function(self.variables[v])(*axes) for v in slope[0]))
        return sympy.Derivative(inner, *((a, k) for a, k in zip(axes, slope[1], strict=True) if k))

    def _sides(self, variables: list[Any]) -> "list[sympy.Expr]":
        import sympy

        axes = self.module.names[len(variables) : len(self.module.names) - len(self.slopes)]
        columns = [*variables, *map(sympy.Symbol, axes), *map(self._derivative, self.slopes)]
        return [in_sympy(terms, columns) for terms in self.module.formulas]

    @property
    def expression(self) -> "sympy.ImmutableMatrix":
        """The right-hand sides as a column, with a `sympy.Symbol` for each variable and axis."""
        import sympy

        return sympy.ImmutableMatrix(self._sides([*map(sympy.Symbol, self.variables)]))

    @property
    def equations(self) -> "list[sympy.Eq]":
        """The whole equations, with each variable as a function of the axes, for `sympy.dsolve`."""
        import sympy

        axes = [*map(sympy.Symbol, self.axes)]
        sides = self._sides([sympy.Function(name)(*axes) for name in self.variables])
        return [
            sympy.Eq(self._derivative(lead), side, evaluate=False)
            for lead, side in zip(self.leads, sides, strict=True)
        ]

    def solve(self, start: Any, time: Any) -> Tensor:
        """Integrate ordinary differential equations.

        Args:
            start: The state at `time[0]`, or one such row for each run. It has each variable's
                value and then its derivatives below the equation's order: `[u, du/dt]`. A
                dict, Series or frame is matched by those names.
            time: The times at which the solution is wanted, in order.

        Returns:
            (steps, variables), or (runs, steps, variables).
        """
        from scipy.integrate import solve_ivp

        from glasswork_symbolic import fields

        state: list[Slope] = [((v,), (k,)) for (v,), orders in self.leads for k in range(orders[0])]
        if len(self.axes) > 1 or not set(self.slopes) <= set(state):
            raise gw.ModelError(
                "solve integrates ordinary equations with their highest derivatives on the left. "
                "Give these .equations to a solver that suits them."
            )
        names = [slope_name(slope, self.variables, self.axes) for slope in state]
        start, time = fields.state(start, names), fields.numbers(time, "time")
        steps = np.diff(time) if time.ndim == 1 and np.isfinite(time).all() else np.empty(0)
        if not len(steps) or abs(np.sign(steps).sum()) != len(steps):
            raise gw.DataError("time must be two or more distinct numbers, in order.")
        values = [state.index(((v,), (0,))) for v in range(len(self.variables))]
        clock = [len(state)] * (self.axes[0] in self.module.names)
        columns = [*values, *clock, *map(state.index, self.slopes)]
        last = [i - 1 for i in (*values[1:], len(state))]

        def rates(t: float, flat: NDArray[Any]) -> NDArray[Any]:
            now = flat.reshape(-1, len(state))
            change = np.roll(now, -1, 1)
            inputs = torch.from_numpy(np.c_[now, np.full(len(now), t)][:, columns])
            change[:, last] = self.module.compute(inputs).numpy()
            if not np.isfinite(change).all():
                raise gw.ModelError(f"The solution leaves the equations' domain at time {t:g}.")
            return change.ravel()

        tolerance = 1e-10 * float(self.module.ranges[:, : len(values)].abs().amax(0).min() or 1)
        solved = solve_ivp(
            rates, (time[0], time[-1]), start.ravel(), "LSODA", time, rtol=1e-8, atol=tolerance
        )
        if not solved.success:
            raise gw.ModelError(f"The equations cannot be integrated that far: {solved.message}")
        path = solved.y.reshape(*start.shape, len(time))[..., values, :]
        return torch.from_numpy(path.swapaxes(-1, -2).copy()).to(self.device)
