"""Which number of a model's output is explained."""

import functools
import re
from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np
import torch
from torch import Tensor

from glasswork._data import Data
from glasswork._errors import SettingsError, listing, unknown
from glasswork._model import Model
from glasswork._outputs import Output

_MOST_TARGETS = 1000
_WHOLE = re.compile(r"([+-]?\d{1,18})(\.0*)?")


@attrs.frozen(eq=False)
class Target:
    """K resolved targets for each of N rows. It may be passed on as another explainer's `target`.

    Attributes:
        spec: The output that is explained.
        shape: The shape of one row of it, where a single logit counts as two classes.
        index: (N, K) positions in the flattened row.
        several: Whether results get an axis for the targets.
        weights: (N, size) weights of a sum over the whole row, in place of `index`.
        negates: Whether class 0 is the opposite of a single output.
    """

    spec: Output
    shape: tuple[int, ...]
    index: Tensor
    several: bool = False
    weights: Tensor | None = None
    negates: bool = False

    @classmethod
    def resolve(
        cls,
        model: Model,
        data: Data,
        target: Any = None,
        targets: Sequence[Any] | str | None = None,
        output: Tensor | None = None,
    ) -> "Target":
        """Resolve a method's settings for one prepared batch.

        Args:
            model: The model that is explained.
            data: The batch.
            target: None for the predicted class; a class's position or name; a tuple that indexes a
                row with several axes; a list or array with one of these for each row; or another
                Model, for the class that it predicts.
            targets: Several targets for all rows, or `"all"`.
            output: The model's output for the batch, if already known.
        """
        if isinstance(target, Target):
            return target
        if target is not None and targets is not None:
            raise SettingsError("Give target= or targets=, not both.")
        output = model.predict(data.x) if output is None else output.detach()
        if model.kind is None or _misnamed(model.spec, output):
            model.forward(data.take(slice(1)).x)  # The output came from elsewhere, such as a head.
            if problem := _misnamed(model.spec, output):
                raise SettingsError(problem)
        spec, scores = model.spec, _per_class(model.spec, output)
        rows, shape = len(scores), tuple(scores.shape[1:])
        if target is None and targets is None and spec.kind == "embedding":
            return cls.weighted(output, "embedding")
        if isinstance(target, Model):
            theirs = cls.resolve(target, data)
            if theirs.shape != shape:
                raise SettingsError(f"target= is a model with outputs {theirs.shape}, not {shape}.")
            return attrs.evolve(theirs, spec=spec, index=theirs.index.to(scores.device))
        made = functools.partial(cls, spec, shape, negates=scores.numel() > output.numel())
        start = _last_position(data.x, scores) * shape[-1]
        if target is None and targets is None:
            return made(start + _predicted(spec, scores, start))

        find = functools.partial(_flat, spec=spec, numbered=_numbered(spec.classes or ()))

        def place(one: Any, offset: Any) -> Any:
            if isinstance(one, tuple):
                return find(one, shape) + 0 * offset
            return find((one,), shape if len(shape) > 2 else shape[-1:]) + offset

        if targets is not None:
            if isinstance(targets, str) and targets == "all":
                targets, find = range(shape[-1]), functools.partial(find, numbered={})
            if isinstance(targets, str) or not np.iterable(targets):
                raise SettingsError(f"targets must be a list or 'all', but is {targets!r}.")
            if not 0 < len(targets) <= _MOST_TARGETS:
                raise SettingsError(f"Give 1 to {_MOST_TARGETS} targets, not {len(targets)}.")
            return made(torch.cat([place(one, start) for one in targets], 1), True)
        if not isinstance(target, list) and not getattr(target, "ndim", 0):
            return made(place(target, start))
        own = data.part_of(target, "target (for several classes of each row, use targets=)")
        own = own if isinstance(own, list) else own.tolist()
        own = [tuple(one) if isinstance(one, list) else one for one in own]
        flat = [place(one, offset) for one, offset in zip(own, start[:, 0].tolist(), strict=True)]
        return made(start.new_tensor(flat).view(rows, 1))

    @classmethod
    def weighted(cls, weights: Tensor, name: str) -> Self:
        """Target each row's inner product with constant weights, shaped like the output."""
        index = weights.new_zeros((len(weights), 1), dtype=torch.long)
        flat = weights.detach().reshape(len(weights), -1)
        return cls(Output(kind="values", classes=[name]), (1,), index, weights=flat)

    def score(self, output: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Pick the (n, K) targets from an output whose rows are copies of `rows` of the batch."""
        flat = _per_class(self.spec, output).flatten(1)
        if self.weights is not None:
            return (flat * self.weights[rows]).sum(1, keepdim=True)
        return flat.gather(1, self.index[rows])

    def take(self, rows: Tensor | slice) -> Self:
        """Select or repeat rows."""
        weights = None if self.weights is None else self.weights[rows]
        return attrs.evolve(self, index=self.index[rows], weights=weights)

    def record(self) -> Tensor | None:
        """Give (N,) or (N, K) classes; an output with several axes adds an axis of indices."""
        if self.weights is not None:
            return None
        index = self.index.cpu() if self.several else self.index[:, 0].cpu()
        if len(self.shape) > 1:
            return torch.from_numpy(np.stack(np.unravel_index(index.numpy(), self.shape), -1))
        return index

    def labels(self) -> list[list[str]]:
        """Name each row's targets."""

        @functools.cache
        def label(flat: int) -> str:
            position = [int(i) for i in np.unravel_index(flat, self.shape)]
            number = position.pop(0 if len(self.shape) > 2 else -1)
            word = "output" if self.spec.kind in ("values", "embedding") else "class"
            name = self.spec.classes[number] if self.spec.classes else f"{word} {number}"
            return f"{name} at {listing(position)}" if position else name

        # Rows with the same targets share a list: one for each row would wake the collector.
        names = functools.cache(lambda *row: [label(flat) for flat in row])
        return list(map(names, *self.index.T.tolist()))


def _per_class(spec: Output, output: Tensor) -> Tensor:
    """Give a classifier with one output a column for each of its two classes."""
    output = output.unsqueeze(1) if output.ndim == 1 else output
    one_label = spec.multilabel and len(spec.classes or ()) == 1
    if output.shape[-1] > 1 or one_label or spec.kind in ("values", "embedding"):
        return output
    if spec.kind == "probabilities":
        return torch.cat([1 - output, output], -1)
    if spec.kind == "log_probabilities":
        tiny = torch.finfo(output.dtype).tiny
        return torch.cat([(-output.expm1()).clamp(min=tiny).log(), output], -1)
    return torch.cat([-output, output], -1)


def _misnamed(spec: Output, output: Tensor) -> str | None:
    """Say so if the class names are too few or too many. A segmentation has its classes first."""
    if not spec.classes:
        return None
    names, classes = len(spec.classes), _per_class(spec, output).shape[1 if output.ndim > 3 else -1]
    return None if names == classes else f"classes has {names} names for {classes} classes."


def _last_position(x: Any, scores: Tensor) -> Tensor:
    """Give (N, 1) numbers of the last position of an (N, ..., C) output that is not padding."""
    positions = scores[0].numel() // scores.shape[-1]
    mask = x.get("attention_mask") if isinstance(x, dict) else None
    if isinstance(mask, Tensor) and mask.shape == scores.shape[:-1]:
        return (mask != 0).cumsum(1).argmax(1, keepdim=True)
    return scores.new_full((len(scores), 1), positions - 1, dtype=torch.long)


def _predicted(spec: Output, scores: Tensor, start: Tensor) -> Tensor:
    classes = scores.shape[-1]
    if spec.kind == "values" and scores[0].numel() > 1:
        raise SettingsError(
            f"This output has {tuple(scores.shape[1:])} values a row and no predicted class. "
            "Choose one with target=, several with targets=, or use the explainer 'label_free'."
        )
    if scores.ndim > 3:
        raise SettingsError(f"Give target= as a tuple that indexes {tuple(scores.shape[1:])}.")
    columns = start + torch.arange(classes, device=scores.device)
    return scores.flatten(1).gather(1, columns).argmax(1, keepdim=True)


@functools.lru_cache(8)
def _numbered(classes: tuple[str, ...]) -> dict[int, int]:
    """Give the positions of classes named by whole numbers, unless few are, as in a vocabulary."""
    found = {int(m[1]): i for i, name in enumerate(classes) if (m := _WHOLE.fullmatch(name))}
    return found if 2 * len(found) >= len(classes) else {}


def _flat(
    index: tuple[Any, ...], shape: tuple[int, ...], spec: Output, numbered: dict[int, int]
) -> int:
    if len(index) != len(shape):
        raise SettingsError(f"target {index} does not index an output of shape {shape}.")
    flat, names, class_axis = 0, spec.classes or (), 0 if len(shape) > 2 else len(shape) - 1
    for axis, (given, size) in enumerate(zip(index, shape, strict=True)):
        one = given.item() if hasattr(given, "item") else given
        if axis == class_axis and isinstance(one, int | float) and one in numbered:
            one, named = int(one), numbered[int(one)]
            if -size <= one < size and one % size != named:
                raise SettingsError(
                    f"target {one} is both the name of a class and the position of class "
                    f"{names[one]}. Give a name as text: 'class {names[named]}' or "
                    f"'class {names[one]}'. For an array of labels, use .astype(str)."
                )
            one = named
        elif isinstance(one, str):
            found = [i for i, name in enumerate(names) if name == one] or [
                i
                for i, name in enumerate(names)
                if one.lower() in (f"class {name.lower()}", *name.lower().split(", "))
            ]
            if len(found) > 1:
                raise SettingsError(f"Classes {listing(found)} are all called {one!r}. Choose one.")
            if not found:
                raise SettingsError(unknown("class", one, names))
            one = found[0]
        if not isinstance(one, int | float) or one % 1 or not -size <= one < size:
            raise SettingsError(f"target {one!r} is out of range: choose from 0 to {size - 1}.")
        flat = flat * size + int(one) % size
    return flat
