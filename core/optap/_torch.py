"""Every private torch name that the core uses, and what it assumes of torch's internals.

Attribute look-ups here happen on import, so a torch that lacks one fails at once and not in the middle of a
run.
"""

import contextlib
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FrameType
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import nn

from optap._errors import OptapError

_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C

try:
    mode_count: Callable[[], int] = _C._len_torch_function_stack
    mode_at: Callable[[int], object] = _C._get_function_stack_at
    push_mode: Callable[[object], None] = _C._push_on_torch_function_stack
    pop_mode: Callable[[], object] = _C._pop_torch_function_stack
    sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
    is_transformed: Callable[[], bool] = _C._are_functorch_transforms_active
    _pop_transform = _C._functorch.pop_dynamic_layer_stack
    _push_transform = _C._functorch.push_dynamic_layer_stack
    _forward_ad: Any = torch.autograd.forward_ad
    any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
    after_backward: Callable[[Callable[[], None]], None] = (
        torch.autograd.Variable._execution_engine.queue_callback
    )
    backward_id: Callable[[], int] = _C._current_graph_task_id
    _saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
    _is_fx_tracing = torch.fx._symbolic_trace.is_fx_symbolic_tracing
    _forward_ad_enabled = _C._is_fwd_grad_enabled
    _eval_frame = _C._dynamo.eval_frame
    _SKIP = _eval_frame._FrameExecStrategy(_eval_frame._FrameAction.SKIP, _eval_frame._FrameAction.SKIP)
    _PASS = _eval_frame._FrameExecStrategy(_eval_frame._FrameAction.SKIP, _eval_frame._FrameAction.DEFAULT)
    _dispatch: Any = torch.utils._python_dispatch
    DispatchMode: Any = _dispatch.TorchDispatchMode
    OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
    _CALL_CODE = nn.Module._call_impl.__code__
    _NO_FORWARD = nn.modules.module._forward_unimplemented
    _GLOBAL_BACKWARD_PRE = nn.modules.module._global_backward_pre_hooks
    _GLOBAL_BACKWARD = nn.modules.module._global_backward_hooks
    _GLOBAL_FORWARD_PRE = nn.modules.module._global_forward_pre_hooks
    _GLOBAL_FORWARD = nn.modules.module._global_forward_hooks
    # From torch 2.14 on, these two only pass their arguments to a function whose name ends in _impl.
    _CHECKPOINT_CODE, _GENERATOR_CODE = (
        inspect.unwrap(vars(torch.utils.checkpoint).get(new) or getattr(torch.utils.checkpoint, old)).__code__
        for old, new in (
            ("checkpoint", "_checkpoint_impl"),
            ("_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl"),
        )
    )
    _SELECTIVE_MODES = (
        torch.utils.checkpoint._CachingTorchDispatchMode,
        torch.utils.checkpoint._CachedTorchDispatchMode,
    )
except AttributeError as error:
    raise OptapError(
        f"optap does not work with torch {torch.__version__}: {error}. Upgrade optap."
    ) from error

# Frames on the stack

# torch's checkpointing, hooks and transforms, whose calls of `clone` and the like are not the model's.
BOOKKEEPING_MODULES = (
    "torch.utils.checkpoint",
    "torch.utils.hooks",
    "torch.autograd",
    "torch.random",
    "torch.cuda.random",
    "torch.nn.modules._functions",
    "torch.distributed.fsdp",
)
# The modules whose frames lie between the caller of an operator and a mode.
DISPATCH_MODULES = ("torch.overrides", "torch.utils._device")

# Modules

CALL = "_call_impl"  # what Module.__call__ looks up on the instance; it runs the hooks and forward
REPLICATE = "_replicate_for_data_parallel"


def is_replica(module: object) -> bool:
    """Whether this is a module that DataParallel has copied to one of its devices."""
    return isinstance(module, nn.Module) and "_is_replica" in vars(module)


def has_hooks(attributes: dict[str, Any]) -> Any:
    """Whether calling the module with this ``__dict__`` does more than run its forward."""
    return (
        attributes["_forward_hooks"]
        or attributes["_forward_pre_hooks"]
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
        or _GLOBAL_FORWARD
        or _GLOBAL_FORWARD_PRE
        or _GLOBAL_BACKWARD
        or _GLOBAL_BACKWARD_PRE
    )


