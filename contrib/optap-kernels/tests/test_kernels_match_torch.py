"""The kernels give what optap's torch path gives: formats bit for bit, and statistics to 1e-12."""

import math
import os
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optap
import optap_plugins.testing
from optap_kernels import _formats, _threads
from optap_plugins.analysis import diff
from optap_plugins.features.stats.summary import Stat

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
MX = ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "mxint8"]
SCALED = ["fp8_e4m3", "fp8_e5m2", "int8", "int4"]
# KERNEL_EXAMPLES=20000 is a long run, which also draws other cases each time.
EXAMPLES = os.environ.get("KERNEL_EXAMPLES")
cases = settings(max_examples=int(EXAMPLES or 200), derandomize=not EXAMPLES, deadline=None, database=None)


class TestConformance(optap_plugins.testing.KernelSuite):
    name = "numba"


suite = TestConformance()


@pytest.fixture(autouse=True, scope="module")
def _also_the_slow_layouts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_formats, "_SMALL_TENSOR", 1 << 20)
        yield


def draw_values(recipe, count, dtype, exponent):
    noise = torch.randn(count, dtype=torch.float64)
    match recipe:
        case "any bits":
            return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)
        case "finite bits":
            return draw_values("any bits", count, dtype, exponent).nan_to_num(0.0)
        case "ties":  # Values of a few bits lie on a format's grid, or halfway between two of its points.
            noise = torch.randint(-64, 65, (count,)) * 2.0 ** torch.randint(-9, 1, (count,)).double()
        case "wide":
            noise *= 2.0 ** torch.randint(-40, 1, (count,)).double()
        case "sparse":
            noise *= torch.rand(count) < 0.03
        case "far from zero":
            noise += 10.0 ** torch.randint(5, ()).item()
        case "constant":
            noise[:] = noise[0].item()
    largest = torch.finfo(dtype).max
    return (noise * 2.0**exponent).clamp(-largest, largest).to(dtype)


