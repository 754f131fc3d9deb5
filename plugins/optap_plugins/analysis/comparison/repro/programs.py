"""Turn some calls of a tape into a program for a script."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from optap_plugins.analysis.comparison.runs.functions import FunctionResults
from optap_plugins.analysis.comparison.runs.shortcuts import switch_of
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall
from optap_plugins.repro import (
    Gradients,
    Input,
    NotReproducibleError,
    Operators,
    Step,
    Tensors,
    Variable,
    step_of,
)
from optap_plugins.repro.autograd_functions import OpaqueFunctionError, step_of_function
from optap_plugins.repro.copied_functions import step_of_copy

_MOST_STEPS = 300


class TapeProgram:
    """Builds the `Operators` of one side. A value that none of its calls makes is read from the file."""

    def __init__(self, tape: Tape, tensors: Tensors, role: str) -> None:
        self.tape, self._tensors, self._role = tape, tensors, role
        self.names: dict[int, str] = {}
        """The variable for each value so far."""
        self.stored: list[int] = []
        """The values that it reads as its own tape has them."""
        self._operands: list[Input] = []
        self._steps: list[Step] = []
        self._is_random = False

    def read(self, number: int, source: tuple[Tape, int] | None = None) -> str:
        """A new variable for a value, which holds the value `source` of the other tape if that is given."""
        tape, stored = source or (self.tape, number)
        value, root = self.tape.values[number], tape.root(stored)
        if stored not in tape.store:
            raise NotReproducibleError(f"the saved run does not hold {root.name or 'an input of it'}")
        maker = tape.producer(root.root)
        about = root.name or ("" if maker is None else f"from {maker.address}")
        found = self._tensors.add(tape.store.get(stored), "w" if root.is_state else "x", about)
        if source is None:
            self.stored.append(number)
        dtype = value.dtype if value.is_float == tape.values[stored].is_float else found.dtype
        return self.take(number, attrs.evolve(found, dtype=dtype, device=value.device))

    def take(self, number: int, given: Input) -> str:
        """A new variable for a value. Equal tensors are stored once, and still have a gradient each."""
        taken = sum(it.key == given.key for it in self._operands)
        self.names[number] = name = f"{given.key}_{taken}" if taken else given.key
        self._operands.append(attrs.evolve(given, name=name))
        return name

    def variable(self, number: int) -> str:
        return self.names.get(number) or self.read(number)

    def apply(self, method: str, name: str, *args: Any, comment: str = "") -> str:
        """Add a call of one of a tensor's methods that the model did not make."""
        result = f"v{len(self._steps)}"
        self._steps.append(Step(f"torch.Tensor.{method}", (Variable(name), *args), {}, (result,), comment))
        return result

    def add(self, call: TapeCall, inputs: Sequence[str] | None = None) -> list[str]:
        """Add a call, on `inputs` if those are given, and return the variables of its results."""
        tape = self.tape
        if len(self._steps) >= _MOST_STEPS:
            raise NotReproducibleError(
                f"the fault is not narrowed down to fewer than {_MOST_STEPS} operators"
            )
        # What a Function's kernel has made is taken for its result. `Repro.recorded` puts that to the test.
        captured = call.captured or (tape.kernel_calls.get(call) if len(call.outputs) == 1 else None)
        if captured is None:
            raise NotReproducibleError(
                f"{call.address} computes outside torch's operators, so it needs the model's code"
                if call in tape.kernels.values()
                else f"the saved run has the results of {call.address}, and not the call itself"
            )
        inputs = list(map(self.variable, call.inputs)) if inputs is None else inputs
        stem, count = f"v{len(self._steps)}", len(call.outputs)
        results = [stem] if count == 1 else [f"{stem}_{at}" for at in range(count)]
        if isinstance(function := captured.func, FunctionResults):
            given = function.cls, captured, tape.tensors(call.inputs), function.places
            name = f"{self._role.title()}Function{sum(bool(it.definition) for it in self._steps)}"
            options: dict[str, Any] = {
                "name": name,
                "inputs": inputs,
                "results": results,
                "comment": call.address,
            }
            step = (step_of_copy if call.captured is None else _step_of_function)(*given, **options)
        else:
            values = [tape.values[number] for number in (*call.inputs, *call.outputs)]
            step = step_of(
                captured,
                inputs,
                results,
                device=values[-1].device,
                no_grad=call.untracked and not call.in_function,
                comment=call.address,
                is_cast=call.is_cast,
                makes_floats=values[-1].dtype.is_floating_point
                and not any(it.is_float for it in values[:-count]),
            )
            if (
                step.op == "view" and values[0].dtype == values[-1].dtype
            ):  # the file does not keep all strides
                step = attrs.evolve(step, function="torch.Tensor.reshape") if _has_sizes(step) else step
            if call.shortcut and (switch := switch_of(call, values[-1].device)):
                step = step.with_precision(switch, call.shortcut)
        self._steps.append(step)
        self._is_random |= call.is_random
        self.names.update(zip(call.outputs, results, strict=True))
        return results

    def add_all(self, calls: Iterable[TapeCall]) -> None:
        for call in calls:
            self.add(call)

    def operators(self, results: Iterable[str], gradients: Gradients | None = None) -> Operators:
        return Operators(
            tuple(self._operands), tuple(self._steps), tuple(results), gradients, self._is_random
        )


def _step_of_function(*args: Any, **options: Any) -> Step:
    try:
        return step_of_function(*args, **options)
    except OpaqueFunctionError:
        return step_of_copy(*args, **options)


def _has_sizes(step: Step) -> bool:
    return not step.kwargs and not any(isinstance(it, torch.dtype) for it in step.args)
