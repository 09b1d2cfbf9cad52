import copy

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import glasswork as gw
from glasswork_interventions import EditWarning
from tests.plugins.interventions.cases import black_box, probed, table

TEST = table(300, seed=1)


def accuracy(output, y=TEST.y):
    return float((output.argmax(1) == y).float().mean())


def test_without_an_intervention_nothing_changes():
    model, original = probed(), gw.wrap(black_box()).predict(TEST.x)
    assert isinstance(model, gw.Intervenable)
    assert list(model.outputs) == ["target", "concepts"]
    assert model.layers() == gw.wrap(black_box()).layers()
    for output in (model.predict(TEST.x), model.intervene(TEST.x, {})):
        assert torch.equal(output, original)
    some = TEST.concepts.clone()
    some[::2] = torch.nan
    torch.testing.assert_close(model.intervene(TEST.x, some)[::2], original[::2], rtol=0, atol=1e-6)


@pytest.mark.parametrize("probe", ["linear", "nonlinear"])
@pytest.mark.parametrize("distance", [None, "euclidean", "cosine"])
def test_true_concepts_help(probe, distance):
    model = probed(probe=probe, distance=distance)
    found = model.inspect(TEST.x, TEST.concepts)
    assert accuracy(found.after) > accuracy(found.before) + 0.08
    errors = [
        (c - TEST.concepts).abs().mean() for c in (found.concepts_before, found.concepts_after)
    ]
    assert errors[1] < 0.7 * errors[0]
    assert found.diagnostics["converged"].all()
    torch.testing.assert_close(found.after, model.intervene(TEST.x, TEST.concepts).softmax(1))
    torch.testing.assert_close(found.concepts_before, model.output("concepts").predict(TEST.x))
    assert len(found.to_frame()) == 300
    assert len(found.plot(3).axes) == 2


class Stretch(nn.Module):
    """Repeats and scales the units, or undoes that."""

    def __init__(self, times, scale, undo):
        super().__init__()
        self.times, self.scale, self.undo = times, scale, undo

    def forward(self, z):
        if self.undo:
            return z.unflatten(1, (self.times, -1)).mean(1) / self.scale
        return z.repeat(1, self.times) * self.scale


@pytest.mark.parametrize("distance", [None, "euclidean", "cosine"])
@pytest.mark.parametrize(("times", "scale"), [(1, 1e4), (16, 1), (3, 1e-4)])
def test_the_default_edit_ignores_width_and_scale(distance, times, scale):
    layers = list(black_box())
    stretch = [Stretch(times, scale, undo) for undo in (False, True)]
    twin = nn.Sequential(*layers[:3], *stretch, *layers[3:])
    model = gw.edit("concept_probe", twin, table(600), layer="3", distance=distance)
    expected = probed(distance=distance).intervene(TEST.x, TEST.concepts)
    torch.testing.assert_close(model.intervene(TEST.x, TEST.concepts), expected, rtol=0, atol=0.03)


@given(rows=st.lists(st.integers(0, 299), min_size=1, max_size=6), seed=st.integers(0, 99))
def test_rows_are_edited_on_their_own(rows, seed):
    hidden = torch.rand(300, 4, generator=torch.Generator().manual_seed(seed)) < 0.5
    values = TEST.concepts.masked_fill(hidden, torch.nan)
    whole = probed().inspect(TEST.x, values).after
    torch.testing.assert_close(probed().inspect(TEST.x[rows], values[rows]).after, whole[rows])


def test_the_report_names_what_is_not_encoded():
    data = table(1500)
    frame = pd.DataFrame({"vote": data.concepts[:, 0], "coin": torch.rand(1500) < 0.5, "never": 0})
    model = gw.edit("concept_probe", black_box(), data.replace(concepts=frame), layer="2")
    report = model.report.to_frame()
    assert report.loc["vote", "auroc"] > 0.75
    assert report.loc["coin", "auroc"] < 0.6
    assert np.isnan(report.loc["never", "auroc"])
    assert model.report.encoded == model.report.movable == ("vote",)
    assert "no evidence that it encodes coin, never" in model.report._repr_html_()
    with pytest.warns(EditWarning, match="moved nothing.*coin"):
        output = model.intervene(TEST.x, {"coin": np.arange(300) % 2})
    torch.testing.assert_close(output, model.predict(TEST.x))


def test_a_strength_that_moves_nothing_says_so():
    with pytest.warns(EditWarning, match="No single concept can move"):
        model = gw.edit("concept_probe", black_box(), table(200), layer="2", strength=0.01)
    assert not model.inspect(TEST.x, TEST.concepts).diagnostics["moved"].any()


def test_a_nonlinear_probe_reads_and_sets_what_a_linear_one_cannot():
    x = torch.randn(1500, 4)
    data = gw.Data(x, concepts={"xor": x[:, 0] * x[:, 1] > 0, "sign": x[:, 2] > 0})
    module = nn.Sequential(nn.Identity(), nn.Linear(4, 2))
    linear = gw.edit("concept_probe", module, data, layer="0")
    model = gw.edit("concept_probe", module, data, layer="0", probe="nonlinear")
    assert linear.report.scores["xor"]["auroc"] < 0.65
    assert model.report.scores["xor"]["auroc"] > 0.98
    found = model.inspect(x[:200], {"xor": True})
    assert found.diagnostics["converged"].all()
    assert (found.concepts_after[:, 0] > 0.5).float().mean() > 0.97


