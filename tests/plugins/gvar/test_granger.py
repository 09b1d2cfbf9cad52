import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats
from sklearn.metrics import balanced_accuracy_score
from torch import nn

import glasswork as gw
from glasswork import kit
from glasswork_gvar import linear_var, lorenz96, lotka_volterra, score, threshold, var_test
from glasswork_gvar.confirm import confirm
from glasswork_gvar.series import read
from tests.plugins.gvar.cases import Recurrent, windows_of

EDGES = {("dose", "level"), ("level", "pain")}


def graph_of(series, **settings):
    return gw.explain("granger", gw.fit("gvar", series, **settings), series)


def test_edges_have_direction_sign_lag_and_stability(result):
    assert set(result.graph.edges) == EDGES
    up, down = result.graph["dose"]["level"], result.graph["level"]["pain"]
    assert (up["sign"], up["lag"], down["sign"], down["lag"]) == (1, 1, -1, 3)
    assert min(up["stability"], down["stability"], up["consistency"]) > 0.95
    assert up["strength"] == result.strength[0, 1] > 10 * result.strength[1, 0]
    assert result.graph.nodes["weather"]["self_strength"] == pytest.approx(0.4, abs=0.15)
    assert not result.instantaneous.edges


def test_units_do_not_matter(planted, result):
    rescaled = graph_of(planted.assign(level=planted.level * 1000, dose=planted.dose + 1e8))
    assert set(rescaled.graph.edges) == EDGES
    np.testing.assert_allclose(rescaled.strength, result.strength, atol=0.02)


def test_columns_are_matched_by_name(model, planted, result):
    again = gw.explain("granger", model, planted.iloc[:, ::-1].assign(note="unused"))
    np.testing.assert_array_equal(again.strength, result.strength)


def test_short_runs_with_missing_values_and_a_constant_column():
    random = np.random.default_rng(0)
    weights = [[0.5, 0.6, 0], [0, 0.3, 0], [0, 0, 0.5]]
    runs = [
        linear_var(steps=int(steps), coefficients=weights, seed=seed).series.assign(flat=0.1)
        for seed, steps in enumerate(random.integers(1, 16, 60))
    ]
    runs[0].iloc[0, 0] = np.nan
    found = graph_of(runs)
    assert list(found.graph.edges) == [("x0", "x1")]
    assert found.diagnostics["constant"] == ("flat",)
    assert found.diagnostics["missing_values"] == {"x0": 1}
    assert not found.strength[3].any()
    assert not found.strength[:, 3].any()


def test_curved_effects_that_a_linear_test_misses():
    x = np.random.default_rng(0).normal(size=(500, 5))
    x[1:, 1] += 0.7 * x[:-1, 0] ** 2
    x[1:, 4] += x[:-1, 2] * x[:-1, 3]
    found = graph_of(x)
    assert set(found.graph.edges) == {("x0", "x1"), ("x2", "x4"), ("x3", "x4")}
    assert found.to_frame().consistency.max() < 0.7
    assert len(var_test(x).graph.edges) < 3


def test_lorenz_96():
    truth = lorenz96(10, 500)
    scores = score(graph_of(truth.series), truth)
    assert scores["auroc"] > 0.99
    assert scores["balanced_accuracy"] > 0.96


@pytest.mark.parametrize("seed", [0, 3])
def test_lotka_volterra_signs(seed):
    truth = lotka_volterra(4, 1000, seed=seed)
    scores = score(graph_of(truth.series), truth)
    assert min(scores["positive_signs"], scores["negative_signs"]) > 0.95


def test_old_values_of_a_smooth_cause_do_not_stand_in_for_the_latest():
    truth = lotka_volterra(4, 1000, seed=1)
    oldest_first = np.arange(1.0, 11)[:, None, None] * truth.adjacency
    found = confirm(read(truth.series), oldest_first, seed=0).p_values < 1e-4
    assert found[0][truth.adjacency].all()
    assert not found[1:].any()


