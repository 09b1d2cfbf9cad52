"""What the plugin returns."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs
import numpy as np
from numpy.typing import NDArray

import glasswork as gw

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd
    from matplotlib.figure import Figure

_EDGE_FIELDS = ("strength", "sign", "consistency", "lag", "stability", "q_value")


@gw.saveable("gvar.graph")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class GrangerGraph(gw.Explanation):
    """Which variables help to forecast which. Matrices are indexed [cause, effect].

    Attributes:
        graph: From cause to effect, without self-loops. Edges have `strength`, `sign`,
            `consistency`, `lag`, `stability` and `q_value`; nodes `group` and `self_strength`.
        instantaneous: Links the variables that move together within a step, with a `correlation`.
        strength: The strength of every pair, whether it is an edge or not.
        q_values: The lowest false discovery rate at which the tests confirm each pair.
        stability: The share of random halves of the series that show each pair's effect.
        agreement: For the forward-backward threshold: the share of pairs kept (first row) and the
            agreement between the two directions (second row).
    """

    dims: tuple[str, ...] = ("cause", "effect")
    graph: "nx.DiGraph[str]"
    instantaneous: "nx.Graph[str]"
    strength: NDArray[np.float64]
    q_values: NDArray[np.float64]
    stability: NDArray[np.float64]
    agreement: NDArray[np.float64] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The variables, in the order of the matrices."""
        return tuple(self.graph)

    @property
    def signs(self) -> NDArray[np.int64]:
        """The sign of each edge, and 0 where there is none."""
        import networkx as nx

        return np.asarray(nx.to_numpy_array(self.graph, weight="sign"), np.int64)

    @property
    def adjacency(self) -> NDArray[np.bool_]:
        """Where the edges are."""
        return self.signs.astype(bool)

    def between_groups(self) -> "nx.DiGraph[str]":
        """Merge each group into a node. Edges have their members' `count` and top `strength`."""
        import networkx as nx

        group = nx.get_node_attributes(self.graph, "group")
        merged: nx.DiGraph[str] = nx.DiGraph()
        merged.add_nodes_from(group.values())
        table = self.to_frame()
        ends = [table.cause.map(group), table.effect.map(group)]
        for (one, other), part in table.groupby(ends):
            if one != other:
                strongest = float(part.strength.max())
                merged.add_edge(str(one), str(other), count=len(part), strength=strongest)
        return merged

    def to_frame(self) -> "pd.DataFrame":
        """List the edges, strongest first."""
        import pandas as pd

        rows = [{"cause": a, "effect": b, **edge} for a, b, edge in self.graph.edges(data=True)]
        table = pd.DataFrame(rows, columns=["cause", "effect", *_EDGE_FIELDS])
        return table.sort_values("strength", ascending=False, kind="stable", ignore_index=True)

    def draw(
        self, figure: "Figure", kind: Literal["graph", "strength", "stability"] = "graph"
    ) -> None:
        """Draw the signed `"graph"`, the `"strength"` matrix or the `"stability"` curve."""
        from glasswork_gvar import plot

        kinds = {"graph": plot.graph, "strength": plot.strength, "stability": plot.stability}
        if kind not in kinds:
            raise gw.SettingsError(gw.unknown("kind", kind, kinds))
        kinds[kind](figure, self)

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield the three plots, the edges and the links within a step."""
        import networkx as nx

        yield self.draw
        yield self.to_frame() if self.graph.number_of_edges() else "No edge was found."
        yield functools.partial(self.draw, kind="strength")
        yield functools.partial(self.draw, kind="stability")
        if self.instantaneous.number_of_edges():
            yield "These pairs move together within a step. That is not Granger causality."
            yield nx.to_pandas_edgelist(self.instantaneous, "variable", "other")


@gw.saveable("gvar.coefficients")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Coefficients(gw.Explanation):
    """A GVAR's coefficients over time, for variables of deviation 1. `ids` holds the times.

    Attributes:
        values: (time, lag - 1, cause, effect).
        causes: The names along the third axis.
        effects: The names along the fourth.
        runs: The run of each time, if there are several.
    """

    dims: tuple[str, ...] = ("time", "lag", "cause", "effect")
    values: NDArray[np.float32]
    causes: tuple[str, ...]
    effects: tuple[str, ...]
    runs: NDArray[Any] | None = None

    def to_frame(self) -> "pd.DataFrame":
        """Give a row for each time, and a column for each (lag, cause, effect)."""
        import pandas as pd

        lags = range(1, self.values.shape[1] + 1)
        columns = pd.MultiIndex.from_product([lags, self.causes, self.effects], names=self.dims[1:])
        table = pd.DataFrame(self.values.reshape(len(self.values), -1), self.ids, columns)
        table = table.rename_axis("time")
        if self.runs is None:
            return table
        return table.set_index([pd.Index(self.runs, name="run"), table.index])

    def draw(self, figure: "Figure", edges: Sequence[tuple[str, str]] | None = None) -> None:
        """Draw the traces of some (cause, effect) pairs, by default the six largest."""
        from glasswork_gvar import plot

        plot.traces(figure, self, edges)

    def sections(self) -> "Iterator[Callable[[Figure], None]]":
        """Yield the traces."""
        yield self.draw


@gw.saveable("gvar.search")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class SearchReport(gw.Explanation):
    """The settings of a fitted GVAR, and the candidates that they were chosen from.

    Attributes:
        lags: The lags.
        sparsity: The sparsity weight.
        smoothness: The smoothness weight.
        trials: Each candidate, with its error on held-out rows. Empty if all three were given.
    """

    lags: int
    sparsity: float
    smoothness: float
    trials: "pd.DataFrame"

    def to_frame(self) -> "pd.DataFrame":
        """List the candidates, then the final settings."""
        import pandas as pd

        final = {"lags": self.lags, "sparsity": self.sparsity, "smoothness": self.smoothness}
        return pd.DataFrame([*self.trials.to_dict("records"), {"stage": "final", **final}])

    def draw(self, figure: "Figure") -> None:
        """Draw each candidate's held-out error."""
        from glasswork_gvar import plot

        plot.search(figure, self)
