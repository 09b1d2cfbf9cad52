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
_TOKENS = "tokens"


class Inputs:
    """Follows the model's real inputs or, for categories and tokens, what its embedding makes.

    A first round of passes is at the rows themselves, and gives the gradients and the features'
    means. Later rounds are at points on the way from the means to the rows, and add up to
    integrated gradients. A token's way starts at an embedding of zero.

    Attributes:
        point: None in the first round, and then the share of the way with its quadrature weight.
    """

    def __init__(self, network: Network, data: gw.Data) -> None:
        self.model = model = network.model
        known = model.columns.names if model.columns else getattr(data.x, "columns", ())
        self._columns = tuple(map(str, known))
        tables = (c.address for c in network.calls[:-1] if issubclass(c.type, nn.Embedding))
        self._embedding = (model.hints.embedding or next(tables, "")).partition("#")[0]
        self.point: tuple[float, float] | None = None
        self._sums: dict[str, Tensor | None] = {}  # Of the gradient, the value, 1 and the integral.
        self._tokens: dict[int, list[float]] = {}  # Of the gradient and the integral.
        self._ways: dict[str, Tensor] = {}
        self._ids: Tensor | None = None

    @property
    def found(self) -> bool:
        """Whether the first round met any feature."""
        return bool(self._tokens) or any(sums is not None for sums in self._sums.values())

    def _leaf(self, name: str, value: Tensor) -> Tensor:
        """Give the tensor at the present point, and note its whole way."""
        value, sums = value.detach(), self._sums.get(name)
        if self.point is None or (sums is None and name != _TOKENS):
            self._ways[name] = value
            return value.requires_grad_()
        start = 0 if sums is None else (sums[1] / sums[2].clamp(min=1)).to(value.dtype)
        self._ways[name] = value - start
        return (start + self.point[0] * self._ways[name]).requires_grad_()

    @contextmanager
    def watch(self, x: Any) -> Iterator[tuple[Any, dict[str, Tensor]]]:
        """Yield `x` for a pass, and the tensors whose gradients `add` needs after it."""
        leaves, tensors, table = dict[str, Tensor](), [], self.model.hints.owners
        for path, leaf in gw.tree.items(x):
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim and not table:
                name = ".".join(map(str, path)) or _SOLE
                leaves[name] = leaf = self._leaf(name, leaf)
            tensors += [leaf] if isinstance(leaf, Tensor) else []
        x, name = gw.tree.rebuild(x, tensors), _SOLE if table else _TOKENS
        if not self._embedding:
            yield x, leaves
            return

        def hook(layer: nn.Module, arguments: Any, output: Any) -> Any:
            self._ids = ids = next(iter(gw.tree.leaves(arguments)), None)
            text = ids is not None and not ids.is_floating_point()
            if name in leaves or not isinstance(output, Tensor) or not (table or text):
                return output
            leaves[name] = self._leaf(name, output)
            return leaves[name].clone()

        with self.model.module.get_submodule(self._embedding).register_forward_hook(hook):
            yield x, leaves

    @torch.no_grad()
    def add(self, leaves: dict[str, Tensor], gradients: list[Tensor]) -> None:
        """Take in one pass's gradients."""
        for name, gradient in zip(leaves, gradients, strict=True):
            present = self._ways[name].isfinite()
            way, gradient = (t.to(gradient).where(present, 0) for t in (self._ways[name], gradient))
            if name == _TOKENS:
                self._add_tokens((gradient * way).sum(-1))
            elif self.point is None:
                sums = torch.stack([t.sum(0) for t in (gradient, way, present.to(way), 0 * way)])
                earlier = self._sums.get(name, torch.zeros_like(sums))
                alike = earlier is not None and earlier.shape == sums.shape  # Or no feature recurs.
                self._sums[name] = earlier + sums if earlier is not None and alike else None
            elif (total := self._sums.get(name)) is not None:
                total[3] += self.point[1] * (gradient * way).sum(0)

    def _add_tokens(self, products: Tensor) -> None:
        if self._ids is None or self._ids.shape != products.shape:
            return
        tokens, positions = self._ids.unique(return_inverse=True)
        sums = products.new_zeros(len(tokens)).index_add_(0, positions.ravel(), products.ravel())
        slot, weight = (0, 1.0) if self.point is None else (1, self.point[1])
        for token, value in zip(tokens.tolist(), sums.tolist(), strict=True):
            self._tokens.setdefault(token, [0.0, 0.0])[slot] += weight * value

    def results(self, rows: int) -> tuple[dict[str, Floats], dict[str, Floats], dict[str, Any]]:
        """Give each input's influences, removal effects and names, for data of so many rows."""
        influence, removal, names = {}, {}, {}
        for name, sums in self._sums.items():
            if sums is None:
                continue
            gradient, _, _, integral = sums.cpu().double().numpy()
            influence[name], removal[name] = gradient / rows, -integral
            if owners := self.model.hints.owners:
                several = np.bincount(owners) > 1  # Categories have no direction to move in.
                influence[name] = np.where(several, np.nan, np.bincount(owners, influence[name]))
                removal[name] = np.bincount(owners, removal[name])
            if self._columns and influence[name].shape == (len(self._columns),):
                names[name] = self._columns
        if self._tokens:
            tokens, name = sorted(self._tokens), _TOKENS if influence else _SOLE
            gradient, integral = np.array([self._tokens[token] for token in tokens]).T
            influence[name], removal[name] = gradient / rows, -integral
            names[name] = tuple(map(str, getattr(self.model.reader, "tokens", list)(tokens)))
        return influence, removal, names
