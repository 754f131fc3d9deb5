"""`Operators`: a program that calls torch's operators in turn, and perhaps differentiates them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, Self

import attrs
import torch

from optap_plugins.capture import CapturedCall
from optap_plugins.capture.arguments import TensorSlot, map_leaves
from optap_plugins.repro.literals import (
    Variable,
    arguments,
    comment,
    function_name,
    literal,
    plain,
    subscript,
)
from optap_plugins.repro.program import Input, NotReproducibleError, Resize, Source


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They return a sequence even if that has one element.
_SEQUENCES = _words("split split_with_sizes tensor_split chunk unbind meshgrid broadcast_tensors")
_FLOAT_CASTS = _words("float double half bfloat16")
# Their integer arguments are sizes. Elsewhere only the integers in a sequence or a slice may be.
_SIZED = _words(
    """view reshape expand repeat narrow split zeros ones empty full rand randn arange eye linspace
    new_zeros new_ones new_empty new_full slice"""
)
_AXES = _words("permute sum mean amax amin var std var_mean flip movedim logsumexp norm vector_norm squeeze")
_SIGNS = {"__rsub__": "-", "__rdiv__": "/", "__rtruediv__": "/", "__rpow__": "**", "__rmatmul__": "@"}

_GRADIENTS = '''def gradients(results, inputs, weights):
    """Those of the inputs, given those of the results. An input that autograd does not reach gets zeros."""
    pairs = [(it, weight.to(it)) for it, weight in zip(results, weights) if it.requires_grad]
    if not pairs:
        return [torch.zeros_like(it) for it in inputs]
    results, weights = zip(*pairs)
    return torch.autograd.grad(results, inputs, weights, materialize_grads=True)'''

_PRECISION = """@contextlib.contextmanager
def fp32_precision(switch, value):
    before, switch.fp32_precision = switch.fp32_precision, value
    try:
        yield
    finally:
        switch.fp32_precision = before"""


class Definition(Protocol):
    """Code at the top level of a script that a `Step` calls, such as an ``autograd.Function``."""

    @property
    def keeps_sizes(self) -> bool:
        """See `Source.keeps_sizes`."""

    def text(self) -> str: ...

    def resized(self, resize: Resize) -> Self: ...


@attrs.frozen
class Step:
    """One call in a script. `step_of` makes it from a captured call."""

    function: str
    """A dotted name, such as ``torch.add`` or ``torch.Tensor.view``, or the name of a definition."""
    args: tuple[Any, ...]
    """With a `Variable` for each tensor."""
    kwargs: dict[str, Any]
    results: tuple[str, ...]
    comment: str = ""
    contexts: tuple[str, ...] = ()
    """The expressions of the ``with`` statement around it, for autocast and ``no_grad``."""
    written: tuple[str, ...] = ()
    """The variables that it writes to. It gets copies, so that each variable keeps its value."""
    is_cast: bool = False
    """It only rounds its first argument."""
    makes_floats: bool = False
    """It makes floats from no floats, so its dtype does not follow from that of its inputs."""
    unpacks: bool = False
    """It returns a sequence, however many `results` there are."""
    definition: "Definition | None" = None
    """What `function` is, if that is not torch's."""

    @property
    def op(self) -> str:
        parts = self.function.split(".")
        return parts[3] if self.function.startswith("torch.ops.") else parts[-1]

    def expression(self) -> str:
        def copied(_: str, leaf: Any) -> Any:
            is_written = isinstance(leaf, Variable) and leaf.name in self.written
            return Variable(f"{leaf.name}.clone()") if is_written else leaf

        args, kwargs = map_leaves(self.args, "", copied), map_leaves(self.kwargs, "", copied)
        method = self.function.removeprefix("torch.Tensor.")
        if method == self.function or not (args and isinstance(args[0], Variable)):
            return f"{self.function.replace('torch.nn.functional.', 'F.')}({arguments(args, kwargs)})"
        if method.endswith(".__get__"):
            return f"{args[0].name}.{method.removesuffix('.__get__')}"
        if method == "__getitem__":
            return f"{args[0].name}[{subscript(args[1])}]"
        if method in _SIGNS:
            left = literal(args[1])
            return f"{f'({left})' if left.startswith('-') else left} {_SIGNS[method]} {args[0].name}"
        return f"{args[0].name}.{method}({arguments(args[1:], kwargs)})"

    def lines(self) -> list[str]:
        note = f"  {comment(self.comment)}" if self.comment else ""
        if self.op == "__setitem__":
            target, index, value = self.args
            copy = [f"{name} = {target.name}.clone()" for name in self.results]
            return [*copy, f"{(*self.results, target.name)[0]}[{subscript(index)}] = {literal(value)}{note}"]
        if not self.results:
            return [self.expression() + note]
        names = ", ".join(self.results)
        target = f"[{names}]" if self.unpacks and len(self.results) == 1 else names
        return [f"{target} = {self.expression()}{note}"]

    def with_precision(self, switch: str, value: str) -> "Step":
        """With ``fp32_precision`` of the object in ``torch.backends`` that `switch` names set to `value`."""
        return attrs.evolve(self, contexts=(*self.contexts, f"fp32_precision({switch}, {literal(value)})"))

    def in_dtype(self, dtype: torch.dtype) -> Iterator["Step"]:
        """The same step in a program that holds all floats in `dtype`."""
        contexts = tuple(
            it for it in self.contexts if not it.startswith(("torch.autocast", "fp32_precision"))
        )
        if self.op in _FLOAT_CASTS or (self.is_cast and self.op in ("to", "type", "type_as")):
            yield Step("torch.Tensor.to", (self.args[0], dtype), {}, self.results, self.comment, contexts)
            return

        def changed(_: str, leaf: Any) -> Any:
            is_float = isinstance(leaf, torch.dtype) and leaf.is_floating_point
            return dtype if is_float and self.op != "view" else leaf

        args, kwargs = map_leaves(self.args, "", changed), map_leaves(self.kwargs, "", changed)
        yield attrs.evolve(self, args=args, kwargs=kwargs, contexts=contexts)
        for name in self.results if self.makes_floats else ():
            yield Step("torch.Tensor.to", (Variable(name), dtype), {}, (name,), contexts=contexts)

    def resized(self, resize: Resize) -> "Step":
        def changed(path: str, leaf: Any) -> Any:
            if type(leaf) is not int or path.startswith("dim"):
                return leaf
            if self.op == "__getitem__" and path[-1].isdigit():  # an index, and no bound of a slice
                return resize.index(leaf)
            is_size = self.op in _SIZED or ("." in path and self.op not in _AXES)
            return resize.size(leaf) if is_size else leaf

        args, kwargs = map_leaves(self.args, "", changed), map_leaves(self.kwargs, "", changed)
        definition = self.definition and self.definition.resized(resize)
        return attrs.evolve(self, args=args, kwargs=kwargs, definition=definition)


