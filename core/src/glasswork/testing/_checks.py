"""The checks. Each runs all of its parts, and reports every one that fails."""

import contextlib
import functools
import pickle
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn

import glasswork as gw
from glasswork._registry import configure
from glasswork.kit import seeded
from glasswork.testing._observe import (
    ConformanceError,
    assert_same,
    generators_untouched,
    stray_tensors,
    untouched,
)

_ROUNDING = 2e-3


def example() -> tuple[nn.Module, gw.Data]:
    """Make a small classifier, left in train mode with dropout and BatchNorm, and data for it."""
    with seeded(0):
        layers = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.2)
        module, x = nn.Sequential(*layers, nn.Linear(16, 3)), torch.randn(48, 6)
    return module, gw.Data(x, y=x[:, :3].argmax(1))


def _run(checks: Mapping[str, Callable[[], object]]) -> None:
    failures = {}
    for name, check in checks.items():
        try:
            check()
        except Exception as error:
            failures[name] = error
    if failures:
        lines = [f"{name}: {type(e).__name__}: {e}" for name, e in failures.items()]
        raise ConformanceError("\n".join(lines)) from next(iter(failures.values()))


def _declared(method: gw.Method) -> None:
    """Check that a method and its settings are documented and frozen."""
    if not type(method).__doc__:
        raise ConformanceError("the class has no docstring.")
    for field in attrs.fields(type(method)):
        if not field.metadata.get("doc"):
            raise ConformanceError(f"declare {field.name} with gw.setting(default, doc).")
    with contextlib.suppress(attrs.exceptions.FrozenInstanceError):
        method.name = method.name  # type: ignore[misc]
        raise ConformanceError("the settings are not frozen.")


def _bare(result: gw.Explanation) -> gw.Explanation:
    """Drop what may differ by rounding alone, such as an error near zero."""
    return attrs.evolve(result, diagnostics={}, provenance=None)


