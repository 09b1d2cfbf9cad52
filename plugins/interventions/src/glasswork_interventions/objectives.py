"""Fine-tuning for intervenability, and the two ways of fine-tuning that it is compared with."""

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork_interventions.concept_probe import Readings
from glasswork_interventions.finetuning import Finetuning
from glasswork_interventions.model import Cut, Steering, Tap
from glasswork_interventions.pinning import Pinned
from glasswork_interventions.probe import Examples
from glasswork_interventions.run import Batch, Run
from glasswork_interventions.steering import Appended, Appender, Edit
from glasswork_interventions.study import Study


@attrs.frozen(kw_only=True, eq=False)
class IntervenabilityFinetuning(Finetuning):
    """Fine-tune a model so that corrected concepts improve its predictions.

    See Marcinkevičs (2024), Eq. 6.5 and Algorithm 3.
    """

    name = "intervenability_finetuning"

    beta: float = gw.setting(
        1.0,
        "The weight of the loss under interventions. At 1 only the head trains. Below 1 the rest "
        "goes to the plain loss, and the whole network trains.",
        above=0,
        at_most=1,
    )

    @property
    def whole(self) -> bool:
        """Whether the body trains as well as the head."""
        return self.beta < 1

    @property
    def guided(self) -> bool:
        """A guide reads the probe of the original body, so that body must stay."""
        return not self.whole

    def editing(self, tap: Tap, rows: Examples) -> Steering:
        """Set the given concepts exactly (Eq. 6.1), unless the settings call for Eq. 6.2."""
        if self.whole or self.distance or self.strength or not tap.probe.linear:
            return self.steering(tap.probe, tuned=True)
        return Pinned.of(tap.concepts, tap.probe, rows)

    def loss(self, run: Run, cut: Cut, batch: Batch) -> Tensor:
        """Evaluate Eq. 6.5 for each row."""
        edited = run.outcome.loss(run.intervened(cut, batch), batch.rows.codes)
        if not self.whole:
            return edited
        plain = run.outcome.loss(run.raw(cut), batch.rows.codes)
        return (1 - self.beta) * plain + self.beta * edited


@attrs.frozen(kw_only=True, eq=False)
class MultitaskFinetuning(Finetuning):
    """Fine-tune the whole network to predict the concepts as well, and then probe it again.

    See Marcinkevičs (2024), Eq. 6.7.
    """

    name = "multitask_finetuning"
    body_rate = 1.0

    concept_weight: float = gw.setting(1.0, "The weight of the mean concept loss.", above=0)

    @property
    def whole(self) -> bool:
        """The body trains as well as the head."""
        return True

    def extras(self, run: Run, readings: Readings) -> list[nn.Parameter]:
        """Let the probe train too. Its weights are held relative to their size at the start."""
        probe, device = run.tap.probe, run.body.device
        parts = (probe.weight, probe.bias, probe.mixing)
        run.extras = [nn.Parameter(torch.zeros_like(part, device=device)) for part in parts]
        return [part for part in run.extras if part.numel()]

    def loss(self, run: Run, cut: Cut, batch: Batch) -> Tensor:
        """Evaluate Eq. 6.7 for each row."""
        start, (weight, bias, mixing) = run.tap.probe, run.extras
        probe = attrs.evolve(
            start,
            weight=start.weight.to(weight) + weight * (10 * start.weight.square().mean().sqrt()),
            bias=start.bias.to(bias) + bias,
            mixing=start.mixing.to(mixing) + mixing,
        )
        concepts = run.tap.concepts.loss(probe(cut.features), batch.rows.values).mean(1)
        return run.outcome.loss(run.raw(cut), batch.rows.codes) + self.concept_weight * concepts

    def finish(
        self, run: Run, study: Study, readings: tuple[Readings, Readings]
    ) -> tuple[Tap, Steering]:
        """Fit a new probe."""
        tap = self.fit(study, *readings)[0]
        return tap, self.steering(tap.probe, tuned=False)


@attrs.frozen(kw_only=True, eq=False)
class AppendFinetuning(Finetuning):
    """Fine-tune the head with the given concepts as further inputs.

    See Marcinkevičs (2024), Eq. 6.8.
    """

    name = "append_finetuning"

    def extras(self, run: Run, readings: Readings) -> list[nn.Parameter]:
        """Add the map from concepts to channels, which starts at 0."""
        features, concepts = readings.content[run.tap.site], run.tap.concepts
        weight = nn.Parameter(features.new_zeros(concepts.width, features.shape[1]))
        scale = 4 * features.var(0, correction=0).mean().sqrt()

        def steer(features: Tensor, values: Tensor) -> Edit:
            return Appender(concepts, weight * scale)(features, values)

        run.steer, run.extras = steer, [weight, scale]
        return [weight]

    def loss(self, run: Run, cut: Cut, batch: Batch) -> Tensor:
        """Evaluate Eq. 6.8 for each row."""
        return run.outcome.loss(run.intervened(cut, batch), batch.rows.codes)

    def finish(
        self, run: Run, study: Study, readings: tuple[Readings, Readings]
    ) -> tuple[Tap, Steering]:
        """Keep the learned map."""
        weight, scale = run.extras
        return run.tap, Appended((weight * scale).detach().cpu())
