"""The option ``hadamard``, against a matrix product in float64 and the formats' oracle."""

import math
import pickle

import pytest
import torch
from torch import nn

import optap
from format_oracle import assert_same_bits, hadamard_matrix, reference
from optap.features import Shard
from optap_plugins.features.quantization.sharded_format import obstacle
from optap_plugins.features.quantization.site_format import SiteFormat

FORMATS = [
    ("nvfp4", {}),
    ("nvfp4", {"block_size": (16, 16)}),
    ("mxfp4", {}),
    ("mxfp8_e4m3", {"scaling": "rceil"}),
    ("fp8_e4m3", {"block_size": 32}),
    ("int4", {"block_size": 8}),
]


def values(*shape):
    """Multiples of 1/64, whose transform is exact in float32 in any order of summing."""
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 256).round() / 64


def times(tensor, matrix):
    size, result = len(matrix), tensor.double().contiguous().clone()
    whole = result[..., : tensor.shape[-1] // size * size]
    whole.copy_((whole.reshape(-1, size) @ matrix).view(whole.shape))
    return result.float()


@pytest.mark.parametrize(("name", "options"), FORMATS)
@pytest.mark.parametrize(("size", "shape"), [(16, (32, 64)), (16, (2, 3, 41)), (4, (18,)), (16, (3, 5))])
def test_a_format_rounds_the_transform_and_turns_it_back(name, options, size, shape, device):
    x, matrix = values(*shape), hadamard_matrix(size)
    expected = times(reference(times(x, matrix), name, **options), matrix.T)
    found = optap.fake_quantize(x.to(device), name, hadamard=size, **options)
    torch.testing.assert_close(found.cpu(), expected)


@pytest.mark.parametrize(("name", "options"), [*FORMATS, ("int8", {"block_size": 16, "affine": True})])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_decoding_equals_the_round_trip_and_nothing_finite_overflows(name, options, dtype):
    format = optap.plugins.create("dtype", name, hadamard=32, **options)
    huge = values(4, 64).sign() * min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    for x in (values(70, 5).T, huge, torch.zeros(2, 32), torch.tensor(3.0), torch.ones(0, 32)):
        x = x.to(dtype)
        before, rounded = x.clone(), format.round_trip(x)
        assert_same_bits(format.encode(x).decode(), rounded)
        assert rounded.isfinite().all() and torch.equal(x, before) and (x.any() or not rounded.any())


@pytest.mark.parametrize("size", [2, 8, 32, 1024])
def test_every_length_is_undone(size):
    x = values(2, 2048)
    found = optap.fake_quantize(x, "float", mantissa_bits=23, block_size=32, exponent_bits=5, hadamard=size)
    torch.testing.assert_close(found, x)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["nvfp4", "int8", "fp8_e4m3"])
def test_a_nan_or_an_inf_shows_in_its_run_alone(name, bad):
    x = values(48)
    x[20] = bad
    found = optap.fake_quantize(x, name, block_size=16, hadamard=16)
    assert found.isnan().tolist() == [16 <= place < 32 for place in range(48)]


def test_wgrad_is_the_product_of_the_rounded_transforms():
    layer, (x, gradient) = nn.Linear(8, 8), values(2, 32, 8)
    entry = {"use": "fake_quant", "format": "nvfp4(hadamard=16)", "gemms": "wgrad"}
    with optap.attach(layer, {"features": [entry]}):
        layer(x).backward(gradient)
    left, right = (reference(times(t.T, hadamard_matrix(16)), "nvfp4") for t in (gradient, x))
    torch.testing.assert_close(layer.weight.grad, left @ right.T, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("stats", [["underflows%"], ["underflows%", "overflows%", "mse"]])
def test_quant_stats_counts_the_transformed_elements(stats):
    layer, x = nn.Linear(64, 2), values(8, 64)
    entry = {"use": "quant_stats", "formats": ["mxfp4(hadamard=16)"], "tensors": "activation", "stats": stats}
    with optap.attach(layer, {"features": [entry]}) as tap:
        layer(x)
    turned = times(x, hadamard_matrix(16))
    rounded, blocks = reference(turned, "mxfp4"), turned.view(-1, 32).abs()
    expected = {
        "underflows%": 100.0 * ((turned != 0) & (rounded == 0)),
        "overflows%": 100.0 * (blocks > 6 * (blocks.amax(1, keepdim=True).log2().floor() - 2).exp2()),
        "mse": (rounded - turned).square(),
    }
    assert all(one.any() for one in expected.values())
    assert tap.records[0]["values"] == pytest.approx(
        {f"mxfp4(hadamard=16).{stat}": expected[stat].double().mean().item() for stat in stats}
    )


@pytest.mark.parametrize(
    ("format", "cut", "reason"),
    [
        ("mxfp4(hadamard=64)", 64, None),
        ("mxfp4(hadamard=64)", 32, "runs"),
        ("nvfp4(hadamard=16)", 64, "one scale for the whole tensor"),
    ],
)
def test_a_shard_is_refused_where_the_whole_would_round_otherwise(format, cut, reason):
    class Site:
        summed_axes = None
        shard = Shard(shape=(4, 128), offset=(0, 0), partial=False, cuts=(frozenset(), frozenset([cut])))

    found = obstacle(SiteFormat.create(format), Site, reduces=True)
    assert reason in found if reason else found is None


@pytest.mark.parametrize("size", [0, 1, 12, 2048, True, "16x16"])
def test_a_wrong_length_is_an_error(size):
    with pytest.raises(optap.ConfigError, match="hadamard"):
        optap.fake_quantize(torch.ones(16), "nvfp4", hadamard=size)


def test_a_format_without_blocks_refuses_the_option():
    with pytest.raises(optap.ConfigError, match="hadamard goes with scaling 'block'"):
        optap.fake_quantize(torch.ones(16), "int8", hadamard=16)


def test_a_descriptor_does_not_pass_the_transform_off_as_the_tensor():
    with pytest.raises(optap.OptapError, match="Hadamard"):
        optap.describe(optap.plugins.create("dtype", "mxfp4", hadamard=16).encode(values(32)))


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "int8", "fp8_e4m3", "float"])
def test_a_format_that_was_pickled_without_the_option_loads(name):
    format = optap.plugins.create("dtype", name)
    state = {key: value for key, value in format.__getstate__().items() if key != "hadamard"}
    old = object.__new__(type(format))
    old.__setstate__(state)
    assert pickle.loads(pickle.dumps(old)) == format
