"""The real run is judged: no all-clear for a wrong result, and no blame for a right one."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import optap
from compare_models import Apply, blamed, cast, relative, transformer
from optap_plugins.analysis import assert_same, compare, find_nan, save_run

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def test_the_four_outcomes():
    model, x = transformer()
    wrong = cast(model)
    wrong[0].norm.eps = 1.0
    silent = Apply(lambda x: x.sin() is None or None)
    results = [
        compare(model, cast(model), x),
        compare(model, cast(model, torch.bfloat16), x),
        compare(model, wrong, x),
        compare(silent, silent, x),
    ]
    assert [it.outcome for it in results] == ["equal", "rounding", "differs", "unknown"]
    assert [it.ok for it in results] == [True, True, False, False]
    assert [it.to_dict()["outcome"] for it in results] == [it.outcome for it in results]
    assert str(results[3]).startswith("No verdict.")


def test_python_numbers_are_results_too():
    ours, theirs = Apply(lambda x: x.sum().item()), Apply(lambda x: x.sum().item() + 1)
    assert compare(ours, ours, torch.ones(3)).outcome == "equal"
    assert compare(ours, theirs, torch.ones(3)).outcome == "differs"


@both_dtypes
@pytest.mark.parametrize("factor", [1.0, 1.1])
def test_results_that_are_wrong_only_when_untapped(factor, dtype):
    model, x = transformer()
    candidate = cast(model, dtype)
    candidate.register_forward_hook(
        lambda *it: it[2] if optap.taps(candidate) else (it[2].float() * factor + 1e-7).to(dtype)
    )
    result = compare(model, candidate, x)
    assert (result.ok, result.hidden, result.culprit) == (factor == 1, factor != 1, None)


@pytest.mark.parametrize("factor", [1.0, 1.1])
def test_gradients_that_are_wrong_only_when_compiled(factor):
    def backend(graph, inputs):
        def run(*args):
            return [(it * factor - (it * (factor - 1)).detach()) for it in graph(*args)]

        return run

    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(4, 8)
    result = compare(model, torch.compile(Apply(cast(model)), backend=backend), x, gradients=True)
    assert result.ok == (factor == 1)
    assert result.gradients["0.weight"] == pytest.approx(factor - 1, abs=1e-4)


@pytest.mark.parametrize("preserve", [True, False])
def test_a_checkpoint_that_recomputes_another_dropout_mask(preserve):
    def body(x):
        return functional.dropout(x.sin(), 0.5).exp()

    candidate = Apply(lambda x: checkpoint(body, x, use_reentrant=False, preserve_rng_state=preserve))
    result = compare(Apply(body), candidate, torch.randn(64), gradients=True)
    assert result.ok == preserve
    assert preserve or result.suspects[0].phase == "backward"


def test_a_candidate_that_seeds_the_generator_itself():
    def twice(x, reseed=False):
        first = functional.dropout(x, 0.5)
        if reseed:
            torch.manual_seed(0)
        return first + functional.dropout(x.cos(), 0.5)

    result = compare(Apply(twice), Apply(lambda x: twice(x, True)), torch.randn(64))
    assert (blamed(result), result.confirmed) == ([("/dropout/1", "random")], True)


def test_other_random_numbers_are_no_fault_and_hide_none():
    def extra_draw(x, scale=1.0):
        torch.rand(3)
        return functional.dropout(x, 0.5).sin() * scale

    reference, x = Apply(lambda x: functional.dropout(x, 0.5).sin() * 1.0), torch.randn(64)
    result = compare(reference, Apply(extra_draw), x, gradients=True)
    assert result.ok
    assert any("other random numbers" in note for note in result.notes)
    assert compare(reference, Apply(lambda x: extra_draw(x, 1.5)), x).culprit == "/mul/0"


def test_dropout_that_cannot_be_drawn_again_gives_no_verdict():
    def by_hand(x):
        return x * (torch.rand_like(x) < 0.5) * 2

    result = compare(Apply(lambda x: functional.dropout(x, 0.5)), Apply(by_hand), torch.randn(64))
    assert result.outcome == "unknown"
    assert "eval()" in result.unknown


@pytest.mark.parametrize("filled", [8, 7])
def test_memory_that_is_read_before_it_is_filled(filled):
    def padded(x):
        torch.empty(2).fill_(1)
        out = torch.empty(8)
        out[:4] = x
        out[4:filled] = 0
        return out.cumsum(0)

    result = compare(Apply(lambda x: functional.pad(x, (0, 4)).cumsum(0)), Apply(padded), torch.randn(4))
    assert blamed(result) == ([] if filled == 8 else [("/empty/1", "uninitialised")])


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.last = nn.Linear(16, 6), nn.Linear(16, 16)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))
        self.residual = True

    def forward(self, x):
        weights, chosen = (self.router(x) * 0.05).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            rows, places = torch.where(chosen == number)
            out.index_add_(0, rows, 6 * weights[rows, places, None] * self.experts[number](x[rows]))
        return (out + self.last(out) if self.residual else self.last(out)).tanh()


@pytest.mark.parametrize("gradients", [False, True])
def test_a_flipped_choice_is_no_fault_and_hides_none(gradients):
    model, x = Mixture(), torch.randn(64, 16)
    port = cast(model, torch.bfloat16)
    assert relative(port(x.bfloat16()), model(x)) > 0.05
    assert compare(model, port, x, gradients=gradients).ok
    port.residual = False
    result = compare(model, port, x, gradients=gradients)
    assert (blamed(result), result.confirmed) == ([("/add/0", "structure")], True)


def test_a_fault_that_acts_only_through_a_choice_is_found():
    model, x = nn.Sequential(nn.Linear(8, 8), Apply(lambda x: x.argmax(-1))), torch.randn(32, 8)
    port = cast(model)
    port[0].bias.data[0] += 5
    result = compare(model, port, x)
    assert (result.culprit, result.confirmed) == ("0/linear/0", True)


class Rotary(nn.Module):
    def __init__(self, guarded):
        super().__init__()
        self.guarded, self.out = guarded, nn.Linear(8, 8)

    def forward(self, positions):
        with torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu") and not self.guarded):
            angles = positions[:, None] @ (1e4 ** -(torch.arange(8) / 8))[None]
        return self.out(angles.cos())


@pytest.mark.parametrize(("guarded", "start"), [(False, 3000), (True, 3000), (False, 0)])
def test_rounding_at_one_operator_that_ruins_the_result(guarded, start, tmp_path):
    model, positions = Rotary(guarded), torch.arange(8.0).repeat(4) + start
    result = compare(model, model, positions, autocast=torch.bfloat16)
    if guarded or not start:
        assert result.outcome == "rounding"
        return
    assert (blamed(result), result.confirmed) == ([("/matmul/0", "precision")], True)
    assert "more precision" in result.suspects[0].advice
    with torch.autocast("cpu"):
        got = model(positions)
    assert result.repair.before == pytest.approx(relative(got, model(positions)), rel=1e-3)
    assert result.repair.after < 0.01
    stored = compare(model, save_run(model, positions, tmp_path, autocast=torch.bfloat16), positions)
    assert (stored.culprit, stored.confirmed) == ("/matmul/0", None)


@pytest.mark.parametrize(
    ("ours", "theirs", "culprit"),
    [
        (lambda x: x.sin().exp(), lambda x: x.sin().bfloat16().float().exp(), "/bfloat16/0"),
        (lambda x: x.exp() * 2, lambda x: x.half().exp().float() * 2, "/half/0"),
        (lambda x: x.to(torch.float32).exp(), lambda x: x.to(torch.bfloat16).exp().float(), "/to/0"),
        (lambda x: x.half().float().exp(), lambda x: x.half().float().exp(), None),
        (lambda x: x * (x > 0).float(), lambda x: x * (x > 0).bfloat16().float(), None),
    ],
    ids=["round trip", "computed", "paired cast", "on both sides", "exact"],
)
def test_a_stray_downcast(ours, theirs, culprit):
    result = compare(Apply(ours), Apply(theirs), torch.randn(8, 8))
    assert blamed(result) == ([(culprit, "precision")] if culprit else [])
    assert result.confirmed == (True if culprit else None)


def test_an_option_that_one_side_leaves_unsaid():
    x = torch.randn(16, 64)
    tanh = Apply(lambda x: functional.gelu(x, approximate="tanh")).bfloat16()
    (row,) = compare(Apply(functional.gelu), tanh, x).suspects
    assert row.detail == "approximate is 'tanh' in the candidate and left at 'none' in the reference."
    assert compare(
        Apply(functional.gelu), Apply(lambda x: functional.gelu(x, approximate="none")).bfloat16(), x
    ).ok
    assert compare(Apply(lambda x: x.sum(1)), Apply(lambda x: x.sum(dim=1)).bfloat16(), x).ok


class Turned(nn.Module):
    """Attention with rotary positions, over neighbouring lanes or over halves."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.halves = False

    def turn(self, x):
        angle = torch.arange(x.shape[1])[:, None] * 0.1 ** torch.arange(4)
        cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
        a, b = x.chunk(2, -1) if self.halves else (x[..., ::2], x[..., 1::2])
        pair = [a * cos - b * sin, a * sin + b * cos]
        return torch.cat(pair, -1) if self.halves else torch.stack(pair, -1).flatten(-2)

    def forward(self, x):
        return x + functional.scaled_dot_product_attention(
            self.turn(self.q(x)), self.turn(self.k(x)), self.v(x)
        )


