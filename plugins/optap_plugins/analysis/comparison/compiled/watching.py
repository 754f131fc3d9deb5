"""Watch the graphs of a program that runs compiled, for a NaN that the same graph does not make eagerly."""

import contextlib
import copy
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any, Protocol

import attrs
import torch
from torch import nn
from torch.fx import GraphModule

from optap.features import version_of
from optap.tracing import map_tensors, tensors_in
from optap_plugins.analysis.comparison.compiled import _torch
from optap_plugins.analysis.comparison.compiled.call_sites import CallSite, CallSites, KeptSite
from optap_plugins.analysis.comparison.compiled.compilers import Compiler, Regions
from optap_plugins.analysis.comparison.compiled.graphs import Mode, Recording
from optap_plugins.analysis.comparison.compiled.locating import Locator
from optap_plugins.analysis.comparison.compiled.nonfinite import (
    MEMORY_MB,
    CompiledCheck,
    located,
    unlocated,
)
from optap_plugins.analysis.comparison.compiled.trials import Phase, Trials, is_newly_nonfinite
from optap_plugins.analysis.comparison.runs.runner import describe
from optap_plugins.capture import TensorStore
from optap_plugins.capture.generators import save_torch_generators
from optap_plugins.capture.tensors import is_plain
from optap_plugins.progress import progress_bars

_OTHER_STANCE = "The script calls torch.compiler.set_stance. What it compiled after that was not checked."
_NOT_KEPT = "A compiled graph wrote NaN or infinity to a parameter, whose earlier values were not kept."
_NO_ADDRESS = " The operator is {}. Its address could not be counted in a compiled run."


class Program(Protocol):
    """What a `GraphWatch` needs of the program that it watches."""

    def before_graph(self, modules: Sequence[nn.Module], frame: FrameType) -> int:
        """`frame` calls a graph, which holds the outermost calls of `modules`. Returns the step."""

    def model_of(self, module: nn.Module) -> tuple[str, nn.Module]:
        """The name and the root of the model that holds `module`."""

    def on_news(self, *, is_found: bool) -> None:
        """The verdict has changed. At the first NaN, `is_found`, it may raise to end the program."""


@attrs.frozen
class _GraphCall:
    """What it takes to run one call of a graph again."""

    number: int
    compiler: Compiler
    graph: GraphModule
    args: list[Any]
    mode: Mode
    step: int
    site: CallSite
    written: list[int]
    """The places, among the tensors of `args`, of those that were finite and that the call wrote to."""


@attrs.frozen
class _Incident:
    """The first call of a graph that is finite eagerly and not compiled."""

    call: _GraphCall
    phase: Phase
    got: list[torch.Tensor]
    recording: Recording
    site: KeptSite


class GraphWatch:
    """Checks the results and the gradients of each compiled graph. ``optap nan --compiled`` makes one."""

    def __init__(self, program: Program) -> None:
        self._program, self._sites = program, CallSites()
        self.reset()

    def reset(self) -> None:
        """Forget what has been seen, and go on watching."""
        self.graphs: set[int] = set()
        """The numbers of those that were called."""
        self.calls = 0
        self.also_eagerly = 0
        """How many calls gave a NaN or an overflow that came in, or that eager makes too."""
        self.plain_backwards = 0
        """How many calls have a backward that is not watched, as it does not come from AOTAutograd."""
        self._incident: _Incident | None = None
        self._unchecked: str | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _torch.import_compiler()
        with Regions(_torch.forced_backend()).through(self._backend) as is_in_force:
            yield
            if not is_in_force():
                self._unchecked = _OTHER_STANCE

    def _backend(self, number: int, compiler: Compiler, graph: GraphModule, inputs: list[Any]) -> Any:
        original, held = _with_tensors_as_inputs(graph)  # a backend may change the one that it is given
        compiled, find_site = compiler.backend(graph, inputs), self._sites.finder(original)
        # Copies of all parameters would be costly. But a graph without results is an optimizer's step.
        writes_parameters = not original.graph.output_node().all_input_nodes

        def run(*args: Any) -> Any:
            nonlocal writes_parameters
            if self._incident is not None:
                return compiled(*args)
            site = find_site(sys._getframe())
            step = self._program.before_graph(site.outermost_modules(), sys._getframe())
            self.calls += 1
            if number not in self.graphs:
                self.graphs.add(number)
                self._program.on_news(is_found=False)
            kept = map_tensors(
                [*args, *held],
                lambda it: _copy(it) if writes_parameters or not isinstance(it, nn.Parameter) else it,
            )
            given, before, mode = tensors_in([args, held]), tensors_in(kept), Mode.now()
            versions = list(map(version_of, given))
            results = compiled(*args)
            written = [at for at, it in enumerate(given) if version_of(it) != versions[at]]
            if lost := [given[at] for at in written if given[at] is before[at]]:
                writes_parameters = True
                if any(map(_has_nan_or_overflow, lost)):
                    self._unchecked = _NOT_KEPT
                    self._program.on_news(is_found=False)
            written = [at for at in written if not _has_nan_or_overflow(before[at])]
            call = _GraphCall(number, compiler, original, kept, mode, step, site, written)
            self._check(call, [*tensors_in(results), *(given[at] for at in written)])
            self._watch_backward(call, tensors_in(results))
            return results

        return run

    def _watch_backward(self, call: _GraphCall, results: list[torch.Tensor]) -> None:
        """After AOTAutograd, the whole backward of a graph is one node of autograd's."""
        node = next((it.grad_fn for it in results if _torch.is_compiled_backward(it.grad_fn)), None)
        if node is not None:
            places = {at: it.output_nr for at, it in enumerate(results) if it.grad_fn is node}

            def check(gradients: Sequence[Any], given: Sequence[Any]) -> None:
                cotangents = {at: given[it] for at, it in places.items() if given[it] is not None}
                self._check(call, tensors_in(gradients), cotangents)

            node.register_hook(torch.compiler.disable(check))  # a compiled function may call backward
        elif any(it.grad_fn is not None for it in results):
            self.plain_backwards += 1

    def _check(
        self, call: _GraphCall, got: list[torch.Tensor], cotangents: dict[int, torch.Tensor] | None = None
    ) -> None:
        # Minus infinity is how a mask is written.
        if self._incident is not None or not any(map(_has_nan_or_overflow, got)):
            return
        recording = Recording(TensorStore(memory_mb=MEMORY_MB))
        try:
            eager = _run_eagerly(call, recording, cotangents)
        except Exception as error:
            self._unchecked = f"A compiled graph gave NaN or infinity, and fails eagerly: {describe(error)}"
            return self._program.on_news(is_found=False)
        if cotangents is None:
            is_new = any(is_newly_nonfinite(a, b) for a, b in zip(got, eager, strict=False) if is_plain(a))
        else:  # AOTAutograd has its own order of the inputs
            is_new = not any(map(_has_nan_or_overflow, eager))
        if is_new:
            phase: Phase = "forward" if cotangents is None else "backward"
            site = KeptSite(call.site, call.mode, self._program.model_of)
            self._incident = _Incident(call, phase, [it.detach().clone() for it in got], recording, site)
        else:
            self.also_eagerly += 1
        if is_new or self.also_eagerly == 1:
            self._program.on_news(is_found=is_new)

    def so_far(self) -> CompiledCheck:
        """What is known before the search for the operator."""
        if (incident := self._incident) is None:
            return CompiledCheck(unchecked=self._unchecked)
        return _unlocated(incident, "Its process ended before the operator was looked for.")

    def conclusion(self) -> CompiledCheck:
        """Find the operator of the first NaN. Call it after `watching`."""
        if (incident := self._incident) is None:
            return self.so_far()
        try:
            with incident.recording.store:
                return _located(incident)
        except Exception as error:  # the finding stands, with or without an operator
            return _unlocated(incident, f"The search for the operator failed: {describe(error)}")


