"""A damaged saved run is an error and never a culprit, and a full disk costs no result."""

import copy
import json
import random
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file
from torch import nn

import optap
from forking import forked, full_disk, kill_self, needs_fork
from optap._cli import main
from optap_plugins.analysis import compare, save_run
from optap_plugins.capture import load_tensors

TENSORS = Path("tensors", "00000.safetensors")
DAMAGED = "The saved run in .* is damaged"


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.GELU()).eval()


@pytest.fixture
def x():
    return torch.randn(4, 16)


def without_checksums(folder):
    """As the first release wrote it."""
    tensors, metadata = load_tensors(folder / TENSORS)
    save_file(tensors, folder / TENSORS, metadata)
    data = json.loads((folder / "tape.json").read_text())
    (folder / "tape.json").write_text(json.dumps({k: v for k, v in data.items() if "crc32" not in k}))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_tail_of_zeros_is_an_error(model, x, tmp_path, is_old):
    folder = save_run(model, x, tmp_path)
    if is_old:
        without_checksums(folder)
    assert compare(model, folder, x).ok
    whole = (folder / TENSORS).read_bytes()
    for zeros in (4, 64, 100, 256, 1024, 1500, 3000, len(whole) - 20):
        (folder / TENSORS).write_bytes(whole[:-zeros].ljust(len(whole), b"\0"))
        with pytest.raises(optap.OptapError, match=DAMAGED):
            compare(model, folder, x)


def test_an_old_run_whose_own_tensors_end_in_zeros_still_shows_its_fault(x, tmp_path):
    model = nn.Sequential(nn.Linear(16, 16), nn.LeakyReLU(0.1), nn.ConstantPad2d((0, 0, 0, 2), 0.0))
    faulty = copy.deepcopy(model)
    faulty[1].negative_slope = 0.2
    without_checksums(save_run(faulty, x, tmp_path))
    assert compare(model, tmp_path, x).culprit == "1/leaky_relu/0"


@pytest.mark.parametrize("name", [TENSORS, "tape.json"])
def test_a_changed_bit_a_cut_and_a_missing_file_are_errors(model, x, tmp_path, name):
    whole = (save_run(model, x, tmp_path) / name).read_bytes()
    devices = {at for found in re.finditer(b'"cpu"', whole) for at in range(*found.span())}  # mere hints
    for at in random.Random(0).sample(sorted({*range(len(whole))} - devices), 40):
        for data in (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], whole[:at]):
            (tmp_path / name).write_bytes(data)
            with pytest.raises(optap.OptapError, match=DAMAGED):
                compare(model, tmp_path, x)
    (tmp_path / name).unlink()
    with pytest.raises(optap.OptapError, match=f"{DAMAGED}|it has no tape.json"):
        compare(model, tmp_path, x)


def test_tensors_of_another_save_are_an_error_and_an_indented_tape_is_none(model, x, tmp_path):
    ours, other = (save_run(model, example, tmp_path / name) for name, example in (("a", x), ("b", -x)))
    (ours / "tape.json").write_text(json.dumps(json.loads((ours / "tape.json").read_text()), indent=2))
    assert compare(model, ours, x).ok
    shutil.copy(other / TENSORS, ours / TENSORS)
    with pytest.raises(optap.OptapError, match="not those that were saved with tape.json"):
        compare(model, ours, x)


@pytest.mark.parametrize(("room", "memory_mb"), [(100, 100), (2000, 100), (2000, 0)])
def test_a_save_that_met_a_full_disk_can_be_tried_again(model, x, tmp_path, room, memory_mb):
    with pytest.raises(optap.OptapError, match="run cannot be written.*File too large"), full_disk(room):
        save_run(model, x, tmp_path / "run", memory_mb=memory_mb)
    assert list(tmp_path.iterdir()) == []
    assert compare(model, save_run(model, x, tmp_path / "run"), x).ok


@needs_fork
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_save_that_was_killed_can_be_tried_again(model, x, tmp_path, name):
    def job(tell):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        model[3].register_forward_hook(lambda *_: kill_self(getattr(signal, name)))
        save_run(model, x, tmp_path, memory_mb=0)

    assert forked(job)[0] == -getattr(signal, name)
    assert any(tmp_path.iterdir()) == (name == "SIGKILL")
    assert compare(model, save_run(model, x, tmp_path), x).ok
    assert not list(tmp_path.glob(".*"))


def test_the_models_own_error_is_not_taken_for_a_full_disk(model, x, tmp_path):
    model[3].register_forward_hook(lambda *_: (tmp_path / "absent").read_text())
    with pytest.raises(FileNotFoundError):
        save_run(model, x, tmp_path / "run")


def test_the_function_returns_a_comparison_that_it_could_not_save(model, x, tmp_path):
    with pytest.warns(optap.OptapWarning, match="call its save"), full_disk(1000):
        result = compare(model, model, x, out=tmp_path)
    result.save(tmp_path)
    assert [record["values"]["kind"] for record in optap.read_records(tmp_path)] == ["row"] * 4 + ["verdict"]


def test_the_command_prints_its_result_though_the_disk_is_full(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("full_net.py").write_text(
        "import torch\ndef make(): return torch.nn.Linear(8, 8), torch.randn(4, 8)"
    )
    arguments = ["compare", "full_net.py:make", "--candidate-dtype", "bf16", "-o", "run"]
    with full_disk(1000):
        failed = CliRunner().invoke(main, arguments)
    again = CliRunner().invoke(main, arguments)
    assert (failed.exit_code, again.exit_code, failed.stdout) == (2, 0, again.stdout)
    assert failed.stdout and failed.stderr.count("\n") == 1 and "File too large" in failed.stderr
