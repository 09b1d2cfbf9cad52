"""One batch as every method sees it: points, baselines, and a score for any other point.

Whatever is explained (a table, images, several inputs, token embeddings or a layer), a row is a
flat vector of P numbers here, and there are K targets.
"""

import abc
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit

T = TypeVar("T")


@attrs.frozen(kw_only=True, eq=False)
class Targeted(gw.Explainer):
    """An explainer with a choice of targets."""

    target: Any = gw.setting(
        None, "A class's number or name, or a list with one for each row. By default the predicted."
    )
    targets: Any = gw.setting(None, "Several targets for every row, or 'all'.")


@attrs.frozen(kw_only=True, eq=False)
class Attributor(Targeted):
    """An explainer that solves a `Problem`.

    Attributes:
        differentiates: Whether it needs gradients, and so sees token ids as their embeddings.
        averages: Whether several baseline rows are a background, and not one for each row.
    """

    differentiates: ClassVar[bool] = True
    averages: ClassVar[bool] = False

    layer: str | None = gw.setting(None, "Attribute to this layer's activation, not to the input.")
    inputs: Any = gw.setting(None, "The keys or positions of the inputs to explain, of several.")

    def explain(self, model: gw.Model, data: gw.Data) -> kit.Attribution:
        """Explain one batch. Texts of very different lengths go separately, with less padding."""
        padded = (getattr(self, name, None) for name in ("baseline", "groups"))
        groups = _by_length(model, data.x) if all(isinstance(s, int | None) for s in padded) else []
        if len(groups) < 2:
            return self._explain(model, data)
        output = model.predict(data.x)
        if data.x["attention_mask"].shape[1] in output.shape[1:]:  # It has an entry for each token.
            return self._explain(model, data)
        target = gw.Target.resolve(model, data, self.target, self.targets, output)
        parts = []
        for rows, width in groups:
            some = data.take(rows)
            some = some.replace(x=gw.tree.apply(lambda t, w=width: t[:, :w], some.x))  # type: ignore[misc]
            method = attrs.evolve(self, target=target.take(rows), targets=None)
            parts.append(method._explain(model, some))
        return kit.Attribution.concat(parts).take(torch.cat([rows for rows, _ in groups]).argsort())

    def _explain(self, model: gw.Model, data: gw.Data) -> kit.Attribution:
        problem = Problem.of(self, model, data)
        values, diagnostics = self.attribute(problem)
        own = getattr(self, "baseline", None) is not None
        if own and not (values.sum().isfinite() or problem.baseline.isfinite().all()):
            raise gw.SettingsError("baseline= has missing or infinite values. Fill them in.")
        return problem.result(values, diagnostics)

    @abc.abstractmethod
    def attribute(self, problem: "Problem") -> tuple[Tensor, dict[str, Any]]:
        """Give (N, K, P) scores, and diagnostics whose tensors are (N, K)."""


@attrs.frozen(kw_only=True, eq=False)
class Contrastive(Attributor):
    """An attributor that compares each row with a baseline."""

    baseline: Any = gw.setting(
        None,
        "What stands for an absent feature: a number, a token id, one row or several. By default "
        "the model's own, or zero.",
    )


