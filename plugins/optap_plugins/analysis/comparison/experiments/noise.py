"""How much rounding alone changes the results: runs of the reference that round as the candidate does."""

import math
from collections.abc import Callable
from typing import Any

import attrs
import torch

from optap.tracing import Call, Run, map_tensors
from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.analysis.comparison.checks.judging import floor_of
from optap_plugins.analysis.comparison.checks.quantized_calls import QuantizedCall
from optap_plugins.analysis.comparison.checks.replay import perturbed, rounded
from optap_plugins.analysis.comparison.experiments.scores import Errors, Item, Scorer
from optap_plugins.analysis.comparison.runs.inputs_outputs import named_outputs
from optap_plugins.analysis.comparison.runs.runner import Hook, ModelRunner, describe, zero_uninitialised
from optap_plugins.analysis.comparison.runs.shortcuts import is_product, slack_of
from optap_plugins.analysis.comparison.runs.tape import CallKey, Tape, coarsest, is_narrow, key_of, unit
from optap_plugins.capture import TensorStore
from optap_plugins.capture.tensors import is_plain

_MOST_SAMPLES = 4
_MOSTLY_NOISE = 0.3
_MARGINS = {"result": 2.0, "gradient": 2.5}
_BEYOND_DOUBT = 4.0  # times the limit, which no further sample would raise as far


@attrs.frozen
class Rounding:
    """What the candidate rounds at one of the reference's calls."""

    inputs: dict[int, torch.dtype]
    results: torch.dtype
    varies: bool
    """It works on activations. Positions and masks round the same way in every run."""
    quantized: QuantizedCall | None = None


def _roundings(reference: Tape, checks: list[Check], declared: torch.dtype) -> dict[CallKey, Rounding]:
    """A dtype that is coarser than the `declared` one is a fault, and no part of the noise."""

    def allowed(dtype: torch.dtype) -> torch.dtype:
        return dtype if unit(dtype) <= unit(declared) else declared

    activations, found = reference.activations(), {}
    results: dict[int, torch.dtype] = {}
    for check in checks:
        replay = check.replay
        for call in replay.calls:
            if not call.computes and call.key not in replay.quantized:
                continue
            inputs = {}
            for place, number in enumerate(call.inputs):
                given, value = (
                    replay.inputs.get(place if replay.by_place else number),
                    reference.values[number],
                )
                if given is not None and value.is_float and not (place == 0 and call.in_place):
                    dtype = allowed(given.narrowest)
                    if unit(dtype) > unit(results.get(value.root, value.dtype)):
                        inputs[place] = dtype
            dtype = allowed(replay.working or coarsest(replay.dtypes))
            if replay.last is not None and not set(call.outputs).isdisjoint(replay.outputs):
                dtype = allowed(replay.last)
            results.update(dict.fromkeys(call.outputs, dtype))
            found[call.key] = Rounding(
                inputs, dtype, call.outputs[0] in activations, replay.quantized.get(call.key)
            )
    return found


def _slacks(reference: Tape, checks: list[Check]) -> dict[CallKey, float]:
    """For the reference's products, the change of their factors that stands for either side's shortcuts."""
    slacks = {call.key: slack_of(reference, [call]) for call in reference.calls if call.shortcut}
    for check in checks:
        if check.replay.slack:
            slacks |= {call.key: check.replay.slack for call in filter(is_product, check.replay.calls)}
    return slacks


