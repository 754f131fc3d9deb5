"""The simulated device's random generators. torch has no way to make one for a backend written in Python."""

import contextlib
import threading
import weakref

import torch

from simulated.state import DEVICE, NAME

HostGenerator = torch.Generator
# A kernel gets another Python object for the same generator, so they are known by address.
_ours = weakref.WeakValueDictionary()
_lock = threading.RLock()


class DeviceGenerator(HostGenerator):
    """A CPU generator that claims to be the device's. Kernels accept no other."""

    device = DEVICE

    def __init__(self):
        _ours[self._cdata] = self


class _Dispatching(type):
    def __call__(cls, device="cpu"):
        return DeviceGenerator() if torch.device(device).type == NAME else HostGenerator(device)

    def __instancecheck__(cls, value):
        return isinstance(value, HostGenerator)


class Generator(metaclass=_Dispatching):
    """Takes the place of `torch.Generator`, and knows the simulated device too."""


default = DeviceGenerator()


def check(generator):
    if generator._cdata not in _ours:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")


@contextlib.contextmanager
def as_host_default():
    """A block in which CPU kernels draw from the device's default generator, and not from the host's."""
    with _lock:
        host_state = torch.default_generator.get_state()
        torch.default_generator.set_state(default.get_state())
        try:
            yield
        finally:
            default.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(host_state)
