"""The three verbs: explain, edit and fit."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import attrs
import torch

from glasswork._batching import gathered
from glasswork._columns import Columns, is_frame
from glasswork._data import Data
from glasswork._errors import PluginError
from glasswork._methods import Editor, Explainer, Family, Method
from glasswork._model import Model, usable
from glasswork._progress import progress
from glasswork._provenance import Provenance, deferred_fingerprint
from glasswork._registry import configure, registry
from glasswork._results import Explanation
from glasswork._wrap import wrap

VERSION = "0.1.0"

A = TypeVar("A")
T = TypeVar("T")


class Executor(Protocol):
    """Runs independent pieces of work. `concurrent.futures` process pools have this form too."""

    def map(self, function: Callable[[A], T], items: Iterable[A], /) -> Iterable[T]:
        """Give `function(item)` for each item, in order. Both can be pickled if the model can."""


class InProcess:
    """The default executor: one piece after another, here."""

    def map(self, function: Callable[[A], T], items: Iterable[A], /) -> Iterable[T]:
        """Give `function(item)` for each item, in order."""
        return map(function, items)


def explain(
    method: str | Explainer | type[Explainer],
    /,
    model: Any,
    data: Any,
    *,
    executor: Executor | None = None,
    **settings: Any,
) -> Explanation:
    """Explain a model on some data.

    Args:
        method: An explainer, or its name.
        model: A Model, or anything that `wrap` takes.
        data: A Data, or a bare input.
        executor: Runs the batches.
        **settings: The explainer's settings.
    """
    explainer = configure(method, Explainer, settings)  # type: ignore[type-abstract]
    data = _checked(explainer, data, None)
    run = (executor or InProcess()).map
    with _autograd():
        view = wrap(model).isolated()
        if not explainer.rowwise:
            (result,) = run(functools.partial(_explain, explainer, view), [data])
        else:
            if view.columns is None and is_frame(data.x) and not (own := Columns.of(data.x)).levels:
                view = view.replace(columns=own)
            parts = run(functools.partial(_explain, explainer, view), view.batches(data))
            result = gathered(_shown(parts, explainer, data), lambda some: some[0].concat(some))
    return attrs.evolve(result, provenance=_provenance(explainer, view))


def edit(
    method: str | Editor | type[Editor],
    /,
    model: Any,
    data: Any,
    *,
    validation: Any = None,
    executor: Executor | None = None,
    **settings: Any,
) -> Model:
    """Return a changed copy of a model, with a `.report`.

    Args:
        method: An editor, or its name.
        model: A Model, or anything that `wrap` takes. It is left as it is.
        data: A Data, or a bare input.
        validation: Rows to use in place of those that the editor would hold out.
        executor: Runs the edit.
        **settings: The editor's settings.
    """
    editor = configure(method, Editor, settings)  # type: ignore[type-abstract]
    data, original = _checked(editor, data, validation), wrap(model)
    (edited,) = (executor or InProcess()).map(functools.partial(_edit, editor, original), [data])
    return _released(edited, _provenance(editor, original))


def fit(
    method: str | Family | type[Family],
    /,
    data: Any,
    *,
    validation: Any = None,
    device: str | torch.device | None = None,
    executor: Executor | None = None,
    **settings: Any,
) -> Model:
    """Fit a new model.

    Args:
        method: A family of models, or its name.
        data: A Data, or a bare input.
        validation: Rows to use in place of those that the fit would hold out.
        device: Where to fit. By default the GPU, if there is one.
        executor: Runs the fit.
        **settings: The family's settings.
    """
    family = configure(method, Family, settings)  # type: ignore[type-abstract]
    data = _checked(family, data, validation)
    (fitted,) = (executor or InProcess()).map(functools.partial(_fit, family, device), [data])
    return _released(fitted, _provenance(family, fitted))


@contextmanager
def _autograd() -> Iterator[None]:
    """Give methods gradients, even where the caller has turned them off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _shown(parts: Iterable[Explanation], method: Method, data: Data) -> Iterator[Explanation]:
    with progress(method.name, data.size) as advance:
        for part in parts:
            advance(0 if part.ids is None else len(part.ids))
            yield part


def _checked(method: Method, data: Any, validation: Any) -> Data:
    checked = Data.of(data)
    if validation is not None:
        checked = checked.replace(validation=Data.of(validation))
    method.check(checked)
    return checked


def _returned(method: Method, value: object, wanted: type[T]) -> T:
    if not isinstance(value, wanted):
        raise PluginError(f"{method.name} returned {type(value).__name__}, not {wanted.__name__}.")
    return value


def _explain(explainer: Explainer, model: Model, data: Data) -> Explanation:
    with _autograd():
        result = _returned(explainer, explainer.explain(model, data), Explanation)  # type: ignore[type-abstract]
    if explainer.rowwise and result.ids is None:
        return attrs.evolve(result, ids=data.get("ids"))
    return result


def _edit(editor: Editor, model: Model, data: Data) -> Model:
    with _autograd():
        return _returned(editor, editor.edit(model.copy(), data), Model)


def _fit(family: Family, device: str | torch.device | None, data: Data) -> Model:
    device = usable(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    with _autograd():
        return _returned(family, family.fit(data, device), Model)


def _provenance(method: Method, model: Model) -> Provenance:
    versions = {"glasswork": VERSION, "torch": str(torch.__version__)}
    for known in registry().methods:
        if known.cls is type(method) and known.plugin in registry().versions:
            versions[known.plugin] = registry().versions[known.plugin]
    return Provenance(method.name, method.settings(), versions, deferred_fingerprint(model.module))


def _released(model: Model, provenance: Provenance) -> Model:
    """Hand a model to the user, after which no method may change it."""
    model.module.eval().zero_grad()
    report = model.report and attrs.evolve(model.report, provenance=provenance)
    return model.replace(role="users", cache=None, report=report, provenance=provenance)
