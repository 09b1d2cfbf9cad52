"""The difference of two Models, as a Model."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from glasswork import tree
from glasswork._columns import Columns
from glasswork._errors import LayerError, ModelError, listing
from glasswork._forward import Call, Preprocessor, Route, Watcher
from glasswork._hints import Hints
from glasswork._layers import Proceed, activation, intercept, until_stopped
from glasswork._model import Model
from glasswork._outputs import Kind, Output
from glasswork._plan import CUTS
from glasswork._saveable import saveable
from glasswork._wrap import wrap

_SIDES, _JOINTS = ("left", "right"), ("embedding", "feature_map")
_SQUASHED = ("probabilities", "log_probabilities")


def difference(left: Any, right: Any, *, probabilities: bool = False) -> Model:
    """Subtract one model's default output from another's. `left - right` is short for this.

    Args:
        left: A Model, or anything that `wrap` takes.
        right: Another, or another output of the same, with the same inputs and shape of output.
        probabilities: Convert both outputs to probabilities first. Otherwise they must be of one
            kind, and are subtracted as they are.
    """
    a, b = wrap(left), wrap(right)
    if a.classes and b.classes and a.classes != b.classes:
        raise ModelError(f"The classes differ: {listing(a.classes)} against {listing(b.classes)}.")
    if a._weight() is not None and b._weight() is not None:
        for ours, theirs in ((a.device, b.device), (a.dtype, b.dtype)):
            if ours != theirs:
                raise ModelError(f"One model's weights are {ours}, and the other's {theirs}.")
    forked = _function(a.transform) is not _function(b.transform)
    shared = a.module is b.module and a.call is b.call and not forked
    call = Subtraction((Side.of(a), Side.of(b)), probabilities, shared, forked)
    if a.kind and b.kind:
        call.check([a.kind, b.kind])
    joints = {name: nn.Identity() for name in _JOINTS}
    kind = "embedding" if a.kind == b.kind == "embedding" else "values"
    agreed = a.reader and b.reader and a.reader is not b.reader
    return Difference(
        a.module if shared else nn.ModuleDict({"left": a.module, "right": b.module, **joints}),
        outputs={"difference": Output("difference", kind, classes=a.classes or b.classes)},
        call=call,
        reader=Readers(a.reader, b.reader) if agreed else a.reader or b.reader,  # type: ignore[arg-type]
        transform=Fork(a.transform, b.transform) if forked else a.transform,
        columns=_columns(a.columns, b.columns),
        hints=a.hints if shared else _hints(a.hints, b.hints),
        batch_size=min(filter(None, (a.batch_size, b.batch_size)), default=None),
    )


def _function(transform: Any) -> Any:
    return transform.function if isinstance(transform, Preprocessor) else transform


def _columns(a: Columns | None, b: Columns | None) -> Columns | None:
    """Give the columns of both. A model that has none takes the other's, if they are numbers."""
    if a and b and a.names != b.names:
        raise ModelError(
            f"The models must take the same columns in the same order, but one takes "
            f"{listing(a.names)} and the other {listing(b.names)}."
        )
    ours, theirs = (columns.levels if columns else {} for columns in (a, b))
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            raise ModelError(
                f"The models know different levels of the column {name!r}: "
                f"{ours.get(name, 'none')} against {theirs.get(name, 'none')}."
            )
    return a if type(a) is Columns else b or a  # A subclass may take levels that Columns refuses.


def _hints(a: Hints, b: Hints) -> Hints:
    # A table encoder's baseline is a row of gaps, which only another such encoder can fill.
    usable = min(a, b, key=lambda hints: (hints.owners is not None, hints.baseline is None))
    return attrs.evolve(
        usable,
        embedding="embedding",
        owners=a.owners and b.owners and a.owners + b.owners,
        feature_map="feature_map",
        layout=a.layout or "channels_first",
    )


