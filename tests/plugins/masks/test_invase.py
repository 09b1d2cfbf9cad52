import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import glasswork as gw
from glasswork import kit
from glasswork_masks.selection import draw, policy_loss
from tests.benchmarks.masks import tasks
from tests.plugins.masks.cases import Monitor, cohort, fitted, series

QUICK = {"epochs": 8, "hidden": 16}


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(2, 5))
def test_sampled_gradient_matches_the_sum_over_all_masks(seed, features, samples):
    torch.manual_seed(seed)
    logits, table = torch.randn(features, requires_grad=True), 5 + torch.rand(2**features)
    every = torch.tensor(list(itertools.product([0.0, 1], repeat=features)))
    chances = torch.where(every > 0, logits.sigmoid(), 1 - logits.sigmoid()).prod(1)
    (exact,) = torch.autograd.grad(chances @ table, logits)
    masks = draw(logits.sigmoid().expand(20_000, -1), samples)
    costs = table[(masks @ 2.0 ** torch.arange(features).flip(0)).long()]
    loss = policy_loss(logits.expand(20_000, -1), masks, costs).mean()
    torch.testing.assert_close(torch.autograd.grad(loss, logits)[0], exact, atol=0.005, rtol=0)


def test_selects_each_rows_branch_and_the_switch_of_syn4():
    x, y, _, _ = tasks.syn(4, 10_000, 0)
    model = gw.fit("invase", gw.Data(x, y=y), device="cpu")
    x, y, _, relevant = tasks.syn(4, 10_000, 1)
    selected = gw.explain("invase", model, x).selected
    found, false = tasks.discovery(selected, relevant)
    assert found > 90
    assert false < 25
    assert selected[:, 10].float().mean() > 0.75
    assert kit.ranking(model.predict(x), y)[0] > 0.787


def test_a_frame_with_categories_and_gaps():
    model, rows = fitted("invase"), cohort(300, 1).x
    chosen = gw.explain("invase", model, rows).to_frame() > 0.5
    assert chosen.crp[rows.unit == "ward"].mean() > 0.9
    assert chosen.lactate[rows.unit == "icu"].mean() > 0.9
    assert chosen.age.mean() < 0.1
    assert model.classes == ("no", "yes")
    assert model.report.diagnostics["auroc"] > 0.9
    assert model.predict(rows.assign(crp=np.nan)[rows.columns[::-1]]).isfinite().all()


def test_an_unselected_feature_does_not_reach_the_prediction():
    model, rows = fitted("invase"), cohort(100, 1).x
    moved = rows.assign(age=rows.age + 0.5)
    before, after = (gw.explain("invase", model, x).selected for x in (rows, moved))
    same = (before == after).all(1) & ~before[:, 2]
    assert same.sum() > 50
    assert torch.equal(model.predict(rows)[same], model.predict(moved)[same])


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x: 3 * (x[:, 0] - x[:, 3]), {}),
        (lambda x: (3 * torch.stack([x[:, 0], x[:, 3], -x[:, 3]], 1)).softmax(1), {}),
        (lambda x: 3 * x[:, [0, 3]], {"multilabel": True}),
        (lambda x: 0.5 * x[:, [0, 3]] + 100, {"kind": "values"}),
        (lambda x: (3 * (x[:, 0] - x[:, 3])).numpy(), {}),
    ],
)
def test_explains_a_fixed_model(function, options):
    model, corpus = gw.wrap(function, **options), torch.randn(600, 5)
    result = gw.explain("invase", model, torch.randn(50, 5), corpus=corpus, **QUICK)
    assert (result.selected.float().mean(0) > 0.5).tolist() == [True, False, False, True, False]
    assert result.diagnostics["error"].mean() < 0.1


def test_the_selector_of_a_fixed_model_is_trained_once_and_can_be_kept():
    sizes, linear = [], nn.Linear(3, 2)
    linear.register_forward_hook(lambda _, x, y: sizes.append(float(x[0][0, 0]) == 7))
    corpus, x = torch.randn(60, 3), torch.randn(2100, 3)
    corpus[0, 0] = 7
    result = gw.explain("invase", linear, x, corpus=corpus, epochs=1)
    assert sum(sizes) == 1
    kept = gw.fit("invase", corpus, model=linear, epochs=1, device="cpu")
    assert torch.equal(gw.explain("invase", kept, x).values, result.values)


