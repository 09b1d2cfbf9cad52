import attrs
import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional as F

import glasswork as gw
from glasswork_interventions import simulate
from tests.plugins.interventions.cases import black_box, probed, table

TEST = table(400, seed=1)


def curve(model=None, data=TEST, **settings):
    return gw.explain("intervenability", model or probed(), data, **settings)


def test_the_ends_match_independent_scores():
    found = curve()
    frame, losses = found.to_frame(), []
    assert found.counts == (0, 1, 2, 3, 4)
    for count, values in ((0, {}), (4, TEST.concepts)):
        output = probed().intervene(TEST.x, values)
        p, row = output.double().softmax(1)[:, 1], frame.loc[count]
        losses.append(F.cross_entropy(output, TEST.y).item())
        assert row.auroc == pytest.approx(metrics.roc_auc_score(TEST.y, p), abs=1e-5)
        assert row.aupr == pytest.approx(metrics.average_precision_score(TEST.y, p), abs=1e-5)
        assert row.brier == pytest.approx(metrics.brier_score_loss(TEST.y, p), abs=1e-5)
    assert frame.intervenability[4] == pytest.approx(losses[0] - losses[1], abs=1e-5)
    assert found.value == pytest.approx(frame.intervenability[1:].mean())
    assert 0 < found.interval[0] < found.value < found.interval[1]
    assert frame.auroc.is_monotonic_increasing


def test_bands_match_a_bootstrap_and_count_subjects_once():
    frame = curve(counts=[4]).to_frame()
    p, y = probed().probabilities(TEST.x)[:, 1].numpy(), TEST.y.numpy()
    draws = np.random.default_rng(0).integers(400, size=(300, 400))
    for name, score in (
        ("auroc", metrics.roc_auc_score),
        ("aupr", metrics.average_precision_score),
    ):
        error = np.std([score(y[rows], p[rows]) for rows in draws])
        assert frame[f"{name}_high"][0] - frame[name][0] == pytest.approx(1.96 * error, rel=0.15)
    rows = np.arange(400).repeat(3)
    thrice = curve(data=TEST.take(rows).replace(subject=rows), counts=[4]).to_frame()
    np.testing.assert_allclose(thrice, frame, atol=1e-4)


def test_strategies_that_choose_well_gain_sooner():
    gains = {
        name: curve(strategy=name, counts=[1]).value
        for name in ("random", "uncertainty", "expected_change")
    }
    assert gains["expected_change"] > gains["uncertainty"] > gains["random"]


def test_a_users_strategy_sets_the_order_and_skips_missing_labels():
    labels = TEST.concepts.clone()
    labels[:200, 2] = torch.nan
    found = curve(data=TEST.replace(concepts=labels), strategy=lambda _: [0, 1, 3, 2], counts=[1])
    values = torch.full((400, 4), torch.nan)
    values[:200, 3], values[200:, 2] = labels[:200, 3], labels[200:, 2]
    expected = F.cross_entropy(probed().intervene(TEST.x, values), TEST.y).item()
    assert found.to_frame().loss[1] == pytest.approx(expected, abs=1e-5)


def test_next_concept_is_the_brute_force_expectation():
    model, x = probed(), TEST.x[:30]
    found = gw.explain("next_concept", model, x, known={"c1": 1})
    now = model.inspect(x, {"c1": 1})
    moves = [model.inspect(x, {"c1": 1, "c2": v}).after[:, 1] - now.after[:, 1] for v in (0, 1)]
    chance = now.concepts_after[:, 2]
    torch.testing.assert_close(
        found.values[:, 2], (1 - chance) * moves[0].abs() + chance * moves[1].abs()
    )
    assert found.values[:, 1].isnan().all()
    assert sum(name in ("c0", "c2") for name in found.best) >= 25  # y does not depend on c3.
    assert gw.explain("next_concept", model, x, known=TEST.concepts[:30]).best == [None] * 30


def test_the_body_runs_once_for_a_whole_curve():
    model, seen = probed().to("cpu"), []
    model.module[0].register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    curve(model, strategy="expected_change")
    assert 400 <= sum(seen) < 410


