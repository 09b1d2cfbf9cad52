"""A Glasswork plugin with one explainer."""

import attrs
import torch

import glasswork as gw
from glasswork import kit

GLASSWORK_API = 1


@attrs.frozen(kw_only=True)
class Nudge(gw.Explainer):
    """How much the output moves when each column of a table is raised a little."""

    name = "nudge"

    size: float = gw.setting(0.1, "What is added to a column.", above=0)
    target: object = gw.setting(None, "The class to explain. By default the predicted one.")

    def explain(self, model, data):
        """Explain one batch: `data.x` is (rows, columns), on the model's device."""
        target = gw.Target.resolve(model, data, self.target)
        steps = self.size * torch.eye(data.x.shape[1], device=data.x.device)
        after = torch.cat([target.score(model.predict(data.x + step)) for step in steps], 1)
        return kit.Attribution.of(model, data, target, after - target.score(model.predict(data.x)))


@gw.hookimpl
def glasswork_explainers():
    """Announce the explainer."""
    return [Nudge]
