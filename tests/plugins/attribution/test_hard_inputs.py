"""Sparse rows, missing cells, and groups of every form."""

import pytest
import torch
from captum import attr
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import glasswork as gw
from tests import models
from tests.plugins.attribution.test_against_references import CLOSE, exact_shapley
from tests.plugins.attribution.test_hard_models import ALL, GRADIENT, values
from tests.plugins.attribution.test_use import PATIENTS, table_model

GROUPED = ["ablation", "kernel_shap", "lime", "shapley_sampling"]


def test_a_sparse_row_gets_exact_shapley_values():
    net, x = models.mlp(3000), torch.zeros(2, 3000)
    active = [5, 70, 1200, 2999]
    x[:, active] = 20 * torch.randn(2, 4)
    spread = torch.eye(3000)[active]
    expected = exact_shapley(lambda z: net(z @ spread), x[:, active], torch.zeros(1, 4), 0)
    assert_close(values("kernel_shap", net, x, target=0), expected @ spread, **CLOSE)


@given(st.sampled_from(GROUPED), st.sampled_from([5, 45]), st.floats(0, 1), st.integers(1, 300))
def test_cells_at_the_baseline_score_nothing_in_any_batch(name, features, share, batch_size):
    net, baseline = models.mlp(features), torch.randn(features)
    same = torch.rand(4, features) < share
    x = torch.where(same, baseline, torch.randn(4, features))
    found = values(name, gw.wrap(net, batch_size=batch_size + 40), x, baseline=baseline, target=0)
    assert not found[same].any()
    assert_close(found[2:3], values(name, net, x[2:3], baseline=baseline, target=0), **CLOSE)
    if "shap" in name:
        assert_close(found.sum(1), (net(x) - net(baseline))[:, 0], **CLOSE)


def test_lime_fits_a_row_that_is_the_baseline_perfectly():
    assert gw.explain("lime", models.mlp(), torch.zeros(1, 6)).diagnostics["fidelity"] == 1


def test_a_cell_that_equals_only_part_of_the_background_still_plays():
    net, background = models.mlp(3), torch.tensor([[0.0, 1, 2], [0, 1, 5]])
    x = torch.tensor([[0.0, 3, 2], [1, 1, 5]])
    found = values("kernel_shap", net, x, baseline=background, target=1)
    assert_close(found, exact_shapley(net, x, background, 1), **CLOSE)


def test_a_comparison_of_sparse_rows_keeps_their_order():
    net, x = models.mlp(40), torch.randn(5, 40) * (torch.rand(5, 40) < torch.rand(5, 1) + 0.3)
    found = gw.explain("compare", net, x, explainers=["deeplift"], target=0)
    alone = gw.explain("compare", net, x[3:4], explainers=["deeplift"], target=0)
    assert_close(found.curves["deletion"][:, 0, 0], net(x).softmax(1)[:, 0])
    assert_close(found.curves["insertion"][:, 0, -1], net(x).softmax(1)[:, 0])
    assert_close(found.scores["infidelity"][3:4], alone.scores["infidelity"])


@pytest.mark.parametrize("name", GROUPED)
def test_each_image_may_have_its_own_superpixels(name):
    net, x = models.Residual(), torch.randn(3, 3, 4, 4)
    groups = torch.randint(4, (3, 1, 4, 4)) * torch.tensor([1, 0, 7]).view(3, 1, 1, 1)
    each = [values(name, net, x[i : i + 1], groups=groups[i]) for i in range(3)]
    assert_close(values(name, net, x, groups=groups.numpy()), torch.cat(each), **CLOSE)


def test_groups_of_tokens_in_texts_of_mixed_length():
    class Reader:
        def tokens(self, ids):
            return list(map(str, ids))

    net, x, groups = models.Text(), models.tokens((2, 16)), torch.arange(16) // 2
    found = values("ablation", gw.Model(net, reader=Reader()), x, groups=groups)
    assert_close(found, values("ablation", net, x, groups=groups))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([0.2, 0.4, 1], "whole numbers"),
        ({"a": "age", "b": ["age", "ward"]}, "'age' twice"),
        ([[0, 1, 2]] * 3, "groups has 3 rows"),
    ],
)
def test_groups_that_mean_nothing_are_refused(groups, message):
    with pytest.raises(gw.SettingsError, match=message):
        values("lime", table_model(), PATIENTS, groups=groups)


@pytest.mark.parametrize("name", [*ALL, "grad_cam"])
def test_a_row_without_an_output_gets_no_scores(name):
    net = nn.Sequential(nn.Conv1d(2, 3, 1), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))
    x = torch.randn(3, 2, 4)
    x[1, 0, 2] = torch.nan
    with pytest.raises(gw.DataError, match="rows 1 are not finite"):
        values(name, net, x, target=0)


@pytest.mark.parametrize("name", GRADIENT)
def test_a_cell_that_the_model_imputes_scores_nothing(name):
    net, x = models.mlp(), torch.randn(3, 6)
    x[1, 2] = torch.nan
    found = values(name, lambda x: net(x.nan_to_num(0.7)), x)
    filled = models.Calls(net, lambda net, x: net(x.index_fill(1, torch.tensor([2]), 0.7)))
    assert_close(found[1:2], values(name, filled, x[1:2].nan_to_num()), **CLOSE)
    assert found[0, 2] != 0


@pytest.mark.parametrize("name", ["integrated_gradients", "kernel_shap"])
def test_a_baseline_with_gaps_is_blamed(name):
    with pytest.raises(gw.SettingsError, match="baseline= has missing"):
        values(name, nn.Linear(2, 2), torch.randn(3, 2), baseline=[0, float("nan")])


def test_a_window_that_only_large_intensities_reach():
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    net[0].weight.data /= 300
    module = models.Calls(net, lambda net, x: net(x.clamp(-160, 240)))
    scan = 600 * torch.randn(1, 1, 192, 192)
    theirs = attr.IntegratedGradients(module).attribute(scan, target=0, n_steps=30)
    ours = values("integrated_gradients", module, scan, target=0, steps=30)
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()
