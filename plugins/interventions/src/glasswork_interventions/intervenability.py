"""How much a model gains from corrected concepts (Eqs. 6.3 and 6.4), and what to check next."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_interventions import bands, strategies
from glasswork_interventions.columns import codes_of
from glasswork_interventions.curves import Curve, Suggestions
from glasswork_interventions.model import Intervener
from glasswork_interventions.outcome import Outcome

_POINTS, _ENOUGH_ROWS, _MOST_SAMPLES = 11, 2000, 5


class _Foreign(NamedTuple):
    """Some rows of a model that offers only `intervene`, which runs it again for every call."""

    model: Any
    coding: kit.Concepts
    x: Any

    @property
    def concepts(self) -> Tensor:
        said: Tensor = self.model.output("concepts").predict(self.x)
        said = said.reshape(len(said), -1)
        if said.shape[1] != self.coding.width:
            raise gw.DataError(
                f"The model predicts {said.shape[1]} concept columns, but concepts has "
                f"{self.coding.width}: {gw.listing(self.coding.columns)}."
            )
        return said

    def __call__(self, concepts: Any) -> Tensor:
        values = self.coding.parse(concepts, gw.tree.count(self.x))
        codes = codes_of(self.coding, values).to(self.model.device)
        output: Tensor = self.model.intervene(self.x, codes)
        return output


def _coding(model: gw.Model, table: Any) -> kit.Concepts:
    """Find an intervenable model's concepts: its own, or else those of the table."""
    if isinstance(model, kit.ConceptModel):
        return model.concepts
    if not isinstance(model, gw.Intervenable) or "concepts" not in model.outputs:
        raise gw.ModelError(
            "This model has no .intervene with an output 'concepts'. Give it both with "
            "gw.edit('concept_probe', model, gw.Data(x, concepts=...))."
        )
    names = model.outputs["concepts"].classes
    if table is None:
        if not names:
            raise gw.ModelError("The model's output 'concepts' has no names. Give it classes=.")
        return kit.Concepts(tuple(kit.Label(name, "binary", (0, 1)) for name in names))
    found = kit.Concepts.of(table)
    if names and set(names) == set(found.names):
        return kit.Concepts(tuple(found.labels[found.index(name)] for name in names))
    return found


def _intervener(model: gw.Model, concepts: kit.Concepts, x: Any) -> kit.Intervener:
    if isinstance(model, kit.ConceptModel):
        return model.intervener(x)
    return _Foreign(model, concepts, x)


def _counts(counts: Any) -> tuple[int, ...] | None:
    if counts is None:
        return None
    listed = np.atleast_1d(counts).tolist()
    if not all(isinstance(n, int) and n >= 0 for n in listed) or not any(listed):
        raise gw.SettingsError(f"counts must be numbers of concepts, one above 0, not {counts!r}.")
    return tuple(sorted({0, *listed}))


