"""Options come from the registry alone."""

import contextlib
import runpy
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import glasswork as gw
from glasswork_workbench import settings as spelling
from glasswork_workbench.files import Files
from glasswork_workbench.job import Fetcher
from glasswork_workbench.models import Models

NUDGE = Path(__file__).parents[4] / "docs/examples/glasswork-nudge/glasswork_nudge.py"
SEEN = []


@attrs.frozen(kw_only=True, eq=False)
class Spy(gw.Explainer):
    """Keeps 100% of its settings."""

    name, rowwise = "spy", False

    count: int | None = gw.setting(1, "A share of 5%.", at_least=0)
    exact: bool = gw.setting(True, "A flag.")
    cut: Literal["test", "all"] | float = gw.setting("test", "A word or a number.")
    sizes: tuple[int, ...] = gw.setting((), "A list.")
    layer: str | Sequence[str] | None = gw.setting(None, "One or several.")
    groups: Mapping[str, Sequence[str | int]] | None = gw.setting(None, "A mapping.")
    target: Any = gw.setting(None, "Anything.")
    corpus: gw.Data | None = gw.setting(None, "Rows.")
    examples: Mapping[str, gw.Data] | None = gw.setting(None, "Rows by name.")
    judge: gw.Model | None = gw.setting(None, "A model.")
    network: nn.Module | None = gw.setting(None, "An untrained module.")
    inner: tuple[gw.Explainer, ...] = gw.setting((), "Methods.")
    time: float = gw.setting(0.0, "The name of a role.")
    kind: int = gw.setting(0, "The name of an option of the model.")

    def explain(self, model, data):
        SEEN.append(self)
        return gw.explain("saliency", model, data)


@pytest.fixture
def spy(shell):
    class Plugin:
        @gw.hookimpl
        def glasswork_explainers(self):
            return [Spy, runpy.run_path(str(NUDGE))["Nudge"]]

    def run(options):
        shell(f"explain spy nets:linear rows.csv --out spy.glass --no-report {options}")
        return SEEN.pop()

    name = gw.register(Plugin, "third")
    yield run
    gw.unregister(name)


def test_a_third_party_s_plugin_works_unchanged(shell, spy):
    assert "How much the output moves" in shell("list third")
    assert "--size NUMBER What is added to a column. (default: 0.1)" in " ".join(
        shell("explain nudge --help").split()
    )
    shell("explain nudge nets:linear rows.csv --size 2 --target 1 --no-report")
    assert gw.load("nudge.glass").values.tolist() == [[2, -4, 6]] * 2
    assert "above 0" in shell.fails("explain nudge nets:linear rows.csv --size 0 --out n.glass")


def test_every_installed_method_has_help(shell, spy):
    for method in gw.methods():
        text = shell(f"{method.verb} {method.name} --help")
        assert all(f.alias.replace("_", "-") in text for f in attrs.fields(method.cls) if f.init)
    assert "granger" in shell("explain --help")


@pytest.mark.parametrize(
    ("options", "name", "value"),
    [
        ("--count none", "count", None),
        ("--no-exact", "exact", False),
        ("--cut ALL", "cut", "all"),
        ("--cut=0.5", "cut", 0.5),
        ("--sizes 8,4 --sizes 2", "sizes", (8, 4, 2)),
        ("--sizes []", "sizes", ()),
        ("--layer 1.10", "layer", "1.10"),
        ("--layer a,b", "layer", ("a", "b")),
        ("--groups '{no: [a, 2], \"b, c\": [d]}'", "groups", {"no": ("a", 2), "b, c": ("d",)}),
        ("--groups a=b,c,d=e --groups f=g", "groups", {"a": ("b", "c"), "d": ("e",), "f": ("g",)}),
        ("--target -1", "target", -1),
        ("--target 3,8", "target", (3, 8)),
        ("--target '[0, ill]'", "target", [0, "ill"]),
        ("--target 'tabby, tabby cat'", "target", "tabby, tabby cat"),
        ("--target '<=50K'", "target", "<=50K"),
        ("--target fluid=yes,size=9", "target", {"fluid": "yes", "size": 9}),
        ("--setting_time 2", "time", 2.0),
        ("--kind 3 --model-kind values", "kind", 3),
    ],
)
def test_spellings(spy, options, name, value):
    found = getattr(spy(options), name)
    assert (found, type(found)) == (value, type(value))


def test_settings_that_take_files_models_and_methods(spy):
    Path("other.csv").write_text("C;B;A;note\n9;8;7,5;ill\n")
    Path("scores.csv").write_text("stage\nII\nIV\n")
    inner = shlex.quote("[saliency, {method: ablation, baseline: other.csv}]")
    found = spy(
        "--corpus other.csv --examples sick=other.csv --y note --target scores.csv "
        f"--judge nets:linear --network nets:Risk --inner {inner}"
    )
    for rows in (found.corpus.x, found.examples["sick"].x, found.inner[1].baseline):
        assert rows.to_dict("list") == {"a": [7.5], "b": [8], "c": [9]}
    assert found.corpus.y.tolist() == ["ill"]
    assert found.target.stage.tolist() == ["II", "IV"]
    assert found.judge.predict(torch.ones(1, 3)).item() == 2
    assert type(found.network).__name__ == "Risk"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fti gvar rows.csv", "Try fit"),
        ("fit", "The method comes first"),
        ("fit gvr rows.csv", "Did you mean 'gvar'"),
        ("fit granger rows.csv", "is run with explain"),
        ("fit gvar", "DATA"),
        ("fit gvar rows.csv --lag 2", "Did you mean '--lags'"),
        ("fit gvar rows.csv --lags two", "lags must be"),
        ("fit gvar rows.csv --groups '{a: ['", "--groups"),
        ("fit gvar row.csv", "Did you mean 'rows.csv'"),
        ("fit gvar nets.py", "format"),
        ("fit gvar rows.csv", "too short"),
        ("fit gvar rows.csv --test rows.csv", "needs --explain"),
        ("explain neuron nets:linear rows.csv", "--layer"),
        ("explain saliency nets:linear rows.csv --rows 9", "Unknown row"),
        ("explain saliency nets:linear rows.csv --device moon", "moon"),
        ("edit bias_pruning nets:linear rows.csv", "--y"),
        ("edit bias_pruning nets:linear rows.csv --y a --protected b --x a,b,c", "--positive"),
        ("list nothing", "Unknown verb or plugin"),
        ("serve --port 70000", "65535"),
    ],
)
def test_a_mistake_is_one_line(shell, line, message):
    assert message in shell.fails(line)
    assert sorted(path.name for path in Path().iterdir()) == ["nets.py", "rows.csv"]


@settings(max_examples=200)
@given(st.sampled_from(sorted(spelling.hints_of(Spy))), st.text("[]{}:,=. 1a-&*!'\\/~", max_size=9))
def test_any_text_is_a_setting_or_a_mistake(name, text):
    value = None
    with contextlib.suppress(gw.GlassworkError):
        given = {name: spelling.parsed(text, spelling.hints_of(Spy)[name], name)}
        value = spelling.build(Spy, given, Fetcher(Models(Files(), trusted=False)))
    assert value is None or isinstance(value, Spy)
