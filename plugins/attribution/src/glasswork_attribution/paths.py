"""Gradients averaged along paths from a baseline."""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_attribution.line import Line, gauss
from glasswork_attribution.problem import Contrastive, Problem, gradients

_PANELS, _NODES, _PIECES = 4, 6, 3


def _add_panels(
    line: Line, panels: Tensor, steps: int, sign: int = 1, slopes: bool = True
) -> Tensor:
    """Integrate over (n, 3) panels of row, start and width. Gives each one's (n, K) sum."""
    nodes, weights = panels.new_tensor(gauss(steps))
    rows, starts, widths = panels.unsqueeze(-1).unbind(1)
    rows = rows.long().repeat_interleave(steps)
    along = line.add(
        rows, (starts + widths * nodes).flatten(), (sign * widths * weights).flatten(), slopes
    )
    return along.view(len(panels), steps, -1).sum(1)


@attrs.frozen(kw_only=True, eq=False)
class IntegratedGradients(Contrastive):
    """Gradients integrated from a baseline to the input. The scores add up to the output's change.

    Sundararajan, Taly and Yan (2017).
    """

    name = "integrated_gradients"

    steps: int | None = gw.setting(
        None,
        "A fixed number of Gauss-Legendre points. By default each row's path is refined until it "
        "meets the tolerance.",
        at_least=1,
        at_most=5000,
    )
    tolerance: float = gw.setting(
        0.01, "The completeness error to reach, as a share of the output's change.", above=0
    )
    most_steps: int = gw.setting(
        512, "The most gradients that refining spends on a row.", at_least=24
    )

    def attribute(self, problem: Problem) -> tuple[Tensor, dict[str, Any]]:
        """Integrate."""
        line = Line(problem, self.steps or _PANELS * _NODES)
        rows = torch.arange(len(problem.points), device=problem.points.device).double()
        whole = torch.stack([rows, torch.zeros_like(rows), torch.ones_like(rows)], 1)
        if self.steps is None:
            spent = self._refine(line, whole)
        else:
            _add_panels(line, whole, self.steps, slopes=False)
            spent = torch.full_like(rows, self.steps)
        values = line.values()
        steps = spent.long().unsqueeze(1).expand(values.shape[:2])
        return values, {**problem.incompleteness(values), "steps": steps}

    def _refine(self, line: Line, panels: Tensor) -> Tensor:
        """Split the panels whose integral is furthest from the output's change across them.

        A split panel is integrated again with negative weights, so no gradient is ever stored.
        """
        problem, count = line.problem, len(panels)
        ends = torch.stack([problem.at_baseline, problem.at_points], 1)
        panels, ends, errors = _split(line, panels, ends, _PANELS)
        spent = panels.new_full((count,), _PANELS * _NODES)
        # Where the two ends nearly agree, the change along the way sets the scale instead.
        way = ends.view(count, 2 * _PANELS, -1)
        change = (way[:, -1] - way[:, 0]).abs().maximum(0.1 * (way.amax(1) - way.amin(1)))
        rounding = 4 * torch.finfo(problem.points.dtype).eps * way.abs().amax(1)
        allowed, cost = (self.tolerance * change).maximum(rounding), (_PIECES + 1) * _NODES
        while True:
            rows = panels[:, 0].long()
            total = torch.zeros_like(allowed).index_add_(0, rows, errors)
            unmet = (total.abs() > allowed) & (spent + cost <= self.most_steps).unsqueeze(1)
            if not unmet.any():
                return spent
            blame = torch.where(unmet[rows], errors.abs() / allowed[rows], 0).amax(1)
            order = blame.argsort(descending=True, stable=True)
            order = order[rows[order].argsort(stable=True)]
            worst = order[torch.searchsorted(rows[order], unmet.any(1).nonzero()[:, 0])]
            _add_panels(line, panels[worst], _NODES, sign=-1, slopes=False)
            spent[rows[worst]] += cost
            kept = torch.ones_like(rows, dtype=torch.bool).index_fill_(0, worst, False)
            pieces = _split(line, panels[worst], ends[worst], _PIECES)
            panels, ends, errors = (
                torch.cat([old[kept], new])
                for old, new in zip((panels, ends, errors), pieces, strict=True)
            )


