"""Vectors for numba, as LLVM has them. LLVM maps them to the registers of whichever processor it finds.

numba's own vectorizer takes a float sum or minimum only under `fastmath`, which gives up NaN, inf and the
order of operations. With explicit vectors, each operation here is the IEEE one that is written.

Vectors have Python's arithmetic, bitwise and comparison operators. The right operand may be a number.
Memory is reached by plain addresses, as ``Tensor.data_ptr()`` gives them, and nothing checks their bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


class Vector(types.Type):
    """The numba type of `lanes` numbers of the type `lane`. A comparison gives a vector of booleans."""

    def __init__(self, lane: Any, lanes: int) -> None:
        self.lane, self.lanes = lane, lanes
        super().__init__(f"optap_kernels.Vector({lane}, {lanes})")

    @property
    def is_float(self) -> bool:
        return isinstance(self.lane, types.Float)

    @property
    def suffix(self) -> str:
        """How the names of LLVM's intrinsics spell this type."""
        return f"v{self.lanes}{'f' if self.is_float else 'i'}{self.lane.bitwidth}"


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Tells numba which LLVM type a `Vector` is."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.lane).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


LANES = 8
F32, F64 = Vector(types.float32, LANES), Vector(types.float64, LANES)
U16, U32 = Vector(types.uint16, LANES), Vector(types.uint32, LANES)
WIDE_LANES, BYTE_LANES = 16, 64
WIDE_F32, WIDE_F64 = Vector(types.float32, WIDE_LANES), Vector(types.float64, WIDE_LANES)
WIDE_U32 = Vector(types.uint32, WIDE_LANES)
BYTES = Vector(types.uint8, BYTE_LANES)

_I32 = ir.IntType(32)


def _as_vector(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    """`value` itself if it is a vector, and else that number in each lane."""
    if isinstance(given, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, vector.lane), _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, vector.lanes), None))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _compare(builder: Any, vector: Vector, symbol: str, left: Any, right: Any) -> Any:
    if not vector.is_float:
        return builder.icmp_unsigned(symbol, left, right)
    return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, left, right)


def _define(function: Any, emit: Callable[..., Any], *, compares: bool = False) -> None:
    """Give vectors the binary `function`, whose code ``emit(builder, vector, left, right)`` writes."""

    def typer(left: Any, right: Any) -> Vector | None:
        if isinstance(left, Vector) and (right == left or isinstance(right, types.Number)):
            return Vector(types.boolean, left.lanes) if compares else left
        return None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, other = signature.args
        return emit(builder, vector, args[0], _as_vector(context, builder, args[1], other, vector))

    type_callable(function)(lambda context: typer)
    for right in (Vector, types.Number):
        lower_builtin(function, Vector, right)(lower)


def _instruction(for_floats: str, for_integers: str) -> Callable[..., Any]:
    return lambda builder, vector, *args: getattr(builder, for_floats if vector.is_float else for_integers)(
        *args
    )


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, vector, *args: _compare(builder, vector, symbol, *args)


def _bound(symbol: str) -> Callable[..., Any]:
    return lambda builder, vector, a, b: builder.select(_compare(builder, vector, symbol, b, a), b, a)


def at_most(values: Any, limit: Any) -> Any:
    """The smaller in each lane. A NaN in `values` stays, and one in `limit` has no effect."""
    raise NotImplementedError("Only compiled code can call this.")


def at_least(values: Any, limit: Any) -> Any:
    """The larger in each lane, with NaN as in `at_most`."""
    raise NotImplementedError("Only compiled code can call this.")


for _name, _instructions in {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "truediv": ("fdiv", ""),
    "and": ("", "and_"),
    "or": ("", "or_"),
    "lshift": ("", "shl"),
    "rshift": ("", "lshr"),
}.items():
    _define(getattr(operator, f"__{_name}__"), _instruction(*_instructions))
    _define(getattr(operator, f"__i{_name}__"), _instruction(*_instructions))
