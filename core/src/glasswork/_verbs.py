"""The three verbs: explain, edit and fit."""

import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

import attrs
import torch

from glasswork import tree
from glasswork._batching import gathered
from glasswork._columns import Columns, is_frame
from glasswork._data import Data
from glasswork._errors import DataError, PluginError
from glasswork._executors import Executor, mapped
from glasswork._methods import Editor, Explainer, Family, Method
from glasswork._model import Model, usable
from glasswork._progress import progress
from glasswork._provenance import Provenance, deferred_fingerprint
from glasswork._registry import configure, registry
from glasswork._results import Explanation
from glasswork._wrap import wrap

VERSION = "0.3.0"

T = TypeVar("T")

_BATCHES_A_WORKER = 4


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
    job = Explaining.of(explainer, wrap(model), data, executor)
    parts = job.results(job.batches(job.batch_rows()) if explainer.rowwise else [job.data])
    result = gathered(parts, lambda some: some[0].concat(some) if len(some) > 1 else some[0])
    return attrs.evolve(result, provenance=job.provenance())


@attrs.frozen
class Explaining:
    """An explainer with its isolated model and checked data, ready to run batch by batch."""

    explainer: Explainer
    model: Model
    data: Data
    executor: Executor | None

    @classmethod
    def of(cls, explainer: Explainer, model: Model, data: Any, executor: Executor | None) -> Self:
        """Check the data, and isolate the model."""
        data = _checked(explainer, data, None)
        with _autograd():
            return cls(explainer, _named(explainer, model, data).isolated(), data, executor)

    def batch_rows(self) -> int:
        """Choose the rows of a batch, so that each of the executor's workers gets several."""
        rows, workers = self.model._batch_rows(self.data), getattr(self.executor, "workers", 1)
        if isinstance(workers, int) and workers > 1 and self.data.size is not None:
            return min(rows, math.ceil(self.data.size / (_BATCHES_A_WORKER * workers)))
        return rows

    def batches(self, rows: int) -> Iterator[Data]:
        """Yield the prepared batches, and show how many rows have been read."""
        batches = self.model.batches(self.data, rows)
        with progress(self.explainer.name, self.data.size) as advance:
            for batch in iter(_autograd()(lambda: next(batches, None)), None):
                yield batch
                advance(len(batch))

    def results(self, batches: Iterable[Data]) -> Iterator[Explanation]:
        """Yield the result of each batch."""
        run = functools.partial(_explain, self.explainer, self.model)
        return mapped(self.executor, run, batches)

    def provenance(self) -> Provenance:
        """Say where the results come from."""
        return _provenance(self.explainer, self.model)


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
    (edited,) = mapped(executor, functools.partial(_edit, editor, original), [data])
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
    (fitted,) = mapped(executor, functools.partial(_fit, family, device), [data])
    return _released(fitted, _provenance(family, fitted))


@contextmanager
def _autograd() -> Iterator[None]:
    """Give methods gradients, even where the caller has turned them off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _checked(method: Method, data: Any, validation: Any) -> Data:
    checked = Data.of(data)
    if validation is not None:
        checked = checked.replace(validation=Data.of(validation))
    method.check(checked)
    return checked


def _named(method: Method, model: Model, data: Data) -> Model:
    """Give a model without column names those of a numeric frame."""
    if method.tabular and not model.columns and is_frame(data.x):
        with suppress(DataError):  # Such as for dates, which the method may keep from the model.
            if not (own := Columns.of(data.x)).levels:
                return model.replace(columns=own)
    return model


def _returned(method: Method, value: object, wanted: type[T]) -> T:
    if not isinstance(value, wanted):
        raise PluginError(f"{method.name} returned {type(value).__name__}, not {wanted.__name__}.")
    return value


def _explain(explainer: Explainer, model: Model, data: Data) -> Explanation:
    with _autograd():
        if explainer.rowwise and model.device.type != "cpu":  # An executor may have moved it.
            data = data.replace(x=tree.apply(lambda leaf: leaf.to(model.device), data.x))
        result = _returned(explainer, explainer.explain(model, data), Explanation)  # type: ignore[type-abstract]
    if explainer.rowwise and result.ids is None:
        return attrs.evolve(result, ids=data.get("ids"))
    return result


def _edit(editor: Editor, model: Model, data: Data) -> Model:
    with _autograd():
        return _returned(editor, editor.edit(_named(editor, model, data).copy(), data), Model)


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
