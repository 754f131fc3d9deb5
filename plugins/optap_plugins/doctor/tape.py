"""Note how each step gets from its batch to its loss, so that the step can be run again if it goes wrong.

A tape holds the batch and the labels, and no activation. It lists the calls of models, and the operators
that the script applies to their results.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import attrs
import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from optap import untraced
from optap.provisional import is_capturing_graph, is_transformed, is_untraced
from optap.tracing import eager_unless_inlined, map_tensors, named_tensors, tensors_in
from optap_plugins import _torch
from optap_plugins.autotap.frames import script_line
from optap_plugins.capture.generators import default_generators
from optap_plugins.doctor.gradient_edits import WATCHED, EarlierNorms, GradientEdits
from optap_plugins.features.training.steps import OptimizerStep

_MOST_ENTRIES = 2048
_MOST_MODULES = 16
_MOST_TESTED = 64
_MOST_BYTES = 1 << 28
_HOLE = torch.empty(0)  # stands among an entry's arguments for a result of an earlier entry
_CLAMP = torch.clamp  # ``clip_grad_norm_`` calls it once
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward)


@attrs.frozen
class LightningStep:
    """A method such as ``training_step``, which Lightning has DDP call in place of ``forward``."""

    module: Any
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Only `replay` calls this. Logging would count the batch twice, and may wait for other ranks."""
        attributes = vars(self.module)
        silenced = dict.fromkeys(("log", "log_dict", "print"), lambda *_, **__: None)
        earlier = {name: attributes[name] for name in silenced if name in attributes}
        attributes.update(silenced)
        try:
            return getattr(self.module, self.name)(*args, **kwargs)
        finally:
            for name in silenced:
                attributes.pop(name, None)
            attributes.update(earlier)


@attrs.define(eq=False)
class ModelCall:
    """One call of a model, or of a part of it, by the script."""

    module: nn.Module
    function: Callable[..., Any]
    """What makes the same call again: as a rule, the module."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]
    """Those among the arguments."""
    source: str | None
    is_training: bool
    has_gradients: bool
    autocast: tuple[str, torch.dtype] | None
    random_states: list[tuple[torch.Generator, torch.Tensor]]

    @classmethod
    def of(cls, module: nn.Module, caller: FrameType) -> "ModelCall":
        variables = caller.f_locals
        args, kwargs = variables["args"], variables["kwargs"]
        tensors = tensors_in((*args, *kwargs.values()))
        devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        states = [(generator, generator.get_state()) for generator in default_generators(devices)]
        mode = module.training, torch.is_grad_enabled(), _torch.autocast_in_force()
        function: Callable[..., Any] = module
        if DistributedDataParallel in type(module).__mro__:  # isinstance is slow for an abstract class
            inner = module.get_submodule("module")
            function = LightningStep(inner, hook) if (hook := _torch.lightning_hook(inner)) else module
        return cls(module, function, args, dict(kwargs), tensors, script_line(caller), *mode, states)


@attrs.define(eq=False)
class Entry:
    """A call on a `Tape`: of a model, of an operator, or of ``backward``, which has no `function`."""

    function: Callable[..., Any] | None
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    links: dict[int, int]
    """By its place among the argument tensors, the number of each that is an earlier entry's result."""
    source: str | None
    autocast: tuple[str, torch.dtype] | None = None
    has_gradients: bool = True
    random_states: list[tuple[torch.Generator, torch.Tensor]] = attrs.Factory(list)
    results: list[int] = attrs.Factory(list)


def results_in(output: Any) -> list[torch.Tensor]:
    """The tensors in a result. That of a model may be an object, such as a dataclass."""
    return [output] if isinstance(output, torch.Tensor) else [tensor for _, tensor in named_tensors(output)]


