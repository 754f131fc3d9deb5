"""Find the reference's weights among a file's constants by their values, and say how a pair differs.

A file may hold a weight transposed, joined to others, cut in parts, or with a batch norm folded in.
"""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeAlias

import attrs
import torch

from optap_plugins.analysis.comparison.checks.weights import difference, is_rearrangement
from optap_plugins.analysis.comparison.distance import sample_of
from optap_plugins.analysis.comparison.formats.declared import WHOLE, DeclaredFormat
from optap_plugins.analysis.comparison.formats.weight_errors import WeightFault, weight_fault
from optap_plugins.analysis.comparison.onnx_file.decoding import QuantizedConstant
from optap_plugins.analysis.comparison.onnx_file.graph import Node
from optap_plugins.analysis.comparison.onnx_file.lowering import Lowered
from optap_plugins.analysis.comparison.onnx_file.values import sampled_error, without_masks
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall, unit

Substitutes: TypeAlias = dict[tuple[TapeCall, int], torch.Tensor]
"""For a call of the reference and one of its values, the tensor that it is to read in that one's place."""
_Part: TypeAlias = tuple[int, int, int] | None
"""An axis, a start and a length; or all of a matrix."""

_MOST_PARTS = 12
_SAMPLES = 128
_FOLDING = 2e-5  # how much the exporter's arithmetic on constants may round


@attrs.frozen(eq=False)
class Weight:
    """A tensor that a call of the reference reads, and that does not depend on the example."""

    call: TapeCall
    number: int | None
    """Its value on the tape. None for the bias that folding a batch norm gives."""
    name: str
    tensor: torch.Tensor
    """As a file would hold it: times the `factors`."""
    factors: torch.Tensor | None = None
    is_parameter: bool = False


@attrs.frozen(eq=False)
class Constant:
    """A float constant of the graph, as one node reads it."""

    node: Node
    name: str
    tensor: torch.Tensor
    quantized: QuantizedConstant | None


def weights_of(
    tape: Tape, calls: Sequence[TapeCall], varying: Collection[int], *, folded: bool | None
) -> list[Weight]:
    """Those of these calls. `folded` says whether the file has folded batch norms; None if it may have."""
    found, replaced = [], set()
    for norm in (it for it in calls if it.op == "batch_norm" and folded is not False):
        if (call := tape.producer(norm.inputs[0])) in calls and (pair := _folded(tape, call, norm)):
            found += pair
            replaced |= {call, norm} if folded else set()
    # What the calls make of a weight comes first, as a file often holds that.
    for call in sorted(calls, key=lambda it: it.outputs[0] not in varying):
        for number in dict.fromkeys(call.inputs) if call not in replaced else ():
            value, root = tape.values[number], tape.root(number)
            is_fixed = value.is_state or (number not in varying and call.outputs[0] in varying)
            if is_fixed and value.dtype.is_floating_point and tape.store.has_plain(number):
                name, tensor = root.name or f"an input of {call.address}", tape.store.get(number)
                found.append(Weight(call, number, name, tensor, is_parameter=root.origin == "parameter"))
    return [it for it in found if it.tensor.numel() > 1]


def _folded(tape: Tape, call: TapeCall | None, norm: TapeCall) -> list[Weight]:
    """The weight and the bias of `call` with the batch norm that follows it in them."""
    if call is None or norm.captured is None or not (call.op.startswith("conv") or call.op == "linear"):
        return []
    if len(call.inputs) < 2 or not tape.has_plain([*call.inputs, *norm.inputs]):
        return []
    shape, (weight, *bias) = tape.values[norm.inputs[0]].shape, tape.tensors(call.inputs[1:])
    axis = int("transpose" in call.op)
    if weight.shape[axis] != shape[1]:
        return []
    probe = torch.arange(2.0).reshape(2, *[1] * (len(shape) - 1)).expand(2, shape[1], *[1] * (len(shape) - 2))
    inputs = [probe, *tape.tensors(norm.inputs[1:])]
    shift, one = norm.captured.replay(inputs, dtype=torch.float64, device="cpu").flatten(1)
    factors = (one - shift).reshape([-1 if at == axis else 1 for at in range(weight.dim())]).float()
    shift = shift + (one - shift) * (bias[0].to(shift) if bias else 0)
    name = f"{tape.root(call.inputs[1]).name} with {norm.module} folded in"
    return [
        Weight(call, call.inputs[1], name, weight.cpu() * factors, factors, is_parameter=True),
        Weight(call, None, f"the bias with {norm.module} folded in", shift.float()),
    ]


