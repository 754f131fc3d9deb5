"""The format features under vmap, grad and forward-mode AD, against the same work done sample by sample."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import optap

pytestmark = pytest.mark.usefixtures("on_device")

ALL_GEMMS = {"use": "fake_quant", "format": "int4", "gemms": ["fprop", "dgrad", "wgrad"]}


class Residual(nn.Module):
    """The branch around the GEMM keeps a gradient alive, so a lost one raises nothing."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(40, 40)

    def forward(self, x):
        return x + self.linear(x).tanh()


def attach(model, *entries, **options):
    return optap.attach(model, {"version": 1, "features": list(entries)}, **options)


def batch():
    """Samples of such different sizes that a shared scale would show."""
    return torch.randn(3, 5, 40) * torch.tensor([0.01, 0.3, 2]).view(3, 1, 1)


@pytest.mark.parametrize(
    "entry",
    [ALL_GEMMS, {"use": "fake_quant", "format": "int4", "select": "/tanh", "tensors": ["gradient", "dgrad"]}],
    ids=["gemm", "other operator"],
)
def test_backward_after_vmap_gives_the_gradients_of_each_sample_alone(entry):
    model, x = Residual().requires_grad_(False), batch().requires_grad_()
    with attach(model, entry):
        (found,) = torch.autograd.grad(torch.vmap(model)(x).square().sum(), x)
        (expected,) = torch.autograd.grad(sum(model(sample).square().sum() for sample in x), x)
    torch.testing.assert_close(found, expected)


def test_an_ensemble_under_vmap_gets_the_gradients_of_each_member_alone():
    members, x = [Residual() for _ in range(2)], torch.randn(5, 40)
    stacked, _ = torch.func.stack_module_state(members)
    with attach(members[0], ALL_GEMMS):
        torch.vmap(lambda state: torch.func.functional_call(members[0], state, x))(stacked).sum().backward()
    for member, found in zip(members, stacked["linear.weight"].grad, strict=True):
        with attach(member, ALL_GEMMS):
            member(x).sum().backward()
        torch.testing.assert_close(found, member.linear.weight.grad)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_forward_mode_is_refused_and_never_loses_a_tangent(frozen):
    model, x = Residual().requires_grad_(not frozen), torch.randn(5, 40)
    with attach(model, ALL_GEMMS):
        with pytest.raises(optap.OptapError, match="Forward-mode AD .* linear/linear/0"):
            torch.func.jvp(model, (x,), (x,))
        with forward_ad.dual_level(), torch.no_grad():
            assert forward_ad.unpack_dual(model(x)).tangent is None
            with pytest.raises(optap.OptapError, match="Forward-mode AD"):
                model(forward_ad.make_dual(x, x))


def test_a_vectorized_jacobian_says_what_to_use():
    model = Residual()
    with attach(model, ALL_GEMMS), pytest.raises(optap.OptapError, match="jacrev"):
        torch.autograd.functional.jacobian(model, torch.randn(40), vectorize=True)


@pytest.mark.parametrize("format", ["mxfp4", "int4"])
@pytest.mark.parametrize("tensor", ["activation", "output"])
@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: torch.vmap(model, in_dims=1)(x.transpose(0, 1)),
        lambda model, x: torch.vmap(torch.vmap(model))(x[None]),
        lambda model, x: torch.vmap(torch.func.grad(lambda sample: model(sample).sum()))(x),
        lambda model, x: [torch.func.grad(lambda sample: model(sample).sum())(sample) for sample in x],
    ],
    ids=["vmap", "nested vmap", "vmap of grad", "grad"],
)
def test_quant_stats_measures_each_sample_as_it_is_rounded(run, tensor, format):
    model, x = nn.Linear(40, 40, bias=False), batch()
    applied = {"use": "fake_quant", "format": format, "tensors": tensor}
    with attach(model, applied, {"use": "quant_stats", "stats": "mse"}) as tap:
        run(model, x)
    exact = x if tensor == "activation" else model(x).detach()
    rounded = torch.stack([optap.fake_quantize(sample, format) for sample in exact])
    (record,) = tap.records
    assert record["values"]["mse"] == pytest.approx((rounded - exact).square().mean().item(), rel=1e-4)


def test_dump_leaves_out_the_codes_under_vmap_and_says_so(tmp_path):
    model, dump = nn.Linear(40, 4), {"use": "dump", "tensors": "activation", "encoded": True}
    with attach(model, ALL_GEMMS, dump, out=tmp_path) as tap, pytest.warns(optap.OptapWarning, match="vmap"):
        torch.vmap(model)(batch())
    assert "format" not in tap.records[0]["values"]
