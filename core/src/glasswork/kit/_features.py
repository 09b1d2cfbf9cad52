"""A wrapped backbone, cut at a layer, as a module that gives one feature vector a row."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork._layers import intercept, locate, until_stopped

_WIDTHS = {  # The attribute that holds a layer's width, and the axis on which that width lies.
    **dict.fromkeys(("out_channels", "num_features", "num_channels"), 1),
    **dict.fromkeys(("out_features", "normalized_shape", "embedding_dim", "hidden_size"), -1),
}


def token_mask(x: Any, value: Tensor) -> Tensor | None:
    """Find among a model's inputs the (N, tokens) mask that is true for the real tokens."""
    if value.ndim != 3 or not isinstance(x, Mapping):
        return None
    for name, mask in x.items():
        if isinstance(mask, Tensor) and mask.shape == value.shape[:2]:
            if name in ("attention_mask", "mask"):
                return mask != 0
            if str(name).endswith("padding_mask"):
                return mask == 0
    return None


def pool(value: Tensor, channels: int = -1, mask: Tensor | None = None) -> Tensor:
    """Average an activation over positions, to (N, channels). `mask` marks the real tokens."""
    if value.ndim <= 2:
        return value.reshape(len(value), -1)
    positions = value.movedim(channels, -1).flatten(1, -2)
    if mask is None:
        return positions.mean(1)
    return positions.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, True).clamp(min=1)


def channel_axis(value: Tensor, earlier: list[nn.Module]) -> int:
    """Tell whether an activation's channels lie on axis 1 or -1, from the layers that made it."""
    for layer in reversed(earlier if value.ndim > 2 else []):
        for name, axis in _WIDTHS.items():
            width = getattr(layer, name, None)
            width = width[-1] if isinstance(width, tuple) and width else width
            if name == "hidden_size" and width and getattr(layer, "bidirectional", False):
                width *= 2
            for candidate in (axis, -axis):
                if width == value.shape[candidate]:
                    return candidate
    return 1 if value.ndim > 3 else -1


@gw.saveable("glasswork.reader")
@attrs.frozen(eq=False)
class Reader:
    """Reads texts or images as another model does."""

    model: gw.Model

    def __call__(self, items: list[Any]) -> Any:
        """Give the items as tensors."""
        return self.model.prepare(items)


@gw.saveable("glasswork.features")
class Features(nn.Module):
    """Maps a backbone's prepared inputs to (N, width). The layers after the cut do not run.

    Attributes:
        backbone: A float32 copy of the user's module.
        wrapping: All of the wrapped model but its module.
        layer: Where it is cut, or None for its default output.
        before: Whether the features are that layer's input.
        channels: The axis, 1 or -1, that is kept while positions are averaged.
        width: The number of features.
    """

    def __init__(self, model: gw.Model, layer: str | None) -> None:
        super().__init__()
        self.backbone = model.module
        first = dict(list(model.outputs.items())[:1])
        self.wrapping = model.recast(
            gw.Model, module=nn.Identity(), outputs=first, report=None, provenance=None
        )
        self.layer, self.before, self.channels, self.width = layer, False, -1, 0

    @classmethod
    def of(
        cls,
        backbone: Any,
        x: Any,
        *,
        layer: str | None = None,
        tune: bool = False,
        device: torch.device | None = None,
    ) -> Self:
        """Copy a backbone, and find its features' shape on the first row of `x`.

        Without `layer`, the features are the input of a classifier's last linear layer, or else the
        model's output. The copy is frozen unless `tune` is set.
        """
        model = gw.wrap(backbone).copy(device)
        model.module.float().requires_grad_(False)
        self, row = cls(model, layer), model.prepare(next(gw.Data.of(x).batches(1)).x)
        ran: list[tuple[str, Any]] = []

        def note(name: str, proceed: Callable[[], Any], arguments: Any) -> Any:
            ran.append((name, arguments))
            return proceed()

        layers = {
            name: part
            for name, part in model.module.named_modules()
            if name and next(part.parameters(recurse=False), None) is not None
        }
        with torch.no_grad(), intercept(layers, note):
            value = self.activation(row)
        if layer is None and model.kind != "embedding" and len(ran) > 1 and value.ndim <= 2:
            name, inputs = ran[-1][0], gw.tree.leaves(ran[-1][1])
            if isinstance(layers[name], nn.Linear) and inputs[0].ndim == 2:
                calls = sum(other == name for other, _ in ran)
                self.layer = name if calls == 1 else f"{name}#{calls - 1}"
                self.before, value = True, inputs[0]
        if value.shape[:1] != (1,):
            raise gw.LayerError(
                f"Layer {layer!r} gives shape {tuple(value.shape)} for one row. Choose a layer "
                "that has the rows on its first axis."
            )
        if layer is not None and "#" not in layer:
            own = locate(model.module, layer)[0]
            if sum(call.address.partition("#")[0] == own for call in model.trace(row)) > 1:
                raise gw.LayerError(f"Layer {layer!r} runs several times. Say which: '{layer}#0'.")
        self.channels = channel_axis(value, [layers[name] for name, _ in ran])
        self.width = pool(value, self.channels).shape[1]
        if tune:
            self.tune()
        return self.eval()

    def tune(self) -> None:
        """Unfreeze the weights, except in BatchNorm layers that were trained before."""
        self.backbone.requires_grad_(True)
        for part in self.backbone.modules():
            if isinstance(mean := getattr(part, "running_mean", None), Tensor) and mean.any():
                part.requires_grad_(False)

    def activation(self, x: Any) -> Tensor:
        """Give the tensor at the cut, before pooling."""
        model, device = self.wrapping, gw.tree.leaves(x)[0].device
        if isinstance(inside := model.transform, nn.Module) and any(
            tensor.device != device for tensor in (*inside.parameters(), *inside.buffers())
        ):
            model = model.to(device)
        model = model.replace(module=self.backbone, role="view")
        if self.layer is None:
            return model.forward(x)
        name, wanted = locate(self.backbone, self.layer)
        calls = iter(range(wanted or 0, -1, -1))

        def run(stop: Callable[[Any], Any]) -> None:
            def handler(_: str, proceed: Callable[[], Any], arguments: Any) -> Any:
                return proceed() if next(calls) else stop(arguments if self.before else proceed())

            with intercept({name: self.backbone.get_submodule(name)}, handler):
                model.forward(x)
            raise gw.LayerError(f"Layer {self.layer!r} did not run on this input.")

        tensors = gw.tree.leaves(until_stopped(run))
        return next((t for t in tensors if t.is_floating_point()), tensors[0])

    def forward(self, x: Any) -> Tensor:
        """Map prepared inputs to (N, width)."""
        value = self.activation(x)
        return pool(value, self.channels, token_mask(x, value) if self.channels < 0 else None)

    def model(self, name: str | None = None) -> gw.Model:
        """Give the features as a Model that reads what the backbone read.

        Its `predict` extracts them in batches. To build on it, pass the `name` under which your
        module holds this one, and call `recast(YourModel, module=..., outputs=...)`.
        """
        inner = self.wrapping
        reads = inner.reader is not None or inner.transform is not None
        return gw.Model(
            self,
            outputs={"features": gw.Output(kind="embedding")},
            reader=Reader(inner) if reads else None,
            columns=inner.columns,
            hints=inner.hints.under(f"{name}.backbone" if name else "backbone"),
            batch_size=inner.batch_size,
        )
