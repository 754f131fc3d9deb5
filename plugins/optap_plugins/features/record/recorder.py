"""The `Recorder`, which gathers each update of a run from the calls, the losses and the optimizers."""

import itertools
import sys
import weakref
import zlib
from collections.abc import Hashable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import optap
from optap.features import FeatureTap, Site, local_part
from optap.provisional import is_capturing_graph, is_transformed
from optap.tracing import watch_optimizers
from optap_plugins import _torch
from optap_plugins.autotap.calls import watch_calls
from optap_plugins.autotap.frames import script_line
from optap_plugins.capture.generators import default_generators
from optap_plugins.features.record._torch import gradient_reduction
from optap_plugins.features.record.calls import CallRecorder, arguments_of, data_key
from optap_plugins.features.record.draws import generator_states
from optap_plugins.features.record.partial import NodeSums, ParameterPieces, UpdatePartial
from optap_plugins.features.record.settings import read_settings
from optap_plugins.features.record.sketching import Part, part_of, placed, sketch_activation, sketch_parameter
from optap_plugins.features.record.stored import Node, Parameter
from optap_plugins.features.training.losses import Backward, LossWatch
from optap_plugins.kernels import Kernels

_FIRST_STEPS = 16
_SIGNS = 1 << 16  # about this many elements of a gradient have their signs sketched
_ADAM_EPS = 1e-8
_MOST_WAITING = 256  # calls of models whose data waits for a backward pass


