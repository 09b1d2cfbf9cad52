"""The network before training: a probabilistic PCA that predicts as a ridge Cox model does."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork_vadesc import linear
from glasswork_vadesc.inputs import Ramps
from glasswork_vadesc.likelihood import Components, Mixed
from glasswork_vadesc.mixture import Clock, Gaussians, Weibulls
from glasswork_vadesc.network import Network, Residual, Rows
from glasswork_vadesc.sources import Cohort, Source
from glasswork_vadesc.summary import Summary

_MOST_ROWS = 50_000  # Of those from which the axes and the score are estimated.
_LATENT, _HORIZONS = 16, 24
_EVENTS_A_PIECE, _MOST_PIECES = 25, 8
_CHUNK, _NEIGHBOURS = 4096, 2000
_LOW_DIMENSION = 9  # Above this the estimate is too low to go by.


def rows_of(network: Network, source: Source, cohort: Cohort) -> Rows:
    """Summarise a cohort's features."""
    summary = torch.cat([network.summary(part) for part in cohort.features.split(_CHUNK)])
    target = (
        summary[:, 1:] if source.cells is None else cohort.features.where(cohort.known, torch.nan)
    )
    return Rows(summary, target, cohort.log_time, cohort.event)


def build(
    source: Source, cohort: Cohort, latent: int | None, hidden: Sequence[int], horizon: float
) -> tuple[Network, Rows]:
    """Make the network, with a standard normal prior and no survival model yet."""
    cells = source.cells
    some = cohort.sample(_MOST_ROWS)
    features, outcome = cohort.features[some], (cohort.log_time[some], cohort.event[some])
    expand = nn.Identity() if cells is None else Ramps(features, cells.levels)
    summary = Summary(expand, features, outcome, paired=cells is not None)
    variances = summary.variances
    if latent is not None and latent > len(variances):
        raise gw.SettingsError(f"latent is {latent}, but can be {len(variances)} at most here.")
    size = latent or _latent(summary, cohort, narrow=cells is not None)
    left = variances[size:].mean() if size < len(variances) else variances[-1] / 10
    noise = (left / variances[:size]).clamp(0.02, 0.25)
    whiten = variances.new_zeros(1 + 2 * size, len(variances))
    whiten.diagonal(-1)[:size] = ((1 - noise) / variances[:size]).sqrt()
    encoder = Residual(whiten, hidden, gain=3.0)
    encoder.linear.bias.data[1 + size :] = noise.log()

    levels = torch.linspace(0.02, 0.98, _HORIZONS, device=variances.device)
    limits = torch.stack(cohort.features.aminmax(dim=0))
    identity = torch.eye(size, device=variances.device)
    normal = Gaussians(identity[0, :1], 0 * identity[:1], identity[None])
    axes = summary.axes * summary.unit
    network = Network(
        _quantiles(cohort.log_time[cohort.event > 0], levels),
        horizon,
        cohort.earliest,
        features=source.features,
        summary=summary,
        encoder=encoder,
        gaussians=normal.requires_grad_(False),
        likelihood=Components(summary.mean, axes, limits, left) if cells is None else Mixed(cells),
        restore=source.restore,
    )
    rows = rows_of(network, source, cohort)
    # The coordinates are uncorrelated, so least squares needs one quotient for each.
    z = rows.summary[:, 1:] @ whiten[1 : 1 + size].T
    loadings = rows.target.nan_to_num().T @ z / z.square().sum(0)
    network.decoder = Residual(loadings, tuple(reversed(hidden))[:1])
    return network, rows


def _latent(summary: Summary, cohort: Cohort, *, narrow: bool) -> int:
    """Choose the size of the embedding.

    Spare coordinates would hold the curvature of a low manifold, and draw clusters to it. Near
    copies among the rows look like such a manifold, so most of the variance is kept regardless.
    """
    variances = summary.variances
    size = max(1, min(_LATENT, len(variances) // 2, cohort.features.shape[1] // 2))
    if narrow:
        return size
    low = linear.dimension(summary(cohort.features[cohort.sample(_NEIGHBOURS)])[:, 1:])
    needed = 1 + int((variances.cumsum(0) < 0.6 * variances.sum()).sum())
    return min(size, max(2, round(low), needed)) if low < _LOW_DIMENSION else size


def _quantiles(values: Tensor, levels: Tensor) -> Tensor:
    return values.sort().values[(levels * (len(values) - 1)).round().long()]


def proportional(
    rows: Rows, clusters: int, width: int, shape: float | None, *, bend: bool = True
) -> Weibulls:
    """Make the survival model in which every cluster predicts as the Cox score does."""
    score, seen = rows.summary[:, 0], rows.log_time[rows.event > 0]
    pieces = 1 if shape else max(1, min(_MOST_PIECES, len(seen) // _EVENTS_A_PIECE))
    knots = _quantiles(seen, torch.linspace(0.02, 0.98, pieces + 1, device=seen.device))
    knots = knots[knots.diff(prepend=knots[:1] - 1) > 1e-3]
    knots = knots if len(knots) > 1 else torch.cat([knots, knots + 1])
    rises = knots.diff()
    if bend and len(knots) > 2:
        rises = linear.breslow(score, rows.log_time, rows.event, knots).diff().clamp_min(1e-3)
    clock = Clock(knots, rises)
    readings = clock(rows.log_time)[0].detach()
    found, centre = linear.weibull(score, readings, rows.event, shape)
    weibulls = Weibulls(clusters, width, clock, centre, 1 / found)
    weibulls.slope.data[0] = -1
    weibulls.log_shape.data.copy_(found.log())
    weibulls.unit.data.copy_((readings.max() - centre) * found + 3 * found.clamp_min(1))
    weibulls.log_shape.requires_grad_(shape is None)
    weibulls.own_log_shapes.requires_grad_(shape is None)
    return weibulls
