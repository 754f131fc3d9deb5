"""Candidates that are really quantized, by hand or by torch.ao: the format explains its own error."""

import copy
import json
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

import optap
import quantized_layers as layers
from optap_plugins.analysis import compare, save_run
from quantized_layers import replaced

pytestmark = pytest.mark.filterwarnings("ignore:torch.(ao.)?quantiz.*deprecated")

BY_HAND = {
    "int8 per row": layers.Int8,
    "int4 per row": partial(layers.Int8, bits=4),
    "int8 per row, scaled after": layers.ScaledAfter,
    "int8 per row, by matmul": layers.ByMatmul,
    "int8 per row, on activations in int8 per token": layers.WithActivations,
    "float8_e4m3 per tensor": layers.Float8,
    "int4 in blocks of 32 with zero points": layers.Packed,
}


def mlp(dtype=torch.float32, width=64, tokens=16):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, width), nn.GELU(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 32)
    )
    for at in (0, 2, 4):
        nn.init.normal_(model[at].weight, std=model[at].in_features ** -0.5)
    return model.to(dtype).eval(), torch.randn(tokens, 64).to(dtype)


def error_of(candidate, model, x):
    return ((candidate(x).float() - model(x)).norm() / model(x).float().norm()).item()


def assert_blames(result, module, words, reason="weight"):
    assert [row.address.partition("/")[0] for row in result.suspects] == [module], result
    assert (result.suspects[0].reason, result.confirmed) == (reason, True), result
    assert words in result.suspects[0].detail


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", BY_HAND)
def test_a_healthy_format_is_rounding_and_has_its_ranking(name, dtype):
    model, x = mlp(dtype)
    result = compare(model, replaced(model, BY_HAND[name]), x)
    format = name.removesuffix(", scaled after").removesuffix(", by matmul")
    assert result.outcome == "rounding", result
    assert [row.detail for row in result.rows if row.detail] == [f"its weight is in {format}"] * 3
    assert any(note.startswith(f"3 calls have their weights in {format}.") for note in result.notes)
    assert {address.partition("/")[0] for address, _ in result.shares[:2]} <= {"0", "2", "4"}


def test_the_coarsest_layer_has_the_largest_share():
    model, x = mlp()
    candidate = replaced(model, layers.Int8)
    candidate[2] = layers.Int8(model[2], bits=4)
    result = compare(model, candidate, x)
    assert result.ok
    assert result.shares[0][0] == "2/linear/0"
    assert result.shares[0][1] > 0.9


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("factor", [0.95, 1.05, 2])
@pytest.mark.parametrize("name", BY_HAND)
def test_a_wrong_scale_is_the_culprit_even_under_the_noise_of_four_bits(name, factor, dtype):
    model, x = mlp(dtype, width=128)
    candidate = replaced(model, BY_HAND[name])
    candidate[2].scale *= factor
    result = compare(model, candidate, x)
    assert_blames(result, "2", "wrong scale")
    assert float(result.suspects[0].detail.split()[2]) == pytest.approx(factor, rel=0.01)


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (lambda it: it.scale[5].mul_(1.5), "in row 5, as with a wrong scale"),
        (lambda it: it.scale[5, 1].mul_(2), "in the block at [5, 32], as with a wrong scale"),
        (lambda it: it.scale[5, 1].zero_(), "differs in the block at [5, 32]"),
        (lambda it: it.scale[5, 1].fill_(torch.nan), "NaN or infinity in the block at [5, 32]"),
        (lambda it: it.zero.add_(1), "wrong zero point"),
        (lambda it: it.zero[7].add_(1), "in row 7, as with a wrong zero point"),
        (lambda it: setattr(it, "is_swapped", True), "packed in one and unpacked in another"),
        (
            lambda it: it.load_state_dict(layers.Packed(nn.Linear(64, 64)).state_dict() | {"bias": it.bias}),
            "stale",
        ),
    ],
)
def test_a_wrong_weight_is_described(plant, words):
    model, x = mlp()
    candidate = replaced(model, layers.Packed)
    plant(candidate[2])
    assert_blames(compare(model, candidate, x), "2", words)


def test_a_wrong_scale_is_blamed_although_a_norm_takes_out_most_of_it():
    model, x = mlp()
    model.insert(3, nn.LayerNorm(64))
    candidate = replaced(model, layers.Int8)
    candidate[2].scale *= 1.1
    assert_blames(compare(model, candidate, x), "2", "wrong scale")


