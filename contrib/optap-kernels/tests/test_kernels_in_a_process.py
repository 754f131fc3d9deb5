"""The kernels in use: in a tap, in threads, after a fork, and with their cache."""

import concurrent.futures
import math
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import optap
import optap_kernels
from optap_kernels import _formats, _statistics, _threads


def test_a_tap_uses_them_and_records_the_same(monkeypatch):
    calls = []
    for module in (_formats, _statistics):
        monkeypatch.setattr(
            module,
            "in_parallel",
            lambda *args, name=module: calls.append(name) or _threads.in_parallel(*args),
        )

    def run(block):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv1d(5, 9, 3), torch.nn.ReLU(), torch.nn.Linear(38, 40))
        features = [
            {"use": "stats", "tensors": ["output", "wgrad"], "stats": ["amax", "std", "histogram"]},
            {"use": "fake_quant", "format": "nvfp4", "gemms": ["fprop", "dgrad", "wgrad"]},
            {"use": "quant_stats"},
            {"use": "quant_stats", "formats": ["mxfp8", "int8"]},
        ]
        with optap.attach(model, {"features": features, "block": block, "sinks": []}) as tap:
            model(torch.randn(4, 5, 40)).square().sum().backward()
            tap.step()
        return [record["values"] for record in tap.records], [one.grad for one in model.parameters()]

    expected, expected_grads = run(["optap-kernels"])
    assert calls == []
    got, grads = run([])
    assert set(calls) == {_formats, _statistics}
    assert all(map(torch.equal, grads, expected_grads)) and len(got) > 10
    for ours, theirs in zip(got, expected, strict=True):
        for exact in ("histogram", "format"):
            assert ours.pop(exact, None) == theirs.pop(exact, None)
        assert ours == pytest.approx(theirs, rel=1e-12, abs=0)


@pytest.mark.parametrize(("threads", "elements", "expected"), [(1, 2**30, 1), (3, 2**30, 3), (3, 2**19, 1)])
def test_the_work_is_shared_between_as_many_threads_as_torch_has(threads, elements, expected):
    torch.set_num_threads(threads)
    all_at_once = threading.Barrier(expected, timeout=60)

    def task(start, stop):
        all_at_once.wait()
        return range(start, stop)

    ranges = _threads.in_parallel(task, 10, elements)
    assert len(ranges) == expected and [unit for one in ranges for unit in one] == list(range(10))


def test_an_error_in_another_thread_reaches_the_caller():
    torch.set_num_threads(2)
    both = threading.Barrier(2, timeout=60)
    with pytest.raises(ValueError, match="math domain|nonnegative"):
        _threads.in_parallel(lambda start, stop: (both.wait(), math.sqrt(-start)), 2, 2**30)


def test_several_threads_may_call_at_once(monkeypatch):
    tensors = [torch.randn(64, 1024) for _ in range(12)]
    expected = [optap.fake_quantize(x, "nvfp4") for x in tensors]
    monkeypatch.setattr(_threads, "ELEMENTS_PER_THREAD", 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with concurrent.futures.ThreadPoolExecutor(4) as callers:
        assert all(
            map(torch.equal, callers.map(lambda x: optap.fake_quantize(x, "nvfp4"), tensors), expected)
        )


def python(script, **environment):
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done


FORKS = """
import atexit, os, signal, sys, threading, torch, optap
optap.plugins.create("dtype", "mxfp4")
assert "numba" not in sys.modules
x = torch.randn(2048, 1024)
torch.set_num_threads(2)
rounded = lambda: optap.fake_quantize(x, "mxfp4").numpy().tobytes()
pool_size = lambda: sum(thread.name == "optap-kernels" for thread in threading.enumerate())
expected = rounded()
assert pool_size() == 1
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(0 if rounded() == expected and pool_size() == 1 else 1)
assert os.waitpid(child, 0)[1] == 0
atexit.register(lambda: print(rounded() == expected))
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_numba_loads_at_first_use_and_threads_work_after_a_fork_and_at_exit():
    assert python(FORKS).stdout == "True\n"


# A small loop stands in for the real ones, which take seconds to compile.
LOOP = """
from optap_kernels._constant import value
def loop():
    return value()
"""
CONSTANT = """
from optap_kernels._compiling import helper
@helper
def value():
    return {}
"""
CACHES = """
import importlib, os, pathlib, sys, warnings, numba

def start(label):
    for name in [name for name in sys.modules if name.startswith("optap_kernels")]:
        del sys.modules[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop = importlib.import_module("optap_kernels._loop").loop
        code = importlib.import_module("optap_kernels._compiling").compiled(loop, "()")
    hits = sum(code.stats.cache_hits.values())
    warned = any("NUMBA_CACHE_DIR" in str(w.message) for w in caught)
    print(label, code(), "cached" if hits else "compiled", *["warned"] * warned)

package, user = pathlib.Path(os.environ["PACKAGE"]), pathlib.Path(os.environ["XDG_CACHE_HOME"])
start("first")
start("again")
(package / "_constant.py").write_text((package / "_constant.py").read_text().replace("1", "22"))
start("upgraded")
for file in package.rglob("*.nbi"):
    file.write_bytes(b"damaged")
start("damaged")
# A file in the place of a folder stops root too, which permissions do not.
(package / "__pycache__").rename(package.parent / "old")
(package / "__pycache__").touch()
start("read-only")
start("read-only")
user.rename(package.parent / "older")
user.touch()
start("nowhere")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the user's cache is elsewhere")
def test_the_cache_is_used_renewed_and_done_without(tmp_path):
    package = tmp_path / "site" / "optap_kernels"
    shutil.copytree(
        Path(optap_kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "_loop.py").write_text(LOOP)
    (package / "_constant.py").write_text(CONSTANT.format(1))
    places = {"PYTHONPATH": package.parent, "PACKAGE": package, "XDG_CACHE_HOME": tmp_path / "user"}
    assert python(CACHES, **places, NUMBA_CACHE_DIR="").stdout.splitlines() == [
        "first 1 compiled",
        "again 1 cached",
        "upgraded 22 compiled",
        "damaged 22 compiled warned",
        "read-only 22 compiled",
        "read-only 22 cached",
        "nowhere 22 compiled warned",
    ]


def test_the_real_loops_are_cached():
    job = type("Job", (), {"fields": frozenset({"low"})})
    optap.fake_quantize(torch.randn(4), "mxfp4")
    for loop in (
        _statistics.SummaryKernel.create(job, 0)._loop,
        _formats.compiled(_formats.loop.round_tiles, _formats.loop.SIGNATURE),
    ):
        assert list(Path(loop.stats.cache_path).glob(f"*{loop.py_func.__qualname__}*.nbc"))
