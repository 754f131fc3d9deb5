"""Take nested arguments and results apart into plain tensors, and put them together again.

A *spec* is the hashable rest of a value once its tensors, the *parts*, are taken out.
"""

import dataclasses
import enum
import types
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy
import torch

from optap.provisional import QUANTIZATION_TENSORS, UnsupportedTypeError, find_value_type, is_symbolic
from optap.runtime import Descriptor, ElementType, Quantization, ValueType

_CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, enum.Enum, type, numpy.generic),
    *(torch.dtype, torch.device, types.FunctionType, types.BuiltinFunctionType),
)
_NUMBERS = {int: torch.int64, float: torch.float64, torch.SymInt: torch.int64, torch.SymFloat: torch.float64}


@attrs.frozen(cache_hash=True)
class Leaf:
    """The spec of a value that has a descriptor: all that is needed to rebuild it from its parts.

    `Flattener` makes it. The parts are the stored elements and then the quantization tensors named in
    `fields`. An `opaque` value has no parts. `TENSOR` is the leaf of every plain tensor.
    """

    value_type: ValueType | None = attrs.field(default=None, eq=type)
    dtype: ElementType | None = None
    packed_shape: tuple[int, ...] | None = None
    fields: tuple[str, ...] = ()
    axis: int | None = None
    block: int | tuple[int, ...] | None = None
    opaque: Descriptor | None = attrs.field(default=None, eq=lambda it: it and id(it.owner))
    is_number: bool = False

    def names(self, name: str) -> list[str]:
        return [] if self.opaque else [name, *(f"{name}.{field}" for field in self.fields)]

    def descriptor(self, parts: Iterator[torch.Tensor], name: str = "") -> Descriptor:
        if self.opaque:
            return attrs.evolve(self.opaque, name=name)
        data, quantization = next(parts), None
        if self.fields:
            tensors = {field: next(parts) for field in self.fields}
            quantization = Quantization(**tensors, axis=self.axis, block=self.block)
        return Descriptor.of_tensor(
            data,
            name,
            dtype=self.dtype,
            shape=self.packed_shape,
            quantization=quantization,
            value_type=self.value_type,
        )

    def build(self, parts: Iterator[torch.Tensor]) -> Any:
        return next(parts).item() if self.is_number else self.descriptor(parts).to_value()


TENSOR = Leaf()
_NUMBER = Leaf(is_number=True)


@attrs.frozen(cache_hash=True)
class Constant:
    """The spec of a value without tensors, such as a flag or a string. It is compiled into the graph."""

    kind: type  # 1, 1.0 and True are equal, and yet are different arguments
    value: Any = attrs.field(eq=lambda value: repr(value) if isinstance(value, float) else value)

    def build(self, parts: Iterator[torch.Tensor]) -> Any:
        return self.value


@attrs.frozen(cache_hash=True)
class Container:
    """The spec of a sequence, a mapping or an object, with the specs of what it holds.

    `mirrors` names the attributes that repeat an item, as those of a ModelOutput in transformers do.
    """

    kind: type
    items: tuple[tuple[Hashable, "Spec"], ...]
    attributes: tuple[tuple[Any, "Spec"], ...] = ()
    mirrors: tuple[str, ...] = ()

    def build(self, parts: Iterator[torch.Tensor]) -> Any:
        kind: Any = self.kind
        values = [next(parts) if spec is TENSOR else spec.build(parts) for _, spec in self.items]
        if issubclass(kind, tuple | list):
            return kind(*values) if hasattr(kind, "_fields") else kind(values)
        # The constructor is skipped: it ran when the module made these values, and might convert them again.
        new = kind.__new__(kind)
        base: Any = OrderedDict if isinstance(new, OrderedDict) else dict
        for (key, _), value in zip(self.items, values, strict=True):
            base.__setitem__(new, key, value)
        for name in self.mirrors:
            object.__setattr__(new, name, base.__getitem__(new, name))
        for name, spec in self.attributes:
            object.__setattr__(new, name, build(spec, parts))
        return new


Spec = Leaf | Constant | Container


def build(spec: Spec, parts: Iterator[torch.Tensor]) -> Any:
    return next(parts) if spec is TENSOR else spec.build(parts)


def leaves(spec: Spec, name: str) -> Iterator[tuple[str, Leaf]]:
    if isinstance(spec, Leaf):
        yield name, spec
    elif isinstance(spec, Container):
        for key, child in (*spec.items, *spec.attributes):
            yield from leaves(child, f"{name}.{key}" if name else str(key))


def outline(spec: Spec) -> object:
    """A spec as plain data, the same in every process."""
    if isinstance(spec, Leaf):
        opaque = spec.opaque and id(spec.opaque.owner)
        return repr(attrs.evolve(spec, value_type=None, opaque=None)), repr(type(spec.value_type)), opaque
    if isinstance(spec, Constant):
        return repr(spec.kind), repr(spec.value)
    return repr(spec.kind), [(repr(key), outline(child)) for key, child in (*spec.items, *spec.attributes)]


def part_names(named: Sequence[tuple[str, Leaf]]) -> list[str]:
    return [part for name, leaf in named for part in leaf.names(name)]