def test_a_bottleneck():
    if "concept_bottleneck" not in {method.name for method in gw.methods()}:
        pytest.skip("the bottleneck plugin is not installed")
    model = gw.fit("concept_bottleneck", table(600))
    for strategy in ("random", "uncertainty", "expected_change"):
        auroc = curve(model, strategy=strategy).to_frame().auroc
        assert auroc[4] > 0.97 > auroc[0]
    assert len(gw.explain("next_concept", model, TEST.x[:3]).best) == 3


class Votes(nn.Module):
    def forward(self, x, given=None):
        said = (x[:, :4] + x[:, 4:]).sigmoid()
        used = said if given is None else given.where(~given.isnan(), said)
        return {"target": 6 * (used[:, :3].sum(1) - 1.5), "concepts": said}


@attrs.frozen(eq=False, repr=False, slots=False)
class ThirdParty(gw.Model):
    def intervene(self, x, concepts):
        return self.module(x, torch.as_tensor(concepts))["target"]


def test_any_model_with_the_protocol():
    model = gw.wrap(Votes(), outputs=["target", "concepts"]).recast(ThirdParty)
    auroc = curve(model, strategy="expected_change").to_frame().auroc
    assert auroc[3] == 1 > auroc[1] > auroc[0]


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression", "regressions"])
def test_other_targets(task):
    def labelled(data):
        c = data.concepts
        y = {"multiclass": (c[:, 0] + c[:, 1]).long(), "multilabel": c[:, :3]}
        y |= {"regression": 5 + c[:, :3].sum(1), "regressions": 2.5 * c[:, :3]}
        return data.replace(y=y[task])

    width = 1 if task == "regression" else 3
    module = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, width))
    kind = "values" if "regression" in task else None
    model = gw.wrap(module, kind=kind, multilabel=task == "multilabel")
    tuned = gw.edit("intervenability_finetuning", model, labelled(table(400)), epochs=25, anchor=0)
    found = curve(tuned, test := labelled(TEST))
    frame, output = found.to_frame(), tuned.predict(test.x)
    assert found.interval[0] > 0
    if kind:
        assert frame.loss[0] == pytest.approx(
            F.mse_loss(output.squeeze(1), test.y).item(), rel=1e-4
        )
    else:
        p = tuned.probabilities(test.x)
        expected = metrics.roc_auc_score(test.y, p, multi_class="ovr")
        assert frame.auroc[0] == pytest.approx(expected, abs=1e-4)
    assert len(found.plot(against={"_again": found}).axes[0].get_legend().get_texts()) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": black_box()}, "concept_probe"),
        ({"strategy": "uncertain"}, "uncertainty"),
        ({"strategy": lambda _: torch.ones(7)}, "one score for each"),
        ({"counts": [9]}, "past 4"),
        ({"counts": [0.5]}, "numbers of concepts"),
        ({"data": TEST.replace(y=None)}, "needs y"),
        ({"data": TEST.replace(y=TEST.y + 1)}, "in row"),
        ({"data": TEST.replace(concepts=TEST.concepts * torch.nan)}, "no labels"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(gw.GlassworkError, match=message):
        curve(**arguments)


@pytest.mark.parametrize("scenario", ["bottleneck", "confounder", "incomplete"])
def test_simulators(scenario):
    data = simulate(scenario, rows=2000, features=20, concepts=6, unobserved=10, seed=1)
    assert (data.x.shape, data.concepts.shape) == ((2000, 20), (2000, 6))
    assert ((torch.cat([data.y[:, None], data.concepts], 1).mean(0) - 0.5).abs() < 0.1).all()
    patterns = len(data.concepts.unique(dim=0))
    with_target = len(torch.cat([data.y[:, None], data.concepts], 1).unique(dim=0))
    assert (with_target == patterns) == (scenario != "incomplete")  # Do the concepts fix y?
    again = simulate(scenario, rows=2000, features=20, concepts=6, unobserved=10, seed=1)
    assert torch.equal(data.x, again.x)
    with pytest.raises(gw.SettingsError, match="rows"):
        simulate(scenario, rows=0)
