"""Read a file of JSON lines: parse all of it, or find where each step's lines are."""

import codecs
import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from optap import OptapError
from optap.provisional import from_json, warn

_CHUNK = 1 << 16
_USUAL_LINE = re.compile(rb'\{"step": ?(\d{1,18}),')


def _parse(text: str) -> list[dict[str, Any]] | None:
    try:
        records: list[Any] = from_json(f"[{text}]")
    except (ValueError, RecursionError):
        return None
    return records if set(map(type, records)) <= {dict} else None


def parse_lines(data: bytes) -> list[dict[str, Any]]:
    """The records among some lines."""
    lines = data.decode("utf-8-sig", errors="replace").split("\n")
    return [record for line in lines for record in _parse(line) or ()]


def read_lines(path: Path, noun: str = "record", *, ends_lines: bool = True) -> Iterator[dict[str, Any]]:
    """The mappings in a file, lazily. Other lines are skipped, with one warning.

    With `ends_lines`, a last line without a newline is no damage: its writer is at work, or was killed.
    """
    try:
        file = path.open(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise OptapError(f"{path} cannot be read: {error.strerror}.") from None
    damaged, first_damaged, number = 0, 0, 0
    with file:
        while lines := file.readlines(_CHUNK):
            # One call of the parser for many lines is about twice as fast as one for each.
            records = _parse(",".join(lines))
            if records is not None and len(records) == len(lines):
                yield from records
            else:
                for at, line in enumerate(lines, number + 1):
                    if (records := _parse(line)) is not None:
                        yield from records
                    elif line.endswith("\n") or not ends_lines:
                        damaged, first_damaged = damaged + 1, first_damaged or at
            number += len(lines)
            if not lines[-1].endswith("\n"):
                break
    if damaged:
        warn(f"{path}:{first_damaged}: this line is no {noun}. Skipped {damaged} such in all.")


class Block(NamedTuple):
    """Consecutive lines of one step in a file of records, as `find_blocks` gives them."""

    step: int | None
    """None for lines that are no records."""
    start: int
    stop: int
    crc32: int
    """Of the lines as optap writes them, whatever line ends an editor or a copy has given them since."""


def _step_of(line: bytes) -> int | None:
    # Most lines need no parser. A cut takes the brace at the end, and a hole in the file leaves zeros.
    if (usual := _USUAL_LINE.match(line)) and line.endswith(b"}\n") and b"\0" not in line:
        return int(usual[1])
    try:
        step = json.loads(line)["step"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return step if type(step) is int else None


def find_blocks(path: Path, start: int = 0) -> Iterator[Block]:
    """The blocks of `path`, from the offset `start` on."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        stop = file.seek(start)
        step, crc = None, 0
        for raw in file:
            if line := raw.removeprefix(codecs.BOM_UTF8).strip():
                line += b"\n"
                if (found := _step_of(line) if raw.endswith(b"\n") or _is_json(line) else None) != step:
                    if crc or step is not None:
                        yield Block(step, start, stop, crc)
                    step, start, crc = found, stop, 0
                crc = zlib.crc32(line, crc)
            stop += len(raw)
        if crc or step is not None:
            yield Block(step, start, stop, crc)


def _is_json(line: bytes) -> bool:
    return bool(parse_lines(line))


class RecordsByStep(Mapping[int, Sequence[dict[str, Any]]]):
    """What `RunFolder.by_step` returns. It reads a step's records when they are asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._blocks: dict[int, list[Block]] = {}
        for block in find_blocks(path):
            if block.step is not None:  # taken out first, so that it moves to the end
                self._blocks[block.step] = [*self._blocks.pop(block.step, ()), block]

    def __getitem__(self, step: int) -> list[dict[str, Any]]:
        records = []
        with self._path.open("rb") as file:
            for block in self._blocks[step]:
                file.seek(block.start)
                records += parse_lines(file.read(block.stop - block.start))
        return records

    def __contains__(self, step: object) -> bool:
        return step in self._blocks

    def __iter__(self) -> Iterator[int]:
        return iter(self._blocks)

    def __len__(self) -> int:
        return len(self._blocks)
