"""Merge the ranks' parcels up a tree. The n-th parcels of all ranks make the n-th round.

A rank sends and goes on. One with ranks below it waits for them, but only for a while: a round that is
not complete stays pending, so that ranks which are out of step with each other lose nothing.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs

from optap._errors import PluginError
from optap._log import warn
from optap.features._mail import pack, unpack, wait_until
from optap.features._meeting import ADVICE, TIMEOUT, Meeting
from optap.features._parcel import Parcel
from optap.features._ranks import named

FAN_IN = 8
MOST_PENDING = 256


def branches(index: int, size: int) -> list[range]:
    """The runs of ranks right below `index`, each led by its first. Neighbours merge first."""
    found, span = [], 1
    while span < size and index % (span * FAN_IN) == 0:
        firsts = range(index + span, min(index + span * FAN_IN, size), span)
        found += [range(first, min(first + span, size)) for first in firsts]
        span *= FAN_IN
    return found


@attrs.frozen
class _Farewell:
    outcomes: list[Any]


@attrs.define(eq=False)
class _Branch:
    members: range
    read: int = 0  # messages
    parcel: Parcel | None = None  # for the oldest round
    has_left: bool = False
    is_absent: bool = False


class Tree:
    def __init__(self, meeting: Meeting, deliver: Callable[[Parcel], None]) -> None:
        """`deliver` gets each complete round, on the first rank."""
        self.submitted = 0
        self.finished = 0
        self.outcomes: list[Any] = []
        """What the ranks below have said as they left."""
        self._meeting, self._mail, self._team = meeting, meeting.mail, meeting.team
        self._deliver = deliver
        self._branches = [_Branch(members) for members in branches(self._team.index, len(self._team.ranks))]
        self._pending: deque[Parcel] = deque()
        self._misses = 0
        self._told: set[str] = set()

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    def submit(self, parcel: Parcel, *, wait: bool) -> None:
        self._pending.append(parcel)
        self.submitted += 1
        if len(self._pending) > MOST_PENDING:
            self._finish()
        if self.advance():
            self._misses = 0
        elif wait and not self._misses:
            # Only once: a rank that is behind may be waiting for this one, and then would be on every step.
            self.catch_up()

    def advance(self) -> bool:
        """Finish the rounds that are complete, and tell whether that was all."""
        while self._pending and not self._awaited():
            self._finish()
        return not self._pending

    def catch_up(self) -> None:
        if not wait_until(self.advance, self._meeting.patience if self._misses < 2 else 0):
            self._note_absences()
            self._misses += not self.advance()

    def leave(self, outcome: object, *, failed: bool, before_farewell: Callable[[], None]) -> None:
        """Pass on all that the ranks below still send, and then say so to the rank above."""
        try:
            if failed:
                self._mail.put("failed", b"")
            self._outlast(failed)
            self.flush()
            before_farewell()
        finally:
            if self._team.index:
                self._send(pack(_Farewell(_distinct([outcome, *self.outcomes]))))

    def flush(self) -> None:
        """Finish all rounds with what has come."""
        while self._pending:
            self._finish()

    def _outlast(self, failed: bool) -> None:
        timeout, patience = self._meeting.timeout, self._meeting.patience
        start = last_news = time.monotonic()

        def is_over() -> bool:
            nonlocal last_news
            while not (awaited := self._awaited()) and (
                self._pending or any(b.parcel for b in self._branches)
            ):
                self._finish()
                last_news = time.monotonic()
            if failed:  # a moment for those that fail too, which may be sending the reason
                return not awaited or time.monotonic() - start > min(patience, 1.0)
            silence = time.monotonic() - last_news
            if awaited and silence > patience:
                self._note_absences()
                # After a failure, the others may well be stuck in a collective.
                return silence > timeout or self._mail.has("failed")
            return not awaited

        wait_until(is_over, float("inf"))
        silent = self._awaited()
        while any(branch.parcel for branch in self._branches):
            self._finish()
            self._awaited()
        if silent and not failed:
            warn(
                f"Rank {self._team.rank} stopped waiting for {self._name(silent)} to detach. Whatever they "
                f"record from now on is lost. If they only take longer, raise {TIMEOUT} ({timeout:g} s)."
            )

    def _awaited(self) -> list[_Branch]:
        """The branches that have yet to answer for the oldest round."""
        for branch in self._branches:
            if branch.is_absent and self._meeting.has_arrived(branch.members[0]):
                branch.is_absent = False
            while not (branch.has_left or branch.is_absent or branch.read > self.finished):
                data = self._mail.get(f"from/{branch.members[0]}/{branch.read}", remove=True)
                if data is None:
                    break
                self._receive(branch, data)
        return [b for b in self._branches if not (b.has_left or b.is_absent or b.read > self.finished)]

    def _receive(self, branch: _Branch, data: bytes) -> None:
        branch.read += 1
        try:
            message = unpack(data)
        except Exception as error:
            raise PluginError(
                f"Rank {self._team.rank} cannot unpickle the results of {self._name([branch])}: {error}"
            ) from error
        if isinstance(message, _Farewell):
            branch.has_left = True
            self.outcomes += message.outcomes
        elif branch.read > self.finished:
            branch.parcel = message
        else:
            self._tell("late", f"Step {message.step} was written without {self._name([branch])}: too late.")

    def _note_absences(self) -> None:
        absent = [b for b in self._awaited() if not self._meeting.has_arrived(b.members[0])]
        for branch in absent:
            branch.is_absent = True
        if absent:
            self._tell(
                "absent",
                f"The records go on without {self._name(absent)}, where no tap was attached. {ADVICE}",
            )

    def _finish(self) -> None:
        parcels = [self._pending.popleft()] if self._pending else []
        for branch in self._branches:
            if branch.parcel is not None:
                parcels.append(branch.parcel)
                branch.parcel = None
        total = Parcel(parcels[0].step)
        try:
            for parcel in parcels:
                total.add(parcel)
            total.compact()
        finally:  # whatever a plugin's merge() did, the other ranks count on this round
            self._pass_on(total)
        if len(steps := sorted({parcel.step for parcel in parcels if parcel.is_due})) > 1:
            self._tell(
                "steps",
                f"Some ranks are at step {steps[0]} and others at step {steps[-1]}, so each record covers "
                "only some of them. Call tap.load_state_dict on every rank, or on none.",
            )

    def _pass_on(self, parcel: Parcel) -> None:
        if self._team.index == 0:
            self.finished += 1
            return self._deliver(parcel)
        try:
            data = pack(parcel)
        except Exception as error:
            self._send(pack(Parcel(parcel.step)))
            raise PluginError(
                f"Results travel between ranks pickled, and those of {_culprit(parcel)} cannot be: {error}. "
                "Define a partial's class at the top of a module, and keep only numbers and tensors in it."
            ) from error
        self._send(data)

    def _send(self, data: bytes) -> None:
        self.finished += 1
        self._mail.put(f"from/{self._team.index}/{self.finished - 1}", data)

    def _name(self, some: list[_Branch]) -> str:
        return named([self._team.ranks[index] for branch in some for index in branch.members])

    def _tell(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            warn(message)


def _distinct(outcomes: list[Any]) -> list[Any]:
    return list(dict.fromkeys(outcome for outcome in outcomes if outcome is not None))


def _culprit(parcel: Parcel) -> str:
    sites = [(key.feature, pieces) for (key, _), pieces in parcel.partials.items()]
    for feature, value in [*sites, *((record["feature"], record) for record in parcel.records)]:
        try:
            pack(value)
        except Exception:
            return feature
    return "a feature"
