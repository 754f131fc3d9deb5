import pytest
import torch
from torch import nn

import optap
from nan_cases import brief, line_at
from optap.tracing import map_tensors
from optap_plugins.analysis import find_nan, replay_call

pytestmark = pytest.mark.usefixtures("on_device")


def test_a_healthy_model_has_no_culprit():
    report = find_nan(nn.Linear(2, 2), {"input": torch.ones(2)}, loss=torch.sum)
    assert (report.culprit, report.findings, str(report)) == (None, [], "No NaN and no overflow.")


def test_the_loss_is_checked_forward_and_backward(tmp_path):
    def loss(output):
        return (output * 0).sum().sqrt()

    report = find_nan(nn.Linear(2, 2), torch.ones(2), loss=loss, out=tmp_path)
    [finding] = report.findings
    assert (finding["model"], report.culprit, finding["values"]["phase"]) == ("loss", "/sqrt/0", "backward")
    assert line_at(finding["values"]["source"]) == "return (output * 0).sum().sqrt()"
    assert replay_call(tmp_path / finding["values"]["file"])[0].isinf()
    assert all(finding["values"][key] in str(report) for key in ("source", "message", "advice", "file"))


def test_a_nan_stays_in_no_gradient_and_no_running_statistic():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[0].weight.grad = torch.ones(2, 2)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert find_nan(model, torch.full((3, 2), torch.nan), loss=torch.sum).culprit == "0/linear/0"
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert (model[0].weight.grad.sum(), model[0].bias.grad) == (4, None)


def test_a_loss_that_cannot_be_differentiated_is_an_error():
    with pytest.raises(optap.OptapError, match=r"one element.*\[2\]"):
        find_nan(nn.Linear(2, 2), torch.ones(2), loss=torch.abs)
    with pytest.raises(optap.OptapError, match="requires_grad_"):
        find_nan(nn.Linear(2, 2).requires_grad_(False), torch.ones(2), loss=torch.sum)


def test_a_model_that_fails_on_its_own_nan_still_tells_where_that_was_born():
    class Sampler(nn.Module):
        def forward(self, x):
            return torch.multinomial(x.sqrt(), 1)

    with pytest.raises(RuntimeError, match="probability") as caught:
        find_nan(Sampler(), torch.tensor([-1.0, 1]))
    assert "nan at /sqrt/0" in caught.value.__notes__[0]


def test_names_stay_text_in_a_terminal():
    model = nn.Sequential()
    model.add_module("a\x1b[31m", nn.Linear(1, 1))
    assert "\x1b" not in str(find_nan(model, torch.tensor([torch.nan])))


def tokens(name):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["translate English to German: The house is wonderful.", "A short one."]
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


def load(kind, name, **options):
    return getattr(pytest.importorskip("transformers"), kind).from_pretrained(
        name, dtype=torch.float32, **options
    )


@pytest.mark.pretrained
@pytest.mark.cpu_only("the model is loaded on the CPU")
def test_t5_in_float16_is_clean_until_one_weight_grows():
    name, layer = "google-t5/t5-small", "encoder.block.3.layer.1.DenseReluDense.wo"
    model, batch = load("AutoModelForSeq2SeqLM", name).half(), tokens(name)
    batch["decoder_input_ids"] = batch["input_ids"][:, :4]
    assert find_nan(model, batch).findings == []

    model.get_submodule(layer).weight.data *= 100
    exact = []
    model.get_submodule(layer).register_forward_pre_hook(
        lambda m, x: exact.append(x[0].double() @ m.weight.double().T)
    )
    with torch.no_grad():
        assert model(**batch).logits.isfinite().all()
    first = find_nan(model, batch).findings[0]
    assert brief([first]) == [(f"{layer}/linear/0", "overflow", "forward")]
    assert "self.wo(" in line_at(first["values"]["source"])
    assert first["values"]["wide_amax"] == pytest.approx(exact[0].abs().max().item())


def with_labels(name):
    batch = tokens(name)
    return batch | {"labels": batch["input_ids"]}


HEALTHY = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", with_labels),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", with_labels),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", tokens),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", with_labels),
    "microsoft/resnet-50": ("AutoModelForImageClassification", lambda _: torch.randn(2, 3, 64, 64)),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        lambda _: {"input_features": torch.randn(1, 80, 3000), "labels": torch.tensor([[5, 6, 7]])},
    ),
}


@pytest.mark.pretrained
@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.long
def test_pretrained_models_are_clean_forward_and_backward(name, device):
    kind, example = HEALTHY[name]
    # Eager attention adds its masks in the open, where they can be taken for faults.
    model = load(kind, name, attn_implementation=None if "whisper" in name else "eager").train()
    model, batch = model.to(device), map_tensors(example(name), lambda tensor: tensor.to(device))
    assert find_nan(model, batch, loss=lambda output: output[0].square().mean()).findings == []