def test_a_weight_from_before_some_training_is_the_culprit():
    model, x = mlp()
    candidate = replaced(model, layers.Int8)
    model[2].weight.data += 0.03 * model[2].weight.std() * torch.randn(64, 64)
    assert_blames(compare(model, candidate, x), "2", "further from the reference's than its format allows")


def test_scales_with_a_floor_do_not_pass_for_a_format_of_fewer_bits():
    model, x = mlp()
    candidate = replaced(model, layers.Int8)
    candidate[2].scale.fill_(model[2].weight.abs().max().item() / 7)
    candidate[2].codes.copy_((model[2].weight / candidate[2].scale).round())
    assert_blames(compare(model, candidate, x), "2", "a scale that is too large")


@pytest.mark.parametrize("name", BY_HAND)
def test_a_small_fault_beside_quantized_layers_is_found_and_confirmed(name):
    model, x = mlp()
    candidate = replaced(model, BY_HAND[name])
    candidate[1].approximate = "tanh"
    assert_blames(compare(model, candidate, x), "1", "approximate", reason="option")


@pytest.mark.parametrize("name", BY_HAND)
def test_a_wrong_bias_of_a_quantized_layer_is_found(name):
    model, x = mlp()
    candidate = replaced(model, BY_HAND[name])
    candidate[2].bias.data.zero_()
    assert_blames(compare(model, candidate, x), "2", "bias")


def test_small_faults_do_not_drown_in_the_error_of_the_layers_after_them():
    torch.manual_seed(0)
    model = nn.Sequential(*(it for _ in range(3) for it in (nn.GELU(), nn.Linear(64, 64))))
    candidate = replaced(model, layers.Packed)
    for at in (0, 2, 4):
        candidate[at].approximate = "tanh"
    result = compare(model, candidate, torch.randn(16, 64))
    assert [row.address for row in result.suspects] == ["0/gelu/0", "2/gelu/0", "4/gelu/0"], result


@pytest.mark.parametrize("make", [layers.Int8, layers.WithActivations, layers.Packed])
def test_scales_that_are_moved_into_the_norm_before_a_layer_are_no_fault(make):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.Tanh()), torch.randn(16, 64)
    smoothed, factors = copy.deepcopy(model), torch.randn(64).mul(0.3).exp()
    smoothed[0].weight.data /= factors
    smoothed[1].weight.data *= factors
    result = compare(model, replaced(smoothed, make), x)
    assert result.outcome == "rounding", result
    smoothed[0].weight.data *= factors
    assert compare(model, replaced(smoothed, make), x).culprit.startswith("1/")


def test_calibrated_methods_pass_although_their_weights_are_further_off():
    model, _ = mlp(width=128)
    inputs = torch.randn(512, 8) @ torch.randn(8, 64) + 0.02 * torch.randn(512, 64)
    plain = replaced(model, partial(layers.Int8, bits=4))
    calibrated = copy.deepcopy(plain)
    for at in (0, 2, 4):
        calibrated[at] = layers.gptq(model[at], model[:at](inputs).detach())
    errors = [(it[0].codes * it[0].scale - model[0].weight).norm() for it in (calibrated, plain)]
    assert errors[0] > 1.2 * errors[1]
    assert error_of(calibrated, model, inputs) < error_of(plain, model, inputs)
    assert compare(model, calibrated, inputs[:16]).outcome == "rounding"


@pytest.mark.parametrize(("ratio", "is_ok"), [(0.9, True), (0.7, True), (0.3, False)])
def test_clipping_passes_while_its_error_is_similar(ratio, is_ok):
    model, x = mlp(width=256)
    plain, candidate = (replaced(model, partial(layers.clipped, ratio=it)) for it in (1, ratio))
    assert (error_of(candidate, model, x) < 1.3 * error_of(plain, model, x)) == is_ok
    assert compare(model, candidate, x).ok == is_ok


@pytest.mark.parametrize("name", BY_HAND)
@pytest.mark.parametrize("tokens", [1, 17])
def test_outliers_in_weights_and_activations_accuse_nobody(name, tokens):
    model, x = mlp(tokens=tokens)
    for at in (0, 2, 4):
        model[at].weight.data *= torch.randn(len(model[at].weight), 1).exp()
        model[at].weight.data[::5, 3] *= 40
    x[:, 7] *= 100
    result = compare(model, replaced(model, BY_HAND[name]), x)
    assert result.outcome == "rounding", result


