"""The commands. Each takes the arguments that follow its name."""

import argparse
import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import glasswork as gw
from glasswork_workbench import outputs, pipeline_file, settings, weights
from glasswork_workbench.files import Files
from glasswork_workbench.job import Fetcher, Job, Loaded, Step
from glasswork_workbench.listing import list_methods
from glasswork_workbench.models import Code, Models, Source, pick_model
from glasswork_workbench.options import Parser
from glasswork_workbench.outputs import Outputs
from glasswork_workbench.roles import Roles
from glasswork_workbench.settings import File, Folder
from glasswork_workbench.terminal import COMMANDS, flag, reworded, say

_MODEL = "A saved file, a Hugging Face or timm name, or package.module:factory."
_DATA = "A table (CSV, TSV, Excel, Parquet), .npz, an image, a folder of images, or .txt lines."


@attrs.frozen(kw_only=True)
class Changing:
    """The further options of `edit`."""

    validation: File | None = gw.setting(None, "Rows to use in place of those that are held out.")
    explain: gw.Explainer | None = gw.setting(None, "Then explain the new model with this method.")
    test: File | None = gw.setting(None, "The rows for --explain. By default DATA.")


@attrs.frozen(kw_only=True)
class Fitting(Changing):
    """The further options of `fit`."""

    device: str | None = gw.setting(None, "Where to fit. By default the GPU, if there is one.")


@attrs.frozen(kw_only=True)
class Explaining:
    """The further options of `explain`."""

    output: str | None = gw.setting(None, "The model's output to explain, if it has several.")
    rows: tuple[str, ...] = gw.setting((), "Explain only the rows with these ids.")
    shards: Folder | None = gw.setting(
        None,
        "Write the rows' results to this folder, where a stopped run resumes. Saves a summary.",
    )


_FURTHER = {"fit": Fitting, "edit": Changing, "explain": Explaining}


def verb(name: str, arguments: Sequence[str]) -> None:
    """Run `fit`, `explain` or `edit`."""
    if not arguments or arguments[0].startswith("-"):
        usage = f"glasswork {name} METHOD {'' if name == 'fit' else 'MODEL '}DATA [options]"
        if not {"-h", "--help"} & set(arguments):
            raise gw.SettingsError(f"The method comes first: {usage}. See glasswork list.")
        say(f"usage: {usage}\n\n{COMMANDS[name]} For options: glasswork {name} METHOD --help\n")
        return list_methods([name])
    info = settings.find(name, arguments[0])
    parser = _verb_parser(info)
    parsed = parser.parse(arguments[1:])
    with _in_options(parser):
        out = Outputs.of(parsed, info.name)
        models = Models(out.files())
        job, further = _job(info, parser, parsed, models)
        loaded = job.load()
        finished: dict[str, Any] = {}
        with out.rescuing(finished), _executor(parsed.executor, models) as executor:
            work = (_explain if name == "explain" else _make)(loaded, further, executor)
            for step, result in zip(job.steps, work, strict=True):
                finished[step] = result
        first, *others = finished.values()
        out.write(gw.Results(finished), None if others else first, _export(first, loaded))


def _job(
    info: gw.MethodInfo, parser: Parser, parsed: argparse.Namespace, models: Models
) -> tuple[Job, Any]:
    """Give what was typed as a job, and the verb's further options."""
    fetcher, given = Fetcher(models), parser.given(parsed, _FURTHER[info.verb])
    spec = {"method": f"{info.plugin}:{info.name}", **parser.given(parsed, info.cls)}
    steps = {info.name: Step(info.verb, spec)}
    if (then := given.pop("explain", None)) is not None:
        name = settings.find("explain", settings.name_of(then)).name
        steps[f"{name} explanation" if name in steps else name] = Step("explain", then)
    elif "test" in given:
        raise gw.SettingsError("--test needs --explain.")
    further: Any = settings.build(_FURTHER[info.verb], given, fetcher)
    files = {"explain": parsed.data}
    if info.verb != "explain":
        files = {"fit": parsed.data, "validation": further.validation, "explain": further.test}
    job = Job(
        models=models,
        model=getattr(parsed, "model", None),
        source=settings.build(
            Source, {} if info.verb == "fit" else parser.given(parsed, Source), fetcher
        ),
        roles=settings.build(Roles, parser.given(parsed, Roles), fetcher),
        files={part: file for part, file in files.items() if file is not None},
        steps=steps,
    )
    return job, further


def _add_executor(group: Any) -> None:
    text = "What runs the work, such as glasswork_ray:Ray."
    group.add_argument("--executor", metavar="MODULE:FACTORY", help=text)


@contextmanager
def _executor(name: str | None, models: Models) -> Iterator[gw.Executor | None]:
    made = None if name is None else models.imported(name)()
    with made if isinstance(made, AbstractContextManager) else nullcontext(made) as executor:
        yield executor


def _verb_parser(info: gw.MethodInfo) -> Parser:
    about = (inspect.getdoc(info.cls) or "").partition("\nAttributes:")[0].strip()
    needs = " and ".join(flag(role) for role in info.cls.needs)
    parser = Parser(f"{info.verb} {info.name}", about + f"\n\nIt needs {needs}." * bool(needs))
    parser.positionals(**({} if info.verb == "fit" else {"model": _MODEL}), data=_DATA)
    own = parser.add_argument_group(f"settings of {info.name}")
    outputs.add_options(parser, exports=info.verb == "edit")
    parser.add_fields(_FURTHER[info.verb], further := parser.add_argument_group(info.verb))
    _add_executor(further)
    parser.add_fields(Roles, parser.add_argument_group("data"))
    parser.add_fields(info.cls, own)
    if info.verb != "fit":
        parser.add_fields(Source, parser.add_argument_group("model"), "model")
    return parser


