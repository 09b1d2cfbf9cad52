"""Files written by the first release still give the values they gave then."""

from pathlib import Path

import pytest
import torch

import glasswork as gw
from tests.plugins.bottleneck.cases import cohort

SAVED = Path(__file__).parent / "saved"


def test_a_semi_supervised_model_of_a_table():
    model = gw.load(SAVED / "table.glass")
    found = model.intervene(cohort(2, 1).x, {"wall": "thick"})
    assert found.tolist() == pytest.approx([2.10983, 1.91754], abs=1e-4)
    assert model.report.to_frame().auroc["(target)"] == pytest.approx(0.85486, abs=1e-4)


def test_an_explanation():
    found = gw.load(SAVED / "effects.glass")
    assert found.effects[0].tolist() == pytest.approx([0.12439, 0.02703, -0.03701], abs=1e-4)
    assert found.plot().axes


@pytest.mark.parametrize(
    ("fusion", "logit"), [("mean", -1.34424), ("attention", -0.93363), ("lstm", -0.33435)]
)
def test_views_beside_a_backbone(fusion, logit):
    x = {"scans": {"views": torch.arange(6.0).view(1, 2, 3)}, "photo": torch.ones(1, 1, 4, 4)}
    assert gw.load(SAVED / f"{fusion}.glass").predict(x).item() == pytest.approx(logit, abs=1e-4)


def test_the_scaling_of_images():
    assert gw.load(SAVED / "pixels.glass").predict(torch.full((1, 1, 1, 1), 7.0)).item() == 2
