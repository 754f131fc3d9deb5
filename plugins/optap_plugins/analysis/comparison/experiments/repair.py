"""Run the candidate again with some of its calls replaced by the reference's, and measure what is left."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from optap.tracing import Call, Run, map_tensors, tensors_in
from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.analysis.comparison.checks.replay import Replay, ReplayInput
from optap_plugins.analysis.comparison.checks.suspects import Suspect
from optap_plugins.analysis.comparison.distance import is_same
from optap_plugins.analysis.comparison.experiments.scores import Errors, Item, Scorer
from optap_plugins.analysis.comparison.runs.inputs_outputs import example_tensors, named_outputs
from optap_plugins.analysis.comparison.runs.runner import (
    Hook,
    ModelRunner,
    describe,
    is_uninitialised,
    zero_uninitialised,
)
from optap_plugins.analysis.comparison.runs.tape import CallKey, Tape, TapeCall, key_of, unit
from optap_plugins.capture import TensorStore
from optap_plugins.capture.tensors import is_plain

_OWN = "the reference's "  # before the name of a weight that a repair has brought along


@attrs.frozen(eq=False)
class _Patch:
    """One replay, whose results take the place of the candidate's values `got`."""

    replay: Replay
    got: list[int]
    widens: bool


class _Patcher:
    """The hook of one repaired run. Each replay starts from the values of this run, under autograd."""

    def __init__(self, tape: Tape, checks: list[Check], suspects: Sequence[Suspect], gradients: bool) -> None:
        self._tape, self._gradients = tape, gradients
        self._calls = {call.key: call for call in tape.calls}
        self._results: dict[TapeCall, list[_Patch]] = defaultdict(list)
        self._inputs: dict[TapeCall, dict[int, _Patch]] = defaultdict(dict)
        self.outputs: dict[int, _Patch] = {}
        self.weights: dict[str, torch.Tensor] = {}
        self._widens = any(suspect.widens for suspect in suspects)
        self._live: dict[int, torch.Tensor] = {}
        self._needed: set[int] = set()
        readers = defaultdict(list)
        for check in checks:
            for link in check.replay.links:
                readers[link].append(check)
        for suspect in suspects:
            for check in suspect.checks:
                self._place(check, _Patch(check.replay, check.got, suspect.widens), readers[check.links[0]])

    def _place(self, check: Check, patch: _Patch, readers: list[Check]) -> None:
        tape = self._tape
        for given in patch.replay.inputs.values():
            if given.theirs is not None:
                self._needed.add(self._start(given.theirs))
        maker = tape.producer(check.got[0], whole_functions=self._gradients)
        if maker in check.theirs and maker is not None and not (self._gradients and maker.in_function):
            self._results[maker].append(patch)
            return
        # The candidate lacks the calls, or has the value from elsewhere. Its other readers keep it.
        root = check.links[0][1]
        self.outputs[root] = patch
        for reader in readers:
            for call in reader.theirs:
                places = [at for at, it in enumerate(call.inputs) if tape.values[it].root == root]
                if reader.is_direct and reader.pair is not None:
                    wanted = zip(reader.pair.reference.inputs, reader.pair.operands or (), strict=True)
                    reference = patch.replay.reference
                    places = [
                        at
                        for a, at in wanted
                        if at in places and reference.values[a].root == check.links[0][0]
                    ]
                self._inputs[call].update(dict.fromkeys(places, patch))

    def _start(self, number: int) -> int:
        """For gradients, a replay starts before any cast, which may be a detach."""
        return self._tape.values[number].root if self._gradients else number

    def keep(self, number: int, tensor: torch.Tensor) -> None:
        if number in self._needed:
            with torch.set_grad_enabled(self._gradients):
                self._live[number] = tensor.clone()  # the model may yet write to the original

    def around(self, call: Call, run: Run) -> Any:
        if (taped := self._calls.get(key_of(call))) is None:
            return zero_uninitialised(call, run)
        tensors = call.tensors
        for number, tensor in zip(taped.inputs, tensors, strict=False):
            if number not in self._live or (call.recomputing and self._tape.values[number].made_by is None):
                self.keep(number, tensor)
        if patches := self._inputs.get(taped):
            new = iter(
                [self.patched(patches[at], 0, it) if at in patches else it for at, it in enumerate(tensors)]
            )
            call.args, call.kwargs = map_tensors((call.args, call.kwargs), lambda _: next(new))
        is_patched = taped in self._results
        is_needed = self._gradients and not self._needed.isdisjoint(taped.outputs)
        result = self._run(call, run, taped, in_place=not (is_patched or patches or is_needed))
        outputs = tensors_in(result)
        if is_patched:
            for patch in self._results[taped]:
                for at, tensor in enumerate(self._replay(patch)):
                    if at < len(patch.got) and (place := taped.outputs.index(patch.got[at])) < len(outputs):
                        outputs[place] = _like(
                            tensor, outputs[place], widens=patch.widens and not call.in_place
                        )
        for place, number in enumerate(taped.outputs[: len(outputs)]):
            if self._tape.values[number].function is None or not self._gradients:
                self.keep(number, outputs[place])
            if is_needed and number in self._needed:
                outputs[place] = outputs[
                    place
                ].clone()  # so that a gradient hook on it is not in the replay's way
        new = iter(outputs)
        return map_tensors(result, lambda _: next(new))

    def _run(self, call: Call, run: Run, taped: TapeCall, *, in_place: bool) -> Any:
        """A widened value stays so until it meets a weight, or an operator that takes no mixed dtypes."""
        if not self._widens:
            return run(in_place=in_place)
        if not any(self._tape.root(number).origin == "parameter" for number in taped.inputs):
            try:
                return run(in_place=in_place)
            except RuntimeError:
                pass  # it is run again below, and raises again if the dtypes were not the cause
        dtypes = iter([self._tape.values[number].dtype for number in taped.inputs])

        def narrowed(tensor: torch.Tensor) -> torch.Tensor:
            dtype = next(dtypes, tensor.dtype)
            return tensor.to(dtype) if unit(dtype) > unit(tensor.dtype) > 0 else tensor

        call.args, call.kwargs = map_tensors((call.args, call.kwargs), narrowed)
        return run(in_place=in_place)

    def patched(self, patch: _Patch, at: int, tensor: torch.Tensor) -> torch.Tensor:
        return _like(self._replay(patch)[at], tensor, widens=patch.widens)

    def _replay(self, patch: _Patch) -> list[torch.Tensor]:
        reference = patch.replay.reference

        def substitute(given: ReplayInput) -> torch.Tensor | None:
            if given.theirs is not None:
                return self._live.get(self._start(given.theirs))
            root = reference.root(given.ours)
            if not (self._gradients and root.origin == "parameter" and root.name in reference.trainable):
                return None
            if _OWN + root.name not in self.weights:
                self.weights[_OWN + root.name] = reference.store.get(root.root).detach().requires_grad_()
            return self.weights[_OWN + root.name]

        with torch.set_grad_enabled(self._gradients):
            # A copy, since the model may write to it, and it may be one of the reference's own tensors.
            return [it.clone() for it in patch.replay.run("reference", substitute=substitute)]


