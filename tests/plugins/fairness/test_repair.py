import copy
import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import glasswork as gw
from glasswork.testing._observe import assert_same
from glasswork_fairness import passes
from tests.plugins.fairness.cases import Classifier, classifier, fitted, rows

METHODS = ["bias_pruning", "bias_finetuning"]
both = pytest.mark.parametrize("method", METHODS)


@functools.cache
def repaired(method, metric="spd", groups=2, **options):
    return gw.edit(method, classifier(groups), rows(6000, groups=groups), metric=metric, **options)


def fresh(model, groups=2, **options):
    return gw.explain("fairness", model, rows(20_000, seed=1, groups=groups), **options)


@both
@pytest.mark.parametrize(("metric", "groups"), [("spd", 2), ("eod", 2), ("odds", 2), ("spd", 3)])
def test_the_gap_closes_on_new_rows_and_accuracy_stays(method, metric, groups):
    before = fresh(classifier(groups), groups, metric=metric)
    after = fresh(repaired(method, metric, groups), groups, metric=metric)
    assert abs(before.gap.value) > 0.15
    assert abs(after.gap.value) < 0.05
    assert after.accuracy.value > before.accuracy.value - (
        0.06 if method == "bias_pruning" else 0.04
    )


@both
def test_a_wider_tolerance_is_spent_on_accuracy(method):
    tight, loose = fresh(repaired(method)), fresh(repaired(method, tolerance=0.2, margin=0.03))
    assert 0.1 < abs(loose.gap.value) < 0.2
    assert loose.accuracy.value > tight.accuracy.value


@both
def test_the_report_is_of_held_out_rows_and_the_decision_is_at_its_threshold(method):
    model, data = repaired(method), rows(6000)
    report, held = model.report, data.take(model.report.ids)
    assert len(held) + report.diagnostics["search_rows"] == 6000
    decision = model.output("decision").predict(held.x)
    assert torch.equal(decision > 0, model.module(held.x)[:, 0].sigmoid() > report.threshold)
    gap = decision[held.protected == 0].mean() - decision[held.protected == 1].mean()
    assert report.after.gap.value == pytest.approx(gap.item(), abs=1e-6)
    assert gw.explain("fairness", model.output("decision"), held).gaps == report.after.gaps
    front = report.tradeoff()
    assert front.gap.abs().is_monotonic_increasing
    assert front.accuracy.is_monotonic_increasing


def test_the_decision_alone_is_audited_explained_and_repaired_as_its_model_is():
    data = rows(600)
    model = gw.edit("bias_pruning", classifier(), data, target=0, steps=4)
    pair = model, model.output("decision")
    assert_same(*(gw.explain("fairness", one, data).counts for one in pair))
    assert_same(*(gw.explain("bias_influence", one, data).units for one in pair))
    again = [gw.edit("bias_finetuning", one, data, steps=8) for one in pair]
    assert_same(*(one.output("decision").predict(data) for one in again))


@both
def test_held_out_rows_do_not_affect_the_search(method):
    held = rows(300, seed=1)
    one, other = (
        gw.edit(method, classifier(), rows(600), validation=v, steps=8)
        for v in (held, held.replace(y=1 - held.y, x=-held.x))
    )
    assert_same(one.module, other.module)
    assert one.report.threshold == other.report.threshold


def test_pruning_is_zeros_in_the_weights_of_the_users_class():
    model, expected = repaired("bias_pruning"), classifier()
    assert type(model.module) is Classifier
    assert model.report.pruned
    assert not model.report.masked
    for name, units in model.report.pruned.items():
        for weights in expected.get_submodule(name).parameters():
            weights.data[units] = 0
    plain = Classifier()
    plain.load_state_dict(model.module.state_dict())
    assert_same(expected, plain)
    assert not any(layer._forward_hooks for layer in model.module.modules())


