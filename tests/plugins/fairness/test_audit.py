import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import glasswork as gw
from glasswork.testing._observe import assert_same
from glasswork_fairness import rates, threshold
from tests.plugins.fairness.cases import classifier, rows


def audit(decisions, y, protected, subject=None, **settings):
    """Measure a model whose input is its decision."""
    x = 2 * torch.tensor(np.asarray(decisions), dtype=torch.float32)[:, None] - 1
    data = gw.Data(x, y=y, protected=protected, subject=subject)
    return gw.explain("fairness", nn.Identity(), data, **settings)


@given(st.integers(0, 10_000), st.integers(2, 5))
def test_rates_and_gaps_match_fairlearn(seed, groups):
    metrics = pytest.importorskip("fairlearn.metrics")
    generator = np.random.default_rng(seed)
    group, y = generator.integers(groups, size=300), generator.integers(2, size=300)
    decided = generator.random(300) < 0.2 + 0.3 * y + 0.1 * group
    result, given_ = audit(decided, y, group, samples=100), {"sensitive_features": group}
    functions = [metrics.selection_rate, metrics.true_positive_rate, metrics.false_positive_rate]
    frame = metrics.MetricFrame(
        metrics={f.__name__: f for f in functions}, y_true=y, y_pred=decided * 1, **given_
    )
    np.testing.assert_allclose(result.rates, frame.by_group)
    gaps = [abs(result.gaps[name].value) for name in ("spd", "eod", "odds")]
    spans = frame.difference().to_numpy()
    np.testing.assert_allclose(gaps, [spans[0], spans[1], spans[1:].max()])


def test_two_groups_give_the_first_minus_the_second():
    result = audit([1] * 2 + [0] * 8 + [1] * 7 + [0] * 3, [0, 1] * 10, [0] * 10 + [1] * 10)
    assert result.gap.value == pytest.approx(-0.5)
    assert result.to_frame()[["rows", "positives", "selected"]].to_numpy().tolist() == [
        [10, 5, 2],
        [10, 5, 7],
    ]


@pytest.mark.parametrize("groups", [2, 6])
def test_intervals_cover_a_gap_of_zero(groups):
    generator, covered = np.random.default_rng(0), 0
    for seed in range(400):
        outcomes = generator.integers(4 * groups, size=100 * groups)
        observed = rates.rates_of(np.bincount(outcomes).reshape(groups, 2, 2))[:1]
        draws = rates.resample(outcomes, np.arange(len(outcomes)), groups, 400, seed)
        low, high = rates.gap_interval(observed, rates.rates_of(draws)[:, :1], 0.9)
        covered += low <= 0 <= high
    assert 0.85 <= covered / 400 <= 0.95


def test_repeated_rows_of_a_subject_do_not_narrow_the_interval():
    generator = np.random.default_rng(0)
    columns = generator.integers(2, size=(3, 200))
    once, naive = audit(*columns), audit(*columns.repeat(9, 1))
    grouped = audit(*columns.repeat(9, 1), subject=np.arange(200).repeat(9))
    widths = [result.gap.high - result.gap.low for result in (once, grouped, naive)]
    assert widths[1] == pytest.approx(widths[0], rel=0.1)
    assert widths[2] == pytest.approx(widths[0] / 3, rel=0.1)


def test_a_unanimous_small_group_is_no_certainty():
    result = audit([1] * 16, [0, 1] * 8, [0] * 8 + [1] * 8)
    assert result.gap.low < -0.1 < 0.1 < result.gap.high


def test_a_group_of_two_is_counted_but_undefined():
    result = audit([0, 1] * 11, [0, 1] * 11, ["a"] * 20 + ["b"] * 2)
    assert result.to_frame().loc["b", "rows"] == 2
    assert np.isnan(result.rates[1]).all()
    assert all(math.isnan(gap.value) and math.isnan(gap.high) for gap in result.gaps.values())
    assert "undefined" in result.summary()
    assert "undefined" in {text.get_text() for text in result.plot().axes[0].texts}


def test_a_group_without_positives_has_no_true_positive_rate():
    result = audit([0, 1] * 20, [0, 1] * 10 + [0] * 20, [0] * 20 + [1] * 20, metric="eod")
    assert math.isnan(result.gap.value)
    assert math.isnan(result.gaps["odds"].value)
    assert result.gaps["spd"].value == 0
    assert result.diagnostics["undefined_groups"] == ("1",)


def test_every_spelling_of_the_attribute_gives_the_same_result():
    generator = np.random.default_rng(0)
    decided, y, sex, old = generator.integers(2, size=(4, 400))
    words = np.where(sex, "male", "female")
    untidy = [w.upper() + " " if i % 3 else w for i, w in enumerate(words)]
    for coded, spellings in [
        (sex, [words, untidy, sex > 0, torch.tensor(sex), pd.Series(words, dtype="category")]),
        (
            2 * sex + old,
            [
                pd.DataFrame({"sex": words, "old": old > 0}),
                {"sex": untidy, "old": old},
                np.c_[sex, old],
                torch.tensor(np.c_[sex, old]),
                list(zip(words, old, strict=True)),
            ],
        ),
    ]:
        expected = audit(decided, y, coded)
        for spelling in spellings:
            found = audit(decided, y, spelling)
            assert_same((expected.intervals, expected.gaps), (found.intervals, found.gaps))
    assert found.groups == ("female & 0", "female & 1", "male & 0", "male & 1")


