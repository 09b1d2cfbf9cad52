"""The gradient at the input itself, through Captum."""

from typing import Any

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_attribution.problem import Attributor, Problem, require_gradient


def through_captum(problem: Problem, method: str, **options: Any) -> Tensor:
    """Run one of Captum's methods on the batch. Gives (N, K, P)."""
    import captum.attr

    def run(rows: Tensor) -> Tensor:
        def total(points: Tensor, target: int) -> Tensor:
            # Rows are independent, so one sum serves them all, and Captum need not unbind them.
            scores = problem.score(points, rows, model)
            require_gradient(scores)
            return scores[:, target].sum(0, keepdim=True)

        engine = getattr(captum.attr, method)(total)
        points = problem.points[rows].requires_grad_()
        each = [engine.attribute(points, additional_forward_args=k, **options) for k in targets]
        return kit.wide(torch.stack(each, 1).detach())

    targets, model = range(problem.target.index.shape[1]), problem.faster(1).model
    return torch.cat(list(problem.each(run, len(problem.points), model)))


@attrs.frozen(kw_only=True, eq=False)
class Saliency(Attributor):
    """The size of the gradient: how fast the output moves with each feature.

    Simonyan, Vedaldi and Zisserman (2014).
    """

    name = "saliency"

    absolute: bool = gw.setting(True, "Drop the gradient's sign.")

    def attribute(self, problem: Problem) -> tuple[Tensor, dict[str, Any]]:
        """Differentiate."""
        return through_captum(problem, "Saliency", abs=self.absolute), {}


@attrs.frozen(kw_only=True, eq=False)
class InputXGradient(Attributor):
    """Each feature times its gradient: the terms of the model's linear approximation.

    Shrikumar, Greenside, Shcherbina and Kundaje (2016).
    """

    name = "input_x_gradient"

    def attribute(self, problem: Problem) -> tuple[Tensor, dict[str, Any]]:
        """Differentiate and multiply."""
        return through_captum(problem, "InputXGradient"), {}
