"""Tables, composition, comparison, plots and mistakes."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import glasswork as gw
from glasswork import kit
from glasswork_attribution import Saliency
from tests import models

PATIENTS = pd.DataFrame(
    {"age": [40.0, 60, 80, np.nan], "ward": ["a", "b", "c", "a"], "cost $x^$": [1.0, 2, 6, 3]},
    index=list("pqrs"),
)


def table_model():
    encoder = kit.TableEncoder.fit(PATIENTS)
    module = nn.Sequential(encoder, nn.Linear(encoder.width, 1))
    return gw.wrap(
        gw.Model(module, columns=encoder.columns, hints=encoder.hints("0")), kind="values"
    )


@pytest.mark.parametrize(
    "name",
    ["integrated_gradients", "deeplift", "gradient_shap", "kernel_shap", "lime", "occlusion"],
)
def test_categories_and_gaps_are_explained_in_the_original_columns(name):
    model = table_model()
    frame = gw.explain(name, model, PATIENTS).to_frame()
    weight = model.module[1].weight[0].detach()
    terms = (model.module[0](model.prepare(PATIENTS)) * weight).numpy()
    expected = np.column_stack([terms[:, 0], terms[:, 1:4].sum(1), terms[:, 4]])
    np.testing.assert_allclose(frame.loc[list("pqrs"), PATIENTS.columns], expected, atol=1e-5)


def test_gradients_come_in_the_original_units():
    net, x = nn.Linear(2, 2), torch.randn(3, 2)
    model = gw.wrap(net, preprocess=lambda x: x / torch.tensor([1.0, 1000.0]))
    found = gw.explain("saliency", model, x, target=0).values
    assert_close(found[0], net.weight[0].abs() / torch.tensor([1.0, 1000.0]))


def test_named_groups_share_one_score():
    model = table_model()
    joined = gw.explain(
        "kernel_shap", model, PATIENTS, groups={"both": ["age", "cost $x^$"]}
    ).values
    apart = gw.explain("kernel_shap", model, PATIENTS).values
    assert_close(joined[:, [0, 2]], apart[:, [0, 2]].mean(1, keepdim=True).expand(-1, 2))


def test_a_baseline_for_each_row_follows_it_across_batches():
    net, x = nn.Linear(3, 2), torch.randn(1500, 3)
    found = gw.explain("deeplift", net, x, baseline=x.flip(0), target=0).values
    assert_close(found, net.weight[0] * (x - x.flip(0)))


def test_smoothing_without_noise_is_the_inner_explainer():
    for module, x in ((models.Text(), models.tokens()), (models.mlp(), torch.randn(3, 6))):
        inner = gw.explainer("integrated_gradients", steps=8, baseline=2, target=1)
        smooth = gw.explain("smoothgrad", module, x, explainer=inner, noise=0, samples=2)
        assert_close(smooth.values, gw.explain(inner, module, x).values)


def test_an_ensemble_of_agreeing_explainers():
    net, x = nn.Linear(6, 2), torch.randn(3, 6)
    result = gw.explain("ensemble", net, x, explainers=["deeplift", "kernel_shap"], targets=[1])
    terms = net.weight[1] * x
    assert_close(result.values[:, 0], terms / terms.abs().sum(1, keepdim=True))
    assert_close(result.diagnostics["agreement"], torch.ones(3, 1))


@pytest.mark.parametrize("name", ["ensemble", "compare"])
def test_the_inner_explainers_target_is_kept(name):
    net, x, first = models.mlp(), torch.randn(6, 6), gw.explainer("saliency", target=1)
    assert gw.explain(name, net, x, explainers=["deeplift", first]).target.tolist() == [1] * 6
    with pytest.raises(gw.SettingsError, match="differ in their targets"):
        gw.explain(name, net, x, explainers=[first, gw.explainer("lime", target=2)])


def test_comparison_prefers_the_method_that_is_right():
    net, x = models.mlp(10, activation=nn.Tanh), torch.randn(60, 10)
    net[0].weight.data *= torch.logspace(-2, 0, 10)
    frame = gw.explain("compare", net, x, explainers=["kernel_shap", "saliency"]).to_frame()
    assert frame[["deletion", "infidelity"]].idxmin().tolist() == ["kernel_shap"] * 2
    assert frame["insertion"].idxmax() == "kernel_shap"
    assert frame.loc["kernel_shap", "infidelity"] < 0.05
    assert 0 < frame.loc["kernel_shap", "sensitivity"] < 0.1


def test_randomisation_exposes_a_method_that_ignores_the_model():
    class Blind(Saliency):
        name = "blind"

        def attribute(self, problem):
            return problem.points.unsqueeze(1), {}

    options = {"explainers": [Blind(), "saliency"], "checks": "randomisation"}
    found = gw.explain("compare", models.mlp(30), torch.randn(20, 30), **options).to_frame()
    assert found.loc["blind"].item() == pytest.approx(1)
    assert found.loc["saliency"].item() < 0.4


def test_compare_on_text_and_images():
    text = gw.explain(
        "compare", models.Text(), models.tokens(), explainers=["saliency", "ablation"]
    )
    assert text.to_frame()["sensitivity"].isna().tolist() == [False, True, True]
    images = gw.explain(
        "compare", models.Residual(), torch.randn(2, 3, 8, 8), explainers=["grad_cam"]
    )
    assert images.curves["deletion"].shape == (2, 2, 17)


@pytest.mark.parametrize(
    ("make", "options", "label"),
    [
        (lambda: (table_model(), PATIENTS), {}, "attribution to each row's target (4 rows)"),
        (
            lambda: (table_model(), PATIENTS),
            {"style": "bars"},
            "mean absolute attribution over 4 rows",
        ),
        (lambda: (table_model(), PATIENTS), {"row": 3}, "attribution"),
        (lambda: (models.Recurrent(), torch.randn(2, 5, 3)), {}, "time"),
        (lambda: (models.Residual(), torch.randn(2, 3, 6, 6)), {}, ""),
    ],
)
def test_plots(make, options, label):
    figure = gw.explain("deeplift", *make()).plot(**options)
    figure.canvas.draw()
    assert figure.axes[0].get_xlabel() == label


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("integrated_gradients", {"baseline": torch.zeros(5)}, r"a row has shape \(6,\)"),
        ("integrated_gradients", {"baseline": torch.zeros(3, 6)}, "baseline has 3 rows"),
        ("integrated_gradients", {"steps": 0}, "at least 1"),
        ("layer_integrated_gradients", {}, "needs layer="),
        ("kernel_shap", {"samples": 8}, "samples=14"),
        ("kernel_shap", {"groups": [0, 1]}, "groups="),
        ("occlusion", {"window": (2, 2)}, "window="),
        ("occlusion", {"window": 1, "stride": 2}, "skips"),
        ("grad_cam", {}, "needs images"),
        ("neuron", {"layer": "0", "unit": 12}, "unit=12"),
        ("ensemble", {}, "needs the setting explainers"),
        ("compare", {"explainers": ["lime"], "checks": ["deleton"]}, "Did you mean 'deletion'"),
    ],
)
def test_mistakes_are_named(name, settings, message):
    with pytest.raises(gw.GlassworkError, match=message):
        gw.explain(name, models.mlp(), torch.randn(4, 6), **settings)


def test_missing_values_no_gradient_and_too_many_features_are_named():
    x = torch.randn(3, 6)
    with pytest.raises(gw.ModelError, match="no gradient"):
        gw.explain("integrated_gradients", lambda x: x.detach()[:, :2], x)
    with pytest.raises(gw.SettingsError, match="groups="):
        gw.explain("kernel_shap", nn.Linear(5000, 2), torch.randn(1, 5000))
    x[1, 2] = torch.nan
    for name in ("integrated_gradients", "kernel_shap"):
        with pytest.raises(gw.DataError, match="rows 1 are not finite"):
            gw.explain(name, models.mlp(), x)


def test_a_tuple_of_inputs_is_joined_across_batches():
    net, x = nn.Linear(4, 2), torch.randn(1100, 4)
    parts = (x[:, :1], x[:, 1:])
    found = gw.explain("deeplift", lambda a, b: net(torch.cat([a, b], 1)), parts, target=0).values
    assert_close(torch.cat(found, 1), net.weight[0] * x)


def test_baselines_by_column_and_ids_of_any_form():
    ids = pd.Series(list("wxyz"), index=PATIENTS.index)
    data, baseline = gw.Data(PATIENTS, ids=ids), PATIENTS.loc["q"]
    for form in (baseline, baseline.to_dict(), PATIENTS.loc[["q"]]):
        frame = gw.explain("lime", model=table_model(), data=data, baseline=form).to_frame()
        assert (frame.abs().sum(axis=1) < 1e-6).to_dict() == {name: name == "x" for name in "wxyz"}
