"""The result of any method that scores the parts of an input."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, Self

import attrs
import numpy as np
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork.kit._checks import logit_note, require_finite

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Style = Literal["image", "text", "bars", "beeswarm", "heatmap"]

_AXES = {
    0: (),
    1: ("feature",),
    2: ("time", "feature"),
    3: ("channel", "height", "width"),
    4: ("channel", "depth", "height", "width"),
}


def axes_of(values: Tensor, model: gw.Model | None = None) -> tuple[str, ...]:
    """Name the axes of one row of an input, by its shape and the model's first layer."""
    shape = values.shape[1:]
    if len(shape) == 2 and model is not None:
        weighted = (nn.Conv1d, nn.Conv2d, nn.Linear, nn.RNNBase)
        first = next((m for m in model.module.modules() if isinstance(m, weighted)), None)
        if isinstance(first, nn.Conv1d) and first.in_channels == shape[0]:
            return ("feature", "time")
    if len(shape) == 3 and shape[-1] in (1, 3, 4) and shape[0] > 4:
        return ("height", "width", "channel")
    return _AXES.get(len(shape), tuple(f"axis_{i}" for i in range(len(shape))))


def layer_axes(activation: Tensor, *, channels_first: bool) -> tuple[str, ...]:
    """Name the axes of one row of a layer's series, feature map or volume."""
    series = activation.ndim == 3
    positions = ("time",) if series else ("depth", "height", "width")[5 - activation.ndim :]
    channel = "feature" if series else "channel"
    return (channel, *positions) if channels_first else (*positions, channel)


