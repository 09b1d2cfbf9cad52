"""The phases of a fit: concepts (Eq. 5.4 or 5.6), side branch (Eq. 5.7), target (Eq. 5.5)."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor, nn

from glasswork import kit
from glasswork_bottleneck.adversary import Adversary
from glasswork_bottleneck.descent import descend, mixed_precision
from glasswork_bottleneck.network import Affine, Branch, Network, Perceptron
from glasswork_bottleneck.objective import Objective
from glasswork_bottleneck.rows import Batch, Rows

if TYPE_CHECKING:
    from glasswork_bottleneck.family import ConceptBottleneck

_STEPS_AN_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH, _IMAGE_BATCH = 16, 32, 256, 32
_HEAD_RATE, _HEAD_DECAY, _HEAD_STEPS, _HEAD_BATCH = 3e-2, 0.01, 8, 1024
_SIDE_RATE, _SIDE_DECAY = 1 / 3, 10  # One label a row is overfitted far sooner than many concepts.
_AVERAGED_EPOCHS, _AVERAGED_STEPS = 2, 200
_STEADY_ROWS = 1000  # With so many held-out rows, their loss falls smoothly.


@attrs.define(eq=False)
class Training:
    """One fit. The output of whatever a phase leaves frozen is computed once, before it."""

    settings: "ConceptBottleneck"
    rows: Rows
    concepts: Objective
    target: Objective
    histories: dict[str, kit.History] = attrs.Factory(dict)

    def run(self) -> tuple[Network, Tensor, Tensor | None]:
        """Give the network, with its concepts and side representation for all rows."""
        rows, concepts = self.rows, self.concepts
        centring = self._centring()
        branch = self._branch(concepts.prior)
        network = Network(
            rows.sources, concepts.coding, rows.stems, branch, centring, self._head(0)
        )
        self._fit_concepts(network, [])
        if self.settings.tune:
            self._tune(network)
        logits = rows.run_all(branch, self._size)
        network.concept_calibration = concepts.calibration(logits[rows.held], rows.held)
        values = network.values(logits)
        side = self._fit_side(network, values) if self.settings.side else None
        self._fit_target(network, values, side)
        return network, values, side

    @property
    def _size(self) -> int:
        if self.settings.batch_size is not None or self.rows.streams:
            return self.settings.batch_size or _IMAGE_BATCH
        return min(max(len(self.rows.train) // _STEPS_AN_EPOCH, _SMALLEST_BATCH), _LARGEST_BATCH)

    def _centring(self) -> Affine:
        """Give each concept a range near ±1, or 0 if it never varied and so has no known effect."""
        concepts = self.concepts
        labels = [concepts.coding.labels[owner] for owner in concepts.coding.owners]
        gains = [1 / label.scale if label.kind == "continuous" else 2 for label in labels]
        gain = concepts.varies * concepts.mean.new_tensor(gains)
        return Affine(gain, -gain * concepts.mean)

    def _branch(self, bias: Tensor) -> Branch:
        own, rows = self.settings, self.rows
        fusions = [(own.fusion or "mean") if s.multiview else None for s in rows.sources]
        return Branch(rows.shapes, rows.kinds, fusions, own.hidden, own.dropout, bias).to(
            bias.device
        )

    def _head(self, side: int) -> Perceptron:
        prior, inputs = self.target.prior, self.concepts.coding.width + side
        return Perceptron(inputs, self.settings.target_hidden, prior).to(prior.device)

    def _descend(
        self,
        phase: str,
        groups: list[tuple[nn.Module, float, float]],
        loss: Callable[[Any], Tensor],
        batches: Callable[[], Iterable[Any]],
        validate: Callable[[], Tensor],
        size: int,
        cold: bool = True,
    ) -> None:
        own, steps = self.settings, -(-len(self.rows.train) // size)
        patience = 2 if len(self.rows.held) >= _STEADY_ROWS and phase != "target" else 4
        self.histories[phase] = descend(
            groups,
            loss,
            batches,
            validate,
            steps=min(_AVERAGED_EPOCHS * steps, _AVERAGED_STEPS),
            epochs=own.epochs,
            patience=own.patience or patience * max(_HEAD_STEPS // steps, 1),
            cold=cold,
            seed=own.seed + len(self.histories),
            label=f"the {phase} phase",
        )

    def _fit_concepts(self, network: Network, backbones: list[nn.Module]) -> None:
        """Minimise Eq. 5.4, or Eq. 5.6 in joint training."""
        own, rows, branch = self.settings, self.rows, network.concept_branch
        fast = mixed_precision(branch)
        joint, rate = own.training == "joint", own.learning_rate / (4 if backbones else 1)

        def total(logits: Tensor, at: Tensor, how: Callable[..., Tensor]) -> Tensor:
            loss = how(self.concepts, logits, at)
            if not joint:
                return loss
            target = how(self.target, network.logits(network.values(logits), None), at)
            return target + own.concept_weight * loss

        groups: list[tuple[nn.Module, float, float]] = [(branch, rate, own.weight_decay)]
        groups += [(network.head, rate, _HEAD_DECAY)] * joint
        groups += [(backbone, own.backbone_rate, 0.0) for backbone in backbones]
        self._descend(
            "tuning" if backbones else "joint" if joint else "concept",
            groups,
            lambda batch: total(fast(batch[1]), batch[0], Objective.loss),
            rows.shuffled(self._size),
            lambda: total(rows.run(fast, rows.held, self._size), rows.held, Objective.held_out),
            self._size,
            cold=not backbones,
        )

    def _tune(self, network: Network) -> None:
        """Go on with the backbones unfrozen, now that the layers on top of them fit."""
        found = {
            position: part
            for position, stem in enumerate(self.rows.stems)
            for part in stem.children()
            if isinstance(part, kit.Features)
        }
        for position, features in found.items():
            features.tune()
            self.rows.cache[position] = None
        self._fit_concepts(network, list(found.values()))
        self.rows.refresh(list(found), self._size)
        network.stems.requires_grad_(False)

    def _corrected(self, values: Tensor, at: Tensor) -> Tensor:
        """Give the concepts that the head trains on: some predicted, and some true."""
        truth, share = self.concepts.values[at], self.settings.corrections
        if self.settings.training != "independent":
            if not share:
                return values[at]
            # The chosen rows each have a rate of their own, from no concept to all of them.
            draws = torch.rand(len(at), len(self.concepts.coding) + 1, device=values.device)
            alone = draws[:, 1:] >= 1 - draws[:, :1] / share
            truth = truth.masked_fill(alone[:, self.concepts.owners], torch.nan)
        return torch.where(truth.isnan(), values[at], truth)

    def _judge(self, network: Network, values: Tensor) -> Callable[[Tensor | None], Tensor]:
        """Make the head's held-out loss, of the rows both as they are and corrected."""
        held, loss = self.rows.held, self.target.held_out
        shown = values[held], self._corrected(values, held)
        return lambda side: torch.stack([loss(network.logits(c, side), held) for c in shown]).mean()

    def _fit_side(self, network: Network, values: Tensor) -> Tensor:
        """Minimise Eq. 5.7, against an adversary that is at its best in each step."""
        own, rows = self.settings, self.rows
        branch = network.side_branch = self._branch(values.new_zeros(own.side))
        branch.head.linear.reset_parameters()
        network.head = self._head(own.side)
        adversary, fast = Adversary(values, own.side), mixed_precision(branch)
        judge = self._judge(network, values)

        def loss(batch: Batch) -> Tensor:
            at, side = batch[0], fast(batch[1]).tanh()
            target = self.target.loss(network.logits(self._corrected(values, at), side), at)
            return target + own.independence * adversary.penalty(side, at)

        def validate() -> Tensor:
            side = rows.run(fast, rows.held, self._size).tanh()
            return judge(side) + own.independence * adversary.explained(side, rows.held)

        groups: list[tuple[nn.Module, float, float]] = [
            (branch, own.learning_rate * _SIDE_RATE, own.weight_decay * _SIDE_DECAY),
            (network.head, _HEAD_RATE * _SIDE_RATE, _HEAD_DECAY * _SIDE_DECAY),
        ]
        self._descend("side", groups, loss, rows.shuffled(self._size), validate, self._size)
        return rows.run_all(branch, self._size).tanh()

    def _fit_target(self, network: Network, values: Tensor, side: Tensor | None) -> None:
        """Minimise Eq. 5.5 or 5.8, and calibrate the target."""
        train, held, target = self.rows.train, self.rows.held, self.target
        size = min(max(len(train) // _HEAD_STEPS, _SMALLEST_BATCH), _HEAD_BATCH)
        order = kit.minibatches(len(train), size, values.device)

        def logits(concepts: Tensor, at: Tensor) -> Tensor:
            return network.logits(concepts, None if side is None else side[at])

        judge = self._judge(network, values)
        self._descend(
            "target",
            [(network.head, _HEAD_RATE, _HEAD_DECAY)],
            lambda at: target.loss(logits(self._corrected(values, at), at), at),
            lambda: (train[part] for part in order()),
            lambda: judge(None if side is None else side[held]),
            size,
            cold=side is None and self.settings.training != "joint",
        )
        with torch.no_grad():
            raw = logits(values[held], held)
        calibration, (label,) = target.calibration(raw, held), target.coding.labels
        scale, shift = calibration.scale * label.scale, calibration.shift * label.scale + label.mean
        network.target_calibration = Affine(scale, shift)