def test_a_late_effect_of_a_smooth_cause_keeps_its_lag():
    series = lotka_volterra(2, 600).series
    noise = np.random.default_rng(0).normal(0, 0.2 * series.prey0.std(), 600)
    edge = graph_of(series.assign(catch=series.prey0.shift(5) + noise)).graph["prey0"]["catch"]
    assert (edge["sign"], edge["lag"]) == (1, 5)


UNRELATED = {
    "white": lambda noise: noise,
    "persistent": lambda noise: signal.lfilter([1], [1, -0.95], noise, axis=0),
    "random walks": lambda noise: noise.cumsum(0),
    "smoothed": lambda noise: signal.lfilter(np.ones(20), [1], noise, axis=0),
    "rare events": lambda noise: noise > 1.7,
    "own baselines": lambda noise: [run + 3 * run[0] for run in np.split(noise, 8)],
}


@pytest.mark.parametrize("kind", UNRELATED)
def test_unrelated_series_get_almost_no_edges(kind):
    series = UNRELATED[kind](np.random.default_rng(0).normal(size=(400, 11)))
    overfitted = graph_of(series, lags=2, sparsity=0.1, smoothness=0.0)
    assert len(overfitted.graph.edges) <= 1


def test_dependence_within_a_step_is_reported_apart():
    x = np.random.default_rng(0).normal(size=(500, 4))
    x[:, 1] += 2 * x[:, 0]
    found = graph_of(signal.lfilter([1], [1, -0.6], x, axis=0))
    assert not found.graph.edges
    assert list(found.instantaneous.edges) == [("x0", "x1")]
    assert found.instantaneous["x0"]["x1"]["correlation"] == pytest.approx(0.894, abs=0.03)
    assert max(found.strength[0, 1], found.strength[1, 0]) < 0.1
    assert "hidden cause" in found.diagnostics["caution"]


def test_netsim_is_flagged_as_undersampled(public_data):
    with np.load(public_data / "netsim_sim3.npz") as netsim:
        found, truth = graph_of(netsim["X"][0]), netsim["adjacency"].T
    assert score(found, truth)["auroc"] > 0.65
    assert len(found.instantaneous.edges) >= 10


def test_a_weak_shortcut_is_kept_in_a_noisy_series_and_dropped_in_a_flow():
    strength = np.array([[0.9, 0.5, 0.15], [0, 0.9, 0.5], [0, 0, 0.9]])
    arguments = strength > 0, strength, strength.diagonal()
    assert not threshold.relayed(*arguments, np.full(3, 0.6)).any()
    assert np.argwhere(threshold.relayed(*arguments, np.full(3, 0.1))).tolist() == [[0, 2]]


def test_a_narrow_pass_needs_firm_edges_of_like_strength():
    q_values = np.array([[1, 0.001, 0.03], [0.03, 1, 0.2], [1, 1, 1]])
    strength = np.array([[0, 0.4, 0.3], [0.1, 0, 0.4], [0, 0, 0]])
    assert np.argwhere(threshold.confirmed(q_values, strength, 0.05)).tolist() == [[0, 1], [0, 2]]
    assert not threshold.confirmed(q_values.clip(0.03), strength, 0.05).any()


