import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import optap
from optap_plugins.analysis import compare
from quantized_layers import Int8, replaced
from repro_scripts import run, script, stored  # noqa: F401

# ruff: noqa: F811


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)), torch.randn(16, 64)


def test_a_wrong_scale_shows_and_the_formats_own_error_does_not(script):
    model, x = mlp()
    other = replaced(model, Int8)
    other[2].scale *= 1.5
    assert run(compare(model, other, x).save_repro(script))[0] == 1
    [line] = [it for it in script.read_text().splitlines() if it.endswith("2.scale")]
    key = line.split()[0]
    save_file(stored(script) | {key: stored(script)[key] / 1.5}, script.with_suffix(".safetensors"))
    assert run(script)[0] == 0


def test_a_fault_below_the_formats_error_has_no_script(script):
    model, x = mlp()
    other = replaced(model, Int8)
    other[2].scale *= 1.01
    result = compare(model, other, x)
    assert result.culprit is not None
    with pytest.raises(optap.OptapError, match="rounding explains"):
        result.save_repro(script)


@pytest.mark.long
def test_a_librarys_weight_is_decoded(script):
    quantization = pytest.importorskip("torchao.quantization")
    model, x = mlp()
    quantization.quantize_(other := copy.deepcopy(model), quantization.Int8WeightOnlyConfig(version=2))
    other[2].weight.scale *= 1.5
    assert run(compare(model, other, x).save_repro(script))[0] == 1
    assert "torchao" not in script.read_text()
