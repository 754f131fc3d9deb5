"""The ``nonfinite`` feature: the hooks that hand calls to the classifier."""

import contextlib
import inspect
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import attrs
import torch
from torch import nn

import optap
from optap.features import FeatureTap
from optap.provisional import is_capturing_graph
from optap.tracing import (
    Call,
    GradientWatch,
    Run,
    Selector,
    after_backward,
    map_tensors,
    named_tensors,
    tensors_in,
)
from optap_plugins.capture import CapturedCall
from optap_plugins.capture.tensors import overwrites_first
from optap_plugins.features.nonfinite import calls
from optap_plugins.features.nonfinite.calls import DeferredChecks, Operation
from optap_plugins.features.nonfinite.classifier import OriginClassifier
from optap_plugins.features.nonfinite.findings import FaultReporter
from optap_plugins.features.nonfinite.functions import FunctionCall, FunctionWatch
from optap_plugins.features.nonfinite.operators import (
    ALLOCATORS,
    IGNORE_FIRST,
    NORMS,
    VIEWS,
    reads,
    running_statistics,
    treated_as,
)
from optap_plugins.features.nonfinite.optimizers import OptimizerWatch
from optap_plugins.features.nonfinite.repro import FirstFault
from optap_plugins.features.nonfinite.values import TensorSnapshot, is_surely_finite, readable

_COPY_BYTES = 1 << 28  # of all that one in-place call overwrites; beyond it, only the range is kept


