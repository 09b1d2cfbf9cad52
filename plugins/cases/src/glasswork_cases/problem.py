"""One batch as the searches see it: each row is F cells, and a category is one cell."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_cases.features import Features, as_array
from glasswork_cases.goal import Goal

if TYPE_CHECKING:
    from glasswork_cases.counterfactual import Counterfactual


class Problem:
    """The rows, what they may become, and at what cost.

    Numbers come first among the cells. A category's cell is the number of its level, or -1.

    Attributes:
        origin: (N, F) cells, with 0 for a missing number.
        low: (N, numbers) least values that a changed number may have.
        high: (N, numbers) greatest values.
        free: (N, F) marks the cells that may change.
        scale: (F,) changes that count as a distance of 1.
        allowed: For each category, (N, levels) marks those to which it may change.
        rarity: For each category, the share of reference rows that lack each level.
    """

    def __init__(self, method: "Counterfactual", inputs: kit.Inputs, features: Features) -> None:
        self.inputs, self.sparsity, self.diversity = inputs, method.sparsity, method.diversity
        self.features, self.like = features, inputs.tensors[0]
        self.flat = flat = kit.wide(self.like).flatten(1)
        self.fixed = self._marked(method.fixed, "fixed")
        low, high = self._cells(features.low).to(flat), self._cells(features.high).to(flat)
        low = torch.where(self._marked(method.increase, "increase"), low.maximum(flat), low)
        high = torch.where(self._marked(method.decrease, "decrease"), high.minimum(flat), high)
        held, scale = self.fixed | ~flat.isfinite(), self._cells(features.scale)[0].to(flat)
        self._categorise(held, low, high)
        numeric, self.origin = self.numeric, self.encode(flat)
        self.whole = self._cells(features.whole)[0, numeric]
        self.low = low[:, numeric].ceil().where(self.whole, low[:, numeric])
        self.high = high[:, numeric].floor().where(self.whole, high[:, numeric])
        movable = ~held[:, numeric] & (self.low <= self.high)
        self.free = torch.cat([movable, *(may.any(1, keepdim=True) for may in self.allowed)], 1)
        self.scale = torch.cat([scale[numeric], *(scale[own[:1]] for own in self.columns)])
        self.nominal = torch.arange(len(self.scale), device=flat.device) >= self.numbers
        self.most_changes = method.most_changes or len(self.scale)

    def _cells(self, values: Any) -> Tensor:
        """Give each of the input's numbers its feature's value, as (1, P)."""
        shape = [-1 if axis == self.features.axis else 1 for axis in range(self.like.ndim)]
        spread = torch.tensor(values, device=self.flat.device).view(shape)
        return spread.expand_as(self.like[:1]).reshape(1, -1)

    def _marked(self, given: Any, setting: str) -> Tensor:
        """Read a list of features, or a mask of a row, as (1, P) marks."""
        mask = as_array(given)
        if mask.dtype != bool:
            positions = self.features.positions(given, setting)
            return self._cells(np.isin(np.arange(len(self.features.names)), positions))
        try:
            row = np.broadcast_to(mask, self.like[:1].shape)
        except ValueError as error:
            raise gw.SettingsError(
                f"{setting}= has shape {mask.shape}, but a row has {tuple(self.like.shape[1:])}."
            ) from error
        return torch.tensor(row.reshape(1, -1), device=self.flat.device)

    def _categorise(self, held: Tensor, low: Tensor, high: Tensor) -> None:
        """Find the levels that each row may take, and the cell that each column comes from."""
        flat, categories = self.flat, self.features.categories
        self.columns = [flat.new_tensor(c.columns, dtype=torch.long) for c in categories]
        self.patterns = [flat.new_tensor(c.patterns) for c in categories]
        self.numeric = torch.ones_like(held[0])
        self.numeric[[column for c in categories for column in c.columns]] = False
        self.numbers, self._owner = int(self.numeric.sum()), self.numeric.cumsum(0) - 1
        self._levels = flat.new_zeros(max([1, *map(len, self.patterns)]), flat.shape[1])
        self.allowed, self.rarity = [], []
        seen = (
            flat[:0]
            if (rows := self.features.reference) is None
            else rows[:: len(rows) // 2000 + 1]
        )
        for number, (columns, patterns) in enumerate(zip(self.columns, self.patterns, strict=True)):
            self._owner[columns] = self.numbers + number
            self._levels[: len(patterns), columns] = patterns
            inside = (patterns >= low[:, None, columns]) & (patterns <= high[:, None, columns])
            same = patterns == flat[:, None, columns]
            self.allowed.append((same | (inside & ~held[:, None, columns])).all(2) & ~same.all(2))
            self.rarity.append(
                (patterns != seen[:, None, columns]).any(2).sum(0) / max(len(seen), 1)
            )

    def encode(self, flat: Tensor) -> Tensor:
        """Turn (n, P) inputs into (n, F) cells."""
        levels = []
        for columns, patterns in zip(self.columns, self.patterns, strict=True):
            same = (flat[:, None, columns] == patterns).all(2)
            numbers = torch.arange(1, len(patterns) + 1, device=flat.device)
            levels.append((same * numbers).sum(1, keepdim=True) - 1)
        return torch.cat([flat[:, self.numeric].nan_to_num(0, 0, 0), *levels], 1)

    def decode(self, points: Tensor, rows: Tensor) -> Tensor:
        """Turn (n, F) cells that stand in for `rows` into the model's input."""
        values, changed = points, points != self.origin[rows]
        if self.columns:
            values, changed = (each.index_select(1, self._owner) for each in (values, changed))
            levels = values.clamp(0, len(self._levels) - 1).long()
            values = values.where(self.numeric, self._levels.gather(0, levels))
        return values.where(changed, self.flat[rows]).to(self.like).view(-1, *self.like.shape[1:])

    def distances(self, points: Tensor, others: Tensor) -> Tensor:
        """Give the distance in each cell."""
        apart = (points - others).abs()
        return (apart.sign().where(self.nominal, apart) if self.columns else apart) / self.scale

    def costs(self, points: Tensor, origin: Tensor) -> Tensor:
        """Give each cell's distance, plus the price of changing it at all."""
        apart = self.distances(points, origin)
        return apart + self.sparsity * apart.sign()

    def snap(self, values: Tensor, rows: Any, cells: Any = slice(None)) -> Tensor:
        """Give the nearest allowed values for these numbers, or the row's own where unchanged."""
        origin = self.origin[:, : self.numbers][rows, cells]
        free = self.free[:, : self.numbers][rows, cells]
        near = values.round().where(self.whole[cells], values)
        near = near.clamp(self.low[rows, cells], self.high[rows, cells]).to(self.like).to(values)
        return near.where(free & (values != origin), origin)

    def margins(self, goal: Goal, rows: Tensor, points: Callable[[slice], Tensor]) -> Tensor:
        """Evaluate points that stand in for `rows`, and are made batch by batch."""
        margins = self.origin.new_empty(len(rows))

        def run(some: slice) -> None:
            x = self.inputs.swapped([self.decode(points(some), rows[some])], rows[some])
            margins[some] = goal.margin(self.inputs.model.forward(x), rows[some])

        for _ in self.inputs.model.in_batches(run, len(rows), self.inputs.x):
            pass
        return margins
