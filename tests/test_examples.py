"""The demo, the examples that cross plugins, and the tutorial's plugin."""

import importlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import glasswork as gw
from glasswork.testing import check_explainer
from glasswork_workbench import page
from tests import pretrained
from tests.plugins.workbench.page.visiting import chromium

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


def demo(folder, **environment):
    command = [sys.executable, EXAMPLES / "demo.py", folder / "demo.html"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    said = subprocess.check_output(command, env=environment, text=True)
    html = (folder / "demo.html").read_text("utf-8")
    assert "could not be shown" not in html
    return said, html


@pytest.mark.pretrained
def test_demo(tmp_path):
    for name in (pretrained.RESNET, pretrained.SENTIMENT):
        pretrained.hugging_face(name)
    said, html = demo(tmp_path)
    assert "Cannot download" not in said
    assert html.count("data:image/png") == 7


def test_demo_without_a_network(tmp_path):
    said, html = demo(tmp_path, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "Cannot download" in said
    assert "mean radius" in html


def example(name, folder, monkeypatch):
    """Run a script that writes a report, and give its variables."""
    monkeypatch.setattr(sys, "argv", [name, str(folder / "report.html")])
    variables = runpy.run_path(str(EXAMPLES / name))
    assert "could not be shown" not in (folder / "report.html").read_text("utf-8")
    return variables


def test_the_audit_closes_the_gap_and_the_proxy_loses_its_weight(tmp_path, monkeypatch):
    found = example("audit.py", tmp_path, monkeypatch)
    before, after = (found["results"][f"Gap {when}"].gap.value for when in ("before", "after"))
    assert abs(after) < 0.08 < 0.25 < abs(before)
    proxy = found["advantage"].loc["visits"]
    assert abs(proxy["after"]) < 0.25 * proxy["before"]


def test_the_cohorts_formula_rests_on_the_columns_that_set_the_hazard(tmp_path, monkeypatch):
    found = example("cohort.py", tmp_path, monkeypatch)
    assert found["formula"].fits
    assert {"age", "crp", "egfr"} <= {str(s) for s in found["formula"].expression.free_symbols}
    assert found["sizes"].idxmin().tolist() == ["height", "height"]


@pytest.mark.pretrained
def test_a_misread_digit_is_corrected_in_the_page(tmp_path, monkeypatch):
    pretrained.resnet18()
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(str(EXAMPLES / "correct.py"))
    test, row = found["test"], found["row"]
    assert (found["after"] == test.y).mean() > (found["before"] == test.y).mean()
    with page.start(found["probed"]) as server, chromium() as browser:
        tab = browser.new_page()
        tab.goto(server.url)
        tab.locator("input[type=file]").set_input_files("misread.png")
        tab.get_by_role("button", name="Read case").click()
        headline = tab.locator(".headline")
        headline.get_by_text(f"Class {found['before'][row]}", exact=True).wait_for()
        for name, present in test.concepts.iloc[row].items():
            tab.locator(".concept", has_text=name).get_by_role("radio").nth(int(present)).press(" ")
        headline.get_by_text(f"Class {test.y[row]}", exact=True).wait_for()


def test_the_tutorials_plugin_is_short_and_conforms(monkeypatch):
    source = EXAMPLES / "glasswork-nudge" / "glasswork_nudge.py"
    assert len(source.read_text("utf-8").splitlines()) < 40
    monkeypatch.syspath_prepend(source.parent)
    name = gw.register(importlib.import_module(source.stem))
    try:
        check_explainer("nudge")
    finally:
        gw.unregister(name)
