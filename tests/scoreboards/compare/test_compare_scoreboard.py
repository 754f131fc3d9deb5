"""The quick part of the scoreboard. ``tox -e scoreboard`` runs all of it."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def test_a_sample_of_the_scoreboard_meets_every_target():
    command = [sys.executable, Path(__file__).with_name("run.py"), "--sample", "30"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "exact operator" in done.stdout


@pytest.mark.long
def test_a_sample_of_the_quantized_models_is_judged_rightly():
    pytest.importorskip("torchao")
    command = [sys.executable, Path(__file__).with_name("quantized.py"), "--sample", "4"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "wrong and blamed" in done.stdout