class Recorder:
    """What the instances of one ``record`` entry on all of a tap's models have in common."""

    def __init__(
        self, first_step: int, full: Any, facts: dict[str, Any], kernels: Kernels, *, operators: bool
    ) -> None:
        """`full` and `operators` are the feature's options. `facts` are added to the settings."""
        self.first_step = first_step
        self.is_scheduled = False
        """The entry has a schedule of its own, which takes the place of thinning out."""
        self.taps: dict[FeatureTap, list[Any]] = {}
        """Each with its hooks on weights."""
        self._kernels = kernels
        self.calls = CallRecorder(self._on_gradient, self._name_of, self._kernels)
        self.draws = itertools.count()
        """Counts the step's calls that may draw random numbers in training."""
        self._full, self._facts, self._operators = full, facts, operators
        self._losses = LossWatch()
        self._losses.callbacks.append(self._on_backward)
        self._handles = [watch_optimizers(self), watch_calls(self)]
        self._step = -1
        self._update: UpdatePartial | None = None
        self._names: dict[int, tuple[weakref.ref[torch.Tensor], str | None]] = {}
        self._data: list[tuple[bool, dict[Hashable, NodeSums]]] = []  # by call, and whether in training mode
        self._before: tuple[list[torch.Generator], list[int]] | None = None  # the states at the latest call
        self._autocast: str | None = None

    def add(self, tap: FeatureTap) -> None:
        self._names = {}  # the script may have worked on this model's weights before
        self.taps[tap] = self._losses.hook(tap.named_parameters().values())

    def remove(self, tap: FeatureTap) -> None:
        for handle in (*self.taps.pop(tap), *(() if self.taps else self._handles)):
            handle.remove()

    def is_full(self, step: int) -> bool:
        if self._full is not None:
            return any(first <= step and (last is None or step <= last) for first, last in self._full)
        return self.is_scheduled or step < self.first_step + _FIRST_STEPS or not step & (step - 1)

    def has_operators(self, step: int) -> bool:
        return self._operators and self.is_full(step)

    def sync(self) -> FeatureTap | None:
        """Catch up with the tap's step. Returns the tap that records, if the step is due."""
        tap = next(iter(self.taps), None)
        if tap is not None and tap.current_step != self._step:
            self._step, self._update, self._names, self._data = tap.current_step, None, {}, []
            self.draws, self._before = itertools.count(), None
            self.calls.start_step(self._step)
        return tap if tap is not None and tap.is_due and not is_capturing_graph() else None

    def _current(self, *, is_backward: bool) -> UpdatePartial | None:
        if (tap := self.sync()) is None:
            return None
        if self._update is None or (is_backward and self._update.has_stepped):
            number = 0 if self._update is None else self._update.number + 1
            self._update = UpdatePartial(self.is_full(self._step), number, tap.rank or 0)
            if not number and (self._update.is_full or self._step == self.first_step):
                devices = (one.device for tap in self.taps for one in tap.model.parameters())
                self._update.settings = read_settings(devices) | {"autocast": self._autocast, **self._facts}
            tap.accumulate(None, self._update, tensor=f"update {number + 1}" if number else None)
        return self._update

    def _name_of(self, tensor: torch.Tensor) -> str | None:
        if (known := self._names.get(id(tensor))) is None or known[0]() is not tensor:
            is_listed = bool(self._names) and not isinstance(tensor, nn.Parameter)
            # FSDP shows a module's whole parameters only while that module runs.
            for tap in () if is_listed else self.taps:
                for name, one in (*tap.named_parameters().items(), *tap.model.named_buffers()):
                    self._names[id(one)] = weakref.ref(one), name
            if (known := self._names.get(id(tensor))) is None or known[0]() is not tensor:
                known = self._names[id(tensor)] = weakref.ref(tensor), None
        return known[1]

    # Data and losses

    def before_call(self, module: nn.Module, caller: FrameType) -> None:
        """On steps without hooks on operators, the arguments of the models stand for the data."""
        if not torch.is_grad_enabled() or is_transformed() or self.sync() is None:
            return
        self.note_autocast()
        if (reduction := gradient_reduction(module)) is not None:
            self._facts["gradient reduction"] = reduction
        if self.has_operators(self._step):
            return
        weight = next(module.parameters(), None)
        owners = (tap for tap in self.taps if any(one is weight for one in tap.model.parameters()))
        if weight is None or (owner := next(owners, None)) is None:
            return
        nodes: dict[Hashable, NodeSums] = {}
        with optap.untraced():
            for name, tensor in arguments_of(caller.f_locals["args"], caller.f_locals["kwargs"]):
                if tensor.dim() and not tensor.requires_grad and (part := part_of(tensor)) is not None:
                    sketch = sketch_activation(part, self._kernels, is_data=True)
                    node = Node(address=name, origin="data", model=owner.name, dtype=sketch.dtype)
                    node.source = script_line(caller)
                    nodes[data_key(owner.name, name, sketch.dtype)] = NodeSums(node, [], {0: sketch})
        if self.is_full(self._step):
            generators = default_generators([weight.device])
            self._before = self._before or (generators, generator_states(generators))
        self._data[:] = [*self._data[-_MOST_WAITING:], (module.training, nodes)]

    def note_autocast(self) -> None:
        if (autocast := _torch.autocast_in_force()) is not None:
            self._autocast = str(autocast[1]).removeprefix("torch.")

    def _on_gradient(self) -> UpdatePartial | None:
        self._losses.notice()  # FSDP may keep a micro-batch's gradients from the weights' hooks
        return self._current(is_backward=True)

    def _on_backward(self, backward: Backward) -> None:
        self._losses.take()
        if (update := self._current(is_backward=True)) is None:
            return
        update.backwards += 1
        update.loss_scale = backward.scale
        if backward.loss is not None:
            loss = backward.loss.float()
            update.loss = loss if update.loss is None else update.loss + loss.to(update.loss.device)
        before, self._before = self._before, None
        if before is not None and generator_states(before[0]) != before[1]:
            # A compiled graph makes other masks of the same states.
            drawn = update.draws, before[1], bool(_torch.compiled_backends())
            update.draws = zlib.crc32(repr(drawn).encode()) | 1
        calls, self._data = self._data, []
        # An evaluation may have left gradients on, but hardly the model in training mode.
        for key, sums in (item for mode, nodes in calls if mode == calls[-1][0] for item in nodes.items()):
            if update.nodes.setdefault(key, sums) is not sums:
                update.nodes[key].add(sums)

    # Parameters

    def on_clipping(self, factor: torch.Tensor) -> None:
        """`factor` is the one by which ``clip_grad_norm_`` is about to multiply the gradients."""
        if (update := self._current(is_backward=False)) is not None:
            with optap.untraced():
                update.clipping.append(local_part(factor)[0])

    def before_optimizer(self, optimizer: Optimizer) -> None:
        if (update := self._current(is_backward=False)) is None:
            return
        groups: dict[int, dict[str, Any]] = {}
        held: dict[int, torch.Tensor] = {}
        line = script_line(sys._getframe(1))
        for group in optimizer.param_groups:
            update.groups.append({**_options(optimizer, group), "line": line})
            groups |= dict.fromkeys(map(id, group["params"]), update.groups[-1])
            held |= {id(one): one for one in group["params"]}
        self.calls.flush()
        self._keep_values(update, groups, held)

    def end_step(self, step: int) -> None:
        self.calls.flush()
        update = self._update if step == self._step else None
        if update is not None and update.loss_scale is not None:
            with optap.untraced():
                update.final_scale = self._losses.current_scale()
                # A GradScaler that finds an overflow calls no optimizer, unless that is fused.
                if not update.groups:
                    self._keep_values(update, {}, {})

    def _keep_values(
        self, update: UpdatePartial, groups: dict[int, dict[str, Any]], held: dict[int, torch.Tensor]
    ) -> None:
        """`held` has an optimizer's parameters, and `groups` their options, both by id."""
        used = {sums.node.model for sums in update.nodes.values()}
        listed: list[tuple[Parameter, torch.Tensor]] = []
        for tap in self.taps:
            named = tap.named_parameters()
            if tap.name in used or not groups.keys().isdisjoint(map(id, named.values())):
                listed += _described(tap, named)
        known = {id(tensor) for _, tensor in listed}
        outside = [tensor for key, tensor in held.items() if key not in known]
        listed += [(Parameter(name=f"<optimizer>.{at}"), tensor) for at, tensor in enumerate(outside)]
        if not update.is_full:
            trained = [one for one in listed if id(one[1]) in groups and one[1].requires_grad]
            listed = sorted(trained, key=lambda one: one[1].numel())[:1]
        for parameter, tensor in listed:
            pieces = update.parameters.setdefault(
                (parameter.model, parameter.name), ParameterPieces(parameter)
            )
            pieces.group = groups.get(id(tensor), pieces.group)
            if "value" not in pieces.local and not nn.parameter.is_lazy(tensor):
                self._keep(pieces, "value", part_of(tensor))

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if self._update is not None and _torch.backward_id() == -1:  # it may step inside a backward pass
            self.calls.flush()
            self._update.has_stepped = True

    def on_parameter(self, site: Site, tensor: torch.Tensor) -> None:
        pieces = self._update and self._update.parameters.get((site.model, site.address))
        if not pieces or site.parameter is None:
            return
        part = placed(tensor, site.shard, site.parameter)
        self._keep(pieces, site.tensor, part)
        if site.tensor == "grad" and part is not None and not part.is_term:
            self._keep(pieces, "signs", _signs(part))

    def _keep(self, pieces: ParameterPieces, tensor: str, part: Part | None) -> None:
        if part is not None:
            assert self._update is not None
            where = self._update.rank if part.is_term else part.offset
            earlier = pieces.local.get(tensor, (None, None))[1] if tensor == "update" else None
            pieces.local[tensor] = where, sketch_parameter(part, self._kernels).plus(earlier)


