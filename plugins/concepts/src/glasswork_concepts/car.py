"""Concept activation regions."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork_concepts.classifier import Classifier
from glasswork_concepts.density import Kernels, KernelSum, squared_distances
from glasswork_concepts.examples import Concept
from glasswork_concepts.significance import Tests
from glasswork_concepts.study import ConceptExplainer, Scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Widths, as shares of the median distance between examples, each with a penalty.
_CANDIDATES = ((1.0, 1.0), (1.0, 0.05), (0.5, 0.1), (0.25, 0.1))
_FAR = 0.01


@gw.saveable("concepts.regions")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Regions(Scores):
    """TCAR scores. A row's value is above 0 inside a concept's region. The p-values are (K,).

    Attributes:
        kernels: The examples' activations.
        columns: Those of the explained table, by which a density matches a frame's.
        present: For each concept, which of its examples have it.
        coefficients: For each concept, its classifier's weights on its examples.
        offsets: For each concept, its classifier's constant.
    """

    kernels: Kernels
    columns: gw.Columns | None
    present: tuple[Tensor, ...]
    coefficients: tuple[Tensor, ...]
    offsets: tuple[float, ...]

    def density(self, model: Any, concept: str | None = None) -> gw.Model:
        """Give the concept density as a Model, which any attribution method can explain.

        It is the mean kernel value at the examples with a concept, less that at those without.

        Args:
            model: The model that was explained.
            concept: One concept. By default there is an output for each, named for `target=`.
        """
        weights = [(p / p.sum() - ~p / (~p).sum()) for p in self.present]
        return self._model(model, concept, "density", weights, (0.0,) * len(weights))

    def classifier(self, model: Any, concept: str | None = None) -> gw.Model:
        """Give the regions as a Model, whose output is above 0 inside. See `density`."""
        return self._model(model, concept, "region", self.coefficients, self.offsets)

    def _model(
        self, given: Any, concept: str | None, name: str, weights: Any, offsets: Any
    ) -> gw.Model:
        model = gw.wrap(given)
        if self.provenance and self.provenance.fingerprint != model.fingerprint():
            raise gw.ModelError(
                "These regions were found in a model with other weights. Run 'car' on this one."
            )
        if concept is not None and concept not in self.concepts:
            raise gw.SettingsError(gw.unknown("concept", concept, self.concepts))
        chosen = [k for k, own in enumerate(self.concepts) if concept in (None, own)]
        call = KernelSum(
            gw.Model(nn.Identity(), outputs={}, call=model.call),
            self.kernels.only(chosen),
            tuple(weights[k] for k in chosen),
            tuple(offsets[k] for k in chosen),
        )
        return model.recast(
            gw.Model,
            call=call,
            outputs={name: gw.Output(kind="values", classes=[self.concepts[k] for k in chosen])},
            hints=attrs.evolve(model.hints, feature_map=None, layout=None),
            columns=model.columns or self.columns,
            report=None,
            provenance=self.provenance,
        )

    def draw(self, figure: "Figure", *, top: int = 25) -> None:
        """Draw the scores of up to `top` concepts and classes, in colour where significant."""
        from glasswork_concepts.plot import scores

        scores(figure, self, top, "TCAR: share of rows inside the concept's region", "Greens")


class _Region(NamedTuple):
    """One concept's classifier.

    Attributes:
        coefficients: (1 + S, n). The first are fitted on all examples, and the others without each
            of the S subjects in turn, if the explained rows include those.
        subjects: (S,) in order.
    """

    width: float
    coefficients: Tensor
    subjects: Tensor
    threshold: float
    accuracy: float

    def score(self, kernel: Tensor, subjects: Tensor) -> Tensor:
        """Score (N, n) kernel values, each row by the fit that has not seen its subject."""
        fit = (torch.searchsorted(self.subjects, subjects) + 1) * torch.isin(
            subjects, self.subjects
        )
        return ((kernel + 1) * self.coefficients[fit]).sum(1) - self.threshold


@attrs.frozen(kw_only=True, eq=False)
class CAR(ConceptExplainer):
    """Which concepts a layer holds for each class's rows, and which features make them.

    Crabbé and van der Schaar (2022).
    """

    name, differentiates = "car", False

    width: float | None = gw.setting(
        None,
        "The kernel's width, as a share of the median distance between a concept's examples. By "
        "default the best of 1, 0.5 and 0.25 on held-out examples.",
        at_least=0.01,
        at_most=100,
    )

    def explain(self, model: gw.Model, data: gw.Data) -> Regions:
        """Fit the regions, and see which rows lie in them."""
        study, tests = self.study(model, data), Tests(self.permutations)
        centre, concepts = study.features.mean(0), study.examples.concepts
        points = study.features - centre
        regions = [
            self._fit(points[concept.members], concept, labels, tests, study.own)
            for concept, labels in study.labelled()
        ]
        members = tuple(torch.from_numpy(concept.members) for concept in concepts)
        widths = tuple(region.width for region in regions)
        kernels = Kernels(study.layer.site, self.pool, centre, points, members, widths)

        values, far = [], 0
        everyone = torch.from_numpy(study.examples.subjects)
        for block in study.rows():
            distances, count = kernels.distances(block.features), len(block.features)
            subjects = everyone[:count] if study.own else everyone.new_zeros(count)
            everyone, scores, nearest = everyone[count:], [], []
            for k, region in enumerate(regions):
                kernel = kernels.of(k, distances)
                scores.append(region.score(kernel, subjects))
                nearest.append(kernel.amax(1))
            values.append(torch.stack(scores, 1))
            far += int((torch.stack(nearest).amin(0) < _FAR).sum())
        found = torch.cat(values).unsqueeze(1)
        p_values, adjusted = tests.p_values()
        return Regions(
            **study.fields(found, [r.accuracy for r in regions], far_rows=far / len(found)),
            p_values=p_values[:, 0],
            adjusted=adjusted[:, 0],
            kernels=kernels,
            columns=study.layer.model.columns,
            present=tuple(torch.from_numpy(concept.present) for concept in concepts),
            coefficients=tuple(region.coefficients[0].clone() for region in regions),
            offsets=tuple(float(r.coefficients[0].sum()) - r.threshold for r in regions),
        )

    def _fit(
        self, points: Tensor, concept: Concept, labels: Tensor, tests: Tests, own: bool
    ) -> _Region:
        """Choose the classifier with the least held-out error. Each shuffle may choose too."""
        points = points.double() - points.mean(0)
        distances = squared_distances(points, points).clamp_(min=0)
        apart = distances[distances > 1e-12 * distances.max()]
        median = float(apart.median()) if len(apart) else 1.0
        candidates = _CANDIDATES if self.width is None else ((self.width, 1.0), (self.width, 0.1))
        errors, best = [], None
        for share, ridge in candidates:
            classifier = Classifier.of((distances / -(share**2 * median)).exp(), ridge, concept)
            errors.append((labels @ classifier.errors.T.float()).square().mean(1))
            if best is None or errors[-1][0] < min(error[0] for error in errors[:-1]):
                best = share, classifier
        tests.add((1 - torch.stack(errors).amin(0) / (1 - labels.mean(1).square()))[:, None])
        assert best is not None
        share, classifier = best
        fits = (classifier.inverse @ concept.labels)[None]
        subjects, owner = map(torch.from_numpy, np.unique(concept.subjects, return_inverse=True))
        if own:  # Leaving out examples takes away their held-out errors' share of the coefficients.
            shares = classifier.inverse * (classifier.errors @ concept.labels)[:, None]
            fits = torch.cat([fits, fits.repeat(len(subjects), 1).index_add_(0, owner, -shares)])
        width, known = share * math.sqrt(median), subjects if own else subjects[:0]
        return _Region(width, fits.float(), known, *classifier.assess(concept.labels))
