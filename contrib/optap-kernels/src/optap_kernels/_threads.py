"""Share a loop between as many threads as torch uses.

numba's own thread pools will not do: GNU OpenMP ends a forked child, and the fallback ends the process
when two threads use it at once, as autograd's and the main one may.
"""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")

ELEMENTS_PER_THREAD = 1 << 19
"""Waking a thread for fewer takes longer than it saves."""


class _Pool:
    """Daemon threads that run the tasks of `in_parallel`. Unlike an executor, it also works in atexit."""

    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], int, int]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._size = 0

    def grow(self, size: int) -> None:
        with self._lock:
            while self._size < size:
                try:
                    threading.Thread(target=self._work, name="optap-kernels", daemon=True).start()
                except RuntimeError:  # Python is shutting down. The caller takes the tasks that nobody does.
                    return
                self._size += 1

    def _work(self) -> None:
        while True:
            self._run(*self.tasks.get())

    @staticmethod
    def _run(future: Future[Any], task: Callable[..., Any], start: int, stop: int) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task(start, stop))
            except Exception as error:
                future.set_exception(error)


_pool = _Pool()


def _forget_pool() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)  # The threads stay behind in the parent.


def in_parallel(task: Callable[[int, int], _T], units: int, elements: int) -> list[_T]:
    """The results of ``task(start, stop)`` for ranges that cover ``range(units)``, in their order.

    `task` must hold the tensors that it works on: after Ctrl-C, a thread may outlive this call.
    """
    threads = min(torch.get_num_threads(), units, elements // ELEMENTS_PER_THREAD)
    if threads < 2:
        return [task(0, units)]
    first, *others = [(units * index // threads, units * (index + 1) // threads) for index in range(threads)]
    futures: list[tuple[Future[_T], tuple[int, int]]] = [(Future(), bounds) for bounds in others]
    pool = _pool
    pool.grow(threads - 1)
    for future, bounds in futures:
        pool.tasks.put((future, task, *bounds))
    result = task(*first)
    # What no thread has begun by now, on a busy machine, is done sooner here.
    taken = {bounds: task(*bounds) for future, bounds in reversed(futures) if future.cancel()}
    return [result, *(taken[bounds] if bounds in taken else future.result() for future, bounds in futures)]
