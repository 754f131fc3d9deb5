"""What holds for every script: its files, its text, and the result that it comes from."""

import ast
import copy
import gc
import json
import pickle
import subprocess
import sys
import tempfile

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import optap
from compare_models import Apply, cast
from optap._cli import main
from optap_plugins.analysis import compare, find_nan
from optap_plugins.repro.literals import literal
from repro_scripts import run, run_without_optap, script  # noqa: F401

# ruff: noqa: F811


def wrong_weight(width=8, name="layer"):
    model = nn.Sequential()
    model.add_module(name, nn.Linear(width, width))
    other = cast(model)
    other[0].weight.data[1] *= 2
    return compare(model, other, torch.randn(4, width))


@pytest.mark.slow
def test_a_script_needs_neither_optap_nor_its_first_folder(tmp_path):
    wrong_weight().save_repro(tmp_path / "new" / "repro.py")
    (tmp_path / "new").rename(tmp_path / "moved")
    assert sorted(it.name for it in (tmp_path / "moved").iterdir()) == ["repro.py", "repro.safetensors"]
    done = run_without_optap(tmp_path / "moved" / "repro.py")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "The fault is there.")


@pytest.mark.slow
@pytest.mark.long
def test_a_fault_of_this_process_alone_is_not_said_to_reproduce(tmp_path, monkeypatch):
    model = Apply(lambda x: x.sin())
    result = compare(model, Apply(lambda x: x.cos()), torch.randn(8))
    report = find_nan(Apply(lambda x: x.double().log()), torch.tensor([-1.0]))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "sitecustomize.py").write_text("import torch\ntorch.Tensor.cos = torch.Tensor.sin\n")
    with pytest.raises(optap.OptapError, match="wrong in this process, and right in a new one"):
        result.save_repro(tmp_path / "out" / "repro.py")
    (tmp_path / "sitecustomize.py").write_text("import torch\ntorch.Tensor.log = None\n")
    with pytest.raises(optap.OptapError, match=r"fails in a new process, with status 2 \(TypeError"):
        report.save_repro(tmp_path / "out" / "repro.py")
    assert not (tmp_path / "out").exists()


def test_a_script_that_fails_does_not_exit_with_1(script):
    wrong_weight().save_repro(script)
    script.with_suffix(".safetensors").unlink()
    assert run(script)[0] == 2


def test_a_script_that_lacks_a_package_does_not_exit_with_1(script, monkeypatch):
    wrong_weight().save_repro(script)
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    status, output = run(script)
    assert status == 2 and "safetensors" in output


@pytest.mark.parametrize(
    "name", ['x"""\nraise SystemExit(7)\n"""', "x\rexit(7)\\", "coding: utf-7 \u2028\0{0}\udc80"]
)
def test_names_stay_text(script, name):
    torch.manual_seed(0)
    wrong_weight().save_repro(script)
    plain = ast.dump(ast.parse(script.read_bytes()))
    torch.manual_seed(0)
    wrong_weight(name=name).save_repro(script)
    assert ast.dump(ast.parse(script.read_bytes())) == plain


class Sly(str):
    def __repr__(self):
        return "exit(7)"

    __str__ = __repr__


@pytest.mark.parametrize(
    "value",
    [
        Sly("tanh"),
        'a"b',
        "a'b\n\\",
        "é",
        b"\0'",
        -0.0,
        float("-inf"),
        1j,
        (1,),
        [None, ...],
        {"a": slice(1, None)},
    ],
)
def test_a_literal_gives_its_value_back(value):
    assert eval(literal(value), {"exit": None}) == value


def test_only_an_earlier_reproducer_is_replaced(script):
    result = wrong_weight()
    for file in (script, script.with_suffix(".safetensors")):
        file.write_text("mine")
        with pytest.raises(optap.ConfigError, match="is no earlier reproducer's"):
            result.save_repro(script)
        assert file.read_text() == "mine" and len(list(script.parent.iterdir())) == 1
        file.unlink()
    for path in (script.parent, script.with_suffix(".safetensors")):
        with pytest.raises(optap.ConfigError, match="cannot be the script"):
            result.save_repro(path)
    assert result.save_repro(script) == result.save_repro(str(script))


@pytest.mark.parametrize("name", ["no ending", "a.b.py", "long" * 50 + ".py"])
def test_any_name_will_do(script, name):
    assert run(wrong_weight().save_repro(script.with_name(name)))[0] == 1


def test_a_small_result_is_pickled_with_its_tensors(script):
    result = wrong_weight()
    again = pickle.loads(pickle.dumps(result))
    assert again == result and json.dumps(again.to_dict())
    assert run(again.save_repro(script))[0] == 1


def test_large_tensors_wait_on_disk_and_go_with_the_result(script, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path / "temporary"))
    folder.mkdir()
    result = wrong_weight(512)
    pickled = pickle.dumps(result)
    assert len(pickled) < 5000
    with pytest.raises(optap.OptapError, match="was pickled"):
        pickle.loads(pickled).save_repro(script)
    assert run(copy.deepcopy(result).save_repro(script))[0] == 1
    del result
    gc.collect()
    assert not list(folder.iterdir())


def test_the_tensors_are_those_of_the_comparison_and_the_caller_is_left_alone(script):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1))
    other = cast(model)
    other[1].p = 0.5
    result = compare(model, other, torch.randn(4, 8))
    other[1].p, state = 0.1, torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        result.save_repro(script)
    assert torch.equal(torch.get_rng_state(), state) and run(script)[0] == 1


MODELS = """
import torch

def make(eps=1e-5):
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16, eps)), torch.randn(4, 8)

def ported():
    return make(1e-2)
"""


def test_optap_compare_says_on_stderr_what_became_of_the_script(script, monkeypatch):
    monkeypatch.chdir(script.parent)
    (script.parent / "ported.py").write_text(MODELS)

    def command(*words):
        return CliRunner().invoke(main, ["compare", "ported.py:make", *words])

    done = command("ported.py:make", "--repro", "repro.py")
    assert (done.exit_code, "there is no culprit" in done.stderr, script.exists()) == (0, True, False)
    done = command("ported.py:ported", "--repro", "ported.py")
    assert (done.exit_code, done.stdout) == (2, "")
    done = command("ported.py:ported", "--json", "--repro", "repro.py")
    assert (done.exit_code, json.loads(done.stdout)["culprit"]) == (1, "1/layer_norm/0")
    assert "repro.py reproduces the fault" in done.stderr and run(script)[0] == 1


TRAINING = """
import os, torch

os.chdir("/")
model = torch.nn.Linear(8, 4, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(4):
    model(torch.randn(16, 8) * (step != 2)).square().sum(-1).sqrt().mean().backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--stop"]])
def test_optap_nan_writes_a_script_for_a_later_steps_backward(tmp_path, flags):
    (tmp_path / "train.py").write_text(TRAINING)
    command = [sys.executable, "-m", "optap", "nan", *flags, "--repro", "repro.py", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "reproduces the fault" in done.stderr) == (1, True), done.stderr
    assert run(tmp_path / "repro.py")[0] == 1 and "/sqrt/0 (backward)" in (tmp_path / "repro.py").read_text()
