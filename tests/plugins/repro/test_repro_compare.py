"""Each kind of culprit gets a script that exits with 1, and with 0 once the fault is edited out of it."""

import threading

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import optap
from compare_models import Apply, cast, transformer
from optap_plugins.analysis import compare, save_run
from repro_scripts import elements, run, script, stored  # noqa: F401

# ruff: noqa: F811


def mlp(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), Apply(function), nn.Linear(32, 8))


def between(right, wrong, **options):
    return compare(mlp(right), mlp(wrong), torch.randn(8, 16), **options)


def assert_shows(result, script, *fix):
    assert result.save_repro(script) == script
    status, output = run(script)
    assert (status, "expected:" in output, "got:" in output) == (1, True, True)
    assert f"Culprit: {result.culprit}" in script.read_text()
    if fix:
        assert run(script, *fix)[0] == 0


def test_one_wrong_element_of_a_weight_is_all_that_is_left(script):
    model, example = transformer()
    other = cast(model)
    other[1].up.weight.data[40, 7] += 1
    assert_shows(compare(model, other, example), script)
    tensors = stored(script)
    assert elements(script) <= 16
    assert other[1].up.weight[40, 7] in tensors["w2"] and model[1].up.weight[40, 7] in tensors["w0"]
    save_file(tensors | {"w2": tensors["w0"].clone()}, script.with_suffix(".safetensors"))
    assert run(script)[0] == 0


def test_a_table_is_cut_down_to_the_row_that_is_wrong(script):
    model = nn.Sequential(nn.Embedding(5000, 64), nn.Linear(64, 8))
    other = cast(model)
    other[0].weight.data[4321] *= 2
    assert_shows(compare(model, other, torch.tensor([[5, 77, 4321, 9]])), script)
    assert elements(script) <= 16


@pytest.mark.parametrize(
    ("dtype", "eps"), [(torch.float32, 0.01), (torch.bfloat16, 0.5), (torch.bfloat16, 0.001)]
)
def test_a_wrong_option_even_below_the_noise_of_its_dtype(script, dtype, eps):
    model, example = transformer()
    other = cast(model, dtype)
    other[0].norm.eps = eps
    assert_shows(compare(model, other, example), script, (f"eps={eps}", "eps=1e-05"))
    assert stored(script)["x0"].shape == (1, 1, 32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_segment_has_the_operators_of_both_sides_with_their_sizes_cut(script, dtype):
    model, example = transformer()
    other = cast(model, dtype)
    other[1].attn.fused, other[1].attn.scale = False, 0.75
    assert_shows(compare(model, other, example), script, ("mul(0.75)", "mul(0.25)"))
    assert "F.scaled_dot_product_attention(" in script.read_text()
    assert elements(script) <= 3 * 2 * 12 * 32 / 4


def test_shrinking_does_not_make_a_fault_of_its_own(script):
    # On a shorter last axis, the two would differ even with the right divisor.
    result = compare(Apply(lambda x: x.mean(-1)), Apply(lambda x: x.sum(-1) / 31), torch.randn(64, 32))
    assert_shows(result, script, ("div(31)", "div(32)"))
    assert stored(script)["x0"].shape == (4, 32)


@pytest.mark.parametrize(
    ("right", "wrong", "fix"),
    [
        (lambda x: x + x.sin(), lambda x: x.sin(), ("return [x1]", 'return [x1 + tensors["x0"]]')),
        (functional.silu, lambda x: functional.silu(x.bfloat16()).float(), (".bfloat16()", ".float()")),
        (lambda x: functional.dropout(x, 0.1), lambda x: functional.dropout(x, 0.5), ("p=0.5", "p=0.1")),
        (lambda x: x.clone().mul_(2), lambda x: x.clone().mul_(3), ("mul_(3)", "mul_(2)")),
        (lambda x: x[:, torch.arange(32)], lambda x: x.flip(-1), ("flip(-1)", "clone()")),
        (lambda x: 1 - x.mT.sin().T, lambda x: 2 - x.mT.sin().T, ("2 - ", "1 - ")),
        (lambda x: x.sort(-1)[0], lambda x: x.sort(0)[0], ("sort(0)", "sort(-1)")),
    ],
    ids=["left out", "downcast", "random", "in place", "moves", "reflected", "two results"],
)
def test_kinds_of_operator(script, right, wrong, fix):
    assert_shows(between(right, wrong), script, fix)


def test_a_call_that_is_given_another_tensor(script):
    result = between(lambda x: x.sin() * x.cos() + x, lambda x: x.sin() * (y := x.cos()) + y)
    assert result.suspects[0].reason == "input"
    assert_shows(result, script)
    assert script.read_text().count(".add(") == 2


def test_an_overflow(script):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
    model[0].weight.data *= 3e4
    result = compare(model, model, 3 * torch.randn(16, 64), autocast=torch.float16)
    assert_shows(result, script, ('"cpu", torch.float16', '"cpu", enabled=False'))


def test_rounding_is_followed_to_the_operator_that_shows_its_harm(script):
    model = Apply(lambda x: x * (torch.arange(512.0)[:, None] @ 100 ** -(torch.arange(16)[None] / 16)).cos())
    result = compare(model, model, torch.randn(512, 16), autocast=torch.bfloat16)
    assert result.culprit == "/matmul/0"
    assert_shows(result, script, ('"cpu", torch.bfloat16', '"cpu", enabled=False'))
    assert ".cos()" in script.read_text()


def test_strict_allows_no_bit_to_differ(script):
    assert_shows(between(functional.silu, lambda x: x * x.sigmoid(), strict=True), script)
    assert "TOLERANCE = 0.0\n" in script.read_text()


def test_a_saved_run_is_shown_with_its_options(script, tmp_path):
    model, example = transformer()
    other = cast(model)
    other[1].norm.eps = 0.1
    result = compare(model, save_run(other, example, tmp_path / "run"), example)
    assert_shows(result, script, ("eps=0.1", "eps=1e-05"))


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        gate = x.sigmoid()
        ctx.save_for_backward(x, gate)
        ctx.factor = factor
        return x * gate

    @staticmethod
    def backward(ctx, gradient):
        x, gate = ctx.saved_tensors
        return gradient * (gate + ctx.factor * x * gate * (1 - gate)), None


def test_a_function_is_written_anew_from_its_operators(script):
    result = between(functional.silu, lambda x: Swish.apply(x, 0.5), gradients=True)
    assert result.culprit == "1/Swish/0"
    assert_shows(result, script, ("mul(0.5)", "mul(1.0)"))
    assert elements(script) <= 16


def test_a_detach(script):
    result = between(lambda x: x * x.sigmoid(), lambda x: x * x.sigmoid().detach(), gradients=True)
    assert_shows(result, script, (".detach()  #", "  #"))


def test_a_frozen_weight(script):
    other = mlp(functional.silu)
    other[0].weight.requires_grad_(False)
    result = compare(mlp(functional.silu), other, torch.randn(8, 16), gradients=True)
    assert_shows(result, script, (".detach()  #", "  #"))


class TimeFirst(nn.Linear):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).transpose(0, 1).contiguous()


