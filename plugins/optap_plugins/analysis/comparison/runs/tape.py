"""One recorded run: its operator calls, and the values that flow between them."""

from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias

import attrs
import torch

from optap.tracing import Call
from optap_plugins.analysis.comparison.formats.reading import QuantizedWeight
from optap_plugins.capture import CapturedCall, TensorStore
from optap_plugins.operator_names import CASTS, MOVES

Origin = Literal["op", "example", "parameter", "buffer", "unseen", "gradient"]
Scalar = bool | int | float | str | None
CallKey: TypeAlias = tuple[str, int, int]
"""The address, the forward and the visit: what names one call in every run of a model."""


@attrs.define
class Value:
    """A tensor at one moment. Its number is its place in `Tape.values`."""

    origin: Origin
    dtype: torch.dtype
    shape: tuple[int, ...]
    device: str
    root: int
    """The value that this one is a cast or a copy of; else its own number."""
    narrowest: torch.dtype
    """The coarsest dtype on the way from the root."""
    name: str | None = None
    made_by: int | None = None
    """The number of the call whose result it is."""
    function: int | None = None
    """The place in `Tape.functions` of the ``autograd.Function`` that returned it."""

    @property
    def is_state(self) -> bool:
        return self.origin in ("parameter", "buffer")

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


@attrs.define(eq=False)
class TapeCall:
    """One operator call. Its number is its place in `Tape.calls`."""

    number: int
    address: str
    visit: int
    source: str | None
    inputs: list[int]
    outputs: list[int]
    options: dict[str, Scalar] = attrs.Factory(dict)
    """The arguments that are no tensors, by keyword or position: ``eps``, ``1``, ``1.0``..."""
    is_cast: bool = False
    in_place: bool = False
    seed: int | None = None
    """Only in saved runs of the first release, which seeded each call that drew random numbers."""
    autocast: torch.dtype | None = None
    output_gradients: dict[int, int] = attrs.Factory(dict)
    input_gradients: dict[int, int] = attrs.Factory(dict)
    category: str | None = None
    """What an operator rule says that it is."""
    forward: int = 0
    """How many calls of the whole model came before."""
    generator: int | None = None
    """If it drew random numbers, the value that holds the generator's state before it."""
    untracked: bool = False
    """In a run with gradients, autograd was off for it: under ``no_grad`` or inside a Function."""
    in_function: bool = False
    """It is part of the forward of an ``autograd.Function``."""
    shortcut: str | None = None
    """How its kernel was allowed to be less exact than its dtype, such as ``tf32``. See `shortcuts`."""
    captured: CapturedCall | None = None
    """None in a tape from a file or from a runtime, whose calls are never replayed."""
    module: str = attrs.field(init=False)
    op: str = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.module, self.op = self.address.split("/")[:2]

    @property
    def key(self) -> CallKey:
        return self.address, self.forward, self.visit

    @property
    def computes(self) -> bool:
        """Whether it does more than cast, copy or pick elements."""
        return not self.is_cast and self.op not in MOVES and self.category not in ("view", "move")

    @property
    def is_random(self) -> bool:
        return self.generator is not None or self.seed is not None

    @property
    def detaches(self) -> bool:
        return self.op in ("detach", "data")


@attrs.frozen(eq=False)
class QuantizedLayer:
    """The calls of a tape that apply one quantized weight. `find_layers` makes it."""

    weight: QuantizedWeight
    call: int
    """The number of the product or the lookup."""
    operand: int | None
    """The value that is the weight there. None if the call takes it as no tensor."""
    steps: list[int]
    """The numbers of the calls that decode the weight, of that one, and of those that scale its result."""
    result: int


@attrs.define
class Results:
    """What one run of a model gave, as the numbers of values on a tape."""

    outputs: dict[str, int] = attrs.Factory(dict)
    gradients: dict[str, int] = attrs.Factory(dict)
    """By the name of the parameter or the input. One that got no gradient is left out."""


