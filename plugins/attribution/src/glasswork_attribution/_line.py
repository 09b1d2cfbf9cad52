"""Weighted sums of gradients along the straight line from each baseline to its row."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from glasswork_attribution._convolutions import faster
from glasswork_attribution._problem import Problem, gradients, wide


class Line:
    """Adds up weighted gradients at points `baseline + alpha * (row - baseline)`.

    A convolution that takes the points as they are is linear along the line. So its output is
    interpolated between the two ends, and its gradients are added up before going back through it.
    """

    def __init__(self, problem: Problem, passes: int) -> None:
        self.problem, self.twin = problem, faster(problem, passes)
        start, end = problem.baseline[:, 0], problem.points
        self.ends = [(start, end)]
        with torch.no_grad():
            for layer in self.twin.first:
                self.ends.append((self._through(layer, start), self._through(layer, end)))
        targets = problem.target.index.shape[1]
        self.sums = [problem.zeros()]
        self.sums += [
            _last(end).new_zeros(len(end), targets, end[0].numel()) for _, end in self.ends[1:]
        ]
        self.directions = [wide(_last(end - start)) for start, end in self.ends]

    def _through(self, layer: nn.Module, points: Tensor) -> Tensor:
        output: Tensor = layer(self.problem.unflatten(points)[0])
        return output

    @contextmanager
    def _interpolated(self, outputs: list[Tensor]) -> Iterator[None]:
        for layer, output in zip(self.twin.first, outputs, strict=True):
            vars(layer)["forward"] = lambda _, output=output: output.clone()
        try:
            yield
        finally:
            for layer in self.twin.first:
                del vars(layer)["forward"]

    def _at(self, rows: Tensor, alphas: Tensor) -> list[Tensor]:
        return [
            _pick(start, rows).lerp(
                _pick(end, rows), alphas.to(end).view(-1, *[1] * (end.ndim - 1))
            )
            for start, end in self.ends
        ]

    def _score(self, leaves: list[Tensor], rows: Tensor) -> Tensor:
        with self._interpolated(leaves[1:]):
            return self.problem.score(leaves[0], rows, self.twin.model)

    @torch.no_grad()
    def scores(self, rows: Tensor, alphas: Tensor) -> Tensor:
        """Give the (n, K) scores at these points."""

        def run(some: Tensor) -> Tensor:
            return self._score(self._at(rows[some], alphas[some]), rows[some])

        return torch.cat(list(self.problem.each(run, len(rows))))

    def add(self, rows: Tensor, alphas: Tensor, weights: Tensor, slopes: bool) -> Tensor:
        """Add the weighted gradients at these points. With `slopes`, give their (n, K) sums."""

        def run(some: Tensor) -> tuple[Tensor, list[Tensor]]:
            leaves = [leaf.requires_grad_() for leaf in self._at(rows[some], alphas[some])]
            return some, gradients(self._score(leaves, rows[some]), leaves)

        along = self.sums[0].new_zeros(len(rows), self.sums[0].shape[1])
        for some, found in self.problem.each(run, len(rows)):
            for total, direction, gradient in zip(self.sums, self.directions, found, strict=True):
                flat = _last(gradient.flatten(0, 1)).unflatten(0, gradient.shape[:2])
                flat = flat * weights[some].to(flat).view(-1, 1, 1)
                total.index_add_(0, rows[some], flat)
                if slopes:
                    along[some] += (flat * _pick(direction, rows[some]).unsqueeze(1)).sum(-1)
        return along

    def values(self) -> Tensor:
        """Give (N, K, P): the summed gradients times each row's distance from its baseline."""
        total = self.sums[0]
        for layer, summed in zip(self.twin.first, self.sums[1:], strict=True):
            points = self.problem.points.clone().requires_grad_()
            output = _last(self._through(layer, points))
            total = total + gradients((summed * output.unsqueeze(1)).sum(-1), [points])[0]
        return total * self.directions[0].unsqueeze(1)


def _pick(tensor: Tensor, rows: Tensor) -> Any:
    """Take rows, or leave one that all share to be broadcast."""
    return tensor[:1] if len(tensor) == 1 or tensor.stride(0) == 0 else tensor[rows]


def _last(tensor: Tensor) -> Tensor:
    """Flatten each row in the order in which a channels-last feature map lies in memory."""
    return tensor.movedim(1, -1).flatten(1)
