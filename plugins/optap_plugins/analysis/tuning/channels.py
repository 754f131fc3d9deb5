"""Follow channels through a model, to find where a scale can move from one parameter into others.

A *source* is a parameter that scales the channels of a result: a norm's weight, or the rows of a GEMM's.
Each tensor that comes from it carries *labels*: for every element, the source's channel that it is
proportional to, or -1. Views, ReLU and products pass the labels on, and a GEMM's weight can undo a channel's
scale. Any other use, such as GELU or a residual sum, *pins* the channel: its scale must stay.
"""

import contextlib
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from optap.tracing import Call, Run, map_tensors, tensors_in
from optap_plugins.analysis.tuning.channel_map import Axis, ChannelMap, Reader, Source, add_counts, add_reader
from optap_plugins.features.quantization.parameter_names import ParameterNames

Labels: TypeAlias = dict[Axis, torch.Tensor]
"""By source. Each has the shape of the tensor that it labels."""

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone", "detach"}
_PROPORTIONAL = _CASTS | {"relu", "relu_", "leaky_relu", "leaky_relu_", "neg", "dropout", "mul_", "div"}
_TRANSPOSES = {"t", "T", "mT", "transpose", "permute", "movedim"}
_MOVES = _TRANSPOSES | {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "repeat_interleave"),
    *("getitem", "narrow", "select", "split", "chunk", "unbind", "cat"),
}
_POOLS = {f"{kind}_pool{size}d" for kind in ("max", "avg", "adaptive_avg") for size in "123"}
# The positions of the weight and the bias among the arguments, and the axis of the channels.
_NORMS = {
    "layer_norm": (2, 3, -1),
    "rms_norm": (2, None, -1),
    "group_norm": (2, 3, 1),
    "batch_norm": (3, 4, 1),
}
# The keywords and positions of the activation, the weight and the bias; and the weight's summed axis.
_GEMMS = {
    "linear": ({"input": 0, "weight": 1, "bias": 2}, 1),
    "addmm": ({"mat1": 1, "mat2": 2, "input": 0}, 0),
    "matmul": ({"input": 0, "other": 1}, 0),
    "mm": ({"input": 0, "mat2": 1}, 0),
    **{f"conv{size}d": ({"input": 0, "weight": 1, "bias": 2}, 1) for size in "123"},
}


