"""The script for a culprit in a file: its nodes in the runtime, against the reference's calls."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import attrs
import onnx
import torch
from onnx import helper

from optap_plugins.analysis.comparison.onnx_file.blame import Blame, where
from optap_plugins.analysis.comparison.onnx_file.case import FileCase
from optap_plugins.analysis.comparison.onnx_file.lowering import StaticRange
from optap_plugins.analysis.comparison.onnx_file.segments import Segment
from optap_plugins.analysis.comparison.onnx_file.values import GraphValues, Match, without_masks
from optap_plugins.analysis.comparison.repro.programs import TapeProgram
from optap_plugins.analysis.comparison.repro.runtime import Starts
from optap_plugins.analysis.comparison.repro.suspects import against_reference
from optap_plugins.analysis.comparison.runs.tape import Tape
from optap_plugins.capture import TensorStore
from optap_plugins.repro import (
    NotReproducibleError,
    OnnxNodes,
    Operators,
    Repro,
    Reproducer,
    Tensors,
    notes_on,
)

_FLOAT_FORM = (
    "The quantized nodes are written in floats here, since their rounding would hide the difference."
)
_FLOAT_FORM_NOISE = 1e-4


def reproducer_of(case: FileCase, blame: Blame) -> Reproducer:
    return Reproducer.of(partial(_repros, case, blame))


def _repros(case: FileCase, blame: Blame, tensors: Tensors) -> list[Repro]:
    segment, call, reason = blame.segment, blame.call, blame.cause.reason
    notes = notes_on(call.address, "forward", call.source, blame.cause.detail, where(segment, blame.node))
    if blame.rounded is not None:
        return [_of_range(case, blame.rounded, notes, tensors)]
    expected, noise = _expected(case, segment, tensors), 0.0
    graph = case.lowered.graph
    name_of: Callable[[str], str | None] = str
    if reason == "kernel":
        graph, name_of = case.file.graph, case.name_in_file
        # What the same rounding gives in floats is no fault.
        right = case.checker.expected(segment, case.simulated.of, case.checker.decoded([segment]))
        noise = 0.0 if right is None else _largest_error(case.simulated.of(segment.match), right)
    elif case.lowered.is_quantized:
        notes, noise = (*notes, _FLOAT_FORM), _FLOAT_FORM_NOISE
    if (output := name_of(segment.match.name)) is None:
        raise NotReproducibleError("the file has the result of that node only as integer codes")
    shown: dict[str, tuple[Callable[[], torch.Tensor], str]] = {
        name: (tensor.clone, name) for name, tensor in case.file.feeds.items()
    }
    for it in case.segments:
        if it.number < segment.number and (name := name_of(it.match.name)) not in (None, output):
            shown[name] = partial(case.values.get, it.match.name), f"from {it.calls[-1].address}"
    nodes = [it.proto for it in graph.nodes]
    got = _program(case, nodes, Starts(tensors, shown), output, tensors, graph.constant)
    if reason == "bits":
        return [Repro(notes=notes, got=got, expected=expected)]
    found = [attrs.evolve(it, noise=noise) for it in against_reference(notes, expected, got, case.dtype)]
    # The healthy twin would overflow too.
    return [attrs.evolve(it, control=None) for it in found] if reason == "overflow" else found


def _program(
    case: FileCase,
    nodes: Sequence[onnx.NodeProto],
    starts: Starts,
    output: str,
    tensors: Tensors,
    constant: Callable[[str], torch.Tensor | None],
) -> OnnxNodes:
    if (runner := case.file.runner.script_runner) is None:
        raise NotReproducibleError(
            f"the backend {case.file.runner.name} does not say how a script would run its graph"
        )
    model = onnx.ModelProto(opset_import=case.file.graph.header.opset_import)
    model.graph.node.extend(nodes)
    return OnnxNodes.between(model, starts, [output], tensors, runner, constant)


def _expected(case: FileCase, segment: Segment, tensors: Tensors) -> Operators:
    """The reference's calls, on the file's tensors and with the result in the file's layout."""
    links, weights = case.checker.links, case.checker.decoded([segment])
    replay = case.checker.replay(segment, case.values.of, weights)
    program, theirs = TapeProgram(case.reference, tensors, "reference"), Tape(TensorStore())
    decoded: Mapping[int, torch.Tensor] = {number: it for (_, number), it in weights.items()}
    for number in replay.inputs:
        if number in links:
            match = links[number].match
            name = program.read(number, (theirs, theirs.keep(case.values.get(match.name), "op")))
            program.names[number] = _laid_out(program, name, match, case.values)
        elif number in decoded:
            root = case.reference.root(number)
            program.read(number, (theirs, theirs.keep(decoded[number], "parameter", name=root.name)))
    program.add_all(replay.calls)
    match, like = segment.match, case.values.get(segment.match.name)
    name = program.variable(segment.number)
    if match.order is not None:
        name = program.apply("reshape", name, tuple(like.squeeze().permute(match.order).shape))
        name = program.apply("permute", name, tuple(map(match.order.index, range(len(match.order)))))
    if match.order is not None or match.shape != like.shape:
        name = program.apply("reshape", name, tuple(like.shape), comment="as the file has it")
    return program.operators([name])


def _laid_out(program: TapeProgram, name: str, match: Match, values: GraphValues) -> str:
    if match.order is not None:
        name = program.apply("permute", program.apply("squeeze", name), match.order)
    is_same = match.order is None and match.shape == values.get(match.name).shape
    return name if is_same else program.apply("reshape", name, match.shape, comment="as the model has it")


def _of_range(case: FileCase, rounded: StaticRange, notes: tuple[str, ...], tensors: Tensors) -> Repro:
    """A value that is quantized and decoded again, against itself."""
    tensor, theirs = case.values.get(rounded.value), Tape(TensorStore())
    program = TapeProgram(theirs, tensors, "reference")
    expected = program.operators([program.apply("clone", program.read(theirs.keep(tensor, "op")))])
    nodes = [
        helper.make_node("QuantizeLinear", ["value", *rounded.parameters], ["codes"], rounded.node.name),
        helper.make_node("DequantizeLinear", ["codes", *rounded.parameters], ["decoded"]),
    ]
    starts = Starts(tensors, {"value": (lambda: tensor, "")})
    got = _program(case, nodes, starts, "decoded", tensors, case.file.graph.constant)
    plain = without_masks(tensor)
    half_step = float(plain.max() - plain.min()) / 255 / 2  # in a range that fits
    noise = half_step / float(plain.abs().mean())
    return Repro(notes=notes, got=got, expected=expected, dtype=tensor.dtype, noise=noise)


def _largest_error(got: torch.Tensor, right: torch.Tensor) -> float:
    """As a script measures it."""
    return float(((got - right).abs() / (right.abs() + right.abs().mean())).max())