@attrs.define(eq=False)
class Tape:
    """The calls and values of a tapped run, and the results of an untapped one. `record` makes it."""

    store: TensorStore
    values: list[Value] = attrs.Factory(list)
    calls: list[TapeCall] = attrs.Factory(list)
    example: list[int] = attrs.Factory(list)
    tapped: Results = attrs.Factory(Results)
    untapped: Results | None = None
    """Where it equals the tapped run, it has that run's values. Old saved runs may lack it."""
    has_gradients: bool = False
    trainable: list[str] = attrs.Factory(list)
    """The names of the parameters and inputs that require a gradient. Old saved runs lack them."""
    functions: list[TapeCall] = attrs.Factory(list)
    """The calls of ``autograd.Function`` classes. Only a run with gradients sees them."""
    uninitialised: list[TapeCall] = attrs.Factory(list)
    """The calls such as ``torch.empty``, whose floats were set to zero."""
    kernels: dict[int, TapeCall] = attrs.Factory(dict)
    """For a value that no operator made, the Function in whose forward it appeared. It is not saved."""
    kernel_calls: dict[TapeCall, CapturedCall] = attrs.Factory(dict)
    """How each of those Functions was called, for a script. It is not saved."""
    writers: dict[int, TapeCall] = attrs.Factory(dict)
    """For a value that a write through another view has changed, the call that wrote. It is not saved."""
    numbers: dict[str, object] = attrs.Factory(dict)
    """The Python numbers that the model returned beside its tensors. They are not saved."""
    dtype: torch.dtype | None = None
    """The coarsest dtype among the model's parameters, whether it used them or not."""
    knows_inputs: bool = True
    """False for a runtime that shows results only."""
    out_of_memory: list[str] = attrs.Factory(list)
    """The addresses whose replay found no room, not even on the host. It is not saved."""
    quantized: list[QuantizedLayer] = attrs.Factory(list)
    """Only in a tape from a file. In any other, `find_layers` reads them from the weights."""

    def add(
        self, tensor: torch.Tensor, origin: Origin, *, name: str | None = None, made_by: int | None = None
    ) -> int:
        """Describe a tensor. Keeping its elements is up to the caller."""
        number, dtype = len(self.values), tensor.dtype
        shape = () if tensor.is_nested else tuple(tensor.shape)
        self.values.append(Value(origin, dtype, shape, str(tensor.device), number, dtype, name, made_by))
        return number

    def keep(
        self, tensor: torch.Tensor, origin: Origin, *, name: str | None = None, made_by: int | None = None
    ) -> int:
        number = self.add(tensor, origin, name=name, made_by=made_by)
        self.store.put(number, tensor)
        return number

    def root(self, number: int) -> Value:
        return self.values[self.values[number].root]

    def tensors(self, numbers: Iterable[int]) -> list[torch.Tensor]:
        return [self.store.get(number) for number in numbers]

    def has_plain(self, numbers: Iterable[int]) -> bool:
        return all(map(self.store.has_plain, numbers))

    def shapes(self, numbers: Iterable[int]) -> list[tuple[int, ...]]:
        return [self.values[number].shape for number in numbers]

    def producer(self, number: int, *, whole_functions: bool = False) -> TapeCall | None:
        """The call that made a value. A Function stands for its operators if asked, or if they are unseen."""
        value = self.values[number]
        if value.function is not None and (whole_functions or value.made_by is None):
            return self.functions[value.function]
        return None if value.made_by is None else self.calls[value.made_by]

    def ancestors(
        self,
        numbers: Iterable[int],
        stop: Callable[[int], bool],
        *,
        whole_functions: bool = False,
        kernels: bool = False,
    ) -> list[TapeCall]:
        """The calls that led to these values, in order, as far back as values at which to `stop`.

        With `kernels`, the search goes on through those, although they cannot be replayed.
        """
        found: dict[TapeCall, None] = {}
        waiting = list(numbers)
        while waiting:
            number = waiting.pop()
            call = self.producer(number, whole_functions=whole_functions)
            call = call or (self.kernels.get(number) if kernels else None)
            if call is not None and call not in found and not stop(number):
                found[call] = None
                waiting += call.inputs
        return sorted(found, key=lambda call: max(call.outputs))

    def state(self) -> list[int]:
        """The parameters and buffers that the calls use."""
        roots = (self.values[number].root for call in self.calls for number in call.inputs)
        return [number for number in dict.fromkeys(roots) if self.values[number].is_state]

    def activations(self) -> set[int]:
        """The values that depend on a parameter or on a float of the example, unlike positions and masks."""
        found = {
            number
            for number, value in enumerate(self.values)
            if value.is_float and value.origin in ("parameter", "example", "unseen")
        }
        for call in self.calls:
            if not found.isdisjoint(call.inputs):
                found.update(call.outputs)
        return found

    def gradient_of(self, number: int) -> int | None:
        """The value that holds the whole gradient of a value, if it got one."""
        if (call := self.producer(number, whole_functions=True)) is not None:
            return call.output_gradients.get(call.outputs.index(number))
        return self.tapped.gradients.get(self.values[number].name or "")

    @property
    def is_faithful(self) -> bool:
        """Whether tapping changed no bit of the results and the gradients."""
        return self.untapped is None or self.untapped == self.tapped


def key_of(call: Call) -> CallKey:
    return call.address, call.forward, call.visit


def is_cast(call: Call, before: torch.dtype, after: torch.dtype) -> bool:
    """Whether the operator gives the same numbers, but for rounding."""
    converts = call.op in CASTS or call.category == "cast"
    return converts and (before == after or (before.is_floating_point and after.is_floating_point))


_UNITS: dict[torch.dtype, float] = {}


def unit(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding; 0 for integers."""
    if dtype not in _UNITS:
        _UNITS[dtype] = torch.finfo(dtype).eps / 2 if dtype.is_floating_point or dtype.is_complex else 0.0
    return _UNITS[dtype]


def coarsest(dtypes: Iterable[torch.dtype], default: torch.dtype = torch.float32) -> torch.dtype:
    """The floating-point dtype among these that rounds most."""
    floats = (it.to_real() for it in dtypes if it.is_floating_point or it.is_complex)
    return max(floats, key=unit, default=default)


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether it has fewer digits than float32."""
    return unit(dtype) > unit(torch.float32)
