"""Rules that turn strengths and p-values, all indexed [cause, effect], into edges."""

import numpy as np
from scipy import special, stats

from glasswork_gvar.clock import Mask
from glasswork_gvar.series import Array

FIRM = 0.2  # Of the false discovery rate.
_FLOW_SLOPE, _FLOW_NOISE = 0.5, 0.3
_NEGLIGIBLE = 0.05  # Of the strongest pair.


def adjusted(p_values: Array, tested: Mask) -> Array:
    """Adjust for the false discovery rate, among the pairs and among the self-loops."""
    q_values, loops = np.ones_like(p_values), np.eye(len(p_values), dtype=bool)
    for family in (tested & loops, tested & ~loops):
        if family.any():
            q_values[family] = stats.false_discovery_control(np.minimum(p_values[family], 1))
    return q_values


def confirmed(q_values: Array, strength: Array, level: float) -> Mask:
    """Accept pairs that pass the tests firmly, or narrowly but about as strong as the firm ones."""
    firm = q_values <= FIRM * level
    peers = strength[firm & ~np.eye(len(firm), dtype=bool)]
    if not len(peers):
        return firm
    return np.asarray(firm | ((q_values <= level) & (strength >= np.median(peers) / 2)))


def relayed(edges: Mask, strength: Array, persistence: Array, noise: Array) -> Mask:
    """Find the edges that are the trace of a path through a third variable within one step.

    Sampling a continuous flow turns its matrix A into exp(A) = 1 + A + A²/2 + ..., so each path
    a → b → c leaves a weak, significant edge a → c. One is recognised if b and c move smoothly and
    nearly without noise, and it is weaker than both links and than their product.

    Args:
        edges: The confirmed edges.
        strength: Their strengths.
        persistence: Each variable's slope on its own last value.
        noise: The deviation of each variable's residuals.
    """
    flows = (persistence > _FLOW_SLOPE) & (noise < _FLOW_NOISE)
    links = np.where(edges & ~np.eye(len(edges), dtype=bool) & flows, strength, 0)
    found = np.zeros_like(edges)
    for cause, effect in np.argwhere(links):
        first, second = links[cause], links[:, effect]
        paths = np.minimum(first * second, np.minimum(first, second))
        found[cause, effect] = strength[cause, effect] < paths.max()
    return found


def forward_backward(forward: Array, backward: Array) -> tuple[Mask, Array, Array]:
    """Keep the strongest edges, as many as agree best with the reversed series (Algorithm 1).

    Every possible number of edges is scored, from one sort, in place of twenty quantiles.

    Returns:
        The edges, the share of pairs kept at each threshold, and the agreement there.
    """
    pairs = ~np.eye(len(forward), dtype=bool)
    total = int(pairs.sum())
    ranks = [
        stats.rankdata(-strength[pairs], method="ordinal") for strength in (forward, backward.T)
    ]
    kept = np.arange(1, total)
    shared = np.bincount(np.maximum(*ranks), minlength=total).cumsum()[1:total]
    # Both graphs have `kept` edges, so the balanced accuracy is the same in both directions.
    agreement = (shared / kept + 1 - (kept - shared) / (total - kept)) / 2
    edges = np.zeros_like(pairs)
    if total:
        # With one imaginary miss on each side, a lone edge that agrees does not beat fifty.
        cautious = shared / (kept + 1) + (total - 2 * kept + shared) / (total - kept + 1)
        # What the penalty leaves of other pairs is lagged correlation, which agrees trivially.
        descending = np.sort(forward[pairs])[::-1]
        cautious[descending[:-1] < _NEGLIGIBLE * descending[0]] = 0
        edges[pairs] = ranks[0] <= kept[cautious.round(12).argmax()]
    return edges, kept / max(total, 1), agreement


def same_step(residuals: Array, level: float) -> tuple[Array, Mask]:
    """Correlate what the past leaves unexplained, and tell which correlations are significant."""
    centred = residuals - residuals.mean(0)
    lengths = np.linalg.norm(centred, axis=0)
    unit = centred / np.where(lengths > 1e-5 * len(centred) ** 0.5, lengths, np.inf)
    correlation = (unit.T @ unit).clip(-1, 1)
    np.fill_diagonal(correlation, 0)
    # The second variance allows for heavy tails and for noise that swells in both at once.
    variance = np.maximum(1 / len(unit), (unit**2).T @ unit**2 - correlation**2 / len(unit))
    p_values = 2 * special.ndtr(-np.abs(correlation) / np.sqrt(variance))
    found = adjusted(p_values, np.triu(np.ones_like(p_values, bool), 1)) <= level
    return correlation, found | found.T
