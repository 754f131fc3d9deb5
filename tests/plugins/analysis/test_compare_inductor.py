"""`compare` with Inductor itself. Each compilation starts a C++ compiler."""

import copy

import pytest
import torch
from torch import nn

from compare_models import Apply
from miscompiling import CULPRITS, deep, inductor_with, relu
from optap_plugins.analysis import compare

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        yield
    torch.compiler.reset()


def test_inductors_own_injected_bug_is_named():
    model, x = nn.Sequential(nn.Linear(8, 8), Apply(relu)), torch.randn(4, 8)
    with inductor_with("relu") as options:
        result = compare(model, torch.compile(copy.deepcopy(model), options=options), x)
    assert (result.culprit, result.confirmed) == ("1/relu/0", True)
    assert (result.compiled.backend, result.compiled.stage, result.compiled.compiles) == (
        "inductor",
        "backend",
        3,
    )


def test_inductors_own_random_numbers_are_no_fault():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5))
    result = compare(model, torch.compile(copy.deepcopy(model)), torch.randn(4, 8))
    assert (result.ok, result.compiled.compiles) == (True, 1)
    assert not torch._inductor.config.fallback_random


@pytest.mark.long
@pytest.mark.parametrize("fault", CULPRITS)
def test_each_kind_of_fault_in_a_deep_model(fault):
    model, x = deep()
    with inductor_with(fault) as options:
        fast = torch.compile(copy.deepcopy(model), options=options)
        result = compare(model, fast, x, gradients=fault == "backward")
    assert (result.compiled.group, result.confirmed) == (CULPRITS[fault], True)
    assert result.compiled.stage == ("aot_autograd" if fault == "decomposition" else "backend")
    assert result.compiled.compiles <= (18 if fault == "fusion" else 3)


@pytest.mark.long
@pytest.mark.pretrained
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "microsoft/resnet-50"])
def test_a_healthy_pretrained_model_is_ok_with_gradients(name, dtype):
    transformers = pytest.importorskip("transformers")
    if "gpt" in name:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        ids = transformers.AutoTokenizer.from_pretrained(name)(
            "A compiler reads a program.", return_tensors="pt"
        )
        example = {"input_ids": ids["input_ids"], "use_cache": False}
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(name, dtype=dtype)
        example = torch.randn(1, 3, 64, 64, dtype=dtype)
    result = compare(model.eval(), torch.compile(model), example, gradients=True)
    print(result)
    assert (result.outcome, result.compiled.compiles) == ("rounding", 1)
