"""Hooks, and the tables that tell each operator call its hooks without any globbing."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import attrs
import torch
from torch import nn

from optap import _torch
from optap.tracing._index import Matcher, ModuleIndex, ModuleNode
from optap.tracing._rules import OpInfo
from optap.tracing._selectors import escape

_THREAD_WORDS = frozenset(
    {"Thread", "ThreadPool", "ThreadPoolExecutor", "apply_async", "submit", "to_thread"}
)


@attrs.define(eq=False)
class Hook:
    kind: Literal["before", "after", "around"]
    function: Callable[..., Any]
    select: Callable[[ModuleIndex], Mapping[int, Matcher]]
    innermost: bool = False  # an around hook that all others go around
    active: bool = True
    fired: bool = False


@attrs.define(eq=False)
class AddressHooks:
    """One address that has hooks."""

    address: str
    module: str
    owner: nn.Module
    op: str
    index: int
    before: tuple[Hook, ...] = ()
    around: tuple[Hook, ...] = ()
    after: tuple[Hook, ...] = ()


class ModuleHooks(dict[tuple[str, int, int], AddressHooks | None]):
    """The slots of one module by (op, n, visit), filled in as operators first run."""

    __slots__ = ("_hooks", "_shared", "by_visit", "node", "opaque", "opens", "parameters", "warning")

    def __init__(self, node: ModuleNode, hooks: list[tuple[Hook, Matcher]], shared: dict[Any, Any]) -> None:
        self.node = node
        self._shared = shared
        self._hooks = hooks
        self.parameters = _torch.own_parameters(node.module)
        self.by_visit = False
        for _, matcher in hooks:
            self.by_visit |= matcher.by_visit
        self.warning: Callable[[ModuleNode], str | None] | None = None
        self.opaque: OpInfo | None = None
        self.opens: dict[str, bool] = {}
        if name := node.rule.opaque:
            self.opaque = OpInfo("forward" if name is True else escape(name), is_module=True)
        elif node.rule.fused:
            self.warning = _fused_warning
        elif hooks and _mentions_threads(type(node.module)):  # type: ignore[arg-type]
            self.warning = _thread_warning

    def __missing__(self, key: tuple[str, int, int]) -> AddressHooks | None:
        op, index, _ = key
        slot = None
        for hook, matcher in self._hooks:
            if matcher.takes(*key):
                hook.fired = True
                if slot is None:
                    path = self.node.paths[0]
                    slot = AddressHooks(f"{path}/{op}/{index}", path, self.node.module, op, index)
                # Slots share equal tuples and keys, since a large model leaves little of them in the cache.
                hooks = (*getattr(slot, hook.kind), hook)
                setattr(slot, hook.kind, self._shared.setdefault(hooks, hooks))
        self[self._shared.setdefault(key, key)] = slot
        return slot

    def wants_open(self, composite: str) -> bool:
        if composite not in self.opens:
            self.opens[composite] = any(matcher.opens(composite) for _, matcher in self._hooks)
        return self.opens[composite]


@functools.lru_cache(maxsize=1024)
def _mentions_threads(cls: Any) -> bool:
    code = getattr(inspect.unwrap(_torch.class_forward(cls)), "__code__", None)
    return code is not None and not _THREAD_WORDS.isdisjoint(code.co_names)


def _label(node: ModuleNode) -> str:
    return f"{type(node.module).__name__} {node.paths[0]!r}" if node.paths[0] else type(node.module).__name__


def _thread_warning(node: ModuleNode) -> str:
    return (
        f"{_label(node)} seems to start work in other threads. Modules that run there are tapped; "
        "operators that run there outside any module are not."
    )


def _fused_warning(node: ModuleNode) -> str | None:
    module = node.module
    if module.training or (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())):
        return None
    return (
        f"{_label(node)} runs without torch's fused fast path while it is tapped, so that its operators "
        "can be seen. Results are those of the unfused path; padded positions and last bits can differ."
    )


class HookPlan:
    """The hooks of one tracer at one moment. A forward keeps its plan, also for recomputation."""

    def __init__(self, index: ModuleIndex, hooks: Iterable[Hook]) -> None:
        chosen: dict[ModuleNode, list[tuple[Hook, Matcher]]] = {}
        for hook in sorted(hooks, key=lambda hook: hook.innermost):
            for key, matcher in hook.select(index).items():
                chosen.setdefault(index.nodes[key], []).append((hook, matcher))
        needed = _with_ancestors(chosen)
        for node in needed:
            if node.rule.fused:  # only a running mode keeps it, and all below it, off the fused path
                for watched in (node, *index.descendants(node)):
                    if watched.has_operators:
                        chosen.setdefault(watched, [])
        shared: dict[Any, Any] = {}
        self.tables = {id(node.module): ModuleHooks(node, pairs, shared) for node, pairs in chosen.items()}
        self.needed = frozenset(id(node.module) for node in needed)
        # The others need a scope only to keep their operators out of a parent's.
        self.entered = self.needed.union(self.tables)

        # A tapped module can call any other, whose operators are then not its own. So all get a
        # scope, except those inside a compiled part without hooks, which stays compiled.
        nodes = index.nodes if chosen else {}
        left_compiled = {
            inner
            for node in nodes.values()
            if node not in needed and _torch.is_compiled(node.module)
            for inner in index.descendants(node)
        }
        self.modules = {
            key: node.module for key, node in nodes.items() if node not in left_compiled and node.has_forward
        }
        self.complete = not left_compiled


def _with_ancestors(nodes: Iterable[ModuleNode]) -> set[ModuleNode]:
    waiting = list(nodes)
    found = set(waiting)
    while waiting:
        for parent in waiting.pop().parents:
            if parent not in found:
                found.add(parent)
                waiting.append(parent)
    return found
