"""The errors that Glasswork raises."""

import difflib
from collections.abc import Iterable


class GlassworkError(Exception):
    """The base of every error that a user can cause."""


class DataError(GlassworkError, ValueError):
    """The data cannot be used as given."""


class SettingsError(GlassworkError, ValueError):
    """A method's name or one of its settings is wrong."""


class ModelError(GlassworkError, RuntimeError):
    """The model cannot do what was asked, or its forward pass failed."""


class ForwardError(ModelError):
    """The model's own code raised. A smaller batch may succeed."""


class LayerError(ModelError):
    """A layer does not exist, did not run, or is ambiguous."""


class PluginError(GlassworkError):
    """A plugin failed to load or broke its contract."""


class FileError(GlassworkError):
    """A file cannot be written or read."""


class TrainingError(GlassworkError, RuntimeError):
    """Training diverged."""


def unknown(what: str, name: object, options: Iterable[object]) -> str:
    """Word the message for a name that does not exist, with its near matches."""
    names = {str(option).lower(): str(option) for option in options}
    wanted = str(name).lower()
    near = difflib.get_close_matches(wanted, names, n=4) or [n for n in names if wanted in n][:4]
    if near:
        return f"Unknown {what} {name!r}. Did you mean {' or '.join(repr(names[n]) for n in near)}?"
    return f"Unknown {what} {name!r}. Available: {listing(names.values(), 20) or 'none'}."


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join the first few items for a message, and count the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
