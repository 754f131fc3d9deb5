import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import optap
from nan_cases import Apply, brief, config, either_path, line_at, run  # noqa: F401

pytestmark = [pytest.mark.usefixtures("either_path"), pytest.mark.usefixtures("on_device")]

INF, NAN, LOWEST = math.inf, math.nan, torch.finfo(torch.float16).min
T = torch.tensor
CAUSAL = torch.ones(3, 3, dtype=torch.bool).triu(1)


def half(*values):
    return T(values, dtype=torch.float16)


def test_a_finding_has_its_line_and_the_ranges_of_its_inputs():
    def function(x):
        shifted = x - 2
        root = shifted.sqrt()
        return (root * 3 + 1).tanh().reshape(-1).sum()

    [record] = run(function, T([[1.0, 6.0], [0.0, 11.0]]))
    values = record["values"]
    assert brief([record]) == [("/sqrt/0", "nan", "forward")]
    assert line_at(values["source"]) == "root = shifted.sqrt()"
    assert values["inputs"] == [
        {"dtype": "float32", "shape": [2, 2], "min": -2, "max": 9, "nan": 0, "inf": 0}
    ]
    assert values["result"] == {"dtype": "float32", "shape": [2, 2], "min": 2, "max": 3, "nan": 2, "inf": 0}
    assert "above zero" in values["advice"]


BIRTHS = {
    "0 / 0": (lambda x: x / x, T([0.0, 1]), "/div/0", "nan"),
    "log below zero": (lambda x: x.log().exp(), T([-1.0, 1]), "/log/0", "nan"),
    "NaN that is discarded": (lambda x: torch.where(x > 0, x.sqrt(), 0), T([-1.0, 1]), "/sqrt/0", "nan"),
    "NaN that is replaced": (lambda x: x.acos().nan_to_num(), T([2.0]), "/acos/0", "nan"),
    "times a literal NaN": (lambda x: (x * NAN).nan_to_num(), T([2.0]), "/mul/0", "nan"),
    "mean of nothing": (lambda x: x[x > 5].mean(), T([1.0]), "/mean/0", "nan"),
    "in place": (lambda x: (x - 3).sqrt_() + 1, T([1.0, 5]), "/sqrt_/0", "nan"),
    "into out": (lambda x: torch.log(x, out=torch.ones(1)) + 1, T([-1.0]), "/log/0", "nan"),
    "in a list": (lambda x: torch._foreach_sqrt_([x + 1, x - 3]), T([1.0]), "/_foreach_sqrt_/0", "nan"),
    "in a second output": (lambda x: torch.std_mean(x)[1], T([1.0]), "/std_mean/0", "nan"),
    "overflow that is clamped": (lambda x: (x * x).clamp(max=6e4), half(300, 1), "/mul/0", "overflow"),
    "overflow, then inf - inf": (lambda x: F.layer_norm(x * x, (2,)), half(300, 1), "/mul/0", "overflow"),
    "negative overflow": (lambda x: (x + x).softmax(0), half(-4e4, 1), "/add/0", "overflow"),
    "overflow in a cast": (lambda x: x.half().tanh(), T([-7e4, 1]), "/half/0", "overflow"),
    "overflow in a copy": (lambda x: half(0, 0).copy_(x), T([7e4, 1]), "/copy_/0", "overflow"),
    "overflow of a literal": (lambda x: half(7e4) + x, half(1), "/tensor/0", "overflow"),
    "overflow in a sum": (lambda x: x.sum(), half(4e4, 4e4), "/sum/0", "overflow"),
    "overflow in float64": (lambda x: x.exp(), T([1e3], dtype=torch.float64), "/exp/0", "overflow"),
    "a tiny divisor": (lambda x: (1 / x).tanh(), half(1e-6, 0), "/div/0", "overflow"),
    "overflow beside a mask": (
        lambda x: (x.masked_fill(x < 0, -INF) * 1000).clamp(max=1),
        half(-1, 100),
        "/mul/0",
        "overflow",
    ),
    "overflow in a sum beside a mask": (
        lambda x: x.masked_fill(x < 0, -INF).sum(1).clamp(-1, 1),
        half([4e4, 4e4], [-1, 1]),
        "/sum/0",
        "overflow",
    ),
    "NaN beside a placeholder": (
        lambda x: x.masked_fill(x > 0, NAN).sqrt().nansum(),
        T([-1.0, 1]),
        "/sqrt/0",
        "nan",
    ),
    "a kernel outside torch at the end": (
        lambda x: torch.from_numpy((x + 1).numpy() * NAN).view(-1),
        T([1.0]),
        "/output/0",
        "output",
    ),
    "complex": (lambda x: (x * x).abs(), T([1e30 + 0j]), "/mul/0", "overflow"),
    "a mask that has turned +inf": (lambda x: -x.masked_fill(x > 0, -INF), T([1.0]), "/masked_fill/0", "inf"),
    "a pole beside a mask": (lambda x: x.log().masked_fill(x > 0, -INF), T([0.0, 1]), "/log/0", "inf"),
    "a pole in the output": (lambda x: 2 * x.log(), T([0.0, 1]), "/log/0", "inf"),
    "a literal NaN in the output": (
        lambda x: x.masked_fill(x > 0, NAN) + 1,
        T([1.0]),
        "/masked_fill/0",
        "nan",
    ),
}