@saveable("glasswork.readers")
@attrs.frozen(eq=False)
class Readers:
    """Reads texts or images for two models, which must make the same tensors of them."""

    left: Callable[[Any], Any]
    right: Callable[[Any], Any]

    def __call__(self, items: Any) -> Any:
        """Read with both."""
        made = self.left(items)
        ours, theirs = tree.leaves(made), tree.leaves(self.right(items))
        if len(ours) != len(theirs) or not all(map(torch.equal, ours, theirs)):
            raise ModelError(
                "The two models read this input differently, so they have no input in common. "
                "Give both the same tokenizer, processor or transform, as preprocess=."
            )
        return made

    def __getattr__(self, name: str) -> Any:
        if name not in ("tokens", "reads_all"):
            raise AttributeError(name)
        return getattr(self.left, name)


@saveable("glasswork.fork")
class Fork(nn.Module):
    """Gives each side the input through its own preprocessing."""

    def __init__(self, left: Any, right: Any) -> None:
        super().__init__()
        self.left, self.right = left, right

    def forward(self, x: Any) -> dict[str, Any]:
        """Transform a copy for each side."""
        steps = {name: getattr(self, name) or (lambda same: same) for name in _SIDES}
        return {name: step(tree.apply(Tensor.clone, x)) for name, step in steps.items()}


@saveable("glasswork.side")
@attrs.frozen(eq=False)
class Side:
    """How one operand is run and read. If `call` or `select` is code, so is the subtraction."""

    call: Call | None
    select: Any
    kind: Kind | None
    multilabel: bool | None
    layers: Mapping[str, str | None]

    @classmethod
    def of(cls, model: Model) -> "Side":
        """Describe a model's default output."""
        output = next(iter(model.outputs.values()))
        layers = {name: getattr(model.hints, name) for name in _JOINTS}
        return cls(model.call, output.select, output.kind, output.multilabel, layers)

    def run(
        self, module: nn.Module, x: Any, joint: str | None, answer: Any, unseen: bool = False
    ) -> Any:
        """Run on a copy of `x`. `answer(output)` replaces what this half of a joint returns.

        An `unseen` pass goes past whatever watches the layers, for which a side runs only once.
        """
        x, route = tree.apply(Tensor.clone, x), Route(None, self.call, {})
        if joint is None:
            return route.returned(module, x)
        layers, named = dict(module.named_modules()), self.layers[joint]
        if joint == "feature_map" and not named:
            found = [n for n, layer in layers.items() if isinstance(layer, nn.modules.conv._ConvNd)]
            named = found[-1] if found else None
        inputs = [leaf.untyped_storage() for leaf in tree.leaves(x)]

        def handler(name: str, proceed: Proceed, arguments: Any) -> Any:
            layer, given, (args, kwargs) = layers[name], tree.leaves(arguments), arguments
            output = type(layer)._call_impl(layer, *args, **kwargs) if unseen else proceed()
            looks_up = joint == "embedding" and not named and isinstance(layer, nn.Embedding)
            if inputs and (name == named or (looks_up and given[0].untyped_storage() in inputs)):
                inputs.clear()  # Only the first such call counts.
                return answer(output)
            return output

        with intercept(layers, handler):
            return route.returned(module, x)

    def until(self, module: nn.Module, x: Any, joint: str) -> Tensor:
        """Give this half of a joint layer's activation."""

        def run(stop: Callable[[Any], Any]) -> None:
            self.run(module, x, joint, stop, unseen=True)
            raise LayerError(f"One of the two models has no {joint}. Name a layer, with layer=.")

        output = until_stopped(run)
        return tree.leaves(output)[activation(output) or 0]


