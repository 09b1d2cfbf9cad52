import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import glasswork as gw
from glasswork_vadesc import metrics, outcomes, simulate

TIED_ROWS = st.lists(
    st.tuples(st.integers(0, 5), st.integers(0, 6), st.booleans()), min_size=1, max_size=40
)


def exponential(rows, seed=0, censoring=2.0):
    rng = np.random.default_rng(seed)
    scale = np.exp(rng.normal(size=rows))
    death, end = rng.exponential(scale), rng.exponential(censoring, rows)
    return scale, death, np.minimum(death, end), death <= end


@given(TIED_ROWS)
def test_concordance_counts_every_pair(rows):
    credits = [
        (np.sign(risk - other) + 1) / 2
        for risk, time, event in rows
        for other, later, seen in rows
        if event and (later > time or (later == time and not seen))
    ]
    expected = np.mean(credits) if credits else np.nan
    assert metrics.concordance(*map(list, zip(*rows, strict=True))) == pytest.approx(
        expected, nan_ok=True
    )


def test_brier_score_under_censoring_estimates_the_uncensored_one():
    scale, death, time, event = exponential(40_000)
    grid = np.linspace(0.1, 2, 12)
    curves = np.exp(-grid / scale[:, None])
    plain = ((curves - (death[:, None] > grid)) ** 2).mean(0)
    expected = np.trapezoid(plain, grid) / 1.9
    assert metrics.integrated_brier(curves, grid, time, event) == pytest.approx(expected, abs=2e-3)
    assert metrics.integrated_brier(curves[:, 3], grid[3], time, event) == pytest.approx(
        plain[3], abs=2e-3
    )


@given(TIED_ROWS)
def test_weights_of_the_dead_reproduce_kaplan_meier_despite_ties(rows):
    _, time, event = map(np.array, zip(*rows, (0, 7, False), strict=True))
    time, at = time.astype(float), np.arange(7.0)
    died, alive = outcomes.horizon_weights(time, event, at)
    assert alive.mean(0) == pytest.approx(outcomes.kaplan_meier(time, event, at))
    assert died.mean(0) == pytest.approx(1 - alive.mean(0))


@pytest.mark.parametrize("censoring", [5.0, 0.3])
def test_calibration_passes_the_true_model_at_any_censoring_and_fails_a_wrong_one(censoring):
    scale, _, time, event = exponential(20_000, censoring=censoring)
    assert metrics.d_calibration(np.exp(-time / scale), event) > 0.05
    assert metrics.d_calibration(np.exp(-2 * time / scale), event) < 1e-6
    assert metrics.calibration_error(np.exp(-0.3 / scale), 0.3, time, event) < 0.015
    assert metrics.calibration_error(np.exp(-0.6 / scale), 0.3, time, event) > 0.1


def test_relative_error_is_capped_and_forgives_outliving_the_censoring():
    errors = metrics.relative_absolute_error(
        [12, 50, 3, 5, 99], [10, 10, 0, 10, 10], [1, 1, 1, 0, 0]
    )
    assert errors == pytest.approx(((0.2 + 1 + 1) / 3, 0.25))


@given(st.permutations(range(4)))
def test_cluster_accuracy_ignores_the_numbering(order):
    true = np.repeat(range(4), 5)
    found = np.array(order)[true]
    found[0] = found[-1]
    assert metrics.cluster_accuracy(np.eye(4)[found], true) == 0.95


def test_log_rank_of_two_groups_is_scipys():
    scale, _, time, event = exponential(200)
    time, group = time.round(1), (scale > 1).astype(int)
    sides = [
        stats.CensoredData.right_censored(time[group == g], ~event[group == g]) for g in (0, 1)
    ]
    expected = stats.logrank(*sides)
    assert outcomes.log_rank(time, event, group) == pytest.approx(
        (expected.statistic**2, expected.pvalue)
    )


def test_log_rank_of_four_like_groups_has_uniform_p_values():
    tests = [outcomes.log_rank(*exponential(120, s)[2:], np.arange(120) % 4)[1] for s in range(300)]
    assert stats.kstest(tests, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    "event",
    [
        [1, 0, 1],
        [True, False, True],
        ["Dead", " alive", "dead"],
        pd.Series(["yes", "No", "YES"]),
        pd.array([1, 0, 1], "Int64"),
    ],
)
def test_events_as_people_write_them(event):
    assert outcomes.checked([1, 2, 3], event)[1].tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.concordance([1, 2], [1, 2, 3], [1, 1, 1]), "risk has 2 rows"),
        (lambda: metrics.concordance([1, np.nan], [1, 2], [1, 1]), "risk is missing in rows 1"),
        (lambda: metrics.concordance([1, 2], [1, 2], [1, 2]), "event must be .* is 2 in rows 1"),
        (lambda: metrics.concordance([1, 2], [1, 2], ["dead", None]), "event is missing in rows 1"),
        (lambda: metrics.concordance([1], pd.Series(pd.to_timedelta(["1D"])), [1]), "dt.days"),
        (
            lambda: metrics.integrated_brier(np.ones((2, 2)), [1, 5], [1, 2], [1, 1]),
            "times must rise",
        ),
        (lambda: metrics.d_calibration([0.5, 2], [1, 1]), "probabilities"),
        (lambda: simulate.synthetic(censored=1), "censored"),
        (lambda: simulate.surv_mnist(np.zeros((2, 2, 2)), [0, 1]), "2 classes"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(gw.GlassworkError, match=message):
        call()


def test_synthetic_data_follows_its_ground_truth():
    made = simulate.synthetic(4000, 20, shape=2.0)
    time, event = made.data.time, made.data.event
    own = made.scales[np.arange(4000), made.clusters]
    assert made.data.x.shape == (4000, 20)
    assert event.mean() == pytest.approx(0.7, abs=0.03)
    assert stats.kstest((time / own)[event] ** 2, "expon").pvalue > 0.01
    assert (made.prior.argmax(1) == made.clusters).mean() == pytest.approx(
        made.prior.max(1).mean(), abs=0.02
    )


@given(st.integers(0, 1000))
def test_surv_mnist_keeps_digits_together_and_censors_at_one_time(seed):
    digits = np.arange(200) % 10
    made = simulate.surv_mnist(np.zeros((200, 2, 2)), digits, seed=seed)
    assert len(set(zip(digits, made.clusters, strict=True))) == 10
    assert set(made.clusters) == set(range(5))
    assert made.data.event.mean() <= 0.7
    assert len(set(made.data.time[~made.data.event])) == 1