def has_plain_call(module: nn.Module) -> bool:
    """Whether the module's class keeps torch's own call method."""
    return getattr(getattr(type(module), CALL), "__code__", None) is _CALL_CODE


def class_forward(cls: type) -> Any:
    """The class's ``forward``, without running it if it is a descriptor."""
    for base in cls.__mro__:
        if (forward := base.__dict__.get("forward")) is not None:
            return forward


def has_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or class_forward(type(module)) is not _NO_FORWARD


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """As ``named_children``, but a child with two names comes twice."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def child_table(modules: list[nn.Module]) -> list[tuple[str, Any]]:
    """The names and children of all `modules`, without a Python frame for any."""
    return list(itertools.chain.from_iterable(map(dict.items, map(operator.attrgetter("_modules"), modules))))


def own_parameters(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    """The tensors in the places of parameters, which under ``functional_call`` are no Parameters."""
    return module._parameters


def own_tensors(module: nn.Module) -> tuple[Mapping[str, torch.Tensor | None], ...]:
    """The module's own parameters, and its own buffers."""
    return module._parameters, module._buffers


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module inside, if this is the wrapper that ``torch.compile`` returns."""
    return module._modules.get("_orig_mod") if "dynamo_ctx" in vars(module) else None


def is_compiled(module: nn.Module) -> bool:
    return uncompiled(module) is not None or module._compiled_call_impl is not None


def draws_unlike_eager(module: nn.Module | None = None) -> bool:
    """Whether Inductor compiles `module`, or else the code that is running, with its own random generator."""
    if (eval_frame := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return False
    if module is not None:
        compiled = module._compiled_call_impl if uncompiled(module) is None else module
        config: Any = getattr(compiled, "get_compiler_config", dict)()  # only Inductor has one
    else:
        frame: FrameType | None = sys._getframe(1)
        # `_fn` is the wrapper of `torch.compiler.disable`. Other modules have functions of that name too.
        while frame is not None and not (
            frame.f_code.co_name in ("compile_wrapper", "_fn") and frame.f_globals is vars(eval_frame)
        ):
            frame = frame.f_back
        config = frame and getattr(frame.f_locals.get("self"), "compiler_config", None)
    is_own = isinstance(config, dict) and not config.get("fallback_random", True)
    return is_own and eval_frame._stance.stance == "default"


def refresh_pending_calls() -> None:
    """Make module calls that are still in their pre-hooks look up ``forward`` again."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _CALL_CODE and (inner := frame.f_locals.get("inner")) is not None:
            cell = _cell(inner, "forward_call")
            if cell is not None and not _C._get_tracing_state():
                cell.cell_contents = frame.f_locals["self"].forward
        frame = frame.f_back


def _cell(function: Any, name: str) -> CellType | None:
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    return function.__closure__[names.index(name)] if name in names else None


# Compilers


def skip_frame_recursively(function: _F) -> _F:
    """Hide `function` and all it calls from torch.compile, at no cost per call and without importing it."""
    _eval_frame.set_code_exec_strategy(function.__code__, _SKIP)
    function.__dict__.update(_NOT_INLINED)
    return function


def skip_frame(function: _F) -> _F:
    """Hide `function` itself from torch.compile, which goes on with what it calls."""
    if id(code := function.__code__) not in _passed:  # it is called for a closure on every module
        _passed.add(id(code))
        _eval_frame.set_code_exec_strategy(code, _PASS)
    function.__dict__ = _NOT_INLINED.copy()
    return function


_passed: set[int] = set()
_NOT_INLINED = {"_torchdynamo_disable": True, "_torchdynamo_disable_msg": "optap runs tapped modules eagerly"}


def eager_unless_inlined(function: _F) -> _F:
    """For a global hook: run `function`, and all it calls, eagerly wherever its caller runs eagerly.

    torch.compile then never makes a graph of the hook alone, and can still trace through it.
    """
    _eval_frame.set_code_exec_strategy(function.__code__, _SKIP)
    return function


def when_compiled(function: Callable[..., Any], stand_in: Callable[..., Any]) -> None:
    """Have torch.compile trace `stand_in` wherever it meets `function`."""
    function.__dict__.update(_torchdynamo_inline=stand_in, _torchdynamo_disable=False)


