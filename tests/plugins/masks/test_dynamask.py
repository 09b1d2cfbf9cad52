import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import glasswork as gw
from glasswork_masks import Mask
from glasswork_masks.perturbations import blur, moving_mean
from glasswork_masks.search import project
from tests.benchmarks.masks import published, tasks
from tests.plugins.masks.cases import Monitor, cohort, fitted, series

seeds = st.integers(0, 2**31)


def values(function):
    return gw.wrap(function, kind="values")


def under(mask, x, sigma=2):
    return published.dense_blur(x, mask[None], sigma)[0]


@given(seeds, st.integers(1, 40), st.floats(0.2, 5))
def test_banded_blur_equals_dense(seed, length, sigma):
    x = series(2, length, seed).double()
    mask = series(2, length, seed + 1).double().clamp(0, 1)
    found = blur(x, torch.ones_like(x), mask, sigma)
    torch.testing.assert_close(found, under(mask, x, sigma), atol=1e-5, rtol=0)


@pytest.mark.parametrize("perturbation", ["blur", "mean", "window", "past", "baseline"])
def test_a_full_mask_returns_the_series(perturbation):
    seen, x = [], series(1)
    model = values(lambda x: seen.append(x.detach()) or x.square().sum(2))
    result = gw.explain("dynamask", model, x, area=1, perturbation=perturbation)
    assert result.values.eq(1).all()
    assert torch.equal(seen[-1], x)


@given(seeds, st.integers(0, 11), st.integers(1, 15))
def test_a_past_window_ignores_later_inputs(seed, time, window):
    x = series(seed=seed)
    changed = x + 100 * (torch.arange(12) > time)[:, None]
    one, other = (moving_mean(s, torch.ones_like(x), window, 0) for s in (x, changed))
    assert torch.equal(one[:, : time + 1], other[:, : time + 1])
    torch.testing.assert_close(one[:, time], x[:, max(time - window, 0) : time + 1].mean(1))


@given(seeds, st.floats(0.001, 1))
def test_projection_is_a_clipped_shift_of_the_right_size(seed, area):
    scores = 10 * series(4, seed=seed).flatten(1)
    free = (torch.arange(36) < 30).float().expand(4, -1)
    mask = project(scores, free, torch.full((4, 1), 30 * area))
    torch.testing.assert_close(mask.sum(1), torch.full((4,), 30 * area))
    assert mask[:, 30:].eq(0).all()
    for row, own in zip(mask[:, :30], scores[:, :30], strict=True):
        assert (own - row)[row > 0].min() + 0.01 >= (own - row).masked_fill(row == 1, -99).max()


def recovered(cases, **settings):
    masks = [gw.explain("dynamask", values(f), x, **settings).values for f, x, _ in cases]
    return tasks.precision_and_recall(torch.cat(masks), torch.cat([case[2] for case in cases]))


@pytest.mark.parametrize(
    "make",
    [
        partial(tasks.leaky, 0.0),
        partial(tasks.leaky, 0.01),
        partial(tasks.mixed, 1),
        partial(tasks.scattered, 0.4, 30, 10),
        partial(tasks.scattered, 0.6, 50, 10),
        tasks.rounded,
    ],
)
def test_finds_the_salient_entries_without_their_area(make):
    assert min(recovered([make(seed) for seed in range(6)])) > 0.9


def test_recall_has_no_cliff_as_a_dense_term_grows():
    recalls = [recovered([tasks.mixed(1.3**k, seed) for seed in range(4)])[1] for k in range(9)]
    assert recalls[0] > 0.95
    assert np.diff(recalls).min() > -0.25


@pytest.mark.parametrize(
    "function", [lambda x: x.square().sum(2), lambda x: (x[..., 1] - 1).relu()]
)
def test_a_spike_does_not_bring_its_whole_feature(function):
    x = 0.3 * series(4, 60)
    x[:, 30, 1] = 6
    result = gw.explain("dynamask", values(function), x)
    assert result.selected[:, 30, 1].all()
    assert result.selected.sum((1, 2)).max() <= 10


def test_a_minimal_mask_keeps_only_what_the_output_needs():
    precision, recall = recovered([tasks.leaky(0.0, 0)], minimal=True)
    assert precision > 0.99
    assert recall < 0.5


