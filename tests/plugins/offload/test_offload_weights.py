"""What is compiled is shared, cached, and never out of date."""

import gc
import weakref

import attrs
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import optap
from offloading import Computing, Spy, mlp, needs_onnx, same

X = torch.linspace(-2, 2, 12).view(3, 4)
GAIN = 2.0


def step(optimizer):
    def change(model):
        model(X).sum().backward()
        optimizer(model.parameters()).step()

    return change


def load(model, **options):
    model.load_state_dict({name: it + 1 for name, it in model.state_dict().items()}, **options)


CHANGES = {
    "in place": lambda model: nn.init.ones_(model[0].weight),
    "optimizer": step(lambda weights: torch.optim.SGD(weights, lr=0.1)),
    "fused optimizer": step(lambda weights: torch.optim.AdamW(weights, lr=0.1, fused=True)),
    "load": load,
    "load by assignment": lambda model: load(model, assign=True),
    "new data": lambda model: setattr(model[2].bias, "data", torch.ones(3)),
    "new module": lambda model: model.__setitem__(1, nn.Tanh().eval()),
    "new hook": lambda model: model[1].register_forward_hook(lambda module, args, out: out + 1),
}


@needs_onnx
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_module_is_never_missed(change):
    fast = optap.offload(model := mlp(), X)
    before = fast(X)
    change(model)
    same(fast(X), model(X))
    assert not torch.allclose(fast(X), before)


@needs_onnx
def test_new_values_need_no_new_export_and_refresh_finds_writes_through_data(exports):
    fast = optap.offload(model := mlp(), X)
    exports.clear()
    load(model)
    same(fast(X), model(X))
    assert not exports
    model[0].weight.data.mul_(2)
    fast.refresh()
    same(fast(X), model(X))


@needs_onnx
def test_attributes_and_weights_behind_closures_are_watched_too():
    model = Computing(lambda self, x: x * self.gain + self.table + model.fc.bias)
    model.gain, model.table = 2, torch.zeros(4)
    fast = optap.offload(model, X)
    for change in (lambda: setattr(model, "gain", 3), lambda: model.table.add_(1), lambda: load(model)):
        change()
        same(fast(X), model(X))


@needs_onnx
def test_a_replaced_function_and_a_patched_forward_are_noticed():
    fast = optap.offload(model := Computing(lambda self, x: self.fc(x)), X)
    fast(X)
    model.function = lambda self, x: self.fc(x).relu()
    same(fast(X), model(X))
    model.fc.forward = torch.tanh
    same(fast(X), X.tanh().relu())


def test_setting_an_equal_value_compiles_nothing_and_hides_no_later_change():
    model, spy = Computing(lambda self, x: x * self.gain), Spy()
    model.gain = 2.5
    fast = optap.offload(model, X, backend=spy)
    for gain, graphs in ((float("2.5"), 1), (3.5, 2)):
        model.gain = gain
        fast(X), fast(X)
        assert len(spy.graphs) == graphs


@needs_onnx
@pytest.mark.parametrize(
    ("module", "message"), [(nn.BatchNorm1d(4), "changes its buffer"), (nn.Dropout(), "different results")]
)
def test_what_an_exported_graph_cannot_do_in_training_is_refused(module, message):
    with pytest.raises(optap.OptapError, match=f"{message}.*call eval"):
        optap.offload(module.train(), X)
    fast = optap.offload(module.eval(), X)
    with pytest.raises(optap.OptapError, match=message):
        fast.train()(X)
    same(fast.eval()(X), module(X))


def test_a_module_that_counts_its_calls_is_not_compiled_again():
    def count(self, x):
        self.calls += 1
        return x

    model, spy = Computing(count), Spy()
    model.calls = 0
    fast = optap.offload(model, X, backend=spy)
    fast(X), fast(X)
    assert (model.calls, len(spy.graphs)) == (2, 1)


def test_weights_are_handed_over_by_name_without_a_copy_and_offline_ones_without_data():
    optap.offload(model := mlp(), X, backend=(spy := Spy()), offline="0.*")
    assert [(it.name, it.shape, it.offline, it.pointer) for it in spy.weights] == [
        ("0.weight", (8, 4), True, 0),
        ("0.bias", (8,), True, 0),
        ("2.weight", (3, 8), False, model[2].weight.data_ptr()),
        ("2.bias", (3,), False, model[2].bias.data_ptr()),
    ]


