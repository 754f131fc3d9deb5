"""Modules that the first release pickled still load and run. Never regenerate tests/data/v1/offloaded."""

import importlib.util
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import optap
from offloading import ONNX, same
from optap.runtime import Offloaded
from optap_plugins.offload.export import cache

SAMPLES = Path(__file__).parents[2] / "data" / "v1" / "offloaded"
OPENVINO = pytest.param(
    "openvino",
    marks=pytest.mark.skipif(not importlib.util.find_spec("optap_openvino"), reason="needs optap-openvino"),
)
# 3 * relu(a + 2b + 1) + 5 * relu(a - b), by hand.
X = torch.tensor([[1.0, 0.0], [0.0, 1.0], [-2.0, -3.0]])
Y = torch.tensor([[11.0], [9.0], [5.0]])


def load(name, suffix=".pkl"):
    path = SAMPLES / f"{name}{suffix}"
    return torch.load(path, weights_only=False) if suffix == ".pt" else pickle.loads(path.read_bytes())


@pytest.mark.parametrize("suffix", [".pkl", ".pt"])
@pytest.mark.parametrize("name", ["dynamic", "bucket", "pad", "strict", "submodule", ONNX, OPENVINO])
def test_it_loads_runs_and_can_be_stored_again(name, suffix):
    module = load(name, suffix)
    with torch.no_grad():
        same(module(X), Y)
        same(pickle.loads(pickle.dumps(module))(X), Y)


def test_its_options_still_hold():
    found = {name: load(name) for name in ("dynamic", "bucket", "pad", "strict")}
    assert {name: (type(it), it.backend, it.strategy, it.max_batch) for name, it in found.items()} == {
        name: (Offloaded, "eager", name, None if name == "dynamic" else 4) for name in found
    }
    with torch.no_grad(), pytest.raises(optap.OptapError, match="above max_batch=4"):
        found["strict"](X.repeat(2, 1))


def test_a_submodule_knows_its_place():
    model = load("submodule")
    assert list(model[0].inspect(X).values) == [("0/linear/0", 0)]
    original = model[0].restore()
    assert model[0] is original
    assert type(original) is torch.nn.Linear


@pytest.mark.slow
def test_it_loads_in_a_process_that_has_not_imported_optap():
    code = f"""
import pickle, sys, torch
assert "optap" not in sys.modules
modules = pickle.load(open(sys.argv[1], "rb")), torch.load(sys.argv[2], weights_only=False)
print([module(torch.tensor({X.tolist()})).tolist() for module in modules])
"""
    command = [sys.executable, "-c", code, SAMPLES / "bucket.pkl", SAMPLES / "submodule.pt"]
    assert subprocess.check_output(command, text=True).strip() == str([Y.tolist()] * 2)


def test_a_new_pickle_names_no_module_that_the_stored_one_does_not():
    def modules(content):
        words = [word for _, word, _ in pickletools.genops(content) if isinstance(word, str)]
        return {word for word in words if word.startswith("optap")}

    stored = (SAMPLES / "bucket.pkl").read_bytes()
    module = pickle.loads(stored)
    module(X)
    assert modules(pickle.dumps(module)) == modules(stored) != set()


def test_a_stored_cache_entry_is_read_whole():
    [entry] = (SAMPLES / "cache").iterdir()
    formulas, translation = cache.load(entry.parent, entry.stem)
    assert formulas.admits(((7, 2),))
    assert formulas.output_shapes(((7, 2),)) == ((7, 1),)
    assert translation == entry.read_bytes().split(b"\n", 2)[2]
