import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import glasswork as gw
from glasswork import kit
from glasswork.testing._observe import assert_same
from tests.plugins.fairness.cases import classifier, rows


def proxy(probabilities, data, metric):
    """Eqs. 7.3 and 7.4 as they are printed."""
    a, y = torch.tensor(data.protected).double(), data.y if metric == "eod" else 1
    first, second = (1 - a) * y, a * y
    return (probabilities * first).sum() / first.sum() - (
        probabilities * second
    ).sum() / second.sum()


@pytest.mark.parametrize("metric", ["spd", "eod"])
def test_influence_is_the_mean_gradient_of_the_proxy_whatever_the_batch(metric):
    module, data = classifier().double(), rows(203)
    x = data.x.double().requires_grad_()
    first = module.first(x)
    second = module.second(module.norm(first).relu())
    value = proxy(module.last(second.relu())[:, 0].sigmoid(), data, metric)
    slopes = torch.autograd.grad(value, [first, second, x])
    result = gw.explain("bias_influence", gw.wrap(module, batch_size=7), data, metric=metric)
    assert list(result.units) == ["first", "second"]
    assert result.proxy == pytest.approx(value.item())
    for found, slope in zip([*result.units.values(), result.inputs["input"]], slopes, strict=True):
        np.testing.assert_allclose(found, slope.mean(0), atol=1e-12)
    removal = -(slopes[1] * second).sum(0).detach()
    np.testing.assert_allclose(result.unit_removal["second"], removal, atol=1e-12)


def test_the_attribute_is_the_feature_whose_removal_narrows_the_gap():
    data = rows(2000)
    frame = pd.DataFrame(data.x.numpy(), columns=[*"abcde", "sex"])
    result = gw.explain("bias_influence", classifier(), data.replace(x=frame))
    features = result.to_frame().query("kind == 'input'").set_index("unit").removal
    assert features.abs().idxmax() == "sex"
    assert features["sex"] > -0.9 * result.proxy > 0
    assert result.diagnostics["explained_by_inputs"] == pytest.approx(result.proxy, abs=0.01)


def test_categorical_columns_are_followed_through_the_encoder():
    data = rows(500)
    frame = pd.DataFrame({"age": data.x[:, 0], "sex": np.where(data.protected, "m", "f")})
    encoder, linear = kit.TableEncoder.fit(frame), nn.Linear(3, 1)
    linear.weight.data = torch.tensor([[0.5, -0.5, 0.5]])
    model = gw.Model(
        nn.Sequential(encoder, linear), columns=encoder.columns, hints=encoder.hints("0")
    )
    result = gw.explain("bias_influence", model, data.replace(x=frame))
    assert result.features == {"input": ("age", "sex")}
    assert np.isnan(result.inputs["input"]).tolist() == [False, True]
    assert result.input_removal["input"].sum() == pytest.approx(-result.proxy, rel=0.01)
    assert result.plot().axes


def test_a_channel_is_the_sum_of_its_positions():
    layers = nn.Conv2d(1, 3, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(48, 1)
    data = rows(40).replace(x=torch.randn(40, 1, 6, 6))
    channels, positions = (
        gw.explain("bias_influence", nn.Sequential(*layers), data, units=units)
        for units in ("channels", "positions")
    )
    assert positions.units["0"].shape == (3, 4, 4)
    assert_same(channels.units["0"], positions.units["0"].sum((1, 2)), 1e-4)
    assert positions.inputs["input"].shape == (1, 6, 6)
    assert positions.plot("influence").axes


def test_the_two_groups_that_differ_most_are_compared():
    result = gw.explain("bias_influence", classifier(3), rows(900, groups=3))
    assert result.between == ("0", "2")
    assert result.proxy < -0.1


def test_an_undefined_gap_is_refused():
    data = rows(100)
    data = data.replace(y=data.y * torch.tensor(data.protected))
    with pytest.raises(gw.DataError, match=r"true positive rate is undefined.*0: 0"):
        gw.explain("bias_influence", classifier(), data, metric="eod")


@pytest.mark.gpu
def test_a_gpu_gives_the_same_influences():
    found, expected = (
        gw.explain("bias_influence", gw.wrap(classifier(), device=device), rows(300))
        for device in ("cuda", "cpu")
    )
    assert_same(expected.units, found.units, 1e-3)
