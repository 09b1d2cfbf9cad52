"""Results as HTML, with every picture embedded."""

import base64
import functools
import io
import math
from collections.abc import Iterator, Mapping
from importlib import resources
from os import PathLike
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from glasswork._files import replacing
from glasswork._model import Model
from glasswork._results import Explanation, drawn

_MOST_ROWS, _MOST_COLUMNS = 30, 16


@functools.cache
def _template() -> jinja2.Template:
    source = resources.files("glasswork").joinpath("report.html.jinja").read_text("utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)


def _blocks(result: Explanation) -> Iterator[dict[str, Any]]:
    for part in result.sections():
        if isinstance(part, str):
            yield {"text": part}
        elif isinstance(part, pd.DataFrame):
            plain = isinstance(part.index, pd.RangeIndex) and part.index.name is None
            shown = (part if plain else part.reset_index(allow_duplicates=True)).iloc[
                :_MOST_ROWS, :_MOST_COLUMNS
            ]
            cut = f"The first {len(shown)} of {len(part)} rows. " * (len(part) > len(shown))
            cut += f"The first {_MOST_COLUMNS} columns." * (part.shape[1] > _MOST_COLUMNS)
            rows = [list(map(_text, row)) for row in shown.itertuples(index=False)]
            yield {"columns": list(shown.columns), "rows": rows, "text": cut}
        else:
            picture, figure = io.BytesIO(), drawn(Figure(layout="constrained"), part)
            figure.savefig(picture, format="png", dpi=144, metadata={"Software": None})
            encoded = base64.b64encode(picture.getvalue()).decode()
            yield {"picture": encoded, "width": round(96 * figure.get_figwidth())}


def _text(value: Any) -> str:
    if isinstance(value, Tensor):
        numbers = value.detach().cpu().double().flatten()
        if len(numbers) > 1:
            middle, low, high = (f"{v:.3g}" for v in (numbers.median(), *numbers.aminmax()))
            return f"median {middle}, from {low} to {high}"
        value = numbers.item() if len(numbers) else ""
    if isinstance(value, float):
        return "—" if math.isnan(value) else f"{value:.4g}"
    return str(value)


def _section(name: str, value: Explanation | Model) -> dict[str, Any]:
    result = value.report if isinstance(value, Model) else value
    section: dict[str, Any] = {"name": name, "provenance": value.provenance, "blocks": []}
    if result is None:
        return section
    try:
        section["blocks"].extend(_blocks(result))
    except Exception as error:  # One plugin's plot must not cost the other sections.
        section["failure"] = f"This result could not be shown. {type(error).__name__}: {error}"
    notes = {key.replace("_", " "): _text(entry) for key, entry in result.diagnostics.items()}
    return {**section, "diagnostics": notes}


def fragment(result: Explanation) -> str:
    """Render one result for a notebook."""
    return _template().render(sections=[_section("", result)], page=False)


def write(
    path: str | PathLike[str],
    results: Mapping[str, Explanation | Model],
    title: str = "Glasswork report",
    failed: Mapping[str, str] | None = None,
) -> None:
    """Write a page with a section for each result, and for each failure."""
    sections = [_section(name, value) for name, value in results.items()]
    sections += [{"name": name, "failure": why} for name, why in (failed or {}).items()]
    page = _template().render(sections=sections, title=title, page=True)
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")