def constant_when_compiled(function: _F) -> _F:
    """Have torch.compile run `function` for real as it traces, and keep the result."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


def unbreakable_code() -> CodeType | None:
    """While torch.compile traces: the function that it is compiling, if that may have no graph break."""
    translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    whole = translator.one_graph or getattr(translator, "error_on_graph_break", False)
    return translator.f_code if whole else None


def is_capturing() -> bool:
    """Whether torch.export, torch.jit.trace or torch.fx is recording a program in this thread."""
    if _C._get_tracing_state():
        return True
    if not (torch.compiler.is_exporting() or _is_fx_tracing()):
        return False
    # In most versions of torch, those two flags are the whole process's.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (
        frame.f_code.co_name in ("trace", "export", "_export")
        and frame.f_globals.get("__name__", "").startswith("torch.")
    ):
        frame = frame.f_back
    return frame is not None


def operator_name(op: Any) -> str:
    """``namespace::name`` of a ``torch.ops`` operator."""
    return str(getattr(op, "overloadpacket", op)._qualified_op_name)


def escapes_autocast(func: Callable[..., Any]) -> bool:
    """Whether this is an operator of torch's for which autocast casts nothing, such as ``_grouped_mm``."""
    name = operator_name(func) if isinstance(func, OPERATOR_TYPES) else f"aten::{func.__name__}"
    if not (name.startswith("aten::_") and _C._dispatch_has_kernel(name)):
        return False  # the public products are all cast, and custom operators may be made of those
    return not _C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")


def custom_operator(value: Any) -> Any:
    """The ``torch.ops`` operator behind the result of ``torch.library.custom_op``; anything else as it is."""
    return getattr(value, "_opoverload", value)


# Tensors and autograd


def version_of(tensor: torch.Tensor) -> int:
    """The counter that in-place operators raise; 0 for a tensor made in inference mode, which has none.

    Fused optimizers and writes through ``.data`` do not raise it.
    """
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `tensor` is a view of, if it is one."""
    return tensor._base


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(_C._is_alias_of(a, b))


def transforms_off() -> contextlib.AbstractContextManager[None]:
    """Step outside vmap and grad. Switching off their dispatch alone would break every autograd.Function."""
    return _transforms_popped() if is_transformed() else contextlib.nullcontext()


@contextlib.contextmanager
def _transforms_popped() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        while is_transformed():
            undo.callback(_push_transform, _pop_transform())
        yield


def may_have_tangents() -> bool:
    """Whether forward-mode AD is running, through ``dual_level`` or ``torch.func.jvp``."""
    return bool(_forward_ad._current_level >= 0)


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """The real tensor under the wrappers of vmap and grad, with the mapped axes first."""
    functorch = _C._functorch
    mapped = []
    while functorch.is_functorch_wrapped_tensor(tensor):
        mapped.append(functorch.maybe_get_bdim(tensor))
        tensor = functorch.get_unwrapped(tensor)
    for done, axis in enumerate(axis for axis in reversed(mapped) if axis >= 0):
        tensor = tensor.movedim(done + axis, done)
    return tensor


def is_batch_of_gradients(tensor: torch.Tensor) -> bool:
    """Whether this is a gradient of ``is_grads_batched`` or of a vectorized ``jacobian``.

    Such a tensor cannot even be detached.
    """
    return bool(_C._functorch.is_legacy_batchedtensor(tensor))


def has_own_kernels(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass that implements operators itself, and perhaps only a few."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_data(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor))


def node_number(node: Any) -> int:
    """The value that `sequence_number` had when this autograd node was made."""
    return int(node._sequence_nr())


def is_cast_node(node: Any) -> bool:
    return type(node).__name__ == "ToCopyBackward0"


def leaf_of(node: Any) -> torch.Tensor | None:
    """The leaf whose gradient this autograd node accumulates, if it is such a node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