@both_dtypes
@pytest.mark.parametrize("gradients", [False, True])
def test_a_permutation_that_is_undone_is_no_culprit_and_hides_none(dtype, gradients):
    model, x = nn.Sequential(Turned(), Turned(), Turned()), 2 * torch.randn(2, 12, 8)
    port = cast(model, dtype)
    for layer in port:
        layer.halves = True
    assert compare(model, port, x, gradients=gradients).culprit.startswith("0/")
    for linear in (it for layer in port for it in (layer.q, layer.k)):
        linear.weight.data = linear.weight.data[[0, 2, 4, 6, 1, 3, 5, 7]]
    result = compare(model, port, x, gradients=gradients)
    assert result.ok
    assert "without harm" in result.notes[0]
    port[1].v.weight.data *= 1.5
    result = compare(model, port, x, gradients=gradients)
    assert (blamed(result), result.confirmed) == ([("1.v/linear/0", "weight")], True)


@both_dtypes
@pytest.mark.parametrize(
    "theirs",
    [
        lambda x: (x.T.contiguous().sin() * 3).softmax(0).T,
        lambda x: (x.flatten().sin() * 3).view(8, 16).softmax(-1),
        lambda x: torch.cat([(it.sin() * 3).softmax(-1) for it in x.chunk(2)]),
        lambda x: (functional.pad(x, (0, 0, 0, 3)).sin() * 3).softmax(-1)[:8],
        lambda x: (x.sin() * 3 + 2).softmax(-1),
        lambda x: (x.flip(1).sin() * 3).softmax(-1).flip(1),
    ],
    ids=["transposed", "flat", "chunked", "padded", "shifted", "reversed"],
)
def test_another_layout_is_no_culprit(theirs, dtype):
    reference = Apply(lambda x: (x.sin() * 3).softmax(-1))
    assert compare(reference, Apply(theirs).to(dtype), torch.randn(8, 16), gradients=True).ok


