"""Pad inputs, and trim and join outputs."""

from collections.abc import Mapping, Sequence

import attrs
import torch

from optap_plugins.offload.batching.axes import Axis
from optap_plugins.offload.flattening.flat_module import Parts


@attrs.frozen
class OutputRows:
    """Where an output has the batch's rows: along `axis`, repeated `groups` times (``cat([x, x])`` has 2).

    `probe_batch` finds it, and `trim` and `join` follow it.
    """

    axis: int
    groups: int = 1
    per_row: int = 0  # the size along `axis` for each row, where `groups` holds for that size alone


def cut(parts: Parts, axes: Sequence[Axis], start: int, rows: int) -> list[torch.Tensor]:
    found = list(parts)
    for index, axis in axes:
        found[index] = found[index].narrow(axis, start, rows)
    return found


def _extended(part: torch.Tensor, axis: int, size: int, fill: float | None) -> torch.Tensor:
    shape = list(part.shape)
    shape[axis] = size - shape[axis]
    if not shape[axis]:
        return part
    extra = part.narrow(axis, -1, 1).expand(shape) if fill is None else part.new_full(shape, fill)
    return torch.cat([part, extra], axis)


def pad(parts: Parts, axes: Sequence[Axis], size: int, fills: Mapping[int, float]) -> list[torch.Tensor]:
    """Extend `axes` to `size`: with the part's fill, or by repeating the last entry, which is always valid.

    Of two axes of one part only the last is filled, so that no row of a square mask hides everything.
    """
    found = list(parts)
    last = dict(sorted(axes))
    for index, axis in axes:
        found[index] = _extended(found[index], axis, size, fills.get(index) if last[index] == axis else None)
    return found


def trim(output: torch.Tensor, shape: Sequence[int], rows: OutputRows | None) -> torch.Tensor:
    """A view if only the leading axis shrinks; otherwise a contiguous copy of the slice."""
    for axis, size in enumerate(shape):
        if size == output.shape[axis]:
            continue
        if rows and rows.axis == axis and rows.groups > 1:
            grouped = output.unflatten(axis, (rows.groups, -1))
            output = grouped.narrow(axis + 1, 0, size // rows.groups).flatten(axis, axis + 1)
        else:
            output = output.narrow(axis, 0, size)
    return output.contiguous()


def join(pieces: Parts, rows: OutputRows | None) -> torch.Tensor:
    if rows is None:
        return pieces[0]
    if rows.groups == 1:
        return torch.cat(list(pieces), rows.axis)
    grouped = [piece.unflatten(rows.axis, (rows.groups, -1)) for piece in pieces]
    return torch.cat(grouped, rows.axis + 1).flatten(rows.axis, rows.axis + 1)
