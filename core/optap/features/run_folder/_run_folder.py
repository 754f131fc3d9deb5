"""A run folder, to read or to write."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from optap.features.config._reader import ConfigSource, load_config
from optap.features.run_folder._coverage import Coverage
from optap.features.run_folder._store import RunFiles, find_store
from optap.tracing._selectors import Selector


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().absolute()


def read_records(
    folder: str | os.PathLike[str],
    *,
    select: str | Iterable[str] | Selector | None = None,
    feature: str | Iterable[str] | None = None,
    step: int | Iterable[int] | None = None,
) -> Iterator[dict[str, Any]]:
    """The records of a run folder or of one .jsonl file, lazily, in the order written.

    The run may still be going, or have been killed. If its folder lacks records, a warning names their steps.
    `select` is a selector, `feature` a name or several, `step` a number, several or a `range`.
    For a table: ``pandas.json_normalize(read_records(folder))``.
    """
    return find_store().read_records(_absolute(folder), select, feature, step)


class RunFolder:
    """An existing run folder. `create` makes one to write to; `optap.read_records` reads the records."""

    path: Path
    manifest: Mapping[str, Any]
    _writing: RunFiles | None = None  # set while this object writes the run

    def __init__(self, path: str | os.PathLike[str], *, needs_manifest: bool = True) -> None:
        """Without `needs_manifest`, a damaged manifest gives a warning, and `manifest` is then empty."""
        self.path = _absolute(path)
        self.manifest = find_store().read_manifest(self.path, may_be_damaged=not needs_manifest)

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        *,
        config: ConfigSource = None,
        details: Mapping[str, Any] | None = None,
        resume: bool = False,
    ) -> Self:
        """Start a run, or with `resume` continue the one that is there. Close it, or use ``with``.

        `details` is the caller's own data, and stands under that key in the manifest.
        """
        files = find_store().create(_absolute(path), load_config(config), details or {}, resume)
        run = cls(_absolute(path))
        run._writing = files
        return run

    @staticmethod
    def check_free(path: str | os.PathLike[str]) -> None:
        """Raise what `create` would if `path` holds a run or cannot be written, and create nothing.

        Call it before long work whose result goes there.
        """
        find_store().check_free(_absolute(path))

    @property
    def _run_files(self) -> RunFiles:
        return self._writing or find_store().open(self.path, self.manifest)

    @property
    def steps(self) -> int:
        """How many steps have finished, which is also the number of the next."""
        return self._run_files.steps

    def coverage(self) -> Coverage:
        """Which steps and ranks the folder holds now, and which it lacks. This reads all of the records."""
        return self._run_files.coverage()

    def records(self) -> Iterator[dict[str, Any]]:
        """All records, lazily. Unlike `optap.read_records`, it leaves it to the caller to speak of losses."""
        return self._run_files.records()

    def unmerged(self) -> Iterator[dict[str, Any]]:
        """The last of `records`: those that single ranks have kept of steps that were never merged."""
        return self._run_files.unmerged()

    def by_step(self) -> Mapping[int, Sequence[dict[str, Any]]]:
        """The records of each step that has some, read on demand. The step written last comes last."""
        return self._run_files.by_step()

    def write(self, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        """Append records, flush them, and count `step` as finished. A record without a step gets this one.

        A full disk raises `OSError`, and leaves none of these records behind. The folder then notes the loss.
        """
        self._run_files.write(step, records)

    def add_operators(self, operators: Iterable[Mapping[str, Any]]) -> None:
        """Append to ``operators.jsonl``: each has an ``address``, a ``source`` and perhaps a ``model``."""
        self._run_files.add_operators(operators)

    def operators(self) -> list[dict[str, Any]]:
        """The operators that features have worked on, in the order of their first calls."""
        return self._run_files.operators()

    def close(self) -> None:
        files, self._writing = self._writing, None
        if files is not None:
            files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"RunFolder({str(self.path)!r})"
