"""The quick part of the scoreboard: each kind of fault, and some healthy runs. ``tox -e doctor`` has all."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")]

QUICK = [
    "bfloat16 norm weights",
    "a head that was replaced",
    "a detach between",
    "no zero_grad",
    "a call past DDP",
    "functional dropout",
    "forgets the generator",
    "wrong labels",
    "a divisor near zero",
    "in fused attention",
    "channels that have died",
    "no valid label",
    "LoRA",
    "a GradScaler that skips",
    "EMA",
    "checkpoints with dropout",
    "zeroed before the step",
    "validation without eval",
    "rate jumps on resume",
    "dqn with target",
    "a term of the loss that is switched on",
    "a head replaced late",
    "two models never zeroed",
    "a scale read by float",
    "accumulation that grows",
    "clipped by clip_grad_value_",
    "a test of the clipped norm",
]


def test_a_sample_of_the_scoreboard_is_all_right():
    script, slow_imports = Path(__file__).with_name("score_doctor.py"), ("lightning", "transformers")
    command = [sys.executable, script, *QUICK, "--without", *slow_imports]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Faults named: 24 of 24.\nHealthy runs cleared: 9 of 9." in done.stdout
