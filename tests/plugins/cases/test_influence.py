import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import glasswork as gw
from glasswork_cases import gradients as gradients_module
from glasswork_cases import importance
from tests import models


def gradients(net, x, loss, parameters=None):
    """Differentiate one row at a time. `loss(output, i)` is the loss of row i."""
    parameters, rows = list(parameters or net.parameters()), []
    for i in range(gw.tree.count(x)):
        row = gw.tree.take(x, [i])
        value = loss(net(**row) if isinstance(row, dict) else net(row), i)
        found = torch.autograd.grad(value, parameters, materialize_grads=True)
        rows.append(torch.cat([part.flatten() for part in found]))
    return torch.stack(rows)


def scores(method, net, x, corpus, **settings):
    return gw.explain(method, net, x, corpus=corpus, count=10_000, **settings).weights


def close(found, expected, share=1e-4):
    return (found - expected).abs().max() <= share * expected.abs().max()


def tied(inner, x):
    return F.linear(inner(x).tanh(), inner.weight.T)[:, :3]


def branching(inner, x):
    return inner(x if x.sum() > -1e9 else -x)


@pytest.mark.parametrize(
    "case",
    [
        lambda: (
            nn.Sequential(nn.Linear(6, 9), nn.ReLU(True), nn.Linear(9, 3, False)),
            torch.randn(7, 6),
        ),
        lambda: (models.Residual(True, True), torch.randn(7, 3, 4, 4)),
        lambda: (
            nn.Sequential(
                *(nn.Conv2d(2, 4, (2, 3), (2, 1), (0, 2), bias=False), nn.ReLU(True)),
                *(nn.Conv2d(4, 4, 2, groups=2), nn.Conv2d(4, 3, 2), nn.Flatten()),
            ),
            torch.randn(7, 2, 7, 4),
        ),
        lambda: (models.Siamese(), torch.randn(7, 6)),
        lambda: (models.Recurrent(), torch.randn(7, 4, 3)),
        lambda: (models.Text(), models.tokens((5, 3, 4, 5, 2, 2, 4))),
        lambda: (models.Calls(nn.Linear(6, 4), tied), torch.randn(7, 6)),
        lambda: (
            models.Calls(nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 2)), branching),
            torch.randn(7, 6),
        ),
    ],
)
def test_tracin_is_the_product_of_each_rows_own_gradient(case):
    (net, x), y = case(), torch.randint(2, (7,))
    own = gradients(net.eval(), x, lambda output, i: F.cross_entropy(output, y[[i]]))
    result = gw.explain("tracin", net, gw.Data(x, y=y), corpus=gw.Data(x, y=y), count=7)
    assert close(result.weights, own @ own.T)
    assert close(result.diagnostics["self_influence"], own.square().sum(1))
    assert (result.scores.diff() <= 0).all()


@pytest.mark.parametrize("width", [1, 3])
def test_every_kind_of_output_has_the_same_loss_and_curvature(width):
    net, x = models.mlp(6, width), torch.randn(20, 6)
    lasts = [nn.Sigmoid(), nn.LogSigmoid()] if width == 1 else [nn.Softmax(1), nn.LogSoftmax(1)]
    expected = scores("influence", net, x[:3], x)
    for last in lasts:
        assert close(scores("influence", nn.Sequential(net, last), x[:3], x), expected, 1e-3)


def test_checkpoints_are_summed_with_their_rates_and_the_final_models_classes():
    early, net, x = models.mlp(), models.mlp(), torch.randn(9, 6)
    y, expected = net(x).argmax(1), 0
    for stage, rate in [(early, 0.1), (net, 0.02)]:
        own = gradients(stage, x, lambda output, i: F.cross_entropy(output, y[[i]]))
        expected += rate * own @ own.T
    found = scores(
        "tracin", net, x, x, checkpoints=[early.state_dict(), net], learning_rate=[0.1, 0.02]
    )
    assert close(found, expected)


