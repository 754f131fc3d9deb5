"""`TensorStore`: copies of tensors, in memory up to a budget and in safetensors files beyond it."""

import contextlib
import itertools
import json
import math
import os
import re
import weakref
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

import optap
from optap_plugins.capture.tensor_file import TensorFile, save_tensors
from optap_plugins.capture.tensors import is_plain
from optap_plugins.files import temporary_folder


def file_label(text: str) -> str:
    """The end of `text`, such as an address, in characters that are safe in a file's name."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text)[-120:].strip("-.")


class _OnDisk(NamedTuple):
    """Where `TensorStore` has written a tensor, and how to undo `_packed`."""

    file: TensorFile
    layout: dict[str, Any]


class TensorStore:
    """Keeps tensors by key for an analysis that records more of them than may fit in memory.

    A key is a string or an integer; ``3`` and ``"3"`` are the same key. Use the store in a ``with`` block,
    or call `close`.

    Args:
        folder: Where the files go, and stay. Default: a temporary folder, which `close` removes.
        memory_mb: When the copies in memory pass this many million bytes, they all move to a new file.

    Attributes:
        files: The names of the files that hold its tensors, oldest first.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, memory_mb: float = math.inf) -> None:
        if not memory_mb >= 0:
            raise optap.ConfigError(f"memory_mb is 0 or more, not {memory_mb!r}.")
        self.files: list[str] = []
        self._folder = None if folder is None else Path(folder).expanduser().absolute()
        self._temporary: weakref.finalize[Any, Any] | None = None  # removes the temporary folder
        self._budget = memory_mb * 1e6
        self._size = 0
        # Each key is in one of these three.
        self._copies: dict[str, torch.Tensor] = {}
        self._references: dict[str, torch.Tensor] = {}
        self._on_disk: dict[str, _OnDisk] = {}

    @classmethod
    def open(cls, folder: str | os.PathLike[str], files: Iterable[str]) -> Self:
        """A store of what another one wrote to its `files` in `folder`. Tensors are read on demand."""
        store = cls(folder)
        for name in files:
            store._add_file(store._ensure_folder() / Path(name).name)
        return store

    def _add_file(self, path: Path) -> None:
        file = TensorFile(path)
        try:
            layouts = json.loads(file.metadata["layouts"])
            self._on_disk |= {key: _OnDisk(file, dict(layouts[key])) for key in file.names}
        except (ValueError, LookupError, TypeError) as error:
            raise optap.OptapError(f"{path} is missing or damaged: {error!r}") from error
        self.files.append(path.name)

    def put(self, key: int | str, tensor: torch.Tensor) -> None:
        """Keep a copy of `tensor` as it is now. One that is not dense and plain is only referred to."""
        if not is_plain(tensor):
            return self.refer(key, tensor)
        self._forget(str(key))
        self._copies[str(key)] = tensor.detach().clone()
        self._size += tensor.nbytes
        if self._size > self._budget:
            self.flush()

    def refer(self, key: int | str, tensor: torch.Tensor) -> None:
        """Keep a tensor that will not change, such as a weight, without a copy. It is never written out."""
        self._forget(str(key))
        self._references[str(key)] = tensor

    def __contains__(self, key: int | str) -> bool:
        key = str(key)
        return key in self._copies or key in self._references or key in self._on_disk

    def has_plain(self, key: int | str) -> bool:
        """Whether it has `key`, as a dense tensor of no subclass, whose elements can be compared."""
        tensor = self._references.get(str(key))
        return key in self if tensor is None else is_plain(tensor)

    def get(self, key: int | str) -> torch.Tensor:
        """The stored tensor, which must not be written to. One that comes from a file is on the host."""
        key = str(key)
        if key in self._copies:
            return self._copies[key]
        if key in self._references:
            return self._references[key].detach()
        file, layout = self._on_disk[key]
        try:
            return _unpacked(file.read(key), layout)
        except (ValueError, TypeError, RuntimeError) as error:
            raise optap.OptapError(f"{file.path} is missing or damaged: {error!r}") from error

    def checksum(self) -> int:
        """One number for all tensors in files. Keep it with `files`, to notice another store's file."""
        each = {key: (file.checksums or {}).get(key) for key, (file, _) in self._on_disk.items()}
        return zlib.crc32(json.dumps(each, sort_keys=True).encode())

    def is_doubtful(self, key: int | str) -> bool:
        """Whether a tensor's last zeros may be damage: they reach to the end of a file without checksums."""
        return (found := self._on_disk.get(str(key))) is not None and str(key) in found.file.doubtful

    def flush(self) -> None:
        """Move the copies that are in memory to a new file. If that fails, they stay in memory."""
        if not self._copies:
            return
        tensors, layouts = {}, {}
        for key, tensor in self._copies.items():
            tensors[key], layouts[key] = _packed(tensor)
        try:
            folder = self._ensure_folder()
        except OSError as error:
            raise optap.OptapError(f"No temporary folder can be made: {error}. Set TMPDIR.") from error
        paths = (folder / f"{number:05}.safetensors" for number in itertools.count(len(self.files)))
        path = next(path for path in paths if not os.path.lexists(path))
        try:
            save_tensors(path, tensors, {"layouts": json.dumps(layouts)})
        except OSError as error:
            hint = " TMPDIR chooses where temporary files go." if self._temporary else ""
            raise optap.OptapError(
                f"{path} cannot be written: {error}. Make room, or use a smaller example.{hint}"
            ) from error
        self._add_file(path)
        self._copies, self._size = {}, 0

    def close(self) -> None:
        """Forget every tensor. Files in a given folder stay, so call `flush` first to keep them all."""
        self._copies, self._references, self._on_disk, self._size = {}, {}, {}, 0
        if self._temporary is not None:
            self._temporary()
            self._temporary, self._folder, self.files = None, None, []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _forget(self, key: str) -> None:
        if (copy := self._copies.pop(key, None)) is not None:
            self._size -= copy.nbytes
        self._references.pop(key, None)
        self._on_disk.pop(key, None)

    def _ensure_folder(self) -> Path:
        if self._folder is None:
            stack = contextlib.ExitStack()
            self._folder = stack.enter_context(temporary_folder("optap-tensors-"))
            self._temporary = weakref.finalize(self, stack.close)
        return self._folder


def _packed(tensor: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
    """A real tensor with its axes in the order that they have in memory, and a note of both changes."""
    layout: dict[str, Any] = {}
    if not tensor.is_contiguous():  # that order decides which kernel runs, and so how it rounds
        layout["order"] = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
        tensor = tensor.permute(layout["order"])
    if tensor.is_complex():
        tensor, layout["complex"] = torch.view_as_real(tensor.resolve_conj()), True
    return tensor, layout


def _unpacked(tensor: torch.Tensor, layout: dict[str, Any]) -> torch.Tensor:
    if layout.get("complex"):
        tensor = torch.view_as_complex(tensor)
    order = layout.get("order")
    return tensor.permute([order.index(axis) for axis in range(len(order))]) if order else tensor
