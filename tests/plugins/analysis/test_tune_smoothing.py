"""tune(smooth=True): what it smooths, and that the folded model is the one that it has measured."""

import copy
import json
import shutil

import pytest
import torch
from torch import nn
from torch.nn import functional

import optap
from optap_plugins.analysis import fold_scales, tune
from optap_plugins.analysis.tuning.channels import ChannelTracer
from optap_plugins.features.quantization.parameter_names import ParameterNames
from outlier_models import Gated, enlarge
from tune_oracle import bits_of, figure, inputs, kl, path_of

pytestmark = pytest.mark.filterwarnings("error::optap.OptapWarning")


def folded(model, config):
    fold_scales(twin := copy.deepcopy(model), config)
    return twin


@pytest.mark.usefixtures("on_device")
def test_smoothing_mends_what_would_have_to_be_kept():
    model, batches = Gated(), inputs(2)
    before = copy.deepcopy(model.state_dict())
    kept = tune(model, batches, format="int8", max_kl=2e-4)
    plan = tune(model, batches, format="int8", max_kl=2e-4, smooth=True)
    assert sorted(map(path_of, kept.keep)) == ["down", "gate", "up"]
    assert plan.met and len(plan.keep) < 2 and plan.untuned == kept.untuned > 10 * plan.value
    assert {path_of(op.address) for op in plan.operators if op.smoothed} == {"down", "gate", "up"}
    assert "Smoothing changes the inputs of 3." in plan.verdict
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    twin = folded(model, plan.config)
    assert torch.equal(twin(batches[0]), model(batches[0]))
    assert figure(twin, batches, bits_of(plan)) == pytest.approx(plan.value, rel=0.02)


def test_a_saved_plan_has_its_scales_beside_the_config_and_can_move(tmp_path):
    model, batches = Gated(), inputs(1)
    plan = tune(model, batches, format="int8", max_kl=1, smooth=True, out=tmp_path / "plan")
    assert json.loads(json.dumps(plan.config)) == plan.config
    config = shutil.move(tmp_path / "plan", tmp_path / "elsewhere") / "optap.yaml"
    assert "scales: smoothing.safetensors" in config.read_text()
    reference = model(batches[0])
    with optap.attach(model, config):
        assert kl(model(batches[0]).detach(), reference.detach()) == pytest.approx(plan.value, rel=1e-4)
    torch.testing.assert_close(
        folded(model, config).state_dict(), folded(model, plan.config).state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "options",
    [{"method": "measure"}, {"metric": lambda output, reference, batch: (output - reference).abs().mean()}],
)
def test_it_also_smooths_with_other_metrics_and_methods(options):
    plan = tune(Gated(), inputs(1), format="int8", smooth=True, **options)
    assert plan.value < plan.untuned / 3


def test_a_model_without_outliers_is_not_smoothed():
    model, batches = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 8)), inputs(1)
    with pytest.warns(optap.OptapWarning, match="outliers in an activation are not what harms"):
        plan = tune(model, batches, format="int8", smooth=True)
    assert plan.config == tune(model, batches, format="int8").config


class Between(nn.Module):
    """``second(function(self, first(x)))``, in which the channel 2 is an outlier."""

    def __init__(self, function, width=16):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(16, width), nn.Linear(16, 16), function
        enlarge([self.first.bias], [self.second.weight], 2)
        self.first.bias.data[2].abs_()

    def forward(self, x):
        return self.function(self, self.first(x))


def test_outliers_that_cannot_be_folded_are_named():
    model = Between(lambda self, x: self.second(functional.gelu(x)))
    with pytest.warns(optap.OptapWarning, match="outliers in second/linear/0 cannot be folded"):
        assert not any(op.smoothed for op in tune(model, inputs(1), format="int8", smooth=True).operators)


