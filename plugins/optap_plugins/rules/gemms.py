"""Rules for the matrix products (GEMMs) and convolutions: which axes each sums over.

Each function below is given the numbers of axes of the two inputs.
"""

import functools
from collections.abc import Iterator

from optap.tracing import GemmAxes, OperatorRule


def _axes(start: int, stop: int) -> tuple[int, ...]:
    return tuple(range(start, stop))


@functools.cache
def _linear(left: int, right: int) -> GemmAxes:
    tokens = _axes(0, left - 1)
    left_grad = ((left - 1,), (0,)) if right == 2 else ((), ())
    return GemmAxes(((left - 1,), (right - 1,)), left_grad, (tokens, tokens))


@functools.cache
def _matmul(left: int, right: int) -> GemmAxes:
    batch = max(left, right, 2) - 2
    rows = (batch,) if left > 1 else ()
    columns = (batch + len(rows),) if right > 1 else ()
    # The batch axes that one input lacks are summed over in its gradient.
    only_left, only_right = _axes(0, batch - max(right - 2, 0)), _axes(0, batch - max(left - 2, 0))
    return GemmAxes(
        forward=((left - 1,), (max(right - 2, 0),)),
        left_grad=(only_right + columns, only_right + ((right - 1,) if columns else ())),
        right_grad=(only_left + ((left - 2,) if rows else ()), only_left + rows),
    )


@functools.cache
def _grouped(left: int, right: int) -> GemmAxes:
    result = 3 if left == right else 2  # an input with two axes has its groups side by side
    return GemmAxes(((left - 1,), (right - 2,)), ((result - 1,), (right - 1,)), ((left - 2,), (result - 2,)))


@functools.cache
def _convolution(left: int, right: int, *, transposed: bool = False) -> GemmAxes:
    channel = 1 if left == right else 0  # there may be no batch axis
    kernel = _axes(2, right)
    positions = tuple(axis for axis in range(left) if axis != channel)
    inward, outward = (0, 1) if transposed else (1, 0)
    # Channels come last, so that blocks run along them.
    return GemmAxes(((channel,), (*kernel, inward)), ((channel,), (*kernel, outward)), (positions, positions))


def rules() -> Iterator[OperatorRule]:
    """The products, whose forward, input gradient and weight gradient a feature can treat separately."""
    yield OperatorRule("linear", inputs={"input": 0, "weight": 1}, gemm=_linear)
    yield OperatorRule("addmm", inputs={"mat1": 1, "mat2": 2}, gemm=_matmul)
    yield OperatorRule("baddbmm", inputs={"batch1": 1, "batch2": 2}, gemm=_matmul)
    yield OperatorRule("matmul", inputs={"input": 0, "other": 1}, gemm=_matmul)
    for name in ("mm", "bmm"):
        yield OperatorRule(name, inputs={"input": 0, "mat2": 1}, gemm=_matmul)
    yield OperatorRule("_grouped_mm", name="grouped_mm", inputs={"input": 0, "mat2": 1}, gemm=_grouped)
    transposed = functools.partial(_convolution, transposed=True)
    for size in "123":
        yield OperatorRule(f"conv{size}d", inputs={"input": 0, "weight": 1}, gemm=_convolution)
        yield OperatorRule(f"conv_transpose{size}d", inputs={"input": 0, "weight": 1}, gemm=transposed)
