"""A picture of each cluster of a VaDeSC model."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork_vadesc import outcomes
from glasswork_vadesc.model import SurvivalModel
from glasswork_vadesc.network import Network

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MOST_FOR_TSNE = 20_000


@gw.saveable("vadesc.subgroups")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Subgroups(gw.Explanation):
    """The clusters among some patients, assigned without their outcomes.

    `diagnostics` holds `log_rank`, `log_rank_p`, `empty_clusters` and `certainty`, the mean
    probability of the assigned cluster.

    Attributes:
        clusters: Each row's most probable cluster, (N,).
        map: Each row's place on the latent map, (N, 2).
        means: Each cluster's decoded mean: images, or a data frame with its members' commonest
            levels. For a backbone, its members' average image, or None.
        nearest: The real patients nearest to each mean, with their ids and outcomes.
        cases: Their inputs in the same order, as a data frame or images, or None.
        curves: Kaplan-Meier survival, with a row for each time and a column for each cluster.
        summary: Each cluster's patients, events and median survival.
        differences: Each variable's median or percentage by cluster, with a Kruskal-Wallis test.
    """

    clusters: Tensor
    map: Tensor
    means: Any
    nearest: "pd.DataFrame"
    cases: Any
    curves: "pd.DataFrame"
    summary: "pd.DataFrame"
    differences: "pd.DataFrame"

    def to_frame(self) -> "pd.DataFrame":
        """Give the differences, or the summary if there are no variables to compare."""
        return (self.differences if len(self.differences) else self.summary).copy()

    def draw(self, figure: "Figure", *args: Any, **options: Any) -> None:
        """Draw the curves, the map, and the prototype images or the largest differences."""
        from glasswork_vadesc import plot

        plot.subgroups(figure, self)

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield the picture and each table."""
        yield self.draw
        yield self.summary
        if len(self.differences):
            yield "What differs between the clusters:"
            yield self.differences
        if hasattr(self.means, "columns"):
            yield "The decoded mean of each cluster, with its commonest levels:"
            yield self.means.T
        yield "The patients nearest to each mean:"
        yield self.nearest


