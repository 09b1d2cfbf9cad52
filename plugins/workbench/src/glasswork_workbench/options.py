"""Options and their help, made from the fields of attrs classes."""

import argparse
import functools
import re
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

import attrs

import glasswork as gw
from glasswork_workbench import settings
from glasswork_workbench.terminal import flag

_METAVARS = {
    "int": "N",
    "float": "NUMBER",
    "method": "METHOD",
    "rows": "FILE",
    "model": "MODEL",
    "mapping": "KEY=VALUE,...",
    "none": "none",
    "bool": "true|false",
    "str": "NAME",
    "any": "VALUE",
}


class Parser(argparse.ArgumentParser):
    """A parser whose mistakes are errors of one line."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(
            f"glasswork {command}",
            description=description,
            allow_abbrev=False,
            formatter_class=functools.partial(
                argparse.RawDescriptionHelpFormatter, max_help_position=32
            ),
        )
        self._classes: dict[type, dict[str, Any]] = {}

    @property
    def flags(self) -> list[str]:
        """All options."""
        return list(self._option_string_actions)

    def error(self, message: str) -> NoReturn:
        """Raise in place of printing the usage."""
        raise gw.SettingsError(
            f"{message[:1].upper()}{message[1:].rstrip('.')}. See {self.prog} --help."
        )

    def positionals(self, **helps: str) -> None:
        """Add the arguments that have no option, and show only them in the usage."""
        for name, text in helps.items():
            self.add_argument(name, metavar=name.upper(), help=text)
        self.usage = f"%(prog)s {' '.join(helps).upper()} [options]"

    def add_fields(self, cls: type, group: Any, prefix: str = "setting") -> None:
        """Add an option for each field. One whose name is taken gets the `prefix`."""
        hints = self._classes[cls] = settings.hints_of(cls)
        for field in (field for field in attrs.fields(cls) if field.init):
            name = field.alias
            option = flag(name if flag(name) not in self.flags else f"{prefix}_{name}")
            options = [pair for pair in settings.alternatives(hints[name]) if pair[0] != "none"]
            style: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            if [shape for shape, _ in options] != ["bool"]:
                style = {"action": "append", "metavar": _metavar(options)}
            group.add_argument(
                option,
                dest=f"{id(cls)}.{name}",
                help=f"{field.metadata.get('doc', '')}{_default(field.default)}".replace("%", "%%"),
                required=field.default is attrs.NOTHING,
                **style,
            )

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parse, taking `--learning_rate` for `--learning-rate`."""
        spelt = []
        for argument in arguments:
            option, equals, value = argument.partition("=")
            named = re.fullmatch(r"--\w[\w-]*", option)
            if named and (option := option.replace("_", "-")) not in self.flags:
                raise gw.SettingsError(gw.unknown("option", option, self.flags))
            spelt.append(option + equals + value)
        return self.parse_intermixed_args(spelt)

    def given(self, parsed: argparse.Namespace, cls: type) -> dict[str, Any]:
        """Collect what was typed for a class's fields. Repeated lists and mappings are joined."""
        found: dict[str, Any] = {}
        for name, hint in self._classes[cls].items():
            texts = getattr(parsed, f"{id(cls)}.{name}")
            if not isinstance(texts, list):
                found |= {} if texts is None else {name: texts}
                continue
            values = [settings.parsed(text, hint, name) for text in texts]
            found[name] = values[-1]
            if len(values) > 1 and "list" in dict(settings.alternatives(hint)):
                found[name] = [item for value in values for item in _items(value)]
            if len(values) > 1 and all(maps := [settings.pairs(value) for value in values]):
                found[name] = {key: part for pairs in maps for key, part in pairs.items()}
        return found


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value if isinstance(value, list) else [value]


def _metavar(options: list[tuple[settings.Shape, Any]]) -> str:
    return "|".join(dict.fromkeys(_word(shape, hint) for shape, hint in options))


def _word(shape: settings.Shape, hint: Any) -> str:
    arguments = typing.get_args(hint)
    if shape == "choice":
        return "|".join(map(str, arguments))
    if shape == "list":
        return _metavar(settings.alternatives((*arguments, Any)[0])) + ",..."
    return str(hint.__name__.upper()) if hasattr(hint, "__supertype__") else _METAVARS[shape]


def _default(value: Any) -> str:
    if value is attrs.NOTHING:
        return " (required)"
    if isinstance(value, gw.Method):
        value = value.name
    if isinstance(value, tuple | list):
        value = ",".join(map(str, value))
    shown = isinstance(value, str | int | float) and value != ""
    return f" (default: {value})" if shown else ""
