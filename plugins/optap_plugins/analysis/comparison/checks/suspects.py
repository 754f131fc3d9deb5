"""From the checks that failed to the calls that stand for them."""

from collections.abc import Iterator
from typing import Literal

import attrs
import torch

from optap_plugins.analysis.comparison.checks.causes import Cause, cause_of, evidence, overflow
from optap_plugins.analysis.comparison.checks.forward import Check, judge_values
from optap_plugins.analysis.comparison.checks.judging import Judgement, attempt
from optap_plugins.analysis.comparison.checks.splitting import ValueIndex, tolerance_of
from optap_plugins.analysis.comparison.checks.weights import is_rearrangement
from optap_plugins.analysis.comparison.runs.tape import TapeCall
from optap_plugins.capture.tensors import dtype_name

_JOINS = ("cat", "stack")


@attrs.define(eq=False)
class Suspect:
    """A call that may be at fault, with the checks whose replays would repair it."""

    call: TapeCall
    cause: Cause
    checks: list[Check]
    judgement: Judgement
    in_reference: bool = False
    """The candidate lacks the call."""
    phase: Literal["forward", "backward"] = "forward"
    is_rearrangement: bool = False
    """Its results are the right numbers in another order, which later calls may well expect."""
    is_undone: bool = False
    """Later calls give the right values all the same."""
    is_unused: bool = False
    """No operator carries its results on to those of the model."""

    @property
    def widens(self) -> bool:
        """Whether a repair has to leave its results in the reference's dtype."""
        return self.cause.reason in ("precision", "overflow", "nonfinite")

    def is_like(self, other: "Suspect") -> bool:
        """Whether both look like one mistake, as it is repeated in each layer."""
        traits = [(it.call.op, it.cause.reason, it.phase) for it in (self, other)]
        is_one_line = self.call.source == other.call.source or self.cause.reason in (
            "config",
            "option",
            "kernel",
        )
        return traits[0] == traits[1] and is_one_line


def find_suspects(checks: list[Check], *, configured: bool, precision: torch.dtype | None) -> list[Suspect]:
    """In the order of the checks. `precision` is what a runtime says that it computes in."""
    found: dict[TapeCall, Suspect] = {}
    for check in checks:
        if (suspect := _suspect_of(check, configured, precision)) is None:
            continue
        suspect.is_rearrangement = _is_rearranged(check)
        if (known := found.setdefault(suspect.call, suspect)) is not suspect:
            known.checks.append(check)
            known.is_rearrangement &= suspect.is_rearrangement
    return list(found.values())


def _suspect_of(check: Check, configured: bool, precision: torch.dtype | None) -> Suspect | None:
    replay, judgement, pair = check.replay, check.judgement, check.pair
    reference, candidate = replay.reference, replay.candidate

    def blame(call: TapeCall, cause: Cause) -> Suspect:
        return Suspect(call, cause, [check], judgement, call in replay.calls)

    if not judgement.failure:
        if pair and check.is_direct and judgement.passed and not judgement.is_control:
            # Too small to stand out from rounding, but the result differs, and there is a reason.
            cause = evidence(reference, candidate, pair, sure=True)
            return blame(pair.candidate, cause) if cause else None
        return None
    if not candidate.knows_inputs:
        call = pair.candidate if pair else next(reversed(replay.calls), None)
        return blame(call, _runtime_cause(check, precision)) if call else None
    if pair and check.is_direct:
        return blame(pair.candidate, cause_of(check, pair, judgement, configured=configured))
    if (call := _misrouting_call(check)) is not None:
        return blame(
            call, Cause("input", "The right values are among its results, and the candidate takes others.")
        )
    if (call := principal_call(check)) is None:
        if (suspect := _write_through_view(check)) is not None:
            return suspect
        if (reader := pair or check.reader) is None:
            return None  # a result of the model, which the verdict reports
        return blame(reader.candidate, _input_cause(check))
    if judgement.failure == "overflow":
        call = next((it for it in check.theirs if not _is_finite(check, it)), call)
        return blame(call, overflow(judgement, dtype_name(candidate.values[call.outputs[0]].dtype)))
    if found := _changed_weights(check):
        return blame(*found)
    if call in candidate.functions or call in candidate.kernels.values():
        return blame(call, Cause("kernel", "This Function gives other results than the reference does."))
    if configured and call in check.theirs:
        return blame(call, Cause("config", "The config changes what it computes."))
    return blame(call, _structure_cause(check))


