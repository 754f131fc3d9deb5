"""The protocol of sinks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from optap.features.run_folder._run_folder import RunFolder


class Sink(Protocol):
    """A destination of records. Only `write` is required. Among many ranks, only rank 0 has sinks."""

    def open(self, *, folder: Path | None, resume: bool) -> None:
        """Check the options before the run starts. An `OptapError` refuses to start it.

        `folder` is the run folder, which may not exist before the first `write`. With `resume`, the
        run continues an earlier one: add to what that wrote.
        """

    def reconcile(self, run: RunFolder) -> None:
        """After `open`, in a run that is resumed: add the records that `run` has and the sink lacks.

        The earlier run may have been killed between its write to the folder and that to the sink.
        """

    def write(self, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        """Write and flush the records of a step that has some. Other sinks share them: change nothing."""

    def close(self) -> None:
        """Release what the sink holds."""
