"""Where in the input a concept comes from, through the attribution methods that are installed."""

import base64
import io
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit
from glasswork_workbench.page import inputs
from glasswork_workbench.page.cases import Subject
from glasswork_workbench.page.inputs import Input

_NAMES = {
    "grad_cam": "Grad-CAM",
    "input_x_gradient": "HiResCAM",
    "integrated_gradients": "Integrated gradients",
    "kernel_shap": "Kernel SHAP",
    "ablation": "Ablation",
}
_MOST_CELLS, _MOST_SIDE, _MOST_STEPS, _HEAT_CELLS = 6, 448, 48, 16
_CLEAR_EFFECT = 0.5
_RAISES, _LOWERS = (245, 133, 24), (47, 168, 232)


def locate(subject: Subject, entries: Any, column: Any) -> list[dict[str, Any]]:
    """Attribute one column of the output `concepts` to each modality of a case."""
    if type(column) is not int or not 0 <= column < subject.concepts.width:
        raise gw.DataError("The model has no such concept. Reload the page.")
    if not _installed():
        raise gw.PluginError("Install the attribution plugin to see where a concept comes from.")
    views = inputs.read_case(subject.inputs, entries)
    x = inputs.prepared(subject.concept_output, subject.inputs, views)
    present = (one for one, own in zip(subject.inputs, views, strict=True) if own)
    return [{"name": one.name, **_part(subject, one, x, column)} for one in present]


def _installed() -> set[str]:
    return {method.name for method in gw.methods()} & _NAMES.keys()


def _part(subject: Subject, one: Input, x: Any, column: int) -> dict[str, Any]:
    """Show the first method that works on a modality and finds something."""
    key, tensor = _main_tensor(one, x)
    view = subject.concept_view(x)
    target = view.classes[column] if view.classes else column  # Concepts may be named 1, 2, 3.
    problem = "The model's estimate does not depend on this input here."
    for method, settings in _methods(subject, one, tensor):
        if method not in _installed():
            continue
        if key and method != "grad_cam":
            settings["inputs"] = key
        try:
            found: Any = gw.explain(method, view, x, target=target, **settings)
        except gw.GlassworkError as error:
            problem = str(error)
            continue
        if (scores := gw.tree.leaves(found.values)[0]).any():
            values = (tensor[0] if one.several else tensor).detach().cpu()
            scores = scores.reshape(len(values), *scores.shape[1 - values.ndim :])
            draw = {"table": _cells, "text": _tokens}.get(one.kind, _pictures)
            strength = 1.0
            if len(subject.inputs) > 1 and "layer" not in settings:
                # These scores have the concept's units. A modality of little effect stays pale.
                scale = subject.concepts.labels[subject.concepts.owners[column]].scale
                strength = min(float(scores.abs().sum()) / (_CLEAR_EFFECT * scale), 1)
            zeros = settings.get("baseline") is None and one.front.hints.baseline is None
            against = ", against zeros" if zeros and one.kind in ("table", "array") else ""
            return {
                "method": _NAMES[method] + against,
                "views": list(draw(one, values, scores, strength)),
            }
    return {"problem": problem}


def _main_tensor(one: Input, x: Any) -> tuple[str, Tensor]:
    """Find a modality's pixels, cells or token ids among the prepared inputs, with their key."""
    path = [*[one.name] * (one.name is not None), *["views"] * one.several]
    for key in path:
        x = x[key]
    if isinstance(x, Mapping):
        path.append(next((k for k in ("input_ids", "pixel_values") if k in x), next(iter(x))))
        x = x[path[-1]]
    return ".".join(map(str, path)), x