def test_a_model_that_reads_everything_alike_gets_the_minimal_mask():
    model, x = values(lambda x: x.sum(2)), series(3, 40)
    usual, minimal = (gw.explain("dynamask", model, x, minimal=m).values for m in (False, True))
    assert torch.equal(usual, minimal)


def test_the_model_is_never_run_outside_the_range_of_the_series():
    x, seen = series(2, 20).exp(), []
    gw.explain("dynamask", values(lambda x: seen.append(x.detach()) or x.log().sum(2)), x)
    assert x.min() - 1e-5 <= torch.cat(seen).min() < torch.cat(seen).max() <= x.max() + 1e-5


def test_a_features_unit_does_not_matter():
    module, x, units = Monitor(True), series(), torch.tensor([1024, 1, 1 / 64])
    scaled = gw.explain("dynamask", lambda x: module(x / units), x * units)
    torch.testing.assert_close(scaled.values, gw.explain("dynamask", module, x).values)


def test_follows_the_hidden_state():
    x, _, salient = tasks.state(4, 0, length=60)

    def oracle(x):
        gate = 1 - 10 * nn.functional.avg_pool1d(x[:, None, :, 1:].mean(3), 9, 1, 4)
        return 2 * torch.lerp(x[..., 1], x[..., 2], gate[:, 0].sigmoid())[..., None]

    result = gw.explain("dynamask", oracle, x)
    assert min(tasks.precision_and_recall(result.values, salient)) > 0.65


def test_error_and_area_are_those_of_the_mask_returned():
    module, x = Monitor(True), series(length=30)
    result = gw.explain("dynamask", module, x, tolerance=0.05)
    with torch.no_grad():
        kept, none = (
            (module(under(m, x)) - module(x)).diff().square().sum((1, 2))
            for m in (result.values, torch.zeros_like(x))
        )
    torch.testing.assert_close(result.diagnostics["error"], kept / none, atol=1e-4, rtol=0)
    torch.testing.assert_close(result.diagnostics["effect"], none.sqrt(), atol=1e-4, rtol=0)
    area = result.diagnostics["area"]
    torch.testing.assert_close(area, result.values.mean((1, 2)))
    assert result.diagnostics["error"].max() <= 0.05
    assert (result.errors[result.areas < area[:, None] - 1e-4] > 0.05).all()


def test_is_as_good_as_trying_every_mask_of_that_area():
    weights, x = torch.randn(12, 4), series(8, 4)
    model = values(lambda x: x.flatten(1) @ weights)
    result = gw.explain("dynamask", model, x, area=1 / 3, perturbation="baseline", steps=30)
    every = torch.tensor([m for m in itertools.product([0.0, 1], repeat=12) if sum(m) == 8])
    left = ((x.flatten(1)[:, None] * every) @ weights).square().sum(2).amin(1)
    assert result.diagnostics["error"].mean() <= 1.2 * (left / model(x).square().sum(1)).mean()


def test_several_areas_give_the_smallest_that_is_enough_or_else_the_best():
    module, x, areas = Monitor(True), series(3, 30), [0.9, 0.1, 0.7, 0.3]
    enough = gw.explain("dynamask", module, x, area=areas, tolerance=0.1)
    first = (enough.errors <= 0.1).int().argmax(1)
    torch.testing.assert_close(enough.diagnostics["area"], torch.tensor(sorted(areas))[first])
    best = gw.explain("dynamask", module, x, area=np.array(areas), tolerance=0)
    assert torch.equal(best.diagnostics["error"], best.errors.amin(1))


def test_a_mask_depends_on_no_other_row():
    module, x = Monitor(), series(20, 40)
    together = gw.explain("dynamask", module, x).values
    alone = gw.explain("dynamask", module, torch.cat([100 * x[:1], x[[17, 3]]])).values
    torch.testing.assert_close(alone[1:], together[[17, 3]], atol=2e-3, rtol=0)


def test_smoothness_removes_jumps():
    module, x = Monitor(True), series(4, 40)
    rough, smooth = (
        gw.explain("dynamask", module, x, area=0.3, smoothness=weight)
        .values.diff(dim=1)
        .abs()
        .sum()
        for weight in (0, 5)
    )
    assert smooth < 0.6 * rough


