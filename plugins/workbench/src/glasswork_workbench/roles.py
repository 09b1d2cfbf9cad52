"""From a table's columns to the inputs and labels of `gw.Data`."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal

import attrs
import numpy as np
import pandas as pd

import glasswork as gw
from glasswork import kit
from glasswork_workbench.cells import key, prose
from glasswork_workbench.settings import Column
from glasswork_workbench.tables import Format, Table
from glasswork_workbench.terminal import flag, say

LABELS = ("y", "concepts", "protected", "time", "event", "subject", "ids")
_UNIT, _NUMBER = "(patient|pat|subject|participant|record|case|sample)", "(no|nr|num|number|#)"
_IDENTIFIER = re.compile(
    rf"(.*[ _.-])?(id|mrn)|{_UNIT}[ _.-]?(id|{_NUMBER})|patient|subject|participant"
    "|column 1|unnamed: 0"
)
_PERHAPS_IDENTIFIER = re.compile(rf"(.*[ _.-])?({_NUMBER}|index|row)|.*(id|nummer)|{_UNIT}")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
_TELLING_ROWS = 20
_NOT_THE_EVENT = re.compile(r"censor|alive|surviv|living")


@attrs.frozen(kw_only=True)
class Roles(Format):
    """The roles of a table's columns, or of the arrays in an .npz file."""

    x: tuple[Column, ...] = gw.setting(
        (), "The inputs, in order. By default the model's own, or all columns without a role."
    )
    drop: tuple[Column, ...] = gw.setting((), "Columns to leave out.")
    y: tuple[Column, ...] = gw.setting((), "The label or target.")
    concepts: tuple[Column, ...] = gw.setting((), "The concept labels.")
    protected: tuple[Column, ...] = gw.setting((), "The protected attribute, or several.")
    time: Column | None = gw.setting(None, "The observed time, or the time stamps of a series.")
    since: Column | None = gw.setting(None, "The start, if the time is a date. Gives days.")
    event: Column | None = gw.setting(None, "Whether the event was seen.")
    event_value: tuple[str, ...] = gw.setting(
        (), "What stands for the event. The rest is censored."
    )
    subject: Column | None = gw.setting(None, "Marks the rows of one patient, or one run.")
    ids: Column | None = gw.setting(None, "Names the rows in results.")
    text: Column | None = gw.setting(None, "Take the texts in this column as the input.")
    images: Column | None = gw.setting(None, "Take the image files in this column as the input.")
    pixels: tuple[int, ...] = gw.setting(
        (), "Give images as numbers from 0 to 1, at this size: a side, or height,width."
    )

    def __attrs_post_init__(self) -> None:
        for option, needed in (("since", "time"), ("event_value", "event")):
            if getattr(self, option) and not getattr(self, needed):
                raise gw.SettingsError(f"{flag(option)} needs {flag(needed)}.")
        if sum(map(bool, (self.x, self.text, self.images))) > 1:
            raise gw.SettingsError("Give only one of --x, --text and --images.")
        if len(self.pixels) > 2 or not all(1 <= side <= 4096 for side in self.pixels):
            raise gw.SettingsError("--pixels takes a side or height,width, from 1 to 4096.")

    def named(self, role: str) -> tuple[str, ...]:
        """Give the names for a role, whether it takes one or several."""
        given: str | tuple[str, ...] | None = getattr(self, role)
        return (given,) if isinstance(given, str) else given or ()


@attrs.frozen(kw_only=True, eq=False)
class Use:
    """What a file is read for.

    Attributes:
        model: The model that gets the rows, if there is one yet.
        needs: The labels that must be there.
        optional: Other labels that may be absent, although their columns were named.
        like: The inputs of the file that was read first, for the files that go with it.
        whole: Whether a method sees the table itself, and so also columns that are not inputs.
        in_batches: Whether the rows are only ever read a batch at a time.
        side: For a further file, where a role's column may be absent: "rows" like the first
            file's, or "any" table.
    """

    model: gw.Model | None = None
    needs: Collection[str] = ()
    optional: Collection[str] = ()
    like: pd.DataFrame | None = None
    whole: bool = False
    in_batches: bool = False
    side: Literal["rows", "any"] | None = None

    def requires(self, role: str) -> bool:
        """Tell whether the columns that were named for a role must be in the file."""
        return role in self.needs or (self.side is None and role not in self.optional)


