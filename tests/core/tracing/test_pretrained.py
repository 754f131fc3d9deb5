"""Real models are bitwise unchanged with every operator hooked."""

import pytest
import torch

import optap
from tapping import assert_same, watch

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("error::optap.OptapWarning")]

TOKENS = torch.tensor([[37, 1782, 3, 9, 1712, 5, 1]])
TEXT = {"input_ids": TOKENS, "labels": TOKENS}
MODELS = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", TEXT),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", TEXT),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", TEXT),
    "microsoft/resnet-50": (
        "AutoModelForImageClassification",
        {
            "pixel_values": torch.linspace(-2, 2, 2 * 3 * 64 * 64).sin().view(2, 3, 64, 64),
            "labels": TOKENS[0, 2:4],
        },
    ),
}


class Glance:
    default_tensors = optap.features.TENSORS

    def inspect_tensor(self, site, tensor):
        site.record(size=tensor.numel())


def train(model, batch):
    torch.manual_seed(0)
    model.zero_grad()
    out = model(**batch)
    out.loss.backward()
    return [out.logits.detach(), *(parameter.grad for parameter in model.parameters())]


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_are_bitwise_unchanged(name, register):
    register("features", glance=Glance)
    loader, batch = MODELS[name]
    model = getattr(transformers, loader).from_pretrained(name, dtype=torch.float32).train()
    expected = train(model, batch)
    with optap.attach(model, {"features": [{"use": "glance"}]}) as tap:
        tap.before("*", lambda call: None)
        seen = watch(tap)
        assert all(map(torch.equal, train(model, batch), expected))
    assert len(seen) > 150
    assert {record["tensor"] for record in tap.records} == set(optap.features.TENSORS)


def test_generate_is_unchanged_and_has_the_addresses_of_forward():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(TOKENS, **options).logits
    with optap.attach(model) as tap:
        watch(tap)
        linears = watch(tap, "*/linear")
        assert_same(model.generate(TOKENS, **options).logits, expected)
    assert set(linears) == {
        f"{p}/linear/0" for p, m in model.named_modules() if isinstance(m, torch.nn.Linear)
    }


@pytest.mark.parametrize("reentrant", [True, False])
def test_transformers_own_checkpointing_keeps_a_hooks_gradients(reentrant):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    with optap.attach(model) as tap:
        tap.after("*.mlp.c_fc/addmm/0", lambda call, out: out.clamp(-2, 2))
        expected = train(model, {**TEXT, "use_cache": False})
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.testing.assert_close(train(model, {**TEXT, "use_cache": False}), expected)
