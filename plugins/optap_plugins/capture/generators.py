"""Save, seed and restore random generators."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def default_generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """torch's default generators of the host, and of those `devices` whose backend shows them."""
    found = [torch.default_generator]
    for device in devices:
        known = getattr(getattr(torch, device.type, None), "default_generators", ())
        if len(known) > (device.index or 0):
            found.append(known[device.index or 0])
    return found


@contextlib.contextmanager
def seeded(generators: list[torch.Generator], seed: int) -> Iterator[None]:
    """Seed `generators` for the block, and put back their states after it."""
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def save_generator(generator: object) -> Callable[[], object]:
    """A function that gives one of the `GENERATOR_TYPES` the state that it has now."""
    match generator:
        case torch.Generator():
            return partial(generator.set_state, generator.get_state())
        case np.random.RandomState():
            return partial(generator.set_state, generator.get_state())
        case np.random.Generator():
            return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
        case random.Random() if not isinstance(generator, random.SystemRandom):
            return partial(generator.setstate, generator.getstate())
    return lambda: None  # the system's source of randomness has no state


def save_global_generators(devices: Iterable[torch.device]) -> Callable[[], None]:
    """A function that gives Python's, NumPy's and torch's generators the states that they have now."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    restore_torch = save_torch_generators(devices)

    def restore() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        restore_torch()

    return restore


def save_torch_generators(devices: Iterable[torch.device]) -> Callable[[], None]:
    """A function that gives torch's generators for the host and `devices` the states that they have now."""
    actions = [save_generator(torch.default_generator)]
    for device in _accelerators(devices):
        backend = torch.get_device_module(device)
        actions.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))

    def restore() -> None:
        for action in actions:
            action()

    return restore


def seed_global_generators(devices: Iterable[torch.device], seed: int) -> None:
    """Seed Python's and NumPy's generators, and torch's for the host and for `devices`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed would also reseed the devices that the model is not on.
    torch.default_generator.manual_seed(seed)
    for device in _accelerators(devices):
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def _accelerators(devices: Iterable[torch.device]) -> set[torch.device]:
    return {device for device in devices if device.type not in ("cpu", "meta")}
