import contextlib
import copy
import json
import os
import subprocess
import sys

import pytest
import torch
import yaml
from click.testing import CliRunner

import optap
from forking import full_disk
from optap._cli import main
from optap_plugins.analysis import tune
from optap_plugins.cli.demo import tune as demo_step
from optap_plugins.cli.demo.model import train
from optap_plugins.cli.demo.stage import Demo
from tune_oracle import kl

NET = """
import torch
from torch import nn

def make(texts=("a", "b", "c", "d")):
    print("noise")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 5))
    with torch.no_grad():
        model[0].bias[0], model[2].weight[:, 0] = 1000, 0
    batches = [torch.randn(16, 8) * len(text) for text in texts]
    return model, batches[0], batches

def single():
    return make()[:2]

def largest_change(output, reference, batch):
    print("noise")
    return (output - reference).abs().max()

def broken(output, reference, batch):
    return {}["missing"]
"""
EVALUATE = """
import torch
from tuned_net import make
model, _, batches = make()
with torch.no_grad():
    torch.save(torch.cat([model(batch) for batch in batches]), "outputs.pt")
"""
TUNE = ["tune", "tuned_net.py:make", "--format", "int8"]


@pytest.fixture
def optap_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "tuned_net.py").write_text(NET)
    yield lambda *arguments: CliRunner().invoke(main, arguments)
    sys.modules.pop("tuned_net", None)


def test_it_shows_the_ranking_and_how_to_go_on(optap_in, tmp_path):
    result = optap_in(*TUNE, "--max-kl", "1e-4")
    assert result.exit_code == 0 and "noise" not in result.stdout
    row = next(line for line in result.stdout.splitlines() if line.startswith("1 "))
    assert row.split()[1:3] == ["2/linear/0", "keep"] and "activation: outliers" in row
    (config,) = tmp_path.glob("optap-runs/*/optap.yaml")
    assert f"optap run -c {config.relative_to(tmp_path)}" in result.stdout
    assert "held-out" in result.stdout and list(optap.read_records(config.parent, feature="tune"))


def test_optap_run_reproduces_the_figures_of_the_json(optap_in, tmp_path):

    plan = json.loads(optap_in(*TUNE, "-f", "int4(scaling=row)", "--max-kl", "1e-4", "--json").stdout)
    assert plan["met"] and plan["keep"] == ["2/linear/0"]
    (tmp_path / "evaluate.py").write_text(EVALUATE)
    assert optap_in("run", "-c", plan["config_file"], "evaluate.py").exit_code == 0
    outputs = torch.load("outputs.pt")
    exec(EVALUATE, {})
    reference = torch.load("outputs.pt")
    assert kl(outputs[:48], reference[:48]) == pytest.approx(plan["value"], rel=1e-6)
    assert kl(outputs[48:], reference[48:]) == pytest.approx(plan["holdout"], rel=1e-6)


def test_a_missed_budget_is_a_finding(optap_in, tmp_path):
    result = optap_in(*TUNE, "--max-kl", "1e-4", "--max-keep", "0")
    assert result.exit_code == 1 and "cannot be met" in result.stdout
    (tmp_path / "long.txt").write_text("x" * 100)
    result = optap_in(*TUNE, "--max-kl", "1e-5", "--holdout-text", "long.txt", "--json")
    plan = json.loads(result.stdout)
    assert (result.exit_code, plan["met"], plan["holdout_met"]) == (1, True, False)


def test_the_flags_reach_the_plan(optap_in):
    flags = "--metric tuned_net.py:largest_change --max-metric 1 --measure --tensor weight --exclude 4"
    plan = json.loads(optap_in(*TUNE, *flags.split(), "--holdout", "0", "--json").stdout)
    assert (plan["metric"], plan["score_metric"], plan["holdout"]) == (
        "largest_change",
        "largest_change",
        None,
    )
    assert {(op["address"], op["method"], op["tensor"]) for op in plan["operators"]} == {
        ("0/linear/0", "measured", "weight"),
        ("2/linear/0", "measured", "weight"),
    }


