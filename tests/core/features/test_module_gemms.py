"""A module that a rule declares one GEMM, with a stand-in for Transformer Engine's Linear."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import optap
from optap.tracing import GemmAxes, ModuleRule
from optap_plugins.analysis import compare, find_nan

pytestmark = pytest.mark.filterwarnings("error::optap.OptapWarning")

ALL = ["activation", "weight", "output", "gradient", "dgrad", "wgrad"]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, x, bias):
        ctx.save_for_backward(weight, x)
        return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy().T + bias.detach().numpy())

    @staticmethod
    def backward(ctx, gradient):
        weight, x = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        return rows.T @ x.flatten(0, -2), gradient @ weight, rows.sum(0)


class Linear(nn.Linear):
    __module__ = "transformer_engine.pytorch.module.linear"

    def forward(self, inp, is_first_microbatch=None):
        return Product.apply(self.weight, inp, self.bias)


class ReturnsBias(Linear):
    def forward(self, x):
        return super().forward(x), self.bias * 1


class Keep:
    def __init__(self):
        self.seen, self.axes = {}, {}

    def inspect_tensor(self, site, tensor):
        assert site.is_gemm and site.tensor not in self.seen
        self.seen[site.tensor], self.axes[site.tensor] = tensor.clone(), site.summed_axes


def inspecting(keep, **config):
    return {"features": [{"use": keep, "tensors": ALL}], **config}


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (Linear, lambda layer, x: layer(x)),
        (Linear, lambda layer, x: layer(is_first_microbatch=True, inp=x)),
        (Linear, lambda layer, x: checkpoint(layer, x, use_reentrant=False)),
        (Linear, lambda layer, x: checkpoint(layer, x, use_reentrant=True)),
        (ReturnsBias, lambda layer, x: layer(x)[0]),
    ],
)
def test_all_six_tensors_are_those_of_a_plain_linear(kind, call):
    layer, keep = kind(4, 3), Keep()
    x, gradient, weight = torch.randn(2, 5, 4, requires_grad=True), torch.randn(2, 5, 3), layer.weight
    with optap.attach(layer, inspecting(keep)):
        call(layer, x).backward(gradient)
    wgrad = torch.einsum("bto,bti->oi", gradient, x)
    expected = [x, weight, x @ weight.T + layer.bias, gradient, gradient @ weight, wgrad]
    torch.testing.assert_close(keep.seen, dict(zip(ALL, expected, strict=True)))
    torch.testing.assert_close((weight.grad, layer.bias.grad), (wgrad, gradient.sum((0, 1))))
    assert (keep.axes["activation"], keep.axes["weight"]) == ((2,), (1,))


def te_config(**features):
    enabled = {name: {"enabled": True, **options} for name, options in features.items()}
    return {"s": {"enabled": True, "layers": {"layer_types": "all"}, "transformer_engine": enabled}}


def test_a_config_records_what_it_does_for_nn_linear():
    config = te_config(
        LogTensorStats={"tensors": ALL, "stats": ["l2_norm"]},
        LogFp8TensorStats={"tensors": ["weight"], "stats": ["mxfp8_mse_columnwise"]},
    )
    found = []
    for kind in (nn.Linear, Linear):
        torch.manual_seed(0)
        model = nn.Sequential(kind(4, 8), nn.Tanh(), kind(8, 2))
        with optap.attach(model, config) as tap:
            model(torch.randn(3, 4, requires_grad=True)).square().sum().backward()
        found.append({(r["address"], r["tensor"], k): v for r in tap.records for k, v in r["values"].items()})
    assert len(found[0]) == 14 and found[1] == pytest.approx(found[0], rel=1e-5)


def test_modifying_is_an_error_unless_the_layer_is_exempt():
    layer, x = Linear(4, 3), torch.randn(2, 4)
    config = te_config(FakeQuant={"gemms": "wgrad", "tensors": "gradient", "quant_format": "FP8E5M2"})
    with pytest.raises(optap.ConfigError, match="fake_quant cannot modify the tensors of /linear/0"):
        with optap.attach(layer, config):
            layer(x)
    model = nn.Sequential(layer, nn.Linear(3, 3))
    entries = [{"use": "fake_quant", "format": "int4"}, {"use": "keep_precision", "select": "0"}]
    with optap.attach(model, {"features": entries}):
        found = model[0](x), model(x)
    assert torch.equal(found[0], layer(x)) and not torch.equal(found[1], model(x))


def test_a_gradient_that_may_bypass_autograd_is_left_out():
    layer, keep = Linear(4, 3), Keep()
    layer.weight.main_grad = torch.zeros(3, 4)
    with pytest.warns(optap.OptapWarning, match="main_grad"), optap.attach(layer, inspecting(keep)):
        layer(torch.randn(2, 4, requires_grad=True)).sum().backward()
    assert set(keep.seen) == set(ALL) - {"wgrad"}


def test_a_module_without_that_weight_is_a_plain_operator_with_a_warning():
    layer = nn.utils.parametrizations.weight_norm(Linear(4, 3))
    with pytest.warns(optap.OptapWarning, match="no parameter 'weight' of its own"):
        with optap.attach(layer, {"features": [{"use": "stats", "tensors": ALL[:3]}]}) as tap:
            layer(torch.randn(2, 4))
    assert {record["tensor"] for record in tap.records} == {"activation", "output"}


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(4, 3))

    def forward(self, x):
        return Product.apply(self.kernel.T, x, torch.zeros(3))


def test_a_rule_can_name_the_operator_its_weight_and_its_axes():
    axes = GemmAxes(((1,), (0,)), ((1,), (1,)), ((0,), (0,)))

    class Rules:
        @optap.hookimpl
        def optap_register_operator_rules(self, register):
            rule = ModuleRule(Transposed, opaque="dense", gemm=lambda left, right: axes, weight="kernel")
            register("transposed", lambda: [rule])

    layer, keep, x, plugin = Transposed(), Keep(), torch.randn(2, 4), Rules()
    optap.plugins.register(plugin)
    try:
        config = {"rules": ["transposed"], "features": [{"use": keep, "select": "/dense", "tensors": ALL}]}
        with optap.attach(layer, config):
            layer(x).sum().backward()
    finally:
        optap.plugins.unregister(plugin)
    torch.testing.assert_close(keep.seen["wgrad"], x.T @ torch.ones(2, 3))
    assert keep.axes["weight"] == (0,)


@pytest.mark.parametrize("options", [{"gemm": "weight"}, {"gemm": True, "transparent": True}])
def test_a_wrong_rule_is_an_error(options):
    with pytest.raises(optap.PluginError, match="The rule for"):
        ModuleRule(Linear, **options)


def test_a_hook_can_replace_the_weight_for_one_call():
    layer, x = Linear(4, 3), torch.randn(2, 4)
    weight = layer.weight

    def double(call):
        call.args = (call.args[0], call.args[1] * 2)

    with optap.attach(layer) as tap:
        tap.before("/linear", double)
        found = layer(x)
    torch.testing.assert_close(found, x @ (2 * weight).T + layer.bias)
    assert layer.weight is weight


def test_the_analyses_name_the_layer():
    torch.manual_seed(0)
    model, x = nn.Sequential(Linear(4, 8), nn.Tanh(), Linear(8, 2)), torch.randn(3, 4)
    assert [node.address for node in optap.trace(model, x)] == ["0/linear/0", "1/tanh/0", "2/linear/0"]
    broken = copy.deepcopy(model)
    assert compare(model, broken, x).ok
    broken[2].weight.data.mul_(1.5)
    result = compare(model, broken, x)
    assert not result.ok and "2/linear/0" in str(result)
    broken[2].weight.data[0, 0] = torch.nan
    assert "2/linear/0" in str(find_nan(broken, x))


def test_a_config_says_that_it_found_nothing_in_a_layer_without_a_rule():
    layer = Transposed()
    with pytest.warns(optap.OptapWarning, match="never fired"):
        with optap.attach(layer, te_config(LogTensorStats={"tensors": ALL, "stats": ["mean"]})) as tap:
            layer(torch.randn(2, 4)).sum().backward()
    assert not tap.records
