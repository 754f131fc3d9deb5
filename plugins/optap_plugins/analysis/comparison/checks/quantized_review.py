"""The second half of checking a quantized layer: is its error what its format explains?

The first half, `judge`, has run the reference's operator on the candidate's own decoded weight.
"""

import math

import attrs
import torch

from optap_plugins.analysis.comparison.checks.causes import Cause, evidence
from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.analysis.comparison.checks.judging import attempt, floor_of, shaped_like
from optap_plugins.analysis.comparison.checks.quantized_calls import Quantization, QuantizedCall
from optap_plugins.analysis.comparison.checks.suspects import Suspect
from optap_plugins.analysis.comparison.formats.declared import WHOLE
from optap_plugins.analysis.comparison.formats.weight_errors import WeightFault, weight_fault
from optap_plugins.analysis.comparison.runs.tape import QuantizedLayer, TapeCall, coarsest, unit

UNREAD = "unread"
"""The reason of a suspect that may be no more than a format which could not be read."""
_REQUANTIZE = (
    "Quantize this layer again from the reference's weight, and check how its scales are made and loaded."
)
_CHECK_KERNEL = (
    "Check the bias, how the kernel unpacks and scales the weight, and how it rounds the activations."
)
_SIMILAR = 1.5
_SIGMAS = 6.0


@attrs.define(eq=False)
class Review:
    """What `review` has found. `Case` holds it."""

    quantization: Quantization
    healthy: dict[Check, list[QuantizedCall]] = attrs.Factory(dict)
    """The checks that have passed, with the formats that explain their error."""
    faults: dict[Check, tuple[TapeCall, Cause]] = attrs.Factory(dict)

    def suspects(self) -> list[Suspect]:
        found: dict[TapeCall, Suspect] = {}
        for check, (call, cause) in self.faults.items():
            found.setdefault(call, Suspect(call, cause, [], check.judgement)).checks.append(check)
        return list(found.values())


def review(quantization: Quantization, checks: list[Check], *, configured: bool) -> Review:
    """Fail the checks whose weights are wrong, and say why those of quantized layers have failed."""
    found = Review(quantization)
    unread = {layer.call: layer for layer in quantization.unread}
    known: dict[object, WeightFault | None] = {}
    for check in checks if quantization.layers else ():
        calls = [it for call in check.replay.calls if (it := quantization.calls.get(call.key))]
        if layer := next((unread[it.number] for it in check.theirs if it.number in unread), None):
            if check.judgement.failure == "error":
                found.faults[check] = quantization.call_of(layer), _unread_cause(layer)
            continue
        if not calls or check.judgement.unchecked:
            continue
        theirs = quantization.call_of(calls[-1].layer)
        if check.pair is not None and check.pair.reference.key == calls[-1].call.key:
            check.pair = attrs.evolve(check.pair, candidate=theirs)
        fault = _wrong_weight(quantization, check, calls, known)
        if fault is None and check.judgement.failure in (None, "error"):
            cause = _wrong_results(check, calls, configured)
            fault = None if cause is None else (theirs, cause)
        if fault is not None:
            found.faults[check] = fault
            failure = check.judgement.failure or "error"
            check.judgement = attrs.evolve(check.judgement, failure=failure, is_control=False)
        elif check.judgement.passed:
            found.healthy[check] = calls
    return found


def _unread_cause(layer: QuantizedLayer) -> Cause:
    weight = layer.weight
    why = f"the format of {weight.name} ({weight.kind}) could not be read"
    if weight.format is not None:
        why = f"{weight.name}, in {weight.format}, has the shape of none of the reference's weights"
    return Cause(UNREAD, why, _REQUANTIZE)


