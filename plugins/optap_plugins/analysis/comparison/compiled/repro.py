"""Describe a compiled culprit to the writer of stand-alone scripts."""

from typing import Any

import attrs
import torch
from torch.fx.node import map_aggregate

from optap_plugins.analysis.comparison.compiled.graphs import Mode, NodeCall, Stored
from optap_plugins.analysis.comparison.compiled.groups import Group, Operand
from optap_plugins.analysis.comparison.compiled.locating import FirstStage
from optap_plugins.analysis.comparison.compiled.trials import Outcome
from optap_plugins.repro import (
    Compiled,
    Gradients,
    Input,
    Operators,
    Repro,
    Reproducer,
    Step,
    Tensors,
    Variable,
    notes_on,
    steps_of_graph,
)


def reproducer_of(fault: Outcome, stage: FirstStage | None, detail: str) -> Reproducer:
    if stage is not None and stage.stage == "dynamo":
        return Reproducer("Dynamo traces the model's own code wrongly, so it takes that code")
    if fault.failure == "distribution":
        return Reproducer("a script compares numbers, and this fault is in the distribution of random ones")
    group, last = fault.group, fault.group.operators[-1]

    def build(tensors: Tensors) -> list[Repro]:
        eager = _operators(group, tensors, backward=fault.phase == "backward")
        got = Compiled.of(eager, dynamic=group.is_dynamic, **group.graph.compiler.arguments)
        notes = notes_on(last.address, fault.phase, last.source, detail)
        plain = Repro(
            notes=notes,
            got=got,
            expected=eager,
            dtype=None if fault.failure == "bits" else group.dtype,
            any_size=True,
        )
        if fault.failure != "error":
            return [plain]
        return [attrs.evolve(plain, expected=eager.in_dtype(torch.float64), control=eager), plain]

    return Reproducer.of(build)


def _operators(group: Group, tensors: Tensors, *, backward: bool) -> Operators:
    inputs: dict[str, Input] = {}
    leaves: dict[str, None] = {}

    def variable(leaf: Any) -> Any:
        if not isinstance(leaf, Operand):
            return leaf
        if not isinstance(stored := leaf.value, Stored):
            return stored
        given = tensors.add(stored.load(), "w" if stored.is_parameter else "x")
        inputs[given.name] = given
        if stored.requires_grad:
            leaves[given.name] = None
        return Variable(given.name)

    values = {node: map_aggregate(value, variable) for node, value in group.values.items()}
    steps = steps_of_graph([it.node for it in group.calls], values)
    results = [
        (name, call.gradients.get(place))
        for _, call in group.returned
        for place, name in enumerate(_result_names(call, steps[call.node]))
        if not backward or place in call.gradients
    ]
    weights = tuple(tensors.add(it.load(), "g") for _, it in results if backward and it is not None)
    return Operators(
        tuple(inputs.values()),
        tuple(_finished(steps[it.node], it, values) for it in group.calls),
        tuple(name for name, _ in results),
        Gradients(tuple(leaves), weights) if backward else None,
        is_random=group.is_random,
    )


def _result_names(call: NodeCall, step: Step) -> list[str]:
    if isinstance(call.node.meta.get("example_value"), tuple | list):
        return [f"{step.results[0]}[{place}]" for place in range(len(call.results))]
    return [step.results[0]]


def _finished(step: Step, call: NodeCall, values: dict[torch.fx.Node, Any]) -> Step:
    """With its address and its mode. It writes to a copy of an input, which all programs share."""
    written = [it.name for node in call.written if isinstance(it := values.get(node), Variable)]
    return attrs.evolve(
        step,
        function="torch.Tensor.__setitem__" if call.op == "setitem" else step.function,
        comment=call.address,
        contexts=_contexts(call.mode),
        written=tuple(written),
        is_cast=call.op in ("to", "type", "type_as") and call.results[0].dtype.is_floating_point,
    )


def _contexts(mode: Mode) -> tuple[str, ...]:
    return tuple(f"torch.autocast({kind!r}, {dtype})" for kind, dtype in mode.autocast)
