"""From a forecaster and a series to a graph."""

from collections.abc import Mapping
from typing import Any

import networkx as nx
import numpy as np

import glasswork as gw
from glasswork_gvar import fitting, linear, search, slopes, threshold
from glasswork_gvar.clock import Mask
from glasswork_gvar.confirm import Evidence, confirm, lag_factors
from glasswork_gvar.granger import Granger
from glasswork_gvar.model import GVARModel
from glasswork_gvar.network import Forecaster
from glasswork_gvar.results import GrangerGraph
from glasswork_gvar.series import Array, Series, read
from glasswork_gvar.slopes import Slopes

_UNUSED = 0.01  # A strength below this share of the effect's noise means that a cause is ignored.


def of_forecaster(settings: Granger, model: gw.Model, data: gw.Data) -> GrangerGraph:
    """Rank the pairs by the model's derivatives, and choose the edges as the settings say."""
    if settings.backward is not None and settings.threshold != "forward_backward":
        raise gw.SettingsError("backward= is only used with threshold='forward_backward'.")
    series = read(data, model.columns)
    lags = _lags(settings, model, data, series)
    explained = slopes.explained(model, series, lags)[~series.constant]
    found = slopes.of_model(model, series, lags)
    evidence, strength = confirm(series, found.size, settings.seed), found.size.max(0)
    p_values = (lag_factors(lags)[:, None, None] * evidence.p_values).min(0)
    q_values = threshold.adjusted(p_values, _testable(series))
    confirmed = threshold.confirmed(q_values, strength, 1 - settings.confidence)
    noise = evidence.residuals.std(0)
    least = min(_UNUSED, 0.5 / len(evidence.targets) ** 0.5)  # Long series show weaker edges.
    edges = confirmed & (strength > least * noise)
    pairs = ~np.eye(len(edges), dtype=bool)
    notes: dict[str, Any] = {
        "forecast_r2": float(np.median(explained)) if len(explained) else 1.0,
        "unused_causes": _named(series, confirmed & ~edges & pairs),
    }
    curve = None
    if settings.threshold == "test":
        indirect = threshold.relayed(edges, strength, found.mean[0].diagonal(), noise)
        edges, notes["indirect"] = edges & ~indirect, _named(series, indirect)
    elif settings.threshold == "forward_backward":
        reverse = slopes.of_model(_backward(settings, model, series), series.reversed(), lags)
        agreed, kept, agreement = threshold.forward_backward(strength, reverse.size.max(0))
        edges, curve = np.where(pairs, agreed & (strength > 0), edges), np.stack([kept, agreement])
        if agreed.any():
            notes["agreement"] = float(agreement[agreed.sum() - 1])
    else:
        edges = (strength >= settings.threshold) & (strength > 0)
    groups = model.groups if isinstance(model, GVARModel) else {}
    return _result(settings, series, found, evidence, q_values, edges, notes, curve, groups)


def of_var(settings: Granger, data: Any) -> GrangerGraph:
    """Choose the edges by F-tests."""
    series = read(data)
    lags = settings.lags or linear.order(series, search.deepest(series, 10))
    weights, p_values = linear.f_tests(series, lags)
    found = Slopes(np.abs(weights), weights)
    q_values = threshold.adjusted(p_values, _testable(series))
    edges = q_values <= 1 - settings.confidence
    evidence = confirm(series, found.size, settings.seed)
    return _result(settings, series, found, evidence, q_values, edges, {}, None, {})


def _lags(settings: Granger, model: gw.Model, data: gw.Data, series: Series) -> int:
    if isinstance(model.module, Forecaster):
        if settings.lags not in (None, model.module.lags):
            raise gw.SettingsError(f"This GVAR has {model.module.lags} lags, not {settings.lags}.")
        return model.module.lags
    if settings.lags is None and data.y is not None and getattr(data.x, "ndim", 0) == 3:
        return int(series.depth.max())
    if settings.lags is None:
        raise gw.SettingsError(
            "Say how many steps the forecaster's window has: gw.explain('granger', model, series, "
            "lags=...)."
        )
    return settings.lags


def _backward(settings: Granger, model: gw.Model, series: Series) -> gw.Model:
    if settings.backward is not None:
        return gw.wrap(settings.backward).isolated()
    if not isinstance(model, GVARModel):
        raise gw.SettingsError(
            "forward_backward needs a second forecaster, trained like yours on the reversed "
            "series. Pass it as backward=."
        )
    return fitting.backward(model, series).isolated()


def _testable(series: Series) -> Mask:
    return np.outer(~series.constant, ~series.constant)


def _named(series: Series, pairs: Mask) -> tuple[tuple[str, str], ...]:
    return tuple((series.names[one], series.names[other]) for one, other in np.argwhere(pairs))


def _result(
    settings: Granger,
    series: Series,
    found: Slopes,
    evidence: Evidence,
    q_values: Array,
    edges: Mask,
    notes: dict[str, Any],
    agreement: Array | None,
    groups: Mapping[str, tuple[str, ...]],
) -> GrangerGraph:
    names, strength, lag = series.names, found.size.max(0), found.size.argmax(0)
    mean = np.take_along_axis(found.mean, lag[None], 0)[0]
    pairs = ~np.eye(len(names), dtype=bool)
    owners = {name: group for group, members in groups.items() for name in members}
    graph: nx.DiGraph[str] = nx.DiGraph()
    for position, name in enumerate(names):
        own = float(strength[position, position]) if edges[position, position] else 0.0
        graph.add_node(name, group=owners.get(name, name), self_strength=own)
    for pair in map(tuple, np.argwhere(edges & pairs)):
        graph.add_edge(
            names[pair[0]],
            names[pair[1]],
            strength=float(strength[pair]),
            sign=1 if mean[pair] >= 0 else -1,
            consistency=float(min(0.5 + abs(mean[pair]) / strength[pair] / 2, 1)),
            lag=int(lag[pair]) + 1,
            stability=float(evidence.stability[pair]),
            q_value=float(q_values[pair]),
        )
    level = threshold.FIRM * (1 - settings.confidence)
    correlation, linked = threshold.same_step(evidence.residuals, level)
    together: nx.Graph[str] = nx.Graph()
    together.add_nodes_from(names)
    for one, other in np.argwhere(np.triu(linked)):
        together.add_edge(names[one], names[other], correlation=float(correlation[one, other]))
    notes = {key: note for key, note in notes.items() if note != ()}
    if linked.any():
        notes["caution"] = (
            f"Pairs that move together within a step: {together.number_of_edges()} (see "
            ".instantaneous). The series may be sampled too slowly, or have a hidden cause."
        )
    return GrangerGraph(
        graph=graph,
        instantaneous=together,
        strength=strength,
        q_values=q_values,
        stability=evidence.stability,
        agreement=agreement,
        diagnostics={
            "lags": len(found.size),
            "windows": len(evidence.targets),
            **notes,
            **series.notes(),
        },
    )
