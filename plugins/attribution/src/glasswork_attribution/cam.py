"""Grad-CAM, for feature maps in any layout."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork_attribution.gradients import Saliency, through_captum
from glasswork_attribution.problem import Problem, Targeted

_MOST_PREFIX_TOKENS = 8
_CHANNELS_FIRST = (nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase, nn.GroupNorm)
_CHANNELS_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.MultiheadAttention)


@attrs.frozen(kw_only=True, eq=False)
class GradCAM(Targeted):
    """A layer's feature maps, weighted by their mean gradients and enlarged to the input.

    Selvaraju, Cogswell, Das, Vedantam, Parikh and Batra (2017).
    """

    name = "grad_cam"

    layer: str | None = gw.setting(None, "By default the last whose positions reach the output.")
    layout: gw.Layout | None = gw.setting(None, "The layer's layout. By default it is worked out.")
    signed: bool = gw.setting(False, "Keep what speaks against the target too.")

    def explain(self, model: gw.Model, data: gw.Data) -> kit.Attribution:
        """Explain one batch."""
        source = kit.Inputs.choose(model, data.x, None)
        image = max(source.tensors, key=lambda tensor: tensor.ndim)
        if image.ndim < 3 or source.discrete:
            raise gw.DataError(f"grad_cam needs images or signals, but x is {tuple(image.shape)}.")
        hints, size = model.hints, _positions(image, model)[1]
        layer = self.layer or hints.feature_map
        layout = self.layout or (hints.layout if layer == hints.feature_map else None)
        if layer and layout:
            # An adapter goes by layers' names, which in some networks mean something else.
            with contextlib.suppress(*() if self.layer else [gw.ModelError]):
                return self._weigh(model, data, image, layer, layout)
        key = ("feature map", self.layer, self.layout, size)
        found = model.remember(key, lambda: self._choose(source, size))
        return self._weigh(model, data, image, *found)

    def _weigh(
        self, model: gw.Model, data: gw.Data, image: Tensor, layer: str, layout: gw.Layout
    ) -> kit.Attribution:
        last, size = _positions(image, model)
        inner = Saliency(layer=layer, target=self.target, targets=self.targets)
        problem = Problem.of(inner, model, data)
        (gradient,) = problem.unflatten(through_captum(problem, "Saliency", abs=False))
        gradient = _maps(gradient.flatten(0, 1), layout, size).unflatten(0, gradient.shape[:2])
        maps = kit.wide(_maps(problem.space.tensors[0], layout, size))
        cam = torch.einsum("nkc,nc...->nk...", gradient.flatten(3).mean(-1), maps)
        mode = ("linear", "bilinear", "trilinear")[len(size) - 1]
        cam = nn.functional.interpolate(cam if self.signed else cam.relu(), size, mode=mode)
        values = cam.unsqueeze(-1 if last else 2).expand(-1, -1, *image.shape[1:])
        values = values / image.shape[-1 if last else 1]
        values = values if problem.target.several else values[:, 0]
        grid = " x ".join(map(str, maps.shape[2:]))
        return kit.Attribution.of(
            model, data, problem.target, values, inputs=image, layer=layer, resolution=grid
        )

    def _choose(self, source: kit.Inputs, size: Sequence[int]) -> tuple[str, gw.Layout]:
        model, layer, layout = source.model, self.layer, self.layout
        if layer:
            model.split(layer)[0](gw.tree.take(source.x, slice(1)))  # Checks the address.
        found = _candidates(model.trace(source.x)[:-1], size)
        if layer:
            found = {address: entry for address, entry in found.items() if address == layer}
        elif found:
            heard = _heard(source, {a: kind for a, (kind, _) in found.items()}, size) or [*found]
            if found[heard[-1]][0] == "tokens":
                norms = [a for a in heard if issubclass(found[a][1], nn.LayerNorm)]
                heard = [a for a in norms if found[a][0] == "tokens"] or heard
            found = {address: found[address] for address in heard}
        if not found:
            raise gw.LayerError(
                f"{f'Layer {layer!r} has no' if layer else 'No layer has a'} feature map that fits "
                f"an input of size {tuple(size)}. Give layer= and layout=."
            )
        return (address := next(reversed(found))), layout or found[address][0]


def _positions(image: Tensor, model: gw.Model) -> tuple[bool, torch.Size]:
    """Tell whether an input has its channels last, and give its size without them."""
    last = kit.axes_of(image, model)[-1] in ("channel", "feature")
    return last, image.shape[1:-1] if last else image.shape[2:]


def _grid(tokens: int, size: Sequence[int]) -> tuple[int, ...] | None:
    """Find the grid, of the input's proportions, that follows a few class or register tokens."""
    for cells in range(tokens, max(tokens - _MOST_PREFIX_TOKENS, 2) - 1, -1):
        patch = (math.prod(size) / cells) ** (1 / len(size))
        grid = tuple(round(side / patch) for side in size)
        if math.prod(grid) == cells and _fits(grid, size):
            return grid
    return None


