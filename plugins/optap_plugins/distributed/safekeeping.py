"""Keep a rank's own results in the run folder while their merge waits for a rank that may never answer."""

import copy
import threading
from pathlib import Path

import attrs

from optap.provisional import StepResults, is_finding, warn
from optap_plugins.distributed.channel import unpack
from optap_plugins.run_store.index import read_progress
from optap_plugins.run_store.pending import write_pending


def has_finding(results: StepResults) -> bool:
    return any(map(is_finding, results.records))


class Safekeeper:
    """Writes one rank's results of a round to a file of their own. Each `StoreReducer` with a folder has one.

    The writing rank knows which rounds wait, and calls `keep`. The others send and go on, and may then hang
    in a collective. So they call `keep_later`, and a timer looks whether the round has been written by then.
    """

    def __init__(self, folder: Path, rank: int, delay: float) -> None:
        self._folder, self._rank, self._delay = folder, rank, delay
        self._lock = threading.Lock()
        self._sent: dict[int, bytes] = {}  # packed, by round
        self._timer: threading.Timer | None = None
        self._error: Exception | None = None
        self._has_warned = False

    def keep(self, round: int, results: StepResults) -> None:
        self._write(round, results)
        self._warn()

    def keep_later(self, round: int, packed: bytes) -> None:
        with self._lock:
            self._sent[round] = packed
            if self._timer is None:
                self._start_timer()
        self._warn()

    def close(self) -> None:
        """Keep the rounds that have not been written, since this rank may be the last one alive."""
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            self._keep_unwritten(max(self._sent, default=-1))
        self._warn()

    def _start_timer(self) -> None:
        self._timer = threading.Timer(self._delay, self._on_timer, [max(self._sent)])
        self._timer.name, self._timer.daemon = "optap-safekeeper", True
        self._timer.start()

    def _on_timer(self, last: int) -> None:
        with self._lock:
            self._keep_unwritten(last)
            self._timer = None
            if self._sent:
                self._start_timer()

    def _keep_unwritten(self, last: int) -> None:
        due = {round: self._sent.pop(round) for round in list(self._sent) if round <= last}
        # The folder tells, and not the store, whose client may be blocked by the main thread.
        progress = read_progress(self._folder) if due else None
        for round, packed in due.items():
            if progress is not None and not progress.last_gap < round < progress.merged:
                self._write(round, packed)

    def _write(self, round: int, results: StepResults | bytes) -> None:
        if not self._folder.is_dir():
            return  # this rank shares no file system with the writing one
        try:
            own: StepResults = unpack(results) if isinstance(results, bytes) else results
            # A partial's merge() may work in place, and the real merge is still to come.
            partials = {site: copy.deepcopy(p) if len(p) > 1 else p for site, p in own.partials.items()}
            records = [*own.records, *attrs.evolve(own, partials=partials).partial_records(rank=self._rank)]
            write_pending(self._folder, round, self._rank, own.step, records, is_finished=not own.stopped)
        except Exception as error:  # perhaps in the timer's thread, where nobody could catch it
            self._error = error

    def _warn(self) -> None:
        if self._error is not None and not self._has_warned:
            self._has_warned = True
            warn(
                f"Rank {self._rank} cannot keep its unmerged records in {self._folder}: {self._error!r}. "
                "They are lost if the job is killed before they are merged."
            )
