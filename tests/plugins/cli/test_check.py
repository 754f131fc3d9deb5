import json

import pytest
from click.testing import CliRunner

from optap._cli import main
from optap.features import load_config

MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.unused = nn.Linear(4, 8), nn.Linear(8, 4), nn.Linear(4, 4)

    def forward(self, x):
        print("noise")
        return {"out": x + self.down(self.up(x).relu())}

def make():
    return Net(), torch.ones(2, 4)

def wrong():
    return Net(), torch.ones(2, 5)
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checked_net.py").write_text(MODEL)

    def check(text, *arguments):
        (tmp_path / "c.yaml").write_text(text)
        return CliRunner().invoke(main, ["check", "c.yaml", *arguments])

    return check


def operators(result):
    return [entry["operators"] for entry in json.loads(result.stdout)["entries"]]


def test_a_valid_config_is_listed_and_nothing_is_written(check, tmp_path):
    result = check("features:\n- stats\n- dump\nsinks: csv", "checked_net.py:make")
    assert result.exit_code == 0, result.output
    assert result.stdout.startswith(
        "c.yaml is valid: 2 entries, 1 sink.\nentry 0, stats (c.yaml:2): 4 operators"
    )
    assert "down/linear/0  activation weight output" in result.stdout
    assert {path.name for path in tmp_path.iterdir()} <= {"c.yaml", "checked_net.py", "__pycache__"}


def test_a_features_own_checks_run_without_a_model(check):
    result = check("features:\n- use: fake_quant\n  every: 2\n  format: mxfp5")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("optap: c.yaml:4: There is no dtype 'mxfp5'. Did you mean")


def test_it_shows_where_each_entry_really_acts_whatever_the_schedule(check):
    text = """features:
    - {use: stats, select: "/*", tensors: gradient, start: 100}
    - {use: fake_quant, format: int8, tensors: weight}
    - {use: keep_precision, select: up}
    - {use: probe, layers_only: true, tensors: output}
    """
    stats, quantized, kept, layers = operators(check(text, "checked_net.py:make", "--json"))
    assert stats == {"/relu/0": ["gradient"], "/add/0": ["gradient"]}
    assert quantized == {"down/linear/0": ["fprop:weight"]}
    assert (list(kept), list(layers)) == (["up/linear/0"], ["up/linear/0", "down/linear/0"])


def test_an_exemption_for_a_warm_up_does_not_hide_what_is_quantized_later(check):
    text = "features: [{use: keep_precision, stop: 10}, {use: fake_quant, format: int8}]"
    assert list(operators(check(text, "checked_net.py:make", "--json"))[1]) == [
        "up/linear/0",
        "down/linear/0",
    ]


def test_an_entry_that_acts_on_nothing_is_a_finding(check):
    result = check("features: [{use: stats, select: unused}]", "checked_net.py:make")
    assert (result.exit_code, "acts on NOTHING" in result.stdout) == (1, True)


def test_a_selector_that_matches_no_module_is_an_error_at_its_line(check):
    result = check("features:\n- use: stats\n  select: dwn", "checked_net.py:make")
    assert (result.exit_code, "c.yaml:3: 'dwn' selects nothing" in result.stderr) == (2, True)


def test_an_example_that_does_not_run_is_no_finding(check):
    result = check("features: stats", "checked_net.py:wrong")
    assert (result.exit_code, "failed on its example" in result.stderr) == (2, True)


def test_the_output_for_a_dialect_is_the_same_config_in_optaps_terms(check, tmp_path):
    text = """any:
      enabled: True
      layers: {layer_name_regex_pattern: ".*(up|down)"}
      LogTensorStats: {enabled: True, tensors: weight, stats: [cur_amax], freq: 5, colour: red}
    """
    result = check(text, "checked_net.py:make")
    assert (result.exit_code, "warning: c.yaml:4: 'colour'" in result.stderr) == (0, True)
    (tmp_path / "saved.yaml").write_text(result.stdout)
    keys = {"select": "re:.*(up|down)", "tensors": "weight", "stats": "amax", "every": 5, "layers_only": True}
    assert load_config(tmp_path / "saved.yaml") == load_config({"features": {"use": "stats", **keys}})


def test_an_entry_on_parameters_lists_those_that_get_a_gradient(check):
    result = check(
        "features: [{use: stats, select: '*.bias', tensors: [grad, state]}]", "checked_net.py:make"
    )
    assert result.exit_code == 0, result.output
    assert result.stdout.endswith("2 parameters\n    up.bias    grad state\n    down.bias  grad state\n")


def test_it_says_what_share_of_the_matrix_work_is_rounded(check):
    config = "features: [{use: fake_quant, format: int8}, {use: keep_precision, select: up}]"
    assert "fake_quant covers 50% of the model's matrix work." in check(config, "checked_net.py:make").stdout
    assert json.loads(check(config, "checked_net.py:make", "--json").stdout)["matrix_work"] == 0.5
