"""The simulated device behaves as CUDA does where other tests rely on that. Most of these run on CUDA too."""

import copy

import pytest
import torch
from torch import nn

from devices import tf32


def test_a_training_step_gives_the_values_of_the_cpu(accelerator):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GELU(), nn.LayerNorm(6), nn.Linear(6, 2))
    moved, x = copy.deepcopy(model).to(accelerator), torch.randn(3, 2, 8)
    model(x).square().sum().backward()
    moved(x.to(accelerator)).square().sum().backward()
    for ours, theirs in zip(moved.parameters(), model.parameters(), strict=True):
        assert ours.grad.device == accelerator
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)


def test_what_belongs_to_the_host_is_refused(accelerator):
    x = torch.ones(2, device=accelerator)
    assert (x + torch.tensor(1.0)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(2, device=accelerator, generator=torch.Generator())


def test_the_device_has_a_generator_of_its_own(accelerator):
    torch.manual_seed(1)
    host_state, first = torch.get_rng_state(), torch.rand(4, device=accelerator).tolist()
    assert torch.equal(torch.get_rng_state(), host_state)
    assert torch.rand(4).tolist() != first
    torch.manual_seed(1)
    assert torch.rand(4, device=accelerator).tolist() == first


@pytest.mark.parametrize(
    ("function", "syncs"),
    [
        (lambda x: (x * 2).softmax(0).view(2, 2).T.contiguous(), 0),
        (lambda x: x.sum().item(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero().cpu(), 2),
        (lambda x: torch.ones(4).to(x.device), 1),
    ],
)
def test_syncs_are_counted(accelerator, count_syncs, function, syncs):
    x = torch.ones(4, device=accelerator)
    with count_syncs() as counted:
        function(x)
    assert counted.syncs == syncs


def test_on_device_moves_what_the_test_makes_and_nothing_else(on_device):
    assert torch.ones(1).device == nn.Linear(1, 1).weight.device == on_device
    assert torch.ones(1, device="cpu").is_cpu
    assert torch.nn.init.torch.ones(1).is_cpu  # as any library sees torch


def test_tf32_follows_the_switch(sim):
    x = torch.full((1, 1), 1 + 2**-12, device=sim.DEVICE)
    with tf32(conv=False, matmul=True):
        assert (x @ torch.ones_like(x)).item() == 1
    assert (x @ torch.ones_like(x)).item() == 1 + 2**-12


def test_a_graph_computes_only_when_it_is_replayed(sim):
    x, total = torch.ones(2, device=sim.DEVICE), torch.zeros(2, device=sim.DEVICE)
    with sim.capture() as graph:
        y = x * 2
        total += y
        with pytest.raises(RuntimeError, match="capturing"):
            y.tolist()
    assert y.isnan().all() and total.tolist() == [0, 0]
    x.fill_(3)
    graph.replay()
    graph.replay()
    assert (y.tolist(), total.tolist()) == ([6, 6], [12, 12])


def test_a_test_can_take_away_a_dtype_or_memory_and_spoil_a_kernel(sim):
    x = torch.ones(4, device=sim.DEVICE)
    sim.settings.missing_dtypes = (torch.float64,)
    sim.settings.has_room = lambda tensor: tensor.numel() <= 4
    sim.settings.faults["neg"] = torch.Tensor.zero_
    with pytest.raises(TypeError, match="float64"):
        x.double()
    with pytest.raises(torch.OutOfMemoryError):
        x.repeat(2)
    assert x.neg().tolist() == [0] * 4
