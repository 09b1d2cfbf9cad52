"""What TCAV and CAR share: their settings, the reading of rows, and the table of scores."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_concepts.examples import FEWEST, Concept, Examples
from glasswork_concepts.layer import Block, Layer
from glasswork_concepts.significance import shuffled

if TYPE_CHECKING:
    import pandas as pd


@attrs.frozen(kw_only=True, eq=False)
class ConceptExplainer(gw.Explainer):
    """An explainer that learns concepts in a layer from examples, and scores them for each class.

    Attributes:
        differentiates: Whether it needs the targets' gradients.
    """

    rowwise = False
    differentiates: ClassVar[bool]

    examples: gw.Data | Mapping[str, gw.Data | Any] | None = gw.setting(
        None,
        "Sets of inputs by concept name, or a gw.Data with concept labels. By default the "
        "explained rows' own labels.",
    )
    negatives: gw.Data | Any = gw.setting(
        None, "Inputs without the concepts, for sets by name. By default the other sets."
    )
    layer: str | None = gw.setting(None, "Where to look. By default the last hidden layer.")
    pool: bool = gw.setting(True, "Average a feature map or a sequence over its positions.")
    target: Any = gw.setting(
        None, "One class for all rows, or a list with each row's. By default the predicted."
    )
    targets: Any = gw.setting(None, "Several classes for every row, or 'all'.")
    samples: int = gw.setting(
        250, "The most examples with a concept, and without.", at_least=FEWEST, at_most=2000
    )
    permutations: int = gw.setting(
        999, "The shuffles of the labels in the test.", at_least=19, at_most=10_000
    )
    confidence: float = gw.setting(
        0.95, "The chance that no meaningless concept at all is significant.", above=0, below=1
    )
    seed: int = gw.setting(0, "Seeds the choice of examples and the shuffles.", at_least=0)

    def study(self, model: gw.Model, data: gw.Data) -> "Study":
        """Choose the examples and read them. The explained rows are read as they are needed."""
        if round((1 - self.confidence) * (1 + self.permutations), 6) < 1:
            raise gw.SettingsError(
                f"With {self.permutations} permutations nothing can be significant at a confidence "
                f"of {self.confidence}. Raise permutations."
            )
        examples, layer = self._examples(data), Layer.of(model, data, self.layer, self.pool)
        if self.differentiates and "bypassed" in layer.notes:
            raise gw.LayerError(
                "No hidden layer lies on every path to the output, so a derivative in any one "
                "tells only part of what the model does. Choose one with layer=, such as "
                f"{layer.site.layer!r}."
            )
        blocks: Iterable[Block] = layer.blocks(data, self.target, self.targets, self.differentiates)
        own = examples.sources[0] is data
        if own and self.targets is None and len(data) <= 2 * len(examples.rows):
            blocks = list(blocks)  # Most rows are examples, so one reading serves both uses.
            features = _joined([block.features for block in blocks])[examples.rows]
        else:
            features = _joined(list(layer.features(examples.parts(), len(examples.rows))))
        if (features == features[0]).all():
            raise gw.LayerError(f"Layer {layer.site.layer!r} is the same for all examples.")
        return Study(self, layer, examples, features, blocks, own)

    def _examples(self, data: gw.Data) -> Examples:
        if isinstance(self.examples, Mapping):
            return Examples.from_sets(self.examples, self.negatives, self.samples, self.seed)
        if self.negatives is not None:
            raise gw.SettingsError("negatives= goes with sets by name, as examples={name: inputs}.")
        labelled = data if self.examples is None else gw.Data.of(self.examples)
        return Examples.from_table(labelled, self.samples, self.seed)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([kit.require_width(part, parts[0].shape[1]) for part in parts])


@attrs.define(eq=False)
class Study:
    """One run, which gathers a value for each explained row and concept.

    Attributes:
        method: The explainer.
        layer: Where it looks.
        examples: The concepts' examples.
        features: (M, C) their activations.
        blocks: The explained rows.
        own: Whether the examples were chosen among those.
        names: The classes seen so far, by number.
    """

    method: ConceptExplainer
    layer: Layer
    examples: Examples
    features: Tensor
    blocks: Iterable[Block]
    own: bool
    names: dict[int, str] = attrs.Factory(dict)
    _ids: list[Any] = attrs.Factory(list)
    _classes: list[Tensor] = attrs.Factory(list)

    def labelled(self) -> Iterator[tuple[Concept, Tensor]]:
        """Yield each concept with its labels and their shuffles, (1 + permutations, n)."""
        rng = np.random.default_rng([self.method.seed, 1])
        with gw.progress("concepts", len(self.examples.concepts)) as advance:
            for concept in self.examples.concepts:
                yield concept, shuffled(concept, self.method.permutations, rng)
                advance(1)

    def rows(self) -> Iterator[Block]:
        """Yield the explained rows, noting their ids and classes."""
        for block in self.blocks:
            kit.require_width(block.features, self.features.shape[1])
            self._ids.append(block.ids)
            self._classes.append(block.classes)
            self.names |= block.names
            yield block

    def means(self, values: Tensor) -> Tensor:
        """Average (N, T or 1, K) values over each class's rows, to (K, classes)."""
        classes = torch.cat(self._classes)
        _, group, rows = classes.ravel().unique(return_inverse=True, return_counts=True)
        flat = values.double().expand(-1, classes.shape[1], -1).flatten(0, 1)
        return flat.new_zeros(len(rows), flat.shape[1]).index_add_(0, group, flat).T.div(rows)

    def fields(self, values: Tensor, accuracy: list[float], **diagnostics: Any) -> dict[str, Any]:
        """Give the fields of `Scores`, from (N, T or 1, K) values."""
        concepts, classes = self.examples.concepts, torch.cat(self._classes)
        sizes = [(int(c.present.sum()), int((~c.present).sum())) for c in concepts]
        return {
            "dims": ("concept", "class"),
            "ids": np.concatenate(self._ids),
            "target": classes.squeeze(1),
            "concepts": tuple(concept.name for concept in concepts),
            "classes": tuple(name for _, name in sorted(self.names.items())),
            "scores": self.means(values > 0),
            "values": values.squeeze(1),
            "rows": classes.unique(return_counts=True)[1],
            "accuracy": torch.tensor(accuracy, device="cpu"),
            "examples": torch.tensor(sizes, device="cpu"),
            "confidence": self.method.confidence,
            "diagnostics": {
                **self.layer.notes,
                "lowest_accuracy": min(accuracy),
                "fewest_examples": min(map(min, sizes)),
                **self.examples.notes,
                **diagnostics,
            },
        }


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Scores(gw.Explanation):
    """A score for each of K concepts and each class.

    Attributes:
        concepts: The concepts' names.
        classes: The names of the classes that occur.
        scores: (K, classes) the share of a class's rows whose value is above 0.
        values: (rows, K) each row's value for each concept.
        rows: (classes,) the number of rows behind each class's scores.
        accuracy: (K,) the held-out balanced accuracy with which the layer tells each concept.
        examples: (K, 2) the examples used, with the concept and without.
        p_values: Of each test on its own.
        adjusted: The p-values, adjusted for all tests in this result.
        confidence: The level of `significant`.
    """

    concepts: tuple[str, ...]
    classes: tuple[str, ...]
    scores: Tensor
    values: Tensor
    rows: Tensor
    accuracy: Tensor
    examples: Tensor
    p_values: Tensor
    adjusted: Tensor
    confidence: float

    @property
    def significant(self) -> Tensor:
        """Whether each adjusted p-value is within `1 - confidence`."""
        return self.adjusted <= 1 - self.confidence + 1e-12

    def to_frame(self) -> "pd.DataFrame":
        """Return a line for each concept and class."""
        import pandas as pd

        columns = {
            "score": self.scores,
            "p_value": self.p_values,
            "adjusted": self.adjusted,
            "significant": self.significant,
            "accuracy": self.accuracy,
            "rows": self.rows.expand_as(self.scores),
        }
        cells = {
            name: column.reshape(len(self.concepts), -1).expand_as(self.scores).ravel().numpy()
            for name, column in columns.items()
        }
        index = pd.MultiIndex.from_product([self.concepts, self.classes], names=self.dims)
        return pd.DataFrame(cells, index)
