import functools
import math
import pickle
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optap_plugins.features.stats import measure as stats_measure
from optap_plugins.features.stats.measure import summarize
from optap_plugins.features.stats.summary import Stat, Summary
from stats_oracle import assert_stats

ALL = get_args(Stat)
INF, NAN = math.inf, math.nan


def spoiled(*values):
    x = torch.randn(40, 70)
    x.view(-1)[100 : 100 + 900 * len(values) : 900] = torch.tensor(values)
    return x


TENSORS = {
    "normal": lambda: torch.randn(5, 33, 70),
    "fp16 whose sum overflows": lambda: (torch.rand(40, 70) * 60000).half(),
    "bf16": lambda: torch.randn(40, 70).bfloat16(),
    "fp8": lambda: torch.randn(40, 70).to(torch.float8_e4m3fn),
    "mean far from zero": lambda: torch.randn(40, 70) + 3e6,
    "float64 mean far from zero": lambda: torch.randn(40, 70, dtype=torch.float64) + 1e8,
    "mean of a normalised tensor": lambda: torch.layer_norm(torch.randn(40, 70), [70]),
    "squares overflow": lambda: torch.randn(40, 70) * 1e30,
    "sums overflow": lambda: torch.rand(40, 70) * 3e38,
    "squares underflow": lambda: torch.randn(40, 70) * 1e-30,
    "subnormal": lambda: torch.randn(40, 70) * 1e-42,
    "float64 subnormal": lambda: torch.tensor([5e-324, 3e-310, 0, 1, 1e150], dtype=torch.float64),
    "powers of two": lambda: torch.tensor([0.125, 0.25, -0.25, 1, 2, 2 - 2**-23, 2.0**-149, 2.0**127]),
    "constant": lambda: torch.full((40, 70), 0.1),
    "zeros": lambda: torch.tensor([0.0, -0.0]).repeat(40, 35),
    "relu": lambda: torch.randn(40, 70).relu(),
    "nan": lambda: spoiled(NAN),
    "inf": lambda: spoiled(INF),
    "both infinities": lambda: spoiled(INF, -INF),
    "nan and inf": lambda: spoiled(INF, NAN, -INF),
    "all nan": lambda: torch.full((3, 4), NAN),
    "float64 nan and inf": lambda: spoiled(INF, NAN).double(),
    "int8 with its lowest value": lambda: torch.arange(-128, 128).to(torch.int8),
    "int64": lambda: torch.randint(-(2**62), 2**62, (40, 70)),
    "uint16": lambda: torch.randint(0, 60000, (40, 70)).to(torch.uint16),
    "bool": lambda: torch.rand(40, 70) > 0.5,
    "scalar": lambda: torch.tensor(-3.0),
    "long vector": lambda: torch.randn(3001),
    "transposed": lambda: torch.randn(70, 40).T,
    "strided": lambda: torch.randn(2, 80, 140)[:, ::2, 3::2],
    "expanded": lambda: torch.randn(1, 70).expand(40, 70),
    "channels last": lambda: torch.randn(2, 8, 9, 35).to(memory_format=torch.channels_last),
}


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(stats_measure, "_LARGEST_PIECE", 500)


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("name", TENSORS)
def test_every_statistic_matches_float64_and_the_tensor_is_unchanged(name, on_host, small_pieces):
    x = TENSORS[name]()
    before = x.double().clone()
    assert_stats(summarize(x, ALL, on_host=on_host).result(), [x])
    torch.testing.assert_close(x.double(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("stat", ALL)
def test_a_statistic_can_be_asked_for_alone(stat, small_pieces):
    for x in (torch.randn(40, 70), torch.randn(40, 70).half()):
        values = summarize(x, (stat,)).result()
        assert list(values) == [stat]
        assert_stats(values, [x])


def test_a_large_tensor_keeps_the_accuracy():
    x = torch.randn(1500, 1024) * 1e-2 + 1e3
    assert_stats(summarize(x, ("mean", "std", "l1_norm", "l2_norm")).result(), [x])


def test_values_worked_out_by_hand():
    x = torch.tensor([0.0, 0.125, -0.2, 4.0])
    stats = ("dynamic_range", "max_blockwise_dynamic_range", "zero_fraction", "histogram")
    assert summarize(x, stats, block_size=2).result() == {
        "dynamic_range": 5.0,
        "max_blockwise_dynamic_range": pytest.approx(math.log2(20)),
        "zero_fraction": 0.25,
        "histogram": {"-3": 2, "2": 1},
    }


@pytest.mark.parametrize("dims", [1, 2])
@pytest.mark.parametrize("block_size", [1, 7, 32, 10**9])
def test_a_last_short_block_is_a_block(block_size, dims, small_pieces):
    x = torch.randn(3, 13, 75)
    x[-1, -1, -1] = 1e-20
    values = summarize(x, ("max_blockwise_dynamic_range",), block_size=block_size, dims=dims).result()
    assert_stats(values, [x], block_size=block_size, dims=dims)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 40), st.sampled_from([0, 1e-20, 1, 1e20]), st.sampled_from([0, -5, 1e5])),
        min_size=1,
        max_size=5,
    ),
    st.randoms(use_true_random=False),
)
def test_merging_in_any_order_equals_one_pass(recipes, random):
    torch.manual_seed(0)
    tensors = [torch.randn(3), *(torch.randn(rows, 5) * scale + shift for rows, scale, shift in recipes)]
    parts = [summarize(x, ALL, on_host=random.random() < 0.5) for x in tensors]
    parts = [pickle.loads(pickle.dumps(part)) for part in parts]
    random.shuffle(parts)
    assert_stats(functools.reduce(Summary.merge, parts).result(), tensors)


def test_merging_leaves_both_sides_as_they_were():
    x, y = torch.randn(50), torch.randn(70) * 9
    a, b = summarize(x, ALL, on_host=False), summarize(y, ALL, on_host=False)
    a.merge(b)
    assert_stats(a.result(), [x])
    assert_stats(b.result(), [y])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64])
def test_nothing_is_read_back_from_a_device(dtype):
    # A meta tensor has no values, so any read-back would raise.
    part = summarize(torch.empty(5000, 5000, dtype=dtype, device="meta"), ALL)
    merged = part.merge(part)
    assert merged.count == 50_000_000
    assert merged.deviations.is_meta and merged.bins.is_meta and merged.block_range.is_meta


@pytest.mark.parametrize("name", TENSORS)
def test_an_accelerator_gives_the_same_without_a_sync(accelerator, count_syncs, name):
    x = TENSORS[name]().to(accelerator)
    with count_syncs() as counted:
        part = summarize(x, ALL)
        part = part.merge(part)
    assert counted.syncs == 0
    assert_stats(part.result(), [x, x])
