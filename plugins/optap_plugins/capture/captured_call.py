"""`CapturedCall`: an operator call that can be run again, on other tensors or in another process."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs
import torch
from torch.overrides import get_overridable_functions, resolve_name

import optap
from optap.tracing import Call
from optap_plugins.capture import arguments
from optap_plugins.capture.arguments import TensorSlot, map_leaves, without_tensors
from optap_plugins.capture.generators import default_generators, save_torch_generators, seeded
from optap_plugins.capture.tensors import dtype_name, written_tensors

_VERSION = 1
_NESTED = (tuple, list, dict)
# They update their running statistics, though neither their names nor their schemas say so.
_NORMS = ("batch_norm", "instance_norm")
# torch leaves these out of its list of operators, as they take no tensor.
_FACTORIES = (
    "arange as_tensor empty eye full linspace logspace normal ones rand randint randn randperm tensor zeros"
)


@attrs.frozen(eq=False)
class CapturedCall:
    """An operator and its arguments, without the tensors. An analysis makes one in a hook, with `capture`.

    It holds no tensor, so its owner chooses which to keep and where, as in a `TensorStore`.

    Attributes:
        func: The function that was called.
        args: The positional arguments, with a placeholder for each tensor.
        kwargs: The same for the keyword arguments. ``out`` is left out.
        address: The call's address.
        autocast: The dtype of ``torch.autocast``, if that was on for the call's device.
        written: The places of the tensors that the operator writes to; None if that is not known.
    """

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    address: str = ""
    autocast: torch.dtype | None = None
    written: tuple[int, ...] | None = None

    @classmethod
    def capture(cls, call: Call) -> tuple[Self, list[torch.Tensor]]:
        """The captured call and its tensors: ``call.tensors`` without ``out``. They are not copied."""
        tensors: list[torch.Tensor] = []
        args = without_tensors(call.args, tensors)
        kwargs = {key: without_tensors(value, tensors) for key, value in call.kwargs.items() if key != "out"}
        targets = {id(it) for it in (tensors[1:] if call.op in _NORMS else written_tensors(call))}
        written = tuple(place for place, it in enumerate(tensors) if id(it) in targets) if targets else ()
        autocast = _autocast_of(_device_of(tensors, kwargs))
        return cls(call.func, args, kwargs, call.address, autocast, written), tensors

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that are no tensors, by keyword or position: ``eps``, ``1``, ``1.0`` if nested."""
        found: dict[str, Any] = {}
        self._map(lambda path, it: it if type(it) is TensorSlot else found.setdefault(path, it))
        return found

    @property
    def is_torch_operator(self) -> bool:
        """Whether it is one of torch's own operators on tensors, which have no effect beyond those."""
        return resolve_name(self.func) in _torch_operators()

    def map_options(self, function: Callable[[str, Any], Any]) -> Self:
        """The same call, with each of its `options` replaced by ``function(name, value)``."""
        args, kwargs = self._map(lambda path, it: it if type(it) is TensorSlot else function(path, it))
        return attrs.evolve(self, args=args, kwargs=kwargs)

    def bind(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments, with `tensors` in their places."""

        def fill(path: str, leaf: Any) -> Any:
            if type(leaf) is not TensorSlot:
                return leaf
            if leaf.place >= len(tensors):
                raise optap.OptapError(
                    f"{self.address or 'The call'} was given {len(tensors)} tensors: "
                    f"there is none for its argument {path}."
                )
            return tensors[leaf.place]

        # Most calls have no nested tensors, and then need no paths.
        if not any(isinstance(it, _NESTED) for it in (*self.args, *self.kwargs.values())):
            with contextlib.suppress(IndexError):
                args = tuple([tensors[it.place] if type(it) is TensorSlot else it for it in self.args])
                items = self.kwargs.items()
                return args, {key: tensors[it.place] if type(it) is TensorSlot else it for key, it in items}
        return self._map(fill)

    def replay(
        self,
        tensors: Sequence[torch.Tensor],
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
    ) -> Any:
        """Run the operator on `tensors`, under the autocast that it had, and return its result.

        An operator that writes to a tensor gets a copy, and torch's random generators are put back. If the
        operator returns nothing, as ``x[i] = y`` does, the result is its first argument.

        Args:
            tensors: In the order that `capture` gave them.
            dtype: Cast the floating-point tensors to this dtype, and leave autocast off.
            device: Move the tensors there, and put it in place of each device among the arguments.
            seed: Seed the generators that the operator draws from. Default: they go on from their state.
        """
        call, inputs = self, list(tensors)
        if dtype is not None:
            inputs = [it.to(dtype) if it.is_floating_point() else it for it in inputs]
        if device is not None:
            device = torch.device(device)
            inputs = [it.to(device) for it in inputs]
            call = call.map_options(lambda path, it: device if is_device_option(path, it) else it)
        inputs = [it.clone() if self._may_write(place) else it for place, it in enumerate(inputs)]
        device = _device_of(inputs, call.kwargs)
        args, kwargs = call.bind(inputs)
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            kwargs["generator"] = (
                generator.clone_state() if seed is None else torch.Generator(device).manual_seed(seed)
            )
        autocast = self.autocast if dtype is None else None
        with contextlib.ExitStack() as stack:
            stack.callback(save_torch_generators({device}))
            if seed is not None:
                stack.enter_context(seeded(default_generators({device}), seed))
            if autocast != _autocast_of(device):
                stack.enter_context(torch.autocast(device.type, autocast, enabled=autocast is not None))
            result = self.func(*args, **kwargs)
        return args[0] if result is None and args else result

    def encode(self) -> dict[str, Any]:
        """The call in JSON's types. Of an argument that has no such form, only the type's name is kept."""
        return {
            "version": _VERSION,
            "address": self.address,
            "function": resolve_name(self.func) or getattr(self.func, "__name__", self.address),
            "args": arguments.encode(list(self.args)),
            "kwargs": {key: arguments.encode(value) for key, value in self.kwargs.items()},
            "autocast": self.autocast and dtype_name(self.autocast),
        }

    @classmethod
    def decode(cls, data: Mapping[str, Any], func: Callable[..., Any] | None = None) -> Self:
        """The call that `encode` gave `data` for. It raises `optap.OptapError` if there is none.

        The data can name only torch's own operators, never other code. For any other, pass `func`.
        """
        try:
            if data.get("version", _VERSION) > _VERSION:
                raise optap.OptapError(f"The call has version {data['version']}. Upgrade optap to read it.")
            if func is None and (func := _torch_operators().get(data["function"])) is None:
                raise optap.OptapError(f"{data['function']} is not one of torch's own operators on tensors.")
            args = arguments.decode({"tuple": data["args"]})
            kwargs = {key: arguments.decode(value) for key, value in data["kwargs"].items()}
            autocast = None if data["autocast"] is None else arguments.decode({"torch": data["autocast"]})
            return cls(func, args, kwargs, data.get("address", ""), autocast)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise optap.OptapError(f"The call cannot be decoded: {error!r}.") from error

    def _map(self, function: Callable[[str, Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return map_leaves(self.args, "", function), map_leaves(self.kwargs, "", function)

    def _may_write(self, place: int) -> bool:
        return self.written is None or place in self.written


def is_device_option(name: str, value: Any) -> bool:
    return isinstance(value, torch.device) or (name == "device" and value is not None)


def _device_of(tensors: Sequence[torch.Tensor], kwargs: Mapping[str, Any]) -> torch.device:
    """Where a call runs. Beside tensors on an accelerator, it may be given scalars on the host."""
    for tensor in tensors:
        if not tensor.is_cpu:
            return tensor.device
    named = kwargs.get("device")
    return torch.device(named if isinstance(named, str | torch.device) else "cpu")


def _autocast_of(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@functools.cache
def _torch_operators() -> dict[str, Callable[..., Any]]:
    factories = [getattr(torch, name) for name in _FACTORIES.split()]
    functions = itertools.chain(factories, *get_overridable_functions().values())
    return {name: function for function in functions if (name := resolve_name(function))}
