"""The quick part of the scoreboard of ``optap diff``; `tox -e diff` runs all of it."""

import subprocess
import sys
from pathlib import Path

import pytest

from forking import needs_fork

SCOREBOARD = Path(__file__).parents[2] / "scoreboards" / "diff" / "score_diff.py"


@needs_fork
@pytest.mark.slow
def test_the_quick_part_is_all_right():
    done = subprocess.run([sys.executable, SCOREBOARD, "--quick"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Faults named: 7 of 7.\nHarmless pairs cleared: 2 of 2." in done.stdout
