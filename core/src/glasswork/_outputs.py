"""What a model returns, and what the numbers mean."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

import attrs
import numpy as np
import torch
from torch import Tensor

from glasswork import tree
from glasswork._errors import ModelError, SettingsError, listing, unknown
from glasswork._saveable import saveable

Kind = Literal["logits", "probabilities", "log_probabilities", "values", "embedding"]

_USUAL_KEYS = ("logits", "logit", "output", "out", "prediction", "predictions")


def _kind(kind: str | None) -> Any:
    kind = kind.replace("-", "_") if isinstance(kind, str) else kind
    if kind is not None and kind not in get_args(Kind):
        raise SettingsError(unknown("kind", kind, get_args(Kind)))
    return kind


def _classes(names: Any) -> tuple[str, ...] | None:
    if isinstance(names, Mapping):
        names = [names[key] for key in sorted(names)]
    if names is not None and (isinstance(names, str) or not np.iterable(names)):
        raise SettingsError(f"classes must list the class names in order, but is {names!r}.")
    return None if names is None else tuple(map(str, names))


@saveable("glasswork.output")
@attrs.frozen
class Output:
    """One named output of a model.

    Attributes:
        select: Its key, field or position in what the module returns, or a function of that; of a
            tuple of keys, the first that exists. By default the only tensor,
            the one called `logits`, or the first of a tuple.
        kind: What the numbers are. None leaves it to be read from the last operation.
        multilabel: Whether each class has a probability of its own.
        classes: The names along the last axis. A model with one logit has two.
    """

    select: str | int | tuple[str | int, ...] | Callable[[Any], Any] | None = None
    kind: Kind | None = attrs.field(default=None, converter=_kind)
    multilabel: bool | None = None
    classes: tuple[str, ...] | None = attrs.field(default=None, converter=_classes)

    def read(self, returned: Any, rows: int) -> Tensor:
        """Give this output as a tensor of `rows` rows."""
        value = self.pick(returned)
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value.copy())
        if not isinstance(value, Tensor):
            raise ModelError(
                f"The model returned {type(value).__name__} where a tensor was expected. "
                "Tell gw.wrap how to find it, with outputs=."
            )
        if rows == 1 and value.shape[:1] != (1,):
            value = value.unsqueeze(0)  # The model squeezed its only row away.
        if value.shape[:1] != (rows,):
            raise ModelError(
                f"The model returned shape {tuple(value.shape)} for {rows} rows. Inputs and "
                "outputs need the rows on their first axis; for one row, pass x[None]."
            )
        return value

    def pick(self, returned: Any) -> Any:
        """Find this output in what the module returned, without checking it."""
        if callable(self.select):
            return self.select(returned)
        if self.select is None and isinstance(returned, Tensor | np.ndarray):
            return returned
        found = {
            ".".join(map(str, path)): leaf
            for path, leaf in tree.items(returned)
            if isinstance(leaf, Tensor)
        }
        if self.select is not None:
            options = self.select if isinstance(self.select, tuple) else (self.select,)
            for option in map(str, options):
                if option in found or (option == "0" and "" in found):
                    return found.get(option, returned)
            raise ModelError(unknown("output", options[0], filter(None, found)))
        keys = [key for key, leaf in found.items() if leaf.ndim and leaf.is_floating_point()]
        usual = [key for key in _USUAL_KEYS if key in keys]
        if len(keys) > 1 and not usual and not isinstance(returned, tuple | list):
            raise ModelError(
                f"The model returns {listing(keys)}. Choose with gw.wrap(model, outputs=...)."
            )
        return found[(usual or keys)[0]] if keys else returned

    def settled(self, output: Tensor, kind: Kind, multilabel: bool) -> "Output":
        """Fill in what a pass has shown: its `output`, and the kind of its last operation."""
        if self.kind is None:
            many = multilabel if self.multilabel is None else self.multilabel
            return attrs.evolve(self, kind=kind, multilabel=many)
        # A lone value, unlike a logit, has no opposite class. It speaks of the second of two.
        lone = self.kind == "values" and (output.ndim == 1 or output.shape[-1] == 1)
        names = self.classes or ()
        return attrs.evolve(self, classes=names[1:]) if lone and len(names) == 2 else self

    def probabilities(self, output: Tensor) -> Tensor:
        """Convert to class probabilities, (N, ..., classes). One logit gives two columns.

        A segmentation, (N, classes, height, ...), keeps its shape.
        """
        if self.kind in ("values", "embedding"):
            raise ModelError(f"This output is of kind {self.kind!r}, so it has no probabilities.")
        single = output.ndim == 1 or output.shape[-1] == 1
        if self.kind == "log_probabilities":
            output = output.exp()
        elif self.kind != "probabilities":
            axis = 1 if output.ndim > 3 else -1
            apart = single or self.multilabel or output.shape[axis] == 1
            output = output.sigmoid() if apart else output.softmax(axis)
        if single:
            output = output.unsqueeze(-1) if output.ndim == 1 else output
            return torch.cat([1 - output, output], -1)
        return output
