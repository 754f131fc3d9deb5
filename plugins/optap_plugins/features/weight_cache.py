"""Quantized weights, kept until they may be stale."""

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
class _Kept:
    parameter: "weakref.ref[torch.Tensor]"
    identity: Hashable
    sample: torch.Tensor | None
    result: torch.Tensor


@attrs.define(eq=False)
class WeightCache:
    """It fills up and then takes no more: a model reads its weights in a cycle, so evicting gains nothing."""

    budget: float
    _kept: dict[Hashable, _Kept] = attrs.field(init=False, factory=dict)
    _used: int = attrs.field(init=False, default=0)
    _lock: threading.Lock = attrs.field(init=False, factory=threading.Lock)
    _unhook: Callable[[], object] | None = attrs.field(init=False, default=None)

    def get(self, site: "Site", tensor: torch.Tensor, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        parameter = site.parameter
        identity = None if parameter is None or not self.budget else _identity(parameter, tensor)
        if parameter is None or identity is None:
            return compute()
        key, sample = (site.address, site.gemm), _sample(tensor)
        kept = self._kept.get(key)
        same = kept is not None and kept.parameter() is parameter and kept.identity == identity
        if kept and same and (sample is None or kept.sample is None or torch.equal(sample, kept.sample)):
            return kept.result
        random_state = _random_state(tensor.device)
        result = compute()
        # Skipping a format's draws would shift those of a dropout that checkpointing recomputes.
        if storage_pointer(result) and torch.equal(random_state, _random_state(tensor.device)):
            self._keep(
                key,
                _Kept(weakref.ref(parameter), identity, None if sample is None else sample.clone(), result),
            )
        return result

    def clear(self) -> None:
        with self._lock:
            self._kept, self._used = {}, 0
            if self._unhook:
                self._unhook()
                self._unhook = None

    def _keep(self, key: Hashable, kept: _Kept) -> None:
        with self._lock:
            if stale := self._kept.pop(key, None):
                self._used -= stale.result.nbytes
            if self._used + kept.result.nbytes <= self.budget:
                self._kept[key] = kept
                self._used += kept.result.nbytes
                self._unhook = self._unhook or self._watch_optimizers()

    def _watch_optimizers(self) -> Callable[[], object]:
        """Fused optimizers change weights and leave their version counters as they were."""
        reference = weakref.ref(self)

        def forget(*_: object) -> None:
            # The hook stays: torch is iterating over its hooks now.
            if cache := reference():
                with cache._lock:
                    cache._kept, cache._used = {}, 0

        return weakref.finalize(self, register_optimizer_step_post_hook(forget).remove)


def _random_state(device: torch.device) -> torch.Tensor:
    state_of = getattr(torch.get_device_module(device), "get_rng_state", None)
    return torch.get_rng_state() if state_of is None else state_of(device)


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
    if not home or not here or parameter.is_inference():
        return None
    if here != home:
        # A cast of a part, such as one expert of many, does not show which part it was.
        is_cast = tensor.dtype != parameter.dtype or tensor.device != parameter.device
        if not is_cast or tensor.numel() != parameter.numel() or version_of(tensor):
            return None
    place = (parameter.data_ptr(), tensor.storage_offset(), tensor.shape, tensor.stride())
    # Autograd cannot save a tensor that was made in inference mode.
    return version_of(parameter), place, tensor.dtype, tensor.device, torch.is_inference_mode_enabled()


def _sample(tensor: torch.Tensor) -> torch.Tensor | None:
    """A few elements' bytes, to notice writes through ``.data``. On a device, comparing them would wait."""
    if not tensor.is_cpu:
        return None
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    gap = max(1, span // _SAMPLES) | 1
    return tensor.as_strided((-(-span // gap), 1), (gap, 1)).view(torch.uint8)
