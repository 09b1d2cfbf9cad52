"""From a user's data to a fitted bottleneck."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_bottleneck import inputs
from glasswork_bottleneck.assessment import assess
from glasswork_bottleneck.model import Bottleneck
from glasswork_bottleneck.network import Affine
from glasswork_bottleneck.objective import Objective
from glasswork_bottleneck.rows import Reading, Rows, read
from glasswork_bottleneck.training import Training
from glasswork_bottleneck.views import Packed

if TYPE_CHECKING:
    from glasswork_bottleneck.family import ConceptBottleneck

_FEWEST_ROWS, _MANY_CLASSES = 8, 50


def fit(settings: "ConceptBottleneck", data: gw.Data, device: torch.device) -> Bottleneck:
    """Read and code the data, train the network, and score it."""
    sources, features = inputs.survey(
        data, settings.backbone, settings.layer, bool(settings.fusion), device
    )
    front = _front(sources, features, device)
    parts = [data] if data.validation is None else [data, data.validation]
    readings = [read(part, front, sources, features) for part in parts]
    given, pictures = readings[0].labels, readings[0].pictures
    label = kit.Label.of(given["y"], kind=settings.target_kind, positive=settings.positive)
    concepts = kit.Concepts.of(given["concepts"], settings.kinds)
    for one in (label, *concepts.labels):
        if one.width > max((data.size or one.width * 2) // 2, _MANY_CLASSES):
            raise gw.DataError(
                f"{one.name} has {one.width} classes, nearly one a row. Is it an id?"
            )
    y = torch.cat([label.encode(r.labels["y"]) for r in readings]).float()[:, None]
    c = torch.cat([concepts.encode(r.labels["concepts"]) for r in readings])
    train, held = _split(settings, label, y[:, 0], readings)
    y, c, train, held = (tensor.to(device) for tensor in (y, c, train, held))

    rows = Rows(front, sources, parts, train, held)
    for position, (source, cut) in enumerate(zip(sources, features, strict=True)):
        kept = _kept(readings, position)
        if kept is not None and source.columns is not None and not source.multiview and cut is None:
            kit.check_table(kept.values, source.columns, {"target": y[:, 0]})
        rows.add(source, kept, cut, settings.specialise and settings.hidden > 0)
    del readings, kept
    target = Objective.of(kit.Concepts((label,)), y, train, settings.balance)
    by_row = torch.where(y.isnan(), 1, target.weights)
    training = Training(
        settings, rows, Objective.of(concepts, c, train, settings.balance, by_row), target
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
        pictures=pictures,
        report=assess(training, network, values, side, c, y),
    )


def _split(
    settings: "ConceptBottleneck", label: kit.Label, y: Tensor, readings: list[Reading]
) -> tuple[Tensor, Tensor]:
    """Give the numbers of the training rows and of the held-out rows."""
    numbers, given = np.arange(len(y)), readings[0].labels
    if len(readings) > 1:
        train, held = np.split(numbers, [len(label.encode(given["y"]))])
    else:
        strata = y.isnan() if label.kind == "continuous" else y.nan_to_num(-1)
        halves = gw.Data(numbers, subject=given.get("subject")).hold_out(
            settings.held_out, seed=settings.seed, stratify=strata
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