def _write_through_view(check: Check) -> Suspect | None:
    """The call that changed the value of a failed check in place, by way of a view of it."""
    replay = check.replay
    ours, theirs = (
        tape.writers.get(tape.values[numbers[0]].root)
        for tape, numbers in ((replay.reference, replay.outputs), (replay.candidate, check.got))
    )
    if theirs is not None and (ours is None or ours.op != theirs.op):
        cause = Cause("structure", "It writes through a view, and so changes a tensor that is used later.")
        return Suspect(theirs, cause, [check], check.judgement)
    if theirs is None and ours is not None:
        cause = Cause("structure", f"The candidate leaves out the reference's {ours.op} through a view.")
        return Suspect(ours, cause, [check], check.judgement, in_reference=True)
    return None


def suspect_of_passed(check: Check) -> Suspect | None:
    """The call to blame if only the results of the whole model show that a check should have failed."""
    reader = None if check.reader is None else check.reader.candidate
    if (call := check.pair.candidate if check.pair else principal_call(check) or reader) is None:
        return None
    if check.is_direct:
        cause = Cause(
            "kernel", "Its own error could be rounding, and yet it moves the results as rounding does not."
        )
    elif check.theirs or check.replay.calls:
        cause = _structure_cause(check)
    else:
        cause = Cause("input", "An input of it has changed where no operator was seen.")
    return Suspect(call, cause, [check], check.judgement, call in check.replay.calls)


def _structure_cause(check: Check) -> Cause:
    ours, theirs = _names(check.replay.calls), _names(check.theirs)
    if ours and theirs:
        return Cause("structure", f"Here the candidate runs {theirs}, and the reference {ours}.")
    if ours:
        return Cause("structure", f"The candidate leaves out the reference's {ours}.")
    return Cause("structure", f"The candidate runs {theirs or 'a cast'} here, and the reference does not.")


def principal_call(check: Check) -> TapeCall | None:
    """The call that stands for a segment: the candidate's first that computes, or else the reference's."""
    sides = [[call for call in side if not call.is_cast] for side in (check.theirs, check.replay.calls)]
    calls = next(
        filter(
            None, (*([it for it in side if it.computes and it.op not in _JOINS] for side in sides), *sides)
        ),
        None,
    )
    if calls is None:
        return next(iter(check.theirs), None) if check.judgement.failure != "error" else None
    if check.judgement.failure and calls[0] in check.theirs:
        calls = list(_without_counterpart(check, calls)) or calls
    # Masks and positions are made far from where they are used, so the nearest module comes first.
    activations = _depend_on_starts(check, calls)
    return activations[0] if activations else next(it for it in calls if it.module == calls[-1].module)


def _depend_on_starts(check: Check, calls: list[TapeCall]) -> list[TapeCall]:
    """Those of `calls` that compute on a weight, or on a float that is known to be right."""
    tape = check.replay.candidate if calls[0] in check.theirs else check.replay.reference
    side = check.theirs if calls[0] in check.theirs else check.replay.calls
    made = {number for call in side for number in call.outputs}
    live: set[int] = set()
    for call in side:
        if any(n in live or (n not in made and tape.values[n].is_float) for n in call.inputs):
            live.update(call.outputs)
    return [call for call in calls if call.outputs[0] in live]


def _without_counterpart(check: Check, calls: list[TapeCall]) -> Iterator[TapeCall]:
    """The candidate's calls whose results the reference's segment does not have in another layout."""
    replay, candidate = check.replay, check.replay.candidate
    remaining = {call.outputs[0]: call for call in calls if candidate.has_plain(call.outputs)}

    def visit(number: int, tensor: torch.Tensor) -> torch.Tensor:
        for other in [it for it in remaining if candidate.values[it].is_float == tensor.is_floating_point()]:
            if is_rearrangement(candidate.tensors([other]), [tensor], check.judgement.explained or 0.0):
                del remaining[other]
        return tensor

    if 1 < len(calls) <= 32 and len(replay.calls) <= 64:
        try:
            replay.run("exact", visit=visit)
        except Exception:  # then all of them stay in question
            return iter(calls)
    return iter(remaining.values())


