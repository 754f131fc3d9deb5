"""Candidates that torchao has quantized."""

import copy

import pytest
import torch
from torch import nn

from optap_plugins.analysis import compare, save_run

ao = pytest.importorskip("torchao.quantization")
mx = pytest.importorskip("torchao.prototype.mx_formats")
int4 = pytest.importorskip("torchao.prototype.quantization.int4")

from torchao.quantization.granularity import PerGroup, PerTensor  # noqa: E402
from torchao.quantization.quantize_.common import KernelPreference  # noqa: E402

ASYMMETRIC = ao.MappingType.ASYMMETRIC
FP4, EMULATED = torch.float4_e2m1fn_x2, KernelPreference.EMULATED
MX = "in blocks of 32 with power-of-two scales"
CONFIGS = {
    "int8 per row": ao.Int8WeightOnlyConfig(),
    "int8 per tensor": ao.Int8WeightOnlyConfig(granularity=PerTensor()),
    "int8 in blocks of 32": ao.Int8WeightOnlyConfig(granularity=PerGroup(32)),
    "int8 per row, on activations in int8 per token": ao.Int8DynamicActivationInt8WeightConfig(),
    "int8 per row, on activations in int8 per token with zero points": (
        ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ASYMMETRIC)
    ),
    "int4 in blocks of 32 with zero points": ao.IntxWeightOnlyConfig(torch.int4, PerGroup(32), ASYMMETRIC),
    "int4 in blocks of 32, on activations in int8 per token with zero points": (
        ao.Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
    ),
    "int4 in blocks of 64 with zero points": int4.PrototypeInt4WeightOnlyConfig(64),
    "float8_e4m3 per row": ao.Float8WeightOnlyConfig(),
    "float4_e2m1 in blocks of 16": mx.NVFP4WeightOnlyConfig(),
    f"float8_e4m3 {MX}, on activations in float8_e4m3 {MX}": mx.MXDynamicActivationMXWeightConfig(
        kernel_preference=EMULATED
    ),
    f"float4_e2m1 {MX}, on activations in float4_e2m1 {MX}": mx.MXDynamicActivationMXWeightConfig(
        activation_dtype=FP4, weight_dtype=FP4, kernel_preference=EMULATED
    ),
}


def mlp(dtype=torch.bfloat16, width=128):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(128, width), nn.GELU(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 64)
    )
    for at in (0, 2, 4):
        nn.init.normal_(model[at].weight, std=model[at].in_features ** -0.5)
    return model.to(dtype).eval(), torch.randn(16, 128).to(dtype)


def quantized(model, config, **options):
    model = copy.deepcopy(model)
    ao.quantize_(model, config, **options)
    return model


def scaled(model, factor, rows=slice(None)):
    """Quantizing this gives the codes of `model`, with wrong scales."""
    model = copy.deepcopy(model)
    model[2].weight.data[rows] *= factor
    return model


def suspects(result):
    return [(row.address, row.reason) for row in result.suspects]


@pytest.mark.parametrize("name", CONFIGS)
def test_each_format_is_read_and_explains_its_error(name):
    model, x = mlp()
    result = compare(model, quantized(model, CONFIGS[name]), x)
    assert result.outcome == "rounding", result
    assert [row.detail for row in result.rows if row.detail] == [f"its weight is in {name}"] * 3
    assert result.shares[0][0].endswith("/linear/0")


@pytest.mark.parametrize("name", CONFIGS)
def test_a_scale_that_is_five_percent_off_is_the_culprit(name):
    model, x = mlp()
    result = compare(model, quantized(scaled(model, 1.05), CONFIGS[name]), x)
    assert suspects(result) == [("2/linear/0", "weight")], result
    assert "wrong scale" in result.suspects[0].detail
    assert result.confirmed


@pytest.mark.parametrize(
    "config",
    [
        ao.IntxWeightOnlyConfig(torch.int2, PerGroup(32)),
        ao.IntxWeightOnlyConfig(torch.int3),
        ao.IntxWeightOnlyConfig(torch.int4, PerGroup(32), intx_choose_qparams_algorithm="hqq_scale_only"),
        int4.PrototypeInt4WeightOnlyConfig(32, int4_choose_qparams_algorithm="hqq"),
        mx.NVFP4WeightOnlyConfig(use_dynamic_per_tensor_scale=False),
        mx.MXDynamicActivationMXWeightConfig(
            kernel_preference=EMULATED, scaling_mode=mx.ScaleCalculationMode.FLOOR
        ),
    ],
    ids=["int2", "int3", "hqq scales", "hqq", "nvfp4 with one level of scales", "mx that clips"],
)
def test_other_ways_to_choose_scales_pass(config):
    model, x = mlp()
    result = compare(model, quantized(model, config), x)
    assert result.outcome == "rounding", result


