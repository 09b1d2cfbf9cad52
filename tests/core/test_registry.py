import subprocess
import sys
import types
from importlib import metadata

import pytest

import glasswork as gw
from glasswork._registry import Registry
from glasswork.testing import example
from tests.core import toy


def plugin(**members):
    module = types.ModuleType("sample")
    vars(module).update(members)
    return module


def announcing(*classes):
    return gw.hookimpl(lambda: classes)


def test_methods_are_listed(toy_plugin):
    found = {(m.verb, m.name, m.summary) for m in gw.methods() if m.plugin == "toy"}
    assert ("edit", "negate", "Negate the last layer.") in found
    assert len(found) == 3


def test_a_misspelt_name_lists_near_matches(toy_plugin):
    with pytest.raises(gw.SettingsError, match="Did you mean 'scaled'"):
        gw.explain("scalde", *example())


def test_a_name_clash_must_be_resolved(toy_plugin):
    name = gw.register(plugin(glasswork_explainers=announcing(toy.Scaled)))
    try:
        with pytest.raises(gw.PluginError, match="'toy:scaled', 'sample:scaled'"):
            gw.explain("scaled", *example())
        assert gw.explain("sample:scaled", *example()).values.shape == (48, 6)
    finally:
        gw.unregister(name)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"glasswork_explainer": announcing()}, "Did you mean 'glasswork_explainers'"),
        ({"glasswork_explainers": lambda: []}, "hookimpl"),
        ({"glasswork_explainers": announcing(toy.Negate)}, "not a gw.Explainer"),
        ({"glasswork_adapt": gw.hookimpl(lambda model: None)}, "model"),
        ({"GLASSWORK_API": 99}, "plugin API 99"),
    ],
)
def test_a_faulty_plugin_is_refused_whole(members, message):
    with pytest.raises(gw.PluginError, match=message):
        gw.register(plugin(glasswork_editors=announcing(toy.Negate), **members))
    assert "sample" not in {method.plugin for method in gw.methods()}


def test_a_broken_plugin_stops_no_other_and_is_named(monkeypatch):
    points = {"lost": "no_such_package", "toy": "tests.core.toy"}
    entries = [metadata.EntryPoint(name, value, "glasswork") for name, value in points.items()]
    monkeypatch.setattr(metadata, "entry_points", lambda group: entries)
    registry = Registry()
    registry.discover()
    assert registry.find("scaled", gw.Explainer) is toy.Scaled
    with pytest.raises(gw.PluginError, match=r"'lost' failed to load.*no_such_package"):
        registry.find("lost_method", gw.Explainer)


def test_listing_methods_imports_nothing_heavy():
    heavy = "captum jinja2 matplotlib networkx pandas scipy sklearn timm torchvision transformers"
    code = "import sys, glasswork; glasswork.methods()\n"
    code += f"print({set(heavy.split())} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
