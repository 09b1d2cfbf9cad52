"""Files from the first release keep opening, and give the same values."""

from pathlib import Path

import numpy as np
import pytest

import glasswork as gw

SAVED = Path(__file__).parent / "saved"
WINDOW = np.array([[[1.0, -1.0]]])


def test_model():
    model = gw.load(SAVED / "model.glass")
    np.testing.assert_allclose(model.predict(WINDOW), [[0.25, 0.3646]], atol=1e-3)
    assert (model.lags, model.groups, model.report.sparsity) == (1, {"g": ("x0",)}, 2.5)


def test_model_with_a_users_network():
    model = gw.load(SAVED / "own_network.glass")
    np.testing.assert_allclose(model.forecast(WINDOW[0]), [[0.301, 0.4517]], atol=1e-3)


def test_graph():
    result = gw.load(SAVED / "graph.glass")
    assert result.signs.tolist() == [[0, 1], [0, 0]]
    assert result.graph["x0"]["x1"]["strength"] == pytest.approx(0.4408, abs=1e-4)


def test_coefficients():
    table = gw.load(SAVED / "coefficients.glass").to_frame()
    assert table.loc[1, (1, "x0", "x1")] == pytest.approx(0.4377, abs=1e-4)
