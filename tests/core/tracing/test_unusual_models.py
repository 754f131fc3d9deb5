import copy
import operator
import subprocess
import sys
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils import parametrizations, parametrize

import optap
from tapping import Lambda, Net, addresses, assert_nothing_left, assert_same, keeper, results, watch

pytestmark = pytest.mark.usefixtures("on_device")

X = torch.linspace(-1, 1, 8).reshape(2, 4)


@pytest.mark.parametrize("kind", ["before", "after", "around"])
@pytest.mark.parametrize("symbol", [operator.eq, operator.add, operator.iadd, operator.pow])
def test_python_does_not_swallow_a_hooks_type_error(kind, symbol):
    model = Lambda(lambda self, x: symbol(x, x))
    with optap.attach(model) as tap, pytest.raises(optap.OptapError, match=r"hook on /\w+/0 .* no len"):
        getattr(tap, kind)("*", lambda *_: len(3))
        model(X.clone())
    assert_nothing_left()


@pytest.mark.parametrize("kind", ["after", "around"])
def test_an_operators_own_type_error_stays_one(kind):
    model = Lambda(lambda self, x: F.softmax(x, dim=0.5))
    with optap.attach(model) as tap, pytest.raises(TypeError):
        getattr(tap, kind)("*", lambda call, second: second() if kind == "around" else None)
        model(X)


def test_a_decorator_that_copies_forwards_attributes_keeps_working(device):
    model = nn.Linear(4, 4)
    with torch.autocast(device.type, torch.bfloat16):
        expected = model(X)
    with optap.attach(model) as tap:
        seen = watch(tap)
        model.forward = types.MethodType(
            torch.autocast(device.type, torch.bfloat16)(model.forward.__func__), model
        )
        assert_same(model(X), expected)
    assert_same(model(X), expected)
    assert seen == ["/linear/0"]


def _scale_the_conjugate(self, x):
    return torch.fft.irfft(torch.fft.rfft(x).conj().mul_(2))


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.ReLU(), nn.Dropout(inplace=True)).eval(),
        nn.Sequential(nn.ReLU(), nn.Dropout(0.0, inplace=True)),
        Lambda(lambda self, x: torch.dropout_(x.relu(), 0.5, False)),
        Lambda(_scale_the_conjugate),
    ],
)
def test_watching_an_odd_in_place_operator_changes_nothing(model):
    expected = results(model, X)
    with optap.attach(model) as tap:
        watch(tap)
        assert_same(results(model, X), expected)


def test_any_true_inplace_flag_takes_a_replacement():
    model, x = nn.ReLU(1), X.clone()
    with optap.attach(model) as tap:
        tap.after("*", lambda call, out: out + 5)
        model(x)
    assert_same(x, X.relu() + 5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_tapped_model_can_be_scripted_and_stays_tapped():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    expected = model(X)
    with optap.attach(model) as tap:
        tap.after("1", lambda call, out: out + 1)
        assert_same([torch.jit.script(model)(X), model(X)], [expected, expected + 1])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.insert(0, nn.Sigmoid()),
        lambda model: model.pop(0),
        lambda model: model._modules.update({"1": nn.GELU()}),  # as torch.ao.quantization.convert does
    ],
)
def test_addresses_follow_a_change_that_torch_does_not_announce(change):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Tanh())
    with optap.attach(model) as tap:
        seen = watch(tap)
        model(X)
        tap.step()
        change(model)
        seen.clear()
        model(X)
    assert seen == [f"{name}/{type(child).__name__.lower()}/0" for name, child in model.named_children()]


def test_a_module_made_during_a_forward_gets_a_notice():
    def forward(self, x):
        self.late = getattr(self, "late", None) or nn.Tanh()
        return self.late(x)

    model = Lambda(forward)
    with optap.attach(model) as tap:
        seen = watch(tap)
        with pytest.warns(optap.OptapWarning, match="'late' during a forward"):
            model(X)
        model(X)
    assert seen == ["/tanh/0", "late/tanh/0"]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("flex_attention", lambda x: flex_attention(x, x, x)),
        ("cond", lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))),
    ],
)
@pytest.mark.cpu_only("the compiler does not know the simulated device")
def test_what_torch_compiles_by_itself_is_one_operator(op, function):
    model, x = Lambda(lambda self, x: function(x)), torch.linspace(0, 1, 64).reshape(1, 1, 4, 16)
    with optap.attach(model) as tap:
        seen = watch(tap, f"/{op}")
        got = model(x)
    assert_same(got, function(x))
    assert seen == [f"/{op}/0"]


