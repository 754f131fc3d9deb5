"""The tensors of all visits of one operator, taken as one list of rows."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Self

import attrs
import torch

from optap_plugins.analysis.comparison.distance import is_mask
from optap_plugins.analysis.comparison.experiments.shares import Lookup

SKETCH = 32
_PIECE = 1 << 22  # elements that are gathered at one time
_LOST = 1e15  # stands for a NaN or an infinity, so that it equals only another


def feature_axes(shapes: Sequence[tuple[int, ...]], *, last_only: bool) -> tuple[int, ...]:
    """The axes whose sizes agree in all these shapes. The first is left out, as it is mostly the batch."""
    axes = range(1, len(shapes[0]))
    return tuple(axis for axis in (axes[-1:] if last_only else axes) if len({it[axis] for it in shapes}) == 1)


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """Finite floats of at least 32 bits. Masks are 0, since their values depend on the dtype."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    if tensor.numel() and not float(tensor.abs().max()) < 9900:
        tensor = tensor.masked_fill(is_mask(tensor), 0).nan_to_num(_LOST, _LOST).clamp(max=_LOST)
    return tensor


@functools.lru_cache(maxsize=32)
def _signs(width: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (width,), generator=generator, dtype=torch.int8, device="cpu") * 2 - 1


def _sketch(rows: torch.Tensor) -> torch.Tensor:
    """A count sketch: sums of elements with random signs, which keep the distances between rows."""
    if rows.shape[1] > SKETCH:
        rows = torch.nn.functional.pad(
            rows * _signs(rows.shape[1]).to(rows.device), (0, -rows.shape[1] % SKETCH)
        )
        rows = rows.unflatten(1, (-1, SKETCH)).sum(1)
    return rows


@attrs.frozen(eq=False, slots=False)
class TensorRows:
    """One side's tensors of a group. The `features` make a row, and the other axes count the rows.

    Rows are numbered through all the tensors, in the order of the run. Tensors are read on demand.
    """

    numbers: list[int]
    shapes: list[tuple[int, ...]]
    features: tuple[int, ...]
    lookup: Lookup
    """Gives the tensor for one of the `numbers`, or None if it is all zeros."""

    @functools.cached_property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shapes[0])) if axis not in self.features)

    @functools.cached_property
    def grids(self) -> list[tuple[int, ...]]:
        """For each tensor, the sizes of the axes that count its rows."""
        return [tuple(shape[axis] for axis in self.axes) for shape in self.shapes]

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.grids))

    @functools.cached_property
    def starts(self) -> list[int]:
        """The number of each tensor's first row, and then the number of rows."""
        return [0, *itertools.accumulate(self.counts)]

    @functools.cached_property
    def owners(self) -> torch.Tensor:
        """For each row, the place of its tensor."""
        return torch.repeat_interleave(torch.tensor(self.counts, device="cpu"))

    @property
    def width(self) -> int:
        return math.prod(self.shapes[0][axis] for axis in self.features)

    def __len__(self) -> int:
        return self.starts[-1]

    def like(self, lookup: Lookup) -> Self:
        """The same rows of other tensors of these shapes, such as their gradients."""
        return attrs.evolve(self, lookup=lookup)

    def arranged(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view with the features last."""
        return tensor.permute((*self.axes, *self.features))

    def matrix(self, place: int) -> torch.Tensor:
        """The rows of one tensor, as they are."""
        if (tensor := self.lookup(self.numbers[place])) is None or tensor.shape != self.shapes[place]:
            return torch.zeros(self.counts[place], self.width, device="cpu")
        return self.arranged(tensor).reshape(self.counts[place], self.width)

    def pieces(self) -> Iterator[torch.Tensor]:
        """All rows as `comparable` matrices. Small tensors come together, and large ones in parts."""
        waiting: list[torch.Tensor] = []
        most, count = max(_PIECE // self.width, 1), 0
        for place in range(len(self.numbers)):
            waiting.append(self.matrix(place))
            count += self.counts[place]
            if count >= most or place == len(self.numbers) - 1:
                yield from (comparable(it).flatten(1) for it in _joined(waiting).split(most))
                waiting, count = [], 0

    def norms(self) -> torch.Tensor:
        return torch.cat([row_norms(it) for it in self.pieces()])

    def sketches(self) -> torch.Tensor:
        return torch.cat([_sketch(it).cpu().double() for it in self.pieces()])

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        """These rows, as they are. There is at least one."""
        if len(self.numbers) == 1:
            return self.matrix(0)[rows]
        rows, order = rows.sort()
        places, counts = self.owners[rows].unique_consecutive(return_counts=True)
        parts = zip(places.tolist(), rows.split(counts.tolist()), strict=True)
        return _joined([self.matrix(place)[part - self.starts[place]] for place, part in parts])[
            order.argsort()
        ]

    def position(self, rows: torch.Tensor) -> torch.Tensor:
        """For each of these rows, the place of its tensor and then its index along each of the `axes`."""
        places = self.owners[rows]
        rest = rows - torch.tensor(self.starts, device="cpu")[places]
        columns = []
        for sizes in reversed(torch.tensor(self.grids, dtype=torch.long, device="cpu")[places].unbind(1)):
            columns.append(rest % sizes)
            rest = rest // sizes
        return torch.stack([places, *reversed(columns)], 1)

    def patch(self, tensor: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
        """Write `values` to the rows of one tensor, which are numbered from its first."""
        view = self.arranged(tensor.detach())
        grid, row = view.shape[: len(self.axes)], view.shape[len(self.axes) :]
        view[torch.unravel_index(rows, grid)] = values.to(view).reshape(-1, *row)


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    if len(parts) == 1:
        return parts[0]
    device = next((it.device for it in parts if not it.is_cpu), "cpu")  # a tensor from a file is on the host
    return torch.cat([it.to(device) for it in parts])


def row_norms(rows: torch.Tensor) -> torch.Tensor:
    """In float64 on the host. The squares of small gradients would underflow in float32."""
    wide = None if rows.device.type == "mps" else torch.float64
    norms: torch.Tensor = torch.linalg.vector_norm(rows, dim=1, dtype=wide)
    return norms.cpu().double()


def row_errors(
    got: TensorRows, rows: torch.Tensor, expected: TensorRows, others: torch.Tensor
) -> torch.Tensor:
    """For each pair of rows: the norms of their difference and of each, and the largest error."""
    found = [torch.zeros(0, 4, dtype=torch.float64, device="cpu")]
    most = max(_PIECE // got.width, 1)
    for left, right in zip(rows.split(most), others.split(most), strict=True) if len(rows) else ():
        a, b = (comparable(it).flatten(1) for it in (got.take(left), expected.take(right)))
        if a.shape != b.shape:  # the zeros that stand for a missing complex tensor
            a, b = (torch.nn.functional.pad(it, (0, 2 * got.width - it.shape[1])) for it in (a, b))
        error = a - b.to(a.device)
        found.append(torch.stack([*map(row_norms, (error, a, b)), error.abs().amax(1).cpu().double()], 1))
    return torch.cat(found)
