"""Models and weights that are read, files that are written, and the process itself."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from python_calamine import CalamineWorkbook

import glasswork as gw
from glasswork_workbench import outputs, page

EXPLAIN = "explain input_x_gradient nets:linear rows.csv --target 1"


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


def test_the_help_imports_nothing_heavy():
    code = (
        "import sys; from glasswork_workbench.cli import main; sys.argv[1:] = ['--help']; main(); "
        "print({'torch', 'glasswork', 'numpy', 'pandas'} & set(sys.modules))"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert out.stdout.startswith("usage: glasswork")
    assert out.stdout.endswith("set()\n")


def test_a_process_that_ends_right_after_reading_exits_cleanly(tmp_path):
    (tmp_path / "bare.csv").write_text("age,crp\n")
    command = [sys.executable, "-m", "glasswork_workbench", "fit", "gvar", "bare.csv"]
    out = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (out.returncode, out.stderr) == (1, "glasswork: bare.csv has no rows of data.\n")


@pytest.mark.parametrize(
    ("fault", "status"), [(OSError(28, "Disk full"), 1), (KeyboardInterrupt(), 130)]
)
def test_a_failure_in_the_second_file_keeps_both_earlier_ones(shell, monkeypatch, fault, status):
    def report(_, path):
        path.write_text("<html>half")
        raise fault

    for name in ("out.glass", "out.html"):
        Path(name).write_text("earlier")
    before = contents()
    monkeypatch.setattr(gw.Results, "report", report)
    assert ("out.html" if status == 1 else "Stopped") in shell.fails(
        f"{EXPLAIN} --out out.glass", status
    )
    assert contents() == before


def test_ctrl_c_cannot_come_between_two_files(shell, monkeypatch):
    def replace(draft, final, original=Path.replace):
        original(draft, final)
        if final.name.startswith("out."):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(gw.Results, "report", lambda _, path: path.write_text("new"))
    shell(f"{EXPLAIN} --out out.glass")
    assert Path("out.html").read_text() == "new"
    assert gw.load("out.glass").values[0].tolist() == [1, -4, 9]


def test_an_output_never_replaces_an_input(shell):
    gw.save(torch.nn.Linear(3, 1), "model.glass")
    torch.save(torch.nn.Linear(3, 1).state_dict(), "net.pt")
    Path("link.glass").symlink_to("rows.csv")
    Path("link.html").symlink_to("nets.py")
    Path("input_x_gradient.html").write_text("earlier")
    before = contents()
    for line in (
        f"{EXPLAIN} --out link.glass",
        f"{EXPLAIN} --out a.glass --report ./link.html",
        "explain saliency model.glass rows.csv --out model.glass",
        "edit bias_pruning nets:linear rows.csv --weights net.pt --weights-out net.pt",
    ):
        assert "is an input" in shell.fails(line)
    assert "exists" in shell.fails(EXPLAIN)
    assert "--report" in shell.fails(f"{EXPLAIN} --out input_x_gradient.glass")
    assert "names of their own" in shell.fails(f"{EXPLAIN} --out a --report a")
    for line in (
        f"{EXPLAIN} --out rows.csv",
        f"{EXPLAIN} --out numbers.xlsx",
        f"{EXPLAIN} --out a.glass --report a.pdf",
        "report --out model.glass other.glass",
    ):
        assert "so it cannot be" in shell.fails(line)
    assert "no folder" in shell.fails(f"{EXPLAIN} --out nowhere/a.glass")
    assert "not a file" in shell.fails(f"{EXPLAIN} --out .")
    assert contents() == before


def test_users_text_stays_text_in_a_workbook(shell):
    Path("rows.csv").write_text("id,=a,{=b},c\n007,1,2,3\n=1+1,4,5,6\n")
    shell(f"{EXPLAIN} --no-report --out a.glass --table a.xlsx")
    with CalamineWorkbook.from_path("a.xlsx") as book:
        cells = book.get_sheet_by_index(0, load_merged_cells=False).to_python()
    assert cells == [["row", "=a", "{=b}", "c"], ["007", 1, -4, 9], ["=1+1", 4, -10, 18]]
    shell("report a.glass --table a.parquet")
    assert pd.read_parquet("a.parquet").to_numpy().tolist() == cells[1:]


def test_every_kind_of_cell_reaches_a_workbook(tmp_path):
    frame = pd.DataFrame(
        {
            "number": [np.nan, -np.inf],
            "count": pd.array([None, 2], "Int64"),
            "flag": [True, False],
            "day": pd.to_datetime([None, "2024-01-31 08:30"], utc=True),
            "band": pd.cut([1, 9], [0.5, 5.5]),
        }
    )
    outputs._write_workbook({"cells": frame}, tmp_path / "a.xlsx")
    with CalamineWorkbook.from_path(tmp_path / "a.xlsx") as book:
        assert book.get_sheet_by_index(0, load_merged_cells=False).to_python()[1:] == [
            ["", "", True, "", "(0.5, 5.5]"],
            ["-inf", 2, False, pd.Timestamp("2024-01-31 08:30"), ""],
        ]


def test_a_read_only_folder_is_refused_before_the_work(shell, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert "read-only" in shell.fails(EXPLAIN)


def test_one_report_of_several_files_and_of_shards(shell):
    shell(f"{EXPLAIN} --no-report --out first.glass")
    shell(f"{EXPLAIN} --no-report --out mean.glass --shards parts --executor glasswork:InProcess")
    assert isinstance(gw.load("mean.glass"), gw.Summary)
    torch.testing.assert_close(
        gw.Shards("parts").take([0, 1]).values, gw.load("first.glass").values
    )
    shell("report first.glass parts --out both.html")
    assert all(f">{name}<" in Path("both.html").read_text("utf-8") for name in ("first", "parts"))
    assert "not a Glasswork file" in shell.fails("report rows.csv")
    assert "not a model" in shell.fails("explain saliency first.glass rows.csv")


@pytest.mark.parametrize("form", ["safetensors", "plain", "parallel", "lightning"])
def test_weights_as_training_scripts_save_them(shell, form):
    state, name = {"weight": torch.tensor([[5.0, 6, 7]]), "bias": torch.zeros(1)}, "net.pt"
    if form == "safetensors":
        safetensors.torch.save_file(state, name := "net.safetensors")
    else:
        prefix = {"plain": "", "parallel": "module.", "lightning": "model."}[form]
        state = {prefix + key: value for key, value in state.items()}
        torch.save({"state_dict": state, "epoch": 3} if form == "lightning" else state, name)
    shell(
        f"explain saliency torch.nn:Linear rows.csv --arguments in_features=3,out_features=1 "
        f"--weights {name} --no-report"
    )
    assert gw.load("saliency.glass").values[0].tolist() == [5, 6, 7]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_nothing_is_unpickled(shell):
    torch.save({"weight": Trap()}, "trap.pt")
    np.savez("trap.npz", x=np.array([Trap()], object))
    assert "could run code" in shell.fails(f"{EXPLAIN} --weights trap.pt")
    assert "could run code" in shell.fails("explain saliency nets:linear trap.npz")
    assert "--weights" in shell.fails("explain saliency trap.pt rows.csv")
    assert not Path("sprung").exists()


def test_a_model_that_is_not_what_was_meant_is_refused(shell, checkpoint):
    line = "explain saliency {} rows.csv"
    assert "random weights" in shell.fails(line.format("nets.py:Risk"))
    assert "lacks weight" in shell.fails(line.format("nets:linear --weights net.pt"))
    assert "size mismatch" in shell.fails(
        line.format("nets:Risk --arguments hidden=4 --weights net.pt")
    )
    assert "No module named 'net'" in shell.fails(line.format("net:Risk"))
    assert "no file missing.glass" in shell.fails(line.format("missing.glass"))


def test_a_regression_with_a_reference(shell):
    Path("train.csv").write_text("c,b,a\n1,1,1\n")
    shell(
        "explain ablation nets:linear rows.csv --x a,b,c --kind values --reference train.csv "
        "--no-report"
    )
    assert gw.load("ablation.glass").values[0].tolist() == [0, -2, 6]


@attrs.frozen(kw_only=True)
class Double(gw.Editor):
    """Doubles the output with a layer of its own."""

    name = "double"

    def edit(self, model, data):
        scale = torch.nn.Linear(1, 1, bias=False)
        scale.weight.data.fill_(2)
        return model.replace(module=torch.nn.Sequential(model.module, scale))


def test_weights_that_would_not_give_the_edit_are_not_written(shell):
    plugin = type("Plugin", (), {"glasswork_editors": gw.hookimpl(lambda self: [Double])})
    name = gw.register(plugin)
    try:
        assert "No weights" in shell.fails("edit double nets:linear rows.csv --weights-out w.pt")
    finally:
        gw.unregister(name)
    assert not Path("w.pt").exists()
    assert gw.load("double.glass").predict(torch.ones(1, 3)).item() == 4


def test_serve_gets_the_model_and_the_results(shell, checkpoint, monkeypatch):
    calls = []
    monkeypatch.setattr(page, "serve", lambda *given, **where: calls.append((*given, where)))
    checkpoint[0][:200].to_csv("few.csv", index=False)
    shell(
        "edit concept_probe nets:Risk few.csv --weights net.pt --concepts sex --y referred "
        "--probe linear --layer layers.1 --out probed.glass --no-report"
    )
    shell(f"{EXPLAIN} --no-report --out scores.glass")
    for line in (
        "serve",
        "serve scores.glass",
        "serve probed.glass scores.glass --base nets:Risk --port 0",
    ):
        shell(line)
    assert calls[0] == (None, {}, {"host": "127.0.0.1", "port": 8765})
    assert (calls[1][0], list(calls[1][1])) == (None, ["scores"])
    assert isinstance(calls[2][0], gw.Intervenable)
    assert list(calls[2][1]) == ["probed", "scores"]


@pytest.mark.gpu
def test_the_gpu_gives_the_same(shell):
    shell(f"{EXPLAIN} --no-report --out gpu.glass --device cuda")
    shell(f"{EXPLAIN} --no-report --out cpu.glass")
    torch.testing.assert_close(gw.load("gpu.glass").values, gw.load("cpu.glass").values)


@pytest.mark.parametrize("fault", ["target", "pipeline", "interrupt", "report"])
def test_a_fitted_model_survives_a_later_failure(shell, monkeypatch, fault):
    def fail(*_, **__):
        raise KeyboardInterrupt if fault == "interrupt" else OSError(28, "Disk full")

    Path("c.csv").write_text("a,y\n" + "".join(f"{n % 7},{n % 2}\n" for n in range(40)))
    Path("p.toml").write_text(
        'data = {fit = "c.csv", explain = "c.csv"}\nsteps.senn = {fit = "senn", epochs = 1}\n'
        'steps.why = {explain = "saliency", model = "senn", target = 7}\n'
    )
    for name in ("out.glass", "out.partial-1.glass"):
        Path(name).write_text("earlier")
    before, line = contents(), "fit senn c.csv --epochs 1 --explain '{method: saliency, target: 7}'"
    if fault == "interrupt":
        monkeypatch.setattr(gw, "explain", fail)
    elif fault == "report":
        monkeypatch.setattr(gw.Results, "report", fail)
    line = {"pipeline": "run p.toml", "report": "fit senn c.csv --epochs 1"}.get(fault, line)
    shell.fails(f"{line} --out out.glass", 130 if fault == "interrupt" else 1)
    assert before.items() < contents().items()
    assert gw.load("out.partial-2.glass")["senn"].predict([[3]]).isfinite().all()
