"""What the fit of INVASE or of a self-explaining network found."""

from typing import TYPE_CHECKING, Any

import attrs
from numpy.typing import NDArray
from torch import Tensor

import glasswork as gw
from glasswork import kit

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@gw.saveable("masks.fit_report")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class FitReport(gw.Explanation):
    """How each feature is used on the held-out rows, whose scores are in `diagnostics`.

    Attributes:
        names: The features or concepts.
        statistics: By name, a number for each of them. The first ranks them.
        histories: The losses of each phase of training.
        prototypes: For each learnt concept, the ids of the training rows in which it is highest.
    """

    names: tuple[str, ...]
    statistics: dict[str, Tensor]
    histories: dict[str, kit.History]
    prototypes: NDArray[Any] | None = None

    def to_frame(self) -> "pd.DataFrame":
        """Return a line for each feature or concept."""
        import pandas as pd

        columns: dict[str, Any] = {name: column.numpy() for name, column in self.statistics.items()}
        if self.prototypes is not None:
            columns["prototypes"] = self.prototypes.tolist()
        return pd.DataFrame(columns, index=pd.Index(self.names, name=self.dims[0]))

    def draw(self, figure: "Figure", top: int = 15) -> None:
        """Draw the `top` features beside the held-out losses."""
        from glasswork_masks import plot

        plot.fit(figure, self, top)