def _methods(subject: Subject, one: Input, tensor: Tensor) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the methods that suit a modality, best first, with their settings."""
    alone, hints = one.name is None and not one.several, one.front.hints
    baseline = None if alone else hints.baseline
    if one.kind == "table":
        if any(isinstance(layer, kit.TableEncoder) for layer in one.front.module.modules()):
            baseline = torch.full_like(tensor, torch.nan)  # It fills gaps with the training means.
        if alone:
            yield "kernel_shap", {"baseline": baseline}
        yield "ablation", {"baseline": baseline}
        return
    if one.kind == "image":
        # Grad-CAM is faithful where a feature map is averaged, as by a probe or a known backbone.
        if alone and (probed := getattr(subject.model, "layer", None)) is not None:
            yield "grad_cam", {"signed": True, "layer": probed}
        if alone and hints.feature_map:
            yield "grad_cam", {"signed": True}
        elif hints.feature_map and hints.layout == "channels_first":  # The same map, for views.
            yield "input_x_gradient", {"layer": hints.feature_map}
        # Against black, a dark finding would score nothing.
        baseline = tensor.flatten(-2).median(-1).values[..., None, None].expand_as(tensor)
    if one.kind != "text" or alone:
        yield "integrated_gradients", {"baseline": baseline, "most_steps": _MOST_STEPS}
    if one.kind == "text":
        yield "ablation", {"baseline": baseline}


def _scaled(scores: Tensor, largest: float) -> Tensor:
    return scores / scores.abs().max().clamp(min=1e-30) * largest


def _cells(one: Input, values: Tensor, scores: Tensor, strength: float) -> Iterator[dict[str, Any]]:
    """List the cells that matter most in each view."""
    for row, weights in zip(values.tolist(), _scaled(scores, strength), strict=True):
        cells = []
        for i in weights.abs().argsort(descending=True, stable=True)[:_MOST_CELLS].tolist():
            levels = one.columns.levels.get(name := one.columns.names[i])
            value = (
                "empty" if math.isnan(row[i]) else levels[int(row[i])] if levels else f"{row[i]:g}"
            )
            cells.append({"name": name, "value": str(value), "weight": float(weights[i])})
        yield {"kind": "cells", "cells": cells}


def _tokens(one: Input, ids: Tensor, scores: Tensor, strength: float) -> Iterator[dict[str, Any]]:
    """Spell each view's tokens, without those that only frame or pad it."""
    spell = getattr(one.front.reader, "tokens", lambda row: [f"#{token}" for token in row])
    for row, weights in zip(ids.tolist(), _scaled(scores, strength).tolist(), strict=True):
        words, totals = list[str](), list[float]()
        for token, word, weight in zip(row, spell(row), weights, strict=True):
            if word.startswith("##") and words:  # The rest of a word.
                words[-1] += word[2:]
                totals[-1] += weight
            elif token not in one.front.hints.special_tokens:
                words.append(word)
                totals.append(weight)
        yield {"kind": "tokens", "tokens": words, "weights": totals}


def _pictures(
    one: Input, values: Tensor, scores: Tensor, strength: float
) -> Iterator[dict[str, Any]]:
    """Draw each view as the model sees it, and a heat map on one scale for all views."""
    values, scores = (_planes(one, tensor, values) for tensor in (values, scores))
    heat, hints = scores.sum(1, keepdim=True), one.front.hints
    if one.picture is not None:
        values = values / one.picture.white
    elif hints.mean and hints.std and len(hints.mean) == values.shape[1]:
        mean, std = (values.new_tensor(v).view(-1, 1, 1) for v in (hints.mean, hints.std))
        values = values * std + mean
    else:
        values = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-30)
    if values.shape[1] != 3:
        values = values.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    height, width = values.shape[2:]
    size = [_MOST_SIDE // 2, _MOST_SIDE]
    if one.kind == "image":
        size = [max(side * _MOST_SIDE // max(height, width), 1) for side in (height, width)]
        coarse = [min(side, _HEAT_CELLS) for side in heat.shape[2:]]  # Gradients are speckled.
        heat = F.interpolate(heat, coarse, mode="bilinear", antialias=True)
    mode = "bicubic" if one.kind == "image" else "area"
    values, heat = (F.interpolate(tensor, size, mode=mode) for tensor in (values, heat))
    for picture, own in zip(values, _scaled(heat, strength), strict=True):
        raises, lowers = (own.new_tensor(c).view(3, 1, 1) / 255 for c in (_RAISES, _LOWERS))
        overlay = torch.cat([torch.where(own > 0, raises, lowers), 0.85 * own.abs()])
        row, column = divmod(int(own.abs().argmax()), size[1])
        down = ("top", "middle", "bottom")[3 * row // size[0]]
        across = ("left", "centre", "right")[3 * column // size[1]]
        peak = f"at the {down} {across}"
        yield {"kind": "picture", "input": _png(picture), "overlay": _png(overlay), "peak": peak}


def _planes(one: Input, tensor: Tensor, like: Tensor) -> Tensor:
    """Give (views, channels, height, width), whatever the axes of one view."""
    if kit.axes_of(like)[-1:] == ("channel",):
        tensor = tensor.movedim(-1, 1)
    if tensor.ndim == 3 and one.kind == "array" and tensor.shape[1] > tensor.shape[2]:
        tensor = tensor.mT  # Time runs across.
    return tensor.float().reshape(len(tensor), -1, *(1, 1, *tensor.shape[1:])[-2:])


def _png(channels: Tensor) -> str:
    file, array = io.BytesIO(), channels.clamp(0, 1).mul(255).round().byte().permute(1, 2, 0)
    Image.fromarray(array.numpy()).save(file, "png", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
