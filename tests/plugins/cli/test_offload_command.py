import importlib.util
import json

import pytest
import torch
from click.testing import CliRunner

from offloading import Spy, mlp
from optap._cli import main
from optap_plugins.cli.demo.offload import show
from optap_plugins.cli.demo.stage import Demo
from optap_plugins.cli.offload import relative_error

MODEL = """
import dataclasses
import torch

@dataclasses.dataclass
class Result:
    scores: torch.Tensor

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Linear(4, 3)

    def forward(self, x):
        print("chatter")
        return Result(self.body(x))

def make():
    return Net(), {"x": torch.randn(2, 4)}
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "offloaded_net.py").write_text(MODEL)
    return lambda *args: CliRunner().invoke(
        main, ["offload", f"{tmp_path / 'offloaded_net.py'}:make", "--repeats=1", *args]
    )


def test_error_and_speed_are_given_by_batch_size(run, tmp_path):
    result = run(
        "--backend=eager", "--sizes=1,9", "--submodule=body", f"--trace={tmp_path / 't.json'}", "--json"
    )
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], [row["batch"] for row in report["sizes"]]) == (0, True, [1, 9])
    assert all(row["error"] < 1e-6 and row["offloaded_ms"] > 0 for row in report["sizes"])
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == ["body/linear/0"] * 2


def test_a_wrong_backend_is_a_finding(run, register):
    class Doubling(Spy):
        def compile(self, graph, weights):
            def function(inputs):
                results = graph.function(inputs)
                results[0].to_tensor().mul_(2)
                return results

            return super().compile(type(graph)(graph.inputs, function=function), weights)

    register("backends", doubling=lambda: Doubling())
    result = run("--backend=doubling")
    assert result.exit_code == 1
    assert result.stdout.count("1.0e+00") == 3
    assert "above 0.0001 at batch 1, 3, 8" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sizes=0"], "positive numbers"),
        (["--option=threads"], "KEY=VALUE"),
        (["--strategy=strict", "--sizes=9"], "above max_batch=8"),
        (["--batch-axis=1"], "fails in PyTorch"),
        (["--trace=no/such/t.json"], "no folder"),
    ],
)
def test_bad_usage_exits_with_2(run, arguments, message):
    result = run("--backend=eager", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_error_counts_a_nan_and_ignores_equal_infinities():
    expected = torch.tensor([-torch.inf, 4.0, torch.nan])
    assert relative_error(torch.tensor([-torch.inf, 5.0, torch.nan]), expected) == 0.25
    assert relative_error(torch.tensor([-torch.inf, torch.nan, torch.nan]), expected) == torch.inf


def test_the_demo_shows_a_row_for_each_size(tmp_path, capsys):
    backend = "onnxruntime" if importlib.util.find_spec("onnxruntime") else "eager"
    show(mlp(), torch.randn(2, 4), Demo(tmp_path, 2), backend)
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.rstrip().endswith("x")]
    assert [row[0] for row in rows] == ["1", "4", "16", "17"]
    assert all(float(row[1]) < 1e-5 for row in rows)
