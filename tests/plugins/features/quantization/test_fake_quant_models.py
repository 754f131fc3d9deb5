"""fake_quant on whole models."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import optap

transformers = pytest.importorskip("transformers")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The old lighthouse stood at the end of a narrow spit of land, and for more than a century it guided "
    "fishing boats back into the harbour. Its keepers climbed the stairs every evening to light the lamp, "
    "and every morning they wrote the weather in a thick book. When the light was made automatic, the town "
    "turned the house into a small museum. Today visitors can read those books, and learn how a few people "
    "kept the whole coast safe."
)


def config(format, **keys):
    return {"version": 1, "features": [{"use": "fake_quant", "format": format, **keys}]}


@pytest.fixture(scope="module")
def smollm2():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        return model, tokens, model(tokens).logits[0].log_softmax(-1)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("format", "low", "high"), [("int8", 0.5, 1.1), ("fp8_e4m3", 0.03, 0.08), ("mxfp4", 1.4, 2.8)]
)
def test_smollm2_loses_what_each_format_is_known_to_cost(smollm2, format, low, high):
    model, tokens, expected = smollm2
    with optap.attach(model, config(format, cache_mb=0)), torch.no_grad():
        found = model(tokens).logits[0].log_softmax(-1)
    kl = F.kl_div(found, expected, log_target=True, reduction="batchmean").item()
    assert low < kl < high


@pytest.mark.long
def test_a_small_gpt2_trains_under_mxfp8_in_all_three_gemms_as_it_does_in_fp32():
    text = torch.tensor(list(TEXT.encode()))

    def losses(tap_config):
        torch.manual_seed(0)
        shape = {"vocab_size": 128, "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
        optimizer, found = torch.optim.AdamW(model.eval().parameters(), lr=1e-3, fused=True), []
        # No tap.step(): the optimizer's steps alone must renew the rounded weights.
        with optap.attach(model, tap_config) if tap_config else contextlib.nullcontext():
            for starts in torch.randint(len(text) - 33, (100, 8, 1)):
                batch = text[starts + torch.arange(33)]
                loss = F.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                found.append(loss.item())
        return torch.tensor(found).view(-1, 10).mean(1)

    expected, found = losses(None), losses(config("mxfp8", gemms=["fprop", "dgrad", "wgrad"]))
    assert found[-1] < 0.6 * found[0]
    assert not torch.equal(found, expected)
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0)