def test_deletion_marks_what_changes_the_output_most():
    x = torch.zeros(1, 20, 3) + 0.01 * series(1, 20)
    x[0, 7, 1] = 5
    result = gw.explain("dynamask", values(lambda x: x.square().sum(2)), x, deletion=True)
    assert result.selected.nonzero().tolist() == [[0, 7, 1]]
    assert result.diagnostics["error"] <= 0.04


def test_every_kind_of_output_gives_the_same_mask():
    module, x = Monitor(True), series(3)
    forms = [
        lambda x: module(x).softmax(-1),
        lambda x: module(x).log_softmax(-1),
        lambda x: module(x).diff(),
        lambda x: module(x).diff().sigmoid(),
        lambda x: {"logits": module(x).diff()[..., 0], "other": x},
    ]
    wanted = gw.explain("dynamask", module, x, area=0.4, steps=0, seed=1).diagnostics["effect"]
    for form in forms:
        found = gw.explain("dynamask", form, x, area=0.4)
        torch.testing.assert_close(found.diagnostics["effect"], wanted, atol=1e-4, rtol=0)


def test_target_picks_one_output_also_for_each_row():
    model, x = values(lambda x: x.square().sum(1)), series(2)
    result = gw.explain("dynamask", model, x, target=[2, 0])
    assert result.selected.any(1).tolist() == [[False, False, True], [True, False, False]]
    assert result.target.tolist() == [2, 0]


def test_padding_is_left_alone_and_changes_nothing():
    module, x = Monitor(True), series(1, 10)

    def model(static, series, mask):
        return module(series) + static[:, None]

    def explained(x):
        inputs = {
            "static": torch.ones(1, 2),
            "series": x,
            "mask": torch.arange(x.shape[1])[None] < 10,
        }
        return gw.explain("dynamask", model, inputs).values

    padded = explained(torch.cat([x, torch.full((1, 5, 3), 99.0)], 1))
    assert padded[:, 10:].eq(0).all()
    torch.testing.assert_close(padded[:, :10], explained(x), atol=2e-3, rtol=0)


class Packed(Monitor):
    def forward(self, x, lengths):
        states, last = self.gru(pack_padded_sequence(x, lengths.cpu(), True, False))
        if self.stepwise:
            return self.head(pad_packed_sequence(states, True)[0]).diff()[..., 0]
        return self.head(last[0])


@pytest.mark.parametrize("stepwise", [False, True])
def test_steps_past_a_series_length_are_padding(stepwise):
    module, x, lengths = Packed(stepwise), series(3, 16), torch.tensor([14, 9, 5])
    padded = x.masked_fill((torch.arange(16) >= lengths[:, None])[..., None], -99)
    masks = gw.explain("dynamask", gw.wrap(module, batch_size=3), (padded, lengths)).values
    for row, length in enumerate(lengths):
        alone = gw.explain("dynamask", module, (x[[row], :length], length[None])).values
        torch.testing.assert_close(masks[row, :length], alone[0], atol=2e-3, rtol=0)
        assert masks[row, length:].eq(0).all()


def test_another_integer_input_is_no_length():
    module, x = Monitor(True), series(2)
    found = gw.explain("dynamask", lambda x, ward: module(x), (x, torch.tensor([3, 0])))
    torch.testing.assert_close(found.values, gw.explain("dynamask", module, x).values)


def test_as_many_classes_as_leads_are_still_classes():
    module = nn.Sequential(nn.Conv1d(3, 3, 12), nn.Flatten())
    x = series().mT
    assert torch.equal(gw.explain("dynamask", module, x).target, module(x).argmax(1))


def test_missing_values_stay_missing():
    module, x = Monitor(True), series(2)
    x[0, 3:6, 1] = torch.nan
    result = gw.explain("dynamask", lambda x: module(x.nan_to_num()), x)
    assert result.values[0, 3:6, 1].eq(0).all()
    assert result.diagnostics["error"].max() <= 0.04
    assert result.plot().axes
    with pytest.raises(gw.DataError, match="rows 0 are not finite"):
        gw.explain("dynamask", module, x)


def test_time_may_come_last_or_be_the_only_axis():
    module, x = Monitor(True), series(2)
    wanted = gw.explain("dynamask", module, x).values
    last = gw.explain("dynamask", lambda x: module(x.mT), x.mT, time_axis=2)
    torch.testing.assert_close(last.values.mT, wanted, atol=2e-3, rtol=0)
    single = gw.explain("dynamask", values(lambda x: x[:, 4] ** 2), x[..., 0], time_axis=1)
    assert single.selected.nonzero()[:, 1].tolist() == [4, 4]
    assert single.plot().axes
    lead = nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 1, 12), nn.Flatten())
    assert gw.explain("dynamask", lead, x[..., 0]).dims == ("row", "time")


