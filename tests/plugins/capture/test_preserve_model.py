"""`preserve_model`, and the four analyses that promise to leave a model as it was."""

import collections
import contextlib
import copy
import logging
import random

import numpy as np
import pytest
import torch
from torch import nn

import optap
from optap_plugins.analysis import compare, find_nan, save_run, tune
from optap_plugins.capture import preserve_model

pytestmark = [
    pytest.mark.filterwarnings("error::optap.OptapWarning", "ignore:Model gets its module"),
    pytest.mark.usefixtures("on_device"),
]
LARGE = 4_100_000  # elements in float32: more than an analysis copies at the start


@torch.library.custom_op("optap_capture::halve", mutates_args=["target"])
def halve(target: torch.Tensor) -> None:
    target[:4].mul_(0.5)


class Cache:
    def __init__(self):
        self.keys, self.length = torch.zeros(2), 0


class Model(nn.Module):
    def __init__(self, change, size=4):
        super().__init__()
        self.change = change
        self.fc, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.0).eval()
        self.table = nn.Parameter(torch.ones(size), requires_grad=False)
        self.register_buffer("b", torch.zeros(2))
        self.n, self.spare, self.plain, self.array = 0, "here", torch.zeros(2), np.zeros(2)
        self.items, self.named, self.cache = [1, [2]], {"a": {"b": torch.zeros(2)}}, Cache()
        self.recent, self.kinds = collections.deque([1, 2], maxlen=2), {"x"}
        self.generator, self.rng = torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.fc.weight.grad = torch.ones(4, 4)

    def forward(self, x):
        self.change(self)
        return self.drop(self.norm(self.fc(x)))


def count_replace_and_draw(m):
    m.n += 1
    m.b = m.b + 1
    torch.rand(1)


def add_and_delete(m):
    m.added, m.child = 1, nn.Identity()
    m.register_buffer("extra", torch.ones(1), persistent=False)
    m.register_forward_hook(lambda *_: None)
    vars(m).pop("spare", None)


def fill_containers(m):
    m.items[1].append(3)
    m.items.append(4)
    m.named["a"]["b"] += 1
    m.named["c"] = m.named.pop("a")
    m.named["a"] = m.named["c"]
    m.recent.append(3)
    m.kinds.add("y")
    m.cache.keys += 1
    m.cache.length += 1
    m.array += 1


def write_buffers(m):
    m.b.resize_(5).fill_(3)
    m.plain.data.add_(1)


def write_parameters(m):
    m.table.data[:4].mul_(0.5)
    (m.norm.bias.detach().numpy() if m.norm.bias.is_cpu else m.norm.bias.data)[:] = 2
    m.fc.bias.data = m.fc.bias.data + 1
    m.norm.weight = nn.Parameter(torch.ones(4))


def change_gradients(m):
    m.fc.bias.grad = torch.ones(4)
    m.norm.bias.requires_grad_(False)
    if m.fc.weight.grad is not None:
        m.fc.weight.grad.zero_()


def switch_modes(m):
    m.eval()
    m.drop.train()


def draw(m):
    random.random(), np.random.randn(), m.rng.random(), torch.rand(1, generator=m.generator)


def fail(m):
    count_replace_and_draw(m)
    write_parameters(m)
    raise ZeroDivisionError


def write_a_large_parameter(m):
    m.table.data[:4].mul_(0.5)


def write_a_large_parameter_in_a_kernel(m):
    halve(m.table.data)


CHANGES = [
    *(count_replace_and_draw, add_and_delete, fill_containers, write_buffers, write_parameters),
    *(change_gradients, switch_modes, draw, fail),
    *(write_a_large_parameter, write_a_large_parameter_in_a_kernel),
]


def in_a_block(model, x, folder):
    with preserve_model(model):
        model(x).sum().backward()


ANALYSES = {
    "preserve_model": in_a_block,
    "compare": lambda model, x, folder: compare(model, model, x, gradients=True),
    "save_run": lambda model, x, folder: save_run(model, x, folder, gradients=True),
    "find_nan": lambda model, x, folder: find_nan(model, x, loss=torch.sum),
    "tune": lambda model, x, folder: tune(model, [x], format="int8", max_error=0.5),
}


def described(value):
    """The identity and the content of everything that can be reached from `value`."""
    match value:
        case torch.Tensor():
            content = value.shape, value.flatten()[:20].tolist(), value.untyped_storage(), value.requires_grad
            content += (described(value.grad),)
        case nn.Module() | Cache():
            content = {name: described(item) for name, item in vars(value).items()}
        case dict():
            content = [(key, described(item)) for key, item in value.items()]
        case list() | collections.deque() | set():
            content = list(map(described, value))
        case np.ndarray():
            content = value.tolist()
        case torch.Generator():
            content = hash(tuple(value.get_state().tolist()))
        case np.random.Generator():
            content = value.bit_generator.state
        case _:
            content = value
    return id(value), content


