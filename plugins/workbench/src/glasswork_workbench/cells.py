"""What the text in a cell means: a gap, a number or a label."""

import math
import re
import unicodedata

import glasswork as gw

MISSING = frozenset({"", "na", "n/a", "n.a", "nan", "null", "#n/a", "<na>", "nat", "?"})
# These are labels in a column of text, and gaps only among numbers or dates.
NO_NUMBER = MISSING | {"-", "--", "none", "missing", "unknown"}

_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00\u200b\ufeff]")
_DASHES = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2014": "-", "\u2019": "'"})
_NUMBER = (
    r"[+-]?(?:(?:\d+|[1-9]\d{0,2}(?:[%(group)s ']\d{3})+)(?:[%(mark)s]\d*)?|[%(mark)s]\d+)"
    r"(?:e[+-]?\d+)?"
)
_NOTATIONS = {
    mark: (
        re.compile(_NUMBER % {"mark": mark, "group": group}, re.ASCII),
        str.maketrans(mark, ".", f"{group} '"),
    )
    for mark, group in (".,", ",.")
}


def tidy(text: str) -> str:
    """Remove padding and invisible characters, and compose accents."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def prose(text: str) -> str:
    """Give a text for a model to read, with composed accents and plain spaces."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()


def key(text: str) -> str:
    """Reduce a name or label to what identifies it, without case, width or a final full stop."""
    if text.isascii() and text.isprintable():  # The same, but sooner.
        return " ".join(text.lower().split()).rstrip(".")
    return unicodedata.normalize("NFKC", tidy(text)).translate(_DASHES).casefold().rstrip(".")


def readings(cell: str) -> dict[str, float]:
    """Read a cell's key as a number, by each decimal mark that it allows."""
    found = {
        mark: float(cell.translate(plain))
        for mark, (pattern, plain) in _NOTATIONS.items()
        if pattern.fullmatch(cell)
    }
    return {mark: number for mark, number in found.items() if math.isfinite(number)}


def read_number(text: str, name: str) -> float:
    """Read one typed number, with a decimal point or comma. A gap is NaN."""
    if (cell := key(text)) in NO_NUMBER:
        return math.nan
    found = readings(cell)
    if not found:
        raise gw.DataError(f"{name} must be a number, but is {text!r:.60}.")
    if "," in cell and len(set(found.values())) > 1:
        raise gw.DataError(f"{name} is {text!r}. Type {found['.']:.15g} or {found[',']:.15g}.")
    return next(iter(found.values()))
