"""Tables: kinds of label, ways of training, calibration, interventions and refusals."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import glasswork as gw
from glasswork import kit
from glasswork.testing import assert_same
from glasswork_bottleneck import simulate
from glasswork_bottleneck.objective import Objective
from tests.plugins.bottleneck.cases import cohort, fitted

TEST = cohort(1000, seed=1)
NAN = float("nan")
BEST = 0.884  # The AUROC on TEST of a fit to 20,000 rows.


def fit(data, **settings):
    return gw.fit("concept_bottleneck", data, **{"hidden": 32, "device": "cpu", **settings})


def auroc(logits, y=TEST.y):
    return metrics.roc_auc_score(y, logits)


@pytest.mark.parametrize("training", ["sequential", "independent", "joint"])
def test_each_training_predicts_and_gains_from_true_concepts(training):
    model = fit(cohort(), training=training)
    assert auroc(model.predict(TEST.x)) > BEST - 0.04
    assert auroc(model.intervene(TEST.x, TEST.concepts)) > 0.97


def test_concepts_come_back_as_probabilities_and_in_their_units():
    model = fitted().output("concepts")
    values = model.predict(TEST.x)
    assert model.classes == ("fluid", "wall=normal", "wall=thick", "wall=thin", "size")
    assert auroc(values[:, 0], TEST.concepts.fluid == "yes") > 0.9
    torch.testing.assert_close(values[:, 1:4].sum(1), torch.ones(1000))
    assert metrics.r2_score(TEST.concepts["size"], values[:, 4]) > 0.7


def test_the_report_says_how_far_to_trust_it():
    def text(model):
        return " ".join(part for part in model.report.sections() if isinstance(part, str))

    x = np.random.default_rng(0).normal(size=(600, 2))
    coarse = fit(gw.Data(x, y=x[:, 0] > 0.7, concepts=x > 0))  # The sign does not settle y.
    assert "can be optimistic" in text(fitted())
    assert "lower with the true concepts" in text(coarse)
    assert "lower with the true concepts" not in text(fitted())


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (np.where(TEST.y, "appendicitis", "no appendicitis"), "'added' is the target itself"),
        (np.where(TEST.y, 3.0, NAN), "'added' is filled or empty by the target"),
        ([f"patient {i}" for i in range(1000)], "'added' has 1000 different texts"),
    ],
    ids=["target", "gaps", "identifier"],
)
def test_the_target_or_an_identifier_among_the_inputs_is_refused(column, message):
    with pytest.raises(gw.DataError, match=message):
        fit(TEST.replace(x=TEST.x.assign(added=column)))


def test_the_target_sees_the_inputs_only_through_the_concepts():
    output = fitted().intervene(TEST.x, {"fluid": "yes", "wall": "thin", "size": 5})
    assert output.std() < 1e-5


def test_correcting_a_categorical_concept_changes_exactly_its_columns():
    model, x = fitted(), TEST.x[:9]
    values = model.output("concepts").predict(x)
    torch.testing.assert_close(model.intervene(x, {}), model.predict(x))
    torch.testing.assert_close(model.intervene(x, values), model.predict(x))
    values[:, 1:4] = torch.tensor([0.0, 1, 0])
    wanted = model.module.target(values, None).detach()
    torch.testing.assert_close(model.intervene(x, {"wall": "thick"}), wanted)
    torch.testing.assert_close(model.intervene(x, np.array([[NAN, 1, NAN]] * 9)), wanted)


@given(st.lists(st.tuples(st.integers(0, 999), st.sampled_from([0, 1, 0.3, NAN])), min_size=1))
def test_a_rows_intervention_ignores_the_other_rows(pairs):
    rows, fluid = map(list, zip(*pairs, strict=True))
    together = fitted().replace(batch_size=3).intervene(TEST.x.iloc[rows], {"fluid": fluid})
    alone = fitted().intervene(TEST.x.iloc[rows[-1:]], {"fluid": fluid[-1]})
    torch.testing.assert_close(together[-1:], alone, atol=1e-4, rtol=0)


def test_weights_are_the_inverse_counts_of_eq_5_4():
    c = torch.tensor([[1, 0], [0, 1], [0, 2], [0, 2], [0, NAN], [1, 2]])
    y, train = torch.tensor([[1.0], [0], [0], [0], [1], [0]]), torch.arange(6)
    target = Objective.of(kit.Concepts.of(y), y, train, True)
    found = Objective.of(kit.Concepts.of(c), c, train, True, target.weights).weights
    wanted = 1 / (y == y.T).sum(1, keepdim=True) / (c[:, None] == c).sum(1)
    wanted = wanted.nan_to_num(posinf=NAN)
    torch.testing.assert_close(found, (wanted / wanted.nanmean(0)).nan_to_num())


@pytest.mark.parametrize("training", ["sequential", "joint"])
def test_weighted_rare_classes_keep_their_true_probabilities(training):
    x = torch.randn(6000, 3)
    p = (1.5 * x[:, :2] - 3.2).sigmoid()
    c = p.bernoulli()
    y = (0.02 + 0.7 * c[:, 0]).bernoulli()
    model = fit(gw.Data(x, y=y, concepts=c), training=training)
    assert (model.output("concepts").predict(x) - p).abs().mean() < 0.02
    assert (model.probabilities(x)[:, 1] - (0.02 + 0.7 * p[:, 0])).abs().mean() < 0.02
    assert model.intervene(x, {"c0": 1}).sigmoid().mean() == pytest.approx(0.72, abs=0.15)


def test_the_report_scores_the_validation_rows_as_scikit_learn_does():
    model = fit(cohort(), validation=TEST)
    table, p = model.report.to_frame(), model.probabilities(TEST.x)[:, 1]
    fluid = model.output("concepts").predict(TEST.x)[:, 0]
    for name, truth, found in (
        ("(target)", TEST.y, p),
        ("fluid", TEST.concepts.fluid == "yes", fluid),
    ):
        scores = metrics.roc_auc_score, metrics.average_precision_score, metrics.brier_score_loss
        wanted = [score(truth, found) for score in scores]
        assert table.loc[name, ["auroc", "aupr", "brier"]].tolist() == pytest.approx(wanted, 1e-3)
    assert model.histograms.counts[0].sum(1).tolist() == np.bincount(cohort().y).tolist()


def test_a_subjects_rows_do_not_flatter_the_report():
    x, c = torch.randn(100, 40).repeat(5, 1), (torch.rand(100, 2) > 0.5).repeat(5, 1)
    data = gw.Data(x, y=c[:, 0], concepts=c)
    assert fit(data).report.target_scores["auroc"] > 0.95
    grouped = fit(data.replace(subject=np.tile(np.arange(100), 5)))
    assert grouped.report.target_scores["auroc"] < 0.8


def test_multiclass_and_regression_targets():
    data = cohort()
    model = fit(data.replace(y=data.concepts.wall))
    assert model.classes == ("normal", "thick", "thin")
    assert (model.intervene(TEST.x, {"wall": "thick"}).argmax(1) == 1).all()
    model = fit(data.replace(y=1000 + 50 * data.concepts["size"]))
    assert model.kind == "values"
    assert model.intervene(TEST.x, {"size": 8}).mean() == pytest.approx(1400, abs=25)
    assert model.report.target_scores["r2"] > 0.6
    assert model.report.plot().axes


def test_an_unclear_positive_class_is_named_or_left_open():
    data = cohort(100)
    data = data.replace(y=np.where(data.y, "dead", "alive"))
    assert fit(data, epochs=1).predict(data.x).shape == (100, 2)
    assert fit(data, epochs=1, positive="alive").classes == ("dead", "alive")


def test_concepts_and_a_target_that_no_linear_map_gives():
    x = torch.randn(3000, 6)
    c = torch.stack([x[:, 0] * x[:, 1] > 0, x[:, 2] * x[:, 3] > 0], 1)
    model = fit(gw.Data(x, y=c[:, 0] ^ c[:, 1], concepts=c), hidden=256)
    assert model.report.target_scores["auroc"] > 0.9


def test_missing_labels_and_cells():
    data, rng = cohort(800), np.random.default_rng(0)
    x, c = (
        part.mask(rng.random(part.shape) < p) for part, p in ((data.x, 0.05), (data.concepts, 0.6))
    )
    model = fit(gw.Data(x, y=pd.Series(data.y).mask(rng.random(800) < 0.2), concepts=c))
    assert auroc(model.predict(TEST.x)) > BEST - 0.04
    assert model.report.concept_scores["fluid"]["rows"] < 100


def test_labels_as_people_type_them_give_the_same_model():
    data = cohort()
    typed = data.concepts.assign(
        fluid=[f.upper() if i % 2 else f + " " for i, f in enumerate(data.concepts.fluid)]
    )
    model = fit(data.replace(concepts=typed, y=np.where(data.y, "Yes", "no")))
    assert_same(model.module, fitted().module)


def test_a_constant_concept_is_named_and_has_no_effect():
    data = cohort()
    model = fit(data.replace(concepts=data.concepts.assign(gas="no", organ="appendix", dose=2.5)))
    assert model.report.diagnostics["constant_concepts"] == "gas, organ, dose"
    assert model.output("concepts").predict(TEST.x)[:, 5].max() < 0.05
    torch.testing.assert_close(
        model.intervene(TEST.x, {"gas": 1, "dose": 9}), model.predict(TEST.x)
    )
    assert auroc(model.predict(TEST.x)) > BEST - 0.04


def test_the_side_branch_restores_accuracy_and_the_adversary_cuts_its_leak():
    x = torch.randn(1500, 5)
    data = gw.Data(x, y=x[:, 0] + x[:, 1] > 0, concepts={"seen": x[:, 0] + 0.3 * x[:, 2] > 0})
    plain, free, held = (fit(data, side=n, independence=w) for n, w in ((0, 0), (4, 0), (4, 1)))
    assert plain.report.target_scores["auroc"] < 0.87 < 0.95 < held.report.target_scores["auroc"]
    assert held.report.diagnostics["leakage_auroc"] < 0.65
    assert free.report.leakage["seen"]["auroc"] > 0.75
    assert_same(plain.output("concepts").predict(x), held.output("concepts").predict(x))
    assert held.output("side").predict(x).shape == (1500, 4)


def test_mixed_precision_leaves_a_float32_model_that_has_learnt():
    data = simulate(1500, features=200, concepts=4)
    model = fit(data.replace(x=data.x["views"].reshape(1500, -1)), hidden=256)
    assert {p.dtype for p in model.module.parameters()} == {torch.float32}
    assert model.report.to_frame().auroc[2:].mean() > 0.7


def test_the_simulator_follows_appendix_c1():
    data = simulate(400, views=2, features=10, concepts=6, seed=3)
    assert data.x["views"].shape == (400, 2, 10)
    assert data.concepts.mean(0) == pytest.approx(0.5, abs=0.01)
    assert pd.Series(data.y).groupby(data.concepts @ 2 ** np.arange(6)).nunique().max() == 1
    assert_same(data.x, simulate(400, views=2, features=10, concepts=6, seed=3).x)
    assert all(0 < simulate(50, features=2, concepts=1, seed=s).y.mean() < 1 for s in range(9))


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda d: d.replace(concepts=None), {}, "needs concepts"),
        (lambda d: d.replace(concepts=d.concepts[:50]), {}, "60 rows, but concepts has 50"),
        (lambda d: d.replace(concepts=d.concepts.assign(gas=None)), {}, "gas has no labels"),
        (lambda d: d.replace(y=np.ones(60)), {}, "same value"),
        (lambda d: d.replace(x=d.x.assign(age=np.inf)), {}, "'age' is infinite in row 0"),
        (lambda d: d.replace(x=np.zeros((60, 3, 5))), {}, "'views'"),
        (lambda d: d.replace(x=np.zeros((60, 9, 9, 3))), {}, "channels to the front"),
        (lambda d: d.replace(x=["a note"] * 60), {}, "backbone="),
        (lambda d: d.replace(y=[f"p{i}" for i in range(60)]), {}, "Is it an id"),
        (lambda d: d.take(slice(5)), {}, "needs 8 training rows"),
        (lambda d: d, {"kinds": {"walls": "binary"}}, "Did you mean 'wall'"),
        (lambda d: d, {"layer": "fc"}, "needs a backbone"),
        (lambda d: d, {"tune": True}, "needs a backbone"),
        (lambda d: d, {"fusion": "lstm"}, "views"),
    ],
)
def test_bad_fits_are_refused_by_name(change, settings, message):
    with pytest.raises(gw.GlassworkError, match=message):
        fit(change(cohort(60)), **settings)


def test_bad_interventions_are_refused_by_name():
    with pytest.raises(gw.DataError, match="Did you mean 'fluid'"):
        fitted().intervene(TEST.x, {"fluids": 1})
    with pytest.raises(gw.DataError, match="1000 rows, but concept 'fluid' has 2"):
        fitted().intervene(TEST.x, {"fluid": [0, 1]})
    with pytest.raises(gw.DataError, match="different order"):
        fitted().intervene(TEST.x, TEST.concepts[::-1])


@pytest.mark.gpu
def test_a_gpu_agrees_with_the_cpu():
    model = fit(cohort(), side=2, device="cuda")
    output = model.intervene(TEST.x, {"fluid": 1})
    assert output.is_cuda
    assert_same(output, model.to("cpu").intervene(TEST.x, {"fluid": 1}), 1e-3)
    assert auroc(model.predict(TEST.x).cpu()) == pytest.approx(
        auroc(fitted().predict(TEST.x)), 0.03
    )


def test_lab_values_with_a_word_among_them_are_not_taken_for_categories():
    data = cohort(100)
    with pytest.raises(gw.DataError, match="'crp' mixes numbers with '<1'"):
        fit(data.replace(x=data.x.assign(crp=["<1", *map(str, range(1, 100))])))