@pytest.mark.cpu_only("the compiler does not know the simulated device")
def test_a_full_graph_function_inside_a_tapped_module_runs_with_a_notice():
    helper = torch.compile(lambda x: x.sin() * 2, backend="eager", fullgraph=True)
    model = Lambda(lambda self, x: helper(x) + 1)
    with pytest.warns(optap.OptapWarning, match="fullgraph"):
        assert addresses(model, X)[-1] == "/add/0"


def test_batched_gradients_are_skipped(register):
    model = Net()
    config, kept = keeper(register)
    expected = torch.autograd.functional.jacobian(model, X, vectorize=True)
    with optap.attach(model, config):
        assert_same(torch.autograd.functional.jacobian(model, X, vectorize=True), expected)
    assert {tensor for _, tensor in kept} == {"activation", "weight", "other", "output"}


class Packed(torch.Tensor):
    """As a quantized weight, it has next to no kernels."""

    @staticmethod
    def __new__(cls):
        return cls._make_wrapper_subclass(cls, (4, 4))

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return args[0]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.detach.default:
            raise NotImplementedError(func)
        return cls()


class Dequantizable(Packed):
    def dequantize(self):
        return torch.arange(16.0).reshape(4, 4)


def _means(weight):
    model = Lambda(lambda self, x: F.linear(x, self.w), w=nn.Parameter(weight, requires_grad=False))
    with optap.attach(model, {"features": {"use": "stats", "stats": "mean"}}) as tap:
        model(torch.ones(4))
    return {record["tensor"]: record["values"]["mean"] for record in tap.records}


def test_a_quantized_weight_is_read_as_its_values_or_skipped_with_a_notice():
    assert _means(Dequantizable()) == {"activation": 1, "weight": 7.5, "output": 1}
    with pytest.warns(optap.OptapWarning, match="weight of /linear/0 is a Packed"):
        assert _means(Packed()) == {"activation": 1, "output": 1}


def test_a_misspelled_operator_in_a_list_gets_a_warning():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    config = {"features": {"use": "stats", "select": ["*/linear", "*/layernorm"]}}
    with pytest.warns(optap.OptapWarning, match=r"matched '\*/layernorm'\."), optap.attach(model, config):
        model(X)


@pytest.mark.cpu_only("sparse tensors")
def test_an_entry_that_met_only_sparse_tensors_says_so():
    model = nn.Embedding(4, 4, sparse=True)
    config = {"features": {"use": "stats", "tensors": "wgrad"}}
    with pytest.warns(optap.OptapWarning, match="sparse"), optap.attach(model, config):
        model(torch.tensor([1])).sum().backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "take",
    [
        lambda w, k: w[k],
        lambda w, k: w[k].double(),
        lambda w, k: w[k].T.double().T,
        lambda w, k: w[0, : k + 1],
    ],
)
def test_each_slice_of_a_parameter_is_a_weight_that_counts_once(mode, take, tmp_path):
    def forward(self, k):
        weight = take(self.w, k)
        return F.linear(X.to(weight.dtype), weight)

    entry = {"select": "/linear", "tensors": "weight"}
    config = {"features": [{"use": "dump", **entry}, {"use": "stats", "stats": "l1_norm", **entry}]}
    with mode():
        model = Lambda(forward, w=nn.Parameter(torch.arange(32.0).reshape(2, 4, 4)))
        with optap.attach(model, config, out=tmp_path / "run") as tap:
            for k in (0, 1, 0, 1):
                model(k)
        expected = sum(take(model.w, k).sum().item() for k in (0, 1))
    assert [record["feature"] for record in tap.records] == ["dump", "dump", "stats"]
    assert tap.records[-1]["values"] == {"l1_norm": expected}


def test_a_module_can_be_copied_as_parametrizations_come_and_go():
    model = nn.Linear(4, 4)
    with optap.attach(model) as tap:
        tap.after("/linear", lambda call, out: out + 1)
        parametrizations.weight_norm(model)
        assert_same(copy.deepcopy(model)(X) + 1, model(X))
        parametrize.remove_parametrizations(model, "weight")
        assert_same(copy.deepcopy(model)(X) + 1, model(X))
    assert "__deepcopy__" not in vars(model)


