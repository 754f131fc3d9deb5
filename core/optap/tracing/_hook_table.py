"""Hooks, and the tables in which an operator call finds its hooks with one dict look-up.

  HookPlan          all hooks of a tracer
    ModuleHooks     those of one module
      AddressHooks  those of one address, such as ``fc1/linear/0``

A model's operators are not known before it runs, so the last level is filled in as each address is first
seen. From then on no pattern is evaluated for it.
"""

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

_MOST_CACHED = 1024  # calls of one operator in one module
_THREAD_WORDS = frozenset(
    {"Thread", "ThreadPool", "ThreadPoolExecutor", "apply_async", "submit", "to_thread"}
)


@attrs.define(eq=False)
class Hook:
    """A function to call on some operators. A tap or a feature makes it, and adds it to a `Tracer`."""

    kind: Literal["before", "after", "around"]
    function: Callable[..., Any]
    select: Callable[[ModuleIndex], Mapping[int, Matcher]]  # gives the modules that it applies to, by id
    innermost: bool = False  # an around hook that all others go around
    active: bool = True  # False once it is removed, for the plans that still list it
    fired: bool = False  # it has matched an operator that ran


@attrs.define(eq=False)
class AddressHooks:
    """One address, and its hooks in the order in which they run. `ModuleHooks` makes it for `Call`."""

    address: str
    module: str
    owner: nn.Module
    op: str
    index: int
    before: tuple[Hook, ...] = ()
    around: tuple[Hook, ...] = ()
    after: tuple[Hook, ...] = ()


class ModuleHooks(dict[tuple[str, int, int], AddressHooks | None]):
    """The hook table of one module: from (op, n, visit) to the hooks there, or to None if there are none.

    `HookPlan` makes it, a `Scope` holds it as its `table`, and the mode indexes it for each operator. Unless
    a hook depends on the visit (`by_visit`), the mode passes 0 for that.
    """

    __slots__ = ("_hooks", "_shared", "by_visit", "node", "opaque", "opens", "parameters", "warning")

    def __init__(self, node: ModuleNode, hooks: list[tuple[Hook, Matcher]], shared: dict[Any, Any]) -> None:
        self.node = node
        self._shared = shared  # one dict for all tables of a plan; see `__missing__`
        self._hooks = hooks
        self.parameters = _torch.own_parameters(node.module)
        self.by_visit = False
        for _, matcher in hooks:
            self.by_visit |= matcher.by_visit
        # Gives the text of a warning for the user, if one is due when the module is entered.
        self.warning: Callable[[ModuleNode], str | None] | None = None
        self.opaque: OpInfo | None = None  # set if a call of the module counts as one operator
        self.opens: dict[str, bool] = {}  # the answers of `wants_open`
        if name := node.rule.opaque:
            self.opaque = OpInfo("forward" if name is True else escape(name), is_module=True)
            if callable(axes := node.rule.gemm):
                self.opaque = OpInfo(
                    self.opaque.name, is_module=True, inputs={"input": 0, "weight": 1}, gemm=axes
                )
        elif node.rule.fused:
            self.warning = _fused_warning
        elif hooks and _mentions_threads(type(node.module)):  # type: ignore[arg-type]
            self.warning = _thread_warning

    def __missing__(self, key: tuple[str, int, int]) -> AddressHooks | None:
        op, index, _ = key
        found = None
        for hook, matcher in self._hooks:
            if matcher.takes(*key):
                hook.fired = True
                if found is None:
                    path = self.node.paths[0]
                    found = AddressHooks(f"{path}/{op}/{index}", path, self.node.module, op, index)
                # Equal tuples and keys are shared, so that they stay in the CPU's cache in a large model.
                hooks = (*getattr(found, hook.kind), hook)
                setattr(found, hook.kind, self._shared.setdefault(hooks, hooks))
        # Outside the models, the numbers rise for as long as no step ends, as in a long evaluation.
        if index < _MOST_CACHED:
            self[self._shared.setdefault(key, key)] = found
        return found

    def wants_open(self, composite: str) -> bool:
        """Whether a hook asks for the operators inside the composite operator of this name."""
        if composite not in self.opens:
            self.opens[composite] = any(matcher.opens(composite) for _, matcher in self._hooks)
        return self.opens[composite]


@functools.lru_cache(maxsize=1024)
def _mentions_threads(cls: Any) -> bool:
    """Whether the code of the class's ``forward`` uses a name that suggests that it starts threads."""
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
    """The hooks of one tracer at one moment, sorted by module. The `Tracer` makes a new one on a change.

    A forward pass keeps the plan with which it began, and so does its recomputation in a checkpoint.

    Attributes:
        tables: The hook table of each module in which the mode must be on, by id.
        needed: The ids of the modules with hooks, and of their ancestors. These cannot run compiled.
        entered: The ids of the modules that always open a scope.
        modules: The modules to wrap, by id.
        complete: Whether those are all the modules that have a forward.
    """

    def __init__(self, index: ModuleIndex, hooks: Iterable[Hook]) -> None:
        chosen: dict[ModuleNode, list[tuple[Hook, Matcher]]] = {}
        for hook in sorted(hooks, key=lambda hook: hook.innermost):
            for key, matcher in hook.select(index).items():
                chosen.setdefault(index.nodes[key], []).append((hook, matcher))
        needed = _with_ancestors(chosen)
        for node in needed:
            # Such a module skips its children for one fused kernel unless a mode is on. An empty table
            # turns the mode on, in it and in all modules below it.
            if node.rule.fused:
                for watched in (node, *index.descendants(node)):
                    if watched.has_operators:
                        chosen.setdefault(watched, [])
        shared: dict[Any, Any] = {}
        self.tables = {id(node.module): ModuleHooks(node, pairs, shared) for node, pairs in chosen.items()}
        self.needed = frozenset(id(node.module) for node in needed)
        # Any other module opens one only under a caller with hooks, to keep out of that caller's counts.
        self.entered = self.needed.union(self.tables)

        # A module with hooks may call any other module, and must not count that one's operators as its
        # own. So all are wrapped, except inside a compiled part without hooks, which stays compiled.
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
