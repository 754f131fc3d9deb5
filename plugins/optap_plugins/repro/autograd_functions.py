"""Write an ``autograd.Function`` anew from the operators that its forward and its backward call."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import attrs
import torch
from torch.overrides import TorchFunctionMode

from optap.features import version_of
from optap.tracing import tensors_in
from optap_plugins.capture import CapturedCall
from optap_plugins.capture.arguments import map_leaves, without_tensors
from optap_plugins.capture.generators import save_torch_generators
from optap_plugins.repro.literals import Variable, comment, literal
from optap_plugins.repro.operators import Gradients, Operators, Step, lines_of, step_of
from optap_plugins.repro.program import NotReproducibleError, Resize, Tensors
from optap_plugins.repro.trials import error_between, run

# They hand a tensor's elements to code that is no operator.
_LEAVING = frozenset(
    "item tolist numpy data_ptr __array__ __dlpack__ __float__ __int__ __index__ __complex__".split()  # noqa: SIM905
)
_SAME = 1e-2  # the largest error at which the copy counts as the Function, even with an unordered sum


@attrs.frozen
class _Function:
    """The `Definition` of a Function's class. Its tensor arguments are ``a0``, ``a1``..."""

    name: str
    original: str
    count: int
    forward: tuple[Step, ...]
    results: tuple[str, ...]
    saved: tuple[str, ...]
    backward: tuple[Step, ...]
    gradients: tuple[Variable | None, ...]
    keeps_sizes = False

    def resized(self, resize: Resize) -> Self:
        forward, backward = (
            tuple(it.resized(resize) for it in steps) for steps in (self.forward, self.backward)
        )
        return attrs.evolve(self, forward=forward, backward=backward)

    def text(self) -> str:
        saved = ", ".join(self.saved)
        forward = [
            *lines_of(self.forward),
            f"ctx.save_for_backward({saved})",
            f"return {', '.join(self.results)}",
        ]
        backward = [f"[{saved}] = ctx.saved_tensors", *lines_of(self.backward)]
        backward.append(f"return {', '.join(map(literal, self.gradients))}")
        lines = [f"class {self.name}(torch.autograd.Function):  {comment(self.original)}"]
        for method, prefix, count, body in (
            ("forward", "a", self.count, forward),
            ("backward", "d", len(self.results), backward),
        ):
            parameters = ", ".join(["ctx", *(f"{prefix}{at}" for at in range(count))])
            lines += ["    @staticmethod", f"    def {method}({parameters}):"]
            lines += [*(f"        {line}" for line in body), ""]
        return "\n".join(lines).rstrip()