@needs_onnx
def test_missing_weights_are_listed(tmp_path):
    model = mlp()
    with pytest.raises(optap.OptapError, match=r"missing: 0\.weight, 0\.bias\."):
        optap.offload(model, X, offline="0.*")
    stored = {"0.weight": torch.ones(8, 4), "0.bias": torch.ones(8)}
    save_file(stored, tmp_path / "w.safetensors")
    got = optap.offload(model, X, offline="0.*", backend_options={"weights": tmp_path / "w.safetensors"})(X)
    model.load_state_dict(stored, strict=False)
    same(got, model(X))
    model[2].to("meta")
    with pytest.raises(optap.OptapError, match=r"no data: 2\.weight, 2\.bias\."):
        optap.offload(model, X)


def test_a_compiled_graph_is_shared_and_released_with_its_last_user():
    alive, closed = [], []

    class Executable:
        def close(self):
            closed.append(True)

    @attrs.frozen
    class Counting:
        dynamic_shapes = True

        def compile(self, graph, weights):
            alive.append(weakref.ref(executable := Executable()))
            return executable

    model = mlp()
    gc.disable()
    try:
        first, second = (optap.offload(model, X[:rows], backend=Counting()) for rows in (1, 3))
        del first
        assert (len(alive), closed) == (1, [])
        del second
        assert (alive[0](), closed) == (None, [True])
    finally:
        gc.enable()


@needs_onnx
def test_modules_that_share_a_graph_part_ways_when_one_changes():
    one, other = mlp(), mlp()
    first, second = optap.offload(one, X), optap.offload(other, X)
    load(one)
    same(second(X), other(X))
    same(first(X), one(X))


@needs_onnx
def test_the_cache_skips_the_export_until_anything_differs(tmp_path, exports, monkeypatch):
    def start(model):
        exports.clear()
        gc.collect()
        same(optap.offload(model, X, cache=tmp_path)(X), model(X))
        return len(exports)

    model = Computing(lambda self, x: self.fc(x) * GAIN)
    assert [start(model), start(model)] == [1, 0]
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert [start(model), start(model)] == [1, 0]
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert start(model) == 1
    load(model)
    assert start(model) == 1


@needs_onnx
def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(optap.OptapWarning, match="cannot be written"):
        same(optap.offload(mlp(), X, cache=tmp_path / "file")(X), mlp()(X))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, torch.jit.script])
def test_modules_that_keep_their_weights_in_odd_ways_are_compiled_once(wrap):
    model, spy = wrap(nn.Linear(4, 2)), Spy()
    fast = optap.offload(model, X, backend=spy, max_batch=2)
    for _ in range(2):
        same(fast(X), model(X))
    assert len(spy.graphs) == 1


@needs_onnx
def test_a_module_made_under_inference_mode_is_exported_with_a_warning_about_writes():
    with torch.inference_mode():
        with pytest.warns(optap.OptapWarning, match=r"inference_mode.*refresh\(\)"):
            fast = optap.offload(model := nn.Linear(4, 7), X, cache=False)
        same(fast(X), model(X))
        load(model)
        fast.refresh()
        same(fast(X), model(X))


@needs_onnx
def test_a_new_attribute_and_a_replaced_object_are_noticed():
    model = Computing(lambda self, x: x * getattr(self, "gain", 1) + self.shifts[0])
    model.shifts = [1]
    fast = optap.offload(model, X)
    model.gain = 3
    same(fast(X), X * 3 + 1)
    model.shifts = [2]
    same(fast(X), X * 3 + 2)


def test_a_module_that_keeps_new_objects_on_each_call_is_not_compiled_again():
    def keep(self, x):
        self.sizes, self.seen = tuple(x.shape), [x]
        return x

    model, spy = Computing(keep), Spy()
    model(X)
    fast = optap.offload(model, X, backend=spy)
    fast(X), fast(X), fast(X)
    assert len(spy.graphs) == 1
