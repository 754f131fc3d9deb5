"""Run Dynamo's graphs eagerly, and keep what each node was given and what it gave."""

import contextlib
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import attrs
import torch
from torch import nn
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from optap.features import version_of
from optap.provisional import is_transformed, name_of
from optap.tracing import tensors_in
from optap_plugins.analysis.comparison.compiled import _torch
from optap_plugins.analysis.comparison.compiled.compilers import Compiler
from optap_plugins.capture import TensorStore
from optap_plugins.capture.generators import default_generators
from optap_plugins.capture.tensors import is_plain

NodeKey: TypeAlias = tuple[int, str, str]
"""The number of the graph, the path of the subgraph and the node's name: the same in every trace."""

OPENED = "multi_head_attention_forward"
"""It is one node, and only the operators inside it have addresses."""

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH = f"{torch.__path__[0]}/"


@attrs.frozen(eq=False)
class Stored:
    """A tensor as it was at one moment of a run."""

    store: TensorStore
    key: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_parameter: bool

    def load(self, *, copy: bool = False) -> torch.Tensor:
        """With its strides, which choose the kernels. Only with `copy` may it be written to."""
        tensor = self.store.get(self.key).to(self.device)
        if copy or tensor.stride() != self.strides:
            empty = torch.empty_strided(tensor.shape, self.strides, dtype=self.dtype, device=self.device)
            tensor = empty.copy_(tensor)
        return tensor.expand(self.shape) if tensor.shape != self.shape else tensor.detach()


@attrs.frozen
class Mode:
    """The state of the thread that changes what a node computes."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def now(cls) -> Self:
        kinds = (it for it in _autocast_devices() if torch.is_autocast_enabled(it))
        return cls(torch.is_grad_enabled(), tuple((it, torch.get_autocast_dtype(it)) for it in kinds))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            dtypes = dict(self.autocast)
            for kind in _autocast_devices():
                if kind in dtypes or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtypes.get(kind), enabled=kind in dtypes))
            yield


def _autocast_devices() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return list(filter(torch.amp.is_autocast_available, kinds))


@attrs.define(eq=False)
class GraphCall:
    """One call of one graph. A block that all layers share is one graph, and has many calls."""

    number: int
    path: str
    """Empty, but for the body of a checkpoint."""
    module: GraphModule
    compiler: Compiler
    mode: Mode
    calls: "list[NodeCall]" = attrs.Factory(list)


@attrs.define(eq=False)
class NodeCall:
    """One call of a node that reads and makes plain tensors. `Recording` makes it."""

    graph: GraphCall
    node: Node
    mode: Mode
    inputs: dict[Node, Any]
    """The value of each node that it reads, with a `Stored` for each tensor."""
    results: list[Stored]
    written: list[Node]
    generator: torch.Tensor | None
    """If it drew random numbers, the generator's state before."""
    has_body: bool
    """The nodes inside it have calls of their own."""
    gradients: dict[int, Stored] = attrs.Factory(dict)
    """Those of its results, by place."""
    address: str = ""
    visit: int = 0
    forward: int = 0
    source: str | None = None
    departure: float = math.inf
    """The relative error of its result against that of the eager run's call."""

    @property
    def key(self) -> NodeKey:
        return self.graph.number, self.graph.path, self.node.name

    @property
    def is_random(self) -> bool:
        return self.generator is not None

    @property
    def op(self) -> str:
        return op_of(self.node)

    @property
    def only_unpacks(self) -> bool:
        """It takes one of another node's results."""
        is_getitem = self.node.target is operator.getitem
        return is_getitem and not isinstance(self.inputs.get(self.node.args[0]), Stored)  # type: ignore[arg-type]

    @property
    def is_choice(self) -> bool:
        """It makes indices or booleans from floats, which rounding can flip."""
        reads_floats = any(it.dtype.is_floating_point for it in stored_in(list(self.inputs.values())))
        is_discrete = any(not (it.dtype.is_floating_point or it.dtype.is_complex) for it in self.results)
        return reads_floats and is_discrete and not (self.only_unpacks or self.written)


def stored_in(value: Any) -> list[Stored]:
    found: list[Stored] = []
    map_aggregate(value, lambda it: found.append(it) if isinstance(it, Stored) else None)
    return found


def op_of(node: Node) -> str:
    """Its name in an address."""
    target: Any = node.target
    if target is getattr:
        return str(node.args[1])
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    if getattr(operator, name, None) is target:
        name = f"__{name.rstrip('_')}__"
    elif not isinstance(target, str):
        return name_of(target)[0]
    return name_of(getattr(torch.Tensor, name))[0] if hasattr(torch.Tensor, name) else name


