"""Sizes as formulas of the inputs' sizes, in a form that is plain JSON and needs no sympy to evaluate."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from optap_plugins.offload.batching.axes import Axis, Shapes

# A number, the name of a size, or [operation, *operands].
Formula = Any

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": max,
    "Min": min,
    "Abs": abs,
    "And": lambda *terms: all(terms),
    "Or": lambda *terms: any(terms),
    "Not": operator.not_,
    "BooleanTrue": lambda: True,
    "BooleanFalse": lambda: False,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "RoundToInt": round,
    **dict.fromkeys(["FloorToInt", "floor"], math.floor),
    **dict.fromkeys(["CeilToInt", "ceiling"], math.ceil),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
}


def to_formula(expression: Any) -> Formula:
    if isinstance(expression, int) or getattr(expression, "is_Integer", False):
        return int(expression)
    if getattr(expression, "is_Number", False):
        return float(expression)
    if expression.is_Symbol:
        return str(expression)
    return [type(expression).__name__, *map(to_formula, expression.args)]


def _evaluate(formula: Formula, sizes: Mapping[str, int]) -> Any:
    """Raises KeyError for a size that depends on the data, or an operation that is not known here."""
    if isinstance(formula, list):
        return _OPERATIONS[formula[0]](*(_evaluate(operand, sizes) for operand in formula[1:]))
    return sizes[formula] if isinstance(formula, str) else formula


@attrs.frozen(eq=False)
class Formulas:
    """The shapes that an exported program takes and gives. `export` makes them, and the cache stores them.

    `traced` are the input shapes at which it was exported, and `conditions` what torch assumed of them.
    torch also assumes that no varying size is 1: `ones` lists the sets of axes for which the program was
    found to be right at that size all the same. `copies_weights` says that it holds a weight as a constant,
    and so is out of date when the weights change.
    """

    traced: list[list[int]]
    inputs: list[list[Formula]]
    outputs: list[list[Formula]]
    conditions: list[Formula]
    ones: list[list[list[int]]]
    copies_weights: bool = False

    def varying(self) -> list[Axis]:
        found = [(i, axis, size) for i, shape in enumerate(self.inputs) for axis, size in enumerate(shape)]
        return [(index, axis) for index, axis, size in found if not isinstance(size, int)]

    def _sizes(self, shapes: Shapes) -> dict[str, int]:
        pairs = ((self.inputs[index][axis], shapes[index][axis]) for index, axis in self.varying())
        return {name: size for name, size in pairs if isinstance(name, str)}

    def ones_in(self, shapes: Shapes) -> list[list[int]]:
        return [[index, axis] for index, axis in self.varying() if shapes[index][axis] == 1]

    def holds_for(self, shapes: Shapes) -> bool:
        """Whether the program's assumptions hold, sizes of 1 aside."""
        if list(map(list, shapes)) == self.traced:
            return True
        sizes = self._sizes(shapes)
        lifted = {name: max(size, 2) for name, size in sizes.items()}
        try:
            fits = self._shapes(self.inputs, sizes) == shapes and 0 not in sizes.values()
            return fits and all(_evaluate(condition, lifted) for condition in self.conditions)
        except (KeyError, ArithmeticError):
            return False

    def admits(self, shapes: Shapes) -> bool:
        """Whether the program is known to be right for inputs of `shapes`."""
        ones = self.ones_in(shapes)
        return self.holds_for(shapes) and (not ones or ones in self.ones)

    def output_shapes(self, shapes: Shapes) -> Shapes | None:
        """None if a shape depends on the data."""
        try:
            return self._shapes(self.outputs, self._sizes(shapes))
        except (KeyError, ArithmeticError):
            return None

    @staticmethod
    def _shapes(formulas: Iterable[list[Formula]], sizes: Mapping[str, int]) -> Shapes:
        return tuple(tuple(int(_evaluate(size, sizes)) for size in shape) for shape in formulas)