SCALED = """
import optap

class Scaled:
    def __init__(self, factor: float = 1.0):
        self.factor = factor
    def of_rows(self, rows, reference):
        return self.factor * (rows != reference).any(-1).sum()

@optap.hookimpl
def optap_register_metrics(register):
    register("scaled", Scaled)
"""


def test_a_plugins_metric_is_named_with_its_options(optap_in, tmp_path):
    (tmp_path / "scaled_metric.py").write_text(SCALED)
    result = optap_in("--plugin", "scaled_metric.py", *TUNE, "--metric", "scaled(factor=3)", "--json")
    plan = json.loads(result.stdout)
    assert (plan["metric"], plan["value"]) == ("scaled(factor=3)", 3)  # int8 changes every row
    assert json.loads(optap_in(*TUNE, "--metric", "optap:kl", "--json").stdout)["metric"] == "kl"


def test_one_batch_cannot_be_held_out_and_it_says_so(optap_in):
    result = optap_in("tune", "tuned_net.py:single", "-f", "int8", "--max-error", "0.1")
    assert result.exit_code == 0 and "none is held out" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-f int9", "Did you mean"),
        ("--max-kl 1 --max-error 1", "one budget"),
        ("--holdout 4", "leaves none"),
        ("--holdout 1 --holdout-text tuned_net.py", "not both"),
        ("--select 7", "selects nothing"),
        ("--metric largest_change", "file.py:function"),
        ("--metric relative_eror", "Did you mean 'relative_error'"),
        ("--metric tuned_net.py:broken", "KeyError"),
        ("-o tuned_net.py/run", "cannot be written"),
    ],
)
def test_a_mistake_is_a_usage_error_and_writes_nothing(optap_in, tmp_path, flags, message):
    result = optap_in(*TUNE, *flags.split())
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
    assert not (tmp_path / "optap-runs").exists()


def test_the_demo_finds_the_channel_that_it_planted(tmp_path, capsys):
    demo = Demo(tmp_path, steps=60)
    list(train(demo.model, demo.steps))
    before = copy.deepcopy(demo.model.eval().state_dict())
    demo_step.run(demo)
    verdict = next(optap.read_records(tmp_path / "tune"))["values"]
    assert sorted(verdict["keep"]) == ["blocks.0.mlp.down/linear/0", "blocks.0.mlp.up/linear/0"]
    assert verdict["holdout_met"] and "outliers" in capsys.readouterr().out
    torch.testing.assert_close(demo.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_progress_goes_to_a_terminal_and_not_into_the_json(optap_in):
    assert "Ranking" not in optap_in(*TUNE).stderr
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "optap", *TUNE, "--max-kl", "1e-4", "--json"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while piece := terminal.read(4096):
                shown += piece
        assert json.loads(process.stdout.read())["met"]
    assert b"Ranking" in shown and b"Searching" in shown


@pytest.mark.parametrize("as_json", [False, True])
def test_a_full_disk_loses_no_plan_and_the_same_folder_can_be_tried_again(optap_in, tmp_path, as_json):
    arguments = [*TUNE, "--max-error", "0.5", "-o", "new/run", *["--json"] * as_json]
    with full_disk(1000):
        result = optap_in(*arguments)
    assert result.exit_code == 2
    assert "new/run cannot be written: File too large" in result.stderr.splitlines()[-1]
    assert not (tmp_path / "new").exists()
    assert optap_in(*arguments).exit_code == 0
    saved = (tmp_path / "new" / "run" / "optap.yaml").read_text()
    if as_json:
        assert json.loads(result.stdout)["config"] == yaml.safe_load(saved)
    else:
        assert result.stdout.endswith(saved)


def test_the_function_returns_a_plan_that_it_could_not_save(tmp_path):
    with pytest.warns(optap.OptapWarning, match="call its save"), full_disk(1000):
        plan = tune(torch.nn.Linear(8, 8), torch.randn(4, 8), format="int8", out=tmp_path / "run")
    assert plan.save(tmp_path / "run").is_file()
    assert optap.features.RunFolder(tmp_path / "run").coverage().gaps == ()
    assert not list((tmp_path / "run").glob(".*"))
