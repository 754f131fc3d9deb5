import contextlib
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import optap
from nan_cases import Apply, brief, config, either_path, line_at, run  # noqa: F401

pytestmark = [pytest.mark.usefixtures("either_path"), pytest.mark.usefixtures("on_device")]


def leaf(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def distance(x):
    squares = (x * x).sum(-1, keepdim=True)
    length = squares.sqrt()
    return length * 2


def test_sqrt_at_zero_is_blamed_on_sqrt_and_its_forward_line():
    [record] = run(distance, leaf([0.0, 0], [3, 4]), backward=True)
    values = record["values"]
    assert brief([record]) == [("/sqrt/0", "inf", "backward")]
    assert line_at(values["source"]) == "length = squares.sqrt()"
    assert (values["inputs"][0]["min"], values["inputs"][0]["max"]) == (0, 25)
    assert (values["gradients"][0]["max"], values["result"]["inf"]) == (2, 1)


def test_backward_can_be_left_out():
    model = Apply(distance)
    with optap.attach(model, config(backward=False)) as tap:
        model(leaf(0.0)).backward()
    assert tap.records == []


BIRTHS = {
    "where after log": (lambda x: torch.where(x > 0, x.log(), 0), "/log/0", "nan"),
    "where after a division": (lambda x: torch.where(x > 0, 1 / x, 0), "/div/0", "nan"),
    "where after sqrt": (lambda x: torch.where(x > 0, x.sqrt(), 0), "/sqrt/0", "nan"),
    "a root as a power": (lambda x: x**0.5, "/pow/0", "inf"),
    "acos at 1": (lambda x: x.acos(), "/acos/0", "inf"),
    "in place": (lambda x: (x * 1).sqrt_(), "/sqrt_/0", "inf"),
    "in place on a view": (lambda x: (x * 1)[:1].sqrt_(), "/sqrt_/0", "inf"),
    "a gradient too large": (lambda x: x.half() * 1e-4 * 300 * 300, "/mul/1", "overflow"),
    "a gradient too large to cast": (lambda x: x.half().float() * 1e5, "/float/0", "overflow"),
}


@pytest.mark.parametrize("name", BIRTHS)
def test_only_the_operator_of_the_birth_is_blamed(name):
    function, address, kind = BIRTHS[name]
    x = leaf(0.0, 1)
    assert brief(run(function, x, backward=True)) == [(address, kind, "backward")]
    assert not x.grad.isfinite().all()


def test_a_discarded_infinity_that_spoils_a_gradient_is_its_origin():
    p = torch.tensor([0.0, 1])
    [record] = run(lambda w: torch.where(p > 0, w * p.log(), 0), leaf(2.0, 2), backward=True)
    assert brief([record]) == [("/mul/0", "nan", "backward")]
    assert record["values"]["origin"]["address"] == "/log/0"
    assert "torch.where" in record["values"]["advice"]


def test_a_forward_finding_is_not_blamed_again_for_its_gradients():
    model = nn.Sequential(nn.Linear(2, 2), Apply(lambda x: (-x.abs()).sqrt()), nn.Linear(2, 2), nn.Tanh())
    assert brief(run(model, torch.ones(2), backward=True)) == [("1/sqrt/0", "nan", "forward")]


def test_an_ignored_gradient_is_no_finding():
    assert brief(run(lambda x: x.relu().sqrt(), leaf(-1.0), backward=True)) == [
        ("/sqrt/0", "inf", "backward")
    ]
    assert run(lambda x: x.relu().sqrt(), leaf(-1.0), backward=True, ignore="/sqrt") == []


def test_masks_have_healthy_gradients():
    assert run(lambda x: x.masked_fill(x > 0, -math.inf).softmax(0) * x, leaf(0.0, 1), backward=True) == []


def test_a_masked_element_that_is_the_loss_is_found_by_its_gradient():
    [record] = run(lambda x: x.masked_fill(x > 0, -math.inf)[1], leaf(0.0, 1), backward=True)
    assert (record["address"], record["values"]["reached"]) == ("/masked_fill/0", "loss")


def test_a_gradient_from_an_untapped_loss_blames_no_operator():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with optap.attach(model, config()) as tap:
        (model(torch.ones(2)) * 0).sqrt().sum().backward()
    assert brief(tap.records) == [("1/linear/0", "gradient", "backward")]


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 0


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: BadBackward.apply(x.sin()),
        lambda x: BadBackward.apply(x).cos(),
        lambda x: BadBackward.apply(x).view(1).cos(),
        lambda x: Doubling.apply(BadBackward.apply(Doubling.apply(x))),
    ],
)
def test_the_backward_of_a_function_is_named(function):
    [record] = run(nn.Sequential(Apply(function), nn.Identity()), leaf(1.0), backward=True)
    assert brief([record]) == [("0/BadBackward/0", "inf", "backward")]
    assert "autograd.Function BadBackward" in record["values"]["message"]
    assert record["values"]["source"] == f"{__file__}:{BadBackward.backward.__code__.co_firstlineno}"


