"""From a rank's ledger to the run's records: in one process, or together with other ranks."""

import atexit
import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from optap._errors import ConfigError, OptapError
from optap._log import warn
from optap.features import _ranks
from optap.features._config import Config
from optap.features._ledger import Ledger
from optap.features._mail import Unreachable, pack, unpack, wait_until
from optap.features._meeting import Meeting
from optap.features._parcel import Parcel
from optap.features._recorder import RECENT, Recorder
from optap.features._silence import Silence
from optap.features._tree import Tree
from optap.tracing import untraced

Folder: TypeAlias = str | os.PathLike[str] | None

_SLOTS = 256  # the latest steps whose records wait in the store for the other ranks


def books_for(config: Config, group: _ranks.Group, out: Folder) -> "Books":
    # A tap with nothing but hooks has nothing to share.
    shares = config.entries or out is not None or group is not None
    team = _ranks.find_team(group) if shares else None
    if team is None:
        return Books(config, expects_none=group is None and bool(config.entries))
    return SharedBooks(config, team)


class Books:
    """Those of a tap that is on its own."""

    def __init__(self, config: Config, *, expects_none: bool = False) -> None:
        self.ledger = Ledger(_ranks.own_rank())
        self.operators: list[dict[str, Any]] = []
        """Those that have run for the first time, and are not listed yet."""
        self.folder: Path | None = None
        self.first_step = 0
        self.reports = True
        """Whether this rank is the one to say what came to nothing."""
        self.is_closing = False
        """The last step waits for nobody: `close` does that, if this rank is not failing."""
        self._config = config
        self._recorder: Recorder | None = None
        self._running = 0  # the step
        self._expects_none = expects_none and self.ledger.rank is None

    def open(self, out: Folder, resume: bool, silence: Silence) -> None:
        """Check the selectors first, so that a mistake leaves no run folder behind."""
        if errors := silence.errors():
            raise ConfigError(errors)
        self._start_writing(out, resume)
        self._running = self.first_step
        if out is not None or self._config.sinks:
            atexit.register(self._finish, os.getpid())

    def _finish(self, process: int) -> None:
        """A tap that is never detached must not lose its last step, which may be its only one."""
        if os.getpid() == process:
            try:
                if self.ledger:
                    self.end_step(self._running)
            finally:
                self.close(None)

    def _start_writing(self, out: Folder, resume: bool) -> None:
        self._recorder = Recorder(self._config, out, resume)
        self.folder, self.first_step = self._recorder.folder, self._recorder.first_step

    def records(self) -> list[dict[str, Any]]:
        return list(self._recorder.recent) if self._recorder else []

    def end_step(self, step: int) -> None:
        assert self._recorder is not None
        self._running = step + 1
        if self._expects_none and _ranks.is_initialized() and (rank := _ranks.own_rank()) is not None:
            self._expects_none, self.ledger.rank = False, rank
            warn(
                f"This tap is older than the process group, so its records are those of rank {rank} alone. "
                "Attach after init_process_group, or start the job with torchrun."
            )
        if self.operators:
            self._recorder.describe(self.operators)
            self.operators.clear()
        self._recorder.write(step, self.ledger.settle(step).records if self.ledger else [])

    def close(self, silence: Silence | None) -> None:
        """Without `silence`, this rank is failing."""
        atexit.unregister(self._finish)
        if self._recorder is not None:
            self._recorder.close()