def constants_of(lowered: Lowered, nodes: Iterable[Node], *, only_quantized: bool = False) -> list[Constant]:
    found, scales = [], {name for it in lowered.constants.values() for name in it.names[1:]}
    for node in (it for it in nodes if it.op != "Identity"):
        for name in (it for it in map(lowered.graph.source, node.proto.input) if it not in scales):
            if (quantized := lowered.constants.get(name)) is not None:
                found.append(Constant(node, name, _decoded(lowered, name), quantized))
            elif not only_quantized and (tensor := lowered.graph.constant(name)) is not None:
                found += [Constant(node, name, tensor, None)] * tensor.is_floating_point()
    return [it for it in found if it.tensor.numel() > 1]


def _decoded(lowered: Lowered, name: str) -> torch.Tensor:
    quantized, stored = lowered.constants[name], lowered.graph.constant(name)
    return stored if stored is not None and lowered.steps[name] is quantized.scales else quantized.decoded()


def _matrix(tensor: torch.Tensor) -> torch.Tensor:
    """A row for each filter or output. A vector is one column."""
    sizes = [it for it in tensor.shape if it != 1]
    return tensor.reshape(sizes[0] if sizes else 1, -1)


def _cut(matrix: torch.Tensor, part: _Part) -> torch.Tensor:
    return matrix if part is None else matrix.narrow(*part)


@attrs.frozen(eq=False, slots=False)
class WeightPair:
    """A weight and the constant that stands for it, or a part of one and the whole of the other."""

    weight: Weight
    constant: Constant
    is_transposed: bool
    our_part: _Part
    their_part: _Part

    @property
    def right(self) -> torch.Tensor:
        return _cut(_matrix(self.weight.tensor), self.our_part)

    @property
    def got(self) -> torch.Tensor:
        return self._aligned(self.constant.tensor)

    def _aligned(self, tensor: torch.Tensor) -> torch.Tensor:
        matrix = _matrix(tensor)
        return _cut(matrix.T if self.is_transposed else matrix, self.their_part)

    @functools.cached_property
    def rough_error(self) -> float:
        return sampled_error(*(without_masks(sample_of(it, _SAMPLES)) for it in (self.got, self.right)))

    @functools.cached_property
    def format(self) -> DeclaredFormat | None:
        """That of a quantized matrix, with rows and columns as the reference has them."""
        if (quantized := self.constant.quantized) is None or 1 in self.right.shape or quantized.bits > 16:
            return None
        axes = [(a, b) for a, b in zip(quantized.block, quantized.centred.shape, strict=True) if b != 1]
        rows, columns = (WHOLE if size >= whole else size for size, whole in (axes[0], axes[-1]))
        block = rows, columns if len(axes) == 2 else WHOLE
        format = DeclaredFormat(f"int{quantized.bits}", block, quantized.has_zero_points)
        return format.transposed() if self.is_transposed else format

    @functools.cached_property
    def fault(self) -> WeightFault | None:
        """How the constant differs by more than its dtype or its format explains."""
        got, right = self.got, self.right.cpu()
        rounding = max(_FOLDING, 2 * unit(got.dtype), 2 * unit(right.dtype))
        if (quantized := self.constant.quantized) is None:
            # Converters to float16 move the smallest numbers away from zero.
            slack = rounding * right.abs() + max(
                _FOLDING * float(right.abs().mean()), 2e-7 * (got.itemsize == 2)
            )
            if bool(((got - right).abs() <= slack).all()):
                return None
            is_rearranged = is_rearrangement([got], [right]) and not torch.equal(got, right.T)
            if self.constant.node.op.endswith(("LSTM", "GRU")):  # ONNX has the gates in another order
                return None if is_rearranged else WeightFault("has other values than the reference's.")
            if is_rearranged:
                return WeightFault("has the reference's values in another order.", is_sure=False)
            return _described(got.squeeze(), right.squeeze())
        steps = self._aligned(quantized.scales.abs().expand_as(quantized.centred))
        # In steps of the format. Rounding to the nearest code gives up to half of one.
        off = ((got - right).abs() - rounding * right.abs()) / steps
        wrong = ~(off <= 1.5) & (got != right)
        if wrong.any() and (self.format is None or float((off > 0.51).float().mean()) < 0.01):
            return _described(got.squeeze(), right.where(wrong, got.to(right.dtype)).squeeze())
        if self.format is None:
            return None
        peak = float(self.constant.tensor.abs().max()) if self.their_part else None
        return weight_fault(got.float(), right.float(), self.format, rounding, peak)

    @property
    def is_locally_wrong(self) -> bool:
        """Whether a parameter is surely this constant, and some of its elements differ all the same."""
        right = self.right.cpu()
        if not self.weight.is_parameter or self.constant.quantized or bool(right.min() == right.max()):
            return False
        if self.weight.call.op == "embedding" and self.fault is not None:
            # The example reads few rows of a table, so any share of the others may be wrong unnoticed.
            is_kept = (self.got == right.to(self.got.dtype)).all(1) & (right.amin(1) < right.amax(1))
            if is_kept.any():
                return True
        return (
            self.rough_error < 0.5
            and self.fault is not None
            and float((self.got != right).float().mean()) < 0.1
        )


