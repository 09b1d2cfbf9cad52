import copy

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import glasswork as gw
from glasswork.kit import seeded
from glasswork_gvar import linear_var, lorenz96
from glasswork_gvar.network import Gated
from glasswork_gvar.training import Choice, Trainer
from tests.plugins.gvar.cases import windows_of

EDGES = {("dose", "level"), ("level", "pain")}
FIXED = {"lags": 3, "sparsity": 1.0, "smoothness": 0.0}


def test_the_search_finds_the_lags(model):
    assert model.lags == model.report.lags == 3
    assert {"sparsity", "smoothness"} <= set(model.report.trials.stage)


@given(lags=st.integers(1, 3), count=st.integers(1, 4), seed=st.integers(0, 99))
def test_closed_forms_match_the_definitions(lags, count, seed):
    with seeded(seed):
        network = Gated(torch.randn(count, lags * count), torch.rand(count, 1) + 0.1, 3).double()
        nn.init.normal_(network.weight)
        z, following = torch.randn(2, 5, lags, count).double()
    coefficients, forecast = network.coefficients(z), network(z.requires_grad_())
    intercept = (network.unit * network.shift[0]).T
    torch.testing.assert_close(forecast, (coefficients * z[..., None]).sum((1, 2)) + intercept)
    slope = torch.autograd.grad(forecast[:, -1].sum(), z)[0]
    torch.testing.assert_close(network.slopes(z, count - 1), slope)
    change = (network.coefficients(following) - coefficients) / network.unit[:, 0]
    terms = network.terms(z, following)
    torch.testing.assert_close(terms.roughness, change.square().sum((0, 1, 2)) / 5)
    torch.testing.assert_close(terms.forecast * network.unit, forecast.T)


@pytest.mark.parametrize("effects", [slice(None), slice(None, None, 2)])
def test_candidates_fitted_at_once_equal_those_fitted_apart(effects):
    trainer = Trainer(
        values=torch.tensor(np.array(linear_var(4, 200).series)).float(),
        membership=torch.eye(2).repeat(2, 1),
        network=None,
        hidden=3,
        steps=8,
        learning_rate=0.04,
        batch_size=140,
        seed=0,
        effects=effects,
    )
    rows = np.split(np.arange(2, 200), [150])
    confirmed = np.arange(32).reshape(2, 4, 4) % 3 == 0
    choices = [Choice(2, 0.4, 0), Choice(2, 2.5, 3, confirmed), Choice(2, 1, 0.1), Choice(1, 1, 0)]
    for choice, errors in zip(choices, trainer.errors(*rows, choices), strict=True):
        np.testing.assert_allclose(errors, next(trainer.errors(*rows, [choice])), atol=1e-4)


def test_forecasts_agree_and_are_near_the_noise_floor(model, planted):
    x, y = windows_of(planted, 3)
    fitted = model.fitted(planted)
    np.testing.assert_allclose(fitted, model.predict(x), atol=1e-4)
    assert fitted.index[0] == 3
    assert (fitted - y).std().between(0.85, 1.1).all()
    ahead = model.forecast(planted[:100], steps=2)
    np.testing.assert_allclose(ahead.loc[1], fitted.loc[100], atol=1e-5)
    extended = np.vstack([planted[:100], ahead.loc[1]])
    np.testing.assert_allclose(ahead.loc[2], model.forecast(extended).loc[1], atol=1e-5)
    both = model.forecast([planted[:50], planted[:100]], steps=2)
    np.testing.assert_allclose(both.loc[1], ahead, atol=1e-5)


def test_coefficients_recover_the_planted_ones(model, planted):
    dated = planted.set_index(pd.date_range("2024-01-01", periods=len(planted)))
    traces = model.coefficients(dated, effects=["pain"])
    table = traces.to_frame()
    assert table.index[0] == dated.index[3]
    expected = -0.5 * planted.level.std() / planted.pain.std()
    assert table[3, "level", "pain"].median() == pytest.approx(expected, abs=0.1)
    assert table[1, "weather", "pain"].abs().max() < 0.05


