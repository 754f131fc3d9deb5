"""Write a run folder whole or not at all, so that a save that failed can be tried again."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from optap._errors import OptapError
from optap._files import temporary_folder
from optap.features.config._reader import ConfigSource
from optap.features.run_folder._manifest import MANIFEST, RECORDS
from optap.features.run_folder._run_folder import RunFolder


@contextlib.contextmanager
def whole_run(
    path: str | os.PathLike[str], *, config: ConfigSource = None, details: Mapping[str, Any] | None = None
) -> Iterator[RunFolder]:
    """A new run for the result of an analysis. Its files move to `path` when the block has succeeded.

    Until then the run's own ``path`` is a hidden folder in `path`. An `OSError` in the block is taken for
    a failed write, and becomes an `OptapError`.
    """
    folder = Path(path).expanduser().absolute()
    RunFolder.check_free(folder)
    made = [place for place in (folder, *folder.parents) if not os.path.lexists(place)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with temporary_folder(".draft-", folder) as draft:
            with RunFolder.create(draft, config=config, details=details) as run:
                yield run
            RunFolder.check_free(folder)
            _move(draft, folder)
    except BaseException as error:
        for place in made:
            with contextlib.suppress(OSError):  # something else has come into it
                place.rmdir()
        cause = error.__cause__ if isinstance(error, OptapError) else error
        if not isinstance(cause, OSError):
            raise
        raise OptapError(
            f"The run folder {folder} cannot be written: {cause.strerror or cause}. Nothing was left in it: "
            "make room, or choose another folder."
        ) from cause


def _move(draft: Path, folder: Path) -> None:
    # These two make a folder a run, so they come last.
    files = sorted(
        (file for file in draft.rglob("*") if file.is_file()),
        key=lambda f: (f.name == MANIFEST, f.name == RECORDS),
    )
    moved = []
    try:
        for file in files:
            target = folder / file.relative_to(draft)
            if target.parent != folder and os.path.lexists(target):
                raise OptapError(f"{folder} holds {file.relative_to(draft)} already. Choose another folder.")
            target.parent.mkdir(parents=True, exist_ok=True)
            moved.append(file.replace(target))
    except BaseException:
        for target in moved:
            target.unlink(missing_ok=True)
        raise
