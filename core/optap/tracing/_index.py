"""The modules of a model by path, and what a selector takes of them."""

import difflib
import re
from collections.abc import Iterator
from typing import Protocol

import attrs
from torch import nn

from optap import _torch
from optap.tracing._rules import ModuleRule, Rules
from optap.tracing._selectors import Pattern, Selector, escape


@attrs.define(eq=False)
class Node:
    module: nn.Module
    rule: ModuleRule
    paths: list[str]  # the first is the one in addresses
    children: list[tuple[str, nn.Module]]
    parents: list["Node"] = attrs.Factory(list)
    last_step: int = -1  # in which it last ran with hooks

    @property
    def has_operators(self) -> bool:
        return not self.rule.transparent and _torch.has_forward(self.module)


class Matcher(Protocol):
    """Which operator calls of one module a hook takes."""

    @property
    def by_visit(self) -> bool: ...

    def takes(self, op: str, index: int, visit: int) -> bool: ...

    def opens(self, composite: str) -> bool: ...


@attrs.frozen
class Match:
    """The patterns of one selector that bear on one module."""

    select: tuple[Pattern, ...]
    exclude: tuple[Pattern, ...]

    @property
    def by_visit(self) -> bool:
        return any(pattern.visit is not None for pattern in (*self.select, *self.exclude))

    def takes(self, op: str, index: int, visit: int) -> bool:
        def among(patterns: tuple[Pattern, ...]) -> bool:
            return any(pattern.takes_op(op, index) and pattern.takes_visit(visit) for pattern in patterns)

        return among(self.select) and not among(self.exclude)

    def opens(self, composite: str) -> bool:
        return any(pattern.opens(composite) for pattern in self.select)

    def names(self, op: str, index: int) -> bool:
        return any(pattern.names_op and pattern.takes_op(op, index) for pattern in self.select)


class ModuleIndex:
    """Every module under a model, by ``id``, under all of its names."""

    def __init__(self, model: nn.Module, rules: Rules) -> None:
        self.nodes: dict[int, Node] = {}
        self._by_path: dict[str, list[Node]] = {}
        self._matches: dict[Selector, dict[int, Match]] = {}
        self._rules = rules
        self._visit(model, "", None, set())
        self.name = type(self._by_path[""][-1].module).__name__

    def _visit(self, module: nn.Module, path: str, parent: Node | None, above: set[int]) -> None:
        key = id(module)
        if key in above:  # a module that holds its own ancestor
            return
        if (node := self.nodes.get(key)) is None:
            rule = self._rules.of_module(module)
            node = self.nodes[key] = Node(module, rule, [], [] if rule.opaque else _torch.children(module))
        node.paths.append(path)
        self._by_path.setdefault(path, []).append(node)
        if parent is not None:
            node.parents.append(parent)
        above.add(key)
        wrapped = node.rule.transparent
        for name, child in node.children:
            if name == wrapped or (wrapped is True and len(node.children) == 1):
                self._visit(child, path, node, above)
            else:
                self._visit(child, f"{path}.{escape(name)}" if path else escape(name), node, above)
        above.remove(key)

    def is_stale(self) -> bool:
        return any(
            not node.rule.opaque and node.children != _torch.children(node.module)
            for node in self.nodes.values()
        )

    def below(self, node: Node) -> Iterator[Node]:
        seen, waiting = {node}, [node]
        while waiting:
            for _, child in waiting.pop().children:
                if (found := self.nodes[id(child)]) not in seen:
                    seen.add(found)
                    waiting.append(found)
                    yield found

    def _find(self, pattern: Pattern) -> dict[Node, None]:
        if pattern.literal is not None:
            return dict.fromkeys(self._by_path.get(pattern.literal, ()))
        return {node: None for path, at in self._by_path.items() if pattern.takes_module(path) for node in at}

    def match(self, selector: Selector) -> dict[int, Match]:
        """For each module in which `selector` can take an operator, the patterns that decide."""
        if selector not in self._matches:
            found: dict[Node, tuple[list[Pattern], list[Pattern]]] = {}
            for side, patterns in enumerate(selector.patterns()):
                for pattern in patterns:
                    for node in self._find(pattern):
                        found.setdefault(node, ([], []))[side].append(pattern)
            self._matches[selector] = {
                id(node.module): Match(tuple(select), tuple(exclude))
                for node, (select, exclude) in found.items()
                if select and node.has_operators and all(p.op or p.visit is not None for p in exclude)
            }
        return self._matches[selector]

    def forget(self, selector: Selector) -> None:
        self._matches.pop(selector, None)

    def complaints(self, selector: Selector) -> dict[str | None, str]:
        """An error message for each pattern that matches no module; under None, for an empty whole."""
        select, exclude = selector.patterns()
        found: dict[str | None, str] = {
            pattern.text: f"{pattern.text!r} selects nothing in {self.name}.{self._advice(pattern)}"
            for pattern in (*select, *exclude)
            if not self._find(pattern)
        }
        if not self.match(selector):
            texts = ", ".join(map(repr, selector.select))
            cause = "all of it is excluded" if exclude else "a container runs no operator of its own"
            found[None] = f"{texts} selects nothing in {self.name}: {cause}."
        return found

    def _advice(self, pattern: Pattern) -> str:
        if pattern.text.startswith("re:"):
            return ""
        glob, rest = re.fullmatch(r"([^/@]*)(.*)", pattern.text, re.DOTALL).groups()  # type: ignore[union-attr]
        words = {word for path in self._by_path for word in path.split(".") if not word.isdecimal()}

        def respell(word: re.Match[str]) -> str:
            near = [] if word[0].isdecimal() else difflib.get_close_matches(word[0], words, n=1)
            return near[0] if near else word[0]

        spelled = re.sub(r"\w+", respell, glob)
        guesses = [spelled, spelled.removeprefix("*."), spelled.partition(".")[2], f"*.{spelled}"]
        guesses += difflib.get_close_matches(glob, list(self._by_path)[:2000], n=1)
        for guess in guesses:
            if guess.strip("*.") and (count := len(self._find(Pattern.parse(guess + rest)))):
                return f" Nearest: {guess + rest!r} ({count} module{'s' * (count != 1)})."
        top = [path for path in self._by_path if path and "." not in path]
        advice = f" Its top modules: {', '.join(top[:12])}." if top else ""
        return advice + (f" For an operator of that name, write '*/{glob}'." if glob.isidentifier() else "")