def test_concepts_of_every_kind_with_gaps():
    x = torch.randn(600, 6)
    frame = pd.DataFrame(
        {
            "fluid": np.where(x[:, 0] > 0, "Yes", "no"),
            "wall": np.array(["intact", "raised", "irregular"])[x[:, 1:4].argmax(1)],
            "size": 8 + 2 * x[:, 4].numpy(),
        }
    ).mask(np.random.default_rng(0).random((600, 3)) < 0.3)
    module = nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 2))
    model = gw.edit("concept_probe", module, gw.Data(x, concepts=frame))
    assert model.concepts.kinds == ("binary", "categorical", "continuous")
    assert model.report.encoded == ("fluid", "wall", "size")
    found = model.inspect(x[:40], {"wall": "Raised ", "size": 11})
    assert (~found.given.isnan()).sum(1).tolist() == [4] * 40
    assert (found.concepts_after[:, found.columns.index("wall=raised")] > 0.8).all()
    assert (found.concepts_after[:, -1] - 11).abs().max() < 0.05


def test_the_layer_is_chosen_in_one_pass():
    module = nn.Sequential(
        *(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh()),
        *(nn.Linear(16, 1), nn.Tanh(), nn.Linear(1, 2)),
    )
    seen = []
    module[0].register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    model = gw.edit("concept_probe", module, table(1000))
    assert list(model.report.layers) == ["1", "3", "5"]
    assert model.layer in ("1", "3")
    assert 1000 <= sum(seen) < 1020
    model.intervene(
        TEST.x[:1], {"c0": 1 - model.output("concepts").predict(TEST.x[:1])[:, 0].round()}
    )
    seen.clear()
    model.intervene(TEST.x, TEST.concepts)
    assert sum(seen) == 300


def test_a_shuffling_loader_keeps_rows_and_labels_together():
    data = table(600)
    rows = TensorDataset(data.x, data.y, data.concepts)
    loader = gw.Data(DataLoader(rows, 50, shuffle=True), fields=("x", "y", "concepts"))
    model = gw.edit("concept_probe", black_box(), loader, layer="2")
    expected = probed().intervene(TEST.x, TEST.concepts)
    torch.testing.assert_close(model.intervene(TEST.x, TEST.concepts), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(dtype):
    module = copy.deepcopy(black_box()).to(dtype)
    model = gw.edit("intervenability_finetuning", module, table(200), layer="2", epochs=3)
    output = model.intervene(TEST.x, TEST.concepts)
    assert output.dtype == model.dtype == dtype
    assert accuracy(output) > 0.85
    assert torch.equal(model.module[0].weight, module[0].weight)


def test_other_methods_see_an_ordinary_model():
    model = probed()
    body, head = model.split("4")
    torch.testing.assert_close(head(body(TEST.x)), model.predict(TEST.x))
    body, head = model.output("concepts").split("2")
    state = body(TEST.x[:5])
    flipped = head(state.replace(state.value.flip(0)))
    torch.testing.assert_close(flipped, model.output("concepts").predict(TEST.x[:5]).flip(0))
    assert model.histograms.counts.sum() == 4 * 480


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.side, self.main, self.last = nn.Linear(8, 8), nn.Linear(8, 2), nn.Linear(2, 2)

    def forward(self, x):
        self.side(x)
        return self.last(self.main(x))


def test_a_layer_that_the_output_ignores_is_refused_or_passed_over():
    with pytest.raises(gw.LayerError, match="'side' could move nothing"):
        gw.edit("concept_probe", Unused(), table(300), layer="side")
    assert gw.edit("concept_probe", Unused(), table(300), strength=50).layer == "main"


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"concepts": None}, {}, "needs concepts"),
        ({"x": torch.full((100, 8), torch.nan)}, {"layer": "2"}, "not finite in 100 rows"),
        ({"y": torch.randn(100)}, {}, "kind='values'"),
        ({}, {"layer": "22"}, "Unknown layer"),
        ({}, {"distance": "cosin"}, "cosine"),
        ({}, {"strength": 0}, "above 0"),
        ({}, {"kinds": {"c9": "binary"}}, "c9"),
    ],
)
def test_bad_input_is_named(changes, settings, message):
    with pytest.raises(gw.GlassworkError, match=message):
        gw.edit("concept_probe", black_box(), table(100).replace(**changes), **settings)


def test_bad_interventions_are_named():
    for values, message in (({"c7": 1}, "c7"), ({"c0": 3}, "c0"), (torch.ones(2, 4), "rows")):
        with pytest.raises(gw.DataError, match=message):
            probed().intervene(TEST.x, values)
    with pytest.warns(EditWarning, match="did not converge in rows 1"):
        probed().intervene(TEST.x[:2] * torch.tensor([[1], [torch.nan]]), 1 - TEST.concepts[:2])


@pytest.mark.gpu
def test_a_gpu_agrees_with_the_cpu():
    expected = probed().intervene(TEST.x, TEST.concepts)
    fitted = gw.edit("concept_probe", gw.wrap(black_box(), device="cuda"), table(600), layer="2")
    for model in (probed().to("cuda"), fitted):
        output = model.intervene(TEST.x, TEST.concepts)
        assert output.is_cuda
        torch.testing.assert_close(output.cpu(), expected, rtol=0, atol=0.03)
    tuned = gw.edit("intervenability_finetuning", fitted, table(600), beta=0.5, epochs=2)
    assert gw.explain("intervenability", tuned, TEST).value > 0
