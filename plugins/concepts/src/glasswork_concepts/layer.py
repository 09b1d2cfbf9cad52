"""The layer in which concepts are sought, and passes that read it."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import glasswork as gw
from glasswork import kit


class Block(NamedTuple):
    """Some explained rows, on the CPU, with T targets each.

    Attributes:
        ids: (n,).
        features: (n, C).
        classes: (n, T) the number of each target.
        names: The names of those numbers.
        gradients: (n, T, C) of the targets in the features, if they were asked for.
    """

    ids: NDArray[Any]
    features: Tensor
    classes: Tensor
    names: dict[int, str]
    gradients: Tensor | None


@attrs.frozen(eq=False, slots=False)
class Layer:
    """A model, cut where it is read.

    Attributes:
        model: An isolated view.
        site: The layer and its layout.
        pool: Whether positions are averaged.
        notes: What the diagnostics should say about the choice, and about the rows read so far.
    """

    model: gw.Model
    site: kit.Site
    pool: bool
    notes: dict[str, str]

    @classmethod
    def of(cls, model: gw.Model, data: gw.Data, layer: str | None, pool: bool = True) -> "Layer":
        """Find the layer."""
        row, notes = model.prepare(next(data.batches(1)).x), {}
        if layer is None:
            if (layer := (ending := kit.Ending.of(model, row)).hidden) is None:
                raise gw.LayerError(
                    "Found no hidden layer. The model must be an nn.Module with layers before its "
                    f"last; name one with layer=. It has: {gw.listing(model.layers()) or 'none'}."
                )
            if ending.bypassed:
                notes["bypassed"] = "Other paths to the output go around this layer."
            if not ending.learned:
                notes["unlearned"] = (
                    "No weights come before this layer, so it shows the inputs and not what the "
                    "model made of them. For that, name a later one with layer=."
                )
        return cls(model, kit.sites(model, row, layer)[0], pool, {"layer": layer, **notes})

    @functools.cached_property
    def _halves(self) -> tuple[gw.Body, gw.Model]:
        return self.model.split(self.site.layer)

    def vectors(self, rows: gw.Data, value: Tensor, what: str = "activations") -> Tensor:
        """Make (n, C) on the CPU of an activation or gradient, which must be finite."""
        found = self.site.vectors(rows.x, value.detach(), self.pool).cpu()
        kit.require_finite(found, rows, f"In layer {self.site.layer!r}, the {what} of rows")
        return found

    def features(self, parts: Iterable[gw.Data], count: int) -> Iterator[Tensor]:
        """Yield (n, C) for each batch of `count` rows in all. The later layers do not run."""
        with gw.progress("examples", count) as advance:
            for batch in (batch for part in parts for batch in self.model.batches(part)):
                key = ("body", self.site.layer, gw.tree.shapes(batch.x))
                body = self.model.remember(key, functools.partial(self._faster, batch.x, count))
                yield self.vectors(batch, body.predict(batch.x))
                advance(len(batch))

    def _faster(self, x: Any, count: int) -> gw.Model:
        body = self._halves[0]
        if not isinstance(x, Tensor) or x.ndim != 4:
            return body
        body.predict(x[:1])  # Plans the cut, so that the twin is made from one plain pass.
        return kit.faster(kit.Inputs.choose(body, x, None), count).model

    def blocks(self, data: gw.Data, target: Any, targets: Any, gradients: bool) -> Iterator[Block]:
        """Yield the explained rows, with one pass forward and one back from each target."""
        each = isinstance(target, list) or getattr(target, "ndim", 0) > 0
        with gw.progress("rows", data.size) as advance:
            for batch in self.model.batches(data):
                own = batch.part_of(target, "target") if each else None

                def run(rows: slice, batch: gw.Data = batch, own: Any = own) -> Block:
                    wanted = own[rows] if each else target
                    return self._block(batch.take(rows), wanted, targets, gradients)

                yield from self.model.in_batches(run, len(batch), batch.x)
                advance(len(batch))

    def _block(self, rows: gw.Data, target: Any, targets: Any, differentiate: bool) -> Block:
        body, head = self._halves
        with torch.no_grad():
            state = body(rows.x)
        features = self.vectors(rows, state.value)
        value = state.value.detach().requires_grad_(differentiate)
        with torch.set_grad_enabled(differentiate):
            output = head.forward(state.replace(value))
        resolved = gw.Target.resolve(self.model, rows, target, targets, output)
        self.notes.update(kit.logit_note(self.model, resolved))
        gradients = None
        if differentiate:
            if not output.requires_grad:
                raise gw.ModelError(
                    f"The output has no gradient in layer {self.site.layer!r}. Choose a layer "
                    "that leads to it, or use 'car', which needs none."
                )
            # A shift of the channels' means moves every position, so their gradients add up.
            mask, size = self.site.mask(rows.x, value), value[0].numel() // features.shape[1]
            positions = mask.sum(1, keepdim=True).cpu() if self.pool and mask is not None else size
            found = (
                torch.autograd.grad(score.sum(), value, retain_graph=True)[0]
                for score in resolved.score(output).T
            )
            pooled = [positions * self.vectors(rows, g, "gradients") for g in found]
            gradients = torch.stack(pooled, 1)
        if target is None and targets is None:  # A class is the same at whichever position.
            width = resolved.shape[-1]
            resolved = attrs.evolve(resolved, shape=(width,), index=resolved.index % width)
        classes = resolved.index.cpu()
        names = dict(
            zip(classes.ravel().tolist(), np.ravel(resolved.labels()).tolist(), strict=True)
        )
        return Block(rows.get("ids"), features, classes, names, gradients)