def test_finetuning_moves_only_the_named_layers_and_keeps_flags_and_statistics():
    module = classifier().train()
    module.second.requires_grad_(False)
    model = gw.edit("bias_finetuning", module, rows(800), layer="second", steps=24)
    old, new = module.state_dict(), model.module.state_dict()
    assert {key for key in old if not old[key].equal(new[key])} == {"second.weight", "second.bias"}
    flags = [[p.requires_grad for p in m.parameters()] for m in (module, model.module)]
    assert flags[0] == flags[1]


@both
def test_layers_before_the_changed_ones_run_once_or_again_past_the_budget(method, monkeypatch):
    module, seen = classifier(), []
    module.first.register_forward_hook(lambda _, x, z: seen.append(len(z)))
    cached = gw.edit(method, module, rows(2000), layer="second", steps=16)
    assert sum(seen) < 2000 + 500 + 30  # The held-out rows pass before and after.
    monkeypatch.setattr(passes, "CACHE_BYTES", 1)
    assert_same(cached.module, gw.edit(method, module, rows(2000), layer="second", steps=16).module)


def test_each_verdict():
    assert repaired("bias_finetuning", tolerance=0.12, margin=0.11).report.verdict == "met"
    assert repaired("bias_finetuning").report.verdict == "inconclusive"
    assert repaired("bias_finetuning", floor=0.99).report.verdict == "unmet"


@pytest.mark.parametrize("rule", ["balanced", "published"])
def test_an_edit_that_changes_nothing_is_no_fix(rule):
    module = classifier()
    model = gw.edit("bias_finetuning", module, rows(3000), learning_rate=1e-30, steps=8, rule=rule)
    assert_same(module, model.module, 1e-20)
    assert (model.report.verdict, model.report.changed) == ("unmet", False)
    assert "Nothing was repaired" in model.report.summary()


@both
@pytest.mark.parametrize("rule", ["balanced", "published"])
def test_a_constant_predictor_is_no_fix(method, rule):
    module = classifier()
    module.last.weight.data.zero_()
    report = gw.edit(method, module, rows(1000), rule=rule, steps=1, layer="second").report
    assert (report.verdict, report.after.gap.value) == ("unmet", 0)
    assert "same decision" in report.summary()


@both
def test_accuracy_is_not_given_up_where_the_label_is_the_group(method):
    data = rows(1000)
    data = data.replace(y=torch.tensor(data.protected))
    module = fitted(Classifier, data.x, data.y.float(), steps=20)
    report = gw.edit(method, module, data, steps=24).report
    assert report.verdict == "unmet"
    assert report.after.accuracy.value > 0.65


@both
def test_a_fair_model_is_left_alone(method):
    data = rows(4000).replace(protected=np.arange(4000) % 2)
    model = gw.edit(method, classifier(), data, tolerance=0.2)
    assert_same(classifier(), model.module)
    assert not model.report.changed


def test_a_tiny_group_rules_out_a_verdict_of_met():
    data = rows(6000)
    data = data.replace(protected=np.where(np.arange(6000) < 2, 2, data.protected))
    report = gw.edit("bias_finetuning", classifier(), data, tolerance=0.1).report
    assert report.verdict == "inconclusive"
    assert abs(report.after.gap.value) < 0.1
    with pytest.raises(gw.DataError, match="undefined"):
        gw.edit("bias_pruning", classifier(), data.replace(protected=np.arange(6000) < 2))


