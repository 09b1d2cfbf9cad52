"""Values checked against Captum, closed forms and brute force."""

import itertools
import math

import numpy as np
import pytest
import torch
from captum import attr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression
from torch import nn
from torch.testing import assert_close

import glasswork as gw
from tests import models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:captum")
CLOSE = {"atol": 2e-5, "rtol": 1e-3}


def exact_shapley(net, x, background, target):
    count = x.shape[1]

    def worth(members):
        present = torch.isin(torch.arange(count), torch.tensor(members, dtype=torch.long))
        return net(torch.where(present, x[:, None], background))[..., target].mean(1)

    values = torch.zeros_like(x)
    for player, size in itertools.product(range(count), range(count)):
        others = [other for other in range(count) if other != player]
        for members in itertools.combinations(others, size):
            gain = worth((*members, player)) - worth(members)
            values[:, player] += gain / (count * math.comb(count - 1, size))
    return values.detach()


@pytest.mark.parametrize(
    ("name", "settings", "peer", "options"),
    [
        ("saliency", {}, attr.Saliency, {}),
        ("saliency", {"absolute": False}, attr.Saliency, {"abs": False}),
        ("input_x_gradient", {}, attr.InputXGradient, {}),
        ("integrated_gradients", {"steps": 50}, attr.IntegratedGradients, {}),
        ("deeplift", {"baseline": 0.3}, attr.DeepLift, {"baselines": 0.3}),
        (
            "occlusion",
            {"window": 3, "stride": 2},
            attr.Occlusion,
            {"sliding_window_shapes": (3, 3, 3), "strides": (3, 2, 2)},
        ),
        ("ablation", {"groups": torch.arange(108).view(3, 6, 6)}, attr.FeatureAblation, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting forward")
def test_equals_captum(name, settings, peer, options):
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), models.mlp(16)
    )
    x, target = torch.randn(3, 3, 6, 6, requires_grad=True), [2, 0, 1]
    ours = gw.explain(name, net, x, target=target, **settings).values
    assert_close(ours, peer(net).attribute(x, target=target, **options), **CLOSE)


@pytest.mark.parametrize("layer", [None, "blocks.0"])
def test_folded_network_gives_captums_values(layer):
    net, x = models.Residual().eval(), torch.randn(2, 3, 96, 96)
    blurred = torch.rand_like(x)
    ours = gw.explain(
        "integrated_gradients", net, x, targets=[1, 2], steps=40, baseline=blurred, layer=layer
    )
    peer = (
        attr.LayerIntegratedGradients(net, net.blocks[0])
        if layer
        else attr.IntegratedGradients(net)
    )
    theirs = peer.attribute(x, blurred, target=2, n_steps=40)
    assert (ours.values[:, 1] - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: net[1](net[0](x).relu()).mean((2, 3)),
        lambda net, x: (net[1](z := net[0](x)) + z).mean((2, 3)),
        lambda net, x: net(x).view(len(x), -1)[:, :4],
        lambda net, x: (net(x) * x[:, :1].tanh()).mean((2, 3)),
    ],
)
def test_folding_is_dropped_where_it_would_change_the_function(forward):
    net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4))
    net[1].running_mean.normal_()
    module, x = models.Calls(net, forward).eval(), torch.randn(1, 3, 96, 96)
    ours = gw.explain("integrated_gradients", module, x, target=1, steps=40).values
    theirs = attr.IntegratedGradients(module).attribute(x, target=1, n_steps=40)
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("shape", [(2, 3, 4000), (2, 3, 16, 16, 16), (60, 200)])
def test_signals_volumes_and_tables_in_many_passes_give_captums_values(shape):
    axes = len(shape) - 2
    first = [nn.Linear(200, 96), nn.BatchNorm1d(96)]
    if axes:
        first = [getattr(nn, f"Conv{axes}d")(3, 4, 4, 4), getattr(nn, f"BatchNorm{axes}d")(4)]
    first[1].running_mean.normal_()
    net, x = nn.Sequential(*first, nn.Tanh(), nn.Flatten()).eval(), torch.randn(shape)
    net.append(nn.Linear(net(x).shape[1], 2))
    ours = gw.explain("integrated_gradients", net, x, target=1, steps=50).values
    theirs = attr.IntegratedGradients(net).attribute(x, target=1, n_steps=50)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_grad_cam_equals_captum():
    net, x = models.Residual().eval(), torch.randn(2, 3, 8, 8)
    ours = gw.explain("grad_cam", net, x, target=1, signed=True)
    theirs = attr.LayerGradCam(net, net.pool).attribute(x, target=1)
    assert ours.diagnostics["layer"] == "pool"
    assert_close(
        ours.values.sum(1, keepdim=True),
        attr.LayerAttribution.interpolate(theirs, (8, 8), "bilinear"),
        **CLOSE,
    )


def test_neuron_equals_captum():
    net, x = models.mlp(), torch.randn(3, 6)
    inner = gw.explainer("integrated_gradients", steps=50)
    ours = gw.explain("neuron", net, x, layer="1", unit=4, explainer=inner).values
    assert_close(ours, attr.NeuronIntegratedGradients(net, net[1]).attribute(x, 4).float(), **CLOSE)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_text_equals_captums_layer_integrated_gradients():
    net, x = models.Text().eval(), models.tokens()
    ids, mask = x.values()
    theirs = attr.LayerIntegratedGradients(net, net.words).attribute(ids, ids * 0, 1, mask)
    ours = gw.explain("integrated_gradients", net, x, target=1, steps=50).values
    assert_close(ours, theirs.sum(-1).float(), **CLOSE)


