"""Set up replays: which of the reference's calls run, and on whose values."""

import functools
from collections.abc import Container, Mapping

import attrs
import torch

from optap_plugins.analysis.comparison.distance import worst
from optap_plugins.analysis.comparison.judging import floor_of
from optap_plugins.analysis.comparison.replay import Replay, ReplayInput
from optap_plugins.analysis.comparison.tape import Tape, TapeCall, unit


@functools.cache
def usable(device: str) -> torch.device:
    """That device if this machine has it, else the host."""
    try:
        return torch.empty(0, device=device).device
    except Exception:  # torch raises a different type for each kind of missing device
        return torch.device("cpu")


@attrs.frozen
class ReplayBuilder:
    reference: Tape
    candidate: Tape
    anchors: Mapping[int, int]
    """The candidate's counterpart of each of the reference's values that has one."""
    judged: Container[int] = ()
    """The results of the candidate's paired calls."""

    def direct(self, ours: TapeCall, theirs: TapeCall, *, follow_sizes: bool = False) -> Replay | None:
        """The reference's operator, parameters and options on the inputs of the candidate's call."""
        reference, candidate = self.reference, self.candidate
        if not candidate.knows_inputs or len(ours.inputs) != len(theirs.inputs):
            return None
        dtypes = [candidate.values[number].dtype for number in theirs.outputs]
        given = {}
        for place, (a, b) in enumerate(zip(ours.inputs, theirs.inputs, strict=True)):
            value, other = reference.values[a], candidate.values[b]
            # Autocast rounds the inputs of the operators that it runs in its dtype.
            rounds = dtypes[0] == theirs.autocast and not theirs.is_cast and other.dtype.is_floating_point
            device = usable(other.device)
            if self._is_own(a, b) or b not in candidate.store:
                if not (value.dtype.is_floating_point and other.dtype.is_floating_point):
                    given[place] = ReplayInput(reference.store.get(a), value.dtype, value.dtype, device, True)
                    continue
                narrowest = max(other.narrowest, dtypes[0], key=unit) if rounds else other.narrowest
                doubt = 0.0 if value.narrowest == narrowest else unit(value.narrowest)
                fragile = reference.root(a).origin == "buffer"
                given[place] = ReplayInput(
                    reference.store.get(a), other.dtype, narrowest, device, fragile, doubt
                )
            else:
                narrowest = dtypes[0] if rounds else other.dtype
                fragile = ours.op in ("batch_norm", "instance_norm")
                given[place] = ReplayInput(candidate.store.get(b), other.dtype, narrowest, device, fragile)
                follow_sizes |= value.shape != other.shape
        call = attrs.evolve(ours, inputs=list(given))
        return Replay([call], given, theirs, dtypes, self._device(theirs), follow_sizes=follow_sizes)

    def segment(self, ours: TapeCall, theirs: TapeCall, working: torch.dtype) -> Replay | None:
        """The reference's calls from the nearest values that have counterparts, up to and with `ours`."""
        reference, candidate = self.reference, self.candidate
        calls = [*reference.ancestors(ours.inputs, self.is_anchored), ours]
        made = {number for call in calls[:-1] for number in call.outputs}
        given = {}
        for number in {number for call in calls for number in call.inputs}:
            value = reference.values[number]
            anchor = self.anchors.get(number, self.anchors.get(value.root))
            if anchor is None and number in made:
                continue
            store, at = (reference.store, number) if anchor is None else (candidate.store, anchor)
            if not store.has_plain(at):
                return None
            tensor = store.get(at)
            # What the reference keeps on the host, such as the lengths of packed sequences, stays there.
            stays = value.device == "cpu" != reference.values[ours.outputs[0]].device
            device = torch.device("cpu") if stays else self._device(theirs)
            doubt = unit(value.narrowest) if anchor is None else 0.0
            given[number] = ReplayInput(
                tensor, tensor.dtype, tensor.dtype, device, value.origin == "buffer", doubt
            )
        dtypes = [candidate.values[number].dtype for number in theirs.outputs]
        return Replay(calls, given, theirs, dtypes, self._device(theirs), working)

    def is_anchored(self, number: int) -> bool:
        return number in self.anchors or self.reference.values[number].root in self.anchors

    def is_blind(self, replay: Replay) -> bool:
        """Whether a segment starts from an activation of the reference's, for lack of the candidate's."""
        unseen = (number for number in replay.given if self.reference.root(number).origin == "unseen")
        return not all(map(self.is_anchored, unseen))

    def repeats(self, call: TapeCall) -> bool:
        """Whether the reference's call gives its recorded results again. If not, replays prove nothing."""
        reference = self.reference
        replay = ReplayBuilder(reference, reference, {}).direct(call, call)
        try:
            assert replay is not None
            error = worst(replay.run("control"), reference.tensors(call.outputs))
        except Exception:
            return False
        return error is not None and error.rel_l2 <= 4 * max(map(floor_of, replay.dtypes))

    def _is_own(self, ours: int, theirs: int) -> bool:
        """Whether it is the reference's parameter or buffer, or a cast of one that has not been judged."""
        return self.reference.root(ours).is_state and theirs not in self.judged

    def _device(self, theirs: TapeCall) -> torch.device:
        return usable(self.candidate.values[theirs.outputs[0]].device)
