"""The influence of input features, summed over batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork_fairness.groups import Floats
from glasswork_fairness.units import Network

_SOLE = "input"


class Inputs:
    """Follows the model's real inputs or, for categories and tokens, what its embedding makes."""

    def __init__(self, network: Network, data: gw.Data) -> None:
        self.model = model = network.model
        known = model.columns.names if model.columns else getattr(data.x, "columns", ())
        self._columns = tuple(map(str, known))
        tables = (c.address for c in network.calls[:-1] if issubclass(c.type, nn.Embedding))
        self._embedding = (model.hints.embedding or next(tables, "")).partition("#")[0]
        self._sums: dict[str, Tensor | None] = {}  # Of gradient, gradient * value, value, and 1.
        self._tokens: dict[int, float] = {}
        self._ids: Tensor | None = None

    @contextmanager
    def watch(self, x: Any) -> Iterator[tuple[Any, dict[str | None, Tensor]]]:
        """Yield `x` for a pass, and the tensors whose gradients `add` needs after it.

        The embedding's output has the key None.
        """
        leaves: dict[str | None, Tensor] = {}
        if not self.model.hints.owners:
            x = gw.tree.apply(lambda t: t.detach().requires_grad_(t.is_floating_point()), x)
            for path, leaf in gw.tree.items(x):
                if isinstance(leaf, Tensor) and leaf.requires_grad and leaf.ndim:
                    leaves[".".join(map(str, path)) or _SOLE] = leaf
        if not self._embedding:
            yield x, leaves
            return

        def hook(layer: nn.Module, arguments: Any, output: Any) -> Any:
            if None in leaves or not isinstance(output, Tensor):
                return output
            self._ids = next(iter(gw.tree.leaves(arguments)), None)
            leaves[None] = output if output.requires_grad else output.detach().requires_grad_()
            return leaves[None].clone()

        with self.model.module.get_submodule(self._embedding).register_forward_hook(hook):
            yield x, leaves

    @torch.no_grad()
    def add(self, leaves: dict[str | None, Tensor], gradients: list[Tensor]) -> None:
        """Take in one pass's gradients."""
        for (name, value), gradient in zip(leaves.items(), gradients, strict=True):
            if name is None and not self.model.hints.owners:
                self._add_tokens((gradient * value).sum(-1))
                continue
            present = value.isfinite()
            value, gradient = (t.to(gradient.dtype).where(present, 0) for t in (value, gradient))
            terms = gradient, gradient * value, value, present.to(gradient.dtype)
            sums = torch.stack([term.sum(0) for term in terms])
            earlier = self._sums.get(name or _SOLE, torch.zeros_like(sums))
            alike = earlier is not None and earlier.shape == sums.shape  # Else no feature recurs.
            self._sums[name or _SOLE] = earlier + sums if earlier is not None and alike else None

    def _add_tokens(self, products: Tensor) -> None:
        ids = self._ids
        if ids is None or ids.is_floating_point() or ids.shape != products.shape:
            return
        tokens, positions = ids.unique(return_inverse=True)
        sums = products.new_zeros(len(tokens)).index_add_(0, positions.ravel(), products.ravel())
        for token, value in zip(tokens.tolist(), sums.tolist(), strict=True):
            self._tokens[token] = self._tokens.get(token, 0.0) + value

    def results(self, rows: int) -> tuple[dict[str, Floats], dict[str, Floats], dict[str, Any]]:
        """Give each input's influences, removal effects and names, for data of so many rows."""
        influence, removal, names = {}, {}, {}
        for name, sums in self._sums.items():
            if sums is None:
                continue
            gradient, product, value, count = sums.cpu().double().numpy()
            influence[name] = gradient / rows
            removal[name] = gradient * value / np.maximum(count, 1) - product
            if owners := self.model.hints.owners:
                several = np.bincount(owners) > 1  # Categories have no direction to move in.
                influence[name] = np.where(several, np.nan, np.bincount(owners, influence[name]))
                removal[name] = np.bincount(owners, removal[name])
            if self._columns and influence[name].shape == (len(self._columns),):
                names[name] = self._columns
        if self._tokens:
            tokens, name = sorted(self._tokens), "tokens" if _SOLE in influence else _SOLE
            products = np.array([self._tokens[token] for token in tokens])
            influence[name], removal[name] = products / rows, -products
            names[name] = tuple(map(str, getattr(self.model.reader, "tokens", list)(tokens)))
        return influence, removal, names
