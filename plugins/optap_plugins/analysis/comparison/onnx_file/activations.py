"""Faults in the rounding of a quantized file's activations, which its float form leaves out."""

from collections.abc import Iterator

from optap_plugins.analysis.comparison.checks.causes import Cause
from optap_plugins.analysis.comparison.onnx_file.blame import Blame, principal
from optap_plugins.analysis.comparison.onnx_file.case import FileCase
from optap_plugins.analysis.comparison.onnx_file.lowering import StaticRange
from optap_plugins.analysis.comparison.onnx_file.segments import Segment, margin_for
from optap_plugins.analysis.comparison.onnx_file.values import without_masks

_MOST_HEADROOM = 16
_MOST_CLIPPED = 0.05  # the relative error of a tensor by clipping alone
_RANGE_ADVICE = "Calibrate again on data like this example, or leave this node out of the quantization."
_KERNEL_ADVICE = (
    "On x86 without VNNI, products of uint8 and int8 saturate: quantize with reduce_range=True or with uint8 "
    "weights. Otherwise check the runtime's version, or try another backend."
)


def unfit_ranges(case: FileCase) -> list[tuple[StaticRange, Blame]]:
    """The static ranges that clip much of the example or are far too wide for it, the worst first."""
    found = []
    for it in case.lowered.ranges:
        if it.value not in case.values or not (tensor := without_masks(case.values.get(it.value))).any():
            continue
        low, high = float(tensor.min()), float(tensor.max())
        clipped = float((tensor.clamp(it.low, it.high) - tensor).norm() / tensor.norm())
        headroom = (it.high - it.low) / (max(high, 0) - min(low, 0))
        excess = max(clipped / _MOST_CLIPPED, headroom / _MOST_HEADROOM)
        if excess > 1 and (segment := _segment_of(case, it)) is not None:
            how = "clips" if clipped > _MOST_CLIPPED else f"is {headroom:.3g} times as wide as"
            detail = (
                f"The scale {it.parameters[0]!r} gives the range {it.low:.3g} to {it.high:.3g}, which {how} "
                f"this example's values from {low:.3g} to {high:.3g}."
            )
            blame = Blame(
                segment, principal(segment)[0], it.node, Cause("precision", detail, _RANGE_ADVICE), rounded=it
            )
            found.append((excess, it, blame))
    return [(it, blame) for _, it, blame in sorted(found, key=lambda it: -it[0])]


def _segment_of(case: FileCase, rounded: StaticRange) -> Segment | None:
    """The one that makes the value which is rounded. For an input, it is the first that reads it."""
    maker = case.lowered.graph.producer(rounded.value)
    makers = (it for it in case.segments if maker in it.nodes)
    readers = (it for it in case.segments if any(node.name == rounded.node.name for node in it.nodes))
    return next(makers, None) or next(readers, None)


def explained_error(case: FileCase, segment: Segment) -> float:
    """The own error that rounding the activations explains in a segment."""
    added = case.checker.added_error(
        segment, case.values.of, case.simulated.of, case.checker.decoded([segment])
    )
    return added * margin_for(case.values.get(segment.match.name).numel())


def wrong_kernels(case: FileCase) -> Iterator[Blame]:
    """The segments whose integer kernels are further off than the same rounding is in floats."""
    for segment in case.segments:
        weights = case.checker.decoded([segment])
        got = case.checker.added_error(segment, case.values.of, case.actual, weights)
        if got > (limit := explained_error(case, segment) + (segment.judgement.explained or 0.0) + 0.01):
            call, node = principal(segment)
            detail = (
                f"The file is right here, but the backend's integer kernel is off by {got:.1e}, where "
                f"rounding the activations explains {limit:.1e}."
            )
            yield Blame(segment, call, node, Cause("kernel", detail, _KERNEL_ADVICE))
