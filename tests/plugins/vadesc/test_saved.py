"""Files written by the first release open, and give the values that they gave then."""

from pathlib import Path

import pytest

import glasswork as gw
from tests.plugins.vadesc.cohorts import clinic, scans

SAVED = Path(__file__).parent / "saved"


def test_a_table_model():
    model, x = gw.load(SAVED / "table.glass"), clinic(2, seed=5)[0].x
    assert model.predict(x).tolist() == pytest.approx([-0.2523, 0.9565], abs=1e-3)
    assert model.output("time").predict(x).tolist() == pytest.approx([262.8657, 86.0945], rel=1e-3)
    assert model.sample(1)["age"].item() == pytest.approx(66.306, abs=1e-2)
    assert model.report.sizes == (53, 67)


def test_an_image_model_at_a_horizon():
    model, x = gw.load(SAVED / "images.glass"), scans(2, seed=5, side=4)[0].x[:, 0]
    assert model.predict(x).tolist() == pytest.approx([0.1001, 0.0552], abs=1e-3)


def test_subgroups():
    result = gw.load(SAVED / "subgroups.glass")
    assert result.summary["patients"].tolist() == [18, 12]
    assert result.diagnostics["log_rank"] == pytest.approx(20.3701, abs=1e-3)
    assert len(result.plot().axes) == 3
