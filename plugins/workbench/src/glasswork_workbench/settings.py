"""From what is typed, or written in a pipeline file, to the values that annotations ask for."""

import collections.abc
import contextlib
import numbers
import re
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, NewType, Protocol, TypeVar

import attrs
import yaml
from torch import nn

import glasswork as gw
from glasswork_workbench.terminal import flag

T = TypeVar("T")
# Texts that the help shows under these names.
File = NewType("File", str)
Folder = NewType("Folder", str)
Column = NewType("Column", str)
Model = NewType("Model", str)
Shape = Literal[
    "none",
    "choice",
    "bool",
    "int",
    "float",
    "method",
    "rows",
    "model",
    "mapping",
    "list",
    "str",
    "any",
]

_ORDER = typing.get_args(Shape)
_TRUTH = {"true": True, "false": False}
_PAIR = re.compile(r"\w[^=<>,]*=")
_WORDS = {
    "none": "none",
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "method": "a method",
    "rows": "a data file",
    "model": "a model",
    "mapping": "pairs such as a=1,b=2",
    "list": "a list",
    "str": "a text",
    "any": "a number, text or list",
}
_NUMBER = re.compile(r" *[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)? *", re.ASCII)
_BASES = {"explain": gw.Explainer, "edit": gw.Editor, "fit": gw.Family}
_DEEPEST = 8


class Loader(Protocol):
    """Fetches the settings that are files or models. While it only checks, it gives None.

    Attributes:
        postponed: How often it gave None.
        typed: Whether values come with types, as in TOML, so that "3" is not meant as a number.
    """

    postponed: int
    typed: bool

    def is_data(self, name: str) -> bool:
        """Tell whether a name is meant as a data file."""

    def rows(self, name: str, *, inputs: bool) -> gw.Data | None:
        """Read a data file. Unless it must hold the model's `inputs`, it may be any table."""

    def model(self, spec: Any, *, trained: bool) -> gw.Model | None:
        """Load a model from its name, or from a mapping with `name` and its options."""


class _MisfitError(Exception):
    """A value is not of this one of the types that a setting allows."""


def hints_of(cls: Any) -> dict[str, Any]:
    """Give the annotation of each setting, under the name that the class takes it by."""
    try:
        hints = typing.get_type_hints(cls)
    except NameError:  # An annotation names something that is imported only for type checkers.
        hints = {}
    return {f.alias: hints.get(f.name, f.type or Any) for f in attrs.fields(cls) if f.init}


def alternatives(hint: Any) -> list[tuple[Shape, Any]]:
    """List the types that an annotation allows and that can be written, in the order of trial."""
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    found = [(_shape(one), one) for one in (typing.get_args(hint) if union else [hint])]
    writable = [(shape, one) for shape, one in found if shape is not None]
    if all(shape == "none" for shape, _ in writable):
        writable.append(("any", Any))
    return sorted(writable, key=lambda pair: (_ORDER.index(pair[0]), pair[1] is nn.Module))


def _shape(hint: Any) -> Shape | None:
    cls = typing.get_origin(hint) or getattr(hint, "__supertype__", hint)
    if cls is Literal:
        return "choice"
    if cls in (Any, object):
        return "any"
    shapes: dict[Shape, Any] = {
        "none": type(None),
        "bool": bool,
        "int": numbers.Integral,
        "float": numbers.Real,
        "str": str,
        "method": gw.Method,
        "rows": gw.Data,
        "model": gw.Model | nn.Module,
        "mapping": Mapping,
        "list": collections.abc.Sequence | collections.abc.Set,
    }
    return next(
        (s for s, base in shapes.items() if isinstance(cls, type) and issubclass(cls, base)), None
    )


