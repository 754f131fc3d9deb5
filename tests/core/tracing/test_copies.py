"""Copies of a tapped model, and other libraries that wrap the same modules."""

import copy
import functools
import inspect
import io
import pickle

import pytest
import torch
from torch import nn

import optap
from tapping import Net, assert_same, watch

pytestmark = pytest.mark.usefixtures("on_device")

X = torch.linspace(-1, 1, 8).reshape(2, 4)


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"optap" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def zeroed(model):
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_a_copy_is_untapped_and_uses_its_own_weights(duplicate):
    model = Net()
    keys, attributes = list(model.state_dict()), set(vars(model))
    with optap.attach(model) as tap:
        tap.after("*", lambda call, out: out + 1)
        twin = zeroed(duplicate(model))
        assert_same(twin(X), X * 2)
        assert set(vars(twin)) == attributes
        assert list(model.state_dict()) == keys


def test_modules_with_their_own_way_of_copying_work():
    parametrized = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    for model in (parametrized, torch.fx.symbolic_trace(Net())):
        expected = model(X)
        with optap.attach(model) as tap:
            tap.after("*", lambda call, out: out + 1)
            assert_same(copy.deepcopy(model)(X), expected)
            assert not torch.equal(model(X), expected)


@pytest.mark.cpu_only("DataParallel chooses the device")
def test_data_parallel_on_one_device_has_the_plain_addresses():
    model = nn.DataParallel(Net(), device_ids=[0] if torch.cuda.is_available() else None)
    with optap.attach(model) as tap:
        seen = watch(tap)
        model(X)
    assert seen == list(Net.ADDRESSES)


def test_forward_keeps_its_signature():
    model = Net()
    model.a.forward = functools.partial(lambda module, x, extra=1: x, model.a)
    before = [inspect.signature(module.forward) for module in (model, model.a)]
    with optap.attach(model) as tap:
        watch(tap)
        assert [inspect.signature(module.forward) for module in (model, model.a)] == before


def _plus_one(module, x):
    return module._old_forward(x) + 1


def wrap_like_accelerate(module):
    module._old_forward = module.forward
    module.forward = functools.partial(_plus_one, module)


@pytest.mark.parametrize("theirs_first", [True, False])
def test_another_librarys_wrapper_works_and_outlives_the_tap(theirs_first):
    model = Net()
    expected = model.b(model.a(X) + 1) * 2
    if theirs_first:
        wrap_like_accelerate(model.a)
        theirs = model.a.forward
    with optap.attach(model) as tap:
        seen = watch(tap, "a")
        if not theirs_first:
            wrap_like_accelerate(model.a)
            theirs = model.a.forward
        assert_same(model(X), expected)
        for twin in (copy.deepcopy(model), through_torch_save(model)):
            assert_same(zeroed(twin)(X), (X + 1) * 2)
    assert model.a.forward is theirs
    assert_same(model(X), expected)
    assert seen == [*Net.ADDRESSES[:4], "a/add/1"]


def test_another_library_may_unwrap_while_the_tap_is_on():
    model = Net()
    with optap.attach(model) as tap:
        seen = watch(tap)
        wrap_like_accelerate(model.a)
        model(X)
        model.a.forward = vars(model.a).pop("_old_forward")
        seen.clear()
        model(X)
    assert seen == list(Net.ADDRESSES)
    assert "forward" not in vars(model.a)


def test_detach_restores_exactly_what_was_there():
    model = Net()
    model.a.register_forward_hook(lambda *_: None)
    before = [(type(module), dict(vars(module))) for module in model.modules()]
    with optap.attach(model, {"features": [{"use": "stats"}]}):
        model(X)
    assert [(type(module), vars(module)) for module in model.modules()] == before
    assert len(model.a._forward_hooks) == 1


def test_a_tap_made_in_a_pre_hook_sees_that_very_call():
    model, seen = Net(), []
    model.register_forward_pre_hook(lambda module, _: seen.append(watch(optap.attach(module))))
    model(X)
    assert seen == [list(Net.ADDRESSES)]