def test_empty_rows_are_left_out_and_counted():
    data = rows(200)
    frame = pd.DataFrame(data.x.numpy()).assign(y=np.where(data.y, "Yes", "no"), a=data.protected)
    frame = frame.reindex(range(-2, 203))
    untidy = gw.Data(frame.iloc[:, :6], y=frame.y, protected=frame.a)
    found, expected = (gw.explain("fairness", classifier(), d) for d in (untidy, data))
    assert found.gaps == expected.gaps
    assert found.diagnostics["incomplete_rows"] == 5


@pytest.mark.parametrize(
    "finish",
    [
        torch.sigmoid,
        nn.functional.logsigmoid,
        lambda z: z[:, 0],
        lambda z: {"logits": torch.cat([0 * z, z], 1), "other": z},
        lambda z: torch.cat([0 * z, z], 1).softmax(1),
        lambda z: torch.cat([-z / 2, z / 2], 1).log_softmax(1),
    ],
)
def test_the_kind_of_output_does_not_matter(finish):
    module, data = classifier(), rows(300)
    expected = gw.explain("fairness", module, data, threshold=0.7)
    found = gw.explain("fairness", lambda x: finish(module(x)), data, threshold=0.7)
    np.testing.assert_array_equal(found.counts, expected.counts)
    assert found.counts[..., 1].sum() == (module(data.x).sigmoid() > 0.7).sum()


def test_one_class_or_label_can_be_chosen():
    x, group = torch.randn(200, 3), np.arange(200) % 2
    names = np.array(["cat", "dog", "eel"])
    model = gw.wrap(nn.Identity(), classes=names)
    data = gw.Data(x, y=names[x.argmax(1)], protected=group)
    result = gw.explain("fairness", model, data, target="dog")
    assert (result.accuracy.value, result.counts[..., 1].sum()) == (1, (x.argmax(1) == 1).sum())
    several = gw.wrap(model, multilabel=True)
    result = gw.explain("fairness", several, data.replace(y=(x > 0).float()), target="eel")
    assert (result.accuracy.value, result.counts[..., 1].sum()) == (1, (x[:, 2] > 0).sum())
    with pytest.raises(gw.SettingsError, match=r"cat, dog, eel.*target="):
        gw.explain("fairness", model, data)


@pytest.mark.parametrize(
    ("named", "offset", "target"),
    [
        ({"classes": [1, 2]}, 1, None),
        ({"classes": ["sepsis"], "multilabel": True}, 0, None),
        ({"classes": ["sepsis"], "multilabel": True}, 0, "sepsis"),
    ],
)
def test_names_for_a_single_output_do_not_change_the_rates(named, offset, target):
    data, model = rows(200), gw.wrap(classifier(), **named)
    found = gw.explain("fairness", model, data.replace(y=data.y + offset), target=target)
    assert np.array_equal(found.counts, gw.explain("fairness", classifier(), data).counts)


class Shuffling(IterableDataset):
    def __init__(self, *columns):
        self.columns = columns

    def __iter__(self):
        for row in torch.randperm(len(self.columns[0])):
            yield tuple(column[row] for column in self.columns)


@pytest.mark.parametrize("kind", [TensorDataset, Shuffling])
def test_loaders_give_the_same_results(kind):
    data, module = rows(150), classifier()
    loader = DataLoader(kind(data.x, data.y, torch.tensor(data.protected)), batch_size=16)
    streamed = gw.Data(loader, fields=("x", "y", "protected"))
    found, expected = (gw.explain("fairness", module, d) for d in (streamed, data))
    assert found.gaps == expected.gaps
    found, expected = (gw.explain("bias_influence", module, d) for d in (streamed, data))
    assert_same(expected.units, found.units, 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"protected": None}, "needs protected"),
        ({"protected": np.zeros(200)}, "forms 1"),
        ({"protected": np.linspace(0, 1, 200)}, "Bin a continuous"),
        ({"y": np.arange(200) % 3}, "two classes"),
        ({"y": np.where(np.arange(200) % 2, "left", "right")}, "positive="),
        ({"x": torch.full((200, 6), torch.nan)}, "NaN for rows 0, 1"),
    ],
)
def test_bad_data_is_named(changes, message):
    with pytest.raises(gw.DataError, match=message):
        gw.explain("fairness", classifier(), rows(200).replace(**changes))


def test_a_regression_is_refused():
    with pytest.raises(gw.ModelError, match="classifier"):
        gw.explain("fairness", gw.wrap(classifier(), kind="values"), rows(50))


def test_group_names_stay_text(tmp_path):
    result = audit([0, 1] * 10, [0, 1] * 10, ["<b>$\\x$"] * 10 + ["z"] * 10)
    result.report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<b>" not in page
    assert "could not be shown" not in page


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 5)), min_size=1, max_size=40))
def test_the_sweep_equals_thresholding_one_by_one(pairs):
    scores, cells = np.array(pairs).T
    cuts = np.arange(-4, 4, 0.5)
    counts = threshold.sweep(scores, cells, cuts, 3)
    for cut, found in zip(cuts, counts, strict=True):
        np.testing.assert_array_equal(
            found.ravel(), np.bincount(2 * cells + (scores > cut), None, 12)
        )
