"""The culprit is the right operator whatever its name, a repair confirms it, and the shares rank the rest."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn

from compare_models import Apply, blamed, cast, relative, transformer
from optap_plugins.analysis import compare, save_run

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = self.q(normed), self.k(normed), self.v(normed)
        return x + self.out((q @ k.mT).softmax(-1) @ v)


class Fused(nn.Module):
    """A port of `Split` with other names, one linear for three, and perhaps a fault."""

    def __init__(self, source, fault=None):
        super().__init__()
        self.ln, self.wo, self.wqkv = copy.deepcopy(source.norm), copy.deepcopy(source.out), nn.Linear(16, 48)
        for name in ("weight", "bias"):
            parts = [getattr(it, name) for it in (source.q, source.k, source.v)]
            getattr(self.wqkv, name).data = torch.cat(parts).detach()
        self.fault = fault
        if fault == "weight":
            self.wqkv.weight.data[32:] *= 1.5
        if fault == "eps":
            self.ln.eps = 1.0

    def forward(self, x):
        normed = x if self.fault == "no norm" else self.ln(x)
        q, k, v = self.wqkv(normed * 1.5 if self.fault == "extra" else normed).chunk(3, -1)
        if self.fault == "order":
            k, v = v, k
        scores = (q @ k.mT).softmax(-2 if self.fault == "axis" else -1)
        mixed = self.wo(scores @ v)
        return mixed if self.fault == "no residual" else x + mixed


@both_dtypes
@pytest.mark.parametrize(
    ("fault", "culprit"),
    [
        (None, None),
        ("eps", "body.second.ln/layer_norm/0"),
        ("no norm", "1.norm/layer_norm/0"),
        ("extra", "body.second/mul/0"),
        ("weight", "body.second.wqkv/linear/0"),
        ("order", "body.second/chunk/0"),
        ("axis", "body.second/softmax/0"),
        ("no residual", "1/add/0"),
    ],
)
def test_a_port_with_other_names_and_a_fused_layer(fault, culprit, dtype):
    model, x = nn.Sequential(Split(), Split(), Split()), 2 * torch.randn(2, 8, 16) + 1
    layers = OrderedDict(first=Fused(model[0]), second=Fused(model[1], fault), third=Fused(model[2]))
    port = nn.Sequential(OrderedDict(body=nn.Sequential(layers))).to(dtype)
    result = compare(model, port, x, gradients=True)
    assert [row.address for row in result.suspects] == ([culprit] if culprit else [])
    assert (result.ok, result.confirmed) == (culprit is None, True if culprit else None)
    assert "0.q.weight + 0.q.bias + 0.k.weight + 0.k.bias + 0.v.weight + 0.v.bias" in result.gradients


def test_a_gradient_hook_on_a_fused_layer():
    model = nn.Sequential(nn.Linear(16, 16), Split())
    port = nn.Sequential(copy.deepcopy(model[0]), Fused(model[1]))
    forward = port[1].wqkv.forward
    port[1].wqkv.forward = lambda x: [out := forward(x), out.requires_grad and out.register_hook(torch.neg)][
        0
    ]
    result = compare(model, port, torch.randn(2, 8, 16), gradients=True)
    assert (blamed(result), result.confirmed) == ([("1.wqkv/linear/0", "gradient")], True)


def test_names_that_mislead_move_no_blame():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    port = nn.Sequential(nn.Identity(), nn.Identity(), *copy.deepcopy(model))
    x = torch.randn(4, 8)
    result = compare(model, port, x)
    assert (result.rows[0].address, result.rows[0].reference_address) == ("2/linear/0", "0/linear/0")
    port[4].bias.data += 1
    assert blamed(compare(model, port, x)) == [("4/linear/0", "weight")]


def test_the_first_of_two_additions_is_the_one_that_was_dropped():
    result = compare(Apply(lambda a, b, c: a + b + c), Apply(lambda a, b, c: a + c), tuple(torch.randn(3, 8)))
    assert blamed(result) == [("/add/0", "structure")]


def test_the_figures_of_a_repair_are_those_of_plain_pytorch():
    model, x = transformer()
    port = cast(model, torch.bfloat16)
    healthy = relative(port(x.bfloat16()), model(x))
    port[0].up.weight.data *= 3
    result = compare(model, port, x)
    assert result.repair.before == pytest.approx(relative(port(x.bfloat16()), model(x)), rel=1e-4)
    assert result.repair.after == pytest.approx(healthy, rel=0.2)
    assert f"With this operator repaired, the error falls from {result.repair.before:.2g} to" in str(result)


def test_if_the_error_stays_the_next_suspect_is_tried():
    model, x = transformer()
    port = cast(model)
    port[0].norm.eps = 1e-3
    port[1].down.weight.data *= 3
    result = compare(model, port, x)
    assert blamed(result) == [("1.down/linear/0", "weight"), ("0.norm/layer_norm/0", "option")]
    assert result.confirmed


def test_one_mistake_in_every_layer_is_repaired_in_all():
    model, x = transformer()
    port = cast(model)
    port[0].norm.eps = port[1].norm.eps = 5.0
    result = compare(model, port, x)
    assert (result.culprit, result.confirmed, result.repair.others) == ("0.norm/layer_norm/0", True, 1)
    assert "With this operator and 1 like it repaired" in str(result)


def test_a_difference_within_the_noise_is_named_and_not_confirmed():
    model, x = transformer()
    port = cast(model, torch.bfloat16)
    port[0].norm.eps = 1e-2
    result = compare(model, port, x)
    assert (result.culprit, result.confirmed) == ("0.norm/layer_norm/0", False)
    assert "does not confirm" in str(result)


def test_a_saved_run_cannot_be_repaired(tmp_path):
    model, x = transformer()
    port = cast(model)
    port[1].norm.eps = 5.0
    result = compare(model, save_run(port, x, tmp_path), x)
    assert (result.culprit, result.confirmed, result.repair) == ("1.norm/layer_norm/0", None, None)
    assert result.shares[0] == ("1.norm/layer_norm/0", pytest.approx(1, abs=1e-3))


class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.small(x) + 3 * self.large(x)


def test_shares_are_the_parts_of_the_squared_error():
    model, x = Sum(), torch.randn(256, 64)
    config = {"features": [{"use": "fake_quant", "format": "int8", "select": "*/linear"}]}
    shares = dict(compare(model, config, x, tolerance=0.1).shares)
    # Both layers have errors of one size, and one of them is tripled: 9 to 1 in the squares.
    assert shares["large/linear/0"] == pytest.approx(0.9, abs=0.03)
    assert shares["small/linear/0"] == pytest.approx(0.1, abs=0.03)
    assert sum(shares.values()) == pytest.approx(1)
    assert compare(model, model, x).shares == []


def test_shares_of_the_backward_pass():
    model, x = Sum(), torch.randn(256, 64)
    config = {
        "features": [{"use": "fake_quant", "format": "int8", "select": "*/linear", "tensors": ["gradient"]}]
    }
    result = compare(model, config, x, gradients=True, tolerance=0.1)
    shares = {row.address: row.share for row in result.rows if row.phase == "backward"}
    assert shares["large/linear/0"] == pytest.approx(0.9, abs=0.04)
    assert [address for address, _ in result.shares[:2]] == ["large/linear/0", "small/linear/0"]


def count_forwards(model, port, x):
    calls = []
    for side in (model, port):
        side.register_forward_pre_hook(lambda *_: calls.append(1))
    compare(model, port, x)
    return len(calls)


def test_a_healthy_copy_takes_two_runs_of_each_side_and_a_fault_two_more():
    model, x = transformer()
    assert count_forwards(cast(model), cast(model, torch.bfloat16), x) == 4
    port = cast(model, torch.bfloat16)
    port[1].up.weight.data *= 5
    assert count_forwards(cast(model), port, x) == 6


class Loop(nn.Module):
    def __init__(self, rewritten):
        super().__init__()
        self.decay, self.rewritten = nn.Parameter(torch.linspace(0.5, 0.9, 8)), rewritten

    def forward(self, x):
        state = torch.zeros_like(x[0])
        for row in x:
            state = state * self.decay + row
            state = state * state.sigmoid() if self.rewritten else nn.functional.silu(state)
        return state


def test_the_work_grows_with_the_calls_and_not_with_their_square():
    class Count(torch.utils._python_dispatch.TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    work = []
    for turns in (20, 80):
        with Count() as count:
            assert compare(Loop(False), nn.Sequential(Loop(True)), torch.randn(turns, 8)).ok
        work.append(count.calls)
    assert work[1] < 5 * work[0]
