"""A place in a network that is read or edited, and the places worth trying."""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork.kit._features import channel_axis, pool, token_mask
from glasswork.kit._precision import wide

_MOST_CANDIDATES = 8
_CONTAINERS = (nn.Sequential, nn.ModuleList)


@gw.saveable("interventions.site")
@attrs.frozen
class Site:
    """A layer, with the layout of its activation.

    Attributes:
        layer: Its address.
        rows: The axis on which the layer itself has the rows.
        channels: The axis of the channels, from the end, once the rows come first.
    """

    layer: str
    rows: int = 0
    channels: int = -1

    def rows_first(self, value: Tensor, count: int) -> Tensor:
        """Give what the layer returned one entry for each row, as in a `gw.State`."""
        value = value.movedim(self.rows, 0)
        return value if len(value) == count else torch.unflatten(value, 0, (count, -1))

    def mask(self, x: Any, value: Tensor) -> Tensor | None:
        """Mark the real tokens, if the activation is a padded sequence."""
        return token_mask(x, value) if self.channels == -1 else None

    def pool(self, value: Tensor, mask: Tensor | None) -> Tensor:
        """Average over positions, to (N, C) in at least float32."""
        return pool(wide(value) if value.ndim > 2 else wide(value).clone(), self.channels, mask)

    def vectors(self, x: Any, value: Tensor, pool: bool = True) -> Tensor:
        """Make (N, C) of an activation with its rows first: the channels' means, or every unit."""
        mask = self.mask(x, value)
        if pool:
            return self.pool(value, mask)
        real = wide(value).clone(memory_format=torch.contiguous_format)
        return (real if mask is None else real.masked_fill(~mask[..., None], 0)).view(len(real), -1)

    def read(self, x: Any, value: Tensor) -> Tensor:
        """Pool what the layer returned for the inputs `x`."""
        return self.vectors(x, self.rows_first(value, gw.tree.count(x)))

    def shifted(self, value: Tensor, shift: Tensor, mask: Tensor | None) -> Tensor:
        """Add an (N, C) shift at every real position: the least change with that average."""
        shape = [len(value), *[1] * (value.ndim - 1)]
        if value.ndim > 1:
            shape[self.channels] = shift.shape[1]
        shift = shift.reshape(shape)
        return (value + (shift if mask is None else shift * mask[..., None])).to(value.dtype)


def sites(model: gw.Model, x: Any, layer: str | None) -> list[Site]:
    """Describe `layer`, or else the candidates in the order in which they run."""
    row = gw.tree.take(x, [0])
    calls = model.trace(row)[:-1]
    if layer is not None:
        model.split(layer)[0](row)  # Names what is wrong with the layer.
        name, _, number = layer.partition("#")
        wanted = model.module.get_submodule(name)
        chosen = [c for c in calls if module_of(model, c) is wanted][int(number or 0) :][:1]
    else:
        chosen = _candidates(model, calls)
    pair = gw.tree.take(x, [0] if model.batch_size == 1 else [0, 0])
    with torch.no_grad():
        shapes = model.tap(pair, [call.address for call in chosen], lambda _, v: v.shape)[1]
    found = []
    for call in chosen:
        sizes = zip(call.shape, shapes[call.address], strict=False)
        axes = [axis for axis, (one, two) in enumerate(sizes) if two == gw.tree.count(pair) * one]
        if axes:
            value = torch.empty(call.shape, device="meta").movedim(axes[0], 0)
            earlier = [module_of(model, other) for other in calls[: calls.index(call) + 1]]
            channels = channel_axis(value, earlier)
            found.append(Site(layer or call.address, axes[0], channels % value.ndim - value.ndim))
    if not found:
        raise gw.LayerError(
            "Found no hidden layer. The model must be an nn.Module with layers before its "
            "last; name one of model.layers() with layer=."
        )
    step = max((len(found) - 1) / (_MOST_CANDIDATES - 1), 1)
    return [found[round(i * step)] for i in range(min(len(found), _MOST_CANDIDATES))]


def module_of(model: gw.Model, call: gw.LayerCall) -> nn.Module:
    """Give the layer that a call ran."""
    return model.module.get_submodule(call.address.partition("#")[0])


def _candidates(model: gw.Model, calls: Sequence[gw.LayerCall]) -> list[gw.LayerCall]:
    """List the calls that feed a layer with weights, taking each repeated block as a whole."""
    blocks = tuple(
        f"{name}.{key}.".lstrip(".")
        for name, parent in model.module.named_modules()
        if isinstance(parent, _CONTAINERS)
        for key, child in parent.named_children()
        if not isinstance(child, _CONTAINERS)
        and (isinstance(parent, nn.ModuleList) or sum(type(c) is type(child) for c in parent) > 1)
    )
    outer = [call for call in calls if not call.address.startswith(blocks)]
    return [
        call
        for call, following in itertools.pairwise(outer)
        if not call.address.startswith(following.address.partition("#")[0] + ".")
        and any(weight.ndim > 1 for weight in module_of(model, following).parameters())
        and not issubclass(call.type, nn.Embedding)
    ] or outer[:-1]
