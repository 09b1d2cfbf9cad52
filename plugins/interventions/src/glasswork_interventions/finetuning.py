"""What the three kinds of fine-tuning share: the rows, their interventions, and the checks."""

import abc
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork.kit import Site, sites
from glasswork_interventions import strategies
from glasswork_interventions.concept_probe import Probing, Readings, assemble, joined
from glasswork_interventions.guide import Guide
from glasswork_interventions.model import Cut, Intervener, ProbedModel, Steering, Tap
from glasswork_interventions.outcome import Outcome
from glasswork_interventions.probe import Examples
from glasswork_interventions.recording import Recording
from glasswork_interventions.reports import ProbeReport, TuningReport
from glasswork_interventions.run import Anchor, Batch, Loss, Run
from glasswork_interventions.steering import Nearest
from glasswork_interventions.study import Cache, Labelled, Study
from glasswork_interventions.training import Checked, reaching, trainable, tune, usual_rate

_ANCHOR_ROWS, _STRONGEST_ANCHOR = 1200, 8
_ENOUGH_CHECKS, _MOST_DRAWS = 2000, 4


@attrs.frozen(kw_only=True, eq=False)
class Finetuning(Probing):
    """What the three kinds of fine-tuning share. A probed model brings its layer and probe."""

    needs = ("y", "concepts")
    # A body that moves fast overfits, and leaves its probe behind.
    body_rate: ClassVar[float] = 0.1

    strategy: str | strategies.Strategy = gw.setting(
        "random",
        "Chooses the concepts to correct, as for intervenability.",
        converter=strategies.checked,
    )
    fraction: float | None = gw.setting(
        None,
        "The share of concepts corrected in each row. By default any number, from none to all.",
        above=0,
        at_most=1,
    )
    anchor: float | None = gw.setting(
        None,
        "The weight of a loss that holds predictions without interventions near the original's. "
        "By default 8 for 300 training rows, 1 for 1,200, and less for more; 0 turns it off.",
        at_least=0,
    )
    epochs: int = gw.setting(100, "The most epochs.", at_least=1)
    patience: int = gw.setting(6, "Epochs without a held-out gain before stopping.", at_least=1)
    learning_rate: float | None = gw.setting(
        None, "By default 0.002 for 100,000 trained weights, and less for more.", above=0
    )
    batch_size: int | None = gw.setting(
        None, "Rows a step. By default 128, or fewer for small data.", at_least=1
    )

    @property
    def whole(self) -> bool:
        """Whether the body trains as well as the head."""
        return False

    @property
    def guided(self) -> bool:
        """Whether the head learns from a `Guide` before it learns from the labels."""
        return False

    @abc.abstractmethod
    def loss(self, run: Run, cut: Cut, batch: Batch) -> Tensor:
        """Give each row's loss."""

    def editing(self, tap: Tap, rows: Examples) -> Steering:
        """Give the edit that training and its checks use."""
        return self.steering(tap.probe, tuned=False)

    def extras(self, run: Run, readings: Readings) -> list[nn.Parameter]:
        """Set up, and return, what trains besides the network."""
        return []

    def finish(
        self, run: Run, study: Study, readings: tuple[Readings, Readings]
    ) -> tuple[Tap, Steering]:
        """Give the tuned model's probe and edit."""
        return run.tap, run.steering

    def edit(self, model: gw.Model, data: gw.Data) -> ProbedModel:
        """Probe the model unless it is probed, and fine-tune it."""
        if isinstance(model, ProbedModel):
            anew = self.probe or self.penalty or self.kinds or self.layer not in (None, model.layer)
            return self._inheriting(model)._edit(model, data, None if anew else model.reading)
        return self._edit(model, data, None)

    def _inheriting(self, model: ProbedModel) -> Self:
        """Take the layer and the kind of probe from a probed model, and what its user set."""
        probe, edit = model.reading.probe, model.steering
        found: dict[str, Any] = {
            "layer": model.layer,
            "probe": "linear" if probe.linear else "nonlinear",
        }
        if isinstance(edit, Nearest):
            found["distance"] = None if edit.distance == "spread" else edit.distance
            found["strength"] = model.provenance and model.provenance.settings.get("strength")
        return attrs.evolve(self, **{k: v for k, v in found.items() if getattr(self, k) is None})

    def _edit(self, model: gw.Model, data: gw.Data, tap: Tap | None) -> ProbedModel:
        with trainable(model.module):
            # With the probe's own split, none of its training rows is held out here.
            earlier = model.report if tap and isinstance(model.report, ProbeReport) else None
            seed = earlier.diagnostics["split_seed"] if earlier else self.seed
            concepts = model.concepts if isinstance(model, ProbedModel) and not self.kinds else None
            study = Study.of(model, data, seed, kinds=self.kinds, concepts=concepts)
            if study.outcome is None:
                raise gw.ModelError(
                    f"{self.name} needs one prediction a row to compare with y, not an embedding "
                    "or a sequence. Choose an output with gw.wrap(model, outputs=...)."
                )
            return self._tuned(study, study.outcome, tap, earlier)

    def _tuned(
        self, study: Study, outcome: Outcome, tap: Tap | None, earlier: ProbeReport | None
    ) -> ProbedModel:
        network = study.network.isolated()
        with torch.no_grad():
            places = [tap.site] if tap else sites(network, study.first, self.layer)
        layers, readings, recorded = dict(earlier.layers if earlier else {}), None, None
        if tap is None and (self.whole or len(places) > 1):
            with torch.no_grad():
                recording = Recording(network, study.first, [] if self.whole else places)
            tap, layers = self.fit(study, *(readings := self.read(study, places, recording)))
            recorded = recording.take(tap.site)
        site = tap.site if tap else places[0]
        body, head = network.split(site.layer)
        early, late = self._parameters(study, site, body, head)

        def keep(x: Any) -> Any:
            return x if self.whole else Cut.of(body, site, x)

        if readings and recorded:
            training, held = _divided(recorded, *readings)
        else:
            training = Cache.of(study, study.training, keep, 0.8)
            held = Cache.of(study, study.held, keep, 0.2)
        if not self.whole:
            readings = _pooled(training, site), _pooled(held, site)
        readings = readings or self.read(study, [site])
        if tap is None:
            tap, layers = self.fit(study, *readings)
        if any(part.codes.isnan().all() for part in readings):
            raise gw.DataError("Too few rows have a label in y to fine-tune and to check it.")
        features = readings[0].content[site]
        steering = self.editing(tap, Examples(features, readings[0].values))
        steer = steering.bind(study.concepts, tap.probe, network.device)
        run = Run(outcome, tap, body, head, steering, steer)
        late += self.extras(run, readings[0])
        rate = self.learning_rate or usual_rate(late)
        slower = self.body_rate * min(usual_rate(early + late) / usual_rate(late), 1)
        rows = len(readings[0].values)
        size = self.batch_size or min(max(rows // 16, 16), 128)
        usual = min((_ANCHOR_ROWS / rows) ** 1.5, _STRONGEST_ANCHOR)
        weight = usual if self.anchor is None else self.anchor
        guided = self.guided and self.epochs > 1
        original = run.copied(study.network) if weight or guided else run
        anchor = Anchor.of(original, features, weight) if weight else None
        losses: list[Loss] = [self.loss]
        if guided:
            guide = Guide.fit(original, training, held, batch_size=size, seed=self.seed)
            losses.insert(0, guide.loss)
        history, before, after = tune(
            [(late, rate), (early, rate * slower)],
            [functools.partial(self._learn, run, loss, early + late, anchor) for loss in losses],
            lambda: self._minibatches(run, training, size),
            self._checker(run, held, len(readings[1].values)),
            outcome,
            steps=rows / size,
            epochs=self.epochs,
            patience=self.patience,
            seed=self.seed,
            label=self.name,
        )
        readings = self.read(study, [site]) if self.whole else readings
        probed = assemble(study, *self.finish(run, study, readings), *readings, layers)
        found = {f.name: getattr(probed.report, f.name) for f in attrs.fields(ProbeReport)}
        if earlier and not self.whole:
            found |= {"scores": earlier.scores, "encoded": earlier.encoded}
        report = TuningReport(**found, before=before, after=after, history=history)
        return probed.replace(report=report)

    def _parameters(
        self, study: Study, site: Site, body: gw.Body, head: gw.Model
    ) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """Find the body's and the head's weights to train. One that both use is the body's."""
        weights = [p for p in study.network.module.parameters() if p.requires_grad]
        state = body(study.first)
        early = reaching(state.value, weights)
        late = reaching(head.forward(gw.tree.apply(lambda t: t.detach().clone(), state)), weights)
        ours = [p for p in weights if id(p) in late - early]
        theirs = [p for p in weights if id(p) in early and self.whole]
        if not ours + theirs:
            raise gw.LayerError(
                f"No weights follow layer {site.layer!r}, so there is nothing to fine-tune. "
                "Choose an earlier layer."
            )
        return theirs, ours

    def _drawn(self, run: Run, rows: Labelled[Any], generator: torch.Generator) -> Batch:
        """Draw an intervention for each row. While the body is fixed, solve them all at once."""
        concepts, count = run.tap.concepts, len(rows.values)
        counts = torch.randint(len(concepts) + 1, (count, 1), generator=generator, device="cpu")
        if self.fraction is not None:
            counts.fill_(max(math.floor(self.fraction * len(concepts)), 1))
        counts = counts.to(rows.values.device)
        with torch.no_grad():
            if self.strategy == "random":  # It needs nothing from the model.
                source: Any = _Blind(rows.values)
            else:
                source = Intervener(run.tap, run.head, run.steer, run.cut(rows.content))
            start = strategies.situation_of(run.head, concepts, source, rows.values, generator)
            given = strategies.reveal(self.strategy, start, counts)
            fixed = not self.whole and not run.extras
            shift = run.steer(rows.content.features, given).shift if fixed else None
        return Batch(rows, given, shift)

    def _minibatches(self, run: Run, cache: Cache[Any], size: int) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(int(torch.randint(2**31, (), device="cpu")))
        for rows in cache:
            batch = self._drawn(run, rows, generator)
            for some in kit.minibatches(len(rows.values), size, rows.values.device)():
                yield gw.tree.take(batch, some)

    def _passes(self, run: Run, batch: Batch, function: Callable[[Cut, Batch], Any]) -> list[Any]:
        """Apply a function to as many rows at a time as the model can take."""

        def call(rows: slice) -> Any:
            part = gw.tree.take(batch, rows)
            return function(run.cut(part.rows.content), part)

        content = batch.rows.content
        model, like = (run.body, content) if self.whole else (run.head, content.state)
        return list(model.in_batches(call, len(batch.given), like))

    def _learn(
        self,
        run: Run,
        objective: Loss,
        parameters: list[nn.Parameter],
        anchor: Anchor | None,
        batch: Batch,
    ) -> list[Tensor]:
        def learn(cut: Cut, part: Batch) -> Tensor:
            loss = objective(run, cut, part).sum()
            if anchor:
                loss = loss + anchor.loss(run, cut, part.rows.content).sum()
            loss = loss / len(batch.given)
            torch.autograd.backward(loss, inputs=parameters)
            return loss.detach()

        return self._passes(run, batch, learn)

    def _checker(self, run: Run, held: Cache[Any], rows: int) -> Callable[[], Checked]:
        """Make the held-out check, which meets the same interventions after every epoch."""
        draws = min(max(_ENOUGH_CHECKS // rows, 1), _MOST_DRAWS)

        def drawn() -> Iterator[tuple[int, Batch]]:
            generator = torch.Generator().manual_seed(self.seed)
            return ((i, self._drawn(run, part, generator)) for part in held for i in range(draws))

        kept = list(drawn()) if held.rest is None else None

        def check() -> Checked:
            plain, edited = [], []
            for draw, batch in kept or drawn():
                if not draw:
                    plain += self._passes(run, batch, lambda c, p: (run.raw(c), p.rows.codes))
                edited += self._passes(run, batch, judge)
            raw, codes, losses = gw.tree.concat(edited)
            return Checked(gw.tree.concat(plain), (raw, codes), float(losses.mean()))

        def judge(cut: Cut, part: Batch) -> tuple[Tensor, Tensor, Tensor]:
            return run.intervened(cut, part), part.rows.codes, self.loss(run, cut, part)

        return check


class _Blind(NamedTuple):
    concepts: Tensor


def _divided(rows: Cut, training: Readings, held: Readings) -> tuple[Cache[Any], Cache[Any]]:
    """Give recorded rows their labels. The training rows were read first."""
    count = len(training.values)
    first, second = (
        Cache([Labelled(gw.tree.take(rows, some), part.values, part.codes)])
        for some, part in ((slice(count), training), (slice(count, None), held))
    )
    return first, second


def _pooled(cache: Iterable[Labelled[Cut]], site: Site) -> Readings:
    return joined(Labelled({site: r.content.features}, r.values, r.codes) for r in cache)
