"""Write a file so that neither a reader nor a kill ever meets half of it, and make temporary folders."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from optap._signals import removed_at_end


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path` if the block succeeds, and is removed if not."""
    # The name is short whatever the target's length, and differs for writers that run at the same time.
    draft = path.with_name(f".{path.name[:40]}.{os.getpid()}-{threading.get_ident()}.part")
    with removed_at_end(draft):
        yield draft
        draft.replace(path)


@contextlib.contextmanager
def temporary_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """A new folder in `parent`, or in TMPDIR, that goes when the block ends or the process is terminated."""
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    with removed_at_end(folder):
        yield folder
