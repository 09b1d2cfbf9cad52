"""Checks of what a model made of some rows."""

from typing import Any

import torch
from torch import Tensor

import glasswork as gw


def require_finite(values: Any, rows: gw.Data, what: str) -> None:
    """Name the rows whose tensors hold a NaN or an infinity. `what` is as "The scores of rows"."""
    leaves = gw.tree.leaves(values)
    if all(leaf.sum().isfinite() for leaf in leaves):
        return
    finite = torch.stack([leaf.isfinite().reshape(len(leaf), -1).all(1) for leaf in leaves]).all(0)
    if not finite.all():  # The sum alone may have overflowed.
        raise gw.DataError(
            f"{what} {gw.listing(rows.get('ids')[~finite.cpu().numpy()])} are not finite. Look "
            "there for missing or infinite values, or for overflow in the model."
        )


def logit_note(model: gw.Model, target: gw.Target) -> dict[str, str]:
    """Give a `note` for the diagnostics, if a single output was read as a logit by default."""
    undeclared = next(iter(model.outputs.values())).kind is None and not model.classes
    if not (undeclared and target.negates and target.spec.kind == "logits"):
        return {}
    return {
        "note": "The single output is read as a logit, so class 0 is its negative. For a "
        "regression, use gw.wrap(model, kind='values')."
    }


def require_width(vectors: Tensor, width: int) -> Tensor:
    """Return (N, C) vectors of a layer, unless those of other rows had another width."""
    if vectors.shape[1] != width:
        raise gw.DataError(
            f"The layer has {width} numbers for some rows and {vectors.shape[1]} for others. Give "
            "inputs of one size, or leave pool=True."
        )
    return vectors
