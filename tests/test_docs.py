"""Runs the `python` blocks of each page in order. Those marked `py` need a cluster or a large download."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = re.compile(r"^\s*(?:import|from) (torch|flax|transformers|peft|orbax|huggingface_hub)\b", re.M)


def blocks(page, language):
    """Each block's source, padded so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.M | re.S)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for source in blocks(page, "python"):
        for package in OPTIONAL.findall(source):
            pytest.importorskip(package)
        if "torch" in sys.modules:  # Its modules draw their weights from a global generator.
            sys.modules["torch"].manual_seed(0)
        exec(compile(source, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_other_code_parses_and_links_lead_somewhere(page):
    for source in blocks(page, "py"):
        compile(source, str(page), "exec")
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