class ChannelTracer:
    """An ``around`` hook for every operator, which fills a `ChannelMap` for `smooth_outliers`."""

    def __init__(self, model: nn.Module) -> None:
        self.found = ChannelMap()
        self._names = ParameterNames(model)
        self._labels = WeakIdKeyDictionary()  # type: ignore[no-untyped-call,unused-ignore]

    def __call__(self, call: Call, run: Run) -> Any:
        given = {id(tensor): labels for tensor in call.tensors if (labels := self._labels.get(tensor))}
        if call.op not in _CASTS | _TRANSPOSES:  # else the call that takes the result counts
            add_counts(
                self.found.calls, dict.fromkeys(filter(None, (self._name(call, t) for t in call.tensors)), 1)
            )
        result = run(in_place=True)
        outputs = tensors_in(result)
        made = self._follow(call, outputs, given) if outputs and all(map(_is_plain, outputs)) else []
        for labels in given.values():  # those that `_follow` has not taken out
            self._pin(labels)
        for tensor, labels in zip(outputs, made or [{}] * len(outputs), strict=True):
            self._labels[tensor] = labels
        return result

    def pin_output(self, output: Any) -> None:
        for tensor in tensors_in(output):
            self._pin(self._labels.get(tensor) or {})

    def _pin(self, labels: Labels) -> None:
        for key, channels in labels.items():
            pinned = self.found.sources[key].pinned
            pinned[_compact(channels).flatten().long().cpu()] = True

    def _follow(self, call: Call, outputs: list[torch.Tensor], given: dict[int, Labels]) -> list[Labels]:
        """The labels of each result. It takes the inputs whose labels it accounts for out of `given`."""
        op, output, first = call.op, outputs[0], call.args[0] if call.args else None
        if op in _MOVES:
            return _moved(call, len(outputs), given)
        if len(outputs) > 1 or "out" in call.kwargs or not output.is_floating_point():
            return []
        if op in _NORMS:
            weight, bias, axis = _NORMS[op]
            made = _argument(call, "weight", weight), bias and _argument(call, "bias", bias)
            return [self._source(call, made[0], 0, made[1], output, axis) if _is_vector(made[0]) else {}]
        if op in _GEMMS and (labels := self._gemm(call, output, given)) is not None:
            return [labels]
        if op in ("matmul", "bmm", "scaled_dot_product_attention"):
            value = _argument(call, "value", 2) if op.startswith("scaled") else _argument(call, "other", 1)
            return [_mixed_rows(given, value, output)] if _used_once(call, value) else []
        if op in _POOLS and output.dim() == int(op[-2]) + 2:
            vectors = {key: _along(channels, 1) for key, channels in given.get(id(first), {}).items()}
            if all(vector is not None for vector in vectors.values()):
                given.pop(id(first), None)
                return [{key: _spread(v, output, 1) for key, v in vectors.items() if v is not None}]
        # ``1 / x`` is a div too, with x as its first argument.
        is_other_division = call.kwargs.get("rounding_mode") or getattr(call.func, "__name__", "").startswith(
            "__r"
        )
        if op in _PROPORTIONAL and _used_once(call, first) and not is_other_division:
            return [
                {key: channels.expand(output.shape) for key, channels in given.pop(id(first), {}).items()}
            ]
        if op in ("mul", "add") and len(call.args) == 2 and _used_once(call, first):
            return [(self._product if op == "mul" else self._biased)(call, output, given)]
        return []

    def _product(self, call: Call, output: torch.Tensor, given: dict[int, Labels]) -> Labels:
        labels: Labels = {}
        for factor in call.args:
            if labels.keys().isdisjoint(given.get(id(factor), {})):
                labels |= {key: it.expand(output.shape) for key, it in given.pop(id(factor), {}).items()}
            if _is_vector(factor) and factor.shape == output.shape[-1:]:
                labels |= self._source(call, factor, 0, None, output, -1)
        return labels

    def _biased(self, call: Call, output: torch.Tensor, given: dict[int, Labels]) -> Labels:
        """A bias that is added in a call of its own becomes part of the source."""
        value, bias = call.args if _is_vector(call.args[1]) else call.args[::-1]
        axis, labels = self._axis(call, bias, 0) if _is_vector(bias) else None, given.get(id(value), {})
        if axis is None or len(labels) != 1 or value.shape != output.shape:
            return {}
        ((key, channels),) = labels.items()
        source, vector = self.found.sources[key], _along(channels, -1)
        if vector is None or not (
            len(bias) == len(source.pinned) - 1 and vector.tolist() == [*range(len(bias))]
        ):
            return {}
        source.parameters.add(axis)
        add_counts(source.calls, {axis[0]: 1})
        return given.pop(id(value))

    def _gemm(self, call: Call, output: torch.Tensor, given: dict[int, Labels]) -> Labels | None:
        """Note the weight as a reader, and give the labels of its own rows. None if it has no weight."""
        places, summed = _GEMMS[call.op]
        activation, weight, bias, *_ = *(_argument(call, *place) for place in places.items()), None
        is_conv = call.op.startswith("conv")
        axis = self._axis(call, weight, summed)
        if axis is None or not (is_conv or weight.dim() == 2) or not _is_plain(activation):
            return None
        channel_axis = 1 - weight.dim() if is_conv else -1
        if activation.numel() and activation.shape[channel_axis] == weight.shape[summed]:  # it has no groups
            for key, channels in given.pop(id(activation), {}).items():
                if (vector := _along(channels, channel_axis)) is None:
                    self._pin({key: channels})
                    continue
                amaxes = _amax(activation, channel_axis), _amax(weight, summed)
                add_reader(self.found.sources[key], Reader(call.address, axis, vector.long().cpu(), *amaxes))
                add_counts(self.found.sources[key].calls, {axis[0]: 1})
        return self._source(call, weight, 1 - summed, bias, output, channel_axis)

    def _source(
        self, call: Call, weight: Any, axis: int, bias: Any, output: torch.Tensor, along: int
    ) -> Labels:
        key = self._axis(call, weight, axis)
        added = self._axis(call, bias, 0) if _is_vector(bias) and len(bias) == weight.shape[axis] else None
        if key is None or (bias is not None and added is None):
            return {}
        size = weight.shape[axis]
        if key not in self.found.sources:
            self.found.sources[key] = Source(
                call.address, {key}, torch.zeros(size + 1, dtype=torch.bool, device="cpu")
            )
        source = self.found.sources[key]
        for name, at in filter(None, (key, added)):
            source.parameters.add((name, at))
            add_counts(source.calls, {name: 1})
        return {key: _spread(torch.arange(size, dtype=torch.int32, device=output.device), output, along)}

    def _name(self, call: Call, tensor: torch.Tensor) -> str | None:
        parameter = call.parameter_of(tensor)
        return self._names.of(parameter) if isinstance(parameter, nn.Parameter) else None

    def _axis(self, call: Call, tensor: Any, axis: int) -> Axis | None:
        """`axis` of `tensor` as an axis of the parameter that it is, or is a cast or the transpose of."""
        parameter = call.parameter_of(tensor) if _is_plain(tensor) else None
        if type(parameter) is not nn.Parameter or (name := self._names.of(parameter)) is None:
            return None
        layout = parameter.shape, parameter.stride()
        if (tensor.shape, tensor.stride()) == layout:
            return name, axis
        return (
            (name, 1 - axis)
            if tensor.dim() == 2 and (tensor.shape[::-1], tensor.stride()[::-1]) == layout
            else None
        )


