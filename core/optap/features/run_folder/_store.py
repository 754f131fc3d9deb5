"""What the core needs of the plugin that reads and writes run folders, and how it finds that."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from optap import plugins
from optap._errors import PluginError
from optap.features.config._config import Config
from optap.features.run_folder._coverage import Coverage

Record: TypeAlias = dict[str, Any]


class RunFiles(Protocol):
    """The files of one run. A `RunFolder` passes its calls on to this, and documents them."""

    @property
    def steps(self) -> int: ...
    def coverage(self) -> Coverage: ...
    def records(self) -> Iterator[Record]: ...
    def unmerged(self) -> Iterator[Record]: ...
    def by_step(self) -> Mapping[int, Sequence[Record]]: ...
    def operators(self) -> list[Record]: ...
    def write(self, step: int, records: Iterable[Mapping[str, Any]]) -> None: ...
    def add_operators(self, operators: Iterable[Mapping[str, Any]]) -> None: ...
    def close(self) -> None: ...


class RecordWriter(Protocol):
    """Writes a tap's records to its run folder and its sinks. A failure to write never stops the run."""

    folder: Path | None
    first_step: int

    def describe(self, operators: list[Record]) -> None:
        """Add to the run folder's list of operators and their source lines."""

    def write(
        self, step: int, records: list[Record], *, is_finished: bool, is_late: bool, has_lost_some: bool
    ) -> None:
        """End `step`. One that is not finished does not count, and one that is late was counted before."""

    def close(self, never_fired: Sequence[int]) -> None:
        """`never_fired` has the positions of the config's entries that worked on no operator."""


class RunStore(Protocol):
    """What a ``run_store`` plugin implements: the work of `RunFolder`, `read_records` and a tap's output."""

    def read_manifest(self, folder: Path, *, may_be_damaged: bool) -> Mapping[str, Any]: ...
    def check_free(self, folder: Path) -> None: ...
    def create(self, folder: Path, config: Config, details: Mapping[str, Any], resume: bool) -> RunFiles: ...
    def open(self, path: Path, manifest: Mapping[str, Any]) -> RunFiles: ...
    def recorder(self, config: Config, out: Any, resume: bool, ranks: Iterable[int]) -> RecordWriter: ...
    def read_records(self, path: Path, select: Any, feature: Any, step: Any) -> Iterator[Record]: ...


def find_store() -> RunStore:
    """The first store that is not blocked. optap's own comes first, so installing one changes nothing."""
    for name in plugins.names("run_store"):
        store: RunStore = plugins.create("run_store", name)
        return store
    raise PluginError("Run folders and sinks need a run_store plugin. `optap plugins` shows what is blocked.")
