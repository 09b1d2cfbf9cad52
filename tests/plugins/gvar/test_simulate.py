import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import glasswork as gw
from glasswork_gvar import linear_var, lorenz96, lotka_volterra, score


def solved(slope, start):
    return solve_ivp(lambda _, x: slope(x), (0, 0.1), start, rtol=1e-9, atol=1e-9).y[:, -1]


def test_lorenz_follows_its_equation():
    truth = lorenz96(6, 40)
    x = truth.series.to_numpy()
    step = solved(lambda x: (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + 10, x[-2])
    np.testing.assert_allclose(x[-1], step, atol=1e-3)
    assert np.flatnonzero(truth.adjacency[:, 3]).tolist() == [1, 2, 3, 4]


def test_lotka_volterra_follows_its_equation():
    truth = lotka_volterra(2, 3, noise=0)

    def slope(x):
        prey, predators = x[:2], x[2:]
        grown = prey * (1.1 - 0.2 * predators.sum() - 2.75e-5 * prey)
        return np.r_[grown, predators * (0.2 * prey.sum() - 1.1)]

    x = truth.series.to_numpy()
    np.testing.assert_allclose(x[1], solved(slope, x[0]), rtol=1e-2)
    assert truth.signs.tolist() == [[0, 0, 1, 1]] * 2 + [[-1, -1, 0, 0]] * 2


@given(count=st.integers(3, 8), lags=st.integers(1, 4), seed=st.integers(0, 999))
def test_random_vars_are_stable_with_the_stated_parents(count, lags, seed):
    truth = linear_var(count, 200, lags=lags, seed=seed)
    assert truth.series.abs().max().max() < 50
    assert (truth.adjacency.sum(0) == 3).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda: lorenz96(3),
        lambda: lorenz96(8, 50, forcing=1e4),
        lambda: lotka_volterra(3),
        lambda: linear_var(2),
        lambda: linear_var(coefficients=[[1.1]]),
    ],
)
def test_impossible_simulations_are_refused(call):
    with pytest.raises(gw.SettingsError):
        call()


def test_scores_by_hand(result):
    truth = np.eye(4)
    truth[0, 1], truth[1, 2], truth[3, 0] = 1, 1, -1
    scores = score(result, truth)
    assert scores["accuracy"] == 11 / 12
    assert scores["balanced_accuracy"] == pytest.approx((2 / 3 + 1) / 2)
    assert scores["positive_signs"] == (1 / 2 + 1) / 2
    assert scores["negative_signs"] == pytest.approx(10 / 11 / 2)
    assert score(result, nx.DiGraph([("level", "pain"), ("dose", "level")]))["auroc"] == 1
    assert np.isnan(score(result, np.eye(4))["auroc"])
    with pytest.raises(gw.DataError, match="4 x 4"):
        score(result, np.eye(3))