def test_a_floor_under_the_scales_is_blamed_where_it_does_harm():
    model, x = mlp()
    model[2].weight.data *= 0.05
    candidate = quantized(model, ao.Int8WeightOnlyConfig())
    assert compare(model, candidate, x).ok
    weight = candidate[2].weight
    weight.scale.clamp_(min=2**-7)
    weight.qdata.copy_((model[2].weight / weight.scale).round())
    result = compare(model, candidate, x)
    assert suspects(result) == [("2/linear/0", "weight")]
    assert "a scale that is too large" in result.suspects[0].detail
    assert result.confirmed


def test_wrong_zero_points_and_swapped_halves_of_a_byte():
    model, x = mlp()
    candidate = quantized(model, CONFIGS["int4 in blocks of 32 with zero points"])
    candidate[2].weight.zero_point += 1
    assert "wrong zero point" in compare(model, candidate, x).suspects[0].detail
    candidate = quantized(model, mx.NVFP4WeightOnlyConfig())
    codes = candidate[2].weight.qdata
    codes.copy_(codes >> 4 | codes << 4)
    assert "in another order" in compare(model, candidate, x).suspects[0].detail


def test_a_scale_on_the_activations_that_the_weight_makes_up_for():
    model, x = mlp(torch.float32)
    factors = torch.randn(128).mul(0.3).exp()
    candidate = quantized(model, ao.Int8WeightOnlyConfig())
    candidate[2].weight = nn.Parameter(
        ao.Int8Tensor.from_hp(model[2].weight.data / factors, ao.PerRow(), act_pre_scale=factors), False
    )
    assert compare(model, candidate, x).outcome == "rounding"
    candidate[2].weight.act_pre_scale = None
    assert suspects(compare(model, candidate, x)) == [("2/linear/0", "weight")]


@pytest.mark.parametrize(("headroom", "is_ok"), [(1, True), (4, True), (100, False), (0.2, False)])
def test_a_static_scale_for_the_activations(headroom, is_ok):
    model, x = mlp(torch.float32)
    scale = (headroom * x.abs().max() / 127).view(1, 1)
    candidate = copy.deepcopy(model)
    config = ao.Int8StaticActivationInt8WeightConfig(act_quant_scale=scale, granularity=PerTensor())
    ao.quantize_(candidate[0], config)
    assert compare(model, candidate, x).culprit == (None if is_ok else "0/linear/0")


def test_a_quantized_embedding():
    torch.manual_seed(0)
    model, ids = (
        nn.Sequential(nn.Identity(), nn.Identity(), nn.Embedding(50, 64), nn.Tanh()),
        torch.arange(20),
    )
    config, where = (
        ao.IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
        lambda it, _: isinstance(it, nn.Embedding),
    )
    assert compare(model, quantized(model, config, filter_fn=where), ids).outcome == "rounding"
    result = compare(model, quantized(scaled(model, 1.5, 3), config, filter_fn=where), ids)
    assert suspects(result) == [("2/embedding/0", "weight")]
    assert "in row 3" in result.suspects[0].detail
    assert result.confirmed


def test_a_tensor_whose_format_is_not_read_is_unknown():
    model, x = mlp()
    candidate = copy.deepcopy(model)
    candidate[2].weight = nn.Parameter(ao.to_nf4(model[2].weight.data), False)
    result = compare(model, candidate, x)
    assert result.outcome == "unknown", result
    assert "2.weight (NF4Tensor)" in result.unknown


@pytest.mark.parametrize("width", [128, 512], ids=["with its weights", "without"])
@pytest.mark.parametrize("name", list(CONFIGS)[3:6:2])
def test_a_saved_run(tmp_path, name, width):
    model, x = mlp(width=width)
    for at, (source, expected) in enumerate(
        [
            (model, []),
            (scaled(model, 1.05), [("2/linear/0", "weight")]),
            (scaled(model, 3, 5), [("2/linear/0", "weight")]),
        ]
    ):
        folder = save_run(quantized(source, CONFIGS[name]), x, tmp_path / str(at))
        result = compare(model, folder, x)
        assert (result.ok, suspects(result)) == (not expected, expected), result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", list(CONFIGS)[3:6:2])
def test_a_language_model(name, dtype):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 100}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False)
    model, example = transformers.LlamaForCausalLM(config).eval(), {"input_ids": torch.randint(100, (2, 8))}
    candidate = quantized(copy.deepcopy(model).to(dtype), CONFIGS[name])
    assert compare(model, candidate, example).outcome == "rounding"
    candidate.model.layers[1].mlp.up_proj.weight.scale *= 1.25
    result = compare(model, candidate, example)
    assert suspects(result) == [("model.layers.1.mlp.up_proj/linear/0", "weight")]
    assert result.confirmed