def _described(got: torch.Tensor, right: torch.Tensor) -> WeightFault | None:
    a, b = got.double().flatten(), right.double().flatten()
    slope = float(a.dot(b) / b.dot(b))
    if math.isfinite(slope) and float((a - slope * b).norm()) < 0.05 * float((a - b).norm()):
        return WeightFault(f"is {slope:.6g} times the reference's.")
    how = difference(got, right)
    return None if how is None else WeightFault(f"{how.replace('the candidate', 'the file')}.")


def _alignments(weight: Weight, constant: Constant) -> Iterator[WeightPair]:
    ours, theirs = _matrix(weight.tensor).shape, _matrix(constant.tensor).shape
    for is_transposed, shape in ((False, theirs), (True, theirs[::-1]))[: 1 + (1 not in theirs)]:
        if shape == ours:
            yield WeightPair(weight, constant, is_transposed, None, None)
        for axis in (0, 1):
            small, large = sorted((ours[axis], shape[axis]))
            step = math.gcd(small, large)
            if ours[1 - axis] == shape[1 - axis] and 1 < small < large <= _MOST_PARTS * step:
                for part in ((axis, start, small) for start in range(0, large - small + 1, step)):
                    parts = (part, None) if ours[axis] == large else (None, part)
                    yield WeightPair(weight, constant, is_transposed, *parts)


def pair_weights(
    weights: Sequence[Weight], constants: Sequence[Constant], *, shared: bool = False
) -> list[WeightPair]:
    """The likest first, and then what is left, however unlike. With `shared`, a constant may serve often."""
    pairs = [
        pair
        for weight in weights
        for constant in constants
        # A tied weight may be in the file twice: as a table, and for a product.
        if not shared or (weight.call.op == "embedding") == (constant.node.op == "Gather")
        for pair in _alignments(weight, constant)
    ]
    taken: dict[object, list[_Part]] = {}
    found = []
    for pair in sorted(pairs, key=lambda it: it.rough_error):
        claims = {(pair.weight.call, pair.weight.number): pair.our_part}
        claims |= {} if shared else {pair.constant: pair.their_part}  # type: ignore[dict-item]
        if not any(_overlap(part, other) for key, part in claims.items() for other in taken.get(key, ())):
            found.append(pair)
            for key, part in claims.items():
                taken.setdefault(key, []).append(part)
    return found


def _overlap(a: _Part, b: _Part) -> bool:
    return a is None or b is None or a[0] != b[0] or (a[1] < b[1] + b[2] and b[1] < a[1] + a[2])


def substitutes(tape: Tape, pairs: Iterable[WeightPair], *, afresh: bool = False) -> Substitutes:
    """The reference's weights as the file has quantized them, or else `afresh` in the same formats."""
    found: Substitutes = {}
    for pair in pairs:
        weight = pair.weight
        if weight.number is None:
            continue
        if (key := (weight.call, weight.number)) not in found:
            found[key] = tape.store.get(weight.number).to(
                "cpu", copy=True, memory_format=torch.contiguous_format
            )
        own = _cut(_matrix(found[key]), pair.our_part)
        new = pair.format.quantize(pair.right.cpu().float()) if afresh and pair.format else pair.got
        if weight.factors is not None:
            new = new / _cut(_matrix(weight.factors.expand_as(weight.tensor)), pair.our_part)
        own.copy_(new.where(new.isfinite(), own))
    return found