def from_table(
    table: Table, roles: Roles, use: Use, images: Callable[[list[Path]], Any]
) -> gw.Data:
    """Give each column its role."""
    chosen = {
        role: table.select(roles.named(role), required=use.requires(role))
        or ([table.find(role)] if role in use.needs and table.has(role) else [])
        for role in (*LABELS, "since", "text", "images", "drop")
    }
    for role in use.needs:
        if role in LABELS and not chosen[role]:
            raise gw.DataError(
                f"Name the column for {role} with {flag(role)}. {table.path} has "
                f"{gw.listing(table.names, 20)}."
            )
    if both := set(chosen["y"]).intersection(chosen["concepts"]):
        raise gw.SettingsError(f"{gw.listing(both)} cannot be both a concept and y.")
    table.select(roles.categorical, required=use.side is None)  # Refuses a misspelt name.
    taken = {name for names in chosen.values() for name in names}
    free = [name for name in table.names if name not in taken]
    x: Any
    if raw := chosen["text"] or chosen["images"]:
        _without_ids(table, chosen, free, ask=False)
        x = table.written(raw[0]).tolist()
        if "" in x:
            table.refuse(raw[0], x.index(""), "but every row needs an input.")
        if chosen["images"]:
            chosen["ids"] = chosen["ids"] or raw
            x = images([table.path.parent / cell.replace("\\", "/") for cell in x])
        else:
            x = list(map(prose, x))
    else:
        x = _inputs(table, roles, use, chosen, free)
    labels = {role: _label(table, roles, role, chosen) for role in LABELS if chosen[role]}
    if use.side is None:
        known = use.model and use.model.columns
        inputs = gw.listing(raw or (known.names if known else x.columns), 60)
        others = "".join(f"; {role}: {gw.listing(chosen[role])}" for role in labels)
        say(f"Read {len(table):,} rows from {table.path}. Inputs: {inputs}{others}.")
    return gw.Data(x, **labels)


def is_bare(model: gw.Model | None) -> bool:
    """Tell whether a model is a network that takes a table's numbers as they are."""
    return model is not None and not (model.columns or model.transform or model.reader)


def _inputs(
    table: Table, roles: Roles, use: Use, chosen: dict[str, list[str]], free: list[str]
) -> pd.DataFrame:
    known = use.model.columns if use.model is not None else None
    reader = use.model.reader if use.model is not None else None
    like = pd.DataFrame() if use.like is None else use.like
    fixed = known.names if known else tuple(like.columns)
    if use.side == "any" and not all(map(table.has, fixed or roles.x)):
        return pd.DataFrame(
            {name: table.column(name) for name in _without_ids(table, chosen, free)}
        )
    if reader is not None and known is None and not getattr(reader, "reads_all", False):
        raise gw.DataError(
            "This model reads texts or images: name a column with --text or --images."
        )
    # A * takes in no label but the protected attribute, which a model may well see.
    labels = {name for role in LABELS if role != "protected" for name in chosen[role]}
    named = set(map(key, roles.x))
    given = [name for name in table.select(roles.x) if key(name) in named or name not in labels]
    wanted, dropped = [*map(key, given)], set(map(key, chosen["drop"]))
    if known and (wanted not in ([], needed := [*map(key, fixed)]) or dropped.intersection(needed)):
        raise gw.SettingsError(
            f"--x and --drop cannot change the model's inputs, {gw.listing(fixed)}."
        )
    names = list(fixed) or [name for name in given if name not in chosen["drop"]]
    own = set(map(table.find, names))
    for role in ("y", "event"):
        if use.model is None and (both := own.intersection(chosen[role])):
            raise gw.SettingsError(f"{gw.listing(both)} cannot be both an input and {role}.")
    extra = known is not None and (use.whole or use.side == "any") and not roles.x
    free = [name for name in free if name not in own]
    if roles.x and not fixed:  # Nor does a * take in an identifier.
        kept = set(_without_ids(table, chosen, [n for n in names if key(n) not in named]))
        names = [name for name in names if name in kept or key(name) in named]
    guessed = not (fixed or roles.x)
    free = _without_ids(table, chosen, free, ask=(extra and use.whole) or guessed)
    if not (names := free if guessed else names):
        raise gw.DataError(f"{table.path} has no column left for the inputs.")
    levels = known.levels if known else _levels(like)
    kind: Any = "number" if known or is_bare(use.model) else "any"
    frame = {n: table.labels(n, levels[n]) if n in levels else table.column(n, kind) for n in names}
    if extra:  # Such as the dates of a series, or covariates.
        frame |= {name: table.column(name, "unused") for name in free}
    inputs = pd.DataFrame({name: column.array for name, column in frame.items()})
    if known and known.levels:  # An unknown level is then refused under its row in the file.
        known.encode(inputs.set_axis(table.rows))
    return inputs


