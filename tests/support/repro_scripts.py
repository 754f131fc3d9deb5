"""Helpers for the tests of reproducer scripts."""

import contextlib
import io
import runpy
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from optap_plugins.repro import reproducer


def run(script, *replacements):
    """The exit status and the output of a script in this process, after (old, new) edits of its text."""
    text = script.read_text(encoding="utf-8")
    for old, new in replacements:
        assert old in text, text
        text = text.replace(old, new)
    if replacements:
        script.write_text(text, encoding="utf-8")
    output = io.StringIO()
    with (
        torch.random.fork_rng([]),
        torch.enable_grad(),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        pytest.raises(SystemExit) as ended,
    ):
        runpy.run_path(str(script), run_name="__main__")
    return ended.value.code, output.getvalue()


@pytest.fixture
def script(tmp_path, monkeypatch):
    """A path for a script, which is verified in this process: a new one takes seconds to import torch."""

    def in_this_process(command, **options):
        status, output = run(tmp_path / command[-1])
        return subprocess.CompletedProcess(command, status, output, output)

    monkeypatch.setattr(reproducer, "run_process", in_this_process)
    return tmp_path / "repro.py"


def run_without_optap(script):
    """In a new process, in which neither optap nor the tests' modules can be imported."""
    code = (
        "import runpy, sys; sys.modules.update(optap=None, optap_plugins=None); "
        "runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    command = [sys.executable, "-P", "-c", code, str(script)]
    return subprocess.run(command, cwd=script.anchor, capture_output=True, text=True, timeout=600)


def stored(script):
    return load_file(script.with_suffix(".safetensors"))


def elements(script):
    return sum(it.numel() for it in stored(script).values())
