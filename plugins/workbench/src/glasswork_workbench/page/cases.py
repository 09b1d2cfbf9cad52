"""A model's reading of one case, which can be corrected without the input."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import attrs
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import glasswork as gw
from glasswork import kit
from glasswork_workbench.cells import read_number
from glasswork_workbench.page import inputs
from glasswork_workbench.page.inputs import Input

_MOST_GROUPS, _MOST_CLASSES, _MOST_RANKED = 4, 5, 3
_NO_HISTOGRAMS = kit.Histograms((), torch.empty(0, 0), torch.empty(0, 0, 0))


@attrs.frozen(eq=False)
class Subject:
    """The model that the page serves.

    Attributes:
        model: A view of it. Only one thread may run it.
        concept_output: Its output `concepts`, for the thread that attributes.
        inputs: Its modalities.
        concepts: Its concepts. Those of a model that does not describe them are binary.
    """

    model: gw.Model
    concept_output: gw.Model
    inputs: tuple[Input, ...]
    concepts: kit.Concepts
    _views: dict[Hashable, gw.Model] = attrs.field(factory=dict, init=False)

    @classmethod
    def of(cls, model: gw.Model) -> Self:
        """Check a model, and try it once, which also spares the first case any set-up."""
        outputs = model.outputs if isinstance(model, gw.Model) else {}
        if not isinstance(model, gw.Intervenable) or not {"target", "concepts"} <= set(outputs):
            raise gw.ModelError(
                "The page needs a model whose concepts can be corrected. Fit a concept_bottleneck, "
                "or edit this model with concept_probe."
            )
        if outputs["target"].kind == "embedding":
            raise gw.ModelError("This model gives an embedding, so the page has no prediction.")
        if isinstance(model, kit.ConceptModel):
            concepts = model.concepts
        elif names := outputs["concepts"].classes:
            concepts = kit.Concepts(tuple(kit.Label(name, "binary", (0, 1)) for name in names))
        else:
            raise gw.ModelError("Name the columns of the model's output 'concepts' with classes=.")
        self = cls(model.isolated(), model.output("concepts"), inputs.inputs_of(model), concepts)
        return self._tried()

    def _tried(self) -> Self:
        """Run a made-up case. A first linear layer suggests a table, which this may disprove."""
        try:
            if all(views := [one.example() for one in self.inputs]):
                self._intervener(inputs.prepared(self.model, self.inputs, views))[0]({})
        except gw.GlassworkError:
            only, *others = self.inputs
            if not others and only.kind == "table" and only.front.columns is None:
                return attrs.evolve(self, inputs=(Input(only.name, only.several, only.front),))
        return self

    def describe(self) -> dict[str, Any]:
        """Tell the browser about the model."""
        encoded = getattr(self.model.report, "encoded", self.concepts.names)
        made = self.model.provenance.method.replace("_", " ") if self.model.provenance else None
        count = len(self.concepts)
        return {
            "about": " · ".join(filter(None, [made, f"{count} concept{'s' * (count > 1)}"])),
            "inputs": [one.describe() for one in self.inputs],
            "limits": {"bytes": inputs.MOST_BYTES, "views": inputs.MOST_VIEWS},
            "concepts": [
                {
                    "name": label.name,
                    "kind": label.kind,
                    "levels": _levels(label),
                    "start": self.concepts.span(label.name).start,
                    "weak": label.name not in encoded,
                }
                for label in self.concepts.labels
            ],
        }

    def concept_view(self, x: Any) -> gw.Model:
        """Give a view of `concept_output`. What methods set up on it is kept for one shape."""
        if (shapes := gw.tree.shapes(x)) not in self._views:
            self._views.clear()
            self._views[shapes] = self.concept_output.isolated()
        return self._views[shapes]

    def _intervener(self, x: Any) -> tuple[kit.Intervener, gw.Model]:
        """Run the model up to its concepts. Also give the model that describes its target."""
        if isinstance(self.model, kit.ConceptModel):
            return self.model.intervener(x), self.model
        (target := self.model.output("target")).predict(x)  # Shows the kind, if it is undeclared.
        said = self.model.output("concepts").predict(x).reshape(1, -1)
        return _Whole(self.model, x, said), target

    @torch.no_grad()
    def open(self, entries: Any) -> "Case":
        """Read a case as a browser sent it."""
        x = inputs.prepared(self.model, self.inputs, inputs.read_case(self.inputs, entries))
        rows, target = self._intervener(x)
        plain = _readable(target.spec, rows({}))
        if not (plain.isfinite().all() and rows.concepts.isfinite().all()):
            gaps = any(leaf.isnan().any() for leaf in gw.tree.leaves(x))
            advice = "It needs every value." if gaps else "Look for a value that is out of range."
            raise gw.DataError(f"The model gives no number for this case. {advice}")
        return Case(self, rows, target.spec, plain)


@attrs.frozen(eq=False)
class Case:
    """What is kept of a case: the model's state at its concepts, and its plain prediction."""

    subject: Subject
    rows: kit.Intervener
    spec: gw.Output
    plain: Tensor

    @property
    def _histograms(self) -> kit.Histograms:
        return getattr(self.subject.model, "histograms", _NO_HISTOGRAMS)

    @property
    def _classes(self) -> list[str]:
        label, count = getattr(self.subject.model, "label", None), len(self.plain)
        if self.spec.kind == "values" and count == 1:
            return [(self.spec.classes or ["Predicted value"])[0]]
        word = "Output" if self.spec.kind == "values" else "Class"
        known = (self.spec.classes, label and label.classes, tuple(map(str, range(count))))
        names = next(names for names in known if names and len(names) == count)
        return [f"{word} {name}" if name.isdigit() else name for name in names]

    def _colours(self, count: int) -> dict[int, str]:
        """Colour each of a few classes, or the two likeliest of many."""
        chosen = list(range(count))
        if count > _MOST_GROUPS:
            chosen = self.plain.topk(2).indices.tolist() if count == len(self.plain) else []
        return {position: f"c{i}" for i, position in enumerate(chosen)}

    def describe(self) -> dict[str, Any]:
        """Give the concepts, the training histograms and the prediction."""
        names, counts = list(self._histograms.classes), self._histograms.counts
        if len(names) == len(self.plain) > 1 and self.spec.kind != "values":
            names = self._classes
        colours = self._colours(len(names))
        groups = [(names[c], colour, counts[:, c]) for c, colour in colours.items()]
        if rest := [c for c in range(len(names)) if c not in colours]:
            groups.append(("other classes" if colours else "all", "rest", counts[:, rest].sum(1)))
        return {
            "values": self.rows.concepts[0].tolist(),
            "edges": self._histograms.edges.tolist(),
            "groups": [
                {"name": n, "colour": c, "counts": t.tolist()} for n, c, t in groups if t.any()
            ],
            "prediction": self._prediction(self.plain),
        }

    def _prediction(self, now: Tensor) -> dict[str, Any]:
        names, colours, shown = self._classes, self._colours(len(now)), list(range(len(now)))
        kind = "multilabel" if self.spec.multilabel and len(now) > 2 else "classes"
        if self.spec.kind == "values":
            kind = "values"
        elif len(now) > _MOST_CLASSES:
            likeliest = [*now.topk(_MOST_CLASSES).indices.tolist(), int(self.plain.argmax())]
            shown = list(dict.fromkeys(likeliest))
        rows = [
            {
                "name": names[c],
                "now": float(now[c]),
                "before": float(self.plain[c]),
                "colour": colours.get(c, "rest"),
            }
            for c in shown
        ]
        return {"kind": kind, "rows": rows}

    def _values(self, codes: Mapping[int, float]) -> Tensor:
        concepts = self.subject.concepts
        row = [codes.get(k, math.nan) for k in range(len(concepts))]
        return concepts.spread(torch.tensor([row], dtype=torch.float32, device="cpu"))

    @torch.no_grad()
    def correct(self, given: Any) -> dict[str, Any]:
        """Give the prediction under corrections, and those as they were understood."""
        codes = _codes(self.subject.concepts, given)
        now = _readable(self.spec, self.rows(self._values(codes))) if codes else self.plain
        if not now.isfinite().all():
            raise gw.DataError("The model gives no number for that value.")
        return {"given": codes, "prediction": self._prediction(now)}

    def rank(self, given: Any, wanted: Callable[[], bool]) -> list[dict[str, Any]] | None:
        """List the concepts to check next, or give None as soon as that is not `wanted()`."""
        if not any(method.name == "next_concept" for method in gw.methods()):
            raise gw.PluginError("Install the interventions plugin to see what to check next.")
        concepts = self.subject.concepts
        opened = _Opened(
            nn.Identity(),
            outputs={"target": self.spec},
            concepts=concepts,
            histograms=_NO_HISTOGRAMS,
            rows=self.rows,
        )
        known = self._values(_codes(concepts, given))
        try:
            with _While(wanted):
                found: Any = gw.explain("next_concept", opened, torch.zeros(1, 1), known=known)
        except _Unwanted:
            return None
        best = found.values[0].nan_to_num(0).topk(min(_MOST_RANKED, len(concepts)))
        pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return [{"concept": k, "change": change} for k, change in pairs if change > 0]