class Noise:
    """Samples the rounding noise of the results, as often as it takes to tell an error from it."""

    def __init__(
        self,
        runner: ModelRunner,
        scorer: Scorer,
        checks: list[Check],
        declared: torch.dtype,
        hooks: list[Hook],
        memory_mb: float,
        announce: Callable[[], None],
        roundings: dict[CallKey, Rounding] | None = None,
    ) -> None:
        """The `roundings` follow from the `checks`, unless they are given."""
        self._runner, self._scorer, self._hooks, self._memory_mb = runner, scorer, hooks, memory_mb
        self._checks, self._declared, self._announce = checks, declared, announce
        self._roundings = roundings
        self._samples = 0
        self._largest: Errors = {}
        self.failure: str | None = None
        """Why no sample could be taken."""
        self.has_stray_casts = False
        """Then a result that is coarser than the declared dtype is no excuse for its own error."""

    def limit(self, item: Item) -> float:
        """The largest error that rounding explains, by the samples so far."""
        return max(self._floor(item), self._margin(item) * self._largest.get(item, 0.0))

    def is_worth_repairing(self, item: Item, error: float) -> bool:
        """Whether an error is beyond the noise. That of quantized layers does not count: a repair ends it."""
        is_quantized = any(check.replay.quantized for check in self._checks)
        return not error <= (self._floor(item) if is_quantized else self.limit(item))

    def _margin(self, item: Item) -> float:
        # A few elements can be unlucky all at once.
        return _MARGINS[item.kind] + 8 / math.sqrt(max(self._scorer.sizes[item], 1))

    def _floor(self, item: Item) -> float:
        dtype = self._scorer.dtypes[item]
        if self.has_stray_casts:
            dtype = min(dtype, self._declared, key=unit)
        return 0.4 * self._margin(item) * unit(dtype) if is_narrow(dtype) else 4 * floor_of(dtype)

    def drowns(self, item: Item) -> bool:
        """Whether the reference's own value is mostly noise, as where its terms cancel."""
        return self._largest.get(item, 0.0) > _MOSTLY_NOISE

    def exceeding(self, errors: Errors) -> Errors:
        """Those of `errors` that rounding does not explain, each as a multiple of its limit."""
        while True:
            found = {
                item: error / self.limit(item)
                for item, error in errors.items()
                if not error <= self.limit(item)
            }
            is_clear = any(
                it == math.inf or (it > _BEYOND_DOUBT and self._samples and self._scorer.sizes[item] >= 64)
                for item, it in found.items()
            )
            if not found or (is_clear and self._samples) or self._samples >= _MOST_SAMPLES or self.failure:
                return found
            self.sample()

    def sample(self) -> None:
        """Run the reference once more, with new noise."""
        self._announce()
        if self._roundings is None:
            self._roundings = _roundings(self._scorer.reference, self._checks, self._declared)
        generator = torch.Generator().manual_seed(self._samples)
        self._samples += 1
        roundings, gradients = self._roundings, self._runner.options.gradients
        slacks = _slacks(self._scorer.reference, self._checks)

        def hook(call: Call, run: Run) -> Any:
            if (rounding := roundings.get(key_of(call))) is None:
                return zero_uninitialised(call, run)
            # A checkpoint must give the same values when it is recomputed.
            seed = call.memory.setdefault(
                "seed", int(torch.randint(1 << 62, (), generator=generator, device="cpu"))
            )
            own = torch.Generator().manual_seed(seed)
            if slack := slacks.get(key_of(call)):
                _perturb_factors(call, slack, own)
            return _run_rounded(call, run, rounding, own, self._samples == 1)

        try:
            with TensorStore(memory_mb=self._memory_mb) as store:
                with self._runner.run(hook, *self._hooks, gradients=gradients) as run:
                    result = run.forward()
                    if gradients:
                        run.backward(result, store.put)
                    errors = self._scorer.errors(
                        named_outputs(result).get,
                        (lambda name: store.get(name) if name in store else None) if gradients else None,
                        is_reference=True,
                    )
        except Exception as raised:  # the verdict says that the noise is unknown
            self.failure = describe(raised)
            return
        for item, error in errors.items():
            if math.isfinite(error):  # a NaN is never mere noise
                self._largest[item] = max(self._largest.get(item, 0.0), error)


def _perturb_factors(call: Call, size: float, generator: torch.Generator) -> None:
    written = call.tensors[0] if call.in_place else call.kwargs.get("out")
    call.args, call.kwargs = map_tensors(
        (call.args, call.kwargs),
        lambda it: perturbed(it, size, generator) if it is not written and is_plain(it) else it,
    )


def _run_rounded(call: Call, run: Run, rounding: Rounding, generator: torch.Generator, is_first: bool) -> Any:
    if rounding.quantized is not None:
        variant = int(torch.randint(1, 1000, (), generator=generator, device="cpu"))
        operands = iter(rounding.quantized.operands(call.tensors, variant))
        call.args, call.kwargs = map_tensors((call.args, call.kwargs), lambda _: next(operands))
    if rounding.inputs:
        tensors = call.tensors
        dtypes = {id(tensors[at]): dtype for at, dtype in rounding.inputs.items() if at < len(tensors)}
        call.args, call.kwargs = map_tensors(
            (call.args, call.kwargs),
            lambda it: rounded(it, dtypes[id(it)]) if id(it) in dtypes and is_plain(it) else it,
        )

    def noisy(tensor: torch.Tensor) -> torch.Tensor:
        if not is_plain(tensor):
            return tensor
        dtype = coarsest((rounding.results, tensor.dtype))
        # In roundings. Where the reference has more digits, the rounding itself is the noise. Else this
        # stands for another kernel, which in 32 bits rounds many times.
        size = 4.0 if not is_narrow(dtype) else 1.0 if dtype == tensor.dtype else 0.0 if is_first else 0.5
        return rounded(perturbed(tensor, size * unit(dtype) * rounding.varies, generator), dtype)

    result = run()
    given = set(map(id, call.tensors))  # dropout in evaluation returns its input
    return map_tensors(result, lambda it: it if id(it) in given else noisy(it))