@pytest.mark.parametrize(("per", "axis"), [("time", 2), ("feature", 1)])
def test_entries_can_share_a_value(per, axis):
    result = gw.explain("dynamask", Monitor(True), series(), per=per, area=1 / 3)
    assert result.values.diff(dim=axis).eq(0).all()
    torch.testing.assert_close(result.values.mean((1, 2)), torch.full((6,), 1 / 3))


def test_a_layer_is_masked_as_the_input_of_what_follows():
    first, rest = nn.Conv1d(3, 5, 3), nn.Sequential(nn.Conv1d(5, 2, 3), nn.Flatten())
    x, calls = series(2).mT, []
    first.register_forward_hook(lambda *_: calls.append(1))
    result = gw.explain("dynamask", values(nn.Sequential(first, rest)), x, layer="0", steps=20)
    assert result.dims == ("row", "feature", "time")
    assert len(calls) < 15
    wanted = gw.explain("dynamask", values(rest), first(x), steps=20)
    torch.testing.assert_close(result.values, wanted.values, atol=2e-3, rtol=0)


def test_a_table_is_masked_in_its_own_columns():
    rows = cohort(40, 1).x.query("unit == 'ward' and abs(crp - 50) > 15")
    frame = gw.explain("dynamask", fitted("senn"), rows).to_frame()
    assert list(frame.columns) == ["crp", "lactate", "age", "unit"]
    assert frame.crp.mean() > 0.8 > 0.3 > frame.age.mean()


def test_a_series_that_blur_cannot_change_gets_an_empty_mask_and_a_caution():
    result = gw.explain("dynamask", Monitor(), torch.cat([torch.full((1, 12, 3), 0.7), series(1)]))
    assert result.values[0].eq(0).all()
    assert result.values[1].any()
    assert "baseline" in result.diagnostics["caution"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions(dtype):
    module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to(dtype)
    assert gw.explain("dynamask", module, series(2)).diagnostics["error"].max() <= 0.04


def test_information_and_entropy():
    mask = Mask(values=torch.tensor([[0, 0.5, 0.75, 1]]))
    assert mask.information([1, 1, 1, 0]).item() == pytest.approx(3, abs=1e-3)
    assert mask.information().item() == pytest.approx(3 - math.log2(1e-5), abs=1e-2)
    assert mask.entropy().item() == pytest.approx(1 + 0.8113, abs=1e-3)
    assert mask.entropy(np.array([[True, False, False, True]])).item() == 0
    with pytest.raises(gw.SettingsError, match="shape"):
        mask.entropy([1, 0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"area": 25}, "at most 1, not 25"),
        ({"area": []}, "1 to 1000 areas"),
        ({"area": "small"}, "not 'small'"),
        ({"perturbation": "blurr"}, "blur"),
        ({"perturbation": "blur", "baseline": 0}, "no use"),
        ({"layer": "gur"}, "gru"),
        ({"target": 5}, "out of range"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(gw.GlassworkError, match=message):
        gw.explain("dynamask", Monitor(), series(), **settings)


def test_refuses_what_it_cannot_do():
    with pytest.raises(gw.SettingsError, match="time_axis=1"):
        gw.explain("dynamask", nn.Linear(3, 2), torch.ones(2, 3), perturbation="blur")
    with pytest.raises(gw.DataError, match="one series"):
        gw.explain("dynamask", Monitor(), series()[0])
    with pytest.raises(gw.DataError, match="Fully perturbed"):
        gw.explain("dynamask", values(lambda x: x.log().sum(2)), series().exp(), baseline=0)
    with pytest.raises(gw.ModelError, match="no gradient"):
        gw.explain("dynamask", lambda x: x.detach().sum(1), series())


@pytest.mark.gpu
def test_gpu_matches_cpu():
    module, x = Monitor(True).double(), series()
    there = gw.explain("dynamask", gw.wrap(module, device="cuda"), x)
    torch.testing.assert_close(there.values, gw.explain("dynamask", module, x).values)
