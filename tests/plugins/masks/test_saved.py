"""Saved files open, and give the values that they gave when they were written."""

from pathlib import Path

import pytest

import glasswork as gw
from tests.plugins.masks.cases import cohort

SAVED = Path(__file__).parent / "saved"


def test_invase():
    model, x = gw.load(SAVED / "invase.glass"), cohort(2, 5).x
    assert model.predict(x).tolist() == pytest.approx([-3.2223, 1.5577], abs=1e-3)
    assert gw.explain("invase", model, x).selected[0].tolist() == [True, False, False, True]
    assert model.report.diagnostics["auroc"] == pytest.approx(0.9574, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "terms"),
    [("senn", [3.0206, -0.0055, 0.0718, -0.0523]), ("concepts", [0.533, -0.1236])],
)
def test_self_explaining_networks(name, terms):
    model = gw.load(SAVED / f"{name}.glass")
    result = gw.explain("senn", model, cohort(2, 5).x)
    assert result.values[0].tolist() == pytest.approx(terms, abs=1e-3)
    assert len(model.report.plot().axes) == 2


def test_a_mask():
    mask = gw.load(SAVED / "mask.glass")
    assert mask.entropy().tolist() == pytest.approx([7.9325, 5.2732], abs=1e-3)
    assert mask.areas.shape == (2, 10)
    assert mask.plot().axes
