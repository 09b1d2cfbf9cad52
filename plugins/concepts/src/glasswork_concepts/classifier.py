"""A least-squares kernel classifier, whose held-out scores need no refitting.

Everything here is linear in the labels, so one factorisation serves every shuffle of them.
"""

from typing import Self

import attrs
import torch
from torch import Tensor

from glasswork_concepts.examples import Concept


@attrs.frozen(eq=False)
class Classifier:
    """Kernel ridge regression on labels of 1 and -1, for n examples, in double precision.

    Attributes:
        inverse: (n, n) maps labels to the examples' coefficients.
        errors: (n, n) maps labels to each example's error when its subject is left out.
    """

    inverse: Tensor
    errors: Tensor

    @classmethod
    def of(cls, kernel: Tensor, ridge: float, concept: Concept) -> Self:
        """Factorise an (n, n) kernel matrix. Adding 1 to it stands for an intercept."""
        system = kernel + 1
        system.diagonal().add_(ridge)
        return cls.inverted(torch.cholesky_inverse(torch.linalg.cholesky(system)), concept)

    @classmethod
    def inverted(cls, inverse: Tensor, concept: Concept) -> Self:
        """Make the classifier from the inverse of that system."""
        together = torch.from_numpy(concept.subjects[:, None] == concept.subjects)
        if together.sum() == len(together):
            return cls(inverse, inverse / inverse.diagonal()[:, None])
        return cls(
            inverse, torch.cholesky_solve(inverse, torch.linalg.cholesky(inverse * together))
        )

    def assess(self, labels: Tensor) -> tuple[float, float]:
        """Give a threshold midway between both sides' held-out scores, and its accuracy."""
        scores = labels - self.errors @ labels
        present, absent = scores[labels > 0], scores[labels < 0]
        threshold = float(present.mean() + absent.mean()) / 2
        hits = (present > threshold).double().mean() + (absent <= threshold).double().mean()
        return threshold, float(hits) / 2