def test_a_function_that_only_passes_a_bad_gradient_on_is_not_blamed():
    assert brief(run(lambda x: Doubling.apply(x).sqrt(), leaf(0.0), backward=True)) == [
        ("/sqrt/0", "inf", "backward")
    ]


def test_a_gradient_that_a_hook_spoils_is_found_in_the_parameter():
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.div_(0) and None)
    [record] = run(model, torch.ones(1), backward=True)
    assert (*brief([record]), record["values"]["name"]) == (("0/grad/0", "gradient", "backward"), "0.weight")


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, labels: nn.functional.cross_entropy(logits, labels),
        lambda logits, labels: nn.functional.nll_loss(logits, labels + 101, ignore_index=1),
        lambda logits, labels: nn.functional.cross_entropy(logits, labels, reduction="sum") / 0,
        lambda logits, labels: (logits[:, 0] * (labels >= 0)).sum() / (labels >= 0).sum(),
    ],
)
def test_a_loss_over_no_valid_label_says_so(loss):
    [record] = run(loss, torch.ones(2, 3), torch.full((2,), -100))
    assert "no valid label" in record["values"]["message"] and "epsilon" not in record["values"]["advice"]


def test_the_loss_is_covered_in_an_outside_block():
    model = nn.Linear(2, 2)
    with optap.attach(model, config()) as tap:
        for _ in range(2):
            output = model(torch.ones(2))
            with tap.outside():
                loss = (output * 0).sqrt().sum()
            loss.backward()
            tap.step()
    assert brief(tap.records) == [("/sqrt/0", "inf", "backward")] * 2
    assert [(r["model"], r["step"]) for r in tap.records] == [("script", 0), ("script", 1)]
    assert line_at(tap.records[0]["values"]["source"]).startswith("loss =")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("x", "kind", "phase"), [(0.0, "inf", "backward"), (-1.0, "nan", "forward")])
def test_checkpointing_changes_no_finding(reentrant, x, kind, phase):
    model = Apply(lambda x: checkpoint(lambda y: (y * 2).sqrt().sin(), x + 0, use_reentrant=reentrant) * 3)
    assert brief(run(model, leaf(x, 1), backward=True)) == [("/sqrt/0", kind, phase)]


def train_scaled(model, steps, scale, **options):
    device = next(model.parameters()).device
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1e-3), torch.amp.GradScaler(device.type, scale)
    with optap.attach(model, config(**options)) as tap, tap.outside():
        for _ in range(steps):
            with torch.autocast(device.type, torch.float16):
                loss = model(torch.ones(4, 2)).float().sum()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            tap.step()
    return tap.records, scaler.get_scale()


def test_the_overflows_of_a_grad_scaler_are_no_finding():
    model = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    records, scale = train_scaled(model, 12, 2.0**20)
    assert scale < 2.0**16
    assert records == []
    records, _ = train_scaled(model, 1, 2.0**20, loss_scaling=False)
    assert brief(records) == [("/float/0", "overflow", "backward")]


def test_a_grad_scaler_does_not_hide_what_no_scale_can_mend():
    records, _ = train_scaled(nn.Sequential(nn.Linear(2, 2), Apply(lambda x: (x * 0).sqrt())), 1, 16.0)
    assert brief(records) == [("1/sqrt/0", "inf", "backward")]


def test_overflows_count_again_when_the_scale_is_down_to_one():
    model = nn.Sequential(nn.Linear(2, 2), Apply(lambda x: x.float() * 1e6))
    records, _ = train_scaled(model, 3, 4.0)
    assert [(r["step"], r["address"]) for r in records] == [(2, "1/float/0")]


