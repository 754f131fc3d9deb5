"""The manual's examples run and print what it shows, and its links lead somewhere."""

import importlib
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from subprocess import CompletedProcess
from types import ModuleType

import pytest

import manual
from optap.plugins import _catalog

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The pages that start the most processes.
GUIDES = (
    "frameworks",
    "precision",
    "distributed",
    "offload",
    "operators",
    "repro",
    "doctor",
    "diff",
    "compile",
    "ship",
    "two-ways",
)
LONG = {"docs/tutorial.md", "docs/guides/tune-large.md", *(f"docs/guides/{guide}.md" for guide in GUIDES)}


def name(page):
    return page.relative_to(ROOT).as_posix()


def pages_with_examples():
    for page in PAGES:
        if code := "".join(block.text for block in manual.blocks(page.read_text("utf-8"))):
            downloads = " hf:" in code or "from_pretrained(" in code
            marks = [pytest.mark.pretrained] if downloads else []
            marks += [pytest.mark.long] if name(page) in LONG else []
            yield pytest.param(page, code, marks=marks, id=name(page))


def forget_saved_modules(code):
    """Several pages have a net.py, and so have other tests."""
    for module in re.findall(r"^# (\w+)\.py$", code, re.MULTILINE):
        sys.modules.pop(module, None)


@pytest.mark.parametrize(("page", "code"), list(pages_with_examples()))
def test_the_examples_run(page, code, tmp_path, monkeypatch):
    if 'backend="onnxruntime"' in code or 'target="onnxruntime"' in code:
        pytest.importorskip("onnxruntime")
    if " hf:" in code:
        pytest.importorskip("optap_huggingface")
    monkeypatch.chdir(tmp_path)
    # monkeypatch would put the whole path back, and ONNX Runtime's tools need the folder that they add to it.
    sys.path.insert(0, str(tmp_path))
    importlib.invalidate_caches()
    monkeypatch.setattr(_catalog, "_registered", [])
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    forget_saved_modules(code)
    try:
        manual.run(page, vars(module))
    finally:
        sys.path.remove(str(tmp_path))
        forget_saved_modules(code)


@pytest.mark.parametrize(
    ("status", "output", "is_right"),
    [
        (0, "h.10/add/0  ~0.17 (1,200x)\nin /a/runs\n", True),
        (0, "a warning\nh.10/add/0 ~0.18 (1,150x)\nin /b/c/runs\n", True),
        (1, "h.10/add/0  ~0.17 (1,200x)\nin /a/runs\n", False),
        (0, "h.11/add/0  ~0.17 (1,200x)\nin /a/runs\n", False),
        (0, "h.10/add/0  ~0.34 (1,200x)\nin /a/runs\n", False),
        (0, "in /a/runs\nh.10/add/0  ~0.17 (1,200x)\n", False),
    ],
    ids=["the same", "a little off", "status", "address", "figure", "order"],
)
def test_output_that_a_page_gets_wrong_is_noticed(status, output, is_right):
    [block] = manual.blocks("```console\n$ run\nh.10/add/0  ~0.17 (1,200x)\n...\nin .../runs\n```\n")
    with nullcontext() if is_right else pytest.raises(AssertionError):
        manual.check(block, *block.commands[0], CompletedProcess("run", status, output))


def test_the_readmes_example_is_one_that_the_tutorial_runs():
    [example] = re.findall(r"```console\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)
    assert example in [block.text for block in manual.blocks((ROOT / "docs/tutorial.md").read_text("utf-8"))]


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


def test_links_lead_from_the_readme_to_every_page():
    reached, waiting = set(), [PAGES[0]]
    while waiting:
        page = waiting.pop().resolve()
        if page not in reached and page.exists():
            reached.add(page)
            links = re.findall(r"\]\(([^):#]+\.md)", page.read_text("utf-8"))
            waiting += [page.parent / link for link in links]
    assert [name(page) for page in PAGES if page.resolve() not in reached] == []