def test_a_detach_after_a_layer_that_works_in_another_layout(script):
    right, wrong = (mlp(it) for it in (functional.silu, lambda x: functional.silu(x.detach())))
    wrong[0].__class__ = TimeFirst
    result = compare(right, wrong, torch.randn(3, 5, 16), gradients=True)
    assert_shows(result, script, (".detach()  #", "  #"))


class ThroughNumpy(Swish):
    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(2 * gradient.numpy()), None


class FillsUnseen(Swish):
    @staticmethod
    def backward(ctx, gradient):
        result = torch.zeros_like(gradient)
        with torch._C.DisableTorchFunction():  # as an extension in C++ would
            result.copy_(2 * gradient)
        return result, None


def numpy_silu(x):
    return x / (2 + np.exp(-x))


class NumpyForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(numpy_silu(x.detach().numpy()))


STATE = threading.Lock()


class WithState(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with STATE:
            return torch.from_numpy(numpy_silu(x.detach().numpy()))


@pytest.mark.parametrize(
    ("wrong", "text"),
    [
        (lambda x: ThroughNumpy.apply(x, 1.0), "class ThroughNumpy(Swish)"),
        (lambda x: FillsUnseen.apply(x, 1.0), "DisableTorchFunction"),
    ],
    ids=["numpy", "kernel"],
)
def test_a_function_whose_backward_leaves_torch_is_copied(script, wrong, text):
    between(functional.silu, wrong, gradients=True).save_repro(script)
    assert text in script.read_text() and run(script)[0] == 1


def test_a_function_whose_forward_leaves_torch_is_copied_with_what_it_calls(script):
    result = between(functional.silu, NumpyForward.apply)
    assert_shows(result, script, ("2 + np.exp", "1 + np.exp"))


def test_tensors_that_are_damaged_do_not_pass_for_a_fix_in_silence(script):
    between(functional.silu, functional.gelu).save_repro(script)
    assert "damaged" not in run(script)[1]
    save_file({key: it * 0 for key, it in stored(script).items()}, script.with_suffix(".safetensors"))
    assert "repro.safetensors has been changed or damaged" in run(script)[1]


def hooked(x):
    y = functional.silu(x)
    y.register_hook(lambda gradient: 2 * gradient)
    return y


@torch.library.custom_op("repro_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@pytest.mark.parametrize(
    ("wrong", "gradients", "reason"),
    [
        (lambda x: WithState.apply(x), False, "WithState computes outside torch's operators, and cannot be"),
        (hooked, True, "as in a hook"),
        (lambda x: torch.from_numpy(2 * x.numpy()) * 1, False, "where no operator was seen"),
        (doubled, False, "not one of torch's own operators"),
    ],
    ids=["no source", "hook", "numpy", "custom operator"],
)
def test_what_needs_the_models_code_is_an_error_and_no_script(script, wrong, gradients, reason):
    result = between(functional.silu, wrong, gradients=gradients)
    with pytest.raises(optap.OptapError, match=f"No script was written for {result.culprit}: .*{reason}"):
        result.save_repro(script)
    assert not list(script.parent.iterdir())


def test_a_result_without_a_culprit_has_no_script(script):
    with pytest.raises(optap.OptapError, match="there is no culprit: the outcome is 'equal'"):
        between(functional.silu, functional.silu).save_repro(script)
