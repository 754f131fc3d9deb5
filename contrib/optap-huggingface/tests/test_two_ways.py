import json

import pytest
import torch
import transformers
from click.testing import CliRunner

from optap._cli import main

STACK = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "GPT2LMHeadModel": {**TEXT, "n_embd": 16, "n_layer": 1, "n_head": 2},
    "LlamaForCausalLM": {**TEXT, **STACK},
    "MambaForCausalLM": {**TEXT, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    "T5ForConditionalGeneration": {
        **TEXT,
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 24,
        "num_layers": 1,
        "num_heads": 2,
    },
    "BertModel": {**TEXT, **STACK},
    "BertForSequenceClassification": {**TEXT, **STACK},
    "ViTModel": {**STACK, "image_size": 16, "patch_size": 8},
}
ALL = ("cache", "padding", "batch")


def saved(name, folder):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    model_class(model_class.config_class(**MODELS[name])).save_pretrained(folder)
    return folder


def against(model, way, *words):
    result = CliRunner().invoke(main, ["compare", f"hf:{model}", "--against", way, "--json", *words])
    return result.exit_code, json.loads(result.stdout) if result.stdout else result.output


def assert_ok(model, way, *words):
    status, found = against(model, way, *words)
    assert status == 0, found if isinstance(found, str) else found["summary"]
    assert "matched by their values" in found["notes"][0]
    assert sum(row["status"] == "ok" for row in found["rows"]) > len(found["rows"]) / 2


@pytest.mark.parametrize("name", MODELS)
def test_each_way_is_ok_where_it_applies_and_a_clear_error_elsewhere(name, tmp_path):
    applying = ALL[2:] if "ViT" in name else ALL[1:] if "Bert" in name else ALL
    for way in ALL:
        if way in applying:
            assert_ok(saved(name, tmp_path), way)
        else:
            status, said = against(saved(name, tmp_path), way)
            assert (status, f"does not apply to {name}" in said) == (2, True)


@pytest.mark.parametrize("way", ["cache", "padding"])
def test_a_model_that_counts_its_positions_from_zero_in_each_forward_is_found(way, tmp_path, monkeypatch):
    plain = transformers.GPT2Model.forward

    def forward(self, input_ids, **given):
        return plain(self, input_ids, **given | {"position_ids": torch.arange(input_ids.shape[1])[None]})

    monkeypatch.setattr(transformers.GPT2Model, "forward", forward)
    status, found = against(saved("GPT2LMHeadModel", tmp_path), way)
    assert (status, found["culprit"], found["confirmed"]) == (1, "transformer.wpe/embedding/0", True)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "way"),
    [("distilbert/distilgpt2", "cache"), ("sentence-transformers/all-MiniLM-L6-v2", "padding")],
)
@pytest.mark.long
def test_pretrained_models_are_ok(name, way):
    assert_ok(name, way)