def _fits(grid: Sequence[int], size: Sequence[int]) -> bool:
    """Tell whether a grid is the input scaled down evenly, give or take what padding does."""
    if len(grid) != len(size) or math.prod(grid) < 2 or any(map(int.__gt__, grid, size)):
        return False
    scale = grid[-1] / size[-1]
    return all(
        abs(g - s * scale) < (1 if s == size[-1] else 3)
        for g, s in zip(grid[-2:], size[-2:], strict=True)
    )


def _candidates(
    calls: list[gw.LayerCall], size: Sequence[int]
) -> dict[str, tuple[gw.Layout, type]]:
    """List the calls whose activation is a map over the input, with their layouts and classes."""
    found: dict[str, tuple[gw.Layout, type]] = {}
    known: dict[tuple[int, ...], gw.Layout] = {}
    for call in calls:
        shape, options = call.shape[1:], list[gw.Layout]()
        if _fits(shape[1:], size):
            options.append("channels_first")
        if _fits(shape[:-1], size) and shape[-1] > 1:
            options.append("channels_last")
        elif len(shape) == 2 < len(size) + 1 and _grid(shape[0], size):
            options.append("tokens")
        if issubclass(call.type, _CHANNELS_FIRST):
            known[shape] = "channels_first"
        elif call.type in _CHANNELS_LAST or (options == ["tokens"] and call.sources is None):
            known[shape] = "tokens" if "tokens" in options else "channels_last"
        elif options == ["tokens"] and issubclass(call.type, _CHANNELS_LAST):
            known[shape] = "tokens"
        sure = len(options) == 1 < len(size) and options != ["tokens"]
        if (
            call.shape[0] == 1
            and options
            and (sure or known.get(shape, "channels_first") in options)
        ):
            found[call.address] = (options[0] if sure else known.get(shape, options[0]), call.type)
    return found


def _heard(source: kit.Inputs, layouts: dict[str, gw.Layout], size: Sequence[int]) -> list[str]:
    """Keep the layers whose positions have a gradient. After the last attention, none may."""
    row = [tensor[:1].detach().clone().requires_grad_() for tensor in source.tensors]
    outputs, kept = source.model.tap(source.swapped(row, slice(1)), [*layouts], lambda _, z: z)
    output = next(iter(outputs.values())).flatten()
    live = {address: z for address, z in kept.items() if z.requires_grad}
    if not (live and output.requires_grad):  # The backbone may run without gradients.
        return []
    weights = torch.linspace(1, 2, len(output), device=output.device)  # Probabilities sum to 1.
    found = torch.autograd.grad((output * weights).sum(), [*live.values()], materialize_grads=True)
    return [a for a, g in zip(live, found, strict=True) if _maps(g, layouts[a], size).any()]


def _maps(activation: Tensor, layout: gw.Layout, size: Sequence[int]) -> Any:
    """Give (N, channels, *grid)."""
    if layout == "tokens" and activation.ndim == 3 and (grid := _grid(activation.shape[1], size)):
        activation = activation[:, -math.prod(grid) :].unflatten(1, grid)
    if activation.ndim != len(size) + 2:
        raise gw.LayerError(
            f"An activation of shape {tuple(activation.shape[1:])} is no {layout} map over an "
            f"input of size {tuple(size)}. Choose another layer= or layout=."
        )
    return activation if layout == "channels_first" else activation.movedim(-1, 1)