def test_a_positive_mask_constant():
    def masked(x):
        hidden = torch.ones(4, 4, dtype=x.dtype).triu(1)
        return (x - (65500 if x.dtype == torch.float16 else 1e30) * hidden).softmax(-1)

    assert compare(Apply(masked), Apply(masked).half(), torch.randn(4, 4)).ok


def test_a_module_that_upcasts_itself():
    class Router(nn.Linear):
        def forward(self, x):
            self.float()
            return super().forward(x.float())

    model, x = Router(8, 4), torch.randn(4, 8)
    port = cast(model, torch.bfloat16)
    assert compare(model, port, x, gradients=True).ok
    assert port.weight.dtype == torch.bfloat16
    port.bias.data += 1
    assert not compare(model, port, x).ok


def test_a_gradient_that_is_zero_but_for_noise():
    class Keys(nn.Linear):
        def forward(self, x):
            scores = x @ super().forward(x).T
            return (scores - scores.amax(-1, True)).softmax(-1)

    model = Keys(8, 8)
    for dtype in (torch.bfloat16, torch.float64):
        assert compare(model, cast(model, dtype), torch.randn(6, 8), gradients=True).ok


def kernel(forward=1.0, backward=1.0):
    class Kernel(torch.autograd.Function):
        """It runs no operator that a tap could see, if it is given float32."""

        @staticmethod
        def forward(ctx, x):
            ctx.y = np.tanh((x if x.dtype == torch.float32 else x.float()).numpy())
            result = torch.from_numpy(ctx.y * forward)
            return result if x.dtype == torch.float32 else result.to(x.dtype)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * torch.from_numpy((1 - ctx.y**2) * backward).to(gradient.dtype)

    return Apply(Kernel.apply)


