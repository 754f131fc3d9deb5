"""What `ModelState` remembers of one tensor."""

import contextlib
from collections.abc import Iterator

import torch

from optap.features import version_of
from optap_plugins.capture.tensors import is_plain

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class SavedTensor:
    """A model's tensor with its memory, gradient and flags, and perhaps a copy of its elements.

    `ModelState` makes one for each parameter, buffer and tensor attribute.
    """

    def __init__(self, tensor: torch.Tensor, *, gradient_only: bool = False) -> None:
        self.tensor = tensor
        self._gradient_only = gradient_only
        self.copy: torch.Tensor | None = None
        self._version = 0 if gradient_only else version_of(tensor)
        self._requires_grad = tensor.requires_grad
        self._gradient = tensor.grad
        # A second view of the memory, which stays as it is if the tensor is resized or gets new `.data`.
        self._data = tensor.data if is_plain(tensor) and not gradient_only else None
        self.address = 0 if self._data is None else self._data.untyped_storage().data_ptr()
        """Where its storage began, which all views of it share; 0 if that is not known."""

    @property
    def is_lost(self) -> bool:
        """Whether it is known to have been written to, and there is no copy."""
        return self.copy is None and not self._gradient_only and version_of(self.tensor) != self._version

    def keep_copy(self) -> None:
        if self.copy is None and not (self.is_lost or self._gradient_only):
            self.copy = (self.tensor if self._data is None else self._data).detach().clone()

    def restore_elements(self) -> None:
        """Write only if something differs: the memory may be read-only, or a runtime may watch it."""
        tensor, data, copy = self.tensor, self._data, self.copy
        if self._gradient_only:
            return
        if data is None:
            if copy is not None and version_of(tensor) != self._version:
                with _writing_to(tensor):
                    tensor.copy_(copy)
            return
        if _placement(tensor) != _placement(data):
            with _writing_to(tensor):
                tensor.data = data
        # A write through `.data` leaves no trace in the version, so the elements are compared.
        if copy is not None and not torch.equal(_bits(data), _bits(copy)):
            with _writing_to(tensor):
                data.copy_(copy)

    def reset_gradient(self, *, to_original: bool) -> None:
        """Put back ``requires_grad``, and either the original ``.grad`` or None."""
        if self.tensor.is_leaf:
            if self.tensor.requires_grad != self._requires_grad:
                self.tensor.requires_grad = self._requires_grad
            gradient = self._gradient if to_original else None
            if self.tensor.grad is not gradient:
                self.tensor.grad = gradient
        elif not self._requires_grad:  # an in-place operator has made a buffer part of the autograd graph
            with contextlib.suppress(RuntimeError):  # torch cannot detach a view in place
                self.tensor.detach_()


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_plain(tensor) else 0


@contextlib.contextmanager
def _writing_to(tensor: torch.Tensor) -> Iterator[None]:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def _placement(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, a NaN equals itself, and types that torch cannot compare can be compared."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj().resolve_neg())
    elif tensor.is_neg():
        tensor = tensor.resolve_neg()
    return tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])
