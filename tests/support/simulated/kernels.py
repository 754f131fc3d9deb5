"""The simulated device's kernels: CUDA's checks of the arguments, and then the CPU's kernel."""

import contextlib

import torch

from simulated import arithmetic, generators, state
from simulated.memory import alias, allocate, check_dtype, host_view, map_values, on_device
from simulated.state import DEVICE, note_kernel, note_sync, settings

_C = torch._C
# Their result, or its size, has to reach the host.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKING_HOST_LENGTHS = {"_pack_padded_sequence", "_ctc_loss", "_ctc_loss_backward"}
_ALLOCATING = {"empty", "empty_strided", "resize_"}


@contextlib.contextmanager
def _inside_kernel():
    """Modes, autocast and version counters have all seen the call already."""
    with _C.DisableTorchFunction(), _C._DisableAutocast(), _C._AutoDispatchBelowADInplaceOrView():
        yield


def run(op, *args, **kwargs):
    """The kernel of any operator that the CPU has."""
    with _inside_kernel():
        name = op._opname
        if name not in _ALLOCATING:
            note_kernel()
        _check_devices(op, args, kwargs)
        has_mask = name in _INDEXING and any(it is not None and it.dtype is torch.bool for it in args[1])
        if name in _WAITING or has_mask:
            note_sync(name)
        lowered = {}  # by the id of each argument's view on the host

        def lower(value):
            if on_device(value):
                view = host_view(value)
                lowered[id(view)] = value, view, _geometry(view)
                return view
            return torch.device("cpu") if isinstance(value, torch.device) else value

        def lift(value):
            if not isinstance(value, torch.Tensor):
                return value
            return lowered[id(value)][0] if id(value) in lowered else allocate(value)

        host_args, host_kwargs = map_values(lower, (_with_wrapped_numbers(op, args), kwargs))
        if state.capturing and name not in _ALLOCATING:
            result = _record(op, host_args, host_kwargs, [view for _, view, _ in lowered.values()])
        else:
            result = _compute(op, host_args, host_kwargs)
        for tensor, view, before in lowered.values():
            if _geometry(view) != before:  # an ``out`` argument has been resized
                alias(tensor, view)
        return map_values(lift, result)


def _geometry(tensor):
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _check_devices(op, args, kwargs):
    """Beside the device's tensors, CUDA reads CPU scalars and indices, and writes no CPU tensor."""
    formals = op._schema.arguments
    given = {formal.name: value for formal, value in zip(formals, args, strict=False)} | kwargs
    for formal in formals:
        value = given.get(formal.name)
        if isinstance(value, generators.HostGenerator):
            generators.check(value)
        is_written = formal.alias_info is not None and formal.alias_info.is_write
        for tensor in _tensors_in(value):
            if on_device(tensor):
                check_dtype(tensor.dtype)  # a view can have a dtype that nothing was allocated in
            elif op._opname in _INDEXING and formal.name == "indices":
                note_sync("indices from the host")
            elif is_written or (tensor.dim() and op._opname not in _TAKING_HOST_LENGTHS):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {formal.name} of {op} is on "
                    f"{tensor.device} and others are on {DEVICE}"
                )


def _with_wrapped_numbers(op, args):
    """A Python kernel gets a wrapped scalar as a number, which only some operators take back."""
    if _C._should_allow_numbers_as_tensors(op._opname):
        return args
    return tuple(
        torch.tensor(value, dtype=torch.float64 if type(value) is float else None, device="cpu")
        if isinstance(value, int | float) and formal.type.kind() == "TensorType"
        else value
        for formal, value in zip(op._schema.arguments, args, strict=False)
    )


def _compute(op, args, kwargs):
    if torch.Tag.nondeterministic_seeded not in op.tags:
        result = arithmetic.compute(op, args, kwargs)
    else:
        if getattr(kwargs.get("generator"), "_cdata", None) == generators.default._cdata:
            kwargs = {**kwargs, "generator": None}
        with generators.as_host_default():
            result = op(*args, **kwargs)
    if fault := settings.faults.get(op._opname):
        fault(_tensors_in(result)[0])
    return result


def _record(op, args, kwargs, inputs):
    """Add a call to the graph under capture. It runs once, to size its results, and leaves no trace."""
    before = [tensor.untyped_storage().clone() for tensor in inputs]
    result = _compute(op, args, kwargs)
    for tensor, memory in zip(inputs, before, strict=True):
        if tensor.untyped_storage().nbytes() == memory.nbytes():
            tensor.untyped_storage().copy_(memory)
    results = _tensors_in(result)

    def kernel():
        for target, values in zip(results, _tensors_in(_compute(op, args, kwargs)), strict=True):
            target.copy_(values)

    state.capturing[-1].add(kernel, [it for it in results if not any(it is given for given in inputs)])
    return result


def copy(source, target, non_blocking=False):
    """The kernel of all copies within, to and from the device."""
    with _inside_kernel():
        note_kernel()
        if on_device(source) != on_device(target) and source.numel() and not non_blocking:
            note_sync("copy to the host" if on_device(source) else "copy to the device")
        origin, place = (host_view(it) if on_device(it) else it for it in (source, target))
        if state.capturing:
            state.capturing[-1].add(lambda: place.copy_(origin))
        else:
            place.copy_(origin)
    return target