@attrs.frozen(kw_only=True, eq=False)
class Prototypes(gw.Explainer):
    """Describes each cluster of a VaDeSC model by prototypes, survival curves and tests.

    Rows are assigned from their features alone, so on rows that the fit did not see, the log-rank
    test is valid.
    """

    name: ClassVar[str] = "prototypes"
    needs: ClassVar[tuple[str, ...]] = ("time", "event")
    rowwise: ClassVar[bool] = False

    cases: int = gw.setting(
        5, "The nearest real cases to give for each cluster.", at_least=1, at_most=1000
    )
    covariates: Any = gw.setting(
        None, "A table of further variables to compare, with a row for each patient."
    )
    projection: Literal["linear", "tsne"] = gw.setting(
        "linear", "The map: the plane in which the clusters lie farthest apart, or t-SNE."
    )
    seed: int = gw.setting(0, "Seeds t-SNE.", at_least=0, below=2**32)

    def explain(self, model: gw.Model, data: gw.Data) -> Subgroups:
        """Describe the clusters among the rows of `data`."""
        import pandas as pd

        from glasswork_vadesc import tables

        if not isinstance(network := model.module, Network):
            raise gw.ModelError(
                f"prototypes explains a model from gw.fit('vadesc', ...), not {model}."
            )
        if data.size is None:
            raise gw.DataError(
                "prototypes looks rows up, so it needs a loader without a custom sampler."
            )
        if self.projection == "tsne" and not 3 <= len(data) <= _MOST_FOR_TSNE:
            raise gw.SettingsError(f"t-SNE takes 3 to {_MOST_FOR_TSNE} rows, not {len(data)}.")
        embedder = model.recast(
            SurvivalModel, call=None, outputs={"embedding": gw.Output("embedding")}
        )
        (time, event), ids = outcomes.of(data), np.asarray(data.get("ids"))
        extra = tables.covariates(self.covariates, data)
        z = embedder.output("embedding").predict(data)
        with torch.no_grad():
            joint, count = network.gaussians(z).cpu().double(), len(network.gaussians.means)
        density, members = joint.max(1)
        clusters = members.numpy()

        ranked = np.argsort(-density.numpy(), kind="stable")
        near = np.concatenate([ranked[clusters[ranked] == c][: self.cases] for c in range(count)])
        nearest = {"cluster": clusters, "id": ids, "time": time, "event": event}
        means, own = embedder.decode(network.gaussians.means), None
        cases: Any = None
        if model.columns is not None:
            matrix = torch.cat([_matrix(model, batch) for batch in data.batches(4096)])
            own = model.columns.decode(matrix)
            cases = own.iloc[near].set_axis(ids[near])
            if model.columns.levels and isinstance(means, pd.DataFrame):
                # A mean lies between the levels of a column, and often nearest to a rare one.
                means.update(tables.commonest(own[list(model.columns.levels)], clusters))
        elif _image(model.prepare(next(data.batches(1)).x)) is not None:
            cases = torch.cat([_image(batch.x) for batch in model.batches(data.take(near))]).cpu()
        if isinstance(means, Tensor) and means.ndim == 2:  # A backbone's features show nothing.
            means = _averages(model, data, members, count) if isinstance(cases, Tensor) else None

        statistic, p_value = outcomes.log_rank(time, event, clusters)
        curves = tables.curves(time, event, clusters, count)
        return Subgroups(
            clusters=members,
            map=self._map(z.cpu().double(), members),
            means=means.cpu() if isinstance(means, Tensor) else means,
            nearest=pd.DataFrame({name: values[near] for name, values in nearest.items()}),
            cases=cases,
            curves=curves,
            summary=tables.summary(curves, event, clusters),
            differences=tables.differences([own, extra], clusters, count),
            dims=("row",),
            ids=ids,
            diagnostics={
                "log_rank": statistic,
                "log_rank_p": p_value,
                "empty_clusters": count - len(np.unique(clusters)),
                "certainty": float(joint.softmax(1).amax(1).mean()),
            },
        )

    def _map(self, z: Tensor, members: Tensor) -> Tensor:
        z = torch.nn.functional.pad(z - z.mean(0), (0, max(0, 2 - z.shape[1])))
        if self.projection == "tsne":
            from sklearn.manifold import TSNE

            tsne = TSNE(perplexity=min(30, (len(z) - 1) / 2), random_state=self.seed)
            return torch.from_numpy(tsne.fit_transform(z.numpy()))
        shares = torch.nn.functional.one_hot(members).to(z)
        centres = shares @ (shares.T @ z / shares.sum(0).clamp_min(1)[:, None])
        axes = torch.linalg.eigh(centres.T @ centres + z.T @ z / 100).eigenvectors[:, [-1, -2]]
        signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
        places: Tensor = z @ (axes * signs)
        return places.float()


def _matrix(model: gw.Model, batch: gw.Data) -> Tensor:
    """Give a table's cells at their full precision."""
    matrix: Tensor = gw.Model(torch.nn.Identity(), columns=model.columns).prepare(batch.x)
    return matrix.cpu()


def _image(x: Any) -> Any:
    """Find the images among prepared inputs."""
    return next((leaf.float() for leaf in gw.tree.leaves(x) if leaf.ndim > 2), None)


def _averages(model: gw.Model, data: gw.Data, members: Tensor, count: int) -> Tensor:
    """Average the images of each cluster. An empty one gives NaN."""
    shares = torch.nn.functional.one_hot(members, count).float()
    total, start = shares.new_zeros(()), 0
    for batch in model.batches(data):
        part = shares[start : (start := start + len(batch))] / shares.sum(0)
        total = total + torch.tensordot(part.T, _image(batch.x).cpu(), 1)
    return total
