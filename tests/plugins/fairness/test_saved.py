"""Files of the first release, made from the synthetic cases, load and give the same values."""

from pathlib import Path

import pytest
import torch

import glasswork as gw
from tests.plugins.fairness.test_architectures import Residual

SAVED = Path(__file__).parent / "saved"


def test_rates_load():
    rates = gw.load(SAVED / "rates.glass")
    assert (rates.gap.value, rates.gap.low) == pytest.approx((-0.39237, -0.47570), abs=1e-4)
    assert rates.to_frame().rows.tolist() == [191, 209]


def test_influences_load():
    influences = gw.load(SAVED / "influences.glass")
    assert influences.input_removal["input"][5] == pytest.approx(0.32352, abs=1e-4)
    assert len(influences.to_frame()) == 54


def test_a_pruned_model_loads_with_its_mask_decision_and_report():
    model = gw.load(SAVED / "pruned.glass", base=Residual())
    x = 2 * torch.linspace(-3, 3, 4 * 36).cos().view(4, 1, 6, 6)
    expected = [-5.45, 0.0133, 1.2849, -5.504]
    assert model.predict(x)[:, 1].tolist() == pytest.approx(expected, abs=1e-3)
    assert model.output("decision").predict(x).tolist() == [0, 1, 1, 0]
    assert (model.report.verdict, model.report.masked) == ("inconclusive", ("stem",))
    assert len(model.report.pruned["stem"]) == 11