class Tape:
    """The entries between two steps of an optimizer. The `Recorder` fills it, and `replay` runs it."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.inputs: list[torch.Tensor] = []
        """The tensors that came from elsewhere: the batch, the labels, a teacher's results."""
        self.is_whole = True
        self.rows: int | None = None
        """The size of the first axis of the first input, which is the batch's in most scripts."""
        self.without_gradients: dict[int, nn.Module] = {}
        """By id, the first few modules that were called like that. Such calls are not among the entries."""
        self.tested: list[torch.Tensor] = []
        """Losses that the script has tested for NaN, or has read as one. It may then skip their step."""
        self.clipped: list[tuple[torch.Tensor, float]] = []
        """Of each ``clip_grad_norm_`` since a model was last called, the norm before it and the limit."""
        self.earlier_norms: list[EarlierNorms] = []
        """From before the script has tested or clipped gradients, also those of steps that it has skipped."""
        self._writes: list[int] = []  # for each input, how often it had been written
        self._numbers: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}  # by the tensor's id
        self._count = self._bytes = 0

    @property
    def is_clipped(self) -> bool:
        return bool(self.clipped) or any(one.is_before_clipping for one in self.earlier_norms)

    def links_of(self, tensors: list[torch.Tensor]) -> dict[int, int]:
        """The `Entry.links` of a call that takes `tensors`."""
        links = {}
        for place, tensor in enumerate(tensors):
            if (found := self._numbers.get(id(tensor))) and found[0]() is tensor:
                links[place] = found[1]
        return links

    def add_call(self, call: ModelCall) -> Entry:
        arguments, links = (call.args, call.kwargs), self.links_of(call.tensors)
        mode = call.autocast, call.has_gradients, call.random_states
        self.add(entry := Entry(call.function, arguments, links, call.source, *mode), call.tensors)
        return entry

    def add(self, entry: Entry, tensors: list[torch.Tensor]) -> None:
        """`tensors` are those among the entry's arguments. It gives up the ones that are linked."""
        if not self.is_whole:
            return
        for place, tensor in enumerate(tensors):
            if place in entry.links:
                continue
            if type(tensor) is torch.Tensor or not isinstance(tensor, nn.Parameter):
                self.inputs.append(tensor)
                self._writes.append(_torch.write_count(tensor))
                if self.rows is None and tensor.dim() and not tensor.is_nested:
                    self.rows = tensor.shape[0]
                self._bytes += tensor.numel() * tensor.itemsize
        if len(self.entries) >= _MOST_ENTRIES or self._bytes > _MOST_BYTES:
            self.is_whole, self.entries, self.inputs, self._writes, self._numbers = False, [], [], [], {}
            return
        if tensors and (links := entry.links):
            args, kwargs = entry.arguments
            if len(links) == 1 and 0 in links and args and args[0] is tensors[0]:  # the usual case
                entry.arguments = (_HOLE, *args[1:]), kwargs
            else:
                entry.arguments = map_tensors((args, kwargs), lambda t: _HOLE if self.links_of([t]) else t)
        self.entries.append(entry)

    def add_results(self, entry: Entry, results: list[torch.Tensor]) -> None:
        for tensor in results if self.is_whole else ():
            self._numbers[id(tensor)] = weakref.ref(tensor), self._count
            entry.results.append(self._count)
            self._count += 1

    def add_norms(self, norms: EarlierNorms) -> None:
        self.earlier_norms[_MOST_TESTED:] = [norms]  # the first few and the latest

    def skip_step(self) -> None:
        """The script has clipped or tested gradients, and goes on without an optimizer's step."""
        for norm, _ in self.clipped:
            self.add_norms(EarlierNorms([], norm.detach().reshape(1)))
        self.clipped = []
        for one in self.earlier_norms:
            one.is_before_clipping = False

    def source_of(self, tensor: torch.Tensor) -> str | None:
        """The line of the first entry that takes this one of the `inputs`."""
        users = (one for one in self.entries if any(tensor is given for given in tensors_in(one.arguments)))
        return next((one.source for one in users), None)

    def loss_lines(self) -> set[str | None]:
        """The lines of the entries that lead to a backward pass, and so not those of a metric."""
        lines, needed = set(), set[int]()
        for entry in reversed(self.entries):
            if entry.function is None or not needed.isdisjoint(entry.results):
                lines.add(entry.source)
                needed.update(entry.links.values())
        return lines

    def has_target_network(self) -> bool:
        """Whether a copy of a model on the tape has run without gradients, as in Q-learning."""
        trained = {
            id(one.function): one.function for one in self.entries if isinstance(one.function, nn.Module)
        }
        others = [module for key, module in self.without_gradients.items() if key not in trained]
        shapes = [
            [[one.shape for one in m.parameters()] for m in some] for some in (trained.values(), others)
        ]
        return any(one and one in shapes[0] for one in shapes[1])

    def is_overwritten_by(self, later: "Tape") -> bool:
        """Whether the script has copied the batch of `later` into the tensors that hold this one's."""
        reused = {id(one) for one in later.inputs if one.dim()}  # and so not a GradScaler's scale
        pairs = zip(self.inputs, self._writes, strict=True)
        return any(id(one) in reused and _torch.write_count(one) != writes for one, writes in pairs)


