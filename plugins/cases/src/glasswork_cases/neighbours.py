"""The members of a corpus that are nearest to a row in a latent space."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork_cases.corpus import Embedded, Latent, Roster, WithCorpus, blocks, classes_of
from glasswork_cases.examples import Examples

_SPARE = 8  # A matrix product ranks near ties by its rounding, so a few more are measured exactly.


def _nearest(
    points: Tensor, corpus: Embedded, count: int, barred: Callable[[slice], Tensor | None]
) -> tuple[Tensor, Tensor]:
    """Give (N, count) members and their distances, with -1 and infinity past the last one."""
    size, width = corpus.latents.shape
    parts = []
    for some in blocks(len(points), max(size, min(count + _SPARE, size) * width)):
        own = points[some]
        members = corpus.cheapest(
            -2 * own, torch.ones_like(own[:, 0]), count + _SPARE, barred(some)
        )
        members = members.sort().values
        exact = corpus.latents[members].sub_(own[:, None]).norm(dim=2)
        distances, order = exact.masked_fill_(members < 0, torch.inf).sort(stable=True)
        parts.append((members.gather(1, order[:, :count]), distances[:, :count]))
    return gw.tree.concat(parts)


def _examples(corpus: Embedded, members: Tensor, distances: Tensor, **fields: Any) -> Examples:
    """Weigh the members by their inverse squared distance. Exact copies share all the weight."""
    ratios = (distances[:, :1] / distances).nan_to_num(nan=1.0).square() * (members >= 0)
    distances = distances.where(members >= 0, torch.nan)
    diagnostics = {
        "layer": corpus.space.name,
        "relative_distance": distances[:, 0] / corpus.spread,
        **fields.pop("diagnostics", {}),
    }
    weights = ratios / ratios.sum(1, keepdim=True).clamp(min=1)
    return corpus.roster.examples(
        members, weights, "weight", distances=distances, diagnostics=diagnostics, **fields
    )


@attrs.frozen(kw_only=True, eq=False)
class NearestNeighbours(Latent, WithCorpus):
    """The corpus members that the model sees as most like the row. It needs no labels."""

    name = "nearest_neighbours"

    count: int = gw.setting(5, "The number of members for each row.", at_least=1)

    def explain(self, model: gw.Model, data: gw.Data) -> Examples:
        """Explain one batch."""
        corpus = model.remember(
            self,
            lambda: Embedded(self.space(model, data), self.corpus, Roster(self.other_subjects)),
        )
        points = corpus.place(corpus.space.vectors.body.predict(data.x), data)
        barred = corpus.roster.barred(data, points.device)
        return _examples(corpus, *_nearest(points, corpus, self.count, barred))


@attrs.frozen(kw_only=True, eq=False)
class NearestMiss(Latent, WithCorpus):
    """The nearest corpus members of another class than the row's.

    A member's class is its `y`, or what the model predicts if the corpus has none.
    """

    name = "nearest_miss"

    count: int = gw.setting(5, "The number of members for each row.", at_least=1)
    target: Any = gw.setting(None, "The class to stay out of. By default the row's predicted one.")
    positive: Any = gw.setting(None, "The value of y that is class 1, where nothing else tells.")

    def explain(self, model: gw.Model, data: gw.Data) -> Examples:
        """Explain one batch."""
        corpus, classes = model.remember(self, lambda: self._classified(model, data))
        vectors, output = corpus.space.vectors.read(data.x)
        points = corpus.place(vectors, data)
        target = gw.Target.resolve(model, data, self.target, output=output)
        same_subject, each = corpus.roster.barred(data, points.device), classes[:, None]

        def nearest(count: int, hit: bool) -> tuple[Tensor, Tensor]:
            def barred(some: slice) -> Tensor:
                wrong = ((each == target.index[some].T) != hit).logical_or_(each.isnan()).T
                return wrong if (own := same_subject(some)) is None else wrong | own

            return _nearest(points, corpus, count, barred)

        members, distances = nearest(self.count, hit=False)
        diagnostics = {
            "classes": "the corpus's y" if self.corpus.has("y") else "predicted",
            "miss_over_hit": distances[:, 0] / nearest(1, hit=True)[1][:, 0],
        }
        return _examples(
            corpus, members, distances, target=target.record(), diagnostics=diagnostics
        )

    def _classified(self, model: gw.Model, data: gw.Data) -> tuple[Embedded, Tensor]:
        """Embed the corpus, and give each member's class, or NaN where its label is missing."""
        output = model.predict(data.take(slice(1)).x)
        if model.kind in ("values", "embedding") or output.ndim > 2:
            raise gw.ModelError(
                f"nearest_miss needs one class for each row, but the output is of kind "
                f"{model.kind!r}, shaped {tuple(output.shape)} for one row. Use nearest_neighbours."
            )

        def classes(batch: gw.Data, outputs: Tensor) -> Tensor:
            if batch.has("y"):
                return label.encode(batch.y).to(outputs.device, torch.float32)
            return gw.Target.resolve(model, batch, output=outputs).index[:, 0].float()

        if self.corpus.has("y"):
            y, width = self.corpus.get("y"), output.numel()
            label = classes_of(y, model, width, self.positive)
        corpus = Embedded(
            self.space(model, data), self.corpus, Roster(self.other_subjects), classes
        )
        return corpus, corpus.noted
