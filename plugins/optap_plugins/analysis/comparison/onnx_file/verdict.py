"""From the runs and checks of a file to a verdict: judge its results, name suspects, and repair them."""

import math
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch

from optap_plugins.analysis.comparison.checks.causes import MORE_PRECISION, Cause
from optap_plugins.analysis.comparison.culprit import Attempt
from optap_plugins.analysis.comparison.distance import is_same
from optap_plugins.analysis.comparison.experiments.scores import Errors, largest
from optap_plugins.analysis.comparison.onnx_file import activations
from optap_plugins.analysis.comparison.onnx_file.binding import error_of
from optap_plugins.analysis.comparison.onnx_file.blame import Blame, Blamer, principal
from optap_plugins.analysis.comparison.onnx_file.case import FileCase
from optap_plugins.analysis.comparison.onnx_file.repair import repaired
from optap_plugins.analysis.comparison.onnx_file.running import Tensors
from optap_plugins.analysis.comparison.onnx_file.segments import Segment, margin_for
from optap_plugins.analysis.comparison.precision import FALL, HARMFUL, RUINOUS
from optap_plugins.analysis.comparison.runs.tape import is_narrow
from optap_plugins.capture.tensors import dtype_name

_MOST_TRIED = 3


@attrs.define(eq=False)
class FileVerdict:
    """The conclusions from a `FileCase`. `conclude` draws them, and `assemble` makes the result."""

    case: FileCase
    effects: dict[Segment, float]
    """To first order, how much of the squared error of the results is each segment's."""
    suspects: list[Blame] = attrs.Factory(list)
    """The culprit is the first."""
    repaired: list[Blame] = attrs.Factory(list)
    """Those that `attempt` has repaired."""
    attempt: Attempt | None = None
    harmless: list[Blame] = attrs.Factory(list)
    accepted: list[Blame] = attrs.Factory(list)
    """What the selector or the tolerance lets pass."""
    unread: list[Blame] = attrs.Factory(list)
    """Segments that differ, and have a node in a format that is not known."""
    hidden: bool = False
    unknown: str | None = None
    notes: list[str] = attrs.Factory(list)

    def conclude(self) -> None:
        case = self.case
        if not case.file.outputs:
            self.unknown = case.file.doubt or (
                "The model returns no plain tensor. Pass a run_reference that returns what the file does."
            )
            return
        real = case.errors(case.file.results.__getitem__, case.reference.untapped)
        if (draw := next((it for it in case.reference.calls if it.is_random), None)) and any(real.values()):
            self.unknown = (
                f"The reference draws random numbers at {draw.address}, which a file cannot repeat. "
                "Call eval() on the model."
            )
        elif case.failure is not None:
            self._results_only(real)
        else:
            self._blame(self._sorted_out())
            if not self.suspects:
                self._judge_rest(real)
            if case.settings.strict and self.unknown is None and not self.suspects and any(real.values()):
                self._name_first_bits()
        rights = case.reference.tensors(case.reference.tapped.outputs[it] for it in case.file.outputs)
        is_clear = not (self.suspects or self.hidden or self.unknown)
        if is_clear and all(it.numel() and bool((it != it).all()) for it in rights):
            self.unknown = (
                "The results are all NaN on both sides, so they say nothing. "
                "Use another example, or find the NaN with `optap nan`."
            )
        elif is_clear:
            self.unknown = case.file.doubt

    def _results_only(self, real: Errors) -> None:
        case, why = self.case, f"The file's values could not be exposed. {self.case.failure}"
        if not (any(real.values()) if case.settings.strict else case.noise.exceeding(real)):
            self.notes.append(why)
        elif case.lowered.is_quantized or case.lowered.unread:
            self.unknown = f"The results differ, perhaps only by quantization. {why} Try another backend."
        else:
            self.hidden = True
            self.notes.append(why)

    def _sorted_out(self) -> list[Blame]:
        """The blames that neither the user nor an unknown format excuses, in the order of the run."""
        case, kept = self.case, []
        blamer = Blamer(case.reference, case.file.graph, case.values, case.segments, case.dtype)
        for blame in filter(None, map(blamer.blame, case.segments)):
            own = blame.segment.judgement.own
            is_unread = not blame.is_evident and any(it in case.lowered.unread for it in blame.segment.nodes)
            if self._is_accepted(blame):
                self.accepted.append(blame)
            elif is_unread and own is not None and own.rel_l2 < RUINOUS:
                self.unread.append(blame)
            else:
                kept.append(blame)
        return kept

    def _is_accepted(self, blame: Blame) -> bool:
        own, settings = blame.segment.judgement.own, self.case.settings
        is_small = settings.tolerance > 0 and own is not None and own.rel_l2 <= settings.tolerance
        return not settings.selects(blame.call) or (
            is_small and blame.cause.reason not in ("precision", "kernel")
        )

    def _beyond(self, errors: Errors, samples: Errors) -> Errors:
        """The errors that neither rounding explains, nor a format whose noise has given the `samples`."""
        sizes = self.case.scorer.sizes
        allowed = {it: margin_for(sizes[it]) * size for it, size in samples.items() if math.isfinite(size)}
        return self.case.noise.exceeding(
            {it: max(0.0, size - allowed.get(it, 0.0)) for it, size in errors.items()}
        )

    def _wrong_in_floats(self, read: Callable[[str], torch.Tensor]) -> tuple[Errors, Errors]:
        """For a run of the float form: all its errors, and those that nothing explains."""
        case, samples = self.case, {}
        errors = case.errors(read, case.target)
        for item in errors if case.lowered.is_quantized else ():
            name = case.file.outputs[item.name]
            samples[item] = 1e-4 + (
                error_of(case.dithered.get(name), case.values.get(name)) if case.dithered else 0
            )
        return errors, self._beyond(errors, samples)

    def _with_repairs(self, blames: Sequence[Blame]) -> Callable[[str], torch.Tensor] | None:
        """The float form's outputs with these repaired, and those that are excused."""
        if not (segments := [it.segment for it in (*blames, *self.accepted, *self.unread)]):
            return self.case.values.get
        outputs = repaired(self.case, segments)
        return None if outputs is None else outputs.__getitem__

    def _blame(self, blames: list[Blame]) -> None:
        if not blames:
            return
        read = self._with_repairs([]) or self.case.values.get
        before, wrong = self._wrong_in_floats(read)
        if not wrong:
            self.harmless = [it for it in blames if not (it.is_evident or self._matters(it, read))]
            blames = [it for it in blames if it not in self.harmless]
        # What quantized constants may cost is only a bound. A repair can show that most of it was a fault.
        was_wrong = bool(wrong) or (self.case.dithered is not None and max(before.values()) > 1e-3)
        for chosen in _repairs(blames) if wrong else [blames[:1]] * bool(blames):
            if (outputs := self._with_repairs(chosen)) is None:
                continue
            (after, left), items = self._wrong_in_floats(outputs), list(wrong or before)
            attempt = Attempt([], items, largest(before, items), largest(after, items), not left, was_wrong)
            if self.attempt is None or attempt.removes:
                self.attempt, self.repaired = attempt, chosen
            if attempt.removes:
                self.harmless += [it for it in blames if not (left or it in chosen or it.is_evident)]
                break
        first = self.repaired if self.attempt and self.attempt.removes else blames[:1]
        self.suspects = [*first, *(it for it in blames if it not in first and it not in self.harmless)]
        if self.suspects and not (self.repaired[:1] == self.suspects[:1] and self.suspects[0].is_narrowed):
            self.attempt = None
        if self.suspects and not self.suspects[0].is_narrowed:
            self.notes.append(
                f"After {self.suspects[0].call.address}, no value of the reference was found in the file "
                "again. The fault is at this operator or a later one, and there may be more."
            )
        elif self.attempt is not None and self.case.lowered.is_quantized:
            self.notes.append(
                "The repair was measured without the error of the formats: with unrounded activations, "
                "and against the reference on the file's other quantized weights."
            )

    def _matters(self, blame: Blame, read: Callable[[str], torch.Tensor]) -> bool:
        """Whether it moves the results, although the error of quantized constants hides that."""
        case = self.case
        if case.dithered is None or (outputs := self._with_repairs([blame])) is None:
            return False
        moved = max(error_of(outputs(name), read(name)) for name in case.file.outputs.values())
        before, after = (max(case.errors(it, case.target).values()) for it in (read, outputs))
        return moved > 1e-3 and after < 1.2 * before

    def _judge_rest(self, real: Errors) -> None:
        """No segment is at fault. It remains to judge the unmodified file's own results."""
        case = self.case
        if self.unread:
            first = self.unread[0]
            node = next(it for it in first.segment.nodes if it in case.lowered.unread)
            own = max(it.segment.judgement.own.rel_l2 for it in self.unread if it.segment.judgement.own)
            self.unknown = (
                f"{first.call.address} may differ only by quantization, with own errors up to {own:.1e}: the "
                f"format of the node {node} is not known. Pass its expected own error as tolerance=."
            )
        elif (read := self._with_repairs([])) is None:
            self.unknown = (
                "The file does not run with the reference's results in place of those that are let pass."
            )
        elif self._wrong_in_floats(read)[1]:
            self._hide("Each operator that was found in the file is right by itself, but not their sum.")
        elif not self.accepted:
            self._judge_unmodified(real)

    def _judge_unmodified(self, real: Errors) -> None:
        case = self.case
        if case.lowered.is_quantized and self._blame_ranges():
            return
        is_modelled = case.lowered.is_quantized or case.flipped
        if self._beyond(real, case.errors(case.simulated.get) if is_modelled else {}):
            if not (case.lowered.is_quantized and self._blame_kernels(real)):
                self._hide(self._why_only_unmodified())
        elif max(real.values()) > HARMFUL and not self._blame_rounding(real) and max(real.values()) > RUINOUS:
            if (error := case.unpadded_error()) <= RUINOUS:
                self.notes.append(f"Without the padded positions, the error of the results is {error:.1e}.")
                return
            self.unknown = (
                f"Rounding explains each operator, but the error of the results is {error:.0%}, so nothing "
                "is left to judge. Keep the operators with the largest shares in a wider format."
            )

    def _hide(self, note: str) -> None:
        if (failure := self.case.noise.failure) is not None:
            self.unknown = f"The results differ, and the rounding noise could not be measured: {failure}"
        else:
            self.hidden = True
            self.notes.append(note)

    def _why_only_unmodified(self) -> str:
        case = self.case
        if not self._beyond(case.errors(case.file.results.__getitem__), {}):
            return (
                "The file agrees with the reference's tapped run, and its ordinary run gives something else, "
                "as torch's fused attention does at padded positions."
            )
        return (
            "With its values exposed, the file is right. So the fault lies in an optimisation of "
            f"{case.file.runner.name}, which exposing them prevents. Turn its optimisations off to check."
        )

    def _settle(self, blames: list[Blame], before: Errors, outputs: Tensors | None) -> Attempt | None:
        """Note the repair of these, which `outputs` come from. What is left is the error of the formats."""
        if outputs is None:
            return None
        items = [max(before, key=before.__getitem__)]
        after = self.case.errors(outputs.__getitem__)
        self.repaired = blames
        return Attempt([], items, largest(before, items), largest(after, items), True)

    def _blame_ranges(self) -> bool:
        case = self.case
        unfit = [(it, blame) for it, blame in activations.unfit_ranges(case) if not self._is_accepted(blame)]
        before = case.errors(case.simulated.get)
        # A quantizer gives one range to all the values that are only moved from one.
        groups = [
            [it for it in unfit if (it[0].low, it[0].high) == (first.low, first.high)]
            for first, _ in unfit[:_MOST_TRIED]
        ]
        groups.append(unfit)
        for alike in (it for at, it in enumerate(groups) if it and it not in groups[:at]):
            codes = {it.codes for it, _ in alike}
            graph = case.lower(lambda name: name not in codes).graph  # noqa: B023
            outputs = case.file.runner.values(graph, case.file.feeds, case.file.outputs.values())
            blames = sorted((blame for _, blame in alike), key=lambda it: it.segment.number)
            if (attempt := self._settle(blames, before, outputs)) is not None and attempt.removes:
                self.suspects, self.attempt = blames, attempt
                return True
        if unfit:
            self.notes.append(f"At {unfit[0][1].call.address}, without much harm: {unfit[0][1].cause.detail}")
        return False

    def _blame_kernels(self, real: Errors) -> bool:
        blames = list(activations.wrong_kernels(self.case))
        self.accepted = [it for it in blames if self._is_accepted(it)]
        self.suspects = [it for it in blames if it not in self.accepted]
        if self.suspects:
            outputs = repaired(self.case, [it.segment for it in blames], as_it_is=True)
            self.attempt = self._settle(self.suspects, real, outputs)
        return bool(blames)

    def _blame_rounding(self, real: Errors) -> bool:
        """In 16 bits, the rounding of a few operators may make most of a harmful error."""
        case = self.case
        if case.lowered.is_quantized or not is_narrow(case.dtype):
            return False
        ranked = sorted(self.effects, key=self.effects.__getitem__, reverse=True)[:4]
        cause = Cause(
            "precision",
            f"Rounding to {dtype_name(case.dtype)} here is what ruins the result.",
            MORE_PRECISION,
        )
        blames = [
            Blame(it, *principal(it), cause)
            for it in ranked
            if self.effects[it] >= self.effects[ranked[0]] / 30
        ]
        blames = [it for it in blames if not self._is_accepted(it)]
        attempt = (
            self._settle(blames, real, repaired(case, [it.segment for it in blames])) if blames else None
        )
        if attempt is not None and attempt.before >= FALL * attempt.after:
            self.suspects, self.attempt = blames, attempt
        return bool(self.suspects)

    def _name_first_bits(self) -> None:
        case = self.case
        for segment in case.segments:
            right = case.reference.store.get(segment.number)
            blame = Blame(
                segment, *principal(segment), Cause("bits", "Its result is the first to differ in any bit.")
            )
            if case.settings.selects(blame.call) and not is_same(case.actual(segment.match).to(right), right):
                self.suspects, self.hidden = [blame], False
                return
        self.hidden = True


def _repairs(blames: list[Blame]) -> Iterator[list[Blame]]:
    """Each of the first alone, then with those like it, and at last all together."""
    tried = []
    for first in blames[:_MOST_TRIED]:
        for chosen in ([first], [it for it in blames if it.is_like(first)]):
            if chosen not in tried:
                tried.append(chosen)
                yield chosen
    if blames not in tried:
        yield blames
