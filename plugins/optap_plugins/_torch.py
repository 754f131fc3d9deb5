"""The private torch names that the plugins use, and what they assume of torch's internals.

Classes and packages are named by strings, so that importing this file imports neither the compiler nor
``torch.distributed``.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_C: Any = torch._C
_EVAL_FRAME = "torch._dynamo.eval_frame"
# These compile `cond` and `flex_attention` by themselves, which do not run otherwise.
_SELF_COMPILING = (
    "torch._higher_order_ops.",
    "torch.nn.attention.",
    "torch._export.",
    "torch.export.",
)

# The packages whose frames are on the stack while torch.compile runs a graph that it made.
COMPILER_PACKAGES = ("torch._dynamo.", "torch._functorch.", "torch._inductor.")

# The packages that define the module classes in WRAPPER_CLASSES.
WRAPPER_PACKAGES = ("torch.nn.parallel.", "torch.distributed.", "torch._dynamo.")

# The modules that only wrap another, each with the name of the wrapped child, or True if it has just one.
WRAPPER_CLASSES: dict[str, bool | str] = {
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": True,
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": True,
    "torch._dynamo.eval_frame.OptimizedModule": True,
}


# The function that runs a backward pass. Its variable `tensors` is a tuple of what is differentiated.
BACKWARD_CODE = torch.autograd.backward.__code__


def clipping_frame(frame: FrameType | None) -> FrameType | None:
    """The frame in which ``clip_grad_norm_`` scales the gradients, if `frame` is that or just inside it."""
    for _ in range(3):
        if frame is None or frame.f_code.co_name == "_clip_grads_with_norm_":
            return frame
        frame = frame.f_back
    return None


def clipping_in(frame: FrameType | None) -> tuple[torch.Tensor, float] | None:
    """If `frame` has a `clipping_frame`: the gradients' norm, and its limit."""
    if (frame := clipping_frame(frame)) is None:
        return None
    # To read a sharded norm may take a collective.
    norm = frame.f_locals["total_norm"]
    return (norm, frame.f_locals["max_norm"]) if type(norm) is torch.Tensor else None


# A number for the backward pass that this thread is running; -1 outside one.
backward_id: Callable[[], int] = _C._current_graph_task_id


def thread_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread."""
    return sys._current_frames()


def loss_scale(scaler: Any) -> torch.Tensor | None:
    """A GradScaler's scale, left on its device. None if it is off or has scaled nothing yet."""
    scale: torch.Tensor | None = scaler._scale if scaler.is_enabled() else None
    return scale


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel has made this module, as the copy of another on one of its devices."""
    return "_is_replica" in vars(module)


def autocast_in_force() -> tuple[str, torch.dtype] | None:
    """The type of device on which autocast is on, and its dtype."""
    if not _C._is_any_autocast_enabled():
        return None
    accelerator = torch.accelerator.current_accelerator()
    for device in (*([accelerator.type] if accelerator else []), "cuda", "cpu"):
        if torch.is_autocast_enabled(device):
            return device, torch.get_autocast_dtype(device)
    return None


def has_dispatch_modes() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def has_modes() -> bool:
    """Whether a TorchFunctionMode is on that will end by popping whichever mode is on top.

    A default device's keeps to the bottom, and the tracer takes its own off wherever that is.
    """
    for place in range(_C._len_torch_function_stack()):
        kind = type(_C._get_function_stack_at(place))
        if kind.__name__ != "DeviceContext" and not kind.__module__.startswith("optap.tracing."):
            return True
    return False


def push_mode(mode: Any) -> None:
    _C._push_on_torch_function_stack(mode)


def remove_mode(mode: Any) -> bool:
    """Take `mode` off this thread's stack, wherever it is. False if it is not there, as while it runs."""
    above: list[Any] = []
    while _C._len_torch_function_stack() and not (above and above[-1] is mode):
        above.append(_C._pop_torch_function_stack())
    for other in reversed(above):
        if other is not mode:
            push_mode(other)
    return bool(above) and above[-1] is mode


