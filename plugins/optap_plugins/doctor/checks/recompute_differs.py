"""The check ``recompute_differs``."""

from typing import Any

import attrs
import torch

from optap.tracing import Call
from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.samples import read, readable, sample
from optap_plugins.features.nonfinite.operators import ALLOCATORS
from optap_plugins.features.training.steps import OptimizerStep

# How far a recomputation may be off, as a share of the norm. With gradients on, torch may take other kernels.
_TOLERANCE = {2: 3e-2, 4: 1e-3, 8: 1e-3}
_RANDOM = ("dropout", "rand", "bernoulli", "normal", "uniform", "multinomial", "rrelu", "gumbel")


@attrs.frozen
class _Recomputed:
    """An operator that has run twice."""

    address: str
    op: str
    source: str | None
    has_gradient: bool
    tolerance: float


def _sample_of(call: Call, output: Any) -> torch.Tensor | None:
    # A counter or a running statistic that is updated in place differs, and is not what backward uses.
    is_state = (
        call.in_place and not any(one.requires_grad for one in call.tensors) and call.op.startswith("add")
    )
    values = None if is_state or call.op in ALLOCATORS else readable(output)
    return None if values is None else sample(values)


class RecomputeDiffers:
    """Finds a checkpointed block whose recomputation is not its forward pass, which makes gradients wrong."""

    needs = "activation checkpointing"

    def __init__(self) -> None:
        self._has_checkpoints = False  # samples are kept only once a recomputation has been seen
        self._distances: list[tuple[_Recomputed, torch.Tensor]] = []
        self._is_done = False

    def on_operator(self, context: CheckContext, call: Call, output: Any) -> None:
        if (self._has_checkpoints or context.age == 0) and not self._is_done:
            call.memory[self] = _sample_of(call, output)

    def on_recomputation(self, context: CheckContext, call: Call, output: Any) -> None:
        self._has_checkpoints = True
        first = call.memory.get(self)
        if first is None or (again := _sample_of(call, output)) is None:
            return
        if again.shape == first.shape:
            old, new = (one.float().nan_to_num(0, 0, 0).clamp(-1e15, 1e15) for one in (first, again))
            distance = (new - old).norm() / torch.maximum(old.norm(), new.norm()).clamp(min=1e-30)
        else:
            distance = torch.ones((), device=again.device)
        has_gradient = isinstance(output, torch.Tensor) and output.requires_grad
        tolerance = _TOLERANCE.get(again.itemsize, 0.0)
        self._distances.append(
            (_Recomputed(call.address, call.op, call.source, has_gradient, tolerance), distance)
        )

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        self.end_step(context)

    def end_step(self, context: CheckContext) -> None:
        if not self._distances:
            return context.skip_until_inspected()
        context.note_checked()
        calls, self._distances = self._distances, []
        distances = read({place: distance for place, (_, distance) in enumerate(calls)})
        differing = [
            (one, distances[at]) for at, (one, _) in enumerate(calls) if distances[at] > one.tolerance
        ]
        if self._is_done or not any(one.has_gradient for one, _ in differing):
            return
        self._is_done, (first, distance) = True, differing[0]
        if any(word in first.op for word in _RANDOM):
            advice = (
                "Leave preserve_rng_state on, and draw from torch's default generator inside a checkpoint."
            )
        else:
            advice = (
                "It reads something that changes between the forward and the backward pass, "
                "such as a counter, "
                "a cache or a random number of Python's. Compute that outside the checkpoint, and pass it in."
            )
        context.report(
            "When the checkpoint is recomputed, "
            f"the result of {first.address} is off by {distance:.0%} of its "
            "norm, so the gradients are those of another function than the loss.",
            level="fault",
            advice=advice,
            address=first.address,
            source=first.source,
            details={"distance": distance},
        )
