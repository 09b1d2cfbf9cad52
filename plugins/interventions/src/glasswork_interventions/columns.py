"""Between the K concepts and the W columns that hold their values."""

import torch
from torch import Tensor

from glasswork import kit


def columns_of(concepts: kit.Concepts, kind: str, like: Tensor) -> Tensor:
    """Mark the columns that belong to concepts of one kind."""
    kinds = concepts.kinds
    return torch.tensor([kinds[owner] == kind for owner in concepts.owners], device=like.device)


def centred(concepts: kit.Concepts, values: Tensor) -> Tensor:
    """Code a probability from -1 to 1, and standardise a continuous concept."""
    if "continuous" not in concepts.kinds:
        return 2 * values - 1
    coded = concepts.standardise(values)
    return coded.where(columns_of(concepts, "continuous", coded), 2 * coded - 1)


def _firsts(concepts: kit.Concepts) -> list[int]:
    owners = concepts.owners
    return [i for i, owner in enumerate(owners) if not i or owners[i - 1] != owner]


def labelled(concepts: kit.Concepts, values: Tensor) -> Tensor:
    """Mark, (N, K), the concepts that (N, W) values give."""
    return ~values[:, _firsts(concepts)].isnan()


def codes_of(concepts: kit.Concepts, values: Tensor) -> Tensor:
    """Turn (N, W) values back into (N, K) codes."""
    codes = values[:, _firsts(concepts)]
    for k, label in enumerate(concepts.labels):
        if label.kind == "categorical":
            codes[:, k] = values[:, concepts.span(label.name)].argmax(1) + 0 * codes[:, k]
    return codes
