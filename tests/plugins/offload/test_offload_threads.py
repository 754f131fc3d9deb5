"""Futures, events, timeouts and many threads."""

import gc
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait

import pytest
import torch

import optap
from offloading import BACKENDS, Computing, Spy, mlp, needs_onnx, same
from optap.runtime import BackendError, OffloadTimeoutError

PATIENCE = 60  # only a test that fails waits this long


def test_a_run_waits_for_its_input_event():
    model, x, ready = mlp(), torch.zeros(2, 4), threading.Event()
    future = optap.offload(model, x, backend="eager").submit(x, after=ready)
    assert not wait([future], 0.05).done
    x.normal_()
    ready.set()
    same(future.result(PATIENCE), model(x))


def test_the_failure_of_an_awaited_future_or_of_the_backend_comes_through():
    def fail(cancel):
        raise ValueError("out of tiles")

    fast, x, source = (
        optap.offload(mlp(), torch.ones(2, 4), backend=Spy(before_run=fail)),
        torch.ones(2, 4),
        Future(),
    )
    follower = fast.submit(x, after=source)
    source.set_exception(KeyError("no input"))
    assert isinstance(follower.exception(PATIENCE), KeyError)
    with pytest.raises(BackendError, match="out of tiles"):
        fast.submit(x).result(PATIENCE)


@pytest.mark.parametrize("how", ["call", "option", "submit", "cancel"])
def test_a_cancelled_run_keeps_its_buffers_and_the_next_call_works(how):
    model, x = mlp(), torch.randn(2, 4)
    started, told, go_on, calls = threading.Event(), threading.Event(), threading.Event(), []

    def stall(cancel):
        calls.append(cancel)
        if len(calls) == 1:
            cancel.on_cancel(told.set)
            started.set()
            go_on.wait(PATIENCE)

    spy = Spy(before_run=stall)
    fast = optap.offload(model, x, backend=spy, timeout=0.3 if how == "option" else None)
    with pytest.raises(CancelledError if how == "cancel" else OffloadTimeoutError):
        if how == "cancel":
            future = fast.submit(x * 2)
            assert started.wait(PATIENCE)
            assert future.cancel()
            future.result()
        elif how == "submit":
            fast.submit(x * 2, timeout=0.3).result(PATIENCE)
        else:
            fast(x * 2, timeout=0.3) if how == "call" else fast(x * 2)
    assert told.wait(PATIENCE)
    result = fast(x, timeout=None)
    (stalled_input,), (stalled_output,) = spy.runs[0]
    assert stalled_output.pointer != result.data_ptr()
    same(stalled_input.to_tensor(), x * 2)
    go_on.set()
    same(result, model(x))


def test_the_eager_backend_stops_at_the_next_operator():
    running, stopped = threading.Event(), threading.Event()

    def spin(self, x):
        try:
            while x[0, 0] == 7 and not stopped.is_set():
                running.set()
        finally:
            if running.is_set():
                stopped.set()
        return x

    future = optap.offload(Computing(spin), torch.zeros(2, 4), backend="eager").submit(
        torch.full((2, 4), 7.0)
    )
    assert running.wait(PATIENCE)
    future.cancel()
    assert stopped.wait(PATIENCE)


def test_a_modules_own_timeout_parameter_stays_its_own():
    class Timed(torch.nn.Module):
        def forward(self, x, timeout=0):
            return x + timeout

    assert optap.offload(Timed(), torch.zeros(2), backend="eager")(torch.zeros(2), timeout=5).tolist() == [
        5,
        5,
    ]


def count_tensors():
    return sum(type(it) is torch.Tensor for it in gc.get_objects())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.long
def test_ten_thousand_calls_from_four_threads_are_right_and_leave_nothing_behind(backend):
    model = mlp().requires_grad_(False)
    cases = [(x, model(x)) for x in (torch.randn(rows, 4) for rows in range(12))]
    fast = optap.offload(model, cases[1][0], backend=backend, strategy="bucket", max_batch=8)

    def work(seed, calls):
        chosen = (cases[(seed + index * (2 * seed + 1)) % len(cases)] for index in range(calls))
        return all(torch.allclose(fast(x), expected, atol=1e-5) for x, expected in chosen)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4), [50] * 4))
        gc.collect()
        before = count_tensors()
        assert all(pool.map(work, range(4), [2500] * 4))
    assert count_tensors() <= before


@needs_onnx
def test_calls_go_on_while_another_thread_exports(exports):
    model, x, done = mlp().requires_grad_(False), torch.randn(3, 4), threading.Event()
    expected = model(x)
    running = [optap.offload(model, x, backend=backend) for backend in ("onnxruntime", "eager")]

    def call(fast):
        while not done.wait(0.002):
            same(fast(x), expected)

    other = Computing(lambda self, x: self.fc(x).tanh() * 0.75)
    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call, fast) for fast in running]
        try:
            new = optap.offload(other, x)
        finally:
            done.set()
        assert [caller.result() for caller in callers] == [None, None]
    assert exports
    same(new(x), other(x))
    assert list(new.inspect(x).values) == [("fc/linear/0", 0), ("/tanh/0", 0), ("/mul/0", 0)]
