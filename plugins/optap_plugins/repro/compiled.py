"""`Compiled`: a program that runs its operators under ``torch.compile``."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, Self

import attrs
import torch

from optap_plugins.capture.arguments import map_leaves
from optap_plugins.repro import _torch
from optap_plugins.repro.literals import Variable, arguments, function_name, is_name, literal, plain
from optap_plugins.repro.operators import Operators, Step, lines_of
from optap_plugins.repro.program import Input, NotReproducibleError, Resize, Source
from optap_plugins.repro.user_code import UserCode


@attrs.frozen
class Compiled:
    """The `Program` of ``torch.compile``. `of` makes it."""

    operators: Operators
    _arguments: dict[str, Any]
    _settings: dict[str, dict[str, Any]]
    _imports: tuple[str, ...]
    _definitions: tuple[str, ...]

    is_slow = True

    @classmethod
    def of(
        cls, operators: Operators, *, settings: Mapping[str, Mapping[str, Any]] | None = None, **given: Any
    ) -> Self:
        """The operators as ``torch.compile(function, **given)`` runs them.

        Args:
            settings: For each of torch's config modules, by its name, the values that differ from the
                defaults. Default: those that differ now.
            given: Such as `backend`, `mode`, `options` and `dynamic`. A backend or a pass that is a function
                is imported if it is installed, and is else copied into the script.
        """
        code = UserCode()

        def spelled(values: Mapping[str, Any]) -> dict[str, Any]:
            found: dict[str, Any] = map_leaves(dict(values), "", lambda _, it: code.spell(it))
            return plain(found)  # type: ignore[no-any-return]

        given = spelled({key: it for key, it in given.items() if it is not None})
        settings = _torch.changed_compiler_settings() if settings is None else settings
        changed = {module: spelled(values) for module, values in settings.items() if values}
        return cls(operators, given, changed, tuple(code.imports), tuple(code.definitions))

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.operators.inputs

    def resized(self, resize: Resize) -> Self:
        return attrs.evolve(self, operators=self.operators.resized(resize))

    def source(self) -> Source:
        operators = self.operators
        names = ", ".join(it.name for it in operators.operands)
        lines = [
            f"def function({names}):",
            *(f"    {line}" for line in lines_of(operators.steps)),
            f"    return [{', '.join(operators.results)}]",
            "",
            f"results = torch.compile({arguments((Variable('function'),), self._arguments)})({names})",
        ]
        inner = operators.around(lines, "results")
        # A cached graph may be from before a fix. The backward is compiled when it first runs, so within.
        patches = [f"{module}.patch({literal(values)})" for module, values in self._settings.items()]
        patches.append(f"{_torch.NO_CACHES}")
        body = [f"with {', '.join(patches)}:", *(line and f"    {line}" for line in inner.body)]
        imports = (*(f"import {it}" for it in {*self._settings, _torch.INDUCTOR_CONFIG}), *self._imports)
        return Source(body, imports, (*self._definitions, *inner.definitions))


def steps_of_graph(
    nodes: Iterable[torch.fx.Node], values: Mapping[torch.fx.Node, Any]
) -> dict[torch.fx.Node, Step]:
    """A step for each of the calls `nodes` of an FX graph. Its one result is the node's value.

    `values` has the `Variable` or the plain value for each other node that they read.
    """
    known = dict(values)
    steps: dict[torch.fx.Node, Step] = {}
    for node in nodes:
        args, kwargs = plain(torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__))
        function = _function_of(node)
        if function == "getattr":
            function, args = f"torch.Tensor.{args[1]}.__get__", args[:1]
        name = f"v{len(steps)}"
        steps[node], known[node] = Step(function, args, kwargs, (name,)), Variable(name)
    return steps


def _function_of(node: torch.fx.Node) -> str:
    target: Any = node.target
    if node.op == "call_method" and is_name(target):
        return f"torch.Tensor.{target}"
    if node.op == "call_function":
        if target is operator.getitem:
            return "torch.Tensor.__getitem__"
        if target is getattr and isinstance(node.args[1], str) and is_name(node.args[1]):
            return "getattr"
        if getattr(operator, own := getattr(target, "__name__", ""), None) is target:
            return f"operator.{own}"
        if (name := function_name(target)) is not None:
            return name
    raise NotReproducibleError(
        f"{node.name} is not one of torch's own operators, so it needs the model's code"
    )
