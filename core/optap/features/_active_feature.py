"""One config entry on one model: its feature, and the answers that the feature has given."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch

from optap import _torch
from optap._errors import ConfigError, PluginError, suggest
from optap.features._site import PARAMETER_TENSORS, TENSORS, Site
from optap.features.config._config import Config, Entry
from optap.features.results._step_buffer import StepBuffer
from optap.features.results._step_results import Partial, RecordKey
from optap.tracing._index import ModuleIndex

Method: TypeAlias = Literal["inspect_tensor", "modify_tensor"]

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


def check_features(config: Config) -> None:
    """Raise what the config's features would raise on any model, as they are made."""
    with config.plugin_scope():
        for index, entry in enumerate(config.entries):
            ActiveFeature(entry, index, None, StepBuffer())


class ActiveFeature:
    """An instance of a feature on one model, with the entry that configures it. `ModelSession` makes them.

    It checks the instance, remembers the answers of its ``*_enabled`` methods, and files what it records in
    the `StepBuffer`.
    """

    def __init__(self, entry: Entry, index: int, model: str | None, buffer: StepBuffer) -> None:
        self.config = entry
        self.index = index
        self.model = model
        self.folder: Path | None = None
        self.buffer = buffer
        self.plugin = feature = entry.create()
        self.methods: tuple[Method, ...] = tuple(
            method for method in ("inspect_tensor", "modify_tensor") if hasattr(feature, method)
        )
        self.annotates = hasattr(feature, "annotate")
        self.default_tensors = tuple(getattr(feature, "default_tensors", ("activation", "weight", "output")))
        wanted = entry.tensors or (() if entry.gemms else self.default_tensors)
        self.parameter_tensors = frozenset(wanted).intersection(PARAMETER_TENSORS)
        self.takes_calls = not wanted or not self.parameter_tensors.issuperset(wanted)
        self.gemms_only = bool(entry.gemms or getattr(feature, "gemms_only", False))
        self._accepts = getattr(feature, "accepts", None)
        self._asks = any(hasattr(feature, f"{method}_enabled") for method in self.methods)
        self._check()
        self.fired = False  # the feature was called, or has recorded something
        self.declined = False  # an *_enabled method has answered no
        self.skipped = False  # it does not accept the type of a tensor that was selected
        self.matched: set[str] = set()  # the selectors that have taken an operator
        self.was_due = False
        self.closed = False
        # For each module that has run: (answer, the step at which to ask again) by site.
        self._answers: dict[int, dict[tuple[object, ...], tuple[bool, float]]] = {}
        self._due_from: dict[int, float] = {}  # the step from which a module with sites must be tapped
        self._all_idle: tuple[ModuleIndex, float] | None = None  # no module is due before that step
        self._watched: list[int] = []  # the modules that are tapped in this step

    @property
    def rank(self) -> int | None:
        return self.buffer.rank

    @property
    def state_key(self) -> str:
        """The key of the feature's state in the tap's ``state_dict``."""
        return f"{self.index}:{self.config.use}" + (f"@{self.model}" if self.model else "")

    def _check(self) -> None:
        where = f"{self.config.where()}: the feature {self.config.use!r}"
        for name in dir(self.plugin):
            misspelled = name.startswith(("inspect_", "modify_")) and name not in _METHODS
            if misspelled and callable(getattr(self.plugin, name, None)) and "tensor" in name:
                raise PluginError(
                    f"{where} has a method {name!r} that optap never calls.{suggest(name, _METHODS)}"
                )
        if not any(hasattr(self.plugin, name) for name in _ACTIONS):
            raise PluginError(f"{where} does nothing: it has none of the methods {', '.join(_ACTIONS)}.")
        if (self.config.tensors or self.config.gemms) and not (self.methods or self.annotates):
            key = "tensors" if self.config.tensors else "gemms"
            raise ConfigError(f"{where} works on whole calls, so '{key}' would have no effect. Remove it.")
        for name in self.default_tensors:
            if name not in (*TENSORS, *PARAMETER_TENSORS):
                raise PluginError(f"{where} has {name!r} in default_tensors.{suggest(name, TENSORS)}")
        if self.parameter_tensors and self.methods != ("inspect_tensor",):
            name = min(self.parameter_tensors)
            raise ConfigError(f"{where} cannot take {name!r}: a parameter's tensors can only be inspected.")
        if self.parameter_tensors and all(p.op or p.visit is not None for p in self.config.selector._select):
            raise ConfigError(
                f"{where} selects only operator calls, and they have no {min(self.parameter_tensors)!r}. "
                "For that, select a module or a parameter, as in 'layers.0' or '*.bias'."
            )
        if self.parameter_tensors and (self.config.gemms or self.config.layers_only):
            key = "gemms" if self.config.gemms else "layers_only"
            raise ConfigError(
                f"{where} has '{key}', and a parameter's {min(self.parameter_tensors)!r} is in no GEMM. "
                "Give it an entry of its own."
            )

    def accepts(self, method: Method, tensor: torch.Tensor) -> bool:
        if self._accepts is not None:
            return _torch.has_data(tensor) and bool(self._accepts(tensor))
        numeric = _is_float(tensor) or (method == "inspect_tensor" and tensor.dtype in _WIDE_INTEGERS)
        return numeric and _is_dense(tensor)

    def enabled(self, method: Method, module: int, site: Site) -> bool:
        """Whether the feature wants `method` called here. It is asked when its last answer has expired."""
        if not self._asks:
            return True
        ask = getattr(self.plugin, f"{method}_enabled", None)
        answers = self._answers.setdefault(module, {})
        key = (method, site.address, site.tensor, site.gemm, site.inputs, site.visit)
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
            f"{self.config.use} answered {answer!r} for {site.address}. An *_enabled method returns "
            "a bool, (bool, the step at which to ask again) or (bool, None)."
        )

    def idle_modules(self, index: ModuleIndex, step: int) -> frozenset[int] | None:
        """The selected modules in which nothing is due in this step; None if that is all of them."""
        if not self._asks:
            return frozenset()
        if self._all_idle is not None and self._all_idle[0] is index and step < self._all_idle[1]:
            return None
        selected = index.match(self.config.selector)
        first = min(self._due_from.values(), default=step)
        # A module without sites so far may have some later, so it is tapped whenever the entry is due.
        idle = frozenset(key for key in self._answers if step < self._due_from.get(key, first))
        self._watched = [key for key in selected if key not in idle]
        self._all_idle = None if self._watched else (index, first)
        return idle if self._watched else None

    def end_step(self, index: ModuleIndex, step: int) -> None:
        """Note, for each module that ran, the next step at which one of its sites is due."""
        watched, self._watched = self._watched, []
        for key in watched:
            ran = key in index.nodes and index.nodes[key].last_step == step
            if ran and (answers := self._answers.setdefault(key, {})):
                self._due_from[key] = min(0 if enabled else until for enabled, until in answers.values())

    def forget_answers(self) -> None:
        self._answers, self._due_from, self._all_idle = {}, {}, None

    def key(self, step: int, address: str | None, *rest: Any) -> RecordKey:
        return RecordKey(step, self.config.use, self.index, self.model, address, *rest)

    def record(self, site: Site, values: Mapping[str, Any]) -> None:
        self.fired = True
        if not site.recomputing:
            rest = site.tensor, site.gemm, site.visit or None, site.index or None, _is_partial(site)
            self.buffer.record(self.key(site.step, site.address, *rest), values)

    def accumulate(self, site: Site, partial: Partial) -> None:
        self.fired = True
        if not (site.recomputing or site.repeated):
            key = self.key(site.step, site.address, site.tensor, site.gemm, None, None, _is_partial(site))
            self.buffer.accumulate(key, partial, site._weight, site._replicas, site._device)