def write_count(tensor: torch.Tensor) -> int:
    """How often the memory of `tensor` has been written in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else int(tensor._version)


def lightning_hook(module: nn.Module) -> str | None:
    """If this is a LightningModule, the name of the hook that its trainer is calling: ``training_step``."""
    name: str | None = vars(module).get("_current_fx_name")
    return name


def is_fsdp_module(module: nn.Module) -> bool:
    return any(base.__module__.startswith("torch.distributed.fsdp.") for base in type(module).__mro__)


def initialize_fsdp(module: Any) -> None:
    """Have an FSDP2 module do now what it does before its first forward pass, if that is still to come."""
    module._get_fsdp_state()._lazy_init()


def function_of(node: Any) -> Any:
    """The ``autograd.Function`` whose backward this node is; None for one of torch's operators."""
    return getattr(type(node), "_forward_cls", None)


def is_compile_wrapper(module: nn.Module) -> bool:
    """Whether this is the module that ``torch.compile(model)`` returns. Its ``__init__`` need not be done."""
    return type(module).__name__ == "OptimizedModule"


def is_compiled(module: nn.Module) -> bool:
    """Whether it is that wrapper, or has had its ``compile`` called."""
    return is_compile_wrapper(module) or module._compiled_call_impl is not None


def compiled_backends() -> dict[int, Any]:
    """By their ids, the backends of the calls of ``torch.compile`` since the compiler was last reset.

    The eager ones are left out, as torch itself compiles `cond` and `flex_attention` with those.
    """
    known = getattr(sys.modules.get(_EVAL_FRAME), "cached_backends", {})
    return {
        key: it
        for key, it in known.items()
        if type(it).__name__.startswith("_TorchCompile")
        if not getattr(getattr(it, "compiler_fn", None), "__qualname__", "").startswith(
            ("eager", "make_eager_")
        )
    }


def _asking_region() -> Any:
    """The context of the ``torch.compile`` whose wrapper reads the stance now. False for one of torch's."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(2):  # the wrapper reads it by itself, or through one function
        if frame is None or frame.f_globals.get("__name__") != _EVAL_FRAME:
            return None
        if frame.f_code.co_name == "compile_wrapper":
            context, caller = frame.f_locals["self"], frame.f_back
            is_torchs = caller and caller.f_globals.get("__name__", "").startswith(_SELF_COMPILING)
            return context if callable(context.callback) and not is_torchs else False
        frame = frame.f_back
    return None


@contextlib.contextmanager
def stance_for_each(choose: Callable[[Any], Any]) -> Iterator[Callable[[], bool]]:
    """``torch.compiler.set_stance``, but with a choice for each of the user's compiled regions.

    `choose` gets the region's context as it is entered, and returns its backend, or None to run it eagerly.
    The block gets a function that tells whether this stance is still the one in force.
    """
    eval_frame: Any = importlib.import_module(_EVAL_FRAME)

    class Stance:
        skip_guard_eval_unsafe = False

        @property
        def stance(self) -> str:
            context = _asking_region()
            if context is None:  # another reader, such as the tracer
                return "force_eager"
            return "force_eager" if context and choose(context) is None else "default"

        @property
        def backend(self) -> Any:
            context = _asking_region()
            return choose(context) if context else None

    prior = eval_frame._set_stance(ours := Stance())
    try:
        yield lambda: eval_frame._stance is ours
    finally:
        eval_frame._set_stance(prior)


def is_plain_eager(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory holds its values, and nothing is recording or replacing torch's operators.

    Only then may other code than torch's do the work on it.
    """
    return (
        not torch.compiler.is_compiling()
        and type(tensor) is torch.Tensor
        and not (_C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active())
        and _C._get_tracing_state() is None
        and _C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_neg() or torch._is_functional_tensor(tensor))
        # FSDP frees the storage of a parameter that keeps its shape.
        and tensor.untyped_storage().nbytes() > 0
        and tensor.data_ptr() != 0
    )
