"""Products of rows' gradients with those of a whole corpus, in bounded memory."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork_cases._corpus import Roster, blocks
from glasswork_cases._examples import Examples
from glasswork_cases._gradients import Blocks, Differentiator, chosen, flattened, products, whole
from glasswork_cases._losses import Loss
from glasswork_cases._space import wide

if TYPE_CHECKING:
    from glasswork_cases._influence import ByGradients, Influence

_BUDGET = 2**27  # Numbers kept of the corpus's gradients. Those past it are computed again.
_MOST_DENSE = 2048  # Parameters whose curvature is formed as a matrix.
_MOST_WORK = 2**37  # Multiplications spent on forming it.


class Importance:
    """Scores members by the sum, over weighted stages of a model, of products of gradients."""

    measure = "tracin"

    def __init__(
        self,
        method: "ByGradients",
        model: gw.Model,
        data: gw.Data,
        stages: list[tuple[gw.Model, float]],
    ) -> None:
        self.model, self.corpus, self.roster = model, method.corpus, Roster(method.other_subjects)
        self.loss = Loss(model, data, method.corpus, method.loss, method.positive)
        names = chosen(model, data.x, method.layer, method.parameters)
        # Whether a layer's gradient is an outer product is judged on a member, not on a row.
        first = model.prepare(next(method.corpus.batches(1)).x)
        self.stages = [(Differentiator(stage, first, *names), rate) for stage, rate in stages]
        self.own = stages[0][0] is model
        self.width = sum(stage.width for stage, _ in self.stages)
        self.notes: dict[str, Any] = {
            "loss": self.loss.name,
            "parameters": self.stages[0][0].size,
            "layers": gw.listing(self.stages[0][0].names()),
        }
        self._kept: list[Blocks] = []
        self._all_kept = False

    def pieces(self, rows: gw.Data, width: int) -> Iterator[gw.Data]:
        """Yield prepared rows, few enough to hold `width` numbers for each."""
        for batch in self.model.batches(rows):
            yield from (batch.take(some) for some in blocks(len(batch), width))

    def gradients(self, rows: gw.Data) -> Blocks:
        """Give the loss gradients of prepared rows, in the form whose products are the scores."""

        def run(some: slice) -> Blocks:
            part, found = rows.take(some), []
            final = functools.cache(lambda: output if self.own else self.model.predict(part.x))
            for stage, rate in self.stages:
                output, back = stage.forward(part.x)
                found += back(
                    rate**0.5 * self.loss.slope(output, part, self.loss.truth(part, final))
                )
            return found

        return gw.tree.concat(list(self.model.in_batches(run, len(rows), rows.x)))

    def query(self, gradients: Blocks) -> Blocks:
        """Give the form that an explained row's gradients take in the products."""
        return gradients

    def _members(self) -> Iterator[Blocks]:
        """Yield the corpus's gradients, from memory as far as they fit."""
        yield from self._kept
        if self._all_kept:
            return
        fresh, skipped = not self.roster.ids, len(self._kept)
        with gw.progress("corpus", self.corpus.size) as advance:
            for number, piece in enumerate(self.pieces(self.corpus, self.width)):
                advance(len(piece))
                if fresh:
                    self.roster.note(piece)
                elif number < skipped:
                    continue
                found = self.gradients(piece)
                if fresh and len(self.roster.ids) * self.width <= _BUDGET:
                    self._kept.append(found)
                yield found
        self._all_kept = len(self.roster.ids) * self.width <= _BUDGET
        if not self._all_kept and self.corpus.size is None:
            raise gw.DataError(
                "The corpus's gradients do not fit in memory, and its loader may give another order "
                "when it is read again. Give a Dataset, or fewer parameters=."
            )

    def explain(self, data: gw.Data, count: int) -> Examples:
        """Give each row's `count` highest and lowest members."""
        step = max(_BUDGET // 2 // max(self.width, len(self.corpus)), 1)
        parts = [
            self._explain(data.take(slice(i, i + step)), count) for i in range(0, len(data), step)
        ]
        return Examples.concat(parts)

    def _explain(self, rows: gw.Data, count: int) -> Examples:
        own = gw.tree.concat([self.gradients(piece) for piece in self.pieces(rows, self.width)])
        query = self.query(own)
        scores = torch.cat([products(query, members) for members in self._members()], 1)
        if not scores.sum().isfinite():
            raise gw.DataError("Some gradients are not finite. Look for overflow in the model.")
        itself = sum(
            (a * c).sum(1) * (b * d).sum(1) for (a, b), (c, d) in zip(query, own, strict=True)
        )
        barred = self.roster.barred(rows, scores.device)(slice(None))
        members, values = _extremes(scores, count, barred)
        diagnostics = {**self.notes, "self_influence": itself}
        if self.loss.name == "cross-entropy":
            said = ["y" if each.has("y") else "the prediction" for each in (rows, self.corpus)]
            diagnostics["loss"] += " of {} for the rows, and of {} for the corpus".format(*said)
        return self.roster.examples(members, values, self.measure, diagnostics=diagnostics)


def _extremes(scores: Tensor, count: int, barred: Tensor | None) -> tuple[Tensor, Tensor]:
    """Give the positions and scores of each row's highest and lowest entries, in falling order."""
    if barred is not None:
        scores.masked_fill_(barred, -torch.inf)
    high = scores.topk(min(count, scores.shape[1]))
    scores.scatter_(1, high.indices, torch.inf).nan_to_num_(posinf=torch.inf, neginf=torch.inf)
    low = scores.topk(min(count, scores.shape[1] - high.values.shape[1]), largest=False)
    values = torch.cat([high.values, low.values], 1).nan_to_num(
        posinf=-torch.inf, neginf=-torch.inf
    )
    members, by_position = torch.cat([high.indices, low.indices], 1).sort()
    values, order = values.gather(1, by_position).sort(descending=True, stable=True)
    return members.gather(1, order).where(values.isfinite(), -1), values.nan_to_num(neginf=0)


class Preconditioned(Importance):
    """Scores members by `g_row' (G + damping)^-1 g_member / C`, with G the Gauss-Newton matrix.

    G is U'U, where U's rows are gradients along the directions of each member's curvature. With few
    parameters G is formed. Otherwise Woodbury's identity needs only products of gradients.
    """

    measure = "influence"

    def __init__(self, method: "Influence", model: gw.Model, data: gw.Data) -> None:
        super().__init__(method, model, data, [(model, 1.0)])
        size, members = self.stages[0][0].size, len(self.corpus)
        self.dense = size <= _MOST_DENSE
        if self.dense:
            allowed, self.width = max(method.samples, _MOST_WORK // size**2), size
        elif (allowed := min(method.samples, _BUDGET // self.width)) < min(method.samples, 128):
            raise gw.SettingsError(
                f"influence takes gradients of up to {_BUDGET // 128:,} numbers, not "
                f"{self.width:,}. Choose fewer parameters=, or use tracin."
            )
        directions = self._directions(allowed, np.random.default_rng(method.seed))
        if self.dense:
            matrix = torch.zeros(size, size, dtype=torch.float64, device=model.device)
            for part in map(flattened, directions):
                matrix += part.T @ part
        else:
            self.basis = gw.tree.concat(list(directions))
            matrix = products(self.basis, self.basis).double()
            self.width += len(matrix)
        trace = float(matrix.trace())
        self.damping = (trace / 1000 or 1.0) if isinstance(method.damping, str) else method.damping
        matrix.diagonal().add_(self.damping)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed or (not self.dense and self.damping < 1e-6 * trace):
            raise gw.SettingsError(
                f"damping={self.damping:g} is lost in rounding beside a curvature of {trace:g}. "
                "Raise it. If the curvature is not finite, look for overflow in the model."
            )
        self.factor = factor
        self.notes |= {
            "damping": self.damping,
            "curvature": "exact" if members * self.loss.rank <= allowed else "sampled",
        }

    def _directions(self, allowed: int, draw: np.random.Generator) -> Iterator[Blocks]:
        """Yield U: every direction of every member, or else at most `allowed` random mixtures."""
        rows, members, rank = self.corpus, len(self.corpus), self.loss.rank
        if members > allowed:
            rows, members = rows.take(np.sort(draw.permutation(members)[:allowed])), allowed
        each = min(allowed // members, rank)
        for piece in self.pieces(rows, self.width * each):
            signs = draw.integers(2, size=(len(piece), each, rank)) * 2.0 - 1
            mixes = np.eye(rank)[None].repeat(len(piece), 0) if each == rank else signs / each**0.5

            def run(some: slice, piece: gw.Data = piece, mixes: Any = mixes) -> Blocks:
                output, back = self.stages[0][0].forward((part := piece.take(some)).x)
                root = self.loss.root(output, part)
                scaled = wide(output).new_tensor(mixes[some] / members**0.5)
                return gw.tree.concat([back(root(mix)) for mix in scaled.unbind(1)])

            yield from self.model.in_batches(run, len(piece), piece.x)

    def gradients(self, rows: gw.Data) -> Blocks:
        """Give the gradients flat, or with their part in U's span as one more block."""
        found = super().gradients(rows)
        if self.dense:
            return [whole(flattened(found))]
        return [*found, whole(products(found, self.basis))]

    def query(self, gradients: Blocks) -> Blocks:
        """Apply the inverse, on the side of the explained rows."""
        *plain, (last, ones) = gradients
        solved = torch.cholesky_solve(last.T.double(), self.factor).T.to(last) / len(self.corpus)
        if self.dense:
            return [(solved, ones)]
        scale = 1 / (self.damping * len(self.corpus))
        return [*((scale * left, right) for left, right in plain), (-solved / self.damping, ones)]
