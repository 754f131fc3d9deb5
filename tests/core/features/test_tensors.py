"""Each tensor of a call, forward and backward, against arithmetic written out by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import optap
from tapping import Lambda, Net, assert_same, keeper, results

pytestmark = pytest.mark.usefixtures("on_device")

X = torch.linspace(-1, 1, 8).reshape(2, 4)
G = torch.linspace(3, -2, 8).reshape(2, 4)
close = torch.testing.assert_close


def run(model, config, x=X, gradient=G):
    x = x.clone().requires_grad_()
    with optap.attach(model, config):
        model(x).backward(gradient)
    return x.grad


def test_dgrad_is_the_calls_own_share_on_a_residual_branch(register):
    config, kept = keeper(register, select="fc")
    model = Lambda(lambda self, x: x + self.fc(x) * 2, fc=nn.Linear(4, 4))
    run(model, config)
    weight = model.fc.weight.detach()
    expected = {"activation": X, "weight": weight, "output": model.fc(X), "gradient": 2 * G}
    expected |= {"dgrad": 2 * G @ weight, "wgrad": 2 * G.T @ X}
    close({name: value for (_, name), [value] in kept.items()}, expected)


@pytest.mark.parametrize("autocast", [False, True])
def test_wgrad_is_the_calls_own_share_of_a_tied_weight(device, register, autocast):
    config, kept = keeper(register)
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    weight = model[1].weight = model[0].weight
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        run(model, config, gradient=G.bfloat16() if autocast else G)
    tolerance = {"atol": 0.05, "rtol": 0.05} if autocast else {}
    close(kept["1/linear/0", "wgrad"], [G.T @ (X @ weight.T)], **tolerance)
    close(kept["0/linear/0", "wgrad"], [(G @ weight).T @ X], **tolerance)


def test_two_activations_are_activation_and_other(register):
    config, kept = keeper(register, select=["/div", "/mul"])
    run(Lambda(lambda _, x: x / (x.exp()) + x * x), config)
    close(kept["/div/0", "other"], [X.exp()])
    close(kept["/div/0", "dgrad"], [G / X.exp()])
    close(kept["/div/0", "other_grad"], [-G * X / X.exp() ** 2])
    close([kept["/mul/0", name] for name in ("dgrad", "other_grad")], [[G * X]] * 2)


def test_an_input_that_a_composite_uses_twice_gets_the_sum(register):
    config, kept = keeper(register, tensors="dgrad")
    run(Lambda(lambda _, x: F.softsign(x)), config)
    close(kept, {("/softsign/0", "dgrad"): [G / (1 + X.abs()) ** 2]})


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("derive", [lambda w: w.T, lambda w: w.double().t().float(), lambda w: w.detach()[:]])
def test_a_cast_or_view_of_a_parameter_is_a_weight(register, mode, derive):
    config, kept = keeper(register, select="/matmul", tensors=["activation", "weight", "other"])
    model = Lambda(lambda self, x: derive(self.w) @ x.T, w=nn.Parameter(torch.randn(4, 4)))
    with optap.attach(model, config), mode():
        model(X)
    close(kept, {("/matmul/0", "activation"): [X.T], ("/matmul/0", "weight"): [derive(model.w)]})


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_weight_computed_from_parameters_is_a_weight(register, norm):
    config, kept = keeper(register, select="/linear", tensors=["weight", "other"])
    model = norm(nn.Linear(4, 4))
    run(model, config)
    close(kept, {("/linear/0", "weight"): [model.weight]})


def test_biases_and_running_statistics_have_no_role(register):
    config, kept = keeper(register, select=["/addmm", "norm"], tensors=["activation", "weight", "other"])
    weight, bias = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))
    model = Lambda(
        lambda m, x: m.norm(torch.addmm(m.b, x, m.w)), w=weight, b=bias, norm=nn.BatchNorm1d(4).eval()
    )
    run(model, config)
    expected = [[X], [weight], [X @ weight + bias], [torch.ones(4)]]
    close(list(kept.values()), expected)


@pytest.mark.parametrize("after_hook", [False, True])
@pytest.mark.parametrize("shape", [(2, 4), (2, 1, 4)])
def test_an_in_place_operator_hides_neither_its_input_nor_the_gradient_before_it(register, shape, after_hook):
    config, kept = keeper(register)
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    x, gradient = X.view(shape), G.view(shape)
    with optap.attach(model, config) as tap:
        if after_hook:
            tap.after("*", lambda call, out: None)
        model(x).backward(gradient)
    hidden = model[0](x)
    close(kept["1/relu/0", "activation"], [hidden])
    close(kept["1/relu/0", "gradient"], [gradient])
    close([kept["1/relu/0", "dgrad"], kept["0/linear/0", "gradient"]], [[gradient * (hidden > 0)]] * 2)


def test_gradients_of_a_write_to_a_slice_are_those_of_the_slice(register):
    def forward(_, x):
        y = x * 1
        y[:, 1:3].mul_(3)
        return y

    config, kept = keeper(register, select="/mul_")
    run(Lambda(forward), config)
    close([kept["/mul_/0", name] for name in ("gradient", "dgrad")], [[G[:, 1:3]], [3 * G[:, 1:3]]])


def test_every_floating_output_is_a_site_and_indices_are_not(register):
    config, kept = keeper(register, select=["/chunk", "/sort"], tensors="output")
    run(Lambda(lambda _, x: torch.cat(x.chunk(2)).sort().values), config)
    close(list(kept.values()), [[X[:1], X[1:]], [X]])


@pytest.mark.parametrize(
    ("tensor", "out", "dx"),
    [
        ("activation", lambda x, w: 2 * x * w, lambda x, w: 2 * G * w),
        ("weight", lambda x, w: x * (2 * w), lambda x, w: G * 2 * w),
        ("output", lambda x, w: 2 * x * w, lambda x, w: 2 * G * w),
        ("gradient", lambda x, w: x * w, lambda x, w: 2 * G * w),
        ("dgrad", lambda x, w: x * w, lambda x, w: 2 * G * w),
        ("wgrad", lambda x, w: x * w, lambda x, w: G * w),
    ],
)
def test_a_modifier_changes_this_calls_tensor_alone(register, tensor, out, dx):
    register("features", double=type("Double", (), {"modify_tensor": lambda self, site, t: t * 2}))
    model = Lambda(lambda self, x: x + x * self.w, w=nn.Parameter(torch.randn(2, 4)))
    weight, x = model.w.detach().clone(), X.clone().requires_grad_()
    with optap.attach(model, {"features": [{"use": "double", "select": "/mul", "tensors": tensor}]}):
        result = model(x)
        result.backward(G)
    close([result, x.grad], [X + out(X, weight), G + dx(X, weight)])
    close(model.w.grad, G * X * (1 if tensor == "dgrad" else 2))
    assert_same(model.w.detach(), weight)


@pytest.mark.parametrize("gemm", [False, True])
def test_inspectors_see_inputs_before_and_results_after_the_modifiers_in_their_order(register, gemm):
    class Affine:
        def __init__(self, times: float, plus: float):
            self.modify_tensor = lambda site, tensor: tensor * times + plus

    register("features", affine=Affine)
    config, kept = keeper(register)
    tensors = ["activation", "output", "gradient", "dgrad"]
    config["features"][:0] = [
        {"use": "affine", "tensors": tensors, "times": t, "plus": p} for t, p in ((1, 1), (2, 0))
    ]
    model = Lambda(lambda self, x: x @ self.w if gemm else x.clone(), w=nn.Parameter(torch.eye(4)))
    run(model, config)
    kept = {name: value for (_, name), [value] in kept.items()}

    def both(tensor):
        return (tensor + 1) * 2

    close([kept["activation"], kept["output"], kept["gradient"]], [X, both(both(X)), G])
    close(kept["dgrad"], both(both(G) * (1 if gemm else 4)))  # a GEMM's modifiers are straight-through


def test_a_modifier_that_returns_something_else_is_named(register):
    register("features", forgetful=type("Forgetful", (), {"modify_tensor": lambda self, site, t: None}))
    with pytest.raises(optap.PluginError, match=r"forgetful.modify_tensor .* activation of a.fc/linear/0"):
        run(Net(), {"features": [{"use": "forgetful"}]})


def test_an_observing_tap_sees_the_gradients_of_a_gemm_that_another_modifies(register):
    register("features", double=type("Double", (), {"modify_tensor": lambda self, site, t: t * 2}))
    config, kept = keeper(register, tensors="dgrad")
    model = nn.Linear(4, 4)
    with optap.attach(model, config):
        run(model, {"features": [{"use": "double", "tensors": "gradient"}]})
    close(kept["/linear/0", "dgrad"], [2 * G @ model.weight])


STATS = {"features": [{"use": "stats", "tensors": list(optap.features.TENSORS), "stats": ["min", "mean"]}]}


class Subclass(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore::optap.OptapWarning", "ignore:.*[Ss]parse", "ignore:.*nested")
@pytest.mark.parametrize(
    "make",
    [
        lambda: X.as_subclass(Subclass),
        lambda: X.to("meta"),
        lambda: X.to_sparse(),
        lambda: X[:0],
        lambda: X > 0,
        lambda: X.long(),
        lambda: X.to(torch.complex64),
        lambda: X.to(torch.float8_e4m3fn),
        lambda: X[0, 0],
        lambda: torch.nested.nested_tensor([X, X[:1]]),
        lambda: torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged),
    ],
)
@pytest.mark.cpu_only("sparse and nested tensors")
def test_every_kind_of_tensor_runs(make):
    model, x = Lambda(lambda _, x: x.clone().detach()), make()
    with optap.attach(model, STATS) as tap:
        tap.after("*", lambda call, out: None)
        out = model(x)
    assert (type(out), out.dtype, out.layout, out.device) == (type(x), x.dtype, x.layout, x.device)
    assert len(optap.trace(model, x)) == 2


def _double_backward(model):
    x = X.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), [x, model.a.fc.weight])


def _per_sample(model):
    def loss(parameters, x):
        return torch.func.functional_call(model, parameters, x).sum()

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    return torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(parameters, X)


@pytest.mark.parametrize("modify", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda model: torch.inference_mode()(model)(X),
        lambda model: torch.vmap(model)(X),
        lambda model: torch.func.grad(lambda x: model(x).sum())(X),
        lambda model: torch.func.jacrev(model)(X),
        _per_sample,
        _double_backward,
    ],
)
def test_transforms_give_the_plain_results_and_statistics(register, use, modify):
    register("features", same=type("Same", (), {"modify_tensor": lambda self, site, t: t * 1}))
    model = Net()
    expected = use(model)
    modifier = [{"use": "same", "tensors": list(optap.features.TENSORS)}] if modify else []
    with optap.attach(model, {"features": STATS["features"] + modifier}) as tap:
        (close if modify else assert_same)(use(model), expected)
    values = {(r["address"], r["tensor"]): r["values"] for r in tap.records}
    assert values["a.fc/linear/0", "activation"]["min"] == -1
    assert values["a.fc/linear/0", "weight"]["min"] == model.a.fc.weight.min().item()


def test_observing_every_tensor_changes_no_bit(device):
    model = nn.Sequential(
        nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU(inplace=True), nn.Dropout(0.3), Net()
    )
    x = torch.randn(3, 2, 4)
    for autocast in (False, True):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast, cache_enabled=False):
            expected = results(model, x)
            with optap.attach(model, STATS):
                assert_same(results(model, x), expected)
