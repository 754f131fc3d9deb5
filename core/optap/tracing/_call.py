"""`Call`, which describes one operator call to a hook, and helpers that read or replace its inputs."""

import functools
import hashlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from optap.tracing import _roles
from optap.tracing._hook_table import AddressHooks
from optap.tracing._rules import Category, GemmAxes, OpInfo
from optap.tracing._state import Scope
from optap.tracing._tensor_tree import PLAIN_TENSORS, replace_at, tensors_in

# `Call.source` finds the functions that call hooks by these names, in this package.
_HOOK_RUNNERS = ("run_hooks", "__torch_function__")
_NOT_THE_MODEL = {"torch", "optap", "optap_plugins", "contextlib", "functools"}


@functools.lru_cache(maxsize=1024)
def _package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def seed_of(*parts: object) -> int:
    """A 63-bit seed that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


class Call:
    """One call of an operator. optap makes one for each call that has hooks, and passes it to them.

    Attributes:
        func: The torch function that is called.
        args: Its positional arguments. A ``before`` or ``around`` hook may assign them.
        kwargs: Its keyword arguments, likewise.
    """

    __slots__ = ("_hooks", "_memory", "_op", "_scope", "args", "func", "kwargs")

    def __init__(
        self,
        hooks: AddressHooks,
        scope: Scope,
        op: OpInfo,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self._hooks = hooks
        self._scope = scope
        self._op = op
        self._memory: dict[Any, Any] | None = None

    @property
    def address(self) -> str:
        """``module/op/n``: the call is the n-th of this operator, from 0, in this call of the module."""
        return self._hooks.address

    @property
    def module(self) -> str:
        """The path of the innermost module."""
        return self._hooks.module

    @property
    def owner(self) -> nn.Module:
        """The innermost module itself."""
        return self._hooks.owner

    @property
    def op(self) -> str:
        """The operator's name, as in the address. ``a + b`` and ``torch.add(a, b)`` are both ``add``."""
        return self._hooks.op

    @property
    def category(self) -> Category | None:
        """The `OperatorRule.category` that a rule gives the operator. optap's own rules give none."""
        return self._op.category

    @property
    def visit(self) -> int:
        """How often the module has been called before, within this outermost call of the model."""
        return self._scope.visit

    @property
    def step(self) -> int:
        """The number of the tap's current step."""
        return self._scope.forward.step

    @property
    def forward(self) -> int:
        """How many outermost calls of the model came before this one, within the step."""
        return self._scope.forward.number

    @property
    def seed(self) -> int:
        """A seed that differs by step, forward, address and visit, and is the same in a recomputation."""
        return seed_of(self.step, self.forward, self.address, self.visit)

    @property
    def recomputing(self) -> bool:
        """Whether activation checkpointing is running this call again."""
        return self._scope.forward.recomputing

    @property
    def memory(self) -> dict[Any, Any]:
        """A dict in which hooks can keep things for this call. Its recomputation gets the same dict."""
        if self._memory is None:
            self._memory = {}
        return self._memory

    @property
    def in_place(self) -> bool:
        """Whether the operator writes its result into its first argument."""
        return self._op.in_place or (not self._op.is_module and bool(self.kwargs.get("inplace")))

    @property
    def tensors(self) -> list[torch.Tensor]:
        """All tensors among the arguments, positional before keyword, nested ones too."""
        return tensors_in((*self.args, *self.kwargs.values()) if self.kwargs else self.args)

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        """The tensor arguments that have a role, under the keys ``activation``, ``weight`` and ``other``."""
        tensors = self.tensors
        return {role: tensors[place] for role, place in roles_of(self, tensors)[0].items()}

    def parameter_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The parameter that `tensor` is, or is a cast or a view of; None if there is none."""
        return _roles.parameter_of(tensor, self._scope.forward, self._hooks.owner)

    @property
    def source(self) -> str | None:
        """``file:line`` in the model's own code. It comes from the stack, so read it inside the hook."""
        frame: FrameType | None = sys._getframe(1)
        # Skip the frames of the hook, and then those of libraries.
        while frame is not None and not (
            frame.f_code.co_name in _HOOK_RUNNERS and frame.f_globals.get("__package__") == __package__
        ):
            frame = frame.f_back
        while frame is not None:
            package = _package_of(frame.f_globals.get("__name__"))
            if package == "click":  # a command called a model that is made of torch's modules alone
                return None
            # A model that ships with a plugin, such as the demo's, is still a model.
            if package not in _NOT_THE_MODEL or (
                package == "optap_plugins" and isinstance(frame.f_locals.get("self"), nn.Module)
            ):
                return f"{frame.f_code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        return None

    def __repr__(self) -> str:
        return f"<Call {self.address}@{self.visit} in step {self.step}>"


def roles_of(call: Call, tensors: list[torch.Tensor]) -> tuple[dict[str, int], torch.Tensor | None]:
    """The position in `tensors` (``call.tensors``) of the input in each role, and the weight's parameter."""
    found = _roles.candidates(call._op, call.args, call.kwargs)
    parameters = {place: call.parameter_of(tensors[place]) for _, place in found}
    for keyword, place in found:
        if keyword == "weight" and parameters[place] is None and is_parametrized(call.owner, "weight"):
            parameters[place] = tensors[place]
    roles = _roles.assign(call._op, found, {place: p is not None for place, p in parameters.items()})
    return roles, parameters[roles["weight"]] if "weight" in roles else None


def gemm_axes(call: Call, factors: list[torch.Tensor]) -> GemmAxes | None:
    """The axes that the call sums over, given its inputs that have roles. None if it is no GEMM."""
    axes_of: Any = call._op.gemm
    if axes_of is None or len(factors) != 2:
        return None
    more = [call.args] if getattr(axes_of, "takes_arguments", False) else []
    return axes_of(factors[0].ndim, factors[1].ndim, *more)  # type: ignore[no-any-return]


def mark_as_weight(call: Call, tensor: torch.Tensor, parameter: torch.Tensor) -> None:
    """Have `tensor`, which a hook puts in the place of `parameter`, count as that weight for later hooks."""
    for scope in call._scope:
        _roles.remember_weight(scope.forward, tensor, parameter, parameter)


def replace_inputs(call: Call, replacements: dict[int, torch.Tensor]) -> None:
    """Replace tensors among the call's arguments. The keys are positions in ``call.tensors``."""
    args, count = list(call.args), max(replacements, default=-1) + 1
    if count <= len(args) and PLAIN_TENSORS.issuperset(map(type, args[:count])):  # the usual case
        for place, tensor in replacements.items():
            args[place] = tensor
        call.args = tuple(args)
    else:
        call.args, call.kwargs = replace_at((call.args, call.kwargs), replacements)
