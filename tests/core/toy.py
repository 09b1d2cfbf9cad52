"""A small, correct plugin with one method of each kind."""

import attrs
import pandas as pd
import torch
from torch import nn

import glasswork as gw
from glasswork import kit


@gw.saveable("toy.note")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Note(gw.Explanation):
    text: str

    def to_frame(self):
        return pd.DataFrame({self.text: [self.text]})

    def draw(self, figure):
        figure.add_subplot().set_title(self.text)


@attrs.frozen(kw_only=True)
class Scaled(gw.Explainer):
    """Each input times the target's score."""

    name = "scaled"
    target: object = gw.setting(None, "The target.")
    targets: object = gw.setting(None, "Several targets.")
    layer: str | None = gw.setting(None, "A layer to compute.")
    power: int = gw.setting(1, "An exponent.", at_least=1)

    def explain(self, model, data):
        target = gw.Target.resolve(model, data, self.target, self.targets)
        if self.layer:
            model.split(self.layer)[0](data.x)
        values = target.score(model.predict(data.x)).unsqueeze(-1) * data.x[:, None] ** self.power
        return kit.Attribution.of(model, data, target, values if target.several else values[:, 0])


@attrs.frozen(kw_only=True)
class Negate(gw.Editor):
    """Negate the last layer."""

    name = "negate"

    def edit(self, model, data):
        for parameter in model.module[-1].parameters():
            parameter.data.neg_()
        return model.replace(report=Note(text="<b>negated</b> $x^$"))


@attrs.frozen(kw_only=True)
class Logistic(gw.Family):
    """Logistic regression."""

    name, needs = "logistic", ("y",)
    seed: int = gw.setting(0, "The seed.")

    def fit(self, data, device):
        with kit.seeded(self.seed):
            module = nn.Sequential(nn.Linear(data.x.shape[1], 3)).to(device)
        x, y = data.x.to(device), torch.as_tensor(data.y, device=device)

        def loss(rows):
            return nn.functional.cross_entropy(module(x[rows]), y[rows])

        kit.train(module, loss, kit.minibatches(len(x), 16, device), epochs=3, seed=self.seed)
        return gw.Model(module)


@gw.hookimpl
def glasswork_explainers():
    return [Scaled]


@gw.hookimpl
def glasswork_editors():
    return [Negate]


@gw.hookimpl
def glasswork_families():
    return [Logistic]
