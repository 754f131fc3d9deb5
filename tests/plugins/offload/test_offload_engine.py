"""The core reaches the engine as a plugin, and `Offloaded` stays an ordinary class of the core."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch

import optap
from offloading import mlp, same
from optap import provisional
from optap.runtime import Offloaded
from optap_plugins.offload.engine import Engine


class Doubled(Offloaded):
    def forward(self, x):
        return 2 * super().forward(x)


def offload(model, **options):
    return optap.offload(model, torch.ones(2, 4), backend="eager", **options)


def test_the_result_is_of_the_public_class_itself():
    fast = offload(mlp(), max_batch=4)
    assert {type(it) for it in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)))} == {Offloaded}
    assert repr(fast).startswith("Offloaded(\n  Sequential on eager, strategy=dynamic, max_batch=4")


def test_a_subclass_runs_and_is_copied_as_itself():
    model, x = mlp(), torch.randn(3, 4)
    fast = offload(model)
    fast.__class__ = Doubled
    with torch.no_grad():
        same(fast(x), 2 * model(x))
        same(copy.deepcopy(fast)(x), 2 * model(x))


@pytest.mark.parametrize("blocked", ["essential-offload", "optap:default"])
def test_without_an_engine_the_error_names_what_is_blocked(monkeypatch, blocked):
    stored = pickle.dumps(offload(mlp()))
    monkeypatch.setenv("OPTAP_BLOCK", blocked)
    message = f"needs an offload engine.*'{blocked.removeprefix('optap:')}' is blocked"
    with pytest.raises(optap.PluginError, match=message):
        offload(mlp())
    with pytest.raises(optap.PluginError, match=message):
        pickle.loads(stored)


def test_a_wildcard_does_not_hide_the_engine(monkeypatch):
    monkeypatch.setenv("OPTAP_BLOCK", "*offload* def*")
    assert offload(mlp()).backend == "eager"


def test_another_engine_works_only_once_the_built_in_one_is_blocked(register, monkeypatch):
    modules = []

    class Listing(Engine):
        def runner(self, module, *args):
            modules.append(module)
            return super().runner(module, *args)

    register("offload_engines", listing=Listing)
    model = mlp()
    offload(model)
    assert modules == []
    monkeypatch.setenv("OPTAP_BLOCK", "essential-offload")
    offload(model)
    assert modules == [model]


def test_every_provisional_name_resolves():
    assert all(getattr(provisional, name) is not None for name in provisional.__all__)
    assert not hasattr(provisional, "nothing")


@pytest.mark.slow
def test_the_runtime_and_the_engine_are_imported_only_when_needed():
    code = """
import sys, optap, optap.provisional
assert optap.plugins.names("offload_engine") == ["default"]
assert "optap.runtime" not in sys.modules
assert callable(optap.offload) and optap.offload is optap.runtime.offload
assert not [name for name in sys.modules if name.startswith("optap_plugins.offload.")]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
