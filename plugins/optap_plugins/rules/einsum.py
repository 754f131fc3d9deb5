"""The rule set ``einsum``, with which an einsum of two operands that sums over an axis is a GEMM."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from optap.tracing import GemmAxes, OperatorRule, tensors_in

Labels: TypeAlias = tuple[str, ...]


def parse_equation(equation: str, dims: Sequence[int]) -> tuple[list[Labels], Labels] | None:
    """The label of each axis of the operands and of the result. None if the equation does not fit `dims`.

    The axes of an ellipsis are numbered from the right, as they are broadcast.
    """

    def labels(term: str, dots: int) -> Labels:
        before, ellipsis, after = term.partition("...")
        return (*before, *(str(number) for number in range(dots if ellipsis else 0, 0, -1)), *after)

    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(dims):
        return None
    dots = [dim - len(term) + 3 if "..." in term else 0 for term, dim in zip(terms, dims, strict=True)]
    operands = list(map(labels, terms, dots))
    if not arrow:
        result = "..." + "".join(sorted(one for one in given if one.isalpha() and given.count(one) == 1))
    return (operands, labels(result, max(dots))) if list(map(len, operands)) == list(dims) else None


@functools.lru_cache(maxsize=1024)
def einsum_axes(equation: str, dims: tuple[int, ...]) -> GemmAxes | None:
    """None for an einsum that is no GEMM, such as an outer product, a diagonal, or one of three operands."""
    if len(dims) != 2 or (parsed := parse_equation(equation, dims)) is None:
        return None
    (left, right), result = parsed

    def summed(first: Labels, second: Labels, product: Labels) -> tuple[tuple[int, ...], tuple[int, ...]]:
        # In one order for both factors, so that their blocks hold the same terms.
        shared = [label for label in first if label in second and label not in product]
        return tuple(map(first.index, shared)), tuple(map(second.index, shared))

    has_diagonal = any(len(set(labels)) < len(labels) for labels in (left, right))
    sums_one_operand = bool((set(left) ^ set(right)) - set(result))
    if has_diagonal or sums_one_operand or not summed(left, right, result)[0]:
        return None
    return GemmAxes(summed(left, right, result), summed(result, right, left), summed(left, result, right))


class _AxesOfCall:
    """The rule's ``gemm``. Unlike other operators, an einsum needs its equation to tell its axes."""

    takes_arguments = True

    def __call__(self, left: int, right: int, args: tuple[Any, ...]) -> GemmAxes | None:
        dims = tuple(tensor.dim() for tensor in tensors_in(args))
        return einsum_axes(args[0], dims) if args and isinstance(args[0], str) else None


class EinsumRules:
    """An einsum of two operands that sums over an axis is a GEMM. This applies only where it is named."""

    if_named = True  # configs that were written without it keep their results

    def __iter__(self) -> Iterator[OperatorRule]:
        yield OperatorRule("einsum", gemm=_AxesOfCall())
