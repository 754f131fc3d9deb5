"""MkDocs hooks that make a site of pages which are written to be read in the repository.

They build the navigation from the folders, add the READMEs of contrib/, and replace all that follows
``<!-- generated: NAME -->`` in a page with text that is made from the code.
"""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

import click
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from mkdocs.utils import get_relative_url

import optap
from optap.features import to_json

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
FIRST_PAGES = ["index.md", "tutorial.md", "concepts.md"]
SECTIONS = ["guides", "reference", "extending", "internals"]
CONTRIB = {readme: f"contrib/{readme.parent.name}.md" for readme in sorted(ROOT.glob("contrib/*/README.md"))}
CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|\[([^\]]*)\]\((?!https?:|#)([^)#]+)(#[^)]*)?\)", re.DOTALL)


def on_config(config: MkDocsConfig) -> None:
    """List every page: in the order in which index.md links to them, and the others after those."""
    index = (DOCS / "index.md").read_text("utf-8")
    pages = sorted(page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md"))
    pages.sort(key=lambda page: index.index(f"({page})") if f"({page})" in index else len(index))
    sections: dict[str, list[str]] = {section: [] for section in SECTIONS}
    for page in pages:
        if page not in FIRST_PAGES:
            sections.setdefault(page.split("/")[0] if "/" in page else "internals", []).append(page)
    sections["packages"] = list(CONTRIB.values())
    config.nav = [*FIRST_PAGES, *({name.title(): pages} for name, pages in sections.items())]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for readme, page in CONTRIB.items():
        files.append(File.generated(config, page, abs_src_path=str(readme)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if marker := re.search(r"^<!-- generated: (\w+) -->", markdown, re.MULTILINE):
        written = markdown[: marker.start()]
        markdown = written + "\n\n".join(GENERATORS[marker[1]](written))
    return CODE_OR_LINK.sub(lambda match: _site_link(match, page.file), markdown)


def _site_link(match: re.Match[str], file: File) -> str:
    """A link as the site needs it. One to a source file, which the site lacks, becomes plain text."""
    text, path, anchor = match.groups("")
    if not path:
        return match[0]
    target = (Path(file.abs_src_path).parent / path).resolve()
    if not target.exists():
        return match[0]  # MkDocs reports it.
    if target.is_relative_to(DOCS) and target.is_file() and target.suffix != ".py":
        uri = target.relative_to(DOCS).as_posix()
    elif target in CONTRIB:
        uri = CONTRIB[target]
    else:
        return text
    return f"[{text}]({get_relative_url(uri, file.src_uri)}{anchor})"


def _api(written: str) -> Iterator[str]:
    """Ask mkdocstrings for each module in the page's table."""
    for module in re.findall(r"^\| `([\w.]+)`", written, re.MULTILINE):
        yield f"::: {module}"


def _our_plugins(kind: str) -> dict[str, object]:
    """The plugins of one kind from this repository, whatever else is installed."""
    projects = [ROOT / "pyproject.toml", *ROOT.glob("contrib/*/pyproject.toml")]
    ours = {tomllib.loads(project.read_text("utf-8"))["project"]["name"] for project in projects}
    rows = [row for row in optap.plugins.status() if row.distribution in ours]
    if broken := [row for row in rows if row.kind == "plugin"]:
        raise RuntimeError(f"Some plugins did not load, so the page would be incomplete: {broken}")
    rows = [row for row in rows if row.kind == kind and row.status == "ok"]
    return {row.name: optap.plugins.get(kind, f"{row.distribution}:{row.name}") for row in rows}


def _commands(_: str) -> Iterator[str]:
    for name, command in sorted(_our_plugins("command").items()):
        context = click.Context(command, info_name=f"optap {name}", terminal_width=100)
        yield f"## optap {name}\n\n```text\n{command.get_help(context)}\n```"


def _options(_: str) -> Iterator[str]:
    for kind in optap.plugins.kinds():
        if kind == "command" or not (plugins := _our_plugins(kind)):
            continue
        yield f"## Kind `{kind}`"
        for name, factory in plugins.items():
            description = optap.plugins.describe(factory)
            yield f"### `{name}`\n\n{description.text}"
            rows = [["option", "default", "takes", "meaning"], ["---"] * 4]
            for option in description.options:
                value = json.dumps(json.loads(to_json(option.default)))
                default = "required" if option.required else f"`{value}`"
                if "Default:" in option.meaning:  # Its value may be that of the machine that builds the site.
                    default = "see meaning"
                rows.append([f"`{option.name}`", default, option.accepts, option.meaning])
            if description.options:
                yield "\n".join("| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in rows)


GENERATORS = {"api": _api, "commands": _commands, "options": _options}
