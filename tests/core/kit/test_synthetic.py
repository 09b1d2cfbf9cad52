import numpy as np
import pytest
from sklearn.datasets import make_low_rank_matrix, make_spd_matrix

from glasswork import kit


def test_spd_has_the_spectrum_of_scikit_learns():
    ours = np.linalg.eigvalsh(kit.random_spd(80, np.random.default_rng(0)))
    theirs = np.linalg.eigvalsh(make_spd_matrix(80, random_state=0))
    np.testing.assert_allclose(ours, theirs, atol=0.2)


def test_correlated_rows_have_the_correlation_of_the_spd():
    spd = kit.random_spd(6, np.random.default_rng(1))
    rows = kit.correlated_normal(50_000, 6, np.random.default_rng(1))
    deviation = np.sqrt(spd.diagonal())
    np.testing.assert_allclose(np.cov(rows.T), spd / np.outer(deviation, deviation), atol=0.03)


def test_the_mlp_has_the_gain_of_scikit_learns_matrices():
    x = np.random.default_rng(0).normal(size=(500, 200))
    a, b, c = (make_low_rank_matrix(200, 200, effective_rank=100, random_state=i) for i in range(3))
    theirs = np.maximum(np.maximum(x @ a, 0) @ b, 0) @ c
    ours = kit.random_mlp(200, 200, 200, np.random.default_rng(1), rank=100)(x)
    assert ours.std() == pytest.approx(theirs.std(), rel=0.15)


def test_ties_at_the_median_go_to_the_smaller_half():
    scores = np.array([[1.0, 1, 0], [2, 1, 1], [3, 1, 1], [4, 2, 1]])
    assert kit.upper_half(scores).sum(0).tolist() == [2, 1, 3]
