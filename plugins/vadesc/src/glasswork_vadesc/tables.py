"""The tables that describe clusters."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

import glasswork as gw
from glasswork_vadesc import outcomes
from glasswork_vadesc.outcomes import Flags, Floats

Members = NDArray[np.int64]

_MOST_LEVELS = 1000


def names(count: int) -> list[str]:
    """Name the clusters."""
    return [f"cluster {cluster}" for cluster in range(count)]


def curves(time: Floats, event: Flags, clusters: Members, count: int) -> pd.DataFrame:
    """Give each cluster's Kaplan-Meier curve, with NaN after its last observed time."""
    groups = [clusters == cluster for cluster in range(count)]
    times = np.unique([0.0, *time[event], *(time[rows].max(initial=0) for rows in groups)])
    survival = np.full((len(times), count), np.nan)
    for cluster, rows in enumerate(groups):
        if rows.any():
            followed = times <= time[rows].max()
            survival[followed, cluster] = outcomes.kaplan_meier(
                time[rows], event[rows], times[followed]
            )
    return pd.DataFrame(survival, pd.Index(times, name="time"), names(count))


def summary(survival: pd.DataFrame, event: Flags, clusters: Members) -> pd.DataFrame:
    """Count each cluster's patients and events. The median is NaN if the curve never reaches it."""
    count, reached = survival.shape[1], survival <= 0.5 + 1e-12
    columns = {
        "patients": np.bincount(clusters, minlength=count),
        "events": np.bincount(clusters[event], minlength=count),
        "median survival": reached.idxmax().where(reached.any()).to_numpy(float),
    }
    return pd.DataFrame(columns).rename_axis("cluster")


def covariates(given: Any, data: gw.Data) -> pd.DataFrame | None:
    """Check the user's further variables, and put them in the order of the rows."""
    if given is None:
        return None
    try:
        frame = pd.DataFrame(given)
    except (TypeError, ValueError) as error:
        raise gw.DataError(f"covariates must be a table: {error}") from error
    if len(frame) != len(data):
        raise gw.DataError(f"covariates has {len(frame)} rows, but the data has {len(data)}.")
    ids = pd.Index(data.get("ids"))
    labelled = hasattr(given, "iloc") and (hasattr(data.x, "iloc") or data.has("ids"))
    if labelled and ids.is_unique and ids.isin(frame.index).all():
        frame = frame.loc[ids]
    columns = gw.Columns.of(frame)
    for name, levels in columns.levels.items():
        if len(levels) > _MOST_LEVELS:
            raise gw.DataError(f"Covariate {name!r} has {len(levels)} levels, over {_MOST_LEVELS}.")
    return columns.decode(columns.encode(frame))


def commonest(frame: pd.DataFrame, clusters: Members) -> pd.DataFrame:
    """Give each column's commonest value in each cluster that has any."""
    modes = {cluster: part.mode().iloc[:1] for cluster, part in frame.groupby(clusters)}
    return pd.concat(modes).droplevel(1)


def _variables(frame: pd.DataFrame) -> Iterator[tuple[str, bool, Floats]]:
    """Yield each variable's name, whether it is a flag, and its values. A level is a flag."""
    for name, column in frame.items():
        known = column.notna()
        if column.dtype.kind == "f":
            yield str(name), bool(column[known].isin((0, 1)).all()), column.to_numpy(float)
            continue
        levels = sorted(column[known].unique(), key=str)
        for level in levels[1:] if len(levels) == 2 else levels:
            yield f"{name} = {level}", True, np.where(known, column == level, np.nan)


def differences(
    frames: Sequence[pd.DataFrame | None], clusters: Members, count: int
) -> pd.DataFrame:
    """Compare the clusters on each variable, leaving out its missing cells.

    The rows are sorted by `effect`: epsilon squared, the share of the ranks' variance that lies
    between the clusters. `adjusted p` controls the false discovery rate (Benjamini-Hochberg).
    """
    rows, members = [], [np.flatnonzero(clusters == cluster) for cluster in range(count)]
    for name, flag, values in (
        v for frame in frames if frame is not None for v in _variables(frame)
    ):
        groups = [group[~np.isnan(group)] for group in (values[rows] for rows in members)]
        typical = [(100 * g.mean() if flag else np.median(g)) if len(g) else np.nan for g in groups]
        present = [group for group in groups if len(group)]
        statistic = p_value = np.nan
        if len(present) > 1 and np.nanmin(values) < np.nanmax(values):
            statistic, p_value = stats.kruskal(*present)
        effect = statistic / max(sum(map(len, present)) - 1, 1)
        rows.append((name, "%" if flag else "median", *typical, effect, p_value))
    table = pd.DataFrame(rows, columns=["variable", "measure", *names(count), "effect", "p"])
    table = table.drop_duplicates()  # A covariate may be one of the model's columns.
    p_values = table["p"].to_numpy(float)
    tested, adjusted = ~np.isnan(p_values), p_values.copy()
    adjusted[tested] = stats.false_discovery_control(p_values[tested])
    table["adjusted p"] = adjusted
    return table.sort_values("effect", ascending=False, kind="stable").set_index("variable")
