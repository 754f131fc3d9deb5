"""The proofs on real models."""

import pytest
import torch

from compare_models import blamed, cast
from optap_plugins.analysis import compare

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.pretrained

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
T5 = "google-t5/t5-small"
LANGUAGE_MODELS = [T5, "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def load(name, kind="AutoModel"):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()
    model.config.use_cache = False
    if "resnet" in name:
        return model, torch.randn(1, 3, 32, 32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    example = dict(tokenizer(["The lamp turns all night.", "Ships pass."], padding=True, return_tensors="pt"))
    if name == T5:
        example["decoder_input_ids"] = example["input_ids"][:, :4]
    return model, example


@pytest.fixture(scope="module")
def minilm():
    return load(MINILM)


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        "microsoft/resnet-50",
        *(pytest.param(name, marks=pytest.mark.long) for name in LANGUAGE_MODELS),
    ],
)
def test_rounding_alone_gives_no_culprit(name):
    model, example = load(name)
    for dtype in (torch.bfloat16, torch.float16):
        result = compare(model, cast(model, dtype), example)
        assert (blamed(result), result.ok) == ([], True)
        assert {row.status for row in result.rows} == {"ok"}
        assert max(it.rel_l2 for it in result.outputs.values()) > 1e-4
    assert compare(model, model, example, autocast=torch.bfloat16).outcome == "rounding"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_spoiled_eps_or_weight_of_minilm_is_that_operator(minilm, dtype):
    model, example = minilm
    candidate = cast(model, dtype)
    norm = candidate.encoder.layer[2].output.LayerNorm
    norm.eps = 1e-5
    assert blamed(compare(model, candidate, example)) == [
        ("encoder.layer.2.output.LayerNorm/layer_norm/0", "option")
    ]
    norm.eps = 1e-12
    candidate.encoder.layer[4].intermediate.dense.weight.data[7, 11] += 0.05
    assert blamed(compare(model, candidate, example)) == [
        ("encoder.layer.4.intermediate.dense/linear/0", "weight")
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_eager_attention_of_minilm_is_rounding_until_its_scale_is_wrong(minilm, dtype):
    model, example = minilm
    candidate = cast(model, dtype)
    candidate.set_attn_implementation("eager")
    result = compare(model, candidate, example)
    assert result.ok
    assert any("softmax" in it.address for it in result.only_candidate)
    candidate.encoder.layer[3].attention.self.scaling *= 1.5
    (row,) = compare(model, candidate, example).suspects
    assert row.address.startswith("encoder.layer.3.attention.self/")


def test_the_overflow_that_t5_clamps_is_found():
    model, example = load(T5)
    model.encoder.block[3].layer[1].DenseReluDense.wo.weight.data *= 400
    result = compare(model, cast(model, torch.float16), example)
    assert blamed(result)[0] == ("encoder.block.3.layer.1.DenseReluDense.wo/linear/0", "overflow")
