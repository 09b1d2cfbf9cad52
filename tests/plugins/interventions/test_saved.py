"""Files from earlier releases, which must open in every later one. Never write them again."""

from pathlib import Path

import pytest
import torch

import glasswork as gw

SAVED = Path(__file__).parent / "saved"
X = torch.linspace(-1, 1, 16).view(2, 8)
MODELS = {
    "probed": ([0.3085, -0.8127, -0.5323, 0.357], [0.2361, 0.403, 0.3675, 0.4506]),
    "tuned": ([0.6019, -0.9954, -0.3682, 0.2469], [0.2356, 0.3939, 0.392, 0.4558]),
    "appended": ([0.4249, -0.816, -0.5816, 0.3042], [0.2356, 0.3939, 0.392, 0.4558]),
    "pinned": ([-0.3679, -0.0502, -1.5296, 1.3678], [0.2356, 0.3939, 0.392, 0.4558]),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_intervenes_as_it_did(name):
    model, (logits, concepts) = gw.load(SAVED / f"{name}.glass"), MODELS[name]
    output = model.intervene(X, {"c0": 1, "c2": 0})
    assert output.flatten().tolist() == pytest.approx(logits, abs=2e-3)
    assert model.output("concepts").predict(X)[0].tolist() == pytest.approx(concepts, abs=1e-3)
    assert list(model.report.to_frame().index) == ["c0", "c1", "c2", "c3"]


def test_saved_results():
    curve, suggestions, intervention = (
        gw.load(SAVED / f"{name}.glass") for name in ("curve", "suggestions", "intervention")
    )
    assert curve.to_frame().intervenability[1:].mean() == pytest.approx(0.157, abs=1e-4)
    assert suggestions.best == ["c1", "c1"]
    assert intervention.after.flatten().tolist() == pytest.approx(
        [0.8316, 0.1684, 0.3509, 0.6491], abs=1e-4
    )