def step_of(
    captured: CapturedCall,
    inputs: Sequence[str],
    results: Sequence[str],
    *,
    device: str = "cpu",
    no_grad: bool = False,
    function: str | None = None,
    **fields: Any,
) -> Step:
    """The call on the variables `inputs`, which stand for its tensors. `fields` are those of `Step`."""
    if (function := function or function_name(captured.func)) is None:
        what = captured.address or getattr(captured.func, "__name__", "a call")
        raise NotReproducibleError(
            f"{what} is not one of torch's own operators, so it needs the model's code"
        )

    def spelled(_: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Generator):
            return None  # the script seeds the default generator
        return Variable(inputs[leaf.place]) if isinstance(leaf, TensorSlot) else plain(leaf)

    args, kwargs = (plain(map_leaves(it, "", spelled)) for it in (captured.args, captured.kwargs))
    contexts = ["torch.no_grad()"] * no_grad
    if captured.autocast is not None:
        contexts.append(f"torch.autocast({literal(torch.device(device).type)}, {literal(captured.autocast)})")
    written = tuple(inputs[place] for place in captured.written or ())
    step = Step(function, args, kwargs, tuple(results), contexts=tuple(contexts), written=written, **fields)
    return attrs.evolve(step, unpacks=step.unpacks or step.op in _SEQUENCES)


def lines_of(steps: Iterable[Step]) -> Iterator[str]:
    for contexts, group in itertools.groupby(steps, lambda it: it.contexts):
        if contexts:
            yield f"with {', '.join(contexts)}:"
        yield from ("    " * bool(contexts) + line for step in group for line in step.lines())


@attrs.frozen
class Gradients:
    """Makes `Operators` return the gradients of some inputs, in place of its results."""

    of: tuple[str, ...]
    """The names of those inputs."""
    weights: tuple[Input, ...]
    """The gradient of each result."""
    index: tuple[int | slice, ...] | None = None
    """Only this part of the one gradient is returned."""

    def before(self) -> list[str]:
        return [f"{name}.requires_grad_()" for name in dict.fromkeys(self.of)]

    def after(self, results: str) -> str:
        weights = ", ".join(it.name for it in self.weights)
        found = f"gradients({results}, [{', '.join(self.of)}], [{weights}])"
        return f"return {found}" if self.index is None else f"return [{found}[0][{subscript(self.index)}]]"

    def resized(self, resize: Resize) -> Self:
        index = self.index and tuple(resize.index(it) if isinstance(it, int) else it for it in self.index)
        return attrs.evolve(self, index=index)


@attrs.frozen
class Operators:
    """The `Program` of eager PyTorch. Other programs wrap it."""

    operands: tuple[Input, ...]
    steps: tuple[Step, ...]
    results: tuple[str, ...]
    """The names of the variables that it returns."""
    gradients: Gradients | None = None
    is_random: bool = False

    is_slow = False

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (*self.operands, *(self.gradients.weights if self.gradients else ()))

    def in_dtype(self, dtype: torch.dtype) -> Self:
        """The same operators with every float in `dtype`, and without autocast."""

        def cast(it: Input) -> Input:
            if it.dtype.is_complex:
                return attrs.evolve(it, dtype=torch.promote_types(dtype, torch.float32).to_complex())
            return attrs.evolve(it, dtype=dtype) if it.dtype.is_floating_point else it

        steps = tuple(it for step in self.steps for it in step.in_dtype(dtype))
        return attrs.evolve(self, operands=tuple(map(cast, self.operands)), steps=steps)

    def resized(self, resize: Resize) -> Self:
        steps = tuple(it.resized(resize) for it in self.steps)
        return attrs.evolve(self, steps=steps, gradients=self.gradients and self.gradients.resized(resize))

    def source(self) -> Source:
        return self.around(list(lines_of(self.steps)), f"[{', '.join(self.results)}]")

    def around(self, lines: list[str], results: str) -> Source:
        """The source of `lines`, which compute the expression `results` in a way of their own."""
        definitions = [it.definition.text() for it in self.steps if it.definition]
        if any(it.startswith("fp32_precision") for step in self.steps for it in step.contexts):
            definitions.append(_PRECISION)
        lines = ["torch.manual_seed(0)"] * self.is_random + lines
        if self.gradients is None:
            lines = [*lines, f"return {results}"]
        else:
            lines = [*self.gradients.before(), *lines, self.gradients.after(results)]
            definitions.append(_GRADIENTS)
        keeps_sizes = any(it.definition.keeps_sizes for it in self.steps if it.definition)
        return Source(lines, definitions=tuple(definitions), keeps_sizes=keeps_sizes)
