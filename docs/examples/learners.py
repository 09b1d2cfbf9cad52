"""Compare S-, T- and DR-learners by their error, and by the covariates that they rest on.

Run it with `python docs/examples/learners.py`.
"""

import torch
from torch import nn
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit
from glasswork_attribution import effects


def regress(x, y, loss=F.mse_loss):
    """Fit a small network, stopping early on held-out rows."""
    train, held = gw.Data(x, y=y).hold_out(0.3)
    with kit.seeded(0):
        layers = nn.Linear(x.shape[1], 32), nn.ELU(), nn.Linear(32, 1), nn.Flatten(0)
        net = nn.Sequential(kit.TableEncoder.fit(train.x), *layers)
    kit.train(
        net,
        lambda rows: loss(net(train.x[rows]), train.y[rows]),
        kit.minibatches(len(train), 256, x.device),
        validate=lambda: loss(net(held.x), held.y),
        epochs=40,
        patience=5,
        learning_rate=0.01,
        seed=0,
    )
    return gw.wrap(net, kind="values")


def s_learner(x, treated, y):
    """Fit one network that takes the treatment as a column, and set that column both ways."""
    model = regress(torch.column_stack([x, treated]), y)

    def arm(level):
        return gw.wrap(model, preprocess=lambda rows: F.pad(rows, (0, 1), value=level))

    return arm(1) - arm(0)


def t_learner(x, treated, y):
    """Fit a network for each arm."""
    return regress(x[treated], y[treated]) - regress(x[~treated], y[~treated])


def dr_learner(x, treated, y):
    """Regress doubly robust pseudo-outcomes, each from models of the other half of the rows."""
    pseudo, even = torch.empty_like(y), torch.arange(len(y)) % 2 == 0
    for half in (even, ~even):
        arms = (~half & treated, ~half & ~treated)
        one, zero = (regress(x[arm], y[arm]).predict(x[half]) for arm in arms)
        assignment = regress(x[~half], treated[~half].float(), F.binary_cross_entropy_with_logits)
        chance = assignment.predict(x[half]).sigmoid().clamp(0.05, 0.95)
        residual = treated[half].float() * (y[half] - one) / chance
        residual -= (~treated[half]).float() * (y[half] - zero) / (1 - chance)
        pseudo[half] = one - zero + residual
    return regress(x, pseudo)


def compare(seed=0, **simulation):
    """Fit the three learners on one simulated study, and score them on its held-out rows."""
    x = torch.rand(3000, 20, generator=torch.Generator().manual_seed(seed))
    train, test = effects.simulate(x, seed=seed, **simulation).hold_out(0.1)
    learners = {"S": s_learner, "T": t_learner, "DR": dr_learner}
    models = {name: fit(train.x, train.treated, train.y) for name, fit in learners.items()}
    return effects.evaluate(models, test)


if __name__ == "__main__":
    for scale in (1.0, 0.02):
        print(f"\nPredictive scale {scale}, with treatment following the prognosis")
        print(compare(predictive_scale=scale, confounding="prognostic").round(3).to_string())
