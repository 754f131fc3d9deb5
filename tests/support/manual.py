"""Run the examples of a page of the manual, in order and in one folder, as a reader would.

- A block whose first line is a comment that names a file, as in ``# train.py``, is saved as that file.
- Other ``python`` blocks run in one namespace.
- In a ``console`` block, each ``$ command`` runs in a shell, and must print the lines that follow it, in that
  order. It may print more. ``...`` stands for any text, and a figure may be off by a quarter.
- A block that calls pip, tox or pytest is left out, and so are ``sh`` blocks.

Comments on the lines before a block change that:

    <!-- no-test -->             leave the block out
    <!-- file: sample.txt -->    save it as this file
    <!-- exit status 1 -->       its last command ends with this status
    <!-- figures vary -->        it shows times or rounding noise, so only the words are checked
    <!-- needs: onnxruntime -->  leave it out unless these modules are installed

``python tests/support/manual.py PAGE`` prints what the page's commands print today.
"""

import importlib.util
import math
import os
import re
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

BLOCK = re.compile(r"((?:^<!-- [^\n]* -->\n+)*)^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
SETUP = re.compile(r"^\$ .*\b(pip|tox|pytest)\b", re.MULTILINE)
# A figure stands alone. The digits in an address or a name, as in layers.3.mlp/add/0, are part of a word.
FIGURE = re.compile(r"(?<![\w./])(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?)(?![\d/]|\.\w)")


class Block(NamedTuple):
    language: str
    text: str
    line: int
    comments: str

    def setting(self, name):
        found = re.search(rf"<!-- {name}:? (.*) -->", self.comments)
        return found and found[1]

    @property
    def file(self):
        named = re.match(r"# ([\w-]+\.(?:py|yaml|toml))\n", self.text)
        return named[1] if named else self.setting("file")

    @property
    def missing(self):
        return [name for name in (self.setting("needs") or "").split() if not importlib.util.find_spec(name)]

    @property
    def commands(self):
        """Each command, with the lines that the page shows under it."""
        parts = re.split(r"^\$ ", self.text, flags=re.MULTILINE)[1:] if self.language == "console" else []
        return [(part.splitlines()[0], part.splitlines()[1:]) for part in parts]


def blocks(text):
    found = (Block(m[2], m[3], text.count("\n", 0, m.start(3)), m[1]) for m in BLOCK.finditer(text))
    examples = (block for block in found if block.file or block.language in ("python", "console"))
    return [block for block in examples if "no-test" not in block.comments and not SETUP.search(block.text)]


def shell(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "COLUMNS": "140", "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, shell=True, env=environment, encoding="utf-8", timeout=900, **pipes)


def plain(line):
    """A line without what depends on the widths of a table's columns."""
    return re.sub("─+", "─", " ".join(line.split()))


def matches(shown, printed, figures_vary=False):
    """Whether a line of the page stands for a line of the output."""
    parts = FIGURE.split(plain(shown))
    words = [".*".join(map(re.escape, part.split("..."))) for part in parts[::2]]
    found = re.fullmatch(FIGURE.pattern.join(words), plain(printed))
    if not found or figures_vary:
        return bool(found)
    pairs = zip(parts[1::2], found.groups(), strict=True)
    return all(math.isclose(*(float(it.replace(",", "")) for it in pair), rel_tol=0.25) for pair in pairs)


def check(block, command, shown, result):
    is_last = command == block.commands[-1][0]
    status = int(block.setting("exit status") or 0) if is_last else 0
    assert result.returncode == status, f"`{command}` ended with {result.returncode}:\n{result.stdout}"
    printed = iter(result.stdout.splitlines())
    for line in shown:
        if line.strip() not in ("", "..."):
            found = any(matches(line, other, "figures vary" in block.comments) for other in printed)
            assert found, f"`{command}` no longer prints\n{line}\nIt prints:\n{result.stdout}"


def run(page, namespace, on_command=check):
    """Run `page` in the working directory."""
    for block in blocks(page.read_text("utf-8")):
        if block.missing:
            continue
        if block.file:
            Path(block.file).write_text(block.text, "utf-8")
        elif block.language == "python":
            # The empty lines make a traceback point into the page.
            exec(compile("\n" * block.line + block.text, str(page), "exec"), namespace)
        for command, shown in block.commands:
            on_command(block, command, shown, shell(command))


def show(block, command, shown, result):
    print(f"$ {command}\n{result.stdout}[exit status {result.returncode}]\n", flush=True)


if __name__ == "__main__":
    for page in [Path(argument).resolve() for argument in sys.argv[1:]]:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            sys.path.insert(0, folder)
            run(page, {"__name__": "__main__"}, show)
