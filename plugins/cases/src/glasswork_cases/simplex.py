"""SimplEx: a row as a mixture of known cases."""

from typing import Any

import attrs
import torch

import glasswork as gw
from glasswork import kit
from glasswork_cases.corpus import Embedded, Latent, Roster, WithCorpus, blocks
from glasswork_cases.examples import Examples
from glasswork_cases.projections import project


@attrs.frozen(kw_only=True, eq=False)
class SimplEx(Latent, WithCorpus):
    """The mixture of corpus members whose latent vector is nearest to the row's.

    Crabbé, Qian, Imrie and van der Schaar (2021).
    """

    name = "simplex"

    count: int | None = gw.setting(
        None, "The most members in a mixture. By default as many as lower the residual.", at_least=1
    )
    projections: bool = gw.setting(
        False,
        "Also score each feature of each member. The result then holds those members' inputs.",
    )
    baseline: Any = gw.setting(
        None,
        "Where projections start: a number, a token id or one row. By default the model's own.",
    )
    steps: int | None = gw.setting(
        None,
        "A fixed number of points for the projections' integrals. By default each is refined until "
        "it is within 0.5%.",
        at_least=1,
        at_most=5000,
    )

    def explain(self, model: gw.Model, data: gw.Data) -> Examples:
        """Explain one batch."""
        from glasswork_cases.hull import decompose

        corpus = model.remember(
            self,
            lambda: Embedded(self.space(model, data), self.corpus, Roster(self.other_subjects)),
        )
        space, latents = corpus.space, model.remember((self, "host"), corpus.latents.cpu).numpy()
        vectors, output = space.vectors.read(data.x)
        points = corpus.place(vectors, data)
        barred = corpus.roster.barred(data, points.device)
        found = gw.tree.concat(
            [
                decompose(points[some], corpus, latents, barred(some), self.count)
                for some in blocks(len(points), len(latents))
            ]
        )
        residual = found["shift"].norm(dim=1)
        diagnostics: dict[str, Any] = {
            "layer": space.name,
            "residual": residual,
            "relative_residual": residual / corpus.spread,
            "members": (found["members"] >= 0).sum(1),
        }
        if self.count is None:
            diagnostics["optimality_gap"] = found["gap"]
        mixtures = vectors + found["shift"]
        if space.vectors.sites:
            errors = (kit.wide(space.vectors.read(data.x, mixtures)[1]) - output).reshape(
                len(data), -1
            )
            diagnostics["output_error"] = errors.abs().amax(1)
        result = corpus.roster.examples(
            found["members"],
            found["weights"],
            "weight",
            distances=found["distances"],
            diagnostics=diagnostics,
        )
        if not self.projections:
            return result
        body = space.vectors.body
        projections = project(body, self.corpus, result, mixtures, data, self.baseline, self.steps)
        parts = (gw.tree.leaves(each.values) for each in projections)
        sums = torch.stack([torch.cat([leaf.flatten() for leaf in part]).sum() for part in parts])
        diagnostics = {**result.diagnostics, "projection_sum": sums}
        return attrs.evolve(result, projections=projections, diagnostics=diagnostics)
