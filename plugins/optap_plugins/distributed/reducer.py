"""Merge each step's results over the ranks of a job, and write them on the first rank."""

import atexit
import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optap import ConfigError, OptapError, PluginError, plugins, untraced
from optap.features import Config
from optap.provisional import (
    RECENT,
    Folder,
    StepBuffer,
    StepResults,
    UnusedEntryReport,
    ends_cleanly,
    warn,
    warn_of_fork,
)
from optap_plugins.distributed.channel import StoreUnreachableError, pack, unpack, wait_until
from optap_plugins.distributed.rank_group import RankGroup, find_rank_group
from optap_plugins.distributed.rendezvous import Rendezvous
from optap_plugins.distributed.safekeeping import Safekeeper, has_finding
from optap_plugins.distributed.tree import ReductionTree
from optap_plugins.run_store.recorder import MergedRound, Recorder

_SLOTS = 256  # the latest steps whose records wait in the store for the other ranks
_MOMENT = 0.1  # seconds that the first rank waits for a round before it writes its own part to a file
_DELAY = 2.0  # the same for the other ranks, which do not wait, and look at the folder that much later


class StoreTransport:
    """Merges results through the job's key-value store, with no collective and no use of its devices."""

    def reducer(self, config: Config, group: Any) -> "StoreReducer | None":
        ranks = find_rank_group(group)
        return None if ranks is None else StoreReducer(config, ranks)


