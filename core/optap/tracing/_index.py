"""The modules of a model by path, and which of them a selector matches.

This is where module globs are evaluated, once for each selector. What is left to decide for each operator of
a module is handed to `_hook_table` as a `Match`.
"""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Protocol

import attrs
from torch import nn

from optap import _torch
from optap.tracing._rules import ModuleRule, Rules
from optap.tracing._selectors import Pattern, Selector, escape


@attrs.define(eq=False)
class ModuleNode:
    """One module of a model, with its place in the tree. `ModuleIndex` makes one for each."""

    module: nn.Module
    rule: ModuleRule
    paths: list[str]  # a shared module has several, and addresses use the first
    children: list[tuple[str, nn.Module]]
    has_forward: bool  # False for a container such as ModuleList
    parents: list["ModuleNode"] = attrs.Factory(list)
    last_step: int = -1  # the last step in which it ran with hooks

    @property
    def has_operators(self) -> bool:
        """Whether operators can have this module's path in their address."""
        return self.has_forward and not self.rule.transparent


class Matcher(Protocol):
    """Says which operator calls of one module a hook applies to. `ModuleHooks` asks once for each address.

    `Match` is the one for a selector. The features have others, which combine several.
    """

    @property
    def by_visit(self) -> bool:
        """Whether the answer of `takes` depends on the visit."""

    def takes(self, op: str, index: int, visit: int) -> bool:
        """Whether the hook applies to call number `index` of `op`, in this visit of the module."""

    def opens(self, composite: str) -> bool:
        """Whether the hook asks for the operators inside the composite operator of this name."""


def _any_takes(patterns: tuple[Pattern, ...], op: str, index: int, visit: int) -> bool:
    return any(pattern.takes_op(op, index) and pattern.takes_visit(visit) for pattern in patterns)


@attrs.frozen
class Match:
    """The patterns of one selector whose module part matches a module. `ModuleIndex.match` makes it."""

    select: tuple[Pattern, ...]
    exclude: tuple[Pattern, ...]
    by_visit: bool = attrs.field(init=False)
    _takes_all: bool = attrs.field(init=False)

    @by_visit.default
    def _has_visits(self) -> bool:
        return any(pattern.visit is not None for pattern in (*self.select, *self.exclude))

    @_takes_all.default
    def _is_whole(self) -> bool:
        return not self.exclude and any(p.op is None and p.visit is None for p in self.select)

    def takes(self, op: str, index: int, visit: int) -> bool:
        return self._takes_all or (
            _any_takes(self.select, op, index, visit) and not _any_takes(self.exclude, op, index, visit)
        )

    def opens(self, composite: str) -> bool:
        return any(pattern.opens(composite) for pattern in self.select)

    def names(self, op: str, index: int) -> bool:
        """Whether a pattern asks for this operator by name, and not just for all of the module's."""
        return any(pattern.names_op and pattern.takes_op(op, index) for pattern in self.select)


def _match_of(
    select: tuple[Pattern, ...], exclude: tuple[Pattern, ...], numbers: tuple[int, ...]
) -> Match | None:
    """The `Match` of a module that the patterns at `numbers` in ``(*select, *exclude)`` match.

    None if no pattern selects the module, or one excludes all of it.
    """
    chosen = tuple(select[number] for number in numbers if number < len(select))
    barred = tuple(exclude[number - len(select)] for number in numbers if number >= len(select))
    return Match(chosen, barred) if chosen and all(p.op or p.visit is not None for p in barred) else None


