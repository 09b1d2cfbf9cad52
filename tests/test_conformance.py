"""Every installed method passes the conformance kit.

A plugin whose methods need more than the kit's own example has `tests/plugins/<name>/cases.py`.
Its `CASES` maps a method's `name` or `verb:name` to a function that gives its check's keywords.
"""

import importlib
from pathlib import Path

import pytest

import glasswork as gw
from glasswork import testing

CHECKS = {
    "explain": testing.check_explainer,
    "edit": testing.check_editor,
    "fit": testing.check_family,
}


def case_of(method):
    if not (Path(__file__).parent / "plugins" / method.plugin / "cases.py").exists():
        return {}
    cases = importlib.import_module(f"tests.plugins.{method.plugin}.cases").CASES
    return cases.get(f"{method.verb}:{method.name}", cases.get(method.name, dict))()


def test_every_plugin_loads():
    assert gw.methods().broken == {}


@pytest.mark.parametrize("method", gw.methods(), ids=lambda m: f"{m.plugin}-{m.verb}-{m.name}")
def test_method_conforms(method):
    CHECKS[method.verb](method.cls, **case_of(method))