def _misrouting_call(check: Check) -> TapeCall | None:
    """The call with several results that has the right one, if the candidate went on with another."""
    candidate = check.replay.candidate
    calls = check.theirs or filter(None, [candidate.producer(candidate.values[check.got[0]].root)])
    siblings = [n for call in calls if len(call.outputs) > 1 for n in call.outputs if n not in check.got]
    if not siblings or isinstance(exact := attempt(check.replay, "exact"), Exception):
        return None
    found = ValueIndex(candidate, siblings).take(exact[0], tolerance_of(check.replay) / 5)
    return None if found is None else candidate.producer(found)


def _is_finite(check: Check, call: TapeCall) -> bool:
    candidate = check.replay.candidate
    return not candidate.has_plain(call.outputs) or all(
        it.isfinite().all() for it in candidate.tensors(call.outputs)
    )


def _input_cause(check: Check) -> Cause:
    replay, own = check.replay, check.judgement.own
    roots = replay.reference.root(replay.outputs[0]), replay.candidate.root(check.got[0])
    if own is not None and any(root.origin == "unseen" for root in roots):
        return Cause(
            "input", f"An input differs by {own.rel_l2:.1e}, and no operator that was seen did that."
        )
    return Cause("input", "It is given another tensor than the reference's call is.")


def _changed_weights(check: Check) -> tuple[TapeCall, Cause] | None:
    """If both sides of a segment have as many weights, but not the same: the call that reads the first."""
    reference, candidate = check.replay.reference, check.replay.candidate
    ours = [it.ours for it in check.replay.inputs.values() if reference.root(it.ours).origin == "parameter"]
    readers = {
        root.root: call
        for call in reversed(check.theirs)
        for root in map(candidate.root, reversed(call.inputs))
        if root.origin == "parameter"
    }
    if not (ours and readers and reference.has_plain(ours) and candidate.has_plain(readers)):
        return None
    right = reference.tensors(ours)
    for number, call in reversed(readers.items()):
        got = candidate.tensors([number])
        alike = [it for it in right if it.numel() == got[0].numel()]
        if alike and not any(is_rearrangement(got, [it]) for it in alike):
            name = candidate.values[number].name or "A weight"
            made = next((it for it in check.theirs[check.theirs.index(call) :] if it.computes), call)
            return made, Cause("weight", f"{name} has other values than the reference's weights here.")
    return None


def _runtime_cause(check: Check, precision: torch.dtype | None) -> Cause:
    replay, pair = check.replay, check.pair
    if precision is not None:
        coarse = attrs.evolve(replay, working=precision, last=precision)
        if judge_values(coarse, check.got, replay.outputs, []).passed:
            return Cause(
                "precision",
                f"The runtime computes in {dtype_name(precision)}, a lower precision than the "
                f"module's {dtype_name(replay.dtype)}.",
            )
    cause = Cause("runtime", "The runtime computes something else here than the module does.")
    if pair is not None:
        cause = cause_of(check, pair, check.judgement, configured=False)
    if hidden := [call.address for call in replay.calls[:-1] if call.computes]:
        listed = ", ".join(hidden[-4:]) + (f" and {len(hidden) - 4} more" if len(hidden) > 4 else "")
        return Cause(cause.reason, f"{cause.detail} It shows no result for {listed}, which this includes.")
    return cause


def _is_rearranged(check: Check) -> bool:
    judgement, candidate = check.judgement, check.replay.candidate
    is_large = judgement.own is not None and judgement.own.rel_l2 > max(0.1, 3 * (judgement.explained or 0))
    if not (judgement.failure == "shape" or (judgement.failure == "error" and is_large)):
        return False
    if isinstance(exact := attempt(check.replay, "exact"), Exception):
        return False
    return is_rearrangement(candidate.tensors(check.got), exact, judgement.explained or 0.0)


def _names(calls: list[TapeCall]) -> str:
    ops = [call.op for call in calls if not call.is_cast]
    return ", ".join(ops[:8]) + (f" and {len(ops) - 8} more" if len(ops) > 8 else "")
