"""From a batch and Dynamask's settings to a scene, and from the masks found to a result."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork_masks.mask import Mask
from glasswork_masks.perturbations import blur, moving_mean
from glasswork_masks.readout import Readout
from glasswork_masks.scene import Layout, Scene
from glasswork_masks.search import Found, Search

if TYPE_CHECKING:
    from glasswork_masks.dynamask import Dynamask

_ROUNDING = 1e-9


def explain(method: "Dynamask", model: gw.Model, data: gw.Data) -> Mask:
    """Explain one batch, in parts whose activations fit in memory."""
    x = gw.tree.apply(Tensor.detach, data.x)
    source = kit.Inputs.choose(model, x, method.inputs)
    axes = [tensor.ndim for tensor in source.tensors]
    source = kit.Inputs.choose(model, x, source.keys[axes.index(max(axes))])
    _refuse_one_series(method, source)
    output = model.predict(x)
    kit.require_finite(output, data, "The outputs for rows")
    real = _real_steps(source, output)
    readout = Readout.of(model, data, output, method.target, real)
    (baseline,) = source.baselines(method.baseline, data, False)
    baseline = baseline[:, 0].expand_as(source.tensors[0])
    areas = cast(tuple[float, ...] | None, method.area)
    tolerance = max(method.tolerance, _ROUNDING)

    def part(rows: slice) -> Mask:
        some = attrs.evolve(source, x=gw.tree.take(x, rows))
        own = None if real is None else real[rows]
        scene, axes = _scene(method, some, baseline[rows], readout.take(rows), own)
        kit.require_finite(scene.effect, data.take(rows), "Fully perturbed, the outputs for rows")
        search = Search(scene, method.steps, method.smoothness, tolerance)
        found = search.run(areas, method.minimal, method.seed)
        return _result(method, some, data.take(rows), scene, axes, found)

    return Mask.concat(list(model.in_batches(part, len(data), x)))


def _entry(model: gw.Model) -> tuple[nn.Module | None, int | None]:
    """Give the first layer with weights and, if it reads series, its number of features."""
    entry = next((m for m in model.module.modules() if list(m.parameters(False))), None)
    if isinstance(entry, nn.RNNBase):
        return entry, entry.input_size
    return entry, entry.in_channels if isinstance(entry, nn.Conv1d) else None


def _refuse_one_series(method: "Dynamask", source: kit.Inputs) -> None:
    (entry, width), shape = _entry(source.model), tuple(source.tensors[0].shape)
    if isinstance(entry, nn.RNNBase) and shape[1:] == (width,) and method.time_axis is None:
        raise gw.DataError(
            f"x has shape {shape}, which looks like one series. Give an array of (rows, time, "
            "features), such as x[None]."
        )


def _real_steps(source: kit.Inputs, output: Tensor) -> Tensor | None:
    """Mark the (N, time) steps that are no padding, if another input is a mask or the lengths.

    An integer input is a row's length if what follows that step does not change the output.
    """
    series = source.tensors[0]
    real = kit.token_mask(source.x, torch.atleast_3d(series))
    for leaf in gw.tree.leaves(source.x) if series.ndim == 3 else ():
        if leaf.ndim == 1 and not leaf.is_floating_point():
            after = torch.arange(series.shape[1], device=leaf.device) >= leaf[:, None]
            changed = source.model.predict(source.swapped([series + after[..., None]]))
            same = changed.isclose(output, 1e-6, 0).reshape(len(leaf), -1).all(1, keepdim=True)
            if (padding := after & same).any():
                real = ~padding
    return real


@torch.no_grad()
def _scene(
    method: "Dynamask", source: kit.Inputs, baseline: Tensor, readout: Readout, real: Tensor | None
) -> tuple[Scene, tuple[str, ...]]:
    """Cut the model where needed, and perturb. Also names the axes of what is masked."""
    model, space, layer = source.model, source, method.layer
    encoded = model.hints.owners is not None and isinstance(source.x, Tensor) and layer is None
    if layer is None and (source.discrete or encoded):
        layer = source.embedding()
    if layer is not None:
        body, head = model.split(layer)
        space = kit.Inputs.choose(head, body(source.x), None)
    value = space.tensors[0]
    axes = _axes(method, source, value, layer)
    layout = _layout(method, value, axes, model.hints.owners if encoded else None)
    x = layout.fold(value)
    if real is None or real.shape != x.shape[:2]:
        real = kit.token_mask(source.x, x)
    present = x.isfinite() if real is None else x.isfinite() & real[..., None]
    if "token" in axes:
        present &= ~source.padding()[..., None]
    x, present = x.masked_fill(~present, 0), present.to(x.dtype)
    kind = _perturbation(method, axes)
    if kind == "blur":
        removed = blur(x, present, torch.zeros_like(x), method.sigma)
    elif kind == "baseline":
        removed = layout.fold(body.predict(source.swapped([baseline])) if layer else baseline)
    else:
        reach = x.shape[1] if kind == "mean" else method.window
        removed = moving_mean(x, present, reach, 0 if kind == "past" else reach)
    removed = torch.where(present > 0, removed, 0)
    sigma = method.sigma if kind == "blur" else None
    return Scene(space, layout, readout, x, present, removed, sigma, method.deletion), axes


def _axes(
    method: "Dynamask", source: kit.Inputs, value: Tensor, layer: str | None
) -> tuple[str, ...]:
    """Name the axes of one row of what is masked."""
    model = source.model
    if method.time_axis is not None:
        if not method.time_axis < value.ndim <= 3:
            raise gw.SettingsError(
                f"time_axis={method.time_axis} does not fit shape {tuple(value.shape)}. A series "
                "is (rows, time, features), (rows, features, time) or (rows, time)."
            )
        axes = ("time", "feature") if method.time_axis == 1 else ("feature", "time")
        return axes[: value.ndim - 1]
    if value.ndim < 2:
        raise gw.DataError("There is one number a row, so nothing to mask. Is x one series?")
    if source.discrete and value.ndim == 3 and value.shape[:2] == source.tensors[0].shape:
        return ("token", "feature")
    if layer is None and value.ndim == 2 and _entry(model)[1] == 1:
        return ("time",)
    if layer is None or value.ndim == 2:
        return kit.axes_of(value, model)
    first = kit.sites(model, source.x, layer)[0].channels != -1
    return kit.layer_axes(value, channels_first=first)


def _perturbation(method: "Dynamask", axes: tuple[str, ...]) -> str:
    default = "blur" if "time" in axes and method.baseline is None else "baseline"
    kind = method.perturbation or default
    if method.baseline is not None and kind != "baseline":
        raise gw.SettingsError(f"baseline= has no use under perturbation={kind!r}.")
    if not {"time", "token"} & set(axes) and (
        kind != "baseline" or method.smoothness or method.per
    ):
        raise gw.SettingsError(
            f"What is masked has the axes {gw.listing(axes)} and no time, which smoothness=, "
            "per= and any perturbation but 'baseline' need. For (rows, time), say time_axis=1."
        )
    return kind


def _layout(
    method: "Dynamask", value: Tensor, axes: tuple[str, ...], owners: Sequence[int] | None
) -> Layout:
    channels = None if axes == ("time",) else 1 if axes[0] in ("feature", "channel") else -1
    width = 1 if channels is None else value.shape[channels]
    if owners is not None:
        spread = nn.functional.one_hot(torch.tensor(owners, device=value.device)).T
        return Layout(value.shape[1:], channels, (1, len(spread)), spread.to(kit.wide(value)))
    per = method.per or ("time" if {"token", "channel"} & set(axes) else "entry")
    cells = 1 if per == "feature" else value[0].numel() // width, 1 if per == "time" else width
    return Layout(value.shape[1:], channels, cells)


def _result(
    method: "Dynamask",
    source: kit.Inputs,
    data: gw.Data,
    scene: Scene,
    axes: tuple[str, ...],
    found: Found,
) -> Mask:
    layout, mask, shown = scene.layout, found.mask, source.tensors[0]
    if layout.owners is not None:
        values = mask
    elif "token" in axes and layout.cells[1] == 1:
        values, axes = mask, ("token",)
    elif "channel" in axes and method.layer is not None:
        plane = [size for size, name in zip(layout.shape, axes, strict=True) if name != "channel"]
        values, axes = mask.view(-1, *plane), tuple(name for name in axes if name != "channel")
    else:
        values = layout.unfold(layout.spread(mask) * scene.present)
    notes = {}
    if bool(scene.faint.any()):
        notes["caution"] = (
            "Where `effect` is near 0, perturbing everything hardly changes the output, so the "
            "mask says little. Try a wider blur, or perturbation='baseline'."
        )
    result = Mask.of(
        source.model,
        data,
        scene.readout.target,
        values,
        inputs=shown,
        axes=axes,
        area=mask.sum(1) / scene.free.sum(1).clamp(min=1),
        error=found.error,
        effect=scene.effect,
        **notes,
    )
    return attrs.evolve(result, areas=found.areas.cpu(), errors=found.errors.cpu())
