"""`preserve_model`: run a model, and then undo whatever the run has changed in it."""

import contextlib
import inspect
import math
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import optap
from optap.provisional import gc_paused, own_tensors, warn
from optap.tracing import Call
from optap_plugins._torch import WRAPPER_PACKAGES
from optap_plugins.capture import _torch
from optap_plugins.capture.generators import GENERATOR_TYPES, save_generator, save_global_generators
from optap_plugins.capture.saved_tensor import SavedTensor, storage_address
from optap_plugins.capture.tensors import written_tensors

ANALYSIS_COPY_MB = 16.0
"""The `copy_mb` of optap's own analyses, which must not double the memory that a large model takes."""

_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None)})
_CLEARABLE = frozenset({dict, OrderedDict, set})
_ABSENT: Any = object()
# These modules keep state elsewhere too, as in a compiled cache, so putting back a part would corrupt it.
_WRAPPERS = ("optap.", "optap_plugins.offload.", *WRAPPER_PACKAGES)
_FSDP = "torch.distributed.fsdp."


@contextlib.contextmanager
def preserve_model(model: nn.Module, *, copy_mb: float = math.inf) -> Iterator["ModelState"]:
    """After the block, even if it raises, `model` and the random generators are as they were before it.

    That covers attributes, containers, parameters, buffers, gradients and the training mode. Inside the
    block, the parameters start without gradients.

    Args:
        model: Any module.
        copy_mb: The most that is copied of the parameters at the start, smallest first, in millions of
            bytes. The others are safe only from the writes that `ModelState.back_up` is shown.
    """
    if not isinstance(model, nn.Module):
        raise optap.ConfigError(f"preserve_model takes a torch.nn.Module, not a {type(model).__name__}.")
    if not copy_mb >= 0:
        raise optap.ConfigError(f"copy_mb is 0 or more, not {copy_mb!r}.")
    state = ModelState(model, copy_mb)
    try:
        state._reset_gradients(to_original=False)
        yield state
    finally:
        state.restore()
        state._reset_gradients(to_original=True)
        state._warn_of_lost_parameters()


class ModelState:
    """The state of a model and of the random generators. `preserve_model` makes and yields it."""

    def __init__(self, model: nn.Module, copy_mb: float) -> None:
        self._model = model
        self._undo: list[Callable[[], object]] = []
        self._tensors: list[SavedTensor] = []
        self._empty: list[Any] = []  # containers that were empty
        self._seen: dict[int, object] = {}  # holding the objects keeps their ids unique
        modules = list(model.modules())
        classes = set(map(type, modules))
        self._own_packages = set(map(_package_of, classes)) - {"torch", "optap"}
        sharded = _sharded_modules(modules, classes)
        with optap.untraced(), gc_paused():
            for module in modules:
                self._save_module(module, is_sharded=id(module) in sharded)
            self._copy_tensors(copy_mb * 1e6)
        self._parameters_by_storage = defaultdict(list)
        for saved in self._tensors:
            if isinstance(saved.tensor, nn.Parameter):
                self._parameters_by_storage[saved.address or id(saved.tensor)].append(saved)
        devices = {tensor.device for module in modules for tensor in _tensors_of(module)}
        self._undo.append(save_global_generators(devices))

    def restore(self) -> None:
        """Go back to the start of the block, so that the model can be run again from the same state."""
        with optap.untraced():
            for container in filter(None, self._empty):
                container.clear()
            for action in self._undo:
                action()
            for saved in self._tensors:
                saved.restore_elements()
            self._reset_gradients(to_original=False)

    def back_up(self, call: Call) -> bool:
        """Copy the parameters that `call` is about to write to, and return whether there are any.

        Call it from a hook, before the operator runs.
        """
        found = False
        for tensor in written_tensors(call):
            for saved in self._parameters_by_storage.get(storage_address(tensor) or id(tensor), ()):
                saved.keep_copy()
                found = True
        return found

    def _save_module(self, module: nn.Module, *, is_sharded: bool) -> None:
        self._seen[id(module)] = module
        if isinstance(module, torch.jit.ScriptModule):
            for name in _torch.scripted_attributes(module):
                self._undo.append(partial(setattr, module, name, getattr(module, name)))
                self._save(getattr(module, name))
        elif is_sharded or type(module).__module__.startswith(_WRAPPERS) or _is_lazy(module):
            self._undo.append(partial(setattr, module, "training", module.training))
            for buffer in module.buffers(recurse=False):
                self._save(buffer)
            for parameter in module.parameters(recurse=False):
                self._save_gradient(parameter)
        else:
            attributes = vars(module)
            self._undo.append(partial(_restore_attributes, module, dict(attributes)))
            for value in attributes.values():
                if type(value) in _CLEARABLE and not value:  # every module has a dozen, for its hooks
                    self._empty.append(value)
                elif type(value) not in _IMMUTABLE:
                    self._save(value)

    def _save_gradient(self, parameter: nn.Parameter) -> None:
        """For a parameter whose memory is not the model's to keep, as under FSDP or in a lazy module."""
        if id(parameter) not in self._seen:
            self._seen[id(parameter)] = parameter
            self._tensors.append(SavedTensor(parameter, gradient_only=True))

    def _save(self, value: Any) -> None:
        """Remember what `value` holds. Which object an attribute refers to is remembered by its owner."""
        if type(value) in _IMMUTABLE or id(value) in self._seen or isinstance(value, nn.Module):
            return
        self._seen[id(value)] = value
        children: Any = ()
        if isinstance(value, dict):
            self._undo.append(partial(_restore_dict, value, list(value), children := list(value.values())))
        elif isinstance(value, torch.Tensor):
            if value.is_leaf and not (nn.parameter.is_lazy(value) or value.is_meta):
                self._tensors.append(SavedTensor(value))
        elif isinstance(value, list | deque | set):
            self._undo.append(partial(_restore_items, value, children := list(value)))
        elif isinstance(value, tuple):
            children = value
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, GENERATOR_TYPES):
            self._undo.append(save_generator(value))
        elif self._is_own_object(value):
            children = [vars(value)]
        for child in children:
            self._save(child)

    def _is_own_object(self, value: object) -> bool:
        """Whether it is part of the model, like a cache. Another library's logger or trainer is not."""
        is_own = type(value) is types.SimpleNamespace or _package_of(type(value)) in self._own_packages
        return is_own and isinstance(getattr(value, "__dict__", None), dict)

    def _copy_tensors(self, budget: float) -> None:
        parameters = []
        for saved in self._tensors:
            if not isinstance(saved.tensor, nn.Parameter):
                saved.keep_copy()
            elif saved.address:
                parameters.append(saved)
        for saved in sorted(parameters, key=lambda saved: saved.tensor.nbytes):
            budget -= saved.tensor.nbytes
            if budget < 0:
                break
            saved.keep_copy()

    def _reset_gradients(self, *, to_original: bool) -> None:
        for saved in self._tensors:
            saved.reset_gradient(to_original=to_original)

    def _warn_of_lost_parameters(self) -> None:
        if lost := {id(saved.tensor) for saved in self._tensors if saved.is_lost}:
            names = [name for name, it in self._model.named_parameters() if id(it) in lost] or ["a parameter"]
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            warn(
                f"The run wrote to {', '.join(names[:3])}{more} where optap saw no operator, so there is no "
                "copy to put back. Load the model's weights again."
            )


