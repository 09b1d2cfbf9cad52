"""Files from the first release keep opening."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sympy

import glasswork as gw

SAVED = Path(__file__).parent / "saved"


def test_a_metamodel_loads():
    result = gw.load(SAVED / "metamodel.glass")
    dose, level = sympy.Symbol("dose"), sympy.Symbol("ward=c")
    assert result.expression == 2 * sympy.exp(-0.5 * dose) + 3 * level
    row = pd.DataFrame({"dose": [0.0], "ward": ["c"]})
    assert result.model.predict(row).tolist() == [5]
    assert result.importance(row).loc[0, "dose"] == -1
    assert result.interactions(row).loc[(0, "dose"), "dose"] == 0.5
    assert result.fits
    assert "could not be shown" not in result._repr_html_()


def test_dynamics_load():
    model = gw.load(SAVED / "dynamics.glass")
    assert str(model) == "d2x/dt2 = -dx/dt - 4*x"
    assert model.predict(np.array([[1.0, 2.0]])).tolist() == [[-6]]
    assert model.solve([1, -0.5], [0, 1])[1].item() == pytest.approx(
        np.exp(-0.5) * np.cos(3.75**0.5)
    )
    assert model.fits
    assert "could not be shown" not in model.report._repr_html_()
