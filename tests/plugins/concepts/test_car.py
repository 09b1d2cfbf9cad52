"""Concept activation regions, their densities, and attribution to them."""

import attrs
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits, make_circles
from torch import nn
from torch.testing import assert_close

import glasswork as gw
from glasswork import kit
from tests.plugins.concepts.cases import planted, rows, shapes_of, trained


def rings():
    return make_circles(300, noise=0.05, factor=0.5, random_state=0)


def xor():
    rng = np.random.default_rng(0)
    corners = rng.integers(2, size=(300, 2))
    return corners + 0.1 * rng.normal(size=(300, 2)), corners.sum(1) == 1


@pytest.mark.parametrize("make", [rings, xor])
def test_regions_hold_what_no_hyperplane_does(make):
    x, present = make()
    data, model = gw.Data(x, concepts={"c": present}), planted((1.0, 1.0))
    regions = gw.explain("car", model, data)
    assert regions.accuracy > 0.98
    assert regions.significant.all()
    assert gw.explain("tcav", model, data).accuracy < 0.76


@given(st.integers(0, 100), st.floats(0.01, 100))
def test_rotating_shifting_and_scaling_the_layer_changes_nothing(seed, scale):
    rotation = torch.tensor(np.linalg.qr(np.random.default_rng(seed).normal(size=(4, 4)))[0])
    data, settings = rows(40), {"permutations": 19, "target": 0}
    moved = data.replace(x=scale * (data.x.double() @ rotation + 20))
    one, other = (gw.explain("car", planted(), d, **settings) for d in (data, moved))
    assert_close(one.values, other.values, atol=1e-3, rtol=0)
    densities = (r.density(planted()).predict(d.x) for r, d in ((one, data), (other, moved)))
    assert_close(*densities, atol=1e-3, rtol=0)


def test_the_density_is_its_formula_and_swapping_the_sides_negates_it():
    data, model, x = rows(), planted(), torch.randn(6, 4)
    up = torch.tensor(data.concepts.up.to_numpy())
    regions = gw.explain("car", model, x, examples={"up": data.x[up], "not up": data.x[~up]})
    kernel = (-torch.cdist(x, data.x).square() / regions.kernels.widths[0] ** 2).exp()
    expected = kernel[:, up].mean(1) - kernel[:, ~up].mean(1)
    assert_close(regions.density(model).predict(x), torch.stack([expected, -expected], 1))
    assert_close(regions.classifier(model).predict(x), regions.values, atol=1e-4, rtol=0)


def test_a_row_is_scored_as_if_its_subject_were_not_among_the_examples():
    """Against a refit, for subjects with rows both inside and outside the examples."""
    data = rows(90).replace(subject=np.arange(90) % 9)
    data = data.replace(
        concepts=data.concepts[["up"]].astype(float).mask(data.x[:, 3:].numpy() > 0)
    )
    regions = gw.explain("car", planted(), data, width=1)
    labels = torch.tensor(2 * data.concepts.up.to_numpy() - 1)
    kernel = (
        1 + (-torch.cdist(data.x, data.x).double().square() / regions.kernels.widths[0] ** 2).exp()
    )
    own = torch.tensor(data.subject == 4)
    others = ~own & ~labels.isnan()
    spreads = []
    for ridge in (1, 0.1):
        system = kernel[others][:, others] + ridge * torch.eye(int(others.sum()))
        refit = kernel[own][:, others] @ torch.linalg.solve(system, labels[others])
        spreads.append(float((regions.values[own, 0] - refit).std()))  # Up to the threshold.
    assert min(spreads) < 1e-4


def test_tcar_follows_the_true_shares_on_digits():
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    x, order = x.float() / 16, torch.randperm(len(y))
    train, test = order[:1300], order[1300:]
    layers = lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))  # noqa: E731
    examples = gw.Data(x[train], concepts=shapes_of(y[train]))
    net = trained(layers, x[train], y[train])
    regions = gw.explain("car", net, x[test], examples=examples, target=y[test])
    truth = shapes_of(np.arange(10)).T.to_numpy()
    assert np.corrcoef(regions.scores.ravel(), truth.ravel())[0, 1] > 0.99


@pytest.mark.parametrize("method", ["integrated_gradients", "gradient_shap", "kernel_shap", "lime"])
def test_any_attribution_finds_a_concepts_own_feature(method):
    model, data = planted(), rows(400)
    density = gw.explain("car", model, data).density(model)
    result = gw.explain(method, density, data.x[:50], target="idle")
    assert result.values.abs().mean(0).argmax() == 2
    assert result.labels[0] == ["idle"]
    if method in ("integrated_gradients", "kernel_shap"):
        change = density.predict(data.x[:50]) - density.predict(torch.zeros(1, 4))
        assert_close(result.values.sum(1), change[:, 2], atol=2e-3, rtol=0)


def test_a_density_is_a_model_like_any_other(tmp_path):
    layers = nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(True)
    net, x = nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 2)), torch.randn(30, 1, 6, 6)
    model = gw.wrap(net, preprocess=lambda x: 2 * x)
    regions = gw.explain("car", model, gw.Data(x, concepts={"c": x.mean((1, 2, 3)) > 0}), layer="3")
    gw.save(regions, path := tmp_path / "saved.glass")
    density = gw.load(path).density(model, "c")
    net[5].register_forward_hook(lambda *_: pytest.fail("A layer after the cut ran."))
    body, head = density.split("1")
    assert_close(head(body(x)), density.predict(x))
    for method in ("grad_cam", "deeplift", "occlusion"):
        assert gw.explain(method, density, x[:4]).values.any()
    gw.save(density, path)
    assert_close(gw.load(path, base=model).predict(x), density.predict(x))


def test_a_density_refuses_another_model_and_an_unknown_concept():
    regions = gw.explain("car", planted(), rows())
    with pytest.raises(gw.ModelError, match="other weights"):
        regions.density(planted((1.0,) * 4))
    with pytest.raises(gw.SettingsError, match="Did you mean 'idle'"):
        regions.density(planted(), "idel")


def test_rows_far_from_all_examples_are_counted():
    x = torch.cat([torch.zeros(3, 4), torch.full((1, 4), 50.0)])
    assert gw.explain("car", planted(), x, examples=rows()).diagnostics["far_rows"] == 0.25


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["tcav", "car", "activation_map"])
def test_a_gpu_gives_the_same(method):
    here, there = (gw.explain(method, planted().to(d), rows()) for d in ("cpu", "cuda"))
    for name in attrs.fields_dict(type(here)).keys() & {"values", "coordinates"}:
        assert_close(getattr(there, name), getattr(here, name), atol=1e-3, rtol=0)


@pytest.mark.parametrize("side", ["left", "right"])
def test_gradients_reach_the_categories_through_the_density_of_a_difference(side):
    frame = pd.DataFrame({"age": np.linspace(20, 80, 30), "sex": ["f", "m", "x"] * 10})
    data, models = gw.Data(frame, concepts={"old": frame.age > 50}), {}
    for name in ("left", "right"):
        table = kit.TableEncoder.fit(frame)
        module = nn.Sequential(table, nn.Linear(table.width, 5), nn.Tanh(), nn.Linear(5, 1))
        models[name] = gw.Model(module, columns=table.columns, hints=table.hints("0"))

    def scores(model, layer):
        density = gw.explain("car", model, data, layer=layer).density(model)
        return gw.explain("integrated_gradients", density, frame[:4], steps=8).values

    expected = scores(models[side], "2")
    assert expected.all()
    assert_close(scores(models["left"] - models["right"], f"{side}.2"), expected)
