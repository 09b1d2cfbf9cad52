import os
from pathlib import Path

import matplotlib as mpl
import pytest
import torch
from hypothesis import HealthCheck, settings

mpl.use("agg")
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def _seeded_and_tidy():
    from matplotlib import pyplot

    torch.manual_seed(0)
    yield
    pyplot.close("all")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets that GLASSWORK_DATA names."""
    if "GLASSWORK_DATA" not in os.environ:
        pytest.skip("GLASSWORK_DATA is not set")
    return Path(os.environ["GLASSWORK_DATA"])
