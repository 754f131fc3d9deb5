import json
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

import optap
from optap._cli import main
from optap_plugins.cli.demo import compare as demo_step
from optap_plugins.cli.demo.stage import Demo

SOURCE = """
import torch

def make(eps=1e-5):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16, eps), torch.nn.Linear(16, 2))
    model.register_forward_pre_hook(lambda *_: print("running"))
    return model.eval(), torch.randn(4, 8)

def ported():
    return make(1e-2)

def broken():
    return torch.nn.Linear(3, 3), None
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "compared.py").write_text(SOURCE)
    (tmp_path / "int8.yaml").write_text("features: [{use: fake_quant, format: int8}]")
    return lambda *words: CliRunner().invoke(main, ["compare", "compared.py:make", *words])


@pytest.mark.parametrize(
    "words", [["--candidate-dtype", "bf16", "--gradients"], ["--autocast", "bf16"], ["--backend", "eager"]]
)
def test_rounding_exits_with_0(run, words):
    result = run(*words)
    assert (result.exit_code, result.stdout[:10]) == (0, "No culprit")


def test_a_culprit_exits_with_1_and_json_is_all_of_stdout(run):
    result = run("compared.py:ported", "--candidate-dtype", "bf16", "--json", "-o", "out")
    data = json.loads(result.stdout)
    assert (result.exit_code, data["culprit"], data["finding"]["reason"]) == (1, "1/layer_norm/0", "option")
    assert [row["dtype"] for row in data["rows"]] == ["bfloat16"] * 3
    assert len(list(optap.read_records("out"))) == 4


@pytest.mark.parametrize("words", [["int8.yaml"], ["-c", "int8.yaml"]])
def test_a_config_is_a_candidate(run, words):
    assert run(*words).stdout.startswith("Culprit: 0/linear/0")
    result = run(*words, "--exclude", "0", "--all")
    assert result.stdout.startswith("Culprit: 2/linear/0")
    assert "1/layer_norm/0" in result.stdout


@pytest.mark.slow
def test_a_run_saved_by_another_process_is_a_candidate(run):
    words = "compare compared.py:ported --dtype bf16 --save there".split()  # noqa: SIM905
    subprocess.run([sys.executable, "-m", "optap", *words], check=True, timeout=120, capture_output=True)
    result = run("there")
    assert (result.exit_code, result.stdout.splitlines()[0]) == (1, "Culprit: 1/layer_norm/0")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--dtype", "bf16"], "nothing to compare"),
        (["nowhere"], "no config file and no saved run"),
        (["int8.yaml", "--candidate-dtype", "bf16"], "is no MODEL"),
        (["--save", "there", "--backend", "eager"], "records MODEL alone"),
        (["--autocast", "bf16", "--option", "a=1"], "needs --backend"),
        (["compared.py:broken"], "shapes cannot be multiplied"),
    ],
)
def test_mistakes_exit_with_2(run, words, message):
    result = run(*words)
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_demo_finds_the_fault_that_it_plants(tmp_path, capsys):
    demo_step.run(Demo(tmp_path, 2))
    said = " ".join(capsys.readouterr().out.split())
    assert "first copy: none. Of the second: blocks.1.attn_norm/layer_norm/0." in said


class Sums:
    """A loader whose model takes its softmax across the batch, unless it is ``sums:apart``."""

    def load(self, what, *, dtype, meta):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Softmax(-1 if what == "apart" else 0))
        return model.append(torch.nn.Dropout(0.5 * (what == "random"))), torch.randn(4, 8)


class SumsInTwoWays(Sums):
    def two_ways(self, model, example, *, against):
        if against != "batch":
            raise optap.ConfigError(f"There is no {against} here.")
        return lambda model, x: torch.cat([model(it) for it in x.split(2)]), lambda model, x: model(x)


@pytest.fixture
def loaders():
    class Plugin:
        @optap.hookimpl
        def optap_register_model_loaders(self, register):
            register("sums", SumsInTwoWays)
            register("plain", Sums)

    name = optap.plugins.register(Plugin())
    yield
    optap.plugins.unregister(name)


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("sums:apart --against batch", 0, "No culprit"),
        ("sums:mixed --against batch", 1, "Culprit: 1/softmax/0"),
        ("sums:mixed --against batch --strict", 1, "bit for bit"),
        ("sums:random --against batch", 2, "No verdict"),
        ("sums:apart --against cache", 2, "There is no cache here"),
        ("plain:apart --against batch", 2, "the loader 'plain' has none"),
        ("missing.py:make --against batch", 2, "a factory has none"),
        ("sums:apart --against batch --backend eager", 2, "cannot go with --backend"),
    ],
)
def test_against_calls_the_model_in_the_two_ways_of_its_loader(loaders, words, status, said):
    result = CliRunner().invoke(main, ["compare", *words.split()])
    assert result.exit_code == status, result.output
    assert said in " ".join(result.output.split())


def test_a_model_of_torch_modules_alone_has_no_source_line(run):
    rows = json.loads(run("compared.py:ported", "--json").stdout)["rows"]
    assert [row["source"] for row in rows] == [None] * 3


def test_compile_takes_the_backend_for_the_compilers(run, tmp_path):
    # With a hook that prints, torch 2.11 compiles nothing of a Sequential.
    (tmp_path / "compared.py").write_text(SOURCE.replace('print("running")', "None"))
    result = run("--compile", "--backend", "eager", "--json")
    assert (result.exit_code, json.loads(result.stdout)["compiled"]["backend"]) == (0, "eager")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--dynamic", "--autocast", "bf16"], "need --compile"),
        (["--compile", "-c", "int8.yaml"], "cannot go with --config"),
        (["--compile", "int8.yaml"], "cannot be compiled"),
        (["--compile", "--mode", "max-autotune", "--option", "a=1"], "not both"),
        (["--compile", "--backend", "inductr"], "Did you mean 'inductor'"),
    ],
)
def test_options_that_do_not_go_with_compile(run, words, message):
    result = run(*words)
    assert result.exit_code == 2 and message in result.stderr