def source_of(node: Node) -> str | None:
    """``file:line`` of the innermost frame outside torch."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return next((f"{file}:{line}" for file, line in reversed(frames) if not file.startswith(_TORCH)), None)


class Recording:
    """The graphs of one run, and the calls of their nodes. Its `backend` takes the place of the user's."""

    def __init__(self, store: TensorStore, tick: Callable[[], None] = lambda: None) -> None:
        self.graphs: list[GraphCall] = []
        self.calls: list[NodeCall] = []
        """In the order of the run."""
        self.store, self.tick = store, tick
        self._keys = itertools.count()

    def backend(
        self, number: int, compiler: Compiler, graph: GraphModule, _: list[Any]
    ) -> Callable[..., Any]:
        return lambda *args: self.run(number, "", compiler, graph, args)

    def run(self, number: int, path: str, compiler: Compiler, graph: GraphModule, args: Sequence[Any]) -> Any:
        self.graphs.append(call := GraphCall(number, path, graph, compiler, Mode.now()))
        return _Interpreter(self, call).run(*args)

    def keep(self, tensor: torch.Tensor) -> Stored:
        key, is_parameter = next(self._keys), isinstance(tensor, nn.Parameter)
        compact = tensor.detach().resolve_conj().resolve_neg()
        for axis in range(tensor.dim()):
            if tensor.stride(axis) == 0 and tensor.shape[axis] > 1:
                compact = compact.narrow(axis, 0, 1)
        (self.store.refer if is_parameter else self.store.put)(key, compact)
        strides = compact.contiguous().stride() if _overlaps(compact) else compact.stride()
        facts = tensor.dtype, tensor.device, tensor.requires_grad, is_parameter
        return Stored(self.store, key, tuple(tensor.shape), strides, *facts)


class _Interpreter(torch.fx.Interpreter):
    """Runs one graph for a `Recording`."""

    def __init__(self, recording: Recording, graph: GraphCall) -> None:
        super().__init__(graph.module, garbage_collect_values=False)
        self.extra_traceback = False
        self._recording, self._graph = recording, graph
        self._kept: dict[tuple[int, int], Stored] = {}  # `env` holds the tensors, so their ids are unique

    def _stored_leaf(self, leaf: Any) -> Any:
        return self._stored(leaf) if isinstance(leaf, torch.Tensor) else leaf

    def _stored(self, tensor: torch.Tensor) -> Stored:
        key = id(tensor), version_of(tensor)
        if key not in self._kept:
            self._kept[key] = self._recording.keep(tensor)
        return self._kept[key]

    def run_node(self, n: Node) -> Any:
        given = {it: self.env[it] for it in n.all_input_nodes}
        if not n.op.startswith("call_") or not _are_plain(tensors := tensors_in(list(given.values()))):
            return super().run_node(n)
        inputs = {it: map_aggregate(value, self._stored_leaf) for it, value in given.items()}
        versions = {it: list(map(version_of, tensors_in(value))) for it, value in given.items()}
        examples = tensors_in(n.meta.get("example_value"))
        generators = default_generators({it.device for it in (*tensors, *examples)})
        states, mode = [it.get_state() for it in generators], Mode.now()

        args, _ = self.fetch_args_kwargs_from_env(n)
        if (inner := _torch.inputs_of_body(n.target, args)) is not None:
            path = f"{self._graph.path}.{n.args[0].target}".lstrip(".")  # type: ignore[union-attr]
            result = self._recording.run(self._graph.number, path, self._graph.compiler, args[0], inner)
        else:
            result = super().run_node(n)

        written = [
            it for it, value in given.items() if versions[it] != list(map(version_of, tensors_in(value)))
        ]
        results = tensors_in([self.env[it] for it in written] if result is None else result)
        if results and _are_plain(results):
            drawn = (old for it, old in zip(generators, states, strict=True) if not old.equal(it.get_state()))
            kept = list(map(self._stored, results))
            call = NodeCall(self._graph, n, mode, inputs, kept, written, next(drawn, None), inner is not None)
            self._graph.calls.append(call)
            self._recording.calls.append(call)
            self._watch_gradients(call, results)
            self._recording.tick()
        return result

    def _watch_gradients(self, call: NodeCall, results: list[torch.Tensor]) -> None:
        recording = self._recording

        def keep(place: int, gradient: torch.Tensor | None) -> None:
            if gradient is not None and is_plain(gradient):
                call.gradients[place] = recording.keep(gradient)

        for place, tensor in enumerate(results):
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda gradient, place=place: keep(place, gradient))


def _are_plain(tensors: list[torch.Tensor]) -> bool:
    return all(map(is_plain, tensors)) and not is_transformed()  # as by vmap, whose tensors die with it


def _overlaps(tensor: torch.Tensor) -> bool:
    """Whether elements share memory other than by `expand`, as after `unfold`."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride and size > 1:
            if stride < reach:
                return True
            reach += stride * (size - 1)
    return False
