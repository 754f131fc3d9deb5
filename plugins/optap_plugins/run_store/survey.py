"""Check the files of a run folder against each other, to find what it holds. Nothing here writes."""

import collections
import contextlib
import functools
import io
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from optap import OptapError
from optap.features import Coverage
from optap.provisional import Cause, Gap, RangeSet
from optap_plugins.run_store.index import (
    IndexLine,
    Progress,
    count_lines,
    read_index,
    read_progress,
)
from optap_plugins.run_store.lines import Block, find_blocks
from optap_plugins.run_store.manifest import RECORDS, ranks_of
from optap_plugins.run_store.pending import PendingFile, list_pending

_CHUNK = 1 << 22
_ABSENCES: tuple[Cause, ...] = ("silent_ranks", "stopped_ranks", "detached_ranks")


class KeptRound(NamedTuple):
    """One rank's records of a round that was never merged with them, as a `Survey` finds them."""

    line: IndexLine
    """What the index is to say of them."""
    records: bytes


class Survey:
    """One pass over a run folder. `RunFolder` makes it to tell the coverage, and `RecordLog` to resume.

    It replays the index, and compares each step's checksum with the bytes in records.jsonl. What only
    progress.json or the records themselves can tell becomes further lines, the `notes`.
    """

    def __init__(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        self.steps = 0
        """The number of the next step."""
        self.lines = 0
        """The number of the index's next line."""
        self.notes: list[IndexLine] = []
        """What a resumed run must add to the index, since it overwrites the evidence."""
        self.kept: list[KeptRound] = []
        self.records_end: int | None = None
        self.index_end: int | None = None
        """Where a resumed run cuts these two files, to remove what a killed step left half written."""
        self._folder, self._ranks = folder, ranks_of(manifest)
        self._ran: list[range] = []
        self._first = 0  # of the steps that have run in a row up to `steps`
        self._last_step = -1  # of the latest line
        self._indexed_end = 0
        self._gaps: dict[Cause, list[range]] = collections.defaultdict(list)
        self._unchecked: list[range] = []
        self._absent: dict[tuple[Cause, int], RangeSet] = {}  # ranks, by cause and step
        self._alone: dict[int, list[int]] = collections.defaultdict(list)  # ranks with records of their own
        self._folded: set[tuple[int, int, int]] = set()
        self._merged = 0
        self._has_moved = False
        self._open_steps: set[int] = set()  # those whose latest try did not finish
        self._retried: set[int] = set()  # such steps at or before which the run has gone on since
        # The files are read in the opposite order to that of writing, so a live run never seems to lack any.
        progress = read_progress(folder)
        try:
            with (folder / RECORDS).open("rb") if (folder / RECORDS).exists() else io.BytesIO() as records:
                self._replay_index(records, progress)
            self._read_tail(progress)
            self._read_pending(progress or Progress())
        except OSError as error:
            raise OptapError(f"{error.filename or folder} cannot be read: {error.strerror}.") from None
        if progress is None:
            self._note({"step": self.steps, "gap": "unknown_end"})

    # The index

    def _replay_index(self, records: BinaryIO, progress: Progress | None) -> None:
        confirmed = None if progress is None else progress.lines
        is_applied = False
        unconfirmed: tuple[int, IndexLine] | None = None
        for offset, line in read_index(self._folder):
            if line["n"] < self.lines:
                continue
            if unconfirmed is not None:  # a later line shows that its write had ended
                self._take(unconfirmed[1], self._fault(records, unconfirmed[1]))
                unconfirmed = None
            if line["n"] > self.lines:
                self._lines_missing(line["step"])
            fault = self._fault(records, line) if "bytes" in line else None
            if progress is not None and confirmed is not None and line["n"] >= confirmed:
                if not is_applied:
                    self._apply(progress)
                    is_applied = True
                if fault is not None:
                    unconfirmed, self.lines = (offset, line), line["n"] + 1
                    continue
                self._merged = max(self._merged, line.get("round", -1) + 1)
            self._take(line, fault)
        if unconfirmed is not None:
            self.index_end, line = unconfirmed
            self.lines, self.records_end = line["n"], line["offset"]
            if records.seek(0, io.SEEK_END) > line["offset"]:
                self._gaps["torn"].append(range(line["step"], line["step"] + 1))
        if progress is not None and confirmed is not None and not is_applied:
            if self.lines < confirmed:
                self._lines_missing(progress.steps)
                self.lines = confirmed
            self._apply(progress)

    def _apply(self, progress: Progress) -> None:
        """Take what progress.json knows beyond the lines that it counts."""
        if progress.unlisted:
            self._note({"first": progress.unlisted[0], "step": progress.unlisted[1], "gap": "unwritten"})
        self._count(progress.steps)

    def _lines_missing(self, next_step: int) -> None:
        first, stop = self._last_step + 1, next_step
        steps = range(first, stop) if first < stop else range(max(min(first, stop) - 1, 0), max(first, 1))
        self._gaps["unverified"].append(steps)
        self._indexed_end = -1  # unknown

    def _fault(self, records: BinaryIO, line: IndexLine) -> Cause | None:
        """What is wrong with the records that `line` stands for."""
        records.seek(line["offset"])
        crc, left = 0, line["bytes"]
        while left and (data := records.read(min(left, _CHUNK))):
            crc, left = zlib.crc32(data, crc), left - len(data)
        if not left and crc == line["crc32"]:
            return None
        # An edit or other line ends move the lines that follow, and those may be intact.
        if line["crc32"] in self._checksums.get(line["step"], ()):
            self._has_moved = True
            return None
        return "damaged" if any(step in self._checksums for step in _span(line)) else "missing"

    @functools.cached_property
    def _blocks(self) -> list[Block]:
        return list(find_blocks(self._folder / RECORDS))

    @functools.cached_property
    def _checksums(self) -> dict[int | None, set[int]]:
        found: dict[int | None, set[int]] = {}
        for block in self._blocks:
            found.setdefault(block.step, set()).add(block.crc32)
        return found

    def _take(self, line: IndexLine, fault: Cause | None = None) -> None:
        """Replay one line."""
        step = self._last_step = line["step"]
        self.lines = line.get("n", self.lines - 1) + 1
        if "offset" in line:
            self._indexed_end = -1 if fault or self._has_moved else line["offset"] + line.get("bytes", 0)
        if cause := fault or line.get("gap"):
            self._gaps[cause].append(_span(line))
        if "jump_from" in line or "resumed" in line:
            self._retried |= {one for one in self._open_steps if one >= step}
            self._open_steps -= self._retried
        if "jump_from" in line:
            self._ran.append(range(self._first, line["jump_from"]))
            self._first = self.steps = step
        elif "unchecked" in line:
            self._unchecked.append(_span(line))
        elif "rank" in line:
            self._take_rank(line, is_intact=cause is None)
        elif line.get("unfinished"):
            self._gaps["unfinished"].append(range(step, step + 1))
            self._leave_open(step)
        for cause in _ABSENCES:
            if cause in line:
                self._forget_earlier_try(step)
                self._absent[cause, step] = RangeSet.from_pairs(line[cause])
        if "steps" in line:
            self._count(line["steps"])

    def _take_rank(self, line: IndexLine, *, is_intact: bool) -> None:
        """Replay the line of one rank's unmerged records."""
        step, rank = line["step"], line["rank"]
        self._forget_earlier_try(step)
        self._absent.setdefault(("silent_ranks", step), RangeSet.from_pairs(line["of_ranks"]))
        if is_intact:
            self._alone[step].append(rank)
        if line.get("unfinished"):
            stopped = self._absent.get(("stopped_ranks", step), ())
            self._absent["stopped_ranks", step] = RangeSet([rank, *stopped])
            self._leave_open(step)
        self._folded.add((step, rank, line.get("crc32", 0)))

    def _leave_open(self, step: int) -> None:
        self._forget_earlier_try(step)
        self._open_steps.add(step)

    def _forget_earlier_try(self, step: int) -> None:
        if step in self._retried:
            self._retried.remove(step)
            self._alone.pop(step, None)
            for cause in _ABSENCES:
                self._absent.pop((cause, step), None)

    def _count(self, steps: int) -> None:
        if steps < self._first:  # the line of a jump back is missing
            self._ran.append(range(self._first, self.steps))
            self._first = steps
        self.steps = steps

    def _note(self, line: IndexLine) -> None:
        self.notes.append(line)
        self._take(line)

    # What the index does not list

    def _read_tail(self, progress: Progress | None) -> None:
        """Look at the records after the last indexed one: those of an earlier release or a killed step."""
        if self.records_end is not None:
            return
        is_indexed = progress is None or progress.lines is not None
        if self._indexed_end < 0:
            blocks = self._blocks[-1:] if is_indexed else list(self._blocks)
        else:
            blocks = list(find_blocks(self._folder / RECORDS, self._indexed_end))
        is_torn = bool(blocks) and blocks[-1].step is None and self._is_mid_line(blocks[-1])
        if is_torn:
            self.records_end = blocks.pop().start
        first, last = self.steps, blocks[-1].step if blocks else None
        if progress is None:
            self._count(max([first, *(block.step + 1 for block in blocks if block.step is not None)]))
            if self.steps > first:
                self._note({"first": first, "step": self.steps - 1, "gap": "unverified"})
        elif is_indexed:
            # A line in the index precedes all records. So the run has gone on since the index was read, or
            # this is a copy of a live run, whose index was copied first.
            if self._indexed_end < 0 or count_lines(self._folder) > self.lines:
                return
            if is_torn and last == first:  # not even that step was copied whole, so it is taken again
                self.records_end = blocks.pop().start
                self._gaps["torn"].append(range(first, first + 1))
            if steps := [block.step for block in blocks if block.step is not None and block.step >= first]:
                self._note({"first": min(steps), "step": max(steps), "gap": "unverified"})
                self._count(max(steps) + 1)
        else:
            if is_torn and last == progress.steps:  # written by the step that a kill cut short
                self.records_end, is_torn = blocks.pop().start, False
                self._gaps["torn"].append(range(progress.steps, progress.steps + 1))
            counts = [block.step + 1 for block in blocks if block.step is not None]
            self._count(max([progress.steps, *counts[-1:]]))  # the count is written after the records
            if self.steps > first:
                self._note_unindexed(blocks, range(first, self.steps), is_torn=is_torn)

    def _is_mid_line(self, block: Block) -> bool:
        with (self._folder / RECORDS).open("rb") as file:
            file.seek(block.stop - 1)
            return file.read(1) != b"\n"

    def _note_unindexed(self, blocks: list[Block], steps: range, *, is_torn: bool) -> None:
        """Without an index, only a damaged line or a cut in the middle of one shows a loss."""
        self._note({"first": steps.start, "step": steps[-1], "unchecked": True, "steps": steps.stop})
        before = steps.start
        for place, block in enumerate(blocks):
            if block.step is not None:
                before = block.step
            else:
                after = blocks[place + 1].step if place + 1 < len(blocks) else None
                first, last = sorted((before, steps[-1] if after is None else after))
                self._note({"first": first, "step": last, "gap": "damaged"})
        if is_torn and self._torn_step() != steps.stop:
            self._note({"first": min(before, steps[-1]), "step": steps[-1], "gap": "damaged"})

    def _torn_step(self) -> int | None:
        """The step of the last line, which was cut, if enough of it is left to tell."""
        with (self._folder / RECORDS).open("rb") as file:
            file.seek(self.records_end or 0)
            number, comma, _ = file.read(40).removeprefix(b'{"step":').partition(b",")
        return int(number) if comma and number.strip().isdigit() else None

    # Rounds that were never merged

    def _read_pending(self, progress: Progress) -> None:
        merged = max(self._merged, progress.merged)
        own = set(range(merged, progress.submitted))
        for file in list_pending(self._folder):
            with contextlib.suppress(FileNotFoundError):  # the live run has just merged it
                if self._read_pending_file(file, merged) and file.rank == next(iter(self._ranks), None):
                    own.discard(file.round)
        if own and progress.waiting and self._is_stuck_at(progress):
            self._note({"first": progress.waiting[0], "step": progress.waiting[1], "gap": "unverified"})

    def _is_stuck_at(self, progress: Progress) -> bool:
        """False if the run is live, and has merged further rounds since the survey began."""
        now = read_progress(self._folder)
        return now is None or now.merged == progress.merged

    def _read_pending_file(self, file: PendingFile, merged: int) -> bool:
        """Take its records unless the folder has them otherwise. Returns whether it could be read."""
        first, records = file.read()
        if first is None:
            if file.round >= merged:
                self._note({"step": self.steps, "gap": "unknown_end"})
            return False
        step = first["step"]
        is_needed = file.round >= merged or file.rank in self._absent.get(("silent_ranks", step), ())
        if not is_needed or (step, file.rank, first["crc32"]) in self._folded:
            return True
        line = {"step": step, "rank": file.rank, "of_ranks": self._ranks.to_pairs()}
        if not self._ranks:  # the manifest is damaged, so nothing tells which other ranks there were
            line["gap"] = "unverified"
        if zlib.crc32(records) != first["crc32"]:
            line["gap"] = "damaged"
            records = records[: records.rfind(b"\n") + 1]
        if first.get("unfinished"):
            line["unfinished"] = True
        elif file.round >= merged and step >= self.steps:
            line["steps"] = step + 1
        self._take(line)
        self.kept.append(KeptRound(line, records))
        return True

    # The result

    def coverage(self) -> Coverage:
        ran = RangeSet([*self._ran, range(self._first, self.steps)])
        found = {cause: RangeSet(parts) for cause, parts in self._gaps.items()}
        retaken = RangeSet(self._retried) & ran
        if "unfinished" in found:
            found["unfinished"] &= RangeSet([*self._open_steps, *self._retried]) - retaken
        gaps = [Gap(cause, steps) for cause, steps in found.items() if steps]
        by_ranks: dict[tuple[Cause, RangeSet], list[int]] = collections.defaultdict(list)
        for (cause, step), ranks in self._absent.items():
            left = ranks - RangeSet(self._alone.get(step, ()) if cause == "silent_ranks" else ())
            if left and step not in retaken:
                by_ranks[cause, left].append(step)
        gaps += [Gap(cause, RangeSet(steps), ranks) for (cause, ranks), steps in by_ranks.items()]
        gaps.sort(key=lambda gap: (not gap.is_loss, gap.steps.ranges[0].start))
        affected = RangeSet(part for gap in gaps if gap.cause != "unknown_end" for part in gap.steps.ranges)
        lost = RangeSet([*self._gaps.get("unwritten", ()), *self._gaps.get("missing", ())])
        if lost:  # a finding may have been written later, or the step taken twice
            lost -= RangeSet(step for step in self._checksums if step is not None)
        return Coverage(
            complete=ran - affected,
            partial=affected - lost,
            lost=lost,
            unchecked=RangeSet(self._unchecked) & (ran - affected),
            ranks=self._ranks,
            gaps=tuple(gaps),
        )


def count_steps(folder: Path, manifest: Mapping[str, Any]) -> int:
    """The number of the next step. Unless a write was cut short, this reads next to nothing."""
    progress = read_progress(folder)
    if progress and progress.lines == count_lines(folder) and not list_pending(folder):
        return progress.steps
    return Survey(folder, manifest).steps


def _span(line: IndexLine) -> range:
    return range(line["first" if "first" in line else "step"], line["step"] + 1)
