"""einsum as a GEMM, and the warning of weights in products that fake_quant does not take."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import optap
from optap_plugins.features.quantization.matrix_work import ProductCounter
from tune_oracle import to_int

pytestmark = pytest.mark.filterwarnings("error::optap.OptapWarning")
INT4 = {"use": "fake_quant", "format": "int4"}


class Net(nn.Module):
    """``product(x, weight)``, and a linear layer that does a quarter as much work as ``x @ weight``."""

    def __init__(self, product, shape=(8, 8)):
        super().__init__()
        self.weight, self.head, self.product = nn.Parameter(torch.randn(shape)), nn.Linear(8, 2), product

    def forward(self, x):
        return self.product(x, self.weight), self.head(x.new_ones(4, 8) + x.sum())


def einsum(x, weight):
    return torch.einsum("bi,ij->bj", x, weight)


def test_without_the_switch_an_einsum_keeps_its_result_and_is_named_once():
    model, x = Net(einsum), torch.randn(4, 8)
    with pytest.warns(optap.OptapWarning) as caught, optap.attach(model, {"features": [INT4, INT4]}) as tap:
        results = [model(x)[0], model(x)[0], tap.step(), model(x)[0]]
    assert torch.equal(results[0], x @ model.weight) and tap.records == []
    [message] = [str(warning.message) for warning in caught]
    assert "not take weight in /einsum/0." in message and "`rules: [einsum]`" in message
    assert "80% of the matrix work of the model, and fake_quant covers 20%" in message


def rounded(tensor, axes):
    """int4 with one scale for all that lies along `axes`."""
    scale = tensor.abs().amax(axes, keepdim=True) / 7
    return (tensor / scale).round() * scale


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize(
    ("equation", "explicit", "shapes"),
    [
        ("ibh,hnd->ibnd", "ibh,hnd->ibnd", [(3, 2, 8), (8, 4, 5)]),
        ("ibnd, hnd -> ibh", "ibnd,hnd->ibh", [(3, 2, 4, 5), (8, 4, 5)]),
        ("ebi,eoi->beo", "ebi,eoi->beo", [(3, 6, 8), (3, 5, 8)]),
        ("...i,oi", "abi,oi->abo", [(3, 2, 8), (5, 8)]),
        ("b...i,...ia->b...a", "bcdi,dia->bcda", [(3, 2, 4, 8), (4, 8, 5)]),
    ],
)
def test_with_the_switch_each_of_its_three_products_rounds_along_the_summed_axes(equation, explicit, shapes):
    model = Net(lambda x, weight: torch.einsum(equation, x, weight), shapes[1])
    x = torch.randn(shapes[0], requires_grad=True)
    entry = {"use": "fake_quant", "format": "int4(scaling=row)", "gemms": ["fprop", "dgrad", "wgrad"]}
    with optap.attach(model, {"rules": ["einsum"], "features": [entry]}):
        output = model(x)[0]
        output.backward(gradient := torch.randn_like(output))

    def product(result, *factors):
        operands = [
            rounded(t.detach(), [at for at, one in enumerate(s) if one not in result]) for s, t in factors
        ]
        return torch.einsum(f"{factors[0][0]},{factors[1][0]}->{result}", *operands)

    left, right, out = re.split(",|->", explicit)
    torch.testing.assert_close(output, product(out, (left, x), (right, model.weight)))
    torch.testing.assert_close(x.grad, product(left, (out, gradient), (right, model.weight)))
    torch.testing.assert_close(model.weight.grad, product(right, (left, x), (out, gradient)))


@pytest.mark.parametrize(
    "product",
    [lambda x, w: torch.einsum("bi,ij->bj", [x, w]), lambda x, w: torch.einsum(x, [0, 1], w.T, [2, 1])],
)
def test_the_other_spellings_of_einsum_are_taken_too(product):
    model, x = Net(product), torch.randn(4, 8)
    with optap.attach(model, {"rules": ["einsum"], "features": [INT4]}):
        torch.testing.assert_close(model(x)[0], to_int(x, 4) @ to_int(model.weight, 4))


@pytest.mark.parametrize(
    ("product", "address"),
    [
        (lambda x, w: torch.einsum("bi,ij,bj->b", x, w, x), "/einsum/0"),
        (lambda x, w: torch.einsum("bi,ij->bj", x, w.tanh()), "/einsum/0"),
        (lambda x, w: functional.linear(x, w * (w > 0)), "/linear/0"),
        (lambda x, w: x @ torch.cat([w, w], 1), "/matmul/0"),
        (lambda x, w: x[:, None] @ w.view(2, 8, 4)[(x[:, 0] > 0).long()], "/matmul/0"),
        (lambda x, w: torch.tensordot(x, w, 1), "/tensordot/0"),
        (lambda x, w: functional.bilinear(x, x, w[None]), "/bilinear/0"),
        (lambda x, w: torch.rnn_tanh_cell(x, x, w, w), "/rnn_tanh_cell/0"),
    ],
)
def test_a_weight_in_any_other_product_is_named_until_it_is_selected_or_excluded(product, address):
    model, x = Net(product), torch.randn(4, 8)

    def run(*entries):
        with optap.attach(model, {"rules": ["einsum"], "features": list(entries)}):
            return model(x)[0]

    with pytest.warns(optap.OptapWarning, match=f"not take weight in {address}.*by name") as caught:
        assert torch.equal(run(INT4), model(x)[0])
    assert "rules" not in str(caught[0].message)
    assert not torch.equal(run(INT4, {**INT4, "select": address}), model(x)[0])
    run({**INT4, "exclude": address})


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ w.T,
        lambda x, w: torch.einsum("bi,ci->bc", x + w[0], x),
        lambda x, w: torch.einsum("bi,ij->bij", x, w),
        lambda x, w: functional.embedding(torch.arange(4), w) @ x.T,
        lambda x, w: functional.scaled_dot_product_attention(x, x, x, attn_mask=w[:4, :4] * 2),
    ],
)
def test_products_without_a_weight_get_no_warning(product):
    with optap.attach(model := Net(product), {"features": [INT4]}):
        model(torch.randn(4, 8))


def test_the_second_weight_of_a_named_lstm_is_named_too():
    model, config = nn.LSTM(4, 4), {"features": [{**INT4, "select": "*/lstm"}]}
    with pytest.warns(optap.OptapWarning, match="not take weight_hh_l0 in"), optap.attach(model, config):
        model(torch.ones(3, 4))


def test_an_entry_that_rounds_nothing_is_still_reported():
    model = nn.Sequential(nn.ReLU())
    with pytest.warns(optap.OptapWarning, match="never fired"), optap.attach(model, {"features": [INT4]}):
        model(torch.ones(2))


@pytest.mark.parametrize("family", ["xlnet", "llama", "convolutions"])
def test_the_work_is_that_of_torchs_flop_counter(family):
    if family == "convolutions":
        model = nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose2d(6, 4, 2, stride=2))
        x = torch.randn(2, 4, 7, 7)
    else:
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 50}
        more = {"d_head": 4, "d_inner": 24} if family == "xlnet" else {"intermediate_size": 24}
        config = transformers.AutoConfig.for_model(family, **sizes, **more)
        model, x = transformers.AutoModel.from_config(config).eval(), torch.randint(50, (2, 7))
    # The flop counter knows no fused attention of the CPU.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        with FlopCounterMode(display=False) as flops:
            model(x)
        with optap.attach(model) as tap, tap.around("*", counter := ProductCounter(model)):
            model(x)
    products = counter.found.products.values()
    assert 2 * sum(product.work for product in products) == flops.get_total_flops()
    hidden = {name.rpartition(".")[2] for product in products for name in product.hidden_weights}
    assert hidden == (set("qkvor") if family == "xlnet" else set())
