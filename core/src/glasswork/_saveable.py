"""The classes that a file may name."""

from collections.abc import Callable
from typing import TypeVar

from glasswork._errors import PluginError

C = TypeVar("C", bound=type)

CLASSES: dict[str, type] = {}
NAMES: dict[type, str] = {}


def saveable(name: str) -> Callable[[C], C]:
    """Let `save` and `load` handle an attrs class or an `nn.Module` class.

    `name` is `"<plugin>.<thing>"` and is written into files, as are the names of the class's fields
    or attributes, so none of them may change once released. An attrs field whose name starts with
    an underscore is saved only if a property without the underscore exposes it.
    """

    def register(cls: C) -> C:
        other = CLASSES.get(name, cls)
        if (other.__module__, other.__qualname__) != (cls.__module__, cls.__qualname__):
            raise PluginError(f"{cls} cannot be saved as {name!r}: {other} has that name.")
        CLASSES[name], NAMES[cls] = cls, name
        return cls

    return register
