"""Concept bottleneck models: the settings, and the way from a user's data to a fitted model."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_bottleneck import inputs
from glasswork_bottleneck.model import Bottleneck
from glasswork_bottleneck.network import Affine
from glasswork_bottleneck.objective import Objective
from glasswork_bottleneck.report import BottleneckReport
from glasswork_bottleneck.rows import Reading, Rows, read
from glasswork_bottleneck.training import Training
from glasswork_bottleneck.views import Packed

_FEWEST_ROWS, _WIDEST = 8, 16_384


@attrs.frozen(kw_only=True, eq=False)
class ConceptBottleneck(gw.Family):
    """Predict named concepts, and the target from them, so that a user can read and correct both.

    The plain model is that of Koh et al. 2020. Views and the side representation follow
    Marcinkevičs 2024, chapter 5.

    `x` is a table, images, a backbone's input, `{"views": ...}` with any number of views a row, or
    a dict of such modalities. Concept labels and targets may be missing.
    """

    name: ClassVar[str] = "concept_bottleneck"
    needs: ClassVar[tuple[str, ...]] = ("y", "concepts")

    backbone: Any = gw.setting(None, "A model that encodes one view, or a dict by modality.")
    layer: str | Mapping[str, str] | None = gw.setting(
        None, "Where to cut the backbone. By default before its classifier."
    )
    tune: bool = gw.setting(False, "Whether the backbone is trained too.")
    fusion: Literal["mean", "lstm", "attention"] | None = gw.setting(
        None, "How a row's views are joined; by default their mean. Only 'lstm' sees their order."
    )
    specialise: bool = gw.setting(
        True, "Whether clearly different kinds of view each get their own first layer."
    )
    training: Literal["sequential", "independent", "joint"] = gw.setting(
        "sequential", "Whether the head learns from predicted concepts, true ones, or with them."
    )
    side: int = gw.setting(
        0, "The size of a representation for what the concepts miss.", at_least=0, at_most=_WIDEST
    )
    independence: float = gw.setting(
        0.1, "The weight of the adversary that keeps concepts out of that.", at_least=0
    )
    concept_weight: float = gw.setting(1.0, "The concept loss's weight in joint training.", above=0)
    corrections: float = gw.setting(
        0.5,
        "The share of rows in which the head trains on corrected concepts.",
        at_least=0,
        at_most=1,
    )
    balance: bool = gw.setting(True, "Whether rare classes weigh more in the losses.")
    kinds: str | Mapping[str, str] | None = gw.setting(
        None, "'binary', 'categorical' or 'continuous': for all concepts, or by name."
    )
    target_kind: Literal["binary", "categorical", "continuous"] | None = gw.setting(
        None, "The kind of y. By default it is read from the values."
    )
    positive: str | int | bool | float | None = gw.setting(
        None, "The positive class of a binary y."
    )
    hidden: int = gw.setting(
        256, "The encoder's width. With 0 the concepts are linear.", at_least=0, at_most=_WIDEST
    )
    target_hidden: int = gw.setting(
        64, "The head's width. With 0 the head is linear.", at_least=0, at_most=_WIDEST
    )
    dropout: float = gw.setting(
        0.3, "The share of features dropped in training.", at_least=0, below=1
    )
    weight_decay: float = gw.setting(1.0, "AdamW's decay of the encoder's weights.", at_least=0)
    learning_rate: float = gw.setting(3e-3, "The encoder's step size.", above=0)
    backbone_rate: float = gw.setting(5e-5, "A tuned backbone's step size.", above=0)
    batch_size: int | None = gw.setting(None, "Rows a step. By default 32 to 256.", at_least=1)
    epochs: int = gw.setting(200, "The most epochs of each phase.", at_least=1)
    patience: int = gw.setting(3, "The epochs without gain that end a phase.", at_least=1)
    held_out: float = gw.setting(
        0.2, "The share of rows for stopping, calibration and the report.", above=0, below=1
    )
    seed: int = gw.setting(0, "Seeds the split, the weights and the batches.", at_least=0)

    def fit(self, data: gw.Data, device: torch.device) -> Bottleneck:
        """Fit the model, and score it on held-out rows."""
        if self.tune and self.backbone is None:
            raise gw.SettingsError("tune=True needs a backbone= to tune.")
        if data.size is None and data.validation is None:
            data.take([0])  # Refuses a loader that may repeat rows, and asks for validation=.
        with kit.seeded(self.seed, device):
            return self._fit(data, device)

    def _fit(self, data: gw.Data, device: torch.device) -> Bottleneck:
        sources, features = inputs.survey(
            data, self.backbone, self.layer, bool(self.fusion), device
        )
        front = _front(sources, features, device)
        parts = [data] if data.validation is None else [data, data.validation]
        readings = [read(part, front, sources, features) for part in parts]
        given = readings[0].labels
        label = kit.Label.of(given["y"], kind=self.target_kind, positive=self.positive)
        concepts = kit.Concepts.of(given["concepts"], self.kinds)
        y = torch.cat([label.encode(r.labels["y"]) for r in readings]).float()[:, None]
        c = torch.cat([concepts.encode(r.labels["concepts"]) for r in readings])
        train, held = self._split(label, y[:, 0], readings)
        y, c, train, held = (tensor.to(device) for tensor in (y, c, train, held))

        rows = Rows(front, sources, parts, train, held)
        for position, (source, cut) in enumerate(zip(sources, features, strict=True)):
            rows.add(source, _kept(readings, position), cut, self.specialise and self.hidden > 0)
        del readings
        target = Objective.of(kit.Concepts((label,)), y, train, self.balance)
        by_row = torch.where(y.isnan(), 1, target.weights)
        training = Training(
            self, rows, Objective.of(concepts, c, train, self.balance, by_row), target
        )
        network, values, side = training.run()

        table = rows.stems[0].get_submodule("0") if rows.cache[0] else None
        if isinstance(table, kit.TableEncoder) and not isinstance(front.reader, inputs.Inputs):
            front = front.replace(hints=table.hints("stems.0.0"), columns=table.columns)
        return Bottleneck(
            network,
            outputs=_outputs(label, concepts, side is not None),
            reader=front.reader,
            columns=front.columns,
            hints=front.hints,
            batch_size=front.batch_size,
            concepts=concepts,
            label=label,
            histograms=kit.Histograms.of(concepts, values[train], label, y[train]),
            report=BottleneckReport.of(training, network, values, side, c, y),
        )

    def _split(self, label: kit.Label, y: Tensor, readings: list[Reading]) -> tuple[Tensor, Tensor]:
        """Give the numbers of the training rows and of the held-out rows."""
        numbers, given = np.arange(len(y)), readings[0].labels
        if len(readings) > 1:
            train, held = np.split(numbers, [len(label.encode(given["y"]))])
        else:
            strata = y.isnan() if label.kind == "continuous" else y.nan_to_num(-1)
            halves = gw.Data(numbers, subject=given.get("subject")).hold_out(
                self.held_out, seed=self.seed, stratify=strata
            )
            train, held = (half.x for half in halves)
        known = y.numpy()[train][~y.isnan().numpy()[train]]
        if len(known) < _FEWEST_ROWS or y[held].isnan().all():
            raise gw.DataError(
                f"A fit needs {_FEWEST_ROWS} training rows with a y, and a held-out one. There are "
                f"{len(known)} and {int((~y[held].isnan()).sum())}."
            )
        if known.min() == known.max():
            raise gw.DataError("y has the same value in every training row: nothing to predict.")
        return torch.from_numpy(train), torch.from_numpy(held)


def _front(
    sources: tuple[inputs.Source, ...], features: list[kit.Features | None], device: torch.device
) -> gw.Model:
    """Give a model that prepares inputs as the fitted one will."""
    (source, *others), cut = sources, features[0]
    anchor = Affine(torch.ones(1, device=device, dtype=torch.float32))
    if others or source.multiview or source.name is not None:
        return gw.Model(anchor, reader=inputs.Inputs(sources)).isolated()
    if cut is None:
        return gw.Model(anchor, columns=source.columns).isolated()
    return cut.model("stems.0.0").isolated()


def _kept(readings: list[Reading], position: int) -> Packed | None:
    """Join what was kept of one modality from the data and the validation data."""
    first, *others = (reading.kept[position] for reading in readings)
    if first is None or not others:
        return first
    if others[0] is None:
        raise gw.DataError("The validation rows lack a modality, or have it in another shape.")
    return Packed.concat([first, others[0]])


def _outputs(label: kit.Label, concepts: kit.Concepts, side: bool) -> dict[str, gw.Output]:
    mixed = "continuous" in concepts.kinds
    return {
        "target": gw.Output(
            "target", "values" if label.kind == "continuous" else "logits", False, label.classes
        ),
        "concepts": gw.Output(
            "concepts", "values" if mixed else "probabilities", True, concepts.columns
        ),
        **({"side": gw.Output("side", "embedding")} if side else {}),
    }
