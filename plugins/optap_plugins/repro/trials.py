"""Run the programs of a `Repro` in this process, from the same source that the script gets."""

import functools
import itertools
import math
import sys
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from optap_plugins.repro import script
from optap_plugins.repro.program import NotReproducibleError, Program, Repro

_MARGIN = 8.0  # times the noise: the tolerance, where the fault is far beyond it
_LEAST = 2.0  # times the noise: the smallest error that counts as a fault
_numbers = itertools.count()


def run(program: Program, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """The results of one program. Any error of torch or of a runtime is raised."""
    module = _module_of(script.definitions({"program": program}, tensors))
    stored = {it.key: script.stored_form(tensors[it.key])[0].contiguous() for it in program.inputs}
    sys.modules[module.__name__] = module  # Dynamo imports the module of a function that it inlines
    try:
        with warnings.catch_warnings(action="ignore"):  # the script gives them, when the user runs it
            return [it.detach().cpu() for it in module.program(stored)]
    finally:
        del sys.modules[module.__name__]


def _module_of(source: str) -> Any:
    """Each has a name of its own, since Dynamo remembers the modules that it has imported."""
    module = types.ModuleType(f"_optap_repro_{next(_numbers)}")
    exec(compile(source, "<repro>", "exec", dont_inherit=True), vars(module))
    return module


@functools.cache
def _measure(source: str) -> Callable[..., torch.Tensor]:
    name = source.removeprefix("def ").partition("(")[0]
    return getattr(_module_of(f"import math\nimport torch\n{source}"), name)  # type: ignore[no-any-return]


def error_between(got: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The largest error of an element, as the script measures it."""
    if len(got) != len(expected):
        return math.inf
    errors = map(_measure(script.ERROR), got, expected)
    return max((float(it.max()) for it in errors if it.numel()), default=0.0)


@attrs.frozen(eq=False)
class Trial:
    """What a `Repro` gave on some tensors. `of` runs it."""

    repro: Repro
    tensors: Mapping[str, torch.Tensor]
    expected: list[torch.Tensor]
    got: list[torch.Tensor]
    error: float
    noise: float
    """The error that rounding alone makes."""

    @classmethod
    def of(
        cls, repro: Repro, tensors: Mapping[str, torch.Tensor], expected: list[torch.Tensor] | None = None
    ) -> "Trial":
        if repro.expected is None:
            got = run(repro.got, tensors)
            is_wrong = any(_measure(script.measure(repro))(it).any() for it in got)
            return cls(repro, tensors, [], got, math.inf if is_wrong else 0.0, 0.0)
        expected = run(repro.expected, tensors) if expected is None else expected
        got = run(repro.got, tensors)
        return cls(
            repro, tensors, expected, got, error_between(got, expected), _noise(repro, tensors, expected)
        )

    @property
    def shows_fault(self) -> bool:
        return self.error > _LEAST * self.noise

    @property
    def tolerance(self) -> float:
        """Between the noise and the error, with two digits."""
        return (
            float(f"{min(_MARGIN * self.noise, math.sqrt(self.error * self.noise)):.2g}")
            if self.noise
            else 0.0
        )

    @property
    def kind(self) -> tuple[bool, bool]:
        """Whether shapes differ, and whether one side is not finite. A smaller fault must be of its kind."""
        return [it.shape for it in self.got] != [it.shape for it in self.expected], math.isinf(self.error)

    def check(self, recorded: Sequence[torch.Tensor]) -> None:
        """Raise unless it shows the very fault that the model's own run had."""
        if not self.shows_fault and self.repro.expected is None:
            raise NotReproducibleError("the operator gives finite results when it is run alone")
        if not self.shows_fault:
            raise NotReproducibleError(
                f"run alone, the operators are right: their error is {self.error:.2g}, "
                f"and rounding explains {_LEAST * self.noise:.2g}"
            )
        got = [
            a.reshape(b.shape) if a.numel() == b.numel() else a
            for a, b in zip(self.got, recorded, strict=False)
        ]
        if recorded and error_between(got, recorded) > max(self.tolerance, min(self.error, 1.0) / 4):
            raise NotReproducibleError(
                "run alone, the operators give other results than they did in the model"
            )


def _noise(repro: Repro, tensors: Mapping[str, torch.Tensor], expected: list[torch.Tensor]) -> float:
    if repro.dtype is None:
        return 0.0
    eps = torch.finfo(repro.dtype).eps
    # Kernels for 16 bits compute in 32 and round once. Wider ones round at each step, and approximate.
    least = eps / 2 if eps > torch.finfo(torch.float32).eps else 4 * eps
    least = max(least, repro.noise)
    if repro.control is None:
        return least
    try:
        return max(least, error_between(run(repro.control, tensors), expected))
    except (RuntimeError, NotImplementedError):  # an operator may lack a kernel for that dtype
        return least
