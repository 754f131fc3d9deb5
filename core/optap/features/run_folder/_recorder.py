"""Hand each step's records to the run folder and the sinks, and let none of them stop the run."""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs

from optap._errors import OptapError, OptapWarning, PluginError
from optap._log import get_logger, warn
from optap.features.config._config import Config, PluginSpec
from optap.features.config._source_map import located
from optap.features.run_folder._run_folder import RunFolder, continues_run

RECENT = 10_000


class Sink(Protocol):
    """A destination of records. Only `write` is required. Among many ranks, only rank 0 has sinks."""

    def open(self, *, folder: Path | None, resume: bool) -> None:
        """Check the options before the run starts. An `OptapError` refuses to start it.

        `folder` is the run folder, which may not exist before the first `write`. With `resume`, the
        run continues an earlier one: add to what that wrote.
        """

    def write(self, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        """Write and flush the records of a step that has some. Other sinks share them: change nothing."""

    def close(self) -> None:
        """Release what the sink holds."""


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

    def write(self, step: int, records: list[dict[str, Any]]) -> None:
        try:
            self.target.write(step, records)
        except Exception as error:
            self.lost += len(records)
            self.fail(f"at step {step}", error)

    def fail(self, when: str, error: Exception) -> None:
        if not self.failed:
            self.failed = True
            _report(f"{self.label} failed {when}: {type(error).__name__}: {error}. The run goes on.")

    def close(self) -> None:
        try:
            if hasattr(self.target, "close"):
                self.target.close()
        except Exception as error:
            self.fail("to close", error)
        if self.lost:
            _report(f"{self.label} lacks {self.lost:,} of this run's records.")


class Recorder:
    """Writes a tap's records to the run folder and the sinks. The reducer of the writing rank owns it.

    Create it last, so that a refused config leaves no run folder behind.
    """

    def __init__(self, config: Config, out: str | os.PathLike[str] | None, resume: bool) -> None:
        if resume and out is None:
            raise OptapError("There is no run to resume without a run folder: give out= (-o).")
        # Absolute, since a script may change its directory.
        self.folder = None if out is None else Path(out).expanduser().absolute()
        self.first_step = 0
        self.recent: deque[dict[str, Any]] = deque(maxlen=RECENT)
        self._run: _Destination | None = None
        self._sinks: list[_Destination] = []
        try:
            self._start(config, resume)
        except BaseException:
            self.close()
            raise

    def _start(self, config: Config, resume: bool) -> None:
        resume = self.folder is not None and continues_run(self.folder, resume=resume)
        with config.plugin_scope():
            for use in config.sinks:
                self._open(use, resume)
        if self.folder is not None:
            run = RunFolder.create(self.folder, config=config, resume=resume)
            self._run = _Destination(f"The run folder {self.folder}", run)
            self.first_step = run.steps

    def _open(self, use: PluginSpec, resume: bool) -> None:
        sink = use.create()
        if not callable(getattr(sink, "write", None)):
            raise PluginError(f"{use.where()}: the sink {use.use!r} has no method write(step, records).")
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

    def describe(self, operators: list[dict[str, Any]]) -> None:
        """Add to the run folder's list of operators and their source lines."""
        if self._run is not None:
            try:
                self._run.target.add_operators(operators)
            except OSError as error:
                self._run.fail("to list its operators", error)

    def write(self, step: int, records: list[dict[str, Any]]) -> None:
        """End `step`. It is on disk when this returns."""
        if self._run is not None:
            self._run.write(step, records)
        if records:
            self.recent.extend(records)
            for sink in self._sinks:
                sink.write(step, records)

    def close(self) -> None:
        destinations = [*self._sinks, *([self._run] if self._run else [])]
        self._sinks, self._run = [], None
        for destination in destinations:
            destination.close()