def _wrong_weight(
    quantization: Quantization,
    check: Check,
    calls: list[QuantizedCall],
    known: dict[object, WeightFault | None],
) -> tuple[TapeCall, Cause] | None:
    reference = check.replay.reference
    for call in calls:
        if call.layer.weight.decode is None:
            continue
        ours = next(it for it in check.replay.calls if it.key == call.call.key)
        # A layer in a loop has one weight, unless the example picks a part of it.
        is_whole = reference.root(ours.inputs[call.place]).is_state and ours.op != "embedding"
        key = (reference.root(ours.inputs[call.place]).root, call.layer.weight.name) if is_whole else call
        if key not in known:
            known[key] = _weight_fault(check, call, ours)
        if (fault := known[key]) is None:
            continue
        call.is_trusted = False
        results = _Results.of(check, calls)
        if not fault.is_sure and results is not None and results.is_similar():
            call.is_trusted = True
            continue
        if results is not None:
            check.judgement = attrs.evolve(check.judgement, explained=results.explained)
        cause = Cause("weight", f"{call.layer.weight.name} {fault.how}", _REQUANTIZE)
        return quantization.call_of(call.layer), cause
    return None


def _weight_fault(check: Check, call: QuantizedCall, ours: TapeCall) -> WeightFault | None:
    reference, candidate = check.replay.reference, check.replay.candidate
    right = reference.store.get(ours.inputs[call.place])
    decoded = call.decoded(right)
    theirs = (
        candidate.values[n].narrowest for it in check.theirs for n in it.inputs if candidate.root(n).is_state
    )
    rounding = unit(coarsest((decoded.dtype, right.dtype, *theirs)))
    decoded, right = call.as_matrix(decoded), call.as_matrix(call.scaled(right))
    fault = weight_fault(decoded, right, call.format, rounding, call.peak)
    if fault is not None and ours.op == "embedding" and call.format.block[0] in (1, WHOLE):
        # As for any other table, a row that the example does not look up is no part of the verdict.
        rows = reference.store.get(ours.inputs[0]).unique().to(right.device)
        if not weight_fault(decoded[rows], right[rows], call.format, rounding, float(right.abs().max())):
            return None
    return fault


def _wrong_results(check: Check, calls: list[QuantizedCall], configured: bool) -> Cause | None:
    """For a layer whose weight is right, or cannot be seen. None also where other calls may be at fault."""
    replay, call = check.replay, calls[-1]
    is_alone = len(calls) == 1 and all(it.key == call.call.key or not it.computes for it in replay.calls)
    has_failed, weight = check.judgement.failure is not None, call.layer.weight
    if check.is_direct and check.pair is not None and (has_failed or not check.judgement.is_control):
        cause = evidence(replay.reference, replay.candidate, check.pair, sure=True)
        if cause is not None:
            return cause
    if has_failed and not (is_alone and _is_only(check, call)):
        return None
    if not (has_failed or any(it.is_noisy for it in calls)) or (results := _Results.of(check, calls)) is None:
        return None
    how = results.systematic() or ("are further off than the format explains" if has_failed else None)
    if how is None:
        return None
    if configured:
        return Cause("config", "The config changes what it computes.")
    if not call.is_decoded:
        return Cause(
            "weight", f"Its results {how}. {weight.name} is in {weight.describe(call.format)}.", _REQUANTIZE
        )
    detail = f"{weight.name} is the reference's in {weight.describe(call.format)}, and yet the results {how}."
    return Cause("weight" if "bias" in how else "kernel", detail, _CHECK_KERNEL)


def _is_only(check: Check, call: QuantizedCall) -> bool:
    """Whether the candidate's side of the check does nothing but this layer."""
    theirs = check.replay.candidate.calls[call.layer.call]
    rounds_input = call.layer.weight.activations is not None and call.layer.operand is not None
    return all(
        it.number in call.layer.steps or not it.computes or (rounds_input and it.module == theirs.module)
        for it in check.theirs
    )