def test_a_use_that_no_operator_shows_is_found_by_a_real_run():
    model = Between(lambda self, x: self.second(x) + torch.tensor(x.tolist())[..., 2:3] / 1000)
    with pytest.warns(optap.OptapWarning, match="Nothing is smoothed"):
        plan = tune(model, inputs(1), format="int8", smooth=True)
    assert [entry["use"] for entry in plan.config["features"]] == ["fake_quant"]


@torch.no_grad()
def foldable(model, *args, **kwargs):
    """The readers that the tracer offers. Scaling its channels by hand must leave the results as they are."""
    tracer = ChannelTracer(model)
    with optap.attach(model) as tap, tap.around("*", tracer):
        tracer.pin_output(expected := model(*args, **kwargs))
    sources = list(tracer.found.foldable(ParameterNames(model).first_names()))
    for source in sources:
        scales = torch.randint(1, 4, source.pinned.shape).exp2().masked_fill(source.pinned, 1)
        scales[-1] = 1
        for name, axis in source.parameters:
            model.get_parameter(name).movedim(axis, -1).div_(scales[:-1])
        for (name, axis), channels in {one.weight: one.channels for one in source.readers.values()}.items():
            model.get_parameter(name).movedim(axis, -1).mul_(scales[channels])
    actual = model(*args, **kwargs)
    assert torch.equal(*(getattr(one, "logits", one) for one in (actual, expected)))
    return {path_of(address) for source in sources for address in source.readers}


def halves(self, x):
    gate, up = x.chunk(2, -1)
    return self.second(gate.sigmoid() * up)


def in_place_sum(self, x):
    x += 1
    return self.second(x)


@pytest.mark.parametrize(
    ("function", "width", "can_fold"),
    [
        (lambda self, x: self.second(x.relu_()), 16, True),
        (lambda self, x: self.second(x.flatten(0, 1).double().float() / 3), 16, True),
        (lambda self, x: x @ self.second.weight.T + self.second.bias, 16, True),
        (lambda self, x: self.second(torch.cat([x[..., 8:], x[..., :8]], -1)), 16, True),
        (halves, 32, True),
        (lambda self, x: self.second(x) + x, 16, False),
        (lambda self, x: self.second(x * x), 16, False),
        (lambda self, x: self.second(x * x.relu()), 16, False),
        (lambda self, x: self.second(1 / x), 16, False),
        (lambda self, x: self.second(x.mT.contiguous().view(-1, 16)), 16, False),
        (lambda self, x: self.second(self.second(x)), 16, False),
        (lambda self, x: self.second(x) * self.second.weight[torch.tensor(0)], 16, False),
        (lambda self, x: self.second(x[x[..., 0] > 0]), 16, False),
        (in_place_sum, 16, False),
    ],
)
def test_only_channels_whose_scale_cancels_are_offered(function, width, can_fold):
    assert bool(foldable(Between(function, width), torch.randn(4, 12, 16))) == can_fold


def test_a_layer_that_no_batch_ran_may_read_the_channels_too():
    model = Between(lambda self, x: self.second(x) if len(x) > 1 else self.rare(x))
    model.rare = nn.Linear(16, 16)
    assert foldable(model, torch.randn(4, 16)) == set()


def test_it_folds_through_batch_norm_and_pooling():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 6, 1)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4)).eval()
    assert foldable(model, torch.randn(2, 3, 10, 10)) == {"4", "7"}


LLAMA = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("family", "options", "readers"),
    [
        ("llama", {"tie_word_embeddings": True}, LLAMA),
        ("llama", {"attn_implementation": "eager"}, LLAMA | {"lm_head"}),
        ("gpt2", {}, {"c_attn", "c_proj", "c_fc"}),
        ("gemma", {"head_dim": 4}, {"o_proj", "down_proj"}),
    ],
)
def test_the_blocks_of_language_models(family, options, readers):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=50, num_hidden_layers=1, **sizes, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    found = foldable(model, torch.randint(50, (2, 7)))
    assert {path.rpartition(".")[2] for path in found} == readers
