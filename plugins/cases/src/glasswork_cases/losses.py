"""The losses whose gradients measure a member's influence, and their curvature."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_cases.corpus import classes_of

_MOST_COUPLED = 256


class Loss:
    """A loss for each row, as a function of the model's output.

    Attributes:
        name: What it is, in words.
        rank: The number of directions that make up its curvature for one row.
    """

    def __init__(
        self, model: gw.Model, rows: gw.Data, corpus: gw.Data, given: Any, positive: Any
    ) -> None:
        output = model.predict(x := gw.tree.take(rows.x, slice(1)))
        self.spec, self.rank, self.function = model.spec, output.numel(), None
        inputs = kit.Inputs.choose(model, x, None)
        self.slot = inputs.slots[0]
        mirrors = output.numel() == inputs.tensors[0].numel() and not inputs.discrete
        if given is None and mirrors and not model.classes:
            if output.ndim <= 2 and not (self.rank == 1 and corpus.has("y")):
                raise gw.SettingsError(
                    "The output is as large as the input. Say loss='reconstruction' for an "
                    "autoencoder, or loss='prediction' for a classifier or regression."
                )
            given = "reconstruction" if output.ndim > 2 else None
        self.label: kit.Label | None = None
        if callable(given):
            self.name, self.function = "custom", given
        elif given == "reconstruction":
            if not mirrors:
                raise gw.SettingsError("loss='reconstruction' needs an output like the input.")
            self.name = "reconstruction"
        elif given not in (None, "prediction"):
            raise gw.SettingsError(gw.unknown("loss", given, ["prediction", "reconstruction"]))
        elif model.kind == "values":
            self.name = "squared error"
        elif model.kind == "embedding" or output.ndim > 2:
            raise gw.SettingsError(
                "This output has no loss of its own. Give loss=, a function of the output and a "
                "gw.Data that returns one number for each row. Or use nearest_neighbours."
            )
        else:
            self.name = "cross-entropy"
            self.separate = self.rank == 1 or bool(self.spec.multilabel)
            labelled = next((d for d in (corpus, rows) if d.has("y")), None)
            if labelled is not None and not (self.separate and self.rank > 1):
                self.label = classes_of(labelled.get("y"), model, self.rank, positive)

    def _log_probabilities(self, output: Tensor) -> Tensor:
        """Give (N, separate decisions, classes)."""
        scores = output.reshape(len(output), -1)
        if self.spec.kind == "logits":
            if self.separate:
                return torch.stack([torch.zeros_like(scores), scores], 2).log_softmax(2)
            return scores[:, None].log_softmax(2)
        shares = scores if self.spec.kind == "probabilities" else scores.exp()
        shares = torch.stack([1 - shares, shares], 2) if self.separate else shares[:, None]
        return shares.clamp(min=1e-30).log()

    def truth(self, rows: gw.Data, output: Callable[[], Tensor]) -> Tensor | None:
        """Give what the output is held against. A class that is not given is the predicted one."""
        if self.function is not None:
            return None
        if self.name == "reconstruction":
            return gw.tree.leaves(rows.x)[self.slot]
        if not rows.has("y"):
            if self.name == "squared error":
                raise gw.DataError(
                    "A regression's loss needs y for the corpus and for the explained rows: pass "
                    "gw.Data(x, y=...)."
                )
            return self._log_probabilities(output().detach()).argmax(2)
        given = self.label.encode(rows.y) if self.label else _numbers(rows.y, self.name)
        given = given.reshape(len(rows), -1)
        if not self.label and given.shape[1] != self.rank:
            raise gw.DataError(f"y has {given.shape[1]} numbers a row, and the output {self.rank}.")
        if (missing := given.isnan().any(1)).any():
            ids = rows.get("ids")[missing.cpu().numpy()]
            raise gw.DataError(f"y is missing in rows {gw.listing(ids)}. Leave them out.")
        return given

    def _values(self, output: Tensor, rows: gw.Data, truth: Tensor | None) -> Tensor:
        if truth is None:
            assert self.function is not None
            losses = self.function(output, rows)
            if not isinstance(losses, Tensor) or losses.shape[:1] != (len(output),):
                raise gw.SettingsError("loss= must return a tensor with one loss for each row.")
            if not losses.requires_grad:
                raise gw.SettingsError("loss= must be differentiable in the model's output.")
            return losses
        if self.name == "cross-entropy":
            classes = truth.to(output.device, torch.long).unsqueeze(2)
            return -self._log_probabilities(output).gather(2, classes)
        return (output - truth.to(output).reshape_as(output)).square() / 2

    def slope(self, output: Tensor, rows: gw.Data, truth: Tensor | None) -> Tensor:
        """Differentiate each row's loss in its output."""
        kit.require_finite(output, rows, "The outputs for rows or corpus members")
        leaf = kit.wide(output).detach().requires_grad_()
        return torch.autograd.grad(self._values(leaf, rows, truth).sum(), leaf)[0]

    def root(self, output: Tensor, rows: gw.Data) -> Callable[[Tensor], Tensor]:
        """Give the map from (N, rank) numbers e to R e, where R R' is the loss's curvature."""
        leaf = kit.wide(output).detach().requires_grad_()
        if self.function is not None:
            return _custom_root(self._values(leaf, rows, None), leaf)
        if self.name != "cross-entropy":
            return lambda mix: mix.view_as(leaf)
        logs = self._log_probabilities(leaf)  # The Fisher information is the curvature.
        roots = (logs.detach() / 2).exp()
        if self.separate:
            terms = roots.prod(2) * (logs[..., 1] - logs[..., 0])
        else:
            terms = (roots * logs)[:, 0]
        return lambda mix: torch.autograd.grad(terms, leaf, mix, retain_graph=True)[0]


def _numbers(y: Any, loss: str) -> Tensor:
    try:
        return (
            y
            if isinstance(y, Tensor)
            else torch.tensor(
                np.asarray(y.astype(float) if hasattr(y, "iloc") else y, float), device="cpu"
            )
        )
    except (TypeError, ValueError) as error:
        raise gw.DataError(
            f"The {loss} needs numbers as y, one for each output ({error}). Give those, or "
            "another loss=."
        ) from error


def _custom_root(losses: Tensor, output: Tensor) -> Callable[[Tensor], Tensor]:
    """Take the square root of each row's Hessian in its output, without negative directions."""
    slope = torch.autograd.grad(losses.sum(), output, create_graph=True)[0].reshape(len(output), -1)
    slope = slope + 0 * output.view_as(slope)  # A linear loss would have no graph.

    def times(vector: Tensor) -> Tensor:
        (product,) = torch.autograd.grad(slope, output, vector.expand_as(slope), retain_graph=True)
        return product.reshape_as(slope)

    size = slope.shape[1]
    diagonal, probe = times(slope.new_ones(size)), torch.arange(size, device=slope.device).cos()
    if torch.allclose(times(probe.to(slope)), diagonal * probe, rtol=1e-3, atol=1e-12):
        return lambda mix: (mix * diagonal.clamp(min=0).sqrt()).view_as(output)
    if size > _MOST_COUPLED:
        raise gw.SettingsError(
            f"influence takes a loss= that couples up to {_MOST_COUPLED} outputs, not {size}. Use "
            "a sum over single outputs, or tracin."
        )
    units = torch.eye(size, device=slope.device, dtype=slope.dtype)
    values, vectors = torch.linalg.eigh(torch.stack([times(unit) for unit in units], 1))
    root = (vectors * values.clamp(min=0).sqrt()[:, None]) @ vectors.mT
    return lambda mix: (root @ mix[..., None]).view_as(output)
