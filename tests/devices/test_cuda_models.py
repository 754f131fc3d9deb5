"""`compare` and `find_nan` on CUDA's own kernels: cuBLAS, cuDNN, fused attention and float8 products."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import optap
from compare_models import Apply
from devices import tf32
from optap_plugins.analysis import compare, find_nan, save_run
from repro_scripts import run, script  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.cuda
CUDA = "cuda"
_DECODER = {"vocab_size": 4096, "hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8}
# The class, its config, and a layer for a fault.
MODELS = {
    "gpt2": ("GPT2LMHeadModel", {"n_layer": 4, "vocab_size": 4096}, "transformer.h.2.ln_2"),
    "llama": (
        "LlamaForCausalLM",
        {**_DECODER, "num_key_value_heads": 2, "intermediate_size": 1536},
        "model.layers.2.mlp.up_proj",
    ),
    "bert": ("BertModel", {**_DECODER, "intermediate_size": 2048}, "encoder.layer.2.intermediate.dense"),
    "resnet": ("ResNetModel", {"depths": [1, 2, 2, 1]}, "encoder.stages.2.layers.0.layer.1.convolution"),
}
FUSED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


@functools.cache
def _built(name):
    model_class = getattr(pytest.importorskip("transformers"), MODELS[name][0])
    model = model_class(model_class.config_class(**MODELS[name][1], use_cache=False)).eval()
    if name == "resnet":
        return model, {"pixel_values": torch.randn(2, 3, 96, 96)}
    example = {"input_ids": torch.randint(4096, (2, 128))}
    if name == "bert":
        example["attention_mask"] = (torch.arange(128) < torch.tensor([[128], [90]])).long()
    return model, example


def pair(name, way):
    """The reference, a healthy candidate, the example and the options for one way of running on the GPU."""
    model, example = copy.deepcopy(_built(name))
    other = copy.deepcopy(model).to(CUDA, getattr(torch, way, torch.float32))
    if not way.startswith("autocast"):
        return model, other, example, {}
    example = {key: value.to(CUDA) for key, value in example.items()}
    return model.to(CUDA), other, example, {"autocast": getattr(torch, way.split()[1])}


WAYS = ["float32", "tf32", "bfloat16", "float16", "autocast bfloat16", "autocast float16"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_model_is_ok_with_its_gradients(name, way):
    model, other, example, options = pair(name, way)
    with tf32(conv=True, matmul=way == "tf32"):
        result = compare(model, other, example, gradients=True, progress=False, **options)
    assert result.outcome == "rounding", str(result)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", MODELS)
def test_a_wrong_layer_is_named(name, way):
    model, other, example, options = pair(name, way)
    layer = MODELS[name][2]
    other.get_submodule(layer).weight.data[::2] *= 1.5
    with tf32(conv=True, matmul=way == "tf32"):
        result = compare(model, other, example, progress=False, **options)
    assert result.outcome == "differs" and result.culprit.startswith(f"{layer}/"), str(result)


@pytest.mark.parametrize("way", ["float32", "bfloat16"])
def test_a_saved_run_of_the_gpu_is_ok_on_the_cpu(tmp_path, way):
    model, other, example, _ = pair("llama", way)
    save_run(other, {"input_ids": example["input_ids"].to(CUDA)}, tmp_path / "run", progress=False)
    assert compare(model, tmp_path / "run", example, progress=False).outcome == "rounding"


class Attention(nn.Module):
    def __init__(self, backend, scale=None, dropout=0.0):
        super().__init__()
        self.qkv, self.backend, self.scale, self.dropout = nn.Linear(256, 768), backend, scale, dropout

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel([self.backend, SDPBackend.MATH], set_priority=True):
            return F.scaled_dot_product_attention(q, k, v, None, self.dropout, True, scale=self.scale)


@pytest.mark.parametrize("reference_on", ["cpu", CUDA])
@pytest.mark.parametrize("backend", FUSED_ATTENTION, ids=lambda it: it.name)
def test_fused_attention_is_rounding_and_another_scale_is_not(backend, reference_on):
    model, x = Attention(SDPBackend.MATH).to(reference_on), 3 * torch.randn(2, 512, 256, device=reference_on)
    other = copy.deepcopy(model).to(CUDA, torch.bfloat16)
    other.backend = backend
    assert (result := compare(model, other, x, gradients=True)).outcome == "rounding", str(result)
    other.scale = 0.1
    assert compare(model, other, x).culprit == "/scaled_dot_product_attention/0"


@pytest.mark.parametrize("backend", FUSED_ATTENTION, ids=lambda it: it.name)
def test_attention_with_dropout_is_not_blamed(backend):
    model = Attention(backend, dropout=0.2).to(CUDA, torch.bfloat16)
    x = torch.randn(2, 128, 256, device=CUDA, dtype=torch.bfloat16)
    assert (result := compare(model, copy.deepcopy(model), x, gradients=True)).ok, str(result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_of_cudnn_is_ok_until_a_weight_differs(kind, dtype):
    model, x = nn.Sequential(nn.Linear(64, 128), kind(128, 256, 2)), torch.randn(40, 8, 64)
    other = copy.deepcopy(model).to(CUDA, dtype)
    assert (result := compare(model, other, x, gradients=True)).outcome == "rounding", str(result)
    other[1].weight_hh_l1.data *= 1.5
    assert compare(model, other, x).culprit == f"1/{kind.__name__.lower()}/0"


def test_features_leave_a_recurrent_layer_of_cudnn_as_it_is():
    model, x = nn.LSTM(16, 32, 2, dropout=0.0).to(CUDA), torch.randn(10, 4, 16, device=CUDA)
    plain, states = model(x)
    config = {"features": [{"use": "stats", "stats": ["max"], "tensors": ["output"]}, {"use": "nonfinite"}]}
    with optap.attach(model, config) as tap:
        (tapped := model(x)[0]).sum().backward()
    assert torch.equal(tapped, plain)
    largest = max(it.max().item() for it in (plain, *states))
    assert largest in [record["values"].get("max") for record in tap.records]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_long_sums_and_atomic_adds_are_rounding(dtype):
    def forward(x):
        rows = torch.arange(len(x), device=x.device) % 256
        added = x.new_zeros(256, x.shape[1]).index_add(0, rows, x)
        return added, x.T @ x / len(x), x.mean(0), x.var(0), x.softmax(0), x[:512].cumsum(0)

    model, x = nn.Sequential(nn.Linear(16, 16), Apply(forward)), torch.randn(16384, 16)
    result = compare(model, copy.deepcopy(model).to(CUDA, dtype), x, gradients=True)
    assert result.outcome == "rounding", str(result)


def test_an_overflow_under_autocast_is_found_and_reproduced(script):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.LayerNorm(64)).to(CUDA)
    model[1].weight.data *= 1e3
    x = 1e3 * torch.randn(8, 64, device=CUDA)
    assert find_nan(model, x).ok
    with torch.autocast(CUDA, torch.float16):
        found = find_nan(model, x)
    assert found.culprit == "1/linear/0"
    assert run(found.save_repro(script))[0] == 1


@pytest.mark.parametrize("feature", ["stats", "nonfinite"])
def test_results_of_another_stream_are_read_when_they_are_ready(feature):
    side, busy = torch.cuda.Stream(), torch.randn(4096, 4096, device=CUDA)

    def forward(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(20):
                busy @ busy
            return (x - 2).sqrt()

    model = Apply(forward)
    options = {"stats": ["min"], "tensors": ["output"]} if feature == "stats" else {"action": "record"}
    with optap.attach(model, {"features": [{"use": feature, "select": "/sqrt/*", **options}]}) as tap:
        model(torch.full((4,), 11.0, device=CUDA))
        tap.step()
        model(torch.full((4,), 18.0 if feature == "stats" else 1.0, device=CUDA))
        tap.step()
    found = [(record["step"], record["values"].get("min")) for record in tap.records]
    assert found == ([(0, 3), (1, 4)] if feature == "stats" else [(1, None)])


@pytest.mark.parametrize("format", ["int8", "fp8", "int4", "fp8_weight_only"])
def test_a_model_that_torchao_quantizes_on_the_gpu_has_no_culprit(format):
    ao = pytest.importorskip("torchao.quantization")
    config = {
        "int8": ao.Int8DynamicActivationInt8WeightConfig,
        "fp8": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
        "int4": lambda: ao.Int4WeightOnlyConfig(64, int4_packing_format="tile_packed_to_4d"),
        "fp8_weight_only": ao.Float8WeightOnlyConfig,
    }[format]()
    model = nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 256)).to(CUDA, torch.bfloat16)
    other, x = copy.deepcopy(model), torch.randn(32, 1024, device=CUDA, dtype=torch.bfloat16)
    wrong = copy.deepcopy(model)
    wrong[2].weight.data[::2] *= 2
    ao.quantize_(other, config), ao.quantize_(wrong, config)
    assert (result := compare(model, other, x)).ok, str(result)
    assert compare(model, wrong, x).culprit == "2/linear/0"


def test_a_plan_for_torchao_meets_its_budget_on_the_gpu():
    pytest.importorskip("optap_torchao")
    from optap_plugins.analysis import tune

    model = nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 256)).to(CUDA, torch.bfloat16)
    x = torch.randn(32, 1024, device=CUDA, dtype=torch.bfloat16)
    plan = tune(model, [x], target="torchao", max_error=0.08, progress=False)
    expected = model(x).float()
    assert 0 < (plan.apply(model)(x) - expected).norm() / expected.norm() <= 0.08, str(plan)
