"""From settings and a series to a fitted model."""

from collections.abc import Mapping

import attrs
import numpy as np
import pandas as pd
import torch
from torch import nn

import glasswork as gw
from glasswork_gvar import linear, search, training
from glasswork_gvar.family import GVAR
from glasswork_gvar.model import GVARModel
from glasswork_gvar.network import Forecaster, Gated, Supplied
from glasswork_gvar.results import SearchReport
from glasswork_gvar.series import Series

_MOST_WEIGHTS = 150_000_000


def fit(settings: GVAR, known: Series, extra: Series | None, device: torch.device) -> GVARModel:
    """Search for the settings that were left open, then fit on all of `known`."""
    known.targets(settings.lags or 1)
    if known.constant.all():
        raise gw.DataError(f"Every column is constant: {gw.listing(known.names)}.")
    _check(settings, known)
    groups = _groups(settings.groups, known.names)
    series, held = known, search.held_out(known, settings.seed)
    if extra is not None:
        extra.targets(settings.lags or 1, least=1)
        series = known.joined(extra)
        held = np.arange(len(series.run)) >= len(known.run)
        known = attrs.evolve(series, depth=np.where(held, 0, series.depth))
    trainer = _trainer(settings, series, groups, device)
    searched = search.Search(series, trainer, held, known)
    if settings.lags is None or settings.sparsity is None or settings.smoothness is None:
        choice, share = searched.run(
            settings.lags, settings.max_lags, settings.sparsity, settings.smoothness
        )
    else:
        choice, share = training.Choice(settings.lags, settings.sparsity, settings.smoothness), 0.0
    rows = known.targets(choice.lags)
    network = trainer.fit(rows, choice)
    if isinstance(network, Gated) and settings.sparsity is None:
        dense = linear.ridge(series, rows, choice.lags)
        network.blend(
            torch.as_tensor(dense, device=device).to(network.anchor), share, training.RESIDUE
        )
    mean, scale = torch.as_tensor(np.stack([series.mean, series.scale]), device=device)
    varies = torch.as_tensor(~series.constant, device=device)
    report = SearchReport(
        lags=choice.lags,
        sparsity=float(choice.sparsity),
        smoothness=float(choice.smoothness),
        trials=pd.DataFrame(searched.trials or None),
        diagnostics={"windows": len(rows), "linear_share": share, **series.notes()},
    )
    return GVARModel(
        Forecaster(network, choice.lags, mean.clone(), scale * varies),
        outputs={"forecast": gw.Output(kind="values", classes=series.names)},
        columns=gw.Columns(series.names),
        groups=groups,
        report=report,
    )


def backward(model: GVARModel, series: Series) -> GVARModel:
    """Fit the reversed series as `model` was fitted."""
    network = model.module.network
    own = network.network if isinstance(network, Supplied) else None
    made = model.provenance
    given = dict(made.settings) if made and made.method == GVAR.name else {}
    given |= {"lags": model.lags, "groups": model.groups or None, "network": own}
    return fit(GVAR(**given), series.reversed(), None, model.device)


def _check(settings: GVAR, series: Series) -> None:
    if not isinstance(settings.network, nn.Module | None):
        raise gw.SettingsError(f"network must be an nn.Module, not {settings.network!r:.60}.")
    lags = settings.lags or search.deepest(series, settings.max_lags)
    weights = (1 + 2 * settings.hidden) * lags * len(series.names) ** 2
    if weights > _MOST_WEIGHTS:
        raise gw.SettingsError(
            f"{len(series.names)} variables at {lags} lags need {weights:,} weights; the limit is "
            f"{_MOST_WEIGHTS:,}. Lower lags, max_lags or hidden."
        )


def _groups(groups: object, names: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Name the members of each group."""
    if not isinstance(groups, Mapping | None):
        raise gw.SettingsError("groups must map each group's name to a list of its columns.")
    named: dict[str, tuple[str, ...]] = {}
    owners: dict[str, str] = {}
    for group, members in (groups or {}).items():
        listed = (
            list(members) if np.iterable(members) and not isinstance(members, str) else [members]
        )
        for member in listed:
            placed = isinstance(member, int | np.integer) and 0 <= member < len(names)
            name = names[member] if placed and str(member) not in names else str(member)
            if name not in names:
                raise gw.SettingsError(f"In group {group!r}: {gw.unknown('column', name, names)}")
            if name in owners:
                raise gw.SettingsError(f"{name!r} is in group {owners[name]!r} and {group!r}.")
            owners[name] = str(group)
            named[str(group)] = (*named.get(str(group), ()), name)
    if clash := [group for group in named if group in names and group not in owners]:
        raise gw.SettingsError(f"Group {clash[0]!r} has the name of a column that is in no group.")
    return named


def _trainer(
    settings: GVAR, series: Series, groups: Mapping[str, tuple[str, ...]], device: torch.device
) -> training.Trainer:
    values = torch.as_tensor(series.standard, dtype=torch.float32, device=device)
    membership = None
    if groups:
        grouped = {name for members in groups.values() for name in members}
        sets = [*groups.values(), *((name,) for name in series.names if name not in grouped)]
        inside = [[name in members for members in sets] for name in series.names]
        membership = torch.tensor(inside, dtype=values.dtype, device=device)
    ours = settings.network is None
    return training.Trainer(
        values=values,
        membership=membership,
        network=settings.network,
        hidden=settings.hidden,
        steps=settings.steps or (training.STEPS if ours else training.SUPPLIED_STEPS),
        learning_rate=settings.learning_rate or (training.RATE if ours else training.SUPPLIED_RATE),
        batch_size=settings.batch_size,
        seed=settings.seed,
    )
