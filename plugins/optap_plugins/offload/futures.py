"""Run calls in the background. A call can wait for an event, have a deadline, and be cancelled."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from typing import Any

from optap import ConfigError
from optap.runtime import Cancellation, OffloadTimeoutError

# Threads start on demand. Enough of them that runs which are slow to stop do not hold up the next.
_WORKERS = 32
_POLL_SECONDS = 0.2


class CancellableFuture(Future[Any]):
    """The future that ``submit`` returns. Unlike a plain one, it can be cancelled while it runs.

    `WorkerPool` makes it. After a cancellation, the worker thread keeps the buffers until the backend
    returns.
    """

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


class WorkerPool:
    """The threads on which one `Runner` runs the calls that are submitted or have a timeout."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_WORKERS, "optap")
        self._process = os.getpid()

    def start(self, work: Callable[[Cancellation], Any], after: Any = None) -> CancellableFuture:
        """Run `work` in a thread, once the event or future `after` is set or done."""
        if self._process != os.getpid():  # a fork has none of the threads that the pool counts on
            self._pool, self._process = ThreadPoolExecutor(_WORKERS, "optap"), os.getpid()
        future = CancellableFuture()

        def enqueue() -> None:
            try:
                self._pool.submit(_work, future, work)
            except RuntimeError as error:  # the interpreter is shutting down
                future.fail(error)

        if after is None:
            enqueue()
        elif isinstance(after, Future):
            after.add_done_callback(lambda done: _enqueue_after_future(future, done, enqueue))
        elif hasattr(after, "synchronize") or hasattr(after, "wait"):
            threading.Thread(target=_enqueue_after_event, args=(future, after, enqueue), daemon=True).start()
        else:
            raise ConfigError(f"after takes an event or a future, not {after!r}.")
        return future


def _work(future: CancellableFuture, work: Callable[[Cancellation], Any]) -> None:
    if future.done():
        return
    try:
        result = work(future.cancellation)
    except BaseException as error:
        future.fail(error)
    else:
        with contextlib.suppress(InvalidStateError):
            future.set_result(result)


def _enqueue_after_future(future: CancellableFuture, done: Future[Any], enqueue: Callable[[], None]) -> None:
    try:
        done.result()
    except CancelledError:
        future.cancel()
    except BaseException as error:
        future.fail(error)
    else:
        enqueue()


def _enqueue_after_event(future: CancellableFuture, event: Any, enqueue: Callable[[], None]) -> None:
    try:
        if hasattr(event, "synchronize"):
            event.synchronize()
        elif isinstance(event, threading.Event):
            while not event.wait(_POLL_SECONDS) and not future.done():
                pass
        else:
            event.wait()
    except BaseException as error:
        future.fail(error)
    else:
        enqueue()