def parsed(text: str, hint: Any, name: str) -> Any:
    """Read the lists and mappings in an option, as `[a, b]` and `{a: 1}`. Their items stay text."""
    plain = {shape for shape, _ in alternatives(hint)} <= {"none", "choice", "str"}
    if plain or not text.startswith(("[", "{")):
        return text
    try:
        return yaml.load(text, yaml.BaseLoader)  # It makes only texts, lists and dicts.
    except (yaml.YAMLError, RecursionError) as error:
        raise gw.SettingsError(
            f"{flag(name)} is no [list] or {{key: value}}: {text!r:.80}"
        ) from error


def find(verb: str | None, name: str) -> gw.MethodInfo:
    """Look up `method` or `plugin:method`."""
    installed, wanted = gw.methods(), name.lower().replace("-", "_")
    spelt = [
        (m, {n.lower().replace("-", "_") for n in (m.name, f"{m.plugin}:{m.name}")})
        for m in installed
    ]
    named = [method for method, names in spelt if wanted in names]
    if len(matches := [method for method in named if verb in (None, method.verb)]) == 1:
        return matches[0]
    if matches:
        choices = gw.listing(f"{method.plugin}:{method.name}" for method in matches)
        raise gw.SettingsError(f"Several plugins offer {name!r}. Choose one of {choices}.")
    if named:
        raise gw.SettingsError(f"{name!r} is run with {named[0].verb}, not with {verb}.")
    broken = (
        f" Plugin {plugin!r} failed to load: {why}" for plugin, why in installed.broken.items()
    )
    known = [method.name for method in installed if verb in (None, method.verb)]
    raise gw.SettingsError(gw.unknown("method", name, known) + "".join(broken))


def name_of(spec: Any) -> str:
    """Give the name in what stands for a method."""
    if not isinstance(name := spec.get("method") if isinstance(spec, Mapping) else spec, str):
        raise gw.SettingsError("Give a method by name, or as {method: name, setting: value}.")
    return name


def method(verb: str | None, spec: Any, loader: Loader, depth: int = 0) -> Any:
    """Make a method from its name, or from a mapping with `method` and its settings."""
    given = {k: v for k, v in spec.items() if k != "method"} if isinstance(spec, Mapping) else {}
    return build(find(verb, name_of(spec)).cls, given, loader, depth)


def build(cls: type[T], given: Mapping[str, Any], loader: Loader, depth: int = 0) -> T:
    """Make a method or other attrs class, or None while the loader postpones one of its files."""
    hints, before, values = hints_of(cls), loader.postponed, {}
    title = cls.name if issubclass(cls, gw.Method) else None
    for written, value in given.items():
        if (name := str(written).replace("-", "_")) not in hints:
            raise gw.SettingsError(
                gw.unknown(f"setting of {title}" if title else "key", written, hints)
            )
        values[name] = convert(value, hints[name], name, loader, depth + 1)
    for field in attrs.fields(typing.cast(Any, cls)):
        if field.init and field.default is attrs.NOTHING and field.alias not in values:
            raise gw.SettingsError(f"{title or 'A model'} needs the setting {field.alias}.")
    try:
        return cls(**values) if loader.postponed == before else typing.cast(T, None)
    except gw.GlassworkError:
        raise
    except (TypeError, ValueError) as error:  # From a plugin's converter.
        raise gw.SettingsError(f"{title} cannot take these settings: {error}") from error


def convert(value: Any, hint: Any, name: str, loader: Loader, depth: int = 0) -> Any:
    """Give a value as the first type of an annotation that it fits."""
    if depth > _DEEPEST:
        raise gw.SettingsError(f"{name} is nested more than {_DEEPEST} deep.")
    options = alternatives(hint)
    shapes = {shape for shape, _ in options}
    for shape, option in options:
        with contextlib.suppress(_MisfitError):
            if shape in ("mapping", "list", "any"):
                return _container(value, shape, option, shapes, name, loader, depth + 1)
            if shape in ("method", "rows", "model"):
                return _fetched(value, shape, option, shapes, loader, depth + 1)
            return _scalar(value, shape, option)
    words = (
        " or ".join(map(str, typing.get_args(option))) if shape == "choice" else _WORDS[shape]
        for shape, option in options
    )
    raise gw.SettingsError(
        f"{name} must be {' or '.join(dict.fromkeys(words))}, not {value!r:.60}."
    )