class StoreReducer:
    """The reducer of a tap on many ranks. `StoreTransport` makes it, and the tap calls it as each step ends.

    Every rank sends its results up the `ReductionTree`, and the first rank writes their sum. It also leaves
    the latest records in the store, where the other ranks read them if they are asked for ``tap.records``.
    """

    def __init__(self, config: Config, group: RankGroup) -> None:
        self.buffer = StepBuffer(group.rank, () if config.per_rank else group.ranks)
        self.folder: Path | None = None
        self.first_step = 0
        self.is_writer = group.index == 0
        self._config = config
        self._recorder: Recorder | None = None  # on the first rank only
        self._is_closing = False
        self._group = group
        self._process = os.getpid()
        self._lock = threading.RLock()  # another thread may read the records
        self._is_live = False
        self._held: StepResults | None = None  # recorded on idle steps, as by a backward that came late
        self._step = -1  # the latest that has ended here
        self._uncounted: int | None = None  # the step that is ending, until the run folder counts it
        self._submitted = self._written = 0  # rounds
        self._keeper: Safekeeper | None = None
        self._listed: set[object] = set()
        self._batches = 0  # steps with records: published by the first rank, or read by another
        self._misses = 0
        self._recent: deque[dict[str, Any]] = deque(maxlen=RECENT)

    def open(self, out: Folder, resume: bool, unused: UnusedEntryReport) -> None:
        try:
            self._join(out, resume, unused)
        except BaseException as error:
            self._close_recorder()
            if isinstance(error, StoreUnreachableError):
                raise OptapError(f"Rank {self._group.rank} cannot reach the job's store: {error}") from None
            raise
        self._is_live, self._step = True, self.first_step - 1
        if self.folder is not None:
            self._keeper = Safekeeper(self.folder, self._group.rank, min(_DELAY, self._rendezvous.grace))
        atexit.register(self._at_exit)

    def _join(self, out: Folder, resume: bool, unused: UnusedEntryReport) -> None:
        self._rendezvous = rendezvous = Rendezvous(self._group, self._config)
        self._tree = ReductionTree(rendezvous, self._write, self._keep_later)
        try:
            # A pipeline stage has only some of the modules.
            if not rendezvous.arrive(unused.unmatched()):
                raise ConfigError(unused.errors())
            unused.clear_unmatched()
            if self._group.index == 0:
                self._check_run_store(out)
                self._recorder = Recorder(self._config, out, resume, self._group.ranks)
                self.folder, self.first_step = self._recorder.folder, self._recorder.first_step
        except BaseException as error:
            if self._group.index == 0:
                rendezvous.announce(error)
            raise
        if self._group.index == 0:
            return rendezvous.announce((self.folder, self.first_step))
        self.folder, self.first_step = rendezvous.listen()
        if out is not None and Path(out).expanduser().absolute() != self.folder:
            warn(
                f"Rank {self._group.rank} writes no run to {out}: one folder serves the job, and rank "
                f"{self._group.ranks[0]} has {self.folder or 'none'}. `per_rank: true` keeps the ranks apart."
            )

    def _check_run_store(self, out: Folder) -> None:
        """The ranks keep unmerged steps in the built-in run store's own files, so no other can serve."""
        with self._config.plugin_scope():
            first = plugins.names("run_store")[:1]
        if (out is not None or self._config.sinks) and first not in (["json_lines"], ["optap:json_lines"]):
            raise PluginError(
                "The rank transport 'store' writes with the run store 'json_lines' only, which is blocked."
            )

    @contextlib.contextmanager
    def _using_store(self, *, quiet: bool = False) -> Iterator[None]:
        """The job matters more than its records: without the store, it goes on."""
        try:
            with self._lock, untraced():
                yield
        except StoreUnreachableError as error:
            self._is_live = False
            if not quiet:
                warn(
                    f"Rank {self._group.rank} has lost the job's store ({error}), and merges no more records."
                )
            if self._recorder is not None:
                self._tree.flush()

    def records(self) -> list[dict[str, Any]]:
        if self._is_live and os.getpid() == self._process:
            with self._using_store():
                self._tree.catch_up()
                self._read_back()
        return list(self._recent)

    def end_step(self, step: int, *, is_last: bool = False, is_finished: bool = True) -> None:
        if os.getpid() != self._process:  # it would mix its messages with its parent's, on one connection
            self.buffer.drain(step)
            return warn_of_fork(self.folder)
        self._step, self._is_closing = step, is_last
        self._uncounted = step if is_finished else None
        try:
            # The schedules alone decide, since nothing else is sure to be the same on all ranks.
            if any(entry.schedule.due(step) for entry in self._config.entries):
                self._submit(step, is_due=True, is_finished=is_finished)
            elif self.buffer:
                self._held = self._drain(step, is_finished)
            elif self._is_live and self._tree.is_pending:
                with self._using_store():
                    self._tree.advance()
        finally:
            self._count()

    def _count(self) -> None:
        """Count the step that is ending, though its records may have to wait for other ranks."""
        step, self._uncounted = self._uncounted, None
        if self._recorder is not None and step is not None:
            self._recorder.expect(self._submitted, self._tree.waiting)
            self._recorder.write(step, [])

    def _drain(self, step: int, is_finished: bool) -> StepResults:
        held, self._held = self._held, None
        results = self.buffer.drain(step)
        if not is_finished:
            results.cut_short()
        if held is None:
            return results
        held.add(results)
        return held

    def _submit(self, step: int, *, is_due: bool, is_finished: bool = True) -> None:
        results = StepResults(step, silent={self._group.rank})
        try:
            results = self._drain(step, is_finished)
            results.is_due = is_due
            results.operators = {(row["model"], row["address"]): row for row in self.buffer.take_operators()}
        finally:  # even if a plugin has failed, or the ranks' rounds would shift against each other
            self._submitted += 1
            if self._is_live:
                with self._using_store():
                    self._send(self._submitted - 1, results)
            elif self._recorder is not None:
                results.silent |= set(self._group.ranks) - results.ranks
                self._write(results)
            elif self._keeper is not None:
                self._keeper.keep(self._submitted - 1, results)

    def _send(self, round: int, results: StepResults) -> None:
        """Submit a round. A kill may come while it waits, so this rank's part goes to disk first."""
        keeper = self._keeper
        # A finding is often the last thing that a job does. It cannot wait to see whether it gets merged.
        if keeper is not None and has_finding(results):
            keeper.keep(round, results)
            keeper = None
        self._tree.submit(results)
        waits = self._tree.is_patient and not self._is_closing
        if self._recorder is not None and not wait_until(self._tree.advance, _MOMENT if waits else 0):
            if keeper is not None:
                keeper.keep(round, results)
            self._count()
        if waits:
            self._tree.catch_up()

    def _keep_later(self, round: int, packed: bytes) -> None:
        if self._keeper is not None:
            self._keeper.keep_later(round, packed)

    def _write(self, results: StepResults) -> None:
        assert self._recorder is not None
        records, has_all = results.records, False
        try:
            if new := [row for name, row in results.operators.items() if name not in self._listed]:
                self._listed.update(results.operators)
                self._recorder.describe(new)
            some = {"ranks": len(results.ranks)} if len(results.ranks) < len(self._group.ranks) else {}
            records, has_all = [*records, *results.partial_records(**some)], True
        finally:
            self._record(self._recorder, results, records, has_all)
            if self._is_live:
                self._publish(records, self._tree.finished)

    def _record(
        self, recorder: Recorder, results: StepResults, records: list[dict[str, Any]], has_all: bool
    ) -> None:
        step, stopped = results.step, results.stopped
        is_finished = not stopped or (self._group.rank not in stopped and stopped != results.ranks)
        is_late = step != self._uncounted and step < (recorder.next_step or 0)
        if step == self._uncounted and is_finished:
            self._uncounted = None
        detached = set(self._group.ranks) - results.ranks - results.silent if results.is_due else ()
        merged = MergedRound(
            number=self._written,
            silent=results.silent,
            stopped=stopped if is_finished else (),
            detached=detached,
        )
        self._written += 1
        self._recent.extend(records)
        recorder.expect(self._submitted, self._tree.waiting)
        recorder.write(
            step, records, is_finished=is_finished, is_late=is_late, has_lost_some=not has_all, merged=merged
        )

    def _publish(self, records: list[dict[str, Any]], rounds: float) -> None:
        # Slots are overwritten and never deleted: to get a key that has just gone would block.
        if records:
            self._rendezvous.channel.put(
                f"batch/{self._batches % _SLOTS}", pack((self._batches, records[-RECENT:]))
            )
            self._batches += 1
        self._rendezvous.channel.put("written", pack((rounds, self._batches)))

    def _read_back(self, *, wait: bool = True) -> None:
        if self._recorder is not None:
            return
        channel, batches = self._rendezvous.channel, 0

        def is_written() -> bool:
            nonlocal batches
            rounds, batches = unpack(data) if (data := channel.get("written")) else (0, 0)
            return bool(rounds >= self._tree.submitted)

        in_time = wait_until(is_written, self._rendezvous.grace if wait and self._misses < 2 else 0)
        self._misses = 0 if in_time else self._misses + 1
        found: list[dict[str, Any]] = []
        for batch in reversed(range(max(self._batches, batches - _SLOTS), batches)):
            number, records = unpack(channel.get(f"batch/{batch % _SLOTS}") or b"")
            if number != batch or len(found) >= RECENT:
                break
            found[:0] = records
        self._batches = batches
        self._recent.extend(found)

    def close(self, unused: UnusedEntryReport | None) -> None:
        atexit.unregister(self._at_exit)
        try:
            if os.getpid() == self._process:
                self._leave(unused, failed=unused is None)
        finally:
            self._close_recorder(unused)

    def _close_recorder(self, unused: UnusedEntryReport | None = None) -> None:
        if self._recorder is not None:
            self._recorder.close(() if unused is None else unused.never_fired())

    def _leave(self, unused: UnusedEntryReport | None, *, failed: bool) -> None:
        try:
            self._is_closing = True
            if self.buffer or self._held:
                self._submit(max(self._step, 0), is_due=False)
        finally:
            if self._is_live:
                with self._using_store(quiet=failed):
                    self._sign_off(unused, failed)
            self._is_live = False
            if self._keeper is not None:
                self._keeper.close()

    def _sign_off(self, unused: UnusedEntryReport | None, failed: bool) -> None:
        try:
            self._tree.leave(
                None if unused is None else unused.outcome(),
                failed=failed,
                # While the first rank, which may be the store's host, is still there.
                before_done=lambda: self._read_back(wait=not failed),
            )
        finally:
            if self._recorder is not None:
                self._publish([], float("inf"))
        if unused is not None:
            for outcome in self._tree.outcomes:
                unused.add(outcome)

    def _at_exit(self) -> None:
        """A tap that is never detached must not keep the other ranks waiting."""
        if os.getpid() == self._process:
            try:
                if self.buffer:
                    self.end_step(self._step + 1, is_last=True, is_finished=ends_cleanly(self._step + 1))
            finally:
                try:
                    self._leave(None, failed=hasattr(sys, "last_value"))
                finally:
                    self._close_recorder()
