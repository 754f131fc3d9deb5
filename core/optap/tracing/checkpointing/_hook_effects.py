"""Record what hooks do inside an activation checkpoint, so that its recomputation can do the same.

A hook that only observed is not called again, so nothing is counted twice. A hook that changed a tensor is
called again, with the random generators that it used set back to where they were.
"""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
import torch
from torch.overrides import TorchFunctionMode

from optap import _torch
from optap._errors import OptapError
from optap.tracing._call import Call
from optap.tracing._hook_table import Hook
from optap.tracing._names import is_in_place, name_of
from optap.tracing._tensor_tree import tensors_in


@attrs.frozen
class _Generator:
    """How to read and set the state of one random generator: torch's, Python's, NumPy's or a hook's own."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    shared: bool = True  # the model may draw from it too


def _same(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else bool(a == b)


def _global_generators(tensors: list[torch.Tensor]) -> list[_Generator]:
    found = [
        _Generator(torch.get_rng_state, torch.set_rng_state),
        _Generator(random.getstate, random.setstate),
    ]
    if (numpy := sys.modules.get("numpy.random")) is not None:
        found.append(_Generator(lambda: _plain(numpy.get_state()), numpy.set_state))
    for device in {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}:
        module = torch.get_device_module(device)
        found.append(
            _Generator(partial(module.get_rng_state, device), partial(module.set_rng_state, device=device))
        )
    return found


def _plain(numpy_state: tuple[Any, ...]) -> tuple[Any, ...]:
    return (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:])


class _SideEffectMode(TorchFunctionMode):
    """On while `CallEffects` runs a hook: notes the generators that it uses and the tensors it writes to."""

    def __init__(self) -> None:
        self.generators: dict[torch.Generator, torch.Tensor] = {}
        self.written: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (generator := kwargs.get("generator")) is not None and generator not in self.generators:
            self.generators[generator] = generator.get_state()
        name, is_operator = name_of(func)
        if (is_operator and is_in_place(name)) or name == "__set__":
            self.written += tensors_in(args[:1])
        return func(*args, **kwargs)

    def wrote_to(self, tensors: list[torch.Tensor]) -> bool:
        # Writes through `.data` raise no version counter.
        return any(_torch.shares_memory(a, b) for a in self.written for b in tensors)


def _leaves(value: Any) -> Iterator[tuple[Any, int]]:
    """Each value in nested arguments, with its version if it is a tensor, to compare after a hook."""
    if isinstance(value, tuple | list | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value, _torch.version_of(value) if isinstance(value, torch.Tensor) else 0


def _checksum(tensors: list[torch.Tensor]) -> torch.Tensor | None:
    """One number, left on the device, that is very likely to change if the tensors' values do."""
    dense = [t.detach() for t in tensors if type(t) is torch.Tensor and t.layout is torch.strided]
    dense = [t for t in dense if t.is_floating_point() and t.element_size() > 1 and _torch.has_data(t)]
    if not dense or _torch.is_transformed():
        return None
    norms = [torch.linalg.vector_norm(t.nan_to_num(0, 0, 0)).float().to(dense[0].device) for t in dense]
    return torch.stack(norms).sum()


def _keep(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), _torch.version_of(tensor)


def _fetch(kept: tuple[torch.Tensor, int]) -> torch.Tensor:
    if _torch.version_of(kept[0]) != kept[1]:
        raise OptapError("A tensor that a hook needs for its gradient was changed in place. Clone it.")
    return kept[0]


def _outside_checkpoint() -> contextlib.AbstractContextManager[Any]:
    """A context in which tensors saved for backward bypass the checkpoint.

    A checkpoint expects as many saved tensors in both runs, and a hook that is not called again saves none.
    """
    if _torch.saving_is_hooked():
        return torch.autograd.graph.saved_tensors_hooks(_keep, _fetch)
    return contextlib.nullcontext()


@attrs.frozen
class _Effect:
    """What one hook did to one call in the first run. `CallEffects` keeps it for the recomputation."""

    changed: bool  # it replaced or wrote to an argument or the result
    draws: list[tuple[_Generator, Any, Any]]  # each generator that it used, with its state before and after
    given: torch.Tensor | None  # the checksum of the tensors that it was given
    made: torch.Tensor | None  # the checksum of those that it made


class HookEffects:
    """What the hooks of one forward pass did inside checkpoints.

    `_checkpoints` makes it at the first checkpoint, as `ForwardPass.effects`. The recomputations share it.
    """

    def __init__(self) -> None:
        self.calls: dict[tuple[str, int], CallEffects] = {}  # by address and visit
        # An address, and a flag on the device that is true if a hook there was not repeatable. The flags
        # are read together after backward, so that the host does not wait for the device at each call.
        self.pending_checks: list[tuple[str, torch.Tensor]] = []


