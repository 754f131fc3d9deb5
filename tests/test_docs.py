"""The manual's examples run, and its links lead somewhere."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from optap.plugins import _catalog

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"(<!-- no-test -->\n+)?^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def name(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    text = page.read_text("utf-8")
    found = (match for match in EXAMPLE.finditer(text) if not match[1])
    # The empty lines make a traceback point into the page.
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in found]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    if 'backend="onnxruntime"' in "".join(examples(page)):
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPTAP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(_catalog, "_registered", [])
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    for example in examples(page):
        exec(compile(example, str(page), "exec"), vars(module))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_guide():
    readme = PAGES[0].read_text("utf-8")
    guides = [name(page) for page in PAGES if page.parent.name == "guides"]
    assert [guide for guide in guides if f"({guide})" not in readme] == []
