"""Find the plan for each call, compiling what is new or out of date, and build the call's result."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import attrs
import torch

from optap import OptapError
from optap.provisional import OffloadOptions, warn
from optap_plugins.offload.batch_plan import BatchPlan, require_fills, require_padding
from optap_plugins.offload.batching.axes import Shapes, check_names, reshaped, shapes_of, size_on
from optap_plugins.offload.bound_executable import output_bounds
from optap_plugins.offload.export.compilation import Compilation, WeightSnapshot
from optap_plugins.offload.export.weights import ChangeDetector, check_weights
from optap_plugins.offload.flattening.flat_module import Arguments, FlatModule, Parts, Signature
from optap_plugins.offload.flattening.values import TENSOR, build, leaves, part_names
from optap_plugins.offload.offsets import build_unsigned
from optap_plugins.offload.options import check_size, padded_length, split_batch

_MAX_PLANS = 4096
_MANY_GRAPHS = 8


class _NoBackward(torch.autograd.Function):
    """Attaches outputs to autograd, so that a backward through them fails instead of training nothing."""

    @staticmethod
    def forward(ctx: Any, name: str, weight: torch.Tensor, outputs: Parts) -> tuple[torch.Tensor, ...]:
        ctx.module_name = name
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise OptapError(
            f"The offloaded {ctx.module_name} has no gradients. Train the original, or freeze it."
        )


class Planner:
    """Keeps the compilations and batch plans of one module, and drops them when the module changes.

    Each `Runner` has one. Plans are stored by the structure, dtypes, shapes and devices of the arguments,
    so a call like an earlier one costs a check for changes and one look-up.
    """

    def __init__(self, module: torch.nn.Module, options: OffloadOptions) -> None:
        self.module, self.options = module, options
        self.signature = Signature(module)
        self._lock = threading.RLock()
        self._detector: ChangeDetector | None = None
        self._weights: WeightSnapshot | None = None
        self._compilations: list[Compilation] = []
        self._plans: dict[Hashable, tuple[BatchPlan, list[int] | None]] = {}
        self._has_warned = False
        self._example: tuple[FlatModule, Parts, Shapes] | None = None

    def start(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BatchPlan:
        """Compile the example, and raise now any error of the strategy that a later call would meet."""
        arguments, parts = self.signature.flatten(args, kwargs)
        names = part_names([leaf for name, spec in arguments for leaf in leaves(spec, name)])
        check_names(self.options, names, list(self.signature.parameters))
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self._drop_stale()
            compilation, order = self._compilation(arguments, len(args), parts)
            output_bounds(compilation, strict=True)
            self._example = (
                compilation.flat,
                compilation.example,
                shapes_of([parts[index] for index in order]),
            )
            batch, strategy = compilation.input_axes.batch, self.options.strategy
            if batch and self.options.max_batch is None and not strategy.needs_dynamic_shapes:
                size = size_on(shapes_of([parts[index] for index in order]), batch)
                bound = getattr(strategy, "max_batch", None) or max(size, 1)
                check_size("max_batch", bound)
                self.options = compilation.options = attrs.evolve(self.options, max_batch=bound)
            _check_strategy(compilation)
        return self.prepare(*self.signature.flatten(args, kwargs), len(args))[0]

    def example_call(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """A call like the one that `start` was given. A copy of an offloaded module has had none."""
        if self._example is None:
            return None
        flat, parts, shapes = self._example
        return flat.call_for(reshaped(parts, shapes))

    def prepare(
        self, arguments: Arguments, parts: Parts, positional: int, adjust: bool = True
    ) -> tuple[BatchPlan, Parts]:
        """The plan for a call, and the call's parts in the order that the plan expects."""
        key = (adjust, arguments, *[(part.dtype, part.shape, part.device) for part in parts])
        detector = self._detector
        found = self._plans.get(key) if detector is not None and detector.is_current() else None
        if found is None:
            with self._lock, torch.inference_mode(False), torch.no_grad():
                self._drop_stale()
                found = self._plans.get(key) or self._plan(key, arguments, parts, positional, adjust)
        plan, order = found
        return plan, parts if order is None else [parts[index] for index in order]

    def _plan(
        self, key: Hashable, arguments: Arguments, parts: Parts, positional: int, adjust: bool
    ) -> tuple[BatchPlan, list[int] | None]:
        compilation, order = self._compilation(arguments, positional, parts)
        plan = BatchPlan(compilation, [parts[index] for index in order], adjust=adjust)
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
        """The compilation that fits a call, made if there is none, and its order of the call's parts."""
        canonical, order = self.signature.canonical(arguments)
        flat = FlatModule(self.module, canonical, arguments, positional)
        parts = [parts[index] for index in order]
        for compilation in reversed(self._compilations):
            if compilation.fits(flat, parts):
                return compilation, order
        assert self._weights is not None
        self._compilations.append(Compilation(flat, parts, self.options, self._weights))
        self._detector = self._new_detector()
        return self._compilations[-1], order

    def _new_detector(self) -> ChangeDetector:
        volatile = {key for each in self._compilations for key in each.volatile}
        return ChangeDetector(
            self.module, volatile, [it for each in self._compilations for it in each.constants]
        )

    def _drop_stale(self) -> None:
        """If the module has changed, drop the plans; and the exported graphs too, unless only values did."""
        if self._detector is not None and self._detector.is_current():
            return
        # The plans go first: a thread that sees the new detector must not find an old plan.
        self._plans = {}
        if self._detector is None or not self._detector.only_values_changed():
            self._compilations = []
        check_weights(self.module, self.options.offline)
        detector = self._new_detector()
        self._weights = WeightSnapshot(self.module, self.options)
        for compilation in self._compilations:
            compilation.reset(self._weights)
        self._detector = detector

    def invalidate(self) -> None:
        with self._lock:
            self._plans, self._compilations, self._detector, self._weights = {}, [], None, None

    def trainable_weight(self, plan: BatchPlan, parts: Parts) -> torch.Tensor | None:
        """With gradients on: refuse an input that needs them, and find a weight that does."""
        for index, part in enumerate(parts):
            if part.requires_grad:
                raise OptapError(
                    f"The input {plan.compilation.input_names[index]!r} requires gradients, which the "
                    f"offloaded {plan.compilation.name} cannot give. Call it under torch.no_grad()."
                )
        for weight in self._detector.parameters if self._detector else self.module.parameters():
            if weight.requires_grad:
                return weight
        return None

    def finish(self, plan: BatchPlan, outputs: Parts, weight: torch.Tensor | None) -> Any:
        """The result in the module's own structure. With a trainable `weight`, its backward fails."""
        compilation = plan.compilation
        if weight is not None and outputs:
            outputs = _NoBackward.apply(compilation.name, weight, outputs)  # type: ignore[no-untyped-call]
        if compilation.result is TENSOR:
            return outputs[0]
        if self.options.adjust_offset:
            return build_unsigned(compilation.result, compilation.outputs, outputs)
        return build(compilation.result, iter(outputs))


def _check_strategy(compilation: Compilation) -> None:
    """Raise if the strategy would pad some batch or sequence, and padding changes this module's results."""
    options = compilation.options
    bound = options.max_batch or 3
    runs = [run for batch in {1, 3, bound - 1} if 0 < batch <= bound for run in split_batch(options, batch)]
    if options.batch_axes is not None and any(rows != size for rows, size in runs):
        require_padding(compilation)
    if options.max_seq and not compilation.input_axes.seq:
        warn(f"max_seq has no effect: no input of {compilation.name} has a sequence axis. See seq_axes.")
    elif options.max_seq and padded_length(options, 1) != 1:
        require_fills(compilation)