class _OutsideMode(TorchFunctionMode):
    """Shows the `Recorder` the operators that the script runs between a model's return and the optimizer."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = weakref.ref(recorder)
        self.is_recording = False

    @eager_unless_inlined
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_compiling() or not (recorder := self._recorder()):
            return func(*args, **(kwargs or {}))
        if func is _CLAMP and (clipping := _torch.clipping_in(sys._getframe(1))) is not None:
            recorder.tape.clipped = [*recorder.tape.clipped[-_MOST_TESTED:], clipping]
        if recorder.has_backward and (name := getattr(func, "__name__", "")) in WATCHED:
            recorder.before_edit(name, args)
        if not self.is_recording:
            return func(*args, **(kwargs or {}))
        return recorder.run(func, args, kwargs or {})


class Recorder:
    """Keeps the `Tape` of the running step. All models of a tap share one.

    Its mode is on torch's stack only outside the models, so that it slows none of their operators down.
    """

    def __init__(self) -> None:
        self.tape = Tape()
        self.finished = Tape()
        """That of the optimizer's step which is running."""
        self.models: dict[str | None, nn.Module] = {}
        """The tapped models, by name."""
        self.on_operator: Callable[[str, list[torch.Tensor], Any, str], None] | None = None
        self.has_backward = False
        """Whether there has been a backward pass since a call with gradients or an optimizer's step."""
        self._edits: GradientEdits | None = None
        self._mode = _OutsideMode(self)
        self._entry: Entry | None = None
        self._thread: int | None = None  # on whose stack the mode is

    def end_tape(self, step: OptimizerStep) -> None:
        """An optimizer is about to step: read its numbers. The tape is `finished`, and a new one begins."""
        self.finished, self.tape = self.tape, Tape()
        self.has_backward, self._edits = False, None
        earlier = self.finished.earlier_norms
        for one, norms in zip(earlier, step.read(*[one.device_norms for one in earlier]), strict=True):
            one.norms = norms

    def clear(self) -> None:
        self.pause()
        self.finished, self._entry = self.tape, None
        self.has_backward, self._edits = False, None
        if self.tape.entries or not self.tape.is_whole:
            self.finished = self.tape = Tape()

    def pause(self) -> None:
        self._mode.is_recording = False
        if self._thread == threading.get_ident() and _torch.remove_mode(self._mode):
            self._thread = None

    def before_call(self, call: ModelCall) -> None:
        """The caller has called `pause`."""
        self._entry = None
        if call.has_gradients:
            is_edited = self.tape.clipped or self.tape.earlier_norms
            # A module without weights, such as a metric, begins no new forward pass.
            if (self.has_backward or is_edited) and next(call.module.parameters(), None) is not None:
                self.has_backward, self._edits = False, None
                self.tape.skip_step()
            self._entry = self.tape.add_call(call)
        elif len(self.tape.without_gradients) < _MOST_MODULES:
            self.tape.without_gradients[id(call.module)] = call.module

    def after_call(self, output: Any) -> None:
        entry, self._entry = self._entry, None
        if entry is not None:
            self.tape.add_results(entry, results_in(output))
        # The mode of a ``with`` block that is open would take this one off in its own place.
        if self.tape.entries and self._thread is None and not _torch.has_modes():
            self._thread = threading.get_ident()
            _torch.push_mode(self._mode)
        self._mode.is_recording = bool(self.tape.entries)

    def before_edit(self, name: str, args: tuple[Any, ...]) -> None:
        """The script is about to run an operator that may test or clip gradients."""
        # After ``clip_grad_norm_`` the norm is known.
        if not (self.tape.clipped or is_untraced() or is_transformed() or is_capturing_graph()):
            self._edits = self._edits or GradientEdits(self.models.values())
            with untraced():
                if (norms := self._edits.before(name, args)) is not None:
                    self.tape.add_norms(norms)

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator outside the models, and put it on the tape if it works on what is there."""
        tape, inputs = self.tape, tensors_in((*args, *kwargs.values()))
        if not (links := tape.links_of(inputs)) or _torch.backward_id() != -1 or is_untraced():
            return func(*args, **kwargs)
        if func in _BACKWARD:
            root = inputs[:1]
            tape.add(Entry(None, (tuple(root), {}), tape.links_of(root), script_line(sys._getframe(1))), root)
            self.has_backward, self._edits = True, None
            # A script may run further backward passes on the results of the same calls.
            self._mode.is_recording = bool(kwargs.get("retain_graph") or kwargs.get("create_graph"))
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        results, name = tensors_in(result), getattr(func, "__name__", "")
        name = "item" if name == "__float__" else name
        is_test = name in ("isnan", "isfinite") or (name == "item" and result != result)
        if is_test and inputs[0].requires_grad and not inputs[0].dim() and len(tape.tested) < _MOST_TESTED:
            tape.tested.append(inputs[0].detach())
        if results or name in ("__setitem__", "item", "tolist", "numpy"):
            source = script_line(sys._getframe(1))
            if results or name == "__setitem__":
                mode = _torch.autocast_in_force(), torch.is_grad_enabled()
                tape.add(entry := Entry(func, (args, kwargs), links, source, *mode), inputs)
                tape.add_results(entry, results)
            if self.on_operator is not None:
                op = func.__self__.__name__ if name == "__get__" else name.strip("_")
                self.on_operator(op, inputs, result, source or "")
        return result
