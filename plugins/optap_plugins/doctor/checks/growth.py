"""The check ``growth``."""

import math
from collections import deque
from typing import Any, Literal

import attrs
import torch

from optap.tracing import Call
from optap_plugins.capture.tensors import dtype_name
from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.samples import largest, read, readable
from optap_plugins.features.nonfinite.operators import ALLOCATORS, MOVES, VIEWS
from optap_plugins.features.training.steps import OptimizerStep
from optap_plugins.wording import figure

_What = Literal["attention", "logits", "exponent", "activation"]

_SATURATED = {"attention": 80.0, "logits": 100.0}  # at which a softmax is one-hot in float32
_RISE = 4  # over the start, for a value that is near a limit
_RUNAWAY = 1000  # over the start, for one that is not
_POSITIONS = 256  # of queries and of keys, among which the logits of fused attention are computed
_LOSSES = frozenset({"cross_entropy", "log_softmax", "binary_cross_entropy_with_logits"})
_ADVICE = {
    "attention": (
        "Normalize the queries and keys, or cap the logits. "
        "Check the 1 / sqrt(d) scale and the learning rate."
    ),
    "logits": "Add a z-loss, label smoothing or weight decay, or cap the logits.",
    "exponent": "Clamp its input, or use a form that subtracts the maximum first.",
    "activation": "Normalize before it, add weight decay, or lower the learning rate.",
}


@attrs.frozen
class _Place:
    """A tensor that is followed: the result of an operator, or the logits that go into one."""

    what: _What
    address: str | None
    op: str
    source: str | None = attrs.field(eq=False)
    dtype: torch.dtype = attrs.field(eq=False)

    def limit(self) -> float:
        """The size from which it is near saturation or overflow."""
        most = torch.finfo(self.dtype).max
        return _SATURATED.get(self.what) or (0.6 * math.log(most) if self.what == "exponent" else most / 16)


@attrs.define
class _Curve:
    """The size of one `_Place` at the start and on the latest inspected steps."""

    first_step: int
    first: float
    latest: deque[float] = attrs.Factory(lambda: deque(maxlen=3))
    earlier: deque[float] = attrs.Factory(lambda: deque(maxlen=3))
    """As `latest`, but each from a step that is a quarter later in the run. They show a slow rise."""
    _next_age: float = 0

    def add(self, size: float, age: int) -> None:
        self.latest.append(size)
        if age >= self._next_age:
            self.earlier.append(size)
            self._next_age = 1.25 * age

    @property
    def is_rising(self) -> bool:
        """Twice in a row, so that one odd batch is no trend."""
        is_sustained = len(self.earlier) == 3 and min(self.latest) > self.earlier[1]
        return _rises(self.latest) or (is_sustained and _rises(self.earlier))


def _rises(sizes: deque[float]) -> bool:
    return len(sizes) == 3 and sizes[0] * 1.05 < sizes[1] < sizes[2] / 1.05


