"""Tiny transformers models, called in two ways: right, and with the mistakes that users make."""

import copy
import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from optap_plugins.analysis import compare

pytest.importorskip("transformers")
# The scoreboard's models, whose weights are spread so that every branch shows in the results.
ARCHITECTURES = runpy.run_path(str(Path(__file__).parents[2] / "scoreboards/compare/architectures.py"))
VOCABULARY, build = ARCHITECTURES["VOCABULARY"], ARCHITECTURES["build"]

DTYPES = pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.long), torch.bfloat16], ids=["fp32", "bf16"]
)
TOKENS = torch.randint(3, VOCABULARY, (2, 10), generator=torch.Generator().manual_seed(1))
TOKENS[:, 8] = TOKENS[:, 2]  # a token that occurs twice gives equal rows in the first layer
MASK = torch.tensor([[1] * 10, [0] * 4 + [1] * 6])
ANGLES = "model.rotary_emb/"


def two_ways(name, dtype, plain, other, **options):
    model = copy.deepcopy(build(name)[0]).to(dtype)
    return compare(model, model, TOKENS, run_reference=plain, run_candidate=other, progress=False, **options)


def whole(model, tokens):
    return model(tokens, use_cache=False).logits[:, -3:]


def decoded(model, tokens, position=None):
    output, results = model(tokens[:, :-3], use_cache=True), []
    for at in range(7, 10):
        name = next(it for it in ("cache", "past_key_values", "cache_params") if it in output)
        positions = {} if position is None else {"position_ids": torch.tensor([[position(at)]])}
        output = model(tokens[:, at, None], **{name: output[name]}, **positions, use_cache=True)
        results.append(output.logits)
    return torch.cat(results, 1)


def alone(model, tokens):
    return torch.cat([model(row[None, keep.bool()])[0][0] for row, keep in zip(tokens, MASK, strict=True)])


def padded(model, tokens, positions=True, mask=True):
    given = {"position_ids": (MASK.cumsum(1) - 1).clamp(min=0)} if positions else {}
    return model(tokens * MASK, attention_mask=MASK if mask else torch.ones_like(MASK), **given)[0][
        MASK.bool()
    ]


@DTYPES
@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "mistral", "mixtral", "mamba"])
def test_a_right_cache_is_ok(name, dtype):
    result = two_ways(name, dtype, whole, decoded)
    assert result.ok, str(result)
    assert sum(row.status == "ok" for row in result.rows) > 50


@DTYPES
@pytest.mark.parametrize(
    "position", [lambda at: 0, lambda at: at - 1, lambda at: at + 1], ids=["0", "-1", "+1"]
)
@pytest.mark.parametrize(("name", "culprit"), [("gpt2", "transformer.wpe/embedding/0"), ("llama", ANGLES)])
def test_wrong_positions_in_a_decode_step_are_found_where_they_enter(name, culprit, position, dtype):
    result = two_ways(name, dtype, whole, partial(decoded, position=position))
    assert (result.culprit or "").startswith(culprit), str(result)
    assert result.confirmed, str(result)
    assert result.suspects[0].forward == 1
    assert f"is {position(7)} in the candidate and 7 in the reference" in result.suspects[0].detail


@DTYPES
@pytest.mark.parametrize(
    ("name", "culprit"), [("gpt2", "transformer.wpe/"), ("bert", "embeddings.position_")]
)
def test_left_padding_needs_position_ids_where_positions_are_learned(name, culprit, dtype):
    assert two_ways(name, dtype, alone, padded).ok
    result = two_ways(name, dtype, alone, partial(padded, positions=False))
    assert (result.culprit or "").startswith(culprit), str(result)
    assert result.confirmed, str(result)
    assert result.shares[0][0] == result.culprit


@DTYPES
def test_rotary_positions_may_shift_under_left_padding(dtype):
    result = two_ways("llama", dtype, alone, partial(padded, positions=False))
    assert result.ok, str(result)


@DTYPES
@pytest.mark.parametrize(("name", "positions"), [("gpt2", True), ("qwen3", True), ("llama", False)])
@pytest.mark.long
def test_a_missing_mask_is_found_in_the_first_attention(name, positions, dtype):
    """Neither the padding's own rows nor the shifted rotary angles are to blame."""
    result = two_ways(name, dtype, alone, partial(padded, positions=positions, mask=False))
    assert ".0.attn/" in str(result.culprit) or ".0.self_attn/" in str(result.culprit), str(result)
    assert result.confirmed, str(result)


@DTYPES
@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral", "mamba"])
@pytest.mark.long
def test_a_layer_that_goes_wrong_in_decode_steps_is_blamed(name, dtype):
    model = copy.deepcopy(build(name)[0]).to(dtype)
    path, layer = [
        it for it in model.named_modules() if it[0].endswith(("o_proj", "attn.c_proj", "out_proj"))
    ][1]
    plain = layer.forward
    layer.forward = lambda x: plain(x) * (0.3 if x.shape[1] == 1 else 1.0)
    result = compare(model, model, TOKENS, run_reference=whole, run_candidate=decoded, progress=False)
    assert result.culprit == f"{path}/mul/0", str(result)
    assert result.confirmed, str(result)


def trained(model, tokens, parts=(slice(None),), per_token=True):
    labels, total = tokens.masked_fill(MASK.flip(1) == 0, -100)[:, 1:], 0
    for part in parts:
        logits = model(tokens[part]).logits[:, :-1].flatten(0, 1).float()
        loss = F.cross_entropy(logits, labels[part].flatten(), reduction="sum" if per_token else "mean")
        loss = loss / ((labels >= 0).sum() if per_token else len(parts))
        loss.backward()
        total += loss.detach()
    return total


@DTYPES
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.long
def test_accumulation_must_weight_all_tokens_alike(name, dtype):
    accumulated = partial(trained, parts=(slice(0, 1), slice(1, 2)))
    right = two_ways(name, dtype, trained, accumulated, gradients=True)
    assert right.ok, str(right)
    assert right.gradients
    wrong = two_ways(name, dtype, trained, partial(accumulated, per_token=False), gradients=True)
    assert str(wrong.culprit).startswith("<run>/cross_entropy/"), str(wrong)
    assert wrong.confirmed, str(wrong)
    # The rows have 9 and 5 labels, which count 1/18 and 1/10 in place of 1/14.
    assert re.search(r"0\.7[6-9] to 1\.4 times", wrong.suspects[0].detail)


@pytest.mark.long
def test_generate_gives_the_same_tokens_with_a_cache_and_without():
    def generated(model, tokens, use_cache):
        return model.generate(tokens, max_new_tokens=3, do_sample=False, use_cache=use_cache, pad_token_id=0)

    result = two_ways("gpt2", torch.float32, *(partial(generated, use_cache=it) for it in (False, True)))
    assert result.outcome == "equal"
    assert sum(row.status == "ok" for row in result.rows) > 50
