import numpy as np
import pytest

import glasswork as gw
from glasswork_gvar import linear_var


@pytest.fixture(scope="session")
def planted():
    """Dose raises level at lag 1, level lowers pain at lag 3, and weather is on its own."""
    weights = np.zeros((3, 4, 4))
    weights[0] = 0.4 * np.eye(4)
    weights[0, 0, 1], weights[2, 1, 2] = 0.6, -0.5
    series = linear_var(steps=400, coefficients=weights, seed=1).series
    return series.set_axis(["dose", "level", "pain", "weather"], axis=1)


@pytest.fixture(scope="session")
def model(planted):
    return gw.fit("gvar", planted, device="cpu")


@pytest.fixture(scope="session")
def result(model, planted):
    return gw.explain("granger", model, planted)