def _scalar(value: Any, shape: Shape, hint: Any) -> Any:
    if not isinstance(value, str | int | float):
        raise _MisfitError
    if shape == "str" and isinstance(value, str):
        return value
    text = str(value).strip().lower()
    words: dict[str, dict[str, Any]] = {
        "none": {"none": None},
        "bool": _TRUTH,
        "choice": {str(word).lower(): word for word in typing.get_args(hint)},
    }
    with contextlib.suppress(KeyError, ValueError):
        if shape in words:
            return words[shape][text]
        if shape == "str" and type(value) is int:  # A layer called 0, or a column called 2024.
            return text
        if shape != "str":
            return int(text) if shape == "int" else float(text)
    raise _MisfitError


def _fetched(
    value: Any, shape: Shape, hint: Any, shapes: set[Shape], loader: Loader, depth: int
) -> Any:
    if shape == "method" and isinstance(value, str | Mapping):
        verbs = (verb for verb, base in _BASES.items() if issubclass(hint, base))
        return method(next(verbs, None), value, loader, depth)
    single = isinstance(value, str) and not ("mapping" in shapes and pairs(value))
    if shape == "rows" and single and ("str" not in shapes or loader.is_data(value)):
        return loader.rows(value, inputs=True)
    if shape == "model" and (single or (isinstance(value, Mapping) and "name" in value)):
        whole = issubclass(hint, gw.Model)
        model = loader.model(value, trained=whole)
        return model if model is None or whole else model.module
    raise _MisfitError


def pairs(value: Any) -> Mapping[str, Any]:
    """Give a mapping, or that of a text such as `a=1,b=2,3`. Anything else gives an empty one."""
    if isinstance(value, str) and _PAIR.match(value):
        parts = (part.partition("=") for part in re.split(f", *(?={_PAIR.pattern})", value))
        return {key.strip(): part.strip() for key, _, part in parts}
    return value if isinstance(value, Mapping) else {}


def _container(
    value: Any, shape: Shape, hint: Any, shapes: set[Shape], name: str, loader: Loader, depth: int
) -> Any:
    def item(part: Any, own: Any) -> Any:
        return convert(part, own, name, loader, depth)

    arguments = [argument for argument in typing.get_args(hint) if argument is not Ellipsis]
    if shape != "list" and (pairs(value) or value == {}):
        keys, values = arguments if len(arguments) == 2 else (str, Any)
        return {item(key, keys): item(part, values) for key, part in pairs(value).items()}
    if shape == "any" and isinstance(value, str | int | float):
        return _anything(value, loader) if isinstance(value, str) else value
    if shape == "list" and not isinstance(value, list):
        value = [part.strip() for part in value.split(",")] if isinstance(value, str) else [value]
        if len(value) == 1 and "str" in shapes:
            raise _MisfitError
    if shape == "mapping" or not isinstance(value, list):
        raise _MisfitError
    hints = arguments if len(arguments) == len(value) else [(*arguments, Any)[0]] * len(value)
    items = [item(part, own) for part, own in zip(value, hints, strict=True)]
    return items if shape == "any" or typing.get_origin(hint) is list else tuple(items)


def _anything(text: str, loader: Loader) -> Any:
    """Read a text whose type is not declared, if it is a number, several, a word or a file."""
    if not loader.typed and text.lower() in ("none", *_TRUTH):
        return _TRUTH.get(text.lower())
    if not loader.typed and all(map(_NUMBER.fullmatch, parts := text.split(","))):
        found = [int(part) if part.strip(" +-").isdigit() else float(part) for part in parts]
        return tuple(found) if len(found) > 1 else found[0]
    if loader.is_data(text):
        return getattr(loader.rows(text, inputs=False), "x", None)
    return loader.model(text, trained=True) if text.lower().endswith(".glass") else text