@gw.saveable("glasswork.attribution")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Attribution(gw.Explanation):
    """A score for each part of each row. Positive scores speak for the target.

    Attributes:
        values: Shaped like the input, with one score for each token of a text, and a dict or tuple
            where several inputs are explained. With `targets=`, an axis for them follows the rows.
        inputs: What the scores belong to, for plots. Images have their normalisation undone.
        labels: The names of each row's targets.
        columns: The names and levels of a table's columns.
        tokens: Each row's tokens, with an empty one for padding.
    """

    values: Any
    inputs: Any = None
    labels: list[list[str]] | None = None
    columns: gw.Columns | None = None
    tokens: list[list[str]] | None = None

    @classmethod
    def of(
        cls,
        model: gw.Model,
        data: gw.Data,
        target: gw.Target,
        values: Any,
        *,
        inputs: Any = None,
        axes: tuple[str, ...] | None = None,
        **diagnostics: Any,
    ) -> Self:
        """Make the result for one prepared batch.

        Args:
            model: The model, for its column names, tokens and image normalisation.
            data: The batch.
            target: The resolved targets.
            values: The scores, (N, ...), or (N, K, ...) for several targets.
            inputs: The part of `data.x` that was scored, if not all of it.
            axes: The names of a row's axes, if its shape does not tell.
            **diagnostics: Texts, numbers, or tensors with an entry for each row.
        """
        inputs = data.x if inputs is None else inputs
        first = gw.tree.leaves(values)[0]
        shown = gw.tree.leaves(inputs)[0]
        text = not shown.is_floating_point() and first.shape[-1:] == shown.shape[1:]
        axes = axes or (
            ("token",) if text else axes_of(first[:, 0] if target.several else first, model)
        )
        require_finite(values, data, "The scores of rows")
        tokens = None
        if text and (spell := getattr(model.reader, "tokens", None)):
            mask = data.x.get("attention_mask") if isinstance(data.x, dict) else None
            real = (torch.ones_like(shown) if mask is None else mask).tolist()
            tokens = [
                [token if kept else "" for token, kept in zip(spell(ids), row, strict=True)]
                for ids, row in zip(shown.tolist(), real, strict=True)
            ]
        if model.hints.mean and model.hints.std and inputs is shown and shown.ndim == 4:
            mean, std = (
                shown.new_tensor(v).view(-1, 1, 1) for v in (model.hints.mean, model.hints.std)
            )
            inputs = shown * std + mean
        named = model.columns is not None and len(model.columns.names) == first.shape[-1]
        return cls(
            values=_kept(values),
            inputs=_kept(inputs),
            dims=("row", *["target"] * target.several, *axes),
            target=target.record(),
            labels=target.labels(),
            columns=model.columns if named and axes[-1:] == ("feature",) else None,
            tokens=tokens,
            diagnostics=_kept(diagnostics) | logit_note(model, target),
        )

    def part(self, name: Any = None, target: int = 0) -> tuple[Tensor, Tensor | None]:
        """Give the scores and values of one of several inputs, for one of several targets."""
        found = {path[0] if path else None: leaf for path, leaf in gw.tree.items(self.values)}
        name = next(iter(found)) if name is None else name
        if name not in found:
            raise gw.SettingsError(gw.unknown("input", name, found))
        inputs = self.inputs if name is None or self.inputs is None else self.inputs[name]
        scores = found[name] if "target" in self.dims else found[name].unsqueeze(1)
        if not 0 <= target < scores.shape[1]:
            raise gw.SettingsError(f"target= counts the {scores.shape[1]} explained ones from 0.")
        return scores[:, target], inputs

    def to_frame(self) -> "pd.DataFrame":
        """Return a line for each row and target. Text has a line for each token instead."""
        import pandas as pd

        several = "target" in self.dims
        parts = {}
        for path, leaf in gw.tree.items(self.values):
            flat = _by_row(leaf.flatten(0, 1) if several else leaf).numpy()
            parts[".".join(map(str, path))] = pd.DataFrame(flat, columns=self._names(leaf))
        frame = parts[""] if "" in parts else pd.concat(parts, axis=1)
        rows = len(gw.tree.leaves(self.values)[0])
        owner = np.arange(rows).repeat(len(frame) // rows)
        index = {"row": owner if self.ids is None else self.ids[owner]}
        if several:
            index["target"] = np.ravel(self.labels or np.arange(len(frame)) % (len(frame) // rows))
        if self.tokens is None or "" not in parts:
            keys = pd.DataFrame(index)
            return frame.set_axis(keys.set_index(list(index)).index)
        lines = [
            (*(key[line] for key in index.values()), position, token, scores[position])
            for line, scores in enumerate(frame.to_numpy())
            for position, token in enumerate(self.tokens[owner[line]])
            if token
        ]
        return pd.DataFrame(lines, columns=[*index, "position", "token", "value"])

    def measures(self) -> "pd.DataFrame | pd.Series[float]":
        """Return the scores by feature or token, and by target where there are several."""
        frame, keys = self.to_frame(), ["target"] * ("target" in self.dims)
        if self.tokens is not None and isinstance(self.values, Tensor):
            return frame.set_index([*keys, "token"])["value"]
        if keys:
            long: Any = frame.droplevel("row").stack(list(range(frame.columns.nlevels)))
            return long  # type: ignore[no-any-return]
        return frame

    def _names(self, leaf: Tensor) -> Any:
        import pandas as pd

        start = 1 + ("target" in self.dims)
        shape, axes = leaf.shape[start:], self.dims[start:]
        if len(shape) > 1 and isinstance(self.values, Tensor):
            return pd.MultiIndex.from_product([range(size) for size in shape], names=axes)
        return list(self.columns.names) if self.columns and len(shape) == 1 else None

    def draw(
        self,
        figure: "Figure",
        style: Style | None = None,
        *,
        row: int | None = None,
        target: int | None = None,
        part: Any = None,
        top: int = 15,
    ) -> None:
        """Draw the scores.

        Args:
            figure: An empty figure.
            style: By default it follows the input: an overlay for images, highlighted text, a heat
                map for series, bars for one row of a table and a beeswarm for many.
            row: The position of one row to show. By default the first few, or all in a summary.
            target: The position of one of several targets.
            part: The key or position of one of several inputs.
            top: The most features to show.
        """
        from glasswork.kit._attribution_plots import draw

        draw(self, figure, style, row, target, part, top)

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield a picture for each input, and the scores of a table."""
        for path, _ in gw.tree.items(self.values):
            yield lambda figure, path=path: self.draw(figure, part=path[0] if path else None)  # type: ignore[misc]
        if self.columns is not None and isinstance(self.values, Tensor):
            yield self.to_frame()


def _by_row(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), -1)


def _kept(value: Any) -> Any:
    """Copy tensors to the CPU, in at least single precision."""

    def keep(tensor: Tensor) -> Tensor:
        half = tensor.dtype in (torch.float16, torch.bfloat16)
        dtype = torch.float32 if half else tensor.dtype
        return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)

    return gw.tree.apply(keep, value)
