"""Run a model once with every operator call put on a tape, and once as users run it."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import optap
from optap.features import version_of
from optap.provisional import is_transformed
from optap.tracing import Call, GradientWatch, Run, tensors_in
from optap_plugins.analysis.comparison.distance import is_same
from optap_plugins.analysis.comparison.runs.functions import FunctionWatch
from optap_plugins.analysis.comparison.runs.inputs_outputs import (
    example_tensors,
    named_numbers,
    named_outputs,
)
from optap_plugins.analysis.comparison.runs.options import scalar_options
from optap_plugins.analysis.comparison.runs.runner import (
    Hook,
    ModelRunner,
    input_name,
    is_uninitialised,
    zero_uninitialised,
)
from optap_plugins.analysis.comparison.runs.shortcuts import shortcut_of
from optap_plugins.analysis.comparison.runs.tape import Results, Tape, TapeCall, is_cast, unit
from optap_plugins.capture import CapturedCall
from optap_plugins.capture.generators import default_generators
from optap_plugins.capture.saved_tensor import storage_address
from optap_plugins.capture.tensors import is_plain, written_tensors
from optap_plugins.operator_names import RESHAPES

# A custom kernel is often given the result of one of these to fill, which no version counter shows.
_FILLED = frozenset({"zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full"})


class _Recorder:
    """The hook that puts each operator call of one run on a tape. `record` makes it."""

    def __init__(self, tape: Tape, runner: ModelRunner, tick: Callable[[], None]) -> None:
        self.tape = tape
        self.generators: list[torch.Generator] = []
        self.functions = FunctionWatch(tape, self.number_of)
        # A model may differentiate in its own forward. Only the user's function runs a backward that counts.
        self.keeps_gradients = runner.options.function is not None
        self._runner = runner
        self._tick = tick
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], int, int]] = {}
        self._written: set[int] = set()  # the storages of the parameters that the run has written to
        self._fillable: set[int] = set()
        self._last_writes: dict[int, TapeCall] = {}  # by the storage that they wrote to

    def note(self, tensor: torch.Tensor, number: int) -> int:
        self._known[id(tensor)] = weakref.ref(tensor), version_of(tensor), number
        self.functions.note(tensor, number)
        return number

    def number_of(self, tensor: torch.Tensor, call: Call | None = None) -> int:
        """The value that `tensor` holds now. A write through another view makes it a new one."""
        tape, known = self.tape, self._known.get(id(tensor))
        own = self._runner.own_tensors.get(id(tensor))
        if own is not None and (tensor.dtype != own.dtype or self._is_written(tensor)):
            # The model has cast or changed its own tensor, so the one that outlives the run will not do.
            number = tape.keep(tensor, "parameter" if own.is_parameter else "buffer", name=own.name)
            tape.values[number].narrowest = max(tensor.dtype, own.dtype, key=unit)
            return number
        if known is not None and known[0]() is tensor:
            if known[1] == version_of(tensor) and not self._was_filled(known[2], tensor):
                return known[2]
            number = self._unseen(tensor)
            writer = self._last_writes.get(storage_address(tensor))
            if writer is not None and writer.outputs[0] > known[2]:
                tape.writers[number] = writer
            return number
        if own is None:
            if call is None or call.parameter_of(tensor) is None:
                return self._unseen(tensor)
            return self.note(tensor, tape.keep(tensor, "parameter"))
        number = tape.add(tensor, "parameter" if own.is_parameter else "buffer", name=own.name)
        if own.is_parameter or version_of(tensor) == own.version:
            tape.store.refer(number, own.tensor)
        else:
            tape.store.put(number, tensor)
        return self.note(tensor, number)

    def _unseen(self, tensor: torch.Tensor) -> int:
        number = self.note(tensor, self.tape.keep(tensor, "unseen"))
        self.functions.claim(number)
        return number

    def _is_written(self, tensor: torch.Tensor) -> bool:
        return bool(self._written) and storage_address(tensor) in self._written

    def _was_filled(self, number: int, tensor: torch.Tensor) -> bool:
        return number in self._fillable and not is_same(tensor.detach(), self.tape.store.get(number))

    def around(self, call: Call, run: Run) -> Any:
        if is_uninitialised(call):
            # It stays off the tape, as a custom kernel may fill it unseen.
            self.functions.is_inside(call)
            result = zero_uninitialised(call, run)
            if not call.recomputing and is_plain(result) and result.is_floating_point() and result.numel():
                taped = self._describe(call, [])
                taped.outputs.append(self.tape.add(result, "unseen"))
                self.tape.uninitialised.append(taped)
            return result
        # Inside vmap, a tensor is a wrapper that cannot be kept. What leaves it counts as unseen.
        if call.recomputing or is_transformed():
            return run(in_place=True)
        captured, tensors = CapturedCall.capture(call)
        is_tracked, is_inside = torch.is_grad_enabled(), self.functions.is_inside(call)
        self.functions.look_at(tensors)
        taped = self._describe(call, [self.number_of(tensor, call) for tensor in tensors])
        taped.options, taped.captured = scalar_options(captured), captured
        taped.autocast = captured.autocast if tensors else None
        taped.untracked, taped.in_function = self.tape.has_gradients and not is_tracked, is_inside
        if captured.written and self._runner.state.back_up(call):
            self._written.update(map(storage_address, written_tensors(call)))
        watch = GradientWatch(call) if self.tape.has_gradients and is_tracked else None

        generators = self.generators
        if isinstance(own := call.kwargs.get("generator"), torch.Generator):
            generators = [own]
            if own not in self.generators:
                self._runner.keep_generator(own)
        states = [generator.get_state() for generator in generators] if taped.computes else []
        result = run(in_place=True)
        for generator, state in zip(generators, states, strict=False):
            if not torch.equal(state, generator.get_state()):
                taped.generator = self.tape.keep(state, "unseen")

        if outputs := tensors_in(result):
            taped.is_cast = bool(tensors) and is_cast(call, tensors[0].dtype, outputs[0].dtype)
            taped.shortcut = shortcut_of(taped, outputs[0])
            self._finish(taped, tensors, outputs)
            if captured.written:
                self._last_writes |= dict.fromkeys(map(storage_address, written_tensors(call)), taped)
            if watch is not None:
                watch.on_outputs(outputs, partial(self._keep_gradient, taped.output_gradients))
                watch.on_inputs(outputs, partial(self._keep_gradient, taped.input_gradients))
        return result

    def _describe(self, call: Call, inputs: list[int]) -> TapeCall:
        taped = TapeCall(len(self.tape.calls), call.address, call.visit, call.source, inputs, [])
        taped.forward, taped.category, taped.in_place = call.forward, call.category, call.in_place
        return taped

    def _finish(self, taped: TapeCall, tensors: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        tape = self.tape
        taped.number = len(tape.calls)
        tape.calls.append(taped)
        for output in outputs:
            number = tape.keep(output, "op", made_by=taped.number)
            taped.outputs.append(number)
            value = tape.values[number]
            same = [
                n for n, it in zip(taped.inputs, tensors, strict=True) if it is output and not taped.in_place
            ]
            before = tape.values[(same or taped.inputs or [number])[0]]
            keeps_shape = taped.op in RESHAPES and (before.shape, before.dtype) == (value.shape, value.dtype)
            if same or taped.is_cast or keeps_shape:
                value.root, value.narrowest = before.root, max(value.dtype, before.narrowest, key=unit)
            if not same:
                self.note(output, number)
            if taped.op in _FILLED and is_plain(output):
                self._fillable.add(number)
        self._tick()

    def _keep_gradient(self, gradients: dict[Any, int], key: int | str, gradient: torch.Tensor) -> None:
        if self.keeps_gradients:
            gradients[key] = self.tape.keep(gradient, "gradient")


def record(runner: ModelRunner, tape: Tape, tick: Callable[[], None], *inner: Hook) -> list[str]:
    """Fill an empty tape with a tapped run. Returns the names of the results that were differentiated."""
    tape.has_gradients = runner.options.gradients
    recorder = _Recorder(tape, runner, tick)
    with runner.run(recorder.around, *inner, gradients=tape.has_gradients, inventory=True) as run:
        recorder.generators = default_generators(run.devices)
        dtypes = [it.dtype for it in runner.own_tensors.values() if it.is_parameter and unit(it.dtype)]
        tape.dtype = max(dtypes, key=unit, default=None)
        for place, tensor in enumerate(example_tensors(run.example)):
            tape.example.append(recorder.note(tensor, tape.keep(tensor, "example", name=input_name(place))))
        with recorder.functions.following(runner.model, runner.options.config.rules):
            result = run.forward()
        outputs = named_outputs(result)
        tape.numbers = {name: it for name, it in named_numbers(result).items() if name not in outputs}
        recorder.functions.look_at(outputs.values())
        tape.tapped.outputs = {name: recorder.number_of(it) for name, it in outputs.items()}
        if tape.has_gradients:
            tape.trainable = [name for name, it in run.leaves.items() if it.requires_grad]
            recorder.keeps_gradients = True
            run.backward(result, partial(recorder._keep_gradient, tape.tapped.gradients))
        return run.differentiated


def run_untapped(runner: ModelRunner, tape: Tape) -> None:
    """Add the results as users get them, with whatever fast path or compiler tapping turns off."""
    tape.untapped = run_for_results(runner, tape, tape.tapped)


def run_for_results(runner: ModelRunner, tape: Tape, known: Results, *hooks: Hook) -> Results:
    """Run once and keep only the results and gradients. Those that equal the `known` share their values."""
    found = Results()

    def keep_gradient(name: str, gradient: torch.Tensor) -> None:
        found.gradients[name] = keep_if_new(tape, gradient, known.gradients.get(name))

    with runner.run(*hooks, gradients=tape.has_gradients) as run:
        result = run.forward()
        with optap.untraced():
            for name, tensor in named_outputs(result).items():
                found.outputs[name] = keep_if_new(tape, tensor, known.outputs.get(name))
        if tape.has_gradients:
            run.backward(result, keep_gradient)
    return found


def keep_if_new(tape: Tape, tensor: torch.Tensor, known: int | None) -> int:
    """The value `known` if `tensor` equals it, and else a new one."""
    if known is not None:
        if not (is_plain(tensor) or tape.store.has_plain(known)):
            return known  # neither can be compared
        if (
            is_plain(tensor)
            and tape.store.has_plain(known)
            and is_same(tensor.detach(), tape.store.get(known))
        ):
            return known
    return tape.keep(tensor, "unseen")
