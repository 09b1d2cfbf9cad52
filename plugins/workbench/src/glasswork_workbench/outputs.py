"""What a command leaves behind: the saved result, its report, a table and weights."""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import attrs
import numpy as np
import pandas as pd

import glasswork as gw
from glasswork_workbench import data, weights
from glasswork_workbench.files import Files, write_all
from glasswork_workbench.tables import suffix_of
from glasswork_workbench.terminal import say

_DATE = "yyyy-mm-dd hh:mm:ss"
_TABLES, _WEIGHTS = (".xlsx", ".parquet"), (".safetensors", ".pt", ".pth")
_OTHERS = (*data.SUFFIXES, *weights.SUFFIXES, ".glass", ".html", ".pdf", ".docx", ".toml", ".py")


def add_options(parser: argparse.ArgumentParser, *, exports: bool) -> None:
    """Add the options that name a verb's outputs."""
    group = parser.add_argument_group("output")
    group.add_argument("--out", type=Path, metavar="FILE", help="The result, such as result.glass.")
    group.add_argument("--report", type=Path, metavar="FILE", help="By default beside the result.")
    group.add_argument("--no-report", action="store_true", help="Write no HTML report.")
    group.add_argument("--table", type=Path, metavar="FILE", help="The numbers: .xlsx or .parquet.")
    if exports:
        text = "The edited weights, for use without Glasswork: .safetensors or .pt."
        group.add_argument("--weights-out", type=Path, metavar="FILE", help=text)


@attrs.frozen
class Outputs:
    """The files that a command is to write."""

    saved: Path | None
    report: Path | None
    table: Path | None = None
    weights: Path | None = None

    @classmethod
    def of(cls, parsed: argparse.Namespace, stem: str) -> Self:
        """Read the options. A name that the user did not choose replaces no earlier file."""
        saved = parsed.out or Path(f"{stem}.glass")
        if not saved.name:
            raise gw.FileError(f"Cannot write {saved}: it is not a file.")
        report = None if parsed.no_report else parsed.report or saved.with_suffix(".html")
        if parsed.out is None:
            require_new(saved, None if parsed.report else report)
        elif report and not parsed.report and report.exists() and not saved.exists():
            raise gw.FileError(
                f"{report} exists. Give --report, to replace it or to choose a name."
            )
        return cls(saved, report, parsed.table, getattr(parsed, "weights_out", None))

    def files(self) -> Files:
        """Check the names, and give the guard for the inputs."""
        for option, path, known in (
            ("--table", self.table, _TABLES),
            ("--weights-out", self.weights, _WEIGHTS),
        ):
            if path is not None and path.suffix.lower() not in known:
                raise gw.SettingsError(f"{option} takes {' or '.join(known)}, not {path}.")
        for what, path, own in (("result", self.saved, ".glass"), ("report", self.report, ".html")):
            if path is not None and (suffix := suffix_of(path)) != own and suffix in _OTHERS:
                raise gw.SettingsError(
                    f"A {what} is a {own} file, so it cannot be {path}. For a spreadsheet of the "
                    "numbers, give --table."
                )
        return Files(self.saved, self.report, self.table, self.weights)

    @contextlib.contextmanager
    def rescuing(self, finished: Mapping[str, Any]) -> Iterator[None]:
        """After a failure, save the steps that have `finished` by then, if one made a model.

        They get a new name, so an earlier result stays, and none passes for a complete one.
        """
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            kept = {**finished, **(getattr(error, "results", None) or {})}
            if self.saved and any(isinstance(value, gw.Model) for value in kept.values()):
                stem = self.saved.with_suffix("")
                names = (Path(f"{stem}.partial-{n}.glass") for n in itertools.count(1))
                path = next(name for name in names if not name.exists())
                with contextlib.suppress(gw.GlassworkError):  # The first failure is the news.
                    gw.save(gw.Results(kept), path)
                    say(f"Kept {gw.listing(kept)} in {path}.")
            raise

    def write(
        self, results: gw.Results, value: Any = None, export: Callable[[], Any] | None = None
    ) -> None:
        """Write the files together. Weights or a table that cannot be made are left out, and raise.

        Args:
            results: What was made.
            value: What to save, if not `results` as a whole.
            export: Gives the weights, or raises if weights alone would not do.
        """
        writers: dict[Path, Callable[[Path], object]] = {}
        if self.saved is not None:
            writers[self.saved] = functools.partial(gw.save, results if value is None else value)
        if self.report is not None:
            writers[self.report] = results.report
        refusal = None
        with self.rescuing(results):
            try:
                if self.weights is not None and export is not None:
                    writers[self.weights] = functools.partial(weights.write, export(), self.weights)
                if self.table is not None:
                    writers[self.table] = _table_writer(explanations(results), self.table)
            except gw.GlassworkError as error:  # That must not cost the result of a long run.
                refusal = error
            write_all(writers)
        if writers:
            for result in explanations(results).values():
                _summarise(result)
            say(f"Wrote {gw.listing(writers)}.")
        if refusal is not None:
            raise refusal