@saveable("glasswork.subtraction")
@attrs.frozen(eq=False)
class Subtraction:
    """The way to call a difference.

    Attributes:
        sides: The left and the right operand.
        probabilities: Whether both are converted first.
        shared: Whether they are outputs of one pass.
        forked: Whether the input comes from a `Fork`.
        joint: A layer that always joins both sides. Otherwise one does while a split cuts there.
        axis: The channels of the feature map.
        meanings: Each side's kind and whether it is multilabel, once a pass has shown them.
    """

    sides: tuple[Side, Side]
    probabilities: bool
    shared: bool
    forked: bool
    joint: str | None = None
    axis: int = -1
    meanings: list[tuple[Kind, bool]] = attrs.Factory(list)

    def check(self, kinds: list[Kind]) -> None:
        """Refuse outputs on different scales. Undeclared raw numbers may be logits or values."""
        if self.probabilities:
            if plain := {"values", "embedding"} & set(kinds):
                raise ModelError(f"An output of kind {plain.pop()!r} has no probabilities.")
        elif kinds[0] != kinds[1] and (all(s.kind for s in self.sides) or {*kinds} & {*_SQUASHED}):
            raise ModelError(
                f"Cannot subtract {kinds[1]} from {kinds[0]}. For two classifiers, use "
                "gw.difference(a, b, probabilities=True). If a kind is wrong, say the right one "
                "with gw.wrap(model, kind=...)."
            )

    def __call__(self, module: Any, x: Any) -> dict[str, Tensor]:
        """Run both sides, and subtract."""
        if self.forked and not (isinstance(x, dict) and tuple(x) == _SIDES):
            raise ModelError("Each side has its own preprocess=, so load it with base=a - b.")
        modules = [module if self.shared else module[name] for name in _SIDES]
        inputs = [x[name] if self.forked else x for name in _SIDES]
        cut = (name for name in _JOINTS if not self.shared and module[name] in CUTS.get())
        joint = next(cut, self.joint)
        answers = self._joined(module, inputs, joint) if joint else (None, None)
        watcher, values, returned = Watcher(), list[Tensor](), None
        with contextlib.nullcontext() if self.meanings else watcher:
            for side, part, given, answer in zip(self.sides, modules, inputs, answers, strict=True):
                if not (self.shared and values):
                    returned = side.run(part, given, joint, answer)
                values.append(Output(side.select).read(returned, tree.count(x)))
        if not self.meanings:
            seen = zip(self.sides, map(watcher.meaning, modules, values), strict=True)
            meanings = [
                (s.kind or kind, many and not s.kind if s.multilabel is None else s.multilabel)
                for s, (kind, many) in seen
            ]
            self.check([kind for kind, _ in meanings])
            self.meanings[:] = meanings
        a, b = values
        if (a.shape[1:] or (1,)) != (b.shape[1:] or (1,)):
            raise ModelError(
                f"The outputs differ in shape: {tuple(a.shape[1:])} a row against "
                f"{tuple(b.shape[1:])}. Choose matching ones with gw.wrap(model, outputs=...)."
            )
        if self.probabilities:
            a, b = (_probabilities(v, *m) for v, m in zip(values, self.meanings, strict=True))
        a, b = (value if value.is_floating_point() else value.float() for value in (a, b))
        return {"difference": a - b.reshape_as(a)}

    def _joined(self, module: Any, inputs: list[Any], joint: str) -> list[Callable[[Any], Any]]:
        """Pass both sides' activations, channel after channel, through the joint layer."""
        sides = zip(self.sides, _SIDES, inputs, strict=True)
        parts = [side.until(module[name], given, joint) for side, name, given in sides]
        axis = self.axis if joint == "feature_map" else -1
        if len({part.movedim(axis, -1).shape[:-1] for part in parts}) > 1:
            shapes = " and ".join(str(tuple(part.shape[1:])) for part in parts)
            raise LayerError(f"Cannot join a {joint} of shapes {shapes}. Choose one, with layer=.")
        halves = module[joint](torch.cat(parts, axis)).tensor_split([parts[0].shape[axis]], axis)

        def answer(half: Tensor, output: Any) -> Any:
            tensors = tree.leaves(output)
            tensors[activation(output) or 0] = half.clone()
            return tree.rebuild(output, tensors)

        return [functools.partial(answer, half) for half in halves]


def _probabilities(value: Tensor, kind: Kind, multilabel: bool) -> Tensor:
    """Convert, keeping the shape: a single logit gives the probability of its class 1."""
    converted = Output(kind=kind, multilabel=multilabel).probabilities(value)
    return converted if converted.shape == value.shape else converted[..., 1].reshape_as(value)


@saveable("glasswork.difference")
@attrs.frozen(eq=False, repr=False, slots=False)
class Difference(Model):
    """One model's output less another's. `"embedding"` and `"feature_map"` cut both at once."""

    def __attrs_post_init__(self) -> None:
        if isinstance(self.call, Subtraction):
            axis = 1 if self.hints.layout == "channels_first" else -1
            if axis != self.call.axis:
                object.__setattr__(self, "call", attrs.evolve(self.call, axis=axis))