@both_dtypes
@pytest.mark.parametrize("ours", [nn.Tanh, kernel], ids=["against an operator", "against a kernel"])
@pytest.mark.parametrize("factor", [1.0, 1.2])
def test_a_wrong_backward_is_blamed_on_its_function(factor, ours, dtype):
    model = nn.Sequential(nn.Linear(8, 8), ours(), nn.Linear(8, 8), ours(), nn.Linear(8, 8))
    port = copy.deepcopy(model)
    port[1], port[3] = kernel(backward=factor), kernel()
    result = compare(model, port.to(dtype), torch.randn(16, 8), gradients=True)
    if factor == 1:
        assert result.ok
        return
    (row,) = result.suspects
    assert (row.address, row.phase, result.confirmed) == ("1/Kernel/0", "backward", True)
    file, line = row.source.rsplit(":", 1)
    assert "return gradient *" in open(file).readlines()[int(line) - 1]  # noqa: PTH123, SIM115
    assert result.shares[0][0] == "1/Kernel/0"


def test_a_wrong_forward_of_a_kernel_is_blamed_on_its_function():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    port = copy.deepcopy(model)
    port[1] = kernel(forward=1.2)
    result = compare(model, port.bfloat16(), torch.randn(16, 8))
    assert (blamed(result), result.confirmed) == ([("1/Kernel/0", "kernel")], True)


@pytest.mark.parametrize("where", ["activation", "parameter"])
def test_a_gradient_hook(where):
    model, x = transformer()
    port = cast(model)
    if where == "parameter":
        port[1].up.weight.register_hook(lambda gradient: gradient / 2)
    else:
        forward = port[1].up.forward
        port[1].up.forward = lambda x: [
            out := forward(x),
            out.requires_grad and out.register_hook(torch.neg),
        ][0]
    result = compare(model, port, x, gradients=True)
    assert (blamed(result), result.confirmed) == ([("1.up/linear/0", "gradient")], True)


class Field:
    def __init__(self, tensor):
        self.tensor, self.kind = tensor, "scalar"


class FieldLinear(nn.Linear):
    def forward(self, field):
        return {"field": Field(super().forward(field.tensor)), "size": field.tensor.norm()}


def test_tensors_in_plain_objects_are_cast_and_compared():
    model, field = FieldLinear(8, 8), Field(torch.randn(4, 8))
    result = compare(model, cast(model, torch.bfloat16), field, gradients=True)
    assert (result.outcome, list(result.outputs)) == ("rounding", ["field.tensor", "size"])
    assert (field.tensor.dtype, field.tensor.requires_grad) == (torch.float32, False)
    port = cast(model)
    port.bias.data += 1
    assert compare(model, port, field).culprit == "/linear/0"


def test_strict_mode_names_the_first_operator_that_changes_a_bit():
    model, x = transformer()
    assert compare(model, cast(model), x, strict=True).outcome == "equal"
    port = cast(model)
    port[1].attn.fused = False
    assert compare(model, port, x).ok
    result = compare(model, port, x, strict=True)
    assert (result.culprit.partition("/")[0], result.suspects[0].reason) == ("1.attn", "bits")


