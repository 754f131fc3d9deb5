"""The commands that run a script, on one that trains on the GPU."""

import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from optap_plugins.analysis import diff

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
SCRIPT = Path(__file__).with_name("train_on_cuda.py")


def launch(words, *command):
    """Run the script, under an optap command if one is given. Two ranks share the GPU, which takes gloo."""
    ranks = 2 if "gloo" in words else int("ddp" in words or "fsdp" in words)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    start = [*torchrun, f"--nproc-per-node={ranks}"] * bool(ranks) + ["-m", "optap"] * bool(command)
    arguments = [sys.executable, *start, *command, str(SCRIPT), *words.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert "losses" in done.stderr, done.stderr
    return done


def verdict(command, words):
    done = launch(f"long {words}", command, "--json")
    result = json.loads(done.stdout)
    assert result["script_status"] == 0, done.stderr
    return result, done.stderr


@pytest.mark.parametrize("words", ["fp16 fused accumulate", "bf16 dropout checkpoint"])
def test_doctor_clears_a_healthy_run_and_leaves_its_losses_as_they_are(words):
    result, log = verdict("doctor", words)
    assert result["outcome"] == "ok", log
    assert re.search(r"losses \w+", launch(f"long {words}").stderr)[0] in log


@pytest.mark.parametrize("words", ["bf16 compiled graphs", "ddp", "fsdp bf16", "ddp gloo"])
def test_doctor_clears_a_compiled_or_distributed_run(words):
    result, log = verdict("doctor", words)
    assert result["outcome"] == "ok", log


@pytest.mark.parametrize(
    ("words", "kind", "step"),
    [("left_out fsdp", "not_optimized", None), ("bad_batch bf16 dropout", "spike", 50)],
)
def test_doctor_finds_a_fault(words, kind, step):
    result, log = verdict("doctor", words)
    assert [it["values"]["kind"] for it in result["findings"]] == [kind], log
    assert step in (None, result["findings"][0]["step"])


@pytest.mark.parametrize(("words", "addresses"), [("fp16 fused", []), ("nan bf16 ddp", ["/sqrt/0"])])
def test_nan_names_its_operator_and_no_overflow_of_a_loss_scale(words, addresses):
    result, log = verdict("nan", words)
    assert [it["address"] for it in result["findings"]][:1] == addresses, log


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    @functools.cache
    def record(words):
        launch(words, "record", "-o", str(folder := tmp_path_factory.mktemp("run") / "run"))
        return folder

    return record


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        ("cpu", "fused accumulate"),
        ("cpu", "tf32"),
        ("cpu", "fp16 fused"),
        ("bf16", "bf16 fsdp checkpoint"),
        ("bf16", "bf16 ddp gloo"),
    ],
)
def test_diff_clears_a_harmless_pair(recorded, reference, candidate):
    assert (found := diff(recorded(reference), recorded(candidate))).ok, str(found)


@pytest.mark.parametrize(
    ("reference", "candidate", "phase", "says"),
    [("cpu", "tf32 not_causal", "forward", "False"), ("bf16", "bf16 accumulate undivided", None, "2.00")],
)
def test_diff_finds_a_fault(recorded, reference, candidate, phase, says):
    found = diff(recorded(reference), recorded(candidate))
    assert (found.outcome, found.step) == ("differs", 0) and says in found.cause, str(found)
    assert phase in (None, found.phase)
