"""Match the nodes of an exported program with the addresses that a tap gives to the same operators.

Export and tap see the same calls, but not always all of them: export drops what is unused or does
nothing, and some models take another path when exported. So calls are paired by module, source line,
function and shape, and a call whose partner is in doubt stays without an address.
"""

import inspect
import operator
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

import optap
from optap.tracing import Call, tensors_in

ModuleCall = tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]
"""A copy of the offloaded module, and the positional and keyword arguments of a run."""

_OPENED = ("function.multi_head_attention_forward",)
_FORWARD_LINE = re.compile(r"line (\d+), in forward\b")


@attrs.frozen
class Value:
    """A node of an `ExportedCall` whose value may be the operator's result. A size that varies is None."""

    node: str
    dtype: str
    shape: list[int | None]

    def fits(self, dtype: torch.dtype, shape: Sequence[int]) -> bool:
        if self.dtype != str(dtype) or len(shape) != len(self.shape):
            return False
        return all(size in (None, real) for size, real in zip(self.shape, shape, strict=True))


@attrs.frozen
class ExportedCall:
    """One call of a torch function, and the nodes that it became. The ONNX translation stores these."""

    module: str
    function: str
    line: int | None
    nodes: list[str]
    results: list[Value]


@attrs.frozen
class Label:
    """One operator call as a tap sees it, which `label_calls` pairs with an `ExportedCall`."""

    address: str
    visit: int
    order: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def open_composites(program: torch.export.ExportedProgram) -> None:
    """Make each node of a composite a call of its own, as a tap does."""
    for node in program.graph.nodes:
        if node.op == "call_function" and (node.meta.get("torch_fn") or ("", ""))[1] in _OPENED:
            node.meta["torch_fn"] = node.name, f"aten.{node.target.__name__.partition('.')[0]}"


def exported_calls(program: torch.export.ExportedProgram) -> list[ExportedCall]:
    groups: dict[tuple[str, ...], list[torch.fx.Node]] = defaultdict(list)
    for node in program.graph.nodes:
        stack = list(node.meta.get("nn_module_stack", {}).values())
        if node.op == "call_function" and node.meta.get("torch_fn") and stack:
            root, _, path = stack[-1][0].partition(".")
            if root == "module":
                groups[path, *node.meta["torch_fn"]].append(node)
    found = []
    for (path, _, function), nodes in groups.items():
        lines = _FORWARD_LINE.findall(nodes[0].meta.get("stack_trace") or "")
        results = [_value(node) for node in nodes if _is_result(node, nodes)]
        line = int(lines[-1]) if lines else None
        found.append(ExportedCall(path, function.partition(".")[2], line, [it.name for it in nodes], results))
    return found


def _is_result(node: torch.fx.Node, group: list[torch.fx.Node]) -> bool:
    """Of an operator with several results, the first stands for all."""
    if not isinstance(node.meta.get("val"), torch.Tensor):
        return False
    if node.target is operator.getitem and node.args[1] != 0:
        return False
    return any(user not in group for user in node.users)


def _value(node: torch.fx.Node) -> Value:
    tensor = node.meta["val"]
    return Value(node.name, str(tensor.dtype), [it if isinstance(it, int) else None for it in tensor.shape])


def _forward_line() -> int | None:
    frame = inspect.currentframe()
    while frame and (
        frame.f_code.co_name != "forward" or frame.f_globals.get("__package__") == "optap.tracing"
    ):
        frame = frame.f_back
    return frame.f_lineno if frame else None


def label_calls(calls: Sequence[ExportedCall], call: ModuleCall) -> dict[int, tuple[Label, str | None]]:
    """For the index of each call that has a partner: its label, and the node that holds its result."""
    module, args, kwargs = call
    seen: dict[tuple[int, str], list[tuple[int | None, Label]]] = defaultdict(list)
    order = 0

    def note(call: Call, result: Any) -> None:
        nonlocal order
        if found := tensors_in(result):
            order += 1
            label = Label(call.address, call.visit, order, found[0].dtype, tuple(found[0].shape))
            seen[id(call.owner), getattr(call.func, "__name__", "")].append((_forward_line(), label))

    with warnings.catch_warnings(action="ignore", category=optap.OptapWarning):
        with optap.attach(module, group=False) as tap, torch.no_grad():
            tap.after("*", note)
            module(*args, **kwargs)

    modules = dict(module.named_modules(remove_duplicate=False))
    exported: dict[tuple[int, str, int | None], list[int]] = defaultdict(list)
    for index, each in enumerate(calls):
        if each.module in modules:
            exported[id(modules[each.module]), each.function, each.line].append(index)

    def result_of(index: int, label: Label) -> str | None:
        fitting = [it.node for it in calls[index].results if it.fits(label.dtype, label.shape)]
        return fitting[0] if len(fitting) == 1 else None

    def fits(index: int, label: Label) -> bool:
        return not calls[index].results or any(
            it.fits(label.dtype, label.shape) for it in calls[index].results
        )

    labels: dict[int, tuple[Label, str | None]] = {}
    for (owner, function, line), indices in exported.items():
        partners = [label for at, label in seen[owner, function] if line in (None, at)]
        forwards, backwards = _pair(indices, partners, fits), _pair(indices[::-1], partners[::-1], fits)
        if len(forwards) == len(indices):
            agreed = {index: label for index, label in forwards.items() if backwards.get(index) is label}
            labels |= {index: (label, result_of(index, label)) for index, label in agreed.items()}
    return labels


def _pair(indices: list[int], partners: list[Label], fits: Callable[[int, Label], bool]) -> dict[int, Label]:
    """Give each call, in turn, the next partner that fits it."""
    rest = iter(partners)
    pairs = {index: next((label for label in rest if fits(index, label)), None) for index in indices}
    return {index: label for index, label in pairs.items() if label is not None}
