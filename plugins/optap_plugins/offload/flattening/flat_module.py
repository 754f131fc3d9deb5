"""A module and one structure of arguments, as a function from plain tensors to plain tensors."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from optap import OptapError
from optap_plugins.offload._torch import forward_hook_tables
from optap_plugins.offload.flattening.values import Constant, Flattener, Leaf, Spec, build, leaves, part_names

Arguments = tuple[tuple[str, Spec], ...]
Parts = Sequence[torch.Tensor]


def as_call(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """An example is a value, a tuple of arguments or a mapping of keyword arguments."""
    if isinstance(example, Mapping):
        return (), dict(example)
    return (example if type(example) is tuple else (example,)), {}


class Signature:
    """Names and flattens the arguments of a module's calls, for `Planner`.

    Calls that differ only in positional or keyword passing, in order, or in spelled-out defaults get the
    same canonical arguments, and so share a compilation.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        try:
            self.parameters: Mapping[str, inspect.Parameter] = inspect.signature(module.forward).parameters
        except (TypeError, ValueError):
            self.parameters = {}
        self._positional = [p.name for p in self.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._rank = {name: index for index, name in enumerate(self.parameters)}
        self._flatten = Flattener(results=False)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Arguments, Parts]:
        parts: list[torch.Tensor] = []
        names, flatten = self._positional, self._flatten
        if len(args) > len(names):
            names = [*names, *(f"args.{index}" for index in range(len(args) - len(names)))]
        found = []
        for index, value in enumerate(args):
            found.append((names[index], flatten(value, names[index], parts)))
        for name, value in kwargs.items():
            found.append((name, flatten(value, name, parts)))
        return tuple(found), parts

    def canonical(self, arguments: Arguments) -> tuple[Arguments, list[int]]:
        """The arguments that matter, in the signature's order, and where their parts were."""
        spans, start = {}, 0
        for name, spec in arguments:
            if name in spans:
                raise TypeError(f"forward() got multiple values for argument {name!r}")
            spans[name] = range(start, start := start + len(part_names(list(leaves(spec, name)))))
        kept = [(name, spec) for name, spec in arguments if not self._is_default(name, spec)]
        kept.sort(key=lambda it: self._rank.get(it[0], len(self._rank)))
        return tuple(kept), [index for name, _ in kept for index in spans[name]]

    def _is_default(self, name: str, spec: Spec) -> bool:
        default = self.parameters[name].default if name in self.parameters else inspect.Parameter.empty
        return isinstance(spec, Constant) and spec.kind is type(default) and bool(spec.value == default)


@attrs.frozen(eq=False)
class FlatModule:
    """A module as a function from a list of tensors to a result's spec and a list of tensors.

    `Planner` makes one for each structure of arguments, and it is what gets probed and exported.
    `arguments` are in the signature's order, as the parts are. `written` are the arguments as the caller
    passed them, the first `positional` of them by position.
    """

    module: torch.nn.Module
    arguments: Arguments
    written: Arguments
    positional: int
    flatten: Flattener = attrs.field(factory=lambda: Flattener(results=True))

    @property
    def leaves(self) -> list[tuple[str, Leaf]]:
        return [found for name, spec in self.arguments for found in leaves(spec, name)]

    def call_for(self, parts: Parts) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments that `parts` stand for."""
        rest = iter(parts)
        built = {name: build(spec, rest) for name, spec in self.arguments}
        pairs = [(name, built[name] if name in built else build(spec, rest)) for name, spec in self.written]
        return tuple(value for _, value in pairs[: self.positional]), dict(pairs[self.positional :])

    def __call__(self, parts: Parts) -> tuple[Spec, list[torch.Tensor]]:
        args, kwargs = self.call_for(parts)
        outputs: list[torch.Tensor] = []
        return self.flatten(self.module(*args, **kwargs), "output", outputs), outputs

    def isolated(self) -> "FlatModule":
        """This function on a scratch copy of the module, which probes and exports are free to change."""
        return attrs.evolve(self, module=scratch_copy(self.module))

    def probe(self, parts: Parts) -> tuple[Spec, list[torch.Tensor]]:
        """Run on copies of the inputs, without gradients."""
        with plain_torch(parts):
            return self([part.clone() for part in parts])


def result_leaves(spec: Spec) -> list[tuple[str, Leaf]]:
    named = list(leaves(spec, "output" if isinstance(spec, Leaf) else ""))
    for name, leaf in named:
        if leaf.opaque:
            raise OptapError(f"The result {name!r} is opaque. Only arguments and weights can be.")
    return named


@contextlib.contextmanager
def plain_torch(parts: Parts) -> Iterator[None]:
    """No gradients and no autocast: what is compiled must not depend on where the first call was made."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for kind in {"cpu", *(part.device.type for part in parts)}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def scratch_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A copy with its own submodules, containers and buffers, which shares parameters and all else.

    A module that cannot be copied is returned itself.
    """
    shared: list[Any] = list(module.parameters())
    for child in module.modules():
        for value in vars(child).values():
            if not (callable(value) or isinstance(value, dict | list | set | tuple)):
                shared.append(value)
            elif isinstance(value, dict | list | tuple):
                items = value.values() if isinstance(value, dict) else value
                shared.extend(item for item in items if isinstance(item, torch.Tensor))
        shared.extend(hook for table in forward_hook_tables(child) for hook in table.values())
    memo = {id(value): value for value in shared}
    memo.update({id(buffer): buffer.detach().clone() for buffer in module.buffers()})
    for weight in module.parameters():
        if type(weight) is torch.nn.Parameter and weight.is_inference():
            # torch.export fails on one that was made under inference_mode and requires gradients.
            memo[id(weight)] = torch.nn.Parameter(weight.detach(), requires_grad=False)
    try:
        return copy.deepcopy(module, memo)
    except Exception:
        return module