def test_published_pruning_follows_algorithm_4():
    data, held = rows(500), rows(100, seed=1)
    report = gw.edit("bias_pruning", classifier(), data, validation=held, rule="published").report
    module, first = classifier(), torch.tensor(data.protected == 0)
    for _, gap, accuracy in report.trajectory[:5]:
        probabilities = module(data.x)[:, 0].sigmoid()
        decisions = (probabilities > torch.arange(101)[:, None] / 100).double()
        balanced = (decisions[:, data.y == 1].mean(1) + 1 - decisions[:, data.y == 0].mean(1)) / 2
        chosen = decisions[balanced.argmax()]
        assert accuracy == pytest.approx(balanced.max())
        assert gap == pytest.approx(chosen[first].mean() - chosen[~first].mean())
        proxy = probabilities[first].mean() - probabilities[~first].mean()
        slopes = torch.cat(torch.autograd.grad(proxy, [module.first.bias, module.second.bias]))
        alive = torch.cat([module.first.bias, module.second.bias]) != 0
        layer, unit = divmod(int((-slopes * alive).argmax()), 24)
        for weights in (module.first, module.second)[layer].parameters():
            weights.data[unit] = 0
    gaps, accuracies = report.trajectory[:, 1:].T
    assert abs(gaps[report.chosen]) == abs(gaps[accuracies >= report.floor]).min()


def test_published_finetuning_is_adam_on_the_proxy():
    data, module = rows(500), classifier()
    options = {"rule": "published", "steps": 12, "batch_size": 500, "learning_rate": 2e-3}
    model = gw.edit("bias_finetuning", module, data, validation=rows(100, seed=1), **options)
    optimizer, first = torch.optim.Adam(module.parameters(), 2e-3), data.protected == 0
    for _ in range(12):
        optimizer.zero_grad()
        probabilities = module(data.x).sigmoid()
        (probabilities[~first].mean() - probabilities[first].mean()).backward()
        optimizer.step()
    assert_same(module(data.x), model.predict(data.x), 1e-3)


@both
@pytest.mark.parametrize("multilabel", [False, True])
def test_one_class_or_label_is_repaired(method, multilabel):
    def labelled(count, seed):
        data = rows(count, seed)
        other = (data.x[:, 2] > 0).long()
        several = torch.stack([other, 1 - other, data.y], 1).float()
        return data.replace(y=several if multilabel else torch.where(data.y > 0, 2, other))

    training = labelled(1000, 5)
    module = fitted(lambda: Classifier(3), training.x, training.y, steps=40)
    model = gw.wrap(module, multilabel=multilabel, classes=["a", "b", "c"])
    fair = gw.edit(method, model, labelled(4000, 2), target="c")
    test = labelled(10_000, 1)
    assert abs(gw.explain("fairness", fair, test).gap.value) < 0.05
    assert fair.report.before.gap.value < -0.15
    others = test.x[test.y.view(len(test), -1)[:, -1] < 2 - multilabel]
    kept = fair.predict(others)[:, :2].argmax(1) == model.predict(others)[:, :2].argmax(1)
    assert kept.float().mean() > 0.9
    assert fair.report.diagnostics["others_kept"] == pytest.approx(kept.numpy().mean(), abs=0.03)


@both
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(method, dtype):
    model = gw.edit(method, classifier().to(dtype), rows(1200), steps=40)
    assert model.dtype == dtype
    assert abs(model.report.trajectory[model.report.chosen, 1]) < 0.06


def test_inputs_on_very_different_scales():
    module, data = classifier(), rows(3000)
    scale = torch.tensor([1, 1, 1e5, 1e3, 1, 1])
    module.first.weight.data /= scale
    fair = gw.edit("bias_finetuning", module, data.replace(x=data.x * scale))
    test = rows(10_000, seed=1)
    after = gw.explain("fairness", fair, test.replace(x=test.x * scale))
    assert abs(after.gap.value) < 0.06
    assert after.accuracy.value > 0.75


def test_a_linear_model_can_be_fine_tuned_but_not_pruned():
    data = rows(3000)
    module = fitted(lambda: nn.Linear(6, 1), data.x, data.y.float(), rate=0.1)
    assert abs(fresh(gw.edit("bias_finetuning", module, data)).gap.value) < 0.05
    with pytest.raises(gw.LayerError, match="bias_finetuning"):
        gw.edit("bias_pruning", module, data)


