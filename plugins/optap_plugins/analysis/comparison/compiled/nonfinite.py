"""NaNs and infinities that only compiled code makes, as records like those of the ``nonfinite`` feature."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from optap.features import load_config
from optap.tracing import Selector
from optap_plugins._torch import is_compiled
from optap_plugins.analysis.comparison.case import Settings
from optap_plugins.analysis.comparison.compiled.compilers import Regions
from optap_plugins.analysis.comparison.compiled.conclusions import what_is_wrong
from optap_plugins.analysis.comparison.compiled.graphs import Stored
from optap_plugins.analysis.comparison.compiled.investigation import Investigation
from optap_plugins.analysis.comparison.compiled.locating import FirstStage
from optap_plugins.analysis.comparison.compiled.repro import reproducer_of
from optap_plugins.analysis.comparison.compiled.trials import Outcome, Phase
from optap_plugins.analysis.comparison.runs.recording import record, run_untapped
from optap_plugins.analysis.comparison.runs.runner import ModelRunner, RunOptions, describe
from optap_plugins.analysis.comparison.runs.tape import Tape
from optap_plugins.capture import TensorStore
from optap_plugins.examples import Example
from optap_plugins.features.nonfinite.values import TensorSnapshot
from optap_plugins.progress import progress_bars
from optap_plugins.repro import Reproducer

MEMORY_MB = 700.0
_ADVICE = "Eager PyTorch is finite here. Keep this code from the compiler with torch.compiler.disable."


@attrs.frozen
class CompiledCheck:
    """What became of the search in compiled code. With no attribute set, that code is finite or is none."""

    finding: dict[str, Any] | None = None
    reproducer: Reproducer | None = None
    unchecked: str | None = None


def located(fault: Outcome, stage: FirstStage | None) -> CompiledCheck:
    call, (_, detail) = fault.group.operators[-1], what_is_wrong(fault, stage)
    inputs = [it.value.load() for it in fault.group.operands if isinstance(it.value, Stored)]
    values = _values(fault.phase, detail, inputs, fault.got or [call.results[0].load()])
    group = [it.address for it in fault.group.operators]
    compiled = {"backend": call.graph.compiler.name, "stage": stage and stage.stage, "group": group}
    values |= {"op": call.op, "source": call.source, "compiled": compiled}
    place = {"address": call.address} | ({"visit": call.visit} if call.visit else {})
    finding = {"step": 0, "feature": "nonfinite", **place, "values": values}
    return CompiledCheck(finding, reproducer_of(fault, stage, detail))


def unlocated(phase: Phase, backend: str, results: Sequence[torch.Tensor], why: str) -> CompiledCheck:
    """For compiled code that is not finite, though none of its operators shows that."""
    values = _values(phase, f"Compiled code gives NaN or infinity where eager does not. {why}", [], results)
    values |= {"op": None, "source": None, "compiled": {"backend": backend, "stage": None, "group": []}}
    return CompiledCheck({"step": 0, "feature": "nonfinite", "address": None, "values": values})


def _values(
    phase: Phase, message: str, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
) -> dict[str, Any]:
    result = min(map(TensorSnapshot, results), key=lambda it: (it.is_finite, not it.has_nan))
    facts = result.describe()
    return {
        "kind": "nan" if result.has_nan or result.is_finite else "overflow",
        "level": "fault",
        "phase": phase,
        "dtype": facts["dtype"],
        "inputs": [TensorSnapshot(it).describe() for it in inputs],
        "result": facts,
        "message": message,
        "advice": _ADVICE,
    }


def check_model(
    model: nn.Module,
    example: Example,
    regions: Regions,
    *,
    loss: Callable[[Any], torch.Tensor] | None,
    select: str | Sequence[str],
    rules: list[str],
) -> CompiledCheck:
    """Run a model compiled, after its tapped run under `regions` has been finite."""
    if not (regions.of() or any(map(is_compiled, model.modules()))):
        return CompiledCheck()
    options = RunOptions(load_config({"rules": rules}), None, loss is not None, loss)
    try:
        with (
            progress_bars() as bars,
            TensorStore(memory_mb=MEMORY_MB) as taped,
            TensorStore(memory_mb=MEMORY_MB) as traced,
            ModelRunner.open(model, example, options) as runner,
        ):
            regions.owner = runner
            record(runner, tape := Tape(taped), bars.advance)
            run_untapped(runner, tape)
            if not regions.of(runner):
                return CompiledCheck()
            settings = Settings(Selector(select), 0.0, False, MEMORY_MB, bars)
            found = Investigation(runner, tape, regions, settings, "finite", traced)
            found.run()
            return _conclusion(found)
    except Exception as error:
        return CompiledCheck(unchecked=f"Compiled code was not checked, as its run failed: {describe(error)}")


def _conclusion(found: Investigation) -> CompiledCheck:
    if found.faults:
        return located(found.faults[0], found.stage)
    # Also where other random numbers or a flipped choice explain it, the compiled run is not finite.
    if not found.hidden and (found.unknown or found.accepted or not found.real.wrong):
        return CompiledCheck(unchecked=found.unknown)
    item, results = next(iter(found.real.wrong)), found.real.results
    number = (results.outputs if item.kind == "result" else results.gradients)[item.name]
    phase: Phase = "forward" if item.kind == "result" else "backward"
    return unlocated(phase, found.compilers[0].name, found.tape.tensors([number]), " ".join(found.notes))
