"""Find the calls of a run that compute with a quantized weight, by following its codes through the tape."""

import math
import re
from collections import defaultdict
from functools import partial

import attrs
import torch

from optap_plugins.analysis.comparison.formats.declared import WHOLE, DeclaredFormat
from optap_plugins.analysis.comparison.formats.reading import (
    QuantizedWeight,
    block_of,
    element_of,
    is_code_dtype,
    matrix_shape,
    read_packed,
    read_tensor,
    used_range,
    with_static_scale,
)
from optap_plugins.analysis.comparison.runs.tape import QuantizedLayer, Tape, TapeCall

PRODUCTS = re.compile(r"linear|matmul|b?mm|addmm|baddbmm|einsum|_int_mm|conv(_transpose)?\dd")
LOOKUPS = frozenset({"embedding", "embedding_bag", "getitem", "index_select"})
_KERNELS = re.compile(r".*(::|mm|linear).*")
_SCALINGS = ("mul", "div", "true_divide")
_SHIFTS = ("add", "sub")
_CONVERSIONS = ("to", "type", "type_as", "float", "half", "bfloat16", "double", "int", "char")
_MOST_STEPS = 12


def _op(call: TapeCall) -> str:
    return call.op.removesuffix("_")


def _computes(call: TapeCall) -> bool:
    """Here, a conversion between integers and floats computes nothing either."""
    return call.computes and call.op not in _CONVERSIONS


def _turns(calls: list[TapeCall]) -> bool:
    """Whether these calls leave a matrix transposed."""
    return sum(it.op in ("t", "T", "mT", "transpose") for it in calls) % 2 == 1


def find_layers(tape: Tape) -> list[QuantizedLayer]:
    """In the order of the run. A tape from a file has its own already."""
    if not any(call.captured for call in tape.calls):
        return tape.quantized
    reader = _Reader(tape)
    layers = [layer for call in tape.calls if (layer := reader.read(call)) is not None]
    decodes: dict[object, bool] = {}
    for weight in (it.weight for it in layers):
        if (key := (weight.kind, weight.format)) not in decodes:
            decodes[key] = _decodes(weight)
    return [
        it
        if decodes[it.weight.kind, it.weight.format]
        else attrs.evolve(it, weight=attrs.evolve(it.weight, decode=None))
        for it in layers
    ]


def _decodes(weight: QuantizedWeight) -> bool:
    """A library may lack the kernel for that. The layer is then judged by its results alone."""
    try:
        return weight.decode is None or tuple(weight.decode().shape) == weight.shape
    except (RuntimeError, AssertionError, TypeError):
        return False


