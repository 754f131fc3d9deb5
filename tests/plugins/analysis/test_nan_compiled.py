"""`find_nan` and ``optap nan`` find a NaN that only compiled code makes, or say that they have not looked."""

import json
import textwrap

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import optap
from compare_models import Apply
from miscompiling import Backend, after_aot_autograd, replacing, sin
from optap._cli import main
from optap_plugins.analysis import find_nan


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def model_with(backend):
    return torch.compile(nn.Sequential(nn.Linear(4, 4), Apply(sin)), backend=backend)


def nan_in_the_backward(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
        node.target = torch.ops.aten.log.default


def test_find_nan_names_the_operator_that_is_not_finite_when_compiled(tmp_path):
    report = find_nan(model_with(replacing(torch.sin, torch.log)), torch.randn(8, 4), out=tmp_path / "run")
    values = report.findings[0]["values"]
    assert (report.culprit, values["kind"], values["phase"]) == ("1/sin/0", "nan", "forward")
    assert values["compiled"] == {"backend": "Backend", "stage": "backend", "group": ["1/sin/0"]}
    assert "miscompiling.py" in values["source"] and "nan at 1/sin/0" in str(report)
    assert report.conclusions[0].address == "1/sin/0"
    assert [it["address"] for it in optap.read_records(tmp_path / "run")] == ["1/sin/0"]


def test_find_nan_passes_a_compiled_model_that_is_wrong_and_finite():
    backend = replacing(torch.sin, torch.cos)
    assert find_nan(model_with(backend), torch.randn(8, 4)).ok and backend.graphs == 1


@pytest.mark.long
def test_find_nan_checks_the_compiled_backward():
    report = find_nan(model_with(after_aot_autograd(nan_in_the_backward)), torch.randn(8, 4), loss=torch.sum)
    assert (report.culprit, report.findings[0]["values"]["phase"]) == ("1/sin/0", "backward")


def test_a_nan_that_eager_has_too_takes_no_compilation():
    backend = Backend()
    model = torch.compile(nn.Sequential(nn.Linear(4, 4), Apply(torch.log)), backend=backend)
    assert (find_nan(model, torch.randn(8, 4)).culprit, backend.graphs) == ("1/log/0", 0)


def test_a_compiler_that_fails_gives_no_all_clear():
    report = find_nan(model_with(Backend(lambda graph: 1 / 0)), torch.randn(8, 4))
    assert not report.ok and report.culprit is None
    assert str(report).startswith("Unknown") and "Compiled code was not checked" in str(report)
    assert report.conclusions[0].level == "warning" and "ZeroDivisionError" in str(report)


@pytest.mark.long
def test_a_nan_that_no_operator_shows_alone_is_still_a_finding():
    backend = replacing(torch.sin, torch.log)
    model, x = model_with(backend), torch.randn(8, 4)
    with torch.no_grad():
        model(x)
    backend.edit = lambda graph: None
    report = find_nan(model, x)
    assert (report.ok, report.culprit) == (False, None) and "stale" in str(report)


def test_an_infinity_that_a_flipped_choice_lets_in_is_a_finding():
    def share(x):
        return x / (torch.sin(x) >= x.sin())

    backend = replacing(torch.sin, lambda x: torch.sin(x) * (1 - 2e-7))
    model, x = torch.compile(Apply(share), backend=backend), torch.rand(8, 4) + 0.1
    assert model(x).isinf().any() and share(x).isfinite().all()
    assert not find_nan(model, x).ok


SCRIPT = """
    import sys, torch
    from miscompiling import Block, after_aot_autograd, replacing, sin

    def nan_in_the_backward(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
            node.target = torch.ops.aten.log.default

    backend = {
        "forward": replacing(torch.sin, torch.log),
        "backward": after_aot_autograd(nan_in_the_backward),
    }.get(sys.argv[1], "eager")
    activations = {"eager too": torch.log, "eager overflows": lambda x: x.abs() / 0}
    block = Block(activations.get(sys.argv[1], sin))
    if sys.argv[1] == "eager overflows":  # with no NaN after it
        block.forward = block.activation
    model = torch.compile(torch.nn.Sequential(block), backend=backend)
    for _ in range(2):
        model(torch.randn(4, 16, requires_grad=True)).sum().backward()
    print("went on")
"""


@pytest.fixture
def nan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    return lambda *words: CliRunner().invoke(main, ["nan", *words])


def test_the_command_says_that_compiled_code_was_not_checked_and_how_to(nan):
    result = nan("train.py", "forward")
    assert result.exit_code == 2 and "Unknown" in result.stdout
    assert "Compiled code was not checked" in result.stdout and "optap nan --compiled" in result.stdout


@pytest.mark.parametrize("phase", ["forward", pytest.param("backward", marks=pytest.mark.long)])
def test_the_command_names_the_compiled_operator(nan, phase, tmp_path):
    result = nan("--compiled", "--json", "-o", "run", "train.py", phase)
    (finding,) = json.loads(result.stdout)["findings"]
    assert (result.exit_code, finding["address"], finding["values"]["phase"]) == (1, "0/sin/0", phase)
    assert [it["address"] for it in optap.read_records(tmp_path / "run")] == ["0/sin/0"]


@pytest.mark.long
def test_stop_ends_the_script_at_the_compiled_graph(nan):
    result = nan("--compiled", "--stop", "train.py", "forward")
    assert result.exit_code == 1 and "nan at 0/sin/0" in result.stdout and "went on" not in result.stdout


def test_healthy_compiled_code_gets_an_all_clear_that_says_what_it_covers(nan):
    result = nan("--compiled", "train.py", "healthy")
    assert result.exit_code == 0 and "No NaN and no overflow in 2 calls of 1 compiled graph" in result.stdout
    assert "Nor was the backward of 2 calls" in result.stdout


@pytest.mark.long
@pytest.mark.parametrize("case", ["eager too", "eager overflows"])
def test_a_nan_that_eager_makes_too_is_not_the_compilers(nan, case):
    result = nan("--compiled", "train.py", case)
    assert result.exit_code == 2 and "not the compiler's" in result.stdout
