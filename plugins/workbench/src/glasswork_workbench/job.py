"""The work of one command or pipeline file: checked first, then loaded."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import pandas as pd

import glasswork as gw
from glasswork_workbench import data, settings
from glasswork_workbench.models import Models, Source
from glasswork_workbench.roles import Roles, Use, is_bare


class Step(NamedTuple):
    """A method as it was written, and the step and output that it works on."""

    verb: str
    spec: Any
    model: str | None = None
    output: str | None = None


class Loaded(NamedTuple):
    """A job's input model, its data by part, and the method of each step."""

    model: gw.Model | None
    data: dict[str, gw.Data]
    methods: dict[str, Any]


@attrs.frozen(kw_only=True)
class Named(Source):
    """A model's name, with how it is built."""

    name: str = gw.setting(attrs.NOTHING, "A saved file, checkpoint or package.module:factory.")


@attrs.define
class Fetcher:
    """Fetches the files and models that settings name. Without a `use`, it only checks them."""

    models: Models
    roles: Roles = attrs.Factory(Roles)
    use: Use | None = None
    typed: bool = False
    postponed: int = 0

    def is_data(self, name: str) -> bool:
        """Tell whether a name has a data file's suffix, or is a folder written with a slash."""
        folder = "/" in name.replace("\\", "/") and (self.models.folder / name).is_dir()
        return folder or name.lower().removesuffix(".gz").endswith(data.SUFFIXES)

    def rows(self, name: str, *, inputs: bool) -> gw.Data | None:
        """Read a data file like the main one."""
        path = self.models.path(name)
        if self.use is None:
            self.postponed += 1
            return None
        return data.read(path, self.roles, attrs.evolve(self.use, side="rows" if inputs else "any"))

    def model(self, spec: Any, *, trained: bool) -> gw.Model | None:
        """Load a model."""
        named = settings.build(Named, spec if isinstance(spec, Mapping) else {"name": spec}, self)
        self.models.check(named.name, named)
        if self.use is None:
            self.postponed += 1
            return None
        return _model(self.models, named.name, named, self.roles, trained=trained)


def _model(models: Models, name: str, source: Source, roles: Roles, *, trained: bool) -> gw.Model:
    model = models.model(name, source, trained=trained)
    reference = None
    if source.reference is not None:
        use = Use(model=model if is_bare(model) or model.columns else None, side="rows")
        reference = data.read(models.path(source.reference), roles, use).x
    return gw.wrap(
        model,
        kind=source.kind,
        multilabel=source.multilabel,
        classes=source.classes or None,
        reference=reference,
        device=source.device,
    )


@attrs.frozen(kw_only=True)
class Job:
    """Steps, and the names of what they work on.

    Attributes:
        files: The data files by part: `fit`, `validation` and `explain`. Without the last, the
            explain steps get the `fit` rows.
        typed: Whether the steps' settings come with types, as in TOML.
    """

    models: Models
    model: str | None = None
    source: Source = attrs.Factory(Source)
    roles: Roles
    files: Mapping[str, str]
    steps: Mapping[str, Step]
    typed: bool = False

    def check(self) -> bool:
        """Refuse every mistake that shows without loading. Tell whether settings name files."""
        self._methods(fetcher := Fetcher(self.models, typed=self.typed))
        if self.model is not None:
            self.models.check(self.model, self.source)
        for name in self.files.values():
            self.models.path(name)
        return fetcher.postponed > 0

    def _methods(self, fetcher: Fetcher) -> dict[str, Any]:
        methods = {}
        for name, step in self.steps.items():
            try:
                methods[name] = settings.method(step.verb, step.spec, fetcher)
            except gw.GlassworkError as error:
                if len(self.steps) == 1:
                    raise
                raise gw.SettingsError(f"Step {name!r}: {error}") from error
        return methods

    def load(self) -> Loaded:
        """Check everything, and then load it."""
        # A corpus or a set of examples may have labels that the explained rows lack.
        optional = ("y", "concepts") if self.check() and "fit" not in self.files else ()
        model = None
        if self.model is not None:
            model = _model(self.models, self.model, self.source, self.roles, trained=True)
        read: dict[str, gw.Data] = {}
        use = Use(model=model, optional=optional)
        for part in (part for part in ("fit", "validation", "explain") if part in self.files):
            classes = self._classes(part)
            whole = any(not getattr(cls, "rowwise", True) for cls in classes)
            use = attrs.evolve(
                use,
                needs=[role for cls in classes for role in cls.needs],
                whole=whole,
                in_batches=part == "explain" and not whole,
            )
            read[part] = data.read(path := self.models.path(self.files[part]), self.roles, use)
            frame = read[part].x if isinstance(read[part].x, pd.DataFrame) else None
            use = attrs.evolve(use, side="rows", like=frame if use.like is None else use.like)
            if model is not None and frame is not None and is_bare(model):
                _require_answers(model, frame, path)
        main = Use(model=model, like=use.like)
        fetcher = Fetcher(self.models, self.roles, main, self.typed)
        if "fit" in read:
            read.setdefault("explain", read["fit"])
        return Loaded(model, read, self._methods(fetcher))

    def _classes(self, part: str) -> Sequence[type[gw.Method]]:
        """List the methods that get a part of the data."""
        verbs = {"explain"} if part == "explain" else {"fit", "edit"}
        verbs |= {"explain"} if part == "fit" and "explain" not in self.files else set()
        steps = (step for step in self.steps.values() if step.verb in verbs)
        return [settings.find(step.verb, settings.name_of(step.spec)).cls for step in steps]


def _require_answers(model: gw.Model, frame: pd.DataFrame, path: Path) -> None:
    """Refuse gaps that a plain network would turn into NaN."""
    gaps = frame.isna()
    if not gaps.any(axis=None):
        return
    try:
        answered = model.predict(frame[gaps.any(axis=1)][:16]).isfinite().all()
    except gw.GlassworkError:  # It does not take single rows. The method will know what to do.
        return
    if not answered:
        counts = gw.listing(f"{name!r} ({count})" for name, count in gaps.sum().items() if count)
        raise gw.DataError(
            f"{path} has gaps in {counts}, and the model cannot take them. Fill them as for its "
            "training, or remove those rows."
        )