def _argument(call: Call, keyword: str, position: int) -> Any:
    return call.args[position] if position < len(call.args) else call.kwargs.get(keyword)


def _used_once(call: Call, value: object) -> bool:
    return sum(tensor is value for tensor in call.tensors) <= 1


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_nested
    )


def _is_vector(value: Any) -> bool:
    return _is_plain(value) and value.dim() == 1


def _moved(call: Call, count: int, given: dict[int, Labels]) -> list[Labels]:
    """Run the view or the copy on the labels themselves."""
    data = tensors_in(call.args[:1])
    made: list[Labels] = [{} for _ in range(count)]
    # Indices may choose by the data, as a router does. Then other batches reach other readers.
    if len(data) < len(call.tensors) or any(isinstance(argument, torch.dtype) for argument in call.args):
        return made
    with contextlib.suppress(RuntimeError):  # a view that only the tensor's own strides allow
        for key in {key: None for tensor in data for key in given.get(id(tensor), {})}:

            def labels_of(tensor: torch.Tensor, key: Axis = key) -> torch.Tensor:
                labels = torch.empty_like(tensor, dtype=torch.int32)
                known = given.get(id(tensor), {})
                return labels.copy_(known[key]) if key in known else labels.fill_(-1)

            moved = call.func(map_tensors(call.args[0], labels_of), *call.args[1:], **call.kwargs)
            for labels, channels in zip(made, tensors_in(moved), strict=True):
                labels[key] = channels
        for tensor in data:
            given.pop(id(tensor), None)
    return made


def _mixed_rows(given: dict[int, Labels], value: Any, output: torch.Tensor) -> Labels:
    """Attention mixes the rows of `value`, and keeps its columns apart."""
    labels = given.get(id(value), {})
    if not labels or not value.numel() or value.dim() != output.dim() or value.dim() < 2:
        return {}
    rows = {key: channels[..., :1, :] for key, channels in labels.items()}
    if not all(bool((labels[key] == row).all()) for key, row in rows.items()):
        return {}
    del given[id(value)]
    if value.dim() > 2 and value.shape[-3] != output.shape[-3]:  # groups of query heads share a value
        rows = {
            key: row.repeat_interleave(output.shape[-3] // value.shape[-3], -3) for key, row in rows.items()
        }
    return {key: row.expand(output.shape) for key, row in rows.items()}


def _compact(labels: torch.Tensor) -> torch.Tensor:
    """`labels` without the repeats of an expanded axis."""
    return labels[tuple(slice(None if stride else 1) for stride in labels.stride())]


def _spread(vector: torch.Tensor, like: torch.Tensor, axis: int) -> torch.Tensor:
    return vector.view(-1, *[1] * (like.dim() - 1 - axis % like.dim())).expand(like.shape)


def _along(labels: torch.Tensor, axis: int) -> torch.Tensor | None:
    """The labels along `axis`, or None if they vary along another."""
    if not labels.numel():
        return None
    rows = _compact(labels).movedim(axis, -1)
    rows = rows.reshape(-1, rows.shape[-1])
    return rows[0].expand(labels.shape[axis]).clone() if bool((rows == rows[0]).all()) else None


def _amax(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    return tensor.detach().abs().movedim(axis, -1).reshape(-1, tensor.shape[axis]).amax(0).float().cpu()