def _split(line: Line, panels: Tensor, ends: Tensor, pieces: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cut panels into pieces and integrate them. Gives pieces, their ends' scores and errors."""
    parts = panels.unsqueeze(1).repeat(1, pieces, 1)
    parts[..., 2] /= pieces
    parts[..., 1] += parts[..., 2] * torch.arange(pieces, device=panels.device)
    integrals = _add_panels(line, parts.flatten(0, 1), _NODES)
    inner = parts[:, 1:].flatten(0, 1)
    between = line.scores(inner[:, 0].long(), inner[:, 1]).unflatten(0, (-1, pieces - 1))
    edges = torch.cat([ends[:, :1], between, ends[:, 1:]], 1)
    ends = torch.stack([edges[:, :-1], edges[:, 1:]], 2).flatten(0, 1)
    return parts.flatten(0, 1), ends, integrals - (ends[:, 1] - ends[:, 0])


@attrs.frozen(kw_only=True, eq=False)
class LayerIntegratedGradients(IntegratedGradients):
    """Integrated gradients for a layer's activation. The layers before it run once.

    Without `layer`, a text model's embedding.
    """

    name = "layer_integrated_gradients"

    def explain(self, model: gw.Model, data: gw.Data) -> kit.Attribution:
        """Explain one batch."""
        if self.layer is None and all(t.is_floating_point() for t in gw.tree.leaves(data.x)):
            raise gw.SettingsError(f"{self.name} needs layer=: {gw.listing(model.layers())}.")
        return super().explain(model, data)


@attrs.frozen(kw_only=True, eq=False)
class GradientShap(Contrastive):
    """Expected gradients: integrated gradients averaged over a background of baseline rows.

    Erion, Janizek, Sturmfels, Lundberg and Lee (2021).
    """

    name, averages = "gradient_shap", True

    samples: int = gw.setting(64, "The gradients for each row.", at_least=2, at_most=100_000)
    seed: int = gw.setting(0, "Seeds the choice of baselines and points.", at_least=0)

    def attribute(self, problem: Problem) -> tuple[Tensor, dict[str, Any]]:
        """Average over stratified points, using each baseline equally often."""
        baseline, points, count = problem.baseline, problem.points, self.samples
        model, draw = problem.faster(count).model, np.random.default_rng(self.seed)
        order = draw.permutation(baseline.shape[1])
        which = torch.tensor(draw.permutation(np.resize(order, count)), device=points.device)
        alphas = points.new_tensor((np.arange(count) + draw.random(count)) / count).unsqueeze(1)

        def run(flat: Tensor) -> tuple[Tensor, Tensor]:
            rows, sample = flat // count, flat % count
            start, end = baseline[rows, which[sample]], points[rows]
            at = start.lerp(end, alphas[sample]).requires_grad_()
            (gradient,) = gradients(problem.score(at, rows, model), [at])
            return rows, gradient * kit.wide(end - start).unsqueeze(1)

        total = problem.zeros()
        squares = torch.zeros_like(total[..., 0])
        for rows, terms in problem.each(run, len(points) * count, model):
            total.index_add_(0, rows, terms)
            squares.index_add_(0, rows, terms.square().mean(-1))
        values = total / count
        error = standard_error(squares / count, values, count)
        return values, {**problem.incompleteness(values), "sampling_error": error}


def standard_error(mean_square: Tensor, mean: Tensor, count: int) -> Tensor:
    """Give the root mean square, over features, of the standard errors of (N, K, P) means."""
    return ((mean_square - mean.square().mean(-1)).clamp(min=0) / (count - 1)).sqrt()
