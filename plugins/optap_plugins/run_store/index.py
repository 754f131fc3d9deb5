"""The two files that say what records.jsonl should hold: its index, and progress.json.

A step is written in three moves: its line in the index, its records, and then progress.json. That file has a
fixed size and is overwritten in place, so it still works on a full disk. It also counts the index's lines,
which shows an index that was cut short.
"""

import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import attrs

INDEX = "records.index.jsonl"
PROGRESS = "progress.json"

IndexLine: TypeAlias = dict[str, Any]
"""One line of the index. docs/reference/stored-formats.md lists the keys."""

_PROGRESS_BYTES = 256
_SEALED = re.compile(rb'(\{.*),"check":(\d+)\}')


@attrs.define
class Progress:
    """The content of progress.json. A `RecordLog` keeps it up to date."""

    steps: int = 0
    """The number of the next step."""
    lines: int | None = 0
    """How many lines the index has been given. None if a release without an index wrote last."""
    unlisted: tuple[int, int] | None = None
    """The first and the last step whose lines did not fit into the index, and wait for room."""
    submitted: int = 0
    """Among many ranks: how many due steps the writing rank has ended since the run started or resumed."""
    merged: int = 0
    """How many of those are merged and written. The others wait for some rank."""
    waiting: tuple[int, int] | None = None
    """The first and the last step of those that wait."""
    last_gap: int = -1
    """The last round that was written without some silent rank. That rank keeps its own part."""

    def encode(self) -> bytes:
        text = f'{{"steps": {self.steps}, "lines": {self.lines}'
        if self.unlisted:
            text += f', "unlisted": {list(self.unlisted)}'
        if self.submitted or self.merged:
            text += f', "submitted": {self.submitted}, "merged": {self.merged}'
        if self.last_gap >= 0:
            text += f', "last_gap": {self.last_gap}'
        if self.waiting:
            text += f', "waiting": {list(self.waiting)}'
        return f"{text}}}".ljust(_PROGRESS_BYTES - 1).encode() + b"\n"


def read_progress(folder: Path) -> Progress | None:
    """None if the file is missing or damaged."""
    try:
        data, again = None, (folder / PROGRESS).read_bytes()
        for _ in range(3):  # a read that overlaps a write may mix the old text with the new
            if data != again:
                data, again = again, (folder / PROGRESS).read_bytes()
        found = json.loads(again)
        spans = {
            key: (int(found[key][0]), int(found[key][1])) for key in ("unlisted", "waiting") if key in found
        }
        return Progress(
            int(found["steps"]),
            int(found["lines"]) if "lines" in found else None,
            spans.get("unlisted"),
            int(found.get("submitted", 0)),
            int(found.get("merged", 0)),
            spans.get("waiting"),
            int(found.get("last_gap", -1)),
        )
    except (OSError, ValueError, TypeError, LookupError, OverflowError, RecursionError):
        return None


def seal(line: IndexLine) -> bytes:
    """A line as JSON that ends in its own checksum, so that a reader can trust what passes."""
    body = json.dumps(line, separators=(",", ":")).encode()[:-1]
    return b'%s,"check":%d}\n' % (body, zlib.crc32(body))


def unseal(text: bytes) -> IndexLine | None:
    """Undo `seal`. None for a damaged line."""
    match = _SEALED.search(text)
    if match is None or b"%d" % zlib.crc32(match[1]) != match[2]:
        return None
    line: IndexLine = json.loads(match[0].decode())
    return line


def read_index(folder: Path) -> Iterator[tuple[int, IndexLine]]:
    """The intact lines, each with its offset in the file. A gap in their numbers shows the others."""
    try:
        with (folder / INDEX).open("rb") as file:
            offset = 0
            for text in file:
                if (line := unseal(text)) is not None:
                    yield offset, line
                offset += len(text)
    except OSError:
        return  # progress.json shows that lines are missing


def count_lines(folder: Path) -> int:
    """How many lines the index has been given, by the number of its last one; -1 if that is damaged."""
    try:
        with (folder / INDEX).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
            lines = file.read().splitlines()
    except OSError:
        return -1
    last = unseal(lines[-1]) if lines else {"n": -1}
    return -1 if last is None else int(last["n"]) + 1
