"""Hand each step's records to the run folder and the sinks, and let none of them stop the run."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs

from optap import ConfigError, OptapError, OptapWarning, PluginError
from optap.features import Config, RunFolder
from optap.provisional import PluginSpec, RangeSet, get_logger, is_finding, located, warn
from optap_plugins.run_store.pending import list_pending, remove_pending
from optap_plugins.run_store.stored_run import StoredRun, continues_run

_MOST_HELD = 1000  # findings that wait for room on a full disk


def _report(message: str) -> None:
    try:
        warn(message)
    except OptapWarning:  # the host turns warnings into errors
        get_logger("optap.records").error(message)


@attrs.define
class _Destination:
    """A sink or the run folder, as the `Recorder` writes to it.

    A failure is reported once and never raised. Later steps are tried again, since disks and networks
    recover.
    """

    label: str
    target: Any
    failed: bool = False
    lost: int = 0

    def attempt(self, when: str, function: Callable[..., object], *args: Any, **kwargs: Any) -> bool:
        try:
            function(*args, **kwargs)
        except Exception as error:
            self.fail(when, error)
            return False
        return True

    def fail(self, when: str, error: Exception) -> None:
        if not self.failed:
            self.failed = True
            _report(f"{self.label} failed {when}: {type(error).__name__}: {error}. The run goes on.")

    def close(self) -> None:
        if hasattr(self.target, "close"):
            self.attempt("to close", self.target.close)
        if self.lost:
            _report(f"{self.label} lacks {self.lost:,} of this run's records.")


@attrs.frozen(kw_only=True)
class MergedRound:
    """What the reducer of many ranks tells the `Recorder` of a round: the n-th due step of each rank."""

    number: int
    silent: Iterable[int] = ()
    """The ranks that gave no answer."""
    stopped: Iterable[int] = ()
    """The ranks on which the step was cut short."""
    detached: Iterable[int] = ()
    """The ranks whose run had ended before."""

    def marks(self) -> dict[str, Any]:
        """As keys of a line in the run folder's index."""
        absent = {"silent_ranks": self.silent, "stopped_ranks": self.stopped, "detached_ranks": self.detached}
        return {
            "round": self.number,
            **{k: RangeSet(ranks).to_pairs() for k, ranks in absent.items() if ranks},
        }


def create_sinks(config: Config, folder: Path | None) -> list[tuple[PluginSpec, Any]]:
    """The config's sinks, checked and not yet open. `folder` is where their relative paths start."""
    sinks: list[tuple[PluginSpec, Any]] = []
    paths: dict[str, PluginSpec] = {}
    for use in config.sinks:
        with config.plugin_scope():
            sink = use.create()
        if not callable(getattr(sink, "write", None)):
            raise PluginError(f"{use.where()}: the sink {use.use!r} has no method write(step, records).")
        if isinstance(path := getattr(sink, "path", None), str | os.PathLike):
            resolved = os.path.realpath((folder or Path.cwd()) / Path(path).expanduser())
            if (other := paths.setdefault(os.path.normcase(resolved), use)) is not use:
                raise ConfigError(
                    f"{use.where()}: the sink {use.use!r} writes to {path}, as {other.use!r} "
                    f"({other.where()}) does. Give each its own path."
                )
        sinks.append((use, sink))
    return sinks


