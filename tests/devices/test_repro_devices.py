"""A reproducer runs the candidate's operators on its device, and the reference's on that of the reference."""

import pytest
import torch
from torch import nn

from compare_models import Apply, cast
from devices import tf32
from optap_plugins.analysis import compare, find_nan, save_run
from repro_scripts import run, script  # noqa: F401

# ruff: noqa: F811


@pytest.mark.parametrize("how", ["live", "saved", "backward"])
def test_a_wrong_kernel_shows_until_the_device_is_mended(sim, script, tmp_path, how):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)), torch.randn(8, 8)
    sim.settings.faults["gelu_backward" if how == "backward" else "gelu"] = lambda it: it.mul_(1.05)
    other = cast(model).to(sim.DEVICE)
    other = save_run(other, x.to(sim.DEVICE), tmp_path / "run") if how == "saved" else other
    assert run(compare(model, other, x, gradients=how == "backward").save_repro(script))[0] == 1
    sim.settings.faults.clear()
    assert run(script)[0] == 0


def test_tf32_is_switched_on_as_it_was_and_is_no_fault(sim, script):
    model, x = nn.Linear(32, 16), torch.randn(8, 32)
    sim.settings.faults["addmm"] = lambda it: it.mul_(1.05)
    with tf32(conv=False, matmul=True):
        result = compare(model, cast(model).to(sim.DEVICE), x)
    assert run(result.save_repro(script))[0] == 1
    assert 'fp32_precision(torch.backends.cuda.matmul, "tf32")' in script.read_text()
    sim.settings.faults.clear()
    assert run(script)[0] == 0


def test_a_nan_in_backward_on_a_device(accelerator, script):
    x = torch.zeros(4, 4, device=accelerator, requires_grad=True)
    find_nan(Apply(lambda x: (x * 1).sqrt()).to(accelerator), x, loss=torch.sum).save_repro(script)
    assert run(script)[0] == 1 and f'"{accelerator}"' in script.read_text()