def _with_tensors_as_inputs(graph: GraphModule) -> tuple[GraphModule, list[torch.Tensor]]:
    """A copy for an interpreter, and the tensors that it takes after the graph's own inputs.

    Dynamo makes attributes of those with a static address, such as an optimizer's state.
    """
    names = [str(it.target) for it in graph.graph.nodes if it.op == "get_attr"]
    tensors = {it: value for it in names if isinstance(value := operator.attrgetter(it)(graph), torch.Tensor)}
    copied, held = copy.deepcopy(graph, {id(it): it for it in tensors.values()}), []
    for node in copied.graph.nodes:
        if node.op == "get_attr" and node.target in tensors:
            node.op = "placeholder"
            held.append(tensors[node.target])
    return copied, held


def _located(incident: _Incident) -> CompiledCheck:
    trials = Trials("finite", gradients=incident.phase == "backward")
    with progress_bars() as bars, _torch.caches_restored():
        locator = Locator(incident.recording, trials, partial(_announce, bars.stage))
        faults = [it for it in locator.nodes_alone() if it.failure]
        if not faults and (search := locator.smallest_group(())) is not None:
            faults = [search.best]
        if not faults:
            why = "No part of its graph shows that alone. Other random numbers may be the cause."
            return _unlocated(incident, why)
        fault = faults[0 if incident.phase == "forward" else -1]
        models = incident.site.assign_addresses(incident.recording)
        found = located(fault, locator.first_stage(fault.group))
    assert found.finding is not None
    finding: dict[str, Any] = found.finding | {"step": incident.call.step}
    culprit = fault.group.operators[-1]
    if culprit in models:
        finding["model"] = models[culprit]
    else:
        finding["address"] = None
        finding["values"]["message"] += _NO_ADDRESS.format(culprit.op)
    return attrs.evolve(found, finding=finding)


def _unlocated(incident: _Incident, why: str) -> CompiledCheck:
    found = unlocated(incident.phase, incident.call.compiler.name, incident.got, why)
    return CompiledCheck((found.finding or {}) | {"step": incident.call.step})


def _announce(stage: Callable[[str, None], None], what: str) -> None:
    stage(f"Compiling {what}", None)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copied = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(copied, tensor.requires_grad)
    return copied.requires_grad_(tensor.requires_grad)


def _has_nan_or_overflow(tensor: torch.Tensor) -> bool:
    if not (is_plain(tensor) and tensor.is_floating_point() and tensor.numel() and tensor.itemsize > 1):
        return False
    return not bool(tensor.detach().max() < torch.inf)


def _run_eagerly(
    call: _GraphCall, recording: Recording, cotangents: dict[int, torch.Tensor] | None
) -> list[torch.Tensor]:
    """What the call gives and writes, or with `cotangents` the gradients. The program's state stays."""
    copies = map_tensors(call.args, _copy)
    leaves = [it for it in tensors_in(copies) if it.requires_grad]
    restore = save_torch_generators(it.device for it in tensors_in(copies))
    try:
        with call.mode.entered():
            # Autograd allows no write to a leaf.
            args = map_tensors(copies, lambda it: it if isinstance(it, nn.Parameter) else it.clone())
            results = tensors_in(recording.run(call.number, "", call.compiler, call.graph, args))
        if cotangents is None:
            return [it.detach() for it in (*results, *map(tensors_in(args).__getitem__, call.written))]
        roots = [results[at] for at in cotangents]
        return tensors_in(torch.autograd.grad(roots, leaves, list(cotangents.values()), allow_unused=True))
    finally:
        restore()