def descriptors(named: Sequence[tuple[str, Leaf]], parts: Sequence[torch.Tensor]) -> list[Descriptor]:
    rest = iter(parts)
    return [leaf.descriptor(rest, name) for name, leaf in named]


def tensors(described: Sequence[Descriptor]) -> list[torch.Tensor]:
    return [part.to_tensor() for descriptor in described for part in descriptor.parts()]


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        names = [field.name for field in attrs.fields(type(value))] if attrs.has(type(value)) else []
    return found | {name: getattr(value, name) for name in names if hasattr(value, name)}


class Flattener:
    """Takes a value apart: appends its tensors to a list of parts, and returns its spec.

    `Signature` has one for arguments, and `FlatModule` one for results. It remembers which dtype plugin, if
    any, describes each type.
    """

    def __init__(self, *, results: bool) -> None:
        # A result may be any plain object, such as a key-value cache, and its numbers may vary.
        self._results = results
        self._plugins: dict[type, ValueType | None] = {}

    def __call__(self, value: Any, name: str, parts: list[torch.Tensor]) -> Spec:
        kind = type(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            if ElementType.of(value.dtype) and value.layout is torch.strided and not value.is_nested:
                parts.append(value)
                return TENSOR
        elif self._results and kind in _NUMBERS:
            make = torch.tensor if kind in (int, float) else torch.scalar_tensor
            parts.append(make(value, dtype=_NUMBERS[kind], device="cpu"))
            return _NUMBER
        elif isinstance(value, _CONSTANTS):
            return Constant(kind, value)
        elif kind in (tuple, list, dict):
            return self._container(value, name, parts)
        elif isinstance(value, torch.Tensor) and is_symbolic(value):
            parts.append(value)
            return TENSOR
        if self._plugins.get(kind, True) is None:
            return self._container(value, name, parts)
        try:
            return self._leaf(value, name, parts)
        except UnsupportedTypeError:
            is_record = dataclasses.is_dataclass(value) or attrs.has(kind)
            is_object = self._results and hasattr(value, "__dict__") and not isinstance(value, torch.Tensor)
            if not (isinstance(value, tuple | list | Mapping) or is_record or is_object):
                raise
        self._plugins[kind] = None
        return self._container(value, name, parts)

    def _leaf(self, value: Any, name: str, parts: list[torch.Tensor]) -> Leaf:
        plugin = self._plugins.get(type(value))
        descriptor = plugin.describe_value(value, name) if plugin else None
        if descriptor is None or plugin is None:
            plugin, descriptor = find_value_type(value, name)
            self._plugins[type(value)] = plugin
        if descriptor.dtype is ElementType.OPAQUE:
            return Leaf(opaque=descriptor)
        quantization, is_packed = descriptor.quantization, descriptor.dtype.bits < 8
        if isinstance(value, torch.Tensor) and not (quantization or is_packed or descriptor.value_type):
            parts.append(value.as_subclass(torch.Tensor))
            return TENSOR
        parts.append(_elements(descriptor))
        if getattr(plugin, "enters_as_tensor", False):
            return TENSOR
        fields = tuple(key for key in QUANTIZATION_TENSORS if getattr(quantization, key, None) is not None)
        parts.extend(getattr(quantization, field) for field in fields)
        return Leaf(
            descriptor.value_type or plugin,
            descriptor.dtype,
            descriptor.shape if is_packed else None,
            fields,
            quantization.axis if quantization else None,
            quantization.block if quantization else None,
        )

    def _container(self, value: Any, name: str, parts: list[torch.Tensor]) -> Container:
        def children(pairs: Any) -> tuple[tuple[Any, Spec], ...]:
            return tuple((key, self(it, f"{name}.{key}" if name else str(key), parts)) for key, it in pairs)

        kind = type(value)
        if isinstance(value, tuple | list):
            keys = getattr(kind, "_fields", range(len(value)))
            return Container(kind, children(zip(keys, value, strict=True)))
        if kind is dict or (isinstance(value, Mapping) and not isinstance(value, dict) and not self._results):
            return Container(dict, children(value.items()))
        items = dict(value.items()) if isinstance(value, dict) else {}
        attributes = _attributes(value)
        mirrors = tuple(key for key, it in attributes.items() if key in items and items[key] is it)
        own = [(key, it) for key, it in attributes.items() if key not in mirrors]
        return Container(kind, children(items.items()), children(own), mirrors)


def _elements(descriptor: Descriptor) -> torch.Tensor:
    """The stored elements. Axes that run backwards in memory, which torch cannot express, are copied."""
    backwards = [axis for axis, stride in enumerate(descriptor.strides) if stride < 0]
    if not backwards:
        return descriptor.to_tensor()
    first = sum((descriptor.shape[axis] - 1) * descriptor.strides[axis] for axis in backwards)
    pointer = descriptor.pointer + first * descriptor.dtype.bits // 8
    forwards = attrs.evolve(descriptor, pointer=pointer, strides=tuple(map(abs, descriptor.strides)))
    return forwards.to_tensor().flip(backwards)
