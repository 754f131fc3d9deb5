"""Look at tensors for the ``nonfinite`` feature, reading as little as possible from their device."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.func import debug_unwrap

from optap.features import local_part, version_of
from optap_plugins.capture.tensors import dtype_name

_PLAIN = (torch.Tensor, nn.Parameter)
_NO_SUBCLASS = torch.Tensor.__torch_dispatch__
FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def readable(tensor: torch.Tensor) -> torch.Tensor | None:
    """The dense tensor that holds this one's elements, if there is one with any."""
    if type(tensor) not in _PLAIN:
        # Each rank answers for its own part of a DTensor, and for what a collective has brought it.
        if hasattr(tensor, "placements") or hasattr(tensor, "trigger_wait"):
            tensor = local_part(tensor)[0]
        if type(tensor).__torch_dispatch__ is not _NO_SUBCLASS or nn.parameter.is_lazy(tensor):
            return None
        tensor = tensor.as_subclass(torch.Tensor)
    tensor = debug_unwrap(tensor)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return None
    return tensor if tensor.numel() else None


def numbers(tensor: torch.Tensor) -> torch.Tensor | None:
    """A readable tensor as real floats that torch can compute with; None for integers."""
    if tensor.dtype in FLOATS:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point():
        with contextlib.suppress(RuntimeError):  # packed 4-bit floats have no cast, and no NaN
            return tensor.float()
    return None