def _levels(frame: pd.DataFrame) -> dict[str, tuple[Any, ...]]:
    undated = frame.select_dtypes(exclude=["datetime", "datetimetz", "timedelta"])
    return gw.Columns.of(undated).levels


def _without_ids(
    table: Table, chosen: dict[str, list[str]], names: list[str], *, ask: bool = True
) -> list[str]:
    """Keep identifiers from becoming inputs. One that differs in every row names the rows."""
    kept, wary = [], ask and (chosen["y"] or chosen["event"])  # A series may count its steps.
    for name in names:
        words = key(_WORD_START.sub(" ", name))  # As in StudyID.
        advice = f"or in --drop. If it is an input, give --x '*,{name}'."
        if (
            _IDENTIFIER.fullmatch(words)
            and (kind := table.column(name, "unused").dtype.kind) != "M"
        ):
            cells = table.written(name)
            measured = kind == "f" and cells.str.contains(r"[.,]\d*[1-9]").any()  # As an AoID is.
            if cells.is_unique and not (measured and ask):
                if ask and chosen["ids"]:
                    say(f"Left out {name!r}, which looks like an identifier.")
                chosen["ids"] = chosen["ids"] or [name]
            elif ask:
                raise gw.DataError(
                    f"Column {name!r} is named like an identifier, but repeats or has fractions. "
                    f"Give it as --subject if it marks one patient or run, {advice}"
                )
        elif wary and _PERHAPS_IDENTIFIER.fullmatch(words) and _numbers_rows(table.written(name)):
            raise gw.DataError(
                f"Column {name!r} seems to number the rows. Give it as --ids or --subject, {advice}"
            )
        else:
            kept.append(name)
    return kept


def _numbers_rows(cells: "pd.Series[Any]") -> bool:
    """Tell whether a column holds whole numbers, few of which repeat."""
    cells = cells[cells != ""]
    distinct = cells.nunique() >= max(_TELLING_ROWS, 0.9 * len(cells))
    return distinct and bool(cells.str.isdigit().all())


def _label(table: Table, roles: Roles, role: str, chosen: dict[str, list[str]]) -> Any:
    names = chosen[role]
    if role == "ids":
        return table.written(names[0]).to_numpy(object)
    if role == "subject":
        subjects = table.labels(names[0])
        if subjects.hasnans:
            table.refuse(names[0], int(subjects.isna().argmax()), "but every row needs a subject.")
        return subjects
    if role == "event":
        return _events(table, names[0], roles.event_value)
    if role == "time" and chosen["since"]:
        end, start = (table.column(name) for name in (names[0], chosen["since"][0]))
        if {end.dtype.kind, start.dtype.kind} != {"M"}:
            raise gw.DataError(f"With --since, {end.name!r} and {start.name!r} must hold dates.")
        return pd.Series(
            (end.to_numpy() - start.to_numpy()) / np.timedelta64(1, "D"), name=end.name
        )
    frame = pd.DataFrame({name: table.column(name) for name in names})
    return frame if role == "concepts" or len(names) > 1 else frame[names[0]]


def _events(table: Table, name: str, values: tuple[str, ...]) -> "pd.Series[Any]":
    if not values:
        events = table.column(name)
        label = kit.Label.of(events, name)
        if label.kind == "binary" and _NOT_THE_EVENT.search(key(name)):
            raise gw.DataError(
                f"Column {name!r} holds {gw.listing(label.levels)}, and its name suggests that "
                "it marks rows without the event. Say which value is the event with --event-value."
            )
        return events
    label = kit.Label.of(cells := table.labels(name), name, kind="categorical")
    levels = [key(str(level)) for level in label.levels]
    for value in values:
        if key(value) not in levels:
            raise gw.DataError(gw.unknown(f"value of {name}", value, label.levels))
    codes = label.encode(cells).numpy()
    seen = np.isin(codes, [levels.index(key(value)) for value in values])
    return pd.Series(np.where(np.isnan(codes), np.nan, seen), name=name)
