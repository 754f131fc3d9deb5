"""Keep the call of the first finding, so that a script can be written for it."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, Self

import attrs
import torch

import optap
from optap_plugins.features.nonfinite.classifier import Fault
from optap_plugins.features.nonfinite.values import TensorSnapshot
from optap_plugins.repro import (
    Gradients,
    NotReproducibleError,
    Operators,
    Repro,
    Reproducer,
    Tensors,
    notes_on,
    step_of,
)

_WAITING: ContextVar["FirstFault | None"] = ContextVar("first_fault", default=None)


class FirstFault:
    """Gets the findings of the ``nonfinite`` feature that is attached inside `watching`.

    A finding in backward comes long after its call, whose inputs are kept up to `memory_mb` in all.
    """

    def __init__(self, memory_mb: float = math.inf) -> None:
        self.reproducer: Reproducer | None = None
        self._room = memory_mb * 1e6

    @contextlib.contextmanager
    def watching(self) -> Iterator[Self]:
        token = _WAITING.set(self)
        try:
            yield self
        finally:
            _WAITING.reset(token)

    @staticmethod
    def take() -> "FirstFault | None":
        """The one that waits for a feature. A later feature, as one of the script's own, gets none."""
        found = _WAITING.get()
        _WAITING.set(None)
        return found

    def keeps(self, snapshots: Iterable[TensorSnapshot]) -> bool:
        self._room -= sum(
            it.tensor.nbytes for it in snapshots if it.tensor is not None and not it.is_parameter
        )
        return self.reproducer is None and self._room >= 0

    def note(self, fault: Fault, record: Mapping[str, Any]) -> None:
        if self.reproducer is None:
            with optap.untraced():
                self.reproducer = Reproducer.of(partial(_repros, fault, record["values"], self._room < 0))


def _repros(fault: Fault, values: Mapping[str, Any], is_full: bool, tensors: Tensors) -> list[Repro]:
    call, is_backward = fault.call, fault.gradient is not None
    if fault.kind == "uninitialized":
        raise NotReproducibleError(
            "it depends on what new memory happens to hold, which no script can repeat"
        )
    if fault.kind == "output" or (fault.kind == "gradient" and not call.inputs):
        raise NotReproducibleError("the value comes from code in which no operator was seen")
    arguments = call.intact_arguments()
    incoming = {at: it.tensor for at, it in call.gradients.items() if it.is_intact} if is_backward else {}
    if arguments is None or len(incoming) < is_backward * len(call.gradients):
        raise NotReproducibleError(
            "its inputs were not kept, to save memory. Pass out=, which keeps them all"
            if is_full
            else "one of its inputs is not dense, or has been overwritten since"
        )
    operands = [
        attrs.evolve(tensors.add(it, "x", call.names.get(at, "")), name=f"x{at}")
        for at, it in enumerate(arguments)
    ]
    names = [it.name for it in operands]
    results = [f"v{at}" for at in range(len(call.outputs))]
    device = next((it.device for it in operands if it.device != "cpu"), "cpu")
    step = step_of(call.captured, names, results, device=device, comment=call.address)
    gradients = None
    if fault.gradient is not None:
        weights = (
            tensors.add(it, "g", "the gradient of a result") for it in incoming.values() if it is not None
        )
        gradients = Gradients((names[fault.gradient[0]],), tuple(weights))
        results = [results[at] for at in incoming]
    elif call.in_place and step.written:  # it may return nothing, as an optimizer's operators do
        results, step = list(step.written), attrs.evolve(step, results=(), written=())
    sentences = [values["message"]]
    if fault.kind in ("input", "weight", "gradient"):
        sentences.append("The value is in the file already: it was made before this call.")
    return [
        Repro(
            notes=notes_on(call.address, values["phase"], call.source, *sentences),
            got=Operators(tuple(operands), (step,), tuple(results), gradients),
            nonfinite=_what_is_wrong(
                values["result"], [fault.gradient[1]] if fault.gradient else call.outputs
            ),
        )
    ]


def _what_is_wrong(
    result: Mapping[str, Any], snapshots: list[TensorSnapshot]
) -> Literal["nan", "inf", "posinf"]:
    """Beside a NaN or a positive infinity, minus infinity may be a mask."""
    if result.get("nan") or any(it.has_nan for it in snapshots):
        return "nan"
    is_real = not any(it.dtype.is_complex for it in snapshots)
    return "posinf" if is_real and any(torch.inf in (it.range or ()) for it in snapshots) else "inf"
