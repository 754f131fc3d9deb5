"""Shapes, strides, devices and descriptors of the formats."""

import ml_dtypes
import numpy as np
import pytest
import torch

import optap
from format_oracle import assert_same_bits, reference
from optap.runtime import ElementType, Encoded
from optap_plugins.dtypes.formats import blocks

RECIPES = [
    ("mxfp4", {}),
    ("mxint8", {"block_size": (4, 4)}),
    ("nvfp4", {}),
    ("fp8_e4m3", {}),
    ("int8", {"scaling": "row"}),
    ("int4", {"block_size": (2, 8)}),
    ("fp8_e5m2", {"block_size": 1}),
]
LAYOUTS = {
    "scalar": lambda: torch.tensor(1.7),
    "vector": lambda: torch.randn(37),
    "column": lambda: torch.randn(9, 1),
    "whole blocks": lambda: torch.randn(2, 2, 64),
    "short last block": lambda: torch.randn(5, 41),
    "transposed": lambda: torch.randn(70, 5).T,
    "permuted": lambda: torch.randn(2, 3, 2, 33).transpose(1, 2),
    "channels last": lambda: torch.randn(2, 3, 2, 18).to(memory_format=torch.channels_last),
    "strided with an offset": lambda: torch.randn(7, 90)[1::2, 3::2],
    "expanded": lambda: torch.randn(1, 40).expand(3, 40),
}


@pytest.mark.parametrize("piece", [24, 10**6])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_in_any_number_of_pieces_follows_the_definition(layout, piece, monkeypatch):
    monkeypatch.setattr(blocks, "_PIECE_PER_THREAD", piece)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        torch.set_default_dtype(dtype)
        try:
            tensor = LAYOUTS[layout]()
            before = tensor.clone()
            for name, options in RECIPES:
                format, expected = (
                    optap.plugins.create("dtype", name, **options),
                    reference(tensor, name, **options),
                )
                result = optap.fake_quantize(tensor, format)
                assert_same_bits(result, expected)
                assert_same_bits(format.encode(tensor).decode(), expected)
                assert result.stride() == before.stride()
                assert torch.equal(tensor, before)
        finally:
            torch.set_default_dtype(torch.float32)


def test_a_seed_draws_alike_for_any_layout_and_piece_size(monkeypatch):
    tensor = torch.randn(70, 50).T
    expected = optap.fake_quantize(tensor.contiguous(), "nvfp4", rounding="stochastic", seed=5)
    monkeypatch.setattr(blocks, "_PIECE_PER_THREAD", 100)
    assert torch.equal(optap.fake_quantize(tensor, "nvfp4", rounding="stochastic", seed=5), expected)


@pytest.mark.parametrize(("name", "options"), [*RECIPES, ("bf16", {}), ("int8", {"affine": True})], ids=str)
def test_empty_and_meta_tensors_keep_their_shape(name, options):
    # A meta tensor has no values, so this also shows that no format waits for its device.
    format = optap.plugins.create("dtype", name, **options)
    for tensor in (torch.empty(0), torch.empty(3, 0), torch.empty(0, 32), torch.empty(3, 40, device="meta")):
        assert optap.fake_quantize(tensor, format).shape == tensor.shape
        assert format.encode(tensor).decode().shape == tensor.shape


@pytest.mark.parametrize(("name", "options"), RECIPES, ids=str)
def test_an_accelerator_follows_the_definition(accelerator, name, options):
    tensor = torch.randn(9, 70)
    assert_same_bits(
        optap.fake_quantize(tensor.to(accelerator), name, **options).cpu(), reference(tensor, name, **options)
    )


@pytest.mark.parametrize(
    ("name", "options", "element"),
    [
        ("mxfp4", {}, ElementType.FLOAT4_E2M1),
        ("nvfp4", {}, ElementType.FLOAT4_E2M1),
        ("mxfp8", {}, ElementType.FLOAT8_E4M3FN),
        ("mxfp6_e2m3", {}, ElementType.UINT8),
        ("fp8_e5m2", {"block_size": (2, 8)}, ElementType.FLOAT8_E5M2),
        ("int8", {"affine": True}, ElementType.INT8),
        ("int4", {"scaling": "row"}, ElementType.INT4),
        ("bf16", {}, ElementType.BFLOAT16),
    ],
)
def test_a_descriptor_carries_an_encoding_there_and_back(name, options, element):
    tensor = torch.randn(3, 37, dtype=torch.float16)
    tensor[2, 36] = torch.nan
    encoded = optap.plugins.create("dtype", name, **options).encode(tensor)
    descriptor = optap.describe(encoded, "x")
    assert (descriptor.name, descriptor.dtype, descriptor.shape) == ("x", element, (3, 37))
    assert element.bits < 8 or descriptor.pointer == encoded.codes.data_ptr()
    assert encoded.scales is None or descriptor.quantization.scales is encoded.scales
    assert_same_bits(descriptor.to_value().decode(), optap.fake_quantize(tensor, name, **options))


def test_a_descriptor_of_mxfp4_can_be_read_as_onnx_defines_it():
    tensor = torch.randn(3, 64) * 100
    descriptor = optap.describe(optap.plugins.create("dtype", "mxfp4").encode(tensor))
    packed, found = descriptor.to_tensor().numpy(), descriptor.quantization
    elements = np.stack([packed & 15, packed >> 4], -1).view(ml_dtypes.float4_e2m1fn).reshape(3, 64)
    assert (found.axis, found.block, found.scales.dtype) == (1, 32, torch.float8_e8m0fnu)
    scales = 2.0 ** (found.scales.view(torch.uint8).numpy() - 127.0)
    assert np.array_equal(elements.astype(float) * scales.repeat(32, 1), reference(tensor, "mxfp4").numpy())


def test_decode_applies_every_part_of_an_encoding():
    encoded = Encoded(
        torch.tensor([[0, 1, 2], [2, 2, 0]], dtype=torch.uint8),
        torch.tensor([[2.0, 3.0], [4.0, 5.0]]),
        block=(2,),
        zero_points=torch.tensor([[0, 1], [1, 0]]),
        tensor_scale=torch.tensor(10.0),
        codebook=torch.tensor([-1.0, 0.5, 7.0]),
    )
    assert encoded.decode().tolist() == [[-20, 10, 180], [240, 240, -50]]