class Recorder:
    """Writes a tap's records to the run folder and the sinks. The reducer of the writing rank owns it.

    Create it last, so that a refused config leaves no run folder behind.
    """

    def __init__(
        self, config: Config, out: str | os.PathLike[str] | None, resume: bool, ranks: Iterable[int] = ()
    ) -> None:
        """`ranks` are those whose results it writes, in a job of several."""
        if resume and out is None:
            raise OptapError("There is no run to resume without a run folder: give out= (-o).")
        # Absolute, since a script may change its directory.
        self.folder = None if out is None else Path(out).expanduser().absolute()
        self.first_step = 0
        self._run: _Destination | None = None
        self._sinks: list[_Destination] = []
        self._held: list[dict[str, Any]] = []  # the findings among the records that the folder lacks
        self._silent: dict[int, RangeSet] = {}  # by round, the ranks whose pending files must stay
        self._process = os.getpid()
        try:
            self._start(config, resume, ranks)
        except BaseException:
            self.close()
            raise

    def _start(self, config: Config, resume: bool, ranks: Iterable[int]) -> None:
        resume = self.folder is not None and continues_run(self.folder, resume=resume)
        with config.plugin_scope():
            for use, sink in create_sinks(config, self.folder):
                self._open(use, sink, resume)
        if self.folder is not None:
            run = StoredRun.create(self.folder, config, {}, resume, ranks)
            self._run = _Destination(f"The run folder {self.folder}", run)
            self.first_step = run.steps
            if resume:
                self._reconcile(config, run)

    def _open(self, use: PluginSpec, sink: Any, resume: bool) -> None:
        destination = _Destination(f"The sink {use.use!r} ({use.where()})", sink)
        try:
            if hasattr(sink, "open"):
                sink.open(folder=self.folder, resume=resume)
        except OptapError as error:
            raise located(error, use.where()) from error
        except Exception as error:
            destination.fail("to open, and gets no records", error)
        else:
            self._sinks.append(destination)

    def _reconcile(self, config: Config, run: StoredRun) -> None:
        """Say what the resumed run lacks, and have the sinks and the features' files follow the folder."""
        assert run.log is not None and run.log.found is not None
        # What a killed step left half written has just been removed.
        if losses := [gap for gap in run.log.found.coverage().losses if gap.cause != "torn"]:
            _report(
                f"{run.path} is resumed at step {run.steps}, and lacks records. {' '.join(map(str, losses))}"
            )
        with config.plugin_scope():
            entries = {entry.use: entry for entry in config.entries if entry.defines("reconcile")}
            features = [
                _Destination(f"The feature {use!r}", entry.create()) for use, entry in entries.items()
            ]
        folder = RunFolder(run.path)
        for one in (*self._sinks, *features):
            if hasattr(one.target, "reconcile"):
                one.attempt("to follow the resumed run", one.target.reconcile, folder)

    @property
    def next_step(self) -> int | None:
        """The step after the last that the run folder counts as finished; None without a folder."""
        return None if self._run is None else int(self._run.target.steps)

    def describe(self, operators: list[dict[str, Any]]) -> None:
        """Add to the run folder's list of operators and their source lines."""
        if self._run is not None:
            self._run.attempt("to list its operators", self._run.target.add_operators, operators)

    def write(
        self,
        step: int,
        records: list[dict[str, Any]],
        *,
        is_finished: bool = True,
        is_late: bool = False,
        has_lost_some: bool = False,
        merged: MergedRound | None = None,
    ) -> None:
        """End `step`. It is on disk when this returns.

        A step that is not finished does not count, so that a resumed run takes it again. One that `is_late`
        was counted before, when it ended on this rank.
        """
        if self._run is not None:
            marks = {} if merged is None else merged.marks()
            if not is_finished:
                marks["unfinished"] = True
            if has_lost_some:
                marks["gap"] = "unwritten"
            self._write_folder(self._run, step, records, marks, counts=is_finished and not is_late)
            if merged is not None:
                self._remove_pending(merged)
        if records:
            for sink in self._sinks:
                if not sink.attempt(f"at step {step}", sink.target.write, step, records):
                    sink.lost += len(records)

    def _write_folder(
        self,
        run: _Destination,
        step: int,
        records: list[dict[str, Any]],
        marks: dict[str, Any],
        *,
        counts: bool,
    ) -> None:
        log = run.target.log
        try:
            if "round" in marks:
                log.progress.merged = marks["round"] + 1
            if "silent_ranks" in marks:
                log.progress.last_gap = marks["round"]
            if step != log.progress.steps and counts:
                log.jump(step)
            run.target.append(step, records, marks, is_finished=counts)
        except Exception as error:
            run.lost += len(records)
            if isinstance(error, OSError):
                self._held += [record for record in records if is_finding(record)][
                    : _MOST_HELD - len(self._held)
                ]
            run.fail(f"at step {step}", error)
        else:
            if self._held:
                self._write_held(run)

    def _write_held(self, run: _Destination) -> None:
        """Findings are what a run is for, so they get another try once there is room."""
        with contextlib.suppress(OSError, OptapError):  # the loss has been reported
            while self._held:
                step = self._held[0]["step"]
                findings = [record for record in self._held if record["step"] == step]
                run.target.append(step, findings, {}, is_finished=False)
                run.lost -= len(findings)
                self._held = [record for record in self._held if record["step"] != step]

    def expect(self, rounds: int, waiting: tuple[int, int] | None) -> None:
        """Note that this rank has ended `rounds` due steps, and the first and last that are not yet merged.

        It reaches the disk with the next `write`.
        """
        if self._run is not None:
            self._run.target.log.progress.submitted = rounds
            self._run.target.log.progress.waiting = waiting

    def _remove_pending(self, merged: MergedRound) -> None:
        assert self.folder is not None
        files = [file for file in list_pending(self.folder) if file.round <= merged.number]
        if merged.silent:
            self._silent[merged.number] = RangeSet(merged.silent)
        remove_pending(file for file in files if file.rank not in self._silent.get(file.round, ()))

    def close(self, never_fired: Sequence[int] = ()) -> None:
        """`never_fired` has the entries that worked on no operator, so that no all-clear speaks for them."""
        if os.getpid() != self._process:
            return  # a sink would flush its parent's data a second time
        if self._run is not None and never_fired:
            self._run.attempt("to note its unused entries", self._run.target.note_never_fired, never_fired)
        if self._run is not None and self._held:
            self._write_held(self._run)
        destinations = [*self._sinks, *([self._run] if self._run else [])]
        self._sinks, self._run = [], None
        for destination in destinations:
            destination.close()