@st.composite
def tensors(draw):
    torch.manual_seed(draw(st.integers(0, 2**32)))
    dtype = draw(st.sampled_from(DTYPES))
    long = st.one_of(st.integers(1, 70), st.sampled_from([32, 64, 96, 1023, 1024, 1025, 2100, 4096, 4131]))
    shape = draw(
        st.permutations([draw(long), *draw(st.lists(st.sampled_from([1, 2, 5, 16, 35]), max_size=2))])
    )
    if math.prod(shape) > 200_000:
        shape = shape[:2]
    low, high = (-27, 16) if dtype is torch.float16 else (-152, 128)
    exponent = draw(st.one_of(st.just(0), st.integers(low, high), st.integers(low, low + 30), st.just(high)))
    recipes = ["normal", "any bits", "finite bits", "ties", "wide", "sparse", "far from zero", "constant"]
    flat = draw_values(draw(st.sampled_from(recipes)), math.prod(shape), dtype, exponent)
    info = torch.finfo(dtype)
    specials = [
        math.nan,
        math.inf,
        -math.inf,
        0.0,
        -0.0,
        info.max,
        -info.max,
        info.tiny,
        info.tiny * info.eps,
    ]
    for special in draw(st.one_of(st.just([]), st.lists(st.sampled_from(specials), max_size=3))):
        flat[torch.randint(len(flat), ())] = special
    x = flat.view(shape)
    match draw(st.sampled_from(["dense", "dense", "gaps", "offset", "expanded"])):
        case "gaps":
            x = x[..., ::2]
        case "offset":
            x = x[len(x) // 2 :]
        case "expanded":
            x = x.expand(2, *shape)
    return x.permute(draw(st.permutations(range(x.dim()))))


blocks = st.sampled_from([1, 3, 8, 12, 16, 32, 40, 128, 1024, 1032, 1500])
formats = st.one_of(
    st.tuples(st.sampled_from([*MX, "nvfp4", *SCALED]), st.just({})),
    st.tuples(st.just("nvfp4"), st.fixed_dictionaries({}, optional={"block_size": blocks})),
    st.tuples(
        st.sampled_from(MX),
        st.fixed_dictionaries(
            {"scaling": st.sampled_from(["floor", "rceil"])}, optional={"block_size": blocks}
        ),
    ),
    st.tuples(
        st.sampled_from(SCALED), st.just({"scaling": "row"}) | st.fixed_dictionaries({"block_size": blocks})
    ),
)
FUSED = [stat for stat in get_args(Stat) if stat != "max_blockwise_dynamic_range"]


@cases
@given(tensors(), formats)
def test_a_round_trip_has_the_same_bits(x, format):
    assert suite.check_round_trip(x, format[0], **format[1])


@cases
@given(tensors(), formats)
def test_the_rounding_error_is_the_same(x, format):
    assert suite.check_quant_error(x, format[0], **format[1])


@cases
@given(tensors(), st.just(FUSED) | st.lists(st.sampled_from(FUSED), min_size=1, unique=True))
def test_the_statistics_are_the_same(x, stats):
    assert suite.check_summary(x, tuple(stats))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    assert suite.check_summary(x) and suite.check_summary(x[x.isfinite()])
    for values in (x.view(-1, 64), x[torch.randperm(len(x))].view(-1, 64)):
        for name in (*MX, "nvfp4"):
            assert suite.check_round_trip(values, name)
        # These scales are no powers of two, so the results need rounding to 16 bits.
        assert suite.check_round_trip(values, "int8", block_size=8)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_any_number_of_threads_gives_the_same(threads, monkeypatch):
    monkeypatch.setattr(_threads, "ELEMENTS_PER_THREAD", 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x = torch.randn(75, 1100) * torch.logspace(-3, 3, 75).unsqueeze(1)
    spoilt = x.clone()
    spoilt[-1, -1], spoilt[40, 0] = math.nan, math.inf
    for tensor in (x, x.T, x.bfloat16(), x[:, ::2], x + 1e6, spoilt, spoilt.T):
        assert suite.check_summary(tensor)
        for name in ("mxfp4", "nvfp4", "int8"):
            assert suite.check_round_trip(tensor, name) and suite.check_quant_error(tensor, name)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [1, 7, 33, 1025])
def test_nothing_beyond_a_tensor_counts(dtype, length):
    around = torch.full((3 * length + 64,), math.nan, dtype=dtype)
    x = around[31 : 31 + 3 * length].view(3, length).normal_()
    for tensor in (x, x.T):
        assert suite.check_summary(tensor)
        assert suite.check_round_trip(tensor, "mxfp4") and suite.check_quant_error(tensor, "nvfp4")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mxfp4", {"rounding": "stochastic", "seed": 1}),
        ("nvfp4", {"block_size": (16, 16)}),
        ("nvfp4", {"hadamard": 16}),
        ("mxfp4", {"hadamard": 32}),
        ("int8", {"block_size": 16, "hadamard": 16}),
        ("fp8_e4m3", {"scaling": "delayed"}),
        ("fp8_e4m3", {"margin": 1}),
        ("int8", {"affine": True}),
        ("float", {"mantissa_bits": 3}),
    ],
)
def test_other_options_are_left_to_torch(name, options):
    x = torch.randn(32, 32)
    assert not suite.check_round_trip(x, name, **options)
    assert not suite.check_quant_error(x, name, **options)


def test_a_large_tensor_of_short_rows_is_left_to_torch():
    x = torch.randn(400_000, 3)
    assert not suite.check_round_trip(x, "mxfp4") and not suite.check_quant_error(x.T, "mxfp4")


def test_other_dtypes_are_left_to_torch():
    assert not suite.check_summary(torch.randn(9).double())
    assert not suite.check_summary(torch.arange(9))
    assert not suite.check_round_trip(torch.randn(9).double(), "mxfp4")


@cases
@given(st.integers(1, 200), st.sampled_from([1, 15, 16, 33, 1023, 1024, 1025, 2100]), st.sampled_from(DTYPES))
def test_sketches(height, width, dtype):
    torch.manual_seed(height)
    assert suite.check_sketch(torch.randn(height, width).to(dtype))


def test_sketches_in_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(_threads, "ELEMENTS_PER_THREAD", 1)
    assert suite.check_sketch(torch.randn(301, 1100))


def test_runs_recorded_with_and_without_the_kernels_are_equal(tmp_path):
    torch.compiler.reset()  # diff gives no all-clear for a process that has compiled anything

    def record(name, blocked):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(200, 130), torch.nn.Tanh(), torch.nn.Linear(130, 150))
        optimizer = torch.optim.AdamW(model.parameters())
        config = {"features": [{"use": "record"}], "block": blocked}
        with optap.attach(model, config, out=tmp_path / name) as tap:
            for _ in range(2):
                optimizer.zero_grad()
                model(torch.randn(4, 50, 200)).square().mean().backward()
                optimizer.step()
                tap.step()
        return tap.records

    assert record("fused", []) != record("torch", ["optap-kernels"])  # the sums round otherwise
    assert diff(tmp_path / "fused", tmp_path / "torch").ok
    assert diff(tmp_path / "fused", tmp_path / "torch", exact=True).ok
