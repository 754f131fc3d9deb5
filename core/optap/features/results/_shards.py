"""What one rank holds of a DTensor, and which other ranks hold the same."""

import itertools
import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy
import torch
from torch import nn

from optap import _torch

Peers: TypeAlias = tuple[int, ...]  # global ranks, in order

_grids: "weakref.WeakKeyDictionary[Any, numpy.ndarray[Any, Any]]" = weakref.WeakKeyDictionary()


@attrs.frozen(kw_only=True)
class Shard:
    """Where this rank's part of a DTensor lies in the whole. A feature reads it as ``site.shard``."""

    shape: tuple[int, ...]
    """That of the whole tensor."""
    offset: tuple[int, ...] | None
    """The index of the part's first element, or None if the part is several strips of the whole."""
    partial: bool
    """The values are only this rank's term of a sum, or of another reduction, that is still to come."""
    _cuts: tuple[frozenset[int], ...] = attrs.field(repr=False)  # where parts meet, by axis

    def splits(self, axes: Sequence[int], size: int | None = None) -> bool:
        """Whether some run of `size` elements along `axes`, flattened into one, lies on several ranks.

        Without `size`, a run is all of those axes. Every rank gets the same answer.
        """
        axes = [axis % len(self.shape) for axis in axes]
        for at, axis in enumerate(axes):
            cuts = set(self._cuts[axis])
            if cuts and math.prod(self.shape[outer] for outer in axes[:at]) > 1:
                cuts.add(self.shape[axis])  # where the axis starts again, the first part follows the last
            inner = math.prod(self.shape[later] for later in axes[at + 1 :])
            if any(size is None or cut * inner % size for cut in cuts):
                return True
        return False


def is_distributed(tensor: torch.Tensor) -> bool:
    # Importing DTensor takes a second, and until someone has, there is none.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(tensor, kind)


def local_part(tensor: torch.Tensor) -> tuple[torch.Tensor, Shard | None]:
    """What this rank holds of `tensor`, detached, and its `Shard` unless that is all of it.

    It never communicates. Any tensor but a DTensor is whole. Under vmap it gives the whole batch.
    """
    if _torch.is_transformed():
        with _torch.transforms_off():
            return local_part(_torch.untransformed(tensor))
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return tensor.detach(), None
    if not is_distributed(tensor):
        return _torch.awaited(tensor.detach()), None
    return _torch.awaited(_torch.local_tensor(tensor).detach()), shard_of(tensor)


def with_local_part(like: Any, local: torch.Tensor) -> torch.Tensor:
    """The reverse of `local_part`: `local`, as this rank's part of a tensor that is laid out as `like` is."""
    if not is_distributed(like):
        return local
    layout = {"shape": like.shape, "stride": like.stride(), "run_check": False}
    whole: torch.Tensor = type(like).from_local(local, like.device_mesh, like.placements, **layout)
    return whole


def shard_of(tensor: Any) -> Shard | None:
    if type(tensor) is torch.Tensor or not is_distributed(tensor):
        return None
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    coordinate = mesh.get_coordinate() or [0] * mesh.ndim
    parts = [[(0, size)] for size in shape]
    mine = [(0, size) for size in shape]
    partial = divided = False
    interleaved = set()
    for placement, count, place in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if count == 1 or placement.is_replicate():
            continue
        divided = True
        if placement.is_partial():
            partial = True
            continue
        axis = placement.dim
        if hasattr(placement, "split_factor"):
            interleaved.add(axis)
        parts[axis] = [piece for part in parts[axis] for piece in _chunks(part, count)]
        mine[axis] = _chunks(mine[axis], count)[place]
    if not divided:
        return None
    # For strips, assume the worst: a cut after the first element.
    cuts = tuple(
        frozenset({1} if axis in interleaved else {start for start, _ in pieces} - {0, shape[axis]})
        for axis, pieces in enumerate(parts)
    )
    offset = None if interleaved else tuple(start for start, _ in mine)
    return Shard(shape=shape, offset=offset, partial=partial, cuts=cuts)


def _chunks(part: tuple[int, int], count: int) -> list[tuple[int, int]]:
    """As DTensor divides an axis: like ``torch.chunk``, with empty parts at the end."""
    start, stop = part
    size = -(-(stop - start) // count)
    return list(itertools.pairwise(min(start + at * size, stop) for at in range(count + 1)))


def _ranks_along(mesh: Any, dims: Sequence[int]) -> Peers:
    """The ranks whose places in `mesh` differ from this one's only in `dims`."""
    if (coordinate := mesh.get_coordinate()) is None:
        return ()
    if (grid := _grids.get(mesh)) is None:
        grid = _grids[mesh] = numpy.array(mesh.mesh.tolist())
    block = grid[tuple(slice(None) if dim in dims else at for dim, at in enumerate(coordinate))]
    return tuple(sorted(numpy.ravel(block).tolist()))


def replicas_of(tensor: Any) -> Peers:
    """The ranks that hold the same part of this DTensor."""
    dims = [dim for dim, placement in enumerate(tensor.placements) if placement.is_replicate()]
    return _ranks_along(tensor.device_mesh, dims)


def part_of(tensor: Any) -> tuple[int, ...]:
    """Tells the parts of a DTensor apart, and is the same for each copy of its mesh."""
    coordinate = tensor.device_mesh.get_coordinate() or ()
    return tuple(at for at, how in zip(coordinate, tensor.placements, strict=False) if not how.is_replicate())


def tensor_parallel_ranks(model: nn.Module) -> Peers:
    """The ranks that work on the same batch as this one: those of its DTensor parameters, less FSDP's."""
    if "torch.distributed.tensor" not in sys.modules:
        return ()
    meshes = {p.device_mesh for p in model.parameters() if is_distributed(p)}  # type: ignore[attr-defined]
    if not meshes:
        return ()
    data_meshes = {mesh for module in model.modules() for mesh in _torch.fsdp_meshes(module)}
    data = {rank for mesh in data_meshes for rank in _ranks_along(mesh, range(mesh.ndim))}
    found = (
        _ranks_along(
            mesh, [dim for dim in range(mesh.ndim) if not data.issuperset(_ranks_along(mesh, [dim]))]
        )
        for mesh in meshes
    )
    return max(found, key=lambda ranks: (len(ranks), ranks))
