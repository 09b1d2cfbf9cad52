"""Scores against a known graph."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import glasswork as gw
from glasswork_gvar.results import GrangerGraph
from glasswork_gvar.simulate import Simulation


def score(result: GrangerGraph, truth: Simulation | ArrayLike | Any) -> dict[str, float]:
    """Compare a graph with the true one, leaving out self-loops.

    Args:
        result: What `granger` or `var_test` returned.
        truth: A `Simulation`, a networkx graph, or a matrix indexed [cause, effect] that is 0 where
            there is no edge. Signs are read from a matrix with negative entries, or edges' `sign`.

    Returns:
        `auroc` and `average_precision` of the strengths; `accuracy`, `balanced_accuracy`,
        `true_positive_rate` and `false_positive_rate` of the edges; and `positive_signs` and
        `negative_signs`, the balanced accuracy over all pairs of finding an edge of that sign.
        A score is NaN where the truth leaves it undefined.
    """
    from sklearn.metrics import average_precision_score, roc_auc_score

    adjacency, signs = _matrices(truth, result.names)
    pairs = ~np.eye(len(adjacency), dtype=bool)
    true, found, strength = adjacency[pairs], result.signs[pairs], result.strength[pairs]
    both = true.any() and not true.all()
    return {
        "auroc": float(roc_auc_score(true, strength)) if both else np.nan,
        "average_precision": float(average_precision_score(true, strength)) if both else np.nan,
        "accuracy": _share(true == (found != 0)),
        "balanced_accuracy": _balanced(true, found != 0),
        "true_positive_rate": _share(found[true] != 0),
        "false_positive_rate": _share(found[~true] != 0),
        "positive_signs": _balanced(signs[pairs] > 0, found > 0),
        "negative_signs": _balanced(signs[pairs] < 0, found < 0),
    }


def _share(mask: NDArray[np.bool_]) -> float:
    return float(mask.mean()) if mask.size else np.nan


def _balanced(true: NDArray[np.bool_], found: NDArray[np.bool_]) -> float:
    return (_share(found[true]) + _share(~found[~true])) / 2


def _matrices(truth: Any, names: tuple[str, ...]) -> tuple[NDArray[np.bool_], NDArray[Any]]:
    """Give the true adjacency and signs, in the order of `names`."""
    import networkx as nx

    labels, signs = None, None
    if isinstance(truth, Simulation):
        labels, matrix, signs = list(truth.series), truth.adjacency, truth.signs
    elif isinstance(truth, nx.Graph):
        truth = nx.relabel_nodes(truth, str)
        if strange := [node for node in truth if node not in names]:
            raise gw.DataError(f"In the true graph: {gw.unknown('variable', strange[0], names)}")
        truth.add_nodes_from(names)
        matrix = np.array([[truth.has_edge(one, other) for other in names] for one in names])
        signed = nx.get_edge_attributes(truth, "sign")
        signs = nx.to_numpy_array(truth, names, weight="sign") if signed else 0 * matrix
    else:
        labels = list(map(str, truth.columns)) if hasattr(truth, "columns") else None
        try:
            matrix = np.asarray(truth, float)
        except (TypeError, ValueError) as error:
            raise gw.DataError(f"The true graph must be a matrix of numbers: {error}") from error
    if matrix.shape != (len(names),) * 2 or np.isnan(matrix).any():
        raise gw.DataError(
            f"The true graph must be a {len(names)} x {len(names)} matrix without missing values, "
            f"but has shape {matrix.shape}."
        )
    if signs is None:
        signs = np.sign(matrix) * (matrix < 0).any()
    same = labels is not None and set(labels) == set(names)
    order = [labels.index(name) for name in names] if labels and same else range(len(names))
    return matrix[np.ix_(order, order)] != 0, signs[np.ix_(order, order)]