@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 99))
def test_kernel_shap_is_exact_when_the_budget_covers_all_coalitions(features, alternatives, seed):
    torch.manual_seed(seed)
    net, x = models.mlp(features), torch.randn(3, features)
    background = torch.randn(alternatives, features)
    ours = gw.explain("kernel_shap", net, x, target=1, baseline=background)
    assert_close(ours.values, exact_shapley(net, x, background, 1), **CLOSE)
    assert ours.diagnostics["sampling_error"].max() == 0


@pytest.mark.parametrize(("name", "samples"), [("kernel_shap", 120), ("shapley_sampling", 20)])
def test_sampled_shapley_values_report_their_error(name, samples):
    net, x = models.mlp(10), 3 * torch.randn(20, 10)
    exact = exact_shapley(net, x, torch.zeros(1, 10), 0)
    results = [gw.explain(name, net, x, target=0, samples=samples, seed=s) for s in range(8)]
    actual = torch.stack([r.values - exact for r in results]).square().mean().sqrt()
    reported = (
        torch.stack([r.diagnostics["sampling_error"] for r in results]).square().mean().sqrt()
    )
    assert actual < 0.1 * exact.square().mean().sqrt()
    assert 0.6 < reported / actual < 1.7
    assert results[0].diagnostics["completeness_error"].max() < 1e-4


def test_lime_is_a_weighted_regression():
    net, x = models.mlp(5), torch.randn(1, 5)
    present = torch.tensor(list(itertools.product([0.0, 1.0], repeat=5)))
    weights = np.exp(-((1 - present.mean(1).sqrt().numpy()) ** 2) / (2 * 0.25**2))
    scores = net(present * x)[:, 0].detach().numpy()
    fit = LinearRegression().fit(present.numpy(), scores, weights)
    ours = gw.explain("lime", net, x, target=0)
    assert_close(ours.values[0], torch.tensor(fit.coef_), **CLOSE)
    assert ours.diagnostics["fidelity"].item() == pytest.approx(
        fit.score(present.numpy(), scores, weights), abs=1e-3
    )


def test_lime_reports_its_sampling_error():
    net, x = models.mlp(12), 3 * torch.randn(20, 12)
    exact = gw.explain("lime", net, x, target=0, samples=4096).values
    results = [gw.explain("lime", net, x, target=0, samples=200, seed=s) for s in range(8)]
    actual = torch.stack([r.values - exact for r in results]).square().mean().sqrt()
    reported = (
        torch.stack([r.diagnostics["sampling_error"] for r in results]).square().mean().sqrt()
    )
    assert 0.6 < reported / actual < 1.7


def test_gradient_shap_averages_integrated_gradients():
    net, x, background = models.mlp(activation=nn.Tanh), torch.randn(4, 6), torch.randn(3, 6)
    each = [attr.IntegratedGradients(net).attribute(x, row[None], target=0) for row in background]
    ours = gw.explain("gradient_shap", net, x, target=0, baseline=background, samples=3000)
    assert_close(ours.values, torch.stack(each).mean(0).float(), atol=5e-3, rtol=0)


def test_smoothgrad_of_a_cubic():
    x, signed = torch.randn(3, 4), gw.explainer("saliency", absolute=False)
    cubic = gw.wrap(lambda x: (x**3).sum(1), kind="values")
    ours = gw.explain("smoothgrad", cubic, x, explainer=signed, deviation=0.5, samples=4000)
    error = (ours.values - 3 * (x**2 + 0.25)).square().mean(1).sqrt()
    assert (error < 3 * ours.diagnostics["sampling_error"]).all()
    assert error.max() < 0.15


@given(
    st.sampled_from(
        [
            "integrated_gradients",
            "deeplift",
            "gradient_shap",
            "ablation",
            "occlusion",
            "lime",
            "kernel_shap",
            "shapley_sampling",
        ]
    ),
    st.integers(1, 14),
    st.integers(1, 40),
)
def test_a_linear_model_gets_its_own_terms_at_any_batch_size(name, features, batch_size):
    net, x, baseline = nn.Linear(features, 2), torch.randn(3, features), torch.randn(features)
    ours = gw.explain(
        name, gw.wrap(net, batch_size=batch_size), x, targets="all", baseline=baseline
    )
    assert_close(ours.values, net.weight * (x - baseline)[:, None], **CLOSE)


def test_label_free_of_a_linear_encoder_and_of_its_rotation():
    net, x = nn.Linear(6, 4, bias=False), torch.randn(3, 6)
    rotation = torch.linalg.qr(torch.randn(4, 4)).Q
    expected = x * (x @ net.weight.T @ net.weight)
    assert_close(gw.explain("label_free", net, x).values, expected, **CLOSE)
    rotated = gw.wrap(lambda x: net(x) @ rotation, kind="embedding")
    assert_close(gw.explain("kernel_shap", rotated, x).values, expected, **CLOSE)
    signed = gw.explainer("saliency", absolute=False)
    assert_close(gw.explain("label_free", net, x, explainer=signed).values, expected / x, **CLOSE)