def test_the_precision_rule_does_not_blame_a_format_that_makes_all_the_error():
    model, x = mlp()
    candidate = copy.deepcopy(model)
    candidate[4] = layers.Int8(model[4], bits=3)
    assert error_of(candidate, model, x) > 0.15
    result = compare(model, candidate, x)
    assert result.outcome == "rounding"
    assert any("The formats make most of the results' error" in note for note in result.notes)


@pytest.mark.parametrize(
    ("layer", "make", "example"),
    [
        (partial(nn.Conv2d, 8, 16, 3), layers.Convolution, partial(torch.randn, 2, 8, 6, 6)),
        (partial(nn.Embedding, 50, 32), layers.Table, partial(torch.randint, 50, (2, 9))),
    ],
)
def test_convolutions_and_tables_by_hand(layer, make, example):
    torch.manual_seed(0)
    model, x = nn.Sequential(layer(), nn.Tanh()), example()
    candidate = replaced(model, make, layer.func)
    assert compare(model, candidate, x).outcome == "rounding"
    candidate[0].scale *= 1.05
    assert_blames(compare(model, candidate, x), "0", "wrong scale")


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(64, 32), nn.Linear(64, 32)

    def forward(self, x):
        return self.q(x) * self.k(x).tanh()


class Fused(nn.Module):
    def __init__(self, model, make):
        super().__init__()
        both = nn.Linear(64, 64)
        both.load_state_dict(
            {it: torch.cat([getattr(model.q, it), getattr(model.k, it)]) for it in both.state_dict()}
        )
        self.both = make(both)

    def forward(self, x):
        q, k = self.both(x).chunk(2, -1)
        return q * k.tanh()


@pytest.mark.parametrize("make", [layers.Int8, layers.Float8, layers.Packed])
def test_fused_layers_are_matched_by_their_values(make):
    torch.manual_seed(0)
    model, x = Projections(), torch.randn(16, 64)
    model.q.weight.data *= 5
    candidate = Fused(model, make)
    assert compare(model, candidate, x).outcome == "rounding"
    candidate.both.scale *= 1.2
    assert_blames(compare(model, candidate, x), "both", "wrong scale")


def test_renamed_layers_are_matched_by_their_values_or_their_turn():
    model, x = mlp()
    candidate = nn.Sequential()
    for name, module in zip("abcde", replaced(model, layers.Packed), strict=True):
        candidate.add_module(name, module)
    assert compare(model, candidate, x).outcome == "rounding"
    candidate.c.is_swapped = True
    assert_blames(compare(model, candidate, x), "c", "another order")


@pytest.mark.parametrize("make", [layers.Int8, layers.Packed])
def test_gradients_through_quantized_layers_are_judged_with_the_format(make):
    model, x = mlp()
    candidate = replaced(model, make)
    result = compare(model, candidate, x, gradients=True)
    assert result.outcome == "rounding", result
    assert result.gradients["input 0"] > 1e-3
    candidate[3].register_full_backward_hook(lambda _, gradients, __: (3 * gradients[0],))
    assert not compare(model, candidate, x, gradients=True).ok


def test_a_model_that_is_quantized_on_both_sides_is_compared_as_any_other():
    model, x = mlp()
    reference = replaced(model, layers.Int8)
    candidate = copy.deepcopy(reference)
    assert compare(reference, candidate, x).outcome == "equal"
    candidate[2].scale *= 1.001
    assert compare(reference, candidate, x).culprit == "2/mul/0"


def test_a_format_that_cannot_be_read_is_unknown_and_says_what_to_do():
    model, x = mlp()
    candidate = replaced(model, layers.Codebook)
    result = compare(model, candidate, x)
    assert (result.outcome, result.culprit) == ("unknown", None)
    assert "the format of 0.codes (uint8 codes) could not be read" in result.unknown
    assert "tolerance=" in result.unknown
    assert [row.address for row in result.rows if row.status == "unchecked"] == [
        f"{it}/linear/0" for it in "024"
    ]
    assert compare(model, candidate, x, tolerance=0.3).ok
    candidate[2].table *= 2
    assert compare(model, candidate, x, tolerance=0.3).culprit == "2/linear/0"


def test_a_fault_beside_a_format_that_cannot_be_read_is_still_found():
    model, x = mlp()
    candidate = replaced(model, layers.Codebook)
    candidate[1].approximate = "tanh"
    assert_blames(compare(model, candidate, x), "1", "approximate", reason="option")


