"""Scoring a trained network on its held-out rows."""

import math

import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_bottleneck import leakage
from glasswork_bottleneck.network import Network
from glasswork_bottleneck.report import BottleneckReport
from glasswork_bottleneck.training import Training

_BINS, _ROWS_A_BIN, _FEW_ROWS = 10, 20, 50


def assess(
    training: Training,
    network: Network,
    values: Tensor,
    side: Tensor | None,
    c: Tensor,
    y: Tensor,
) -> BottleneckReport:
    """Score a trained network from its concepts, side representation and codes for all rows."""
    train, held, concepts = training.rows.train, training.rows.held, training.concepts
    coding, (label,) = concepts.coding, training.target.coding.labels

    @torch.no_grad()
    def predict(shown: Tensor) -> Tensor:
        output = network.target(shown, None if side is None else side[held])
        return output if label.kind == "continuous" else gw.Output().probabilities(output)

    truth, predicted = concepts.values[held], predict(values[held])
    corrected = predict(torch.where(truth.isnan(), values[held], truth))
    varying = set(concepts.owners[concepts.varies].tolist())
    constant = [name for k, name in enumerate(coding.names) if k not in varying]
    notes: dict[str, object] = {"training_rows": len(train), "held_out_rows": len(held)}
    if constant:
        notes["constant_concepts"] = ", ".join(constant)
    limit = training.settings.epochs
    if late := [phase for phase, h in training.histories.items() if h.best == limit]:
        notes["still_improving"] = f"{', '.join(late)}: raise epochs"
    if len(held) < _FEW_ROWS:
        notes["warning"] = f"Scores and calibration rest on only {len(held)} held-out rows."
    leaked = None
    if side is not None:
        read = leakage.probe(side, concepts, train, held, training.settings.seed)
        leaked = kit.concept_scores(coding, read, c[held])
        for key in ("auroc", "r2"):
            if known := [s[key] for s in leaked.values() if not math.isnan(s[key])]:
                notes[f"leakage_{key}"] = sum(known) / len(known)
    return BottleneckReport(
        dims=("label", "score"),
        diagnostics=notes,
        target_scores=kit.score(label, predicted, y[held]),
        corrected_scores=kit.score(label, corrected, y[held]),
        concept_scores=kit.concept_scores(coding, values[held], c[held]),
        leakage=leaked,
        reliability=_reliability(predicted.cpu(), y[held].flatten().cpu()),
        histories=training.histories,
    )


def _reliability(predicted: Tensor, y: Tensor) -> Tensor:
    predicted, y = predicted[~y.isnan()], y[~y.isnan()]
    if predicted.ndim > 1 and predicted.shape[1] > 2:
        predicted, chosen = predicted.max(1)
        y = (chosen == y).float()
    elif predicted.ndim > 1:
        predicted = predicted[:, -1]
    pairs = torch.stack([predicted, y], 1)[predicted.argsort()]
    bins = min(max(len(pairs) // _ROWS_A_BIN, 1), _BINS)
    return torch.stack([part.mean(0) for part in pairs.tensor_split(bins)])