def test_an_autoencoder_needs_no_labels_and_layer_picks_its_encoder():
    net, x = nn.Sequential(models.mlp(6, 2), models.mlp(2, 6)), torch.randn(9, 6)
    own = gradients(
        net, x, lambda output, i: (output - x[i]).square().sum() / 2, net[0].parameters()
    )
    assert close(scores("tracin", net, x, x, loss="reconstruction", layer="0"), own @ own.T)
    assert close(scores("tracin", net, x, x, loss="reconstruction", parameters=["0"]), own @ own.T)
    with pytest.raises(gw.SettingsError, match="loss='reconstruction'"):
        scores("tracin", net, x, x)


def test_influence_matches_leave_one_out_refits_of_a_ridge_model():
    x, decay = torch.randn(404, 5, dtype=torch.float64), 0.05
    y = x @ torch.randn(5).double() + torch.randn(404).double()

    def refit(rows):
        return torch.linalg.solve(
            x[rows].T @ x[rows] + 400 * decay * torch.eye(5), x[rows].T @ y[rows]
        )

    def losses(weights):
        return (x[400:] @ weights - y[400:]).square() / 2

    net, everyone = nn.Linear(5, 1, bias=False).double(), torch.arange(400)
    net.weight.data[0] = refit(everyone)
    rises = torch.stack([losses(refit(everyone[everyone != i])) for i in everyone], 1)
    data = gw.Data(x, y=y)
    found = scores(
        "influence",
        gw.wrap(net, kind="values"),
        data.take(slice(400, None)),
        data.take(everyone),
        damping=decay,
    )
    assert close(found, rises - losses(refit(everyone))[:, None], 0.06)


def exact_influence(net, x, y, damping):
    own = gradients(net, x, lambda output, i: F.cross_entropy(output, y[[i]])).double()
    shares = net(x).softmax(1).detach().double()
    jacobians = torch.stack(
        [gradients(net, x, lambda o, _, k=k: o[0, k]) for k in range(3)], 1
    ).double()
    inner = shares.diag_embed() - shares[:, :, None] * shares[:, None]
    curvature = (jacobians.mT @ inner @ jacobians).mean(0) + damping * torch.eye(own.shape[1])
    return own @ torch.linalg.solve(curvature, own.T) / len(x)


@pytest.mark.parametrize("most_dense", [2048, 0])
@pytest.mark.parametrize(
    "loss", [None, lambda output, rows: F.cross_entropy(output, rows.y, reduction="none")]
)
def test_influence_solves_the_gauss_newton_system_in_either_form(monkeypatch, most_dense, loss):
    monkeypatch.setattr(importance, "_MOST_DENSE", most_dense)
    net, x, y = (
        nn.Sequential(nn.LayerNorm(6), models.mlp()),
        torch.randn(30, 6),
        torch.randint(3, (30,)),
    )
    found = scores("influence", net, gw.Data(x, y=y), gw.Data(x, y=y), damping=0.01, loss=loss)
    assert close(found, exact_influence(net, x, y, 0.01), 1e-3)


def test_a_sampled_curvature_is_close_and_says_so(monkeypatch):
    monkeypatch.setattr(importance, "_MOST_DENSE", 0)
    net, x, y = models.mlp(), torch.randn(300, 6), torch.randint(3, (300,))
    data = gw.Data(x, y=y)
    result = gw.explain("influence", net, data, corpus=data, count=300, damping=0.03, samples=256)
    expected = exact_influence(net, x, y, 0.03)
    assert result.diagnostics["curvature"] == "sampled"
    assert np.corrcoef(result.weights.flatten(), expected.flatten())[0, 1] > 0.95


def test_gradients_past_the_budget_are_computed_again(monkeypatch):
    net, corpus, x = models.mlp(), torch.randn(3000, 6), torch.randn(40, 6)
    expected = gw.explain("tracin", net, x, corpus=corpus)
    monkeypatch.setattr(importance, "_BUDGET", 80_000)
    found = gw.explain("tracin", net, x, corpus=corpus)
    assert close(found.scores, expected.scores)
    assert torch.equal(found.members, expected.members)
    dense = scores("tracin", net, x, corpus).sort(descending=True).values
    assert close(expected.scores, dense[:, [*range(5), *range(-5, 0)]])


