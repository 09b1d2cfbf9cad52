"""A logistic or linear regression that mimics a model's output."""

from typing import Any, NamedTuple, Self

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import glasswork as gw
from glasswork import kit

_PRIOR_VARIANCE, _MOST_TERMS = 100.0, 10_000


class Table(NamedTuple):
    """(N, columns) numbers and codes of categories, with NaN for gaps."""

    cells: Tensor
    columns: gw.Columns


@attrs.frozen(eq=False)
class Terms:
    """A table as the terms of a regression. Each category is set against the commonest level.

    Attributes:
        encoder: Fills gaps, spreads categories and standardises.
        kept: The encoder's outputs that are terms.
        names: Their names.
        steps: A typical change of each: a standard deviation, or 1 where it is only 0 or 1.
    """

    encoder: kit.TableEncoder
    kept: list[int]
    names: tuple[str, ...]
    steps: Tensor

    @classmethod
    def of(cls, table: Table) -> Self:
        """Find the terms that vary."""
        width = sum(len(table.columns.levels.get(name, "1")) for name in table.columns.names)
        if width > _MOST_TERMS:
            raise gw.DataError(
                f"The surrogate would have {width} terms; the most is {_MOST_TERMS}."
            )
        encoder, names, start = kit.TableEncoder.fit(*table), list[str | None](), 0
        for name in table.columns.names:
            if levels := table.columns.levels.get(name):
                usual = levels[int(encoder.mean[start : start + len(levels)].argmax())]
                names += [None if v == usual else f"{name}: {v} against {usual}" for v in levels]
            else:
                names.append(name)
            start = len(names)
        wide = encoder.expand(table.cells)
        varies = (wide != wide[0]).any(0)
        kept = [i for i, name in enumerate(names) if name is not None and varies[i]]
        if not kept:
            raise gw.DataError("The rows are all the same, so there is nothing to map.")
        switches = ((wide == 0) | (wide == 1) | (wide == encoder.mean)).all(0)
        steps = encoder.scale.masked_fill(switches, 1)[kept].double()
        return cls(encoder, kept, tuple(str(names[i]) for i in kept), steps)

    def design(self, table: Table) -> NDArray[np.float64]:
        """Give (N, terms + 1): the standardised terms, and a column of ones."""
        terms = self.encoder(table.cells)[:, self.kept].double().numpy()
        return np.column_stack([terms, np.ones(len(terms))])

    def slopes(self, weights: NDArray[np.float64]) -> Tensor:
        """Convert the design's weights to slopes for one of the user's units."""
        return torch.from_numpy(weights[:-1]) / self.encoder.scale[self.kept]


def fit(design: NDArray[np.float64], output: NDArray[np.float64], logistic: bool) -> Any:
    """Regress probabilities or values on a design. A weak penalty keeps the weights finite."""
    from scipy import optimize, special

    penalty = np.append(np.full(design.shape[1] - 1, 1 / _PRIOR_VARIANCE), 0)
    if not logistic:
        return np.linalg.solve(design.T @ design + np.diag(penalty), design.T @ output)

    def objective(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        odds = design @ weights
        loss = (np.logaddexp(0, odds) - output * odds).sum() + penalty @ weights**2 / 2
        return loss, design.T @ (special.expit(odds) - output) + penalty * weights

    start = np.zeros(design.shape[1])
    return optimize.minimize(objective, start, jac=True, method="L-BFGS-B", tol=1e-11).x


def predict(design: NDArray[np.float64], weights: NDArray[np.float64], logistic: bool) -> Any:
    """Give the surrogate's probabilities or values."""
    from scipy import special

    return special.expit(design @ weights) if logistic else design @ weights


def fidelity(said: NDArray[np.float64], output: NDArray[np.float64], logistic: bool) -> Any:
    """Compare the surrogate with the model: R², and how often both fall on one side of a half."""
    spread = float(output.var())
    found = {"fidelity": 1 - float(np.mean((said - output) ** 2)) / spread if spread else np.nan}
    return found | (
        {"agreement": float(np.mean((said > 0.5) == (output > 0.5)))} if logistic else {}
    )