class Attending(nn.Module):
    def __init__(self, variables):
        super().__init__()
        self.embed, self.position = nn.Linear(variables, 16), nn.Parameter(torch.randn(4, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        self.out = nn.Linear(64, variables)

    def forward(self, window):
        return self.out(self.layer(self.embed(window) + self.position).flatten(1))


@pytest.mark.parametrize("make", [Recurrent, Attending])
def test_a_users_trained_forecaster(make, planted):
    network = make(4)
    x, y = (torch.tensor(part).float() for part in windows_of(planted, 4))

    def loss(_):
        return (network(x) - y).square().mean()

    kit.train(network, loss, lambda: [0], epochs=100, seed=0, learning_rate=0.02)
    found = gw.explain("granger", network, planted, lags=4)
    assert set(found.graph.edges) == EDGES
    assert found.to_frame().sort_values("cause")[["sign", "lag"]].to_numpy().tolist() == [
        [1, 1],
        [-1, 3],
    ]
    assert gw.explain("granger", network, gw.Data(x, y=y)).signs.tolist() == found.signs.tolist()


WEIGHTS = np.array([[0.4, 0.6, 0, 0], [0, 0.4, 0, 0], [0, 0, 0.4, 0], [0, 0, 0.3, 0.4]])


@pytest.mark.parametrize(
    "forecaster",
    [
        lambda window: window[:, -1] @ torch.tensor(WEIGHTS).to(window),
        lambda window: window.numpy()[:, -1] @ WEIGHTS,
    ],
    ids=["torch", "numpy"],
)
def test_strength_is_the_standardised_slope_and_edges_need_model_and_data(forecaster, planted):
    found = gw.explain("granger", forecaster, planted, lags=3)
    spread = planted.std().to_numpy()
    np.testing.assert_allclose(found.strength, WEIGHTS * spread[:, None] / spread, atol=1e-5)
    assert list(found.graph.edges) == [("dose", "level")]
    assert found.diagnostics["unused_causes"] == (("level", "pain"),)
    cut = gw.explain("granger", forecaster, planted, lags=3, threshold=0.1)
    assert set(cut.graph.edges) == {("dose", "level"), ("weather", "pain")}


@pytest.mark.parametrize(
    ("forecaster", "settings", "message"),
    [
        (lambda w: w[:, -1], {}, "lags="),
        (lambda w: w, {"lags": 2}, "outputs="),
        (lambda w: w[:, -1].sqrt(), {"lags": 2}, "not finite"),
        (lambda w: w[:, -1], {"lags": 2, "threshold": "forward_backward"}, "backward="),
        (lambda w: w[:, -1], {"lags": 2, "threshold": "tests"}, "Did you mean 'test'"),
    ],
)
def test_unsuitable_forecasters_are_named(planted, forecaster, settings, message):
    with pytest.raises(gw.GlassworkError, match=message):
        gw.explain("granger", forecaster, planted, **settings)


def test_forward_backward_on_a_linear_series(model, planted):
    found = gw.explain("granger", model, planted, threshold="forward_backward")
    assert set(found.graph.edges) == EDGES
    assert found.diagnostics["agreement"] == 1
    assert found.plot("stability").axes[0].get_xlabel() == "share of pairs kept"


@given(count=st.integers(2, 5), seed=st.integers(0, 999))
def test_agreement_equals_algorithm_1_by_brute_force(count, seed):
    forward, backward = np.random.default_rng(seed).random((2, count, count))
    edges, _, agreement = threshold.forward_backward(forward, backward)
    pairs = ~np.eye(count, dtype=bool)
    for kept, found in enumerate(agreement, 1):
        a, b = (s >= np.sort(s)[-kept] for s in (forward[pairs], backward.T[pairs]))
        both = balanced_accuracy_score(a, b) + balanced_accuracy_score(b, a)
        assert found == pytest.approx(both / 2)
    assert forward[edges].min() > forward[pairs & ~edges].max()


def test_forward_backward_is_not_misled_by_one_agreeing_edge():
    forward = np.arange(100.0).reshape(10, 10)
    backward = np.random.default_rng(0).random((10, 10)) + 10 * (forward >= 70)
    backward[9, 8], backward[7, 0] = 20, 0
    assert threshold.forward_backward(forward, backward.T)[0].sum() == 26


def test_var_test_equals_nested_least_squares(planted):
    found = var_test(planted)
    assert found.diagnostics["lags"] == 3
    assert set(found.graph.edges) == EDGES
    x, y = windows_of(planted, 3)

    def error(causes):
        design = np.c_[np.ones(len(x)), x[..., causes].reshape(len(x), -1)]
        return np.linalg.lstsq(design, y)[1]

    full, free = error(range(4)), len(x) - 13
    ratios = [(error(np.delete(range(4), c)) - full) / 3 / (full / free) for c in range(4)]
    pairs = ~np.eye(4, dtype=bool)
    expected = stats.false_discovery_control(stats.f.sf(ratios, 3, free)[pairs])
    np.testing.assert_allclose(found.q_values[pairs], expected, rtol=1e-6)


def test_one_variable_has_no_edges(planted):
    found = graph_of(planted.dose, steps=20)
    assert found.names == ("dose",)
    assert found.to_frame().empty
    assert "could not be shown" not in found._repr_html_()
