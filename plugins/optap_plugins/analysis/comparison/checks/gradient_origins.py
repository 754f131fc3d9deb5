"""Find where a wrong gradient begins, if no paired call is at fault."""

import math
from collections import defaultdict
from collections.abc import Iterator

import attrs

from optap_plugins.analysis.comparison.checks.causes import Cause
from optap_plugins.analysis.comparison.checks.forward import Check, error_between
from optap_plugins.analysis.comparison.checks.judging import Judgement, floor_of
from optap_plugins.analysis.comparison.checks.replay import Link
from optap_plugins.analysis.comparison.checks.replay_builder import ReplayBuilder
from optap_plugins.analysis.comparison.checks.suspects import Suspect
from optap_plugins.analysis.comparison.distance import distance
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall, coarsest

_LEAP = 1.5
_HOPELESS = 2.0  # the error of a gradient with the wrong sign; a larger one says no more
_MOST_ORIGINS = 4
_CHOOSING = frozenset({"topk", "sort", "argsort", "max", "amax", "argmax", "min", "amin", "argmin"})


class GradientOrigins:
    """Finds the values whose gradient is wrong although the gradients of the values after them are right.

    What lies between is no operator: the backward of an ``autograd.Function``, a hook or a detach.
    """

    def __init__(self, checks: list[Check], builder: ReplayBuilder) -> None:
        self._checks, self._builder = checks, builder
        self._reference, self._candidate = builder.reference, builder.candidate
        self._readers: dict[Link, list[Check]] = defaultdict(list)
        for check in checks:
            for link in self._starts(check):
                self._readers[link].append(check)
        self._errors: dict[Link, float | None] = {}

    def _starts(self, check: Check) -> list[Link]:
        """The links that a check starts from, and the parameters that its two calls have in common."""
        links, pair = check.replay.links, check.pair
        if pair is not None and check.is_direct:
            for a, place in zip(pair.reference.inputs, pair.operands or (), strict=True):
                ours = self._reference.root(a)
                if place is not None and ours.origin == "parameter":
                    links.append((ours.root, self._candidate.values[pair.candidate.inputs[place]].root))
        return list(dict.fromkeys(links))

    def _error(self, link: Link) -> float | None:
        """None where there is nothing to compare, as inside a Function."""
        if link not in self._errors:
            sides = (self._reference, link[0]), (self._candidate, link[1])
            right, got = (tape.gradient_of(number) for tape, number in sides)
            value, error = self._candidate.values[link[1]], None
            if (
                not all(_is_visible(*side) for side in sides)
                or (right is None and got is None)
                or (value.is_state and not self._candidate.has_plain(link[1:]))
            ):
                error = None
            elif right is None or got is None:
                error = 1.0
            elif self._reference.has_plain([right]) and self._candidate.has_plain([got]):
                ours, theirs = self._reference.store.get(right), self._candidate.store.get(got)
                found = distance(theirs.reshape(ours.shape), ours) if ours.numel() == theirs.numel() else None
                error = None if found is None else min(found.rel_l2, _HOPELESS)
            self._errors[link] = error
        return self._errors[link]

    def suspects(self, wrong: set[str]) -> list[list[Suspect]]:
        """The likeliest origins first, each with those like it. `wrong` names the wrong parameters."""
        after: dict[Link, float] = defaultdict(float)  # the largest error among the nearest later gradients
        for check in reversed(self._checks):
            ends = [it for it in check.links if it not in check.replay.links]
            level = max((after[it] if (e := self._error(it)) is None else e for it in ends), default=0.0)
            for link in self._starts(check):
                after[link] = max(after[link], level)
        # An error counts only as far as it reaches a wrong gradient: one that cancels is all noise.
        carried: dict[Link, float] = {}

        def carried_to(link: Link) -> float:
            if link not in carried:
                is_wrong = self._reference.values[link[0]].name in wrong
                carried[link] = (self._error(link) or 0.0) if is_wrong else 0.0
            return carried[link]

        for check in self._checks:
            most = max(map(carried_to, self._starts(check)), default=0.0)
            if any(
                self._reference.root(it.ours).name in wrong
                for it in check.replay.inputs.values()
                if it.theirs is None
            ):
                most = max(most, 0.0 if check.is_direct else math.inf)
            for link in check.links:
                error = self._error(link)
                carried[link] = max(carried.get(link, 0.0), most if error is None else min(most, error))

        def leap(link: Link) -> float:
            """By how much the error rises here, if that is more than noise."""
            dtype = coarsest([self._reference.values[link[0]].dtype, self._candidate.values[link[1]].dtype])
            if self._error(link) is None or carried_to(link) <= _LEAP * max(after[link], floor_of(dtype)):
                return 0.0
            return carried_to(link) - after[link]

        leaps = {link: leap(link) for link in self._readers}
        least = max(leaps.values(), default=0.0) / 10
        # The backward pass meets the last one first, and the others may be its consequences.
        place = {check: at for at, check in enumerate(self._checks)}
        ranked = sorted(
            (it for it in leaps if leaps[it] > least),
            key=lambda it: (leaps[it] < 3 * least, -place[self._readers[it][0]], -leaps[it]),
        )
        groups: dict[TapeCall, list[Suspect]] = {}
        for link in ranked:
            if (
                len(groups) < _MOST_ORIGINS
                and (suspect := self._suspect(link))
                and suspect.call not in groups
            ):
                groups[suspect.call] = [suspect, *self._alike(suspect, link)]
        for suspect in () if groups else self._of_weights(wrong):
            groups.setdefault(suspect.call, [suspect, *self._alike(suspect, (0, 0))])
        return list(groups.values())[:_MOST_ORIGINS]

    def _of_weights(self, wrong: set[str]) -> Iterator[Suspect]:
        """The Functions that are given a wrong weight: all else is right if only its gradient is not."""
        for tape in (self._candidate, self._reference):
            for function in reversed(tape.functions):
                if any(tape.root(number).name in wrong for number in function.inputs):
                    suspect = self._function_suspect(function, tape is self._reference, None)
                    cause = Cause(
                        "backward", "Its backward gives a weight another gradient than the reference's."
                    )
                    yield attrs.evolve(suspect, cause=cause)

    def _suspect(self, link: Link) -> Suspect | None:
        if (cut := self._cut_before(link)) is not None:
            return self._cut_suspect(cut)
        repairs, passed = self._repairs([link])
        error = self._error(link) or 0.0
        candidate, cut = self._candidate, self._candidate_cuts(link)
        for tape, side in ((candidate, 1), (self._reference, 0)):
            between = {it[side] for it in passed}
            calls = [call for it in repairs for call in (it.theirs if side else it.replay.calls)]
            between.update(tape.values[number].root for call in calls for number in call.outputs)
            between.difference_update(it.links[0][side] for it in repairs)
            for near in ({link[side]}, between) if cut is None else ({link[side]},) * side:
                for function in tape.functions:
                    if any(tape.values[number].root in near for number in function.inputs):
                        return self._function_suspect(function, side == 0, error)
        if hooked := self._hooked([call for it in repairs for call in it.theirs]):
            cause = Cause(
                "gradient", "The gradient of its result is not the sum of what its readers hand back."
            )
            return Suspect(hooked, cause, repairs, Judgement(), phase="backward")
        maker = candidate.values[link[1]].made_by
        readers = (call for it in self._readers[link] for call in it.theirs)
        if (
            call := (cut or next(readers, None)) if maker is None else self._last_cast(link[1], maker)
        ) is None:
            return None
        what = "its result" if maker is not None else candidate.values[link[1]].name or "its input"
        if candidate.gradient_of(link[1]) is None:
            detail = f"No gradient reaches {what} in the candidate, and one does in the reference."
        elif self._reference.gradient_of(link[0]) is None:
            detail = f"A gradient reaches {what} in the candidate, and none does in the reference."
        else:
            detail = f"The gradient of {what} differs by {error:.1e}, and those after it are right."
        if (value := candidate.values[link[1]]).is_state and value.name not in candidate.trainable:
            detail += " Its requires_grad is off."
        if cut is not None:
            detail += f" {cut.address} {'detaches it' if cut.detaches else 'runs without autograd'}."
        return Suspect(call, Cause("gradient", detail), repairs, Judgement(), phase="backward")

    def _hooked(self, calls: list[TapeCall]) -> TapeCall | None:
        """The call of a segment whose result has a gradient hook, which the candidate's tape alone shows."""
        candidate = self._candidate
        linked = {link[1] for link in self._readers} | set(candidate.tapped.outputs.values())
        inner = {
            n: call for call in calls for n in call.outputs if n not in linked and candidate.gradient_of(n)
        }
        shares: dict[int, list[int | None]] = defaultdict(list)
        for call in (*candidate.calls, *candidate.functions):
            for place, number in enumerate(call.inputs):
                if number in inner and call.output_gradients:
                    shares[number].append(call.input_gradients.get(place))
        for number, found in sorted(shares.items(), reverse=True):
            numbers = [it for it in (candidate.gradient_of(number), *found) if it is not None]
            if len(numbers) > len(found) and candidate.has_plain(numbers):
                total, first, *others = candidate.tensors(numbers)
                error = distance(total, sum(others, first))
                if error is not None and error.rel_l2 > 10 * floor_of(total.dtype):
                    return inner[number]
        return None

    def _last_cast(self, number: int, maker: int) -> TapeCall:
        """The call that made a value, or the last cast of it that got the same gradient already."""
        candidate = self._candidate
        found, gradient = candidate.calls[maker], candidate.gradient_of(number)
        for call in candidate.calls[maker + 1 :] if gradient is not None else ():
            other = call.output_gradients.get(0)
            if call.is_cast and candidate.values[call.inputs[0]].root == number and other is not None:
                assert gradient is not None
                error = error_between(candidate, [gradient], candidate, [other])
                found = call if error and error.rel_l2 <= floor_of(candidate.values[other].dtype) else found
        return found

    def _cut_before(self, link: Link) -> TapeCall | None:
        """For a value that gets no gradient, the call that the candidate alone has taken off the graph."""
        candidate = self._candidate
        if candidate.gradient_of(link[1]) is not None:
            return None
        shared = {it.pair.candidate for it in self._checks if it.pair and _cuts(it.pair.reference)}
        activations = candidate.activations()
        before = candidate.ancestors([link[1]], lambda it: candidate.gradient_of(it) is not None)
        for call in (self._candidate_cuts(link), *reversed(before)):
            if call is not None and _cuts(call) and call not in shared and call.outputs[0] in activations:
                return call
        return None

    def _cut_suspect(self, cut: TapeCall) -> Suspect:
        candidate = self._candidate
        maker = candidate.values[cut.inputs[0]].made_by if cut.detaches else None
        how = "detaches it" if cut.detaches else "runs without autograd"
        detail = (
            f"No gradient reaches it in the candidate, and one does in the reference. {cut.address} {how}."
        )
        repairs = self._repairs(self._links_before(cut, candidate, 1))[0]
        call = cut if maker is None else candidate.calls[maker]
        return Suspect(call, Cause("gradient", detail), repairs, Judgement(), phase="backward")

    def _candidate_cuts(self, link: Link) -> TapeCall | None:
        candidate = self._candidate
        for call in candidate.calls:
            roots = (candidate.values[number].root for number in (*call.inputs, *call.outputs))
            if _cuts(call) and link[1] in roots:
                return call
        return None

    def _function_suspect(self, function: TapeCall, in_reference: bool, error: float | None) -> Suspect:
        tape, side = (self._reference, 0) if in_reference else (self._candidate, 1)
        links = self._links_before(function, tape, side)
        if in_reference:
            cause = Cause(
                "backward", "The candidate lacks this Function, whose backward gives other gradients."
            )
        elif error is None:
            cause = Cause("backward", "It is another call of a Function whose backward is wrong.")
        else:
            cause = Cause(
                "backward", f"Its backward gives gradients that differ from the reference's by {error:.1e}."
            )
        return Suspect(function, cause, self._repairs(links)[0], Judgement(), in_reference, "backward")

    def _links_before(self, function: TapeCall, tape: Tape, side: int) -> list[Link]:
        """The nearest links that a Function's inputs are, or are made from."""
        linked = {link[side] for link in self._readers}
        calls = tape.ancestors(function.inputs, lambda it: tape.values[it].root in linked)
        roots = {tape.values[number].root for call in (function, *calls) for number in call.inputs}
        return [link for link in self._readers if link[side] in roots]

    def _has_gradients(self, link: Link) -> tuple[bool, bool]:
        return self._reference.gradient_of(link[0]) is not None, self._candidate.gradient_of(
            link[1]
        ) is not None

    def _alike(self, suspect: Suspect, origin: Link) -> Iterator[Suspect]:
        if suspect.cause.reason == "backward":
            tape = self._reference if suspect.in_reference else self._candidate
            for other in reversed(tape.functions):
                if other is not suspect.call and (other.op, other.source) == (
                    suspect.call.op,
                    suspect.call.source,
                ):
                    yield self._function_suspect(other, suspect.in_reference, None)
            return
        for link in self._readers:
            call = self._candidate.producer(link[1])
            if call is None or call is suspect.call or self._error(link) is None:
                continue
            if self._has_gradients(link) != self._has_gradients(origin):
                continue
            is_alike = (call.op, call.source) == (suspect.call.op, suspect.call.source)
            if is_alike and (found := self._suspect(link)) and found.call is call:
                yield found

    def _repairs(self, origins: list[Link]) -> tuple[list[Check], set[Link]]:
        """Replays of the reference from `origins` to the next values at which autograd can take over.

        Also the links in between.
        """
        reference, candidate = self._reference, self._candidate
        passed: set[Link] = set()
        ends: dict[Link, None] = {}
        waiting = list(origins)
        while waiting:
            link = waiting.pop()
            later = [it for check in self._readers.get(link, ()) for it in check.links if it != link]
            if not later and link not in origins:
                ends[link] = None  # a result of the model
            for end in later:
                maker = candidate.producer(end[1], whole_functions=True)
                is_operator = maker is not None and maker not in candidate.functions and not maker.untracked
                if (
                    is_operator
                    and _is_visible(reference, end[0])
                    and candidate.gradient_of(end[1]) is not None
                ):
                    ends[end] = None
                elif end not in passed:
                    passed.add(end)
                    waiting.append(end)

        def may_start(a: int, b: int) -> bool:
            link = reference.values[a].root, candidate.values[b].root
            maker = candidate.producer(link[1], whole_functions=True)
            is_tracked = maker is None or not maker.untracked or reference.gradient_of(link[0]) is None
            is_root = a == link[0] and not reference.values[a].is_state
            return (
                is_root
                and link not in passed
                and link not in ends
                and is_tracked
                and _is_visible(reference, a)
            )

        repairs = []
        earliest = min((candidate.values[b].made_by or -1 for _, b in origins), default=-1)
        for a, b in ends:
            replay = self._builder.segment([a], [b], [], may_start=may_start)
            theirs = candidate.ancestors([b], lambda it: (candidate.values[it].made_by or 0) <= earliest)
            repairs.append(Check(replay, [b], theirs, Judgement()))
        return repairs, passed


def _cuts(call: TapeCall) -> bool:
    return (call.detaches or call.untracked) and not call.in_function


def _is_visible(tape: Tape, number: int) -> bool:
    """Whether autograd knows the value: it is not one that a Function makes for its own use."""
    maker = tape.producer(number, whole_functions=True)
    return (maker is None and tape.values[number].origin != "unseen") or (
        maker is not None and not maker.in_function
    )


def may_break_ties(suspect: Suspect) -> bool:
    """Whether a wrong gradient comes out of a top-k or a sort that the two sides write differently."""
    for check in suspect.checks if suspect.cause.reason == "gradient" else ():
        ours, theirs = ({call.op for call in side} & _CHOOSING for side in (check.replay.calls, check.theirs))
        if ours and theirs and ours != theirs and not any(map(_cuts, check.theirs)):
            return True
    return False
