"""Register the simulated device with torch: its module, kernels, autocast rules and serialization."""

import contextlib
import copy
import functools
import types

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from simulated import generators, kernels, memory, state
from simulated.state import DEVICE, NAME

_C, aten = torch._C, torch.ops.aten
_libraries = []  # torch undoes the registrations of a library that is freed

# These touch no element, so the CPU's kernels serve as they are.
_VIEWS = {
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
}
# The common operators of CUDA's two autocast lists.
_TO_HALF = (
    *("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "scaled_dot_product_attention"),
    *(name for n in "123" for name in (f"conv{n}d", f"conv_transpose{n}d" + ("" if n == "1" else ".input"))),
)
_TO_FLOAT = ("layer_norm", "group_norm", "exp", "log", "rsqrt", "mse_loss", "nll_loss")


def install():
    _setup_privateuseone_for_python_backend(NAME, module := _device_module())
    stream = types.SimpleNamespace(
        device=DEVICE, synchronize=module.synchronize, is_capturing=module.is_current_stream_capturing
    )
    torch.accelerator.current_stream = lambda device=None: stream
    torch.accelerator.synchronize = module.synchronize
    torch.Generator = generators.Generator
    torch.Tensor.__deepcopy__ = _deepcopy
    torch.serialization.register_package(1, lambda storage: None, _restore_storage)
    _libraries.extend([torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")])
    _register_kernels(*_libraries)
    _register_autocast(*_libraries)


def _device_module():
    """``torch.sim``, with what torch and optap use of ``torch.cuda``."""
    module, default = types.ModuleType(f"torch.{NAME}"), generators.default
    module._initialized = True  # checkpointing saves the generators of initialized devices only
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.device_count, module.current_device = lambda: 1, lambda: 0
    module.set_device, module.device = lambda device: None, lambda device: contextlib.nullcontext()
    module.synchronize = lambda device=None: state.note_sync("synchronize")
    module.is_current_stream_capturing = lambda: bool(state.capturing)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.default_generators = (default,)
    # One seed gives other numbers on a GPU than on the CPU.
    module.manual_seed_all = lambda seed: default.manual_seed(seed ^ 0xDE71CE)
    module.get_rng_state = lambda device=None: default.get_state()
    module.set_rng_state = lambda new_state, device=None: default.set_state(new_state)
    return module


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _register_kernels(library, fallbacks):
    fallbacks.fallback(kernels.run, "PrivateUse1")
    special = {
        "_copy_from": kernels.copy,
        "set_": _set_empty,
        "record_stream": lambda tensor, stream: None,
        "convolution_overrideable": functools.partial(kernels.run, aten.convolution.default),
        "convolution_backward_overrideable": _convolution_backward,
    }
    for key in ("Conjugate", "Negative"):  # torch resolves these bits by a copy, which would never end
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    for qualified in _C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "aten":
            continue
        if name in special:
            library.impl(name, special[name], "PrivateUse1")
        elif name in _VIEWS:
            library.impl(name, functools.partial(_view, _operator(name)), "PrivateUse1")
        elif has_kernel(qualified, "CPU") and not has_kernel(qualified, "CompositeImplicitAutograd"):
            # Without this, torch would prefer a decomposition to the fallback, and launch other kernels.
            library.impl(name, functools.partial(kernels.run, _operator(name)), "PrivateUse1")


def _view(op, *args, **kwargs):
    with _C.DisableTorchFunction():
        return op._op_dk(_C.DispatchKey.CPU, *args, **kwargs)


def _set_empty(tensor):
    with _C.DisableTorchFunction():
        return memory.alias(tensor, torch.empty(0, device="cpu"))


def _convolution_backward(gradient, input, weight, *options):
    return kernels.run(aten.convolution_backward.default, gradient, input, weight, None, *options)


def _register_autocast(library, fallbacks):
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*_TO_HALF, *_TO_FLOAT):
        kernel = functools.partial(_autocast, _operator(name), name in _TO_HALF)
        library.impl(name, kernel, "AutocastPrivateUse1")


def _autocast(op, to_half, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if to_half else torch.float32

    def cast(value):
        is_cast = memory.on_device(value) and value.is_floating_point() and value.dtype is not torch.float64
        return value.to(dtype) if is_cast else value

    keys = _C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)
    with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(keys):
        return op(*memory.map_values(cast, args), **memory.map_values(cast, kwargs))


def _restore_storage(storage, location):
    return memory.relabel(storage) if location.startswith(NAME) else None


def _deepcopy(tensor, memo, plain=torch.Tensor.__deepcopy__):
    """torch would copy the storage, which takes an allocator that only a backend in C++ can have."""
    if not (memory.on_device(tensor) and type(tensor) is torch.Tensor and tensor.is_leaf):
        return plain(tensor, memo)
    if id(tensor) not in memo:
        memo[id(tensor)] = twin = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        twin.grad, twin.__dict__ = copy.deepcopy((tensor.grad, tensor.__dict__), memo)
    return memo[id(tensor)]
