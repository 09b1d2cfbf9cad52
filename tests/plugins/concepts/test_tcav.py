"""TCAV against closed forms and planted truths, and its test against meaningless concepts."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from torch import nn
from torch.testing import assert_close

import glasswork as gw
from glasswork_concepts.examples import Concept
from glasswork_concepts.significance import shuffled
from tests.plugins.concepts.cases import planted, rows


def test_it_finds_what_the_model_uses_and_nothing_else():
    result = gw.explain("tcav", planted(), rows())
    table = result.to_frame()
    assert table.score["up"].to_dict() == {"well": 0, "ill": 1}
    assert table.score["down"].to_dict() == {"well": 1, "ill": 0}
    assert result.significant.tolist() == [[True, True], [True, True], [False, False]]
    assert result.accuracy.min() > 0.9
    assert (result.adjusted >= result.p_values).all()
    assert result.p_values.min() == pytest.approx(1 / 1000)


def test_the_vector_is_a_ridge_classifiers_normal():
    data = rows()
    x = data.x @ torch.randn(4, 4)
    result = gw.explain("tcav", planted(), data.replace(x=x), ridge=0.01)
    alpha = 0.01 * float((x - x.mean(0)).square().sum())
    normal = torch.tensor(Ridge(alpha).fit(x, data.concepts.up).coef_).float()
    assert_close(result.vectors[0], normal / normal.norm(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("ridge", [1e-5, 0.1])
def test_a_narrow_layer_gives_what_the_same_layer_with_idle_units_does(ridge):
    narrow, wide = nn.Linear(4, 6), nn.Linear(4, 300)
    wide.weight.data.zero_()[:6], wide.bias.data.zero_()[:6] = narrow.weight.data, narrow.bias.data
    last = nn.Linear(6, 2)
    nets = (
        nn.Sequential(first, nn.Tanh(), nn.ZeroPad1d((0, 6 - first.out_features)), last)
        for first in (narrow, wide)
    )
    one, other = (gw.explain("tcav", net, rows(), layer="1", ridge=ridge) for net in nets)
    assert_close(one.vectors, other.vectors[:, :6], atol=0.01, rtol=0)
    assert_close(one.accuracy, other.accuracy, atol=0.01, rtol=0)
    assert_close(one.p_values, other.p_values, atol=0.01, rtol=0)


@pytest.mark.parametrize("pool", [True, False])
def test_values_are_directional_derivatives(pool):
    layers = nn.Conv2d(1, 3, 2), nn.Tanh(), nn.Conv2d(3, 2, 2), nn.Tanh(), nn.Flatten()
    net, x = nn.Sequential(*layers, nn.Linear(8, 3)).double(), torch.randn(30, 1, 4, 4).double()
    data = gw.Data(x, concepts={"bright": x.mean((1, 2, 3)) > 0})
    result = gw.explain("tcav", net, data, layer="1", pool=pool, targets=[0, 2])
    step = 1e-5 * result.vectors[0].double().view(3, *[1 if pool else 3] * 2)
    hidden = net[:2](x)
    expected = ((net[2:](hidden + step) - net[2:](hidden - step)) / 2e-5)[:, [0, 2]].detach()
    assert_close(result.values[..., 0], expected, atol=1e-6, rtol=1e-4)
    assert_close(result.scores[0], (expected > 0).double().mean(0))
    assert_close(result.sensitivity[0], expected.mean(0), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("method", ["tcav", "car"])
@pytest.mark.parametrize("subjects", [100, 12])
def test_meaningless_concepts_get_uniform_p_values(method, subjects):
    """With 12 subjects, a concept is a coin toss for each, and a subject's rows are alike."""
    rng = np.random.default_rng(0)
    subject = np.arange(100) % subjects
    x = rng.normal(size=(subjects, 4))[subject] + 0.2 * rng.normal(size=(100, 4))
    data = gw.Data(x, concepts=(rng.random((subjects, 200)) < 0.5)[subject], subject=subject)
    result = gw.explain(method, planted(), data, permutations=99, target="ill")
    assert (result.p_values <= 0.05).double().mean() < 0.09
    assert 0.44 < result.p_values.mean() < 0.58
    assert not result.significant.any()
    assert result.accuracy.mean() < 0.56


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=30))
def test_shuffles_respect_subjects(pairs):
    subjects, present = map(np.array, zip(*pairs, strict=True))
    concept = Concept("c", np.arange(len(pairs)), present, subjects)
    labels = shuffled(concept, 5, np.random.default_rng(0)).numpy() > 0
    shares = pd.DataFrame(labels.T).groupby(subjects).mean()
    whole = shares[0].isin([0, 1])
    assert (labels[0] == present).all()
    assert shares[whole].isin([0, 1]).all(axis=None)
    assert shares[whole].sum().nunique() == 1
    assert (shares[~whole].nunique(axis=1) == 1).all()


def test_a_regression_and_one_logit():
    net = nn.Sequential(nn.Identity(), nn.Linear(4, 1))
    net[1].weight.data = torch.tensor([[1.0, 0, 0, 0]])
    assert gw.explain("tcav", net, rows()).scores[0].tolist() == [0, 1]
    assert gw.explain("tcav", gw.wrap(net, kind="values"), rows()).scores[0].tolist() == [1]


def test_a_layer_that_does_not_lead_to_the_output_is_refused():
    with pytest.raises(gw.LayerError, match="does not change with layer"):
        gw.explain("tcav", planted((0.0,) * 4), rows())
