"""A pipeline as a TOML file. It is data: it names no output, and runs no code unless trusted."""

import tomllib
from pathlib import Path
from typing import Any

import glasswork as gw
from glasswork_workbench import grids, settings
from glasswork_workbench.files import Files
from glasswork_workbench.job import Fetcher, Job, Loaded, Named, Step
from glasswork_workbench.models import Models, Source
from glasswork_workbench.roles import Roles

MOST_BYTES, MOST_STEPS = 2**20, 200
_VERBS = ("fit", "edit", "explain")
_PARTS = ("fit", "validation", "explain")
_TABLES = ("model", "data", "steps")


def read(path: Path, files: Files, *, trusted: bool) -> Job:
    """Read and check a pipeline file. Its paths count from its own folder."""
    grids.require_bytes(files.reading(path), MOST_BYTES)
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeError as error:
        raise gw.FileError(f"{path} is not UTF-8 text, as TOML must be. Save it so.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise gw.FileError(f"{path} is not valid TOML: {error}") from error
    try:
        job = _job(document, Models(files, path.parent, trusted))
        job.check()
    except (gw.GlassworkError, OSError) as error:
        raise gw.SettingsError(f"{path}: {error}") from error
    return job


def _table(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise gw.SettingsError(f"{name} must be a table, written as [{name}], not {value!r:.40}.")
    return dict(value)


def _job(document: dict[str, Any], models: Models) -> Job:
    for name in document:
        if name not in _TABLES:
            raise gw.SettingsError(gw.unknown("table", name, _TABLES))
    model, data, written = (_table(document.get(name, {}), name) for name in _TABLES)
    if not 0 < len(written) <= MOST_STEPS:
        raise gw.SettingsError(f"it needs 1 to {MOST_STEPS} steps, each under [steps.NAME].")
    fetcher = Fetcher(models, typed=True)
    named = settings.build(Named, model, fetcher) if model else None
    files = {p: settings.convert(data.pop(p), str, p, fetcher) for p in _PARTS if p in data}
    steps: dict[str, Step] = {}
    for name, step in written.items():
        try:
            steps[name] = _step(name, _table(step, f"steps.{name}"), steps, files, named)
        except gw.SettingsError as error:
            raise gw.SettingsError(f"Step {name!r}: {error}") from error
    return Job(
        models=models,
        model=named.name if named else None,
        source=named or Source(),
        roles=settings.build(Roles, data, fetcher),
        files=files,
        steps=steps,
        typed=True,
    )


def _step(
    name: str,
    given: dict[str, Any],
    earlier: dict[str, Step],
    files: dict[str, str],
    named: Named | None,
) -> Step:
    if name == "input":
        raise gw.SettingsError("that name stands for [model]. Choose another.")
    if len(verbs := [verb for verb in _VERBS if verb in given]) != 1:
        raise gw.SettingsError('it needs one of fit, edit and explain, as in explain = "saliency".')
    verb = verbs[0]
    if (part := "explain" if verb == "explain" else "fit") not in files:
        raise gw.SettingsError(f'it needs rows: put {part} = "FILE" under [data].')
    method = given.pop(verb)
    model = None if verb == "fit" else given.pop("model", "input")
    output = given.pop("output", None) if verb == "explain" else None
    if not isinstance(method, str) or not isinstance(output, str | None) or "method" in given:
        raise gw.SettingsError(f"{verb} and output take a name in quotes, and there is no method.")
    makers = [key for key, step in earlier.items() if step.verb != "explain"]
    if model == "input" and named is None:
        raise gw.SettingsError('it needs a [model], or model = "STEP" for an earlier fit.')
    if model not in (None, "input", *makers):
        raise gw.SettingsError(gw.unknown("earlier fit or edit", model, makers))
    return Step(verb, {"method": method, **given}, model, output)


def run(job: Job, loaded: Loaded, executor: gw.Executor | None) -> gw.Results:
    """Run the steps as a Pipeline."""
    pipeline = gw.Pipeline()
    for name, step in job.steps.items():
        links = {"model": step.model, "output": step.output}
        links = {key: value for key, value in links.items() if value is not None}
        pipeline = getattr(pipeline, step.verb)(name, loaded.methods[name], **links)
    parts: dict[str, Any] = loaded.data
    try:
        return pipeline.run(loaded.model, executor=executor, **parts)
    except gw.PipelineError as error:
        raise gw.PipelineError(str(error).partition(" (This error's")[0], error.results) from error