@attrs.frozen(kw_only=True, eq=False)
class Intervenability(gw.Explainer):
    """Trace how the prediction improves as more concepts are set to their true values.

    It takes any model that has `.intervene`. See Marcinkevičs (2024), Section 6.2.1.
    """

    name = "intervenability"
    needs = ("y", "concepts")
    rowwise = False

    strategy: str | strategies.Strategy = gw.setting(
        "random",
        "'random', 'uncertainty', 'expected_change', or a function from a Situation to scores.",
        converter=strategies.checked,
    )
    counts: Sequence[int] | None = gw.setting(
        None,
        "The numbers of corrected concepts. By default up to 11, from none to all.",
        converter=_counts,
    )
    samples: int | None = gw.setting(
        None,
        "Draws of the strategy for each row. By default 1, or up to 5 random ones for few rows.",
        at_least=1,
        at_most=1000,
    )
    confidence: float = gw.setting(0.95, "The coverage of the bands.", above=0, below=1)
    seed: int = gw.setting(0, "Seeds the strategy.", at_least=0)

    def explain(self, model: gw.Model, data: gw.Data) -> Curve:
        """Run the model up to its concepts once for each row, and the rest for each point."""
        concepts = _coding(model, data.get("concepts"))
        if concepts.encode(data.get("concepts")).isnan().all():
            raise gw.DataError("concepts has no labels: every cell is missing.")
        spread = np.linspace(0, len(concepts), _POINTS).round().astype(int).tolist()
        counts = tuple(self.counts or sorted(set(spread)))
        if counts[-1] > len(concepts):
            raise gw.SettingsError(f"counts goes to {counts[-1]}, past {len(concepts)} concepts.")
        few = min(max(_ENOUGH_ROWS // len(data), 1), _MOST_SAMPLES)
        samples = self.samples or (few if self.strategy == "random" else 1)
        generator, outcome = torch.Generator().manual_seed(self.seed), None
        parts, subjects, unsettled = [], [], list[Tensor]()
        with torch.no_grad(), gw.progress(self.name, data.size) as advance:
            for batch in model.batches(data):
                rows = _intervener(model, concepts, batch.x)
                truth = concepts.spread(concepts.encode(batch.concepts))
                start = strategies.situation_of(model, concepts, rows, truth, generator)
                plain = rows(start.given)
                if outcome is None:
                    if model.kind is None:
                        model.forward(gw.tree.take(batch.x, [0]))
                    outcome = Outcome.of(model, plain, data.get("y"), getattr(model, "label", None))
                    outcome.codes(data.get("y"))  # All at once, so that an error names its row.
                draws = [
                    [plain, *self._path(rows, start, counts[1:], unsettled)] for _ in range(samples)
                ]
                raw = torch.stack([torch.stack(list(map(outcome.raw, d)), 1) for d in draws], 1)
                parts.append((raw.cpu(), outcome.codes(batch.y)))
                subjects.append(batch.subject)
                advance(len(batch))
        assert outcome is not None
        raw, codes = gw.tree.concat(parts)  # (N, samples, counts, columns) and (N, labels)
        if data.size is None and subjects[0] is not None:  # This loader's order may differ by pass.
            data = gw.Data(codes, subject=np.concatenate(subjects))
        clusters = torch.from_numpy(data.subjects())
        return self._curve(outcome, counts, raw, codes, clusters, int(sum(unsettled)))

    def _path(
        self,
        rows: kit.Intervener,
        situation: strategies.Situation,
        counts: Sequence[int],
        unsettled: list[Tensor],
    ) -> Iterator[Tensor]:
        """Yield the prediction at each count. The strategy sees what it has revealed so far."""
        for count in counts:
            given, edit = strategies.reveal(self.strategy, situation, count), None
            if isinstance(rows, Intervener):
                unsettled.append((~(edit := rows.edit(given)).converged).sum())
                yield rows.resume(edit.shift)
            else:
                yield rows(given)
            situation = strategies.after(situation, rows, given, edit)

    def _curve(
        self,
        outcome: Outcome,
        counts: tuple[int, ...],
        raw: Tensor,
        codes: Tensor,
        clusters: Tensor,
        unsettled: int,
    ) -> Curve:
        known = ~codes.isnan().all(1)
        raw, codes, clusters = raw[known], codes[known], clusters[known]
        if not len(raw):
            raise gw.DataError("y has no labels: every row is missing.")
        if not raw.isfinite().all():
            raise gw.DataError("Some predictions are not finite. Look for missing values in x.")
        width = float(
            torch.special.ndtri(raw.new_tensor((1 + self.confidence) / 2, dtype=torch.float64))
        )
        scores, overall = bands.scores(outcome, raw, codes, clusters, width)
        changed = (raw[:, :, -1] - raw[:, :, 0]).abs().amax((1, 2)) > 0
        return Curve(
            dims=("count", "bound"),
            counts=counts,
            scores=scores,
            value=overall[0],
            interval=(overall[1], overall[2]),
            strategy=getattr(self.strategy, "__name__", str(self.strategy)),
            diagnostics={
                "rows": len(raw),
                "samples": raw.shape[1],
                "confidence": self.confidence,
                "share_of_rows_changed": float(changed.double().mean()),
                "edits_not_converged": unsettled,
            },
        )


@attrs.frozen(kw_only=True, eq=False)
class NextConcept(gw.Explainer):
    """Rank each row's concepts by how much checking them is expected to change the prediction.

    It takes any model that has `.intervene`, and needs no labels.
    """

    name = "next_concept"
    rowwise = False

    known: Any = gw.setting(None, "The concepts checked so far, in any form that .intervene takes.")

    def explain(self, model: gw.Model, data: gw.Data) -> Suggestions:
        """Try every answer to every concept that is not yet known."""
        concepts = _coding(model, None)
        known = concepts.parse({} if self.known is None else self.known, len(data))
        parts, ids, first = [], [], 0
        with torch.no_grad(), gw.progress(self.name, data.size) as advance:
            for batch in model.batches(data):
                rows = _intervener(model, concepts, batch.x)
                given = known[first : (first := first + len(batch))]
                start = strategies.situation_of(model, concepts, rows, given, torch.Generator())
                parts.append(strategies.expected_change(strategies.after(start, rows, start.truth)))
                ids.append(batch.get("ids"))
                advance(len(batch))
        return Suggestions(
            dims=("row", "concept"),
            ids=np.concatenate(ids),
            concepts=concepts.names,
            values=torch.cat(parts).cpu(),
        )
