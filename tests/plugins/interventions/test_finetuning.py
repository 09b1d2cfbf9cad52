import copy

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import glasswork as gw
from glasswork_interventions import IntervenabilityFinetuning, study
from tests.plugins.interventions.cases import black_box, probed, table

TEST = table(1000, seed=1)


def auroc(model):
    return gw.explain("intervenability", model, TEST, counts=[4]).to_frame().auroc.tolist()


def changed(model):
    before = black_box().state_dict()
    return {k[0] for k, v in model.module.state_dict().items() if not torch.equal(v, before[k])}


def test_only_the_head_trains_and_interventions_then_help_more():
    model = gw.edit("intervenability_finetuning", probed(), table(600))
    (start, end), (plain, edited) = auroc(probed()), auroc(model)
    assert changed(model) == {"4", "6"}
    assert edited > max(end, 0.99)
    assert plain > start - 0.01
    assert torch.equal(*(m.output("concepts").predict(TEST.x) for m in (model, probed())))
    assert model.report.after["intervened_loss"] < model.report.before["intervened_loss"]
    copy.deepcopy(black_box()).load_state_dict(model.module.state_dict())


@pytest.mark.parametrize(
    ("method", "settings", "layers"),
    [
        ("intervenability_finetuning", {"beta": 0.5}, "0146"),
        (
            "intervenability_finetuning",
            {"beta": 0.5, "distance": "cosine", "probe": "nonlinear"},
            "0146",
        ),
        ("intervenability_finetuning", {"strategy": "uncertainty", "fraction": 0.5}, "46"),
        ("intervenability_finetuning", {"distance": "euclidean"}, "46"),
        ("multitask_finetuning", {}, "0146"),
        ("append_finetuning", {}, "46"),
    ],
)
def test_the_other_forms(method, settings, layers):
    model = gw.edit(method, black_box(), table(400), layer="2", epochs=4, **settings)
    plain, edited = auroc(model)
    assert changed(model) == set(layers)
    assert torch.equal(model.module[1].running_mean, black_box()[1].running_mean)
    assert edited > plain + 0.08
    assert model.report.to_frame().auroc[:3].min() > 0.65
    assert torch.equal(model.intervene(TEST.x, {}), model.predict(TEST.x))


def test_the_guide_makes_more_of_few_rows(monkeypatch):
    def loss():
        models = (
            gw.edit("intervenability_finetuning", black_box(), table(150, seed), layer="2")
            for seed in (3, 4)
        )
        curves = (gw.explain("intervenability", m, TEST, counts=[4]) for m in models)
        return sum(curve.to_frame().loss.iloc[-1] for curve in curves)

    guided = loss()
    monkeypatch.setattr(IntervenabilityFinetuning, "guided", False)
    assert guided < loss()


def test_the_head_still_learns_what_neither_the_concepts_nor_the_original_know():
    def relabelled(data):
        return data.replace(y=(data.x[:, 0] > data.x[:, 4]).long())

    data, test = relabelled(table(1000)), relabelled(TEST)
    model = gw.edit("intervenability_finetuning", black_box(), data, layer="2", anchor=0, epochs=20)
    history = model.report.history
    assert len(history.training) == len(history.validation) <= 20
    assert history.validation[history.best - 1] == min(history.validation)
    assert model.report.after["intervened_loss"] == pytest.approx(min(history.validation))
    assert gw.explain("intervenability", model, test, counts=[4]).to_frame().auroc.min() > 0.9


@pytest.mark.parametrize(
    ("width", "wrapping", "dtype"),
    [
        (4, {}, torch.bfloat16),
        (2, {"multilabel": True}, torch.float32),
        (1, {"kind": "values"}, torch.float64),
    ],
)
def test_every_kind_of_target_and_concept_with_gaps(width, wrapping, dtype):
    x, c = (data := table(120)).x, data.concepts
    y = (c[:, :2] if width == 2 else c[:, :3].sum(1)).index_fill(0, torch.arange(20), torch.nan)
    grades = ["abc"[int(total)] for total in c[:, 1] + c[:, 2]]
    concepts = pd.DataFrame({"sign": c[:, 0], "grade": grades, "level": 900 + 50 * x[:, 3]})
    data = gw.Data(x, y=y, concepts=concepts.mask(torch.rand(120, 3).numpy() < 0.2))
    module = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, width)).to(dtype)
    model = gw.edit(
        "intervenability_finetuning", gw.wrap(module, **wrapping), data, layer="1", epochs=4
    )
    before, after, history = model.report.before, model.report.after, model.report.history
    assert model.concepts.kinds == ("binary", "categorical", "continuous")
    assert after["intervened_loss"] < before["intervened_loss"]
    assert after["intervened_loss"] == pytest.approx(history.validation[history.best - 1])