class _Recorder(TorchFunctionMode):
    """Turns each operator that runs inside it into a step. Steps write in place where the operators do."""

    def __init__(self, what: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self.steps: list[Step] = []
        self.failure: NotReproducibleError | None = None
        self._what = what
        self._known: list[tuple[torch.Tensor, str]] = []

    def name(self, tensor: torch.Tensor, name: str | None = None) -> str:
        self._known.append((tensor, name or f"t{len(self._known)}"))
        return self._known[-1][1]

    def name_of(self, tensor: torch.Tensor) -> str:
        """Autograd makes a new object for a tensor that it has saved or returns, on the same memory."""
        found = [name for it, name in self._known if it is tensor]
        if found := found or [name for it, name in self._known if _place(it) == _place(tensor)]:
            return found[-1]
        raise _opaque(self._what)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        try:  # the user's code may catch errors, so none is raised through it
            self._record(func, args, kwargs or {}, result)
        except NotReproducibleError as error:
            self.failure = self.failure or error
        return result

    def _record(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name, results = getattr(func, "__name__", ""), tensors_in(result)
        if name in _LEAVING:
            raise _opaque(self._what)
        if results or name == "__setitem__":
            tensors: list[torch.Tensor] = []
            args, kwargs = without_tensors((tuple(args), kwargs), tensors)
            captured = CapturedCall(func, args, kwargs, name)
            inputs = list(map(self.name_of, tensors))
            unpacks = isinstance(result, tuple | list)
            self.steps.append(step_of(captured, inputs, list(map(self.name, results)), unpacks=unpacks))


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class OpaqueFunctionError(NotReproducibleError):
    """The Function's operators do not do all its work. `step_of_copy` can then bring it into a script."""


def _opaque(what: str) -> OpaqueFunctionError:
    return OpaqueFunctionError(
        f"{what} computes outside torch's operators, as in NumPy, so it needs the model's code"
    )


def step_of_function(
    cls: Any,
    captured: CapturedCall,
    tensors: Sequence[torch.Tensor],
    places: Sequence[int],
    *,
    name: str,
    inputs: Sequence[str],
    results: Sequence[str],
    comment: str,
) -> Step:
    """A call of the class `name`, which does what the Function `cls` does on `tensors`.

    `captured` has its arguments, `places` says which of its results the `results` are, and `inputs` has a
    variable for each tensor.
    """
    what = f"the autograd.Function {cls.__name__}"
    restore = save_torch_generators({it.device for it in tensors})
    try:
        with torch.enable_grad():
            leaves = [it.detach().requires_grad_(it.is_floating_point() or it.is_complex()) for it in tensors]
            function, written, weights, real = _trace(cls, captured, leaves, name, what)
            names = [f"unused{at}" for at in range(len(function.results))]
            for place, result in zip(places, results, strict=True):
                names[place] = result
            args = tuple(map(Variable, inputs))
            copied = tuple(inputs[it] for it in written)
            step = Step(f"{name}.apply", args, {}, tuple(names), comment, written=copied, definition=function)
            restore()
            _check(step, inputs, leaves, weights, real, what)
    finally:
        restore()
    return step


def _trace(
    cls: Any, captured: CapturedCall, leaves: list[torch.Tensor], name: str, what: str
) -> tuple[_Function, list[int], list[torch.Tensor], list[torch.Tensor]]:
    """The class, the inputs that it writes to, gradients for its results, and those that it gave for them."""
    recorder = _Recorder(what)
    given = [it.clone() for it in leaves]
    versions = list(map(version_of, given))
    for at, tensor in enumerate(given):
        recorder.name(tensor, f"a{at}")
    args, _ = captured.bind(given)
    with recorder:
        result = cls.apply(*args)
    outputs = list(result) if isinstance(result, tuple) else [result]
    if not all(isinstance(it, torch.Tensor) for it in outputs):
        raise NotReproducibleError(f"{what} returns more than tensors")
    results = tuple(map(recorder.name_of, outputs))
    forward, recorder.steps = tuple(recorder.steps), []
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(it.shape, generator=generator, device="cpu").to(it) for it in outputs]
    incoming = [it.clone() for it in weights]
    for at, tensor in enumerate(incoming):
        recorder.name(tensor, f"d{at}")
    node = next(it.grad_fn for it in outputs if it.grad_fn is not None)
    with torch.no_grad(), recorder:
        returned = node.apply(*incoming)
    if recorder.failure is not None:
        raise recorder.failure
    by_argument = {
        id(arg): it
        for arg, it in zip(args, returned if isinstance(returned, tuple) else (returned,), strict=False)
    }
    real = [by_argument.get(id(it)) if it.requires_grad else None for it in given]
    gradients = tuple(None if it is None else Variable(recorder.name_of(it)) for it in real)
    read: list[Any] = []
    map_leaves(
        [gradients, *((it.args, it.kwargs) for it in recorder.steps)], "", lambda _, it: read.append(it)
    )
    before = {*(f"a{at}" for at in range(len(given))), *(it for step in forward for it in step.results)}
    saved = tuple(sorted({it.name for it in read if isinstance(it, Variable)} & before))
    function = _Function(
        name, cls.__name__, len(given), forward, results, saved, tuple(recorder.steps), gradients
    )
    written = [at for at, it in enumerate(given) if version_of(it) != versions[at]]
    filled = [
        torch.zeros_like(leaf) if it is None else it.sum_to_size(leaf.shape)
        for leaf, it in zip(leaves, real, strict=True)
        if leaf.requires_grad
    ]
    return function, written, weights, [it.detach().cpu() for it in (*outputs, *filled)]


def _check(
    step: Step,
    names: Sequence[str],
    leaves: list[torch.Tensor],
    weights: list[torch.Tensor],
    real: list[torch.Tensor],
    what: str,
) -> None:
    """A custom kernel may fill a tensor where no operator is seen, so the copy is held to the original."""
    tensors = Tensors()
    own = [f"x{at}" for at in range(len(leaves))]
    operands = tuple(attrs.evolve(tensors.add(it), name=name) for name, it in zip(own, leaves, strict=True))
    written = tuple(a for a, b in zip(own, names, strict=True) if b in step.written)
    step = attrs.evolve(step, args=tuple(map(Variable, own)), written=written)
    forward = Operators(operands, (step,), step.results)
    wanted = tuple(name for name, it in zip(own, leaves, strict=True) if it.requires_grad)
    backward = attrs.evolve(
        forward, gradients=Gradients(wanted, tuple(tensors.add(it, "g") for it in weights))
    )
    restore = save_torch_generators({it.device for it in leaves})
    results = run(forward, tensors.by_key)
    restore()
    if error_between([*results, *run(backward, tensors.by_key)], real) > _SAME:
        raise _opaque(what)
