"""The ``nonfinite`` feature: the hooks that hand calls to the judge."""

import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal

import attrs
import torch
from torch import nn

import optap
from optap.features import FeatureTap
from optap.tracing import Call, GradientWatch, Run, Selector, after_backward, map_tensors, tensors_in
from optap_plugins.capture import CapturedCall
from optap_plugins.features.nonfinite import calls
from optap_plugins.features.nonfinite.calls import Operation, Window
from optap_plugins.features.nonfinite.findings import Findings
from optap_plugins.features.nonfinite.judge import Judge
from optap_plugins.features.nonfinite.operators import (
    ALLOCATORS,
    BLIND,
    NORMS,
    VIEWS,
    overwrites,
    reads,
    running_statistics,
)
from optap_plugins.features.nonfinite.values import Held, is_surely_finite, readable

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
    _judge: Judge = attrs.field(init=False, repr=False)
    _window: Window = attrs.field(init=False, repr=False)
    _kept: "weakref.WeakSet[Operation]" = attrs.field(init=False, factory=weakref.WeakSet, repr=False)
    # The models that have run with gradients since the last backward.
    _trained: set[FeatureTap] = attrs.field(init=False, factory=set, repr=False)
    _attached: bool = attrs.field(init=False, default=False, repr=False)

    def __attrs_post_init__(self) -> None:
        self._ignored = Selector(self.ignore) if self.ignore else None

    def attach(self, tap: FeatureTap) -> None:
        if self.save and tap.folder is None:
            raise optap.ConfigError("nonfinite saves into the run folder, and there is none. Give out= (-o).")
        if not tap.shared:
            report = Findings(self.action, self.save, self.repeats).report
            tap.shared.update(
                judge=Judge(report, keep=self.save, loss_scaling=self.loss_scaling, ignore=self._ignored),
                window=Window(),
            )
        self._tap, self._judge, self._window = tap, tap.shared["judge"], tap.shared["window"]
        self._trained = tap.shared.setdefault("trained", set())
        self._judge.models.add(tap.model)
        self._attached = True
        tap.around("*", self._around)
        tap.before_forward(self._begin_forward)
        tap.after_forward(self._check_output)

    def end_step(self, step: int) -> None:
        try:
            self._window.flush()
        finally:
            # The graph, which holds these through its hooks, may live on in a variable such as `loss`.
            for operation in self._kept:
                operation.release()
                operation.gradients.clear()
            self._kept.clear()

    def detach(self) -> None:
        self._attached = False
        self._trained.discard(self._tap)

    def _around(self, call: Call, run: Run) -> Any:
        if call.op in VIEWS:
            return run(in_place=True)
        return self._normalize(call, run) if call.op in NORMS else self._check(call, run)

    def _normalize(self, call: Call, run: Run) -> Any:
        """An infinite running variance gives a finite result, now and later: it needs a look of its own."""
        statistics, updates = running_statistics(call)
        before = {id(tensor): Held(tensor) for tensor in statistics}
        targets = list(before.values()) if updates else []
        for held in targets:
            held.protect(_COPY_BYTES)
        result = self._check(call, run)
        if any(calls.waits(tensor) or not is_surely_finite(tensor) for tensor in statistics):
            inputs = [before.get(id(tensor)) or Held(tensor) for tensor in call.tensors]
            operation = self._describe(call, inputs, statistics, targets)
            operation.operands = [*before.values(), *inputs[:updates]]
            self._submit(operation)
        return result

    def _check(self, call: Call, run: Run) -> Any:
        is_watched = self.backward and torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors)
        if is_watched or overwrites(call) or "out" in call.kwargs:
            return self._follow(call, run, is_watched)
        result = run(in_place=True)
        # Nearly every call of a healthy forward ends here.
        if type(result) is torch.Tensor and call.op not in ALLOCATORS:
            if (call.args and result is call.args[0]) or not (
                result.is_floating_point() or result.is_complex()
            ):
                return result
            if not calls.waits(result) and is_surely_finite(result):
                return result
        if outputs := tensors_in(result):
            self._submit(self._describe(call, [Held(tensor) for tensor in call.tensors], outputs, []))
        return result

    def _follow(self, call: Call, run: Run, is_watched: bool) -> Any:
        """The call overwrites a tensor, or has a backward."""
        tensors = call.tensors
        inputs = [Held(tensor) for tensor in tensors]
        first = call.args[0] if call.args else next(iter(call.kwargs.values()), None)
        written = tensors_in(first if overwrites(call) else call.kwargs.get("out"))
        targets = [Held(tensor) for tensor in written]
        limit = _COPY_BYTES / max(len(targets), 1)
        for target in targets:
            self._window.protect(target.storage, limit)
        if written:
            storages = {id(target.storage) for target in targets}
            for held in inputs[call.op in BLIND :]:
                if id(held.storage) in storages:
                    held.protect(limit)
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
            if self.save:
                self._kept.add(operation)
        self._submit(operation)
        return result

    def _describe(
        self, call: Call, inputs: list[Held], outputs: list[torch.Tensor], targets: list[Held]
    ) -> Operation:
        captured, _ = CapturedCall.capture(call)
        arguments, unread = inputs, []
        if "out" in call.kwargs:
            remaining = iter(inputs)
            _, keywords = map_tensors((call.args, call.kwargs), lambda _: next(remaining))
            unread = keywords["out"] if isinstance(keywords["out"], list | tuple) else [keywords["out"]]
            arguments = [held for held in inputs if held not in unread]
        statistics, updates = running_statistics(call) if call.op in NORMS else ([], False)
        if updates:
            unread = [h for h, t in zip(inputs, call.tensors, strict=True) if any(t is s for s in statistics)]
        results = [Held(tensor) for tensor in outputs]
        if len(targets) == len(results):  # under another hook, the operator has run on a copy
            for held, target in zip(results, targets, strict=True):
                held.storage = held.storage if target.storage is None else target.storage
        if (
            calls.waits(outputs[0])
            and torch.distributed.is_available()
            and torch.distributed.is_initialized()
        ):
            _note_weights(call, inputs)
        return Operation(
            self._tap,
            call.address,
            call.op,
            call.visit,
            call.source,
            captured,
            inputs,
            arguments,
            reads(call.op, [held for held in inputs if held not in unread], call.kwargs),
            results,
            bool(targets),
            call.recomputing,
        )

    def _submit(self, operation: Operation) -> None:
        self._window.submit(partial(self._judge.forward, operation), operation.outputs, operation.inputs)

    def _on_output_gradient(self, operation: Operation, place: int, gradient: torch.Tensor) -> None:
        if not self._attached:
            return
        if self._trained:
            after_backward(optap.untraced(partial(self._check_parameters, list(self._trained))))
            self._trained.clear()
        with optap.untraced():
            held = operation.gradients[place] = Held(gradient)
            if not held.shape:
                self._in_backward(partial(self._judge.differentiated, operation, held), held)
            held.release(keep=self.save)

    def _on_input_gradient(self, operation: Operation, place: int, gradient: torch.Tensor) -> None:
        if not self._attached:
            return
        with optap.untraced():
            if calls.waits(gradient) or not is_surely_finite(gradient):
                held = Held(gradient)
                self._in_backward(partial(self._judge.backward, operation, place, held), held)

    def _in_backward(self, job: Any, held: Held) -> None:
        self._window.submit(job, [held])
        # Before an optimizer overwrites the weights, or a scaler changes its scale.
        if self._window and not self._window.is_due_after_backward:
            self._window.is_due_after_backward = True
            after_backward(optap.untraced(self._window.flush))

    def _check_parameters(self, taps: list[FeatureTap]) -> None:
        for tap in taps:
            for name, weight in tap.model.named_parameters():
                gradient = weight.grad if weight.is_leaf else None
                if gradient is not None and (calls.waits(gradient) or not is_surely_finite(gradient)):
                    held = Held(gradient)
                    self._window.submit(partial(self._judge.accumulated, tap, name, held), [held])
        self._window.flush()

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
        with self._window.lock:
            for key, value in (named | kwargs).items():
                for name, tensor in _named_tensors(key, value):
                    if (dense := readable(tensor)) is not None:
                        self._judge.arguments[dense.untyped_storage()] = name

    def _check_output(self, module: nn.Module, output: Any) -> None:
        with self._window.lock:
            for name, tensor in _named_tensors("output", output):
                if calls.waits(tensor) or not is_surely_finite(tensor):
                    held = Held(tensor)
                    self._window.submit(partial(self._judge.returned, self._tap, name, held), [held])
            self._window.flush()


def _note_weights(call: Call, inputs: list[Held]) -> None:
    """By the time that a waiting call is examined, sharding may have taken its weights away."""
    for tensor, held in zip(call.tensors, inputs, strict=True):
        for name, weight in call.owner.named_parameters(call.module, recurse=False):
            if weight is tensor:
                held.name = name
                held.measure()


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from _named_tensors(f"{name}[{key!r}]", item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _named_tensors(f"{name}.{field.name}", getattr(value, field.name, None))
