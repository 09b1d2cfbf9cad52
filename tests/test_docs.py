"""The Python blocks of each page run, in order, as one program."""

import re
import sys
import types
from pathlib import Path

import pytest

import glasswork as gw
from tests import pretrained

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_code_blocks_run(page, tmp_path, monkeypatch):
    code = "\n".join(BLOCK.findall(page.read_text("utf-8")))
    if "pretrained" in code:
        pretrained.hugging_face(pretrained.SENTIMENT)  # Skips the page without a network.
    monkeypatch.chdir(tmp_path)
    before = {method.plugin for method in gw.methods()}
    monkeypatch.setitem(sys.modules, "page", program := types.ModuleType("page"))
    try:
        exec(compile(code, str(page), "exec"), vars(program))
    finally:
        for plugin in {method.plugin for method in gw.methods()} - before:
            gw.unregister(plugin)
