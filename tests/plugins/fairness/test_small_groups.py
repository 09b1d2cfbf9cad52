"""A repair on few rows of a group must not fit their noise."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import glasswork as gw
from glasswork_fairness import membership
from glasswork_fairness.evidence import Evidence, Rows
from glasswork_fairness.objective import sigmoid
from glasswork_fairness.smooth import Smooth
from tests.plugins.fairness.cases import classifier, fitted, rows


def evidence(group, y, probabilities, decisions):
    known = np.ones((3, group.max() + 1), bool)
    return Evidence(Rows(2 * group + y, known, "eod", len(y)), probabilities, decisions)


def test_probabilities_give_a_rate_more_exactly_than_thirty_labels():
    generator, found = np.random.default_rng(0), []
    for _ in range(100):
        group = (np.arange(3000) < 100).astype(int)
        chance = sigmoid(2 * generator.normal(size=3000) - 1.5)
        y, decisions = generator.random(3000) < chance, (chance > 0.3).astype(float)
        plain = decisions[y & (group == 0)].mean() - decisions[y & (group == 1)].mean()
        ours = -np.diff(evidence(group, y, chance, decisions).rates(decisions)).item()
        found.append([plain, ours])
    plain, ours = np.sqrt(np.mean(np.square(found), 0))
    assert ours < 0.75 * plain


def test_labels_prevail_where_the_model_knows_nothing_of_a_group():
    generator, group = np.random.default_rng(0), (np.arange(3000) < 300).astype(int)
    chance = sigmoid(3 * generator.normal(size=3000))
    y, decisions = generator.random(3000) < np.where(group, 0.5, chance), 1.0 * (chance > 0.5)
    found = evidence(group, y, chance, decisions)
    labelled = [decisions[y & (group == g)].mean() for g in (0, 1)]
    assert found.rates(decisions)[0] == pytest.approx(labelled, abs=0.02)
    assert found.shows_a_gap(found.rates(decisions))


def test_a_move_that_is_picked_from_noise_is_discounted_and_a_real_one_is_not():
    generator, group = np.random.default_rng(0), (np.arange(2000) % 20 == 0).astype(int)
    smooth, claimed, left = Smooth(group, 2, np.ones((1, 2000)), taught=1500), [], []
    for _ in range(100):
        options = 0.2 * generator.normal(size=(30, 2000))
        change = options[(options[:, :1500] @ group[:1500]).argmax()]
        claimed.append(change[group == 1].mean())
        left.append(claimed[-1] - smooth.optimism(change)[0, 1])
    assert abs(np.mean(left)) < np.mean(claimed) / 4
    assert smooth.optimism(0.2 * group) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("method", ["bias_pruning", "bias_finetuning"])
def test_a_gap_that_is_only_chance_is_rarely_touched(method):
    changed = 0
    for seed in range(10):
        data = rows(1500, seed).replace(protected=np.arange(1500) < 80)
        changed += gw.edit(method, classifier(), data, metric="eod", steps=8).report.changed
    assert changed <= 2


def test_a_small_group_that_no_input_names_is_repaired_on_new_rows():
    def hidden(count, seed):
        generator = np.random.default_rng(seed)
        x, group = generator.normal(size=(count, 60)), generator.random(count) < 0.06
        x[:, 1] += 2 * group
        y = 2 * x[:, 0] + x[:, 1] + generator.logistic(size=count) > 0
        return gw.Data(torch.tensor(x).float(), y=torch.tensor(y).float(), protected=group)

    def build():
        return nn.Sequential(nn.Linear(60, 32), nn.ReLU(), nn.Linear(32, 1))

    training, test = hidden(4000, 0), hidden(30_000, 1)
    module = fitted(build, training.x, training.y, steps=15)
    before = gw.explain("fairness", module, test)
    after = [
        gw.explain("fairness", gw.edit("bias_finetuning", module, hidden(3000, seed)), test)
        for seed in range(2, 10)
    ]
    assert abs(np.mean([rates.gap.value for rates in after])) < 0.08 < 0.2 < -before.gap.value
    assert min(rates.accuracy.value for rates in after) > before.accuracy.value - 0.06


@given(st.integers(0, 1000), st.integers(5, 15), st.integers(1, 20))
def test_a_probes_guess_for_a_row_is_that_of_a_fit_without_it(seed, count, width):
    generator = np.random.default_rng(seed)
    x, targets = generator.normal(size=(count, width)), generator.normal(size=(count, 2))
    x, targets = (x - x.mean(0)) / x.std(0), targets - targets.mean(0)

    def guess(row, ridge):
        rest, wanted = np.delete(x, row, 0), np.delete(targets, row, 0)
        penalised = rest.T @ rest + ridge * count * np.eye(width)
        return x[row] @ np.linalg.solve(penalised, rest.T @ wanted)

    fits = [np.array([guess(row, ridge) for row in range(count)]) for ridge in membership._RIDGES]
    best = min(fits, key=lambda fit: ((fit - targets) ** 2).sum())
    np.testing.assert_allclose(membership._left_out(x, targets), best, atol=1e-6)
