"""The program of an offloaded candidate: the nodes of its graph that a check covers."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from optap.provisional import compiled_call
from optap.runtime import Offloaded
from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.examples import Example, split_example
from optap_plugins.repro import Input, NotReproducibleError, OnnxNodes, Program, Tensors


class Starts(Mapping[str, Input]):
    """The values of a graph that the runtime has shown. Only those that a node reads go into the file."""

    def __init__(self, tensors: Tensors, shown: dict[str, tuple[Callable[[], torch.Tensor], str]]) -> None:
        self._tensors, self._shown = tensors, shown

    def __getitem__(self, name: str) -> Input:
        load, comment = self._shown[name]
        return self._tensors.add(load(), "x", comment)

    def __contains__(self, name: object) -> bool:
        return name in self._shown

    def __iter__(self) -> Iterator[str]:
        return iter(self._shown)

    def __len__(self) -> int:
        return len(self._shown)


def runtime_program(module: Offloaded, example: Example, check: Check, tensors: Tensors) -> Program:
    """It starts from the nearest values that the runtime has shown, and gives those that `check` judged."""
    executable, call, inputs = compiled_call(module, *split_example(example))
    graph, runner = getattr(executable, "graph", None), getattr(executable, "script_runner", None)
    if graph is None or runner is None:
        raise NotReproducibleError(
            f"the backend {module.backend} does not say how a script would run its graph"
        )
    tape, by_address = check.replay.candidate, graph.label(call).values
    names = {it.outputs[0]: by_address[it.address, it.visit] for it in tape.calls}
    results = dict(zip(tape.tapped.outputs.values(), graph.outputs, strict=False))
    outputs = [names.get(it) or results[it] for it in check.got]
    shown = {name: (it.to_tensor, it.name) for name, it in zip(graph.inputs, inputs, strict=False)}
    for it in tape.calls:
        if (name := names[it.outputs[0]]) not in outputs:
            shown.setdefault(name, (partial(tape.store.get, it.outputs[0]), f"from {it.address}"))
    weights = graph.weights(call[0])
    return OnnxNodes.between(
        graph.model,
        Starts(tensors, shown),
        outputs,
        tensors,
        runner,
        lambda name: weights[name].to_tensor() if name in weights else None,
    )
