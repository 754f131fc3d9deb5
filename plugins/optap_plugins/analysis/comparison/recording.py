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
from optap_plugins.analysis.comparison.arguments import named_outputs, scalar_options
from optap_plugins.analysis.comparison.isolation import ModelTensor, devices_of, model_tensors
from optap_plugins.analysis.comparison.tape import Tape, TapeCall, is_cast, unit
from optap_plugins.capture import CapturedCall, ModelState, TensorStore, preserve_model
from optap_plugins.capture.generators import default_generators, seeded
from optap_plugins.capture.model_state import ANALYSIS_COPY_MB
from optap_plugins.capture.tensors import is_plain
from optap_plugins.examples import Example, call_model

_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})


@attrs.frozen
class RunOptions:
    """How a model is run."""

    config: Config
    autocast: torch.dtype | None = None
    gradients: bool = False
    loss: Callable[[Any], torch.Tensor] | None = None


class _Recorder:
    """The hook that puts each operator call of one run on a tape. `record` makes it."""

    def __init__(
        self,
        tape: Tape,
        state: ModelState,
        own_tensors: dict[int, ModelTensor],
        generators: list[torch.Generator],
        tick: Callable[[], None],
    ) -> None:
        self.tape = tape
        self.writes_parameters = False
        self._state = state
        self._own_tensors = own_tensors
        self._generators = generators
        self._tick = tick
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], int, int]] = {}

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
        if (own := self._own_tensors.get(id(tensor))) is None:
            is_parameter = call is not None and call.parameter_of(tensor) is not None
            return self.note(tensor, self.tape.keep(tensor, "parameter" if is_parameter else "unseen"))
        number = self.tape.add(tensor, "parameter" if own.is_parameter else "buffer", name=own.name)
        if own.is_parameter or version_of(tensor) == own.version:
            self.tape.store.refer(number, own.tensor)
        else:
            self.tape.store.put(number, tensor)
        return self.note(tensor, number)

    def around(self, call: Call, run: Run) -> Any:
        generators = self._generators
        if isinstance(own := call.kwargs.get("generator"), torch.Generator):
            generators = [own]
        if call.recomputing:
            with seeded(generators, call.seed):
                return run(in_place=True)
        if call.op in _UNINITIALISED or call.category == "empty":
            # Zeros are the same in both runs. It stays off the tape, as a custom kernel may fill it unseen.
            if is_plain(result := run(in_place=True)):
                result.detach().zero_()
            return result
        captured, tensors = CapturedCall.capture(call)
        inputs = [self.number_of(tensor, call) for tensor in tensors]
        taped = TapeCall(-1, call.address, call.visit, call.source, inputs, [], scalar_options(captured))
        taped.captured, taped.category, taped.in_place = captured, call.category, call.in_place
        taped.autocast = captured.autocast if tensors else None
        self.writes_parameters |= self._state.back_up(call)
        watch = GradientWatch(call) if self.tape.has_gradients and torch.is_grad_enabled() else None

        with seeded(generators, seed := call.seed):
            before = [generator.get_state() for generator in generators]
            result = run(in_place=True)
            if not all(map(torch.equal, before, (generator.get_state() for generator in generators))):
                taped.seed = seed

        if outputs := tensors_in(result):
            taped.is_cast = bool(tensors) and is_cast(call, tensors[0].dtype, outputs[0].dtype)
            self._finish(taped, tensors, outputs)
            if watch is not None:
                watch.on_outputs(outputs, partial(self._keep_gradient, taped.output_gradients))
                watch.on_inputs(outputs, partial(self._keep_gradient, taped.input_gradients))
        return result

    def _finish(self, taped: TapeCall, tensors: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        tape = self.tape
        taped.number = len(tape.calls)
        tape.calls.append(taped)
        for output in outputs:
            number = tape.keep(output, "op", made_by=taped.number)
            taped.outputs.append(number)
            same = [
                n for n, it in zip(taped.inputs, tensors, strict=True) if it is output and not taped.in_place
            ]
            if same or taped.is_cast:
                value, before = tape.values[number], tape.values[(same or taped.inputs)[0]]
                value.root, value.narrowest = before.root, max(value.dtype, before.narrowest, key=unit)
            if not same:
                self.note(output, number)
        self._tick()

    def _keep_gradient(self, gradients: dict[int, int], place: int, gradient: torch.Tensor) -> None:
        gradients[place] = self.tape.keep(gradient, "gradient")


@contextlib.contextmanager
def _running(
    model: nn.Module, devices: set[torch.device], options: RunOptions
) -> Iterator[tuple[ModelState, dict[int, ModelTensor], optap.Tap]]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(options.gradients))
        stack.enter_context(seeded(default_generators(devices), 0))
        state = stack.enter_context(preserve_model(model, copy_mb=ANALYSIS_COPY_MB))
        yield (
            state,
            model_tensors(model),
            stack.enter_context(optap.attach(model, options.config, group=False)),
        )


def _forward(model: nn.Module, example: Example, options: RunOptions) -> Any:
    with contextlib.ExitStack() as stack:
        if options.autocast is not None:
            for kind in {device.type for device in devices_of(model, example)}:
                stack.enter_context(torch.autocast(kind, options.autocast))
        return call_model(model, example)


def record(
    model: nn.Module, example: Example, options: RunOptions, store: TensorStore, tick: Callable[[], None]
) -> tuple[Tape, bool]:
    """The tape of one run on `example`, which is used up, and whether a second run would be the same."""
    tape = Tape(store, has_gradients=options.gradients)
    devices = devices_of(model, example)
    with _running(model, devices, options) as (state, own_tensors, tap):
        recorder = _Recorder(tape, state, own_tensors, default_generators(devices), tick)
        leaves = [it for it in model.parameters() if it.requires_grad]
        if options.gradients:
            example = map_tensors(example, partial(_differentiable, leaves))
        tape.example = [recorder.note(it, tape.keep(it, "example")) for it in tensors_in(example)]
        tap.around("*", recorder.around)
        result = _forward(model, example, options)
        tape.outputs = {name: recorder.number_of(it) for name, it in named_outputs(result)}
        if options.gradients:
            _backward(result, leaves, options.loss)
    return tape, not recorder.writes_parameters and all(taped.seed is None for taped in tape.calls)


def run_untapped(model: nn.Module, example: Example, options: RunOptions) -> dict[str, torch.Tensor]:
    """The results as users get them, with whatever fast path or compiler tapping turns off."""
    # The tapped run has given the notices.
    with warnings.catch_warnings(action="ignore", category=optap.OptapWarning):
        with _running(model, devices_of(model, example), attrs.evolve(options, gradients=False)):
            results = named_outputs(_forward(model, example, options))
            # A result may be one of the model's buffers, which is about to get its old values back.
            return {name: it.clone() if is_plain(it) else it for name, it in results}


def _differentiable(leaves: list[Any], tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    leaves.append(tensor.requires_grad_())
    return tensor.clone()  # a model may write to its input, and not to a leaf


def _backward(result: Any, leaves: list[Any], loss: Callable[[Any], torch.Tensor] | None) -> None:
    outputs = dict(named_outputs(result if loss is None else loss(result)))
    roots = [it for it in ([outputs["loss"]] if "loss" in outputs else outputs.values()) if it.requires_grad]
    leaves = [it for it in leaves if it.requires_grad]  # the forward may have frozen some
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
