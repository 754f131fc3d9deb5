"""Run a model without a trace: its state, the example and the random generators stay as they were."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn

import optap
from optap.tracing import map_tensors, tensors_in
from optap_plugins.examples import Example, move_example

State = dict[int, tuple[str, torch.Tensor]]


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[State]:
    """Let the model run on copies of its buffers, and put back its plain attributes afterwards.

    Yields the name and the untouched original of each tensor of the model, by the id of the one in use.
    """
    state: State = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise optap.OptapError(f"The lazy parameter {name} has no values yet. Run the model once first.")
        if parameter.is_meta:
            raise optap.OptapError(
                f"The parameter {name} is on the meta device: it has no values to compare."
            )
        state[id(parameter)] = name, parameter
    copies: dict[int, torch.Tensor] = {}
    saved: list[tuple[nn.Module, str, Any]] = []
    buffers = defaultdict(list)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        path, _, name = name.rpartition(".")
        buffers[path].append((name, buffer))
    try:
        for path, module in _in_pytorch(model):
            for name, value in (*buffers[path], *vars(module).items()):
                if isinstance(value, dict):  # most of a module's attributes, and the quickest test
                    continue
                if value is None or isinstance(value, (int, float)):
                    saved.append((module, name, value))
                elif isinstance(value, torch.Tensor) and not value.requires_grad:
                    saved.append((module, name, value))
                    if id(value) not in copies:
                        copies[id(value)] = value.clone()
                        state[id(copies[id(value)])] = f"{path}.{name}".lstrip("."), value
                    setattr(module, name, copies[id(value)])
        yield state
    finally:
        for module, name, value in saved:
            now = getattr(module, name, value)
            if now is not value and not isinstance(now, nn.Module | nn.Parameter):
                setattr(module, name, value)


def _in_pytorch(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """An offloaded part changes none of its buffers, and would compile again for new ones."""
    modules = list(model.named_modules())
    away = {
        id(it) for _, part in modules if isinstance(part, optap.runtime.Offloaded) for it in part.modules()
    }
    return ((path, module) for path, module in modules if id(module) not in away)


def _first_float(model: nn.Module) -> torch.Tensor | None:
    return next((it for it in chain(model.parameters(), model.buffers()) if it.is_floating_point()), None)


def example_for(model: nn.Module, example: Example, made_for: nn.Module | None = None) -> Example:
    """A copy of `example`, in the dtype and on the device of `model` where `made_for` has others."""
    own, other = _first_float(model), None if made_for is None else _first_float(made_for)
    result = _copied(example)
    if own is not None and other is not None:
        if own.device != other.device:
            result = move_example(result, device=own.device)
        if own.dtype != other.dtype:
            result = map_tensors(result, lambda it: it.to(own.dtype) if it.dtype == other.dtype else it)
    return result  # type: ignore[no-any-return]


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_copied(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, nn.Module):
        return value
    try:
        return copy.deepcopy(value)  # a cache that the first run fills must be empty for the second
    except Exception:
        return value


def generators_of(devices: set[torch.device]) -> list[torch.Generator]:
    """The default generators of the host and of `devices`."""
    found = [torch.default_generator]
    for device in devices:
        known = getattr(getattr(torch, device.type, None), "default_generators", ())
        if len(known) > (device.index or 0):
            found.append(known[device.index or 0])
    return found


def devices_of(model: nn.Module, example: Example) -> set[torch.device]:
    return {it.device for it in (*model.parameters(), *model.buffers(), *tensors_in(example))}


@contextlib.contextmanager
def seeded(generators: list[torch.Generator], seed: int) -> Iterator[None]:
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
