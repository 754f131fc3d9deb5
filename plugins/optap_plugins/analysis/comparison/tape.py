"""One recorded run: its operator calls, and the values that flow between them."""

from collections.abc import Callable
from typing import Any, Literal

import attrs
import torch

from optap_plugins.analysis.comparison.store import Store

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
    step: int | None = None

    @property
    def is_state(self) -> bool:
        return self.origin in ("parameter", "buffer")


@attrs.define(eq=False)
class Step:
    """One operator call. Its number is its place in `Tape.steps`."""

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
    func: Callable[..., Any] | None = None
    arguments: Any = None
    """``(args, kwargs)`` with a hole for each tensor."""

    @property
    def module(self) -> str:
        return self.address.partition("/")[0]

    @property
    def op(self) -> str:
        return self.address.split("/")[1]

    @property
    def computes(self) -> bool:
        """Whether it does more than cast, copy or pick elements."""
        return not self.is_cast and self.op not in _MOVES


@attrs.define(eq=False)
class Tape:
    store: Store
    values: list[Value] = attrs.Factory(list)
    steps: list[Step] = attrs.Factory(list)
    example: list[int] = attrs.Factory(list)
    outputs: dict[str, int] = attrs.Factory(dict)
    has_gradients: bool = False
    knows_inputs: bool = True
    """False for a runtime that shows results only."""

    def add(
        self, tensor: torch.Tensor, origin: Origin, *, name: str | None = None, step: int | None = None
    ) -> int:
        """Describe a tensor. Keeping its elements is up to the caller."""
        number, dtype = len(self.values), tensor.dtype
        shape = () if tensor.is_nested else tuple(tensor.shape)
        self.values.append(Value(origin, dtype, shape, str(tensor.device), number, dtype, name, step))
        return number

    def keep(self, tensor: torch.Tensor, origin: Origin, *, step: int | None = None) -> int:
        number = self.add(tensor, origin, step=step)
        self.store.put(number, tensor)
        return number

    def root(self, number: int) -> Value:
        return self.values[self.values[number].root]

    def tensors(self, numbers: list[int]) -> list[torch.Tensor]:
        return [self.store.get(number) for number in numbers]

    def shapes(self, numbers: list[int]) -> list[tuple[int, ...]]:
        return [self.values[number].shape for number in numbers]

    def ancestors(self, numbers: list[int], stop: Callable[[int], bool]) -> list[Step]:
        """The calls that led to these values, in order, as far back as values at which to `stop`."""
        found: dict[int, Step] = {}
        waiting = list(numbers)
        while waiting:
            number = waiting.pop()
            made_by = self.values[number].step
            if made_by is not None and made_by not in found and not stop(number):
                found[made_by] = self.steps[made_by]
                waiting += self.steps[made_by].inputs
        return [found[number] for number in sorted(found)]


def is_cast(op: str, before: torch.dtype, after: torch.dtype) -> bool:
    """Whether the operator gives the same numbers, but for rounding."""
    return op in _CASTS and (before == after or (before.is_floating_point and after.is_floating_point))


def unit(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding; 0 for integers."""
    return torch.finfo(dtype).eps / 2 if dtype.is_floating_point or dtype.is_complex else 0.0


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
