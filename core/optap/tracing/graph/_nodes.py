"""The parts of a `Graph`: its nodes, its edges, and what it keeps of each tensor."""

import functools
from typing import Any, NamedTuple

import attrs
import torch


@attrs.frozen(repr=False)
class TensorInfo:
    """What a graph keeps of a tensor."""

    shape: tuple[int | None, ...]
    """None stands for the ragged axis of a nested tensor."""
    dtype: torch.dtype
    parameter: str | None = None
    """The name of the parameter or buffer that it is, or is a cast or a view of."""

    def __repr__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{str(self.dtype).removeprefix('torch.')}[{sizes}]"


def info_of(tensor: torch.Tensor, parameter: str | None = None) -> TensorInfo:
    if tensor.is_nested:
        return TensorInfo((tensor.size(0), *[None] * (tensor.ndim - 1)), tensor.dtype, parameter)
    if parameter is None and type(tensor) is torch.Tensor:
        return _shared(tensor.shape, tensor.dtype)
    return TensorInfo(tuple(tensor.shape), tensor.dtype, parameter)


@functools.lru_cache(maxsize=1024)
def _shared(shape: torch.Size, dtype: torch.dtype) -> TensorInfo:
    return TensorInfo(tuple(shape), dtype)


def node_id(address: str, visit: int) -> str:
    return f"{address}@{visit}" if visit else address


@attrs.define(eq=False)
class Node:
    """One operator call in a `Graph`. Arguments and shapes are those of the first time that it was traced."""

    address: str
    visit: int
    module: str
    op: str
    args: tuple[Any, ...] = attrs.field(repr=False)
    """With a `TensorInfo` for each tensor, and the type's name for what might hold one."""
    kwargs: dict[str, Any] = attrs.field(repr=False)
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    parameters: tuple[str, ...] = attrs.field(repr=False)
    """The names of the parameters among its inputs."""
    source: str | None = attrs.field(repr=False)
    """``file:line`` in the model's own code."""
    calls: int = 0

    @property
    def id(self) -> str:
        """Its name in edges: the address, with ``@visit`` after the first visit."""
        return node_id(self.address, self.visit)


class Edge(NamedTuple):
    """A tensor that goes from one node of a `Graph` to another.

    Each end is a node's id, or a key of the graph's `inputs` or `outputs`.
    """

    source: str
    target: str
    output: int = 0
    """Which of the source's outputs."""
    input: int = 0
    """Which of the target's inputs."""
