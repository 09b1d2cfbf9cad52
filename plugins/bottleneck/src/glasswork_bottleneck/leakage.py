"""What the side representation tells of the concepts."""

import torch
from torch import Tensor

from glasswork import kit
from glasswork_bottleneck.descent import descend
from glasswork_bottleneck.network import Perceptron
from glasswork_bottleneck.objective import Objective

_WIDTH, _RATE, _STEPS, _EPOCHS, _PATIENCE = 64, 2e-2, 8, 200, 5


def probe(side: Tensor, concepts: Objective, train: Tensor, held: Tensor, seed: int) -> Tensor:
    """Fit a new probe from (N, J) side representations to the concepts, and predict `held`.

    The adversary cannot serve, since the side branch was trained to mislead it. The probe stops on
    a fifth of the training rows, so that the held-out rows take no part in it.
    """
    scale, mean = torch.std_mean(side[train], 0, correction=0)
    side = (side - mean) / scale.clamp(min=1e-6)
    shuffled = train[torch.randperm(len(train), device="cpu")]
    check, fit = shuffled.tensor_split([max(len(train) // 5, 1)])
    network = Perceptron(side.shape[1], _WIDTH, concepts.prior).to(side.device)
    order = kit.minibatches(len(fit), min(-(-len(fit) // _STEPS), 1024), side.device)

    def loss(rows: Tensor) -> Tensor:
        return concepts.coding.loss(network(side[rows]), concepts.values[rows]).mean()

    descend(
        [(network, _RATE, 0.0)],
        loss,
        lambda: (fit[part] for part in order()),
        lambda: loss(check),
        _STEPS,
        epochs=_EPOCHS,
        patience=_PATIENCE,
        seed=seed,
        label="the leakage probe",
    )
    with torch.no_grad():
        return concepts.coding.probabilities(network(side[held]))
