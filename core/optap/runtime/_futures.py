"""Runs in the background: behind an event, with a deadline, and open to cancellation."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from typing import Any

from optap._errors import ConfigError
from optap.runtime._protocols import Cancellation, OffloadTimeoutError

# Threads start on demand. Enough of them that runs which are slow to stop do not hold up the next.
_WORKERS = 32
_POLL_SECONDS = 0.2


class Run(Future[Any]):
    """A future that can be cancelled while it runs. The worker keeps the buffers until the backend ends."""

    def __init__(self) -> None:
        super().__init__()
        self.cancellation = Cancellation()

    def cancel(self) -> bool:
        if self.cancelled():
            return True
        if not super().cancel():
            return False
        self.cancellation.cancel()
        with contextlib.suppress(RuntimeError):  # another thread has cancelled too
            self.set_running_or_notify_cancel()
        return True

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.set_exception(error)

    def expire(self, name: str, seconds: float) -> None:
        self.fail(OffloadTimeoutError(f"{name} did not finish within {seconds:g} s, and was cancelled."))
        self.cancellation.cancel()

    def expire_in(self, name: str, seconds: float) -> None:
        timer = threading.Timer(seconds, self.expire, (name, seconds))
        timer.daemon = True
        self.add_done_callback(lambda _: timer.cancel())
        timer.start()


class Workers:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_WORKERS, "optap")
        self._process = os.getpid()

    def start(self, work: Callable[[Cancellation], Any], after: Any = None) -> Run:
        if self._process != os.getpid():  # a fork has none of the threads that the pool counts on
            self._pool, self._process = ThreadPoolExecutor(_WORKERS, "optap"), os.getpid()
        run = Run()

        def enqueue() -> None:
            try:
                self._pool.submit(_work, run, work)
            except RuntimeError as error:  # the interpreter is shutting down
                run.fail(error)

        if after is None:
            enqueue()
        elif isinstance(after, Future):
            after.add_done_callback(lambda done: _follow(run, done, enqueue))
        elif hasattr(after, "synchronize") or hasattr(after, "wait"):
            threading.Thread(target=_await, args=(run, after, enqueue), daemon=True).start()
        else:
            raise ConfigError(f"after takes an event or a future, not {after!r}.")
        return run


def _work(run: Run, work: Callable[[Cancellation], Any]) -> None:
    if run.done():
        return
    try:
        result = work(run.cancellation)
    except BaseException as error:
        run.fail(error)
    else:
        with contextlib.suppress(InvalidStateError):
            run.set_result(result)


def _follow(run: Run, done: Future[Any], enqueue: Callable[[], None]) -> None:
    try:
        done.result()
    except CancelledError:
        run.cancel()
    except BaseException as error:
        run.fail(error)
    else:
        enqueue()


def _await(run: Run, event: Any, enqueue: Callable[[], None]) -> None:
    try:
        if hasattr(event, "synchronize"):
            event.synchronize()
        elif isinstance(event, threading.Event):
            while not event.wait(_POLL_SECONDS) and not run.done():
                pass
        else:
            event.wait()
    except BaseException as error:
        run.fail(error)
    else:
        enqueue()