@contextmanager
def _in_options(parser: Parser) -> Iterator[None]:
    """Word the errors of the work in terms of the command's options."""
    try:
        yield
    except gw.GlassworkError as error:
        raise gw.GlassworkError(reworded(str(error), parser.flags)) from error


def _make(loaded: Loaded, further: Any, executor: gw.Executor | None) -> Iterator[Any]:
    """Fit or edit, and then explain if asked to."""
    method, *explainers = loaded.methods.values()
    rows, validation = loaded.data["fit"], loaded.data.get("validation")
    if loaded.model is None:
        model = gw.fit(
            method, rows, validation=validation, device=further.device, executor=executor
        )
    else:
        model = gw.edit(method, loaded.model, rows, validation=validation, executor=executor)
    yield model
    if explainers and further.test is None:
        say("The explanation is of the rows that made the model. For others, give --test.")
    for explainer in explainers:
        yield gw.explain(explainer, model, loaded.data["explain"], executor=executor)


def _explain(loaded: Loaded, further: Explaining, executor: gw.Executor | None) -> list[Any]:
    (method,), rows, model = loaded.methods.values(), loaded.data["explain"], gw.wrap(loaded.model)
    model = model if further.output is None else model.output(further.output)
    if further.rows:
        ids = np.asarray(rows.get("ids")).astype(str)
        if absent := sorted(set(further.rows) - set(ids.tolist())):
            raise gw.DataError(gw.unknown("row", absent[0], ids[:1000]))
        rows = rows.take(np.isin(ids, further.rows))
    if further.shards is not None:
        return [gw.explain_into(further.shards, method, model, rows, executor=executor).summary()]
    return [gw.explain(method, model, rows, executor=executor)]


def _export(edited: gw.Model, loaded: Loaded) -> Any:
    return lambda: weights.portable(edited, gw.wrap(loaded.model), loaded.data["fit"])


def run(arguments: Sequence[str]) -> None:
    """Run a pipeline file."""
    parser = Parser("run", COMMANDS["run"])
    parser.positionals(pipeline="A TOML file with the tables [model], [data] and [steps.NAME].")
    text = "Let the file name Python code to run, as package.module:factory."
    parser.add_argument("--trust-code", action="store_true", help=text)
    _add_executor(parser)
    outputs.add_options(parser, exports=True)
    parsed = parser.parse(arguments)
    out = Outputs.of(parsed, Path(parsed.pipeline).stem)
    job = pipeline_file.read(Path(parsed.pipeline), out.files(), trusted=parsed.trust_code)
    edits = [name for name, step in job.steps.items() if step.verb == "edit"]
    if out.weights is not None and not (edits and job.model):
        raise gw.SettingsError("--weights-out needs a [model] and an edit step.")
    loaded = job.load()
    with out.rescuing({}), _executor(parsed.executor, Models(job.models.files)) as executor:
        results = pipeline_file.run(job, loaded, executor)
    out.write(results, export=_export(results[edits[-1]], loaded) if edits else None)


def _saved_parser(command: str, count: str) -> Parser:
    parser = Parser(command, COMMANDS[command])
    parser.add_argument("files", nargs=count, metavar="FILE", help="Saved results or models.")
    parser.add_fields(Code, parser.add_argument_group("models with code of their own"))
    return parser


def _load(parser: Parser, parsed: argparse.Namespace, files: Files) -> tuple[dict[str, Any], Code]:
    """Give everything that the files hold, by name."""
    models = Models(files)
    code = settings.build(Code, parser.given(parsed, Code), Fetcher(models))
    found: dict[str, Any] = {}
    stems = [Path(name).stem for name in parsed.files]
    for name, stem in zip(parsed.files, stems, strict=True):
        label = stem if stems.count(stem) == 1 else name
        if models.path(name).is_dir():
            found[label] = gw.Shards(name).summary()
        elif isinstance(saved := models.saved(name, code), gw.Results):
            found |= {f"{label}: {k}" if stems[1:] else k: value for k, value in saved.items()}
        elif isinstance(saved, gw.Model | gw.Explanation):
            found[label] = saved
        else:
            raise gw.FileError(f"{name} holds neither a result nor a model.")
    return found, code


def report(arguments: Sequence[str]) -> None:
    """Write one report of saved files."""
    parser = _saved_parser("report", "+")
    parser.add_argument("--out", type=Path, metavar="FILE", help="The report, such as report.html.")
    parser.add_argument(
        "--table", type=Path, metavar="FILE", help="The numbers: .xlsx or .parquet."
    )
    parsed = parser.parse(arguments)
    page = parsed.out
    if page is None and parsed.table is None:
        outputs.require_new(page := Path(f"{Path(parsed.files[0]).stem}.html"))
    out = Outputs(None, page, parsed.table)
    with _in_options(parser):
        out.write(gw.Results(_load(parser, parsed, out.files())[0]))


def serve(arguments: Sequence[str]) -> None:
    """Open the page on a model, on results, or on the demo."""
    from glasswork_workbench import page

    parser = _saved_parser("serve", "*")
    parser.add_argument(
        "--host", default="127.0.0.1", help="Where to listen. (default: %(default)s)"
    )
    parser.add_argument(
        "--port", type=int, default=8765, help="0 takes a free one. (default: 8765)"
    )
    parsed = parser.parse(arguments)
    with _in_options(parser):
        found, code = _load(parser, parsed, Files())
        results = outputs.explanations(found)
        usable = {k: v for k, v in found.items() if isinstance(v, gw.Intervenable) or not results}
        model = pick_model(gw.Results(usable), "The input", code.step) if usable else None
        if found and model is None:
            say("No model here has concepts to correct, so the page shows only the results.")
        page.serve(model, results, host=parsed.host, port=parsed.port)
