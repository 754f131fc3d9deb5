"""How often the host waits for an accelerator. No count may grow with the number of operators."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import optap
from nan_cases import brief, run
from optap.features import TENSORS
from optap.features.results._step_results import RecordKey
from optap.provisional import StepBuffer
from optap_plugins.features.stats.measure import summarize
from tapping import watch

STATS = ("min", "max", "mean", "std", "l1_norm", "l2_norm", "dynamic_range", "nan_count", "histogram")
FORMATS = ["fp8_e4m3", "mxfp8", "mxfp4", "nvfp4", "int8(affine=true)", "int4(rounding=stochastic)", "bf16"]
NONFINITE = {"use": "nonfinite", "action": "record"}
depths = pytest.mark.parametrize("depth", [1, 4])


class Layer(nn.Module):
    """Attention without heads. `masking` is how its scores get their -inf, if they do."""

    def __init__(self, masking):
        super().__init__()
        self.norm, self.proj, self.masking = nn.LayerNorm(8), nn.Linear(8, 8), masking
        self.register_buffer("mask", torch.full((4, 4), -math.inf).triu(1))

    def forward(self, x):
        y = self.proj(self.norm(x))
        scores = y @ y.T
        if self.masking == "added":
            scores = scores + self.mask
        elif self.masking == "filled":
            scores = scores.masked_fill(self.mask < 0, -math.inf)
        return x + (scores.softmax(-1) @ y).relu_()


def layers(depth, device, masking=None):
    model = nn.Sequential(*(Layer(masking) for _ in range(depth)))
    return model.to(device), torch.randn(4, 8).to(device)


def syncs_of_a_step(count_syncs, model, x, *entries):
    """The syncs of a step of two micro-batches, and its records."""
    with optap.attach(model, {"features": list(entries)}) as tap, count_syncs() as counted:
        for _ in range(2):
            model(x).sum().backward()
        tap.step()
    return counted.syncs, tap.records


def test_hooks_and_the_graph_never_wait(accelerator, count_syncs):
    model, x = layers(2, accelerator)
    with count_syncs() as counted:
        with optap.attach(model) as tap:
            seen = watch(tap)
            model(x).sum().backward()
        optap.trace(model, x)
    assert seen and counted.syncs == 0


@depths
@pytest.mark.parametrize(
    "entry",
    [
        {"use": "stats", "stats": STATS, "tensors": TENSORS},
        {"use": "stats", "stats": ["max_blockwise_dynamic_range", "zero_fraction"]},
        {"use": "quant_stats", "formats": FORMATS},
    ],
    ids=["stats", "block stats", "quant_stats"],
)
def test_measuring_waits_once_a_step(accelerator, count_syncs, depth, entry):
    syncs, records = syncs_of_a_step(count_syncs, *layers(depth, accelerator), entry)
    assert records and syncs == 1


@pytest.mark.parametrize("format", [*FORMATS, "fp8_e4m3(scaling=delayed)"])
def test_fake_quant_never_waits(accelerator, count_syncs, format):
    entry = {"use": "fake_quant", "format": format, "gemms": ["fprop", "dgrad", "wgrad"]}
    assert syncs_of_a_step(count_syncs, *layers(2, accelerator), entry) == (0, [])


@depths
def test_nonfinite_waits_once_for_each_healthy_forward_and_backward(accelerator, count_syncs, depth):
    assert syncs_of_a_step(count_syncs, *layers(depth, accelerator), NONFINITE) == (4, [])


@depths
@pytest.mark.parametrize("masking", ["added", "filled"])
def test_masks_cost_a_few_reads_for_all_layers(accelerator, count_syncs, depth, masking):
    # A forward reads the results' ranges, the operands' ranges, and twice for the counts.
    assert syncs_of_a_step(count_syncs, *layers(depth, accelerator, masking), NONFINITE) == (10, [])


def test_an_overflow_beside_a_mask_is_still_found(device):
    mask, scores = torch.tensor([[-math.inf, -4e4]]).half().to(device), torch.full((2, 2), -4e4).half()
    assert run(torch.add, scores.to(device) * 0, mask) == []
    assert brief(run(torch.add, scores.to(device), mask)) == [("/add/0", "overflow", "forward")]


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_nan_costs_a_few_reads_however_far_it_spreads(accelerator, count_syncs, phase):
    class Fault(nn.Module):
        def forward(self, x):
            return (x - 100).log() if phase == "forward" else x + (x * 0).sqrt()

    counts = set()
    for depth in (1, 4):
        model, x = layers(2 * depth, accelerator)
        model.insert(depth, Fault())
        syncs, records = syncs_of_a_step(count_syncs, model, x, NONFINITE)
        on_cpu = copy.deepcopy(model).cpu()
        on_cpu.zero_grad()
        assert brief(records) == brief(syncs_of_a_step(count_syncs, on_cpu, x.cpu(), NONFINITE)[1]) != []
        counts.add(syncs)
    assert len(counts) == 1 and counts.pop() <= 16


class Total:
    """A plugin's partial, which keeps a tensor and has no ``on_host``."""

    def __init__(self, total):
        self.total = total

    def merge(self, other):
        return Total(self.total + other.total)

    def result(self):
        return {"total": self.total}


def to_send(tensors, partial_of):
    """What one of two ranks sends for a step."""
    buffer = StepBuffer(0, merges_with=(0, 1))
    for place, tensor in enumerate(tensors):
        buffer.accumulate(RecordKey(0, "stats", 0, None, f"/add/{place}"), partial_of(tensor))
    return buffer.drain(0)


@pytest.mark.parametrize("kind", ["stats", "plugin"])
def test_a_device_gives_other_ranks_no_more_to_unpack_than_the_cpu(accelerator, monkeypatch, kind):
    partial_of = (lambda x: summarize(x, STATS)) if kind == "stats" else (lambda x: Total(x.sum()))
    monkeypatch.setattr(Total, "__module__", "tapping")  # which pickle can import, unlike a test
    monkeypatch.setattr("tapping.Total", Total, raising=False)
    tensors = torch.arange(50 * 4.0).view(50, 4)
    ours, theirs = (to_send(tensors.to(device), partial_of) for device in (accelerator, "cpu"))
    assert len(pickle.dumps(ours)) <= 1.02 * len(pickle.dumps(theirs))
    ours.add(pickle.loads(pickle.dumps(ours)))
    theirs.add(pickle.loads(pickle.dumps(theirs)))
    for found, expected in zip(ours.partial_records(), theirs.partial_records(), strict=True):
        assert found["values"].pop("histogram", None) == expected["values"].pop("histogram", None)
        assert found["values"] == pytest.approx(expected["values"], rel=1e-12)