@attrs.frozen(eq=False)
class _Results:
    """The error of a check's result, beside those of replays that round as the formats do.

    Each tensor has a row for each token, and a column for each channel.
    """

    centre: torch.Tensor
    error: torch.Tensor
    samples: list[torch.Tensor]
    floor: float
    """The relative error that the dtype alone may make."""
    spread: torch.Tensor | float
    """How large each channel's weights are, beside a typical channel's."""
    shrinks: bool
    """Whether the error includes that of a weight, which may have been clipped."""

    @classmethod
    def of(cls, check: Check, calls: list[QuantizedCall]) -> "_Results | None":
        replay = check.replay
        got = replay.candidate.tensors(check.got)
        is_noisy = any(it.is_noisy for it in calls)
        runs = [attempt(replay, "rounded", seed) for seed in ((0, 1, 2) if is_noisy else (0, 1))]
        shaped = [shaped_like(it, got)[0] for it in runs if not isinstance(it, Exception)]
        if len(shaped) < len(runs) or shaped[0].shape != got[0].shape or not got[0].numel():
            return None
        axis = 1 if replay.calls[-1].op.startswith("conv") else -1

        def as_rows(tensor: torch.Tensor) -> torch.Tensor:
            tensor = torch.atleast_1d(tensor).movedim(axis, -1)
            return tensor.reshape(-1, tensor.shape[-1]).to(shaped[0].device, torch.float32)

        centre = as_rows(shaped[0])
        errors = [(as_rows(it) - centre).nan_to_num_(0, 0, 0) for it in (got[0], *shaped[1:])]
        last = next(it for it in replay.calls if it.key == calls[-1].call.key)
        weight = calls[-1].as_matrix(replay.reference.store.get(last.inputs[calls[-1].place]))
        by = int(last.op == "linear" or axis == 1)
        peaks = torch.maximum(weight.amax(by), -weight.amin(by)).to(centre)
        fits = len(peaks) == centre.shape[1] and last.op != "embedding"
        spread = (peaks / peaks.square().mean().sqrt()).nan_to_num(1).clamp(min=1) if fits else 1.0
        shrinks = not all(it.is_decoded for it in calls)
        return cls(centre.nan_to_num(0, 0, 0), errors[0], errors[1:], floor_of(replay.dtype), spread, shrinks)

    @property
    def _noise(self) -> float:
        size = float(self.centre.norm())
        return math.hypot(max(float(it.norm()) for it in self.samples), self.floor * size)

    @property
    def explained(self) -> float:
        return _SIMILAR * self._noise / (float(self.centre.norm()) or math.inf)

    def is_similar(self) -> bool:
        """Whether the error is no larger than plain rounding to the formats gives, in any channel."""
        margin = _SIMILAR + 4 / math.sqrt(self.error.numel())
        return float(self.error.norm()) <= margin * self._noise and not self._wrong_channels().any()

    def _wrong_channels(self) -> torch.Tensor:
        own = torch.stack([it.norm(dim=0) for it in self.samples]).amax(0)
        typical = self._noise / math.sqrt(self.centre.shape[1]) * self.spread
        limit = _SIGMAS * own.clamp(min=typical) + 4 * self.floor * self.centre.norm(dim=0)
        wrong: torch.Tensor = self.error.norm(dim=0) > limit
        return wrong

    def systematic(self) -> str | None:
        """How the error stands out from noise of its size, as the rest of a sentence about the results."""
        squares = float(self.centre.square().sum()) or math.inf
        rest = self.error - self.error.mean(0)
        is_large = float(self.error.norm()) > 2 * self._noise
        if (
            is_large
            and len(rest) > 1
            and float(rest.norm()) < min(1.5 * self._noise, float(self.error.norm()) / 2)
        ):
            return "are off by one vector in every row, as with a wrong bias"
        slope = float((self.error * self.centre).sum()) / squares
        left = (self.error - slope * self.centre).mul_(self.centre)
        # The errors of one channel go together, and so do those of one token.
        sigma = max(float(left.sum(axis).norm()) for axis in (0, 1)) / squares
        sigma = max(sigma, self._noise / math.sqrt(squares * self.error.numel()))
        chance = max(abs(float((it * self.centre).sum())) for it in self.samples) / squares
        bias = (3 if self.shrinks and slope < 0 else 1) * self._noise**2 / squares + 2 * self.floor
        if abs(slope) > max(_SIGMAS * sigma, 3 * chance) + bias:
            return f"are {1 + slope:.3g} times the reference's, as with a wrong scale"
        if 0 < len(wrong := self._wrong_channels().nonzero()) <= self.error.shape[1] / 2:
            more = f" and {len(wrong) - 1:,} more" if len(wrong) > 1 else ""
            return f"are wrong in channel {int(wrong[0])}{more}"
        return None
