"""tune on real models. Each figure is worked out again from the config, in float64."""

import pytest
import torch

import optap
from optap_plugins.analysis import tune
from prose import PARAGRAPHS
from tune_oracle import kl, relative_error

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("error::optap.OptapWarning")]


@torch.no_grad()
def reproduced(plan, model, batches, metric, pick):
    reference = torch.cat([pick(model(**batch), batch) for batch in batches])
    with optap.attach(model, plan.config):
        return metric(torch.cat([pick(model(**batch), batch) for batch in batches]), reference)


def logits(output, _):
    return output.logits.flatten(0, -2)


@pytest.mark.long
def test_smollm2_in_int8_needs_at_most_10_of_its_211_linears_kept():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = [tokenizer(text, return_tensors="pt") for text in PARAGRAPHS]
    plan = tune(model, batches[:2], format="int8", max_kl=0.1, holdout=batches[2:])
    assert len(plan.ranking) == 211 and plan.untuned > 0.5
    assert plan.met and len(plan.keep) <= 10 and plan.holdout < 0.12
    assert reproduced(plan, model, batches[:2], kl, logits) == pytest.approx(plan.value, rel=1e-6)
    for operator in plan.operators[:3]:
        assert operator.address.endswith("mlp.down_proj/linear/0") and "modeling_llama.py:" in operator.source
        assert (operator.tensor, operator.cause) == ("activation", "outliers")


@pytest.mark.long
def test_resnet_50_meets_a_budget_with_few_convolutions_kept():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    smooth = torch.nn.functional.interpolate(torch.randn(4, 3, 12, 12), 96, mode="bicubic")
    batches = [{"pixel_values": smooth}]
    plan = tune(model, batches, format="int8", max_kl=0.2, draws=4)
    assert len(plan.ranking) == 54 and plan.untuned > 0.2
    assert plan.met and len(plan.keep) <= 15
    assert reproduced(plan, model, batches, kl, logits) == pytest.approx(plan.value, rel=1e-6)


def test_minilm_meets_a_relative_error_on_padded_sentences():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch, held = (tokenizer(text.split(". "), padding=True, return_tensors="pt") for text in PARAGRAPHS[:2])
    plan = tune(model, batch, format="int8", max_error=0.1, holdout=held)
    assert len(plan.ranking) == 37 and plan.untuned > 0.1 and plan.output == "last_hidden_state"
    assert plan.met and len(plan.keep) <= 10 and plan.holdout < 0.12

    def real_tokens(output, batch):
        return output.last_hidden_state[batch["attention_mask"].bool()]

    assert reproduced(plan, model, [held], relative_error, real_tokens) == pytest.approx(
        plan.holdout, rel=1e-6
    )
