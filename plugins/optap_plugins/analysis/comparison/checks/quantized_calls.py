"""Match the candidate's quantized layers to the reference's calls, so that replays can use their formats."""

import math
from collections import defaultdict
from collections.abc import Iterator

import attrs
import torch

from optap_plugins.analysis.comparison.checks.pairing import Pair, prefix_lengths
from optap_plugins.analysis.comparison.distance import sample_of
from optap_plugins.analysis.comparison.formats.declared import WHOLE, DeclaredFormat
from optap_plugins.analysis.comparison.formats.reading import is_code_dtype, matrix_shape
from optap_plugins.analysis.comparison.runs.quantized import LOOKUPS, PRODUCTS, find_layers
from optap_plugins.analysis.comparison.runs.tape import CallKey, QuantizedLayer, Tape, TapeCall

_ALIKE = 0.7  # the cosine from which two weights are taken for one
_SAMPLE = 256


@attrs.define(eq=False)
class QuantizedCall:
    """A call of the reference whose weight the candidate has in a format that is known.

    `Replay` and `Noise` run such a call on `operands`.
    """

    call: TapeCall
    place: int
    """That of the weight among the call's inputs."""
    layer: QuantizedLayer
    is_transposed: bool = False
    first_row: int | None = None
    """If the candidate has fused this weight with others, where it begins."""
    peak: float | None = None
    """The largest magnitude among those."""
    is_trusted: bool = True
    """Whether the candidate's own weight may be used. If not, the reference's is quantized afresh."""

    @property
    def format(self) -> DeclaredFormat:
        format = self.layer.weight.format
        assert format is not None
        return format.transposed() if self.is_transposed else format

    @property
    def is_decoded(self) -> bool:
        return self.is_trusted and self.layer.weight.decode is not None

    @property
    def is_noisy(self) -> bool:
        """Whether a replay has errors of the candidate's size, but not the same ones."""
        return not self.is_decoded or self.layer.weight.activations is not None

    def as_matrix(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.reshape(matrix_shape(weight.shape, is_convolution=self.call.op.startswith("conv")))

    def decoded(self, like: torch.Tensor) -> torch.Tensor:
        """The candidate's weight, with the shape and the device of the reference's."""
        assert self.layer.weight.decode is not None
        weight = self.layer.weight.decode().detach()
        if self.first_row is not None:
            weight = weight[self.first_row : self.first_row + len(like)]
        return (weight.T if self.is_transposed else weight).to(like.device)

    def scaled(self, weight: torch.Tensor) -> torch.Tensor:
        """The reference's weight, as the candidate should have had it before it was quantized."""
        scale = self.layer.weight.input_scale
        return weight if scale is None else weight / scale.to(weight)

    def operands(self, inputs: list[torch.Tensor], variant: int | None) -> list[torch.Tensor]:
        """The call's inputs as the candidate has them. Gradients pass straight through.

        Without a `variant`, only what is known exactly is changed. With one, the rest is rounded too.
        """
        inputs, weight = list(inputs), self.layer.weight
        right = inputs[self.place]
        if not self.is_decoded and variant is None:
            return inputs
        if self.is_decoded:
            new = self.decoded(right)
        else:
            new = self.format.quantize(self.as_matrix(self.scaled(right)), variant or 0, self.peak)
        inputs[self.place] = _straight_through(right, new)
        if PRODUCTS.fullmatch(self.call.op):
            at = self.place - 1 if self.place else 1
            other = (
                inputs[at] if weight.input_scale is None else inputs[at] * weight.input_scale.to(inputs[at])
            )
            if weight.activations is not None and variant is not None and other.numel():
                rows = other.reshape(-1, other.shape[-1])
                other = _straight_through(other, weight.activations.quantize(rows, variant))
            inputs[at] = other
        return inputs


def _straight_through(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    new = new.reshape(old.shape).to(old.dtype)
    return new + (old - old.detach()) if old.requires_grad else new


class Quantization:
    """The quantized layers of one candidate, and the reference's calls that they stand for."""

    def __init__(self, reference: Tape, candidate: Tape) -> None:
        self._reference, self._candidate = reference, candidate
        self.layers = find_layers(candidate)
        self.calls: dict[CallKey, QuantizedCall] = {}
        if not self.layers:
            return
        # What the reference has quantized too is compared as any other call is.
        shared = {(reference.calls[it.call].key, it.weight.describe()) for it in find_layers(reference)}
        self.layers = [it for it in self.layers if (self.call_of(it).key, it.weight.describe()) not in shared]
        self._free = dict(_weighted_calls(reference))
        self._match([it for it in self.layers if it.weight.format is not None])
        self._forget_codes()

    def call_of(self, layer: QuantizedLayer) -> TapeCall:
        return self._candidate.calls[layer.call]

    @property
    def unread(self) -> list[QuantizedLayer]:
        """Those without a format, or without a weight of the reference to apply it to."""
        matched = {it.layer for it in self.calls.values()}
        return [it for it in self.layers if it not in matched]

    def _forget_codes(self) -> None:
        """Scaled float8 is no precision that the model computes in, so it must not widen any limit."""
        tape = self._candidate
        modules = {self.call_of(it).module for it in self.layers if it.weight.activations}
        steps = {number for it in self.layers for number in it.steps}
        for call in tape.calls:
            for number in (
                (*call.inputs, *call.outputs) if call.number in steps or call.module in modules else ()
            ):
                if is_code_dtype((value := tape.values[number]).narrowest) and value.is_float:
                    value.narrowest = torch.float32 if is_code_dtype(value.dtype) else value.dtype
        if tape.dtype is not None and is_code_dtype(tape.dtype):
            tape.dtype = None

    def _weight(self, call: TapeCall) -> torch.Tensor:
        return self._reference.store.get(call.inputs[self._free[call]])

    def _shape(self, call: TapeCall) -> tuple[int, ...]:
        return self._reference.values[call.inputs[self._free[call]]].shape

    def _match(self, layers: list[QuantizedLayer]) -> None:
        """By name; then by values; and a weight that is like none of the reference's, by its turn."""
        sides = [{call.module for call in tape.calls} for tape in (self._reference, self._candidate)]
        prefixes = prefix_lengths(*sides)

        def name(call: TapeCall, side: int) -> object:
            return tuple(call.module.split(".")[prefixes[side] :]), call.forward, call.visit

        named, shaped = defaultdict(list), defaultdict(list)
        for call in self._free:
            named[name(call, 0)].append(call)
            shaped[tuple(sorted(self._shape(call)))].append(call)
        for by in ("name", "values", "fusion", "name and turn", "turn"):
            matched = {it.layer for it in self.calls.values()}
            for layer in (it for it in layers if it not in matched):
                theirs = self.call_of(layer)
                if by == "fusion":
                    self._match_fused(layer)
                    continue
                calls = named[name(theirs, 1)] if "name" in by else shaped[tuple(sorted(layer.weight.shape))]
                is_lookup = "embedding" in theirs.op or theirs.op in LOOKUPS
                calls = [it for it in calls if it in self._free and (it.op in LOOKUPS) == is_lookup]
                if options := [(it, turned) for it in calls for turned in self._turns(it, layer)]:
                    self._choose(layer, options, by)

    def _turns(self, call: TapeCall, layer: QuantizedLayer) -> list[bool]:
        """Whether the weight may be taken as transposed, the likelier first. One operator has one layout."""
        shape, theirs = self._shape(call), self.call_of(layer)
        is_linear = [("linear" in it.op or "embedding" in it.op or it.op in LOOKUPS) for it in (call, theirs)]
        turned = is_linear[0] != is_linear[1]
        options = [turned, not turned] if "einsum" in (call.op, theirs.op) else [turned]
        return [
            it
            for it in options
            if layer.weight.shape == (shape[::-1] if it else shape) and (len(shape) == 2 or not it)
        ]

    def _choose(self, layer: QuantizedLayer, options: list[tuple[TapeCall, bool]], by: str) -> None:
        call, turned = options[0]
        if by == "values" or (by == "name" and len(options) > 1):
            if layer.weight.decode is None:
                return
            decoded = layer.weight.decode()
            samples = {
                turn: sample_of(decoded.T if turn else decoded, _SAMPLE) for turn in {it for _, it in options}
            }
            cosines = [_cosine(samples[turn], sample_of(self._weight(it), _SAMPLE)) for it, turn in options]
            if not max(cosines) > _ALIKE:
                return
            call, turned = options[cosines.index(max(cosines))]
        self.calls[call.key] = QuantizedCall(call, self._free.pop(call), layer, turned)

    def _match_fused(self, layer: QuantizedLayer) -> None:
        """One weight of the candidate's may be several of the reference's, one below the other."""
        weight = layer.weight
        if weight.decode is None or len(weight.shape) != 2 or "linear" not in self.call_of(layer).op:
            return
        calls = [it for it in self._free if it.op == "linear" and self._shape(it)[1:] == weight.shape[1:]]
        if not (calls := [it for it in calls if len(self._weight(it)) < weight.shape[0]]):
            return
        decoded, found, start = weight.decode(), {}, 0
        while start < len(decoded):
            fitting = [it for it in calls if it not in found and start + self._shape(it)[0] <= len(decoded)]
            cosines = {
                it: _cosine(
                    *(
                        sample_of(w, _SAMPLE)
                        for w in (decoded[start:][: self._shape(it)[0]], self._weight(it))
                    )
                )
                for it in fitting
            }
            if not max(cosines.values(), default=0.0) > _ALIKE:
                return
            found[call := max(cosines, key=cosines.__getitem__)] = start
            start += self._shape(call)[0]
        assert weight.format is not None
        if weight.format.block[0] == 1 or weight.format.block == (WHOLE, WHOLE):
            peak = max(float(self._weight(it).abs().max()) for it in found)
            for call, row in found.items():
                self.calls[call.key] = QuantizedCall(call, self._free.pop(call), layer, False, row, peak)

    def _whole(self, reference: Tape) -> Iterator[tuple[TapeCall, QuantizedCall]]:
        """The calls of a tape of the reference whose result is that of a whole layer."""
        for call in reference.calls if self.calls else ():
            if (found := self.calls.get(call.key)) is not None and found.first_row is None:
                yield call, found

    def _result(self, call: TapeCall, found: QuantizedCall) -> int | None:
        """The layer's value that stands for the call's result: without the bias, if the call has none."""
        tape, layer = self._candidate, found.layer
        last = tape.calls[layer.steps[-1]]
        result = layer.result
        if last.op in ("add", "add_") and len(call.inputs) < 3:
            result = tape.calls[layer.steps[-2]].outputs[0]
        has_bias = len(self.call_of(layer).inputs) > 2 or layer.operand is None or last.op in ("add", "add_")
        sizes = (
            math.prod(self._reference.values[found.call.outputs[0]].shape),
            math.prod(tape.values[result].shape),
        )
        is_whole = has_bias or len(call.inputs) < 3 or call.op == self.call_of(layer).op
        return (
            result
            if is_whole and sizes[0] == sizes[1] and not self._adds_later(call, result, has_bias)
            else None
        )

    def _adds_later(self, call: TapeCall, result: int, has_bias: bool) -> bool:
        """Whether the candidate adds in a call of its own the bias that the reference's call has."""
        tape = self._candidate
        maker = tape.producer(result)
        later = (
            tape.calls[maker.number + 1 : maker.number + 4]
            if maker and not has_bias and len(call.inputs) > 2
            else []
        )
        return any(it.op in ("add", "add_") and any(tape.root(n).is_state for n in it.inputs) for it in later)

    def links(self, reference: Tape) -> list[tuple[int, int]]:
        """Values of both sides that correspond, from which the pairing can go on."""
        found = []
        for call, it in self._whole(reference):
            if (result := self._result(call, it)) is not None:
                found.append((call.outputs[0], result))
            theirs = [n for n in self.call_of(it.layer).inputs if n != it.layer.operand]
            if (
                PRODUCTS.fullmatch(call.op)
                and theirs
                and (it.layer.operand is None or not it.layer.weight.activations)
            ):
                ours = call.inputs[it.place - 1 if it.place else 1]
                found += [
                    (ours, n)
                    for n in theirs
                    if self._candidate.values[n].shape == reference.values[ours].shape
                ][:1]
        return found

    def paired(self, reference: Tape, pairs: list[Pair]) -> list[Pair]:
        """`pairs`, with each layer that takes other calls than the reference's as one pair of results."""
        tape = self._candidate
        known = {it.reference: it for it in pairs}
        steps = {tape.calls[number] for layer in self.layers for number in layer.steps}
        kept = {it.reference: it for it in pairs if it.candidate not in steps}
        for layer in self.layers:
            theirs = self.call_of(layer)
            if len(layer.steps) == 1 and layer.operand is not None:
                kept |= {ours: it for ours, it in known.items() if it.candidate is theirs}
        for call, found in self._whole(reference):
            is_direct = call in kept and kept[call].candidate is self.call_of(found.layer)
            if not is_direct:
                kept.pop(call, None)
                if (result := self._result(call, found)) is not None and (last := tape.producer(result)):
                    kept[call] = Pair(call, last, None)
        taken = {it.candidate: it for it in kept.values()}
        return sorted(taken.values(), key=lambda it: it.reference.number) if self.layers else pairs


def _weighted_calls(tape: Tape) -> Iterator[tuple[TapeCall, int]]:
    """The products and lookups, each with the place of its weight."""
    weights = {number for number in tape.state() if tape.values[number].dtype.is_floating_point}
    for call in tape.calls:
        places = [at for at, it in enumerate(call.inputs) if it in weights and len(tape.values[it].shape) > 1]
        if not places:
            continue
        is_table = (
            call.op in LOOKUPS
            and len(call.inputs) > 1
            and len(tape.values[call.inputs[places[0]]].shape) == 2
        )
        if PRODUCTS.fullmatch(call.op) or is_table:
            if tape.store.has_plain(call.inputs[places[-1]]):
                yield call, places[-1]
        elif not call.computes and places[0] == 0:
            weights.update(call.outputs)


def _cosine(a: torch.Tensor, b: torch.Tensor) -> float:
    return float(torch.cosine_similarity(a.cpu().double(), b.cpu().double(), dim=0, eps=1e-300).nan_to_num(0))