class PlainDispatchMode(DispatchMode):  # type: ignore[misc]
    """A dispatch mode that does not import the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# Activation checkpointing


def may_be_checkpointed() -> bool:
    """A quick test that is true inside every checkpoint, and in few other places."""
    # The non-reentrant kind hooks saved tensors. The other kind is the forward of an
    # autograd.Function, where forward-mode AD is off.
    return _saved_tensor_hooks(True) is not None or not (
        _forward_ad_enabled() or torch.is_inference_mode_enabled()
    )


def open_checkpoints(stop: CodeType) -> Iterator[tuple[Any, str]]:
    """For each checkpoint on the stack, the object and attribute that hold the function it will run again.

    The search goes outwards, and ends at the first frame that runs the code `stop`.
    """
    hooks = _saved_tensor_hooks(True)
    if hooks is not None and (cell := _cell(hooks[0], "frame")) is not None:
        # The composable checkpoint() of torch.distributed has no frame on the stack.
        yield from _recomputed_by(cell.cell_contents)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not stop:
        if code is _CHECKPOINT_CODE:
            generator = getattr(frame.f_locals.get("gen"), "gi_frame", None)
            yield from _recomputed_by(generator.f_locals.get("new_frame") if generator else None)
        elif code.co_name == "forward" and (context := _reentrant_context(frame)) is not None:
            yield context, "run_function"
        frame = frame.f_back


def finds_checkpoints() -> bool:
    """Whether torch's checkpoints still have the variables that `open_checkpoints` reads."""
    module, generator = torch.utils.checkpoint, _GENERATOR_CODE
    inner = {code.co_name: code for code in generator.co_consts if isinstance(code, CodeType)}
    return (
        "gen" in _CHECKPOINT_CODE.co_varnames
        and "new_frame" in (*generator.co_varnames, *generator.co_cellvars)
        and "recompute_fn" in inner
        and "fn" in inner["recompute_fn"].co_freevars
        and "recompute_fn" in module._CheckpointFrame.__init__.__code__.co_names
        and "run_function" in module.CheckpointFunction.backward.__code__.co_names
    )


def _recomputed_by(checkpoint: Any) -> Iterator[tuple[Any, str]]:
    if (cell := _cell(getattr(checkpoint, "recompute_fn", None), "fn")) is not None:
        yield cell, "cell_contents"


def _reentrant_context(frame: FrameType) -> Any:
    # DeepSpeed, Megatron-LM and FairScale name these as torch does.
    context = frame.f_locals.get("ctx") if frame.f_code.co_varnames[:1] == ("ctx",) else None
    return context if callable(getattr(context, "run_function", None)) else None


def in_known_recomputation() -> bool:
    """Whether a checkpoint of a kind that `open_checkpoints` finds is running its function again."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_name
        if name == "recompute_fn" and frame.f_globals is vars(torch.utils.checkpoint):
            return True
        if name == "backward" and _reentrant_context(frame) is not None:
            return True
        frame = frame.f_back
    return False


def saving_is_hooked() -> bool:
    """Whether ``saved_tensors_hooks`` are in force, as they are inside a non-reentrant checkpoint."""
    return _saved_tensor_hooks(True) is not None


def lift_selective_checkpoints() -> list[object]:
    """Pop and return the modes of selective checkpointing, which expect the same operators in both runs."""
    modes = []
    while isinstance(_dispatch._get_current_dispatch_mode(), _SELECTIVE_MODES):
        modes.append(_dispatch._pop_mode())
    return modes


def restore_selective_checkpoints(modes: list[object]) -> None:
    for mode in reversed(modes):
        _dispatch._push_mode(mode)


def share_state(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Make `target` show the parameters, buffers and children of `source`, under the same names."""
    for table in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
        vars(target)[table] = vars(source)[table]


# Distributed


def fsdp_meshes(module: nn.Module) -> list[Any]:
    """The meshes over which ``fully_shard`` has spread this module's parameters."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state: Any = module._get_fsdp_state()  # type: ignore[operator]
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group.mesh_info.mesh for group in groups if group is not None]


def local_tensor(tensor: Any) -> torch.Tensor:
    """What this rank holds of a DTensor, outside autograd."""
    local: torch.Tensor = tensor._local_tensor
    return local


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor, if this is the pending result of a functional collective."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    pending = module is not None and isinstance(tensor, module.AsyncCollectiveTensor)
    return tensor.wait() if pending else tensor  # type: ignore[attr-defined]