class _Reader:
    """Is shown each call in turn. It knows which values are codes, or are made of codes and constants."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._varying = set(tape.example)
        self._varying.update(n for n, it in enumerate(tape.values) if it.origin == "unseen")
        self._readers: dict[int, list[TapeCall]] = defaultdict(list)
        self._codes = {number for number in tape.state() if self._holds_codes(number)}
        self._coded = set(self._codes)
        for call in tape.calls if self._codes else ():
            for number in call.inputs:
                self._readers[tape.values[number].root].append(call)

    def _holds_codes(self, number: int) -> bool:
        value, store = self._tape.values[number], self._tape.store
        if not store.has_plain(number):
            return read_tensor(store.get(number), "") is not None
        is_packed = value.dtype == torch.int32 and len(value.shape) > 1
        return (is_code_dtype(value.dtype) or is_packed) and math.prod(value.shape) > 1

    def read(self, call: TapeCall) -> QuantizedLayer | None:
        tape = self._tape
        if not self._varying.isdisjoint(call.inputs):
            self._varying.update(call.outputs)
        if "quantized" in call.op and (captured := call.captured) is not None:
            name = f"{call.module}.weight".lstrip(".")
            if weight := read_packed(call.op, captured.args, captured.kwargs, name):
                return QuantizedLayer(weight, call.number, None, [call.number], call.outputs[0])
        if not (coded := [it for it in call.inputs if it in self._coded]):
            return None
        number = max(coded, key=lambda it: math.prod(tape.values[it].shape))
        is_varying = call.outputs[0] in self._varying
        is_lookup = call.op.startswith("embedding") or (call.op in LOOKUPS and is_varying)
        is_product = PRODUCTS.fullmatch(call.op) or (_KERNELS.fullmatch(call.op) and is_varying)
        # Picking one expert's weight gives a weight again.
        is_expert = call.op in LOOKUPS and len(tape.values[number].shape) > 2 and number == call.inputs[0]
        if is_expert or not (is_lookup or is_product):
            if is_expert or all(it in self._coded or it not in self._varying for it in call.inputs):
                self._coded.update(call.outputs)
            return None
        return self._layer(call, number) if len(tape.values[number].shape) > 1 else None

    def _layer(self, call: TapeCall, number: int) -> QuantizedLayer | None:
        tape = self._tape
        before = tape.ancestors([number], lambda it: it not in self._coded)
        numbers = [*(n for it in before for n in it.inputs), number]
        source = max(
            (it for it in numbers if it in self._codes), key=lambda it: math.prod(tape.values[it].shape)
        )
        name, is_convolution = tape.values[source].name or "A weight", call.op.startswith("conv")
        after: list[TapeCall] = []
        if tape.store.has_plain(source):
            after = self._following(call)
            weight = self._by_hand(call, number, source, before, after)
        else:
            # After a call such as `dequantize`, the format is that of the last value that has one.
            last = next(it for it in reversed(numbers) if it in self._coded and not tape.store.has_plain(it))
            weight = read_tensor(tape.store.get(last), name, is_convolution=is_convolution)
            if weight is not None and last != number:
                weight = attrs.evolve(weight, activations=None)
        if weight is None:
            return None
        steps = [it.number for it in (*before, call, *after)]
        return QuantizedLayer(weight, call.number, number, steps, (after or [call])[-1].outputs[0])

    def _following(self, call: TapeCall) -> list[TapeCall]:
        """The calls that scale the result, and add a bias to it, in the same call of the same module."""
        tape = self._tape
        found: list[TapeCall] = []
        number, kept = call.outputs[0], 0
        for _ in range(_MOST_STEPS):
            readers = [
                it
                for it in self._readers[tape.values[number].root]
                if it.number > (found or [call])[-1].number
            ]
            if not readers or (step := readers[0]).module != call.module or step.visit != call.visit:
                break
            others = [it for it in step.inputs if tape.values[it].root != tape.values[number].root]
            size = math.prod(tape.values[number].shape)
            is_small = all(
                math.prod(tape.values[it].shape) < size or it not in self._varying for it in others
            )
            is_bias = _op(step) == "add" and all(tape.root(it).is_state for it in others) and bool(others)
            is_scaling = _op(step) in _SCALINGS and (is_small or call.op == "_int_mm")
            if (
                not (is_bias or is_scaling or not _computes(step))
                or math.prod(tape.shapes(step.outputs)[0]) != size
            ):
                break
            found.append(step)
            number = step.outputs[0]
            kept = len(found) if is_bias or (is_scaling and others) else kept
            if is_bias:
                break
        return found[:kept]

    def _scale_of(self, call: TapeCall, codes: int) -> tuple[int, int] | None:
        """If the call scales by floats that the model holds: that operand, and those floats."""
        tape = self._tape
        for operand in call.inputs if _op(call) in _SCALINGS else ():
            calls = self._makers(operand)
            roots = [tape.root(it) for it in (operand, *(n for step in calls for n in step.inputs))]
            states = [it for it in roots if it.is_state]
            if all(it.root != codes for it in states) and (floats := [it for it in states if it.is_float]):
                return operand, max(floats, key=lambda it: math.prod(it.shape)).root
        return None

    def _by_hand(
        self, call: TapeCall, number: int, source: int, before: list[TapeCall], after: list[TapeCall]
    ) -> QuantizedWeight | None:
        """Plain codes, times a scale before or after the product. `after` is emptied if that is before."""
        tape, codes = self._tape, self._tape.values[source]
        name, shape = codes.name or "A weight", tape.values[number].shape
        unread = QuantizedWeight(name, shape, None, kind=f"{codes.dtype} codes".removeprefix("torch."))
        if not (PRODUCTS.fullmatch(call.op) or call.op in LOOKUPS):
            after.clear()
            return unread if tape.values[call.outputs[0]].is_float else None
        scalings = ((it, self._scale_of(it, source)) for it in (*before, *after))
        scaling, found = next((it for it in scalings if it[1]), (None, None))
        if scaling is None and (by_number := [it for it in before if _op(it) in _SCALINGS and it.options]):
            scaling = by_number[-1]
        if scaling is None:
            # Without a scale, float8 is a dtype like any other, and integers are masks or indices.
            is_decoded = not codes.is_float and any(it.op in LOOKUPS and len(it.inputs) > 1 for it in before)
            after.clear()
            return unread if is_decoded else None
        count = math.prod(tape.values[found[1]].shape) if found else 1
        if count >= math.prod(shape):  # the bytes are a mask for a weight
            return None
        activations = self._activations(call, number)
        is_after = scaling in after
        if not is_after and not (activations and any(_op(it) in _SCALINGS for it in after)):
            after.clear()
        matrix = matrix_shape(shape, is_convolution=call.op.startswith("conv"))
        is_by_row = call.op in ("linear", *LOOKUPS) or call.op.startswith("conv")
        block: tuple[int, int] | None = (WHOLE, WHOLE)
        if found and count > 1 and is_after:
            block = ((1, WHOLE) if is_by_row else (WHOLE, 1)) if count == matrix[not is_by_row] else None
        elif found and count > 1:
            block = self._block(scaling, *found, before, matrix)
        bits = 8 * codes.dtype.itemsize * math.prod(codes.shape) // math.prod(shape)
        element = element_of(codes.dtype if codes.is_float else f"int{min(bits, 8)}")
        has_table = any(
            it.op in LOOKUPS and tape.root(it.inputs[0]).is_float and len(it.inputs) > 1 for it in before
        )
        if block is None or element is None or has_table:
            return unread
        has_zero_points = any(
            _op(it) in _SHIFTS and len(it.inputs) > 1 and tape.store.get(it.inputs[1]).any() for it in before
        )
        format = DeclaredFormat(element, block, has_zero_points)
        scales = tape.store.get(found[1]) if found else None
        if element == "int8" and math.prod(codes.shape) == math.prod(shape):
            turns = _turns(before)
            stored = tape.store.get(source).reshape(matrix[::-1] if turns else matrix)
            format = used_range(format, stored.T if turns else stored, scales)
        decode = partial(tape.store.get, number)
        if is_after and found:
            # Only a scale that is used as it is stored can be applied here.
            is_bare = _op(scaling) == "mul" and not any(map(_computes, self._makers(found[0])))
            decode = partial(_scaled, tape, number, found[1], matrix, is_by_row) if is_bare else None  # type: ignore[assignment]
        return QuantizedWeight(name, shape, format, activations, unread.kind, decode)

    def _makers(self, number: int) -> list[TapeCall]:
        return self._tape.ancestors([number], lambda it: it in self._varying and it != number)

    def _block(
        self, scaling: TapeCall, operand: int, scales: int, before: list[TapeCall], matrix: tuple[int, int]
    ) -> tuple[int, int] | None:
        """The rows and columns of the weight that share a scale, from how the scales are broadcast."""
        tape = self._tape
        given, stored = tape.values[operand].shape, tape.values[scales].shape
        product = tape.values[scaling.outputs[0]].shape
        later = before[before.index(scaling) :]
        is_turned = _turns(later)
        shape = matrix[::-1] if is_turned else matrix
        if math.prod(given) == math.prod(stored) and math.prod(product) == math.prod(shape):
            places = torch.arange(math.prod(given), dtype=torch.int32, device="cpu").view(given)
            first = places.expand(product).eq(0).reshape(shape)
            size = int(first[:, 0].sum()), int(first[0].sum())
        else:  # the scales have been repeated for each element
            grid = matrix_shape(stored)
            if _turns(self._makers(operand)):
                grid = grid[::-1]
            size = -(-shape[0] // grid[0]), -(-shape[1] // grid[1])
        if -(-shape[0] // size[0]) * -(-shape[1] // size[1]) != math.prod(stored):
            return None
        return block_of(size[::-1] if is_turned else size, matrix)

    def _activations(self, call: TapeCall, weight: int) -> DeclaredFormat | None:
        """The format to which the module rounds the other operand, if it does."""
        tape, element, is_shifted = self._tape, None, False
        number = next((it for it in call.inputs if it != weight and it in self._varying), None)
        bounds: list[float] = []
        for _ in range(_MOST_STEPS):
            if number is None or (step := tape.producer(number)) is None or step.module != call.module:
                break
            op, made = _op(step), tape.values[step.outputs[0]]
            operands = sorted(step.inputs, key=lambda it: -math.prod(tape.values[it].shape))
            if op in ("clamp", "clip"):
                bounds = [it for it in step.options.values() if isinstance(it, int | float)]
            elif op == "round" or (made.is_float and is_code_dtype(made.dtype)):
                element = element_of(made.dtype) if op != "round" else "int8"
            elif op in _SCALINGS and element is not None:
                if element == "int8" and len(bounds) == 2:
                    element = element_of(f"int{int(abs(bounds[1] - bounds[0])).bit_length()}") or element
                count = math.prod(tape.values[operands[-1]].shape) if len(operands) > 1 else 1
                size = math.prod(made.shape) // count
                block = (
                    (WHOLE, WHOLE)
                    if count == 1
                    else (1, WHOLE if size >= tape.shapes(call.inputs)[0][-1] else size)
                )
                format = DeclaredFormat(element, block, is_shifted)
                if operands[-1] in self._varying or op == "mul":
                    return format
                return with_static_scale(format, tape.store.get(operands[-1]))
            elif _computes(step) and op not in (*_SCALINGS, *_SHIFTS):
                break
            is_shifted |= op in _SHIFTS
            number = operands[0] if operands else None
        return None


def _scaled(tape: Tape, codes: int, scales: int, matrix: tuple[int, int], is_by_row: bool) -> torch.Tensor:
    weight, factors = tape.store.get(codes), tape.store.get(scales).float()
    factors = factors.reshape((-1, 1) if is_by_row else (1, -1))
    return (weight.float().reshape(matrix) * factors.to(weight.device)).reshape(weight.shape)
