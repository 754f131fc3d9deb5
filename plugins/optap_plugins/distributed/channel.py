"""Python objects under keys of a torch.distributed store. Nothing here waits for another rank.

A store, unlike a collective, has no order to keep with the job's own traffic, takes no GPU stream, lets a
reader give up, and outlives ``destroy_process_group``.
"""

import io
import pickle
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch

_CHUNK = 1 << 22  # a TCPStore refuses values of over 8 MB
_COUNT = 4


class StoreUnreachableError(Exception):
    """The store has gone, as it does with the process that hosts it."""


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)


class _Pickler(pickle.Pickler):
    """Pickles small CPU tensors as their bytes, for `pack`."""

    def reducer_override(self, value: Any) -> Any:
        # torch's own way takes 30 times as long, and sends all of a view's base.
        if type(value) is torch.Tensor and value.layout is torch.strided and value.is_cpu and value.numel():
            flat = value.detach().resolve_conj().resolve_neg().flatten()
            data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
            return _tensor, (data, value.dtype, tuple(value.shape))
        return NotImplemented


def pack(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=5).dump(value)
    return zlib.compress(buffer.getbuffer(), 1)


def unpack(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


class StoreChannel:
    """Puts and gets values under one prefix of the store, for the `Rendezvous` and the `ReductionTree`."""

    def __init__(self, store: Any, prefix: str) -> None:
        self._store = store
        self._prefix = prefix

    def _request(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except RuntimeError as error:
            raise StoreUnreachableError(str(error).partition("\n")[0]) from None

    def count(self, key: str, amount: int = 0) -> int:
        return int(self._request(self._store.add, self._prefix + key, amount))

    def has(self, key: str) -> bool:
        return bool(self._request(self._store.check, [self._prefix + key]))

    def put(self, key: str, data: bytes) -> None:
        first, *rest = (data[start : start + _CHUNK] for start in range(0, len(data) or 1, _CHUNK))
        for number, chunk in enumerate(rest):
            self._request(self._store.set, f"{self._prefix}{key}+{number}", chunk)
        # Last, so that a reader who finds the key finds all.
        self._request(self._store.set, self._prefix + key, len(rest).to_bytes(_COUNT) + first)

    def get(self, key: str, *, remove: bool = False) -> bytes | None:
        if not self.has(key):
            return None
        head = self._request(self._store.get, self._prefix + key)
        keys = [f"{key}+{number}" for number in range(int.from_bytes(head[:_COUNT]))]
        data = b"".join(
            [head[_COUNT:], *(self._request(self._store.get, self._prefix + more) for more in keys)]
        )
        if remove:
            for name in (key, *keys):
                self._request(self._store.delete_key, self._prefix + name)
        return data


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Poll, since the store's own wait takes one set of keys, ignores Ctrl-C and logs when it gives up."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited >= seconds:
            return False
        time.sleep(min(max(waited / 8, 1e-4), 0.05))
    return True
