import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import glasswork as gw
from glasswork_vadesc import metrics, simulate
from tests.plugins.vadesc.cohorts import QUICK, clinic

DATA, GROUP = clinic(300)
TEST, TEST_GROUP = clinic(300, seed=1)


def fit(data=DATA, **settings):
    return gw.fit("vadesc", data, **{"clusters": 2, **QUICK, **settings})


def blobs(count, rows=900, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.integers(count, size=rows)
    x = 2 * rng.normal(size=(count, 10))[group] + rng.normal(size=(rows, 10))
    return gw.Data(x, time=rng.exponential(0.5**group), event=rng.random(rows) < 0.8), group


@pytest.mark.parametrize("count", [1, 2, 4])
def test_chooses_the_number_of_clusters(count):
    data, group = blobs(count)
    model = fit(data, clusters=None, restarts=8)
    assert model.report.clusters == count
    assert list(model.report.candidates) == list(range(1, 9))
    assert model.report.diagnostics["stability"] >= 0.6
    assert metrics.cluster_accuracy(model.output("clusters").predict(data), group) > 0.97
    assert len(model.report.plot().axes) == 4


def test_comes_near_the_bayes_rule_on_wide_simulated_data():
    made = simulate.synthetic(4000, 200, latent=6, separation=1.5, seed=3)
    test, truth = made.data.take(slice(3000, None)), made.clusters[3000:]
    model = gw.fit("vadesc", made.data.take(slice(3000)), clusters=3)
    assert model.output("embedding").predict(test).shape == (1000, 6)
    bayes = metrics.cluster_accuracy(made.prior[3000:], truth)
    assert metrics.cluster_accuracy(model.output("clusters").predict(test), truth) > bayes - 0.05
    assert metrics.cluster_accuracy(model.posterior(test), truth) > bayes - 0.02


def test_groups_that_share_a_prognosis_and_not_a_look_are_found():
    data, looks = blobs(8, 1500)
    group = looks % 2
    time = np.random.default_rng(1).exponential(0.001**group)
    model = fit(data.replace(x=np.sin(data.x), time=time), epochs=10, hidden=64)
    assert metrics.cluster_accuracy(model.output("clusters").predict(np.sin(data.x)), group) > 0.85


def test_a_signal_outside_the_leading_components_is_kept():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 400))
    time = rng.exponential(np.exp(-2 * x[:, 0]))
    data = gw.Data(x, time=time, event=np.ones(3000))
    scores = fit(data.take(slice(2000))).evaluate(data.take(slice(2000, None)))
    assert scores["concordance"] > metrics.concordance(x[:, 0], time, data.event) - 0.06


def test_more_columns_than_rows_of_noise_give_no_confident_predictions():
    rng = np.random.default_rng(0)
    data = gw.Data(rng.normal(size=(300, 2500)), time=rng.exponential(size=300), event=np.ones(300))
    model = gw.fit("vadesc", data.take(slice(150)), clusters=2)
    assert model.survival(data.x[150:], 0.7).numpy() == pytest.approx(0.5, abs=0.25)


@pytest.mark.parametrize("variant", ["vade", "vae_weibull"])
def test_ablations_cluster_and_predict(variant):
    model = fit(variant=variant, latent=1)
    assert metrics.cluster_accuracy(model.output("clusters").predict(TEST), TEST_GROUP) > 0.85
    assert model.evaluate(TEST)["concordance"] > 0.72


def test_vade_clusters_ignore_the_times():
    models = [fit(d, variant="vade") for d in (DATA, DATA.replace(time=DATA.time[::-1].copy()))]
    first, second = (model.output("clusters").predict(TEST).amax(1) for model in models)
    assert torch.allclose(first, second, atol=1e-3)


def test_a_fixed_shape_is_a_plain_weibull():
    model = fit(clusters=1, shape=2.0)
    slopes = (-model.survival(TEST.x[:5], [50, 100, 200]).log()).log().diff() / np.log(2)
    assert slopes.numpy() == pytest.approx(2, abs=0.01)


def test_units_do_not_matter():
    scaled = fit(DATA.replace(x=DATA.x.assign(age=DATA.x["age"] * 365), time=DATA.time / 365))
    years = scaled.output("time").predict(TEST.x.assign(age=TEST.x["age"] * 365))
    assert torch.allclose(years * 365, fit().output("time").predict(TEST), rtol=0.03)


def test_validation_rows_are_never_fitted_and_gaps_take_training_means():
    shifted = TEST.replace(x=TEST.x.assign(dose=TEST.x["dose"] + 500))
    model = gw.fit("vadesc", DATA, validation=shifted, clusters=2, **QUICK)
    gap, mean = (TEST.x[:5].assign(dose=value) for value in (np.nan, DATA.x["dose"].mean()))
    assert torch.allclose(model.predict(gap), model.predict(mean), atol=1e-4)
    assert sum(model.report.sizes) == len(DATA)


