"""What the sinks that write a file share."""

import contextlib
import io
from pathlib import Path

import attrs

import optap


@attrs.define(kw_only=True)
class FileSink:
    """The base of the ``jsonl`` and ``csv`` sinks, which append lines to one file.

    Options:
        path: the file; a relative path starts at the run folder, if there is one.
        overwrite: replace a file that exists, where that would be an error.
    """

    path: Path
    overwrite: bool = False
    _file: io.FileIO | None = attrs.field(init=False, default=None, repr=False)
    _resume: bool = attrs.field(init=False, default=False, repr=False)

    def open(self, *, folder: Path | None, resume: bool) -> None:
        self.path = ((folder or Path.cwd()) / self.path.expanduser()).resolve()
        self._resume = resume
        own = ("manifest.json", "progress.json", "records.jsonl", "operators.jsonl")
        if folder is not None and self.path.parent == folder.resolve() and self.path.name in own:
            raise optap.ConfigError(f"{self.path} is the run folder's own file. Choose another path.")
        if self.path.is_dir():
            raise optap.ConfigError(f"{self.path} is a folder. Give the path of a file.")
        if self.path.is_file() and self.path.stat().st_size and not (resume or self.overwrite):
            raise optap.ConfigError(f"{self.path} exists. Choose another path, or set 'overwrite: true'.")

    def append(self, text: str, *, header: str = "") -> None:
        """Write all of `text` or none. The first call makes the file, so that a refused run leaves none."""
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = io.FileIO(self.path, "a+" if self._resume or not self.overwrite else "w+")
        length = self._file.seek(0, io.SEEK_END)
        self._file.seek(max(length - 1, 0))
        # A killed run may have left half a line.
        start = header if not length else "" if self._file.read(1) == b"\n" else "\n"
        rest = memoryview((start + text).encode(errors="backslashreplace"))
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(length)
            raise

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