@pytest.mark.cpu_only("it is about wrappers, and uses CPU autocast")
def test_accelerate_can_take_its_mixed_precision_off_again():
    utils = pytest.importorskip("accelerate.utils")
    model = Net()
    expected = model(X)
    with optap.attach(model) as tap:
        watch(tap)
        model._original_forward = model.forward  # the rest of this paragraph is what `prepare` does
        mixed = utils.convert_outputs_to_fp32(torch.autocast("cpu")(model.forward.__func__))
        model.forward = types.MethodType(mixed, model)
        assert not torch.equal(model(X), expected)

        assert_same(utils.extract_model_from_parallel(model, keep_fp32_wrapper=False)(X), expected)


def test_a_class_name_as_a_selector_is_told_apart_from_a_path():
    with optap.attach(Net()) as tap, pytest.raises(optap.ConfigError, match=r"'a\.fc' is a Linear"):
        watch(tap, "Linear")


@pytest.mark.parametrize("gemm", ["fprop", "dgrad", "wgrad"])
def test_the_grouped_product_of_experts_is_a_gemm(gemm):
    def rounded(tensor, axis, where):
        if where != gemm:
            return tensor
        return optap.fake_quantize(tensor.movedim(axis, -1), "mxfp4", block_size=3).movedim(-1, axis)

    torch.manual_seed(0)
    x, w, g = torch.randn(7, 8), torch.randn(2, 4, 8), torch.randn(7, 4)
    expert = torch.tensor([0, 0, 0, 1, 1, 1, 1])
    ends = torch.tensor([3, 7], dtype=torch.int32)
    model = Lambda(lambda self, x: F.grouped_mm(x, self.w.mT, offs=ends), w=nn.Parameter(w.clone()))
    entry = {"use": "fake_quant", "format": {"name": "mxfp4", "block_size": 3}, "gemms": gemm}
    given = x.clone().requires_grad_()
    with optap.attach(model, {"features": [{**entry, "select": "/grouped_mm/0"}]}):
        out = model(given)
        out.backward(g)
    outer = torch.einsum("tn,tk->tnk", rounded(g, 0, "wgrad"), rounded(x, 0, "wgrad"))
    expected = [
        torch.einsum("tk,tnk->tn", rounded(x, 1, "fprop"), rounded(w, 2, "fprop")[expert]),
        torch.einsum("tn,tnk->tk", rounded(g, 1, "dgrad"), rounded(w, 1, "dgrad")[expert]),
        torch.zeros_like(w).index_add(0, expert, outer),
    ]
    torch.testing.assert_close([out, given.grad, model.w.grad], expected)


def test_a_modified_gemm_that_autocast_leaves_alone_is_not_cast(device):
    ends = torch.tensor([2], dtype=torch.int32)
    model = Lambda(lambda self, x: F.grouped_mm(x, self.w, offs=ends), w=nn.Parameter(torch.ones(1, 4, 4)))
    with torch.autocast(device.type, torch.bfloat16):
        expected = model(X)
        with optap.attach(model, {"features": {"use": "fake_quant", "format": "fp16", "tensors": "weight"}}):
            assert_same(model(X), expected)


def test_tracing_where_nothing_is_seen_is_an_error_and_no_empty_graph():
    with optap.untraced(), pytest.raises(optap.OptapError, match="untraced"):
        optap.trace(Net(), X)


def test_gradients_that_come_too_late_get_a_warning():
    model = nn.Linear(4, 4)
    config = {"features": {"use": "stats", "tensors": "gradient"}}
    with pytest.warns(optap.OptapWarning, match="need a backward pass"), optap.attach(model, config):
        out = model(X)
    with pytest.warns(optap.OptapWarning, match="after its tap was detached"):
        out.sum().backward()


@pytest.mark.slow
def test_a_tap_that_is_never_stepped_or_detached_writes_at_exit(tmp_path):
    script = """
import optap, torch
model = torch.nn.ReLU()
optap.attach(model, {"features": {"use": "stats", "tensors": "output", "stats": "max"}}, out="run")
model(torch.tensor([3.0]))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert [(r["step"], r["values"]) for r in optap.read_records(tmp_path / "run")] == [(0, {"max": 3})]