def test_nearly_all_censored_in_batches_of_eight():
    model = fit(DATA.replace(event=np.arange(300) % 50 == 0), batch_size=8)
    assert np.isfinite(model.report.history.training).all()
    assert model.predict(TEST).isfinite().all()
    assert model.survival(TEST, np.median(DATA.time)).mean() > 0.9


def test_five_clusters_of_two_with_tied_and_zero_times():
    model = fit(DATA.replace(time=DATA.time // 300), clusters=5, epochs=10)
    curves = model.survival(TEST, np.linspace(0, 12, 40))
    assert ((curves >= 0) & (curves <= 1)).all()
    assert (curves.diff() <= 1e-7).all()
    assert model.evaluate(TEST)["concordance"] > 0.7
    counts = model.output("clusters").predict(DATA).argmax(1).bincount(minlength=5)
    assert model.report.sizes == tuple(counts.tolist())


def test_empty_clusters_are_reported():
    x = pd.DataFrame(
        {"arm": np.where(GROUP, "treated", "control"), "constant": 1.0, "blank": np.nan}
    )
    model = fit(DATA.replace(x=x), clusters=5)
    assert len(model.report.empty) == model.report.diagnostics["empty_clusters"] >= 3
    assert "No training row" in model.report._repr_html_()
    result = gw.explain("prototypes", model, DATA.replace(x=x))
    assert result.summary["patients"].tolist() == list(model.report.sizes)
    result.plot().canvas.draw()


def test_every_event_at_one_time_in_a_tiny_cohort():
    data = gw.Data(DATA.x[:14], time=np.full(14, 5.0), event=np.arange(14) % 2)
    curves = fit(data).survival(DATA.x[:14], [1, 50])
    assert (curves[:, 0] > 0.9).all()
    assert (curves[:, 1] < 0.5).all()


def with_time(value):
    return DATA.replace(time=np.where(np.isin(np.arange(300), (3, 7)), value, DATA.time))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (with_time(-1), "negative in rows 1003, 1007"),
        (with_time(np.nan), "missing or infinite in rows 1003, 1007"),
        (DATA.replace(event=np.zeros(300)), "Every row is censored"),
        (DATA.replace(time=np.zeros(300)), "Every time is 0"),
        (DATA.replace(event=None), "needs event"),
        (DATA.take(slice(8)), "needs 10 rows"),
        (DATA.replace(x=DATA.x.assign(days=DATA.time)), "'days' is the time itself"),
        (DATA.replace(x=DATA.x.assign(died=DATA.event)), "'died' is the event itself"),
        (DATA.replace(x=DATA.x.assign(name=[f"p{i}" for i in range(300)])), "identifier"),
        (DATA.replace(x=DATA.x.assign(age=np.inf)), "'age' is infinite"),
        (DATA.replace(x=np.ones((300, 3))), "No feature varies"),
        (DATA.replace(x=np.full((300, 4, 4), np.nan)), "features of rows .* not finite"),
        (DATA.replace(x=["a note"] * 300), "backbone="),
        (DATA.replace(x=np.ones(300)), "rows and columns"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(gw.DataError, match=message):
        fit(data)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clusters": 0}, "at least 1"),
        ({"clusters": 51}, "at most 50"),
        ({"latent": 64}, "latent is 64"),
        ({"hidden": (8, 0)}, "hidden"),
        ({"variant": "VaDE"}, "Did you mean 'vade'"),
        ({"decoder": nn.Identity()}, "needs the encoder"),
        ({"layer": "fc"}, "backbone"),
        ({"tune": True}, "needs an encoder"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(gw.SettingsError, match=message):
        fit(**settings)


def test_keeps_up_with_cox_on_flchain(public_data):
    table = pd.read_csv(public_data / "flchain.csv.gz").sample(frac=1, random_state=0)
    data = gw.Data(
        table.drop(columns=["futime", "death", "chapter"]),
        time=table["futime"],
        event=table["death"],
    )
    model = gw.fit("vadesc", data.take(slice(1000)), clusters=2)
    scores = model.evaluate(data.take(slice(1000, None)))
    assert scores["concordance"] > 0.78
    assert scores["calibration_error"] < 0.04


def test_an_unrelated_flag_or_category_makes_no_cluster():
    rng = np.random.default_rng(0)
    data, group = clinic(900)
    x = data.x.assign(sex=rng.choice(["f", "m"], 900), left=rng.integers(2, size=900))
    model = fit(data.replace(x=x), clusters=None, restarts=8, epochs=8)
    assert model.report.clusters == 2
    assert metrics.cluster_accuracy(model.output("clusters").predict(x), group) > 0.95