def _attention_logits(call: Call) -> torch.Tensor | None:
    """The largest logit inside fused attention, for the first two rows of the batch."""
    given = dict(zip(("query", "key"), call.args, strict=False)) | call.kwargs
    query, key = readable(given.get("query")), readable(given.get("key"))
    if query is None or key is None or query.dim() < 3 or query.dim() != key.dim():
        return None
    query, key = (one[..., :: -(-one.shape[-2] // _POSITIONS), :] for one in (query, key))
    query, key = (one[:2].float() if one.dim() > 3 else one.float() for one in (query, key))
    if query.shape[-3] % key.shape[-3]:
        return None
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale: float = given.get("scale") or query.shape[-1] ** -0.5
    with torch.autocast(query.device.type, enabled=False):
        return largest(query @ key.mT) * scale


class Growth:
    """Finds attention logits, output logits and activations that head for saturation or overflow."""

    needs = "three steps on which operators are tapped"

    def __init__(self) -> None:
        self._sizes: dict[_Place, torch.Tensor] = {}
        self._curves: dict[_Place, _Curve] = {}
        self._first_loss: float | None = None
        self._highest_norm = 0.0
        self._is_done = False

    def _note(self, place: _Place, size: torch.Tensor | None) -> None:
        if size is not None:
            self._sizes.setdefault(place, size)  # one call of a step tells the trend

    def _note_input(self, op: str, address: str | None, source: str | None, given: Any) -> None:
        if (values := readable(given)) is None or not values.is_floating_point():
            return
        is_attention = op == "softmax" and values.dim() >= 3
        what: _What = "exponent" if op == "exp" else "attention" if is_attention else "logits"
        # A mask is far below zero, and a softmax ignores what is.
        size = largest(values) if op == "binary_cross_entropy_with_logits" else values.amax()
        size = size.abs() if what == "logits" else size  # output logits may also all sink together
        self._note(_Place(what, address, op, source, values.dtype), size)

    def on_operator(self, context: CheckContext, call: Call, output: Any) -> None:
        op = call.op
        if (
            self._is_done
            or not (context.is_inspected and context.is_learning)
            or op in VIEWS
            or op in ALLOCATORS
        ):
            return
        values = readable(output)
        if values is None or not values.is_floating_point():
            return
        if op == "scaled_dot_product_attention":
            self._note(
                _Place("attention", call.address, op, call.source, values.dtype), _attention_logits(call)
            )
        elif op in _LOSSES or op in ("softmax", "exp"):
            self._note_input(op, call.address, call.source, call.tensors[0])
        if values.dim() and (op not in MOVES or values.dtype is torch.float16):
            self._note(_Place("activation", call.address, op, call.source, values.dtype), largest(values))

    def on_outside(self, context: CheckContext, op: str, inputs: list[Any], output: Any, source: str) -> None:
        if op in _LOSSES or op in ("softmax", "exp"):
            # The logits belong to the operator that has made them, if that is this model's last.
            last = next((place for place in reversed(self._sizes) if place.what == "activation"), None)
            if last is not None and context.is_last_called and not self._is_done:
                self._note_input("cross_entropy" if op == "softmax" else op, last.address, source, inputs[0])

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        # A gradient far larger than any so far is a sign that costs nothing, on any step.
        if step.grad_norm > _RISE * self._highest_norm:
            self._highest_norm = step.grad_norm
            context.inspect_within(1)
        if self._first_loss is None:
            self._first_loss = step.loss

    def end_step(self, context: CheckContext) -> None:
        if not self._sizes:
            return context.skip_until_inspected()
        sizes, self._sizes = read(self._sizes), {}
        alarms = []
        for place, size in sizes.items():
            if not math.isfinite(size):  # a mask
                continue
            if place.what == "activation" and place.address is not None:
                context.magnitudes[place.address] = size
            curve = self._curves.setdefault(place, _Curve(context.step, max(size, 1.0)))
            curve.add(size, context.age)
            if len(curve.latest) == 3:
                context.note_checked()
            # A regression must grow to the size of its targets, which its first loss tells.
            needed = min(10 * abs(self._first_loss or 0), curve.first * _RUNAWAY**2)
            runaway = max(curve.first * _RUNAWAY, needed)
            threshold = min(max(place.limit(), _RISE * curve.first), runaway)
            if size >= threshold and curve.is_rising:
                alarms.append(place)
            elif self._is_hurried(curve, threshold):
                context.inspect_within(1 + context.age // 16)
        alarms = [place for place in alarms if not (place.address and context.ignores(place.address))]
        if alarms:
            self._report(context, min(alarms, key=lambda place: place.what == "activation"))

    def _is_hurried(self, curve: _Curve, threshold: float) -> bool:
        """Whether it rises fast enough to arrive before the next inspection that is due anyway."""
        size = curve.latest[-1]
        is_climbing = len(curve.latest) > 1 and size > 1.05 * curve.latest[-2] and size > 2 * curve.first
        return is_climbing and size >= min(threshold / 3, 30 * curve.first)

    def _report(self, context: CheckContext, place: _Place) -> None:
        self._is_done, curve = True, self._curves[place]
        size, dtype, most = curve.latest[-1], dtype_name(place.dtype), torch.finfo(place.dtype).max
        subject, danger = {
            "attention": ("attention logits", "The softmax saturates, and then passes no gradient back."),
            "logits": (
                "output logits",
                "The softmax saturates, and one wrong answer then makes the loss jump.",
            ),
            "exponent": ("exponents", f"exp overflows {dtype} at {math.log(most):.0f}."),
            "activation": ("results", f"{dtype} overflows at {figure(most)}."),
        }[place.what]
        context.report(
            f"The {subject} at {place.address} have grown from {figure(curve.first)} or less at step "
            f"{curve.first_step} to {figure(size)}, and are still rising. {danger}",
            advice=_ADVICE[place.what],
            address=place.address,
            source=place.source,
            details={"what": place.what, "first": curve.first, "size": size},
        )
