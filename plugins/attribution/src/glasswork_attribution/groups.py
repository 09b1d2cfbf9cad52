"""Which of a row's numbers are removed together, and which of those groups take part."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork_attribution.problem import Problem, flatten

_GRID, _MOST_SINGLE, _SEGMENTS = 7, 256, 16
_MOST_EXACT = 32


def players_of(problem: Problem, groups: Any) -> tuple[Tensor, Tensor]:
    """Number the groups in which a row differs from its baseline, as no other can move the output.

    Gives the (N or 1, P) owners, and each row's number of players.
    """
    points, baseline = problem.points, problem.baseline
    names, labels = _labels(problem, groups).unique(return_inverse=True)
    differs = _differ(points, baseline[:, 0])
    if len(labels) == 1 and differs.all():
        return labels, labels.new_full((len(points),), len(names))
    baseline = baseline[:1] if baseline.stride(0) == 0 else baseline
    differs |= _differ(baseline[:, 1:], baseline[:, :1]).any(1)
    labels = labels.expand_as(differs)
    hits = labels.new_full((len(points), len(names)), -1)
    active = hits.scatter_reduce_(1, labels, differs.long(), "amax") > 0
    players, owner = active.sum(1), (active.cumsum(1) - 1).gather(1, labels)
    if not problem.source.discrete:  # Padding stays out of its group; other numbers share a score.
        differs = active.gather(1, labels)
        # Each number of players needs a design of its own, so large ones go up to 4 to 7 x 2^k.
        step = torch.where(players > _MOST_EXACT, 2 ** (players.log2().floor() - 2), 1).long()
        players = (-(-players // step) * step).minimum((hits >= 0).sum(1))
    return owner.where(differs, players.unsqueeze(1)), players


def _differ(one: Tensor, other: Tensor) -> Tensor:
    return (one != other) & ~(one.isnan() & other.isnan())


def _labels(problem: Problem, groups: Any) -> Tensor:
    """Give (N or 1, P) labels. A row's numbers with the same label come and go together."""
    tensors, columns = problem.space.tensors, problem.source.model.columns
    if groups is None:
        labels, start = [], 0
        for tensor in tensors:
            labels.append(start + _default_groups(tensor, problem))
            start += tensor.shape[1:].numel()
        return flatten(labels, 0).unsqueeze(0)
    if isinstance(groups, dict) and columns and len(tensors) == 1:
        groups = _named(groups, columns.names)
    elif not isinstance(groups, dict) and len(tensors) == 1:
        groups = [groups]
    try:
        given = [groups[key] for key in problem.space.keys] if isinstance(groups, dict) else groups
        labels = [_given(*pair, problem.data) for pair in zip(given, tensors, strict=True)]
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise gw.SettingsError(
            "groups= must be integers that broadcast to one row, of shape "
            f"{gw.listing(gw.tree.shapes(tensors))}, or map names to lists of columns: {error}"
        ) from error
    rows = max(map(len, labels))
    return flatten([part.expand(rows, *part.shape[1:]) for part in labels], 1)


def _given(groups: Any, like: Tensor, data: gw.Data) -> Tensor:
    """Broadcast the labels of one row, or of each, to (N or 1, ...)."""
    own = groups if isinstance(groups, Tensor) else torch.from_numpy(np.array(groups))
    if (own != own.long()).any():
        raise ValueError("some are not whole numbers")
    rows = 1
    if own.ndim == like.ndim and len(own) > 1:
        own, rows = data.part_of(own, "groups"), len(like)
    return own.to(like.device, torch.long).expand(rows, *like.shape[1:])


def _named(groups: dict[Any, Any], names: tuple[str, ...]) -> list[list[int]]:
    """Label a table's columns by a mapping from the groups' names to their members."""
    labels = list(range(len(names)))
    for number, members in enumerate(groups.values()):
        for member in map(str, np.ravel(members if np.isscalar(members) else [*members])):
            if member not in names:
                raise gw.SettingsError(gw.unknown("column", member, names))
            if labels[names.index(member)] < 0:
                raise gw.SettingsError(f"groups= lists the column {member!r} twice.")
            labels[names.index(member)] = -1 - number
    return [labels]


def _default_groups(tensor: Tensor, problem: Problem) -> Tensor:
    """Group tokens' vectors, cells of a grid over an image, or stretches of a long series."""
    shape, axes = tensor.shape[1:], problem.axes(tensor)
    if problem.source.discrete:
        cells = [size if axis == 0 or len(shape) == 1 else 1 for axis, size in enumerate(shape)]
    elif "channel" in axes:
        cells = [1 if axis == "channel" else _GRID for axis in axes]
    elif len(shape) == 2 and math.prod(shape) > _MOST_SINGLE:
        cells = [_SEGMENTS if axis == "time" else n for axis, n in zip(axes, shape, strict=True)]
    else:
        cells = list(shape)
    labels = torch.zeros((), dtype=torch.long, device=tensor.device)
    for size, parts in zip(shape, map(min, cells, shape), strict=True):
        labels = (
            labels.unsqueeze(-1) * parts + torch.arange(size, device=tensor.device) * parts // size
        )
    return labels