for _name, _symbol in {"lt": "<", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define(getattr(operator, _name), _comparison(_symbol), compares=True)
_define(at_most, _bound("<"))
_define(at_least, _bound(">"))


def _pointer(builder: Any, address: Any, index: Any, lane: Any, target: Any) -> Any:
    return builder.bitcast(
        builder.gep(builder.inttoptr(address, lane.as_pointer()), [index]), target.as_pointer()
    )


@intrinsic
def load(_: Any, kind: Any, address: Any, index: Any) -> Any:
    """The vector or number of the type `kind` that starts `index` numbers after `address`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = context.get_value_type(kind.instance_type)
        pointer = _pointer(builder, args[1], args[2], getattr(target, "element", target), target)
        return builder.load(pointer, align=1)

    return kind.instance_type(kind, types.int64, types.int64), emit


@intrinsic
def store(_: Any, address: Any, index: Any, value: Any) -> Any:
    """The reverse of `load`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = args[2].type
        pointer = _pointer(builder, args[0], args[1], getattr(target, "element", target), target)
        builder.store(args[2], pointer, align=1)

    return types.none(types.int64, types.int64, value), emit


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils.raw_memcpy(
            builder, *(builder.inttoptr(one, cgutils.voidptr_t) for one in args[:2]), args[2], 1
        )

    return types.none(types.int64, types.int64, types.int64), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to bring a line into the cache. Any address will do, as this never faults."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(2), _I32(1))

    return types.none(types.int64), emit


@intrinsic(prefer_literal=True)
def stack_buffer(_: Any, words: Any) -> Any:
    """The address of a constant number of 32-bit words, which last until the calling function returns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            pointer = builder.alloca(ir.ArrayType(_I32, words.literal_value))
        pointer.align = 64
        return builder.ptrtoint(pointer, ir.IntType(64))

    return types.int64(words), emit


@intrinsic
def splat(_: Any, kind: Any, number: Any) -> Any:
    """A vector with `number` in each lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _as_vector(context, builder, args[1], number, kind.instance_type)

    return kind.instance_type(kind, number), emit


@intrinsic
def view(_: Any, kind: Any, values: Any) -> Any:
    """The same bits as another type."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[1], context.get_value_type(kind.instance_type))

    return kind.instance_type(kind, values), emit


@intrinsic
def convert(_: Any, kind: Any, values: Any) -> Any:
    """Floats as wider floats, or booleans and unsigned integers as integers of another width."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = context.get_value_type(kind.instance_type)
        if values.is_float:
            return builder.fpext(args[1], target)
        widens = target.element.width > args[1].type.element.width
        return (builder.zext if widens else builder.trunc)(args[1], target)

    return kind.instance_type(kind, values), emit


@intrinsic
def where(_: Any, condition: Any, chosen: Any, other: Any) -> Any:
    """As ``torch.where``. `chosen` may be a number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], _as_vector(context, builder, args[1], chosen, other), args[2])

    return other(condition, chosen, other), emit


@intrinsic
def magnitude(_: Any, values: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, f"llvm.fabs.{values.suffix}", args[0].type, args[0])

    return values(values), emit


@intrinsic
def add_square(_: Any, total: Any, values: Any) -> Any:
    """``total + values * values``, as one instruction where the processor has it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.{total.suffix}", args[0].type, args[1], args[1], args[0])

    return total(total, values), emit


def _reduction(emit_step: Callable[..., Any]) -> Any:
    def reduce(_: Any, values: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            rest, lanes = args[0], values.lanes
            while lanes := lanes // 2:
                picks = (ir.VectorType(_I32, lanes)(list(range(at, at + lanes))) for at in (0, lanes))
                rest = emit_step(
                    builder, values, *(builder.shuffle_vector(rest, rest, pick) for pick in picks)
                )
            return builder.extract_element(rest, _I32(0))

        return values.lane(values), emit

    return intrinsic(reduce)


lane_sum, lane_min, lane_max = map(_reduction, (_instruction("fadd", "add"), _bound("<"), _bound(">")))


@intrinsic
def lane_maxima(_: Any, address: Any) -> Any:
    """The `lane_max` of each of the eight U32 vectors at `address`, for a third of the instructions."""
    # Each round halves the number of vectors. The first two stay within the halves of a register.
    neighbours = ([0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15])
    halves = ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(U32)
        pointers = (_pointer(builder, args[0], _I32(index), kind, kind) for index in range(LANES))
        vectors = [builder.load(pointer, align=1) for pointer in pointers]
        for picks in (neighbours, neighbours, halves):
            vectors = [
                _bound(">")(builder, U32, *(builder.shuffle_vector(a, b, kind(pick)) for pick in picks))
                for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]

    return U32(types.int64), emit


@intrinsic
def bit_mask(_: Any, condition: Any) -> Any:
    """An integer whose bit i says whether `condition` holds in lane i."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(condition.lanes)), ir.IntType(64))

    return types.int64(condition), emit


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Any:
    """The position of the lowest bit that is set."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.cttz(
        args[0], cgutils.true_bit
    )


@intrinsic
def bit_count(_: Any, mask: Any) -> Any:
    """How many bits are set."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])