def state_of(model):
    _, keys, *rest = np.random.get_state()
    return (
        described(model),
        hash(random.getstate()),
        hash(tuple(keys)),
        rest,
        hash(tuple(torch.get_rng_state().tolist())),
    )


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("analysis", ANALYSES)
def test_the_model_and_the_generators_are_left_as_they_were(analysis, change, tmp_path):
    model, x = Model(change, LARGE if "large" in change.__name__ else 4), torch.randn(8, 4)
    before = state_of(model)
    raised = (ZeroDivisionError, optap.OptapError)
    with pytest.raises(raised) if change is fail else contextlib.nullcontext():
        ANALYSES[analysis](model, x, tmp_path)
    assert state_of(model) == before

    model.norm.eval()  # so that only `change` changes anything
    before = state_of(model)
    with contextlib.suppress(ZeroDivisionError):
        model(x)
    assert state_of(model) != before


def test_restore_gives_the_same_run_again():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(8, 4)
    with preserve_model(model) as state:
        first = model(x)
        first.sum().backward()
        state.restore()
        assert model[0].num_batches_tracked == 0 and model[0].weight.grad is None
        assert torch.equal(model(x), first) and not torch.equal(model(x), first)


def test_tune_rewinds_attributes_between_its_runs():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    assert tune(Counting(16, 16), [torch.randn(8, 16)], format="int8", max_error=0.05).keep == []


def test_a_result_that_is_a_buffer_is_compared_as_it_was_returned():
    class Accumulating(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.gain, self.total = gain, nn.Buffer(torch.zeros(2))

        def forward(self, x):
            return self.total.add_(x * self.gain)

    result = compare(Accumulating(1.0), Accumulating(1.5), torch.ones(2))
    assert result.outputs["output"].rel_l2 == pytest.approx(0.5)


def test_a_tap_can_come_and_go_inside_the_block():
    model, seen = nn.Sequential(nn.Linear(2, 2)), []
    names = set(vars(model))
    with preserve_model(model) as state:
        tap = optap.attach(model)
        tap.before("*", lambda call: seen.append(call.address))
        state.restore()
        model(torch.ones(2))
    with preserve_model(model):
        model(torch.ones(2))
        tap.detach()
    assert seen == ["0/linear/0"] * 2 and set(vars(model)) == names


def test_a_parameter_that_could_not_be_put_back_is_named():
    model = nn.Linear(2, 2)
    with pytest.warns(optap.OptapWarning, match="wrote to weight where"):
        with preserve_model(model, copy_mb=0), torch.no_grad():
            model.weight.zero_()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_put_back():
    class Counting(nn.BatchNorm1d):
        def __init__(self):
            super().__init__(2)
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            self.running_mean.add_(1)
            self.running_var = self.running_var + 1
            return x

    model = torch.jit.script(Counting())
    with preserve_model(model):
        model.eval()(torch.ones(2))
    assert (model.calls, model.training) == (0, True)
    assert (model.running_mean.tolist(), model.running_var.tolist()) == ([0, 0], [1, 1])


def test_a_lazy_module_stays_usable_and_without_gradients(device):
    model = nn.Sequential(nn.LazyLinear(2, device=device))
    assert find_nan(model, torch.ones(3), loss=torch.sum).findings == []
    assert (model[0].in_features, model[0].weight.grad, model(torch.ones(3)).shape) == (3, None, (2,))


@pytest.mark.cpu_only("sparse tensors")
def test_unusual_buffers_are_put_back_and_unchanged_ones_are_not_written():
    model = nn.Module()
    model.expanded = nn.Buffer(torch.tensor([torch.nan]).expand(3))
    model.sparse, model.complex = nn.Buffer(torch.eye(2).to_sparse()), nn.Buffer(torch.tensor([1j]))
    model.narrow, model.tracked = nn.Buffer(torch.ones(2).to(torch.float8_e5m2)), nn.Buffer(torch.ones(1))
    with torch.inference_mode():
        model.cached = nn.Buffer(torch.ones(2))
    before = copy.deepcopy(model.state_dict())
    with preserve_model(model):
        model.sparse.mul_(2), model.complex.mul_(2), model.narrow.zero_()
        model.tracked.add_(torch.ones(1, requires_grad=True))
        with torch.inference_mode():
            model.cached.zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    assert not model.tracked.requires_grad


def test_another_library_keeps_what_it_was_told():
    model = Model(lambda m: m.log.setLevel(5))
    model.log = logging.Logger("mine")
    with preserve_model(model):
        model(torch.randn(2, 4))
    assert model.log.level == 5


@pytest.mark.parametrize(("model", "size", "message"), [(len, 1, "Module"), (nn.ReLU(), -1, "copy_mb")])
def test_bad_arguments_are_refused(model, size, message):
    with pytest.raises(optap.ConfigError, match=message), preserve_model(model, copy_mb=size):
        pass