@attrs.define(kw_only=True)
class NonFinite:
    """Records the operator at which a NaN or an overflow is born, forward or backward.

    Options:
        action: what a finding does beside its record: warn, print (a line on stderr), raise, or
            record (nothing more).
        save: write the operator's inputs to the run folder, so that the call can be replayed.
        ignore: selectors of operators whose NaNs and overflows are intended. They are reported only if
            they do harm.
        backward: watch the gradients too.
        repeats: on how many steps the same finding is recorded.
        loss_scaling: whether a loss scaler makes gradients overflow on purpose. By default, true while
            a torch GradScaler has a scale above 1.
    """

    action: Literal["warn", "print", "raise", "record"] = attrs.field(
        default="warn", validator=attrs.validators.in_(("warn", "print", "raise", "record"))
    )
    save: bool = False
    ignore: tuple[str, ...] = ()
    backward: bool = True
    repeats: int = attrs.field(default=10, validator=attrs.validators.ge(1))
    loss_scaling: bool | None = None
    _tap: FeatureTap = attrs.field(init=False, repr=False)
    _ignored: Selector | None = attrs.field(init=False, repr=False)
    _classifier: OriginClassifier = attrs.field(init=False, repr=False)
    _checks: DeferredChecks = attrs.field(init=False, repr=False)
    _kept: "weakref.WeakSet[Operation]" = attrs.field(init=False, factory=weakref.WeakSet, repr=False)
    # The models that have run with gradients since the last backward.
    _trained: set[FeatureTap] = attrs.field(init=False, factory=set, repr=False)
    _first: FirstFault | None = attrs.field(init=False, default=None, repr=False)
    _functions: FunctionWatch = attrs.field(init=False, repr=False)
    _attached: bool = attrs.field(init=False, default=False, repr=False)

    def __attrs_post_init__(self) -> None:
        self._ignored = Selector(self.ignore) if self.ignore else None

    def attach(self, tap: FeatureTap) -> None:
        if self.save and tap.folder is None:
            raise optap.ConfigError("nonfinite saves into the run folder, and there is none. Give out= (-o).")
        if not tap.shared:
            first = FirstFault.take()
            checks = DeferredChecks()
            optimizers = OptimizerWatch(checks.flush)
            report = FaultReporter(self.action, self.save, self.repeats, first, optimizers).report
            tap.shared.update(
                first=first,
                classifier=OriginClassifier(
                    report, keep=self._keeps, loss_scaling=self.loss_scaling, ignore=self._ignored
                ),
                checks=checks,
                optimizers=optimizers,
                functions=FunctionWatch(),
            )
        self._tap, self._classifier, self._checks = tap, tap.shared["classifier"], tap.shared["checks"]
        self._first, self._functions = tap.shared["first"], tap.shared["functions"]
        tap.shared["optimizers"].add(tap)
        self._trained = tap.shared.setdefault("trained", set())
        self._classifier.models.add(tap.model)
        self._attached = True
        tap.around("*", self._around)
        tap.before_forward(self._begin_forward)
        tap.after_forward(self._check_output)

    def _keeps(self, snapshots: list[TensorSnapshot]) -> bool:
        """Whether these tensors of a call must outlive it, for a later finding there."""
        return self.save or (self._first is not None and self._first.keeps(snapshots))

    def end_step(self, step: int) -> None:
        try:
            self._checks.flush()
        finally:
            # The graph, which holds these through its hooks, may live on in a variable such as `loss`.
            for operation in self._kept:
                operation.release()
                operation.gradients.clear()
            self._kept.clear()

    def detach(self) -> None:
        self._attached = False
        self._tap.shared["optimizers"].remove(self._tap)
        self._trained.discard(self._tap)

    def _around(self, call: Call, run: Run) -> Any:
        like = treated_as(call)
        if self.backward and torch.is_grad_enabled():
            self._functions.look_at(call.tensors, self._on_function_backward, call.module)
        else:
            self._functions.latest = self._on_function_backward, call.module
        if like in VIEWS or is_capturing_graph():
            return run(in_place=True)
        return self._normalize(call, run) if like in NORMS else self._check(call, run)

    def _normalize(self, call: Call, run: Run) -> Any:
        """An infinite running variance gives a finite result, now and later: it needs a look of its own."""
        statistics, updates = running_statistics(call)
        before = {id(tensor): TensorSnapshot(tensor) for tensor in statistics}
        targets = list(before.values()) if updates else []
        for snapshot in targets:
            snapshot.protect(_COPY_BYTES)
        result = self._check(call, run)
        if any(calls.waits(tensor) or not is_surely_finite(tensor) for tensor in statistics):
            inputs = [before.get(id(tensor)) or TensorSnapshot(tensor) for tensor in call.tensors]
            operation = self._describe(call, inputs, statistics, targets)
            operation.operands = [*before.values(), *inputs[:updates]]
            self._submit(operation)
        return result

    def _check(self, call: Call, run: Run) -> Any:
        is_watched = self.backward and torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors)
        if is_watched or overwrites_first(call) or "out" in call.kwargs:
            return self._follow(call, run, is_watched)
        result = run(in_place=True)
        # Nearly every call of a healthy forward ends here.
        if type(result) is torch.Tensor and treated_as(call) not in ALLOCATORS:
            if (call.args and result is call.args[0]) or not (
                result.is_floating_point() or result.is_complex()
            ):
                return result
            if not calls.waits(result) and is_surely_finite(result):
                return result
        if outputs := tensors_in(result):
            self._submit(
                self._describe(call, [TensorSnapshot(tensor) for tensor in call.tensors], outputs, [])
            )
        return result

    def _follow(self, call: Call, run: Run, is_watched: bool) -> Any:
        """Run a call that overwrites a tensor or has a backward, whose inputs must be noted first."""
        tensors = call.tensors
        inputs = [TensorSnapshot(tensor) for tensor in tensors]
        first = call.args[0] if call.args else next(iter(call.kwargs.values()), None)
        written = tensors_in(first if overwrites_first(call) else call.kwargs.get("out"))
        targets = [TensorSnapshot(tensor) for tensor in written]
        limit = _COPY_BYTES / max(len(targets), 1)
        for target in targets:
            self._checks.protect(target.storage, limit)
        if written:
            storages = {id(target.storage) for target in targets}
            for snapshot in inputs[treated_as(call) in IGNORE_FIRST :]:
                if id(snapshot.storage) in storages:
                    snapshot.protect(limit)
        needs_grad = tuple(place for place, tensor in enumerate(tensors) if tensor.requires_grad)
        watch = GradientWatch(call) if is_watched else None
        result = run(in_place=True)
        outputs = tensors_in(result) or written
        if not outputs or (not written and result is first):
            return result
        operation = self._describe(call, inputs, outputs, targets)
        if watch is not None and any(output.requires_grad for output in outputs):
            operation.is_watched, operation.needs_grad = True, needs_grad
            watch.on_outputs(outputs, partial(self._on_output_gradient, operation))
            watch.on_inputs(outputs, partial(self._on_input_gradient, operation))
            if self.save or self._first is not None:
                self._kept.add(operation)
        self._submit(operation)
        return result

    def _describe(
        self,
        call: Call,
        inputs: list[TensorSnapshot],
        outputs: list[torch.Tensor],
        targets: list[TensorSnapshot],
    ) -> Operation:
        like = treated_as(call)
        captured, _ = CapturedCall.capture(call)
        arguments = inputs
        unread: Sequence[TensorSnapshot] = ()
        if "out" in call.kwargs:
            remaining = iter(inputs)
            _, keywords = map_tensors((call.args, call.kwargs), lambda _: next(remaining))
            unread = keywords["out"] if isinstance(keywords["out"], list | tuple) else [keywords["out"]]
            arguments = [snapshot for snapshot in inputs if snapshot not in unread]
        statistics, updates = running_statistics(call) if like in NORMS else ([], False)
        if updates:
            unread = [h for h, t in zip(inputs, call.tensors, strict=True) if any(t is s for s in statistics)]
        results = [TensorSnapshot(tensor) for tensor in outputs]
        if len(targets) == len(results):  # under another hook, the operator has run on a copy
            for snapshot, target in zip(results, targets, strict=True):
                snapshot.storage = snapshot.storage if target.storage is None else target.storage
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if is_distributed and calls.waits(outputs[0]):
            _note_weights(call, inputs)
        elif threading.current_thread() is not threading.main_thread():
            _name_copied_weights(call, inputs)
        return Operation(
            self._tap,
            call.address,
            call.op,
            like,
            call.visit,
            call.source,
            captured,
            inputs,
            arguments,
            reads(like, [snapshot for snapshot in inputs if snapshot not in unread], call.kwargs),
            results,
            bool(targets),
            call.recomputing,
        )

    def _submit(self, operation: Operation) -> None:
        check = partial(self._classifier.forward, operation)
        self._checks.submit(check, operation.outputs, operation, needs=operation.inputs)

    def _on_output_gradient(self, operation: Operation, place: int, gradient: torch.Tensor) -> None:
        if not self._attached:
            return
        if self._trained:
            after_backward(optap.untraced(partial(self._check_parameters, list(self._trained))))
            self._trained.clear()
        with optap.untraced():
            snapshot = operation.gradients[place] = TensorSnapshot(gradient)
            if not snapshot.shape:
                check = partial(self._classifier.differentiated, operation, snapshot)
                self._in_backward(check, operation, snapshot)
            snapshot.release(keep=self._keeps([snapshot]))

    def _on_input_gradient(self, operation: Operation, place: int, gradient: torch.Tensor) -> None:
        if not self._attached:
            return
        with optap.untraced():
            if calls.waits(gradient) or not is_surely_finite(gradient):
                snapshot = TensorSnapshot(gradient)
                check = partial(self._classifier.backward, operation, place, snapshot)
                self._in_backward(check, operation, snapshot)

    def _on_function_backward(self, function: FunctionCall, made: Any, taken: Any) -> None:
        if not self._attached:
            return
        with optap.untraced():
            for place, gradient in enumerate(made):
                if gradient is not None and (calls.waits(gradient) or not is_surely_finite(gradient)):
                    snapshot = TensorSnapshot(gradient)
                    given = [TensorSnapshot(one) for one in taken if one is not None]
                    check = partial(self._classifier.function, self._tap, function, given, place, snapshot)
                    self._in_backward(check, None, snapshot, *given)

    def _in_backward(self, check: Any, operation: Operation | None, *snapshots: TensorSnapshot) -> None:
        self._checks.submit(check, list(snapshots), operation)
        # Before an optimizer overwrites the weights, or a scaler changes its scale.
        if self._checks and not self._checks.is_due_after_backward:
            self._checks.is_due_after_backward = True
            after_backward(optap.untraced(self._checks.flush))

    def _check_parameters(self, taps: list[FeatureTap]) -> None:
        for tap in taps:
            for name, weight in tap.model.named_parameters():
                gradient = weight.grad if weight.is_leaf else None
                if gradient is not None and (calls.waits(gradient) or not is_surely_finite(gradient)):
                    snapshot = TensorSnapshot(gradient)
                    self._checks.submit(
                        partial(self._classifier.accumulated, tap, name, snapshot), [snapshot]
                    )
        self._checks.flush()

    def _begin_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Among many ranks, the gradients are still on their way when a backward ends.
        if self.backward and torch.is_grad_enabled() and self._tap.rank is None:
            self._trained.add(self._tap)
        names: list[str] = []
        with contextlib.suppress(TypeError, ValueError):
            parameters = inspect.signature(module.forward).parameters.values()
            names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        named = {
            names[place] if place < len(names) else f"args[{place}]": arg for place, arg in enumerate(args)
        }
        with self._checks.lock:
            for key, value in (named | kwargs).items():
                for name, tensor in named_tensors(value, key, subscripts=True):
                    if (dense := readable(tensor)) is not None:
                        self._classifier.arguments[dense.untyped_storage()] = name

    def _check_output(self, module: nn.Module, output: Any) -> None:
        if self.backward and torch.is_grad_enabled():
            self._functions.look_at((one for _, one in named_tensors(output)), self._on_function_backward, "")
        with self._checks.lock:
            for name, tensor in named_tensors(output, "output", subscripts=True):
                if calls.waits(tensor) or not is_surely_finite(tensor):
                    snapshot = TensorSnapshot(tensor)
                    self._checks.submit(
                        partial(self._classifier.returned, self._tap, name, snapshot), [snapshot]
                    )
            self._checks.flush()


def _note_weights(call: Call, inputs: list[TensorSnapshot]) -> None:
    """Note the name and range of the call's weights, which sharding may free before a deferred check."""
    for tensor, snapshot in zip(call.tensors, inputs, strict=True):
        for name, weight in call.owner.named_parameters(call.module, recurse=False):
            if weight is tensor:
                snapshot.name = name
                snapshot.measure()


def _name_copied_weights(call: Call, inputs: list[TensorSnapshot]) -> None:
    """DataParallel's threads run copies of the weights, whose memory does not tell their names."""
    for name, weight in call.owner.named_parameters(call.module, recurse=False):
        for tensor, snapshot in zip(call.tensors, inputs, strict=True):
            if tensor.dtype is weight.dtype and call.parameter_of(tensor) is weight:
                snapshot.name = name
