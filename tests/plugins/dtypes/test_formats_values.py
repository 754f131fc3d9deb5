"""The formats' values, against gfloat, ml_dtypes and the definitions."""

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import formats
from hypothesis import given, settings
from hypothesis import strategies as st

import optap
from format_oracle import ELEMENTS, MX, assert_same_bits, finite_bfloat16, reference, saturated

BF16 = finite_bfloat16()
INF, NAN = float("inf"), float("nan")
FP8_AND_INTEGERS = ["fp8_e4m3", "fp8_e5m2", "int8", "int4"]


def both_ways(tensor, name, **options):
    """The round trip, once it is known to equal the decoded encoding."""
    format = optap.plugins.create("dtype", name, **options)
    result = optap.fake_quantize(tensor, format)
    assert_same_bits(format.encode(tensor).decode(), result)
    return result


def as_tensor(array):
    return torch.from_numpy(np.asarray(array, np.float32))


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8_e4m3", ml_dtypes.float8_e4m3fn), ("fp8_e5m2", ml_dtypes.float8_e5m2)]
)
def test_fp8_elements_and_codes_equal_ml_dtypes_on_all_bfloat16_values(name, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    expected = BF16.numpy().clip(-largest, largest).astype(dtype)
    assert_same_bits(both_ways(BF16, name, scaling="none"), as_tensor(expected))
    codes = optap.plugins.create("dtype", name, scaling="none").encode(BF16).codes
    assert np.array_equal(codes.view(torch.uint8).numpy(), expected.view(np.uint8))


@pytest.mark.parametrize(("name", "largest"), [("int8", 127), ("int4", 7)])
def test_integer_elements_equal_numpy_on_all_bfloat16_values(name, largest):
    expected = np.rint(BF16.numpy().clip(-largest, largest)).astype(np.int8)
    assert_same_bits(both_ways(BF16, name, scaling="none"), as_tensor(expected))


@pytest.mark.parametrize(
    ("name", "info"), [("fp16", formats.format_info_binary16), ("bf16", formats.format_info_bfloat16)]
)
def test_casts_equal_gfloat_and_overflow_to_inf(name, info):
    ties = (BF16.view(torch.int32) | 0x8000).view(torch.float32)
    values = torch.cat([BF16, ties, BF16 * 1.0009765625, torch.tensor([65519.9, 65520.0])])
    values = values[values.isfinite()]
    expected = as_tensor(gfloat.round_ndarray(info, values.double().numpy()))
    assert expected.isinf().any()
    assert_same_bits(both_ways(values, name), expected)


@pytest.mark.parametrize("name", [*MX, "nvfp4"])
def test_block_elements_and_codes_equal_gfloat_on_all_bfloat16_values_at_scale_one(name):
    info, size = ELEMENTS[name], 16 if name == "nvfp4" else 32
    values = BF16[BF16.abs() <= 6.25] if name == "nvfp4" else BF16[BF16.abs() < 2.0 ** (info.emax + 1)]
    blocks = torch.zeros(len(values) + 1, size)
    blocks[:-1, 0], blocks[:-1, 1] = values, info.max
    blocks[-1, 0] = 448 * 6  # makes NVFP4's tensor scale 1
    expected = saturated(info, values.numpy())
    assert_same_bits(both_ways(blocks, name)[:-1, 0], as_tensor(expected))
    encoded = optap.plugins.create("dtype", name).encode(blocks)
    assert (encoded.block_scales()[:-1] == 1).all()
    distinct, first = np.unique(expected.view(np.int64), return_index=True)
    codes = [gfloat.encode_float(info, value) for value in distinct.view(np.float64)]
    assert encoded.codes.view(torch.uint8)[first, 0].tolist() == codes


@pytest.mark.parametrize("name", [*MX, "nvfp4", *FP8_AND_INTEGERS])
def test_all_bfloat16_values_as_one_tensor_follow_the_definition(name):
    options = {} if name in FP8_AND_INTEGERS else {"block_size": 256}
    assert_same_bits(both_ways(BF16, name, **options), reference(BF16, name, **options))


@pytest.mark.parametrize("name", MX)
def test_mx_equals_gfloats_own_block_quantizer(name):
    info = getattr(formats, "format_info_" + {"mxfp4": "mxfp4_e2m1"}.get(name, name))
    blocks = torch.randn(8, 32) * 2.0 ** torch.tensor([-140.0, -127, -120, -9, 0, 5, 100, 124])[:, None]
    expected = [
        gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in blocks.double().numpy()
    ]
    assert_same_bits(both_ways(blocks, name), as_tensor(expected))


@st.composite
def hard_tensors(draw):
    """Few mantissa bits give ties, a wide spread gives subnormal elements, and the offset any scale."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    shape = (draw(st.integers(1, 4)), draw(st.sampled_from([1, 5, 16, 32, 33, 64, 70])))
    bits, spread = draw(st.sampled_from([1, 2, 4, 5, 8, 23])), draw(st.sampled_from([1, 4, 12, 40]))
    top = draw(st.sampled_from([-149, -140, -130, -126, -118, -101, -99, -20, 0, 3, 15, 60, 126, 127]))
    mantissas = 1 + torch.randint(2**bits, shape, generator=generator).double() / 2**bits
    values = mantissas * 2.0 ** (top - torch.randint(spread, shape, generator=generator)).double()
    values *= torch.randint(2, shape, generator=generator) * 2 - 1
    values *= torch.rand(shape, generator=generator) >= draw(st.sampled_from([0, 0.3, 0.97]))
    dtype = draw(st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]))
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


RECIPES = [
    *((name, {"scaling": scaling}) for name in MX for scaling in ("floor", "rceil")),
    *((name, {"scaling": scaling}) for name in FP8_AND_INTEGERS for scaling in ("tensor", "row")),
    ("fp8_e4m3", {"block_size": 16}),
    ("int8", {"block_size": (3, 16)}),
    ("nvfp4", {}),
    ("nvfp4", {"block_size": (2, 16)}),
]


@pytest.mark.parametrize(("name", "options"), RECIPES, ids=str)
@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(tensor=hard_tensors())
def test_ties_subnormals_zeros_and_extreme_scales_follow_the_definition(name, options, tensor):
    assert_same_bits(both_ways(tensor, name, **options), reference(tensor, name, **options))


def test_nvfp4_rounds_every_tie_among_its_block_scales_to_even():
    ties = torch.arange(16, 33) * 2.0 ** torch.arange(-12.0, 4.0)[:, None]
    amax = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)]).flatten() * 6
    blocks = torch.cat([amax, torch.tensor([448.0 * 6])])[:, None] * torch.linspace(-1, 0.9, 16)
    assert_same_bits(both_ways(blocks, "nvfp4"), reference(blocks, "nvfp4"))


@pytest.mark.parametrize(
    ("options", "info"),
    [
        ({"exponent_bits": 5, "mantissa_bits": 2}, formats.format_info_ocp_e5m2),
        ({"exponent_bits": 5, "mantissa_bits": 2, "saturate": False}, formats.format_info_ocp_e5m2),
        ({"exponent_bits": 4, "mantissa_bits": 3, "specials": "nan"}, formats.format_info_ocp_e4m3),
        ({"exponent_bits": 3, "mantissa_bits": 2, "specials": "none"}, formats.format_info_ocp_e3m2),
        ({"exponent_bits": 2, "mantissa_bits": 1, "specials": "none"}, formats.format_info_ocp_e2m1),
        ({"exponent_bits": 5, "mantissa_bits": 10, "saturate": False}, formats.format_info_binary16),
        ({"exponent_bits": 8, "mantissa_bits": 7}, formats.format_info_bfloat16),
        ({"exponent_bits": 8, "mantissa_bits": 23}, formats.format_info_binary32),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_generic_float_equals_gfloat(options, info):
    values = torch.cat([BF16, BF16 * 0.998046875, BF16 * 0.7])
    expected = gfloat.round_ndarray(info, values.double().numpy(), sat=options.get("saturate", True))
    assert_same_bits(both_ways(values, "float", **options), as_tensor(expected))
    format = optap.plugins.create("dtype", "float", **options)
    assert format.element_range == optap.runtime.ElementRange(info.max, info.smallest_normal, info.smallest)
    if info.k <= 8:
        codes = gfloat.encode_ndarray(info, expected)
        assert np.array_equal(format.encode(values).codes.numpy(), codes)


def test_the_generic_float_takes_a_bias():
    dtype = ml_dtypes.float8_e4m3b11fnuz
    expected = BF16.numpy().clip(-30, 30).astype(dtype).astype(np.float32)
    result = both_ways(BF16, "float", exponent_bits=4, mantissa_bits=3, bias=11, specials="none")
    assert np.array_equal(result.numpy(), expected)


@pytest.mark.parametrize(("name", "low", "high"), [("int8", -128, 127), ("int4", -8, 7)])
@pytest.mark.parametrize("shift", [0.0, 5.0, -5.0])
def test_affine_equals_torchs_fake_quantizer(name, low, high, shift):
    tensor = torch.randn(6, 50) + shift
    least, most = tensor.amin(1).clamp(max=0), tensor.amax(1).clamp(min=0)
    scales = (most - least) / (high - low)
    zero_points = (low - (least / scales).round()).int()
    expected = torch.fake_quantize_per_channel_affine(tensor, scales, zero_points, 0, low, high)
    assert torch.equal(both_ways(tensor, name, affine=True, scaling="row"), expected)


def test_a_margin_leaves_powers_of_two_free():
    # The scale is 127 * 2^2 / 127 = 4.
    assert both_ways(torch.tensor([127.0, 6.0, 1.9]), "int8", margin=2).tolist() == [128, 8, 0]


def test_delayed_scaling_uses_the_largest_amax_of_the_last_steps():
    format = optap.plugins.create("dtype", "int8", scaling="delayed", history=2)
    # The first step has no history, and takes its own amax.
    for amax, scale in [(254, 2), (1016, 2), (127, 8), (127, 8), (127, 1)]:
        tensor = torch.tensor([amax, 21.0])
        expected = (tensor / scale).round().clamp(max=127) * scale
        for _ in range(2):
            assert torch.equal(optap.fake_quantize(tensor, format), expected)
        format.end_step()


EVERY = [
    *((name, {}) for name in [*MX, "nvfp4", "fp16", "bf16", "float", *FP8_AND_INTEGERS]),
    ("mxfp4", {"scaling": "rceil"}),
    ("int8", {"affine": True}),
    ("int4", {"affine": True, "scaling": "row"}),
    ("fp8_e4m3", {"scaling": "row"}),
    ("fp8_e4m3", {"scaling": "delayed"}),
    ("float", {"exponent_bits": 3, "mantissa_bits": 2, "scaling": "block"}),
]


@pytest.mark.parametrize(("name", "options"), EVERY, ids=str)
class TestEveryFormat:
    @pytest.mark.parametrize("flush", [False, True])
    def test_zeros_give_zeros(self, name, options, flush):
        tensor = torch.zeros(2, 64)
        torch.set_flush_denormal(flush)
        try:
            assert not both_ways(tensor, name, **options).any()
            tensor[0, 0] = 1
            assert both_ways(tensor, name, **options).count_nonzero() == 1
        finally:
            torch.set_flush_denormal(False)

    @pytest.mark.parametrize("nan", [NAN, -NAN])
    def test_a_nan_stays_and_spoils_at_most_its_block(self, name, options, nan):
        tensor = torch.randn(2, 64)
        tensor[0, 3], tensor[1, 0] = 0, 9
        expected = both_ways(tensor, name, **options)
        tensor[0, 3] = nan
        expected[0, slice(32) if name in MX else slice(16) if name == "nvfp4" else 3] = NAN
        assert_same_bits(both_ways(tensor, name, **options), expected)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
    def test_scaling_never_overflows_the_dtype(self, name, options, dtype):
        tensor = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min, 1.0], dtype=dtype)
        if name in ("fp16", "bf16", "float") and not options:
            assert not both_ways(tensor, name).isnan().any()
        else:
            assert torch.allclose(both_ways(tensor, name, **options)[:2].double(), tensor[:2].double(), 0.26)

    def test_stochastic_rounding_is_seeded_and_unbiased(self, name, options):
        row = torch.cat([torch.tensor([6.0, -6.0]), torch.rand(30) * 10 - 5])
        row = torch.cat([row[:16], row[:16]])
        tensor = row.repeat(2000, 1)
        draw = lambda seed: both_ways(tensor, name, **options, rounding="stochastic", seed=seed)  # noqa: E731
        result = draw(1)
        assert torch.equal(result, draw(1))
        assert not torch.equal(result, draw(2))
        assert all(len(column.unique()) <= 2 for column in result.T)
        gaps = result.amax(0) - result.amin(0)
        unbiased = (result.double().mean(0) - row).abs() < 0.06 * gaps + 0.004 * gaps.max()
        # A rounded zero point may leave the extremes half a step outside.
        assert unbiased[row.abs() < 6].all()


def test_stochastic_rounding_leaves_values_on_the_grid_alone():
    tensor = torch.tensor([127.0, -127.0, 126.0, 0.0]).repeat(100_000)
    assert torch.equal(both_ways(tensor, "int8", rounding="stochastic", seed=0), tensor)


def test_stochastic_rounding_without_a_seed_follows_torchs():
    tensor = torch.randn(500)
    draw = lambda: optap.fake_quantize(tensor, "int4", rounding="stochastic")  # noqa: E731
    torch.manual_seed(3)
    first, second = draw(), draw()
    torch.manual_seed(3)
    assert torch.equal(draw(), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("name", FP8_AND_INTEGERS)
def test_an_infinity_saturates_and_leaves_the_scale_alone(name):
    finite = torch.tensor([7.0, -7.0, 7.0, 1.3])
    assert_same_bits(both_ways(torch.tensor([INF, -INF, 7.0, 1.3]), name), reference(finite, name))


@pytest.mark.parametrize("name", [*MX, "nvfp4"])
def test_an_infinity_makes_its_block_nan(name):
    tensor = torch.tensor([[INF, 1.0], [1.5, -1.0]])
    result = both_ways(tensor, name)
    assert result[0].isnan().all()
    assert_same_bits(result[1], reference(tensor[1], name))


@pytest.mark.parametrize(
    ("name", "options", "bits", "limits"),
    [
        ("fp16", {}, 16, (65504, 2**-14, 2**-24)),
        ("fp8_e4m3", {}, 8, (448, 2**-6, 2**-9)),
        ("fp8_e5m2", {"scaling": "block"}, 8.25, (57344, 2**-14, 2**-16)),
        ("int4", {"block_size": 32, "affine": True}, 4 + 36 / 32, (7, 1, 1)),
        ("mxfp4", {}, 4.25, (6, 1, 0.5)),
        ("mxfp6_e3m2", {}, 6.25, (28, 0.25, 0.0625)),
        ("mxint8", {}, 8.25, (127 / 64, 1 / 64, 1 / 64)),
        ("nvfp4", {}, 4.5, (6, 1, 0.5)),
    ],
)
def test_a_format_tells_its_bits_and_range(name, options, bits, limits):
    format = optap.plugins.create("dtype", name, **options)
    assert (format.bits, format.element_range) == (bits, optap.runtime.ElementRange(*limits))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("int8", {"scaling": "rows"}, "Did you mean 'row'"),
        ("mxfp4", {"scaling": "row"}, "floor"),
        ("mxfp4", {"roundng": "stochastic"}, "Did you mean 'rounding'"),
        ("int8", {"block_size": 0}, "block_size"),
        ("int8", {"block_size": [1, 2, 3]}, "block_size"),
        ("int8", {"block_size": 32, "scaling": "row"}, "block_size goes with"),
        ("int8", {"history": 4}, "history goes with"),
        ("int8", {"affine": True, "scaling": "delayed"}, "affine goes with"),
        ("fp8_e4m3", {"margin": -1}, "margin"),
        ("float", {"exponent_bits": 9}, "from 1 to 8"),
        ("float", {"exponent_bits": 1}, "no normal number"),
        ("float", {"specials": "none"}, "do not fit float32"),
        ("float", {"saturate": False, "scaling": "row"}, "always saturates"),
    ],
)
def test_a_wrong_option_is_named(name, options, message):
    with pytest.raises(optap.ConfigError, match=message):
        optap.fake_quantize(torch.ones(2), name, **options)