def _like(tensor: torch.Tensor, old: torch.Tensor, *, widens: bool) -> torch.Tensor:
    if tensor.numel() == old.numel():
        tensor = tensor.reshape(old.shape)
    is_kept = tensor.is_floating_point() != old.is_floating_point() or (
        widens and unit(tensor.dtype) < unit(old.dtype)
    )
    tensor = tensor.to(old.device, tensor.dtype if is_kept else old.dtype)
    # A later view may count on the strides.
    return tensor.contiguous() if old.is_contiguous() else tensor


@attrs.define(eq=False)
class Repairer:
    """Tries repairs on a candidate that runs in PyTorch. The search for the culprit uses it."""

    runner: ModelRunner
    tape: Tape
    checks: list[Check]
    memory_mb: float
    announce: Callable[[], None]
    failure: str | None = None
    """What the last repair raised."""

    def errors(
        self, suspects: Sequence[Suspect], scorer: Scorer, hooks: list[Hook], *, gradients: bool
    ) -> Errors | None:
        """The errors with `suspects` repaired. None if the model cannot run that way."""
        self.announce()
        patcher = _Patcher(self.tape, self.checks, suspects, gradients)
        try:
            with TensorStore(memory_mb=self.memory_mb) as store:
                with self.runner.run(patcher.around, *hooks, gradients=gradients) as run:
                    for number, tensor in zip(self.tape.example, example_tensors(run.example), strict=True):
                        patcher.keep(number, tensor)
                    result, outputs = self._patched(patcher, run.forward())
                    if not gradients:
                        return scorer.errors(outputs.get, None, is_reference=False)
                    run.backward(result, store.put, patcher.weights)
                    return _with_gradients(scorer, outputs, store)
        except Exception as error:  # as where the reference's result has another shape
            self.failure = describe(error)
            return None

    def _patched(self, patcher: _Patcher, result: Any) -> tuple[Any, dict[str, torch.Tensor]]:
        outputs, new = named_outputs(result), {}
        for name, tensor in outputs.items():
            number = self.tape.tapped.outputs.get(name)
            if number is not None and (patch := patcher.outputs.get(self.tape.values[number].root)):
                outputs[name] = new[id(tensor)] = patcher.patched(patch, 0, tensor)
        return map_tensors(result, lambda it: new.get(id(it), it)), outputs


