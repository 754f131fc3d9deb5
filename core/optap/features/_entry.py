"""One config entry at work on one model: its feature, and the answers that the feature has given."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch

from optap import _torch
from optap._errors import ConfigError, PluginError, suggest
from optap.features._config import Entry
from optap.features._ledger import Ledger
from optap.features._parcel import Key
from optap.features._site import TENSORS, Partial, Site
from optap.tracing._index import ModuleIndex

Kind: TypeAlias = Literal["inspect_tensor", "modify_tensor"]

_ACTIONS = ("inspect_tensor", "modify_tensor", "annotate", "attach")
_METHODS = (*_ACTIONS, "inspect_tensor_enabled", "modify_tensor_enabled")
_WIDE_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def _is_dense(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and not tensor.is_nested
        and _torch.has_data(tensor)
        and tensor.numel() > 0
    )


def _is_float(tensor: torch.Tensor) -> bool:
    # torch has next to no arithmetic on its 8-bit floats.
    return tensor.is_floating_point() and tensor.element_size() > 1


def _is_partial(site: Site) -> bool | None:
    return True if site.shard is not None and site.shard.partial else None


class Running:
    def __init__(self, entry: Entry, index: int, model: str | None, ledger: Ledger) -> None:
        self.entry = entry
        self.index = index
        self.model = model
        self.folder: Path | None = None
        self.ledger = ledger
        self.feature = feature = entry.create()
        self.kinds: tuple[Kind, ...] = tuple(
            kind for kind in ("inspect_tensor", "modify_tensor") if hasattr(feature, kind)
        )
        self.annotates = hasattr(feature, "annotate")
        self.default_tensors = tuple(getattr(feature, "default_tensors", ("activation", "weight", "output")))
        self.gemms_only = bool(entry.gemms or getattr(feature, "gemms_only", False))
        self._accepts = getattr(feature, "accepts", None)
        self._asks = any(hasattr(feature, f"{kind}_enabled") for kind in self.kinds)
        self._check()
        self.fired = False  # the feature was called, or has recorded something
        self.declined = False  # it has answered no
        self.matched: set[str] = set()  # the selectors that have taken an operator
        self.was_due = False
        self.closed = False
        # For each module that has run: (answer, the step at which to ask again) by site.
        self._answers: dict[int, dict[tuple[object, ...], tuple[bool, float]]] = {}
        self._wakes: dict[int, float] = {}  # the step from which a module with sites must be tapped
        self._idle: tuple[ModuleIndex, float] | None = None  # all modules sleep until that step
        self._awake: list[int] = []

    def _check(self) -> None:
        where = f"{self.entry.where()}: the feature {self.entry.use!r}"
        for name in dir(self.feature):
            misspelled = name.startswith(("inspect_", "modify_")) and name not in _METHODS
            if misspelled and callable(getattr(self.feature, name, None)) and "tensor" in name:
                raise PluginError(
                    f"{where} has a method {name!r} that optap never calls.{suggest(name, _METHODS)}"
                )
        if not any(hasattr(self.feature, name) for name in _ACTIONS):
            raise PluginError(f"{where} does nothing: it has none of the methods {', '.join(_ACTIONS)}.")
        if (self.entry.tensors or self.entry.gemms) and not (self.kinds or self.annotates):
            key = "tensors" if self.entry.tensors else "gemms"
            raise ConfigError(f"{where} works on whole calls, so '{key}' would have no effect. Remove it.")
        for name in self.default_tensors:
            if name not in TENSORS:
                raise PluginError(f"{where} has {name!r} in default_tensors.{suggest(name, TENSORS)}")

    def accepts(self, kind: Kind, tensor: torch.Tensor) -> bool:
        if self._accepts is not None:
            return _torch.has_data(tensor) and bool(self._accepts(tensor))
        numeric = _is_float(tensor) or (kind == "inspect_tensor" and tensor.dtype in _WIDE_INTEGERS)
        return numeric and _is_dense(tensor)

    def enabled(self, kind: Kind, module: int, site: Site) -> bool:
        if not self._asks:
            return True
        ask = getattr(self.feature, f"{kind}_enabled", None)
        answers = self._answers.setdefault(module, {})
        key = (kind, site.address, site.tensor, site.gemm, site.inputs, site.visit)
        known = answers.get(key)
        if known is None or site.step >= known[1]:
            known = answers[key] = (True, math.inf) if ask is None else self._read(ask(site, site.step), site)
        return known[0]

    def _read(self, answer: Any, site: Site) -> tuple[bool, float]:
        match answer:
            case bool():
                return answer, site.step + 1
            case (bool() as enabled, None):
                return enabled, math.inf
            case (bool() as enabled, int() as step):
                return enabled, max(step, site.step + 1)
        raise PluginError(
            f"{self.entry.use} answered {answer!r} for {site.address}. An *_enabled method returns "
            "a bool, (bool, the step at which to ask again) or (bool, None)."
        )

    def asleep(self, index: ModuleIndex, step: int) -> frozenset[int] | None:
        """The selected modules in which nothing is due in this step; None if that is all of them."""
        if not self._asks:
            return frozenset()
        if self._idle is not None and self._idle[0] is index and step < self._idle[1]:
            return None
        selected = index.match(self.entry.selector)
        first = min(self._wakes.values(), default=step)
        # A module that has shown no site so far may yet: it is watched whenever the entry is due.
        asleep = frozenset(key for key in self._answers if step < self._wakes.get(key, first))
        self._awake = [key for key in selected if key not in asleep]
        self._idle = None if self._awake else (index, first)
        return asleep if self._awake else None

    def end_step(self, index: ModuleIndex, step: int) -> None:
        awake, self._awake = self._awake, []
        for key in awake:
            ran = key in index.nodes and index.nodes[key].last_step == step
            if ran and (answers := self._answers.setdefault(key, {})):
                self._wakes[key] = min(0 if enabled else until for enabled, until in answers.values())

    def forget_answers(self) -> None:
        self._answers, self._wakes, self._idle = {}, {}, None

    def key(self, step: int, address: str, *rest: Any) -> Key:
        return Key(step, self.entry.use, self.index, self.model, address, *rest)

    def record(self, site: Site, values: Mapping[str, Any]) -> None:
        self.fired = True
        if not site.recomputing:
            rest = site.tensor, site.gemm, site.visit or None, site.index or None, _is_partial(site)
            self.ledger.record(self.key(site.step, site.address, *rest), values)

    def accumulate(self, site: Site, partial: Partial) -> None:
        self.fired = True
        if not (site.recomputing or site.repeated):
            key = self.key(site.step, site.address, site.tensor, site.gemm, None, None, _is_partial(site))
            self.ledger.accumulate(key, partial, site._weight, site._copies)
