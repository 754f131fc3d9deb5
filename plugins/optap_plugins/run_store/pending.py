"""A rank's own records of a step, kept in the run folder while the merge waits for another rank.

Each file has one rank's records of one round, after a first line that describes them. The n-th due step of
every rank makes the n-th round. The writing rank removes a file once it has written the round.
"""

import contextlib
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from optap.features import to_json
from optap_plugins.files import atomic_write
from optap_plugins.run_store.index import IndexLine, seal, unseal

PENDING = "records.pending"
_NAME = re.compile(r"round(\d+)-rank(\d+)\.jsonl")


class PendingFile(NamedTuple):
    """A file that `write_pending` has written, as `list_pending` finds it."""

    round: int
    rank: int
    path: Path

    def read(self) -> tuple[IndexLine | None, bytes]:
        """The first line, or None if that is damaged, and the records' lines."""
        first, _, rest = self.path.read_bytes().replace(b"\r\n", b"\n").partition(b"\n")
        return unseal(first), rest


def encode_records(step: int, records: Iterable[Mapping[str, Any]]) -> bytes:
    """Records as lines. One without a step gets `step`."""
    return "".join(to_json(r if "step" in r else {"step": step, **r}) + "\n" for r in records).encode("ascii")


def write_pending(
    folder: Path, round: int, rank: int, step: int, records: Iterable[Mapping[str, Any]], *, is_finished: bool
) -> None:
    """Keep one rank's records of a round in the run folder `folder`. It may raise `OSError`."""
    lines = encode_records(step, records)
    first = {"step": step, "crc32": zlib.crc32(lines), **({} if is_finished else {"unfinished": True})}
    (folder / PENDING).mkdir(exist_ok=True)
    with atomic_write(folder / PENDING / f"round{round}-rank{rank}.jsonl") as draft:
        draft.write_bytes(seal(first) + lines)


def list_pending(folder: Path) -> list[PendingFile]:
    """In the order of rounds, and then of ranks."""
    try:
        names = [(_NAME.fullmatch(path.name), path) for path in (folder / PENDING).iterdir()]
    except OSError:
        return []
    return sorted(PendingFile(int(match[1]), int(match[2]), path) for match, path in names if match)


def remove_pending(files: Iterable[PendingFile]) -> None:
    for file in files:
        with contextlib.suppress(OSError):  # one that stays does no harm, since readers know it to be merged
            file.path.unlink()