def test_settings_of_the_probe_carry_over_unless_given_again():
    def tuned(model, **settings):
        return gw.edit("intervenability_finetuning", model, table(100), epochs=1, **settings)

    assert tuned(probed()).steering.distance == "euclidean"
    assert tuned(probed(distance="cosine")).steering.distance == "cosine"
    assert tuned(tuned(probed(distance="cosine"))).steering.distance == "cosine"
    assert tuned(probed(distance="cosine"), distance="spread").steering.distance == "spread"
    assert tuned(probed(), layer="5").layer == "5"


def counted(**settings):
    module, seen = copy.deepcopy(black_box()), []
    module[0].register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    data = settings.pop("data", table(3000))
    settings = {"layer": "2", "epochs": 3, **settings}
    model = gw.edit("intervenability_finetuning", module, data, **settings)
    return sum(seen), auroc(model)[1]


def test_the_body_runs_once_within_the_budget_and_again_past_it(monkeypatch):
    rows, score = counted()
    assert 3000 <= rows < 3030
    monkeypatch.setattr(study, "CACHE_BYTES", 300_000)
    rows, again = counted()
    assert rows > 6000
    assert again == pytest.approx(score, abs=0.01)


def test_the_pass_that_chooses_the_layer_is_the_only_one(monkeypatch):
    rows, score = counted(layer=None)
    assert 3000 <= rows < 3060
    monkeypatch.setattr(study, "CACHE_BYTES", 100_000)  # Too little for any layer.
    rows, again = counted(layer=None)
    assert rows > 6000
    assert again == pytest.approx(score, abs=0.01)


def test_the_anchor_holds_predictions_for_rows_unlike_those_tuned_on():
    data = table(400)
    narrow = data.replace(x=data.x * (torch.arange(8) < 4))

    def drift(**settings):
        model = gw.edit("intervenability_finetuning", probed(), narrow, epochs=10, **settings)
        assert model.report.history.best
        return (model.predict(TEST.x) - probed().predict(TEST.x)).abs().mean()

    assert drift() < drift(anchor=0) / 2


def test_the_kinds_of_a_probed_model_hold_at_another_layer():
    start = probed(kinds="continuous")
    model = gw.edit("intervenability_finetuning", start, table(100), layer="5", epochs=1)
    assert set(model.concepts.kinds) == {"continuous"}


def test_a_loader_that_can_only_be_read_through():
    class Shuffled(IterableDataset):
        def __iter__(self):
            data = table(400).take(torch.randperm(400))
            return zip(data.x, data.y, data.concepts, strict=True)

    data = gw.Data(DataLoader(Shuffled(), 100), fields=("x", "y", "concepts"))
    assert counted(data=data, validation=table(100, 5))[1] > 0.97
    found, expected = (
        gw.explain("intervenability", probed(), d, counts=[4]) for d in (data, table(400))
    )
    torch.testing.assert_close(found.scores["auroc"], expected.scores["auroc"], rtol=0, atol=1e-4)


def test_training_that_harms_plain_predictions_is_not_kept():
    data = table(600)
    model = gw.edit(
        "intervenability_finetuning", probed(), data.replace(y=1 - data.y), validation=table(600, 2)
    )
    assert not changed(model)
    assert "weights are unchanged" in model.report._repr_html_()


def test_a_layer_used_on_both_sides_of_the_cut_stays_fixed():
    shared = nn.Linear(8, 8)
    module = nn.Sequential(shared, nn.Tanh(), shared, nn.Linear(8, 2)).requires_grad_(False)
    model = gw.edit("intervenability_finetuning", module, table(300), layer="1", epochs=3)
    assert torch.equal(model.module[0].weight, shared.weight)
    assert not torch.equal(model.module[3].weight, module[3].weight)
    assert not model.module[3].weight.requires_grad


def test_nothing_to_train_is_an_error():
    with pytest.raises(gw.LayerError, match="No weights follow layer '6'"):
        gw.edit("intervenability_finetuning", black_box(), table(100), layer="6")
    with pytest.raises(gw.ModelError, match="embedding"):
        gw.edit("append_finetuning", gw.wrap(black_box(), kind="embedding"), table(100))
