"""Every installed method passes the conformance kit.

A plugin whose methods need more than the kit's own example has `tests/plugins/<name>/cases.py`.
Its `CASES` maps a method's `name` or `verb:name` to a function that gives its check's keywords.
"""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import glasswork as gw
from glasswork import testing

ROOT = Path(__file__).parents[1]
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


def inputs_of(method):
    """Give a case's model, data, input for the model that it makes, and settings."""
    case = dict(zip(("model", "data"), testing.example(), strict=True)) | case_of(method)
    model, data = case.pop("model"), case.pop("data")
    return model, data, case.pop("x", data), case


def test_every_plugin_loads():
    assert gw.methods().broken == {}


@pytest.mark.parametrize("method", gw.methods(), ids=lambda m: f"{m.plugin}-{m.verb}-{m.name}")
def test_method_conforms(method):
    CHECKS[method.verb](method.cls, **case_of(method))


@pytest.mark.parametrize(
    "method", [m for m in gw.methods() if getattr(m.cls, "rowwise", False)], ids=lambda m: m.name
)
def test_a_row_wise_method_writes_shards_that_can_be_summarised(method, tmp_path):
    model, data, _, settings = inputs_of(method)
    for _ in range(2):  # The second run finds the work done, if its hashes repeat.
        shards = gw.explain_into(tmp_path, method.cls, model, data, **settings)
    assert len(list(shards)) == 1
    assert shards.summary().table["count"].max() > 0


def test_every_method_keeps_to_a_second_device():
    subprocess.run([sys.executable, "-m", "tests.second_device"], cwd=ROOT, check=True)


REOPEN = """
import pickle, sys, glasswork as gw
from pathlib import Path
files = sorted(Path(sys.argv[1]).glob("*.glass"))
opened = {}
for file in files:  # First with nothing imported but the core.
    try:
        opened[file] = gw.load(file)
    except gw.FileError as error:
        assert "base=" in str(error), error
from tests.test_conformance import shown
for file in files:
    base, x = pickle.loads(file.with_suffix(".given").read_bytes())
    value = opened[file] if file in opened else gw.load(file, base=base)
    file.with_suffix(".shown").write_bytes(pickle.dumps(shown(value, x)))
"""


def shown(value, x):
    """Give all that a user reads from a result or a model."""
    if isinstance(value, gw.Explanation):
        return [value.to_frame(), dict(value.diagnostics), value.provenance]
    outputs = {name: value.output(name).predict(x) for name in value.outputs}
    return [outputs, value.report and shown(value.report, x)]


def test_every_result_and_model_opens_whole_in_a_new_process(tmp_path):
    expected = {}
    for method in gw.methods():
        model, data, x, settings = inputs_of(method)
        given = [data] if method.verb == "fit" else [model, data]
        value = getattr(gw, method.verb)(method.cls, *given, **settings)
        gw.save(value, file := tmp_path / f"{method.verb}-{method.name}.glass")
        file.with_suffix(".given").write_bytes(pickle.dumps((model, x)))
        expected[file] = shown(value, x)
    subprocess.run([sys.executable, "-c", REOPEN, tmp_path], cwd=ROOT, check=True)
    for file, value in expected.items():
        found = pickle.loads(file.with_suffix(".shown").read_bytes())
        testing.assert_same(value, found, 1e-5, file.stem)