def effects_of(call: Call) -> "CallEffects | None":
    """The record of what this call's hooks did, or None if there is nothing to record or to repeat.

    It also gives the call the same `Call.memory` in both runs.
    """
    forward_effects: HookEffects | None = call._scope.forward.effects
    if forward_effects is None:
        return None
    effects = forward_effects.calls.get((call.address, call.visit))
    if effects is None:
        if call.recomputing:  # a branch that the model takes only with gradients on
            return None
        effects = forward_effects.calls[call.address, call.visit] = CallEffects()
    call._memory = effects.memory
    return effects


class CallEffects:
    """What the hooks of one call did. `effects_of` makes it, and `run_hooks` runs hooks through it."""

    def __init__(self) -> None:
        self.memory: dict[Any, Any] = {}
        self._effects: dict[Hook, _Effect] = {}
        self._around: list[Hook] | None = None

    def around(self, hooks: tuple[Hook, ...]) -> list[Hook]:
        """The ``around`` hooks that were active in the first run. These are all called again."""
        if self._around is None:
            self._around = [hook for hook in hooks if hook.active]
        return self._around

    def run(self, hook: Hook, call: Call, *result: Any) -> Any:
        """Call a ``before`` hook, or with a `result` an ``after`` hook, and record or repeat its effect."""
        if call.recomputing:
            return self._repeat(hook, call, result) if hook in self._effects else None
        if not hook.active:
            return None
        tensors = tensors_in((call.args, call.kwargs, result))
        leaves = list(_leaves((call.args, call.kwargs, result)))
        states = [(generator, generator.get()) for generator in _global_generators(tensors)]
        with _outside_checkpoint(), _SideEffectMode() as side_effects:
            replacement = hook.function(call, *result)
        if not result or replacement is result[0]:
            replacement = None
        now = list(_leaves((call.args, call.kwargs, result)))
        changed = (
            replacement is not None
            or len(now) != len(leaves)
            or any(a is not b or i != j for (a, i), (b, j) in zip(leaves, now, strict=True))
            or side_effects.wrote_to(tensors)
        )
        states += [
            (_Generator(g.get_state, g.set_state, False), s) for g, s in side_effects.generators.items()
        ]
        draws = [(g, before, after) for g, before in states if not _same(before, after := g.get())]
        if changed or draws:
            sums = _sums(call, tensors, result, replacement) if changed else (None, None)
            self._effects[hook] = _Effect(changed, draws, *sums)
        return replacement

    def _repeat(self, hook: Hook, call: Call, result: tuple[Any, ...]) -> Any:
        effect = self._effects[hook]
        tensors = tensors_in((call.args, call.kwargs, result))
        found = [generator.get() for generator, _, _ in effect.draws]
        replacement = None
        try:
            if effect.changed:
                for generator, before, _ in effect.draws:
                    generator.set(before)
                with _outside_checkpoint():
                    replacement = hook.function(call, *result)
                _verify(call, effect, *_sums(call, tensors, result, replacement if result else None))
        finally:
            for (generator, before, after), state in zip(effect.draws, found, strict=True):
                # Where the checkpoint has wound a generator back, the model's own draws go on from here.
                generator.set(after if generator.shared and _same(state, before) else state)
        return replacement


def _sums(
    call: Call, given: list[torch.Tensor], result: tuple[Any, ...], replacement: Any
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The checksums of the tensors that a hook was given, and of those that it made."""
    made = tensors_in(replacement) if result else call.tensors
    return _checksum(given), _checksum(made)


def _verify(call: Call, effect: _Effect, given: torch.Tensor | None, made: torch.Tensor | None) -> None:
    """Warn, once backward has ended, if the hook made something else of the same tensors."""
    effects: HookEffects | None = call._scope.forward.effects
    if effects is None or _torch.backward_id() == -1:
        return
    if given is None or made is None or effect.given is None or effect.made is None:
        return
    tracer = call._scope.forward.tracer

    def report() -> None:
        pending_checks, effects.pending_checks = effects.pending_checks, []
        flags = torch.stack([flag.to(pending_checks[0][1].device) for _, flag in pending_checks]).tolist()
        for (address, _), differs in zip(pending_checks, flags, strict=True):
            if differs:
                tracer.notify(
                    "unrepeatable",
                    f"A hook on {address} gave another result when checkpointing recomputed it, so "
                    "gradients are wrong. Make it depend on the call alone: seed it from call.seed.",
                )

    if not effects.pending_checks:
        _torch.after_backward(report)
    effects.pending_checks.append(
        (call.address, (given == effect.given).to(made.device) & (made != effect.made))
    )
