"""Taps that no variable holds any more, as after a notebook cell has run twice."""

import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import optap

INT4 = {"features": [{"use": "fake_quant", "format": "int4"}]}


def net():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def test_a_cell_that_runs_twice_warns_and_detach_restores_the_model():
    model, x = net(), torch.randn(4, 8)
    plain = model(x)
    tap = optap.attach(model, INT4)
    with pytest.warns(optap.OptapWarning, match=r"modified already by <Tap .*int4.*optap\.detach") as said:
        tap = optap.attach(model, INT4)
    assert said[0].filename == __file__
    model(x)
    tap.detach()
    gc.collect()
    assert len(optap.taps(model)) == 1
    assert not torch.equal(model(x), plain)
    optap.detach(model)
    assert optap.taps(model) == []
    assert torch.equal(model(x), plain)


def test_the_warning_comes_again_for_the_same_line():
    model = net()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("default")
        for _ in range(2):
            for _ in range(2):
                optap.attach(model, INT4)
            model(torch.ones(8))
            optap.detach(model)
    assert sum("modified already" in str(warning.message) for warning in said) == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("configs", [(INT4, {"features": "stats"}), ({"features": "stats"}, INT4)])
def test_a_tap_that_only_observes_stacks_in_silence(configs):
    model = net()
    with optap.attach(model, configs[0]) as first, optap.attach(model, configs[1]) as second:
        model(torch.ones(8))
        assert optap.taps(model) == [first, second]


@pytest.mark.filterwarnings("error")
def test_taps_on_other_models_and_detached_ones_do_not_count():
    first, second = net(), net()
    with optap.attach(first, INT4), optap.attach(second, INT4) as tap:
        second(first(torch.ones(8)))
        assert optap.taps(second) == [tap]
    with optap.attach(first, INT4):
        first(torch.ones(8))


def test_a_forgotten_tap_with_only_hooks_is_found():
    model, x = net(), torch.randn(8)
    plain = model(x)
    optap.attach(model).after("*/linear", lambda call, out: out * 2)
    gc.collect()
    assert not torch.equal(model(x), plain)
    optap.detach(model)
    assert torch.equal(model(x), plain)


def test_taps_on_a_part_and_on_a_wrapper_are_found():
    model = net()
    wrapper = nn.Sequential(model)
    with optap.attach(model[0]) as part, optap.attach(wrapper) as around:
        assert optap.taps(model) == [part, around]
        assert optap.taps(model[2]) == [around]


def test_a_tap_on_several_models_goes_on_with_the_others():
    first, second = net(), net()
    with optap.Tap() as tap:
        tap.add(first, "first")
        tap.add(second, "second")
        optap.detach(first)
        assert (optap.taps(first), optap.taps(second)) == ([], [tap])
        optap.detach(second)
        assert "detached" in repr(tap)


def test_a_tapped_model_that_is_dropped_is_freed():
    model = net()
    optap.attach(model, INT4)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_the_repr_says_what_a_tap_does_and_where_it_stands(tmp_path):
    model = net()
    with optap.attach(model, {"features": [{**INT4["features"][0], "select": "0"}]}, out=tmp_path) as tap:
        tap.after("1", lambda call, out: None)
        model(torch.ones(8))
        tap.step()
        work = "fake_quant(format='int4') on '0', 1 hook"
        assert repr(tap) == f"<Tap on Sequential: {work}; step 1, folder {tmp_path}>"
    assert "; detached" in repr(tap)


def test_only_a_module_has_taps():
    with optap.attach(net()) as tap, pytest.raises(optap.OptapError, match=r"call its detach\(\)"):
        optap.detach(tap)