def test_a_scaled_overflow_that_is_applied_anyway_names_the_weight():
    model = nn.Linear(2, 2).half()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with optap.attach(model, config(loss_scaling=True)) as tap, tap.outside():
        for _ in range(2):
            (model(torch.ones(2).half()).float().sum() * 1e6).backward()
            optimizer.step()
            tap.step()
    assert [(r["step"], r["values"]["kind"], r["values"]["name"]) for r in tap.records] == [
        (1, "weight", "weight")
    ]


@pytest.mark.parametrize("foreach", [False, True])
def test_adam_in_float16_is_found_in_the_optimizer(foreach):
    model = nn.Linear(2, 2).half()
    optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)  # its eps rounds to zero
    with optap.attach(model, config()) as tap, tap.outside():
        for _ in range(2):
            model(torch.tensor([0.0, 1]).half()).sum().backward()
            optimizer.step()
            tap.step()
    [values] = [record["values"] for record in tap.records]
    assert (values["kind"], line_at(values["source"])) == ("nan", "optimizer.step()")
    assert values["op"].endswith("addcdiv_")
    assert (values["optimizer"], values["parameter"], values["option"]) == ("Adam", "weight", "eps")


@pytest.mark.parametrize(
    ("make", "option", "outside"),
    [
        (lambda weights: torch.optim.Adam(weights, eps=0), "eps", True),
        (lambda weights: torch.optim.Adam(weights, eps=0), "eps", False),
        (lambda weights: torch.optim.SGD(weights, lr=1e38), "lr", True),
        (lambda weights: torch.optim.SGD([{"params": weights, "lr": math.nan}]), "lr", True),
    ],
)
def test_the_optimizer_the_parameter_and_the_option_are_named(make, option, outside):
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    optimizer = make(list(model.parameters()))
    with optap.attach(model, config()) as tap, tap.outside() if outside else contextlib.nullcontext():
        for _ in range(2):
            model(torch.tensor([0.0, 100])).sum().backward()
            optimizer.step()
            tap.step()
    values = tap.records[0]["values"]
    assert (values["optimizer"], values["parameter"]) == (type(optimizer).__name__, "0.weight")
    assert values["option"] == option and option in values["message"]


def test_results_and_gradients_are_those_of_the_untapped_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout(), nn.BatchNorm1d(4))
    x = torch.randn(8, 4)

    def gradients():
        torch.manual_seed(1)
        output = model(x)
        return [output, *torch.autograd.grad(output.pow(3).sum(), list(model.parameters()))]

    expected = gradients()
    with optap.attach(model, config()):
        assert all(map(torch.equal, gradients(), expected))


def attend(x, mask):
    return nn.functional.scaled_dot_product_attention(x[None, None], x[None, None], x[None, None], mask)


MASK = torch.full((2, 2), -math.inf, dtype=torch.float16).triu(1)
STEEP = {
    "a mask that is given": (attend, "/scaled_dot_product_attention/0"),
    "a mask that is made": (lambda x, mask: attend(x, mask.clone()), "/scaled_dot_product_attention/0"),
    "a masked cast": (lambda x, mask: (x + mask).float().exp() * 4, "/float/0"),
    "a masked temperature": (lambda x, mask: ((x + mask) / 0.25).exp(), "/div/0"),
    "a negative power": (lambda x, mask: x.pow(-1), "/pow/0"),
}


@pytest.mark.parametrize("name", STEEP)
def test_a_gradient_that_only_the_scale_makes_overflow_is_an_overflow(name):
    function, address = STEEP[name]
    x = leaf([-0.1, 0.1], [-0.2, -0.1], dtype=torch.float16)
    assert torch.autograd.grad(function(x, MASK).sum(), x)[0].isfinite().all()
    scaled = Apply(lambda x, mask: function(x, mask).float() * 60000)
    records = run(scaled, x, MASK, backward=True, loss_scaling=False)
    assert brief(records) == [(address, "overflow", "backward")]
    assert run(scaled, x, MASK, backward=True, loss_scaling=True) == []


@pytest.mark.parametrize("is_scaling", [False, True])
def test_an_infinity_that_a_reduction_brings_is_not_born_in_the_clipping(is_scaling):
    model = nn.Linear(2, 1)
    with optap.attach(model, config(loss_scaling=is_scaling)) as tap, tap.outside():
        model(torch.ones(2)).backward()
        with optap.untraced():
            model.weight.grad[0, 0] = math.inf
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert model.weight.grad.isnan().any()
    found = [(record["values"]["kind"], record["values"].get("name")) for record in tap.records]
    assert found == ([] if is_scaling else [("input", "weight.grad")])
