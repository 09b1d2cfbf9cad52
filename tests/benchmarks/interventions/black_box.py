"""The simulated rows and the network that the thesis studies, split 60/20/20."""

import torch
from torch import nn
from torch.nn import functional as F

from glasswork import kit
from glasswork_interventions import simulate

LAYER = "0"


def splits(scenario, seed):
    data = simulate(scenario, seed=seed)
    return [data.take(slice(*ends)) for ends in ((0, 30_000), (30_000, 40_000), (40_000, 50_000))]


def _blocks(features):
    return [
        layer
        for width in (features, 256, 256)
        for layer in (nn.Linear(width, 256), nn.ReLU(), nn.Dropout(0.05), nn.BatchNorm1d(256))
    ]


def black_box(rows, seed):
    """Train the authors' architecture on x and y alone."""
    with kit.seeded(seed):
        blocks = _blocks(rows.x.shape[1])
        body = nn.Sequential(*blocks, nn.Linear(256, 256), nn.ReLU())
        module = nn.Sequential(
            body, nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
        )

    def loss(some):
        return F.binary_cross_entropy_with_logits(module(rows.x[some])[:, 0], rows.y[some])

    return _trained(module, loss, rows, seed)


def thesis_bottleneck(rows, seed):
    """Train the thesis's CBM (Appendix D.3): the same blocks, jointly, with the concept sum."""
    count = rows.concepts.shape[1]
    with kit.seeded(seed):
        body = nn.Sequential(*_blocks(rows.x.shape[1]), nn.Linear(256, count))
        head = nn.Sequential(nn.Linear(count, 256), nn.ReLU(), nn.Linear(256, 1))

    def loss(some):
        logits = body(rows.x[some])
        target = F.binary_cross_entropy_with_logits(head(logits.sigmoid())[:, 0], rows.y[some])
        return target + count * F.binary_cross_entropy_with_logits(logits, rows.concepts[some])

    return _trained(nn.ModuleList([body, head]), loss, rows, seed)


def _trained(module, loss, rows, seed):
    """Stop early on a tenth of the rows."""
    count = len(rows) * 9 // 10
    batches = kit.minibatches(count, 256, torch.device("cpu"))
    kit.train(
        module,
        loss,
        batches,
        epochs=100,
        seed=seed,
        validate=lambda: loss(slice(count, None)),
        patience=3,
    )
    return module
