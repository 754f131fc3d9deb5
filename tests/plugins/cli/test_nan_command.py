import json
import subprocess
import sys
import textwrap

import pytest

import optap
from nan_cases import brief, line_at
from optap_plugins.analysis import replay_call

pytestmark = pytest.mark.slow

TRAINING = """
    import os, sys, torch
    from torch import nn

    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(4):
        output, target = model(torch.randn(16, 4)), torch.randn(16, 2)
        if str(step) in sys.argv:
            target[0] = output[0].detach()
        distance = (output - target).square().sum(-1).sqrt()
        loss = nn.L1Loss()(distance, torch.full((16,), -1.0))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print("finished", step)
    os.write(1, b"from native code")
    sys.exit(7 if "fail" in sys.argv else 0)
"""


@pytest.fixture
def nan(tmp_path):
    def run(*args, script=TRAINING):
        (tmp_path / "train.py").write_text(textwrap.dedent(script))
        command = [sys.executable, "-m", "optap", "nan", *args]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


@pytest.mark.long
def test_the_backward_of_a_loss_outside_the_model_is_named_once(nan, tmp_path):
    done = nan("--json", "--save", "-o", "run", "train.py", "1")
    result = json.loads(done.stdout)
    [finding] = result["findings"]
    assert (done.returncode, result["script_status"], result["models"]) == (1, 0, ["Sequential", "L1Loss"])
    assert (finding["model"], finding["step"], *brief([finding])) == (
        "script",
        1,
        ("/sqrt/0", "inf", "backward"),
    )
    assert line_at(finding["values"]["source"]).startswith("distance =")
    assert all(text in done.stderr for text in ("optap: inf at /sqrt/0", "finished 3", "from native code"))
    assert list(optap.read_records(tmp_path / "run")) == [finding]
    assert replay_call(tmp_path / "run" / finding["values"]["file"])[0][0].isinf()


@pytest.mark.long
def test_a_fault_on_every_step_is_recorded_once(nan, tmp_path):
    script = """
        import torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            torch.tensor(-1.0).sqrt()
            optimizer.step()
    """
    nan("-o", "run", "train.py", script=script)
    assert brief(optap.read_records(tmp_path / "run")) == [("/sqrt/0", "nan", "forward")]


def test_a_clean_script_keeps_its_output_and_its_status_and_leaves_no_files(nan, tmp_path):
    done = nan("train.py", "fail")
    assert done.returncode == 7
    assert "finished 3" in done.stdout and "No NaN and no overflow in Sequential, L1Loss" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_stop_ends_a_script_of_compiled_functions_at_its_first_finding(nan):
    script = """
        import torch
        x = torch.zeros(3)
        torch.compile(lambda x: (x - x.mean()) / x.std(), fullgraph=True)(x)
        print("went on")
    """
    done = nan("--stop", "train.py", script=script)
    assert done.returncode == 1
    assert "nan at /div/0 in script" in done.stdout and "train.py:4" in done.stdout
    assert "went on" not in done.stdout and "NonFiniteError" in done.stderr


@pytest.mark.long
def test_a_finding_is_shown_whatever_the_script_does_with_warnings_and_however_it_ends(nan):
    script = """
        import torch, warnings
        warnings.simplefilter("error")
        data = torch.tensor([[0.0, 1.0]]).log()
        torch.nn.Linear(2, 2)(data).softmax(-1)
        print("went on")
        raise KeyboardInterrupt
    """
    done = nan("train.py", script=script)
    assert done.returncode == 1
    assert "went on" in done.stdout and "inf at /log/0 in script" in done.stdout
    assert "optap: inf at /log/0" in done.stderr