@attrs.frozen(eq=False)
class _Whole:
    """The intervener of a model that offers only `intervene`, and so runs whole each time."""

    model: Any
    x: Any
    concepts: Tensor

    def __call__(self, concepts: Any) -> Tensor:
        given = concepts if len(concepts) else torch.full_like(self.concepts, torch.nan)
        output: Tensor = self.model.intervene(self.x, given.to(self.concepts))
        return output


class _Unwanted(BaseException):
    """Ends a pass as Ctrl-C would, so that nothing takes it for a failure of the model."""


class _While(TorchFunctionMode):
    """Stops this thread's work at its next operation on a tensor, once that is not `wanted()`."""

    def __init__(self, wanted: Callable[[], bool]) -> None:
        super().__init__()
        self.wanted = wanted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Tensor) and not self.wanted():
            self.wanted = lambda: True  # Cleaning up may need tensors too.
            raise _Unwanted
        return func(*args, **(kwargs or {}))


@attrs.frozen(eq=False, repr=False, slots=False, kw_only=True)
class _Opened(kit.ConceptModel):
    """An open case as a model, so that a method can intervene on it without running the body."""

    rows: kit.Intervener

    def intervener(self, x: Any) -> kit.Intervener:
        return self.rows


def _readable(spec: gw.Output, output: Tensor) -> Tensor:
    """Give one row's class probabilities, or its values."""
    if output.ndim > 2:
        shape = tuple(output.shape[1:])
        raise gw.ModelError(f"The page shows classes or numbers, but the model predicts {shape}.")
    output = output.float().cpu()
    return (output if spec.kind == "values" else spec.probabilities(output)).flatten()


def _levels(label: kit.Label) -> list[str]:
    """Name a concept's levels. A binary one that was labelled with numbers is a question."""
    asked = label.kind == "binary" and label.levels in ((0, 1), (-1, 1))
    return ["no", "yes"] if asked else list(label.classes or ())


def _codes(concepts: kit.Concepts, given: Any) -> dict[int, float]:
    """Read corrections by position: a probability, a level's position, or a typed number."""
    positions = {str(k): k for k in range(len(concepts))}
    if not isinstance(given, dict) or not given.keys() <= positions.keys():
        raise gw.DataError("The corrections do not fit this model. Reload the page.")
    codes = {}
    for key, entry in given.items():
        label = concepts.labels[positions[key]]
        if math.isnan(code := read_number("" if entry is None else str(entry), label.name)):
            continue
        allowed = {
            "binary": 0 <= code <= 1,
            "categorical": code in range(label.width),
            "continuous": abs(code) < 1e30,
        }
        if not allowed[label.kind]:
            raise gw.DataError(f"{label.name} cannot be {code:g}.")
        codes[positions[key]] = code
    return codes