def require_new(*paths: Path | None) -> None:
    """Refuse to replace a file under a default name."""
    if taken := [path for path in paths if path is not None and path.exists()]:
        raise gw.FileError(f"{taken[0]} exists. Give --out, to replace it or to choose a name.")


def explanations(results: Mapping[str, Any]) -> dict[str, gw.Explanation]:
    """Give each result, and each model's report."""
    found = {k: v.report if isinstance(v, gw.Model) else v for k, v in results.items()}
    return {name: result for name, result in found.items() if result is not None}


def _summarise(result: gw.Explanation) -> None:
    """Print the sentences of a result's report, and the corners of its tables."""
    with contextlib.suppress(Exception):  # The report says why a result cannot be shown.
        for part in result.sections():
            if isinstance(part, pd.DataFrame) and len(part):
                short = "{:.4g}".format
                say(part.to_string(max_rows=8, max_cols=8, max_colwidth=40, float_format=short))
            elif isinstance(part, str):
                say(part)


def _table_writer(results: Mapping[str, gw.Explanation], path: Path) -> Callable[[Path], object]:
    """Give what writes a workbook with a sheet for each result, or the last result as Parquet."""
    parquet = path.suffix.lower() == ".parquet"
    frames = {name: _flat(results[name].to_frame()) for name in list(results)[-1 * parquet :]}
    if not frames:
        raise gw.FileError(f"{path} was not written: there is no result with a table.")
    if parquet:
        return frames.popitem()[1].to_parquet
    for name, frame in frames.items():
        if len(frame) >= 2**20 or frame.shape[1] > 2**14:
            raise gw.FileError(f"{path} was not written: {name} is too large. Ask for .parquet.")
    return functools.partial(_write_workbook, frames)


def _write_workbook(frames: Mapping[str, pd.DataFrame], draft: Path) -> None:
    import xlsxwriter

    options = {"constant_memory": True, "remove_timezone": True, "default_date_format": _DATE}
    with draft.open("wb") as file, xlsxwriter.Workbook(file, options) as book:
        for number, (name, frame) in enumerate(frames.items(), 1):
            title = "".join(letter if letter.isalnum() else "_" for letter in name)
            sheet = book.add_worksheet(f"{number} {title}"[:31])
            sheet.add_write_handler(str, _as_text)
            sheet.write_row(0, 0, frame.columns)
            columns = (_cells(column) for _, column in frame.items())
            for row, cells in enumerate(zip(*columns, strict=True), 1):
                sheet.write_row(row, 0, cells)


def _cells(column: "pd.Series[Any]") -> Any:
    """Give a column as values that a sheet can hold."""
    cells: Any = column.astype(object if column.dtype.kind in "biufM" else "string")
    cells = cells.to_numpy(object, copy=True, na_value=None)
    if column.dtype.kind == "f":
        endless = column.isin([np.inf, -np.inf]).to_numpy()
        cells[endless] = list(map(str, cells[endless]))
    return cells


def _as_text(sheet: Any, row: int, column: int, text: str, *style: Any) -> Any:
    """Keep a text from becoming a formula or a link."""
    return (sheet.write_string if text else sheet.write_blank)(row, column, text, *style)


def _flat(frame: pd.DataFrame) -> pd.DataFrame:
    """Give a frame with no index, plain names, and text in any column of mixed types."""
    plain = isinstance(frame.index, pd.RangeIndex) and frame.index.name is None
    frame = frame.reset_index(drop=plain, allow_duplicates=True).infer_objects()
    names: dict[str, None] = {}
    for position, (name, dtype) in enumerate(frame.dtypes.items()):
        text = " ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name)
        names[f"{text} {position + 1}" if text in names else text] = None
        if dtype == np.dtype(object):
            frame.isetitem(position, frame.iloc[:, position].astype("string").array)
    return frame.set_axis(list(names), axis=1)
