import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import distributions

import glasswork as gw
from glasswork_vadesc import metrics
from glasswork_vadesc.mixture import Clock, Gaussians
from glasswork_vadesc.network import Rows
from tests.plugins.vadesc.cohorts import QUICK, clinic, fitted

TEST, GROUP = clinic(400, seed=1)


def test_finds_the_planted_subgroups_and_numbers_them_by_risk():
    model = fitted()
    assert (model.output("clusters").predict(TEST.x).argmax(1).numpy() == GROUP).mean() > 0.95
    assert (model.posterior(TEST).argmax(1).numpy() == GROUP).mean() > 0.95
    assert model.report.diagnostics["stability"] > 0.6
    assert sum(model.report.sizes) == 600


def test_predicts_about_as_well_as_the_truth_in_the_users_units():
    test, group = clinic(3000, seed=2)
    median = 1000 * 0.2**group * np.exp((test.x["dose"] - 100) / 30) * np.log(2) ** (1 / 1.5)
    scores, risk = fitted().evaluate(test), fitted().predict(test)
    assert scores["concordance"] > metrics.concordance(-median, test.time, test.event) - 0.02
    assert scores["concordance"] == pytest.approx(metrics.concordance(risk, test.time, test.event))
    assert scores["calibration_error"] < 0.05
    ratios = fitted().output("time").predict(test).numpy() / median
    assert np.median(abs(np.log(ratios))) < 0.25
    assert fitted().report.shapes == pytest.approx((1.5, 1.5), abs=0.35)


def test_predictions_never_see_the_outcome():
    other = TEST.replace(time=TEST.time[::-1].copy(), event=~TEST.event)
    for name in fitted().outputs:
        assert torch.equal(*(fitted().output(name).predict(rows) for rows in (TEST.x, other)))
    assert not torch.allclose(fitted().posterior(TEST), fitted().posterior(other), atol=0.01)


def test_outputs_agree_with_the_curves():
    model, x = fitted(), TEST.x[:20]
    halves = model.survival(x, model.output("time").predict(x)).diagonal()
    assert halves.numpy() == pytest.approx(0.5, abs=1e-4)
    assert torch.allclose(model.survival_at(365).predict(x), model.survival(x, 365), atol=1e-6)
    assert torch.allclose(
        model.output("survival").predict(x), model.survival(x, model.horizon), atol=1e-6
    )
    assert model.survival(x, [0, np.inf]).numpy() == pytest.approx(
        np.tile([1, 0], (20, 1)), abs=1e-6
    )
    assert set(model.module(model.prepare(x))) == set(model.outputs)


@given(st.lists(st.floats(0, 1e12), min_size=2, max_size=8), st.floats(-1e4, 1e4))
def test_curves_stay_in_bounds_and_never_rise_for_any_patient(times, age):
    x = TEST.x[:3].assign(age=age)
    curves = fitted().survival(x, sorted(times))
    assert ((curves >= 0) & (curves <= 1)).all()
    assert (curves.diff() <= 1e-7).all()
    assert fitted().predict(x).isfinite().all()


@pytest.mark.parametrize("output", ["risk", "time", "survival", "clusters"])
def test_gradients_match_finite_differences(output):
    model = fitted().copy().replace(role="users")
    model.module.double()
    x = model.prepare(TEST.x.dropna()[:4]).requires_grad_()
    step = torch.zeros(6).double().index_fill(0, torch.tensor([0, 2]), 1e-2)

    def first(rows):
        return model.output(output)(rows).reshape(4, -1)[:, 0]

    (gradient,) = torch.autograd.grad(first(x).sum(), x)
    expected = (first(x + step) - first(x - step)).detach() / 2
    assert torch.allclose(gradient @ step, expected, rtol=0.05, atol=1e-7)


def test_any_attribution_explains_an_output_in_the_original_columns():
    for part in (fitted(), fitted().survival_at(365), fitted().output("time")):
        result = gw.explain("integrated_gradients", part, TEST.x[:30])
        weights = dict(zip(TEST.x, result.values.abs().mean(0).tolist(), strict=True))
        assert min(weights["age"], weights["dose"]) > 2 * max(weights["noise"], weights["site"])
    result = gw.explain("kernel_shap", fitted().output("clusters"), TEST.x[:30], target="cluster 1")
    assert np.corrcoef(result.values[:, 0], TEST.x["age"][:30])[0, 1] > 0.7


