"""Testing with concept activation vectors."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs
import torch
from torch import Tensor
from torch.nn import functional as F

import glasswork as gw
from glasswork_concepts.classifier import Classifier
from glasswork_concepts.examples import Concept
from glasswork_concepts.significance import Tests
from glasswork_concepts.study import ConceptExplainer, Scores, Study

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@gw.saveable("concepts.sensitivities")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Sensitivities(Scores):
    """TCAV scores. A row's value is its target's derivative along a concept's vector.

    The p-values are (K, classes). With several `targets`, `values` is (rows, targets, K).

    Attributes:
        vectors: (K, channels) the concept activation vectors, of length 1.
        sensitivity: (K, classes) the mean of the values.
    """

    vectors: Tensor
    sensitivity: Tensor

    def to_frame(self) -> "pd.DataFrame":
        """Return a line for each concept and class."""
        frame = super().to_frame()
        frame.insert(1, "sensitivity", self.sensitivity.ravel().numpy())
        return frame

    def draw(self, figure: "Figure", *, top: int = 25) -> None:
        """Draw the scores of up to `top` concepts and classes, in colour where significant."""
        from glasswork_concepts.plot import scores

        scores(
            figure, self, top, "TCAV: share of rows whose class rises with the concept", "RdBu_r"
        )


@attrs.frozen(kw_only=True, eq=False)
class TCAV(ConceptExplainer):
    """Whether moving a layer towards a concept raises each class's output.

    Kim, Wattenberg, Gilmer, Cai, Wexler, Viégas and Sayres (2018).
    """

    name, differentiates = "tcav", True

    ridge: float = gw.setting(
        0.1,
        "The classifier's penalty, as a share of the layer's total variance. A large one gives the "
        "difference of the two sides' means.",
        at_least=1e-5,
    )

    def explain(self, model: gw.Model, data: gw.Data) -> Sensitivities:
        """Fit the vectors, differentiate along them, and do the same for shuffled labels."""
        study = self.study(model, data)
        classifiers, vectors, accuracy = zip(
            *(self._fit(study.features, concept) for concept in study.examples.concepts),
            strict=True,
        )
        units = F.normalize(torch.stack(vectors), eps=1e-300)
        values, directions = _derivatives(study, units)
        along = torch.cat([part.double() @ directions.T for part in study.features.split(256)])
        tests = Tests(self.permutations)
        for (concept, labels), solve in zip(study.labelled(), classifiers, strict=True):
            # A t statistic: the class's gradient times the normal, over the classifier's misfit.
            own, coefficients = along[concept.members], solve(labels)
            misfit = (coefficients * labels).sum(1, keepdim=True).sqrt()
            tests.add((coefficients @ (own - own.mean(0)).float()).abs() / misfit)
        p_values, adjusted = tests.p_values()
        return Sensitivities(
            **study.fields(values, list(accuracy)),
            p_values=p_values,
            adjusted=adjusted,
            vectors=units.float(),
            sensitivity=study.means(values),
        )

    def _fit(
        self, features: Tensor, concept: Concept
    ) -> tuple[Callable[[Tensor], Tensor], Tensor, float]:
        """Give the map from labels to coefficients, the hyperplane's normal, and its accuracy."""
        centred, labels, ridge = features[concept.members], concept.labels, self.ridge
        centred /= float(centred.sub_(centred.mean(0)).norm()) or 1.0
        if 2 * centred.shape[1] < len(centred):  # Woodbury's identity needs only a small system.
            design = F.pad(centred.double(), (0, 1), value=1)
            system = design.T @ design
            system.diagonal().add_(ridge)
            basis = torch.linalg.solve_triangular(
                torch.linalg.cholesky(system), design.T, upper=False
            )
            inverse = basis.T @ (basis / -ridge)
            inverse.diagonal().add_(1 / ridge)
            classifier, thin = Classifier.inverted(inverse, concept), basis.float()

            def solve(shuffles: Tensor) -> Tensor:
                return shuffles.addmm(shuffles @ thin.T, thin, beta=1 / ridge, alpha=-1 / ridge)
        else:
            classifier = Classifier.of((centred @ centred.T).double(), ridge, concept)
            solve = functools.partial(torch.matmul, other=classifier.inverse.float())
        normal = (classifier.inverse @ labels).to(centred) @ centred
        return solve, normal.double(), classifier.assess(labels)[1]


def _derivatives(study: Study, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Give the (N, T, K) derivatives, and for each class the sum of its gradients' directions."""
    values, sums = [], dict[int, Tensor]()
    for block in study.rows():
        assert block.gradients is not None
        values.append(block.gradients @ vectors.T.to(block.gradients))
        units = F.normalize(block.gradients.flatten(0, 1).double(), eps=1e-300)
        classes, group = block.classes.ravel().unique(return_inverse=True)
        found = units.new_zeros(len(classes), units.shape[1]).index_add_(0, group, units)
        for number, part in zip(classes.tolist(), found, strict=True):
            sums[number] = sums.get(number, 0) + part
    directions = torch.stack([sums[number] for number in sorted(sums)])
    if not directions.any():
        raise gw.LayerError(
            f"The output does not change with layer {study.layer.site.layer!r} for any row. "
            "Choose a layer that leads to it."
        )
    return torch.cat(values), directions
