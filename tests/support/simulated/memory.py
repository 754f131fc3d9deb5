"""The simulated device's memory: host storages, seen under the device's label."""

import torch

from simulated.state import DEVICE, NAME, settings

_set_storage = torch.ops.aten.set_.source_Storage_storage_offset


def on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def map_values(function, value):
    """As torch's tree_map, which is slower and has reference cycles that would keep tensors alive."""
    if isinstance(value, dict):
        return {key: map_values(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_values(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def relabel(memory):
    """A storage of the device over the bytes of the host storage `memory`."""
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    # torch keeps a storage's Python object for as long as the storage, so this keeps the bytes too.
    storage.host_memory = memory
    return storage


def alias(tensor, host):
    """Make the device's `tensor` a view of what the CPU tensor `host` is a view of."""
    place = host.storage_offset(), host.shape, host.stride()
    _set_storage._op_dk(torch._C.DispatchKey.CPU, tensor, relabel(host.untyped_storage()), *place)
    return tensor


def check_dtype(dtype):
    if dtype in settings.missing_dtypes:
        raise TypeError(f"The {NAME} device does not support {dtype}.")


def allocate(host):
    """A new tensor of the device, which takes over the memory of the CPU tensor `host`."""
    check_dtype(host.dtype)
    if settings.has_room is not None and not settings.has_room(host):
        raise torch.OutOfMemoryError(f"{NAME} out of memory. Tried to allocate {host.nbytes} bytes.")
    return alias(torch._C._acc.create_empty_tensor((0,), host.dtype), host.resolve_conj().resolve_neg())


def host_view(tensor):
    """A CPU tensor that shares the elements of the device's `tensor`."""
    memory = getattr(tensor.untyped_storage(), "host_memory", None)
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    view.set_(torch.UntypedStorage(0) if memory is None else memory, *place)
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view