@pytest.mark.parametrize("name", BIRTHS)
@pytest.mark.filterwarnings("ignore:std_mean")
def test_only_the_operator_of_the_birth_is_blamed(name):
    function, x, address, kind = BIRTHS[name]
    x = x.cpu() if "numpy" in function.__code__.co_names else x
    assert brief(run(function, x)) == [(address, kind, "forward")]


def buckets(x):
    return torch.where(x < 2, x.long(), (x / 2).log().mul(3).long())


def lowest_mask(dtype=torch.float16):
    return CAUSAL.to(dtype) * torch.finfo(dtype).min


HARMLESS = {
    "a mask": lambda x: x.masked_fill(CAUSAL, -INF).softmax(-1),
    "a mask in place": lambda x: (x + 1).masked_fill_(CAUSAL, -INF).div_(2).softmax(-1),
    "a mask that is added": lambda x: (x + torch.full_like(x, -INF).triu(1)).softmax(-1),
    "a mask from a tensor": lambda x: torch.where(CAUSAL, half(-INF), x).softmax(-1),
    "a mask as a logarithm": lambda x: (x + (~CAUSAL).half().log()).softmax(-1),
    "a mask in the output": lambda x: x.masked_fill(CAUSAL, -INF).log_softmax(-1),
    "a mask of +inf": lambda x: x.masked_fill(CAUSAL, INF).amin(-1),
    "padding of -inf": lambda x: F.pad(x, (1, 1), value=-INF).amax(-1),
    "two masks of finfo.min": lambda x: (x + (lowest_mask() + lowest_mask())).softmax(-1),
    "finfo.min and low scores": lambda x: (x - 100 + lowest_mask()).softmax(-1),
    "finfo.min, a bias and scores": lambda x: ((lowest_mask() + 64) + (x - 200)).softmax(-1),
    "finfo.min and a temperature": lambda x: (x.masked_fill(CAUSAL, LOWEST) / 0.5).softmax(-1),
    "finfo.min in log_softmax": lambda x: (x + 100).masked_fill(CAUSAL, LOWEST).log_softmax(-1),
    "finfo.min in baddbmm": lambda x: torch.baddbmm(lowest_mask(), x[None] + 9, -x[None] - 9).softmax(-1),
    "float32's finfo.min, cast": lambda x: (x + lowest_mask(torch.float32)).half().softmax(-1),
    "-1e9, cast": lambda x: x.float().masked_fill(CAUSAL, -1e9).half().softmax(-1),
    "times -1e6": lambda x: (x + CAUSAL.half() * -1e6).softmax(-1),
    "log(0), discarded": lambda x: buckets(torch.arange(5.0)),
    "log(0), replaced by a mask": lambda x: torch.where(CAUSAL, -INF, (x * ~CAUSAL).log()),
    "1 / 0, discarded": lambda x: torch.where(x == x.min(), 0, 1 / (x - x.min())),
    "NaN as a placeholder": lambda x: x.masked_fill(CAUSAL, NAN).mul(2).nanmean(),
    "a placeholder in a root": lambda x: x.masked_fill(CAUSAL, NAN).sqrt().nansum(),
    "a mask in a sum": lambda x: x.masked_fill(CAUSAL, -INF).cumsum(-1).exp(),
    "a sum that only the check overflows": lambda x: x + 6e4,
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_intended_is_no_finding(name):
    assert run(HARMLESS[name], torch.rand(3, 3).half()) == []


def test_a_row_that_is_all_masked_is_a_nan_in_softmax_with_the_mask_as_its_origin():
    def attend(x):
        masked = x.masked_fill(~CAUSAL, -INF)
        return (masked / 2).softmax(-1) @ x

    [record] = run(attend, torch.randn(3, 3))
    origin = record["values"]["origin"]
    assert brief([record]) == [("/softmax/0", "nan", "forward")]
    assert (origin["kind"], origin["address"]) == ("mask", "/masked_fill/0")
    assert line_at(origin["source"]).startswith("masked =")
    assert "row is masked" in record["values"]["advice"]


def test_masks_of_finfo_min_that_overflow_a_whole_row_are_named():
    mask = torch.full((2, 2), LOWEST, dtype=torch.float16)
    [record] = run(lambda x: (x + x).softmax(-1), mask)
    assert (record["address"], record["values"]["origin"]["address"]) == ("/softmax/0", "/add/0")


def test_zero_times_log_zero_names_the_logarithm():
    [record] = run(lambda p: (p * p.log()).sum(), T([0.0, 1]))
    assert (record["address"], record["values"]["origin"]["address"]) == ("/mul/0", "/log/0")


def test_a_masked_target_reaches_the_loss():
    [record] = run(lambda x: F.cross_entropy(x.masked_fill(CAUSAL, -INF), T([2, 0, 0])), torch.randn(3, 3))
    assert brief([record]) == [("/masked_fill/0", "inf", "forward")]
    assert record["values"]["reached"] == "loss"


@pytest.fixture
def dirty_memory():
    """In deterministic mode, torch fills new memory with NaN."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("dirty_memory")
def test_uninitialised_memory_is_a_finding_only_if_it_is_left_so():
    def fill(x, rows):
        buffer = torch.empty(3, 2)
        for row in range(rows):
            buffer[row] = x
        return buffer * 2

    assert run(fill, torch.ones(2), 3) == []
    assert run(lambda x: fill(x, 2)[:2], torch.ones(2)) == []
    assert run(lambda x: torch.addmm(torch.empty(2, 2), x, x, beta=0), torch.ones(2, 2)) == []
    assert brief(run(fill, torch.ones(2), 2)) == [("/empty/0", "uninitialized", "forward")]


@pytest.mark.usefixtures("dirty_memory")
def test_uninitialised_memory_does_not_hide_a_birth_in_it():
    assert brief(run(lambda x: torch.log(x, out=torch.empty(1)), T([-1.0]))) == [("/log/0", "nan", "forward")]
    records = run(lambda x: torch.empty(1).copy_(x).sqrt_(), T([-1.0]))
    assert brief(records) == [("/sqrt_/0", "nan", "forward")]


@pytest.mark.cpu_only("it writes through NumPy")
def test_finite_leftovers_that_overflow_in_a_cast_are_no_finding():
    def load_after_cast(x):
        weight = torch.empty(2)
        weight.numpy()[:] = 1e30  # what was there before
        return weight.half().copy_(x)

    assert run(load_after_cast, torch.ones(2)) == []
    assert brief(run(lambda x: torch.empty(1).copy_(x).half(), T([1e30]))) == [
        ("/half/0", "overflow", "forward")
    ]


@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_an_input_is_named_as_such(value):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    x = torch.randn(1, 2, 2)
    x[0, 1, 1] = value
    [record] = run(model, x)
    assert brief([record]) == [("1/linear/0", "input", "forward")]
    assert record["values"]["name"] == "input"


@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize("name", ["1.weight", "1.bias"])
def test_a_weight_is_named_as_such(name, value):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    model.get_parameter(name).data[0] = value
    [record] = run(model, torch.randn(2, 4))
    assert (*brief([record]), record["values"]["name"]) == (("1/linear/0", "weight", "forward"), name)


def test_a_weight_keeps_its_name_through_a_cast():
    model = nn.Linear(2, 2)
    model.forward = lambda x: x @ model.weight.double().T
    model.weight.data[0, 0] = NAN
    [record] = run(model, torch.ones(1, 2).double())
    assert (record["address"], record["values"]["name"]) == ("/matmul/0", "weight")


def test_minus_inf_in_a_slice_of_a_parameter_is_no_mask():
    model = Apply(lambda x: x + model.positions[:2])
    model.positions = nn.Parameter(T([-INF, 1, 2]))
    assert brief(run(model, torch.ones(2))) == [("/add/0", "weight", "forward")]


def test_an_overflow_in_an_applied_format_is_not_put_down_to_the_result():
    model = nn.Linear(1, 1)
    entries = [{"use": "fake_quant", "format": "fp16"}, *config()["features"]]
    with optap.attach(model, {"features": entries}) as tap:
        model(T([1e6]))
    assert "exact result fits in float32" in tap.records[0]["values"]["message"]


def test_masks_among_inputs_and_buffers_are_no_finding():
    mask = torch.zeros(3, 3).masked_fill(CAUSAL, -INF)
    model = Apply(lambda x, bias: (x + bias + model.mask[:3] * 2).softmax(-1))
    model.register_buffer("mask", mask.clone())
    assert run(model, torch.randn(3, 3), mask + torch.randn(3, 3)) == []
    layer = nn.TransformerEncoderLayer(4, 2, 8)
    assert run(layer, torch.randn(3, 1, 4), mask, backward=True) == []


def test_missing_values_that_the_model_replaces_are_no_finding():
    assert run(lambda x: x.double().flatten().nan_to_num() * 2, T([[NAN, 1.0]])) == []


def test_two_births_are_two_findings():
    records = run(lambda x: (x * x).clamp(max=1) + (-x).sqrt(), half(300))
    assert brief(records) == [("/mul/0", "overflow", "forward"), ("/sqrt/0", "nan", "forward")]


def test_an_overflow_tells_the_size_that_it_would_have():
    model = nn.Linear(2, 1, bias=False).half()
    model.weight.data.fill_(200)
    [record] = run(model, half(300, 100))
    assert record["values"]["wide_amax"] == 200 * 300 + 200 * 100
    assert [facts["name"] for facts in record["values"]["inputs"]] == ["input", "weight"]


def test_an_epsilon_that_rounds_to_zero_asks_for_a_wider_type():
    [record] = run(F.normalize, torch.zeros(1, 2).half())
    assert "wider type" in record["values"]["advice"]


def test_an_input_is_shown_as_it_was_before_it_was_overwritten():
    def function(x):
        y = x - 2
        z = y.log()
        y.zero_()
        return z.nan_to_num_()

    [record] = run(function, T([1.0, 5]))
    assert (record["values"]["inputs"][0]["min"], record["values"]["result"]["nan"]) == (-1, 1)


def test_with_few_operators_selected_a_stranger_is_reported_once():
    model = nn.Sequential(Apply(torch.sqrt), nn.Linear(1, 1), Apply(torch.neg), nn.Linear(1, 1))
    assert brief(run(model, T([-1.0]), select="*/linear")) == [("1/linear/0", "input", "forward")]


def test_an_ignored_operator_is_a_finding_only_if_it_does_harm():
    def gelu(x):
        return x * (1 + (x + 0.04 * x.pow(3)).tanh())

    assert brief(run(gelu, half(50))) == [("/pow/0", "overflow", "forward")]
    assert run(gelu, half(50), ignore="*/pow") == []
    assert run(lambda x: (x.log() * x).nansum(), T([0.0, 1]), ignore=["/mul/0"]) == []
    [record] = run(lambda x: x.pow(3) + 1, half(50), ignore="*/pow")
    assert (*brief([record]), record["values"]["reached"]) == (("/pow/0", "overflow", "forward"), "output")


def test_an_operator_that_is_not_tapped_and_overwrites_a_nan_shifts_no_blame():
    def function(x):
        root = x.sqrt()
        doubled = root * 2
        root.zero_()
        return doubled

    assert brief(run(function, T([-1.0]), exclude="/zero_")) == [("/sqrt/0", "nan", "forward")]


def test_a_nan_that_passes_from_one_model_to_the_next_is_born_once():
    first, second = Apply(torch.sqrt), nn.Linear(1, 1)
    with optap.Tap(config()) as tap:
        tap.add(first, "first")
        tap.add(second, "second")
        with tap.outside():
            second(first(T([-1.0])) * 2).mean().backward()
    assert [(r["model"], r["address"]) for r in tap.records] == [("first", "/sqrt/0")]


def test_a_shared_module_is_found_by_its_visit():
    square = Apply(lambda x: x * x)
    [record] = run(nn.Sequential(square, square, square), half(5))
    assert (record["address"], record["visit"]) == ("0/mul/0", 2)


UNUSUAL = {
    "vmap": lambda x: torch.vmap(torch.sqrt)(x),
    "grad": lambda x: torch.func.grad(lambda y: y.sqrt().sum())(x),
    "subclass": lambda x: x.as_subclass(type("Sub", (torch.Tensor,), {})).sqrt(),
    "after sparse": lambda x: (x.to_sparse() * 2).to_dense().sqrt(),
    "after meta": lambda x: (x.to("meta").log(), x.sqrt())[1],
    "after empty": lambda x: (x[:0].log(), x.sqrt())[1],
    "after integers": lambda x: (x.long() * 2 > 0, x.sqrt())[1],
    "after fp8": lambda x: x.to(torch.float8_e5m2).float().sqrt(),
    "after nested": lambda x: (torch.nested.as_nested_tensor([x], layout=torch.jagged) * 2, x.sqrt())[1],
}


@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.cpu_only("sparse tensors")
def test_unusual_tensors_run_and_hide_nothing(name, mode):
    with mode():
        assert brief(run(UNUSUAL[name], T([-1.0, 4]))) == [("/sqrt/0", "nan", "forward")]


def test_scores_that_overflow_in_fused_attention_are_not_put_down_to_its_mask():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, torch.full((3, 3), -INF).triu(1))

    [record] = run(attend, torch.full((1, 1, 3, 4), 1e20))
    assert "origin" not in record["values"]
    assert "wider type" in record["values"]["advice"]


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_that_overflow_are_found_though_every_result_is_finite(kind):
    norm, x = kind(1, track_running_stats=True).half(), half([[2000, -2000]])
    [record] = run(norm, x)
    assert norm.running_var.isinf().all()
    assert (record["values"]["kind"], record["values"]["result"]["inf"]) == ("overflow", 1)
    assert "running statistics" in record["values"]["message"]

    assert norm.eval()(x).isfinite().all()
    [record] = run(norm, x)
    assert (record["values"]["kind"], record["values"]["name"]) == ("weight", "running_var")


def test_running_statistics_are_not_blamed_for_the_input_that_spoils_them():
    [record] = run(nn.Sequential(Apply(torch.log), nn.BatchNorm1d(1)), T([[0.0], [1]]))
    assert brief([record]) == [("1/batch_norm/0", "nan", "forward")]
    assert record["values"]["origin"]["address"] == "0/log/0"
