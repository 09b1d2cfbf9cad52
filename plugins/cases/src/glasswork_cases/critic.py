"""Prototypes and criticisms: the rows that sum up a data set, and those that they miss."""

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_cases.corpus import Embedded, Latent, Roster, blocks

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_ROWS_FOR_MEDIAN = 1000


@gw.saveable("cases.summary")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Summary(gw.Explanation):
    """Prototypes and criticisms. `ids` names the former and then the latter; no input is held.

    Attributes:
        prototypes: Their positions in the data, in the order in which they were chosen.
        criticisms: The same for the criticisms.
        nearest: For each row of the data, the number of its nearest prototype.
        discrepancy: The maximum mean discrepancy from the data after each prototype.
        witness: For each criticism, the data's density there less the prototypes'.
    """

    prototypes: Tensor
    criticisms: Tensor
    nearest: Tensor
    discrepancy: Tensor
    witness: Tensor

    def to_frame(self) -> "pd.DataFrame":
        """Return a line for each prototype, with its share of the rows, and for each criticism."""
        import pandas as pd

        shares = self.nearest.bincount(minlength=len(self.prototypes)) / len(self.nearest)
        parts = [
            {"role": "prototype", "position": self.prototypes.numpy(), "share": shares.numpy()},
            {
                "role": "criticism",
                "position": self.criticisms.numpy(),
                "witness": self.witness.numpy(),
            },
        ]
        frame = pd.concat(map(pd.DataFrame, parts))
        return frame.set_axis(pd.Index(np.asarray(self.ids), name="row", tupleize_cols=False))

    def draw(self, figure: "Figure", *, data: Any = None) -> None:
        """Draw the shares, witnesses and discrepancy. Given the `data`, draw the chosen rows."""
        from glasswork_cases.plot import summary

        summary(self, figure, data)


@attrs.frozen(kw_only=True, eq=False)
class MMDCritic(Latent):
    """A few rows whose latent vectors are spread like all of them, and the rows that they miss.

    Kim, Khanna and Koyejo (2016).
    """

    name, rowwise = "mmd_critic", False

    prototypes: int = gw.setting(10, "The number of prototypes.", at_least=1, at_most=1000)
    criticisms: int = gw.setting(5, "The number of criticisms.", at_least=0, at_most=1000)
    width: float = gw.setting(
        0.35, "The Gaussian kernel's deviation, as a share of the median distance.", above=0
    )
    samples: int | None = gw.setting(
        None,
        "The most rows that estimate the density. By default 200 for each prototype, from 2,000 to "
        "10,000.",
        at_least=1,
    )
    seed: int = gw.setting(0, "Seeds the choice of those rows.", at_least=0)

    def explain(self, model: gw.Model, data: gw.Data) -> Summary:
        """Summarise the data."""
        rows = Embedded(self.space(model, data), data, Roster(other_subjects=False))
        latents, size = rows.latents, len(rows.latents)
        if size < self.prototypes + self.criticisms:
            raise gw.DataError(
                f"{size} rows are too few for {self.prototypes} prototypes and {self.criticisms} "
                "criticisms. Ask for fewer."
            )
        order = torch.tensor(
            np.random.default_rng(self.seed).permutation(size), device=latents.device
        )
        apart = torch.pdist(latents[order[:_ROWS_FOR_MEDIAN]])
        apart = apart[apart > 1e-5 * rows.spread]
        deviation = self.width * (float(apart.median()) if len(apart) else 1.0)
        kernel = _Kernel(latents / deviation)
        density = kernel.means(order[: self.samples or 200 * min(max(self.prototypes, 10), 50)])
        prototypes, covered, discrepancy = _prototypes(kernel, density, self.prototypes)
        witness = density - covered
        criticisms = _criticisms(kernel, witness, prototypes, self.criticisms)
        nearest = [
            torch.cdist(latents[some], latents[prototypes]).argmin(1)
            for some in blocks(size, self.prototypes)
        ]
        chosen = torch.cat([prototypes, criticisms]).tolist()
        return Summary(
            prototypes=prototypes.cpu(),
            criticisms=criticisms.cpu(),
            nearest=torch.cat(nearest).cpu(),
            discrepancy=discrepancy.cpu(),
            witness=witness[criticisms].cpu(),
            ids=np.asarray(data.get("ids"))[chosen],
            dims=("row",),
            diagnostics={
                "layer": rows.space.name,
                "deviation": deviation,
                "discrepancy": float(discrepancy[-1]),
                "discrepancy_of_random_rows": float(
                    ((1 - density.mean()).clamp(min=0) / self.prototypes).sqrt()
                ),
            },
        )


class _Kernel:
    """`exp(-|a - b|^2 / 2)` between rows. With two more coordinates, its log is one product."""

    def __init__(self, points: Tensor) -> None:
        half = points.square().sum(1, keepdim=True) / -2
        ones = torch.ones_like(half)
        self.left, self.right = (
            torch.cat([points, half, ones], 1),
            torch.cat([points, ones, half], 1),
        )

    def column(self, row: Tensor) -> Tensor:
        return _exp(self.left @ self.right[row][0])

    def means(self, others: Tensor) -> Tensor:
        """Average each row's kernel with these rows, in blocks that stay in a processor's cache."""
        right, means = self.right[others], self.left.new_empty(len(self.left))
        for some in blocks(len(means), 8 * len(others)):
            means[some] = _exp(kit.linear(right, self.left[some])).mean(0)
        return means


def _exp(logarithms: Tensor) -> Tensor:
    return logarithms.clamp_(-40, 0).exp_()  # Numbers that underflow are many times slower.


def _prototypes(kernel: _Kernel, density: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Add the row that lowers the discrepancy most. Gives rows, their density and discrepancies."""
    chosen = density.new_zeros(count, dtype=torch.long)
    total, squares = torch.zeros_like(density), density.new_zeros(count)
    for step in range(count):
        gains = ((step + 1) * density - total).index_fill_(0, chosen[:step], -torch.inf)
        chosen[step] = gains.argmax()
        total += kernel.column(chosen[step : step + 1])
        squares[step] = (total / (step + 1) - 2 * density)[chosen[: step + 1]].mean()
    return chosen, total / count, (squares + density.mean()).clamp(min=0).sqrt()


def _criticisms(kernel: _Kernel, witness: Tensor, taken: Tensor, count: int) -> Tensor:
    """Add the row that raises `sum(witness) + log det K` most, growing K's Cholesky factor."""
    chosen, factor = taken.new_zeros(count), witness.new_zeros(count, len(witness))
    left = torch.ones_like(witness)
    for step in range(count):
        gains = (witness + left.log()).index_fill_(0, torch.cat([taken, chosen[:step]]), -torch.inf)
        row = chosen[step : step + 1] = gains.argmax(0, keepdim=True)
        factor[step] = (kernel.column(row) - factor[:step, row][:, 0] @ factor[:step]) / left[
            row
        ].sqrt()
        left = (left - factor[step].square()).clamp(min=1e-4)
    return chosen