def test_assert_same_raises_the_verdict():
    model, x = transformer()
    port = cast(model, torch.bfloat16)
    assert assert_same(model, port, x).outcome == "rounding"
    port[1].norm.eps = 5.0
    with pytest.raises(AssertionError, match=r"Culprit: 1\.norm/layer_norm/0(.|\n)*eps is 5"):
        assert_same(model, port, x, gradients=True)


def test_testing_the_truth_of_a_result_warns():
    model, x = Apply(torch.log), -torch.ones(2)
    for result in (compare(model, Apply(torch.exp), x), find_nan(model, x)):
        with pytest.warns(optap.OptapWarning, match=r"\.ok") as caught:
            assert result
        assert caught[0].filename == __file__
        with warnings.catch_warnings(action="error"):
            assert not result.ok
            str(result)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.edit = nn.Linear(8, 8), nn.Linear(8, 8), lambda a, b: (a, b)

    def forward(self, x):
        return self.edit(self.a(x), self.b(x))


@pytest.mark.parametrize("fault", ["detached", "all detached", "frozen"])
def test_a_gradient_that_the_candidate_lacks(fault):
    model = Heads()
    port = cast(model)
    if fault == "frozen":
        port.b.weight.requires_grad_(False)
    else:
        port.edit = lambda a, b: (a if fault == "detached" else a.detach(), b.detach())
    result = compare(model, port, torch.randn(4, 8), gradients=True)
    assert (result.outcome, result.gradients["b.weight"]) == ("differs", pytest.approx(1))


@pytest.mark.parametrize("accepts", [{"tolerance": 0.01}, {"exclude": "a"}])
def test_an_accepted_difference_hides_no_other(accepts):
    model, x = Heads(), torch.randn(4, 8)
    port = cast(model)
    port.a.weight.data *= 1.001
    assert compare(model, port, x, gradients=True, **accepts).ok
    port.edit = lambda a, b: (a, b.detach())
    assert not compare(model, port, x, gradients=True, **accepts).ok
    port.edit = lambda a, b: (b, a)
    assert not compare(model, port, x, **accepts).ok


@pytest.mark.parametrize("mask", [-1e4, -1e6, -1e8, -1e9])
def test_a_mask_in_a_result_drowns_no_fault(mask):
    def masked(scale):
        return Apply(lambda x: (x * scale).masked_fill(torch.arange(8) > 5, mask))

    assert compare(masked(1.0), masked(1.5), torch.randn(4, 8)).culprit == "/mul/0"
    assert compare(masked(1.0), masked(1.0).bfloat16(), torch.randn(4, 8)).ok


def test_very_negative_results_are_not_taken_for_masks():
    x = -1e9 * (1 + torch.rand(8))
    assert compare(Apply(lambda x: x * 1), Apply(lambda x: x * 3), x).outcome == "differs"


def test_a_renamed_result_and_an_array_are_judged():
    reference = Apply(lambda x: {"same": x.sin(), "old": x.cos(), "array": x.numpy() + 1})
    for new, plus, outcome in ((1, 1, "equal"), (2, 1, "differs"), (1, 2, "differs")):
        port = Apply(
            lambda x, new=new, plus=plus: {"same": x.sin(), "new": x.cos() * new, "array": x.numpy() + plus}
        )
        assert compare(reference, port, torch.randn(8)).outcome == outcome


def test_the_imaginary_part_of_a_result_gets_a_gradient():
    ours, theirs = (
        Apply(lambda x: torch.complex(x, x.sin())),
        Apply(lambda x: torch.complex(x, x.sin().detach())),
    )
    assert not compare(ours, theirs, torch.randn(8), gradients=True).ok


def test_a_deep_lstm_in_bfloat16_is_rounding():
    for _ in range(3):
        model = nn.LSTM(8, 8, 2)
        assert compare(model, cast(model, torch.bfloat16), torch.randn(6, 4, 8), gradients=True).ok


def test_a_saved_run_needs_its_own_loss(tmp_path):
    model, x = nn.Linear(2, 2), torch.ones(2)
    save_run(model, x, tmp_path, loss=torch.sum)
    assert compare(model, tmp_path, x, loss=torch.sum).ok
    with pytest.raises(optap.ConfigError, match="saved with a loss"):
        compare(model, tmp_path, x, gradients=True)
