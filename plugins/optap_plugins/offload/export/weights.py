"""Describe a module's weights, and notice when they or the module change."""

import functools
import operator
import weakref
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

import attrs
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from optap import ConfigError, OptapError, suggest
from optap.features import version_of
from optap.runtime import Descriptor, ElementType, describe
from optap_plugins.offload._torch import (
    dict_version,
    forward_hook_tables,
    hooks_ever_registered,
    module_tables,
    write_count,
)
from optap_plugins.offload.export.fingerprint import PLAIN


def named_weights(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return chain(
        module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    )


def check_weights(module: torch.nn.Module, offline: Sequence[str]) -> None:
    weights = dict(named_weights(module))
    if missing := [name for name, it in weights.items() if torch.nn.parameter.is_lazy(it) or it.is_meta]:
        raise OptapError(f"These weights of {type(module).__name__} have no data: {', '.join(missing)}.")
    for pattern in offline:
        if not any(fnmatchcase(name, pattern) for name in weights):
            raise ConfigError(f"offline names {pattern!r}, which is no weight.{suggest(pattern, weights)}")


def describe_weights(module: torch.nn.Module, offline: Sequence[str], *, strict: bool) -> list[Descriptor]:
    """Unless `strict`, a weight that no plugin describes is passed on as opaque."""
    found = []
    for name, tensor in named_weights(module):
        try:
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and _is_dense(tensor):
                weight = Descriptor.of_tensor(tensor.resolve_conj().resolve_neg(), name)
            else:
                weight = describe(tensor, name)
        except OptapError:
            if strict:
                raise
            weight = Descriptor(name, ElementType.OPAQUE, tuple(tensor.shape), (0,) * tensor.dim(), 0, tensor)
        if any(fnmatchcase(name, pattern) for pattern in offline):
            weight = attrs.evolve(weight, pointer=0, owner=None, offline=True)
        found.append(weight)
    return found


def _is_dense(tensor: torch.Tensor) -> bool:
    has_memory = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return has_memory and tensor.layout is torch.strided and ElementType.of(tensor.dtype) is not None


def memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if _is_dense(tensor) else id(tensor)


# Their forward reads no setting, so a change to one needs no new export.
_WITHOUT_SETTINGS = (torch.nn.Linear, torch.nn.Sequential, torch.nn.ModuleList, torch.nn.Identity)

_detectors: "weakref.WeakSet[ChangeDetector]" = weakref.WeakSet()


def _after_optimizer_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if detectors := list(_detectors):
        stepped = {memory_of(weight) for group in optimizer.param_groups for weight in group["params"]}
        for detector in detectors:
            detector.stepped = detector.stepped or not stepped.isdisjoint(detector.memory)


@functools.cache
def _hook_optimizers() -> None:
    # Fused optimizers write weights without counting the write.
    register_optimizer_step_post_hook(_after_optimizer_step)


def attribute_names(module: torch.nn.Module) -> list[str]:
    return [name for name in vars(module) if not name.startswith("_")]


class ChangeDetector:
    """Tells whether a module's weights, settings, children or hooks have changed since this was made.

    `Planner` asks it on every call, so its loops run in C and touch little memory. `volatile` are the
    (module path, name) of attributes and buffers that the forward itself changes, which do not count.
    `constants` are other tensors that a compilation has copied, which do.
    """

    def __init__(
        self, module: torch.nn.Module, volatile: set[tuple[str, str]], constants: Sequence[torch.Tensor]
    ) -> None:
        _hook_optimizers()
        modules = dict(module.named_modules())
        tables = [table for child in modules.values() for table in module_tables(child)]
        self._filled = [table for table in tables if table]
        self._orders = list(map(list, self._filled))
        self._hookless = [it for child in modules.values() for it in forward_hook_tables(child) if not it]
        self._hooks = hooks_ever_registered()
        places = []
        self._attributes: list[tuple[dict[str, Any], set[str]]] = []
        for path, child in modules.items():
            own = [(table, key) for table in module_tables(child) for key in table]
            own.append((vars(child), "forward"))  # Libraries patch it on the instance.
            if (
                type(child) not in _WITHOUT_SETTINGS
                or any(forward_hook_tables(child))
                or "weight" in vars(child)
            ):
                own += [(vars(child), name) for name in attribute_names(child)]
                known = {*vars(child), *(name for at, name in volatile if at == path)}
                self._attributes.append((vars(child), known))
            places += [(table, key) for table, key in own if (path, key) not in volatile]
        self._dicts, self._keys = [table for table, _ in places], [key for _, key in places]
        self._values = list(map(dict.get, self._dicts, self._keys))
        self._tables = list({id(it): it for it in (*self._filled, *self._dicts)}.values())
        self._versions: list[int] = []
        weights = [it for name, it in named_weights(module) if name.rpartition(".")[::2] not in volatile]
        tensors = list({id(it): it for it in (*weights, *constants)}.values())
        self._counted = [it for it in tensors if not it.is_inference()]
        self._dense = [it for it in tensors if _is_dense(it)]
        self._counts = list(map(write_count, self._counted))
        self._pointers = list(map(torch.Tensor.data_ptr, self._dense))
        # Held, so that a weight's new memory cannot turn up at the old address.
        self._aliases = [it.detach() for it in self._dense]
        self._constants = [(it, _version_and_memory(it)) for it in constants]
        self.parameters = list(module.parameters())
        self.memory = {memory_of(it) for it in tensors}
        self.stepped = False
        _detectors.add(self)

    def _has_new_attribute(self) -> bool:
        return any(name[:1] != "_" for table, known in self._attributes for name in table.keys() - known)

    def _same_structure(self) -> bool:
        if (hooks := hooks_ever_registered()) != self._hooks:
            if any(self._hookless):
                return False
            self._hooks = hooks
        # The last run has emptied the processor's caches, so reading only each dict's version saves time.
        versions = [] if dict_version is None else list(map(dict_version, self._tables))
        if not versions or versions != self._versions:
            if list(map(list, self._filled)) != self._orders or self._has_new_attribute():
                return False
            values = list(map(dict.get, self._dicts, self._keys))
            if not (
                all(map(operator.is_, values, self._values))
                or all(map(_is_same_setting, values, self._values))
            ):
                return False
            self._versions = versions
        return True

    def is_current(self) -> bool:
        return (
            not self.stepped
            and list(map(write_count, self._counted)) == self._counts
            and list(map(torch.Tensor.data_ptr, self._dense)) == self._pointers
            and self._same_structure()
        )

    def only_values_changed(self) -> bool:
        """Whether the exported graphs still hold, and only need the new weights."""
        pairs = zip(self._dense, self._aliases, strict=True)
        return (
            self._same_structure()
            and all((a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) for a, b in pairs)
            and all(_version_and_memory(tensor) == before for tensor, before in self._constants)
            and not (self.stepped and any(tensor.requires_grad for tensor, _ in self._constants))
        )


def _is_same_setting(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, PLAIN) and new == old)


def _version_and_memory(tensor: torch.Tensor) -> tuple[int, int]:
    return version_of(tensor), memory_of(tensor)