def test_selects_among_a_layers_units():
    module = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
    module[2].weight.data = torch.tensor([[0, 0, 6.0, 0]])
    x = torch.randn(500, 6)
    frame = gw.explain("invase", module, x[:30], corpus=x, layer="1", **QUICK).to_frame()
    assert list(frame.columns[frame.mean() > 0.5]) == ["unit 2"]


def test_an_array_keeps_its_shape():
    x = series(600, 4)
    result = gw.explain("invase", lambda x: 4 * x[:, 2, 1], x[:9], corpus=x, **QUICK)
    assert (result.values.mean(0) > 0.5).nonzero().tolist() == [[2, 1]]
    assert result.plot().axes


def test_regression_from_a_shuffling_loader_with_unlabelled_rows():
    x = torch.randn(600, 4)
    y = (50 + 10 * x[:, 1]).masked_fill(torch.arange(600) < 40, torch.nan)
    loader = DataLoader(TensorDataset(x, y), 50, shuffle=True)
    model = gw.fit("invase", gw.Data(loader), device="cpu", **QUICK)
    assert (model.predict(x) - 50 - 10 * x[:, 1]).abs().mean() < 1.5
    assert model.report.to_frame().iloc[:, 0].round().tolist() == [0, 1, 0, 0]


def test_the_users_validation_rows_are_scored_and_not_trained_on():
    flipped = (other := cohort(200, 2)).replace(y=np.where(other.y == "yes", " NO", "Yes"))
    model = gw.fit("senn", cohort(300), validation=flipped, epochs=2, device="cpu")
    assert model.report.histories["network"].validation[0] > 1


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (torch.ones(9, 2), {}, "needs y"),
        (gw.Data(torch.ones(9, 2), y=[1] * 9), {}, "same value"),
        (gw.Data(torch.ones(4, 2), y=[0, 1] * 2), {"layer": "0"}, "needs a backbone"),
        (gw.Data(["a", "b"], y=[0, 1]), {}, "backbone="),
        (gw.Data(torch.ones(2, 3, 99, 99), y=[0, 1]), {}, "the most is 20000"),
        (cohort(9).replace(x=cohort(9).x.assign(age=np.inf)), {}, "'age' is not finite in row 0"),
        (series(), {"model": Monitor(True)}, "use dynamask"),
        (series(), {"model": lambda x: 120 + x.sum((1, 2))}, "kind='values'"),
        (gw.Data(torch.arange(4.0), y=[0, 1] * 2), {}, "single feature"),
    ],
)
def test_bad_input_is_named(data, settings, message):
    with pytest.raises(gw.GlassworkError, match=message):
        gw.fit("invase", data, **settings)


@pytest.mark.parametrize("name", ["invase", "senn"])
def test_an_identifier_or_a_copy_of_the_label_is_refused(name):
    data, ids = cohort(100), [f"p{i}" for i in range(100)]
    ill = data.y == "yes"
    for changed, message in [
        ({"x": data.x.assign(patient=ids)}, "'patient' has 100 different texts"),
        ({"x": data.x.assign(outcome=data.y)}, "'outcome' is the target"),
        ({"x": data.x.assign(cause=np.where(ill, 1.5, np.nan))}, "'cause' is filled or empty"),
        ({"x": np.c_[data.x.age, ill]}, "'x1' is the target"),
        ({"y": ids}, "y has 100 classes"),
    ]:
        with pytest.raises(gw.DataError, match=message):
            gw.fit(name, data.replace(**changed))


def test_an_array_with_its_axes_swapped_is_refused():
    x = series(40, 4)
    model = gw.fit("invase", gw.Data(x, y=x[:, 0, 0] > 0), epochs=1)
    with pytest.raises(gw.DataError, match=r"rows of shape \(4, 3\)"):
        model.predict(x.mT)


def test_a_fixed_model_needs_a_corpus():
    with pytest.raises(gw.SettingsError, match="corpus="):
        gw.explain("invase", nn.Linear(2, 2), torch.ones(3, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["invase", "senn"])
def test_gpu_matches_cpu(name):
    model, x = gw.fit(name, cohort(), hidden=16, epochs=16, device="cuda"), cohort(50, 1).x
    assert model.report.diagnostics["auroc"] > 0.9
    there, here = (gw.explain(name, m, x).values for m in (model, model.to("cpu")))
    torch.testing.assert_close(there, here, atol=1e-3, rtol=0)