def test_the_single_log_sum_exp_is_the_five_terms_of_the_thesis():
    model = gw.fit("vadesc", clinic(200)[0], clusters=3, shape=1.3, **QUICK).copy()
    network, x = model.module, model.prepare(TEST.x[:50])
    time, event = torch.tensor(TEST.time[:50]).float(), torch.tensor(TEST.event[:50]).float()
    features = network.features(x)
    rows, noise = Rows(network.summary(features), features, time.log(), event), torch.randn(50, 4)
    code, log_variance = network.encode(rows.summary)
    posterior = distributions.Normal(code[:, 1:], (log_variance / 2).exp())
    z = posterior.mean + noise * posterior.stddev
    factors = network.gaussians.factors()
    gaussians = distributions.MultivariateNormal(
        network.gaussians.means, precision_matrix=factors @ factors.mT
    )
    weibull = distributions.Weibull(network.weibulls(torch.cat([code[:, :1], z], 1)).exp(), 1.3)
    hazard = (time[:, None] / weibull.scale) ** 1.3
    timing = torch.where(event[:, None] > 0, weibull.log_prob(time[:, None]), -hazard)
    terms = timing + gaussians.log_prob(z[:, None]) + network.gaussians.logits.log_softmax(0)
    shares = terms.log_softmax(1)
    expected = network.likelihood(network.decoder(z), features) + posterior.entropy().sum(1)
    expected = expected + (shares.exp() * (terms - shares)).sum(1)
    # The bound is of log t, and leaves out the entropy's constant.
    found = network.bound(rows, noise)[0] - event * time.log() + 2 * np.log(2 * np.pi * np.e)
    usual = hazard.amax(1) < 20
    assert usual.sum() > 40
    assert torch.allclose(found[usual], expected[usual], atol=1e-3)
    means = network.gaussians.means
    ours, theirs = (
        torch.autograd.grad(v[usual].sum(), means, retain_graph=True)[0] for v in (found, expected)
    )
    assert torch.allclose(ours, theirs, atol=1e-2)


def test_gaussians_have_the_given_moments():
    covariance = torch.tensor([[[2.0, 0.9], [0.9, 1.0]]])
    gaussians, z = (
        Gaussians(torch.ones(1), torch.tensor([[1.0, -1.0]]), covariance),
        torch.randn(20_000, 2),
    )
    expected = stats.multivariate_normal([1, -1], covariance[0]).logpdf(z[:5])
    assert gaussians(z[:5])[:, 0].tolist() == pytest.approx(expected, abs=1e-4)
    assert torch.allclose(gaussians.draw(0, z).T.cov(), covariance[0], atol=0.06)


@given(st.lists(st.floats(0.05, 5), min_size=3, max_size=3), st.floats(-20, 20))
def test_the_clock_can_be_read_backwards(rises, at):
    clock = Clock(torch.tensor([-1.0, 0.0, 0.5, 3.0]), torch.tensor(rises))
    reading, slope = clock(torch.tensor([at]))
    assert slope > 0
    assert clock.inverse(reading).item() == pytest.approx(at, abs=1e-2)


def test_samples_resemble_their_cluster_and_follow_the_seed():
    for cluster, (age, smokers) in enumerate([(50, 0.1), (70, 0.8)]):
        drawn = fitted().sample(cluster, 1000)
        assert list(drawn) == list(TEST.x)
        assert set(drawn["smoker"]) == {0, 1}
        assert set(drawn["site"]) == {"north", "south", "west"}
        assert drawn["age"].mean() == pytest.approx(age, abs=3)
        assert drawn["smoker"].mean() == pytest.approx(smokers, abs=0.15)
        assert drawn["dose"].std() == pytest.approx(15, abs=4)
    assert drawn.equals(fitted().sample(1, 1000))
    assert not drawn.equals(fitted().sample(1, 1000, seed=1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.survival(TEST.x, [-1]), "negative"),
        (lambda m: m.survival_at(0), "horizon"),
        (lambda m: m.sample(2), "from 0 to 1"),
        (lambda m: m.decode(np.zeros((1, 99))), "embeddings must be"),
        (lambda m: m.posterior(TEST.x), "needs time"),
        (lambda m: m.output("hazard"), "Unknown output"),
        (lambda m: m.predict(TEST.x.drop(columns="age")), "'age'"),
    ],
)
def test_bad_requests_are_named(call, message):
    with pytest.raises(gw.GlassworkError, match=message):
        call(fitted())


def test_one_output_saves_with_its_horizon(tmp_path):
    gw.save(fitted().survival_at(200), tmp_path / "at.glass")
    assert torch.allclose(
        gw.load(tmp_path / "at.glass").predict(TEST.x), fitted().survival(TEST.x, 200), atol=1e-6
    )


@pytest.mark.gpu
def test_a_gpu_agrees_with_the_cpu():
    moved = fitted().to("cuda")
    assert torch.allclose(
        moved.survival(TEST.x, [50, 500]).cpu(), fitted().survival(TEST.x, [50, 500]), atol=1e-3
    )
    there = gw.fit("vadesc", clinic()[0], clusters=2, device="cuda")
    assert there.evaluate(TEST)["concordance"] == pytest.approx(
        fitted().evaluate(TEST)["concordance"], abs=0.02
    )
    assert metrics.cluster_accuracy(gw.explain("prototypes", there, TEST).clusters, GROUP) > 0.95
