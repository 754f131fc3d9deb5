import pickle

import pytest
import torch
from torch import nn

import optap
from nan_cases import Apply, either_path  # noqa: F401
from optap_plugins.analysis import find_nan, nan
from repro_scripts import elements, run, script, stored  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("either_path")


def test_a_nan_is_shrunk_to_a_few_elements_with_the_bad_one(script):
    x = torch.rand(64, 300) + 1
    x[41, 17] = -2.5
    find_nan(Apply(lambda x: (x * 1).log().sum()), x).save_repro(script)
    status, output = run(script)
    assert (status, "expected: no element is NaN" in output) == (1, True)
    assert -2.5 in stored(script)["x0"] and elements(script) <= 8
    assert run(script, (".log()", ".abs().log()"))[0] == 0


def test_shrinking_keeps_the_nan_that_the_model_had(script):
    # The standard deviation of one element is NaN too, and the logarithm's zero is what must stay.
    x = torch.rand(32, 16)
    x[9] = 0
    find_nan(Apply(lambda x: nn.functional.normalize(x, eps=0.0)), x).save_repro(script)
    assert not stored(script)["x0"].any(-1).all()


def test_a_finding_in_backward(script):
    model = nn.Sequential(nn.Linear(16, 32), Apply(lambda x: (x.relu() * 1).sqrt()))
    report = find_nan(model, torch.randn(64, 16), loss=torch.sum)
    pickle.loads(pickle.dumps(report)).save_repro(script)
    assert run(script)[0] == 1 and "1/sqrt/0 (backward)" in script.read_text()
    assert run(script, ("x0.sqrt()", "x0.add(1e-6).sqrt()"))[0] == 0


def test_inputs_beyond_the_budget_are_kept_only_with_a_run_folder(script, monkeypatch, tmp_path):
    monkeypatch.setattr(nan, "_KEPT_MB", 0)
    model, x = Apply(lambda x: (x * 1).sqrt()), torch.zeros(4, requires_grad=True)
    with pytest.raises(optap.OptapError, match="to save memory. Pass out="):
        find_nan(model, x, loss=torch.sum).save_repro(script)
    find_nan(model, x, loss=torch.sum, out=tmp_path / "run").save_repro(script)
    assert run(script)[0] == 1


def test_an_overflow_keeps_its_autocast(script):
    linear = nn.Linear(64, 64)
    linear.weight.data *= 3e4
    model = Apply(torch.autocast("cpu", torch.float16)(linear.forward))
    find_nan(model, 3 * torch.randn(16, 64)).save_repro(script)
    assert run(script)[0] == 1
    assert run(script, ("torch.float16", "torch.bfloat16"))[0] == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clone().log_(),
        lambda x: torch.log(x, out=torch.empty_like(x)),
        lambda x: torch._foreach_log([x, x]),
    ],
    ids=["in place", "out", "list"],
)
def test_operators_that_write_or_take_lists(script, function):
    find_nan(Apply(function), torch.tensor([1.0, -1.0])).save_repro(script)
    assert run(script)[0] == 1


def test_a_value_that_came_from_outside_is_said_to(script):
    find_nan(nn.Linear(2, 2), torch.tensor([1.0, torch.nan])).save_repro(script)
    assert "it was made before this call" in script.read_text()


def test_no_finding_and_no_operator_give_no_script(script):
    with pytest.raises(optap.OptapError, match="there is no culprit"):
        find_nan(nn.Linear(2, 2), torch.ones(2)).save_repro(script)
    report = find_nan(Apply(lambda x: torch.from_numpy((x * 1).numpy() * float("nan"))), torch.ones(2))
    with pytest.raises(optap.OptapError, match="in which no operator was seen"):
        report.save_repro(script)
