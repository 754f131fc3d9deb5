"""Watch the graphs of a program that runs compiled, for a NaN that the same graph does not make eagerly."""

import contextlib
import copy
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import attrs
import torch
from torch import nn
from torch.fx import GraphModule

from optap.tracing import map_tensors, tensors_in
from optap_plugins.analysis.comparison.compiled import _torch
from optap_plugins.analysis.comparison.compiled.compilers import Compiler, Regions
from optap_plugins.analysis.comparison.compiled.graphs import Mode, Recording, source_of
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

_PATH_PART = re.compile(r"\.(?!_modules\b)(\w+)|\['([^']+)'\]|\[(\d+)\]")


@attrs.frozen
class _GraphCall:
    """What it takes to run one call of a graph again."""

    number: int
    compiler: Compiler
    graph: GraphModule
    args: list[Any]
    mode: Mode
    turn: int


@attrs.frozen
class _Incident:
    """The first call of a graph that is finite eagerly and not compiled."""

    call: _GraphCall
    phase: Phase
    got: list[torch.Tensor]
    recording: Recording


class GraphWatch:
    """Checks the results and the gradients of each compiled graph. ``optap nan --compiled`` makes one.

    Args:
        on_found: It is called at the first NaN, and may raise to end the program.
    """

    def __init__(self, on_found: Callable[[], None] = lambda: None) -> None:
        self.graphs = self.calls = 0
        self.also_eagerly = 0
        """How many calls gave a NaN or an overflow that came in, or that eager makes too."""
        self.plain_backwards = 0
        """How many calls have a backward that is not watched, as it does not come from AOTAutograd."""
        self._on_found = on_found
        self._incident: _Incident | None = None
        self._unchecked: str | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _torch.import_compiler()
        with Regions(_torch.forced_backend()).through(self._backend):
            yield

    def _backend(self, number: int, compiler: Compiler, graph: GraphModule, inputs: list[Any]) -> Any:
        original = copy.deepcopy(graph)  # a backend may change the one that it is given
        compiled, turns = compiler.backend(graph, inputs), iter(range(1 << 62))
        self.graphs += 1

        def run(*args: Any) -> Any:
            if self._incident is not None:
                return compiled(*args)
            self.calls += 1
            # The graph may write to its inputs. Parameters change only after the backward.
            kept = map_tensors(list(args), lambda it: it if isinstance(it, nn.Parameter) else _copy(it))
            call = _GraphCall(number, compiler, original, kept, Mode.now(), next(turns))
            results = compiled(*args)
            self._check(call, tensors_in(results))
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

            node.register_hook(check)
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
            return
        if cotangents is None:
            is_new = any(is_newly_nonfinite(a, b) for a, b in zip(got, eager, strict=False) if is_plain(a))
        else:  # AOTAutograd has its own order of the inputs
            is_new = not any(map(_has_nan_or_overflow, eager))
        if is_new:
            phase: Phase = "forward" if cotangents is None else "backward"
            self._incident = _Incident(call, phase, [it.detach().clone() for it in got], recording)
            self._on_found()
        else:
            self.also_eagerly += 1

    def conclusion(self) -> CompiledCheck:
        """Find the operator of the first NaN. Call it after `watching`."""
        if (incident := self._incident) is None:
            return CompiledCheck(unchecked=self._unchecked)
        _name_by_modules(incident.recording)
        trials = Trials("finite", gradients=incident.phase == "backward")
        with incident.recording.store, progress_bars() as bars, _torch.caches_restored():
            locator = Locator(incident.recording, trials, partial(_announce, bars.stage))
            faults = [it for it in locator.nodes_alone() if it.failure]
            if not faults and (search := locator.smallest_group(())) is not None:
                faults = [search.best]
            if faults:
                fault = faults[0 if incident.phase == "forward" else -1]
                found = located(fault, locator.first_stage(fault.group))
            else:
                why = "No part of its graph shows that alone. Other random numbers may be the cause."
                found = unlocated(incident.phase, incident.call.compiler.name, incident.got, why)
        assert found.finding is not None
        return attrs.evolve(found, finding=found.finding | {"step": incident.call.turn})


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
    """The results of the call, or with `cotangents` the gradients. The program's own state stays as it is."""
    copies = map_tensors(call.args, _copy)
    leaves = [it for it in tensors_in(copies) if it.requires_grad]
    restore = save_torch_generators(it.device for it in tensors_in(copies))
    try:
        with call.mode.entered():
            # Autograd allows no write to a leaf.
            args = map_tensors(copies, lambda it: it if isinstance(it, nn.Parameter) else it.clone())
            results = tensors_in(recording.run(call.number, "", call.compiler, call.graph, args))
        if cotangents is None:
            return [it.detach() for it in results]
        roots = [results[at] for at in cotangents]
        return tensors_in(torch.autograd.grad(roots, leaves, list(cotangents.values()), allow_unused=True))
    finally:
        restore()


def _name_by_modules(recording: Recording) -> None:
    """There is no tapped run to take addresses from, so they come from Dynamo's record of the modules."""
    counts: Counter[object] = Counter()
    for call in recording.calls:
        visit, (path, _) = next(reversed((call.node.meta.get("nn_module_stack") or {"": ("", 0)}).items()))
        parts = ["".join(it) for it in _PATH_PART.findall(path)][1:]  # the first is the variable's name
        module = ".".join(it for it in parts if it != "_orig_mod")
        call.address, call.source = f"{module}/{call.op}/{counts[visit, call.op]}", source_of(call.node)
        counts[visit, call.op] += not call.only_unpacks