def test_penalties_do_what_they_say():
    series = lorenz96(6, 200).series

    def coefficients(**settings):
        return gw.fit("gvar", series, lags=1, **settings).coefficients(series).values

    free = coefficients(sparsity=0.0, smoothness=0.0)
    smooth = coefficients(sparsity=0.0, smoothness=10.0)
    sparse = coefficients(sparsity=2.0, smoothness=0.0)
    assert np.diff(smooth, axis=0).std() < np.diff(free, axis=0).std() / 3
    assert np.abs(sparse[:, 0, 3, 0]).mean() < np.abs(free[:, 0, 3, 0]).mean() / 3


def test_a_group_keeps_its_weak_member():
    weights = np.zeros((5, 5))
    weights[0, 4], weights[1, 4] = 1.0, 0.2
    series = linear_var(steps=400, coefficients=weights).series
    settings = {"lags": 1, "sparsity": 7.0, "smoothness": 0.0}
    alone, grouped = (
        gw.explain("granger", gw.fit("gvar", series, groups=groups, **settings), series)
        for groups in (None, {"drugs": ["x0", 1]})
    )
    assert grouped.strength[1, 4] > 2 * alone.strength[1, 4]
    assert list(grouped.between_groups().edges) == [("drugs", "x4")]


class PerStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 16))

    def forward(self, step):
        return self.layers(step).view(-1, 4, 4)


class PerWindow(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.GRU(4, 16, batch_first=True)

    def forward(self, window):
        return self.recurrent(window)[0]


@pytest.mark.parametrize("make", [PerStep, PerWindow])
def test_a_users_network_is_copied_trained_and_saved(make, planted, tmp_path):
    network = make()
    before = copy.deepcopy(network.state_dict())
    model = gw.fit("gvar", planted, network=network, **FIXED)
    torch.testing.assert_close(network.state_dict(), before)
    graph = gw.explain("granger", model, planted).graph
    assert set(graph.edges) == EDGES
    assert graph["level"]["pain"]["sign"] == -1
    assert graph["level"]["pain"]["strength"] > 0.25
    gw.save(model, tmp_path / "own.glass")
    loaded = gw.load(tmp_path / "own.glass", base=make())
    np.testing.assert_allclose(loaded.forecast(planted), model.forecast(planted), atol=1e-5)


def test_validation_rows_judge_but_do_not_train(planted):
    model = gw.fit("gvar", planted[:300], validation=planted[300:], lags=3, steps=30)
    assert model.report.diagnostics["windows"] == 297


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": {"g": ["doze"]}}, "Did you mean 'dose'"),
        ({"groups": {"g": ["dose"], "h": ["dose"]}}, "is in group"),
        ({"groups": ["dose"]}, "must map"),
        ({"network": nn.Linear(4, 3), **FIXED}, r"\(N, 16\)"),
        ({"network": "mlp"}, "nn.Module"),
        ({"lags": 0}, "at least 1"),
    ],
)
def test_bad_settings_are_named(planted, settings, message):
    with pytest.raises(gw.GlassworkError, match=message):
        gw.fit("gvar", planted, **settings)


def test_misuse_of_the_model_is_named(model, planted):
    with pytest.raises(gw.DataError, match=r"model\.forecast"):
        model.predict(planted)
    with pytest.raises(gw.DataError, match="'pain'"):
        model.forecast(planted.drop(columns="pain"))
    with pytest.raises(gw.DataError, match="3 consecutive"):
        model.forecast(planted[:2])


@pytest.mark.gpu
def test_a_gpu_gives_the_same_graph(planted, result):
    model = gw.fit("gvar", planted, device="cuda")
    found = gw.explain("granger", model, planted)
    assert set(found.graph.edges) == set(result.graph.edges)
    np.testing.assert_allclose(found.strength, result.strength, atol=0.05)
