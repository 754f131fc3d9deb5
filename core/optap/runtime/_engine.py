"""From a call to its plan, and from the plan's outputs to the result. Compiles what is new or out of date."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import attrs
import torch

from optap._errors import OptapError
from optap._log import warn
from optap.runtime._compilation import Compilation, Weights
from optap.runtime._function import Arguments, Function, Parts, Signature
from optap.runtime._layout import check_names, shapes_of, size_on
from optap.runtime._offsets import build_unsigned
from optap.runtime._options import Options
from optap.runtime._plan import Plan, require_fills, require_padding
from optap.runtime._step import find_hints
from optap.runtime._values import TENSOR, build, leaves, part_names
from optap.runtime._weights import Watch, check_weights

_MAX_PLANS = 4096
_MANY_GRAPHS = 8


class _NoBackward(torch.autograd.Function):
    """Keeps a result attached, so that training on it fails instead of leaving weights untouched."""

    @staticmethod
    def forward(ctx: Any, name: str, weight: torch.Tensor, outputs: Parts) -> tuple[torch.Tensor, ...]:
        ctx.module_name = name
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise OptapError(
            f"The offloaded {ctx.module_name} has no gradients. Train the original, or freeze it."
        )


class Engine:
    def __init__(self, module: torch.nn.Module, options: Options) -> None:
        self.module, self.options = module, options
        self.signature = Signature(module)
        self._lock = threading.RLock()
        self._watch: Watch | None = None
        self._weights: Weights | None = None
        self._compilations: list[Compilation] = []
        self._plans: dict[Hashable, tuple[Plan, list[int] | None]] = {}
        self._has_warned = False

    def start(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Plan:
        """Compile the example, and refuse now what the strategy is bound to do later."""
        arguments, parts = self.signature.flatten(args, kwargs)
        names = part_names([leaf for name, spec in arguments for leaf in leaves(spec, name)])
        check_names(self.options, names, list(self.signature.parameters))
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self._catch_up()
            compilation, order = self._compilation(arguments, len(args), parts)
            find_hints(compilation, strict=True)
            batch, strategy = compilation.layout.batch, self.options.strategy
            if batch and self.options.max_batch is None and not strategy.needs_dynamic_shapes:
                size = size_on(shapes_of([parts[index] for index in order]), batch)
                bound = getattr(strategy, "max_batch", None) or max(size, 1)
                self.options = compilation.options = attrs.evolve(self.options, max_batch=bound)
            _check_strategy(compilation)
        return self.prepare(*self.signature.flatten(args, kwargs), len(args))[0]

    def prepare(
        self, arguments: Arguments, parts: Parts, positional: int, adjust: bool = True
    ) -> tuple[Plan, Parts]:
        key = (adjust, arguments, *[(part.dtype, part.shape, part.device) for part in parts])
        watch = self._watch
        found = self._plans.get(key) if watch is not None and watch.is_current() else None
        if found is None:
            with self._lock, torch.inference_mode(False), torch.no_grad():
                self._catch_up()
                found = self._plans.get(key) or self._plan(key, arguments, parts, positional, adjust)
        plan, order = found
        return plan, parts if order is None else [parts[index] for index in order]

    def _plan(
        self, key: Hashable, arguments: Arguments, parts: Parts, positional: int, adjust: bool
    ) -> tuple[Plan, list[int] | None]:
        compilation, order = self._compilation(arguments, positional, parts)
        plan = Plan(compilation, [parts[index] for index in order], adjust=adjust)
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
            for each in self._compilations:
                each.forget_shapes()
        if not self._has_warned and sum(each.graphs for each in self._compilations) > _MANY_GRAPHS:
            self._has_warned = True
            warn(
                f"{compilation.name} has been compiled more than {_MANY_GRAPHS} times. Each new value of an "
                "argument that is no tensor needs a compilation: pass numbers that vary as tensors."
            )
        self._plans[key] = plan, None if order == sorted(order) else order
        return self._plans[key]

    def _compilation(
        self, arguments: Arguments, positional: int, parts: Parts
    ) -> tuple[Compilation, list[int]]:
        canonical, order = self.signature.canonical(arguments)
        function = Function(self.module, canonical, arguments, positional)
        parts = [parts[index] for index in order]
        for compilation in reversed(self._compilations):
            if compilation.fits(function, parts):
                return compilation, order
        assert self._weights is not None
        self._compilations.append(Compilation(function, parts, self.options, self._weights))
        self._watch = self._new_watch()
        return self._compilations[-1], order

    def _new_watch(self) -> Watch:
        volatile = {key for each in self._compilations for key in each.volatile}
        return Watch(self.module, volatile, [it for each in self._compilations for it in each.constants])

    def _catch_up(self) -> None:
        if self._watch is not None and self._watch.is_current():
            return
        # The plans go first: a thread that sees the new watch must not find an old plan.
        self._plans = {}
        if self._watch is None or not self._watch.only_values_changed():
            self._compilations = []
        check_weights(self.module, self.options.offline)
        watch = self._new_watch()
        self._weights = Weights(self.module, self.options)
        for compilation in self._compilations:
            compilation.reset(self._weights)
        self._watch = watch

    def invalidate(self) -> None:
        with self._lock:
            self._plans, self._compilations, self._watch, self._weights = {}, [], None, None

    def trainable_weight(self, plan: Plan, parts: Parts) -> torch.Tensor | None:
        """With gradients on: refuse an input that needs them, and find a weight that does."""
        for index, part in enumerate(parts):
            if part.requires_grad:
                raise OptapError(
                    f"The input {plan.compilation.input_names[index]!r} requires gradients, which the "
                    f"offloaded {plan.compilation.name} cannot give. Call it under torch.no_grad()."
                )
        for weight in self._watch.parameters if self._watch else self.module.parameters():
            if weight.requires_grad:
                return weight
        return None

    def finish(self, plan: Plan, outputs: Parts, weight: torch.Tensor | None) -> Any:
        compilation = plan.compilation
        if weight is not None and outputs:
            outputs = _NoBackward.apply(compilation.name, weight, outputs)  # type: ignore[no-untyped-call]
        if compilation.result is TENSOR:
            return outputs[0]
        if self.options.adjust_offset:
            return build_unsigned(compilation.result, compilation.outputs, outputs)
        return build(compilation.result, iter(outputs))


def _check_strategy(compilation: Compilation) -> None:
    options = compilation.options
    bound = options.max_batch or 3
    runs = [run for batch in {1, 3, bound - 1} if 0 < batch <= bound for run in options.runs(batch)]
    if options.batch_axes is not None and any(rows != size for rows, size in runs):
        require_padding(compilation)
    if options.max_seq and not compilation.layout.seq:
        warn(f"max_seq has no effect: no input of {compilation.name} has a sequence axis. See seq_axes.")
    elif options.max_seq and options.run_length(1) != 1:
        require_fills(compilation)
