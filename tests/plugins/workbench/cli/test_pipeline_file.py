"""Pipeline files, whole and damaged."""

import contextlib
import json
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import glasswork as gw
from glasswork_workbench import pipeline_file
from glasswork_workbench.files import Files

MANUAL = Path(__file__).parents[4] / "docs/command-line.md"
AUDIT = re.search(r"```toml\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[1]


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Check a pipeline among files that could not be loaded, so that any work would show."""
    folder = tmp_path_factory.mktemp("pipeline")
    for name in ("net.pt", "referrals.csv", "test.csv"):
        (folder / name).touch()

    def check(content, trusted=True):
        (folder / "p.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return pipeline_file.read(folder / "p.toml", Files(), trusted=trusted)

    return check


def test_the_manual_s_pipeline_gives_what_python_does(shell, checkpoint):
    table, net = checkpoint
    table[:300].to_csv("test.csv", index=False)
    Path("study").mkdir()
    for name in ("nets.py", "net.pt", "referrals.csv", "test.csv"):
        shutil.move(name, "study")
    Path("study/audit.toml").write_text(AUDIT.replace("\n", "\r\n"), "utf-8-sig", newline="")
    assert "--trust-code" in shell.fails("run study/audit.toml")
    assert "nets" not in sys.modules
    shell("run study/audit.toml --trust-code --weights-out fair.pt")

    rows = gw.Data(table.iloc[:, :3], y=table.referred, protected=table.sex)
    direct = (
        gw.Pipeline()
        .edit("fair", "bias_pruning", metric="spd", tolerance=0.1)
        .explain("after", "integrated_gradients", model="fair")
        .run(net, fit=rows, explain=rows.take(slice(300)))
    )
    saved = gw.load("audit.glass", base=net)
    assert list(saved) == ["before", "fair", "after"]
    torch.testing.assert_close(saved["after"].values, direct["after"].values)
    torch.testing.assert_close(torch.load("fair.pt"), dict(direct["fair"].module.state_dict()))
    assert Path("audit.html").read_text("utf-8").count("data:image/png") >= 3


def test_a_failed_step_leaves_no_file(shell):
    gw.save(torch.nn.Linear(3, 1), "model.glass")
    Path("p.toml").write_text(
        'model.name = "model.glass"\ndata.explain = "rows.csv"\n'
        'steps.good.explain = "saliency"\nsteps.bad = {explain = "saliency", target = 7}\n'
    )
    message = shell.fails("run p.toml")
    assert "Step 'bad' failed" in message
    assert ".results" not in message
    assert not [*Path().glob("p.[gh]*"), *Path().glob(".*")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[data]", "[dta]", "Did you mean 'data'"),
        ("[data]", "[data", "not valid TOML.*line"),
        ("[data]", '[data]\nout = "~/.bashrc"', "Unknown key 'out'"),
        ("name =", "nmae =", "Did you mean 'name'"),
        ('"net.pt"', '"nett.pt"', "no file"),
        ('fit = "referrals.csv"', "", "Step 'fair': it needs rows"),
        ("tolerance = 0.1", "tolerance = -1", "Step 'fair': tolerance must be"),
        ("tolerance = 0.1", "tolerance = true", "must be a number"),
        ("tolerance = 0.1", "tolerance = 2024-01-01", "must be a number"),
        ("tolerance", "tolerence", "Did you mean 'tolerance'"),
        ('edit = "bias_pruning"', 'edit = "saliency"', "is run with explain"),
        ('edit = "bias_pruning"', "", "one of fit, edit and explain"),
        ('model = "fair"', 'model = "before"', "earlier fit or edit"),
        ("steps.before", "steps.input", "stands for"),
        ("[steps.before]", "[[steps.before]]", "must be a table"),
        ('model = "fair"', "target = " + "[" * 50 + "]" * 50, "nested"),
        ('model = "fair"', "target = " + "[" * 5000 + "]" * 5000, "not valid TOML"),
        ("[data]", "#" * 2**20 + "\n[data]", "The limit is"),
        ("[steps.before]", "".join(f"[steps.s{n}]\n" for n in range(201)), "1 to 200 steps"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_before_any_work(check, old, new, message):
    assert old in AUDIT
    with pytest.raises(gw.GlassworkError, match=message):
        check(AUDIT.replace(old, new))


@pytest.mark.parametrize(
    "line",
    [
        'model.name = "os:getcwd"',
        'model.name = "evil.py:make"',
        'model = {name = "a/b", preprocess = "os:getcwd"}',
        'model = {name = "test.csv", base = "os:getcwd"}',
        'steps.a.network = "os:getcwd"',
        'steps.b = {explain = "granger", model = "a", backward.name = "os:getcwd"}',
        'steps.b = {explain = "smoothgrad", model = "a", '
        'explainer = {method = "granger", backward = "os:getcwd"}}',
    ],
)
def test_code_needs_trust_wherever_it_is_named(check, line):
    start = 'data = {fit = "test.csv", explain = "test.csv"}\nsteps.a.fit = "gvar"\n'
    check(start, trusted=False)
    with pytest.raises(gw.GlassworkError, match="--trust-code"):
        check(start + line, trusted=False)


def assert_checked(check, content):
    with contextlib.suppress(gw.GlassworkError):
        assert check(content).steps


@settings(max_examples=150)
@given(st.integers(0, len(AUDIT)), st.sampled_from([0, 1, 5, len(AUDIT)]), st.binary(max_size=3))
def test_a_truncated_or_altered_file_is_accepted_or_refused(check, start, length, new):
    raw = AUDIT.encode()
    assert_checked(check, raw[:start] + new + raw[start + length :])


def inline(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{inline(k)} = {inline(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(inline, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)


KEYS = st.sampled_from(
    [
        *("name", "weights", "base", "arguments", "kind", "classes", "fit", "explain", "edit"),
        *("y", "pixels", "header_row", "model", "output", "method", "target", "baseline"),
        *("steps", "metric", "seed", "layer", "tolerance"),
    ]
)
VALUES = st.recursive(
    st.one_of(
        st.booleans(), st.integers(), st.floats(), st.dates(), st.text(max_size=4),
        st.sampled_from(["", "\0.csv", "x" * 5000, "~nobody0/a.csv", "..", "test.csv", "a:b"]),
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)  # fmt: skip


@settings(max_examples=400)
@given(st.sampled_from(["model", "data", "steps", "before", "fair", "after"]), KEYS, VALUES)
def test_a_value_of_any_type_is_accepted_or_refused(check, table, key, value):
    document = tomllib.loads(AUDIT)
    (document.get(table) or document["steps"][table])[key] = value
    assert_checked(check, "\n".join(f"{name} = {inline(part)}" for name, part in document.items()))
