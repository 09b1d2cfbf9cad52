"""Weighted sums of gradients along the straight line from each baseline to its row."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glasswork import kit
from glasswork_attribution.problem import Problem, gradients

# Keeps the weighted gradients of a half-precision model from underflowing.
_GAIN = 64


@functools.lru_cache(maxsize=16)
def gauss(steps: int) -> np.ndarray[Any, Any]:
    """Give the Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(steps)
    return np.stack([(nodes + 1) / 2, weights / 2])


class Line:
    """Adds up weighted gradients at points `baseline + alpha * (row - baseline)`.

    A convolution that takes the points as they are is linear along the line. So its output is
    interpolated between the two ends, and its gradients are added up before going back through it.
    """

    def __init__(self, problem: Problem, passes: int) -> None:
        self.problem, self.twin = problem, problem.faster(passes)
        start, end = problem.baseline[:, 0], problem.points
        start = start[:1] if start.stride(0) == 0 else start
        with torch.no_grad():
            self.starts = [start, *(self._through(layer, start) for layer in self.twin.first)]
            ends = [end, *(self._through(layer, end) for layer in self.twin.first)]
        self.directions = [end - start for start, end in zip(self.starts, ends, strict=True)]
        total = problem.zeros()
        self.sums = [total, *(total.new_zeros(*total.shape[:2], e[0].numel()) for e in ends[1:])]

    def _through(self, layer: nn.Module, points: Tensor) -> Tensor:
        output: Tensor = layer(self.problem.unflatten(points)[0])
        return output

    def _score(self, rows: Tensor, alphas: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Give the (n, K) scores at some points, and leaves whose gradients are those points'."""
        leaves, points = [], []
        for start, direction in zip(self.starts, self.directions, strict=True):
            leaf = _pick(start, rows).expand(len(rows), *start.shape[1:]).requires_grad_()
            alpha = alphas.to(leaf).view(-1, *[1] * (leaf.ndim - 1))
            leaves.append(leaf)
            points.append(torch.addcmul(leaf, _pick(direction, rows), alpha))

        def shortcut(own: Any, output: Tensor, x: Tensor) -> Any:
            # A clamp or a branch on the way there may act on some points only.
            same = x.requires_grad == output.requires_grad and torch.equal(x.flatten(1), points[0])
            return output if same else own(x)

        forwards = [layer.forward for layer in self.twin.first]
        for layer, own, output in zip(self.twin.first, forwards, points[1:], strict=True):
            vars(layer)["forward"] = functools.partial(shortcut, own, output)
        try:
            return self.problem.score(points[0], rows, self.twin.model), leaves
        finally:
            for layer, own in zip(self.twin.first, forwards, strict=True):
                vars(layer)["forward"] = own

    @torch.no_grad()
    def scores(self, rows: Tensor, alphas: Tensor) -> Tensor:
        """Give the (n, K) scores at these points."""

        def run(some: Tensor) -> Tensor:
            return self._score(rows[some], alphas[some])[0]

        return torch.cat(list(self.problem.each(run, len(rows), self.twin.model)))

    def add(self, rows: Tensor, alphas: Tensor, weights: Tensor, slopes: bool) -> Tensor:
        """Add the weighted gradients at these points. With `slopes`, give their (n, K) sums."""

        def run(some: Tensor) -> tuple[Tensor, list[Tensor]]:
            scores, leaves = self._score(rows[some], alphas[some])
            return some, gradients(scores * (_GAIN * weights[some]).to(scores).unsqueeze(1), leaves)

        along = self.sums[0].new_zeros(len(rows), self.sums[0].shape[1])
        for some, found in self.problem.each(run, len(rows), self.twin.model):
            for total, direction, gradient in zip(self.sums, self.directions, found, strict=True):
                flat = _last(gradient.flatten(0, 1)).unflatten(0, gradient.shape[:2])
                total.index_add_(0, rows[some], flat)
                if slopes:
                    along[some] += (flat * _last(_pick(direction, rows[some])).unsqueeze(1)).sum(-1)
        return along / _GAIN

    def values(self) -> Tensor:
        """Give (N, K, P): the summed gradients times each row's distance from its baseline."""
        total = self.sums[0]
        for layer, summed in zip(self.twin.first, self.sums[1:], strict=True):
            points = self.problem.points.clone().requires_grad_()
            output = _last(self._through(layer, points))
            total = total + gradients((summed * output.unsqueeze(1)).sum(-1), [points])[0]
        return total * kit.wide(self.directions[0]).unsqueeze(1) / _GAIN


def _pick(tensor: Tensor, rows: Tensor) -> Tensor:
    """Take rows, or leave one that all share to be broadcast."""
    return tensor if len(tensor) == 1 else tensor[rows]


def _last(tensor: Tensor) -> Tensor:
    """Flatten each row in the order in which a channels-last feature map lies in memory."""
    return tensor.movedim(1, -1).flatten(1)
