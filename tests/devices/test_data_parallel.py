"""The replicas of ``nn.DataParallel`` are tapped, and count as micro-batches do."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import optap
from data_parallel import over
from format_oracle import reference
from optap.features import TENSORS
from optap_plugins.autotap import ScriptObserver
from tapping import Lambda

STATS = {"use": "stats", "tensors": TENSORS, "stats": ["min", "std", "l1_norm", "histogram"]}
ENTRIES = {
    "stats": [STATS],
    "quant_stats": [{"use": "quant_stats", "formats": ["mxfp4", "int8"]}],
    "fake_quant": [
        {"use": "fake_quant", "format": "fp8_e4m3(scaling=delayed)", "gemms": ["fprop", "dgrad", "wgrad"]},
        {"use": "quant_stats"},
    ],
}


class Net(nn.Module):
    """It has a tied weight, slices of a weight, a child's weight in the parent, and a torch hook."""

    def __init__(self, checkpointed=False):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 16, bias=False)
        self.b.weight, self.checkpointed = self.a.weight, checkpointed
        self.a.register_forward_hook(lambda module, args, output: output * 2)

    def forward(self, x):
        x = checkpoint(self.a, x, use_reentrant=False) if self.checkpointed else self.a(x)
        first, second = self.c.weight[:8], self.c.weight[8:]
        return F.linear(self.b(x * 3).tanh(), first) + F.linear(x, second)


def by_site(records):
    sites = {(r["step"], r["entry"], r["address"], r["tensor"], r.get("gemm")): r["values"] for r in records}
    assert sites and len(sites) == len(records)
    return sites


@pytest.mark.parametrize("use", ENTRIES)
@pytest.mark.parametrize(("checkpointed", "attach_to"), [(False, "wrapper"), (True, "model")])
def test_the_records_and_gradients_are_those_of_micro_batches(device, use, checkpointed, attach_to):
    model, x = Net(checkpointed), torch.randn(6, 8)
    twin, parallel = copy.deepcopy(model), over("cpu", device, "cpu")(model)
    config = {"features": ENTRIES[use]}
    with optap.attach(model if attach_to == "model" else parallel, config) as tap:
        for step in range(2):
            parallel(x + step).square().sum().backward()
            tap.step()
    with optap.attach(twin, config) as plain:
        for step in range(2):
            for part in x.chunk(3):
                twin(part + step).square().sum().backward()
            plain.step()
    found, expected = by_site(tap.records), by_site(plain.records)
    assert found.keys() == expected.keys()
    for site, values in expected.items():
        for name in ("histogram", "format"):
            assert found[site].pop(name, None) == values.pop(name, None), site
        assert found[site] == pytest.approx(values, rel=1e-5), site
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_each_replica_is_quantized_and_its_weight_counts_once(device, with_gradients):
    model, x = nn.Linear(32, 4, bias=False), torch.randn(4, 32)
    stats = {"use": "stats", "tensors": ["weight", "activation"], "stats": ["l1_norm"]}
    config = {"features": [stats, {"use": "fake_quant", "format": "mxfp4"}]}
    with optap.attach(model, config) as tap, torch.set_grad_enabled(with_gradients):
        y = over("cpu", device)(model)(x)
    torch.testing.assert_close(y, reference(x, "mxfp4") @ reference(model.weight.detach(), "mxfp4").T)
    norms = {"activation": x.abs().sum().item(), "weight": model.weight.abs().sum().item()}
    assert {r["tensor"]: r["values"]["l1_norm"] for r in tap.records} == pytest.approx(norms)


@pytest.mark.parametrize("fault", [None, "overflow", "weight"])
def test_nonfinite_finds_a_fault_of_any_replica(device, fault):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(4, 2)
    nn.init.constant_(model[0].weight, torch.nan if fault == "weight" else 2)
    x[-1] = 3e38 if fault == "overflow" else 1
    with optap.attach(model, {"features": [{"use": "nonfinite", "action": "record"}]}) as tap:
        over("cpu", device)(model)(x).sum().backward()
    found = {(r["address"], r["values"]["kind"]) for r in tap.records}
    assert found == ({("0/linear/0", fault)} if fault else set())


def test_an_unedited_script_is_tapped(device):
    model, x = nn.Linear(4, 4), torch.randn(4, 4)
    parallel, optimizer = over("cpu", device)(model), torch.optim.SGD(model.parameters(), lr=0.1)
    config = {"features": [{"use": "stats", "tensors": ["activation"], "stats": ["l1_norm"]}]}
    with optap.Tap(config) as tap, ScriptObserver(tap, step_on="backward"):
        for _ in range(2):
            parallel(x).sum().backward()
            optimizer.step()
    found = [(r["step"], r["model"], r["address"], r["values"]["l1_norm"]) for r in tap.records]
    assert found == [(step, "Linear", "/linear/0", pytest.approx(x.abs().sum().item())) for step in (0, 1)]


def test_replicas_are_freed_without_the_garbage_collector():
    model, replicas = nn.Linear(4, 4), []
    model.register_forward_pre_hook(lambda module, args: replicas.append(weakref.ref(module)))
    gc.disable()
    try:
        with optap.attach(model, {"features": [STATS]}):
            over("cpu", "cpu")(model)(torch.randn(4, 4)).sum().backward()
            assert [replica() for replica in replicas] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("earlier_nodes", range(3))
def test_an_input_from_another_thread_is_not_taken_for_the_calls_own_result(earlier_nodes):
    """Each thread numbers its autograd nodes from 0."""
    leaf = torch.tensor([1.0, 2.0], requires_grad=True)
    model = Lambda(lambda _, x: x[:1])

    def make_input():
        return [leaf * 1 for _ in range(earlier_nodes + 1)][-1]

    def in_new_thread(function, *args):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *args).result()

    entry = {"use": "stats", "tensors": ["gradient", "dgrad"], "stats": ["l1_norm"]}
    with optap.attach(model, {"features": [entry]}) as tap:
        x = in_new_thread(make_input)
        (in_new_thread(model, x).sum() * 3 + x.sum()).backward()
    assert {r["tensor"]: r["values"]["l1_norm"] for r in tap.records} == {"gradient": 3, "dgrad": 3}