def is_surely_finite(tensor: torch.Tensor) -> bool:
    """The quick test for a plain tensor on the host. False only means that it needs a closer look."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or debug_unwrap(tensor) is not tensor:
        return False
    if tensor.dtype not in FLOATS:
        return not (tensor.is_floating_point() or tensor.is_complex())
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    # A sum is the cheapest pass over memory, and any NaN or infinity survives it.
    return math.isfinite((tensor.detach() if tensor.requires_grad else tensor).sum().item())


class NonFiniteCounts(NamedTuple):
    """How many elements of a tensor are not finite. `TensorSnapshot` counts them when it is asked."""

    nan: int
    positive: int  # infinities
    negative: int
    low: float | None  # of the finite elements
    high: float | None


class TensorSnapshot:
    """One tensor of a call, as the call saw it. The feature makes it, and `OriginClassifier` reads it.

    It refers to the tensor, and copies it only if that is about to be overwritten. After `release`, it
    knows only the dtype, the shape and the range.
    """

    __slots__ = (
        "_counts",
        "_range",
        "_version",
        "dtype",
        "is_parameter",
        "memory",
        "name",
        "shape",
        "storage",
        "tensor",
    )

    def __init__(self, tensor: torch.Tensor) -> None:
        dense = readable(tensor)
        self.dtype = tensor.dtype
        self.shape = () if dense is None else tuple(dense.shape)
        self.is_parameter = isinstance(tensor, nn.Parameter)
        self.name: str | None = None  # set for a parameter that sharding may take away
        # The storage that `tensor` reads, while that is the model's own; None once it is a copy.
        self.memory = None if dense is None else dense.untyped_storage()
        # The storage that the call used. It links this tensor to the same one in other calls.
        self.storage = self.memory
        self.tensor = None if dense is None else dense.detach()
        self._version = 0 if self.tensor is None else version_of(self.tensor)
        self._range: Any = None  # two tensors on the device, and then two floats
        self._counts: NonFiniteCounts | None = None

    @property
    def is_intact(self) -> bool:
        """Whether the elements are still there, as the call saw them."""
        if self.tensor is None or version_of(self.tensor) != self._version:
            return False
        # FSDP frees the memory of a weight that still has its shape. Reading that would crash.
        return self.memory is None or self.memory.nbytes() > 0

    @property
    def is_lost(self) -> bool:
        """Whether something that is not tapped has overwritten it before it was measured."""
        return self.tensor is not None and self.dtype.is_floating_point and self.range is None

    @property
    def values(self) -> torch.Tensor | None:
        return numbers(self.tensor) if self.tensor is not None and self.is_intact else None

    def measure(self) -> None:
        """Start to find the range. It does not wait for the device."""
        if self._range is None and (values := self.values) is not None:
            self._range = torch.aminmax(values)

    def protect(self, limit: float) -> None:
        """The tensor is about to be overwritten: keep a copy of up to `limit` bytes, or else its range."""
        self.is_parameter = False
        if self.tensor is not None and self.is_intact and self.tensor.nbytes <= limit:
            self.tensor = self.tensor.clone()
            self._version = version_of(self.tensor)
        else:
            self.measure()
            self.tensor = None
        self.memory = None

    def release(self, *, keep: bool = False) -> None:
        """Measure the range, and let go of the elements unless `keep` is set."""
        self.storage = None
        if not self.is_parameter:  # which lives on anyway, and can be measured when that is needed
            self.measure()
            if not keep:
                self.tensor = self.memory = None

    @property
    def range(self) -> tuple[float, float] | None:
        """The smallest and the largest element; both are NaN if any is."""
        self.measure()
        if self._range is not None and not isinstance(self._range[0], float):
            self._range = tuple(torch.stack(tuple(self._range)).tolist())
        return self._range  # type: ignore[no-any-return]

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.range or ()))

    @property
    def has_nan(self) -> bool:
        return any(map(math.isnan, self.range or ()))

    @property
    def only_minus_inf(self) -> bool:
        """Whether all that is not finite in it is -inf."""
        low, high = self.range or (0.0, 0.0)
        return low == -math.inf and high != math.inf

    @property
    def counts(self) -> NonFiniteCounts | None:
        read_counts([self])
        return self._counts

    @property
    def known_minus_infs(self) -> int | None:
        """How many elements are -inf, if nothing else is non-finite and they have been counted already."""
        return self._counts.negative if self._counts is not None and self.only_minus_inf else None

    @property
    def is_pure_mask(self) -> bool:
        """Whether it holds zeros and -inf, and nothing else."""
        counts = self.counts if self.only_minus_inf else None
        return counts is not None and counts.low == 0 == counts.high

    def describe(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"dtype": dtype_name(self.dtype), "shape": list(self.shape)}
        if self.range is None:
            return facts
        counts = None if self.is_finite else self.counts
        if counts is None:
            zeros = {"nan": 0, "inf": 0} if self.is_finite else {}
            return facts | {"min": self.range[0], "max": self.range[1]} | zeros
        infinite = counts.positive + counts.negative
        return facts | {"min": counts.low, "max": counts.high, "nan": counts.nan, "inf": infinite}


def read_ranges(snapshots: Iterable[TensorSnapshot]) -> None:
    """Bring ranges to the host, with one transfer for each device."""
    by_device: dict[torch.device, list[TensorSnapshot]] = {}
    for snapshot in snapshots:
        if snapshot._range is not None and not isinstance(snapshot._range[0], float):
            by_device.setdefault(snapshot._range[0].device, []).append(snapshot)
    for group in by_device.values():
        ends = torch.stack([end for snapshot in group for end in snapshot._range]).view(-1, 2).tolist()
        for snapshot, pair in zip(group, ends, strict=True):
            snapshot._range = tuple(pair)


def read_counts(snapshots: Iterable[TensorSnapshot]) -> None:
    """Count the non-finite elements of those that are intact, with two transfers for each device."""
    by_device: dict[torch.device, list[tuple[TensorSnapshot, torch.Tensor, torch.Tensor]]] = {}
    for snapshot in dict.fromkeys(snapshots):
        if snapshot._counts is None and (values := snapshot.values) is not None:
            finite = values.isfinite()
            sums = torch.stack([values.isnan().sum(), values.isposinf().sum(), values.isneginf().sum()])
            ends = torch.stack([values.where(finite, math.inf).min(), values.where(finite, -math.inf).max()])
            by_device.setdefault(values.device, []).append((snapshot, sums, ends))
    for group in by_device.values():
        counted, all_sums, all_ends = zip(*group, strict=True)
        rows = zip(counted, torch.stack(all_sums).tolist(), torch.stack(all_ends).tolist(), strict=True)
        for snapshot, (nan, positive, negative), pair in rows:
            low, high = (end if math.isfinite(end) else None for end in pair)
            snapshot._counts = NonFiniteCounts(nan, positive, negative, low, high)