def _reloaded(value: Any, base: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        gw.save(value, path := Path(folder, "saved.glass"))
        return gw.load(path, base=base)


def _presents(result: gw.Explanation | None) -> None:
    from matplotlib import pyplot

    if result is None:
        raise ConformanceError("the model has no report.")
    figure = result.plot()
    figure.canvas.draw()
    pyplot.close(figure)
    if not figure.axes or result.to_frame().empty:
        raise ConformanceError("the plot or the table is empty.")
    if "could not be shown" in result._repr_html_():
        raise ConformanceError("a section of the report fails to draw.")


def _common(
    method: gw.Method, run: Callable[[], Any], first: Callable[[], Any], modules: list[nn.Module]
) -> dict[str, Callable[[], object]]:
    def leaves_model_alone() -> None:
        with contextlib.ExitStack() as stack:
            for module in modules:
                stack.enter_context(untouched(module))
            first()

    def repeats() -> None:
        with seeded(1), generators_untouched():
            again = run()
        assert_same(first(), again, 1e-5, "a second run")

    def follows_device() -> None:
        with stray_tensors():
            again = run()
        assert_same(first(), again, _ROUNDING)

    return {
        "declared": lambda: _declared(method),
        "untouched": leaves_model_alone,
        "seeded": repeats,
        "device": follows_device,
    }


def check_explainer(method: Any, model: Any = None, data: Any = None, **settings: Any) -> None:
    """Check an explainer, given by name, class or instance, on `example()` or your own case.

    The checks are `declared`, `untouched`, `seeded`, `device`, `presents`, `saves`, `travels` and,
    for a row-wise explainer, `rows`, `batches` and `dtype`.
    """
    explainer = configure(method, gw.Explainer, settings)
    model, data = example() if model is None else (model, gw.Data.of(data))
    model = gw.wrap(model)

    def run(model: gw.Model = model, data: gw.Data = data) -> gw.Explanation:
        return gw.explain(explainer, model, data)

    first, everyone = functools.cache(run), list(range(len(data)))

    def rows() -> None:
        for some in ([len(data) - 1], [*everyone[::-2], 0, 0]):
            alone = run(data=data.take(some))
            assert_same(
                _bare(first().take(some)), _bare(alone), _ROUNDING, "with other rows, result"
            )

    def batches() -> None:
        sizes, watched = list[int](), model.copy().replace(batch_size=5, role="users")
        watched.module.register_forward_pre_hook(
            lambda _, args, kwargs: sizes.append(gw.tree.count((args, kwargs))), with_kwargs=True
        )
        some = everyone[:7]
        small = run(watched, data.take(some))
        if max(sizes, default=0) > 5:
            raise ConformanceError(f"{max(sizes)} rows went in at once. Use model.in_batches.")
        assert_same(_bare(first().take(some)), _bare(small), _ROUNDING)

    def dtype() -> None:
        double = model.copy().replace(role="users")
        double.module.double()
        run(double, data.take(everyone[:3]))

    checks = _common(explainer, run, first, [model.module])
    checks["presents"] = lambda: _presents(first())
    checks["saves"] = lambda: assert_same(first(), _reloaded(first(), model))
    checks["travels"] = lambda: pickle.dumps((explainer, first()))
    _run(checks | ({"rows": rows, "batches": batches, "dtype": dtype} if explainer.rowwise else {}))


def _model_checks(
    made: Callable[[], gw.Model], x: Any, bases: Callable[[], list[Any]]
) -> dict[str, Callable[[], object]]:
    def outputs(model: gw.Model, rows: Any = slice(None)) -> dict[str, torch.Tensor]:
        return {
            name: model.output(name).predict(gw.Data.of(x).take(rows)) for name in model.outputs
        }

    def rows() -> None:
        for some in ([-1], [1, 0, 1]):
            whole = {name: output[some] for name, output in outputs(made()).items()}
            assert_same(whole, outputs(made(), some), _ROUNDING, "with other rows, output")

    def saves() -> None:
        loaded = _reloaded(made(), bases())
        assert_same(outputs(made()), outputs(loaded), 1e-5, "after loading, output")
        assert_same(made().report, loaded.report)

    return {"rows": rows, "saves": saves}


def check_editor(method: Any, model: Any = None, data: Any = None, **settings: Any) -> None:
    """Check an editor, given by name, class or instance, on `example()` or your own case.

    The checks are `declared`, `untouched`, `seeded`, `device`, `presents`, `rows` and `saves`.
    """
    editor = configure(method, gw.Editor, settings)
    model, data = example() if model is None else (model, gw.Data.of(data))
    model = gw.wrap(model)
    run = functools.partial(gw.edit, editor, model, data)
    first = functools.cache(run)
    checks = _common(editor, run, first, [model.module]) | _model_checks(
        first, data, lambda: [model]
    )
    _run(checks | {"presents": lambda: _presents(first().report)})


def check_family(method: Any, data: Any = None, x: Any = None, **settings: Any) -> None:
    """Check a family on `example()`'s data or your own. `x` is input for the fitted model.

    The checks are `declared`, `untouched` (of modules among the settings), `seeded`, `device`,
    `presents` (if there is a report), `rows` and `saves`.
    """
    family = configure(method, gw.Family, settings)
    data = example()[1] if data is None else gw.Data.of(data)
    values = [getattr(family, field.name) for field in attrs.fields(type(family))]
    given = [gw.wrap(value) for value in values if isinstance(value, nn.Module | gw.Model)]
    run = functools.partial(gw.fit, family, data, device="cpu")
    first = functools.cache(run)
    checks = _common(family, run, first, [model.module for model in given])
    checks |= _model_checks(first, data if x is None else x, lambda: given)
    _run(checks | {"presents": lambda: _presents(first().report) if first().report else None})


def check_adapter(obj: Any, x: Any, expected: Any = None, **options: Any) -> None:
    """Check `gw.wrap(obj, **options)` on at least two rows `x`, against the `expected` output.

    The checks are `untouched`, `output`, `hints`, `rows` and `saves`.
    """
    made = functools.cache(lambda: gw.wrap(obj, **options))

    def leaves_model_alone() -> None:
        with untouched(obj) if isinstance(obj, nn.Module) else contextlib.nullcontext():
            made().predict(x)

    def output() -> None:
        found = made().predict(x)
        assert_same(found if expected is None else expected, found, _ROUNDING, "output")
        if made().kind == "probabilities" and not 0 <= found.min() <= found.max() <= 1:
            raise ConformanceError("the output is said to be probabilities, but leaves [0, 1].")
        width = found.shape[-1] if found.ndim > 1 else 1
        if (names := made().classes) and len(names) not in (width, max(width, 2)):
            raise ConformanceError(f"{len(names)} classes for output {tuple(found.shape)}.")

    def hints() -> None:
        for layer in filter(None, (made().hints.embedding, made().hints.feature_map)):
            body, head = made().split(layer)
            assert_same(made().predict(x), head(body(x)), _ROUNDING, f"split at {layer}")

    checks = {"untouched": leaves_model_alone, "output": output, "hints": hints}
    _run(checks | _model_checks(made, x, lambda: [made()]))
