"""The treatment-effect simulator and its scores."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import glasswork as gw
from glasswork import kit
from glasswork_attribution import effects

X = torch.rand(2000, 10, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def scored(rows):
    return kit.Attribution(values=torch.tensor(rows, dtype=torch.float32))


@pytest.mark.parametrize("method", ["integrated_gradients", "kernel_shap", "shapley_sampling"])
def test_a_linear_effect_is_attributed_as_its_closed_form(method):
    study = effects.simulate(X, predictive_scale=0.5, noise=0)
    design = torch.column_stack([X, torch.ones(len(X))])
    one, zero = (
        torch.linalg.lstsq(design[arm], study.y[arm].double()).solution[:-1]
        for arm in (study.treated, ~study.treated)
    )
    values = gw.explain(method, study.effect, X[:5], baseline=X.mean(0)).values
    assert_close(values, (one - zero) * (X[:5] - X.mean(0)), atol=1e-5, rtol=0)
    assert tuple((values.abs().amax(0) > 1e-9).nonzero()[:, 0].tolist()) == study.predictive
    assert zero[list(study.prognostic)].abs().min() > 1e-3


@given(st.integers(0, 1000), st.floats(0, 1))
def test_only_predictive_covariates_change_the_effect(seed, nonlinearity):
    study = effects.simulate(X[:50], nonlinearity=nonlinearity, seed=seed)
    other = X[50:100].clone()
    other[:, study.predictive] = X[:50, study.predictive]
    assert_close(study.effect.predict(other), study.effect.predict(X[:50]))
    assert len({*study.predictive, *study.prognostic}) == 6


def test_units_and_constant_columns_do_not_matter():
    frame = pd.DataFrame(1000 * X.numpy() + 50, columns=[*"abcdefghij"]).assign(site=1)
    plain, wide = (effects.simulate(x, nonlinearity=1) for x in (X, frame))
    assert_close(plain.y, wide.y)
    train, test = wide.hold_out()
    assert_close(test.y, wide.y[test.x.index.tolist()])
    assert not set(train.x.index) & set(test.x.index)
    result = gw.explain("ablation", wide.effect, test.x, baseline=frame.mean())
    assert effects.share(result, frame.columns[list(wide.predictive)]).mass == pytest.approx(1)


@pytest.mark.parametrize("confounding", ["predictive", "prognostic", "irrelevant"])
def test_treatment_follows_what_confounds_it(confounding):
    study = effects.simulate(X, confounding=confounding, confounding_scale=2)
    odds = study.propensity.double().logit()
    slopes = torch.linalg.lstsq(X - X.mean(0), odds).solution
    drivers = set((slopes.abs() > 1e-3).nonzero()[:, 0].tolist())
    relevant = {*study.predictive, *study.prognostic}
    assert drivers == set(getattr(study, confounding, drivers - relevant))
    assert float(odds.std()) == pytest.approx(2, abs=1e-3)
    assert study.treated[study.propensity > 0.8].float().mean() > 0.8


def test_a_binary_outcome_has_a_difference_of_risks():
    study = effects.simulate(X.repeat(10, 1), binary=True, seed=3)
    observed = study.y[study.treated].mean() - study.y[~study.treated].mean()
    assert study.y.unique().tolist() == [0, 1]
    assert float(observed) == pytest.approx(float(study.effect.predict(X).mean()), abs=0.025)


def test_a_model_may_take_the_columns_in_another_order():
    frame = pd.DataFrame(X[:40].numpy() + np.arange(10))
    study = effects.simulate(frame)
    turned = gw.wrap(lambda x: study.effect(x.flip(1)), reference=frame.iloc[:, ::-1])
    table = effects.evaluate(turned, study, "ablation")
    assert table.loc["model"].tolist() == pytest.approx(table.loc["truth"].tolist(), abs=1e-6)


def test_shares_by_hand():
    assert effects.share(scored([[-4, 1, 3, 2]]), [0, 1]) == pytest.approx((0.5, 0.5))
    assert effects.share(scored([[5, 0, 0, 0]]), [0, 1]) == pytest.approx((1, (1 + 1 / 3) / 2))
    assert effects.share(scored([[0, 0, 0, 0]]), [3]) == pytest.approx((0.25, 0.25))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: effects.simulate(X, size=4), "at most 3"),
        (lambda: effects.simulate(X, confounding="prognosis"), "Did you mean 'prognostic'"),
        (lambda: effects.simulate(X, nonlinearity=2), "nonlinearity must be"),
        (lambda: effects.simulate(X[0]), "Expected a table"),
        (lambda: effects.simulate(np.full((5, 4), np.nan)), "missing or infinite"),
        (lambda: effects.simulate(pd.DataFrame({"sex": ["f", "m"]})), "not numbers: sex"),
        (lambda: effects.share(scored([[1, 2]]), [2]), "Unknown feature 2"),
        (lambda: effects.share(scored([[[1, 2]]]), [0]), "of a table"),
        (lambda: effects.evaluate({"a": torch.sin}, effects.simulate(X)), "not one"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(gw.GlassworkError, match=message):
        call()


def test_the_learners_example():
    example = runpy.run_path(str(Path(__file__).parents[3] / "docs/examples/learners.py"))
    table = example["compare"](confounding="prognostic")
    assert table.loc["truth"].tolist() == pytest.approx([0, 1, 1, 0, 0], abs=1e-6)
    assert table.predictive_mass["chance"] == 0.4
    learners = table.loc[["S", "T", "DR"]]
    assert learners.pehe.max() < 0.15
    assert learners.predictive_mass.min() > 0.75 > 0.1 > learners.prognostic_mass.max()
