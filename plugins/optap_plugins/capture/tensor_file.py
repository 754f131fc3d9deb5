"""Write safetensors files with a checksum for each tensor, and check the tensors as they are read."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

import optap
from optap_plugins.files import atomic_write

_CHECKSUMS = "optap.crc32"
_METADATA = "__metadata__"  # safetensors lets no tensor have this name
_CHUNK = 1 << 20
_FEWEST_DENSE = 8  # elements, before a tensor counts as one that has no zeros


def _checksum(tensor: torch.Tensor) -> int:
    """Of a contiguous tensor on the host: its type, its shape and its bytes."""
    crc = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if not tensor.numel():
        return crc
    return zlib.crc32(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data, crc)


def _checksum_of_text(metadata: Mapping[str, str]) -> int:
    return zlib.crc32(json.dumps(dict(metadata), sort_keys=True).encode())


def save_tensors(
    path: str | os.PathLike[str],
    tensors: Mapping[str, torch.Tensor],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write one safetensors file, whole or not at all, and make its folder if there is none.

    The tensors may be on any device, have any strides and share memory. The file's metadata gains their
    checksums, which `load_tensors` checks. If the file cannot be written, this raises `OSError`.
    """
    path = Path(path)
    dense, storages = {}, set()
    with optap.untraced():
        for name, tensor in tensors.items():
            tensor = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
            if tensor.untyped_storage().data_ptr() in storages:  # safetensors refuses shared memory
                tensor = tensor.clone()
            storages.add(tensor.untyped_storage().data_ptr())
            dense[name] = tensor
        checksums = {name: _checksum(tensor) for name, tensor in dense.items()}
    text = {key: value for key, value in (metadata or {}).items() if key != _CHECKSUMS}
    text[_CHECKSUMS] = json.dumps({**checksums, _METADATA: _checksum_of_text(text)})
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_write(path) as draft:
            safetensors.torch.save_file(dense, draft, text)
    except safetensors.SafetensorError as error:  # its type for a full disk, too
        raise OSError(str(error)) from error


def load_tensors(path: str | os.PathLike[str]) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors and the metadata of a file that `save_tensors` wrote, such as one of ``dump``.

    A file that is missing, cut short or changed is an `OptapError`.
    """
    file = TensorFile(Path(path))
    return {name: file.read(name) for name in file.names}, file.metadata


class TensorFile:
    """A safetensors file whose tensors are read on demand, and checked. `TensorStore` has one for each file.

    The first release wrote no checksums. In its files the one damage that shows is a tail of zeros, which an
    interrupted copy leaves. It is an error where the zeros cannot be the tensor's own, and else a doubt.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.doubtful: set[str] = set()
        """The tensors that reach into a tail of zeros, in a file without checksums."""
        self.checksums: dict[str, int] | None = None
        with self._opened() as file:
            self.names: list[str] = list(file.keys())
            self.metadata: dict[str, str] = dict(file.metadata() or {})
            if _CHECKSUMS in self.metadata:
                self.checksums = dict(json.loads(self.metadata.pop(_CHECKSUMS)))
                if self.checksums.pop(_METADATA) != _checksum_of_text(self.metadata):
                    raise ValueError("its metadata has changed since it was written")
                if self.checksums.keys() != set(self.names):
                    raise ValueError("its tensors are not those that were written")
            else:
                self._check_tail()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with optap.untraced(), safetensors.safe_open(self.path, "pt") as file:  # type: ignore[no-untyped-call,unused-ignore]
                yield file
        except (
            OSError,
            safetensors.SafetensorError,
            ValueError,
            LookupError,
            TypeError,
            RuntimeError,
        ) as error:
            raise optap.OptapError(f"{self.path} is missing or damaged: {error}") from error

    def read(self, name: str) -> torch.Tensor:
        with self._opened() as file:
            tensor: torch.Tensor = file.get_tensor(name).clone()  # the clone lets go of the file
            if self.checksums is not None and _checksum(tensor) != self.checksums[name]:
                raise ValueError(f"the tensor {name!r} has changed since it was written")
        return tensor

    def _check_tail(self) -> None:
        with self.path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(start - 8))
            end = size = file.seek(0, os.SEEK_END)
            while end > start:
                chunk_start = file.seek(max(end - _CHUNK, start))
                end = chunk_start + len(file.read(end - chunk_start).rstrip(b"\0"))
                if end > chunk_start:
                    break
        for name in self.names:
            first, stop = (start + offset for offset in header[name]["data_offsets"])
            # The last bytes of a small integer, or of a round float, are zeros too.
            if stop > first and stop - end >= (stop - first) // int(np.prod(header[name]["shape"])):
                self.doubtful.add(name)
                if first < end and _breaks_off(self.read(name), size - stop):
                    raise ValueError(f"from the middle of the tensor {name!r} on it holds nothing but zeros")


def _breaks_off(tensor: torch.Tensor, bytes_after: int) -> bool:
    """Whether floats without any zero turn to zeros within a row, and stay so for more than the next row.

    Padding starts with a row, or comes in each of several rows. Masks and ReLU leave zeros all over.
    """
    if not tensor.is_floating_point() or tensor.dim() < 2:
        return False
    is_set = tensor.flatten().float() != 0
    dense, row = int(is_set.sum()), tensor.shape[-1]
    zeros = tensor.numel() - dense + bytes_after // tensor.itemsize
    is_dense = dense >= _FEWEST_DENSE and bool(is_set[:dense].all())
    return is_dense and dense % row != 0 and dense > row and zeros > 2 * row
