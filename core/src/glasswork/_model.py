"""The one thing that every method takes."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeVar, runtime_checkable

import attrs
import torch
from torch import Tensor, nn

from glasswork import _isolate, _layers, tree
from glasswork._batching import Cache, Observed, gathered, rows_for
from glasswork._columns import Columns
from glasswork._data import Data
from glasswork._errors import DataError, ModelError, SettingsError, unknown
from glasswork._forward import (
    Call,
    Preprocessor,
    Route,
    Watcher,
    as_tensors,
    holds_images,
    raw_items,
)
from glasswork._hints import Hints
from glasswork._outputs import Kind, Output
from glasswork._provenance import Provenance, fingerprint
from glasswork._results import Explanation
from glasswork._rows import select
from glasswork._saveable import saveable
from glasswork._split import Half, Splitter, State

if TYPE_CHECKING:
    import networkx as nx

T = TypeVar("T")

_MOST_ROWS_A_BATCH, _MOST_TEXTS_A_BATCH = 1024, 64


@saveable("glasswork.model")
@attrs.frozen(eq=False, repr=False, slots=False)
class Model:
    """A module, with what is needed to feed it and to read its outputs. Made by `wrap`.

    Every pass runs on a copy of the module's structure, in eval mode, so the module is never
    changed. A plugin's fitted model is a subclass that keeps all of its weights in `module`.

    Attributes:
        module: The plain `nn.Module`.
        outputs: The named outputs. The first is the default.
        call: `call(module, x)` runs the module, if passing `x` as its arguments does not.
        reader: Turns a list of texts or images into tensors. With the attribute `reads_all` it is
            given every form of input, and with a method `tokens(ids)` it spells token ids.
        transform: Preprocessing of tensors that counts as part of the model.
        columns: The columns that the model takes from a data frame.
        hints: Defaults for methods.
        batch_size: The most rows in one pass. By default it is chosen for speed.
        report: What the fit or edit that made this model found.
        provenance: Which method made this model.
    """

    module: nn.Module
    outputs: Mapping[str, Output] = attrs.field(factory=lambda: {"output": Output()}, kw_only=True)
    call: Call | None = attrs.field(default=None, kw_only=True)
    reader: Callable[[list[Any]], Any] | None = attrs.field(default=None, kw_only=True)
    transform: Callable[[Any], Any] | None = attrs.field(default=None, kw_only=True)
    columns: Columns | None = attrs.field(default=None, kw_only=True)
    hints: Hints = attrs.field(default=Hints(), kw_only=True)
    batch_size: int | None = attrs.field(default=None, kw_only=True)
    report: Explanation | None = attrs.field(default=None, kw_only=True)
    provenance: Provenance | None = attrs.field(default=None, kw_only=True)
    _role: Literal["users", "trainable", "view"] = attrs.field(default="users", kw_only=True)
    _observed: Observed = attrs.field(factory=Observed, kw_only=True)
    _cache: tuple[Cache, Hashable] | None = attrs.field(default=None, kw_only=True)
    _memo: dict[Hashable, Any] = attrs.field(factory=dict, init=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.module).__name__} -> {', '.join(self.outputs)})"

    def replace(self, **changes: Any) -> Self:
        """Return the model with some fields changed."""
        if changes.keys() & {"module", "outputs", "call", "transform"}:
            changes = {"observed": Observed(), "cache": None, **changes}
        if "module" in changes and self._role == "view":
            changes = {"role": "users", **changes}
        return attrs.evolve(self, **changes)

    def recast(self, cls: type[T], **changes: Any) -> T:
        """Return the model as another class, such as a plugin's own, with some fields changed."""
        changed = self.replace(**{k: v for k, v in changes.items() if k in _FIELDS})
        return cls(**{**changes, **{a: getattr(changed, n) for a, n in _FIELDS.items()}})

    def isolated(self) -> Self:
        """Return a view that shares the weights, on whose `module` hooks may be set freely."""
        if self._role == "view":
            return self
        trains, batched = self._role == "trainable", self.batch_size != 1
        module = _isolate.view(self.module, gradients=trains, batched=batched)
        inside = self.transform
        inside = _isolate.view(inside, batched=batched) if isinstance(inside, nn.Module) else inside
        return attrs.evolve(self, module=module, transform=inside, role="view")

    def copy(self, device: str | torch.device | None = None) -> Self:
        """Return a model with weights of its own, untied, which gradients of its passes reach."""

        def convert(tensor: Tensor) -> Tensor:
            copied = tensor.detach().to(device or tensor.device, copy=True)
            if isinstance(tensor, nn.Parameter):
                return nn.Parameter(copied, tensor.requires_grad)
            return copied

        inside = self.transform
        inside = _isolate.duplicate(inside, convert) if isinstance(inside, nn.Module) else inside
        module = _isolate.duplicate(self.module, convert).eval()
        return attrs.evolve(self, module=module, transform=inside, role="trainable", cache=None)

    def to(self, device: str | torch.device) -> Self:
        """Return a copy on another device."""
        return attrs.evolve(self.copy(usable(device)), role="users", observed=Observed())

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something once for an isolated view, such as set-up that all batches share."""
        if self._role != "view":
            return compute()
        if key not in self._memo:
            self._memo[key] = compute()
        value: T = self._memo[key]
        return value

    def _weight(self) -> Tensor | None:
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        return self.remember("weight", lambda: next(filter(torch.is_floating_point, tensors), None))

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return torch.device("cpu") if (weight := self._weight()) is None else weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type of the weights."""
        return torch.get_default_dtype() if (weight := self._weight()) is None else weight.dtype

    @property
    def spec(self) -> Output:
        """The default output. An undeclared `kind` is filled in once a pass has shown it."""
        return self._observed.outputs.get(*next(iter(self.outputs.items())))

    @property
    def kind(self) -> Kind | None:
        """What the default output's numbers are, or None until a first pass has shown it."""
        return self.spec.kind

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The names along the default output's last axis."""
        return self.spec.classes

    def fingerprint(self) -> str:
        """Hash the weights and buffers."""
        return fingerprint(self.module)

    def output(self, name: str) -> "Model":
        """Return one output as a Model. Any key or field that the module returns will do."""
        if name not in self.outputs and (len(self.outputs) > 1 or self.call is not None):
            raise ModelError(unknown("output", name, self.outputs))
        outputs = {name: self.outputs.get(name, Output(name))}
        return self.recast(Model, outputs=outputs, report=None, cache=self._scoped("output", name))

    def __sub__(self, other: "Model") -> "Model":
        """Return the difference of the two default outputs as a Model. See `difference`."""
        from glasswork._difference import difference

        return difference(self, other)

    def _scoped(self, *scope: Hashable) -> tuple[Cache, Hashable] | None:
        return self._cache and (self._cache[0], (self._cache[1], scope))

    def prepare(self, x: Any) -> Any:
        """Turn rows that are in memory into tensors on the model's device, in its dtype."""
        if getattr(self.reader, "reads_all", False):
            x = self.reader(x)  # type: ignore[misc]
        items = raw_items(x)
        if self.reader is not None and (items or holds_images(x)):
            x = self.reader(items or list(x))
        elif items and isinstance(self.transform, Preprocessor):
            x = self.transform.read(items)
        elif items:
            raise DataError(
                "x holds texts or images, which this model cannot read. Give its tokenizer, "
                "processor or transform to gw.wrap, as preprocess=. If x is a path, read the file."
            )
        layers = self.module.modules()
        x = as_tensors(x, self.columns, lambda: any(isinstance(m, _EMBEDDINGS) for m in layers))
        if not tree.leaves(x):
            raise DataError(f"x holds no numbers: it is {type(x).__name__}.")
        weight = self._weight()
        if weight is None:
            return x
        device, dtype = weight.device, weight.dtype
        return tree.apply(lambda t: t.to(device, dtype if t.is_floating_point() else None), x)

    def batches(self, data: Any, rows: int | None = None) -> Iterator[Data]:
        """Yield the data in batches of bounded size, or of `rows`, each with its `x` prepared."""
        data = Data.of(data)
        for batch in data.batches(rows or self._batch_rows(data)):
            yield batch.replace(x=self.prepare(batch.x))

    def _batch_rows(self, data: Data) -> int:
        if data.size is None or data.size == 1:
            return 32
        first = next(data.batches(1)).x if data.streamed else select(data.x, slice(1))
        most = _MOST_TEXTS_A_BATCH if raw_items(first) else _MOST_ROWS_A_BATCH
        return min(rows_for(self.prepare(first)), most)

    def forward(self, x: Any) -> Tensor:
        """Run one differentiable pass on prepared rows, and return the default output."""
        return self._pass(x)[1]

    def _pass(self, x: Any) -> tuple[Any, Tensor]:
        model, observed = self.isolated(), self._observed
        route = Route(model.transform, self.call, self.outputs)
        name, output = next(iter(self.outputs.items()))
        key, rows = tree.shapes(x), tree.count(x)
        x = tree.apply(Tensor.clone, x)  # The module may change its input in place.
        if key in observed.largest:
            return (returned := route.returned(model.module, x)), output.read(returned, rows)
        with Watcher() as watcher:
            returned = route.returned(model.module, x)
            value = output.read(returned, rows)
        observed.outputs[name] = output.settled(value, *watcher.meaning(model.module, value))
        inputs = max(leaf.numel() for leaf in tree.leaves(x))
        observed.largest[key] = max(watcher.largest, inputs) // rows
        return returned, value

    def tap(
        self,
        x: Any,
        layers: Sequence[str],
        keep: Callable[[str, Tensor], T],
        module: nn.Module | None = None,
    ) -> tuple[dict[str, Tensor], dict[str, T]]:
        """Run one pass on prepared rows. Give every output, and `keep(layer, activation)` by layer.

        `keep` sees the tensor as the layer made it, and must copy what it keeps. Inside a `call`,
        pass the `module` that it was given, which is then run as it is.
        """
        route = Route(None, self.call, self.outputs)
        if module is None:
            view = self.isolated()
            module, x = view.module, tree.apply(Tensor.clone, x)
            route = attrs.evolve(route, transform=view.transform)
        return _layers.tap(module, lambda: route(module, x), layers, keep)

    def in_batches(self, function: Callable[[slice], T], count: int, like: Any) -> Iterator[T]:
        """Yield `function(rows)` for slices of `range(count)`, as many rows as suit one pass.

        `function` builds inputs for its rows, shaped as the rows of `like`, and calls `forward`.
        If the model refuses them or runs out of memory, it is called again with fewer.
        """
        return self._observed.in_batches(function, count, like, self.batch_size)

    def _collect(self, x: Any, part: Literal[0, 1]) -> Any:
        """Run prepared rows in batches, and join a body's states (0) or the outputs (1)."""

        def compute() -> Any:
            parts = self.in_batches(lambda r: self._pass(tree.take(x, r))[part], tree.count(x), x)
            join: Any = tree.concat if part else State.concat
            return gathered(parts, join)

        if self._cache is None or any(leaf.requires_grad for leaf in tree.leaves(x)):
            return compute()
        return self._cache[0].get((self._cache[1], part), x, compute)

    def __call__(self, x: Any) -> Any:
        """Return the default output, computed in batches. Gradients reach `x`."""
        model = self.isolated()
        if isinstance(x, Tensor) and x.ndim and len(x) and model.reader is None and model._holds(x):
            return model._collect(x, 1)
        return gathered((model._collect(b.x, 1) for b in model.batches(x)), tree.concat)

    def _holds(self, x: Tensor) -> bool:
        return (w := self._weight()) is not None and (w.device, w.dtype) == (x.device, x.dtype)

    def predict(self, x: Any) -> Tensor:
        """Return the default output, computed in batches, without gradients."""
        with torch.no_grad():
            output: Tensor = Model.__call__(self, x)
        return output

    def probabilities(self, x: Any) -> Tensor:
        """Return class probabilities, (N, classes), whatever the kind of output."""
        output = self.predict(x)
        return self.spec.probabilities(output)

    def layers(self) -> list[str]:
        """List the layers by dotted name."""
        return _layers.names(self.isolated().module)

    def trace(self, x: Any) -> list[_layers.LayerCall]:
        """List each call of each layer for the first row of `x`, in the order of finishing."""
        model = self.isolated()
        first = model.prepare(next(Data.of(x).batches(1)).x)
        return _layers.trace(model.module, model.forward, first)

    def graph(self, x: Any) -> "nx.DiGraph[str]":
        """Return the flow from `"input"` through the innermost layers to `"output"`."""
        return _layers.graph(self.trace(x))

    def split(self, layer: str) -> tuple["Body", "Model"]:
        """Cut the model after a layer: `"name"`, or `"name#1"` for its second call in a pass."""
        model = self.isolated()
        _layers.locate(model.module, layer)
        return model.remember(("split", layer), lambda: self._halves(model, layer))

    def _halves(self, view: "Model", layer: str) -> tuple["Body", "Model"]:
        splitter = Splitter(layer, Route(view.transform, self.call, self.outputs))
        shared: dict[str, Any] = {"transform": None, "report": None}
        own = view.transform.read if isinstance(view.transform, Preprocessor) else None
        body = self.recast(
            Body,
            call=Half(splitter, head=False),
            outputs={"activation": Output("value", "values")},
            reader=self.reader or own,
            cache=self._scoped("body", layer),
            **shared,
        )
        head = self.recast(
            Model,
            call=Half(splitter, head=True),
            outputs={k: attrs.evolve(v, select=k) for k, v in self.outputs.items()},
            reader=None,
            columns=None,
            hints=Hints(feature_map=self.hints.feature_map, layout=self.hints.layout),
            **shared,
        )
        return body, head


_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_FIELDS = {str(field.alias): field.name for field in attrs.fields(Model) if field.init}


@saveable("glasswork.body")
@attrs.frozen(eq=False, repr=False, slots=False)
class Body(Model):
    """The half of a model up to a layer. `predict` gives the activation alone."""

    def __call__(self, x: Any) -> State:
        """Return the state at the cut, for the head."""
        model, data = self.isolated(), Data.of(x)
        if not data.streamed and isinstance(next(iter(raw_items(data.x) or [None])), str):
            data = Data(model.prepare(data.x))  # Together, so that all texts are padded alike.
        states: Iterator[State] = (model._collect(b.x, 0) for b in model.batches(data))
        return gathered(states, State.concat)


@runtime_checkable
class Intervenable(Protocol):
    """A Model with the outputs `target` and `concepts`, whose concepts can be corrected."""

    def intervene(self, x: Any, concepts: Any) -> Tensor:
        """Return the prediction, had the concepts been as given.

        `concepts` maps names to values, or is an (N, K) array with NaN for "leave alone".
        """


def usable(device: str | torch.device) -> torch.device:
    """Check that a device exists on this machine."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise SettingsError(f"device={device!r} cannot be used: {error}") from error
