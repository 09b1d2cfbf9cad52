"""Dynamask: the smallest part of a series that preserves a prediction."""

import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_masks.mask import Mask
from glasswork_masks.perturbations import blur, moving_mean
from glasswork_masks.readout import Readout, wide
from glasswork_masks.scene import Layout, Scene
from glasswork_masks.search import Found, Search, support

_TOLERANCE, _MOST_AREAS = 0.02, 1000


def _areas(given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    areas = np.ravel(given.cpu() if isinstance(given, Tensor) else given).tolist()
    if not 0 < len(areas) <= _MOST_AREAS:
        raise gw.SettingsError(f"Give 1 to {_MOST_AREAS} areas, not {len(areas)}.")
    for area in areas:
        if not isinstance(area, numbers.Real) or not 0 < float(area) <= 1:
            raise gw.SettingsError(f"An area is a share, above 0 and at most 1, not {area!r}.")
    return tuple(sorted(set(map(float, areas))))


@attrs.frozen(kw_only=True, eq=False)
class Dynamask(gw.Explainer):
    """Find the smallest part of a series that preserves the prediction when the rest is perturbed.

    After Crabbé and van der Schaar 2021. Texts, images, tables and layers can be masked too.
    """

    name: ClassVar[str] = "dynamask"

    area: float | Sequence[float] | None = gw.setting(
        None, "The share to keep, or several to choose from. By default searched.", converter=_areas
    )
    tolerance: float | None = gw.setting(
        None,
        "The error that is good enough, as a share of an empty mask's. By default 0.02, but a "
        "model that reads only a small part of its input gets all of that part.",
        at_least=0,
        below=1,
    )
    perturbation: Literal["blur", "mean", "window", "past", "baseline"] | None = gw.setting(
        None,
        "Blur in time, or fade to the mean of the series, of a centred window or of a past one, or "
        "to a baseline. By default blur for a series, and the baseline otherwise.",
    )
    sigma: float = gw.setting(2.0, "The widest blur's deviation, in steps.", above=0, at_most=100)
    window: int = gw.setting(2, "How many steps a window reaches to a side.", at_least=1)
    baseline: Any = gw.setting(
        None, "A number, a token id, one row, or one for each. By default the model's own, or zero."
    )
    per: Literal["entry", "time", "feature"] | None = gw.setting(
        None, "What a series' mask has a value for. By default each entry; of a text, each token."
    )
    smoothness: float = gw.setting(0.0, "The weight of a mask's jumps in time.", at_least=0)
    deletion: bool = gw.setting(False, "Mark what changes the prediction most when it is removed.")
    target: Any = gw.setting(
        None, "One class or output to preserve. By default the prediction at every step."
    )
    layer: str | None = gw.setting(None, "Mask this layer's activation, not the input.")
    inputs: str | int | None = gw.setting(
        None, "The key or position of the input to mask. By default the one with most axes."
    )
    time_axis: Literal[1, 2] | None = gw.setting(
        None, "The axis of time in what is masked. By default 1, or 2 for a 1-D convolution."
    )
    steps: int = gw.setting(5, "The gradient steps at each area.", at_least=0, at_most=100_000)
    seed: int = gw.setting(0, "Seeds the estimate of the entries' importance.", at_least=0)

    def explain(self, model: gw.Model, data: gw.Data) -> Mask:
        """Explain one batch, in parts whose activations fit in memory."""
        x = gw.tree.apply(Tensor.detach, data.x)
        source = kit.Inputs.choose(model, x, self.inputs)
        axes = [tensor.ndim for tensor in source.tensors]
        source = kit.Inputs.choose(model, x, source.keys[axes.index(max(axes))])
        output = model.predict(x)
        if len(
            wrong := data.get("ids")[~output.isfinite().view(len(data), -1).all(1).cpu().numpy()]
        ):
            raise gw.DataError(
                f"The model's output is not finite for rows {gw.listing(wrong)}. Look there for "
                "missing or infinite values."
            )
        readout = Readout.of(model, data, output, self.target)
        (baseline,) = source.baselines(self.baseline, data, False)
        baseline = baseline[:, 0].expand_as(source.tensors[0])

        def part(rows: slice) -> Mask:
            some = attrs.evolve(source, x=gw.tree.take(x, rows))
            scene, axes = self._scene(some, baseline[rows], readout.take(rows))
            return self._result(some, data.take(rows), scene, axes, self._find(scene))

        return Mask.concat(list(model.in_batches(part, len(data), x)))

    @torch.no_grad()
    def _scene(
        self, source: kit.Inputs, baseline: Tensor, readout: Readout
    ) -> tuple[Scene, tuple[str, ...]]:
        """Cut the model where needed, and perturb. Also names the axes of what is masked."""
        model, space, layer = source.model, source, self.layer
        encoded = model.hints.owners is not None and isinstance(source.x, Tensor) and layer is None
        if layer is None and (source.discrete or encoded):
            layer = source.embedding()
        if layer is not None:
            body, head = model.split(layer)
            space = kit.Inputs.choose(head, body(source.x), None)
        value = space.tensors[0]
        axes = self._axes(source, value, layer)
        layout = self._layout(value, axes, model.hints.owners if encoded else None)
        x = layout.fold(value)
        real = kit.token_mask(source.x, x)
        present = x.isfinite() if real is None else x.isfinite() & real[..., None]
        if "token" in axes:
            present &= ~source.padding()[..., None]
        x, present = x.masked_fill(~present, 0), present.to(x.dtype)
        kind = self._perturbation(axes)
        if kind == "blur":
            removed = blur(x, present, torch.zeros_like(x), self.sigma)
        elif kind == "baseline":
            removed = layout.fold(body.predict(source.swapped([baseline])) if layer else baseline)
        else:
            reach = x.shape[1] if kind == "mean" else self.window
            removed = moving_mean(x, present, reach, 0 if kind == "past" else reach)
        removed = torch.where(present > 0, removed, 0)
        sigma = self.sigma if kind == "blur" else None
        return Scene(space, layout, readout, x, present, removed, sigma, self.deletion), axes

    def _axes(self, source: kit.Inputs, value: Tensor, layer: str | None) -> tuple[str, ...]:
        model = source.model
        if self.time_axis is not None:
            if not self.time_axis < value.ndim <= 3:
                raise gw.SettingsError(
                    f"time_axis={self.time_axis} does not fit shape {tuple(value.shape)}. A series "
                    "is (rows, time, features), (rows, features, time) or (rows, time)."
                )
            return (
                ("feature", "time")
                if self.time_axis == 2
                else ("time", "feature")[: value.ndim - 1]
            )
        if value.ndim < 2:
            raise gw.DataError("There is one number a row, so nothing to mask. Is x one series?")
        if source.discrete and value.ndim == 3 and value.shape[:2] == source.tensors[0].shape:
            return ("token", "feature")
        if layer is None or value.ndim == 2:
            return kit.axes_of(value, model)
        calls = [call.address for call in model.trace(source.x)]
        calls = calls[: calls.index(layer) + 1] if layer in calls else calls
        earlier = [model.module.get_submodule(call.partition("#")[0]) for call in calls]
        first = kit.channel_axis(value, earlier) == 1
        positions = ("time",) if value.ndim == 3 else ("depth", "height", "width")[5 - value.ndim :]
        channel = "feature" if value.ndim == 3 else "channel"
        return (channel, *positions) if first else (*positions, channel)

    def _perturbation(self, axes: tuple[str, ...]) -> str:
        default = "blur" if "time" in axes and self.baseline is None else "baseline"
        kind = self.perturbation or default
        if self.baseline is not None and kind != "baseline":
            raise gw.SettingsError(f"baseline= has no use under perturbation={kind!r}.")
        if not {"time", "token"} & set(axes) and (
            kind != "baseline" or self.smoothness or self.per
        ):
            raise gw.SettingsError(
                f"What is masked has the axes {gw.listing(axes)} and no time, which smoothness=, "
                "per= and any perturbation but 'baseline' need. For (rows, time), say time_axis=1."
            )
        return kind

    def _layout(self, value: Tensor, axes: tuple[str, ...], owners: Sequence[int] | None) -> Layout:
        channels = None if axes == ("time",) else 1 if axes[0] in ("feature", "channel") else -1
        width = 1 if channels is None else value.shape[channels]
        if owners is not None:
            spread = torch.nn.functional.one_hot(torch.tensor(owners, device=value.device)).T
            return Layout(value.shape[1:], channels, (1, len(spread)), spread.to(wide(value)))
        per = self.per or ("time" if {"token", "channel"} & set(axes) else "entry")
        cells = 1 if per == "feature" else value[0].numel() // width, 1 if per == "time" else width
        return Layout(value.shape[1:], channels, cells)

    def _find(self, scene: Scene) -> Found:
        """Find the masks. A row whose output no mask can change gets an empty one."""
        sensitivity, importance = scene.probe(self.seed)
        areas, tolerance = (
            _areas(self.area),
            _TOLERANCE if self.tolerance is None else self.tolerance,
        )
        mask, error = torch.zeros_like(importance), torch.zeros_like(scene.effect)
        open_ = scene.effect > 0
        if areas is None and self.tolerance is None and not self.smoothness:
            read, apart = support(sensitivity, importance, scene.free)
            if len(rows := scene.rows[open_ & apart]):
                left = scene.error(read[rows], rows)[0]
                rows, left = rows[left <= tolerance], left[left <= tolerance]
                mask[rows], error[rows], open_[rows] = read[rows], left, False
        rows = scene.rows[open_]
        search = Search(scene, rows, importance[rows], self.steps, self.smoothness, tolerance)
        tried = importance.new_full((2, len(mask), len(areas or ()) or search.TRIALS), torch.nan)
        if len(rows):
            found = search.smallest() if areas is None else search.among(areas)
            mask[rows], error[rows] = found.mask, found.error
            ordered, order = found.areas.sort(1)
            tried[:, rows] = torch.stack([ordered, found.errors.gather(1, order)])
        return Found(mask + 0 * importance, error, *tried)  # A gradient that is not finite shows.

    def _result(
        self, source: kit.Inputs, data: gw.Data, scene: Scene, axes: tuple[str, ...], found: Found
    ) -> Mask:
        layout, mask, shown = scene.layout, found.mask, source.tensors[0]
        if layout.owners is not None:
            values = mask
        elif "token" in axes and layout.cells[1] == 1:
            values, axes = mask, ("token",)
        elif "channel" in axes:
            plane = [
                size for size, name in zip(layout.shape, axes, strict=True) if name != "channel"
            ]
            values, axes = mask.view(-1, *plane), tuple(name for name in axes if name != "channel")
        else:
            values = layout.unfold(layout.spread(mask) * scene.present)
        notes = {}
        if bool((scene.effect == 0).any()):
            notes["note"] = (
                "Where `effect` is 0, perturbing everything leaves the output as it is, so the "
                "mask is empty. Try a wider blur, or perturbation='baseline'."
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
