"""One recorded run: its operator calls, and the values that flow between them."""

from collections.abc import Callable
from typing import Literal

import attrs
import torch

from optap.tracing import Call
from optap_plugins.capture import CapturedCall, TensorStore

Origin = Literal["op", "example", "parameter", "buffer", "unseen", "gradient"]
Scalar = bool | int | float | str | None

_CASTS = frozenset(
    "to type type_as float double half bfloat16 cpu cuda contiguous clone detach data".split()  # noqa: SIM905
)
_MOVES = frozenset(
    """
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as t T mT transpose
    permute movedim getitem narrow select split chunk unbind repeat repeat_interleave flip roll
    embedding index_select gather
    """.split()  # noqa: SIM905
)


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

    @property
    def is_state(self) -> bool:
        return self.origin in ("parameter", "buffer")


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
    """Set if it drew random numbers."""
    autocast: torch.dtype | None = None
    output_gradients: dict[int, int] = attrs.Factory(dict)
    input_gradients: dict[int, int] = attrs.Factory(dict)
    category: str | None = None
    """What an operator rule says that it is."""
    captured: CapturedCall | None = None
    """None in a tape from a file or from a runtime, whose calls are never replayed."""

    @property
    def module(self) -> str:
        return self.address.partition("/")[0]

    @property
    def op(self) -> str:
        return self.address.split("/")[1]

    @property
    def computes(self) -> bool:
        """Whether it does more than cast, copy or pick elements."""
        return not self.is_cast and self.op not in _MOVES and self.category not in ("view", "move")


@attrs.define(eq=False)
class Tape:
    store: TensorStore
    values: list[Value] = attrs.Factory(list)
    calls: list[TapeCall] = attrs.Factory(list)
    example: list[int] = attrs.Factory(list)
    outputs: dict[str, int] = attrs.Factory(dict)
    has_gradients: bool = False
    knows_inputs: bool = True
    """False for a runtime that shows results only."""

    def add(
        self, tensor: torch.Tensor, origin: Origin, *, name: str | None = None, made_by: int | None = None
    ) -> int:
        """Describe a tensor. Keeping its elements is up to the caller."""
        number, dtype = len(self.values), tensor.dtype
        shape = () if tensor.is_nested else tuple(tensor.shape)
        self.values.append(Value(origin, dtype, shape, str(tensor.device), number, dtype, name, made_by))
        return number

    def keep(self, tensor: torch.Tensor, origin: Origin, *, made_by: int | None = None) -> int:
        number = self.add(tensor, origin, made_by=made_by)
        self.store.put(number, tensor)
        return number

    def root(self, number: int) -> Value:
        return self.values[self.values[number].root]

    def tensors(self, numbers: list[int]) -> list[torch.Tensor]:
        return [self.store.get(number) for number in numbers]

    def shapes(self, numbers: list[int]) -> list[tuple[int, ...]]:
        return [self.values[number].shape for number in numbers]

    def ancestors(self, numbers: list[int], stop: Callable[[int], bool]) -> list[TapeCall]:
        """The calls that led to these values, in order, as far back as values at which to `stop`."""
        found: dict[int, TapeCall] = {}
        waiting = list(numbers)
        while waiting:
            number = waiting.pop()
            made_by = self.values[number].made_by
            if made_by is not None and made_by not in found and not stop(number):
                found[made_by] = self.calls[made_by]
                waiting += self.calls[made_by].inputs
        return [found[number] for number in sorted(found)]


def is_cast(call: Call, before: torch.dtype, after: torch.dtype) -> bool:
    """Whether the operator gives the same numbers, but for rounding."""
    converts = call.op in _CASTS or call.category == "cast"
    return converts and (before == after or (before.is_floating_point and after.is_floating_point))


def unit(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding; 0 for integers."""
    return torch.finfo(dtype).eps / 2 if dtype.is_floating_point or dtype.is_complex else 0.0
