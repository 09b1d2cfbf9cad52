"""What a fit found."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import attrs

import glasswork as gw
from glasswork import kit

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@gw.saveable("vadesc.report")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class SurvivalReport(gw.Explanation):
    """The clusters of a fit, how their number was chosen, and how training went.

    `diagnostics` holds `stability`, `empty_clusters`, `start` and the metrics on the held-out rows.

    Attributes:
        sizes: The training rows for which each cluster is the most probable.
        shapes: Each cluster's Weibull shape.
        candidates: For each number of clusters tried, the held-out log-likelihood a row and the
            stability across restarts.
        history: The losses of the last stage that trained the encoder.
    """

    sizes: tuple[int, ...]
    shapes: tuple[float, ...]
    candidates: dict[int, tuple[float, float]]
    history: kit.History

    @property
    def clusters(self) -> int:
        """The number of clusters."""
        return len(self.sizes)

    @property
    def empty(self) -> tuple[int, ...]:
        """The clusters that are the most probable for no training row."""
        return tuple(cluster for cluster, size in enumerate(self.sizes) if not size)

    def to_frame(self) -> "pd.DataFrame":
        """Give one row for each cluster."""
        import pandas as pd

        frame = pd.DataFrame({"patients": self.sizes, "shape": self.shapes})
        return frame.assign(empty=frame["patients"] == 0).rename_axis("cluster")

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Name the empty clusters first."""
        if self.empty:
            yield f"No training row is in these clusters: {gw.listing(self.empty)}. Ask for fewer."
        yield from super().sections()
        yield (
            "The metrics are of held-out rows that also decided when to stop, so they can be "
            "optimistic. For figures to publish, evaluate the model on a test set."
        )

    def draw(self, figure: "Figure", *args: Any, **options: Any) -> None:
        """Draw the sizes, the held-out loss and, if it was chosen, the number of clusters."""
        from glasswork_vadesc import plot

        plot.report(figure, self)
