"""Glasswork explains, steers and repairs PyTorch models."""

from glasswork import tree
from glasswork._columns import Columns
from glasswork._data import Data
from glasswork._difference import difference
from glasswork._errors import (
    DataError,
    FileError,
    GlassworkError,
    LayerError,
    ModelError,
    PluginError,
    SettingsError,
    TrainingError,
    listing,
    unknown,
)
from glasswork._executors import Executor, InProcess
from glasswork._files import load, replacing, save
from glasswork._hints import Hints, Layout
from glasswork._hooks import API_VERSION, hookimpl
from glasswork._layers import LayerCall
from glasswork._methods import Editor, Explainer, Family, Method, setting
from glasswork._model import Body, Intervenable, Model
from glasswork._outputs import Output
from glasswork._pipeline import Pipeline, PipelineError, Results
from glasswork._progress import progress
from glasswork._provenance import Provenance
from glasswork._registry import MethodInfo, Methods, explainer, methods, register, unregister
from glasswork._results import Explanation
from glasswork._saveable import saveable
from glasswork._shards import Shards, explain_into
from glasswork._split import State
from glasswork._summary import Summary
from glasswork._target import Target
from glasswork._verbs import VERSION as __version__  # noqa: N811
from glasswork._verbs import edit, explain, fit
from glasswork._wrap import wrap

__all__ = [
    "API_VERSION",
    "Body",
    "Columns",
    "Data",
    "DataError",
    "Editor",
    "Executor",
    "Explainer",
    "Explanation",
    "Family",
    "FileError",
    "GlassworkError",
    "Hints",
    "InProcess",
    "Intervenable",
    "LayerCall",
    "LayerError",
    "Layout",
    "Method",
    "MethodInfo",
    "Methods",
    "Model",
    "ModelError",
    "Output",
    "Pipeline",
    "PipelineError",
    "PluginError",
    "Provenance",
    "Results",
    "SettingsError",
    "Shards",
    "State",
    "Summary",
    "Target",
    "TrainingError",
    "__version__",
    "difference",
    "edit",
    "explain",
    "explain_into",
    "explainer",
    "fit",
    "hookimpl",
    "listing",
    "load",
    "methods",
    "progress",
    "register",
    "replacing",
    "save",
    "saveable",
    "setting",
    "tree",
    "unknown",
    "unregister",
    "wrap",
]
