"""The hooks that plugins implement. They only announce; ordinary objects do the work."""

from collections.abc import Iterable
from typing import Any

import pluggy

from glasswork._methods import Editor, Explainer, Family
from glasswork._model import Model

API_VERSION = 1

hookspec = pluggy.HookspecMarker("glasswork")
hookimpl = pluggy.HookimplMarker("glasswork")


@hookspec(firstresult=True)
def glasswork_adapt(obj: Any) -> Model | None:
    """Return a Model for an object that this plugin knows, or else None."""


@hookspec(firstresult=True)
def glasswork_preprocess(model: Model, preprocess: Any) -> Model | None:
    """Return the model fed through a kind of preprocessor that this plugin knows, or else None."""


@hookspec
def glasswork_families() -> Iterable[type[Family]]:
    """List the families that `fit` can use."""
    return ()


@hookspec
def glasswork_explainers() -> Iterable[type[Explainer]]:
    """List the explainers that `explain` can use."""
    return ()


@hookspec
def glasswork_editors() -> Iterable[type[Editor]]:
    """List the editors that `edit` can use."""
    return ()