@both
def test_a_loader_and_a_model_that_takes_few_rows_give_the_same_repair(method):
    def refuse(_, arguments):
        if len(arguments[0]) > 16:
            raise RuntimeError("too many rows")

    data, picky = rows(300), classifier().double()
    expected = gw.edit(method, copy.deepcopy(picky), data, steps=3)
    picky.register_forward_pre_hook(refuse)
    loader = DataLoader(TensorDataset(data.x, data.y, torch.tensor(data.protected)), 32, True)
    found = gw.edit(method, picky, gw.Data(loader, fields=("x", "y", "protected")), steps=3)
    assert_same(expected.module, found.module, 1e-4)


@settings(max_examples=8)
@given(st.integers(0, 1000), st.integers(40, 200), st.sampled_from(METHODS))
def test_subjects_stay_on_one_side_and_met_means_within_tolerance(seed, count, method):
    data = rows(3 * count, seed).replace(subject=np.arange(3 * count) // 3)
    report = gw.edit(method, classifier(), data, seed=seed, steps=8, tolerance=0.2).report
    assert (np.unique(report.ids // 3, return_counts=True)[1] == 3).all()
    assert report.verdict != "met" or -0.2 <= report.after.gap.low <= report.after.gap.high <= 0.2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_can_be_fine_tuned_but_not_pruned():
    data = rows(3000)
    traced = torch.jit.trace(classifier(), data.x)
    assert abs(fresh(gw.edit("bias_finetuning", traced, data)).gap.value) < 0.05
    assert_same(classifier().state_dict(), traced.state_dict())
    with pytest.raises(gw.LayerError, match="TorchScript"):
        gw.edit("bias_pruning", traced, data)


def test_bad_requests_are_named():
    data = rows(200).replace(subject=np.arange(200))
    with pytest.raises(gw.LayerError, match="Did you mean 'second'"):
        gw.edit("bias_pruning", classifier(), data, layer="secnod")
    with pytest.raises(gw.LayerError, match="no linear or convolutional"):
        gw.edit("bias_pruning", classifier(), data, layer="norm")
    with pytest.raises(gw.LayerError, match="no weights"):
        gw.edit("bias_finetuning", classifier(), data, layer="dropout")
    with pytest.raises(gw.DataError, match="Subjects 0, 1"):
        gw.edit("bias_pruning", classifier(), data, validation=data.take([0, 1]))
    with pytest.raises(gw.DataError, match="other rows"):
        gw.edit("bias_pruning", classifier(), data, validation=data)
    with pytest.raises(gw.DataError, match="No row of the search has the label"):
        gw.edit("bias_pruning", classifier(), data.replace(y=0 * data.y))


def test_a_pipeline_audits_before_and_after():
    steps = gw.Pipeline().explain("before", "fairness").edit("fair", "bias_pruning")
    steps = steps.explain("after", "fairness", model="fair")
    results = steps.run(classifier(), fit=rows(3000), explain=rows(5000, seed=1))
    assert abs(results["after"].gap.value) < 0.06 < abs(results["before"].gap.value)


def test_the_decision_survives_saving_where_the_output_is_found_by_a_function(tmp_path):
    base, data = gw.wrap(classifier(), outputs=lambda z: z[:, 0]), rows(500)
    model = gw.edit("bias_pruning", base, data, steps=3)
    gw.save(model, tmp_path / "fair.glass")
    loaded = gw.load(tmp_path / "fair.glass", base=base)
    assert_same(model.output("decision").predict(data), loaded.output("decision").predict(data))


@pytest.mark.gpu
@both
def test_a_gpu_repairs_as_well(method):
    model = gw.edit(method, gw.wrap(classifier(), device="cuda"), rows(6000))
    found, expected = fresh(model), fresh(repaired(method))
    assert model.device.type == "cuda"
    assert found.gap.value == pytest.approx(expected.gap.value, abs=0.04)
    assert found.accuracy.value == pytest.approx(expected.accuracy.value, abs=0.02)
