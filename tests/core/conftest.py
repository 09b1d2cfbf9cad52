import pytest

import glasswork as gw
from tests.core import toy


@pytest.fixture
def toy_plugin():
    gw.register(toy, "toy")
    yield toy
    gw.unregister("toy")