def dynamic(model, spec):
    return torch.ao.quantization.quantize_dynamic(model, spec)


@pytest.mark.parametrize(
    ("qconfig", "format"),
    [
        ("default_dynamic_qconfig", "int8 per tensor, on activations in int7 per tensor with zero points"),
        ("per_channel_dynamic_qconfig", "int8 per row, on activations in int7 per tensor with zero points"),
        ("float16_dynamic_qconfig", "float16"),
    ],
)
def test_the_dynamic_modules_of_torch_ao(qconfig, format):
    model, x = mlp()
    spec = {nn.Linear: getattr(torch.ao.quantization, qconfig)}
    result = compare(model, dynamic(model, spec), x)
    assert result.outcome == "rounding", result
    assert result.rows[0].detail == f"its weight is in {format}"
    wrong = copy.deepcopy(model)
    wrong[2].weight.data *= 1.05
    assert_blames(compare(model, dynamic(wrong, spec), x), "2", "is 1.05 times")


@pytest.mark.parametrize(
    "qconfig", ["float_qparams_weight_only_qconfig", "float_qparams_weight_only_qconfig_4bit"]
)
def test_the_embeddings_of_torch_ao(qconfig):
    torch.manual_seed(0)
    model, ids = nn.Sequential(nn.Embedding(50, 64), nn.Tanh()), torch.arange(20)
    spec = {nn.Embedding: getattr(torch.ao.quantization, qconfig)}

    def quantized(source):
        result = dynamic(source, spec)
        result[0].dtype = result[0].weight().dtype  # torch leaves it at 8 bits
        return result

    assert compare(model, quantized(model), ids).outcome == "rounding"
    wrong = copy.deepcopy(model)
    wrong[0].weight.data[30] *= 2
    assert compare(model, quantized(wrong), ids).ok  # the example does not look that row up
    wrong[0].weight.data[3] *= 2
    assert_blames(compare(model, quantized(wrong), ids), "0", "in row 3")


def test_a_dynamic_lstm_is_unknown():
    torch.manual_seed(0)
    model = nn.Sequential(nn.LSTM(16, 16)).eval()
    result = compare(model, dynamic(model, {nn.LSTM}), torch.randn(5, 2, 16))
    assert result.outcome == "unknown", result


@pytest.mark.parametrize("width", [64, 512], ids=["with its weights", "without"])
@pytest.mark.parametrize("name", ["int8 per row", "int4 in blocks of 32 with zero points"])
def test_a_saved_run_keeps_its_formats(tmp_path, name, width):
    model, x = mlp(width=width)
    candidate = replaced(model, BY_HAND[name])
    result = compare(model, save_run(candidate, x, tmp_path / "healthy"), x)
    assert result.outcome == "rounding", result
    assert result.rows[0].detail == f"its weight is in {name}"
    candidate[2].scale *= 1.05
    result = compare(model, save_run(candidate, x, tmp_path / "wrong"), x)
    assert [(row.address, row.reason) for row in result.suspects] == [("2/linear/0", "weight")], result
    assert "wrong scale" in result.suspects[0].detail


@pytest.mark.parametrize(
    "damage",
    [
        lambda it: it["weight"]["format"].update(element="int0"),
        lambda it: it["weight"]["format"].update(block=[-1, 0]),
        lambda it: it.update(call=999),
        lambda it: it.update(steps=[]),
    ],
)
def test_a_saved_run_with_a_damaged_format_is_refused(tmp_path, damage):
    model, x = mlp()
    path = save_run(replaced(model, layers.Int8), x, tmp_path / "run") / "tape.json"
    data = json.loads(path.read_text())
    damage(data["quantized"][0])
    del data["crc32"], data["tensors_crc32"]
    path.write_text(json.dumps(data))
    with pytest.raises(optap.OptapError, match="damaged"):
        compare(model, path.parent, x)


def test_a_config_that_quantizes_is_still_a_suspect():
    model, x = mlp()
    config = {"features": [{"use": "fake_quant", "select": "*/linear/*", "format": "int8"}]}
    assert [row.reason for row in compare(model, config, x).suspects] == ["config"] * 3


@pytest.mark.long
def test_comparing_does_not_import_torchao():
    code = (
        "import sys, torch; from optap_plugins.analysis import compare; m = torch.nn.Linear(2, 2); "
        "compare(m, m, torch.ones(2)); assert 'torchao' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
