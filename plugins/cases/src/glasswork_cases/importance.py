"""Products of rows' gradients with those of a whole corpus, in bounded memory."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_cases.corpus import Roster, blocks
from glasswork_cases.examples import Examples
from glasswork_cases.gradients import (
    Blocks,
    Differentiator,
    chosen,
    flattened,
    paired,
    products,
    whole,
)
from glasswork_cases.losses import Loss

if TYPE_CHECKING:
    from glasswork_cases.influence import ByGradients, Influence

_BUDGET = 2**26  # Numbers kept of the corpus's gradients. Those past it are computed again.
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
        self.width = self.expanded_width = sum(stage.width for stage, _ in self.stages)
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
        """Give the loss gradients of prepared rows."""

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

    def expanded(self, gradients: Blocks) -> Blocks:
        """Give the form that members' gradients take in the products."""
        return gradients

    def query(self, gradients: Blocks) -> Blocks:
        """Give the form that the explained rows' expanded gradients take."""
        return gradients

    def _members(self) -> Iterator[Blocks]:
        """Yield the corpus's gradients, from memory as far as they fit."""
        yield from self._kept
        if self._all_kept:
            return
        fresh, skipped = not self.roster.ids, len(self._kept)
        if not fresh and self.corpus.size is None:
            raise gw.DataError(
                "The corpus's gradients do not fit in memory, and its loader may give another "
                "order when it is read again. Give a Dataset, or fewer parameters=."
            )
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

    def explain(self, data: gw.Data, count: int) -> Examples:
        """Give each row's `count` highest and lowest members."""
        step = max(_BUDGET // self.expanded_width, 1)
        starts = range(0, len(data), step)
        return Examples.concat(
            [self._explain(data.take(slice(i, i + step)), count) for i in starts]
        )

    def _explain(self, rows: gw.Data, count: int) -> Examples:
        pieces = self.pieces(rows, self.expanded_width)
        own = gw.tree.concat([self.expanded(self.gradients(piece)) for piece in pieces])
        query, end = self.query(own), 0
        scores = own[0][0].new_empty(len(rows), 0)
        members = scores.long()
        for gradients in self._members():
            new = products(query, self.expanded(gradients))
            if not new.sum().isfinite():
                raise gw.DataError("Some gradients are not finite. Look for overflow in the model.")
            some = slice(end, end := end + new.shape[1])
            if (barred := self.roster.barred(rows, new.device, some)(slice(None))) is not None:
                new.masked_fill_(barred, torch.nan)
            places = torch.arange(some.start, end, device=new.device).expand_as(new)
            members, scores = torch.cat([members, places], 1), torch.cat([scores, new], 1)
            if scores.shape[1] > 4 * count:
                members, scores = _extremes(members, scores, count)
        members, scores = _extremes(members, scores, count)
        members, by_position = members.sort()
        scores = scores.gather(1, by_position).nan_to_num(nan=-torch.inf)
        scores, order = scores.sort(descending=True, stable=True)
        members = members.gather(1, order).where(scores.isfinite(), -1)
        diagnostics = {**self.notes, "self_influence": paired(query, own)}
        if self.loss.name == "cross-entropy":
            said = ["y" if each.has("y") else "the prediction" for each in (rows, self.corpus)]
            diagnostics["loss"] += " of {} for the rows, and of {} for the corpus".format(*said)
        return self.roster.examples(
            members, scores.nan_to_num(neginf=0), self.measure, diagnostics=diagnostics
        )


def _extremes(members: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Keep each row's `count` highest and lowest scores. A NaN is kept only to fill a place."""
    if scores.shape[1] <= 2 * count:
        return members, scores
    high = scores.nan_to_num(nan=-torch.inf).topk(count, sorted=False).indices
    rest = scores.nan_to_num(nan=torch.finfo(scores.dtype).max).scatter_(1, high, torch.inf)
    kept = torch.cat([high, rest.topk(count, largest=False, sorted=False).indices], 1)
    return members.gather(1, kept), scores.gather(1, kept)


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
            allowed, self.expanded_width = max(method.samples, _MOST_WORK // size**2), size
        elif (allowed := min(method.samples, 2 * _BUDGET // self.width)) < min(method.samples, 128):
            raise gw.SettingsError(
                f"influence takes gradients of up to {_BUDGET // 64:,} numbers, not "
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
            self.expanded_width += len(matrix)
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

    def _groups(
        self, allowed: int, draw: np.random.Generator
    ) -> Iterator[tuple[gw.Data, int, Any]]:
        """Yield members with the number of directions that each gives, and their weights.

        If not all directions are `allowed`, members with larger gradients give more: where a
        classifier is sure, its loss is flat.
        """
        members, rank = len(self.corpus), self.loss.rank
        if members * rank <= allowed:
            yield self.corpus, rank, np.full(members, 1 / members)
            return
        sizes = torch.cat([paired(each, each) for each in self._members()]).sqrt().cpu().numpy()
        due = np.nan_to_num(sizes / (sizes.mean() or 1), posinf=0).astype(float) + 0.1
        for _ in range(8):  # What one member cannot take goes to the others.
            due = np.minimum(due * allowed / due.sum(), rank)
        counts = np.diff((np.append(0, due.cumsum()) + draw.random()).astype(int)).clip(max=rank)
        for each in np.unique(counts[counts > 0]).tolist():
            own = np.flatnonzero(counts == each)
            yield self.corpus.take(own), each, 1 / (members * np.minimum(due[own], 1))

    def _directions(self, allowed: int, draw: np.random.Generator) -> Iterator[Blocks]:
        """Yield U: all directions of a member, or random mixtures of them."""
        rank = self.loss.rank

        def run(piece: gw.Data, mixes: Tensor, some: slice) -> Blocks:
            output, back = self.stages[0][0].forward((part := piece.take(some)).x)
            root = self.loss.root(output, part)
            return gw.tree.concat(
                [back(root(mix)) for mix in mixes[some].to(kit.wide(output)).unbind(1)]
            )

        for rows, each, weights in self._groups(allowed, draw):
            end = 0
            for piece in self.pieces(rows, self.expanded_width * each + each * rank):
                shape = len(piece), each, rank
                mixes = np.eye(rank) if each == rank else draw.choice([-1, 1], shape) / each**0.5
                mixes = mixes * weights[end : (end := end + len(piece)), None, None] ** 0.5
                passes = functools.partial(run, piece, torch.from_numpy(mixes))
                yield from self.model.in_batches(passes, len(piece), piece.x)

    def expanded(self, gradients: Blocks) -> Blocks:
        """Give the gradients flat, or with their products with U as one more block."""
        if self.dense:
            return [whole(flattened(gradients))]
        return [*gradients, whole(products(gradients, self.basis))]

    def query(self, gradients: Blocks) -> Blocks:
        """Apply the inverse, on the side of the explained rows."""
        *plain, (last, ones) = gradients
        solved = torch.cholesky_solve(last.T.double(), self.factor).T.to(last) / len(self.corpus)
        if self.dense:
            return [(solved, ones)]
        scale = 1 / (self.damping * len(self.corpus))
        return [*((scale * left, right) for left, right in plain), (-solved / self.damping, ones)]
