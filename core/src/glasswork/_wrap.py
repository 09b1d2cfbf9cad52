"""Turning what users have into a Model."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

import attrs
import torch
from torch import nn

from glasswork._columns import Columns, is_frame
from glasswork._data import Data
from glasswork._errors import ModelError, SettingsError
from glasswork._forward import Function, Preprocessor
from glasswork._isolate import bare
from glasswork._model import Model
from glasswork._outputs import Output
from glasswork._registry import registry

Select = str | int | Callable[[Any], Any]


def wrap(
    module: Any,
    *,
    preprocess: Any = None,
    outputs: Select | Sequence[str] | Mapping[str, Select | Output] | None = None,
    kind: str | None = None,
    multilabel: bool | None = None,
    classes: Any = None,
    reference: Any = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
) -> Model:
    """Make a Model from a module, a callable or a Model. What is not given, adapters fill in.

    Args:
        module: The model, as it is.
        preprocess: A tokenizer, image processor or transform, which reads texts or images. Or a
            scaler, function or module for numbers, which becomes part of the model, so that
            explanations are in the original units.
        outputs: Where the output is in what the module returns: a key, position or function. Or
            names for the items of a tuple, or a mapping from names. The first is the default.
        kind: `"logits"`, `"probabilities"`, `"log_probabilities"`, `"values"` (regression) or
            `"embedding"`. By default it is read from a final sigmoid, softmax or log-softmax, and
            is otherwise logits.
        multilabel: Whether each class has a probability of its own.
        classes: The class names, in order.
        reference: Training rows. A data frame fixes the columns and their levels. The typical row
            (medians and commonest levels) becomes the default baseline.
        batch_size: The most rows in one pass.
        device: Work on a copy on this device.
    """
    model = module if isinstance(module, Model) else _adapt(module)
    if outputs is not None:
        model = model.replace(outputs=_outputs(outputs, model))
    said = {"kind": kind, "multilabel": multilabel, "classes": classes}
    if said := {key: value for key, value in said.items() if value is not None}:
        name, first = next(iter(model.outputs.items()))
        model = model.replace(outputs={**model.outputs, name: attrs.evolve(first, **said)})
    if reference is not None:
        model = _with_reference(model, Data.of(reference).x)
    if preprocess is not None:
        model = _with_preprocess(model, preprocess)
    if batch_size is not None:
        if not isinstance(batch_size, int) or batch_size < 1:
            raise SettingsError(f"batch_size must be a whole number above 0, not {batch_size!r}.")
        model = model.replace(batch_size=batch_size)
    return model if device is None else model.to(device)


def _adapt(obj: Any) -> Model:
    obj = bare(obj) if isinstance(obj, nn.Module) else obj
    adapted: Model | None = registry().manager.hook.glasswork_adapt(obj=obj)
    if adapted is not None:
        return adapted
    if isinstance(obj, nn.Module):
        return Model(obj)
    if not callable(obj) or isinstance(obj, type):
        what = repr(obj) if isinstance(obj, str | int | type | None) else f"a {type(obj).__name__}"
        raise ModelError(f"Cannot wrap {what:.80}. {_advice(obj)}{registry().trouble()}")
    return Model(Function(obj))


def _advice(obj: Any) -> str:
    """Say how to make a model of what is none."""
    if isinstance(obj, Mapping | str | PathLike):
        return "Give an nn.Module or a function. Load saved weights into their module first."
    if not hasattr(obj, "predict") or isinstance(obj, type):
        return "Give an nn.Module or a function."
    last, steps = "model", ""
    if hasattr(obj, "steps"):
        last, steps = "model[-1]", ", preprocess=model[:-1]" * (len(obj.steps) > 1)
    read = f'predict_proba{steps}, kind="probabilities", classes=model.classes_'
    read = read if hasattr(obj, "predict_proba") else f'predict{steps}, kind="values"'
    return (
        f"Wrap its method: gw.wrap({last}.{read}, reference=training_rows). Methods that need "
        "no gradients or layers then work, such as kernel_shap and counterfactual."
    )


def _outputs(outputs: Any, model: Model) -> dict[str, Output]:
    if isinstance(outputs, str) and outputs in model.outputs:
        return {outputs: model.outputs[outputs]}
    if isinstance(outputs, list | tuple):
        outputs = {name: Output((name, position)) for position, name in enumerate(outputs)}
    elif not isinstance(outputs, Mapping):
        outputs = {outputs if isinstance(outputs, str) else "output": outputs}
    if not outputs:
        raise SettingsError("outputs= is empty.")
    return {name: o if isinstance(o, Output) else Output(o) for name, o in outputs.items()}


def _with_reference(model: Model, reference: Any) -> Model:
    columns = Columns.of(reference) if is_frame(reference) else model.columns
    model = model.replace(columns=columns)
    rows = model.prepare(reference)
    if not isinstance(rows, torch.Tensor) or not rows.is_floating_point():
        raise SettingsError("reference= takes a data frame or an array of real numbers.")
    typical = (columns or Columns(())).typical(rows.detach()).cpu()
    return model.replace(hints=attrs.evolve(model.hints, baseline=typical))


def _with_preprocess(model: Model, preprocess: Any) -> Model:
    hook = registry().manager.hook.glasswork_preprocess
    adapted: Model | None = hook(model=model, preprocess=preprocess)
    if adapted is not None:
        return adapted
    if not callable(preprocess):
        raise SettingsError(
            f"preprocess= must be callable or known to an adapter, but is {type(preprocess)}."
            + " It predicts, so give only its steps before that." * hasattr(preprocess, "predict")
            + registry().trouble()
        )
    return model.replace(reader=None, transform=Preprocessor(preprocess))
