"""Run a model once, and record every operator call on a tape."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
import torch
from torch import nn

import optap
from optap.features import Config, version_of
from optap.tracing import Call, GradientWatch, Run, map_tensors, tensors_in
from optap_plugins.analysis.comparison.arguments import named_tensors, take_apart
from optap_plugins.analysis.comparison.isolation import State, borrowed, devices_of, generators_of, seeded
from optap_plugins.analysis.comparison.store import Store, is_plain
from optap_plugins.analysis.comparison.tape import Step, Tape, is_cast, unit
from optap_plugins.examples import Example, call_model

_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})


@attrs.frozen
class Setting:
    """How a model is run."""

    config: Config
    autocast: torch.dtype | None = None
    gradients: bool = False
    loss: Callable[[Any], torch.Tensor] | None = None


class _Recorder:
    def __init__(self, tape: Tape, state: State, generators: list[torch.Generator], tick: Callable[[], None]):
        self.tape = tape
        self.overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._state = state
        self._generators = generators
        self._tick = tick
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], int, int]] = {}
        self._weights = {_memory(it) for _, it in state.values() if isinstance(it, nn.Parameter)} - {0}

    def note(self, tensor: torch.Tensor, number: int) -> int:
        self._known[id(tensor)] = weakref.ref(tensor), version_of(tensor), number
        return number

    def number_of(self, tensor: torch.Tensor, call: Call | None = None) -> int:
        """The value that `tensor` holds now. A write through another view makes it a new one."""
        known = self._known.get(id(tensor))
        if known is not None and known[0]() is tensor:
            if known[1] == version_of(tensor):
                return known[2]
            return self.note(tensor, self.tape.keep(tensor, "unseen"))
        name, original = self._state.get(id(tensor), (None, None))
        if original is None and call is not None and call.parameter_of(tensor) is not None:
            original = tensor
        if original is None:
            return self.note(tensor, self.tape.keep(tensor, "unseen"))
        is_buffer = original is not tensor
        number = self.tape.add(tensor, "buffer" if is_buffer else "parameter", name=name)
        # A buffer in use is a fresh copy, so any version above 0 means that it has been written to.
        if name is None or (is_buffer and version_of(tensor)):
            self.tape.store.put(number, tensor)
        else:
            self.tape.store.lend(number, original)
        return self.note(tensor, number)

    def around(self, call: Call, run: Run) -> Any:
        generators = self._generators
        if isinstance(own := call.kwargs.get("generator"), torch.Generator):
            generators = [own]
        if call.recomputing:
            with seeded(generators, call.seed):
                return run(in_place=True)
        if call.op in _UNINITIALISED:
            # Zeros are the same in both runs. It stays off the tape, as a custom kernel may fill it unseen.
            if is_plain(result := run(in_place=True)):
                result.detach().zero_()
            return result
        kwargs = {key: value for key, value in call.kwargs.items() if key != "out"}
        arguments, tensors, options = take_apart((call.args, kwargs))
        inputs = [self.number_of(tensor, call) for tensor in tensors]
        step = Step(-1, call.address, call.visit, call.source, inputs, [], options)
        step.func, step.arguments, step.in_place = call.func, arguments, call.in_place
        if call.in_place or options.get("max_norm") is not None:
            self._back_up(tensors[:1] if call.in_place else tensors)
        if tensors and torch.amp.is_autocast_available(kind := tensors[0].device.type):
            step.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        watch = GradientWatch(call) if self.tape.has_gradients and torch.is_grad_enabled() else None

        with seeded(generators, seed := call.seed):
            before = [generator.get_state() for generator in generators]
            result = run(in_place=True)
            if not all(map(torch.equal, before, (generator.get_state() for generator in generators))):
                step.seed = seed

        if outputs := tensors_in(result):
            self._finish(step, tensors, outputs)
            if watch is not None:
                watch.on_outputs(outputs, partial(self._keep_gradient, step.output_gradients))
                watch.on_inputs(outputs, partial(self._keep_gradient, step.input_gradients))
        return result

    def _finish(self, step: Step, tensors: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        tape = self.tape
        step.number = len(tape.steps)
        tape.steps.append(step)
        step.is_cast = bool(tensors) and is_cast(step.op, tensors[0].dtype, outputs[0].dtype)
        for output in outputs:
            number = tape.keep(output, "op", step=step.number)
            step.outputs.append(number)
            same = [
                n for n, it in zip(step.inputs, tensors, strict=True) if it is output and not step.in_place
            ]
            if same or step.is_cast:
                value, before = tape.values[number], tape.values[(same or step.inputs)[0]]
                value.root, value.narrowest = before.root, max(value.dtype, before.narrowest, key=unit)
            if not same:
                self.note(output, number)
        self._tick()

    def _back_up(self, tensors: list[torch.Tensor]) -> None:
        """Some models write to their parameters during forward."""
        for tensor in tensors:
            if _memory(tensor) in self._weights:
                self.overwritten.append((tensor.data, tensor.detach().clone()))

    def _keep_gradient(self, gradients: dict[int, int], place: int, gradient: torch.Tensor) -> None:
        gradients[place] = self.tape.keep(gradient, "gradient")


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_plain(tensor) else 0


@contextlib.contextmanager
def _running(
    model: nn.Module, devices: set[torch.device], setting: Setting
) -> Iterator[tuple[State, optap.Tap]]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(setting.gradients))
        stack.enter_context(seeded(generators_of(devices), 0))
        state = stack.enter_context(borrowed(model))
        yield state, stack.enter_context(optap.attach(model, setting.config, group=False))


def _forward(model: nn.Module, example: Example, setting: Setting) -> Any:
    with contextlib.ExitStack() as stack:
        if setting.autocast is not None:
            for kind in {device.type for device in devices_of(model, example)}:
                stack.enter_context(torch.autocast(kind, setting.autocast))
        return call_model(model, example)


def record(
    model: nn.Module, example: Example, setting: Setting, store: Store, tick: Callable[[], None]
) -> tuple[Tape, bool]:
    """The tape of one run on `example`, which is used up, and whether a second run would be the same."""
    tape = Tape(store, has_gradients=setting.gradients)
    devices = devices_of(model, example)
    with _running(model, devices, setting) as (state, tap):
        recorder = _Recorder(tape, state, generators_of(devices), tick)
        leaves = [it for it in model.parameters() if it.requires_grad]
        if setting.gradients:
            example = map_tensors(example, partial(_differentiable, leaves))
        tape.example = [recorder.note(it, tape.keep(it, "example")) for it in tensors_in(example)]
        tap.around("*", recorder.around)
        try:
            result = _forward(model, example, setting)
            tape.outputs = {name: recorder.number_of(it) for name, it in named_tensors(result)}
            if setting.gradients:
                _backward(result, leaves, setting.loss)
        finally:
            for tensor, original in reversed(recorder.overwritten):
                tensor.copy_(original)
    return tape, not recorder.overwritten and all(step.seed is None for step in tape.steps)


def run_untapped(model: nn.Module, example: Example, setting: Setting) -> dict[str, torch.Tensor]:
    """The results as users get them, with whatever fast path or compiler tapping turns off."""
    # The tapped run has given the notices.
    with warnings.catch_warnings(action="ignore", category=optap.OptapWarning):
        with _running(model, devices_of(model, example), attrs.evolve(setting, gradients=False)):
            return dict(named_tensors(_forward(model, example, setting)))


def _differentiable(leaves: list[Any], tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    leaves.append(tensor.requires_grad_())
    return tensor.clone()  # a model may write to its input, and not to a leaf


def _backward(result: Any, leaves: list[Any], loss: Callable[[Any], torch.Tensor] | None) -> None:
    outputs = dict(named_tensors(result if loss is None else loss(result)))
    roots = [it for it in ([outputs["loss"]] if "loss" in outputs else outputs.values()) if it.requires_grad]
    if not roots or not leaves:
        raise optap.OptapError(
            "There are no gradients to compare: the result depends on no parameter that requires one, "
            "and on no floating-point input."
        )
    # Not all ones: behind a softmax or a normalisation, the gradient of a plain sum is zero.
    generator = torch.Generator().manual_seed(0)
    weights = [
        torch.randn(it.shape, generator=generator).bfloat16().to(it) if it.dim() else torch.ones_like(it)
        for it in roots
    ]
    try:
        torch.autograd.grad(roots, leaves, weights, allow_unused=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        raise optap.OptapError(
            "Gradients cannot be compared under reentrant checkpointing, which writes to the parameters' "
            ".grad. Pass use_reentrant=False to checkpoint, or turn checkpointing off."
        ) from error