def test_a_large_network_keeps_its_plain_linear_layers_and_subjects_can_be_left_out():
    net = nn.Sequential(nn.Conv1d(100, 200, 4), nn.Flatten(), nn.Linear(200, 2))
    data = gw.Data(torch.randn(6, 100, 4), subject=[0, 0, 1, 1, 2, 2])
    result = gw.explain("tracin", net, data, corpus=data, other_subjects=True)
    assert (result.diagnostics["layers"], result.diagnostics["parameters"]) == ("2", 402)
    assert sorted(result.members[0].tolist()) == [-1, -1, 2, 3, 4, 5]
    listed = gw.explain("tracin", net, data, corpus=data, parameters=["0", "2.weight"])
    assert listed.diagnostics["parameters"] == 80_600


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_gives_what_its_source_does():
    net, x = models.mlp(), torch.randn(5, 6)
    assert close(scores("tracin", torch.jit.script(net), x, x), scores("tracin", net, x, x))


def test_a_label_that_does_not_suit_the_output_is_named():
    x = torch.randn(9, 6)
    sizes, words = gw.Data(x, y=x[:, 0]), gw.Data(x, y=["ill"] * 9)
    for method in ("tracin", "nearest_miss"):
        with pytest.raises(gw.DataError, match="kind='values'"):
            gw.explain(method, models.mlp(6, 1), sizes, corpus=sizes)
    with pytest.raises(gw.DataError, match="squared error needs numbers as y"):
        gw.explain("tracin", gw.wrap(models.mlp(6, 1), kind="values"), words, corpus=words)


@pytest.mark.parametrize("method", ["tracin", "influence"])
@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_a_torchscript_result_holds_no_graph(method):
    x = torch.randn(9, 6)
    result = gw.explain(method, torch.jit.script(models.mlp()), x[:2], corpus=x)
    assert len(result.to_frame()) == 18


def test_plain_convolutions_need_no_pass_for_each_row(monkeypatch):
    monkeypatch.delattr(gradients_module.Differentiator, "_of_others")
    net, x = nn.Sequential(nn.Conv2d(2, 3, (3, 2), 2, 1), nn.Flatten()), torch.randn(5, 2, 3, 2)
    own = gradients(net, x, lambda output, _: output.square().sum())
    found = scores("tracin", net, x, x, loss=lambda output, _: output.square().sum(1))
    assert close(found, own @ own.T)


def test_multilabel_targets():
    net, x, y = models.mlp(), torch.randn(8, 6), torch.randint(2, (8, 3))
    own = gradients(
        net, x, lambda o, i: F.binary_cross_entropy_with_logits(o[0], y[i].float(), reduction="sum")
    )
    data = gw.Data(x, y=y.numpy())
    assert close(scores("tracin", gw.wrap(net, multilabel=True), data, data), own @ own.T)


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"kind": "values"}, {}, "needs y"),
        ({"kind": "embedding"}, {}, "no loss of its own"),
        ({}, {"loss": "mse"}, "Unknown loss"),
        ({}, {"loss": lambda output, rows: output.sum()}, "one loss for each row"),
        ({}, {"parameters": ["5"]}, "Unknown parameter or layer"),
        ({}, {"checkpoints": [nn.Linear(6, 3)]}, "does not fit"),
        ({}, {"checkpoints": ["epoch1.pt"]}, "model or a state dict"),
        ({}, {"learning_rate": [1, 2]}, "learning_rate"),
    ],
)
def test_mistakes_are_named(options, settings, message):
    net, x = models.mlp(), torch.randn(4, 6)
    with pytest.raises(gw.GlassworkError, match=message):
        gw.explain("tracin", gw.wrap(net, **options), x, corpus=x, **settings)
