"""Runs that differ in their operators, write in place, draw random numbers or go backward."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import optap
from compare_models import Apply, blamed, cast, transformer
from optap_plugins.analysis import compare

pytestmark = pytest.mark.usefixtures("on_device")

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def unfused(model, dtype):
    model = cast(model, dtype)
    for block in model:
        block.attn.fused = False
    return model


@both_dtypes
def test_another_attention_is_listed_and_derails_nothing(dtype):
    model, x = transformer()
    candidate = unfused(model, dtype)
    result = compare(model, candidate, x, gradients=True)
    assert result.ok
    assert [it.address for it in result.only_reference] == [
        f"{n}.attn/scaled_dot_product_attention/0" for n in "01"
    ]
    assert "0.attn/softmax/0" in [it.address for it in result.only_candidate]
    assert {row.address: row.reference_address for row in result.rows}[
        "0.attn/transpose/1"
    ] == "0.attn/transpose/0"
    assert compare(unfused(model, torch.float32), cast(model, dtype), x).ok

    candidate[0].attn.out.weight.data[0, 0] += 0.1
    assert blamed(compare(model, candidate, x)) == [("0.attn.out/linear/0", "weight")]


@both_dtypes
def test_a_fault_inside_another_attention_is_blamed_there_once(dtype):
    model, x = transformer()
    candidate = unfused(model, dtype)
    candidate[0].attn.scale *= 2
    result = compare(model, candidate, x)
    (row,) = result.suspects
    assert (row.address.partition("/")[0], row.reason) == ("0.attn", "structure")
    assert "softmax" in row.detail
    assert "scaled_dot_product_attention" in row.detail
    assert len(result.only_reference) == 2


def test_extra_casts_shift_the_numbers_and_not_the_pairs():
    reference = Apply(lambda x: x.exp().to(torch.float32) * 2)
    result = compare(
        reference, Apply(lambda x: x.to(torch.float64).exp().to(torch.float32) * 2), torch.randn(8)
    )
    assert result.ok
    assert [(row.address, row.reference_address) for row in result.rows][1] == ("/to/1", "/to/0")
    assert [it.address for it in result.only_candidate] == ["/to/0"]
    wrong = Apply(lambda x: x.to(torch.float64).exp().to(torch.float32) * 2.001)
    assert blamed(compare(reference, wrong, torch.randn(8))) == [("/mul/0", "option")]


@both_dtypes
@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (lambda x: x.sin().exp(), lambda x: (x.sin() * 1.2).exp(), [("/mul/0", "structure")]),
        (lambda x: x.sin().relu().exp(), lambda x: x.sin().exp(), [("/relu/0", "structure")]),
        (lambda x: x.sin().relu(), lambda x: x.sin().tanh(), [("/tanh/0", "structure")]),
        (lambda x: x.sin().cos() + x, lambda x: (y := x.sin()).cos() + y, [("/add/0", "input")]),
        (lambda x: x.sin() - x, lambda x: x - x.sin(), [("/sub/0", "input")]),
        (lambda x: x.sum(0), lambda x: x.sum(1), [("/sum/0", "option")]),
        (lambda x: x.sin() + x, lambda x: x + x.sin(), []),
        (lambda x: functional.silu(x).exp(), lambda x: (x * x.sigmoid()).exp(), []),
        (lambda x: (x * 0.3) @ x.T, lambda x: (x @ x.T) * 0.3, []),
        (lambda x: x.softmax(-1), lambda x: (x - x.amax(-1, True)).softmax(-1), []),
        (lambda x: x.sin().relu(), lambda x: x.sin().relu_(), []),
    ],
    ids="extra missing replaced rewired swapped axis commuted spelled-out moved shifted in-place".split(),  # noqa: SIM905
)
def test_other_code_is_blamed_only_if_it_is_another_function(ours, theirs, expected, dtype):
    result = compare(Apply(ours), Apply(theirs).to(dtype), torch.randn(8, 16))
    assert blamed(result) == expected
    assert result.ok == (not expected)


def test_returning_another_tensor_is_not_ok():
    result = compare(
        Apply(lambda x: [x.sin(), x.cos()][0]), Apply(lambda x: [x.sin(), x.cos()][1]), torch.randn(8)
    )
    assert not result.ok
    assert "returns another tensor" in result.notes[0]


def test_models_with_other_names_are_still_checked():
    model, x = transformer()
    wrapped = nn.Sequential(nn.Sequential(cast(model)))
    result = compare(model, wrapped, x)
    assert result.ok
    assert (result.only_reference, result.only_candidate) == ([], [])
    wrapped[0][0][0].up.bias.data += 0.1
    assert blamed(compare(model, wrapped, x)) == [("0.0.0.up/linear/0", "weight")]


def test_a_module_hook_that_changes_a_result_is_noticed():
    model, x = transformer()
    candidate = cast(model)
    candidate[0].norm.register_forward_hook(lambda module, args, out: out * 1.01)
    assert blamed(compare(model, candidate, x)) == [("0.attn.qkv/linear/0", "input")]
    model[0].norm.register_forward_hook(lambda module, args, out: out * 1.0)
    assert blamed(compare(model, candidate, x)) == [("0.attn.qkv/linear/0", "input")]


def test_visits_of_a_shared_module_are_told_apart():
    layer = nn.Linear(8, 8)
    model = nn.Sequential(layer, layer, layer)
    candidate = cast(model)
    with optap.attach(candidate) as tap:
        tap.after("0/linear/0@1", lambda call, out: out + 0.1)
        result = compare(model, candidate, torch.randn(2, 8))
    assert [(row.visit, row.status) for row in result.rows] == [(0, "ok"), (1, "suspect"), (2, "ok")]
    assert "Culprit: 0/linear/0@1" in str(result)


def writes(x, amount=1.0):
    x += 1
    y = x.sin()
    y[:, 0] = 0.5
    y[0].mul_(2)
    z = functional.relu(y.add_(amount), inplace=True)
    return z * x


@both_dtypes
def test_in_place_operators(dtype):
    x = torch.randn(4, 8)
    before = x.clone()
    result = compare(Apply(writes), Apply(writes).to(dtype), x, gradients=True)
    assert result.ok
    assert {row.status for row in result.rows} == {"ok"}
    assert torch.equal(x, before)
    assert blamed(compare(Apply(writes), Apply(lambda x: writes(x, 1.5)).to(dtype), x)) == [
        ("/add_/1", "option")
    ]


def test_an_operator_that_cannot_be_repeated_is_unchecked_and_not_blamed():
    model = Apply(lambda x: x[1:].as_strided((2, 2), (1, 1), 0) * 2)
    result = compare(model, cast(model), torch.randn(4, 4))
    assert result.ok
    assert [row.status for row in result.rows] == ["ok", "unchecked", "ok"]
    assert "/as_strided/0" in result.notes[0]


@pytest.mark.cpu_only("sparse tensors")
def test_sparse_results_are_unchecked():
    model = Apply(lambda x: x.to_sparse().to_dense().sin())
    result = compare(model, cast(model), torch.randn(4, 4))
    assert result.ok
    assert [result.rows[at].status for at in (0, -1)] == ["unchecked", "ok"]


def test_random_operators_draw_the_same_numbers():
    generator = torch.Generator()

    def noisy(x, p=0.5):
        return functional.dropout(x, p) + torch.randn_like(x) + torch.rand(8, generator=generator)

    x = torch.randn(16, 8)
    states = torch.get_rng_state(), generator.get_state()
    result = compare(Apply(noisy), Apply(noisy), x)
    assert result.outputs["output"].max_abs == 0
    assert all(map(torch.equal, states, (torch.get_rng_state(), generator.get_state())))
    assert compare(Apply(noisy), Apply(noisy).bfloat16(), x, gradients=True).ok
    assert blamed(compare(Apply(noisy), Apply(lambda x: noisy(x, 0.2)), x)) == [("/dropout/0", "option")]


def test_a_candidate_left_in_training_mode_is_blamed():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)).eval()
    (row,) = compare(model, cast(model).train(), torch.randn(4, 8)).suspects
    assert row.detail == "training is True in the candidate and False in the reference."


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(8, 4, max_norm=0.5), nn.BatchNorm1d(4)
        self.register_buffer("average", torch.zeros(4))
        self.gain, self.calls = nn.Parameter(torch.full((4,), 3.0)), 0

    def forward(self, ids):
        self.calls += 1
        self.gain.data.mul_(0.5)
        x = self.norm(self.table(ids))
        self.average = 0.9 * self.average + 0.1 * x.detach().abs().mean(0)
        return x * self.gain * self.calls + self.average


@both_dtypes
def test_models_in_training_are_left_as_they_were(dtype):
    model = Stateful()
    for candidate in (cast(model, dtype), model):
        before = [{key: it.clone() for key, it in side.state_dict().items()} for side in (model, candidate)]
        buffers = list(candidate.buffers())
        result = compare(model, candidate, torch.arange(8), gradients=True)
        assert blamed(result) == []
        assert result.outputs["output"].rel_l2 < 0.02
        for side, state in zip((model, candidate), before, strict=True):
            torch.testing.assert_close(dict(side.state_dict()), state, rtol=0, atol=0)
            assert (side.training, side.calls) == (True, 0)
            assert all(it.grad is None for it in side.parameters())
        assert all(a is b for a, b in zip(buffers, candidate.buffers(), strict=True))


def test_a_model_that_raises_is_left_as_it_was():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(5, 2))
    with pytest.raises(RuntimeError, match="shapes"):
        compare(model, cast(model), torch.randn(3, 4))
    assert model[0].num_batches_tracked == 0


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.weights = nn.Linear(8, 6), nn.Parameter(torch.randn(6, 8, 8))

    def forward(self, x):
        chosen, out = (self.router(x) * 0.02 + 1).argmax(-1), torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows = (chosen == expert).nonzero()[:, 0]
            out.index_add_(0, rows, x[rows].view(len(rows), 8) @ self.weights[expert])
        return out


@pytest.mark.parametrize("rows", [3, 6, 64])
def test_tokens_that_are_routed_otherwise_give_no_culprit(rows):
    model = Experts()
    result = compare(model, cast(model, torch.bfloat16), torch.randn(rows, 8))
    assert blamed(result) == []
    assert result.ok


@pytest.mark.filterwarnings("ignore::optap.OptapWarning", "ignore::DeprecationWarning", "ignore:The .grad")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(8, 8, 2),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(),
        lambda: nn.TransformerEncoderLayer(8, 2, 16),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 3, 2)),
        lambda: nn.Sequential(torch.jit.script(nn.Linear(8, 8)), nn.Tanh()),
    ],
    ids=["lstm", "fused encoder", "training encoder", "weight norm", "scripted"],
)
def test_torch_layers(device, make):
    model, x = make(), torch.randn(2, 5, 8)
    if isinstance(model, nn.LSTM) and device.type == "sim":
        pytest.skip("the simulated device lacks the fused kernel of nn.LSTM")
    assert compare(model, cast(model, torch.bfloat16), x).ok
    candidate = cast(model)
    next(candidate.parameters()).data.mul_(1.1)
    assert compare(model, candidate, x).culprit is not None


def test_a_fault_that_tapping_hides_is_reported():
    model = Apply(lambda x: x.sin())
    result = compare(model, Apply(lambda x: x.sin() if optap.is_tracing() else x.cos()), torch.randn(8))
    assert (result.culprit, result.hidden, result.ok) == (None, True, False)
    assert result.outputs["output"].rel_l2 > 0.5


def test_backward_rows_hold_the_errors_of_autograd():
    model, x = nn.Linear(8, 4, bias=False), torch.randn(16, 8)
    half = cast(model, torch.bfloat16)
    forward, backward = compare(model, half, x, loss=lambda out: out.square().sum()).rows
    gradients = []
    for side, given in ((half, x.bfloat16().requires_grad_()), (model, x.clone().requires_grad_())):
        gradients.append(torch.autograd.grad(side(given).square().sum(), [given, side.weight]))
    expected = max(
        float((a.double() - b).norm() / b.double().norm()) for a, b in zip(*gradients, strict=True)
    )
    assert (forward.phase, backward.phase) == ("forward", "backward")
    assert backward.error.rel_l2 == pytest.approx(expected)


def test_a_config_that_changes_only_gradients_is_blamed_in_backward():
    model, x = transformer()
    config = {
        "features": [{"use": "fake_quant", "format": "int8", "select": "1.up", "tensors": ["gradient"]}]
    }
    with pytest.warns(optap.OptapWarning, match="never fired"):
        assert compare(model, config, x).ok
    rows = compare(model, config, x, gradients=True).suspects
    assert [(row.address, row.phase, row.reason) for row in rows] == [("1.up/linear/0", "backward", "config")]


def cubed(factor):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, gradient):
            return factor * ctx.saved_tensors[0] ** 2 * gradient

    return Apply(lambda x: Cube.apply(x.sin().exp()).tanh())


def test_a_wrong_custom_backward_is_blamed_on_its_function():
    x = torch.randn(16)
    assert compare(cubed(3), cubed(3).bfloat16(), x, gradients=True).ok
    assert blamed(compare(cubed(3), cubed(2), x, gradients=True)) == [("/Cube/0", "backward")]


def test_a_lost_gradient_is_found():
    ours, theirs = Apply(lambda x: x.sin() + x), Apply(lambda x: x.sin().detach() + x)
    assert blamed(compare(ours, theirs, torch.randn(8), gradients=True)) == [("/sin/0", "gradient")]


def test_checkpointing_changes_no_gradient():
    def body(x):
        return functional.dropout(x.sin(), 0.5).exp()

    checkpointed = Apply(lambda x: checkpoint(body, x, use_reentrant=False))
    result = compare(Apply(body), checkpointed, torch.randn(32), gradients=True)
    assert [row.error.max_abs for row in result.rows] == [0] * 6
    reentrant = Apply(lambda x: checkpoint(body, x, use_reentrant=True))
    with pytest.raises(optap.OptapError, match="use_reentrant=False"):
        compare(Apply(body), reentrant, torch.randn(32), gradients=True)