def _with_gradients(scorer: Scorer, outputs: dict[str, torch.Tensor], store: TensorStore) -> Errors:
    """Where a repair has used the reference's weight, that has got the gradient of the candidate's."""
    twins = {it.theirs[0]: _OWN + it.ours[0] for it in scorer.parameters if not it.is_rearranged}

    fused = [it for it in scorer.parameters if it.is_rearranged and any(_OWN + n in store for n in it.ours)]

    def gradient(name: str) -> torch.Tensor | None:
        parts = [store.get(it) for it in (name, twins.get(name, "")) if it in store]
        return parts[0].to(parts[1]) + parts[1] if len(parts) == 2 else next(iter(parts), None)

    errors = scorer.errors(outputs.get, gradient, is_reference=False)
    own = scorer.errors(outputs.get, lambda name: gradient(_OWN + name), is_reference=True) if fused else {}
    for group in fused:
        item = Item("gradient", group.name)
        errors.pop(item, None)
        if all(_OWN + name in store for name in group.ours):  # else the two halves cannot be added up
            errors[item] = own[item]
    return errors


def reads_uninitialised(runner: ModelRunner, tape: Tape) -> TapeCall | None:
    """The first call such as ``torch.empty`` whose contents reach the results when they are NaN."""

    def changes(keys: set[CallKey]) -> bool:
        def hook(call: Call, run: Run) -> Any:
            result = zero_uninitialised(call, run)
            if is_uninitialised(call) and key_of(call) in keys:
                result.detach().fill_(math.nan)
            return result

        with runner.run(hook) as run:
            try:
                outputs = named_outputs(run.forward())
            except Exception:  # it ran with zeros, so it has read the NaN
                return True
            return any(
                is_plain(it)
                and it.is_floating_point()
                and tape.store.has_plain(number)
                and not is_same(it.isnan(), tape.store.get(number).isnan())
                for name, it in outputs.items()
                if (number := tape.tapped.outputs.get(name)) is not None
            )

    calls = tape.uninitialised
    if not calls or not changes({call.key for call in calls}):
        return None
    while len(calls) > 1:
        half = calls[: len(calls) // 2]
        calls = half if changes({call.key for call in half}) else calls[len(half) :]
    return calls[0]
