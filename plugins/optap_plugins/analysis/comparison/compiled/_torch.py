"""The private names of Dynamo, AOTAutograd and Inductor that checking compiled code takes.

They are looked up when they are used, since importing the compiler takes seconds.
"""

import contextlib
import copy
import importlib
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

_C: Any = torch._C
_amp: Any = torch.amp
_EVAL_FRAME = "torch._dynamo.eval_frame"
_BODY_AND_INPUTS = {"tag_activation_checkpoint": 1, "wrap": 1, "invoke_subgraph": 2}

enter_autocast, exit_autocast = _amp._enter_autocast, _amp._exit_autocast
set_grad_enabled = _C._set_grad_enabled


def _module(name: str) -> Any:
    return importlib.import_module(f"torch.{name}")


# Compiled regions and their backends


def import_compiler() -> None:
    _module("_dynamo")


def may_compile() -> bool:
    """Whether ``torch.compile`` may have been called, and is neither turned off nor tracing right now."""
    return (
        _EVAL_FRAME in sys.modules
        and sys.modules[_EVAL_FRAME]._stance.stance != "force_eager"
        and _C._dynamo.eval_frame.get_eval_frame_callback() in (None, False)
    )


def backend_of(context: Any) -> Any:
    """What the context calls with each graph. It holds the user's mode and options."""
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


def dynamic_of(context: Any) -> bool | None:
    return context._dynamic  # type: ignore[no-any-return]


def arguments_of(backend: Any) -> dict[str, Any]:
    """The `backend`, `mode` and `options` with which ``torch.compile`` makes this one."""
    if isinstance(backend, torch._TorchCompileInductorWrapper):  # it has turned the mode into options
        return {"backend": "inductor", "options": dict(backend.config) or None}
    if not isinstance(backend, torch._TorchCompileWrapper):
        return {"backend": backend}
    named = _module("_dynamo.backends.registry")._COMPILER_FNS
    is_named = named.get(backend.compiler_name) is backend.compiler_fn
    return {"backend": backend.compiler_name if is_named else backend.compiler_fn, **backend.kwargs}


def forced_backend() -> Any:
    """The backend that the user's stance puts in the place of all others, if any."""
    backend = sys.modules[_EVAL_FRAME]._stance.backend
    return backend and _module("_dynamo.backends.registry").lookup_backend(backend)


@contextlib.contextmanager
def counting_compiled_calls() -> Iterator[Callable[[], int]]:
    """Yields a function that tells how many graphs were made, and how many were found in the cache."""
    stats, hits = _module("_dynamo.utils").counters["stats"], []
    before = stats["unique_graphs"]

    def on_lookup(is_hit: bool) -> bool:
        hits.append(is_hit)
        return is_hit if prior is None else bool(prior(is_hit))

    prior = _C._dynamo.eval_frame.set_guard_complete_hook(on_lookup)
    try:
        yield lambda: stats["unique_graphs"] - before + sum(hits)
    finally:
        _C._dynamo.eval_frame.set_guard_complete_hook(prior)


# Caches and settings


def _entries() -> dict[int, tuple[CodeType, list[Any]]]:
    """Each function's code that Dynamo has seen, with the guards of its cache entries."""
    codes = filter(None, (it() for it in _module("_dynamo.convert_frame").input_codes.seen))
    entries_of = _C._dynamo.eval_frame._debug_get_cache_entry_list
    return {id(code): (code, [it.guard_manager for it in entries_of(code)]) for code in codes}


@contextlib.contextmanager
def caches_restored() -> Iterator[None]:
    """After the block, Dynamo has forgotten what it compiled in it, and which sizes it saw there."""
    pgo, convert_frame = _module("_dynamo.pgo"), _module("_dynamo.convert_frame")
    before, counts = _entries(), convert_frame.FRAME_COMPILE_COUNTER.copy()
    sizes = copy.deepcopy(pgo._CODE_STATE)
    limits = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}
    try:
        # At a limit, Dynamo would stop compiling that function for good.
        with _module("_dynamo.config").patch(automatic_dynamic_local_pgo=False, **limits):
            yield
    finally:
        for key, (code, guards) in _entries().items():
            known = before[key][1] if key in before else []
            if new := [it for it in guards if not any(it is other for other in known)]:
                _forget(code, new, everything=not known)
        pgo._CODE_STATE = sizes
        convert_frame.FRAME_COMPILE_COUNTER.clear()
        convert_frame.FRAME_COMPILE_COUNTER.update(counts)


