"""Finding plugins, and their methods by name."""

import functools
import inspect
from collections.abc import Mapping
from importlib import metadata
from typing import Any, Literal, TypeVar

import attrs
import pluggy

from glasswork import _hooks
from glasswork._errors import PluginError, SettingsError, listing, unknown
from glasswork._methods import Editor, Explainer, Family, Method

M = TypeVar("M", bound=Method)
Verb = Literal["fit", "explain", "edit"]

_KINDS: dict[Verb, tuple[type[Method], str]] = {
    "fit": (Family, "glasswork_families"),
    "explain": (Explainer, "glasswork_explainers"),
    "edit": (Editor, "glasswork_editors"),
}


@attrs.frozen
class MethodInfo:
    """One installed method: its `name`, the `verb` that runs it, its `plugin` and its class."""

    name: str
    verb: Verb
    plugin: str
    cls: type[Method]

    @property
    def summary(self) -> str:
        """The first line of the method's documentation."""
        return (inspect.getdoc(self.cls) or "").partition("\n")[0]


class Methods(list[MethodInfo]):
    """The installed methods. `broken` maps each plugin that failed to load to the reason."""

    broken: Mapping[str, str]

    def __repr__(self) -> str:
        lines = [f"{m.verb:8}{m.name:30}{m.plugin:15}{m.summary}" for m in self]
        return "\n".join(lines + [f"broken  {name}: {why}" for name, why in self.broken.items()])


class Registry:
    """The plugins of one process. A broken plugin is remembered, and stops no other."""

    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("glasswork")
        self.manager.add_hookspecs(_hooks)
        self.methods: list[MethodInfo] = []
        self.broken: dict[str, str] = {}
        self.versions: dict[str, str] = {}

    def discover(self) -> None:
        """Load every plugin of the entry-point group `glasswork`."""
        seen = set()
        for entry in metadata.entry_points(group="glasswork"):
            if entry.value in seen:  # Installed both with the bundle and on its own.
                continue
            seen.add(entry.value)
            try:
                self.add(entry.load(), entry.name)
                self.versions[entry.name] = entry.dist.version if entry.dist else ""
            except (Exception, SystemExit) as error:
                self.broken[entry.name] = f"{type(error).__name__}: {error}"

    def add(self, plugin: object, name: str) -> None:
        """Register a plugin, or raise and leave nothing of it."""
        if (wanted := getattr(plugin, "GLASSWORK_API", 1)) != _hooks.API_VERSION:
            raise PluginError(
                f"Plugin {name!r} needs plugin API {wanted}, but this Glasswork has "
                f"{_hooks.API_VERSION}. Upgrade the older of the two."
            )
        if self.manager.has_plugin(name) or self.manager.is_registered(plugin):
            raise PluginError(f"A plugin is already registered as {name!r}.")
        try:
            self._check_hooks(plugin)
            self.manager.register(plugin, name)
            self.methods += self._announced(plugin, name)
        except Exception as error:
            self.remove(name)
            raise PluginError(f"Plugin {name!r} cannot be used. {error}") from error

    def _check_hooks(self, plugin: object) -> None:
        known = [name for name in dir(_hooks) if name.startswith("glasswork_")]
        for name in dir(plugin):
            marked = self.manager.parse_hookimpl_opts(plugin, name)
            if marked is not None and (marked.get("specname") or name) not in known:
                raise PluginError(unknown("hook", name, known))
            if marked is None and name in known:
                raise PluginError(f"{name} lacks the decorator @gw.hookimpl.")

    def _announced(self, plugin: object, name: str) -> list[MethodInfo]:
        found = []
        for verb, (base, hook) in _KINDS.items():
            for impl in getattr(self.manager.hook, hook).get_hookimpls():
                for cls in impl.function() if impl.plugin is plugin else ():
                    if not (isinstance(cls, type) and issubclass(cls, base)):
                        raise PluginError(f"{hook} gave {cls!r}, not a gw.{base.__name__} class.")
                    if not isinstance(getattr(cls, "name", None), str) or inspect.isabstract(cls):
                        raise PluginError(f"{cls.__name__} needs a name and a method {verb}().")
                    found.append(MethodInfo(cls.name, verb, name, cls))
        return found

    def remove(self, name: str) -> None:
        """Forget a plugin."""
        if self.manager.has_plugin(name):
            self.manager.unregister(name=name)
        self.methods = [method for method in self.methods if method.plugin != name]

    def trouble(self) -> str:
        """Say which plugins failed to load, for the end of a message."""
        return "".join(
            f" Plugin {name!r} failed to load: {why}" for name, why in self.broken.items()
        )

    def find(self, name: str, base: type[M]) -> type[M]:
        """Look up `"method"` or `"plugin:method"`."""
        named = [m for m in self.methods if name in (m.name, f"{m.plugin}:{m.name}")]
        matches = [m for m in named if issubclass(m.cls, base)]
        if len(matches) > 1:
            choices = listing(f"'{m.plugin}:{m.name}'" for m in matches)
            raise PluginError(f"Several plugins offer {name!r}. Choose one of {choices}.")
        if named and not matches:
            raise SettingsError(f"{name!r} is run with gw.{named[0].verb}().")
        if not matches:
            options = [m.name for m in self.methods if issubclass(m.cls, base)]
            error = PluginError if self.broken else SettingsError
            raise error(unknown(base.__name__.lower(), name, options) + self.trouble())
        return matches[0].cls  # type: ignore[return-value]


@functools.cache
def _empty() -> Registry:
    return Registry()


def registry() -> Registry:
    """Give this process's registry, loading the installed plugins on first use."""
    first = not _empty.cache_info().currsize
    found = _empty()  # It exists before discovery, as a plugin may look up methods when imported.
    if first:
        found.discover()
    return found


def methods() -> Methods:
    """List the installed methods, and the plugins that failed to load."""
    found = Methods(sorted(registry().methods, key=lambda m: (m.verb, m.plugin, m.name)))
    found.broken = dict(registry().broken)
    return found


def register(plugin: object, name: str | None = None) -> str:
    """Add a module or object with hook implementations to this process, and return its name."""
    name = name or str(getattr(plugin, "__name__", type(plugin).__name__))
    registry().add(plugin() if isinstance(plugin, type) else plugin, name)
    return name


def unregister(name: str) -> None:
    """Remove a plugin from this process."""
    registry().remove(name)


def configure(method: str | M | type[M], base: type[M], settings: Mapping[str, Any]) -> M:
    """Make a method from a name, a class or an instance, with these settings."""
    cls = registry().find(method, base) if isinstance(method, str) else method
    if not (isinstance(cls, base) or (isinstance(cls, type) and issubclass(cls, base))):
        raise SettingsError(
            f"The method comes first, as a name or a gw.{base.__name__}, not {type(cls).__name__}."
        )
    fields = {f.alias: f for f in attrs.fields(cls if isinstance(cls, type) else type(cls))}
    for key in settings:
        if key not in fields:
            raise SettingsError(unknown(f"setting of {cls.name}", key, fields))
    if not isinstance(cls, type):
        return attrs.evolve(cls, **settings) if settings else cls
    if missing := [
        k for k, f in fields.items() if f.default is attrs.NOTHING and k not in settings
    ]:
        raise SettingsError(f"{cls.name} needs the setting {listing(missing)}.")
    return cls(**settings)


def explainer(method: "str | Explainer | type[Explainer]", **settings: Any) -> Explainer:
    """Make an explainer by name, to pass to another. Also a converter for such a setting."""
    return configure(method, Explainer, settings)  # type: ignore[type-abstract]