class SharedBooks(Books):
    """The first rank writes. The others send it their parcels, and read the records when asked for them."""

    def __init__(self, config: Config, team: _ranks.Team) -> None:
        super().__init__(config)
        self.ledger = Ledger(team.rank, () if config.per_rank else team.ranks)
        self.reports = team.index == 0
        self._team = team
        self._process = os.getpid()
        self._lock = threading.RLock()  # another thread may read the records
        self._is_live = False
        self._held: Parcel | None = None  # recorded on idle steps, as by a backward that came late
        self._step = -1  # the latest that has ended here
        self._written = -1
        self._listed: set[object] = set()
        self._pages = 0  # steps with records: published by the first rank, or read by another
        self._misses = 0
        self._copy: deque[dict[str, Any]] = deque(maxlen=RECENT)

    def open(self, out: Folder, resume: bool, silence: Silence) -> None:
        try:
            self._meet(out, resume, silence)
        except BaseException as error:
            if self._recorder is not None:
                self._recorder.close()
            if isinstance(error, Unreachable):
                raise OptapError(f"Rank {self._team.rank} cannot reach the job's store: {error}") from None
            raise
        self._is_live = True
        atexit.register(self._at_exit)

    def _meet(self, out: Folder, resume: bool, silence: Silence) -> None:
        self._meeting = meeting = Meeting(self._team, self._config)
        self._tree = Tree(meeting, self._write)
        try:
            # A pipeline stage has only some of the modules.
            if not meeting.arrive(silence.unmatched()):
                raise ConfigError(silence.errors())
            silence.forgive()
            if self._team.index == 0:
                self._start_writing(out, resume)
        except BaseException as error:
            if self._team.index == 0:
                meeting.announce(error)
            raise
        if self._team.index == 0:
            return meeting.announce((self.folder, self.first_step))
        self.folder, self.first_step = meeting.listen()
        if out is not None and Path(out).expanduser().absolute() != self.folder:
            warn(
                f"Rank {self._team.rank} writes no run to {out}: one folder serves the job, and rank "
                f"{self._team.ranks[0]} has {self.folder or 'none'}. `per_rank: true` keeps the ranks apart."
            )

    @contextlib.contextmanager
    def _talking(self, *, quiet: bool = False) -> Iterator[None]:
        """The job matters more than its records: without the store, it goes on."""
        try:
            with self._lock, untraced():
                yield
        except Unreachable as error:
            self._is_live = False
            if not quiet:
                warn(
                    f"Rank {self._team.rank} has lost the job's store ({error}), and merges no more records."
                )
            if self._recorder is not None:
                self._tree.flush()

    def records(self) -> list[dict[str, Any]]:
        if self._is_live:
            with self._talking():
                self._tree.catch_up()
                self._read_back()
        return super().records() if self._recorder else list(self._copy)

    def end_step(self, step: int) -> None:
        self._step = step
        # The schedules alone decide, since nothing else is sure to be the same on all ranks.
        if any(entry.schedule.due(step) for entry in self._config.entries):
            self._submit(step, is_due=True)
        elif self.ledger:
            self._held = self._settle(step)
        elif self._is_live and self._tree.is_pending:
            with self._talking():
                self._tree.advance()
        if self._recorder is not None and not self._tree.is_pending and self._written != step:
            self._written = step
            self._recorder.write(step, [])

    def _settle(self, step: int) -> Parcel:
        parcel, self._held = self._held, None
        if parcel is None:
            return self.ledger.settle(step)
        parcel.add(self.ledger.settle(step))
        return parcel

    def _submit(self, step: int, *, is_due: bool) -> None:
        parcel = Parcel(step)
        try:
            parcel = self._settle(step)
            parcel.is_due = is_due
            parcel.operators = {(row["model"], row["address"]): row for row in self.operators}
            self.operators.clear()
        finally:  # even if a plugin has failed, or the ranks' rounds would shift against each other
            if self._is_live:
                with self._talking():
                    self._tree.submit(parcel, wait=not self.is_closing)
            elif self._recorder is not None:
                self._write(parcel)

    def _write(self, parcel: Parcel) -> None:
        assert self._recorder is not None
        records = parcel.records
        try:
            if new := [row for name, row in parcel.operators.items() if name not in self._listed]:
                self._listed.update(parcel.operators)
                self._recorder.describe(new)
            some = {"ranks": len(parcel.ranks)} if len(parcel.ranks) < len(self._team.ranks) else {}
            records = [*records, *parcel.results(**some)]
        finally:
            self._written = parcel.step
            self._recorder.write(parcel.step, records)
            if self._is_live:
                self._publish(records, self._tree.finished)

    def _publish(self, records: list[dict[str, Any]], rounds: float) -> None:
        # Slots are overwritten and never deleted: to get a key that has just gone would block.
        if records:
            self._meeting.mail.put(f"page/{self._pages % _SLOTS}", pack((self._pages, records[-RECENT:])))
            self._pages += 1
        self._meeting.mail.put("written", pack((rounds, self._pages)))

    def _read_back(self, *, wait: bool = True) -> None:
        if self._recorder is not None:
            return
        mail, pages = self._meeting.mail, 0

        def is_written() -> bool:
            nonlocal pages
            rounds, pages = unpack(data) if (data := mail.get("written")) else (0, 0)
            return bool(rounds >= self._tree.submitted)

        in_time = wait_until(is_written, self._meeting.patience if wait and self._misses < 2 else 0)
        self._misses = 0 if in_time else self._misses + 1
        found: list[dict[str, Any]] = []
        for page in reversed(range(max(self._pages, pages - _SLOTS), pages)):
            number, records = unpack(mail.get(f"page/{page % _SLOTS}") or b"")
            if number != page or len(found) >= RECENT:
                break
            found[:0] = records
        self._pages = pages
        self._copy.extend(found)

    def close(self, silence: Silence | None) -> None:
        atexit.unregister(self._at_exit)
        try:
            if os.getpid() == self._process:
                self._leave(silence, failed=silence is None)
        finally:
            super().close(silence)

    def _leave(self, silence: Silence | None, *, failed: bool) -> None:
        try:
            self.is_closing = True
            if self.ledger or self._held:
                self._submit(max(self._step, 0), is_due=False)
        finally:
            if self._is_live:
                with self._talking(quiet=failed):
                    self._say_farewell(silence, failed)
            self._is_live = False
        if self._recorder is not None and self._written < self._step:
            self._recorder.write(self._step, [])

    def _say_farewell(self, silence: Silence | None, failed: bool) -> None:
        try:
            self._tree.leave(
                None if silence is None else silence.outcome(),
                failed=failed,
                # While the first rank, which may be the store's host, is still there.
                before_farewell=lambda: self._read_back(wait=not failed),
            )
        finally:
            if self._recorder is not None:
                self._publish([], float("inf"))
        if silence is not None:
            for outcome in self._tree.outcomes:
                silence.add(outcome)

    def _at_exit(self) -> None:
        """A tap that is never detached must not keep the other ranks waiting."""
        if os.getpid() == self._process:
            try:
                self._leave(None, failed=hasattr(sys, "last_value"))
            finally:
                super().close(None)
