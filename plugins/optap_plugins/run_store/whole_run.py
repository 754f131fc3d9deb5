"""Write a run folder whole or not at all, so that a save that failed can be tried again."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from optap import OptapError
from optap.features import RunFolder
from optap.provisional import ConfigSource
from optap_plugins.files import temporary_folder
from optap_plugins.run_store.index import PROGRESS
from optap_plugins.run_store.lock import FolderLock
from optap_plugins.run_store.manifest import MANIFEST, RECORDS

_DRAFT = ".optap-draft-"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


@contextlib.contextmanager
def whole_run(
    path: str | os.PathLike[str], *, config: ConfigSource = None, details: Mapping[str, Any] | None = None
) -> Iterator[RunFolder]:
    """A new run for the result of an analysis. Its files move to `path` when the block has succeeded.

    Until then the run's own ``path`` is a hidden folder in `path`. A failed write raises an `OptapError`.
    """
    folder = Path(path).expanduser().absolute()
    RunFolder.check_free(folder)
    made = [place for place in (folder, *folder.parents) if not os.path.lexists(place)]
    is_in_block = False
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder)
        with temporary_folder(_DRAFT, folder) as draft:
            with RunFolder.create(draft, config=config, details=details) as run:
                is_in_block = True
                yield run
                is_in_block = False
            RunFolder.check_free(folder)
            _move(draft, folder)
    except BaseException as error:
        for place in made:
            with contextlib.suppress(OSError):  # something else has come into it
                place.rmdir()
        cause = error.__cause__ if isinstance(error, OptapError) else error
        # The block may run the user's model, which can have an OSError of its own.
        if not isinstance(cause, OSError) or (is_in_block and cause is error and cause.errno not in _NO_ROOM):
            raise
        raise OptapError(
            f"The run folder {folder} cannot be written: {cause.strerror or cause}. Nothing was left in it: "
            "make room, or choose another folder."
        ) from cause


def _remove_abandoned(folder: Path) -> None:
    """Remove the drafts of saves that were killed. One that is still being written is locked."""
    for progress in folder.glob(f"{_DRAFT}*/{PROGRESS}"):
        with contextlib.suppress(OptapError):
            FolderLock(progress).release()
            shutil.rmtree(progress.parent, ignore_errors=True)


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
