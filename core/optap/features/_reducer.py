"""Reducers take each step's results from the `StepBuffer` to the run's records."""

import atexit
import os
import sys
from collections import deque
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from optap import plugins
from optap._errors import ConfigError, PluginError
from optap._log import warn
from optap.features._ranks import Group, has_process_group, own_rank
from optap.features._unused import UnusedEntryReport
from optap.features.config._config import Config
from optap.features.results._step_buffer import StepBuffer
from optap.features.run_folder._store import RecordWriter, find_store

Folder: TypeAlias = str | os.PathLike[str] | None
RECENT = 10_000  # records that `Tap.records` keeps


class Reducer(Protocol):
    """Ends steps for a `Tap`: drains its buffer, merges the results over ranks, and has them written."""

    buffer: StepBuffer
    folder: Path | None
    first_step: int
    """0, or where a resumed run goes on. Like `folder`, it is known after `open`."""
    is_writer: bool
    """Whether this rank writes the records, and warns of entries that were never used."""

    def open(self, out: Folder, resume: bool, unused: UnusedEntryReport) -> None:
        """Start the run, unless `unused` shows a selector that matches on no rank."""

    def end_step(self, step: int, *, is_last: bool = False, is_finished: bool = True) -> None:
        """Pass on what is in the buffer. The last step waits for no other rank, since `close` does.

        A step that an error or a signal has cut short is not finished. It is marked, and does not count.
        """

    def records(self) -> list[dict[str, Any]]:
        """The latest records of finished steps."""

    def close(self, unused: UnusedEntryReport | None) -> None:
        """End the run, and add to `unused` what other ranks have used. With None, this rank is failing."""


class RankTransport(Protocol):
    """A plugin that carries results between the ranks of a job. `reducer_for` takes the first one."""

    def reducer(self, config: Config, group: Group) -> Reducer | None:
        """A reducer over `group` or, for None, over the whole job. None if this rank is the only one."""


def reducer_for(config: Config, group: Group, out: Folder) -> Reducer:
    # A tap with nothing but hooks has no results to merge.
    has_results = bool(config.entries) or out is not None
    if group is not False and (group is not None or (has_results and own_rank() is not None)):
        if not (names := plugins.names("rank_transport")):
            raise PluginError(
                "This job has several ranks, and no plugin merges their results: `optap plugins` shows what "
                "is blocked. For a tap that keeps to its own rank, attach with group=False."
            )
        transport: RankTransport = plugins.create("rank_transport", names[0])
        if (reducer := transport.reducer(config, group)) is not None:
            return reducer
    return LocalReducer(config, should_merge=group is None and bool(config.entries))


def warn_of_fork(folder: Path | None) -> None:
    warn(
        f"This process was forked from the one that attached the tap, so it writes nothing to "
        f"{folder or 'the sinks'}. To record a child process, attach in it, with a folder of its own."
    )


def ends_cleanly(next_step: int) -> bool:
    """As Python exits with a tap attached: whether what the tap holds is a whole step.

    A script that calls ``tap.step()`` has stopped before the next call. One that never does has one step.
    """
    return next_step == 0 and not hasattr(sys, "last_value")


class LocalReducer:
    """The `Reducer` of a tap in one process: it writes each step's results as they are."""

    is_writer = True

    def __init__(self, config: Config, *, should_merge: bool = False) -> None:
        """With `should_merge`, it warns if a process group appears later."""
        self.buffer = StepBuffer(own_rank())
        self.folder: Path | None = None
        self.first_step = 0
        self._config = config
        self._recorder: RecordWriter | None = None  # if there is a run folder or a sink
        self._recent: deque[dict[str, Any]] = deque(maxlen=RECENT)
        self._current_step = 0
        self._process = os.getpid()
        self._should_merge = should_merge and self.buffer.rank is None

    def open(self, out: Folder, resume: bool, unused: UnusedEntryReport) -> None:
        # The selectors are checked first, so that a mistake leaves no run folder behind.
        if errors := unused.errors():
            raise ConfigError(errors)
        if out is not None or resume or self._config.sinks:
            ranks = () if self.buffer.rank is None else [self.buffer.rank]
            with self._config.plugin_scope():
                store = find_store()
            self._recorder = store.recorder(self._config, out, resume, ranks)
            self.folder = self._recorder.folder
            self.first_step = self._current_step = self._recorder.first_step
            atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        """A tap that is never detached must not lose its last step, which may be its only one."""
        if os.getpid() == self._process:
            try:
                if self.buffer:
                    self.end_step(self._current_step, is_finished=ends_cleanly(self._current_step))
            finally:
                self.close(None)

    def records(self) -> list[dict[str, Any]]:
        return list(self._recent)

    def end_step(self, step: int, *, is_last: bool = False, is_finished: bool = True) -> None:
        self._current_step = step + 1
        if self._should_merge and has_process_group() and (rank := own_rank()) is not None:
            self._should_merge, self.buffer.rank = False, rank
            warn(
                f"This tap is older than the process group, so its records are those of rank {rank} alone. "
                "Attach after init_process_group, or start the job with torchrun."
            )
        self._write(step, is_finished=is_finished, is_late=False)
        if self._recorder is not None and os.getpid() != self._process:
            warn_of_fork(self.folder)

    def _write(self, step: int, *, is_finished: bool, is_late: bool) -> None:
        recorder = self._recorder if os.getpid() == self._process else None
        if (operators := self.buffer.take_operators()) and recorder is not None:
            recorder.describe(operators)
        records = None
        try:
            records = self._drain(step, is_finished) if self.buffer else []
            self._recent.extend(records)
        finally:  # if a plugin's result() has raised, the step's records are gone
            if recorder is not None:
                recorder.write(
                    step,
                    records or [],
                    is_finished=is_finished,
                    is_late=is_late,
                    has_lost_some=records is None,
                )

    def _drain(self, step: int, is_finished: bool) -> list[dict[str, Any]]:
        results = self.buffer.drain(step)
        if not is_finished:
            results.cut_short()
        return results.records

    def close(self, unused: UnusedEntryReport | None) -> None:
        atexit.unregister(self._at_exit)
        if self.buffer and os.getpid() == self._process:  # what features have recorded in their `detach`
            self._write(max(self._current_step - 1, 0), is_finished=True, is_late=True)
        if self._recorder is not None:
            self._recorder.close(() if unused is None else unused.never_fired())