class ModuleIndex:
    """Every module of a model, by ``id`` and under each of its paths.

    A `Tracer` makes one, and another when modules change. Hooks use it to find the modules that they select.
    """

    def __init__(self, model: nn.Module, rules: Rules) -> None:
        self.nodes: dict[int, ModuleNode] = {}
        self._by_path: dict[str, list[ModuleNode]] = {}
        self._matches: dict[Selector, dict[int, Match]] = {}
        self._rules = rules
        self._visit(model, "", None, set())
        self.name = type(self._by_path[""][-1].module).__name__
        self._parents = [
            node.module
            for node in self.nodes.values()
            if node.children or not (node.has_forward or node.rule.opaque)
        ]
        self._layout = _torch.child_table(self._parents)

    def _visit(self, module: nn.Module, path: str, parent: ModuleNode | None, above: set[int]) -> None:
        """Add `module` and all below it. `above` holds the ids of its ancestors on this path."""
        key = id(module)
        if key in above:  # a module that holds its own ancestor
            return
        if (node := self.nodes.get(key)) is None:
            rule = self._rules.of_module(module)
            children = [] if rule.opaque else _torch.children(module)
            node = self.nodes[key] = ModuleNode(module, rule, [], children, _torch.has_forward(module))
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
        """Whether any module's children have changed since the index was made."""
        return any(
            not node.rule.opaque and node.children != _torch.children(node.module)
            for node in self.nodes.values()
        )

    def was_rearranged(self) -> bool:
        """A quicker `is_stale`. It misses only a module without children that has been given one."""
        return self._layout != _torch.child_table(self._parents)

    def descendants(self, node: ModuleNode) -> Iterator[ModuleNode]:
        seen, waiting = {node}, [node]
        while waiting:
            for _, child in waiting.pop().children:
                if (found := self.nodes[id(child)]) not in seen:
                    seen.add(found)
                    waiting.append(found)
                    yield found

    def parameters(self) -> dict[nn.Parameter, list[str]]:
        """The model's parameters as they are now, with their names. Like paths, these leave out wrappers."""
        found: dict[nn.Parameter, list[str]] = {}
        for node in self.nodes.values():
            own = node.module.named_parameters(recurse=bool(node.rule.opaque), remove_duplicate=False)
            for name, parameter in own:
                names = (f"{path}.{escape(name)}" if path else escape(name) for path in node.paths)
                found.setdefault(parameter, []).extend(names)
        return found

    def _find(self, pattern: Pattern) -> dict[ModuleNode, None]:
        """The modules that the module part of `pattern` matches, as an ordered set."""
        if pattern.literal is not None:
            return dict.fromkeys(self._by_path.get(pattern.literal, ()))
        return {node: None for path, at in self._by_path.items() if pattern.takes_module(path) for node in at}

    def match(self, selector: Selector) -> dict[int, Match]:
        """By id, the modules in which `selector` can match an operator, with the patterns that decide."""
        if selector not in self._matches:
            # Modules that the same patterns match share one Match.
            select, exclude = selector._patterns()
            numbers: dict[ModuleNode, tuple[int, ...]] = {}
            for number, pattern in enumerate((*select, *exclude)):
                for node in self._find(pattern):
                    numbers[node] = (*numbers.get(node, ()), number)
            shared = {key: _match_of(select, exclude, key) for key in set(numbers.values())}
            self._matches[selector] = {
                id(node.module): match
                for node, key in numbers.items()
                if (match := shared[key]) is not None and node.has_operators
            }
        return self._matches[selector]

    def forget(self, selector: Selector) -> None:
        """Drop the cached matches of a selector whose hook has been removed."""
        self._matches.pop(selector, None)

    def complaints(self, selector: Selector, *, or_parameters: bool = False) -> dict[str | None, str]:
        """Error messages for a selector that matches less than its author meant.

        There is one for each pattern that matches no module, under the pattern's text, and one under None if
        the selector as a whole matches nothing. With `or_parameters`, matching a parameter will do too.
        """
        select, exclude = selector._patterns()
        parameters = list(self.parameters().values()) if or_parameters else []
        found: dict[str | None, str] = {
            pattern.text: f"{pattern.text!r} selects nothing in {self.name}.{self._advice(pattern)}"
            for pattern in (*select, *exclude)
            if not self._find(pattern)
            and not any(pattern.takes_parameter(name) for names in parameters for name in names)
        }
        if not (self.match(selector) or any(selector.matches_parameter(*names) for names in parameters)):
            texts = ", ".join(map(repr, selector.select))
            cause = "all of it is excluded" if exclude else "a container runs no operator of its own"
            found[None] = f"{texts} selects nothing in {self.name}: {cause}."
        return found

    def _advice(self, pattern: Pattern) -> str:
        """The end of such a message: a guess at what was meant, or else some valid paths."""
        if pattern.text.startswith("re:"):
            return ""
        glob, rest = re.fullmatch(r"([^/@]*)(.*)", pattern.text, re.DOTALL).groups()  # type: ignore[union-attr]
        of_class = [path for path, at in self._by_path.items() if type(at[-1].module).__name__ == glob]
        if of_class:
            return f" A selector takes paths, and no classes: {of_class[0] or '*'!r} is a {glob}."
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


def module_paths(model: nn.Module, rules: Iterable[str] = ()) -> dict[int, str]:
    """By id, the path that addresses give each module that can have operators, under these rule sets."""
    nodes = ModuleIndex(model, Rules(rules)).nodes
    return {key: node.paths[0] for key, node in nodes.items() if node.has_operators}
