import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.autograd.functional import jacobian

import glasswork as gw
from glasswork import kit
from glasswork_masks.encoder import Encoder
from glasswork_masks.senn import SelfExplaining
from tests.plugins.masks.cases import cohort, fitted

QUICK = {"epochs": 10, "hidden": 16, "device": "cpu"}


@given(st.integers(0, 1000), st.sampled_from([None, 2]))
def test_the_penalty_is_that_of_the_definition(seed, concepts):
    torch.manual_seed(seed)
    encoder = Encoder(nn.Flatten(), kit.TableEncoder.fit(torch.randn(9, 3)), (3,))
    network = SelfExplaining(encoder, kit.Label("y", "continuous"), 5, concepts)
    nn.init.normal_(network.coefficients[-1].weight)
    z = torch.randn(1, 3, requires_grad=True)
    slope = jacobian(lambda z: torch.mul(*network.terms(z)).sum(), z)[0]
    linear = network.terms(z)[0][0, 0] @ jacobian(network.concepts, z[0])
    found = network.steepness(z, torch.mul(*network.terms(z, held=True)).sum(2), torch.ones(1, 1))
    torch.testing.assert_close(found[0], (slope - linear).norm())


def test_recovers_a_linear_model_in_the_users_units():
    x = torch.randn(800, 3) * torch.tensor([10, 0.1, 1]) + 5
    slopes = torch.tensor([0.3, -20, 0])
    model = gw.fit("senn", gw.Data(x, y=100 + x @ slopes + 0.1 * torch.randn(800)), **QUICK)
    error = (model.output("coefficients").predict(x) - slopes) * x.std(0)
    assert error.abs().mean() < 0.1
    assert model.report.diagnostics["gradient_gap"] < 0.05
    assert model.report.to_frame()["mean coefficient"]["x1"] == pytest.approx(-20, rel=0.05)


def test_few_noisy_rows_give_about_a_logistic_regression():
    torch.manual_seed(0)
    x = torch.randn(5300, 30)
    y = 0.4 * x[:, :6].sum(1) - 1 > torch.rand(5300).logit()
    model = gw.fit("senn", gw.Data(x[:300], y=y[:300]), device="cpu")
    plain = LogisticRegression().fit(x[:300], y[:300])
    ours, theirs = model.predict(x[300:]), torch.tensor(plain.decision_function(x[300:]))
    assert kit.ranking(ours, y[300:])[0] > kit.ranking(theirs, y[300:])[0] - 0.03


def test_coefficients_follow_the_subgroup():
    model, rows = fitted("senn"), cohort(200, 1).x
    assert list(model.report.names) == ["crp", "lactate", "age", "unit = icu", "unit = ward"]
    crp, ward = (
        model.output("coefficients").predict(rows)[:, 0],
        torch.tensor(list(rows.unit == "ward")),
    )
    assert crp[ward].mean() > 4 * crp[~ward].abs().mean()


@pytest.mark.parametrize("concepts", [None, 2])
@pytest.mark.parametrize("kind", ["binary", "categorical", "continuous"])
def test_contributions_sum_to_the_prediction(kind, concepts):
    x = torch.randn(200, 4)
    y = {"binary": x[:, 0] > 0, "categorical": x[:, :3].argmax(1), "continuous": 9 + 3 * x[:, 0]}
    model = gw.fit("senn", gw.Data(x, y=y[kind]), concepts=concepts, **QUICK | {"epochs": 2})
    result, output = gw.explain("senn", model, x), model.predict(x)
    wanted = output.amax(1) if output.ndim > 1 else output.abs() if kind == "binary" else output
    total = result.values.sum(1) + result.diagnostics["intercept"]
    torch.testing.assert_close(total, wanted, atol=1e-4, rtol=0)
    assert result.to_frame().shape == (200, concepts or 4)
    assert result.plot().axes


def test_robustness_trades_fit_for_coefficients_that_are_gradients():
    x = torch.randn(800, 2)
    data = gw.Data(x, y=x[:, 0] + x[:, 0] * x[:, 1])
    loose, strict = (gw.fit("senn", data, robustness=r, **QUICK).report.diagnostics for r in (0, 2))
    assert strict["gradient_gap"] < 0.05 < 0.3 < loose["gradient_gap"]
    assert loose["r2"] > 0.95 > strict["r2"]


def test_learnt_concepts_have_training_rows_as_prototypes():
    data = (rows := cohort(200)).replace(x=rows.x.set_axis([f"p{i}" for i in range(200)]))
    model = gw.fit("senn", data, validation=cohort(50, 1), concepts=3, **QUICK)
    highest = model.output("concepts").predict(data).argmax(0)
    assert [ids[0] for ids in model.report.to_frame().prototypes] == [f"p{i}" for i in highest]


def test_another_model_is_refused():
    with pytest.raises(gw.ModelError, match="backbone="):
        gw.explain("senn", nn.Linear(2, 2), torch.ones(3, 2))


def test_lab_values_with_a_word_among_them_are_not_taken_for_categories():
    data = cohort(100)
    x = data.x.assign(crp=["<1", *map(str, range(1, 100))])
    with pytest.raises(gw.DataError, match="'crp' mixes numbers with '<1'"):
        gw.fit("senn", data.replace(x=x), **QUICK)