def _signs(part: Part) -> Part | None:
    """What Adam's first step makes of a gradient's first rows. It shows where rounding decides an update."""
    values = part.values
    if part.shape:
        rows = -(-_SIGNS * part.shape[0] // torch.Size(part.shape).numel())
        values = values[: max(0, rows - part.offset[0])]
    values = values.float()
    return part._replace(values=values / (values.abs() + _ADAM_EPS)) if values.numel() else None


def _described(tap: FeatureTap, named: dict[str, nn.Parameter]) -> list[tuple[Parameter, torch.Tensor]]:
    paths: dict[int, list[str]] = {}
    for path, one in tap.model.named_parameters(remove_duplicate=False):
        paths.setdefault(id(one), []).append(path)
    described: list[tuple[Parameter, torch.Tensor]] = []
    for name, one in named.items():
        first, *others = paths.get(id(one), [name])
        wrappers = first.removesuffix(name)  # such as DDP's "module."
        aliases = [path.removeprefix(wrappers) for path in others]
        described.append((Parameter(name=name, model=tap.name, aliases=aliases), one))
    return described


def _options(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {"optimizer": type(optimizer).__name__}
    states = (optimizer.state.get(one) for one in group["params"])
    state = next((one for one in states if one), None)
    values: dict[str, Any] = {"state_step": 0 if state is None else state.get("step")}
    for name, value in group.items():
        if name not in ("params", "param_names") and isinstance(value, tuple | list):
            values |= {f"{name}[{at}]": one for at, one in enumerate(value[:4])}
        else:
            values[name] = value
    for name, value in values.items():
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            options[name] = value.detach().clone()  # a scheduler changes it in place
        elif isinstance(value, bool | int | float):
            options[name] = value
    return options
