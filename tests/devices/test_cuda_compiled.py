"""`compare` on the kernels that Inductor writes with Triton."""

import pytest
import torch
from torch import nn

import miscompiling
import optap
from optap_plugins.analysis import compare
from repro_scripts import run, script  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.cuda
CUDA = "cuda"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def block(activation):
    model = nn.Sequential(nn.Linear(64, 64), miscompiling.Block(activation, 64))
    return model.to(CUDA), torch.randn(32, 64, device=CUDA)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_a_healthy_transformer_is_ok(autocast, mode):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=1024, use_cache=False, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).to(CUDA), torch.randint(1024, (2, 64), device=CUDA)
    result = compare(model, torch.compile(model, mode=mode), ids, gradients=True, autocast=autocast)
    assert result.ok, str(result)


def test_dropout_in_a_kernel_is_not_blamed():
    model, x = block(nn.Dropout(0.3))
    assert (result := compare(model, torch.compile(model), x, gradients=True)).ok, str(result)


@pytest.mark.parametrize("with_graphs", [False, True])
def test_a_wrong_kernel_is_named_and_reproduced(script, with_graphs):
    model, x = block(miscompiling.relu)
    options = {"triton.inject_relu_bug_TESTING_ONLY": "accuracy", "triton.cudagraphs": with_graphs}
    result = compare(model, torch.compile(model, options=options), x)
    assert (result.culprit, result.compiled.stage, result.confirmed) == ("1/relu/0", "backend", True), str(
        result
    )
    assert run(result.save_repro(script))[0] == 1


def test_a_wrong_backward_is_named():
    model, x = block(miscompiling.sin)
    with miscompiling.inductor_with("backward") as options:
        result = compare(model, torch.compile(model, options=options), x, gradients=True)
    assert (result.culprit, result.confirmed) == ("1/sin/0", True), str(result)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_trains_and_is_tapped_on_its_due_steps(mode):
    model, x = block(torch.tanh)
    compiled, optimizer = torch.compile(model, mode=mode), torch.optim.SGD(model.parameters(), 0.1)
    entry = {"use": "stats", "select": "0/*", "stats": ["max"], "tensors": ["output"], "every": 4}
    expected = {}
    with optap.attach(compiled, {"features": [entry]}) as tap:
        for step in range(9):
            expected[step] = nn.functional.linear(x, model[0].weight, model[0].bias).max().item()
            optimizer.zero_grad()
            compiled(x).square().mean().backward()
            optimizer.step()
            tap.step()
    assert {it["step"]: it["values"]["max"] for it in tap.records} == {it: expected[it] for it in (0, 4, 8)}