def _package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _tensors_of(module: nn.Module) -> list[torch.Tensor]:
    """Its own parameters and buffers. ``parameters(recurse=False)`` is much slower."""
    return [tensor for table in own_tensors(module) for tensor in table.values() if tensor is not None]


def _sharded_modules(modules: list[nn.Module], classes: set[type[nn.Module]]) -> set[int]:
    """The ids of those whose parameters FSDP or DeepSpeed gathers and frees, and of their children."""
    fsdp = {cls for cls in classes if any(base.__module__.startswith(_FSDP) for base in cls.__mro__)}
    return {
        id(part)
        for module in modules
        if type(module) in fsdp or any(hasattr(it, "ds_id") for it in _tensors_of(module))
        for part in module.modules()
    }


def _is_lazy(module: nn.Module) -> bool:
    """Its first call makes its weights and changes its class, which cannot be undone."""
    return isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()


def _restore_attributes(module: nn.Module, saved: dict[str, Any]) -> None:
    attributes = vars(module)
    if _is_same(attributes.values(), saved.values()) and _is_same(attributes, saved):
        return
    for name in [*saved, *(attributes.keys() - saved.keys())]:
        before, now = saved.get(name, _ABSENT), attributes.get(name, _ABSENT)
        if now is before or _may_belong_to_a_tap(module, name, before, now):
            continue
        if before is _ABSENT:
            del attributes[name]
        else:
            attributes[name] = before


def _may_belong_to_a_tap(module: nn.Module, name: str, *values: object) -> bool:
    """A tap overrides methods on the instance, and it may be attached or detached inside the block."""
    return (
        name == "forward"
        or name.endswith("__")
        or inspect.isfunction(inspect.getattr_static(type(module), name, None))
        or any(type(value).__module__.startswith("optap.tracing.") for value in values)
    )


def _is_same(now: Collection[Any], saved: Collection[Any]) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now, saved))


def _restore_dict(mapping: dict[Any, Any], keys: list[Any], values: list[Any]) -> None:
    if (mapping or keys) and not (_is_same(mapping, keys) and _is_same(mapping.values(), values)):
        mapping.clear()
        for key, value in zip(keys, values, strict=True):
            mapping[key] = value


def _restore_items(items: list[Any] | deque[Any] | set[Any], saved: list[Any]) -> None:
    if not _is_same(items, saved):
        items.clear()
        if isinstance(items, set):
            items.update(saved)
        else:
            items.extend(saved)