def _forget(code: CodeType, guards: list[Any], *, everything: bool) -> None:
    """Dynamo can drop all of a function's entries, but only mark a single one as dead."""
    deleted = _module("_dynamo.guards").DeletedGuardManagerWrapper
    for guard in guards:
        if not isinstance(guard, deleted) and guard.extra_state is not None:
            dead = deleted("optap compiled this for a comparison")
            # An entry counts toward the recompile limit unless it belongs to another object.
            dead.id_matched_objs = {"optap": weakref.ref(_forget)}
            guard.extra_state.invalidate(guard.cache_entry, dead)
            guard.cache_entry = guard.extra_state = None
    if everything:
        _C._dynamo.eval_frame.reset_code(code)


@contextlib.contextmanager
def settings(*, same_draws: bool, fullgraph: bool = False) -> Iterator[None]:
    """For optap's own compilations: they stay out of the graph caches on disk, and their errors are raised.

    With `same_draws`, Inductor uses eager's random generator. `fullgraph` traces as that option does.
    """
    dynamo = {"suppress_errors": False, "repro_after": None}
    if fullgraph:
        dynamo |= {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    inductor = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    with (
        _module("_dynamo.config").patch(dynamo),
        _module("_inductor.config").patch(inductor | ({"fallback_random": True} if same_draws else {})),
        _module("_functorch.config").patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
    ):
        yield


def floats_as_constants() -> contextlib.AbstractContextManager[Any]:
    """Under it, every trace gives the same nodes.

    With dynamic shapes, Dynamo makes inputs of floats, and AOTAutograd may have it trace again without.
    """
    return _module("_dynamo.config").patch(specialize_float=True)  # type: ignore[no-any-return]


# Graphs


def symbolic_axes(example: Any) -> tuple[int, ...]:
    """Those of a node's example value whose size Dynamo has left open."""
    sizes = example.shape if isinstance(example, torch.Tensor) else ()
    return tuple(axis for axis, size in enumerate(sizes) if is_symbolic(size))


def is_symbolic(example: Any) -> bool:
    return isinstance(example, torch.SymInt) and not example.node.expr.is_number


def mark_static(tensor: torch.Tensor, axes: list[int]) -> None:
    _module("_dynamo").mark_static(tensor, axes)


def inputs_of_body(target: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """For an operator that just calls the graph in its first argument, such as a checkpoint, the inputs."""
    is_higher = isinstance(target, torch._ops.HigherOrderOperator)
    start = _BODY_AND_INPUTS.get(target.name()) if is_higher else None
    return None if start is None or not isinstance(args[0], torch.fx.GraphModule) else args[start:]


def dispatch_keys() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Makes blocks that dispatch as this thread does now. A kernel needs one to use autograd."""
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return lambda: _C._ForceDispatchKeyGuard(included, excluded)


def modules_of(node: torch.fx.Node) -> list[tuple[str, str, type]]:
    """The module calls that Dynamo has inlined around a node, from the outermost.

    Each has a key that is its own in the graph, an expression such as ``L['self'].layers.0``, and a class.
    """
    return [(key, *found) for key, found in (node.meta.get("nn_module_stack") or {}).items()]


def is_graphs_caller(frame: FrameType) -> bool:
    """Whether this is a function that Dynamo has rewritten to call a graph."""
    return any(name.startswith("__compiled_fn") for name in frame.f_code.co_names)


def module_call_in(frame: FrameType) -> tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]] | None:
    """The module and its arguments, if this is the frame of ``nn.Module.__call__``."""
    if frame.f_code.co_name != "_wrapped_call_impl":
        return None
    known = frame.f_locals
    return (known["self"], known["args"], known["kwargs"]) if {"self", "args", "kwargs"} <= {*known} else None


# AOTAutograd


def is_compiled_backward(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


@contextlib.contextmanager
def watching_aot_autograd(seen: list[dict[str, Any] | None]) -> Iterator[None]:
    """Note the decompositions and the partitioner with which a backend first calls AOTAutograd.

    A backend is any function, so only its call can tell. A profiler is in the way, and then None is noted.
    """
    code = _module("_functorch.aot_autograd").aot_module_simplified.__code__

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if frame.f_code is code and event == "call":
            sys.setprofile(None)
            seen.append({name: frame.f_locals[name] for name in ("decompositions", "partition_fn")})

    if sys.getprofile() is not None:
        seen.append(None)
        yield
        return
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)


def aot_autograd_alone(decompositions: Any, partition_fn: Any) -> Any:
    """A backend that stops after AOTAutograd, and runs its graphs eagerly."""
    if partition_fn is None or getattr(partition_fn, "__module__", "").startswith("torch._inductor."):
        # Inductor's partitioner also runs Inductor's passes.
        partition_fn = _module("_functorch.partitioners").min_cut_rematerialization_partition
    run = _module("_dynamo.backends.debugging").boxed_nop
    return _module("_dynamo.backends.common").aot_autograd(
        fw_compiler=run, decompositions=decompositions, partition_fn=partition_fn
    )
