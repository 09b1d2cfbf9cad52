"""The three kinds of method. A method is a frozen set of validated settings with one verb."""

import abc
import functools
import math
import numbers
import operator
import types
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import attrs
import torch

from glasswork._data import Data
from glasswork._errors import DataError, SettingsError, unknown
from glasswork._model import Model
from glasswork._results import Explanation

_BOUNDS = {
    "at_least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "at_most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
_PLAIN: dict[Any, Any] = {int: numbers.Integral, float: numbers.Real, bool: bool, str: str}


def setting(default: Any, doc: str, *, converter: Any = None, **bounds: float) -> Any:
    """Declare a setting, with the help that users see. Use `attrs.NOTHING` for no default.

    The bounds are `at_least`, `above`, `at_most` and `below`. An annotation made of `int`, `float`,
    `bool`, `str`, `Literal` and `None` is enforced too.
    """
    checks = {_BOUNDS[name]: bound for name, bound in bounds.items()}
    return attrs.field(
        default=default, converter=converter, metadata={"doc": doc, "bounds": checks}
    )


@functools.cache
def _choices(cls: Any) -> dict[str, tuple[Any, ...]]:
    """Map each setting whose annotation can be enforced to the alternatives that it allows."""
    try:
        hints = typing.get_type_hints(cls)
    except NameError:  # An annotation names something that is imported only for type checkers.
        hints = {field.name: field.type for field in attrs.fields(cls)}
    found = {}
    for name, hint in hints.items():
        union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        options = typing.get_args(hint) if union else (hint,)
        if all(o in _PLAIN or o is type(None) or typing.get_origin(o) is Literal for o in options):
            found[name] = options
    return found


def _fits(value: Any, option: Any) -> bool:
    if typing.get_origin(option) is Literal:
        return isinstance(value, str | int) and value in typing.get_args(option)
    if option in (int, float) and isinstance(value, bool):
        return False
    return isinstance(value, _PLAIN.get(option, option))


@attrs.frozen(kw_only=True, eq=False)
class Method:
    """The base of `Explainer`, `Editor` and `Family`.

    Attributes:
        name: The name under which the method is registered.
        needs: The fields of `Data`, besides `x`, without which it cannot run.
        tabular: Whether each row of a data frame is an input of the model. A model without column
            names then takes the frame's, by which any other frame is matched.
    """

    name: ClassVar[str]
    needs: ClassVar[tuple[str, ...]] = ()
    tabular: ClassVar[bool] = True

    def __attrs_post_init__(self) -> None:
        cls: Any = type(self)
        choices = _choices(cls)
        for field in attrs.fields(type(self)):
            value, options = getattr(self, field.name), choices.get(field.name)
            if options and not any(_fits(value, option) for option in options):
                if words := [word for option in options for word in typing.get_args(option)]:
                    raise SettingsError(unknown(field.name, value, words))
                wanted = " or ".join(option.__name__.removesuffix("Type") for option in options)
                raise SettingsError(f"{field.name} must be {wanted}, but is {value!r}.")
            if not isinstance(value, numbers.Real):
                continue
            if type(value).__module__ == "numpy":
                object.__setattr__(self, field.name, value.item())  # type: ignore[attr-defined]
            if not math.isfinite(value):
                raise SettingsError(f"{field.name} must be finite, but is {value}.")
            for (holds, words_for), bound in field.metadata.get("bounds", {}).items():
                if not holds(value, bound):
                    raise SettingsError(f"{field.name} must be {words_for} {bound}, not {value}.")

    def check(self, data: Data) -> None:
        """Refuse data that lacks a field in `needs`."""
        for field in self.needs:
            for rows in (data, data.validation):
                if rows is not None and not rows.has(field):
                    raise DataError(f"{self.name} needs {field}: pass gw.Data(x, {field}=...).")

    def settings(self) -> dict[str, Any]:
        """Give the settings as plain values. Data and models are described, not copied."""
        return {f.name: _describe(getattr(self, f.name)) for f in attrs.fields(type(self))}


def _describe(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Method):
        return {"method": value.name, **value.settings()}
    if isinstance(value, tuple | list) and len(value) <= 32:
        return [_describe(part) for part in value]
    if isinstance(value, Mapping) and len(value) <= 32:
        return {str(key): _describe(part) for key, part in value.items()}
    if isinstance(value, Model | Data):
        return repr(value)
    return f"{type(value).__name__}{tuple(getattr(value, 'shape', ())) or ''}"


@attrs.frozen(kw_only=True, eq=False)
class Explainer(Method, abc.ABC):
    """A method that explains a model.

    Attributes:
        rowwise: Whether each row is explained on its own. Then `explain` is given one batch at a
            time, with `data.x` prepared, and the results are joined. Otherwise it is given all of
            the data as the user passed it.
    """

    rowwise: ClassVar[bool] = True

    @abc.abstractmethod
    def explain(self, model: Model, data: Data) -> Explanation:
        """Explain `model`, an isolated view that shares the user's weights."""


@attrs.frozen(kw_only=True, eq=False)
class Editor(Method, abc.ABC):
    """A method that makes a changed model."""

    @abc.abstractmethod
    def edit(self, model: Model, data: Data) -> Model:
        """Return the new model, with a `report`. `model` is a copy that may be changed at will."""


@attrs.frozen(kw_only=True, eq=False)
class Family(Method, abc.ABC):
    """A kind of model that can be fitted."""

    @abc.abstractmethod
    def fit(self, data: Data, device: torch.device) -> Model:
        """Return the fitted model, on `device`."""
