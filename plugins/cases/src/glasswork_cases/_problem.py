"""One batch as the searches see it: each row is F cells, and a category is one cell."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_cases._features import Features
from glasswork_cases._goal import Goal
from glasswork_cases._space import wide

if TYPE_CHECKING:
    from glasswork_cases._counterfactual import Counterfactual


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
    """

    def __init__(self, method: "Counterfactual", inputs: kit.Inputs, features: Features) -> None:
        self.inputs, self.sparsity, self.diversity = inputs, method.sparsity, method.diversity
        self.like = inputs.tensors[0]
        self.flat = flat = wide(self.like).flatten(1)
        shape = [-1 if axis == features.axis else 1 for axis in range(self.like.ndim)]

        def cells(values: Any) -> Tensor:
            """Give each of the input's P numbers its feature's value."""
            spread = torch.tensor(values, device=flat.device).view(shape)
            return spread.expand_as(self.like[:1]).reshape(1, -1)

        def marked(setting: str) -> Tensor:
            given = getattr(method, setting)
            if not len(np.shape(given)) or not str(
                getattr(given, "dtype", np.asarray(given).dtype)
            ).endswith("bool"):
                return cells(
                    np.isin(range(len(features.names)), features.positions(given, setting))
                )
            mask = torch.as_tensor(
                given if isinstance(given, Tensor) else np.array(given), device=flat.device
            )
            try:
                return mask.expand_as(self.like[:1]).reshape(1, -1)
            except RuntimeError as error:
                raise gw.SettingsError(
                    f"{setting}= has shape {tuple(mask.shape)}, but a row has shape {tuple(self.like.shape[1:])}."
                ) from error

        fixed, self.reference = marked("fixed"), features.reference
        held, self.unfixed = fixed | ~flat.isfinite(), int((~fixed).sum())
        self.unbounded = bool(np.isinf([features.low, features.high]).any())
        low, high, scale = (
            cells(v).to(flat) for v in (features.low, features.high, features.scale)
        )
        low = torch.where(marked("increase"), low.maximum(flat), low)
        high = torch.where(marked("decrease"), high.minimum(flat), high)
        self.columns = [flat.new_tensor(c.columns, dtype=torch.long) for c in features.categories]
        self.patterns = [flat.new_tensor(c.patterns) for c in features.categories]
        self.numeric = torch.ones_like(held[0])
        self.allowed = []
        for columns, patterns in zip(self.columns, self.patterns, strict=True):
            self.numeric[columns] = False
            inside = (patterns >= low[:, None, columns]) & (patterns <= high[:, None, columns])
            same = patterns == flat[:, None, columns]
            may = (same | (inside & ~held[:, None, columns])).all(2) & ~same.all(2)
            self.allowed.append(may)
        self.numbers = int(self.numeric.sum())
        self.origin = self.encode(flat)
        self.whole = cells(features.whole)[0, self.numeric]
        low, high = low[:, self.numeric], high[:, self.numeric]
        self.low, self.high = (
            low.ceil().where(self.whole, low),
            high.floor().where(self.whole, high),
        )
        movable = ~held[:, self.numeric] & (self.low <= self.high)
        self.free = torch.cat([movable, *(may.any(1, keepdim=True) for may in self.allowed)], 1)
        self.scale = torch.cat([scale[0, self.numeric], flat.new_ones(len(self.columns))])
        self.nominal = torch.arange(len(self.scale), device=flat.device) >= self.numbers
        self.most_changes = method.most_changes or len(self.scale)
        self.owner = self.numeric.cumsum(0) - 1
        for number, columns in enumerate(self.columns):
            self.owner[columns] = self.numbers + number

    def encode(self, flat: Tensor) -> Tensor:
        """Turn (n, P) inputs into (n, F) cells."""
        levels = []
        for columns, patterns in zip(self.columns, self.patterns, strict=True):
            same = (flat[:, None, columns] == patterns).all(2)
            levels.append(
                (same * torch.arange(1, len(patterns) + 1, device=flat.device)).sum(1, True) - 1
            )
        return torch.cat([flat[:, self.numeric].nan_to_num(0, 0, 0), *levels], 1)

    def decode(self, points: Tensor, rows: Tensor) -> Tensor:
        """Turn (n, F) cells that stand in for `rows` into the model's input."""
        values = points.index_select(1, self.owner) if self.columns else points
        for number, (columns, patterns) in enumerate(zip(self.columns, self.patterns, strict=True)):
            if len(patterns):
                values[:, columns] = patterns[points[:, self.numbers + number].long()]
        changed = points != self.origin[rows]
        changed = changed.index_select(1, self.owner) if self.columns else changed
        return values.where(changed, self.flat[rows]).to(self.like).view(-1, *self.like.shape[1:])

    def distances(self, points: Tensor, others: Tensor) -> Tensor:
        """Give the distance in each cell."""
        apart = (points - others).abs() / self.scale
        return apart.sign().where(self.nominal, apart) if self.columns else apart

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
