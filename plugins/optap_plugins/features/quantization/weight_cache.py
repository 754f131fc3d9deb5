"""Quantized weights, kept until they may be stale."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import attrs
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from optap.features import version_of

if TYPE_CHECKING:
    from optap.features import Site

_SAMPLES = 61


@attrs.frozen
class _CachedWeight:
    """A rounded weight in `WeightCache`, with what is needed to tell whether the weight has changed."""

    # Not the parameter: torch refuses to swap a tensor that has a weak reference, as Module.to may do.
    storage: "weakref.ref[torch.UntypedStorage]"
    identity: Hashable
    sample: torch.Tensor
    result: torch.Tensor
    is_copy: bool

    @property
    def size(self) -> int:
        return self.result.nbytes + (self.sample.nbytes if self.is_copy else 0)


@attrs.define(eq=False)
class WeightCache:
    """``fake_quant``'s rounded weights, reused until they change, within `budget` bytes.

    Once full, it takes no more: a model reads its weights in a cycle, so evicting would gain nothing.

    It serves the CPU only. torch keeps no count of writes through ``.data``, so only a look at the values
    shows them, and on a device that would be a host sync for each GEMM. A captured graph would also go on
    reading a cached weight after it is freed.
    """

    budget: float
    _kept: dict[Hashable, _CachedWeight] = attrs.field(init=False, factory=dict)
    _used: int = attrs.field(init=False, default=0)
    _lock: threading.Lock = attrs.field(init=False, factory=threading.Lock)

    def __attrs_post_init__(self) -> None:
        if self.budget:
            _watch_optimizers()
            _caches.add(self)

    def get(self, site: "Site", tensor: torch.Tensor, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        parameter = site.parameter
        identity = None if parameter is None or not self.budget else _identity(parameter, tensor)
        if parameter is None or identity is None:
            return compute()
        key, storage = (site.address, site.gemm), parameter.untyped_storage()
        is_copy = tensor.untyped_storage().data_ptr() != storage.data_ptr()
        sample = _sample(tensor, whole=is_copy)
        kept = self._kept.get(key)
        same = kept is not None and kept.storage() is storage and kept.identity == identity
        if kept and same and torch.equal(sample, kept.sample):
            return kept.result
        random_state = torch.get_rng_state()
        result = compute()
        # Skipping a format's draws would shift those of a dropout that checkpointing recomputes.
        if storage_pointer(result) and torch.equal(random_state, torch.get_rng_state()):
            self._keep(key, _CachedWeight(weakref.ref(storage), identity, sample, result, is_copy))
        return result

    def clear(self) -> None:
        with self._lock:
            self._kept, self._used = {}, 0

    def _keep(self, key: Hashable, kept: _CachedWeight) -> None:
        with self._lock:
            if stale := self._kept.pop(key, None):
                self._used -= stale.size
            if self._used + kept.size <= self.budget:
                self._kept[key] = attrs.evolve(kept, sample=kept.sample.clone())
                self._used += kept.size


_caches: "weakref.WeakSet[WeightCache]" = weakref.WeakSet()


def _after_step(*_: object) -> None:
    """Fused optimizers change weights and leave their version counters as they were."""
    for cache in list(_caches):
        cache.clear()


@functools.cache
def _watch_optimizers() -> None:
    # The hook is never removed. Changing torch's hooks fails inside one, which is where a tap may step.
    register_optimizer_step_post_hook(_after_step)


def storage_pointer(tensor: torch.Tensor) -> int:
    """The address of a plain tensor's storage; 0 for a meta tensor, a subclass or a wrapper of torch.func."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0


def _identity(parameter: torch.Tensor, tensor: torch.Tensor) -> Hashable | None:
    """What must stay the same for `tensor` to hold the same values, or None if nothing tells."""
    home, here = storage_pointer(parameter), storage_pointer(tensor)
    if not (home and here and tensor.is_cpu) or parameter.is_inference():
        return None
    if here != home:
        # A cast does not show what was done on the way to it, so all its bytes are compared.
        # One of a part, such as one expert of many, is seldom the same twice.
        is_cast = tensor.dtype != parameter.dtype or tensor.device != parameter.device
        if not is_cast or tensor.numel() != parameter.numel() or version_of(tensor):
            return None
    place = (id(parameter), parameter.data_ptr(), tensor.storage_offset(), tensor.shape, tensor.stride())
    # Autograd cannot save a tensor that was made in inference mode.
    return version_of(parameter), place, tensor.dtype, tensor.device, torch.is_inference_mode_enabled()


def _sample(tensor: torch.Tensor, *, whole: bool) -> torch.Tensor:
    """What shows a write through ``.data``: all bytes, or else a few elements' and a checksum of all."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.as_strided((span,), (1,)).view(torch.uint8)
    words = flat if flat.numel() % 8 or flat.storage_offset() % 8 else flat.view(torch.int64)
    if whole:
        return words
    gap = max(1, span // _SAMPLES) | 1
    # The sum shows a change of any one element, and the samples a change of their order.
    samples = tensor.as_strided((-(-span // gap), 1), (gap, 1)).view(torch.uint8)
    total = words.sum(dtype=torch.int64 if words.itemsize == 8 else torch.int32)
    return torch.cat([samples.reshape(-1), total.view(1).view(torch.uint8)])
