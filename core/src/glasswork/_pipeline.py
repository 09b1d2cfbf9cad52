"""Several fits, edits and explanations, run as one."""

import functools
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

import attrs

from glasswork import _layers, _verbs
from glasswork._batching import Cache
from glasswork._data import Data
from glasswork._errors import GlassworkError, SettingsError, listing, unknown
from glasswork._executors import Executor, mapped
from glasswork._methods import Editor, Explainer, Family, Method
from glasswork._model import Model
from glasswork._registry import configure
from glasswork._results import Explanation
from glasswork._saveable import saveable
from glasswork._wrap import wrap

if TYPE_CHECKING:
    import networkx as nx

INPUT = "input"


@saveable("glasswork.results")
@attrs.frozen(eq=False, repr=False)
class Results(Mapping[str, Any]):
    """What each step of a Pipeline returned, by name.

    Attributes:
        failed: The reason for each step that failed or could not start.
    """

    finished: dict[str, Explanation | Model]
    failed: dict[str, str] = attrs.Factory(dict)

    def __getitem__(self, name: str) -> Any:
        if name not in self.finished:
            raise KeyError(self.failed.get(name) or unknown("step", name, self.finished))
        return self.finished[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.finished)

    def __len__(self) -> int:
        return len(self.finished)

    def __repr__(self) -> str:
        return f"Results({[*self.finished]}, failed={[*self.failed]})"

    def report(self, path: str | PathLike[str], title: str = "Glasswork report") -> None:
        """Write one self-contained HTML page with a section for each step."""
        from glasswork._report import write

        write(path, self.finished, title, self.failed)


class PipelineError(GlassworkError):
    """A step failed. `results` holds every step that finished."""

    def __init__(self, message: str, results: Results | None = None) -> None:
        super().__init__(message)
        self.results = results


@attrs.frozen
class _Step:
    method: Method
    model: str | None
    output: str | None = None


