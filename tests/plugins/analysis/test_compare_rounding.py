"""Rounding alone gives no culprit, and a real fault gives exactly its own."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import optap
from compare_models import Apply, blamed, cast, relative, transformer
from optap_plugins.analysis import compare

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
HALVES = [torch.bfloat16, torch.float16]


@torch.no_grad()
def test_rows_hold_the_errors_that_plain_pytorch_gives():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)), torch.randn(8, 16)
    half = cast(model, torch.bfloat16)
    result = compare(model, half, x)

    hidden = half[0](x.bfloat16())
    got, expected = half[1](hidden).double(), model(x).double()
    exact = cast(model, torch.float64)[1](hidden.double())
    row = result.rows[1]
    assert (row.address, row.dtype, row.shape, row.status) == ("1/linear/0", "bfloat16", (8, 4), "ok")
    assert row.own.rel_l2 == pytest.approx(relative(got, exact))
    assert row.error.rel_l2 == pytest.approx(relative(got, expected))
    assert row.error.max_abs == pytest.approx(float((got - expected).abs().max()))
    assert row.error.cosine == pytest.approx(
        float(torch.cosine_similarity(got.flatten(), expected.flatten(), 0))
    )
    assert result.outputs == {"output": row.error}


@pytest.mark.parametrize("ours", DTYPES)
@pytest.mark.parametrize("theirs", DTYPES)
def test_no_pair_of_dtypes_has_a_culprit(ours, theirs):
    model, x = transformer()
    result = compare(cast(model, ours), cast(model, theirs), x.to(ours), gradients=True)
    assert blamed(result) == []
    assert result.ok
    assert {row.status for row in result.rows} == {"ok"}


def masked(x):
    mask = torch.full(x.shape[-1:], torch.finfo(x.dtype).min, dtype=x.dtype)
    mask[:8] = 0
    return (30 * x + mask).float().softmax(-1)


HARD = {
    "cancellation": lambda x: (x + 100).square().mean(-1) - (x + 100).mean(-1).square(),
    "long sum": lambda x: x.repeat(200, 1).flatten().cumsum(0).mean(),
    "sharp softmax": lambda x: (x * 200).softmax(-1).log_softmax(0),
    "threshold": lambda x: (x > 0.1).sum() + (x * 7).round().long(),
    "indices": lambda x: x.gather(1, (x * 0.01 + 1).topk(3).indices) + x.argsort()[:, :3],
    "sizes from data": lambda x: (kept := x[x.abs() * 0.01 + 1 > 1.005]).view(len(kept), 1).sum(),
    "mask of finfo.min": masked,
    "mask of -1e9": lambda x: (x + (x > 1).float().mul(-1e9).to(x.dtype)).softmax(-1),
    "finfo.eps": lambda x: x.relu().clamp(min=torch.finfo(x.dtype).eps),
    "positions": lambda x: (torch.arange(4000, 4032).to(x.dtype) * x).cos(),
    "underflow": lambda x: (x * 1e-4).square(),
    "complex": lambda x: torch.fft.rfft(x.float()).abs(),
    "empty": lambda x: torch.cat([x[:0].exp(), torch.empty_like(x).copy_(x)]),
    "two masks": lambda x: (x + (mask := (x > 1).to(x.dtype) * torch.finfo(x.dtype).min) + mask).softmax(-1),
}


RUINED = {
    *(("cancellation", dtype) for dtype in HALVES),
    *(("positions", dtype) for dtype in HALVES),
    ("underflow", torch.float16),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", HARD)
def test_operators_that_amplify_rounding_are_blamed_only_if_that_ruins_the_result(name, dtype):
    model, x = Apply(HARD[name]), torch.randn(16, 32)
    result = compare(model, cast(model, dtype), x)
    if (name, dtype) in RUINED:
        assert relative(HARD[name](x.to(dtype)), HARD[name](x)) > 0.5
        assert result.outcome == "differs"
        assert {row.reason for row in result.suspects} <= {"precision"}
        return
    assert blamed(result) == []
    assert result.ok
    assert {row.status for row in result.rows} == {"ok"}


def test_masks_of_different_dtypes_are_no_error():
    model = Apply(masked)
    rows = compare(model, cast(model, torch.float16), torch.randn(4, 32)).rows
    assert max(row.error.rel_l2 for row in rows) < 0.02


def test_a_flipped_index_is_counted_and_noted():
    model, x = Apply(lambda x: x.argmax(-1)), torch.tensor([[1.0, 1.001], [2.0, 1.0]])
    result = compare(model, cast(model, torch.bfloat16), x)
    assert (result.culprit, result.rows[0].error.mismatches, result.rows[0].own.mismatches) == (None, 1, 0)
    assert "/argmax/0" in result.notes[0]


def test_a_wrong_index_is_blamed():
    result = compare(Apply(lambda x: x.argmax(0)), Apply(lambda x: x.argmax(1)), torch.randn(8, 8))
    assert blamed(result) == [("/argmax/0", "option")]


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(
    "other",
    [
        lambda x, w: sum(
            functional.linear(x[:, i : i + 1].float(), w[:, i : i + 1].float()) for i in range(512)
        ),
        lambda x, w: functional.linear(x.flip(1), w.flip(1)),
    ],
    ids=["one by one", "backwards"],
)
def test_another_order_of_summation_is_rounding(other, dtype):
    model, x = nn.Linear(512, 8, bias=False), torch.randn(4, 512)
    candidate = cast(model, dtype)
    with optap.attach(candidate) as tap:
        tap.after("*/linear", lambda call, out: other(*call.args[:2]).to(dtype))
        assert compare(model, candidate, x).ok


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 1.00001), (torch.float16, 1.003), (torch.bfloat16, 1.02)]
)
def test_a_kernel_that_is_slightly_off_is_blamed(dtype, factor):
    model, x = transformer()
    candidate = cast(model, dtype)
    with optap.attach(candidate) as tap:
        tap.after("0.up/linear", lambda call, out: out * factor)
        assert blamed(compare(model, candidate, x)) == [("0.up/linear/0", "kernel")]


def test_one_wrong_element_among_many_is_blamed():
    def spoil(call, out):
        out[0, 0] += 0.25
        return out

    model, x = Apply(torch.tanh), torch.randn(512, 512)
    candidate = cast(model, torch.bfloat16)
    with optap.attach(candidate) as tap:
        tap.after("*/tanh", spoil)
        (row,) = compare(model, candidate, x).suspects
    assert row.own.rel_l2 < row.explained
    assert row.own.max_abs == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_each_of_two_faults_is_named_with_its_cause_and_line(dtype):
    model, x = transformer()
    candidate = cast(model, dtype)
    candidate[0].down.weight.data[3, 5] += 0.05
    candidate[1].norm.eps = 1e-2
    result = compare(model, candidate, x)
    assert blamed(result) == [("0.down/linear/0", "weight"), ("1.norm/layer_norm/0", "option")]
    assert result.culprit == "0.down/linear/0"
    weight, option = result.suspects
    assert "0.down.weight differs in 1 of 2,048 elements, most at [3, 5]" in weight.detail
    assert option.detail == "eps is 0.01 in the candidate and 1e-05 in the reference."
    file, line = weight.source.rsplit(":", 1)
    assert "self.down(" in open(file).readlines()[int(line) - 1]  # noqa: PTH123, SIM115


def test_weights_that_went_through_bfloat16_are_named_as_such():
    model, x = transformer()
    assert "rounded to bfloat16" in compare(model, cast(model, torch.bfloat16).float(), x).suspects[0].detail


def test_a_weight_of_a_tensor_subclass_is_named_as_such():
    class Packed(nn.Parameter):
        pass

    model = nn.Linear(8, 8)
    candidate = cast(model)
    candidate.weight = Packed(model.weight.detach().round(decimals=1))
    (row,) = compare(model, candidate, torch.randn(2, 8)).suspects
    assert row.reason == "weight"


class Rotary(nn.Module):
    def __init__(self, base, start=2000):
        super().__init__()
        self.start = start
        self.register_buffer("frequencies", base ** -torch.linspace(0, 1, 16), persistent=False)

    def forward(self, x):
        return x * torch.outer(torch.arange(8.0) + self.start, self.frequencies.float()).cos().to(x.dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_buffer_may_be_rounded_and_not_wrong(dtype):
    x = torch.randn(8, 16)
    assert compare(Rotary(1e4, start=0), Rotary(1e4, start=0).to(dtype), x).ok
    # At large positions, that rounding is enough to ruin the angles.
    ruined = compare(Rotary(1e4, start=20000), Rotary(1e4, start=20000).to(dtype), x)
    assert (blamed(ruined), ruined.confirmed) == ([("/float/0", "precision")], True)
    assert blamed(compare(Rotary(1e4), Rotary(1e5).to(dtype), x)) == [("/float/0", "weight")]


def test_an_overflow_is_blamed_even_if_it_is_clamped_later():
    model = Apply(lambda x: (x * 40000).clamp(-1e6 if x.dtype == torch.float32 else -6e4) / 40000)
    x = -torch.tensor([1.0, 3.0])
    assert blamed(compare(model, cast(model, torch.float16), x))[0] == ("/mul/0", "overflow")


def test_an_overflow_that_does_no_harm_is_only_noted():
    model = Apply(lambda x: (0.05 * x.pow(3)).tanh())
    result = compare(model, cast(model, torch.float16), torch.tensor([1.0, 50.0]))
    assert result.ok
    assert "/pow/0 overflows" in result.notes[0]


def test_a_ruinous_rounding_is_no_culprit_and_is_noted():
    model = Apply(lambda x: x.square())
    result = compare(model, cast(model, torch.float16), torch.full((4,), 1e-4))
    assert result.ok
    assert "Rounding to float16 alone changes the result of /square/0 by 100%" in result.notes[0]


def test_a_nan_after_an_underflow_is_blamed():
    model = Apply(lambda x: (tiny := x * 1e-9) / tiny.sum())
    result = compare(model, cast(model, torch.float16), torch.ones(4))
    assert blamed(result) == [("/div/0", "nonfinite")]
    assert math.isinf(result.outputs["output"].rel_l2)


def test_a_nan_on_both_sides_is_no_difference():
    model = Apply(lambda x: x.log() * 2)
    assert compare(model, cast(model, torch.bfloat16), torch.tensor([-1.0, 0.0, 2.0])).ok


@pytest.mark.parametrize("dtype", HALVES)
def test_autocast_is_rounding_and_hides_no_fault(dtype):
    model, x = transformer()
    result = compare(model, model, x, autocast=dtype, gradients=True)
    assert result.ok
    assert result.outputs["output"].rel_l2 > 1e-6
    candidate = cast(model)
    candidate[1].up.bias.data[0] += 0.1
    assert blamed(compare(model, candidate, x, autocast=dtype)) == [("1.up/linear/0", "weight")]


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_an_accelerator_is_rounding(accelerator, dtype):
    model, x = transformer()
    assert compare(model, cast(model, dtype).to(accelerator), x, gradients=True).ok
