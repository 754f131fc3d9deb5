"""fake_quant in fprop, dgrad and wgrad, against products that are written out by hand."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.grad import conv1d_input, conv1d_weight, conv2d_input, conv2d_weight
from torch.utils.checkpoint import checkpoint

import optap

pytestmark = pytest.mark.usefixtures("on_device")

GEMMS = ("fprop", "dgrad", "wgrad")
COMBINATIONS = [list(some) for count in (1, 2, 3) for some in itertools.combinations(GEMMS, count)]
# Blocks so short that a wrong axis shows in every test.
FORMAT = {"name": "mxfp4", "block_size": 3}


def rounded(tensor, *axes):
    last = tuple(range(-len(axes), 0))
    moved = tensor.detach().movedim(axes, last)
    result = optap.fake_quantize(moved.flatten(last[0]), "mxfp4", block_size=3)
    return result.reshape(moved.shape).movedim(last, axes)


def plain(tensor, *axes):
    return tensor.detach()


def case(run, x, w, fprop, dgrad, wgrad, bias=None):
    return {"run": run, "shapes": (x, w, bias), "fprop": fprop, "dgrad": dgrad, "wgrad": wgrad}


CONV = {"stride": 2, "padding": 1, "groups": 2}
CASES = {
    "linear": case(
        F.linear,
        (2, 5, 7),
        (4, 7),
        lambda q, x, w, b: q(x, 2) @ q(w, 1).T + b,
        lambda q, x, w, g: q(g, 2) @ q(w, 0),
        lambda q, x, w, g: torch.einsum("btn,btk->nk", q(g, 0, 1), q(x, 0, 1)),
        bias=(4,),
    ),
    "addmm": case(
        lambda x, w, b: torch.addmm(b, x, w, beta=0.5, alpha=2),
        (5, 7),
        (7, 4),
        lambda q, x, w, b: 2 * q(x, 1) @ q(w, 0) + 0.5 * b,
        lambda q, x, w, g: 2 * q(g, 1) @ q(w, 1).T,
        lambda q, x, w, g: 2 * q(x, 0).T @ q(g, 0),
        bias=(4,),
    ),
    "mm with the weight on the left": case(
        lambda x, w, b: torch.mm(w, x),
        (7, 5),
        (4, 7),
        lambda q, x, w, b: q(w, 1) @ q(x, 0),
        lambda q, x, w, g: q(w, 0).T @ q(g, 0),
        lambda q, x, w, g: q(g, 1) @ q(x, 1).T,
    ),
    "matmul with a transposed weight": case(
        lambda x, w, b: x @ w.T,
        (2, 5, 7),
        (4, 7),
        lambda q, x, w, b: q(x, 2) @ q(w, 1).T,
        lambda q, x, w, g: q(g, 2) @ q(w, 0),
        lambda q, x, w, g: torch.einsum("btn,btk->nk", q(g, 0, 1), q(x, 0, 1)),
    ),
    "matmul with a vector": case(
        lambda x, w, b: torch.matmul(x, other=w),
        (5, 7),
        (7,),
        lambda q, x, w, b: q(x, 1) @ q(w, 0),
        lambda q, x, w, g: torch.outer(q(g, 0), q(w, 0)),
        lambda q, x, w, g: q(g, 0) @ q(x, 0),
    ),
    "bmm": case(
        lambda x, w, b: torch.bmm(x, w),
        (2, 5, 7),
        (2, 7, 4),
        lambda q, x, w, b: q(x, 2) @ q(w, 1),
        lambda q, x, w, g: q(g, 2) @ q(w, 2).mT,
        lambda q, x, w, g: q(x, 1).mT @ q(g, 1),
    ),
    "conv1d": case(
        F.conv1d,
        (2, 5, 8),
        (4, 5, 2),
        lambda q, x, w, b: F.conv1d(q(x, 1), q(w, 2, 1), b),
        lambda q, x, w, g: conv1d_input(x.shape, q(w, 2, 0), q(g, 1)),
        lambda q, x, w, g: conv1d_weight(q(x, 0, 2), w.shape, q(g, 0, 2)),
        bias=(4,),
    ),
    "conv2d": case(
        lambda x, w, b: F.conv2d(x, w, b, **CONV),
        (2, 6, 5, 4),
        (12, 3, 3, 2),
        lambda q, x, w, b: F.conv2d(q(x, 1), q(w, 2, 3, 1), b, **CONV),
        lambda q, x, w, g: conv2d_input(x.shape, q(w, 2, 3, 0), q(g, 1), **CONV),
        lambda q, x, w, g: conv2d_weight(q(x, 0, 2, 3), w.shape, q(g, 0, 2, 3), **CONV),
        bias=(12,),
    ),
    "conv_transpose2d": case(
        F.conv_transpose2d,
        (2, 5, 3, 4),
        (5, 4, 2, 2),
        lambda q, x, w, b: F.conv_transpose2d(q(x, 1), q(w, 2, 3, 0)),
        lambda q, x, w, g: F.conv2d(q(g, 1), q(w, 2, 3, 1)),
        lambda q, x, w, g: conv2d_weight(q(g, 0, 2, 3), w.shape, q(x, 0, 2, 3)),
    ),
}


class Layer(nn.Module):
    def __init__(self, name, dtype=torch.float32):
        super().__init__()
        self.run, (self.input_shape, weight, bias) = CASES[name]["run"], CASES[name]["shapes"]
        self.weight = nn.Parameter(torch.randn(weight, dtype=dtype))
        self.bias = bias and nn.Parameter(torch.randn(bias, dtype=dtype))

    def example(self):
        return torch.randn(self.input_shape, dtype=self.weight.dtype, requires_grad=True)

    def forward(self, x):
        return self.run(x, self.weight, self.bias)


def config(*entries, **keys):
    return {"version": 1, "features": [{"use": "fake_quant", "format": FORMAT, **keys}, *entries]}


def forward_and_backward(model, x, run=None):
    """The output, the gradients of the input and of the parameters, and the gradient that was fed."""
    output = (run or model)(x)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, [x, *model.parameters()], gradient)], gradient


def by_hand(name, layer, x, gradient, gemms, dtype=None):
    x, w, b = (None if t is None else t.detach().to(dtype) for t in (x, layer.weight, layer.bias))
    last = {"fprop": b, "dgrad": gradient, "wgrad": gradient}
    return [CASES[name][gemm](rounded if gemm in gemms else plain, x, w, last[gemm]) for gemm in GEMMS]


@pytest.mark.parametrize("gemms", COMBINATIONS, ids="+".join)
@pytest.mark.parametrize("name", CASES)
def test_each_combination_of_gemms_equals_the_products_by_hand(name, gemms):
    layer = Layer(name)
    x, before = layer.example(), layer.weight.detach().clone()
    native, _ = forward_and_backward(layer, x)
    with optap.attach(layer, config(gemms=gemms)):
        found, gradient = forward_and_backward(layer, x)
    torch.testing.assert_close(found[:3], by_hand(name, layer, x, gradient, gemms))
    torch.testing.assert_close(found[3:], native[3:])
    for gemm, ours, theirs in zip(GEMMS, found, native, strict=False):
        assert torch.equal(ours, theirs) == (gemm not in gemms)
        assert ours.stride() == theirs.stride()
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("name", CASES)
def test_under_autocast_the_cast_tensors_are_rounded(device, name):
    layer = Layer(name)
    x = layer.example()
    with optap.attach(layer, config(gemms=list(GEMMS))):
        found, gradient = forward_and_backward(layer, x, torch.autocast(device.type, torch.bfloat16)(layer))
    assert [tensor.dtype for tensor in found[:3]] == [torch.bfloat16, torch.float32, torch.float32]
    expected = by_hand(name, layer, x, gradient, GEMMS, torch.bfloat16)
    torch.testing.assert_close(found[:3], expected, check_dtype=False, rtol=0.01, atol=0.04)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_format_that_changes_nothing_is_bitwise_native_also_before_an_in_place_relu(device, name, autocast):
    model = nn.Sequential(Layer(name), nn.ReLU(inplace=True))
    x, run = model[0].example(), torch.autocast(device.type, torch.bfloat16, enabled=autocast)(model)
    native, _ = forward_and_backward(model, x, run)
    with optap.attach(model, config(gemms=list(GEMMS), format={"name": "float", "mantissa_bits": 23})):
        found, _ = forward_and_backward(model, x, run)
    torch.testing.assert_close(found, native, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::optap.OptapWarning")
@pytest.mark.parametrize("name", ["linear", "bmm", "conv1d"])
def test_complex_gemms_stay_native(name):
    layer = Layer(name, torch.complex64)
    x = layer.example()
    native, _ = forward_and_backward(layer, x)
    with optap.attach(layer, config(gemms=list(GEMMS))):
        torch.testing.assert_close(forward_and_backward(layer, x)[0], native, rtol=0, atol=0)


@pytest.mark.parametrize(("frozen", "shapes"), [("weight", [(2, 5, 4), (7, 4)]), ("x", [(4, 10), (7, 10)])])
def test_a_gradient_that_nobody_needs_is_not_computed(frozen, shapes, register):
    seen = []
    spy = type("Spy", (), {"round_trip": lambda _, tensor: seen.append(tensor.shape) or tensor})
    register("dtypes", spy=spy)
    layer = Layer("linear")
    x = layer.example()
    (x if frozen == "x" else layer.weight).requires_grad_(False)
    with optap.attach(layer, config(gemms=["dgrad", "wgrad"], format="spy")):
        layer(x).sum().backward()
    assert sorted(seen) == shapes


def test_each_input_and_result_of_each_gemm_takes_its_own_format():
    layer = Layer("linear")
    x = layer.example()
    entries = [
        {"use": "fake_quant", "format": "int4", "gemms": "dgrad", "tensors": "gradient"},
        {"use": "fake_quant", "format": "fp8_e5m2", "gemms": "wgrad", "tensors": "activation"},
        {"use": "fake_quant", "format": "bf16", "tensors": ["output", "dgrad", "wgrad"]},
    ]
    with optap.attach(layer, config(*entries, tensors="weight")):
        found, g = forward_and_backward(layer, x)
    w, q = layer.weight.detach(), optap.fake_quantize
    expected = [
        F.linear(x, rounded(w, 1), layer.bias),
        q(g, "int4") @ w,
        g.flatten(0, 1).T @ q(x, "fp8_e5m2").flatten(0, 1),
    ]
    torch.testing.assert_close(found[:3], [tensor.bfloat16().float() for tensor in expected])


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("kept", COMBINATIONS[:-1], ids="+".join)
def test_keep_precision_exempts_gemms_in_any_order(kept, first):
    layer = Layer("linear")
    x, both = layer.example(), config({"use": "keep_precision", "gemms": kept}, gemms=list(GEMMS))
    if first:
        both["features"].reverse()
    with optap.attach(layer, both):
        found, gradient = forward_and_backward(layer, x)
    torch.testing.assert_close(found[:3], by_hand("linear", layer, x, gradient, set(GEMMS) - set(kept)))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.reentrant = nn.Linear(8, 8), nn.Linear(8, 8), None

    def block(self, x):
        return self.second(F.dropout(self.first(self.first(x).tanh()), 0.3))

    def forward(self, x):
        return (
            self.block(x)
            if self.reentrant is None
            else checkpoint(self.block, x, use_reentrant=self.reentrant)
        )


class Dither:
    """A third party's format that draws from torch's own generator, and does not say so."""

    def round_trip(self, tensor):
        return (tensor * 8 + torch.rand_like(tensor)).floor() / 8


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "format",
    [FORMAT, {**FORMAT, "rounding": "stochastic"}, {"name": "int4", "scaling": "delayed"}, "dither"],
    ids=str,
)
def test_checkpointing_changes_no_gradient(format, reentrant, register):
    register("dtypes", dither=Dither)
    model, batches = Stack(), torch.randn(2, 2, 5, 8) * torch.tensor([1.0, 3.0])[:, None, None]

    def gradients():
        torch.manual_seed(1)
        model.zero_grad()
        with optap.attach(model, config(gemms=list(GEMMS), format=format)) as tap:
            for micro_batches in batches:
                sum(model(x.requires_grad_()).square().sum() for x in micro_batches).backward()
                tap.step()
        return [parameter.grad for parameter in model.parameters()]

    expected = gradients()
    model.reentrant = reentrant
    torch.testing.assert_close(gradients(), expected)


def test_per_sample_gradients_equal_those_of_each_sample_alone():
    layer = Layer("linear")
    batch = torch.randn(3, *layer.input_shape)

    def loss(parameters, x):
        return torch.func.functional_call(layer, parameters, x).square().sum()

    parameters = {name: value.detach() for name, value in layer.named_parameters()}
    with optap.attach(layer, config(gemms=list(GEMMS), format="int4")):
        found = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, batch)["weight"]
        expected = [torch.autograd.grad(layer(x).square().sum(), layer.weight)[0] for x in batch]
    torch.testing.assert_close(found, torch.stack(expected))


def test_second_derivatives_pass_straight_through():
    layer = Layer("linear")
    x = layer.example()
    with optap.attach(layer, config(gemms="dgrad", tensors="weight")):
        (dgrad,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
        (found,) = torch.autograd.grad(dgrad.square().sum(), layer.weight)
    torch.testing.assert_close(found, (2 * 10 * rounded(layer.weight, 0).sum(0)).expand(4, 7))


class Attention(nn.Module):
    def forward(self, qkv):
        return F.scaled_dot_product_attention(*qkv.unbind(), is_causal=True)


def test_opened_attention_rounds_both_matmuls_forward_and_backward():
    model, qkv = Attention(), torch.randn(3, 2, 2, 5, 4, requires_grad=True)
    with optap.attach(model, config(select="*/scaled_dot_product_attention.matmul", gemms=list(GEMMS))):
        (output, found), g = forward_and_backward(model, qkv)
    q, k, v = qkv.detach()
    q = q / 2
    p = (rounded(q, 3) @ rounded(k, 3).mT + torch.full((5, 5), -torch.inf).triu(1)).softmax(-1)
    torch.testing.assert_close(output, rounded(p, 3) @ rounded(v, 2))
    dp = rounded(g, 3) @ rounded(v, 3).mT
    ds = p * (dp - (dp * p).sum(-1, keepdim=True))
    expected = [
        rounded(ds, 3) @ rounded(k, 2) / 2,
        rounded(ds, 2).mT @ rounded(q, 2),
        rounded(p, 2).mT @ rounded(g, 2),
    ]
    torch.testing.assert_close(found, torch.stack(expected))