@attrs.frozen(eq=False, slots=False)
class Problem:
    """A batch, in the space in which it is explained.

    Attributes:
        method: The explainer, for its settings.
        data: The batch.
        source: The model's own inputs.
        space: What is varied, with the model that takes it: the same, or a layer and its head.
        body: The half before that layer.
    """

    method: Attributor
    data: gw.Data
    source: kit.Inputs
    space: kit.Inputs
    body: gw.Body | None

    @classmethod
    def of(cls, method: Attributor, model: gw.Model, data: gw.Data) -> "Problem":
        """Set up the batch, cutting the model where the method needs it."""
        x = gw.tree.apply(Tensor.detach, data.x)
        source, layer = kit.Inputs.choose(model, x, method.inputs), method.layer
        if layer is None and method.differentiates and (source.discrete or _table(source)):
            layer = source.embedding()
        space, body = source, None
        if layer is not None:
            body, head = model.split(layer)
            with torch.no_grad():
                space = kit.Inputs.choose(head, body(x), None)
        problem = cls(method, data, source, space, body)
        if not problem._finite:  # A ReLU would give such rows finite gradients.
            kit.require_finite(problem.at_points, data, "The outputs for rows")
        return problem

    @property
    def model(self) -> gw.Model:
        """The model that takes the points."""
        return self.space.model

    def faster(self, passes: int) -> Any:
        """Give the model's `kit.faster` twin, for this many passes of each row."""
        return kit.faster(self.space, passes * len(self.points))

    @functools.cached_property
    def _finite(self) -> bool:
        return all(math.isfinite(leaf.sum()) for leaf in gw.tree.leaves(self.space.x))

    @functools.cached_property
    def _missing(self) -> Tensor | None:
        """Mark, for gradients, the cells that the model imputes. They stay missing throughout."""
        if self._finite or not self.method.differentiates:
            return None
        return flatten(self.space.tensors, 1).isnan()

    @functools.cached_property
    def points(self) -> Tensor:
        """The rows, (N, P)."""
        points = flatten(self.space.tensors, 1)
        return points if self._missing is None else points.masked_fill(self._missing, 0)

    @functools.cached_property
    def baseline(self) -> Tensor:
        """The baselines, (N, M, P). M is 1 unless the method averages over a background."""
        given = getattr(self.method, "baseline", None)
        parts = self.source.baselines(given, self.data, self.method.averages)
        count = max(part.shape[1] for part in parts)
        if any(part.shape[1] not in (1, count) for part in parts):
            raise gw.SettingsError("The baselines of the inputs differ in their number of rows.")
        shared = len(self.source.slots) == len(gw.tree.leaves(self.source.x)) or self.body is None
        rows = max(map(len, parts)) if shared else len(self.points)
        parts = [part.expand(rows, count, *part.shape[2:]) for part in parts]
        if self.body is not None:
            owner = torch.arange(rows, device=self.points.device).repeat_interleave(count)
            x = self.source.swapped([part.flatten(0, 1) for part in parts], owner)
            parts = [self.body.predict(x).unflatten(0, (rows, count))]
        flat = flatten(parts, 2).expand(len(self.points), -1, -1)
        return flat if self._missing is None else flat.masked_fill(self._missing.unsqueeze(1), 0)

    @functools.cached_property
    def output(self) -> Tensor:
        """The model's output for the rows."""
        return self.model.predict(self.space.x)

    @functools.cached_property
    def target(self) -> gw.Target:
        """The resolved targets."""
        target, targets = self.method.target, self.method.targets
        if isinstance(target, gw.Target):
            return target
        needed = isinstance(self.method, Contrastive) or (target is None and targets is None)
        if needed or len(self.points) == 1:
            output = self.output
        else:  # Only its shape matters.
            output = self.model.predict(gw.tree.take(self.space.x, slice(1)))
            output = output.expand(len(self.points), *output.shape[1:])
        return gw.Target.resolve(self.source.model, self.data, target, targets, output)

    @functools.cached_property
    def at_points(self) -> Tensor:
        """The targets' scores for the rows, (N, K)."""
        return kit.wide(self.target.score(self.output))

    @functools.cached_property
    def at_baseline(self) -> Tensor:
        """The targets' mean scores for the baselines, (N, K)."""
        baseline, (rows, count, _) = self.baseline, self.baseline.shape
        if baseline.stride(0) == 0 and len(gw.tree.leaves(self.space.x)) == len(self.space.slots):
            outputs = self.model.predict(self.space.swapped(self.unflatten(baseline[0])))
            each = [self.target.score(out.expand(rows, *out.shape)) for out in outputs]
            return kit.wide(torch.stack(each)).mean(0)

        def run(flat: Tensor) -> Tensor:
            return self.score(baseline[flat // count, flat % count], flat // count, self.model)

        with torch.no_grad():
            scores = torch.cat(list(self.each(run, rows * count, self.model)))
        return scores.view(rows, count, -1).mean(1)

    def unflatten(self, points: Tensor) -> list[Tensor]:
        """Give (..., P) the shapes of the explained tensors."""
        shapes = [tensor.shape[1:] for tensor in self.space.tensors]
        parts = points.split([shape.numel() for shape in shapes], -1) if shapes[1:] else [points]
        return [p.reshape(*p.shape[:-1], *s) for p, s in zip(parts, shapes, strict=True)]

    def inputs(self, points: Tensor, rows: Tensor) -> Any:
        """Give the model's input for (n, P) points that stand in for `rows` of the batch."""
        if self._missing is not None:
            points = points.masked_fill(self._missing[rows], torch.nan)
        return self.space.swapped(self.unflatten(points), rows)

    def score(self, points: Tensor, rows: Tensor, model: gw.Model) -> Tensor:
        """Score such points in one pass of the model or its twin. Gives (n, K)."""
        return kit.wide(self.target.score(model.forward(self.inputs(points, rows)), rows))

    def each(self, function: Callable[[Tensor], T], count: int, model: gw.Model) -> Iterator[T]:
        """Yield `function` of the numbers below `count`, as many at a time as suit one pass."""

        def run(some: slice) -> T:
            return function(torch.arange(some.start, some.stop, device=self.points.device))

        return model.in_batches(run, count, self.space.x)

    def axes(self, tensor: Tensor) -> tuple[str, ...]:
        """Name the axes of one row of an explained tensor."""
        if self.method.layer is None:
            return kit.axes_of(tensor, self.model)
        if not 3 <= tensor.ndim <= 5:
            return (*(f"axis_{i}" for i in range(tensor.ndim - 2)), "unit")[: tensor.ndim - 1]
        module = self.source.model.module
        *_, last = module.get_submodule(self.method.layer.partition("#")[0]).modules()
        layers = list(module.modules())  # Near enough the order in which they run.
        cut = layers.index(last) + 1
        first = kit.channel_axis(tensor, layers[cut:] + layers[:cut]) == 1
        return kit.layer_axes(tensor, channels_first=first)

    def zeros(self) -> Tensor:
        """Make (N, K, P) scores to add to."""
        rows, size = self.points.shape
        dtype = self.model.dtype if self.space.discrete else self.points.dtype
        like = kit.wide(self.points.new_zeros((), dtype=dtype))
        return like.new_zeros(rows, self.target.index.shape[1], size)

    def incompleteness(self, values: Tensor) -> dict[str, Tensor]:
        """Report how far the scores' sum is from the change of the output, and that change."""
        change = self.at_points - self.at_baseline
        return {"completeness_error": (values.sum(-1) - change).abs(), "output_change": change}

    def result(self, values: Tensor, diagnostics: dict[str, Any]) -> kit.Attribution:
        """Give (N, K, P) scores the form of the input."""
        source, target, axes = self.source, self.target, None
        parts, first = self.unflatten(values), self.source.tensors[0]
        packed = source.pack
        if self.body is not None:
            if source.discrete and parts[0].shape[2:-1] == first.shape[1:]:
                parts = [parts[0].sum(-1).masked_fill(source.padding().unsqueeze(1), 0)]
            elif self.method.layer is None:
                owners = torch.tensor(source.model.hints.owners, device=values.device)
                total = values.new_zeros(*values.shape[:2], first.shape[1])
                parts = [total.index_add_(2, owners, values)]
            else:
                packed, axes = self.space.pack, self.axes(parts[0][:, 0])

        def shown(tensor: Tensor) -> Tensor:
            return tensor if target.several else tensor[:, 0]

        return kit.Attribution.of(
            source.model,
            self.data,
            target,
            packed([shown(part) for part in parts]),
            inputs=source.pack(source.tensors) if axes is None else first,
            axes=axes,
            **gw.tree.apply(shown, diagnostics),
        )


def _table(source: kit.Inputs) -> bool:
    return source.model.hints.owners is not None and isinstance(source.x, Tensor)


def flatten(tensors: list[Tensor], start: int) -> Tensor:
    """Join tensors along all their axes from `start`."""
    flat = [tensor.reshape(*tensor.shape[:start], -1) for tensor in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat, -1)


def require_gradient(scores: Tensor) -> None:
    """Refuse a model whose output does not come from its input through torch."""
    if not scores.requires_grad:
        raise gw.ModelError(
            "The model's output has no gradient: it detaches, turns gradients off or leaves torch. "
            "Use kernel_shap, lime, occlusion or ablation, which need none."
        )


def gradients(scores: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    """Differentiate (n, K) scores. Gives (n, K, ...) for each leaf."""
    require_gradient(scores)
    last = scores.shape[1] - 1
    found = [
        torch.autograd.grad(
            scores[:, k].sum(), leaves, retain_graph=k < last, materialize_grads=True
        )
        for k in range(last + 1)
    ]
    return [
        kit.wide(torch.stack(g, 1) if last else g[0].unsqueeze(1)) for g in zip(*found, strict=True)
    ]


def _by_length(model: gw.Model, x: Any) -> list[tuple[Tensor, int]]:
    """Group the rows of tokenized texts by length, and give the width that each group needs."""
    if not (hasattr(model.reader, "tokens") and isinstance(x, dict) and "attention_mask" in x):
        return []
    mask = x["attention_mask"]
    if any(tensor.shape != mask.shape for tensor in gw.tree.leaves(x)):
        return []
    lengths = (mask != 0).cumsum(1).argmax(1) + 1
    sizes = (1.5 * lengths.clamp(min=8).log2()).ceil()  # Each group is up to 1.6 times as long.
    groups = [(sizes == size).nonzero()[:, 0] for size in sizes.unique()]
    widths = [int(lengths[rows].max()) for rows in groups[:-1]]
    return list(zip(groups, [*widths, mask.shape[1]], strict=True))
