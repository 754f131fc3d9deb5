"""Merge the ranks' results up a tree. The n-th results of all ranks make the n-th round.

A rank sends and goes on. One with ranks below it waits for them, but only for a while: a round that is
not complete stays pending, so that ranks which are out of step with each other lose nothing.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs

from optap import PluginError
from optap.provisional import StepResults, warn
from optap_plugins.distributed.channel import pack, unpack, wait_until
from optap_plugins.distributed.rank_group import named
from optap_plugins.distributed.rendezvous import ADVICE, TIMEOUT, Rendezvous

FAN_IN = 8
MOST_PENDING = 256


def subtrees(index: int, size: int) -> list[range]:
    """The subtrees right below `index`, each a range of ranks whose first is its root."""
    found, span = [], 1
    while span < size and index % (span * FAN_IN) == 0:
        firsts = range(index + span, min(index + span * FAN_IN, size), span)
        found += [range(first, min(first + span, size)) for first in firsts]
        span *= FAN_IN
    return found


@attrs.frozen
class _Done:
    """A rank's last message to its parent. It holds the distinct outcomes of its subtree's unused entries."""

    outcomes: list[Any]
    silent: set[int]
    """The ranks of the subtree that have not said that they are done. Nothing more of theirs can come."""


@attrs.define(eq=False)
class _Child:
    """What a rank knows of one rank right below it, which speaks for the subtree `members`."""

    members: range
    read: int = 0  # messages
    results: StepResults | None = None  # for the oldest round
    has_left: bool = False
    silent: set[int] = attrs.Factory(set)  # what it said as it left
    is_absent: bool = False


class ReductionTree:
    """One rank's node in the tree: it adds its children's results to its own and sends the sum to its parent.

    `StoreReducer` submits one round for each due step.
    """

    def __init__(
        self,
        rendezvous: Rendezvous,
        deliver: Callable[[StepResults], None],
        on_own: Callable[[int, bytes], None],
    ) -> None:
        """On the first rank, `deliver` gets each complete round. On the others, `on_own` gets the number of
        each round and this rank's own part of it, packed.
        """
        self.submitted = 0
        self.finished = 0
        self.outcomes: list[Any] = []
        """What the ranks below have said as they left."""
        self._rendezvous, self._channel, self._group = rendezvous, rendezvous.channel, rendezvous.group
        self._deliver, self._on_own = deliver, on_own
        self._children = [_Child(members) for members in subtrees(self._group.index, len(self._group.ranks))]
        self._pending: deque[StepResults] = deque()
        self._misses = 0
        self._warned: set[str] = set()

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    @property
    def waiting(self) -> tuple[int, int] | None:
        """The lowest and the highest step of the rounds that are not complete."""
        steps = [results.step for results in self._pending]
        return (min(steps), max(steps)) if steps else None

    def submit(self, results: StepResults) -> None:
        """Add this rank's results of the next round, and finish the rounds that are complete."""
        if self._group.index and self._children:
            with contextlib.suppress(Exception):  # `_pass_on` reports it
                self._on_own(self.submitted, pack(results))
        self._pending.append(results)
        self.submitted += 1
        if len(self._pending) > MOST_PENDING:
            self._finish()
        if self.advance():
            self._misses = 0

    @property
    def is_patient(self) -> bool:
        """Whether to wait for a round. A rank that is behind may be waiting for this one, so only once."""
        return bool(self._pending) and not self._misses

    def advance(self) -> bool:
        """Finish the rounds that are complete, and tell whether that was all."""
        while self._pending and not self._awaited():
            self._finish()
        return not self._pending

    def catch_up(self) -> None:
        if not wait_until(self.advance, self._rendezvous.grace if self._misses < 2 else 0):
            self._note_absences()
            self._misses += not self.advance()

    def leave(self, outcome: object, *, failed: bool, before_done: Callable[[], None]) -> None:
        """Pass on all that the ranks below still send, and then say so to the rank above."""
        try:
            if failed:
                self._channel.put("failed", b"")
            self._wait_for_children(failed)
            self.flush()
            before_done()
        finally:
            if self._group.index:
                self._send(pack(_Done(_distinct([outcome, *self.outcomes]), self._silent(self._children))))

    def flush(self) -> None:
        """Finish all rounds with what has come."""
        while self._pending:
            self._finish()

    def _wait_for_children(self, failed: bool) -> None:
        timeout, grace = self._rendezvous.timeout, self._rendezvous.grace
        start = last_news = time.monotonic()

        def is_over() -> bool:
            nonlocal last_news
            while not (awaited := self._awaited()) and (
                self._pending or any(c.results for c in self._children)
            ):
                self._finish()
                last_news = time.monotonic()
            if failed:  # a moment for those that fail too, which may be sending the reason
                return not awaited or time.monotonic() - start > min(grace, 1.0)
            quiet_for = time.monotonic() - last_news
            if awaited and quiet_for > grace:
                self._note_absences()
                # After a failure, the others may well be stuck in a collective.
                return quiet_for > timeout or self._channel.has("failed")
            return not awaited

        wait_until(is_over, float("inf"))
        silent = self._awaited()
        while any(child.results for child in self._children):
            self._finish()
            self._awaited()
        if silent and not failed:
            warn(
                f"Rank {self._group.rank} stopped waiting for {self._name(silent)} to detach. Whatever they "
                f"record from now on is lost. If they only take longer, raise {TIMEOUT} ({timeout:g} s)."
            )

    def _awaited(self) -> list[_Child]:
        """The children that have yet to answer for the oldest round."""
        for child in self._children:
            if child.is_absent and self._rendezvous.has_arrived(child.members[0]):
                child.is_absent = False
            while not (child.has_left or child.is_absent or child.read > self.finished):
                data = self._channel.get(f"from/{child.members[0]}/{child.read}", remove=True)
                if data is None:
                    break
                self._receive(child, data)
        return [c for c in self._children if not (c.has_left or c.is_absent or c.read > self.finished)]

    def _receive(self, child: _Child, data: bytes) -> None:
        child.read += 1
        try:
            message = unpack(data)
        except Exception as error:
            raise PluginError(
                f"Rank {self._group.rank} cannot unpickle the results of {self._name([child])}: {error}"
            ) from error
        if isinstance(message, _Done):
            child.has_left, child.silent = True, message.silent
            self.outcomes += message.outcomes
        elif child.read > self.finished:
            child.results = message
        else:
            self._warn_once(
                "late", f"Step {message.step} was written without {self._name([child])}: too late."
            )

    def _note_absences(self) -> None:
        absent = [c for c in self._awaited() if not self._rendezvous.has_arrived(c.members[0])]
        for child in absent:
            child.is_absent = True
        if absent:
            self._warn_once(
                "absent",
                f"The records go on without {self._name(absent)}, where no tap was attached. {ADVICE}",
            )

    def _finish(self) -> None:
        parts = [self._pending.popleft()] if self._pending else []
        silent = self._silent([child for child in self._children if child.results is None])
        for child in self._children:
            if child.results is not None:
                parts.append(child.results)
                child.results = None
        total = StepResults(parts[0].step, silent=silent)
        try:
            for results in parts:
                total.add(results)
            total.compact()
        except BaseException:
            total.silent |= {rank for results in parts for rank in results.ranks}  # the sum lacks some
            raise
        finally:  # whatever a plugin's merge() did, the other ranks count on this round
            self._pass_on(total)
        if len(steps := sorted({results.step for results in parts if results.is_due})) > 1:
            self._warn_once(
                "steps",
                f"Some ranks are at step {steps[0]} and others at step {steps[-1]}, so each record covers "
                "only some of them. Call tap.load_state_dict on every rank, or on none.",
            )

    def _pass_on(self, results: StepResults) -> None:
        if self._group.index == 0:
            self.finished += 1
            return self._deliver(results)
        try:
            data = pack(results)
        except Exception as error:
            self._send(pack(StepResults(results.step, silent=results.ranks | results.silent)))
            feature = _unpicklable_feature(results)
            raise PluginError(
                f"Results travel between ranks pickled, and those of {feature} cannot be: {error}. "
                "Define a partial's class at the top of a module, and keep only numbers and tensors in it."
            ) from error
        if not self._children:
            self._on_own(self.finished, data)
        self._send(data)

    def _silent(self, children: list[_Child]) -> set[int]:
        """The ranks in these subtrees that have not said that they are done."""
        ranks = self._group.ranks
        return {
            rank
            for child in children
            for rank in (child.silent if child.has_left else (ranks[index] for index in child.members))
        }

    def _send(self, data: bytes) -> None:
        self.finished += 1
        self._channel.put(f"from/{self._group.index}/{self.finished - 1}", data)

    def _name(self, some: list[_Child]) -> str:
        return named([self._group.ranks[index] for child in some for index in child.members])

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)


def _distinct(outcomes: list[Any]) -> list[Any]:
    return list(dict.fromkeys(outcome for outcome in outcomes if outcome is not None))


def _unpicklable_feature(results: StepResults) -> str:
    sites = [(key.feature, pieces) for (key, _), pieces in results.partials.items()]
    for feature, value in [*sites, *((record["feature"], record) for record in results.records)]:
        try:
            pack(value)
        except Exception:
            return feature
    return "a feature"
