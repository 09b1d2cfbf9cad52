"""Files of the first release, made from the planted case, load and give the same values."""

from pathlib import Path

import pytest
import torch

import glasswork as gw
from tests.plugins.concepts.cases import planted

SAVED = Path(__file__).parent / "saved"


def test_sensitivities_load():
    line = gw.load(SAVED / "sensitivities.glass").to_frame().loc["up", "ill"]
    assert (line.sensitivity, line.adjusted) == pytest.approx((2.0817, 0.001), abs=1e-4)


def test_regions_and_their_density_load():
    regions = gw.load(SAVED / "regions.glass")
    assert regions.scores[0].tolist() == pytest.approx([0.2381, 0.7368], abs=1e-4)
    for density in (regions.density(planted()), gw.load(SAVED / "density.glass")):
        found = density.predict(torch.ones(1, 4))[0].tolist()
        assert found == pytest.approx([0.0405, 0.1671, 0.2399], abs=1e-4)


def test_a_map_loads():
    shown = gw.load(SAVED / "map.glass")
    assert shown.to_frame().odds_ratio["x0"] == pytest.approx(47.6138, abs=1e-3)
    assert shown.coordinates[0].tolist() == pytest.approx([0.3186, 0.7341], abs=1e-4)
