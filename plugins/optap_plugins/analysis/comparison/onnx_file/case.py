"""The runs of a file beside the reference's, and the checks of its segments."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import attrs
import torch
from onnx import TensorProto

from optap.runtime import BackendError
from optap_plugins.analysis.comparison.case import Settings, Side
from optap_plugins.analysis.comparison.checks.judging import floor_of
from optap_plugins.analysis.comparison.experiments.noise import Noise, Rounding
from optap_plugins.analysis.comparison.experiments.scores import Errors, Scorer
from optap_plugins.analysis.comparison.onnx_file import binding, constants
from optap_plugins.analysis.comparison.onnx_file.graph import Graph
from optap_plugins.analysis.comparison.onnx_file.linking import Linker
from optap_plugins.analysis.comparison.onnx_file.lowering import Lowered, lower
from optap_plugins.analysis.comparison.onnx_file.outputs import pair_outputs
from optap_plugins.analysis.comparison.onnx_file.reference import replayed, varying_values
from optap_plugins.analysis.comparison.onnx_file.running import GraphRunner, Tensors, exposable
from optap_plugins.analysis.comparison.onnx_file.segments import Checker, Reader, Segment
from optap_plugins.analysis.comparison.onnx_file.values import GraphValues, Match
from optap_plugins.analysis.comparison.runs.tape import Results, Tape, coarsest, unit
from optap_plugins.capture import TensorStore

_NARROW: dict[int, torch.dtype] = {TensorProto.FLOAT16: torch.float16, TensorProto.BFLOAT16: torch.bfloat16}
_PRECISIONS = {"float16": torch.float16, "bfloat16": torch.bfloat16, "tf32": torch.float16}
_CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "clip", "hardtanh"})


@attrs.define(eq=False, slots=False)
class FileRun:
    """The file as it is, run once on the example. `run_file` makes it."""

    path: Path
    graph: Graph
    runner: GraphRunner
    feeds: Tensors
    results: Tensors
    outputs: dict[str, str]
    """For each result of the reference that is compared, the file's output."""
    notes: list[str]
    doubt: str | None
    """Why the outputs that are not compared forbid an all-clear."""

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest dtype of its weights and its inputs, or that the backend computes in."""
        found = [it.dtype for it in (*self.feeds.values(), *self.results.values())]
        for stored in self.graph.initializers.values():
            if isinstance(stored, torch.Tensor):
                found.append(stored.dtype)
            elif stored.data_type in _NARROW and math.prod(stored.dims) > 1:
                found.append(_NARROW[stored.data_type])
        return coarsest([*found, *filter(None, [_PRECISIONS.get(self.runner.precision or "")])])


def run_file(path: Path, graph: Graph, runner: GraphRunner, ours: Side) -> FileRun:
    """Where no name says which tensor is which input, the results do."""
    assert ours.runner is not None
    given, tape = binding.example_values(ours.runner.model, ours.runner.example), ours.tape
    expected = {
        name: tape.store.get(it) for name, it in tape.tapped.outputs.items() if tape.store.has_plain(it)
    }
    best: tuple[float, FileRun] | None = None
    failure = None
    for names in binding.bindings(graph, given, path):
        feeds = binding.feeds_of(graph, given, names)
        try:
            results = runner.run(graph, feeds)
        except BackendError as error:
            failure = failure or error
            continue
        pairs = pair_outputs(tape, graph, expected, results)
        outputs = pairs.names
        size = max((binding.error_of(results[b], expected[a]) for a, b in outputs.items()), default=math.inf)
        if best is None or size < best[0] / 2:
            notes = [
                f"The file's inputs were taken as {', '.join(f'{a} = {b}' for a, b in names.items())}."
            ] * bool(best)
            if unused := [name for name, it in given.items() if it.dim() and name not in names.values()]:
                notes.append(f"The file has no input for the example's {', '.join(unused[:5])}.")
            best = (
                size,
                FileRun(path, graph, runner, feeds, results, outputs, [*notes, *pairs.notes], pairs.doubt),
            )
        if size < 1e-4:
            break
    if best is None:
        assert failure is not None
        raise BackendError(f"{path}: {failure}") from failure.__cause__
    return best[1]


@attrs.define(eq=False, slots=False)
class FileCase:
    """What is known of one comparison with a file. `check` fills it, for a `FileVerdict`."""

    ours: Side
    file: FileRun
    settings: Settings
    store: TensorStore
    segments: list[Segment] = attrs.Factory(list)
    failure: str | None = None
    """Why the file's values could not be seen. Then there are no segments."""
    lowered: Lowered = attrs.field(init=False)
    values: GraphValues = attrs.field(init=False)
    """Those of the float form."""
    checker: Checker = attrs.field(init=False)
    dithered: GraphValues | None = None
    """A run of the float form in which the quantized constants that have no pair are moved by half a step."""

    @property
    def reference(self) -> Tape:
        return self.ours.tape

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest dtype that either side declares."""
        return coarsest([self.file.dtype, *filter(None, [self.reference.dtype])])

    def check(self) -> None:
        reference, bars = self.reference, self.settings.bars
        self.lowered = lowered = self.lower(lambda _: False)
        bars.stage("Running the file with its values exposed", None)
        try:
            self.values = self._run(lowered.graph, exposable(lowered.graph), "float/")
        except BackendError as error:
            self.failure = str(error)
            return
        varying = varying_values(reference)
        quantized = constants.constants_of(lowered, lowered.graph.nodes, only_quantized=True)
        weights = constants.weights_of(reference, reference.calls, varying, folded=None) if quantized else []
        pairs = constants.pair_weights(
            [it for it in weights if it.tensor.squeeze().dim() > 1], quantized, shared=True
        )
        decoded = constants.substitutes(reference, [it for it in pairs if it.rough_error < 0.6])
        exact = max(2 * floor_of(self.dtype), 2e-5 * lowered.is_quantized)
        close = max(20 * unit(self.dtype), 0.02 if lowered.is_quantized or lowered.unread else 1e-4)
        bars.stage("Pairing values", len(reference.calls))
        with TensorStore(memory_mb=self.settings.memory_mb) as store:
            linker = Linker(reference, self.values, decoded, lowered.codes, exact, close, store, bars.advance)
            linker.run(dict(map(self._result_match, self.file.outputs.items())))
            self.checker = Checker(reference, lowered, linker.links, varying, self.dtype, close / 10)
            self.segments = [self.checker.segment(linker, number) for number in sorted(linker.links)]
        if unpaired := {name for it in self.segments for name in it.unpaired}:
            self.dithered = self._run(lowered.dithered(sorted(unpaired)), self._linked_names(), "dithered/")
        bars.stage("Checking operators", len(self.segments))
        for segment in self.segments:
            segment.judgement = self.checker.check(segment, self.values, self.dithered)
            bars.advance()

    def lower(self, rounds: Callable[[str], bool]) -> Lowered:
        ops = {it.op.removesuffix("_") for it in self.reference.calls}
        bounds = {0.0} if ops & {"relu", "relu6"} else set()
        bounds |= {6.0} if "relu6" in ops else set()
        for call in (it for it in self.reference.calls if it.op.removesuffix("_") in _CLAMPS):
            bounds |= {float(it) for it in call.options.values() if type(it) in (int, float)}  # type: ignore[arg-type]
        return lower(self.file.graph, sorted(bounds), rounds=rounds)

    def _result_match(self, names: tuple[str, str]) -> tuple[int, Match]:
        number = self.reference.tapped.outputs[names[0]]
        got = binding.shaped_like(self.values.get(names[1]), self.reference.store.get(number))
        return number, Match(names[1], None, tuple(got.shape), got.is_complex())

    def _linked_names(self) -> list[str]:
        return [*(it.match.name for it in self.segments), *self.file.outputs.values()]

    def _run(self, graph: Graph, names: Iterable[str], prefix: str) -> GraphValues:
        inputs = [it.name for it in graph.inputs]
        tensors = self.file.runner.values(
            graph, self.file.feeds, [*names, *(it for it in graph.outputs if it in inputs)]
        )
        return GraphValues(graph, self.store, tensors, prefix)

    @functools.cached_property
    def simulated(self) -> GraphValues:
        """A run of the form that rounds the activations as the file says, and computes in floats."""
        if not self.lowered.is_quantized:
            return self.values
        return self._run(self.lower(lambda _: True).graph, self._linked_names(), "simulated/")

    def name_in_file(self, name: str) -> str | None:
        """That of a value of the float form, if the file has the same value."""
        graph = self.file.graph
        copies = [it.outputs[0] for it in self.lowered.graph.readers.get(name, ()) if it.op == "Identity"]
        return next(
            (it for it in (name, *copies) if it in graph.places and it not in self.lowered.codes), None
        )

    @functools.cached_property
    def actual(self) -> Reader:
        """The linked values as the file's own nodes compute them."""
        if not self.lowered.is_quantized:
            return self.values.of
        stored = self.lowered.stored_as
        names = {it: stored[it][0] if it in stored else self.name_in_file(it) for it in self._linked_names()}
        values = self._run(self.file.graph, filter(None, names.values()), "actual/")

        def read(match: Match) -> torch.Tensor:
            if (name := names[match.name]) is None:
                return self.simulated.of(match)
            tensor = values.get(name)
            if match.name in stored:
                _, scale, zero = stored[match.name]
                tensor = (tensor.float() - zero) * scale
            return match.laid_out(tensor)

        return read

    def errors(self, read: Callable[[str], torch.Tensor], target: Results | None = None) -> Errors:
        """Those of one run's outputs. The default `target` is the reference's tapped run."""
        target = target or self.reference.tapped
        right = {b: self.reference.store.get(target.outputs[a]) for a, b in self.file.outputs.items()}
        scorer = Scorer(self.reference, target, self.file.outputs, [])
        scorer.sizes, scorer.dtypes = self.scorer.sizes, self.scorer.dtypes
        return scorer.errors(
            lambda name: binding.shaped_like(read(name), right[name]), None, is_reference=False
        )

    def unpadded_error(self) -> float:
        """The largest error of a result at the positions that an input of zeros and ones keeps."""
        masks = [it.bool() for it in self.file.feeds.values() if _is_padding_mask(it)]
        errors = []
        for ours, theirs in self.file.outputs.items():
            right = self.reference.store.get(self.reference.tapped.outputs[ours]).cpu()
            got = binding.shaped_like(self.file.results[theirs], right)
            fitting = [it for it in masks if it.shape == right.shape[:2] and got.shape == right.shape]
            errors.append(
                binding.error_of(got[fitting[0]], right[fitting[0]])
                if fitting
                else binding.error_of(got, right)
            )
        return max(errors)

    @functools.cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.reference, self.reference.tapped, self.file.outputs, [])

    @functools.cached_property
    def noise(self) -> Noise:
        """What rounding every weight and result to `dtype` does to the reference's results."""
        assert self.ours.runner is not None
        tape, activations = self.reference, self.reference.activations()
        roundings = {}
        for call in (it for it in tape.calls if it.computes or it.op == "embedding"):
            rounded = {
                place: self.dtype
                for place, number in enumerate(call.inputs)
                if unit(self.dtype) > unit(tape.values[number].dtype) > 0
                and not (call.in_place and place == 0)
            }
            roundings[call.key] = Rounding(rounded, self.dtype, call.outputs[0] in activations)
        announce = functools.partial(self.settings.bars.stage, "Measuring the noise", None)
        return Noise(
            self.ours.runner, self.scorer, [], self.dtype, [], self.settings.memory_mb, announce, roundings
        )

    @functools.cached_property
    def flipped(self) -> list[Segment]:
        """The indices and booleans that rounding has flipped. After a failed check, a fault may have."""
        return [
            it
            for it in itertools.takewhile(lambda it: not it.fails, self.segments)
            if not self.reference.values[it.number].is_float and it.judgement.passed
            if not torch.equal(
                self.values.of(it.match).long(), self.reference.store.get(it.number).cpu().long()
            )
        ]

    @functools.cached_property
    def target(self) -> Results:
        """What the float form must give: the reference's results with the file's weights and choices."""
        tape, weights = self.reference, self.checker.decoded(self.segments)
        chosen = {it.number: self.values.of(it.match).to(tape.values[it.number].dtype) for it in self.flipped}
        last_use, changed = (
            {number: call for call in tape.calls for number in call.inputs},
            dict[int, torch.Tensor](),
        )
        for call in tape.calls if weights or chosen else ():
            given = {n: it for n in call.inputs if (it := weights.get((call, n), changed.get(n))) is not None}
            changed |= zip(
                call.outputs, (replayed(tape, call, given.get) if given else None) or (), strict=False
            )
            changed |= {number: chosen[number] for number in call.outputs if number in chosen}
            for number in given:
                if last_use[number] is call and number not in tape.tapped.outputs.values():
                    changed.pop(number, None)
        outputs = tape.tapped.outputs
        return Results(
            {name: tape.keep(changed[n], "unseen") if n in changed else n for name, n in outputs.items()}
        )


def _is_padding_mask(tensor: torch.Tensor) -> bool:
    """The longest row of a batch has no padding, which tells a mask from the types of tokens."""
    return tensor.dim() == 2 and bool(((tensor == 0) | (tensor == 1)).all() and tensor.bool().all(1).any())