@attrs.frozen
class Pipeline:
    """A graph of steps. Each builder returns a longer Pipeline and leaves this one as it is.

    A step works on the model given to `run`, or on the fit or edit step that `model=` names.
    """

    _steps: Mapping[str, _Step] = attrs.Factory(dict)

    def fit(self, name: str, method: str | Family, /, **settings: Any) -> "Pipeline":
        """Add a step that fits a model on the `fit` data."""
        return self._add(name, _Step(configure(method, Family, settings), None))  # type: ignore[type-abstract]

    def edit(
        self, name: str, method: str | Editor, /, *, model: str = INPUT, **settings: Any
    ) -> "Pipeline":
        """Add a step that edits a model on the `fit` data."""
        return self._add(name, _Step(configure(method, Editor, settings), model))  # type: ignore[type-abstract]

    def explain(
        self,
        name: str,
        method: str | Explainer,
        /,
        *,
        model: str = INPUT,
        output: str | None = None,
        **settings: Any,
    ) -> "Pipeline":
        """Add a step that explains a model, or its named `output`, on the `explain` data."""
        return self._add(name, _Step(configure(method, Explainer, settings), model, output))  # type: ignore[type-abstract]

    def _add(self, name: str, step: _Step) -> "Pipeline":
        if not isinstance(name, str) or name == INPUT or name in self._steps:
            raise SettingsError(f"A step needs a name of its own, but {name!r} is taken.")
        return Pipeline({**self._steps, name: step})

    @property
    def graph(self) -> "nx.DiGraph[str]":
        """The steps, with an edge from each model to the steps that use it."""
        import networkx as nx

        graph: nx.DiGraph[str] = nx.DiGraph()
        graph.add_nodes_from((name, {"method": step.method}) for name, step in self._steps.items())
        graph.add_edges_from((step.model, name) for name, step in self._steps.items() if step.model)
        return graph

    def check(self, model: Any = None, *, fit: Any = None, explain: Any = None) -> None:
        """Raise if any step could not start. `run` does this first."""
        import networkx as nx

        if not self._steps:
            raise SettingsError("The Pipeline has no steps.")
        makers = [name for name, s in self._steps.items() if not isinstance(s.method, Explainer)]
        for name, step in self._steps.items():
            if step.model not in (None, INPUT, *makers):
                raise SettingsError(f"Step {name!r}: {unknown('fit or edit', step.model, makers)}")
        if cycle := next(nx.simple_cycles(self.graph), None):
            raise SettingsError(f"These steps wait for one another: {listing(cycle)}.")
        view = None if model is None else wrap(model).isolated()
        for name, step in self._steps.items():
            try:
                self._check_step(step, view, explain if isinstance(step.method, Explainer) else fit)
            except GlassworkError as error:
                raise type(error)(f"Step {name!r}: {error}") from error

    def _check_step(self, step: _Step, model: Model | None, data: Any) -> None:
        if data is None:
            role = "explain" if isinstance(step.method, Explainer) else "fit"
            raise SettingsError(f"it needs data: pass {role}= to run().")
        step.method.check(Data.of(data))
        if step.model != INPUT:
            return
        if model is None:
            raise SettingsError("it needs a model: pass one to run(), or name a step with model=.")
        if isinstance(layer := getattr(step.method, "layer", None), str):
            _layers.locate(model.module, layer)
        if step.output is not None:
            model.output(step.output)

    def run(
        self,
        model: Any = None,
        *,
        fit: Any = None,
        explain: Any = None,
        validation: Any = None,
        executor: Executor | None = None,
        cache_bytes: int = 2**29,
    ) -> Results:
        """Check every step, then run them.

        If a step fails, those that do not depend on it still run, and a `PipelineError` holds the
        results. A `KeyboardInterrupt` gets the attribute `results` too.

        Args:
            model: The input model.
            fit: The data of fit and edit steps.
            explain: The data of explain steps.
            validation: Rows for fit and edit steps to use in place of those they would hold out.
            executor: Runs steps that do not depend on each other.
            cache_bytes: The most memory for activations that steps share.
        """
        import networkx as nx

        self.check(model, fit=fit, explain=explain)
        cache = Cache(cache_bytes)
        models = {} if model is None else {INPUT: _cached(wrap(model), cache, INPUT)}
        finished: dict[str, Any] = {}
        errors: dict[str, Exception] = {}
        try:
            for generation in nx.topological_generations(self.graph):
                names = [n for n in self._steps if n in generation]
                names = [n for n in names if self._steps[n].model in (None, *models)]
                jobs = [self._job(name, models, fit, explain, validation) for name in names]
                # One step gets the executor for its batches; several are themselves the pieces.
                alone = len(jobs) == 1
                run = functools.partial(_attempt, executor if alone else None)
                outcomes = mapped(None if alone else executor, run, jobs)
                for name, outcome in zip(names, outcomes, strict=True):
                    (errors if isinstance(outcome, Exception) else finished)[name] = outcome
                    if isinstance(outcome, Model):
                        models[name] = _cached(outcome, cache, name)
        except KeyboardInterrupt as interrupt:
            interrupt.results = self._results(finished, errors)  # type: ignore[attr-defined]
            raise
        results = self._results(finished, errors)
        for name, error in errors.items():
            message = f"Step {name!r} failed. {results.failed[name]}"
            kept = f" (This error's .results holds {listing(results) or 'no finished step'}.)"
            raise PipelineError(message + kept, results) from error
        return results

    def _job(
        self, name: str, models: Mapping[str, Model], fit: Any, explain: Any, validation: Any
    ) -> "functools.partial[Any]":
        step = self._steps[name]
        if isinstance(step.method, Family):
            return functools.partial(_verbs.fit, step.method, fit, validation=validation)
        model = models[str(step.model)]
        if isinstance(step.method, Editor):
            return functools.partial(_verbs.edit, step.method, model, fit, validation=validation)
        origin = str(step.model)
        while origin != INPUT and (earlier := self._steps[origin].model):
            origin = earlier
        return functools.partial(_explain_step, step, model, models[origin], explain)

    def _results(self, finished: Mapping[str, Any], errors: Mapping[str, Exception]) -> Results:
        failed = {
            name: f"{type(errors[name]).__name__}: {errors[name]}" if name in errors else "Not run."
            for name in self._steps
            if name not in finished
        }
        return Results({name: finished[name] for name in self._steps if name in finished}, failed)


def _cached(model: Model, cache: Cache, name: str) -> Model:
    return model.replace(cache=(cache, name))


def _explain_step(step: _Step, model: Model, origin: Model, data: Any, **options: Any) -> Any:
    """Explain the class that the model predicted before any edit, unless told otherwise."""
    method: Any = step.method
    free = getattr(method, "target", 0) is None and getattr(method, "targets", None) is None
    if method.rowwise and free and origin is not model and step.output in (None, *origin.outputs):
        options["target"] = origin.output(step.output) if step.output else origin
    model = model.output(step.output) if step.output else model
    return _verbs.explain(method, model, data, **options)


def _attempt(executor: Executor | None, job: "functools.partial[Any]") -> Any:
    try:
        return job(executor=executor)
    except Exception as error:
        return error
