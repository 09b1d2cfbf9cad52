import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from glasswork.kit import Label, ranking, score


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0.0, 1.0, math.nan])), min_size=1))
def test_ranking_agrees_with_scikit_learn_on_ties_and_gaps(rows):
    scores, truth = torch.tensor(rows).T
    auroc, aupr = ranking(scores, truth)
    scores, truth = scores[~truth.isnan()], truth[~truth.isnan()]
    if len(truth.unique()) < 2:
        assert auroc.isnan()
        assert aupr.isnan()
    else:
        assert auroc == pytest.approx(metrics.roc_auc_score(truth, scores))
        assert aupr == pytest.approx(metrics.average_precision_score(truth, scores))


def test_scores_of_each_kind():
    y, p = torch.arange(60) % 3, torch.randn(60, 3).double().softmax(1)
    found = score(Label.of(y), p, y)
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(y, p, multi_class="ovr"))
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(y, p))
    found = score(Label.of(y == 2), p[:, 2], y == 2)
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(y == 2, p[:, 2]))
    found = score(Label.of(p[:, 0]), p[:, 1], p[:, 0])
    assert found["r2"] == pytest.approx(metrics.r2_score(p[:, 0], p[:, 1]))
    assert found["rows"] == 60


def test_weighted_ranking_agrees_with_scikit_learn():
    scores, truth, weights = torch.randn(40).round(), torch.arange(40) % 2, torch.rand(40) / 9
    auroc, aupr = ranking(scores, truth, weights)
    assert auroc == pytest.approx(metrics.roc_auc_score(truth, scores, sample_weight=weights))
    wanted = metrics.average_precision_score(truth, scores, sample_weight=weights)
    assert aupr == pytest.approx(wanted)
